"""Detection of missing-value codes: sentinel numbers such as -200 or 9999."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Distances from a code to the other values of a column, in multiples of those values' range.
_MIN_RELATIVE_DISTANCE = 2
_LARGE_RELATIVE_DISTANCE = 10

# Each column in which a candidate is an outlier adds to its score.
_WEAK_COLUMN_SCORE = 1.0
_STRONG_COLUMN_SCORE = 1.5
_MIN_TOTAL_SCORE = 3

# 0 and ±1 are the endpoints of too many scales to be codes.
_MIN_CODE_MAGNITUDE = 9
_MAX_CODE_DECIMALS = 2
_ROUNDING_TOLERANCE = 1e-7  # Relative, so that a code stored as float32 qualifies.
_LARGE_CODE_THRESHOLD = 1e9
_NINES_PATTERN = r"9+[789](\.9+)?"
_MIN_OCCURRENCE_COUNT = 2
# Unique values that a column needs besides the code. A conventional code needs less evidence.
_MIN_UNIQUE_COUNT = 10
_MIN_UNIQUE_COUNT_IF_CONVENTIONAL = 2

_MIN_TREND_ROW_COUNT = 10
_MIN_TREND_Z_SCORE = 3
_MAX_JSON_INTEGER = 1e15


class MissingCode(NamedTuple):
    """A code is a number that denotes a missing value, except in `exempt_columns`."""

    value: float
    exempt_columns: tuple[str, ...] = ()

    def to_json(self) -> float | dict[str, Any]:
        """Return a JSON-serializable form that `parse_missing_markers` accepts."""
        value = self.value
        if value.is_integer() and abs(value) < _MAX_JSON_INTEGER:
            value = int(value)
        if self.exempt_columns:
            return {"value": value, "except": list(self.exempt_columns)}
        return value


def parse_missing_markers(markers: Any) -> tuple[list[MissingCode], list[str]]:
    """Split one missing-value marker, or an iterable of them, into numeric codes and strings."""
    if np.isscalar(markers) or isinstance(markers, dict):
        markers = [markers]
    codes = []
    text_markers = []
    for marker in markers:
        entry: dict[str, Any] = marker if isinstance(marker, dict) else {"value": marker}
        try:
            value = float(entry["value"])
        except ValueError:
            value = np.nan
        if np.isfinite(value):
            codes.append(MissingCode(value=value, exempt_columns=tuple(entry.get("except", ()))))
        else:
            text_markers.append(str(entry["value"]).strip())
    return codes, text_markers


def detect_missing_codes(
    columns: Sequence[np.ndarray], column_names: Sequence[str]
) -> list[MissingCode]:
    """Detect values that occur repeatedly, far outside the range of several `columns`.

    A column that has values on both sides of a code is exempt from it.
    """
    minima = np.array([np.fmin.reduce(column) for column in columns])
    maxima = np.array([np.fmax.reduce(column) for column in columns])
    codes = []
    for value in find_candidate_codes(minima, maxima):
        extreme_indices = np.flatnonzero((minima == value) | (maxima == value)).tolist()
        if _is_missing_code(value, [columns[index] for index in extreme_indices]):
            exempt_indices = np.flatnonzero((minima < value) & (value < maxima)).tolist()
            exempt_columns = tuple(column_names[index] for index in exempt_indices)
            codes.append(MissingCode(value=value, exempt_columns=exempt_columns))
    return codes


def find_candidate_codes(minima: np.ndarray, maxima: np.ndarray) -> list[float]:
    """Return the plausible codes that are the minimum or the maximum of several columns."""
    extremes = np.concatenate([minima, maxima[maxima > minima]])
    values, counts = np.unique(extremes, return_counts=True)
    shared_extremes = map(float, values[counts > 1])
    return [value for value in shared_extremes if _is_plausible_code(value)]


def _is_plausible_code(value: float) -> bool:
    """Return whether `value` has the magnitude and the few decimals of a manually chosen code."""
    if not _MIN_CODE_MAGNITUDE <= abs(value) < np.inf:
        return False
    rounding_error = abs(round(value, _MAX_CODE_DECIMALS) - value)
    return rounding_error < _ROUNDING_TOLERANCE * abs(value)


def _is_conventional_code(value: float) -> bool:
    """Return whether `value` is negative, very large, or a run of nines such as 999 or 9998.

    Another positive value, such as 100 or 255, is more often the maximum of a scale.
    """
    if value < 0 or value > _LARGE_CODE_THRESHOLD:
        return True
    return re.fullmatch(_NINES_PATTERN, f"{value:.7g}") is not None


def _is_missing_code(value: float, columns: Sequence[np.ndarray]) -> bool:
    """Return whether `value`, an extreme of all `columns`, is an outlier in enough of them."""
    is_conventional = _is_conventional_code(value)
    min_unique_count = _MIN_UNIQUE_COUNT_IF_CONVENTIONAL if is_conventional else _MIN_UNIQUE_COUNT
    # The key is the column's content, so that duplicate columns count once.
    scores: dict[bytes, float] = {}
    for column in columns:
        is_code = column == value
        other_values = np.unique(column[~is_code & np.isfinite(column)])
        if is_code.sum() < _MIN_OCCURRENCE_COUNT or len(other_values) < min_unique_count:
            continue
        with np.errstate(over="ignore"):
            distance = np.abs(other_values[[0, -1]] - value).min()
            relative_distance = distance / (other_values[-1] - other_values[0])
        if relative_distance > _MIN_RELATIVE_DISTANCE:
            is_distant = relative_distance > _LARGE_RELATIVE_DISTANCE
            if is_conventional and (value < 0 or is_distant):
                scores[column.tobytes()] = _STRONG_COLUMN_SCORE
            else:
                scores[column.tobytes()] = _WEAK_COLUMN_SCORE
    if sum(scores.values()) < _MIN_TOTAL_SCORE:
        return False
    return is_conventional or 2 * len(scores) >= len(columns)


def is_consistent_with_target_trend(value: float, column: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether some target extrapolates its linear trend where `column` equals `value`.

    The trend is a least-squares line through the other rows. Its slope must be significant, and the
    mean target at `value` must be significantly beyond the line's value at the nearest end of the
    column's range. At a true code, the target is typical, or at least within the line's range.
    """
    for target in targets.T:
        is_observed = np.isfinite(column) & np.isfinite(target)
        is_code = is_observed & (column == value)
        is_regular = is_observed & (column != value)
        code_count = is_code.sum()
        if code_count < _MIN_OCCURRENCE_COUNT or is_regular.sum() < _MIN_TREND_ROW_COUNT:
            continue
        if not np.ptp(column[is_regular]):
            continue
        column_mean = column[is_regular].mean()
        target_mean = target[is_regular].mean()
        x = column[is_regular] - column_mean
        y = target[is_regular] - target_mean
        slope = x @ y / (x @ x)
        threshold = _MIN_TREND_Z_SCORE * np.std(y - slope * x)

        direction = np.sign(value - column_mean)
        trend_at_boundary = slope * direction * (direction * x).max()
        deviation_at_code = target[is_code].mean() - target_mean
        excess = np.sign(trend_at_boundary) * (deviation_at_code - trend_at_boundary)

        is_slope_significant = abs(slope) * np.sqrt(x @ x) > threshold
        is_excess_significant = excess * np.sqrt(code_count) > threshold
        if is_slope_significant and is_excess_significant:
            return True
    return False
