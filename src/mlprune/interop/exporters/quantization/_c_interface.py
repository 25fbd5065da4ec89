"""The conversion between real values and the integers of `predict_fixed`: in C, and documented."""

import textwrap

import numpy as np

from mlprune.encoding import PERIOD_NAMES, LevelLookup
from mlprune.interop.exporters.c_codegen import (
    CFileBuilder,
    ConstantArrays,
    LabelledIndex,
    format_clip,
    format_literal,
    generate_final_statements,
    generate_power_transform_statements,
    indent_lines,
)
from mlprune.interop.exporters.quantization._fixed_point import INT16_MAX, MISSING_SENTINEL
from mlprune.interop.exporters.quantization._inputs import QuantizationScale
from mlprune.interop.exporters.quantization._quantizer import QuantizedModel
from mlprune.model import Model

_COMMENT_WIDTH = 96


def generate_wrapper_statements(
    model: Model, quantized_model: QuantizedModel, arrays: ConstantArrays
) -> list[str]:
    """Generate the body that quantizes doubles, calls `predict_fixed` and dequantizes.

    The constants that only the wrapper needs are defined in `arrays`.
    """
    encoding = model.encoding
    missing = f"{arrays.prefix.upper()}_MISSING"
    input_scales = quantized_model.encoding.scales
    output_scales = quantized_model.output_scales
    rules = encoding.numeric_rules
    codes_by_column = dict(zip(rules.column_indices.tolist(), rules.missing_codes.T, strict=True))
    body = [
        f"int16_t row[{max(len(input_scales), 1)}] = {{0}};",
        f"int16_t result[{len(output_scales)}];",
        "int is_rejected = 0;",
        "double x;",
        "(void)input;",
    ]
    for index, position in enumerate(quantized_model.encoding.raw_positions):
        column_index = int(encoding.used_columns[position])
        if column_index not in encoding.required_columns or position == encoding.exposure_position:
            body.append(f"row[{index}] = {missing};")
            continue
        body.append(f"x = input[{position}];")
        if column_index in codes_by_column:
            codes = codes_by_column[column_index]
            body += [f"if (x == {format_literal(c)}) x = NAN;" for c in codes[~np.isnan(codes)]]
            body.append("if (isinf(x)) is_rejected = 1;")
        scale = input_scales[index]
        if scale.lookup is None:
            body += _generate_scaling_statements(scale)
        else:
            body += _generate_level_search(scale.lookup, arrays, position)
        body.append(f"x = {format_clip(-INT16_MAX, INT16_MAX)};")
        body.append(f"row[{index}] = isnan(x) ? {missing} : (int16_t)lrint(x);")

    body.append(f"{arrays.prefix}_predict_fixed(row, result);")
    for index, scale in enumerate(output_scales):
        integer = f"result[{index}]"
        value = f"{format_literal(scale.offset)} + {format_literal(scale.step)} * {integer}"
        body.append(f"x = is_rejected || {integer} == {missing} ? (double)NAN : {value};")
        body += generate_power_transform_statements("x", scale.transforms, inverse=True)
        body.append(f"output[{index}] = x;")
    return body + generate_final_statements(model)


def _generate_scaling_statements(scale: QuantizationScale) -> list[str]:
    """Generate the C equivalent of `scale.quantize` for `x`, before rounding and saturation."""
    quotient = f"(x - {format_literal(scale.offset)}) / {format_literal(scale.step)}"
    if scale.period:
        period = format_literal(scale.period)
        return [f"x = fmod(x, {period});", f"if (x < 0) x += {period};", f"x = floor({quotient});"]
    if not scale.transforms:
        return [f"x = {quotient};"]
    statements = []
    if np.isfinite([scale.low, scale.high]).any():
        clipped_value = format_clip(format_literal(scale.low), format_literal(scale.high))
        statements.append(f"x = {clipped_value};")
    statements += generate_power_transform_statements("x", scale.transforms)
    statements.append("if (!isfinite(x)) is_rejected = 1;")
    return ["if (!isnan(x)) {", *indent_lines(statements), "}", f"x = {quotient};"]


def _generate_level_search(lookup: LevelLookup, arrays: ConstantArrays, position: int) -> list[str]:
    """Generate the statements that replace a numeric level `x` by its index."""
    levels = lookup.numeric_levels
    if levels is None or len(levels) == 0:
        return []
    level_array = arrays.define(f"levels{position}", levels)
    return [
        "if (!isnan(x)) {",
        "    int level_index = 0;",
        f"    while (level_index < {len(levels)} && {level_array}[level_index] != x)",
        "        level_index++;",
        "    x = level_index;",
        "}",
    ]


def add_scale_documentation(files: CFileBuilder, quantized_model: QuantizedModel) -> None:
    """Add the scale of each integer input and output to the comment and the macros of `files`."""
    macro_prefix = files.prefix.upper()
    column_names = files.model.encoding.used_column_names
    files.description_lines.append(
        f"Integers saturate at -{INT16_MAX} and {INT16_MAX}. "
        f"{macro_prefix}_MISSING ({MISSING_SENTINEL}) is NaN."
    )
    files.macros.append(f"#define {macro_prefix}_N_COLUMNS {len(column_names)}")
    files.macros.append(f"#define {macro_prefix}_MISSING (-{INT16_MAX} - 1)")

    encoding = quantized_model.encoding
    additional_positions = set(encoding.raw_positions[len(column_names) :])
    for index, position in enumerate(encoding.raw_positions):
        scale = encoding.scales[index]
        macro_stem = f"{macro_prefix}_INPUT_{index}"
        description = _describe_scale(scale)
        if position == files.model.encoding.exposure_position:
            files.description_lines += _wrap_description(
                f"input[{index}]",
                f"the exposure: pass {macro_prefix}_MISSING, and multiply the rate by it",
            )
            continue
        if index != position:
            description = f"the date of input[{position}] again, as {description}"
            cycle_name = PERIOD_NAMES.get(scale.period, "phase")
            labels = ("COLUMN", column_names[position], cycle_name)
            files.labelled_indices.append(LabelledIndex(labels, f"INPUT_AT_{index}", index))
        files.description_lines += _wrap_description(f"input[{index}]", description)
        if scale.period:
            files.macros.append(_generate_seconds_macro(macro_stem, scale))
        # Code that sets only one of a date's inputs, by its offset and step, must not compile.
        is_partial_date = scale.period and position in additional_positions
        if scale.lookup is None and not is_partial_date:
            files.macros += _generate_affine_macros(macro_stem, scale)

    for index, scale in enumerate(quantized_model.output_scales):
        files.description_lines += _wrap_description(f"output[{index}]", _describe_scale(scale))
        files.macros += _generate_affine_macros(f"{macro_prefix}_OUTPUT_{index}", scale)


def _generate_affine_macros(macro_stem: str, scale: QuantizationScale) -> list[str]:
    return [
        f"#define {macro_stem}_OFFSET ({format_literal(scale.offset)})",
        f"#define {macro_stem}_STEP ({format_literal(scale.step)})",
    ]


def _generate_seconds_macro(macro_stem: str, scale: QuantizationScale) -> str:
    """Generate a macro that quantizes a non-negative integer number of seconds."""
    step_count = f"(int32_t)((seconds) % {scale.period:.0f}L) / {scale.step:.0f}"
    integer = f"{step_count} - {scale.offset / scale.step:.0f}"
    return f"#define {macro_stem}_FROM_SECONDS(seconds) ((int16_t)({integer}))"


def _wrap_description(element: str, description: str) -> list[str]:
    return textwrap.wrap(
        f"{element}  {description}",
        _COMMENT_WIDTH,
        initial_indent="  ",
        subsequent_indent="    ",
        break_on_hyphens=False,
    )


def _describe_scale(scale: QuantizationScale) -> str:
    if scale.lookup and scale.lookup.numeric_levels is not None:
        return f"the index of the level in {scale.lookup.numeric_levels.tolist()}"
    if scale.lookup:
        return "the index of the level"
    affine_map = f"{scale.offset!r} + {scale.step!r} x integer"
    if scale.transforms:
        return f"value, transformed as in the wrapper, = {affine_map}"
    if scale.period:
        return f"seconds modulo {scale.period:.0f} = {affine_map}, rounded down"
    return f"value = {affine_map}"
