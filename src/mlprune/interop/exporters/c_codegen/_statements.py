"""Generation of C fragments: literals, loops, functions, feature encoding and power transforms."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mlprune.encoding import Encoding, LevelLookup, PowerTransform
from mlprune.model import Model

# Defines a constant array from a name and values, and returns its C identifier.
type ArrayDefiner = Callable[[str, np.ndarray], str]


def get_c_float_type(is_float32: bool) -> tuple[str, str]:
    """Return the name of the C type, and the suffix of its literals and math functions."""
    return ("float", "f") if is_float32 else ("double", "")


def format_literal(value: float | np.number) -> str:
    """Return the shortest C literal that round-trips, regardless of NumPy's print options."""
    if isinstance(value, np.integer):
        return str(int(value))
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    if isinstance(value, np.float32):
        return f"{float(np.format_float_scientific(value))!r}f"
    return repr(float(value))


def format_clip(low: int | str, high: int | str) -> str:
    """Return the C expression that clips `x` to the range from `low` to `high`."""
    return f"x < {low} ? {low} : x > {high} ? {high} : x"


def indent_lines(lines: Iterable[str]) -> list[str]:
    """Indent `lines` by one level."""
    return [f"    {line}" for line in lines]


def generate_function(signature: str, body: Sequence[str]) -> list[str]:
    """Generate the lines of a function definition."""
    return [signature, "{", *indent_lines(body), "}"]


def generate_loop(count: int, body: Sequence[str]) -> list[str]:
    """Generate a loop that runs `body` for each `j` in `range(count)`. The caller declares `j`."""
    return [f"for (j = 0; j < {count}; j++) {{", *indent_lines(body), "}"]


def generate_encoding_statements(
    encoding: Encoding, define_array: ArrayDefiner, is_float32: bool
) -> list[str]:
    """Generate the statements that encode the C array `input` into a new array `features`.

    `input` has one number per used column, and `features` has one per network input. A row that
    `encoding` rejects gets a NaN feature, which the layers propagate to every output.
    """
    scalar_type, _ = get_c_float_type(is_float32)
    used_columns = encoding.used_columns.tolist()
    position_by_column = {column: position for position, column in enumerate(used_columns)}
    statements = [f"{scalar_type} features[{len(encoding.inputs)}] = {{0}};"]
    if encoding.requires_observed_value:
        statements.append("int has_observed_value = 0;")
    if len(encoding.numeric_rules.input_indices):
        statements += _generate_numeric_loop(encoding, position_by_column, define_array, is_float32)
    for input_index, feature in encoding.transformed_features.items():
        variable = f"features[{input_index}]"
        statements += generate_power_transform_statements(
            variable, feature.transforms, is_float32=is_float32
        )
        statements.append(f"if (isinf({variable})) {variable} = NAN;")
    for column_index, lookup in encoding.level_lookups.items():
        position = position_by_column[column_index]
        statements += _generate_level_lookup(position, lookup, define_array, scalar_type)
        if encoding.requires_observed_value:
            statements.append(f"if (!isnan(input[{position}])) has_observed_value = 1;")
    if encoding.requires_observed_value:
        statements.append("if (!has_observed_value) features[0] = NAN;")
    return statements


def _generate_numeric_loop(
    encoding: Encoding,
    position_by_column: dict[int, int],
    define_array: ArrayDefiner,
    is_float32: bool,
) -> list[str]:
    """Generate the loop that imputes, wraps and clips the numeric inputs."""
    rules = encoding.numeric_rules
    scalar_type, suffix = get_c_float_type(is_float32)
    missing_conditions = ["isnan(x)"]
    for code_index, codes in enumerate(rules.missing_codes):
        code_array = define_array(f"missing_code{code_index}", codes)
        missing_conditions.append(f"x == {code_array}[j]")
    clip_statements = []
    for comparison, name, bounds in (("<", "low", rules.low), (">", "high", rules.high)):
        if np.isfinite(bounds).any():
            bound = f"{define_array(name, bounds)}[j]"
            clip_statements.append(f"if (x {comparison} {bound}) x = {bound};")

    observed_statements = []
    if encoding.requires_observed_value:
        observed_statements.append("has_observed_value = 1;")
    if rules.period.any():
        period = f"{define_array('period', rules.period)}[j]"
        observed_statements += [
            f"if ({period} > 0) x = fmod{suffix}(x, {period});",
            f"if (x < 0) x += {period};",
        ]
    observed_statements += clip_statements

    positions = np.array([position_by_column[column] for column in rules.column_indices.tolist()])
    position_array = define_array("column", positions)
    fill_array = define_array("fill", rules.fill)
    input_index_array = define_array("feature_index", rules.input_indices)
    body = [
        f"{scalar_type} x = input[{position_array}[j]];",
        f"if ({' || '.join(missing_conditions)}) x = {fill_array}[j];",
        "else if (isinf(x)) x = NAN;",
    ]
    if observed_statements:
        body += ["else {", *indent_lines(observed_statements), "}"]
    body.append(f"features[{input_index_array}[j]] = x;")
    return generate_loop(len(positions), body)


def _generate_level_lookup(
    position: int, lookup: LevelLookup, define_array: ArrayDefiner, scalar_type: str
) -> list[str]:
    """Generate a linear search for the level in `input[position]`, which then sets its inputs."""
    raw_value = f"input[{position}]"
    level_count = len(lookup.levels)
    if lookup.numeric_levels is None or level_count == 0:
        key = f"({scalar_type})j"
    else:
        level_array = define_array(f"levels{position}", lookup.numeric_levels)
        key = f"{level_array}[j]"

    known_level_statements = []
    for pass_index, (input_indices, values) in enumerate(lookup.scatter_passes):
        suffix = f"{position}_{pass_index}"
        index_array = define_array(f"level_feature{suffix}", input_indices[:level_count])
        if (values[input_indices >= 0] == 1).all():
            value = "1"
        else:
            value_array = define_array(f"level_value{suffix}", values[:level_count])
            value = f"{value_array}[j]"
        known_level_statements.append(
            f"if ({index_array}[j] >= 0) features[{index_array}[j]] = {value};"
        )

    unknown_fills, missing_fills = lookup.fallback_values
    unknown_array = define_array(f"unknown_fill{position}", unknown_fills)
    fill_array = define_array(f"missing_fill{position}", missing_fills)
    index_array = define_array(f"feature_index{position}", np.array(lookup.input_indices))
    fallback_value = f"isnan({raw_value}) ? {fill_array}[j] : {unknown_array}[j]"
    fallback_loop = generate_loop(
        len(lookup.input_indices), [f"features[{index_array}[j]] = {fallback_value};"]
    )
    return [
        f"for (j = 0; j != {level_count} && {raw_value} != {key}; j++) {{}}",
        f"if (j != {level_count}) {{",
        *indent_lines(known_level_statements),
        "} else {",
        *indent_lines(fallback_loop),
        "}",
    ]


def generate_final_statements(model: Model) -> list[str]:
    """Generate the statements that uncross the quantiles in `output`, or apply the exposure."""
    statements = [
        f"if (output[{index}] < output[{index - 1}]) output[{index}] = output[{index - 1}];"
        for index in range(1, len(model.targets.quantiles))
    ]
    if model.encoding.exposure_position is not None:
        exposure = f"input[{model.encoding.exposure_position}]"
        factor = f"{exposure} > 0 && !isinf({exposure}) ? {exposure} : NAN"
        statements += [f"output[{index}] *= {factor};" for index in range(model.network.n_outputs)]
    return statements


def generate_power_transform_statements(
    variable: str,
    transforms: Sequence[PowerTransform],
    inverse: bool = False,
    is_float32: bool = False,
) -> list[str]:
    """Generate the statements that apply `transforms`, or their inverse, to `variable` in place."""
    _, suffix = get_c_float_type(is_float32)

    def format_float(value: float) -> str:
        return format_literal(np.float32(value) if is_float32 else value)

    def format_box_cox(argument: str, power: float) -> str:
        if power == 0:
            function = "exp" if inverse else "log"
            return f"{function}{suffix}({argument})"
        literal = format_float(power)
        if inverse:
            return f"pow{suffix}({literal} * ({argument}) + 1, {format_float(1 / power)})"
        return f"(pow{suffix}({argument}, {literal}) - 1) / {literal}"

    def format_transform(transform: PowerTransform) -> str:
        if not transform.is_yeo_johnson:
            return format_box_cox(variable, transform.power)
        if inverse:
            negative_branch = format_box_cox(f"-{variable}", 2 - transform.power)
            positive_branch = format_box_cox(variable, transform.power)
            return f"{variable} < 0 ? 1 - {negative_branch} : {positive_branch} - 1"
        negative_branch = format_box_cox(f"1 - {variable}", 2 - transform.power)
        positive_branch = format_box_cox(f"1 + {variable}", transform.power)
        return f"{variable} < 0 ? -({negative_branch}) : {positive_branch}"

    statements = []
    for transform in reversed(transforms) if inverse else transforms:
        offset = format_float(transform.offset)
        scale = format_float(transform.scale)
        if inverse:
            statements.append(f"{variable} = {format_transform(transform)};")
            statements.append(f"{variable} = {variable} * {scale} + {offset};")
        else:
            statements.append(f"{variable} = ({variable} - {offset}) / {scale};")
            statements.append(f"{variable} = {format_transform(transform)};")
    return statements
