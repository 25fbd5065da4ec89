"""Plots of the search path, and of the network before and after pruning."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from mlprune._utils import check_choice
from mlprune.analysis import linearize_input_weights
from mlprune.network import Network
from mlprune.pruning import PruneResult, Step
from mlprune.report._axes import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PRIMARY_COLOR,
    Axes,
    prepare_axes,
    set_decimal_log_ticks,
    set_tick_labels,
)
from mlprune.report._result_access import (
    PruneResultLike,
    get_error_name,
    get_prune_result,
    select_top_indices,
)

MAX_NODES_PER_LAYER = 10

_PATH_FIELD_BY_SIZE = {"price": "price", "parameters": "n_parameters", "columns": "n_columns"}
_MAX_LINEAR_SCALE_RATIO = 10
_DARK_COLOR = "0.25"
_WEIGHT_EPSILON = 1e-30  # prevents division by zero for a node whose weights are all zero
_MIN_EDGE_OPACITY = 0.1
_EDGE_OPACITY_RANGE = 0.5
# These vertical distances in a network diagram are in units of the spacing between nodes.
_TITLE_TO_SIZE_LABEL = 1.3
_TITLE_TO_FIRST_NODE = 2.5
_LAST_NODE_TO_ELLIPSIS = 1.1
_DIAGRAM_PADDING = 4.5


def error_path(
    subject: PruneResultLike, *, size: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the validation error of each network on the search path against its size.

    ``subject`` is a :class:`~mlprune.PruneResult` or a fitted pruned estimator. ``size`` is
    ``parameters``, ``columns`` or ``price``. The default is ``price`` if there are feature costs,
    and otherwise ``parameters``. The step line is the lowest error at or below each size. The
    chosen network is marked by a star, with a bar of one standard error.
    """
    result = get_prune_result(subject)
    path = result.path
    available_sizes: tuple[str, ...] = ("parameters", "columns")
    if path[0].price is not None:
        available_sizes = ("price", *available_sizes)
    size = size or available_sizes[0]
    check_choice("size", size, available_sizes)
    ax = prepare_axes(ax)

    table = path.to_dict()
    sizes = np.array(table[_PATH_FIELD_BY_SIZE[size]])
    errors = np.array(table["error"])
    has_passed = np.array(table["passed"])
    order = np.lexsort((errors, sizes))
    lowest_errors = np.fmin.accumulate(errors[order])
    ax.step(sizes[order], lowest_errors, where="post", color=MUTED_COLOR, linewidth=1)
    point_series = ((has_passed, PRIMARY_COLOR, "passed"), (~has_passed, MUTED_COLOR, "failed"))
    for mask, color, label in point_series:
        if mask.any():
            ax.plot(sizes[mask], errors[mask], "o", color=color, markersize=4, label=label)
    ax.plot(
        sizes[0],
        errors[0],
        "s",
        color=_DARK_COLOR,
        fillstyle="none",
        markersize=9,
        label="unpruned",
    )
    standard_error = path[path.chosen].standard_error
    _draw_chosen_step(ax, sizes[path.chosen], errors[path.chosen], standard_error)

    ax.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=1)
    for values, axis, set_scale in (
        (sizes, ax.xaxis, ax.set_xscale),
        (errors, ax.yaxis, ax.set_yscale),
    ):
        if values.min() > 0 and values.max() > _MAX_LINEAR_SCALE_RATIO * values.min():
            set_scale("log")
            ax.autoscale_view()
            set_decimal_log_ticks(axis)
    ax.set(xlabel=size, ylabel=get_error_name(result))
    ax.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=4,
        frameon=False,
        fontsize="small",
        columnspacing=0.6,
        handletextpad=0,
    )
    return ax


def networks(subject: PruneResultLike, *, ax: Axes | None = None) -> Axes:
    """Draw diagrams of the network before and after pruning, with the size of each layer.

    ``subject`` is as for :func:`error_path`. A wide layer shows only its ten most important nodes.
    An edge is blue for a positive weight and orange for a negative one, and is darker for the
    larger weights into a node. Dropped inputs are gray. A repeated input is drawn once, with its
    piecewise-linear functions summarized as in :func:`~mlprune.connection_weights`.
    """
    result = get_prune_result(subject)
    ax = prepare_axes(ax, height=5.5)
    step_indices = {"Before": 0, "After": result.path.chosen}
    tick_positions: list[float] = []
    tick_labels: list[str] = []
    title_y = 0.0
    for title, step_index in step_indices.items():
        step = result.path[step_index]
        noun = "parameter" if step.n_parameters == 1 else "parameters"
        ax.text(0, title_y, f"{title}: {step.n_parameters:,} {noun}", va="center", weight="bold")

        input_columns = result.encoding.input_columns[step.inputs]
        input_names = step.network.input_names or [
            result.columns[index].name for index in input_columns
        ]
        input_weights = linearize_input_weights(
            result.model_at(step_index), step.network.weights[0]
        )
        network = step.network.replace(weights=[input_weights, *step.network.weights[1:]])
        node_indices = _select_nodes(result, step, network, input_names)
        max_node_count = max(map(len, node_indices))
        # Each layer is centered vertically on the widest one.
        node_positions = [
            title_y
            + _TITLE_TO_FIRST_NODE
            + (max_node_count - len(indices)) / 2
            + np.arange(len(indices))
            for indices in node_indices
        ]
        is_input_dropped = ~np.isin(input_columns[node_indices[0]], result.kept_inputs)
        _draw_edges(ax, network, node_indices, node_positions)
        _draw_nodes(ax, network, node_positions, is_input_dropped, title_y)

        tick_positions.extend(node_positions[0])
        tick_labels.extend(input_names[index] for index in node_indices[0])
        title_y += max_node_count + _DIAGRAM_PADDING
    set_tick_labels(ax.yaxis, tick_labels, tick_positions)
    ax.set(xlim=(-0.04, 1.06), ylim=(title_y - 1.2, -1), xticks=[])
    ax.spines[:].set_visible(False)
    return ax


def _draw_chosen_step(ax: Axes, size: float, error: float, standard_error: float) -> None:
    """Draw a star at the chosen network, with a bar of one standard error each way."""
    # The lower end is kept positive, because the axis may be logarithmic.
    lower_end = max(error - standard_error, error / 2)
    ax.plot([size, size], [lower_end, error + standard_error], color=ACCENT_COLOR, linewidth=1)
    ax.plot(size, error, "*", color=ACCENT_COLOR, markersize=13, label="chosen")


def _select_nodes(
    result: PruneResult, step: Step, network: Network, input_names: Sequence[str]
) -> list[np.ndarray]:
    """Return the indices of the nodes to draw in each layer.

    Inputs are ranked by importance if each is named after a column. Other nodes are ranked by the
    norm of their outgoing weights.
    """
    node_scores = [np.linalg.norm(weights, axis=1) for weights in network.weights]
    node_scores.append(np.ones(network.n_outputs))
    column_names = [verdict.name for verdict in result.columns]
    importance_by_column = dict(zip(column_names, step.importances, strict=True))
    if all(name in importance_by_column for name in input_names):
        node_scores[0] = np.array([importance_by_column[name] for name in input_names])

    # The repeated inputs of a column share its name, so only the first of them is a candidate.
    _, first_indices = np.unique(np.array(input_names, str), return_index=True)
    candidate_indices = np.sort(first_indices)
    candidate_scores = node_scores[0][candidate_indices]
    input_indices = candidate_indices[select_top_indices(candidate_scores, MAX_NODES_PER_LAYER)]
    unit_indices = [select_top_indices(scores, MAX_NODES_PER_LAYER) for scores in node_scores[1:]]
    return [input_indices, *unit_indices]


def _draw_edges(
    ax: Axes, network: Network, node_indices: list[np.ndarray], node_positions: list[np.ndarray]
) -> None:
    """Draw the weights between the selected nodes, whose y-coordinates are `node_positions`."""
    from matplotlib.collections import LineCollection

    layer_positions = np.linspace(0, 1, len(node_indices))
    for layer, layer_weights in enumerate(network.weights):
        weights = layer_weights[np.ix_(node_indices[layer], node_indices[layer + 1])]
        max_incoming_weights = np.abs(weights).max(axis=0, initial=0)
        relative_weights = weights / (max_incoming_weights + _WEIGHT_EPSILON)
        colors = [_compute_edge_color(weight) for weight in relative_weights.ravel().tolist()]
        start_points = [(layer_positions[layer], y) for y in node_positions[layer]]
        end_points = [(layer_positions[layer + 1], y) for y in node_positions[layer + 1]]
        segments = list(product(start_points, end_points))
        ax.add_collection(LineCollection(segments, colors=colors, linewidths=0.8, zorder=1))


def _compute_edge_color(relative_weight: float) -> tuple[float, float, float, float]:
    """Return the RGBA color of an edge: its hue shows the sign, and its opacity the magnitude."""
    from matplotlib.colors import to_rgba

    color = PRIMARY_COLOR if relative_weight > 0 else ACCENT_COLOR
    if relative_weight == 0:
        return to_rgba(color, alpha=0)
    return to_rgba(color, alpha=_MIN_EDGE_OPACITY + _EDGE_OPACITY_RANGE * abs(relative_weight))


def _draw_nodes(
    ax: Axes,
    network: Network,
    node_positions: list[np.ndarray],
    is_input_dropped: np.ndarray,
    title_y: float,
) -> None:
    """Draw the selected nodes of each layer, with its size above and any ellipsis below."""
    layer_positions = np.linspace(0, 1, len(node_positions))
    for layer, layer_size in enumerate(network.layer_sizes):
        x = layer_positions[layer]
        y = node_positions[layer]
        is_dropped = is_input_dropped if layer == 0 else np.zeros(len(y), bool)
        for mask, color in ((is_dropped, MUTED_COLOR), (~is_dropped, _DARK_COLOR)):
            ax.plot(np.full(mask.sum(), x), y[mask], "o", color=color, markersize=6)
        size_label_y = title_y + _TITLE_TO_SIZE_LABEL
        ax.text(x, size_label_y, f"{layer_size:,}", ha="center", va="center", fontsize="small")
        if layer_size > len(y):
            ax.text(x, y[-1] + _LAST_NODE_TO_ELLIPSIS, "…", ha="center", va="center", rotation=90)
