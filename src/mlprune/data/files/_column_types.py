"""Inference of a column's type from its first rows, and conversion to that type."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlprune.data import (
    DURATION,
    MISSING_MARKERS,
    NUMBER,
    TEXT,
    TIME_OF_DAY,
    TIMESTAMP,
    UTC,
    BadValueError,
    ColumnSchema,
    convert_numbers,
    to_level_name,
)
from mlprune.data.files._dates import (
    describe_expected_date,
    infer_temporal_format,
    parse_temporal_text,
)
from mlprune.data.files._numbers import (
    NUMERIC_MISSING_MARKERS,
    contains_substring,
    find_other_unit,
    infer_number_schema,
    parse_numbers,
    parse_plain_numbers,
    resolve_decimal_mark,
)

_FLOAT_TYPES = (pa.float64(), pa.float32())
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_PLAIN_NUMBER_PATTERN = r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$"
_MICROSECONDS_PER_SECOND = 1e6
_TRIMMED_CHARACTERS = " \t\r\n\0\u00a0"
_MAX_EXCERPT_LENGTH = 60
_FRACTION_SAMPLE_ROW_COUNT = 10_000
# Integers with at most this many unique values may be categories.
_MAX_LOW_CARDINALITY = 10


@dataclass(frozen=True)
class ColumnType:
    """A column type is the schema of a column in a file, with the details needed to parse it.

    `is_plain_numeric` means that the CSV parser can convert the column to floats itself.
    `has_ambiguous_dates` means that the order of day and month in `schema` is a guess.
    """

    schema: ColumnSchema
    is_plain_numeric: bool = False
    has_ambiguous_dates: bool = False


TEXT_TYPE = ColumnType(schema=ColumnSchema(value_type=TEXT))


class ColumnConverter:
    """Infer the types of raw Arrow columns, and convert columns to those types.

    `missing_markers` holds the user's additional non-numeric markers. `not_missing` and `day_first`
    are as in `Files`.
    """

    def __init__(
        self,
        missing_markers: Sequence[str],
        not_missing: Sequence[str],
        day_first: bool | None,
        percent_divisor: float,
    ) -> None:
        text_markers = {*MISSING_MARKERS, *missing_markers} - {*not_missing}
        self.text_missing_markers = pa.array(sorted(text_markers), pa.string())
        self.numeric_missing_markers = pa.array([*NUMERIC_MISSING_MARKERS, *missing_markers])
        self.day_first = day_first
        self.percent_divisor = percent_divisor

    def infer_type(self, column: pa.Array, decimal: str | None) -> ColumnType:
        """Infer the type of a column from `column`, its first rows."""
        if pa.types.is_temporal(column.type):
            return ColumnType(schema=_get_temporal_schema(column.type))
        if _is_numeric_type(column.type):
            has_fractions = decimal is not None and _has_fractions(column)
            return _create_plain_numeric_type(decimal, has_fractions)
        if column.type not in _STRING_TYPES:
            return TEXT_TYPE
        text = _clean_text(column, self.numeric_missing_markers).drop_null()
        if len(text) == 0:
            # "None" is a missing value among numbers, but a level in a text column.
            if pc.any(pc.equal(_to_strings(column), "None")).as_py():
                return TEXT_TYPE
            return _create_plain_numeric_type(decimal, has_fractions=False)
        if parse_plain_numbers(text, decimal) is not None:
            return _create_plain_numeric_type(decimal, contains_substring(text, decimal or "."))
        if _is_numeric_text(text, decimal or "."):
            return ColumnType(schema=infer_number_schema(text, decimal))
        temporal_format = infer_temporal_format(text, self.day_first)
        if temporal_format is None:
            return TEXT_TYPE
        return ColumnType(
            schema=temporal_format.schema, has_ambiguous_dates=temporal_format.is_ambiguous
        )

    def resolve_type(
        self, column: pa.Array, decimal: str | None, schema: ColumnSchema
    ) -> ColumnType:
        """Return the type of a column that has the stored `schema`, given its first rows.

        The rows only settle an order of day and month that `schema` lacks, if they can.
        """
        if schema.value_type == TEXT:
            return TEXT_TYPE
        if pa.types.is_temporal(column.type):
            # The column keeps its own type, which a model compares with its schema.
            return self.infer_type(column, decimal)
        if schema.value_type == NUMBER:
            is_plain_numeric = self.infer_type(column, decimal).is_plain_numeric
            return ColumnType(schema=schema, is_plain_numeric=is_plain_numeric)
        day_first = schema.day_first if self.day_first is None else self.day_first
        if day_first is None:
            inferred_type = self.infer_type(column, decimal)
            if not inferred_type.has_ambiguous_dates:
                day_first = inferred_type.schema.day_first
        return ColumnType(schema=replace(schema, day_first=day_first))

    def count_missing_markers(self, column: pa.Array) -> dict[str, int]:
        """Count the occurrences of each non-empty missing-value marker in a text column."""
        text = _clean_text(column, pa.array([""]))
        markers = text.filter(pc.is_in(text, self.text_missing_markers))
        return {entry["values"]: entry["counts"] for entry in markers.value_counts().to_pylist()}

    def to_numeric(self, column: pa.Array, decimal: str | None) -> pa.Array:
        """Convert `column` to floats, with null for each cell that is not a number."""
        if not _is_numeric_type(column.type):
            text = _clean_text(column, self.numeric_missing_markers)
            values, _ = parse_numbers(text, decimal, self.percent_divisor)
            return values
        if column.type in _FLOAT_TYPES:
            return column
        return column.cast(pa.float64(), safe=False)

    def convert(
        self, column: pa.Array, column_label: int | str, schema: ColumnSchema, decimal: str | None
    ) -> pa.Array:
        """Convert `column` to the floats, strings or temporal values that `schema` specifies.

        `decimal` is the file's decimal mark. Raises `BadValueError` for the first cell that cannot
        be converted.
        """
        if pa.types.is_nested(column.type):
            raise ValueError(f"it holds {column.type}, not one value per row")
        if schema.value_type == TEXT:
            return _clean_text(column, self.text_missing_markers)
        if schema.value_type == NUMBER and _is_numeric_type(column.type):
            return self.to_numeric(column, decimal)
        if schema.is_temporal and pa.types.is_temporal(column.type):
            return _normalize_temporal_type(column)

        text = _clean_text(column, self.numeric_missing_markers)
        if schema.value_type == NUMBER:
            values = self._parse_numbers(text, column_label, schema, decimal)
        else:
            values = _parse_temporal_cells(text, column_label, schema)
        if values.null_count > text.null_count:
            is_unparsed = pc.and_(values.is_null(), text.is_valid())
            row_index = pc.index(is_unparsed, True).as_py()
            cell = text[row_index].as_py()
            expected_values = "among numbers"
            if schema.is_temporal:
                expected_values = describe_expected_date(cell, schema)
            description = f"the text {cell[:_MAX_EXCERPT_LENGTH]!r} {expected_values}"
            raise BadValueError(description, row_index, column_label)
        return values

    def _parse_numbers(
        self, text: pa.Array, column_label: int | str, schema: ColumnSchema, decimal: str | None
    ) -> pa.Array:
        """Parse numbers and booleans, and raise `BadValueError` for a unit not that of `schema`."""
        decimal = resolve_decimal_mark(text, schema, decimal)
        values, unit = parse_numbers(text, decimal, self.percent_divisor)
        if schema.unit and unit != schema.unit and (mismatch := find_other_unit(text, schema.unit)):
            row_index, other_unit = mismatch
            description = f"the unit {other_unit!r} instead of {schema.unit!r}"
            raise BadValueError(description, row_index, column_label)
        if values.null_count == text.null_count:
            return values
        boolean_values = pc.index_in(pc.utf8_lower(text), pa.array(["false", "true"]))
        return pc.coalesce(values, boolean_values.cast(pa.float64()))


def parse_text_cells(
    cells: Sequence[str | bytes],
    schema: ColumnSchema,
    column_label: int | str,
    percent_divisor: float,
) -> np.ndarray:
    """Parse the strings of an in-memory column as a file's, and return numbers or seconds."""
    converter = ColumnConverter(
        missing_markers=(), not_missing=(), day_first=None, percent_divisor=percent_divisor
    )
    text = pa.array(map(to_level_name, cells), pa.string())
    try:
        if schema.is_temporal:
            schema = converter.resolve_type(text, None, schema).schema
        values = converter.convert(text, column_label, schema, None)
    except BadValueError:
        raise
    except ValueError as error:
        raise ValueError(f"Cannot read column {column_label!r}: {error}.") from None
    if not schema.is_temporal:
        return values.to_numpy(zero_copy_only=False)
    return values.cast(pa.int64()).to_numpy(zero_copy_only=False) / _MICROSECONDS_PER_SECOND


def _parse_temporal_cells(
    text: pa.Array, column_label: int | str, schema: ColumnSchema
) -> pa.Array:
    """Parse dates, times of day or durations. Among dates, a number may be a serial date."""
    if schema.value_type != TIMESTAMP:
        return parse_temporal_text(text, schema)
    if schema.timestamp_range is None:
        timestamps = parse_temporal_text(text, schema)
    else:
        point_text = pc.replace_substring(text, ",", ".")
        is_number = pc.match_substring_regex(point_text, _PLAIN_NUMBER_PATTERN)
        timestamps = parse_temporal_text(pc.if_else(is_number, None, text), schema)
        if pc.any(is_number).as_py():
            numbers = pc.if_else(is_number, point_text, None).cast(pa.float64())
            timestamps = pc.coalesce(timestamps, _to_timestamps(numbers, column_label, schema))
    return timestamps if schema.time_zone is None else timestamps.cast(pa.timestamp("us", UTC))


def _to_timestamps(numbers: pa.Array, column_label: int | str, schema: ColumnSchema) -> pa.Array:
    """Convert serial dates and seconds since 1970, or raise `BadValueError` for other numbers."""
    values = numbers.to_numpy(zero_copy_only=False)
    seconds = convert_numbers(values, ColumnSchema(value_type=NUMBER), schema, column_label)
    microseconds = pa.array(np.round(seconds * _MICROSECONDS_PER_SECOND), from_pandas=True)
    return microseconds.cast(pa.int64()).cast(pa.timestamp("us"))


@cache
def _create_plain_numeric_type(decimal: str | None, has_fractions: bool) -> ColumnType:
    schema = ColumnSchema(value_type=NUMBER, decimal=decimal, has_fractions=has_fractions)
    return ColumnType(schema=schema, is_plain_numeric=True)


def _has_fractions(column: pa.Array) -> bool:
    """Return whether the first rows of a numeric column have a value that is not an integer."""
    if column.type not in _FLOAT_TYPES:
        return False
    values = column[:_FRACTION_SAMPLE_ROW_COUNT].to_numpy(zero_copy_only=False)
    return bool((values > np.floor(values)).any())


def _get_temporal_schema(dtype: pa.DataType) -> ColumnSchema:
    """Return the schema of a column that has a temporal Arrow type."""
    if pa.types.is_duration(dtype):
        return ColumnSchema(value_type=DURATION)
    if pa.types.is_time(dtype):
        return ColumnSchema(value_type=TIME_OF_DAY)
    return ColumnSchema(value_type=TIMESTAMP, time_zone=getattr(dtype, "tz", None))


@cache
def _is_numeric_type(dtype: pa.DataType) -> bool:
    """Return whether `dtype` can be cast to floats, which includes booleans and nulls."""
    return (
        pa.types.is_floating(dtype)
        or pa.types.is_integer(dtype)
        or pa.types.is_boolean(dtype)
        or pa.types.is_decimal(dtype)
        or pa.types.is_null(dtype)
    )


def _clean_text(column: pa.Array, missing_markers: pa.Array) -> pa.Array:
    """Convert `column` to trimmed, normalized strings, with null in place of `missing_markers`."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    text = pc.utf8_trim(_to_strings(column), _TRIMMED_CHARACTERS)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = _normalize_unicode(text)
    return pc.if_else(pc.is_in(text, missing_markers), None, text)


def _to_strings(column: pa.Array) -> pa.Array:
    """Convert `column` to strings. Other values get the level names that they have in a frame."""
    if pa.types.is_dictionary(column.type):
        return _to_strings(column.dictionary).take(column.indices)
    if column.type in _STRING_TYPES:
        return column.cast(pa.string())
    series = pa.table([column], ["values"]).to_pandas()["values"]
    codes, unique_values = series.factorize()
    level_names = pa.array(map(to_level_name, unique_values), pa.string())
    return level_names.take(pa.array(codes, mask=codes < 0))


def _normalize_unicode(text: pa.Array) -> pa.Array:
    """Normalize `text` to NFC, because systems differ in how they encode accented letters."""
    encoded_text = text.dictionary_encode()
    levels = [unicodedata.normalize("NFC", level) for level in encoded_text.dictionary.to_pylist()]
    return pa.array(levels, pa.string()).take(encoded_text.indices)


def _is_numeric_text(text: pa.Array, decimal: str) -> bool:
    """Return whether `text` is a numeric column, in which any non-numbers are data-entry errors.

    The alternative is a categorical column that mixes integers with levels such as "5+".
    """
    digit_cell_count = pc.sum(pc.match_substring_regex(text, r"\pN")).as_py()
    if 2 * digit_cell_count < len(text):
        return False
    values, _ = parse_numbers(text, decimal)
    invalid_count = values.null_count
    if invalid_count == 0:
        return True
    if invalid_count >= len(text) / 2:
        return False
    is_integral = pc.all(pc.equal(pc.floor(values), values)).as_py()
    if not is_integral:
        return invalid_count <= max(1, len(text) / 4)
    # Integers are plausible levels, so they need stronger evidence.
    unique_invalid_count = len(text.filter(values.is_null()).unique())
    return (
        unique_invalid_count <= _MAX_LOW_CARDINALITY
        and len(values.unique()) > _MAX_LOW_CARDINALITY
        and invalid_count <= len(text) / 10
    )


def _normalize_temporal_type(column: pa.Array) -> pa.Array:
    """Convert dates to timestamps, and times of day to microsecond precision."""
    if pa.types.is_time(column.type):
        return column.cast(pa.time64("us"), safe=False)
    if pa.types.is_date(column.type):
        return column.cast(pa.timestamp("us"))
    return column
