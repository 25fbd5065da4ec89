"""Converters for the `type` parameter of argparse, which parse and validate a flag's value."""

import codecs
import re
from argparse import ArgumentTypeError

_MAX_SEED = 2**32 - 1
_NON_NEGATIVE_NUMBER_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA_PATTERN = re.compile(r"-?\d+,\d+")
_DELIMITER_ALIASES = {"tab": "\t", r"\t": "\t", "space": " "}


def parse_list(text: str) -> list[str]:
    """Split `text` at commas, strip the items and discard those that are empty."""
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_unit_counts(text: str) -> tuple[int, ...]:
    """Parse a comma-separated list of non-negative integers."""
    items = parse_list(text)
    if not all(item.isdecimal() for item in items):
        raise _create_argument_error("comma-separated integers, such as 64,32", text)
    return tuple(int(item) for item in items)


def parse_quantiles(text: str) -> tuple[float, ...]:
    """Parse a comma-separated list of numbers."""
    items = parse_list(text)
    if not all(map(_NON_NEGATIVE_NUMBER_PATTERN.fullmatch, items)):
        raise _create_argument_error("comma-separated fractions, such as 0.05,0.5,0.95", text)
    return tuple(map(float, items))


def parse_seed(text: str) -> int:
    """Parse an unsigned 32-bit integer."""
    if not text.isdecimal() or int(text) > _MAX_SEED:
        raise _create_argument_error("an integer from 0 to 2^32 - 1", text)
    return int(text)


def parse_tolerance(text: str) -> float | None:
    """Parse a non-negative number, or the keyword `none` as None."""
    if text.lower() == "none":
        return None
    if not _NON_NEGATIVE_NUMBER_PATTERN.fullmatch(text):
        raise _create_argument_error("a non-negative number such as 0.02, or none", text)
    return float(text)


def parse_markers(text: str) -> list[str]:
    """Parse a comma-separated list of missing-value markers.

    A value such as `-200,0` is rejected, because its comma may be a decimal separator.
    """
    if _DECIMAL_COMMA_PATTERN.fullmatch(text):
        raise _create_argument_error("a decimal point, or a separate flag for each number", text)
    return parse_list(text)


def parse_delimiter(text: str) -> str:
    """Parse one ASCII character, or an alias such as `tab`."""
    delimiter = _DELIMITER_ALIASES.get(text, text)
    if len(delimiter) != 1 or not delimiter.isascii():
        raise _create_argument_error("one ASCII character", text)
    return delimiter


def parse_encoding(text: str) -> str:
    """Return the canonical name of the text encoding `text`."""
    try:
        # Unlike `codecs.lookup`, this rejects codecs that are not text encodings, such as hex.
        "".encode(text)
    except LookupError:
        raise _create_argument_error("an encoding such as cp1252 or utf-16", text) from None
    return codecs.lookup(text).name


def parse_path(text: str) -> str:
    """Return the path `text`, which must not be empty."""
    if not text:
        raise _create_argument_error("a path", text)
    return text


def _create_argument_error(expected: str, text: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"expected {expected}, not {text!r}")
