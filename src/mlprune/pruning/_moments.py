"""The mean and covariance of a layer's nodes, and least-squares regression among those nodes."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from mlprune import _kernels
from mlprune._utils import check_interrupt
from mlprune.analysis import compute_cross_product, compute_node_covariance
from mlprune.data import take_spaced_rows
from mlprune.network import Network

# Ridge penalties are fractions of each node's variance. The default makes a covariance matrix with
# duplicate nodes invertible, and is too small to affect a result.
_DEFAULT_RIDGE = 1e-11
# With about as many nodes as rows, every node appears to be a linear combination of the others.
_UNDERDETERMINED_RIDGE = 1e-3
_MIN_ROWS_PER_NODE = 1.5
_CONSTANT_NODE_RIDGE = 1e-24  # A fraction of the largest variance.
_CHOLESKY_JITTERS = _DEFAULT_RIDGE * 10.0 ** np.arange(1, 12)
# With more inputs than this, a sample of this many rows replaces the covariance matrix.
_MAX_COVARIANCE_SIZE = 5000


def _compute_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Compute the upper Cholesky factor of `matrix`, in Fortran order.

    Rounding can make a covariance matrix slightly indefinite, so a failed factorization is retried
    with increasing jitter on the diagonal.
    """
    for jitter in (0, *_CHOLESKY_JITTERS):
        jittered_matrix = matrix + np.diag(jitter * matrix.diagonal()) if jitter else matrix
        factor, status = lapack.dpotrf(jittered_matrix.T, clean=False)
        check_interrupt()
        if status == 0:
            return factor
    raise ValueError(
        f"The covariance matrix of a layer's {len(matrix)} nodes cannot be factorized, because "
        "their values overflow on these rows; is the data scaled?"
    )


def invert_positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Compute the inverse of a positive definite matrix from its Cholesky factor."""
    if not len(matrix):
        return matrix.copy()
    inverse_factor, _ = lapack.dtrtri(_compute_cholesky_factor(matrix), overwrite_c=True)
    check_interrupt()
    upper_triangle, _ = lapack.dlauum(inverse_factor, overwrite_c=True)
    inverse = upper_triangle.T
    _kernels.mirror_lower_triangle(inverse)
    return inverse


def solve_positive_definite(matrix: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve `matrix @ solution = right_hand_side` for a positive definite `matrix`."""
    if not right_hand_side.size:
        return np.zeros(right_hand_side.shape)
    solution, _ = lapack.dpotrs(_compute_cholesky_factor(matrix), right_hand_side)
    return solution


def _compute_ridge(variances: np.ndarray, row_count: int) -> np.ndarray:
    """Compute what to add to each variance to make the covariance matrix invertible."""
    is_overdetermined = row_count > _MIN_ROWS_PER_NODE * np.count_nonzero(variances)
    fraction = _DEFAULT_RIDGE if is_overdetermined else _UNDERDETERMINED_RIDGE
    max_variance = variances.max(initial=0) or 1
    return fraction * variances + _CONSTANT_NODE_RIDGE * max_variance


@dataclass(frozen=True, eq=False)
class Moments:
    """Holds the mean of a set of nodes and their covariance matrix, regularized by a ridge."""

    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_layer(
        cls, network: Network, inputs: np.ndarray, layer: int, n_jobs: int = 1
    ) -> Moments:
        """Compute the moments of the nodes of `layer` on `inputs`. Layer 0 is the inputs."""
        mean, covariance = compute_node_covariance(network, inputs, layer, n_jobs)
        covariance.flat[:: len(mean) + 1] += _compute_ridge(covariance.diagonal(), len(inputs))
        return cls(mean=mean, covariance=covariance)

    @classmethod
    def from_inputs(cls, inputs: np.ndarray, n_jobs: int = 1) -> Moments:
        """Compute the moments of the columns of the matrix `inputs`."""
        placeholder_network = Network([np.zeros((inputs.shape[1], 1))], [np.zeros(1)], ["identity"])
        return cls.from_layer(placeholder_network, inputs, layer=0, n_jobs=n_jobs)

    @property
    def variances(self) -> np.ndarray:
        """Return the variance of each node, including its ridge."""
        return self.covariance.diagonal()

    def compute_covariance_block(
        self, row_nodes: np.ndarray, column_nodes: np.ndarray
    ) -> np.ndarray:
        """Return the covariances between `row_nodes` and `column_nodes`."""
        return self.covariance.take(row_nodes, axis=0).take(column_nodes, axis=1)

    def select_nodes(self, nodes: np.ndarray) -> Moments:
        """Return the moments of a subset of the nodes."""
        covariance = self.compute_covariance_block(nodes, nodes)
        return Moments(mean=self.mean[nodes], covariance=covariance)

    def solve_regression(self, predictors: np.ndarray, cross_covariance: np.ndarray) -> np.ndarray:
        """Return the least-squares coefficients of some responses on the nodes `predictors`.

        `cross_covariance` holds the covariances between the predictors and those responses.
        """
        covariance = self.compute_covariance_block(predictors, predictors)
        return solve_positive_definite(covariance, cross_covariance)

    def compute_reconstruction(
        self, predictors: np.ndarray, target_nodes: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the least-squares coefficients of `target_nodes @ weights` on `predictors`."""
        cross_covariance = self.compute_covariance_block(predictors, target_nodes) @ weights
        return self.solve_regression(predictors, cross_covariance)


@dataclass(frozen=True, eq=False)
class ImplicitMoments:
    """Provides the methods of `Moments` from data rows, without forming the covariance matrix.

    This takes less memory when there are more nodes than rows. `variances` include `ridge`.
    """

    rows: np.ndarray
    mean: np.ndarray
    variances: np.ndarray
    ridge: np.ndarray
    thread_count: int

    def _compute_deviations(self, nodes: np.ndarray) -> np.ndarray:
        """Compute the centered values of `nodes`, scaled so that their Gram matrix is Σ."""
        return (self.rows.take(nodes, axis=1) - self.mean[nodes]) / np.sqrt(len(self.rows))

    def compute_covariance_block(
        self, row_nodes: np.ndarray, column_nodes: np.ndarray
    ) -> np.ndarray:
        """Compute the covariances between `row_nodes` and `column_nodes`."""
        block = compute_cross_product(
            self._compute_deviations(row_nodes),
            self._compute_deviations(column_nodes),
            self.thread_count,
        )
        common_nodes, row_indices, column_indices = np.intersect1d(
            row_nodes, column_nodes, assume_unique=True, return_indices=True
        )
        block[row_indices, column_indices] += self.ridge[common_nodes]
        return block

    def select_nodes(self, nodes: np.ndarray) -> Moments:
        """Compute the explicit moments of a subset of the nodes."""
        covariance = self.compute_covariance_block(nodes, nodes)
        return Moments(mean=self.mean[nodes], covariance=covariance)

    def solve_regression(self, predictors: np.ndarray, cross_covariance: np.ndarray) -> np.ndarray:
        """Return the least-squares coefficients of some responses on the nodes `predictors`."""
        if len(predictors) <= len(self.rows):
            covariance = self.compute_covariance_block(predictors, predictors)
            return solve_positive_definite(covariance, cross_covariance)

        # The Woodbury identity reduces the system to one equation for each row.
        ridge_roots = np.sqrt(self.ridge[predictors])
        design = self._compute_deviations(predictors) / ridge_roots
        scaled_covariance = cross_covariance / ridge_roots[:, None]
        transposed_design = np.ascontiguousarray(design.T)
        system = compute_cross_product(
            transposed_design, transposed_design, self.thread_count, symmetric=True
        )
        system += np.eye(len(design))
        dual_solution = solve_positive_definite(system, design @ scaled_covariance)
        return (scaled_covariance - transposed_design @ dual_solution) / ridge_roots[:, None]

    def compute_reconstruction(
        self, predictors: np.ndarray, target_nodes: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the least-squares coefficients of `target_nodes @ weights` on `predictors`."""
        responses = self._compute_deviations(target_nodes) @ weights
        cross_covariance = self._compute_deviations(predictors).T @ responses
        return self.solve_regression(predictors, cross_covariance)


def compute_input_moments(
    inputs: np.ndarray, thread_count: int = 1, extra_ridge: np.ndarray | float = 0
) -> Moments | ImplicitMoments:
    """Compute the moments of the columns of `inputs`, in the form that takes less memory.

    `extra_ridge` is an additional penalty, as a fraction of each variance.
    """
    row_count, input_count = inputs.shape
    if input_count <= min(row_count, _MAX_COVARIANCE_SIZE):
        moments = Moments.from_inputs(inputs, thread_count)
        moments.covariance.flat[:: input_count + 1] *= 1 + extra_ridge
        return moments

    sample = take_spaced_rows(inputs, _MAX_COVARIANCE_SIZE)
    mean, std, *_ = _kernels.summarize_columns(sample, thread_count)
    sample_variances = std**2
    ridge = _compute_ridge(sample_variances, len(sample))
    variances = (sample_variances + ridge) * (1 + extra_ridge)
    return ImplicitMoments(
        rows=sample,
        mean=mean,
        variances=variances,
        ridge=variances - sample_variances,
        thread_count=thread_count,
    )
