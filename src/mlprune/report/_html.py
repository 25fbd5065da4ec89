"""HTML elements of the report. Every argument is escaped, unless its name starts with `html`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from io import StringIO
from typing import Any, NamedTuple

from mlprune._utils import format_cell, format_html_table
from mlprune.report._axes import has_matplotlib

_FIGURE_WIDTH = 4.6  # inches, which is still legible when scaled to the width of a phone
_POINTS_PER_INCH = 72
_MAX_UNCOLLAPSED_TABLE_ROWS = 30
_PREVIEW_ROW_COUNT = 20  # the rows that remain visible when a table is collapsed
_MAX_TABLE_ROWS = 5000


class Card(NamedTuple):
    """One key metric in the summary, with a line of context below its value."""

    label: str
    value: str
    context: str


def render_element(tag: str, text: str, css_class: str = "") -> str:
    """Render an element that contains only `text`."""
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(format_cell(text))}</{tag}>"


def render_aside(text: str) -> str:
    """Render `text` as a de-emphasized paragraph."""
    return render_element("p", text, css_class="aside")


def render_section(title: str, *html_fragments: str) -> str:
    """Render a section with a heading. Return an empty string if it has no content."""
    if not any(html_fragments):
        return ""
    return f"<section>{render_element('h2', title)}{''.join(html_fragments)}</section>\n"


def render_details(summary: str, html_content: str) -> str:
    """Render a collapsed element that shows only `summary` until it is opened."""
    return f"<details>{render_element('summary', summary)}{html_content}</details>"


def render_cards(cards: Sequence[Card]) -> str:
    """Render `cards` as a grid."""
    html_items = []
    for card in cards:
        html_label = render_element("dt", card.label)
        html_value = render_element("dd", card.value, css_class="value")
        html_context = render_element("dd", card.context)
        html_items.append(f"<div>{html_label}{html_value}{html_context}</div>")
    return f'<dl class="cards">{"".join(html_items)}</dl>'


def render_table(columns: Mapping[str, Sequence[Any]]) -> str:
    """Render a table from its `columns`. In a long table, all but the first rows are collapsed."""
    row_count = len(next(iter(columns.values())))
    if row_count == 0:
        return ""
    if row_count <= _MAX_UNCOLLAPSED_TABLE_ROWS:
        return _render_row_range(columns, 0, row_count)
    html_preview = _render_row_range(columns, 0, _PREVIEW_ROW_COUNT)
    html_remainder = _render_row_range(columns, _PREVIEW_ROW_COUNT, _MAX_TABLE_ROWS)
    if row_count > _MAX_TABLE_ROWS:
        omitted_count = row_count - _MAX_TABLE_ROWS
        html_remainder += render_element("p", f"The last {omitted_count:,} rows are omitted.")
    summary = f"{row_count - _PREVIEW_ROW_COUNT:,} more rows"
    return html_preview + render_details(summary, html_remainder)


def render_grid(*html_fragments: str) -> str:
    """Render figures side by side, as far as the width of the page allows."""
    if not any(html_fragments):
        return ""
    return f'<div class="figures">{"".join(html_fragments)}</div>'


def render_figure[**Parameters](
    caption: str,
    height: float,
    plot_function: Callable[Parameters, object],
    *args: Parameters.args,
    **kwargs: Parameters.kwargs,
) -> str:
    """Render `plot_function(*args, **kwargs)` as inline SVG that is `height` inches tall.

    Return an empty string if Matplotlib is not installed.
    """
    if not has_matplotlib():
        return ""
    view_box = f"0 0 {_POINTS_PER_INCH * _FIGURE_WIDTH:g} {_POINTS_PER_INCH * height:g}"
    opening_tag = f'<svg viewBox="{view_box}" role="img" aria-label="{escape(caption)}">'
    svg_body = _render_svg_body(partial(plot_function, *args, **kwargs), height)
    return f"<figure>{opening_tag}{svg_body}{render_element('figcaption', caption)}</figure>"


def _render_row_range(columns: Mapping[str, Sequence[Any]], start: int, stop: int) -> str:
    html_table = format_html_table({name: values[start:stop] for name, values in columns.items()})
    return f'<div class="table">{html_table}</div>'


def _render_svg_body(draw_plot: Callable[..., object], height: float) -> str:
    """Call `draw_plot` on new axes, and return the SVG that follows the opening `<svg>` tag.

    The output is deterministic, and does not depend on the user's Matplotlib settings.
    """
    from matplotlib import style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    rc_params = {
        "svg.fonttype": "none",
        "svg.hashsalt": "mlprune",
        "font.size": 10.5,
        "font.sans-serif": ["DejaVu Sans"],
    }
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    buffer = StringIO()
    with style.context(["default", rc_params]), warnings.catch_warnings():
        # Missing glyphs do not matter, because the browser renders the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_FIGURE_WIDTH, height), dpi=_POINTS_PER_INCH, layout="constrained")
        canvas = FigureCanvasSVG(figure)
        draw_plot(ax=figure.subplots())
        canvas.print_svg(buffer, metadata=empty_metadata)
    document = buffer.getvalue()
    opening_tag_end = document.index(">", document.index("<svg"))
    return document[opening_tag_end + 1 :]
