"""The parts common to all C exports: constants, comment, header, double wrapper and self-test."""

import re
from collections.abc import Sequence

import numpy as np

from mlprune.data import take_spaced_rows
from mlprune.interop.common import format_description
from mlprune.interop.exporters.c_codegen._index_macros import (
    LabelledIndex,
    generate_index_macros,
    iter_labelled_indices,
)
from mlprune.interop.exporters.c_codegen._portability import (
    HAS_FLOAT64_CONDITION,
    generate_fast_math_guard,
    generate_float64_guard,
)
from mlprune.interop.exporters.c_codegen._statements import (
    format_literal,
    generate_function,
    indent_lines,
)
from mlprune.model import Model

GENERATED_FILE_MARKER = "multilayer perceptron, written by mlprune."
_SELF_TEST_ROW_COUNT = 4
_FUNCTION_NAME_BY_SCALAR_TYPE = {
    "double": "predict",
    "float": "predict_float",
    "int16_t": "predict_fixed",
}
# Matches as many comma-separated literals as fit on one indented line.
_INITIALIZER_LINE_PATTERN = r"\S.{0,92}(?:,|$)"


class ConstantArrays:
    """Definitions of `static const` arrays. Floats are cast to `float_dtype` unless it is None."""

    def __init__(self, prefix: str, float_dtype: np.dtype | None = None) -> None:
        self.prefix = prefix
        self.float_dtype = float_dtype
        self.byte_count = 0
        self.lines: list[str] = []

    def define(self, name: str, values: np.ndarray) -> str:
        """Define an array of the flattened `values`, and return its prefixed C identifier."""
        if values.dtype.kind == "f":
            if self.float_dtype is not None:
                with np.errstate(over="ignore"):
                    values = values.astype(self.float_dtype)
            element_type = "float" if values.dtype == np.float32 else "double"
        else:
            if values.itemsize == 8:
                values = values.astype(np.int32)
            element_type = f"{values.dtype.name}_t"
        identifier = f"{self.prefix}_{name}"
        initializer = ", ".join(map(format_literal, values.ravel()))
        self.lines.append(f"static const {element_type} {identifier}[{values.size}] = {{")
        self.lines += indent_lines(re.findall(_INITIALIZER_LINE_PATTERN, initializer))
        self.lines.append("};")
        self.byte_count += values.nbytes
        return identifier


def to_compact_array(values: list[int]) -> np.ndarray:
    """Convert `values` to an array of the smallest integer dtype that represents them."""
    for dtype in (np.uint8, np.int8, np.int16):
        limits = np.iinfo(dtype)
        if limits.min <= min(values) and max(values) <= limits.max:
            return np.array(values, dtype)
    return np.array(values, np.int32)


def select_self_test_rows(rows: np.ndarray) -> np.ndarray:
    """Return a few evenly spaced entries of `rows`, to embed in the self-test."""
    return take_spaced_rows(rows, _SELF_TEST_ROW_COUNT)


class CFileBuilder:
    """The parts of a C source file and of its header.

    The prediction function takes and returns `scalar_type`: "double", "float" or "int16_t". The
    caller puts its definition in `core_lines`, and may extend `description_lines`, `macros` and
    `labelled_indices`. It sets `requires_float64` if the 32-bit `double` of AVR is too imprecise.
    """

    def __init__(self, model: Model, prefix: str, scalar_type: str, input_count: int) -> None:
        self.model = model
        self.prefix = prefix
        self.scalar_type = scalar_type
        self.function_name = f"{prefix}_{_FUNCTION_NAME_BY_SCALAR_TYPE[scalar_type]}"
        self.signature = (
            f"void {self.function_name}(const {scalar_type} *input, {scalar_type} *output)"
        )
        self.description_lines = format_description(
            model, "Pass a level as its index, and an unlisted level as -1."
        )
        self._macro_prefix = prefix.upper()
        self.macros = [
            f"#define {self._macro_prefix}_N_INPUTS {input_count}",
            f"#define {self._macro_prefix}_N_OUTPUTS {model.network.n_outputs}",
        ]
        self.core_lines: list[str] = []
        self._is_fixed_point = scalar_type == "int16_t"
        # The floating-point functions take a numeric level as its value, not as its index.
        self.labelled_indices: list[LabelledIndex] = list(
            iter_labelled_indices(model, includes_numeric_levels=self._is_fixed_point)
        )
        self.requires_float64 = False
        self._declarations = [f"{self.signature};"]
        self._wrapper_lines: list[str] = []
        self._self_test_lines: list[str] = []

    def add_double_wrapper(self, body: Sequence[str], arrays: ConstantArrays | None = None) -> None:
        """Add the wrapper that takes doubles. Defining `<PREFIX>_NO_DOUBLE` omits it."""
        signature = f"void {self.prefix}_predict(const double *input, double *output)"
        self._declarations.append(f"{signature};")
        array_lines = [] if arrays is None else arrays.lines
        self._wrapper_lines = [*array_lines, *generate_function(signature, body)]

    def add_self_test(
        self, inputs: np.ndarray, expected_outputs: np.ndarray, tolerances: np.ndarray | None = None
    ) -> None:
        """Add a function that predicts `inputs` and returns the number of incorrect outputs.

        `tolerances` has the absolute tolerance of each output. By default the comparison is exact.
        """
        arrays = ConstantArrays(self.prefix)
        row_count, output_count = expected_outputs.shape
        # The extra element avoids an empty array, which C forbids, if the model has no inputs.
        input_array = arrays.define("test_inputs", np.append(inputs, inputs.dtype.type(0)))
        output_array = arrays.define("expected_outputs", expected_outputs)
        expected = f"{output_array}[row * {output_count} + j]"
        if tolerances is None:
            condition = f"output[j] == {expected}"
        else:
            tolerance_array = arrays.define("tolerances", tolerances)
            abs_function = "fabsf" if self.scalar_type == "float" else "fabs"
            condition = f"{abs_function}(output[j] - {expected}) <= {tolerance_array}[j]"
        body = [
            f"{self.scalar_type} output[{output_count}];",
            "int failure_count = 0;",
            f"for (size_t row = 0; row < {row_count}; row++) {{",
            f"    {self.function_name}({input_array} + row * {inputs.shape[1]}, output);",
            f"    for (size_t j = 0; j < {output_count}; j++)",
            f"        if (!({condition})) failure_count++;",
            "}",
            "return failure_count;",
        ]
        function_name = f"{self.prefix}_self_test"
        signature = f"int {function_name}(void)"
        self._declarations.append(f"{signature};")
        self._self_test_lines = ["", *arrays.lines, "", *generate_function(signature, body)]
        self.description_lines += [
            "",
            f"{function_name} runs {row_count} rows, and returns the number of incorrect outputs.",
        ]

    def render_source(self) -> str:
        """Return the source file. It does not need the header, and is ASCII for any column name."""
        lines = [
            *self._generate_file_comment(),
            "#include <float.h>",
            "#include <stddef.h>",
            "#include <stdint.h>",
        ]
        if not self._is_fixed_point:
            lines.append("#include <math.h>")
            lines += generate_fast_math_guard("Compile this file with -fno-fast-math.")
            if self.requires_float64:
                lines += generate_float64_guard()
        lines += [
            "",
            *self.macros,
            "",
            *self._generate_declarations(),
            "",
            *self.core_lines,
            *self._generate_wrapper_section(),
            *self._self_test_lines,
        ]
        return "\n".join(lines).rstrip() + "\n"

    def render_header(self) -> str:
        """Return the header file, for C and C++."""
        include_guard = f"{self._macro_prefix}_H"
        lines = [
            *self._generate_file_comment(),
            f"#ifndef {include_guard}",
            f"#define {include_guard}",
            "#include <stdint.h>",
            "",
            *self.macros,
            *self._generate_index_macros(),
            "",
            *self._generate_declarations(),
            "#endif",
        ]
        return "\n".join(lines) + "\n"

    def _generate_file_comment(self) -> list[str]:
        """Generate the comment at the top of both files, which documents the interface."""
        architecture = "-".join(map(str, self.model.network.layer_sizes))
        libraries = "no library" if self._is_fixed_point else "only libm"
        lines = [
            "",
            f"    {self.signature};",
            "",
            f"computes one row. It is C99, is reentrant, allocates nothing and needs {libraries}.",
        ]
        if self.scalar_type != "double":
            lines.append(
                f"{self.prefix}_predict takes doubles. {self._macro_prefix}_NO_DOUBLE omits it."
            )
            if self.requires_float64:
                lines.append("It is also omitted if double has 32 bits, too few for this model.")
        lines += ["", *map(_escape_comment_line, self.description_lines)]
        return [
            f"/* A {architecture} {GENERATED_FILE_MARKER}",
            *(f" * {line}".rstrip() for line in lines),
            " */",
        ]

    def _generate_declarations(self) -> list[str]:
        """Generate the prototypes, which have C linkage even if the file is compiled as C++."""
        return [
            "#ifdef __cplusplus",
            'extern "C" {',
            "#endif",
            *self._declarations,
            "#ifdef __cplusplus",
            "}",
            "#endif",
        ]

    def _generate_wrapper_section(self) -> list[str]:
        """Generate the double wrapper, if there is one, inside its preprocessor condition."""
        if not self._wrapper_lines:
            return []
        opt_out_macro = f"{self._macro_prefix}_NO_DOUBLE"
        condition = f"!defined({opt_out_macro})"
        if self.requires_float64:
            condition += f" && {HAS_FLOAT64_CONDITION}"
        lines = ["", f"#if {condition}"]
        if self._is_fixed_point:
            lines.append("#include <math.h>")
            lines += generate_fast_math_guard(f"Add -fno-fast-math, or define {opt_out_macro}.")
        return [*lines, "", *self._wrapper_lines, "#endif"]

    def _generate_index_macros(self) -> list[str]:
        """Generate a macro for each of `labelled_indices`, with a name that no other macro has."""
        reserved_names = ["H", "NO_DOUBLE"]
        for definition in self.macros:
            macro_name = re.split(r"[ (]", definition)[1]
            reserved_names.append(macro_name.removeprefix(f"{self._macro_prefix}_"))
        return generate_index_macros(self.labelled_indices, self._macro_prefix, reserved_names)


def _escape_comment_line(line: str) -> str:
    """Replace with JSON escapes the characters that could delimit a comment or form a trigraph.

    Names are already JSON strings, so they contain no line break and do not end in a backslash.
    """
    return line.replace("*", r"\u002a").replace("??", r"?\u003f")
