"""Colors, axes setup and labeling functions that the plots share."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from mlprune.analysis import compute_inlier_range
from mlprune.report._labels import prepare_labels
from mlprune.report._result_access import select_top_indices

if TYPE_CHECKING:
    import matplotlib.axes
    from matplotlib.artist import Artist
    from matplotlib.axis import Axis
    from matplotlib.legend import Legend

# An alias is evaluated lazily, so `inspect.signature` of a plot works without importing Matplotlib.
type Axes = matplotlib.axes.Axes

PRIMARY_COLOR = "#1f6fb2"  # blue
MUTED_COLOR = "#b4bcc4"  # light gray
ACCENT_COLOR = "#c8501e"  # orange
MISSING_MATPLOTLIB_MESSAGE = (
    "Plots require Matplotlib: pip install matplotlib (it is part of 'mlprune[cli]')."
)

# C7 is omitted because it is gray, like the unlabeled series.
_SERIES_COLORS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")
# These sizes are in inches.
_FIGURE_WIDTH = 6.4
_MIN_FIGURE_HEIGHT = 2.0
_MARGIN_HEIGHT = 1.1
_ROW_HEIGHT = 0.16


def has_matplotlib() -> bool:
    """Return whether Matplotlib is installed, without importing it."""
    return find_spec("matplotlib") is not None


def compute_figure_height(row_count: int) -> float:
    """Return the height, in inches, of a figure with `row_count` labeled rows."""
    return max(_MIN_FIGURE_HEIGHT, _MARGIN_HEIGHT + _ROW_HEIGHT * row_count)


def prepare_axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """Return `ax` without its top and right spines.

    If `ax` is None, it is created in a new pyplot figure that is `height` inches tall.
    """
    if ax is None:
        if not has_matplotlib():
            raise ImportError(MISSING_MATPLOTLIB_MESSAGE)
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(_FIGURE_WIDTH, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_tick_labels(
    axis: Axis, names: Sequence[str], positions: ArrayLike | None = None, **text_style: Any
) -> None:
    """Label the ticks of `axis` with `names`, at `positions` or else at 0, 1, 2 and so on."""
    labels, text_properties = prepare_labels(names)
    if positions is None:
        positions = range(len(names))
    axis.set_ticks(positions, labels, **text_properties, **text_style)
    axis.set_tick_params(length=0)


def set_row_labels(ax: Axes, names: Sequence[str]) -> None:
    """Label the y-axis with one row for each of `names`, from the top down."""
    set_tick_labels(ax.yaxis, names)
    ax.set_ylim(len(names) - 0.4, -0.6)


def set_axis_label(axis: Axis, name: str, prefix: str = "") -> None:
    """Label `axis` with `prefix` and a `name` from the user's data, which may be shortened."""
    (label,), text_properties = prepare_labels([name])
    text_properties["fontsize"] = "medium"
    axis.set_label_text(prefix + label, **text_properties)


def set_legend_labels(legend: Legend, names: Sequence[str]) -> None:
    """Replace the placeholder labels of `legend` with `names` from the user's data.

    They cannot be passed to its constructor, which skips labels that start with an underscore.
    """
    labels, text_properties = prepare_labels(names)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **text_properties)


def set_date_ticks(ax: Axes) -> None:
    """Label the x-axis with a few concise dates."""
    from matplotlib import dates

    locator = dates.AutoDateLocator(minticks=2, maxticks=6)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def set_decimal_log_ticks(axis: Axis) -> None:
    """Label a logarithmic `axis` in decimal notation, even if it spans less than a decade."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    if high < 5 * low:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=low > 0.5))
    else:
        ticks_per_decade = (1, 2, 5) if high < 100 * low else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=ticks_per_decade, numticks=7))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def set_truncation_title(ax: Axes, **counts_by_noun: tuple[int, int]) -> None:
    """State in the title how many items are plotted, if some are omitted.

    Each keyword is a plural noun, and its value is the pair `(plotted_count, total_count)`.
    """
    phrases = [
        f"{plotted_count} of {total_count:,} {noun}"
        for noun, (plotted_count, total_count) in counts_by_noun.items()
        if plotted_count < total_count
    ]
    if phrases:
        ax.set_title(f"Top {' and '.join(phrases)}", fontsize="small")


def find_inliers(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of the `values` that are not NaN, and would not flatten a plot of the rest."""
    is_number = ~np.isnan(values)
    if not is_number.any():
        return is_number
    low, high = compute_inlier_range(
        values[is_number], None if weights is None else weights[is_number]
    )
    return (values >= low) & (values <= high)


def limit_to_inliers(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Fit the limits of a scatter plot to its inliers, and state how many points are outside."""
    is_shown = find_inliers(x) & find_inliers(y)
    hidden_count = np.count_nonzero(~is_shown & ~np.isnan(x))
    if hidden_count:
        ax.ignore_existing_data_limits = True
        ax.update_datalim(np.column_stack([x, y])[is_shown])
        ax.autoscale_view()
        add_corner_note(ax, f"{hidden_count:,} outlier(s) not shown")


def add_corner_note(ax: Axes, text: str) -> None:
    """Write `text` in the upper left corner of `ax`."""
    ax.annotate(text, (0.03, 0.97), xycoords="axes fraction", va="top", fontsize="x-small")


def draw_vertical_zero_line(ax: Axes, color: str = MUTED_COLOR) -> None:
    """Draw a reference line at x = 0, behind the data."""
    ax.axvline(0, color=color, linewidth=0.8, zorder=0)


def draw_labeled_series(
    ax: Axes,
    x: ArrayLike,
    y: np.ndarray,
    names: Sequence[str],
    scores: np.ndarray,
    top: int,
    **line_style: Any,
) -> None:
    """Draw each row of `y` as a series, against `x` broadcast to the same shape.

    The `top` series with the highest `scores` are colored and labeled. The others are gray.
    """
    x = np.broadcast_to(x, y.shape)
    labeled_indices = select_top_indices(scores, top)
    handles: list[Artist] = []
    for index, color in zip(labeled_indices, cycle(_SERIES_COLORS)):
        handles += ax.plot(x[index], y[index], color=color, zorder=3, **line_style)
    labels = [names[index] for index in labeled_indices]

    unlabeled_indices = np.setdiff1d(np.arange(len(y)), labeled_indices)
    if len(unlabeled_indices):
        # One line that NaN splits into segments is drawn much faster than hundreds of lines.
        handles += ax.plot(
            _join_rows_with_nan(x[unlabeled_indices]),
            _join_rows_with_nan(y[unlabeled_indices]),
            color=MUTED_COLOR,
            linewidth=0.6,
            markersize=3,
            **line_style,
        )
        labels.append(f"{len(unlabeled_indices):,} more")
    if not handles:
        return
    placeholders = ["placeholder"] * len(labels)
    legend = ax.legend(
        handles, placeholders, loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1
    )
    set_legend_labels(legend, labels)


def _join_rows_with_nan(matrix: np.ndarray) -> np.ndarray:
    """Flatten `matrix`, with a NaN after each row."""
    separators = np.full(len(matrix), np.nan)
    return np.column_stack([matrix, separators]).ravel()
