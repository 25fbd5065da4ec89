"""Conversion of names from the user's data to Matplotlib labels.

A label is shortened, is never parsed as mathtext or TeX, and uses fonts that have its characters.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from mlprune._utils import format_cell

_MAX_LABEL_LENGTH = 24
_ELLIPSIS = "…"
_DEFAULT_FONT_FAMILY = "DejaVu Sans"
_REGULAR_FONT_WEIGHT = 400


def prepare_labels(names: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return a label for each of `names`, and the text properties to draw the labels with."""
    from matplotlib import rcParams

    labels = [format_cell(name) for name in names]
    font_families = list(rcParams["font.family"])
    # With the font type "none", the SVG viewer selects the fonts.
    if rcParams["svg.fonttype"] != "none":
        labels, fallback_families = _resolve_fallback_fonts(labels)
        font_families += fallback_families
    text_properties = {
        "parse_math": False,
        "usetex": False,
        "fontfamily": font_families,
        "fontsize": "small",
    }
    return _shorten_labels(labels), text_properties


def elide_middle(text: str, max_length: int, head_length: int) -> str:
    """Shorten `text` to `max_length`, with an ellipsis after its first `head_length` characters."""
    if len(text) <= max_length:
        return text
    tail_length = max_length - head_length - len(_ELLIPSIS)
    return text[:head_length] + _ELLIPSIS + text[-tail_length:]


def _resolve_fallback_fonts(labels: list[str]) -> tuple[list[str], list[str]]:
    """Return `labels`, and the font families that have their non-ASCII characters.

    A character that no installed font has is replaced by its escape sequence.
    """
    families = []
    escape_table = {}
    for character in sorted(set("".join(labels))):
        if character.isascii():
            continue
        family = _find_font_family(character)
        if family is None:
            escape_table[ord(character)] = ascii(character)[1:-1]
        elif family not in families:
            families.append(family)
    if escape_table:
        _warn_missing_font()
        labels = [label.translate(escape_table) for label in labels]
    return labels, families


def _shorten_labels(labels: list[str]) -> list[str]:
    """Shorten long labels to their two ends or, if those are ambiguous, to a distinctive part."""
    elided_labels = [
        elide_middle(label, _MAX_LABEL_LENGTH, head_length=_MAX_LABEL_LENGTH // 2)
        for label in labels
    ]
    labels_by_elided_label = defaultdict(set)
    for label, elided_label in zip(labels, elided_labels, strict=True):
        labels_by_elided_label[elided_label].add(label)
    short_labels = []
    for label, elided_label in zip(labels, elided_labels, strict=True):
        colliding_labels = labels_by_elided_label[elided_label] - {label}
        if colliding_labels:
            short_labels.append(_extract_distinctive_part(label, colliding_labels))
        else:
            short_labels.append(elided_label)
    return short_labels


def _extract_distinctive_part(label: str, colliding_labels: set[str]) -> str:
    """Return the part of `label` around the first index at which it differs from all the others."""
    prefix_length = max(_compute_common_prefix_length(label, other) for other in colliding_labels)
    start = max(prefix_length - _MAX_LABEL_LENGTH // 2, 0)
    stop = start + _MAX_LABEL_LENGTH - 2 * len(_ELLIPSIS)
    excerpt = label[start:stop]
    leading_mark = _ELLIPSIS if start > 0 else ""
    trailing_mark = "" if label.endswith(excerpt) else _ELLIPSIS
    return leading_mark + excerpt + trailing_mark


def _compute_common_prefix_length(first: str, second: str) -> int:
    max_length = min(len(first), len(second))
    for index in range(max_length):
        if first[index] != second[index]:
            return index
    return max_length


@cache
def _warn_missing_font() -> None:
    """Warn that a character has no font. The cache limits this to once in a process."""
    warnings.warn(
        "No installed font has a glyph for some characters in the labels, so their code points are "
        "shown. Install a font such as Noto Sans CJK, and clear Matplotlib's font cache.",
        stacklevel=3,
    )


@cache
def _find_font_family(character: str) -> str | None:
    """Return an installed family that has a glyph for `character`, preferably the default one."""
    from matplotlib import font_manager

    fonts = font_manager.fontManager.ttflist
    for font in sorted(fonts, key=lambda font: (font.name != _DEFAULT_FONT_FAMILY, font.name)):
        is_regular = font.style == "normal" and font.weight == _REGULAR_FONT_WEIGHT
        # The Last Resort font maps every character to a placeholder glyph.
        if not is_regular or "Last Resort" in font.name:
            continue
        if font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
