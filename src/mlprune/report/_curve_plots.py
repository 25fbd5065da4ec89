"""Plots with one curve for each input or hidden layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mlprune.analysis import AlphaCurves
from mlprune.report._axes import Axes, draw_labeled_series, prepare_axes, set_decimal_log_ticks
from mlprune.report._result_access import resolve_output_index

if TYPE_CHECKING:
    from mlprune.analysis import LayerRank
    from mlprune.analysis.profile import TrainingProfile

_MAX_ALPHA_TICKS = 12
_MAX_MARKED_POINTS = 64
_SECONDARY_AXIS_PADDING = 5.5  # in font-size units
# A logarithmic axis cannot show zero, so singular values are clipped from below.
_THRESHOLD_TO_FLOOR_RATIO = 1000
_ZERO_THRESHOLD_FLOOR = 1e-17


def alpha_curves(curves: AlphaCurves, *, top: int = 8, ax: Axes | None = None) -> Axes:
    """Plot the power mean of each input's absolute derivative against its exponent, alpha.

    The last point is the maximum. A steep curve indicates an input that matters only in a small
    region of the data. The ``top`` curves with the highest maximum are labeled.
    """
    ax = prepare_axes(ax)
    power_means = curves.importance()
    positions = np.arange(len(curves.alphas))
    draw_labeled_series(ax, positions, power_means, curves.input_names, power_means[:, -1], top)

    # The stride is counted from the end, so that the maximum always has a tick.
    tick_stride = 1 + len(positions) // _MAX_ALPHA_TICKS
    tick_positions = np.flip(positions[::-tick_stride])
    alpha_labels = [f"{alpha:.3g}" for alpha in curves.alphas[tick_positions[:-1]]]
    ax.set_xticks(tick_positions, [*alpha_labels, "max"])
    ax.tick_params(axis="x", labelsize="small")
    ax.set(xlabel="alpha", ylabel="power mean of |derivative|", ylim=(0, None))
    return ax


def training_profile(
    profile: TrainingProfile, *, output: int | None = None, top: int = 8, ax: Axes | None = None
) -> Axes:
    """Plot each input's importance against the training iteration.

    The ``top`` inputs at the last iteration are labeled. If ``output`` is an index, the curves are
    the root mean square derivatives of that output, on the scale of the raw data. If the profile
    recorded the error, it is drawn on a secondary axis.
    """
    if not len(profile.iterations):
        raise ValueError("profile is empty: pass it as an estimator's callback, then call fit.")
    ax = prepare_axes(ax)
    if output is None:
        values = profile.importance
        y_label = "importance"
    else:
        output_names = tuple(str(index) for index in range(profile.msa.shape[1]))
        values = profile.msa[:, resolve_output_index(output_names, output)]
        y_label = "root mean square derivative"
    # A line with a single point is invisible without a marker.
    marker = "o" if len(values) == 1 else ""
    draw_labeled_series(
        ax, profile.iterations, values.T, profile.input_names, values[-1], top, marker=marker
    )
    ax.set(xlabel="iteration", ylabel=y_label, ylim=(0, None))
    ax.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])

    if profile.errors is not None:
        error_ax = ax.twinx()
        error_ax.plot(profile.iterations, profile.errors, "--", color="0.1", marker=marker)
        error_ax.set(ylabel="error (dashed)", ylim=(0, None))
        error_ax.spines["top"].set_visible(False)
        legend = ax.get_legend()
        if legend is not None:
            legend.borderaxespad = _SECONDARY_AXIS_PADDING
    return ax


def singular_values(ranks: LayerRank | Sequence[LayerRank], *, ax: Axes | None = None) -> Axes:
    """Plot each hidden layer's singular values, relative to its largest one.

    ``ranks`` comes from :func:`~mlprune.hidden_rank`. The dashed line is the rank threshold. Values
    far below it, including zeros, are clipped to the bottom of the plot.
    """
    ax = prepare_axes(ax)
    layer_ranks = ranks if isinstance(ranks, Sequence) else [ranks]
    for layer_rank in layer_ranks:
        relative_values = layer_rank.to_dict()["relative"]
        unit_count = len(relative_values)
        floor = layer_rank.threshold / _THRESHOLD_TO_FLOOR_RATIO or _ZERO_THRESHOLD_FLOOR
        ax.semilogy(
            np.arange(1, unit_count + 1),
            np.maximum(relative_values, floor),
            marker="." if unit_count <= _MAX_MARKED_POINTS else "",
            label=f"layer {layer_rank.layer}: rank {layer_rank.rank} of {unit_count}",
        )
    nonzero_thresholds = {layer_rank.threshold for layer_rank in layer_ranks} - {0}
    for threshold in nonzero_thresholds:
        ax.axhline(threshold, color="0.5", linestyle="--", linewidth=1)
    if layer_ranks:
        set_decimal_log_ticks(ax.yaxis)
        ax.legend(fontsize="small")
    else:
        ax.set_title("No hidden layers", fontsize="small")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="index", ylabel="relative singular value")
    return ax
