"""The order in which the knots of piecewise-linear functions are removed."""

import heapq
from collections.abc import Iterator

import numpy as np

from mlprune.network import Network


def rank_knots(
    network: Network, inputs: np.ndarray, mean_squared_derivatives: np.ndarray
) -> Iterator[tuple[float, int, int]]:
    """Yield the saliency, the input and the index of each inner knot, in order of elimination.

    Removing a knot joins its two segments, which changes the function by a triangle.
    """
    if network.knot_positions is None or network.knot_values is None:
        return
    rankings = []
    for input_index in np.flatnonzero(network.knot_counts > 2).tolist():
        knot_count = network.knot_counts[input_index]
        positions = network.knot_positions[input_index, :knot_count]
        quantiles = np.searchsorted(np.sort(inputs[:, input_index]), positions) / len(inputs)
        ranking = _rank_function_knots(
            input_index,
            positions.tolist(),
            network.knot_values[input_index, :knot_count].tolist(),
            (mean_squared_derivatives[input_index] * quantiles).tolist(),
        )
        rankings.append(ranking)
    yield from heapq.merge(*rankings)


def _rank_function_knots(
    input_index: int, positions: list[float], values: list[float], cumulative_weights: list[float]
) -> Iterator[tuple[float, int, int]]:
    """Run backward elimination on one function. A knot's weight is that of the rows below it."""
    knots = list(range(len(positions)))

    def compute_saliency(rank: int) -> float:
        left, knot, right = knots[rank - 1 : rank + 2]
        fraction = (positions[knot] - positions[left]) / (positions[right] - positions[left])
        height = values[knot] - values[left] - fraction * (values[right] - values[left])
        # The mean square of a triangle is a third of its squared height.
        return height**2 / 3 * (cumulative_weights[right] - cumulative_weights[left])

    saliencies = [np.inf, *map(compute_saliency, range(1, len(knots) - 1)), np.inf]
    while len(knots) > 2:
        rank = saliencies.index(min(saliencies))
        yield saliencies.pop(rank), input_index, knots.pop(rank)
        for neighbor_rank in (rank - 1, rank):
            if 0 < neighbor_rank < len(knots) - 1:
                saliencies[neighbor_rank] = compute_saliency(neighbor_rank)


def keep_knots(network: Network, knot_mask: np.ndarray) -> Network:
    """Return `network` with only the knots in `knot_mask`, which has the shape of its knots."""
    if network.knot_positions is None or network.knot_values is None:
        return network
    order = np.argsort(~knot_mask, axis=1, kind="stable")
    positions = np.where(knot_mask, network.knot_positions, np.nan)
    values = np.where(knot_mask, network.knot_values, np.nan)
    return network.replace(
        knot_positions=np.take_along_axis(positions, order, axis=1),
        knot_values=np.take_along_axis(values, order, axis=1),
    )
