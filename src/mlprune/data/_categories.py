"""Names of categorical levels, and the matching of equivalent spellings."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

# Strings that denote a missing value in a file, whatever the kind of the column.
MISSING_MARKERS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#N/A"}
)
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_NUMBER_REGEX = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")
_DIGIT_REGEX = re.compile(r"\d")


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT or `pandas.NA`."""
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def to_level_name(value: object) -> str:
    """Convert a categorical value to the name of its level.

    1 and 1.0 get the same name, because a missing value turns an integer column into floats.
    """
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)


def normalize_text(text: str) -> str:
    """Return a comparison key that ignores case, surrounding whitespace and Unicode form."""
    return unicodedata.normalize("NFKC", text).strip("\0").strip().casefold()


def fold_characters(text: str) -> str:
    """Case-fold and decompose `text`, and replace the digits of every script by ASCII digits.

    Apart from the order of combining marks, the result is that of folding each character alone.
    The ONNX export relies on this to match levels with regular expressions.
    """
    if text.isascii():
        return text.lower()
    folded_text = unicodedata.normalize("NFD", unicodedata.normalize("NFKD", text).casefold())
    return _DIGIT_REGEX.sub(lambda match: str(int(match[0])), folded_text)


def _to_text_key(name: str) -> str:
    """Return the folded `name`, without the NUL padding and the whitespace that surround it."""
    return fold_characters(name).strip("\0").strip()


def _parse_number(text_key: str) -> int | float | None:
    """Return the finite number or the boolean that `text_key` denotes, or None."""
    if not _NUMBER_REGEX.fullmatch(text_key):
        return BOOLEAN_VALUES.get(text_key)
    number = float(text_key)
    if not math.isfinite(number):
        return None
    # `float` rounds a long integer identifier.
    return int(Decimal(text_key)) if text_key.lstrip("+-").isdecimal() else number


def merge_equivalent_levels(names: Sequence[str]) -> list[str]:
    """Replace each boolean or integer in `names` by the first spelling of the same value.

    For example, `true` is merged with `TRUE`, and `2.0` with `2`.
    """
    first_spellings: dict[str, str] = {}
    merged_names = []
    for name in names:
        key = normalize_text(name)
        integer_key = key.removesuffix(".0")
        if key in BOOLEAN_VALUES:
            merged_names.append(first_spellings.setdefault(key, name))
        elif integer_key.isdecimal():
            merged_names.append(first_spellings.setdefault(integer_key, name))
        else:
            merged_names.append(name)
    return merged_names


class CategoryMatcher:
    """Match names to known levels.

    A name matches the level with the same spelling. Unless `is_exact`, it otherwise matches the one
    level that differs only in case, Unicode form or surrounding whitespace, or that denotes the
    same number, as `1`, `1.0` and `TRUE` do.

    Attributes
    ----------
    exact_indices : the index of each level, by its spelling.
    index_by_number : the index of each level that denotes a number which no other level denotes.
    index_by_text_key : the level index for each other folded, stripped name that matches a level.
    """

    def __init__(self, levels: Sequence[str], is_exact: bool = False) -> None:
        self._is_exact = is_exact
        self.exact_indices = {level: index for index, level in enumerate(levels)}
        text_keys = [] if is_exact else [_to_text_key(level) for level in levels]
        numeral_entries: list[tuple[float, int]] = []
        boolean_entries: list[tuple[float, int]] = []
        for index, text_key in enumerate(text_keys):
            number = _parse_number(text_key)
            if number is not None:
                entries = boolean_entries if text_key in BOOLEAN_VALUES else numeral_entries
                entries.append((number, index))
        # Beside the level `1`, the level `TRUE` is only text, so that `1.0` stays unambiguous.
        numerals = {number for number, _ in numeral_entries}
        boolean_entries = [entry for entry in boolean_entries if entry[0] not in numerals]
        self.index_by_number = _index_unique_keys(numeral_entries + boolean_entries)
        numeric_indices = set(self.index_by_number.values())
        self.index_by_text_key = _index_unique_keys(
            (key, index) for index, key in enumerate(text_keys) if index not in numeric_indices
        )

    def find_index(self, name: str) -> int:
        """Return the index of the level that matches `name`.

        Two more indices follow the levels: the first for an unknown level, and the second for a
        missing-value marker.
        """
        if name in self.exact_indices:
            return self.exact_indices[name]
        level_count = len(self.exact_indices)
        if self._is_exact:
            return level_count
        text_key = _to_text_key(name)
        if text_key in self.index_by_text_key:
            return self.index_by_text_key[text_key]
        number = _parse_number(text_key)
        if number is not None:
            return self.index_by_number.get(number, level_count)
        if name.strip() in MISSING_MARKERS:
            return level_count + 1
        return level_count


def _index_unique_keys[Key](entries: Iterable[tuple[Key, int]]) -> dict[Key, int]:
    """Return the (key, index) `entries` as a dictionary, without the keys that repeat."""
    indices_by_key: dict[Key, list[int]] = {}
    for key, index in entries:
        indices_by_key.setdefault(key, []).append(index)
    return {key: indices[0] for key, indices in indices_by_key.items() if len(indices) == 1}
