"""Weight rounding with error compensation, as in GPTQ (Frantar et al., 2023).

The weights not yet rounded are adjusted to compensate for each rounding error. Errors E in a
layer's weights change the outputs by trace(G·Eᵀ·Σ·E) in mean square. Σ is the covariance of the
layer's inputs, and G is the Gram matrix of the outputs' Jacobian with respect to the layer's
pre-activations. The compensation therefore runs across both inputs and units.
"""

import numpy as np

# G averages the Jacobians of rows with different derivatives, so it is damped more than Σ.
_GRAM_DAMPING = 0.1
# A unit that is saturated on every row has a tiny entry in G. Without a minimum, relative to the
# mean entry, it would absorb compensation large enough to end its saturation.
_MIN_GRAM_DAMPING = 0.01
_MIN_COVARIANCE_DAMPING = 1e-7
_COVARIANCE_DAMPING_FACTOR = 0.3
_QUANTIZATION_NOISE_VARIANCE = 1 / 12  # of a uniform error over one step


def compute_damped_covariance(inputs: np.ndarray) -> np.ndarray:
    """Compute the covariance of the integer `inputs`, with a ridge on the diagonal.

    The ridge has one term that grows with the ratio of inputs to rows, and one for the inputs'
    quantization noise.
    """
    row_count, input_count = inputs.shape
    centered = inputs - inputs.mean(axis=0)
    covariance = centered.T @ centered / row_count
    damping = _MIN_COVARIANCE_DAMPING + _COVARIANCE_DAMPING_FACTOR * (input_count / row_count) ** 2
    variances = covariance.diagonal()
    # The rows do not constrain the weights of a constant input, so a large ridge keeps them fixed.
    noise_variances = np.where(
        variances > 0, _QUANTIZATION_NOISE_VARIANCE, variances.max(initial=1)
    )
    return covariance + np.diag(damping * variances + noise_variances)


def round_weights(
    weights: np.ndarray,
    covariance: np.ndarray,
    gram: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
) -> np.ndarray:
    """Round `weights`, of shape (inputs, units), to integers from `lower` to `upper`."""
    # The constant keeps the matrix positive definite if no unit affects the outputs.
    min_damping = _MIN_GRAM_DAMPING * gram.diagonal().mean() + 1e-300
    gram = gram + np.diag(np.maximum(_GRAM_DAMPING * gram.diagonal(), min_damping))
    input_order, input_compensation = _compute_compensation(covariance)
    unit_order, unit_compensation = _compute_compensation(gram)
    ordered_weights = weights[np.ix_(input_order, unit_order)]
    integer_weights = np.zeros(weights.shape, np.int64)
    for j, unit_index in enumerate(unit_order):
        unit_weights = ordered_weights[:, j].copy()
        for i, input_index in enumerate(input_order):
            cell = input_index, unit_index
            rounded = min(max(round(unit_weights[i]), lower[cell]), upper[cell])
            integer_weights[cell] = rounded
            unit_weights[i:] -= (unit_weights[i] - rounded) * input_compensation[i, i:]
        unit_errors = ordered_weights[:, j] - integer_weights[input_order, unit_index]
        ordered_weights[:, j:] -= np.outer(unit_errors, unit_compensation[j, j:])
    return integer_weights


def _compute_compensation(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rounding order, by decreasing diagonal, and the compensation coefficients.

    In that order, an error `e` in entry `i` changes entry `j > i` by `-e * coefficients[i, j]`.
    """
    order = np.argsort(-hessian.diagonal(), kind="stable")
    scales = np.sqrt(hessian.diagonal()[order])
    normalized_inverse = np.linalg.inv(hessian[np.ix_(order, order)] / scales / scales[:, None])
    upper_factor = np.linalg.cholesky(normalized_inverse).T / scales
    return order, upper_factor / upper_factor.diagonal()[:, None]
