"""Second derivatives of a piecewise-linear network, as finite differences of its outputs.

A difference of Jacobians would also measure the kinks with which ReLU units approximate a smooth
function. Those are steep but narrow, so they barely change a difference of outputs.
"""

import numpy as np

from mlprune._utils import check_interrupt
from mlprune.analysis._input_nodes import compute_input_node, compute_input_nodes
from mlprune.analysis._node_perturbation import NodePerturbation
from mlprune.network import Network

_MAX_WORK = 1e11  # in multiplications
_ROW_COUNT_RANGE = (100, 200_000)
_ELEMENTS_PER_BLOCK = 2**19


def choose_row_count(network: Network, input_count: int) -> int:
    """Return the number of rows on which every pair of inputs can be evaluated in seconds."""
    first_weights, *other_weights = network.weights
    work = min(first_weights.shape) * first_weights.shape[1]
    work += sum(weights.size for weights in other_weights)
    return int(np.clip(2 * _MAX_WORK / max(1, work * input_count**2), *_ROW_COUNT_RANGE))


def summarize_mixed_differences(
    network: Network,
    groups: list[list[int]],
    inputs: np.ndarray,
    centers: np.ndarray,
    spans: np.ndarray,
    n_jobs: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the RMS of the difference quotients, as (output, group, group).

    `groups` holds the input indices of each distinct input. That input moves by its span toward its
    center, which keeps it within the range of the data.
    """
    sums = np.zeros((2, len(groups), len(groups), network.n_outputs))
    width = min(network.weights[0].shape) + network.n_outputs
    block_size = 1 + _ELEMENTS_PER_BLOCK // max(1, len(groups) * width)
    for start in range(0, len(inputs), block_size):
        block = inputs[start : start + block_size].astype(np.float64)
        is_high = block[:, [group[0] for group in groups]] > centers
        _add_block(sums, network, groups, block, np.where(is_high, -spans, spans).T, n_jobs)
    upper_triangles = np.moveaxis(sums, 3, 1) / len(inputs)
    mean, mean_squares = upper_triangles + np.triu(upper_triangles, 1).swapaxes(2, 3)
    return mean, np.sqrt(mean_squares)


def _add_block(
    sums: np.ndarray,
    network: Network,
    groups: list[list[int]],
    inputs: np.ndarray,
    steps: np.ndarray,
    n_jobs: int | None,
) -> None:
    """Add the quotients of some rows, and their squares, to the upper triangles of `sums`."""
    nodes = compute_input_nodes(network, inputs)
    perturbation = NodePerturbation(network, nodes.astype(network.dtype))

    def compute_changes(group: list[int], group_steps: np.ndarray) -> np.ndarray:
        samples = inputs[:, group[0]] + group_steps
        moved = np.column_stack([compute_input_node(network, index, samples) for index in group])
        return perturbation.project(group, (moved - nodes[:, group]).astype(network.dtype))

    changes = np.array(list(map(compute_changes, groups, steps, strict=True)))
    half_changes = np.array(list(map(compute_changes, groups, steps / 2, strict=True)))
    outputs = perturbation.predict(0, n_jobs)
    effects = perturbation.predict(changes, n_jobs) - outputs
    half_effects = perturbation.predict(half_changes, n_jobs) - outputs
    for index in range(len(groups)):
        check_interrupt()
        differences = perturbation.predict(changes[index] + changes[index:], n_jobs) - outputs
        differences -= effects[index] + effects[index:]
        differences[0] = 4 * (effects[index] - 2 * half_effects[index])
        quotients = differences / (steps[index] * steps[index:])[..., None]
        sums[0, index, index:] += quotients.sum(axis=1)
        sums[1, index, index:] += np.square(quotients).sum(axis=1)
