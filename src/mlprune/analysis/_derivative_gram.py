"""The MSA of a network with one hidden layer and linear outputs, computed without Jacobians.

An output's derivative is then linear in the hidden units' activation derivatives. Its mean square
is a quadratic form in their second moments, so the time of the pass over the rows does not depend
on the number of outputs.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune.analysis._covariance import center_gram
from mlprune.data import take_spaced_rows
from mlprune.network import Network

# Cancellation is the ratio of a quadratic form's diagonal terms to its value.
# Above these ratios, the rounding error is too large and Jacobians are used.
_MAX_CANCELLATION = {np.dtype(np.float32): 2e3, np.dtype(np.float64): 1e5}
# Above this ratio, a float32 quadratic form is evaluated again in float64.
_MAX_FLOAT32_CANCELLATION = 10
# The number of rows from which the derivatives' mean is estimated, to shift them before summation.
_SHIFT_SAMPLE_SIZE = 64


class _DerivativeMoments(NamedTuple):
    """Moments of the activation derivatives, with the value accumulators from the same pass."""

    value_accumulators: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


def compute_msa_from_gram(
    network: Network, inputs: np.ndarray, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the value accumulators and the unscaled MSA of `network` over `inputs`.

    Returns None if the method does not apply, or if Jacobians are faster or more accurate.
    """
    if len(network.weights) != 2 or network.activations[-1] != "identity":
        return None
    if network.input_functions:
        # The slopes vary with the row, so the mean square is not a quadratic form in the moments.
        return None
    if not _is_gram_faster(network, len(inputs)):
        return None

    if network.activations[0] == "relu":
        moments = _compute_relu_moments(network, inputs, n_jobs)
    else:
        moments = _compute_general_moments(network, inputs, n_jobs)
    try:
        with np.errstate(all="ignore"):
            mean_squares = _compute_mean_squares(network, inputs.dtype, moments, n_jobs)
    except ValueError:
        # Products of the weights can overflow even though the derivatives do not.
        return None
    if mean_squares is None:
        return None
    return moments.value_accumulators, np.sqrt(mean_squares.T)


def _is_gram_faster(network: Network, row_count: int) -> bool:
    """Compare empirical estimates of the operation counts of the Gram and Jacobian methods."""
    input_count, width, output_count = network.layer_sizes
    entry_count = input_count * output_count
    is_relu = network.activations[0] == "relu"
    operations_per_unit = width / 10 + 4 if is_relu else width / 2 + 32
    accumulation_operations = row_count * width * operations_per_unit
    quadratic_form_operations = entry_count * width * (width + 64)
    overhead_operations = 4e6
    gram_operations = accumulation_operations + quadratic_form_operations + overhead_operations
    jacobian_operations = row_count * entry_count * (width + 8)
    return gram_operations <= jacobian_operations


def _compute_mean_squares(
    network: Network, input_dtype: np.dtype, moments: _DerivativeMoments, n_jobs: int | None
) -> np.ndarray | None:
    """Return the mean squared derivatives by input and output, or None if they are inaccurate."""
    hidden_weights, output_weights = (weights.astype(np.float64) for weights in network.weights)
    weighted_means = output_weights * moments.mean[:, None]
    squared_means = _multiply_matrices(hidden_weights, weighted_means, n_jobs) ** 2
    weighted_variances = output_weights**2 * moments.covariance.diagonal()[:, None]
    diagonal_terms = _multiply_matrices(hidden_weights**2, weighted_variances, n_jobs)

    def evaluate_quadratic_forms(dtype: DTypeLike) -> np.ndarray:
        covariance_layer = _create_linear_network(moments.covariance.astype(dtype))
        incoming_weights = hidden_weights.astype(dtype)
        totals = squared_means.copy()
        for output_index, outgoing_weights in enumerate(output_weights.T.astype(dtype)):
            path_weights = incoming_weights * outgoing_weights
            products = covariance_layer.predict(path_weights, n_jobs=n_jobs)
            totals[:, output_index] += np.einsum("ij,ij->i", products, path_weights)
        return totals

    dtype = np.result_type(network.dtype, input_dtype)
    mean_squares = evaluate_quadratic_forms(dtype)
    if dtype == np.float32:
        is_float32_accurate = diagonal_terms <= _MAX_FLOAT32_CANCELLATION * mean_squares
        if not is_float32_accurate.all():
            mean_squares = evaluate_quadratic_forms(np.float64)
    is_accurate = diagonal_terms <= _MAX_CANCELLATION[dtype] * mean_squares
    if is_accurate.all() and np.isfinite(mean_squares).all():
        return mean_squares
    return None


def _compute_relu_moments(
    network: Network, inputs: np.ndarray, n_jobs: int | None
) -> _DerivativeMoments:
    """Compute the moments of ReLU derivatives from counts of jointly active units."""
    value_accumulators, pair_counts = network.run_kernel(
        _kernels.count_active_pairs, inputs, n_jobs
    )
    second_moments = pair_counts / len(inputs)
    # A derivative is 0 or 1, so it equals its square.
    mean = second_moments.diagonal()
    return _DerivativeMoments(
        value_accumulators=value_accumulators,
        mean=mean,
        covariance=second_moments - np.outer(mean, mean),
    )


def _compute_general_moments(
    network: Network, inputs: np.ndarray, n_jobs: int | None
) -> _DerivativeMoments:
    """Compute the moments of any activation's derivatives from their shifted Gram matrix."""
    hidden_layer = 1
    sample = take_spaced_rows(inputs, _SHIFT_SAMPLE_SIZE)
    sample_derivatives = network.run_kernel(
        _kernels.compute_node_values, sample, 1, hidden_layer, True, source_matrix=inputs
    )
    shift = sample_derivatives.mean(axis=0)
    request = (hidden_layer, shift, None, None)
    value_accumulators, (gram,) = network.run_kernel(
        _kernels.compute_node_grams, inputs, n_jobs, [request], True
    )
    shifted_mean, scatter = center_gram(gram)
    return _DerivativeMoments(
        value_accumulators=value_accumulators,
        mean=shift + shifted_mean,
        covariance=scatter / len(inputs),
    )


def _create_linear_network(weights: np.ndarray) -> Network:
    """Return a one-layer network that multiplies its inputs by `weights`.

    This routes matrix products through the kernels. Idle BLAS threads would spin against theirs.
    """
    biases = np.zeros(weights.shape[1], weights.dtype)
    return Network([weights], [biases], ["identity"])


def _multiply_matrices(left: np.ndarray, right: np.ndarray, n_jobs: int | None) -> np.ndarray:
    return _create_linear_network(right).predict(left, n_jobs=n_jobs)
