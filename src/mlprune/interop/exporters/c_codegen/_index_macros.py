"""Generation of the header's macros for the indices of columns, levels and classes."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlprune.model import Model

_NAME_BY_SYMBOL = {
    " ": "SPACE",
    "+": "PLUS",
    "-": "MINUS",
    "<": "LT",
    ">": "GT",
    "=": "EQ",
    ".": "DOT",
    ",": "COMMA",
    "/": "SLASH",
    "%": "PERCENT",
}
# A hyphen that starts a number, unlike the one in "10-20".
_MINUS_SIGN_PATTERN = r"(?<![A-Za-z0-9])-(?=\.?[0-9])"
_WORD_PATTERN = r"[A-Za-z0-9]+"


class LabelledIndex(NamedTuple):
    """An index, with the labels that name its macro.

    Attributes
    ----------
    labels : the parts of the name, such as a column's name and a level.
    positional_name : the name to use if no spelling of `labels` is unique.
    value : the index, or None for a label that has no macro but must not be confused with one.
    """

    labels: tuple[str, ...]
    positional_name: str
    value: int | None


def iter_labelled_indices(model: Model, includes_numeric_levels: bool) -> Iterator[LabelledIndex]:
    """Yield the index of each column, level and class of `model`."""
    encoding = model.encoding
    text_columns = set(encoding.text_columns)
    columns = zip(encoding.used_columns.tolist(), encoding.used_column_names, strict=True)
    for position, (column_index, name) in enumerate(columns):
        yield LabelledIndex(("COLUMN", name), f"COLUMN_AT_{position}", position)
        if includes_numeric_levels or column_index in text_columns:
            for level_index, level in enumerate(encoding.levels.get(column_index, ())):
                positional_name = f"COLUMN_AT_{position}_LEVEL_AT_{level_index}"
                yield LabelledIndex((name, level), positional_name, level_index)
    if model.targets.is_explicit and model.classes is not None:
        # The first class of a binary classifier may have no output.
        first_index = model.network.n_outputs - len(model.classes)
        for output_index, label in enumerate(model.classes, start=first_index):
            value = output_index if output_index >= 0 else None
            yield LabelledIndex(("CLASS", str(label)), f"CLASS_AT_{output_index}", value)


def generate_index_macros(
    indices: Sequence[LabelledIndex], macro_prefix: str, reserved_names: Sequence[str]
) -> list[str]:
    """Generate a macro for each of `indices`. `reserved_names` exclude `macro_prefix`.

    All the labels that would share a name move to the next, more exact spelling. A name is thus
    never given to one label merely because it comes first.
    """
    spellings: list[Callable[[LabelledIndex], str]] = [
        lambda index: _spell_exactly(index).upper(),
        _spell_exactly,
        lambda index: index.positional_name,
    ]
    names = [_spell_words(index) for index in indices]
    for spell in spellings:
        name_counts = Counter([*names, *reserved_names])
        names = [
            spell(index) if name_counts[name] > 1 else name
            for index, name in zip(indices, names, strict=True)
        ]
    name_counts = Counter([*names, *reserved_names])
    return [
        f"#define {macro_prefix}_{name} {index.value}"
        for index, name in zip(indices, names, strict=True)
        if index.value is not None and name_counts[name] == 1
    ]


def _spell_words(index: LabelledIndex) -> str:
    """Join the words and minus signs of the labels. A label without words is spelled exactly."""
    words: list[str] = []
    for label in index.labels:
        signed_label = re.sub(_MINUS_SIGN_PATTERN, " MINUS ", label)
        words += re.findall(_WORD_PATTERN, signed_label) or _split_into_tokens(label)
    return "_".join(words).upper()


def _spell_exactly(index: LabelledIndex) -> str:
    """Join the words and the symbols of the labels, preserving their case."""
    return "_".join(token for label in index.labels for token in _split_into_tokens(label))


def _split_into_tokens(label: str) -> list[str]:
    """Return the words of `label`, and a name for each character that C identifiers lack."""
    tokens = [
        word or _NAME_BY_SYMBOL.get(symbol, f"U{ord(symbol):04X}")
        for word, symbol in re.findall(rf"({_WORD_PATTERN})|([^_])", label)
    ]
    return tokens or ["EMPTY"]
