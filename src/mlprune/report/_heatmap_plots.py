"""Heatmaps of the sensitivity matrix and the interaction matrix."""

from collections.abc import Sequence

import numpy as np

from mlprune.analysis import Interactions, Scale, Sensitivity
from mlprune.report._axes import (
    Axes,
    compute_figure_height,
    prepare_axes,
    set_tick_labels,
    set_truncation_title,
)
from mlprune.report._result_access import select_top_indices

_COLUMN_LABEL_HEIGHT = 1.5  # inches
_MAX_HORIZONTAL_LABEL_CHARACTERS = 24  # in total; longer column labels are rotated


def sensitivity_map(
    sensitivity: Sensitivity,
    *,
    measure: str = "msa",
    scale: Scale = "std",
    top: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot the sensitivity of each output to each input as a heatmap.

    It shows the ``top`` inputs and the ``top`` outputs with the largest values. With
    ``measure="mean"``, the colors also show the sign.
    """
    values = sensitivity.scaled(measure, scale).T
    input_count, output_count = values.shape
    magnitudes = np.abs(values)
    input_indices = select_top_indices(magnitudes.max(axis=1), top)
    output_indices = np.sort(select_top_indices(magnitudes.max(axis=0, initial=0), top))
    is_signed = measure == "mean"
    ax = _draw_heatmap(
        ax,
        values[np.ix_(input_indices, output_indices)],
        row_names=[sensitivity.input_names[index] for index in input_indices],
        column_names=[sensitivity.output_names[index] for index in output_indices],
        colorbar_label="mean derivative" if is_signed else "importance",
        is_signed=is_signed,
    )
    set_truncation_title(
        ax, inputs=(len(input_indices), input_count), outputs=(len(output_indices), output_count)
    )
    return ax


def interactions(result: Interactions, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Plot the interaction strength of each pair of inputs as a heatmap.

    It shows the ``top`` inputs with the strongest interactions. The diagonal is the curvature of
    the response to each input.
    """
    strengths = result.strength()
    off_diagonal_strengths = strengths - np.diag(strengths.diagonal())
    input_indices = select_top_indices(off_diagonal_strengths.max(axis=0, initial=0), top)
    names = [result.input_names[index] for index in input_indices]
    ax = _draw_heatmap(
        ax,
        strengths[np.ix_(input_indices, input_indices)],
        row_names=names,
        column_names=names,
        colorbar_label="second derivative",
        is_signed=False,
    )
    set_truncation_title(ax, inputs=(len(input_indices), len(strengths)))
    return ax


def _draw_heatmap(
    ax: Axes | None,
    values: np.ndarray,
    *,
    row_names: Sequence[str],
    column_names: Sequence[str],
    colorbar_label: str,
    is_signed: bool,
) -> Axes:
    """Draw `values` with a colorbar, on a diverging colormap if `is_signed`."""
    if not values.size:
        raise ValueError("The network has no inputs, so there is no heatmap to draw.")
    ax = prepare_axes(ax, _COLUMN_LABEL_HEIGHT + compute_figure_height(len(row_names)))
    color_limit = np.abs(values).max() or 1
    image = ax.imshow(
        values,
        aspect="auto",
        interpolation="none",
        cmap="RdBu_r" if is_signed else "Blues",
        vmin=-color_limit if is_signed else 0,
        vmax=color_limit,
    )
    colorbar = ax.figure.colorbar(image, ax=ax, label=colorbar_label)
    colorbar.outline.set_visible(False)
    ax.spines[:].set_visible(False)
    set_tick_labels(ax.yaxis, row_names)
    set_tick_labels(ax.xaxis, column_names)
    max_name_length = max(map(len, column_names))
    if len(column_names) * max_name_length > _MAX_HORIZONTAL_LABEL_CHARACTERS:
        for label in ax.get_xticklabels():
            label.set(rotation=90, rotation_mode="anchor", ha="right", va="center")
    return ax
