"""ZCA whitening of the inputs, for targets that depend on small differences between columns.

Adam converges slowly along directions in which the inputs have little variance. Whitening equalizes
the variances during training, and is merged into the first layer afterwards. It also amplifies
noise, so callers use the validation error to decide whether to keep the result.
"""

from dataclasses import dataclass, replace

import numpy as np

from mlprune.network import Network
from mlprune.training._arrays import TrainingArrays

MAX_WHITENING_ROWS = 10_000  # from which the covariance is estimated

_VARIANCE_FLOOR = 1e-5  # added to the variance of each principal component
# A component below this variance is an exact dependency: a duplicate column or a one-hot sum.
_EXACT_COLLINEARITY_VARIANCE = 1e-9
_NEAR_COLLINEARITY_VARIANCE = 0.02
_MAX_INPUT_COUNT = 300
_MIN_ROWS_PER_INPUT = 1.2


def remap_inputs(network: Network, matrix: np.ndarray) -> Network:
    """Return the network that maps `z` to `network(z @ matrix)`."""
    first_weights = (matrix @ network.weights[0]).astype(network.dtype)
    return network.replace(weights=[first_weights, *network.weights[1:]])


def can_whiten(input_count: int, row_count: int) -> bool:
    """Return whether the covariance of the inputs is cheap to compute and well estimated."""
    return 1 < input_count <= min(_MAX_INPUT_COUNT, row_count / _MIN_ROWS_PER_INPUT)


@dataclass(frozen=True, eq=False)
class Whitening:
    """The symmetric matrix that decorrelates standardized inputs, and its inverse.

    `variances` has the eigenvalues of the covariance of the inputs.
    """

    variances: np.ndarray
    matrix: np.ndarray
    inverse_matrix: np.ndarray

    @classmethod
    def from_covariance(cls, covariance: np.ndarray) -> Whitening:
        """Compute the whitening transform for inputs with the given `covariance`."""
        variances, eigenvectors = np.linalg.eigh(covariance)
        standard_deviations = np.sqrt(np.maximum(variances, 0) + _VARIANCE_FLOOR)
        return cls(
            variances=variances,
            matrix=(eigenvectors / standard_deviations) @ eigenvectors.T,
            inverse_matrix=(eigenvectors * standard_deviations) @ eigenvectors.T,
        )

    def has_near_collinear_inputs(self, has_levels: bool) -> bool:
        """Return whether some inputs are nearly, but not exactly, collinear.

        The threshold is lower if `has_levels`, because the one-hot inputs of rare levels also have
        little variance, and whitening them has no benefit.
        """
        max_variance = _VARIANCE_FLOOR if has_levels else _NEAR_COLLINEARITY_VARIANCE
        is_small = (self.variances > _EXACT_COLLINEARITY_VARIANCE) & (self.variances < max_variance)
        return bool(is_small.any())

    def whiten_arrays(self, arrays: TrainingArrays) -> TrainingArrays:
        """Return `arrays` with whitened inputs."""
        return replace(arrays, inputs=arrays.inputs @ self.matrix.astype(arrays.inputs.dtype))
