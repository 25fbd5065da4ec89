"""Parsing of formatted numbers: decimal commas, thousands separators, currencies and units."""

import re
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from mlprune.data import MISSING_MARKERS, NUMBER, ColumnSchema

# Strings that denote a missing value in a numeric or date column.
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {
    *("None", "na", "NAN", "NaT", "\\N", "-", "--", "–", "—", "."),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"),
}

# Both dictionaries are keyed by the decimal mark.
_THOUSANDS_SEPARATOR_PATTERNS = {".": "[, ']", ",": "[. ']"}
_NUMBER_PATTERNS = {
    mark: (
        rf"^[-+]?((\d+|[1-9]\d?\d?({separator}\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?$"
    )
    for mark, separator in _THOUSANDS_SEPARATOR_PATTERNS.items()
}
_UNIT_PATTERN = (
    r"^[-+(]?(?P<prefix>[$€£¥]?) ?[-+]?[\d.,' ]*\d(?P<suffix> ?[%$€£¥]| [^\d\s]\S{0,7})?\)?$"
)
_ACCOUNTING_NEGATIVE_PATTERN = r"^\((.+)\)$|^([\d.,]+)-$"  # "(12)" or "12-"
_INFINITY_PATTERN = r"(?i)^[-+]?inf(inity)?$"


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark under which more of `cells` are numbers, or None for a tie."""
    stripped_cells = [cell.strip() for cell in cells]
    return _choose_decimal_mark(
        point_count=_count_matches(stripped_cells, _NUMBER_PATTERNS["."]),
        comma_count=_count_matches(stripped_cells, _NUMBER_PATTERNS[","]),
    )


def infer_number_schema(text: pa.Array, file_decimal: str | None) -> ColumnSchema:
    """Infer the separators and the unit of formatted numbers. `file_decimal` settles a tie."""
    text, unit = _split_numbers_and_unit(text)
    decimal = _infer_column_decimal_mark(*_match_number_patterns(text)) or file_decimal
    separator_pattern = _THOUSANDS_SEPARATOR_PATTERNS[decimal or "."]
    matches = pc.extract_regex(text, rf"\d(?P<separator>{separator_pattern})\d\d\d").drop_null()
    return ColumnSchema(
        value_type=NUMBER,
        decimal=decimal,
        thousands_separator=matches[0]["separator"].as_py() if len(matches) else None,
        has_fractions=contains_substring(text, decimal or "."),
        unit=unit or None,
    )


def resolve_decimal_mark(
    text: pa.Array, schema: ColumnSchema, file_decimal: str | None
) -> str | None:
    """Return the decimal mark for the ambiguous numbers in `text`, or None if it is unknown.

    The mark of `schema` overrides the file's for the separators that the column was seen to use.
    """
    if schema.decimal is None or schema.decimal == file_decimal:
        return file_decimal
    if schema.thousands_separator in (".", ",") or (file_decimal, schema.decimal) == (None, "."):
        return schema.decimal
    if schema.has_fractions:
        return schema.decimal if contains_substring(text, schema.decimal) else None
    if file_decimal == ",":
        _require_unambiguous_points(text)
    return None


def contains_substring(text: pa.Array, substring: str) -> bool:
    """Return whether any string in `text` contains `substring`."""
    return bool(pc.any(pc.match_substring(text, substring)).as_py())


def find_other_unit(text: pa.Array, unit: str) -> tuple[int, str] | None:
    """Return the index and the unit of the first number that has a unit other than `unit`."""
    prefixes, suffixes = pc.extract_regex(_normalize_characters(text), _UNIT_PATTERN).flatten()
    units = pc.utf8_trim_whitespace(pc.binary_join_element_wise(prefixes, suffixes, ""))
    is_other_unit = pc.and_(pc.not_equal(units, unit), pc.not_equal(units, ""))
    index = pc.index(is_other_unit, True).as_py()
    return None if index < 0 else (index, units[index].as_py())


def parse_plain_numbers(text: pa.Array, decimal: str | None) -> pa.Array | None:
    """Parse `text` as floats if every string is an unformatted number; otherwise return None."""
    if decimal == ",":
        if contains_substring(text, "."):
            return None
        text = pc.replace_substring(text, ",", ".")
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.float64())
    return None


def parse_numbers(
    text: pa.Array, decimal: str | None, percent_divisor: float = 100
) -> tuple[pa.Array, str]:
    """Parse `text` as floats, with null for each string that is not a number, and their unit.

    An ambiguous number such as 1,234 follows the decimal mark of the rest of the column or, failing
    that, `decimal`. Percentages are divided by `percent_divisor`.
    """
    plain_values = parse_plain_numbers(text, decimal)
    if plain_values is not None:
        return plain_values, ""
    text, unit = _split_numbers_and_unit(text)
    is_point_number, is_comma_number = _match_number_patterns(text)
    preferred_mark = _infer_column_decimal_mark(is_point_number, is_comma_number) or decimal
    if preferred_mark is None:
        is_valid_both_ways = pc.and_(is_point_number, is_comma_number)
        ambiguous_text = text.filter(pc.and_(is_valid_both_ways, pc.match_substring(text, ",")))
        if len(ambiguous_text):
            raise ValueError(
                f"{ambiguous_text[0].as_py()!r} could have a decimal comma or a thousands comma. "
                'Save the file without thousands separators, or pass decimal="," or decimal="."'
            )

    is_point_number = pc.or_(is_point_number, pc.match_substring_regex(text, _INFINITY_PATTERN))
    point_values = _parse_with_decimal_mark(text, is_point_number, ".")
    comma_values = _parse_with_decimal_mark(text, is_comma_number, ",")
    if preferred_mark == ",":
        values = pc.coalesce(comma_values, point_values)
    else:
        values = pc.coalesce(point_values, comma_values)
    if unit == "%":
        values = pc.divide(values, float(percent_divisor))
    return values, unit


def _require_unambiguous_points(text: pa.Array) -> None:
    """Raise `ValueError` if `text` has a number such as 1.234, and none that explains its point."""
    text, _ = _split_numbers_and_unit(text)
    is_point_number, is_comma_number = _match_number_patterns(text)
    is_valid_both_ways = pc.and_(is_point_number, is_comma_number)
    ambiguous_text = text.filter(pc.and_(is_valid_both_ways, pc.match_substring(text, ".")))
    if len(ambiguous_text) and not _infer_column_decimal_mark(is_point_number, is_comma_number):
        raise ValueError(
            f"{ambiguous_text[0].as_py()!r} could have a decimal point or a thousands point. "
            'Save the file without thousands separators, or pass decimal="," or decimal="."'
        )


def _normalize_characters(text: pa.Array) -> pa.Array:
    """Replace typographic spaces, full-width characters and minus signs by their ASCII forms."""
    return pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")


def _split_numbers_and_unit(text: pa.Array) -> tuple[pa.Array, str]:
    """Return `text` without its unit and with leading minus signs, and the unit or ""."""
    text, unit = _strip_unit(_normalize_characters(text))
    return pc.replace_substring_regex(text, _ACCOUNTING_NEGATIVE_PATTERN, r"-\1\2"), unit.strip()


def _match_number_patterns(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return whether each string is a number with a decimal point, and with a decimal comma."""
    is_point_number = pc.match_substring_regex(text, _NUMBER_PATTERNS["."])
    return is_point_number, pc.match_substring_regex(text, _NUMBER_PATTERNS[","])


def _infer_column_decimal_mark(is_point_number: pa.Array, is_comma_number: pa.Array) -> str | None:
    """Return the decimal mark under which more of a column's cells are numbers, if either."""
    return _choose_decimal_mark(
        point_count=pc.sum(is_point_number).as_py() or 0,
        comma_count=pc.sum(is_comma_number).as_py() or 0,
    )


def _count_matches(cells: Iterable[str], pattern: str) -> int:
    regex = re.compile(pattern)
    return sum(1 for cell in cells if regex.match(cell))


def _choose_decimal_mark(point_count: int, comma_count: int) -> str | None:
    """Return the decimal mark with the higher count of valid numbers, or None for a tie."""
    if point_count == comma_count:
        return None
    return "." if point_count > comma_count else ","


def _parse_with_decimal_mark(text: pa.Array, is_valid: pa.Array, decimal_mark: str) -> pa.Array:
    """Parse the strings selected by `is_valid` as floats, with null for the others."""
    valid_text = pc.if_else(is_valid, text, None)
    separator_pattern = _THOUSANDS_SEPARATOR_PATTERNS[decimal_mark]
    ungrouped_text = pc.replace_substring_regex(valid_text, separator_pattern, "")
    return pc.replace_substring(ungrouped_text, ",", ".").cast(pa.float64())


def _strip_unit(text: pa.Array) -> tuple[pa.Array, str]:
    """Remove a currency sign, a percent sign or a measurement unit, and return the text and it.

    Returns `(text, "")` unless the column has exactly one distinct unit.
    """
    prefixes, suffixes = pc.extract_regex(text, _UNIT_PATTERN).drop_null().flatten()
    units = {*prefixes.unique().to_pylist(), *suffixes.unique().to_pylist()} - {"", None}
    if len(units) != 1:
        return text, ""
    (unit,) = units
    return pc.utf8_trim_whitespace(pc.replace_substring(text, unit, "")), unit
