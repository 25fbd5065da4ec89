"""Conversion of cells to the numbers that a column's schema specifies.

A timestamp becomes seconds since 1970 in UTC, a time of day seconds since midnight, and a duration
seconds.
"""

import datetime
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlprune.data._arrays import BadValueError
from mlprune.data._categories import BOOLEAN_VALUES, normalize_text
from mlprune.data._schema import DURATION, NUMBER, TEXT, TIME_OF_DAY, TIMESTAMP, ColumnSchema

NUMBER_SCHEMA = ColumnSchema(value_type=NUMBER)
TEXT_SCHEMA = ColumnSchema(value_type=TEXT)
DURATION_SCHEMA = ColumnSchema(value_type=DURATION)
TIMESTAMP_SCHEMA = ColumnSchema(value_type=TIMESTAMP)
TIME_OF_DAY_SCHEMA = ColumnSchema(value_type=TIME_OF_DAY)

_SECONDS_PER_DAY = 86_400
_SERIAL_DATE_OF_1970 = 25_569
# A serial date must be within 20 years of the training dates. Days counted from another epoch,
# such as 1960 or 1970, are 60 years or more too early.
_SERIAL_DATE_MARGIN = 20 * 365.25 * _SECONDS_PER_DAY
# These are the years 1973 and 2286. They exclude counts of days, 20240131 and milliseconds.
_MIN_EPOCH_SECONDS = 1e8
_MAX_EPOCH_SECONDS = 1e10


def infer_value_schema(value: object) -> ColumnSchema:
    """Return the schema of a column that has only values like `value`."""
    if isinstance(value, str | bytes):
        return TEXT_SCHEMA
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return DURATION_SCHEMA
    if isinstance(value, datetime.time):
        return TIME_OF_DAY_SCHEMA
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        return ColumnSchema(value_type=TIMESTAMP, time_zone=str(value.tzinfo))
    is_period = hasattr(value, "start_time")
    if isinstance(value, datetime.date | np.datetime64) or is_period:
        return TIMESTAMP_SCHEMA
    return NUMBER_SCHEMA


def to_seconds(values: Any) -> Any:
    """Convert an array or a scalar of `datetime64` or `timedelta64` to seconds, and NaT to NaN."""
    return (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")


def convert_numbers(
    values: np.ndarray,
    source: ColumnSchema,
    expected: ColumnSchema,
    column_label: int | str,
    is_array: bool = False,
) -> np.ndarray:
    """Convert `values`, which are the numbers of `source` cells, to those of `expected` cells.

    `is_array` means that they come from an array, in which seconds stand for temporal values, as
    in the input of an export. Raises `BadValueError` for the first value that is not convertible.
    """
    is_valid: bool | np.ndarray
    converted_values = values
    if source.value_type == NUMBER and expected.value_type == TIMESTAMP:
        converted_values = _convert_to_timestamps(values, expected, is_array)
        is_valid = ~np.isnan(converted_values)
    elif source.value_type == expected.value_type:
        # A naive timestamp could be in local time or in UTC, unless the two are the same.
        is_either_naive = source.time_zone is None or expected.time_zone is None
        is_either_local = source.has_local_time_zone or expected.has_local_time_zone
        is_valid = not (is_either_naive and is_either_local)
    elif source.value_type == DURATION and expected.value_type == TIME_OF_DAY:
        is_valid = (values >= 0) & (values <= _SECONDS_PER_DAY)
    elif source.value_type == TIME_OF_DAY:
        is_valid = expected.value_type == DURATION
    else:
        is_valid = source.value_type == NUMBER and is_array
    if is_valid is True:
        return converted_values

    is_invalid = np.isfinite(values) & np.logical_not(is_valid)
    if not is_invalid.any():
        return converted_values
    row_index = int(is_invalid.argmax())
    description = source.describe_value()
    if source.value_type == NUMBER:
        description = f"the number {values[row_index]:.15g}"
    elif source.value_type == DURATION:
        description = f"a duration of {values[row_index]:.15g} seconds"
    raise create_mismatch_error(description, expected.describe_value(), row_index, column_label)


def convert_objects(
    values: Sequence[Any],
    expected: ColumnSchema | None,
    column_label: int | str,
    is_array: bool = False,
    percent_divisor: float = 100,
) -> np.ndarray:
    """Convert Python objects of any mix of types, none of them missing, to numbers.

    Without `expected`, each is converted by its own type. The `row_index` of a `BadValueError` is
    an index into `values`.
    """
    indices_by_schema = defaultdict(list)
    for index, value in enumerate(values):
        indices_by_schema[infer_value_schema(value)].append(index)

    numbers = np.empty(len(values))
    for source, indices in indices_by_schema.items():
        group = [values[index] for index in indices]
        try:
            if source.value_type == TEXT and expected is not None and has_text_format(expected):
                from mlprune.data.files import parse_text_cells

                numbers[indices] = parse_text_cells(group, expected, column_label, percent_divisor)
                continue
            group_numbers = _to_floats(group, source, column_label)
            if expected is not None and source.value_type != TEXT:
                group_numbers = convert_numbers(
                    group_numbers, source, expected, column_label, is_array
                )
            numbers[indices] = group_numbers
        except BadValueError as error:
            raise BadValueError(error.description, indices[error.row_index], column_label) from None
    return numbers


def has_text_format(schema: ColumnSchema) -> bool:
    """Return whether text in a column of `schema` needs more than `float` to be parsed."""
    has_separators = schema.decimal == "," or schema.thousands_separator is not None
    return schema.is_temporal or has_separators or schema.unit is not None


def create_mismatch_error(
    actual_form: str, expected_form: str, row_index: int, column_label: int | str
) -> BadValueError:
    """Create the error for a cell that cannot be converted to the schema of its column."""
    return BadValueError(f"{actual_form} instead of {expected_form}", row_index, column_label)


def _convert_to_timestamps(
    values: np.ndarray, expected: ColumnSchema, is_array: bool
) -> np.ndarray:
    """Interpret each number as seconds since 1970 or as a spreadsheet serial date, or else NaN."""
    first_timestamp, last_timestamp = expected.timestamp_range or (np.nan, np.nan)
    magnitudes = np.abs(values)
    is_seconds = (magnitudes >= _MIN_EPOCH_SECONDS) & (magnitudes < _MAX_EPOCH_SECONDS)
    if is_seconds.all():
        return values
    is_seconds |= ~np.isfinite(values)
    if is_array:
        is_seconds |= (values >= first_timestamp) & (values <= last_timestamp)

    # Spreadsheets store times to the millisecond.
    serial_days = np.where(is_seconds, np.nan, values.astype(np.float64)) - _SERIAL_DATE_OF_1970
    with np.errstate(over="ignore"):
        serial_seconds = np.round(serial_days * _SECONDS_PER_DAY, 3)
    is_serial = serial_seconds >= first_timestamp - _SERIAL_DATE_MARGIN
    is_serial &= serial_seconds <= last_timestamp + _SERIAL_DATE_MARGIN
    if expected.has_local_time_zone:
        is_serial[:] = False  # A serial date has no time zone.
    return np.select([is_seconds, is_serial], [values, serial_seconds], np.nan)


def _to_floats(values: Sequence[Any], source: ColumnSchema, column_label: int | str) -> np.ndarray:
    """Convert objects that all have the schema `source`, or raise `BadValueError`."""
    if source.is_temporal:
        return np.array([_convert_temporal_value(value) for value in values])
    numbers = np.empty(len(values))
    for index, value in enumerate(values):
        try:
            numbers[index] = float(BOOLEAN_VALUES.get(normalize_text(str(value)), value))
        except TypeError, ValueError:
            raise BadValueError(f"the non-number {value!r}", index, column_label) from None
    return numbers


def _convert_temporal_value(value: Any) -> float:
    """Convert a date, a timestamp, a pandas period, a time of day or a duration to seconds."""
    value = getattr(value, "start_time", value)  # A pandas period is represented by its start.
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if getattr(value, "tzinfo", None):
        return value.timestamp()
    return float(to_seconds(value if isinstance(value, np.generic) else np.datetime64(value)))
