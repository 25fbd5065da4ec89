"""Synthetic calibration rows for the cases that a model accepts and the user's rows lack.

A unit's range is calibrated on rows, so a case that no row contains could saturate it.
"""

import numpy as np

from mlprune.data import DATE
from mlprune.encoding import (
    SECONDS_PER_HOUR,
    Encoding,
    apply_power_transforms,
    invert_power_transforms,
)
from mlprune.interop.common import list_input_functions
from mlprune.model import Model

_SEED = 0
_UNKNOWN_LEVEL_INDEX = -1
_ROWS_PER_CASE = 4
_MAX_CASE_ROW_COUNT = 20_000  # with more cases than this allows, each gets fewer rows
_COMBINATION_ROW_COUNT = 128
# A date's trend is covered for this multiple of the training period, which costs about 3 bits.
_TREND_HORIZON = 10


def generate_coverage_rows(model: Model, raw_values: np.ndarray) -> np.ndarray:
    """Return altered copies of rows of `raw_values`, the result of `extract_export_inputs`.

    They cover each level, unknown levels, missing values, the training range of each number, the
    extremes of each input's function, the future of a trend and every phase of a calendar. Rows
    that `model` rejects are omitted.
    """
    encoding = model.encoding
    rng = np.random.default_rng(_SEED)
    cases = _find_rare_cases(encoding, raw_values) + _find_extreme_knots(model, raw_values)
    rows_per_case = int(np.clip(_MAX_CASE_ROW_COUNT // max(len(cases), 1), 1, _ROWS_PER_CASE))
    case_rows = rng.choice(raw_values, (len(cases), rows_per_case))
    for rows, (position, value) in zip(case_rows, cases, strict=True):
        rows[:, position] = value
    rows = np.vstack([*case_rows, _generate_combinations(encoding, raw_values, rng)])

    is_accepted = np.isfinite(encode_raw_values(encoding, rows)).all(axis=1)
    if encoding.requires_observed_value:
        is_accepted &= ~np.isnan(rows).all(axis=1)
    return rows[is_accepted]


def encode_raw_values(encoding: Encoding, raw_values: np.ndarray) -> np.ndarray:
    """Compute the unscaled network inputs of `raw_values`, with NaN where they are rejected."""
    position_by_column = {column: i for i, column in enumerate(encoding.used_columns.tolist())}
    inputs = np.zeros((len(raw_values), len(encoding.inputs)))
    for input_index, feature in enumerate(encoding.inputs):
        if feature.is_read_as_number:
            column = raw_values[:, position_by_column[feature.column_index]]
            values = column % feature.period if feature.period else column
            fill = np.nan if feature.fill is None else feature.fill
            values = np.where(np.isnan(column), fill, values.clip(feature.low, feature.high))
            inputs[:, input_index] = apply_power_transforms(feature.transforms, values)
    for column_index, lookup in encoding.level_lookups.items():
        column = raw_values[:, position_by_column[column_index]]
        level_values = np.column_stack([lookup.get_level_values(f) for f in lookup.features])
        # The last row of the table, which the index -1 selects, is for an unknown level.
        table = np.vstack([level_values, lookup.fallback_values[::-1]])
        level_indices = np.nan_to_num(column, nan=len(lookup.levels)).astype(int)
        inputs[:, lookup.input_indices] = table[level_indices]
    return inputs


def _find_rare_cases(encoding: Encoding, raw_values: np.ndarray) -> list[tuple[int, float]]:
    """Return the (position, value) pairs of the cells that too few rows of `raw_values` have."""
    position_by_column = {column: i for i, column in enumerate(encoding.used_columns.tolist())}
    cases: set[tuple[int, float]] = set()
    for column_index, lookup in encoding.level_lookups.items():
        position = position_by_column[column_index]
        column = raw_values[:, position]
        shifted_indices = column[~np.isnan(column)].astype(int) - _UNKNOWN_LEVEL_INDEX
        counts = np.bincount(shifted_indices, minlength=len(lookup.levels) + 1)
        rare_indices = np.flatnonzero(counts < _ROWS_PER_CASE) + _UNKNOWN_LEVEL_INDEX
        cases.update((position, float(index)) for index in rare_indices)
    for feature in encoding.numeric_features.values():
        position = position_by_column[feature.column_index]
        low, high = _add_headroom(raw_values[:, position])
        max_value = feature.training_max
        if encoding.column_kinds[feature.column_index] == DATE:
            max_value += _TREND_HORIZON * (feature.training_max - feature.training_min)
        for bound in (feature.training_min, max_value):
            if np.isfinite(bound) and not low <= bound <= high:
                cases.add((position, bound))

    missing_counts = np.isnan(raw_values).sum(axis=0)
    missing_cases = [
        (position_by_column[column_index], np.nan)
        for column_index in encoding.required_columns
        if missing_counts[position_by_column[column_index]] < _ROWS_PER_CASE
    ]
    return sorted(cases) + missing_cases


def _find_extreme_knots(model: Model, raw_values: np.ndarray) -> list[tuple[int, float]]:
    """Return the (position, value) pairs at which a function far exceeds its range on `raw_values`.

    A knot is skipped if it is beyond both its column's training range and its representable range.
    """
    encoding = model.encoding
    offsets, scales = model.network.get_scaling("input")
    position_by_column = {column: i for i, column in enumerate(encoding.used_columns.tolist())}
    cases = []
    for function in list_input_functions(model.network):
        index = function.input_index
        feature = encoding.numeric_features.get(index)
        if feature is None or feature.period:
            continue
        position = position_by_column[feature.column_index]
        column = raw_values[:, position]
        column = column[~np.isnan(column)].clip(feature.low, feature.high)
        if len(column) == 0:
            continue
        bounds = np.array([*_add_headroom(column), feature.training_min, feature.training_max])
        bounds = bounds[np.isfinite(bounds)]
        unscaled_positions = offsets[index] + scales[index] * function.positions
        raw_positions = invert_power_transforms(feature.transforms, unscaled_positions)
        is_reachable = (raw_positions >= bounds.min()) & (raw_positions <= bounds.max())

        inputs = apply_power_transforms(feature.transforms, column)
        low, high = _add_headroom(function.interpolate((inputs - offsets[index]) / scales[index]))
        for excess in (low - function.values, function.values - high):
            knot_index = np.where(is_reachable, excess, 0).argmax()
            if is_reachable[knot_index] and excess[knot_index] > 0:
                cases.append((position, float(raw_positions[knot_index])))
    return cases


def _add_headroom(values: np.ndarray) -> tuple[float, float]:
    """Return the range that a scale covers if it is calibrated on `values`, ignoring NaN."""
    low = np.nanmin(values, initial=np.inf)
    high = np.nanmax(values, initial=-np.inf)
    margin = max(high - low, 0) / 2
    return low - margin, high + margin


def _generate_combinations(
    encoding: Encoding, raw_values: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return rows of `raw_values` in which all the levels and calendar phases are redrawn."""
    max_period_by_column: dict[int, float] = {}
    for feature in encoding.numeric_features.values():
        if feature.period > max_period_by_column.get(feature.column_index, 0):
            max_period_by_column[feature.column_index] = feature.period
    if not max_period_by_column and len(encoding.level_lookups) < 2:
        return raw_values[:0]

    rows = rng.choice(raw_values, _COMBINATION_ROW_COUNT)
    for position, column_index in enumerate(encoding.used_columns.tolist()):
        if encoding.levels.get(column_index):
            rows[:, position] = rng.integers(len(encoding.levels[column_index]), size=len(rows))
        elif column_index in max_period_by_column:
            delays = rng.uniform(0, max_period_by_column[column_index], len(rows))
            rows[:, position] += delays // SECONDS_PER_HOUR * SECONDS_PER_HOUR
    return rows
