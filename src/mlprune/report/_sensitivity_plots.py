"""Plots of the importance and the first derivatives of each input."""

from collections.abc import Sequence

import numpy as np

from mlprune._utils import check_number
from mlprune.analysis import (
    Scale,
    Sensitivity,
    compute_row_derivatives,
    largest_gap,
    prepare_analysis,
)
from mlprune.analysis import sensitivity as compute_sensitivity
from mlprune.data import Table, TableLike, take_rows, take_spaced_rows
from mlprune.interop import ModelLike, as_model
from mlprune.model import Model
from mlprune.report._axes import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PRIMARY_COLOR,
    Axes,
    compute_figure_height,
    draw_labeled_series,
    draw_vertical_zero_line,
    prepare_axes,
    set_row_labels,
    set_truncation_title,
)
from mlprune.report._result_access import (
    PruneResultLike,
    get_prune_result,
    resolve_output_index,
    select_top_indices,
)

_MIN_IMPORTANCE_ROWS = 8
_ROWS_ABOVE_CUT = 2
_ROWS_BELOW_CUT = 3  # The last of these pools all the remaining inputs.
_MAX_SAMPLED_ROWS = 2048
_JACOBIAN_CHUNK_ROWS = 128
_HISTOGRAM_BIN_COUNT = 80
_MAX_VIOLIN_HALF_HEIGHT = 0.45  # as a fraction of the distance between rows


def importances(
    subject: Sensitivity | PruneResultLike,
    *,
    measure: str = "msa",
    scale: Scale = "std",
    c: float = 0.5,
    top: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Plot the inputs in order of importance, with a dashed line below those that are kept.

    Parameters
    ----------
    subject
        A :class:`~mlprune.Sensitivity`, whose inputs are divided by :func:`~mlprune.largest_gap`
        with ``measure``, ``scale`` and ``c``; or a :class:`~mlprune.PruneResult` or fitted pruned
        estimator, whose importances are shown before and after pruning.
    top
        The maximum number of rows. The inputs next to the line are always shown. A range of other
        inputs may be pooled into one row, which shows their maximum.
    """
    check_number("top", top, _MIN_IMPORTANCE_ROWS, integer=True)
    unpruned_values = None
    if isinstance(subject, Sensitivity):
        unsorted_values = subject.importance(measure, scale)
        kept_count = len(largest_gap(unsorted_values, c).keep) if len(unsorted_values) else 0
        order = np.argsort(-unsorted_values, kind="stable")
        names = [subject.input_names[index] for index in order]
        values = unsorted_values[order]
    else:
        verdicts = get_prune_result(subject).ranked_columns
        kept_count = len([verdict for verdict in verdicts if verdict.kept])
        names = [verdict.name for verdict in verdicts]
        values = np.array([verdict.importance for verdict in verdicts])
        unpruned_values = np.array([verdict.importance_before for verdict in verdicts])

    start_indices = _compute_row_starts(len(names), kept_count, top)
    ax = prepare_axes(ax, compute_figure_height(len(start_indices)))
    row_positions = np.arange(len(start_indices))
    bar_lengths = np.maximum.reduceat(values, start_indices)
    if unpruned_values is None:
        colors = np.where(start_indices < kept_count, PRIMARY_COLOR, MUTED_COLOR)
        ax.barh(row_positions, bar_lengths, color=colors)
        ax.set_title(_format_gap_title(values, kept_count), fontsize="small")
    else:
        unpruned_bar_lengths = np.maximum.reduceat(unpruned_values, start_indices)
        ax.barh(row_positions, unpruned_bar_lengths, color=MUTED_COLOR, label="unpruned")
        ax.barh(row_positions, bar_lengths, height=0.4, color=PRIMARY_COLOR, label="pruned")
        ax.legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, fontsize="small"
        )
    if kept_count < len(names):
        first_dropped_row = int(np.searchsorted(start_indices, kept_count))
        ax.axhline(first_dropped_row - 0.5, color=ACCENT_COLOR, linestyle="--", linewidth=1)
    set_row_labels(ax, _format_row_labels(names, start_indices))
    ax.set_xlabel("importance")
    ax.set_xlim(left=0)
    ax.locator_params(axis="x", nbins=4)
    return ax


def mean_spread(
    sensitivity: Sensitivity,
    *,
    output: int | str | None = None,
    top: int = 8,
    ax: Axes | None = None,
) -> Axes:
    """Plot the standard deviation of each input's standardized derivative against its mean.

    An input near the origin has no effect, one near the horizontal axis has a linear effect, and
    one far above it has a nonlinear effect or an interaction. The ``top`` inputs farthest from the
    origin are labeled. ``output`` is a name or an index; by default each input is shown for the
    output that is most sensitive to it.
    """
    names = sensitivity.input_names
    input_indices = np.arange(len(names))
    output_indices = _select_output_per_input(sensitivity, output)
    means = sensitivity.scaled("mean")[output_indices, input_indices]
    standard_deviations = sensitivity.scaled("std")[output_indices, input_indices]
    distances = np.hypot(means, standard_deviations)
    ax = prepare_axes(ax)
    draw_labeled_series(
        ax,
        means[:, None],
        standard_deviations[:, None],
        names,
        distances,
        top,
        marker="o",
        linestyle="",
    )
    draw_vertical_zero_line(ax)
    axis_limit = 1.1 * (distances.max(initial=0) or 1)
    ax.set(xlim=(-axis_limit, axis_limit), ylim=(-0.04 * axis_limit, axis_limit))
    ax.set(xlabel="mean of derivative", ylabel="std. dev. of derivative")
    ax.locator_params(axis="x", nbins=3, min_n_ticks=3)
    return ax


def derivatives(
    model: ModelLike,
    X: TableLike,
    *,
    output: int | str | None = None,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot the distribution of the standardized derivative for each of the ``top`` inputs.

    Each distribution is a violin with a point at its median, over a sample of up to 2,048 rows of
    ``X``, which must be in memory. ``model`` is as for :func:`~mlprune.sensitivity`, and ``output``
    is as for :func:`mean_spread`.
    """
    sensitivity = compute_sensitivity(model, X, measures="msa")
    model = as_model(model)
    table = Table(X, len(model.encoding.column_names))
    input_count = len(sensitivity.input_names)
    output_per_input = _select_output_per_input(sensitivity, output)
    input_importances = sensitivity.scaled()[output_per_input, np.arange(input_count)]
    input_indices = select_top_indices(input_importances, top)
    output_indices = output_per_input[input_indices]

    raw_derivatives = _sample_derivatives(model, table, output_indices, input_indices)
    input_scales = sensitivity.inputs.std[input_indices]
    inverse_output_scales = sensitivity.outputs.compute_inverse_scale("std")[output_indices]
    standardized_derivatives = raw_derivatives * input_scales * inverse_output_scales

    ax = prepare_axes(ax, compute_figure_height(2 * len(input_indices)))
    _draw_violins(ax, standardized_derivatives)
    draw_vertical_zero_line(ax)
    set_row_labels(ax, [sensitivity.input_names[index] for index in input_indices])
    ax.set_xlabel("standardized derivative")
    set_truncation_title(ax, inputs=(len(input_indices), input_count))
    return ax


def _format_gap_title(sorted_importances: np.ndarray, kept_count: int) -> str:
    if kept_count == len(sorted_importances):
        return "No clear gap"
    if sorted_importances[kept_count] == 0:
        return "Inputs below the line have no effect"
    gap_ratio = sorted_importances[kept_count - 1] / sorted_importances[kept_count]
    return f"Largest gap: a factor of {gap_ratio:,.1f}"


def _compute_row_starts(input_count: int, kept_count: int, max_row_count: int) -> np.ndarray:
    """Return the rank of the first input in each row. A row pools the inputs up to the next."""
    if input_count <= max_row_count:
        return np.arange(input_count)
    if kept_count + _ROWS_BELOW_CUT <= max_row_count or kept_count == input_count:
        return np.arange(max_row_count)
    stop = min(kept_count + _ROWS_BELOW_CUT, input_count)
    starts_near_cut = np.arange(kept_count - _ROWS_ABOVE_CUT, stop)
    leading_starts = np.arange(max_row_count - len(starts_near_cut))
    return np.union1d(leading_starts, starts_near_cut)


def _format_row_labels(names: Sequence[str], start_indices: np.ndarray) -> list[str]:
    """Label each row with the name of its input, or with the number of inputs that it pools."""
    input_counts = np.diff(start_indices, append=len(names))
    return [
        names[start] if count == 1 else f"({count:,} more)"
        for start, count in zip(start_indices.tolist(), input_counts, strict=True)
    ]


def _select_output_per_input(sensitivity: Sensitivity, output: int | str | None) -> np.ndarray:
    """Return an output index for each input: that of `output`, or of the most sensitive output."""
    if output is None:
        return np.abs(sensitivity.scaled(sensitivity.measures[0])).argmax(axis=0)
    output_index = resolve_output_index(sensitivity.output_names, output)
    return np.full(len(sensitivity.input_names), output_index)


def _sample_derivatives(
    model: Model, table: Table, output_indices: np.ndarray, input_indices: np.ndarray
) -> np.ndarray:
    """Return the derivatives of each pair of an output and an input, at a sample of the rows.

    The full Jacobian is held for only one chunk of rows at a time.
    """
    spaced_indices = take_spaced_rows(np.arange(table.row_count), _MAX_SAMPLED_ROWS)
    row_indices = np.random.default_rng(0).permutation(spaced_indices)
    analysis_model, _ = prepare_analysis(model)
    chunk_count = 1 + len(row_indices) // _JACOBIAN_CHUNK_ROWS
    chunk_derivatives = []
    for chunk_indices in np.array_split(row_indices, chunk_count):
        jacobians = compute_row_derivatives(analysis_model, take_rows(table.data, chunk_indices))
        chunk_derivatives.append(jacobians[:, output_indices, input_indices])
    return np.vstack(chunk_derivatives)


def _draw_violins(ax: Axes, samples: np.ndarray) -> None:
    """Draw each column of `samples` as a mirrored histogram, with its range and its median."""
    histogram_range = (samples.min(initial=0), samples.max(initial=0))
    for y, values in enumerate(samples.T):
        counts, bin_edges = np.histogram(values, _HISTOGRAM_BIN_COUNT, histogram_range)
        half_heights = _MAX_VIOLIN_HALF_HEIGHT * counts / counts.max()
        ax.stairs(
            y + half_heights,
            bin_edges,
            baseline=y - half_heights,
            fill=True,
            color=PRIMARY_COLOR,
            alpha=0.7,
        )
        ax.plot([values.min(), values.max()], [y, y], color=PRIMARY_COLOR, linewidth=0.6)
        ax.plot(np.median(values), y, "o", color=ACCENT_COLOR, markersize=3)
