"""Single-pass second-moment matrices of a layer: its nodes' covariance, and the mean of JᵀJ."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mlprune import _kernels
from mlprune._utils import MAX_SQUARE_MATRIX_SIZE, check_limit
from mlprune.data import take_spaced_rows
from mlprune.network import Network

# Gram matrices are accumulated over blocks of vectors, to bound the memory use.
_ELEMENTS_PER_BLOCK = 2**18
_MIN_VECTORS_PER_BLOCK = 512
# If rows times outputs exceeds this, random projections of the outputs replace the outputs.
_BACKWARD_PASS_BUDGET = 30_000
# The number of rows whose median is subtracted from the nodes before summation.
_SHIFT_SAMPLE_SIZE = 33


def validate_layer_widths(network: Network, layers: Sequence[int]) -> None:
    """Raise ValueError if one of `layers` is too wide for a square matrix of its nodes."""
    for layer in layers:
        check_limit(
            network.layer_sizes[layer], MAX_SQUARE_MATRIX_SIZE, "nodes in an analysed layer"
        )


def center_gram(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scatter matrix of the shifted vectors summed in `gram`.

    `gram` comes from the kernels, which append a constant 1 to each vector. Its last row therefore
    holds the vectors' sum and their count.
    """
    sums = gram[-1, :-1]
    row_count = gram[-1, -1]
    mean = sums / row_count
    return mean, gram[:-1, :-1] - np.outer(sums, mean)


def compute_cross_product(
    left: np.ndarray, right: np.ndarray, thread_count: int, symmetric: bool = False
) -> np.ndarray:
    """Compute `left.T @ right` in float64. With `symmetric`, only one triangle is summed."""
    product = np.zeros((left.shape[1], right.shape[1]))
    _kernels.add_product(product, left, right, thread_count, symmetric)
    if symmetric:
        _kernels.mirror_lower_triangle(product)
    return product


def _iter_row_blocks(
    inputs: np.ndarray, width: int, vectors_per_row: int = 1
) -> Iterator[np.ndarray]:
    """Yield blocks of `inputs`, where a row produces `vectors_per_row` vectors of size `width`."""
    vectors_per_block = max(_MIN_VECTORS_PER_BLOCK, _ELEMENTS_PER_BLOCK // max(1, width))
    block_size = math.ceil(vectors_per_block / vectors_per_row)
    for start in range(0, len(inputs), block_size):
        yield inputs[start : start + block_size]


def compute_node_covariance(
    network: Network, inputs: np.ndarray, layer: int, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and the covariance of a layer's nodes.

    The nodes of layer 0 are the scaled inputs, after any piecewise-linear functions.
    """
    validate_layer_widths(network, [layer])
    width = network.layer_sizes[layer]
    row_count = len(inputs)
    thread_count = _kernels.resolve_thread_count(n_jobs)

    def compute_node_values(rows: np.ndarray) -> np.ndarray:
        # Float32 rounding noise would appear as an additional independent direction.
        rows = rows.astype(np.float64, copy=False)
        return network.run_kernel(
            _kernels.compute_node_values, rows, n_jobs, layer, source_matrix=inputs
        )

    # The median of a constant node equals that constant, so its variance is exactly 0.
    sample_values = compute_node_values(take_spaced_rows(inputs, _SHIFT_SAMPLE_SIZE))
    shift = np.sort(sample_values, axis=0)[len(sample_values) // 2]
    covariance = np.zeros((width, width))
    sums = np.zeros((1, width))
    for block in _iter_row_blocks(inputs, width):
        values = compute_node_values(block)
        values -= shift
        sums += values.sum(axis=0)
        _kernels.add_product(covariance, values, values, thread_count, True)
    _kernels.add_product(covariance, sums, -sums / row_count, thread_count, True)
    _kernels.mirror_lower_triangle(covariance)
    covariance /= row_count
    return shift + sums[0] / row_count, covariance


def compute_jacobian_gram(
    network: Network, inputs: np.ndarray, layer: int, n_jobs: int | None
) -> np.ndarray:
    """Compute the mean of JᵀJ, where J is the unscaled outputs' Jacobian by a layer's nodes.

    The sum is accumulated on the narrower side of the layer's weight matrix. With many rows and
    outputs, each row backpropagates only a few random projections of the outputs, which is an
    unbiased estimate of the mean.
    """
    validate_layer_widths(network, [layer])
    weights = network.weights[layer].T
    thread_count = _kernels.resolve_thread_count(n_jobs)
    is_last_layer = layer + 1 == len(network.weights)
    if is_last_layer and network.activations[-1] == "identity":
        return compute_cross_product(weights, weights, thread_count, symmetric=True)

    next_width, node_count = weights.shape
    uses_preactivations = next_width < node_count
    width = min(next_width, node_count)
    projection_count = min(network.n_outputs, math.ceil(_BACKWARD_PASS_BUDGET / len(inputs)))
    gram = np.zeros((width, width))
    for block in _iter_row_blocks(inputs, width, projection_count):
        jacobians = network.run_kernel(
            _kernels.compute_jacobian,
            block,
            n_jobs,
            layer,
            uses_preactivations,
            projection_count,
            source_matrix=inputs,
        )
        jacobians = jacobians.reshape(len(block) * jacobians.shape[1], width)
        jacobians = jacobians.astype(np.float64, copy=False)
        _kernels.add_product(gram, jacobians, jacobians, thread_count, True)
    _kernels.mirror_lower_triangle(gram)
    gram /= len(inputs)
    if not uses_preactivations:
        return gram
    gram_times_weights = compute_cross_product(gram, weights, thread_count)
    return compute_cross_product(weights, gram_times_weights, thread_count, symmetric=True)
