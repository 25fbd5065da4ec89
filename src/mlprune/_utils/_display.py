"""Formatting of results as data frames, text tables and HTML tables."""

import unicodedata
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MAX_DISPLAY_ROWS = 30
# Floats of these magnitudes are shown as integers with thousands separators.
_MIN_GROUPED_FLOAT = 1e4
_MAX_GROUPED_FLOAT = 1e9
_MAX_DECIMALS = 6
_ELLIPSIS = "..."


def format_cell(value: Any) -> str:
    """Format a table cell, with four significant digits and with control characters escaped."""
    if value is None:
        return ""
    if isinstance(value, float | np.floating):
        if _MIN_GROUPED_FLOAT <= abs(float(value)) < _MAX_GROUPED_FLOAT:
            return f"{value:,.0f}"
        return f"{value:.4g}"
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(map(format_cell, value))
    return "".join(map(_escape_unprintable, str(value)))


def _escape_unprintable(character: str) -> str:
    # Python counts space separators (category Zs) other than the ASCII space as unprintable.
    if character.isprintable() or unicodedata.category(character) == "Zs":
        return character
    return repr(character)[1:-1]


def format_truncated_list(names: Sequence[str], max_item_count: int = 24) -> str:
    """Join the first `max_item_count` names, followed by the number of those omitted."""
    text = ", ".join(names[:max_item_count])
    omitted_count = len(names) - max_item_count
    if omitted_count > 0:
        text += f" and {omitted_count:,} more"
    return text


def format_with_standard_error(value: float, standard_error: float) -> str:
    """Format a signed value and its standard error, to two significant digits of the larger."""
    magnitude = max(abs(value), standard_error, 1e-9)
    exponent = np.floor(np.log10(magnitude))
    decimal_count = int(np.clip(1 - exponent, 0, _MAX_DECIMALS))
    # Adding 0 turns -0.0 into 0.0.
    rounded_value = round(value, decimal_count) + 0
    return f"{rounded_value:+.{decimal_count}f} ± {standard_error:.{decimal_count}f}"


def format_text_table(table: Mapping[str, Sequence[Any]], max_width: int = 60) -> str:
    """Format `table` as plain text, with numbers right-aligned and text left-aligned.

    Cells are truncated to `max_width` characters.
    """
    columns = []
    for name, values in table.items():
        cells = [_truncate_text(format_cell(value), max_width) for value in (name, *values)]
        width = max(map(len, cells))
        is_numeric = any(isinstance(value, int | float | np.number) for value in values)
        align = str.rjust if is_numeric else str.ljust
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _truncate_text(text: str, max_width: int) -> str:
    if len(text) <= max_width:
        return text
    return text[: max_width - len(_ELLIPSIS)] + _ELLIPSIS


def format_html_table(table: Mapping[str, Sequence[Any]]) -> str:
    """Format `table` as HTML, with every cell escaped."""
    header = "".join(f"<th>{escape(format_cell(name))}</th>" for name in table)
    rows = []
    for row_values in zip(*table.values(), strict=True):
        cells = "".join(f"<td>{escape(format_cell(value))}</td>" for value in row_values)
        rows.append(f"<tr>{cells}</tr>")
    body = "".join(rows)
    return f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"


class Tabular:
    """Base class of the results that are displayed as a heading and a table."""

    def format_heading(self) -> str:
        """Return a one-line description of the table."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return the table as a mapping from column names to sequences of values."""
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """Return the table as a pandas data frame."""
        import pandas as pd

        return pd.DataFrame(self.to_dict())

    def _get_display_table(self) -> tuple[dict[str, Any], str]:
        """Return the first rows of the table, and a footer that counts the omitted ones."""
        table = self.to_dict()
        first_column = next(iter(table.values()))
        omitted_count = len(first_column) - MAX_DISPLAY_ROWS
        footer = f"... and {omitted_count:,} more rows in to_frame()" if omitted_count > 0 else ""
        return {name: values[:MAX_DISPLAY_ROWS] for name, values in table.items()}, footer

    def __repr__(self) -> str:
        table, footer = self._get_display_table()
        sections = [self.format_heading(), format_text_table(table), format_cell(footer)]
        return "\n".join(sections).rstrip()

    def _repr_html_(self) -> str:
        table, footer = self._get_display_table()
        heading = escape(self.format_heading())
        return f"<p>{heading}</p>{format_html_table(table)}<p>{escape(footer)}</p>"
