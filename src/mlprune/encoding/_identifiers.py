"""Detection of columns that identify a row, such as keys and row numbers, and are not features."""

import re

import numpy as np

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.data import take_rows

_MIN_ROW_COUNT = 10
# The fractions of distinct values above which text, or a column named as one, is an identifier.
_TEXT_DISTINCT_FRACTION = 0.9
_NAMED_DISTINCT_FRACTION = 0.5

# The test of whether the targets depend on a column compares their means in about eight bins, so
# its statistic is chi-squared with about seven degrees of freedom.
_BIN_COUNT = 8
_MIN_BIN_SIZE = 5
_CHI_SQUARED_THRESHOLD = 25
# Rows are sorted by class if the targets change less than once in this many rows.
_MIN_SORTED_RUN_LENGTH = 10
# Prevents division by zero.
_EPSILON = 1e-30

_IDENTIFIER_WORDS = {"id", "uuid", "guid", "identifier"}
_ROW_NUMBER_WORDS = {"index", "idx", "row", "rownames", "unnamed", "no", "nr", "serial", "key", "#"}
_SPREADSHEET_DATE_RANGE = (20_000, 75_000)
_YYYYMMDD_DATE_RANGE = (1900_01_01, 2100_12_31)
# The names of quantities that are often sampled on a regular grid, and so resemble row numbers.
_GRID_VARIABLE_PATTERN = re.compile(
    r"[xtn]\d*|.*(year|age|time|day|week|month|hour|minute|second|step|epoch|cycle|degree|angle"
    r"|temp|temperature|depth|dose|size|length|distance|frequency|wavelength)s?( .*)?"
)


def is_identifier_name(column_name: str) -> bool:
    """Return whether `column_name` starts or ends with a word such as "id"."""
    return _has_boundary_word(_split_words(column_name), _IDENTIFIER_WORDS)


def detect_identifier_column(
    column_name: str, values: np.ndarray, targets: np.ndarray | None = None
) -> Diagnostic | None:
    """Return the reason to exclude a column as an identifier, or None if it is a feature."""
    if values.dtype.kind in "fiu":
        finite_mask = np.isfinite(values)
        finite_targets = take_rows(targets, finite_mask)
        return _detect_numeric_identifier(column_name, values[finite_mask], finite_targets)

    labels = [value for value in values.tolist() if isinstance(value, str)]
    if len(labels) < _MIN_ROW_COUNT:
        return None
    distinct_fraction = len(set(labels)) / len(labels)
    if is_identifier_name(column_name):
        max_distinct_fraction = _NAMED_DISTINCT_FRACTION
    else:
        max_distinct_fraction = _TEXT_DISTINCT_FRACTION
    if distinct_fraction > max_distinct_fraction:
        return create_diagnostic("unique_text_column")
    return None


def _detect_numeric_identifier(
    column_name: str, values: np.ndarray, targets: np.ndarray | None
) -> Diagnostic | None:
    """Return the reason to exclude finite `values` as dates, identifiers or row numbers, if any."""
    if len(values) < _MIN_ROW_COUNT or (values != np.floor(values)).any():
        return None
    words = _split_words(column_name)
    distinct_values = np.unique(values).astype(np.float64)
    minimum = distinct_values[0]
    maximum = distinct_values[-1]

    is_in_date_range = any(
        earliest <= minimum and maximum <= latest
        for earliest, latest in (_SPREADSHEET_DATE_RANGE, _YYYYMMDD_DATE_RANGE)
    )
    if is_in_date_range and _has_boundary_word(words, {"date"}):
        return create_diagnostic("numeric_date_column")

    distinct_fraction = len(distinct_values) / len(values)
    if is_identifier_name(column_name) and distinct_fraction > _NAMED_DISTINCT_FRACTION:
        return create_diagnostic("named_identifier_column")

    # The replacement rejoins names such as "x1", which are split into two words.
    normalized_name = " ".join(words).replace("x ", "x")
    if distinct_fraction < 1 or _GRID_VARIABLE_PATTERN.fullmatch(normalized_name):
        return None
    is_consecutive = minimum in (0, 1) and maximum - minimum == len(distinct_values) - 1
    if _is_row_number(words, values, is_consecutive, targets):
        return create_diagnostic("row_number_column")
    return None


def _is_row_number(
    words: list[str], values: np.ndarray, is_consecutive: bool, targets: np.ndarray | None
) -> bool:
    """Return whether a column of distinct integers, whose name has `words`, numbers the rows.

    `is_consecutive` says that the values are a permutation of a range that starts at 0 or 1.
    """
    if words and (words[0] == "unnamed" or _ROW_NUMBER_WORDS.issuperset(words)):
        return True
    if words and words[-1] in _ROW_NUMBER_WORDS:
        # Many measurements have names that end in "index" or "no", so the values must agree.
        return is_consecutive or _is_strictly_increasing(values)
    if not is_consecutive:
        return False
    return targets is None or not _has_target_dependence(values, targets)


def _has_target_dependence(values: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether rows with similar `values` have similar targets, other than by sorting."""
    target_steps = np.diff(targets, axis=0)
    change_count = np.count_nonzero(target_steps.any(axis=1))
    is_sorted_by_class = _MIN_SORTED_RUN_LENGTH * change_count < len(target_steps)
    if is_sorted_by_class and _is_strictly_increasing(values):
        return False

    centered_targets = targets[np.argsort(values)] - targets.mean(axis=0)
    bin_starts = np.arange(0, len(values), max(_MIN_BIN_SIZE, len(values) // _BIN_COUNT))
    bin_sums = np.add.reduceat(centered_targets, bin_starts)
    bin_sizes = np.diff(bin_starts, append=len(values))
    between_sum_of_squares = (bin_sums**2 / bin_sizes[:, None]).sum(axis=0)
    chi_squared = between_sum_of_squares / (centered_targets.var(axis=0) + _EPSILON)
    return bool(chi_squared.max() > _CHI_SQUARED_THRESHOLD)


def _is_strictly_increasing(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _split_words(column_name: str) -> list[str]:
    """Split a name in snake case, camel case or plain text into lowercase words and numbers."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(column_name))
    return re.findall(r"[a-z]+|\d+|#", spaced_name.lower())


def _has_boundary_word(words: list[str], keywords: set[str]) -> bool:
    """Return whether the first or the last of `words` is one of `keywords`."""
    return bool(words) and (words[0] in keywords or words[-1] in keywords)
