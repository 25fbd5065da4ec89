"""Plots of a pruned model's predictions and errors on its evaluation rows."""

import numpy as np

from mlprune.pruning import PruneResult
from mlprune.report._axes import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PRIMARY_COLOR,
    Axes,
    limit_to_inliers,
    prepare_axes,
    set_axis_label,
    set_date_ticks,
)
from mlprune.report._result_access import (
    PruneResultLike,
    get_error_name,
    get_prune_result,
    get_target_names,
    resolve_output_index,
)


def predictions(subject: PruneResultLike, *, output: int | str = 0, ax: Axes | None = None) -> Axes:
    """Plot the predicted against the actual values of one target of a regression.

    ``subject`` is a :class:`~mlprune.PruneResult` or a fitted pruned estimator, and ``output`` is
    the name or the index of the target.
    """
    result = get_prune_result(subject)
    actual = _get_held_out_array(result, "actual", requirement="a regression")
    predicted = _get_held_out_array(result, "predicted", requirement="a regression")
    target_names = get_target_names(result)
    output_index = resolve_output_index(target_names, output)
    ax = prepare_axes(ax)
    ax.plot(
        actual[:, output_index],
        predicted[:, output_index],
        "o",
        color=PRIMARY_COLOR,
        markersize=3,
        markeredgewidth=0,
        alpha=0.5,
    )
    mean_prediction = np.nanmean(predicted[:, output_index])
    ax.axline((mean_prediction, mean_prediction), slope=1, color=ACCENT_COLOR, linewidth=1)
    set_axis_label(ax.xaxis, target_names[output_index], prefix="actual ")
    ax.set_ylabel("predicted")
    limit_to_inliers(ax, actual[:, output_index], predicted[:, output_index])
    ax.locator_params(nbins=5)
    return ax


def calibration(subject: PruneResultLike, *, ax: Axes | None = None) -> Axes:
    """Plot a classifier's calibration curve: observed frequency against predicted probability.

    ``subject`` is as for :func:`predictions`. The error bars extend two standard errors each way.
    For a regression with a log link, the plot shows rates.
    """
    result = get_prune_result(subject)
    bins = _get_held_out_array(result, "calibration", requirement="a classifier or a log link")
    probabilities, frequencies, row_counts = bins.T
    ax = prepare_axes(ax)
    if result.task == "regression":
        ax.axline((0, 0), slope=1, color=MUTED_COLOR, linewidth=1)
        ax.plot(probabilities, frequencies, color=PRIMARY_COLOR, marker="o", markersize=4)
        set_axis_label(ax.xaxis, get_target_names(result)[0], prefix="predicted rate of ")
        ax.set_ylabel("observed rate")
        return ax
    ax.plot([0, 1], [0, 1], color=MUTED_COLOR, linewidth=1)

    # The floor on the binomial variance gives an error bar to a frequency of 0 or 1.
    variances = np.maximum(frequencies * (1 - frequencies), 1 / row_counts)
    standard_errors = np.sqrt(variances / row_counts)
    error_bars = np.minimum(2 * standard_errors, [frequencies, 1 - frequencies])
    ax.errorbar(
        probabilities,
        frequencies,
        error_bars,
        color=PRIMARY_COLOR,
        marker="o",
        markersize=4,
        linewidth=1,
    )

    classes = np.asarray(result.model.classes)
    if result.model.targets.is_multilabel:
        event_name = "each label"
    elif len(classes) == 2:
        event_name = str(classes[1])
    else:
        event_name = "the top class"
    set_axis_label(ax.xaxis, event_name, prefix="predicted probability of ")
    ax.set_ylabel("observed frequency")
    return ax


def error_over_time(subject: PruneResultLike, *, ax: Axes | None = None) -> Axes:
    """Plot the error in consecutive blocks of ordered rows.

    ``subject`` is as for :func:`predictions`. The dashed line is the error over all the blocks.
    """
    result = get_prune_result(subject)
    times = _get_held_out_array(result, "times", requirement="ordered rows")
    errors = _get_held_out_array(result, "errors", requirement="ordered rows")
    ax = prepare_axes(ax, height=3.0)
    ax.plot(times, errors, color=PRIMARY_COLOR, marker="o", markersize=3)
    overall_error = result.evaluation.scores["pruned"].error
    ax.axhline(overall_error, color=ACCENT_COLOR, linestyle="--", linewidth=1)
    ax.set(ylabel=get_error_name(result), ylim=(0, None))
    if np.issubdtype(times.dtype, np.datetime64):
        set_date_ticks(ax)
    else:
        ax.set_xlabel("row order")
        ax.locator_params(axis="x", nbins=5)
    return ax


def _get_held_out_array(result: PruneResult, field_name: str, requirement: str) -> np.ndarray:
    """Return a field of the result's `HeldOut`, or raise ValueError naming its `requirement`."""
    array = getattr(result.evaluation.held_out, field_name, None)
    if array is None:
        raise ValueError(
            f"subject has no evaluation.held_out.{field_name}. This plot needs {requirement}, "
            "evaluated in memory by this release or a later one."
        )
    return array
