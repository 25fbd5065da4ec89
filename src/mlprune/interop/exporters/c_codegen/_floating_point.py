"""Generation of floating-point C for a `Model`."""

import numpy as np

from mlprune.data import Table
from mlprune.interop.common import extract_raw_values, list_input_functions
from mlprune.interop.exporters.c_codegen._files import (
    CFileBuilder,
    ConstantArrays,
    select_self_test_rows,
)
from mlprune.interop.exporters.c_codegen._interpolation import generate_interpolation_loop
from mlprune.interop.exporters.c_codegen._portability import generate_avr_fallbacks
from mlprune.interop.exporters.c_codegen._statements import (
    format_literal,
    generate_encoding_statements,
    generate_final_statements,
    generate_function,
    generate_loop,
    generate_power_transform_statements,
    get_c_float_type,
)
from mlprune.model import Model
from mlprune.network import split_activation

# `x` is the pre-activation, and `{f}` is the suffix of float32 functions and literals.
# Every expression propagates NaN.
_ACTIVATION_TEMPLATES = {
    "identity": "x",
    "softmax": "x",
    "tanh": "tanh{f}(x)",
    "logistic": "1 / (1 + exp{f}(-x))",
    "relu": "x < 0 ? 0 : x",
    "leaky_relu": "x < 0 ? {parameter} * x : x",
    "elu": "x < 0 ? {parameter} * expm1{f}(x) : x",
    "softplus": "(x < 0 ? 0 : x) + log1p{f}(exp{f}(-fabs{f}({parameter} * x))) / {parameter}",
    "gelu": "0.5{f} * x * erfc{f}(-0.70710678118654752{f} * x)",
    "gelu_tanh": "x / (1 + exp{f}(-1.5957691216057308{f} * (x + 0.044715{f} * x * x * x)))",
    "silu": "x / (1 + exp{f}(-x))",
}
_SOFTMAX_TEMPLATE = """\
{{
    {scalar_type} max_logit = {buffer}[0];
    {scalar_type} total = 0;
    for (j = 1; j < {width}; j++) if ({buffer}[j] > max_logit) max_logit = {buffer}[j];
    for (j = 0; j < {width}; j++) {buffer}[j] = exp{f}({buffer}[j] - max_logit);
    for (j = 0; j < {width}; j++) total += {buffer}[j];
    for (j = 0; j < {width}; j++) {buffer}[j] /= total;
}}"""

# The self-test's tolerance is the sum of these fractions of an output's statistics.
_TOLERANCE_PER_STANDARD_DEVIATION = 2e-3
_TOLERANCE_PER_MAGNITUDE = 1e-5


def build_float_files(model: Model, prefix: str, table: Table | None) -> CFileBuilder:
    """Build the C files that compute `model` in its network's dtype.

    If `table` is not None, the files include a self-test on some of its rows.
    """
    source = _FloatingPointSource(model, prefix)
    body = source.generate_body()
    column_count = len(model.encoding.used_columns)
    files = CFileBuilder(model, prefix, source.scalar_type, column_count)
    files.core_lines = [
        *generate_avr_fallbacks(prefix, body),
        *source.arrays.lines,
        "",
        *generate_function(files.signature, body),
    ]
    if model.network.dtype == np.float32:
        output_count = model.network.n_outputs
        wrapper_body = [
            f"float row[{max(column_count, 1)}] = {{0}};",
            f"float result[{output_count}];",
            f"for (size_t j = 0; j != {column_count}; j++) row[j] = (float)input[j];",
            f"{files.function_name}(row, result);",
            f"for (size_t j = 0; j != {output_count}; j++) output[j] = (double)result[j];",
        ]
        files.add_double_wrapper(wrapper_body)
    if table is not None:
        _add_self_test(files, model, table)
    return files


def _add_self_test(files: CFileBuilder, model: Model, table: Table) -> None:
    """Add a self-test that compares the C with the predictions of `model` on rows of `table`."""
    encoding = model.encoding
    encoded = encoding.encode(table)
    outputs = model.network.predict(encoded.inputs, n_jobs=1).astype(np.float64)
    if model.targets.has_decoding:
        outputs = model.targets.decode(outputs, encoded.exposures)
    raw_values = extract_raw_values(encoding, table, encoded)
    if encoded.exposures is not None:
        raw_values[:, encoding.exposure_position] = encoded.exposures
    usable_mask = np.isfinite(outputs).all(axis=1)
    if encoded.all_missing_mask is not None:
        usable_mask &= ~encoded.all_missing_mask
    for column_index, lookup in encoding.level_lookups.items():
        level_indices = encoded.level_indices[column_index]
        # `raw_values` has NaN for an unknown level, which the C would treat as missing.
        usable_mask &= level_indices != len(lookup.levels)
        if lookup.numeric_levels is not None:
            # The two indices after the levels mean unknown and missing.
            level_values = np.append(lookup.numeric_levels, [np.nan, np.nan])
            position = encoding.used_columns.tolist().index(column_index)
            raw_values[:, position] = level_values[level_indices]
    row_indices = select_self_test_rows(np.flatnonzero(usable_mask))
    if len(row_indices) == 0:
        raise ValueError(
            f"X has no row for the self-test: each of its {len(raw_values)} rows has an "
            "unknown level or no prediction."
        )

    usable_outputs = outputs[usable_mask]
    tolerances = _TOLERANCE_PER_STANDARD_DEVIATION * usable_outputs.std(axis=0)
    tolerances += _TOLERANCE_PER_MAGNITUDE * np.abs(usable_outputs).max(axis=0)
    dtype = model.network.dtype
    files.add_self_test(
        inputs=raw_values[row_indices].astype(dtype),
        expected_outputs=outputs[row_indices].astype(dtype),
        tolerances=tolerances.astype(dtype),
    )


class _FloatingPointSource:
    """The generator of the prediction function's body, and of the constant `arrays` it reads."""

    def __init__(self, model: Model, prefix: str) -> None:
        self.model = model
        self.network = model.network
        self.is_float32 = model.network.dtype == np.float32
        self.scalar_type, self.suffix = get_c_float_type(self.is_float32)
        self.arrays = ConstantArrays(prefix, model.network.dtype)

    def generate_body(self) -> list[str]:
        """Generate all the statements, and define their arrays."""
        body = [
            f"{self.scalar_type} layer{index}[{size}];"
            for index, size in enumerate(self.network.layer_sizes)
            if size
        ]
        body.append("size_t j;")
        body += self._generate_input_statements()
        body += self._generate_interpolation_statements()
        for layer_index in range(len(self.network.weights)):
            body += self._generate_layer_statements(layer_index)
        return body + self._generate_output_statements()

    def _generate_input_statements(self) -> list[str]:
        """Generate the statements that encode and scale `input` into `layer0`."""
        network = self.network
        encoding = self.model.encoding
        if network.n_inputs == 0:
            return ["(void)input;"]
        if encoding.is_identity and len(encoding.required_columns) == network.n_inputs:
            statements = []
            expression = "(isinf(input[j]) ? NAN : input[j])"
        else:
            statements = generate_encoding_statements(encoding, self.arrays.define, self.is_float32)
            expression = "features[j]"
        if network.input_offset is not None:
            offset_array = self.arrays.define("input_offset", network.input_offset)
            expression = f"{expression} - {offset_array}[j]"
        if network.input_scale is not None:
            scale_array = self.arrays.define("input_scale", network.input_scale)
            expression = f"({expression}) / {scale_array}[j]"
        return statements + generate_loop(network.n_inputs, [f"layer0[j] = {expression};"])

    def _generate_interpolation_statements(self) -> list[str]:
        """Generate the statements that apply the inputs' functions to `layer0`."""
        functions = list_input_functions(self.network)
        if not functions:
            return []
        segment_statements = [
            "x = (x - positions[0]) / (positions[1] - positions[0]);",
            "x = values[0] + x * (values[1] - values[0]);",
        ]
        return generate_interpolation_loop(
            functions, self.arrays, "layer0", self.scalar_type, segment_statements
        )

    def _generate_layer_statements(self, layer_index: int) -> list[str]:
        """Generate the statements that compute the next layer's buffer from this layer's."""
        network = self.network
        weights = network.weights[layer_index]
        input_count, width = weights.shape
        output_buffer = f"layer{layer_index + 1}"
        bias_array = self.arrays.define(f"bias{layer_index}", network.biases[layer_index])
        loop_body = [f"{self.scalar_type} x = {bias_array}[j];"]
        if input_count:
            weight_array = self.arrays.define(f"weight{layer_index}", weights.T)
            product = f"{weight_array}[j * {input_count} + i] * layer{layer_index}[i]"
            loop_body.append(f"for (size_t i = 0; i < {input_count}; i++) x += {product};")
        activation_name, parameter = split_activation(network.activations[layer_index])
        expression = _ACTIVATION_TEMPLATES[activation_name].format(
            f=self.suffix, parameter=format_literal(network.dtype.type(parameter))
        )
        loop_body.append(f"{output_buffer}[j] = {expression};")
        statements = generate_loop(width, loop_body)
        if activation_name == "softmax":
            softmax = _SOFTMAX_TEMPLATE.format(
                scalar_type=self.scalar_type, buffer=output_buffer, width=width, f=self.suffix
            )
            statements += softmax.splitlines()
        return statements

    def _generate_output_statements(self) -> list[str]:
        """Generate the statements that scale and decode the last layer's buffer into `output`."""
        network = self.network
        expression = f"layer{len(network.weights)}[j]"
        if network.output_scale is not None:
            scale_array = self.arrays.define("output_scale", network.output_scale)
            expression += f" * {scale_array}[j]"
        if network.output_offset is not None:
            offset_array = self.arrays.define("output_offset", network.output_offset)
            expression += f" + {offset_array}[j]"
        statements = [f"for (j = 0; j < {network.n_outputs}; j++) output[j] = {expression};"]
        for output_index, transforms in enumerate(self.model.targets.transforms):
            statements += generate_power_transform_statements(
                f"output[{output_index}]", transforms, inverse=True, is_float32=self.is_float32
            )
        return statements + generate_final_statements(self.model)
