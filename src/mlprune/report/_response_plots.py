"""Plots of response curves and response surfaces."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlprune._utils import check_number
from mlprune.analysis import Response, ResponseCurves, average_cell_corners
from mlprune.report._axes import (
    MUTED_COLOR,
    PRIMARY_COLOR,
    Axes,
    add_corner_note,
    find_inliers,
    prepare_axes,
    set_axis_label,
    set_date_ticks,
    set_legend_labels,
    set_tick_labels,
)
from mlprune.report._labels import elide_middle
from mlprune.report._result_access import resolve_output_index, select_top_indices

if TYPE_CHECKING:
    from matplotlib.lines import Line2D

_MAX_PLOTTED_OUTPUTS = 5
_MAX_PLOTTED_LEVELS = 8
_MAX_LEVEL_LABEL_LENGTH = 12
_LEVEL_LABEL_HEAD_LENGTH = 5
# Tick labels are rotated beyond these limits.
_MAX_HORIZONTAL_LABEL_CHARACTERS = 16  # in total, in the panel of a curve
_MAX_HORIZONTAL_LEVELS = 4  # in a surface
_RUG_POSITION = 0.03  # as a fraction of the panel's height
_PANEL_HEIGHT = 1.9  # inches
_MARGIN_HEIGHT = 0.6  # inches


def response_curves(
    result: ResponseCurves,
    *,
    columns: Sequence[int | str] | None = None,
    output: int | str | None = None,
    top: int = 9,
    across: int = 3,
    ax: Axes | None = None,
) -> list[Axes]:
    """Plot the response curves of ``columns``, or of the ``top`` strongest, on a shared y-axis.

    ``ax`` is replaced by a grid of panels, one for each curve and ``across`` in each row, which are
    returned as a list. The rug along the bottom of a panel marks quantiles. A categorical column
    shows 8 levels: the 4 with the largest effects, and the most frequent others. Outliers are not
    shown. ``output`` is a name or an index; by default the five outputs
    with the largest effects are drawn.
    """
    check_number("top", top, 1, integer=True)
    check_number("across", across, 1, integer=True)
    if columns is None:
        curves = result.ranked[:top]
    elif isinstance(columns, str):
        curves = [result[columns]]
    else:
        curves = [result[column] for column in columns]
    if not curves:
        raise ValueError("There is no curve to draw: columns is empty, or the model has no inputs.")
    output_indices = _select_outputs(result, output)
    output_names = [result.output_names[index] for index in output_indices]

    panels_per_row = min(across, len(curves))
    container_ax = prepare_axes(ax, compute_panel_grid_height(len(curves), panels_per_row))
    figure = container_ax.figure
    subplot_spec = container_ax.get_subplotspec()
    grid = subplot_spec.subgridspec(  # type: ignore[union-attr]
        nrows=math.ceil(len(curves) / panels_per_row), ncols=panels_per_row
    )
    container_ax.remove()
    panels: list[Axes] = []
    for index, curve in enumerate(curves):
        first_panel = panels[0] if panels else None
        panel = prepare_axes(figure.add_subplot(grid[index], sharey=first_panel))
        lines = _draw_response(panel, curve, output_indices)
        panel.tick_params(labelsize="small", labelleft=index % panels_per_row == 0)
        panels.append(panel)

    if result.output == "logit":
        y_name = "logits"
    elif len(output_names) == 1:
        y_name = output_names[0]
    else:
        y_name = "outputs"
    for panel in panels[::panels_per_row]:
        set_axis_label(panel.yaxis, y_name, prefix="effect on ")
    if len(output_names) > 1:
        # Every panel uses the same colors, so the lines of the last one serve as the handles.
        placeholders = ["placeholder"] * len(lines)
        legend = figure.legend(
            lines, placeholders, loc="outside upper center", ncols=3, frameon=False
        )
        set_legend_labels(legend, output_names)
    return panels


def response_surface(
    result: ResponseCurves,
    *,
    pair: int = 0,
    output: int | str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the interaction effect ``result.surfaces[pair]`` as a heatmap.

    It excludes the main effects of the two columns. Cells that contain no rows are blank.
    ``output`` is a name or an index, and defaults to the output with the largest effect.
    """
    if not result.surfaces:
        raise ValueError("result.surfaces is empty, so there is no surface to draw.")
    surface = result.surfaces[pair]
    ax = prepare_axes(ax)
    cell_effects = np.ma.array([average_cell_corners(effects) for effects in surface.effects])
    cell_effects[:, surface.counts == 0] = np.ma.masked
    if output is None:
        output_index = cell_effects.std(axis=(1, 2)).argmax()
    else:
        output_index = resolve_output_index(result.output_names, output)

    # The effect of a level is defined only at its grid point, so it is not averaged over a cell.
    has_levels = any(_is_categorical(grid) for grid in surface.grids)
    values = surface.effects[output_index] if has_levels else cell_effects[output_index]
    x, y = (np.arange(len(grid)) if _is_categorical(grid) else grid for grid in surface.grids)
    color_limit = np.abs(values).max() or 1
    mesh = ax.pcolormesh(
        x,
        y,
        values.T,
        shading="nearest" if has_levels else "flat",
        cmap="RdBu_r",
        vmin=-color_limit,
        vmax=color_limit,
    )
    colorbar = ax.figure.colorbar(mesh, ax=ax)
    colorbar.outline.set_visible(False)
    set_axis_label(colorbar.ax.yaxis, result.output_names[output_index], prefix="joint effect on ")
    for index, axis in enumerate((ax.xaxis, ax.yaxis)):
        grid = surface.grids[index]
        set_axis_label(axis, surface.names[index])
        if grid.dtype.kind == "f":
            bin_counts = surface.counts.sum(axis=1 - index)
            # A row counts at both edges of its bin.
            shown = grid[find_inliers(grid, np.convolve(bin_counts, [1, 1]))]
            (ax.set_xlim, ax.set_ylim)[index](shown[0], shown[-1])
        if _is_categorical(grid):
            is_rotated = axis is ax.xaxis and len(grid) > _MAX_HORIZONTAL_LEVELS
            set_tick_labels(axis, grid.tolist(), rotation=90 if is_rotated else 0)
    return ax


def compute_panel_grid_height(panel_count: int, panels_per_row: int) -> float:
    """Return the height, in inches, of a figure with `panel_count` response curves."""
    return _MARGIN_HEIGHT + _PANEL_HEIGHT * math.ceil(panel_count / panels_per_row)


def _is_categorical(grid: np.ndarray) -> bool:
    return grid.dtype.kind == "U"


def _select_outputs(result: ResponseCurves, output: int | str | None) -> np.ndarray:
    """Return the index of `output` or, if it is None, of the outputs with the largest effects."""
    if output is not None:
        return np.array([resolve_output_index(result.output_names, output)])
    effect_variances = np.sum([curve.effects**2 @ curve.shares for curve in result], axis=0)
    return np.sort(select_top_indices(effect_variances, _MAX_PLOTTED_OUTPUTS))


def _draw_response(ax: Axes, curve: Response, output_indices: np.ndarray) -> list[Line2D]:
    """Draw the effect of one column on each of `output_indices`, and return the lines."""
    ax.axhline(0, color=MUTED_COLOR, linewidth=0.8, zorder=0)
    set_axis_label(ax.xaxis, curve.name)
    effects = curve.effects[output_indices]
    line_style: dict[str, Any] = {}
    if _is_categorical(curve.grid):
        priorities = curve.shares.copy()
        priorities[select_top_indices(np.abs(effects).max(axis=0), _MAX_PLOTTED_LEVELS // 2)] += 1
        shown_indices = select_top_indices(priorities, _MAX_PLOTTED_LEVELS)
        level_indices = shown_indices[np.argsort(effects[0, shown_indices], kind="stable")]
        x = np.arange(len(level_indices))
        effects = effects[:, level_indices]
        line_style = {"linestyle": "", "marker": "o", "markersize": 4}
        _set_level_ticks(ax, curve.grid[level_indices])
    else:
        is_shown = find_inliers(curve.grid.astype(float), curve.shares)
        if not is_shown.all():
            add_corner_note(ax, "outliers not shown")
        x = curve.grid[is_shown]
        effects = effects[:, is_shown]
        _draw_rug(ax, x)
        if np.issubdtype(x.dtype, np.datetime64):
            set_date_ticks(ax)
        else:
            ax.locator_params(axis="x", nbins=3)

    lines = []
    for index, output_effects in enumerate(effects):
        color = PRIMARY_COLOR if len(effects) == 1 else f"C{index}"
        lines += ax.plot(x, output_effects, color=color, **line_style)
    return lines


def _draw_rug(ax: Axes, x: np.ndarray) -> None:
    """Draw a short vertical mark above the x-axis at each value of `x`."""
    y = np.full(len(x), _RUG_POSITION)
    ax.plot(x, y, "|", markersize=5, transform=ax.get_xaxis_transform(), color=MUTED_COLOR)


def _set_level_ticks(ax: Axes, levels: np.ndarray) -> None:
    """Label the x-axis with shortened `levels`, which are rotated if they would overlap."""
    labels = [
        elide_middle(level, _MAX_LEVEL_LABEL_LENGTH, head_length=_LEVEL_LABEL_HEAD_LENGTH)
        for level in levels
    ]
    if sum(map(len, labels)) > _MAX_HORIZONTAL_LABEL_CHARACTERS:
        set_tick_labels(ax.xaxis, labels, rotation=45, ha="right", rotation_mode="anchor")
    else:
        set_tick_labels(ax.xaxis, labels)
    ax.set_xlim(-0.6, len(labels) - 0.4)
