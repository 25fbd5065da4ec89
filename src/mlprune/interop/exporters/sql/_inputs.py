"""The stages that convert a table's columns to a network's unscaled inputs."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sqlglot import exp

from mlprune.data import BOOLEAN_VALUES, MISSING_MARKERS
from mlprune.encoding import CategoricalFeature, Encoding, LevelLookup, PowerTransform
from mlprune.interop.exporters.sql._expressions import (
    Expression,
    Operand,
    add,
    apply_operator,
    call,
    cast,
    clip,
    combine_terms,
    divide,
    exponentiate,
    is_less,
    is_null,
    is_present,
    multiply,
    select_case,
    select_interval,
    subtract,
    to_expression,
)
from mlprune.interop.exporters.sql._stages import StagedQuery

_MAX_FINITE_VALUE = 1e300  # SQL has no literal for infinity.


def add_encoding_stages(
    query: StagedQuery, encoding: Encoding
) -> tuple[list[Expression], list[Expression]]:
    """Return the network's inputs, and a list with any exposure, as columns of the last stage."""
    numeric_columns = sorted({*encoding.numeric_rules.column_indices.tolist()})
    if encoding.exposure_column is not None:
        numeric_columns.append(encoding.exposure_column)
    lookups = encoding.level_lookups
    cells = query.add_stage(
        [_read_number(query, encoding, column_index) for column_index in numeric_columns]
        + [_find_level_index(query, encoding, column_index) for column_index in lookups]
    )
    numbers = dict(zip(numeric_columns, cells, strict=False))
    level_indices = dict(zip(lookups, cells[len(numbers) :], strict=True))
    for number in numbers.values():
        query.require(is_less(call("COALESCE", call("ABS", number), 0), _MAX_FINITE_VALUE))

    inputs = [cast(0, "double")] * len(encoding.inputs)
    missing_conditions: dict[Expression, None] = {}
    rules = encoding.numeric_rules
    for rule_index, input_index in enumerate(rules.input_indices.tolist()):
        feature = encoding.inputs[input_index]
        number = numbers[feature.column_index]
        for code in rules.missing_codes[:, rule_index]:
            if not math.isnan(code):
                number = call("NULLIF", number, code)
        missing_conditions[is_null(number)] = None
        value = number
        if feature.period:
            cycle_count = call("FLOOR", divide(number, feature.period))
            value = subtract(number, multiply(cycle_count, feature.period))
        value = clip(value, feature.low, feature.high)
        inputs[input_index] = select_case([(is_null(number), feature.fill)], value)
    for column_index, lookup in lookups.items():
        level_index = level_indices[column_index]
        missing_conditions[is_less(len(lookup.levels), level_index)] = None
        for input_index, feature in zip(lookup.input_indices, lookup.features, strict=True):
            inputs[input_index] = _look_up_level_value(level_index, lookup, feature)
    if encoding.requires_observed_value and missing_conditions:
        query.require(exp.Not(this=combine_terms(exp.And, list(missing_conditions))))

    exposures = []
    if encoding.exposure_column is not None:
        exposures.append(numbers[encoding.exposure_column])
        query.require(is_less(0, exposures[0]))
    columns = query.add_stage([*inputs, *exposures])
    columns = add_transform_stages(query, columns, [item.transforms for item in encoding.inputs])
    inputs = columns[: len(inputs)]
    for feature, value in zip(encoding.inputs, inputs, strict=True):
        rejects_levels = isinstance(feature, CategoricalFeature) and feature.unknown_fill is None
        if feature.fill is None or rejects_levels:
            query.require(is_present(value))
    return inputs, columns[len(inputs) :]


def add_transform_stages(
    query: StagedQuery,
    columns: list[Expression],
    transform_chains: Sequence[Sequence[PowerTransform]],
    inverse: bool = False,
) -> list[Expression]:
    """Apply each chain of transforms, or its inverse, to one of the first `columns`."""
    for step in range(max(map(len, transform_chains), default=0)):
        expressions = list(columns)
        for index, chain in enumerate(transform_chains):
            if step >= len(chain):
                continue
            if inverse:
                transform = chain[-1 - step]
                x = _apply_power_transform(columns[index], transform, inverse)
                expressions[index] = add(multiply(x, transform.scale), transform.offset)
            else:
                transform = chain[step]
                x = divide(subtract(columns[index], transform.offset), transform.scale)
                expressions[index] = _apply_power_transform(x, transform, inverse)
        columns = query.add_stage(expressions)
        for chain, column in zip(transform_chains, columns, strict=False):
            if step < len(chain):
                query.require(is_present(column))
    return columns


def _apply_power_transform(x: Expression, transform: PowerTransform, inverse: bool) -> Expression:
    """Apply a transform or its inverse, without its scaling. It is NULL outside its domain."""
    apply_box_cox = _invert_box_cox if inverse else _apply_box_cox
    if not transform.is_yeo_johnson:
        return apply_box_cox(x, transform.power)

    def apply_branch(magnitude: Expression, power: float) -> Expression:
        if inverse:
            return subtract(apply_box_cox(magnitude, power), 1)
        return apply_box_cox(add(magnitude, 1), power)

    negative_branch = subtract(0, apply_branch(subtract(0, x), 2 - transform.power))
    return select_case([(is_less(x, 0), negative_branch)], apply_branch(x, transform.power))


def _apply_box_cox(x: Expression, power: float) -> Expression:
    if power == 0:
        return select_case([(is_less(0, x), exp.Ln(this=x))])
    return divide(subtract(_raise_to_power(x, power), 1), power)


def _invert_box_cox(x: Expression, power: float) -> Expression:
    if power == 0:
        return exponentiate(x)
    return _raise_to_power(add(multiply(x, power), 1), 1 / power)


def _raise_to_power(base: Expression, power: float) -> Expression:
    """Return the power, or NULL where a database would raise an error."""
    result = call("POWER", base, power)
    if float(power).is_integer():
        return result if power > 0 else select_case([(0, None)], result, base)
    is_defined = apply_operator(exp.GTE if power > 0 else exp.GT, base, 0)
    return select_case([(is_defined, result)])


def _read_number(query: StagedQuery, encoding: Encoding, column_index: int) -> Expression:
    name = encoding.column_names[column_index]
    column = query.get_source_column(name)
    schema = encoding.schema.columns.get(name)
    if schema is not None and schema.is_temporal:
        return query.database.read_seconds(column, schema.value_type)
    may_be_boolean = all(
        feature.training_max in (0, 1, math.inf)
        for feature in encoding.inputs
        if feature.column_index == column_index
    )
    return query.database.read_number(column, may_be_boolean)


def _find_level_index(query: StagedQuery, encoding: Encoding, column_index: int) -> Expression:
    """Return the level index of a column's cell, as `LevelLookup` defines it."""
    lookup = encoding.level_lookups[column_index]
    unknown_index = len(lookup.levels)
    missing_index = unknown_index + 1
    if lookup.numeric_levels is not None:
        number = _read_number(query, encoding, column_index)
        numeric_branches = zip(lookup.numeric_levels, range(unknown_index), strict=True)
        index = select_case(numeric_branches, unknown_index, number)
        return select_case([(is_null(number), missing_index)], index)

    column = query.get_source_column(encoding.column_names[column_index])
    text = cast(column, "text")
    fallback: Operand = unknown_index
    if not lookup.is_exact:
        markers = list(map(to_expression, sorted(MISSING_MARKERS)))
        is_marker = exp.In(this=exp.Trim(this=text), expressions=markers)
        fallback = select_case([(is_marker, missing_index)], unknown_index)
    exact_branches, folded_branches = _list_level_branches(lookup)
    fallback = select_case(folded_branches, fallback, _fold_text(text))
    index = select_case(exact_branches, fallback, text)
    return select_case([(is_null(column), missing_index)], index)


def _list_level_branches(
    lookup: LevelLookup,
) -> tuple[list[tuple[Operand, Operand]], list[tuple[Operand, Operand]]]:
    """Return the spellings that match a cell exactly and those that match it folded, by index."""
    matcher = lookup.matcher
    spellings = defaultdict[int, set[str]](set)
    for index in [*matcher.index_by_text_key.values(), *matcher.index_by_number.values()]:
        spellings[index].add(lookup.levels[index])
    for number, index in matcher.index_by_number.items():
        spellings[index].add(str(number))
        if float(number).is_integer():
            spellings[index] |= {str(int(number)), f"{int(number)}.0"}
        spellings[index] |= {text for text, value in BOOLEAN_VALUES.items() if value == number}

    exact_branches: list[tuple[Operand, Operand]] = [
        (level, index) for index, level in enumerate(lookup.levels) if index not in spellings
    ]
    # Databases fold other characters than ASCII in different ways, so they fold those themselves.
    index_by_key = {
        text.strip(" ").lower() if text.isascii() else _fold_text(to_expression(text)): index
        for index, texts in sorted(spellings.items())
        for text in sorted(texts)
    }
    return exact_branches, list(index_by_key.items())


def _fold_text(text: Expression) -> Expression:
    return exp.Lower(this=exp.Trim(this=text))


def _look_up_level_value(
    level_index: Expression, lookup: LevelLookup, feature: CategoricalFeature
) -> Expression:
    """Return the value of `feature` for a level index, by a search among runs of equal values."""
    fallbacks = np.array([feature.unknown_fill, feature.fill], float)
    values = np.append(lookup.get_level_values(feature), fallbacks)
    run_starts = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
    value = select_interval(level_index, run_starts[1:].tolist(), values[run_starts].tolist())
    return cast(value, "double")
