"""Regular expressions, in RE2 syntax, that match levels as `CategoryMatcher` does.

ONNX cannot normalize a string without a system locale, but it can test one against a pattern. Each
level gets a pattern of its spellings. The levels whose index plus 1 has a given bit are joined into
one expression, so a string is tested once for each bit, and not once for each level.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cache
from itertools import groupby, product
from typing import NamedTuple

from mlprune.data import BOOLEAN_VALUES, MISSING_MARKERS, fold_characters
from mlprune.encoding import LevelLookup

# Longer expressions are split. Beyond about 14,000 instructions, RE2 has no memory for a DFA, and
# logs an error for each string that it then matches with its slower NFA.
_MAX_PATTERN_BYTES = 8000
# A longer text key gets no pattern. Every string of at least the second length is then undecided.
_MAX_KEY_LENGTH = 250
_MIN_LONG_STRING_LENGTH = 50
# Compatibility characters multiply the size of the patterns. A column whose levels have more
# characters than this supports only those that occur in its levels.
_MAX_SMALL_COLUMN_LENGTH = 2000
_LATIN_LIGATURES = "\ufb00\ufb01\ufb02\ufb03\ufb04\ufb05\ufb06"
_NO_BREAK_SPACE = "\xa0"
_MAX_BMP_CHARACTER = "\uffff"
# No character above this has a case, a decomposition or a decimal value.
_MAX_FOLDED_CODE_POINT = 0x2FFFF
_WHITESPACE = frozenset(filter(str.isspace, map(chr, range(0x3001))))
_NUMBER_CHARACTERS = frozenset("0123456789+-.e")
# Distinct decimals with at most this many digits are distinct in float64.
_FLOAT64_DIGIT_COUNT = 15
_NEVER_MATCHING_PATTERN = r"[^\s\S]"


class LevelPatterns(NamedTuple):
    """The regular expressions of one column.

    Attributes
    ----------
    weight_by_pattern : the weights of the patterns that a string matches add up to its level index
        plus 1, or to 0 if it matches no level.
    missing_pattern : matches the missing-value markers.
    undecided_pattern : matches every spelling of a level that `weight_by_pattern` does not cover,
        and some strings that are no level.
    """

    weight_by_pattern: dict[str, int]
    missing_pattern: str
    undecided_pattern: str


def build_level_patterns(lookup: LevelLookup) -> LevelPatterns:
    """Build the regular expressions for a column that matches its levels loosely."""
    index_by_number = lookup.matcher.index_by_number
    index_by_text = dict(lookup.matcher.index_by_text_key)
    for text, number in BOOLEAN_VALUES.items():
        if number in index_by_number:
            index_by_text.setdefault(text, index_by_number[number])
    alphabet = set("".join(index_by_text))
    if index_by_number:
        alphabet |= _NUMBER_CHARACTERS
    builder = _PatternBuilder(alphabet, "".join(lookup.levels))

    undecided_patterns = [builder.build_unsupported_text_pattern()]
    index_by_pattern = {}
    # Sorting lets RE2 merge the common prefixes of adjacent alternatives.
    for text, index in sorted(index_by_text.items()):
        if len(text) <= _MAX_KEY_LENGTH:
            index_by_pattern[builder.build_text_pattern(text)] = index
    if len(index_by_pattern) < len(index_by_text):
        undecided_patterns.append(f"(?s:.{{{_MIN_LONG_STRING_LENGTH},}})")
    for number, index in sorted(index_by_number.items()):
        index_by_pattern[builder.build_number_pattern(number)] = index
    if index_by_number:
        undecided_patterns.append(builder.build_unsupported_number_pattern())

    weight_by_pattern: dict[str, int] = {}
    for bit_index in range(len(lookup.levels).bit_length()):
        weight = 2**bit_index
        patterns = [pattern for pattern, index in index_by_pattern.items() if (index + 1) & weight]
        for chunk in _split_into_chunks(patterns):
            pattern = _join_padded_alternatives(chunk)
            weight_by_pattern[pattern] = weight_by_pattern.get(pattern, 0) + weight

    whitespace = _format_class(_WHITESPACE)
    markers = _join_alternatives([_escape_text(marker) for marker in sorted(MISSING_MARKERS)])
    return LevelPatterns(
        weight_by_pattern=weight_by_pattern or {_NEVER_MATCHING_PATTERN: 0},
        missing_pattern=f"{whitespace}*{markers}{whitespace}*",
        undecided_pattern=_join_padded_alternatives(undecided_patterns),
    )


class _PatternBuilder:
    """Builds the patterns for text keys and numbers that consist of the characters in `alphabet`.

    A variant is a character that `fold_characters` changes, such as `É` or a full-width letter.
    `level_text` is the concatenation of the column's levels.
    """

    def __init__(self, alphabet: set[str], level_text: str) -> None:
        alphabet = alphabet | _WHITESPACE
        # This holds every character that can occur in a spelling of a level.
        self._folded_by_character = {character: character for character in alphabet}
        for variant, folded_text in _list_variants().items():
            if alphabet.issuperset(folded_text):
                self._folded_by_character[variant] = folded_text

        level_characters = {_NO_BREAK_SPACE, *level_text}
        is_small_column = len(level_text) <= _MAX_SMALL_COLUMN_LENGTH
        self._unsupported_variants = []
        characters_by_text: dict[str, list[str]] = {}
        for character, folded_text in self._folded_by_character.items():
            if _is_supported(character, folded_text, level_characters, is_small_column):
                characters_by_text.setdefault(folded_text, []).append(character)
            else:
                self._unsupported_variants.append(character)
        self._class_by_text = {
            text: _format_class(characters) for text, characters in characters_by_text.items()
        }
        self._expansion_lengths = sorted({len(text) for text in characters_by_text} - {1})

    def build_text_pattern(self, text: str) -> str:
        """Build the pattern of the strings that fold to `text`."""
        # These are the substrings to which one character expands, such as "ss" for "ß".
        spans = [
            (start, start + length)
            for length in self._expansion_lengths
            for start in range(len(text) - length + 1)
            if text[start : start + length] in self._class_by_text
        ]
        if not spans:
            return "".join(self._class_by_text[character] for character in text)

        # Each span that crosses the split duplicates both sides, so the split crosses the fewest.
        crossing_spans: list[list[tuple[int, int]]] = [[] for _ in text]
        for start, stop in spans:
            for index in range(start + 1, stop):
                crossing_spans[index].append((start, stop))
        split_index = min(
            range(1, len(text)),
            key=lambda index: (len(crossing_spans[index]), abs(2 * index - len(text))),
        )
        build_pattern = self.build_text_pattern
        alternatives = [build_pattern(text[:split_index]) + build_pattern(text[split_index:])]
        for start, stop in crossing_spans[split_index]:
            variants = self._class_by_text[text[start:stop]]
            alternatives.append(build_pattern(text[:start]) + variants + build_pattern(text[stop:]))
        return _join_alternatives(alternatives)

    def build_number_pattern(self, number: float) -> str:
        """Build the pattern of `number` in positional and in normalized scientific notation."""
        if number == 0:
            return f"[+-]?{self._build_decimal_pattern('0')}(?:e[+-]?[0-9]+)?"
        sign = "-" if number < 0 else r"\+?"
        magnitude = Decimal(repr(abs(number)))
        if float(number) != number:
            # A decimal point or an exponent would round this integer to a float.
            return f"{sign}0*{self.build_text_pattern(str(magnitude))}"

        mantissa, exponent = f"{magnitude:e}".split("e")
        exponent_sign = "-" if int(exponent) < 0 else r"\+?"
        mantissa_pattern = self._build_decimal_pattern(mantissa)
        scientific_pattern = f"{mantissa_pattern}e{exponent_sign}0*{abs(int(exponent))}"
        # An integer matches only by its exact value, which the repr of a large float is not.
        if number == int(number):
            magnitude = Decimal(abs(int(number)))
        positional_pattern = self._build_decimal_pattern(f"{magnitude:f}")
        return sign + _join_alternatives([positional_pattern, scientific_pattern])

    def _build_decimal_pattern(self, decimal_text: str) -> str:
        """Build the pattern of an unsigned decimal, with any leading and trailing zeros."""
        integer_digits, _, fraction_digits = decimal_text.partition(".")
        integer_pattern = self.build_text_pattern(integer_digits.lstrip("0"))
        fraction_pattern = self.build_text_pattern(fraction_digits.rstrip("0"))
        if fraction_pattern:
            return rf"0*{integer_pattern}\.{fraction_pattern}0*"
        if integer_pattern:
            return rf"0*{integer_pattern}(?:\.0*)?"
        return rf"(?:0*{self.build_text_pattern('0')}(?:\.0*)?|\.0+)"

    def build_unsupported_text_pattern(self) -> str:
        """Build the pattern of spellings that have an unsupported variant or reordered marks."""
        alternatives = [_format_class(self._unsupported_variants)]
        characters_by_first_class: dict[int, list[str]] = {}
        characters_by_last_class: dict[int, list[str]] = {}
        for character in self._folded_by_character:
            decomposition = unicodedata.normalize("NFKD", character)
            first_class = unicodedata.combining(decomposition[0])
            last_class = unicodedata.combining(decomposition[-1])
            characters_by_first_class.setdefault(first_class, []).append(character)
            characters_by_last_class.setdefault(last_class, []).append(character)
        # Normalization swaps adjacent marks whose nonzero combining classes are descending.
        combining_classes = product(characters_by_last_class, characters_by_first_class)
        for left_class, right_class in sorted(combining_classes):
            if left_class > right_class > 0:
                left_pattern = _format_class(characters_by_last_class[left_class])
                right_pattern = _format_class(characters_by_first_class[right_class])
                alternatives.append(left_pattern + right_pattern)
        any_character = _format_class(self._folded_by_character)
        # If case were ignored, a variant such as the long s would also match an ordinary letter.
        return f"{any_character}*(?-i:{_join_alternatives(alternatives)}){any_character}*"

    def build_unsupported_number_pattern(self) -> str:
        """Build the pattern of the notations that `build_number_pattern` covers only in part."""
        characters = [
            character
            for character, folded_text in self._folded_by_character.items()
            if _NUMBER_CHARACTERS.issuperset(folded_text)
        ]
        any_character = _format_class(characters)
        variant = _format_class(set(characters) - _NUMBER_CHARACTERS)
        alternatives = [f"{any_character}*{variant}{any_character}*", "[0-9.]+e[+-]?[0-9]+"]
        min_digit_count = _FLOAT64_DIGIT_COUNT + 1
        for integer_digit_count in range(min_digit_count + 1):
            fraction_digit_count = min_digit_count - integer_digit_count
            integer_pattern = f"[0-9]{{{integer_digit_count},}}"
            alternatives.append(rf"{integer_pattern}\.[0-9]{{{fraction_digit_count},}}")
        return f"[+-]?{_join_alternatives(alternatives)}"


@cache
def _list_variants() -> dict[str, str]:
    """Return the folded text of each non-ASCII character that folding changes."""
    characters = map(chr, range(0x80, _MAX_FOLDED_CODE_POINT + 1))
    return {
        character: folded_text
        for character in characters
        if (folded_text := fold_characters(character)) != character
    }


def _is_supported(
    character: str, folded_text: str, level_characters: set[str], is_small_column: bool
) -> bool:
    """Return whether the patterns of a column accept `character` in place of `folded_text`."""
    if folded_text.startswith(" ") and len(folded_text) > 1:
        # A spacing accent folds to a space and a mark, and that space may or may not be stripped.
        return False
    if character in level_characters:
        return True
    compatibility_form = unicodedata.normalize("NFKC", character)
    if compatibility_form == unicodedata.normalize("NFC", character):
        return character.isascii() or not character.isdecimal()
    is_common = len(compatibility_form) == 1 and character <= _MAX_BMP_CHARACTER
    return is_small_column and (is_common or character in _LATIN_LIGATURES)


def _split_into_chunks(patterns: Iterable[str]) -> Iterator[list[str]]:
    """Split `patterns` into consecutive chunks of about `_MAX_PATTERN_BYTES` in UTF-8."""
    chunk = []
    byte_count = 0
    for pattern in patterns:
        chunk.append(pattern)
        byte_count += len(pattern.encode())
        if byte_count >= _MAX_PATTERN_BYTES:
            yield chunk
            chunk = []
            byte_count = 0
    if chunk:
        yield chunk


def _join_alternatives(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"(?:{'|'.join(patterns)})"


def _join_padded_alternatives(patterns: list[str]) -> str:
    """Join `patterns` into one that ignores case, and surrounding whitespace and NUL padding."""
    whitespace = _format_class(_WHITESPACE)
    return rf"(?i)\x00*{whitespace}*{_join_alternatives(patterns)}{whitespace}*\x00*"


def _format_class(characters: Iterable[str]) -> str:
    """Return the pattern that matches any one of `characters`."""
    code_points = sorted(map(ord, characters))
    if not code_points:
        return _NEVER_MATCHING_PATTERN
    if len(code_points) == 1:
        return _escape_text(chr(code_points[0]))
    ranges = []
    for _, entries in groupby(enumerate(code_points), lambda entry: entry[1] - entry[0]):
        run = [_escape_text(chr(code_point)) for _, code_point in entries]
        ranges.append(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return f"[{''.join(ranges)}]"


def _escape_text(text: str) -> str:
    """Escape the ASCII punctuation and control characters of `text`, inside or outside a class."""
    return re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda match: rf"\x{ord(match[0]):02x}", text)
