"""Generation of the C loop that applies the inputs' piecewise-linear functions."""

from collections.abc import Sequence

from mlprune.interop.common import InputFunction, KnotTable
from mlprune.interop.exporters.c_codegen._files import ConstantArrays, to_compact_array
from mlprune.interop.exporters.c_codegen._statements import generate_loop, indent_lines


def generate_interpolation_loop(
    functions: Sequence[InputFunction],
    arrays: ConstantArrays,
    buffer: str,
    scalar_type: str,
    segment_statements: Sequence[str],
) -> list[str]:
    """Generate a loop that applies `functions` in place to `buffer`, an array of `scalar_type`.

    `segment_statements` replace `x` by its interpolation between `values[0]` and `values[1]`. They
    run only if `x` is NaN or strictly between `positions[0]` and `positions[1]`. At several equal
    positions, the first knot gives the result.
    """
    table = KnotTable.from_functions(functions)
    index_array = arrays.define("knot_input", to_compact_array(table.input_indices.tolist()))
    start_array = arrays.define("knot_start", to_compact_array(table.starts.tolist()))
    position_array = arrays.define("knot_position", table.positions)
    value_array = arrays.define("knot_value", table.values)
    element = f"{buffer}[{index_array}[j]]"
    body = [
        f"{scalar_type} x = {element};",
        f"size_t left = (size_t){start_array}[j];",
        f"size_t right = (size_t){start_array}[j + 1] - 1;",
        "while (right - left > 1) {",
        "    size_t middle = (left + right) >> 1;",
        f"    if (x <= {position_array}[middle]) right = middle;",
        "    else left = middle;",
        "}",
        f"const {scalar_type} *positions = {position_array} + left;",
        f"const {scalar_type} *values = {value_array} + left;",
        "if (x <= positions[0]) x = values[0];",
        "else if (x >= positions[1]) x = values[1];",
        "else {",
        *indent_lines(segment_statements),
        "}",
        f"{element} = x;",
    ]
    return generate_loop(len(functions), body)
