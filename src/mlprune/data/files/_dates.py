"""Format inference and parsing for dates, times of day and durations."""

import re
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlprune.data import DURATION, TIME_OF_DAY, TIMESTAMP, UTC, ColumnSchema

_ISO_FORMAT = "ISO8601"
_DOTTED_TIME_FORMAT = "%H.%M.%S"
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", _DOTTED_TIME_FORMAT)
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y")

_YEAR_FIRST_REGEX = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?\b|\d{4}-\d\d-\d\dT")
_YEAR_LAST_REGEX = re.compile(r"\d\d?([-/.])\d\d?\1(\d{4}|\d\d)( |$)")
_TIME_REGEX = re.compile(r"\d\d?:\d\d")
_MONTH_NAME_REGEX = re.compile(r"\w+[- ]\w+[-, ]+\d{2,4}")

_UTC_OFFSET_PATTERN = r"[T ]\d[\d:.]* ?(?P<offset>Z|[-+]\d\d:?(?:\d\d)?)$"
# As pandas and Python write a duration, or as a time with any number of hours.
_DURATION_PATTERN = r"^(-?\d+ days?,?( \+?\d+:\d\d:\d\d(\.\d+)?)?|-?\d+:\d\d:\d\d(\.\d+)?)$"
_ABOVE_ONE_DAY_PATTERN = r"days?,? |^-|^(2[5-9]|[3-9]\d|\d\d\d+):"

_MAX_SAMPLE_SIZE = 2000
_MIN_PARSED_FRACTION = 0.9


class TemporalFormat(NamedTuple):
    """A format is the schema of a text column, ambiguous if its day and month could be swapped."""

    schema: ColumnSchema
    is_ambiguous: bool = False


def infer_temporal_format(text: pa.Array, day_first: bool | None) -> TemporalFormat | None:
    """Return the format that parses nearly all unique values of `text`, or None if none does.

    If both day-first and month-first formats do, the one with the shorter time span is chosen.
    """
    unique_text = text.drop_null().unique()
    stride = 1 + len(unique_text) // _MAX_SAMPLE_SIZE
    sample_array = unique_text.take(list(range(0, len(unique_text), stride)))
    if _is_duration_text(sample_array):
        return TemporalFormat(schema=ColumnSchema(value_type=DURATION))
    sample = sample_array.to_pandas()
    examples = sample.iloc[[0, len(sample) // 2, -1]]
    patterns = dict.fromkeys(
        pattern for example in examples for pattern in _list_candidate_patterns(example, day_first)
    )
    timestamps_by_pattern = {pattern: _parse_timestamps(sample, pattern) for pattern in patterns}
    parsed_counts = {pattern: timestamps_by_pattern[pattern].count() for pattern in patterns}
    max_parsed_count = max(parsed_counts.values(), default=0)
    if max_parsed_count < _MIN_PARSED_FRACTION * len(sample):
        return None

    best_pattern, *tied_patterns = (
        pattern for pattern, count in parsed_counts.items() if count == max_parsed_count
    )
    if best_pattern in _TIME_FORMATS:
        return TemporalFormat(schema=ColumnSchema(value_type=TIME_OF_DAY))
    schema = ColumnSchema(value_type=TIMESTAMP, day_first=day_first)
    if best_pattern == _ISO_FORMAT:
        return TemporalFormat(schema=replace(schema, time_zone=_infer_time_zone(unique_text)))
    if best_pattern in _MONTH_NAME_FORMATS:
        return TemporalFormat(schema=schema)

    # Day-first candidates precede month-first ones, so only this direction needs to be checked.
    month_first_pattern = "%m" + best_pattern[len("%d") :].replace("%m", "%d")
    if month_first_pattern not in tied_patterns:
        return TemporalFormat(schema=replace(schema, day_first=best_pattern.startswith("%d")))
    day_first_timestamps = timestamps_by_pattern[best_pattern]
    month_first_timestamps = timestamps_by_pattern[month_first_pattern]
    if month_first_timestamps.equals(day_first_timestamps):
        return TemporalFormat(schema=schema)
    day_first_span = _compute_time_span(day_first_timestamps)
    is_day_first = day_first_span <= _compute_time_span(month_first_timestamps)
    return TemporalFormat(schema=replace(schema, day_first=is_day_first), is_ambiguous=True)


def parse_temporal_text(text: pa.Array, schema: ColumnSchema) -> pa.Array:
    """Parse `text` as the temporal type of `schema`, with null for each invalid string.

    Timestamps are returned in UTC. A date is invalid if it contradicts the order of day and month
    or the time zone of `schema`, or if it is ambiguous and `schema` has no order.
    """
    encoded_text = text.dictionary_encode()
    unique_text = encoded_text.dictionary
    if schema.value_type == DURATION:
        return _parse_durations(unique_text).take(encoded_text.indices)

    strings = unique_text.to_pandas()
    is_time = schema.value_type == TIME_OF_DAY
    if schema.day_first is not None or is_time:
        timestamps = _parse_mixed_formats(strings, schema.day_first, is_time)
    else:
        timestamps = _parse_unambiguous_dates(strings)
    values = pa.array(timestamps, pa.timestamp("us"))
    if is_time:
        return values.cast(pa.time64("us")).take(encoded_text.indices)

    offsets = _extract_utc_offsets(unique_text)
    if schema.time_zone is None:
        values = pc.if_else(_is_nonzero_offset(offsets), None, values)
    elif schema.has_local_time_zone:
        values = pc.if_else(offsets.is_valid(), values, None)
    return values.take(encoded_text.indices)


def describe_expected_date(cell: str, schema: ColumnSchema) -> str:
    """Return the phrase that follows the invalid `cell` in an error, and says what was expected."""
    strings = pd.Series([cell])
    is_day_first_date = _parse_mixed_formats(strings, day_first=True).notna().all()
    is_month_first_date = _parse_mixed_formats(strings, day_first=False).notna().all()
    if schema.value_type != TIMESTAMP or not (is_day_first_date or is_month_first_date):
        return f"instead of {schema.describe_value()}"
    if schema.day_first is None and _parse_unambiguous_dates(strings).isna().all():
        return "that could have the day or the month first (set day_first)"
    if schema.day_first and not is_day_first_date:
        return "with the month first instead of the day"
    if schema.day_first is False and not is_month_first_date:
        return "with the day first instead of the month"
    offset_phrase = "without a time zone" if schema.time_zone else "with a time zone"
    return f"{offset_phrase} instead of {schema.describe_value()}"


def _is_duration_text(text: pa.Array) -> bool:
    """Return whether all of `text` are durations, of which some cannot be a time of day."""
    if not pc.all(pc.match_substring_regex(text, _DURATION_PATTERN)).as_py():
        return False
    return pc.any(pc.match_substring_regex(text, _ABOVE_ONE_DAY_PATTERN)).as_py()


def _parse_durations(text: pa.Array) -> pa.Array:
    """Parse `text` as durations in microseconds, with null for invalid strings."""
    # pandas would read a plain number as nanoseconds.
    valid_text = pc.if_else(pc.match_substring_regex(text, _DURATION_PATTERN), text, None)
    durations = pd.to_timedelta(valid_text.to_pandas(), errors="coerce")
    return pa.array(durations.dt.as_unit("us"))


def _extract_utc_offsets(text: pa.Array) -> pa.Array:
    """Return the UTC offset that ends each string, such as Z or -05:00, or null if it has none."""
    # Matching is several times faster than extracting.
    if not pc.any(pc.match_substring_regex(text, _UTC_OFFSET_PATTERN)).as_py():
        return pa.nulls(len(text), pa.string())
    (offsets,) = pc.extract_regex(text, _UTC_OFFSET_PATTERN).flatten()
    return offsets


def _is_nonzero_offset(offsets: pa.Array) -> pa.Array:
    return pc.match_substring_regex(offsets, "[1-9]").fill_null(False)


def _infer_time_zone(text: pa.Array) -> str | None:
    """Return the first nonzero UTC offset in `text`, or else UTC, or None for no offset."""
    offsets = _extract_utc_offsets(text)
    if offsets.null_count == len(offsets):
        return None
    nonzero_offsets = offsets.filter(_is_nonzero_offset(offsets))
    # Only UTC admits timestamps both with and without an offset.
    if offsets.null_count or len(nonzero_offsets) == 0:
        return UTC
    return nonzero_offsets[0].as_py()


def _parse_unambiguous_dates(text: pd.Series) -> pd.Series:
    """Parse `text` with either order of day and month, with NaT where the two orders disagree."""
    timestamps = _parse_mixed_formats(text, day_first=True)
    if not text.str.match(_YEAR_LAST_REGEX.pattern).any():
        return timestamps
    month_first_timestamps = _parse_mixed_formats(text, day_first=False)
    timestamps = timestamps.fillna(month_first_timestamps)
    return timestamps.where(timestamps == month_first_timestamps.fillna(timestamps))


def _parse_mixed_formats(
    text: pd.Series, day_first: bool | None, is_time: bool = False
) -> pd.Series:
    """Parse each string in whichever format fits it, so that it does not depend on the others."""
    timestamps = pd.Series(pd.NaT, text.index, "datetime64[us]")
    tried_patterns = set()
    # The first string usually gives a pattern for all of them.
    for example_count in (1, None):
        for example in text[timestamps.isna()].iloc[:example_count]:
            for pattern in _list_candidate_patterns(example, day_first):
                if pattern in tried_patterns or (pattern in _TIME_FORMATS) != is_time:
                    continue
                tried_patterns.add(pattern)
                is_unparsed = timestamps.isna()
                timestamps[is_unparsed] = _parse_timestamps(text[is_unparsed], pattern)
                if timestamps.notna().all():
                    return timestamps
    return timestamps


def _parse_timestamps(text: pd.Series, pattern: str) -> pd.Series:
    """Parse `text` as naive UTC timestamps in microseconds, with NaT for invalid strings."""
    timestamps = pd.to_datetime(text, format=pattern, errors="coerce", utc=True)
    return timestamps.dt.tz_localize(None).dt.as_unit("us")


def _compute_time_span(timestamps: pd.Series) -> pd.Timedelta:
    return timestamps.max() - timestamps.min()


def _list_candidate_patterns(example: str, day_first: bool | None) -> list[str]:
    """List the patterns that could match `example`, in order of preference."""
    if _YEAR_FIRST_REGEX.match(example):
        return [_ISO_FORMAT]
    if match := _YEAR_LAST_REGEX.match(example):
        separator, year_digits, time_separator = match.groups()
        year_directive = "%Y" if len(year_digits) == 4 else "%y"
        date_patterns = []
        if day_first is not False:
            date_patterns.append(separator.join(("%d", "%m", year_directive)))
        if not day_first:
            date_patterns.append(separator.join(("%m", "%d", year_directive)))
        if time_separator:
            return [f"{date} {time}" for date in date_patterns for time in _TIME_FORMATS]
        return [*date_patterns, _DOTTED_TIME_FORMAT]
    if _TIME_REGEX.match(example):
        return list(_TIME_FORMATS)
    if _MONTH_NAME_REGEX.fullmatch(example):
        return list(_MONTH_NAME_FORMATS)
    return []
