"""Plots with one row for each column: attributions, significance tests and rankings."""

from collections.abc import Sequence

import numpy as np

from mlprune._utils import format_cell
from mlprune.analysis import Attributions, Ranking
from mlprune.data import take_spaced_rows
from mlprune.inference import Significance
from mlprune.report._axes import (
    ACCENT_COLOR,
    PRIMARY_COLOR,
    Axes,
    compute_figure_height,
    draw_vertical_zero_line,
    prepare_axes,
    set_axis_label,
    set_row_labels,
    set_truncation_title,
)
from mlprune.report._result_access import resolve_output_index, select_top_indices

_MAX_POINTS_PER_COLUMN = 300
_MAX_JITTER = 0.3  # as a fraction of the distance between rows
_MIDPOINT_COLOR = "#9a6f9e"  # purple, between the primary and accent colors
_NEUTRAL_COLOR = "#7d8790"  # dark gray


def attributions(
    result: Attributions,
    *,
    row: int | None = None,
    output: int | str | None = None,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot the attributions of the ``top`` columns, for many rows or for one.

    By default this is a strip plot of up to 300 rows, in which a point's color is the rank of its
    value within a numeric column. For one ``row`` it is a bar chart. ``output`` is a name or an
    index, and defaults to the output with the largest total absolute attribution.
    """
    if row is None and len(result.values) == 1:
        row = 0
    magnitudes = result.importance() if row is None else np.abs(result.values[row])
    if output is None:
        output_index = int(magnitudes.sum(axis=1).argmax())
    else:
        output_index = resolve_output_index(result.output_names, output)
    column_indices = select_top_indices(magnitudes[output_index], top)

    if row is None:
        ax = prepare_axes(ax, compute_figure_height(2 * len(column_indices)))
        _draw_attribution_strips(ax, result, output_index, column_indices)
    else:
        ax = _draw_row_attributions(ax, result, row, output_index, column_indices)
    draw_vertical_zero_line(ax)
    prefix = "attribution to the logit of " if result.about.output == "logit" else "attribution to "
    set_axis_label(ax.xaxis, result.output_names[output_index], prefix)
    return ax


def significance(result: Significance, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """Plot the ``top`` gains in predictive power, with their 95% confidence intervals.

    The markers of the selected columns are filled.
    """
    table = result.to_dict()
    test_indices = select_top_indices(table["gain"], top)
    ax = prepare_axes(ax, compute_figure_height(len(test_indices)))
    row_positions = np.arange(len(test_indices))
    is_selected = np.array(table["selected"], bool)[test_indices]
    edge_colors = np.where(is_selected, PRIMARY_COLOR, _NEUTRAL_COLOR).tolist()
    face_colors = np.where(is_selected, PRIMARY_COLOR, "white")
    ax.hlines(
        row_positions,
        table["low"][test_indices],
        table["high"][test_indices],
        colors=edge_colors,
        linewidth=1.2,
    )
    gains = table["gain"][test_indices]
    ax.scatter(gains, row_positions, s=22, c=face_colors, edgecolors=edge_colors, zorder=3)
    draw_vertical_zero_line(ax, color=ACCENT_COLOR)
    set_row_labels(ax, [table["column"][index] for index in test_indices])
    labels = {"squared_error": "increase in R²", "log_loss": "decrease in log-loss"}
    ax.set_xlabel(labels.get(result.loss_name, "increase in D²"))
    ax.locator_params(axis="x", nbins=5)
    set_truncation_title(ax, tests=(len(test_indices), len(result.sets)))
    return ax


def ranking(
    result: Ranking, *, output: int | None = None, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Plot the ``top`` signed scores of a :class:`~mlprune.Ranking` as bars.

    ``result`` comes from :func:`~mlprune.connection_weights`, :func:`~mlprune.saliency` or
    :func:`~mlprune.correlation`. ``output`` is an index. By default, each column's score is the
    one of largest magnitude over the outputs.
    """
    scores = result.scores() if output is None else result.matrix[output]
    column_indices = select_top_indices(np.abs(scores), top)
    names = [result.input_names[index] for index in column_indices]
    ax = _draw_signed_bars(ax, scores[column_indices], names)
    draw_vertical_zero_line(ax)
    ax.set_xlabel(result.measure.capitalize())
    set_truncation_title(ax, columns=(len(column_indices), len(scores)))
    return ax


def _draw_attribution_strips(
    ax: Axes, result: Attributions, output_index: int, column_indices: np.ndarray
) -> None:
    """Draw a jittered strip of points for each column, colored by the rank of their values."""
    from matplotlib.colors import LinearSegmentedColormap
    from scipy.stats import rankdata

    column_names = [result.input_names[index] for index in column_indices]
    row_indices = take_spaced_rows(np.arange(len(result.values)), _MAX_POINTS_PER_COLUMN)
    feature_values = result.data[np.ix_(row_indices, column_indices)]
    quantiles = rankdata(feature_values, axis=0, nan_policy="omit") / len(row_indices)
    # Categories have no order, so they get the same neutral color as missing values.
    is_categorical = [name in result.levels for name in column_names]
    quantiles[:, is_categorical] = np.nan

    jitter = np.random.default_rng(0).uniform(-_MAX_JITTER, _MAX_JITTER, quantiles.shape)
    colormap = LinearSegmentedColormap.from_list("", [PRIMARY_COLOR, _MIDPOINT_COLOR, ACCENT_COLOR])
    points = ax.scatter(
        result.values[row_indices, output_index][:, column_indices],
        np.arange(len(column_indices)) + jitter,
        s=6,
        c=quantiles,
        cmap=colormap.with_extremes(bad=_NEUTRAL_COLOR),
        vmin=0,
        vmax=1,
        linewidths=0,
        plotnonfinite=True,
    )
    colorbar = ax.figure.colorbar(points, ax=ax, aspect=40, label="column value")
    colorbar.set_ticks([0, 1], labels=["low", "high"])
    colorbar.outline.set_visible(False)
    set_row_labels(ax, column_names)
    set_truncation_title(ax, columns=(len(column_indices), len(result.input_names)))


def _draw_row_attributions(
    ax: Axes | None,
    result: Attributions,
    row_index: int,
    output_index: int,
    column_indices: np.ndarray,
) -> Axes:
    """Draw a bar for each of `column_indices` in one row, and one for the sum of the others."""
    row_attributions = result.values[row_index, output_index]
    is_missing = np.isnan(result.data[row_index])
    cells = np.where(is_missing, np.array("missing", object), result.cells(row_index)[0])
    bar_values = row_attributions[column_indices]
    labels = [
        f"{result.input_names[index]} = {format_cell(cells[index])}" for index in column_indices
    ]
    other_attributions = np.delete(row_attributions, column_indices)
    if len(other_attributions):
        bar_values = np.append(bar_values, other_attributions.sum())
        labels.append(f"({len(other_attributions):,} more)")
    ax = _draw_signed_bars(ax, bar_values, labels)

    base_value = result.base[output_index]
    output_value = base_value + row_attributions.sum()
    ax.set_title(f"Base value {base_value:.4g}, output {output_value:.4g}", fontsize="small")
    return ax


def _draw_signed_bars(ax: Axes | None, values: np.ndarray, labels: Sequence[str]) -> Axes:
    """Draw a labeled horizontal bar for each of `values`, colored by its sign."""
    ax = prepare_axes(ax, compute_figure_height(len(labels)))
    colors = np.where(values < 0, ACCENT_COLOR, PRIMARY_COLOR)
    ax.barh(np.arange(len(labels)), values, color=colors)
    set_row_labels(ax, labels)
    ax.locator_params(axis="x", nbins=5)
    return ax
