"""Generation of integer-only C for a quantized model. The prediction code needs no library."""

from collections.abc import Sequence

import numpy as np

from mlprune.interop.exporters.c_codegen import (
    ConstantArrays,
    format_clip,
    generate_function,
    generate_interpolation_loop,
    generate_loop,
    indent_lines,
    to_compact_array,
)
from mlprune.interop.exporters.quantization._fixed_point import INT16_MAX, Q15_BITS, Q15_ONE
from mlprune.interop.exporters.quantization._inputs import (
    PHASE_ACCUMULATOR_BITS,
    PHASE_BITS,
    CategoricalInput,
    NumericInput,
)
from mlprune.interop.exporters.quantization._layers import (
    MAX_LOGIT,
    TABLE_ARGUMENT_LIMIT,
    QuantizedLayer,
)
from mlprune.interop.exporters.quantization._quantizer import QuantizedModel
from mlprune.model import Model

# Estimated sizes in bytes of the compiled code, on a Cortex-M0 at -Os.
_BASE_CODE_BYTES = 40
_REJECTION_CHECK_CODE_BYTES = 36
_INPUT_LOOP_CODE_BYTES = 90
_SINGLE_INPUT_CODE_BYTES = 44
_KNOT_LOOP_CODE_BYTES = 176
_LAYER_CODE_BYTES = 84
_ARGUMENT_SHIFT_CODE_BYTES = 24
_SOFTMAX_CODE_BYTES = 130
_INTERPOLATION_CODE_BYTES = 130
_BASE_STACK_BYTES = 48
_KNOT_LOOP_STACK_BYTES = 12
_INT16_BYTES = 2
_INT32_BYTES = 4


# The C equivalent of `LookupTable.interpolate`. It relies on an arithmetic right shift of negative
# numbers, which every compiler in use provides.
_CLIPPED_ARGUMENT = format_clip(f"-{TABLE_ARGUMENT_LIMIT}L", f"{TABLE_ARGUMENT_LIMIT - 1}L")
_INTERPOLATION_PARAMETERS = "const int16_t *table, int bits, int32_t min_value, int32_t x"
_LOOKUP_STATEMENTS = (
    "const int16_t *entries;",
    "int32_t fraction, slope;",
    f"x = ({_CLIPPED_ARGUMENT}) + {TABLE_ARGUMENT_LIMIT}L;",
    "entries = table + (x >> bits);",
    "fraction = (x & (((int32_t)1 << bits) - 1)) << (15 - bits) >> 2;",
    "slope = (int32_t)entries[2] - entries[1];",
)
_CURVATURE_STATEMENT = (
    "slope += ((int32_t)entries[1] + entries[2] - entries[0] - entries[3]) "
    "* (8192 - fraction) >> 15;"
)
_INTERPOLATION_STATEMENTS = (
    "x = entries[1] + ((slope * fraction + 4096) >> 13);",
    f"return {format_clip('min_value', INT16_MAX)};",
)
# This sets `quotient` to `residue / divisor` in Q15, for a `residue` of at most `divisor`.
_DIVISION_STATEMENTS = (
    "/* Long division, because the processor may have no division instruction. */",
    "int32_t quotient = 0;",
    f"for (int bit = 0; bit < {Q15_BITS}; bit++) {{",
    "    residue *= 2;",
    "    quotient *= 2;",
    "    if (residue >= divisor) {",
    "        residue -= divisor;",
    "        quotient++;",
    "    }",
    "}",
)
_SOFTMAX_DIVISION_BODY = (
    "int32_t residue = logits[j];",
    "int32_t divisor = total;",
    *_DIVISION_STATEMENTS,
    "output[j] = (int16_t)(quotient ? quotient : 1);",
)
# The C equivalent of `interpolate_integers` within a segment. Stored slopes would avoid the
# division, but double the size of a knot.
_SEGMENT_STATEMENTS = (
    "int32_t residue = (int32_t)x - positions[0];",
    "int32_t divisor = (int32_t)positions[1] - positions[0];",
    *_DIVISION_STATEMENTS,
    "int32_t product = ((int32_t)values[1] - values[0]) * quotient;",
    f"x = (int16_t)(values[0] + ((product + {Q15_ONE // 2}) >> {Q15_BITS}));",
)


class FixedPointSource:
    """The arrays and statements of `predict_fixed`, with estimates of its flash and stack usage."""

    def __init__(self, model: Model, quantized_model: QuantizedModel, prefix: str) -> None:
        self.model = model
        self.quantized_model = quantized_model
        self.prefix = prefix
        self.arrays = ConstantArrays(prefix)
        self.stack_bytes = _BASE_STACK_BYTES
        self._code_bytes = _BASE_CODE_BYTES
        self._missing_macro = f"{prefix.upper()}_MISSING"
        self._has_lookup_tables = any(layer.lookup_table for layer in quantized_model.layers)
        self._body: list[str] = []

        self._declare_buffers()
        self._add_rejection_checks()
        self._add_phases()
        self._add_inputs()
        self._add_input_functions()
        for layer_index, layer in enumerate(quantized_model.layers):
            self._add_layer(layer_index, layer)
        self._is_quadratic = not model.encoding.input_directions.any()
        if self._has_lookup_tables:
            self._code_bytes += _INTERPOLATION_CODE_BYTES
        self.flash_bytes = self.arrays.byte_count + self._code_bytes

    def generate_functions(self, signature: str) -> list[str]:
        """Generate `predict_fixed`, preceded by the interpolation function if it calls that."""
        predict_function = generate_function(signature, self._body)
        if not self._has_lookup_tables:
            return predict_function
        curvature_statements = [_CURVATURE_STATEMENT] if self._is_quadratic else []
        interpolation_function = generate_function(
            f"static int32_t {self.prefix}_interpolate({_INTERPOLATION_PARAMETERS})",
            [*_LOOKUP_STATEMENTS, *curvature_statements, *_INTERPOLATION_STATEMENTS],
        )
        return [*interpolation_function, "", *predict_function]

    def _declare_buffers(self) -> None:
        """Declare the loop index, and the two buffers that the layers read in alternation."""
        layer_input_sizes = self.model.network.layer_sizes[:-1]
        for parity in (0, 1):
            size = max(layer_input_sizes[parity::2], default=0)
            if size:
                self._body.append(f"int16_t buffer{parity}[{size}];")
                self.stack_bytes += _INT16_BYTES * size
        self._body.append("size_t j;")
        if not self.quantized_model.encoding.inputs:
            self._body.append("(void)input;")

    def _add_rejection_checks(self) -> None:
        """Add the early returns for rows with a missing value or a level that is rejected."""
        encoding = self.quantized_model.encoding
        missing = self._missing_macro
        output_count = len(self.quantized_model.output_scales)
        early_return = f"{{ for (j = 0; j < {output_count}; j++) output[j] = {missing}; return; }}"
        if encoding.requires_observed_value:
            column_count = len(encoding.scales)
            self._body += [
                f"for (j = 0; j < {column_count} && input[j] == {missing}; j++) {{}}",
                f"if (j == {column_count}) {early_return}",
            ]
            self._code_bytes += _REJECTION_CHECK_CODE_BYTES
        if encoding.required_columns:
            required_count = len(encoding.required_columns)
            positions = self.arrays.define("required", to_compact_array(encoding.required_columns))
            is_observed = f"input[{positions}[j]] != {missing}"
            self._body += [
                f"for (j = 0; j < {required_count} && {is_observed}; j++) {{}}",
                f"if (j < {required_count}) {early_return}",
            ]
            self._code_bytes += _REJECTION_CHECK_CODE_BYTES
        if encoding.known_level_columns:
            columns = encoding.known_level_columns
            position = self._define_parameter("known_level_column", list(columns))
            level_count = self._define_parameter("known_level_count", list(columns.values()))
            loop_body = [
                f"int32_t x = input[{position}];",
                f"if (x != {missing} && (x < 0 || x >= {level_count})) break;",
            ]
            self._body += generate_loop(len(columns), loop_body)
            self._body.append(f"if (j < {len(columns)}) {early_return}")
            self._code_bytes += _REJECTION_CHECK_CODE_BYTES

    def _add_phases(self) -> None:
        """If there are periodic phases, add the array `sources`: the columns, then the phases."""
        encoding = self.quantized_model.encoding
        if not encoding.phases:
            return
        column_count = len(encoding.scales)
        source_count = column_count + len(encoding.phases)
        self._body.insert(0, f"int16_t sources[{source_count}];")
        self.stack_bytes += _INT16_BYTES * source_count
        # Without `volatile`, a compiler may replace this loop with a call to memcpy.
        copy_statement = "sources[j] = ((const volatile int16_t *)input)[j];"
        self._body += generate_loop(column_count, [copy_statement])
        for source_index, phase in enumerate(encoding.phases, start=column_count):
            value = f"input[{phase.source_index}]"
            product = f"(uint32_t){value} * {phase.increment}u"
            accumulator = f"(uint32_t)({product} + {phase.initial_phase}u)"
            self._body += [
                f"sources[{source_index}] = {value} == {self._missing_macro} ? {value}",
                f"    : (int16_t)({accumulator} >> {PHASE_ACCUMULATOR_BITS - PHASE_BITS});",
            ]
            self._code_bytes += _SINGLE_INPUT_CODE_BYTES

    def _add_inputs(self) -> None:
        """Add the statements that write the first layer's inputs to `buffer0`."""
        numeric_inputs = []
        one_hot_inputs = []
        tabulated_inputs = []
        for quantized_input in self.quantized_model.encoding.inputs:
            if isinstance(quantized_input, NumericInput):
                numeric_inputs.append(quantized_input)
            elif quantized_input.level_values:
                tabulated_inputs.append(quantized_input)
            else:
                one_hot_inputs.append(quantized_input)
        if numeric_inputs:
            self._add_numeric_inputs(numeric_inputs)
        if one_hot_inputs:
            self._add_one_hot_inputs(one_hot_inputs, first_index=len(numeric_inputs))
        first_index = len(numeric_inputs) + len(one_hot_inputs)
        for input_index, categorical_input in enumerate(tabulated_inputs, start=first_index):
            self._add_tabulated_input(categorical_input, input_index)

    def _add_input_functions(self) -> None:
        """Add one loop that applies the inputs' piecewise-linear functions to `buffer0`."""
        functions = self.quantized_model.encoding.functions
        if not functions:
            return
        self._body += generate_interpolation_loop(
            functions, self.arrays, "buffer0", "int16_t", _SEGMENT_STATEMENTS
        )
        self._code_bytes += _KNOT_LOOP_CODE_BYTES
        self.stack_bytes += _KNOT_LOOP_STACK_BYTES

    def _add_numeric_inputs(self, inputs: list[NumericInput]) -> None:
        """Add one loop that imputes, clips, centers and shifts all the numeric inputs."""
        source_array = "sources" if self.quantized_model.encoding.phases else "input"
        source_index = self._define_parameter(
            "input_source", [node.source_index for node in inputs]
        )
        low = self._define_parameter("input_low", [node.low for node in inputs])
        high = self._define_parameter("input_high", [node.high for node in inputs])
        fill = self._define_parameter("input_fill", [node.fill for node in inputs])
        shift = self._define_parameter("input_shift", [node.shift for node in inputs])
        loop_body = [
            f"int32_t x = {source_array}[{source_index}];",
            f"int32_t low = {low};",
            f"int32_t high = {high};",
            f"x = x == {self._missing_macro} ? {fill} : {format_clip('low', 'high')};",
            "x -= (low + high) >> 1;",
            f"buffer0[j] = (int16_t)(x * ((int32_t)1 << {shift}));",
        ]
        self._body += generate_loop(len(inputs), loop_body)
        self._code_bytes += _INPUT_LOOP_CODE_BYTES

    def _add_one_hot_inputs(self, inputs: list[CategoricalInput], first_index: int) -> None:
        """Add one loop that computes all the one-hot inputs, starting at `buffer0[first_index]`."""
        source_index = self._define_parameter(
            "level_source", [node.source_index for node in inputs]
        )
        level_count = self._define_parameter("level_count", [node.level_count for node in inputs])
        unknown_fill = self._define_parameter(
            "level_unknown", [node.unknown_fill for node in inputs]
        )
        fill = self._define_parameter("level_fill", [node.fill for node in inputs])
        active_level = self._define_parameter("level_index", [node.active_level for node in inputs])
        active_value = self._define_parameter("level_value", [node.active_value for node in inputs])
        loop_body = self._generate_categorical_statements(
            input_index=f"{first_index} + j",
            source_index=source_index,
            level_count=level_count,
            unknown_fill=unknown_fill,
            fill=fill,
            known_value=f"x == {active_level} ? {active_value} : 0",
        )
        self._body += generate_loop(len(inputs), loop_body)
        self._code_bytes += _INPUT_LOOP_CODE_BYTES

    def _add_tabulated_input(self, categorical_input: CategoricalInput, input_index: int) -> None:
        """Add a block that reads `buffer0[input_index]` from an array with a value per level."""
        level_values = np.array(categorical_input.level_values, np.int16)
        value_array = self.arrays.define(f"values{input_index}", level_values)
        statements = self._generate_categorical_statements(
            input_index=input_index,
            source_index=categorical_input.source_index,
            level_count=categorical_input.level_count,
            unknown_fill=categorical_input.unknown_fill,
            fill=categorical_input.fill,
            known_value=f"{value_array}[x]",
        )
        self._body += ["{", *indent_lines(statements), "}"]
        self._code_bytes += _SINGLE_INPUT_CODE_BYTES

    def _generate_categorical_statements(
        self,
        *,
        input_index: int | str,
        source_index: int | str,
        level_count: int | str,
        unknown_fill: int | str,
        fill: int | str,
        known_value: str,
    ) -> list[str]:
        """Generate the assignment of a categorical input. Each argument is a C expression."""
        return [
            f"int32_t x = input[{source_index}];",
            f"buffer0[{input_index}] = (int16_t)(x == {self._missing_macro} ? {fill}",
            f"    : x < 0 || x >= {level_count} ? {unknown_fill} : {known_value});",
        ]

    def _define_parameter(self, array_name: str, values: list[int]) -> str:
        """Return a C expression for `values[j]`. An array is defined only if the values differ."""
        if len(set(values)) == 1:
            return f"({values[0]}L)"
        return f"{self.arrays.define(array_name, to_compact_array(values))}[j]"

    def _add_layer(self, layer_index: int, layer: QuantizedLayer) -> None:
        """Add the C equivalent of `layer.run`."""
        width = len(layer.biases)
        is_output_layer = layer_index + 1 == len(self.quantized_model.layers)
        output_buffer = "output" if is_output_layer else f"buffer{(layer_index + 1) % 2}"
        loop_body = self._generate_preactivation_statements(layer_index, layer)
        self._code_bytes += _LAYER_CODE_BYTES
        if layer.lookup_table is None:
            min_value = -INT16_MAX if layer.negative_slope else 0
            loop_body.append(f"x = {format_clip(min_value, INT16_MAX)};")
            if layer.negative_slope not in (0, Q15_ONE):
                loop_body.append(f"if (x < 0) x = x * {layer.negative_slope}L >> {Q15_BITS};")
            loop_body.append(f"{output_buffer}[j] = (int16_t)x;")
            self._body += generate_loop(width, loop_body)
            return

        table = layer.lookup_table
        table_array = self.arrays.define(f"table{layer_index}", table.values.astype(np.int16))
        table_arguments = f"{table_array}, {table.interval_bits}, {layer.min_table_value}"
        shift_statements = []
        if layer.argument_shift:
            limit = 2 * TABLE_ARGUMENT_LIMIT
            clipped_value = format_clip(f"-{limit}L", f"{limit}L")
            shift_statements.append(f"x = ({clipped_value}) * {2**layer.argument_shift};")
            self._code_bytes += _ARGUMENT_SHIFT_CODE_BYTES
        if layer.activation_name == "softmax":
            self._add_softmax(width, loop_body, shift_statements, table_arguments)
        else:
            loop_body += shift_statements
            activation = f"{self.prefix}_interpolate({table_arguments}, x)"
            loop_body.append(f"{output_buffer}[j] = (int16_t){activation};")
            self._body += generate_loop(width, loop_body)

    def _generate_preactivation_statements(
        self, layer_index: int, layer: QuantizedLayer
    ) -> list[str]:
        """Generate the statements that set `x` to the shifted accumulator of unit `j`."""
        input_count = len(layer.weights)
        bias_array = self.arrays.define(f"bias{layer_index}", layer.biases.astype(np.int32))
        statements = [f"int32_t x = {bias_array}[j];"]
        if input_count:
            weights = layer.weights.T.astype(f"int{layer.bits}")
            weight_array = self.arrays.define(f"weight{layer_index}", weights)
            product = f"(int32_t)weights[i] * buffer{layer_index % 2}[i]"
            if layer.product_shift:
                product += f" >> {layer.product_shift}"
            statements += [
                f"const int{layer.bits}_t *weights = {weight_array} + j * {input_count};",
                f"for (size_t i = 0; i < {input_count}; i++) x += {product};",
            ]
        shift_array = self.arrays.define(f"shift{layer_index}", layer.shifts.astype(np.uint8))
        statements.append(f"x >>= {shift_array}[j];")
        return statements

    def _add_softmax(
        self,
        width: int,
        preactivation_statements: Sequence[str],
        shift_statements: Sequence[str],
        table_arguments: str,
    ) -> None:
        """Add the three loops of a softmax output layer: logits, exponentials and division."""
        self._body[:0] = [
            f"int32_t logits[{width}];",
            f"int32_t max_logit = -{MAX_LOGIT}L;",
            "int32_t total = 0;",
        ]
        self.stack_bytes += _INT32_BYTES * width
        self._code_bytes += _SOFTMAX_CODE_BYTES
        clipped_logit = format_clip(f"-{MAX_LOGIT}L", f"{MAX_LOGIT}L")
        logit_statements = [
            *preactivation_statements,
            f"logits[j] = {clipped_logit};",
            "if (logits[j] > max_logit) max_logit = logits[j];",
        ]
        argument = f"x + {TABLE_ARGUMENT_LIMIT - 1}L"
        exponential_statements = [
            "int32_t x = logits[j] - max_logit;",
            *shift_statements,
            f"logits[j] = {self.prefix}_interpolate({table_arguments}, {argument});",
            "total += logits[j];",
        ]
        self._body += generate_loop(width, logit_statements)
        self._body += generate_loop(width, exponential_statements)
        self._body += generate_loop(width, _SOFTMAX_DIVISION_BODY)
