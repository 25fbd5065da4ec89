"""The importance of each column, as the measured effect of permuting it."""

import numpy as np

from mlprune import _kernels
from mlprune._utils import check_interrupt
from mlprune.analysis import NodePerturbation, find_run_starts
from mlprune.data import sample_by_weight
from mlprune.network import Network
from mlprune.preparation import PreparedDataset
from mlprune.training import ArraySubset

# The sample is as large as this many multiplications allow, or as two passes over the rows take.
_MIN_WORK = 5e8
_PASS_COUNT = 2
_SAMPLE_SIZE_RANGE = (50, 10_000)


def compute_column_importances(
    dataset: PreparedDataset, network: Network, input_indices: np.ndarray, n_jobs: int
) -> np.ndarray:
    """Compute the square root of each column's total Sobol index, by Jansen's (1999) estimator.

    That is the RMS change in the outputs when the column takes another row's value, over that when
    all the columns do. `network` takes the inputs `input_indices`.
    """
    encoding = dataset.model.encoding
    importances = np.zeros(len(encoding.column_names))
    if not len(input_indices):
        return importances
    input_columns = encoding.input_columns[input_indices]
    node_groups = np.split(np.arange(len(input_indices)), find_run_starts(input_columns)[1:])
    node_groups = [nodes for nodes in node_groups if network.weights[0][nodes].any()]

    arrays = dataset.arrays
    sample_size = _choose_sample_size(network, len(node_groups), len(arrays))
    row_weights = None if arrays.weights is None else arrays.weights.sum(axis=1)
    # The rows of a small table are repeated, to meet several donors each.
    row_indices = np.resize(sample_by_weight(len(arrays), row_weights, sample_size), sample_size)
    inputs = ArraySubset(arrays, row_indices, input_indices).load().inputs
    nodes = network.run_kernel(_kernels.compute_node_values, inputs, n_jobs, 0)
    changes = np.random.default_rng(0).permutation(nodes) - nodes
    perturbation = NodePerturbation(network, nodes)

    def predict(value_changes: np.ndarray | float) -> np.ndarray:
        outputs = perturbation.predict(value_changes, n_jobs).astype(np.float64)
        return arrays.loss.stabilize_variance(outputs)

    outputs = predict(0)
    for group in node_groups:
        check_interrupt()
        differences = predict(perturbation.project(group, changes[:, group])) - outputs
        importances[input_columns[group[0]]] = np.vdot(differences, differences)
    total_squares = 2 * len(outputs) * outputs.var(axis=0).sum()
    return np.sqrt(importances / total_squares) if total_squares else 0 * importances


def _choose_sample_size(network: Network, column_count: int, row_count: int) -> int:
    first_weights, *other_weights = network.weights
    work_per_evaluation = min(first_weights.shape) * first_weights.shape[1]
    work_per_evaluation += sum(weights.size for weights in other_weights)
    max_work = max(_MIN_WORK, _PASS_COUNT * row_count * network.n_parameters)
    return int(
        np.clip(max_work / (max(1, column_count) * work_per_evaluation), *_SAMPLE_SIZE_RANGE)
    )
