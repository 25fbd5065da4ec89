"""The rank of each hidden layer's activations: Abid, Fnaiech and Najim (2002), section 2.2."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from mlprune import _kernels
from mlprune._utils import Tabular, check_number, limit_blas_threads
from mlprune.analysis._covariance import center_gram, validate_layer_widths
from mlprune.analysis._metadata import reduce_chunks
from mlprune.analysis._summary_statistics import invert_positive
from mlprune.data import TableLike, take_spaced_rows
from mlprune.interop import ModelLike, as_model, verify_import
from mlprune.model import Model
from mlprune.network import Network

# A unit is replaced with its residual if the other units leave less than this fraction of its
# variance unexplained.
_SHEAR_THRESHOLD = {np.dtype(np.float32): 4e-4, np.dtype(np.float64): 1e-8}
# The relative rounding error of an accumulated Gram matrix.
_GRAM_TOLERANCE = {np.dtype(np.float32): 3e-8, np.dtype(np.float64): 1e-15}
# The preconditioner is estimated from twice as many rows as the widest layer has units, plus these.
_EXTRA_SAMPLE_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class LayerRank(Tabular):
    """The singular values of one hidden layer's centered, unscaled activations.

    Attributes
    ----------
    layer : The index of the layer, where 1 is the first hidden layer.
    factor : A matrix with the same singular values and right singular vectors as the activations.
        It has at most as many rows as the layer has units.
    """

    layer: int
    threshold: float
    n_rows: int
    mean: np.ndarray
    factor: np.ndarray
    checksum: int

    @cached_property
    def singular_values(self) -> np.ndarray:
        """The singular values in decreasing order, one for each unit."""
        nonzero_columns = self.factor[:, self.factor.any(axis=0)]
        if nonzero_columns.size == 0:
            return np.zeros(len(self.mean))
        with limit_blas_threads():
            values = linalg.svdvals(nonzero_columns, check_finite=False)
        return np.pad(values, (0, len(self.mean) - len(values)))

    @property
    def rank(self) -> int:
        """The number of singular values that exceed ``threshold`` times the largest."""
        return int((self.singular_values > self.threshold * self.singular_values[0]).sum())

    @cached_property
    def redundant(self) -> np.ndarray:
        """The sorted indices of the units that depend linearly on the other ``rank`` units."""
        return np.setdiff1d(np.arange(len(self.mean)), self.most_independent(self.rank))

    def most_independent(self, count: int) -> np.ndarray:
        """Return the sorted indices of the ``count`` units that best span the layer.

        This is the subset selection of Golub, Klema and Stewart (1976). Constant units are selected
        last.
        """
        is_varying = self.factor.any(axis=0)
        unit_indices = np.flatnonzero(is_varying)
        if 0 < count < len(unit_indices):
            with limit_blas_threads():
                _, _, right_vectors = linalg.svd(self.factor[:, unit_indices], full_matrices=False)
                _, pivot_order = linalg.qr(right_vectors[:count], mode="r", pivoting=True)
            unit_indices = unit_indices[pivot_order]
        ranked_indices = np.append(unit_indices, np.flatnonzero(~is_varying))
        return np.sort(ranked_indices[:count])

    def merge(self, other: LayerRank) -> LayerRank:
        """Return the result for the rows of this result and those of ``other`` together."""
        if self.layer != other.layer or self.checksum != other.checksum:
            raise ValueError(
                "Only results for the same layer of the same network can be merged; got layers "
                f"{self.layer} and {other.layer}, with network checksums {self.checksum} and "
                f"{other.checksum}."
            )
        row_count = self.n_rows + other.n_rows
        mean_difference = other.mean - self.mean
        between_factor = mean_difference * np.sqrt(self.n_rows * other.n_rows / row_count)
        with limit_blas_threads():
            factor = _compute_r_factor(np.vstack([self.factor, other.factor, between_factor]))
        mean = self.mean + mean_difference * other.n_rows / row_count
        return replace(self, n_rows=row_count, mean=mean, factor=factor)

    def format_heading(self) -> str:
        return (
            f"Hidden layer {self.layer}: the activations of its {len(self.mean)} units "
            f"have rank {self.rank}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each singular value."""
        values = self.singular_values
        divisor = values[0] if values[0] > 0 else 1
        return {"singular_value": values, "relative": values / divisor}


def hidden_rank(
    model: ModelLike, X: TableLike, *, threshold: float = 1e-5, n_jobs: int | None = None
) -> list[LayerRank]:
    """Compute the singular values, rank and redundant units of each hidden layer over ``X``.

    A singular value counts towards the rank if it exceeds ``threshold`` times the largest. The
    default identifies units whose removal has no visible effect; :func:`prune` identifies those
    whose removal increases the loss slightly. Memory use does not depend on the number of rows.

    Returns
    -------
    list of LayerRank
        A result for each hidden layer.

    Examples
    --------
    >>> weights = [[[1.0, 1.0]], [[1.0], [2.0]]]  # two identical hidden units
    >>> network = mlprune.Network(weights, [[0, 0], [0]], ["tanh", "identity"])
    >>> mlprune.hidden_rank(network, [[0], [1], [2]])[0].rank
    1
    """
    check_number("threshold", threshold, 0, 1)
    imported_model = as_model(model)
    verify_import(model, imported_model, X)
    return reduce_chunks(
        imported_model, X, _compute_chunk_ranks, threshold, n_jobs=n_jobs, merge=_merge_layer_ranks
    )


def _merge_layer_ranks(first: list[LayerRank], second: list[LayerRank]) -> list[LayerRank]:
    return [rank.merge(other) for rank, other in zip(first, second, strict=True)]


class _Preconditioner(NamedTuple):
    """A linear transform of a layer's activations that improves the conditioning of their Gram.

    The units are permuted by `order`, and `shift` is subtracted. Then `shear` times the leading
    (basis) units is added to the remaining units, which leaves their regression residuals.
    """

    shift: np.ndarray
    order: np.ndarray
    shear: np.ndarray


def _compute_chunk_ranks(
    model: Model, threshold: float, chunk: TableLike, n_jobs: int | None
) -> list[LayerRank]:
    """Compute the result for each hidden layer on an in-memory chunk."""
    network = model.network
    inputs = model.encode(chunk, n_jobs=n_jobs)
    layers = range(1, len(network.weights))
    validate_layer_widths(network, layers)
    if not layers:
        return []
    with limit_blas_threads():
        means_and_factors = _factorize_layers(network, inputs, layers, n_jobs)
    return [
        LayerRank(
            layer=layer,
            threshold=threshold,
            n_rows=len(inputs),
            mean=mean,
            factor=factor,
            checksum=network.checksum,
        )
        for layer, (mean, factor) in zip(layers, means_and_factors, strict=True)
    ]


def _factorize_layers(
    network: Network, inputs: np.ndarray, layers: range, n_jobs: int | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the mean and a factor of each layer's activations.

    A few rows are factorized directly by QR. Otherwise a sample gives a preconditioner, and one
    pass over all the rows accumulates the preconditioned Gram matrices.
    """
    sample = take_spaced_rows(inputs, 2 * max(network.layer_sizes[1:-1]) + _EXTRA_SAMPLE_ROWS)
    centered_samples = []
    for layer in layers:
        activations = network.run_kernel(
            _kernels.compute_node_values, sample, n_jobs, layer, source_matrix=inputs
        )
        _check_overflow(activations, layer)
        centered_samples.append(_center_activations(activations))
    if len(sample) == len(inputs):
        return [(mean, _compute_r_factor(centered)) for mean, centered in centered_samples]

    preconditioners = [
        _fit_preconditioner(mean, centered, activations.dtype)
        for mean, centered in centered_samples
    ]
    requests = [
        (layer, *preconditioner)
        for layer, preconditioner in zip(layers, preconditioners, strict=True)
    ]
    _, grams = network.run_kernel(_kernels.compute_node_grams, inputs, n_jobs, requests)
    means_and_factors = []
    for layer, gram, preconditioner in zip(layers, grams, preconditioners, strict=True):
        _check_overflow(gram, layer)
        means_and_factors.append(_factorize_gram(gram, preconditioner, activations.dtype))
    return means_and_factors


def _check_overflow(values: np.ndarray, layer: int) -> None:
    """Raise ValueError if `values`, which were computed from hidden `layer`, are not finite."""
    if not np.isfinite(values).all():
        raise ValueError(
            f"The units of hidden layer {layer} overflow on the rows of X. Check that X is scaled "
            "as the network expects."
        )


def _center_activations(activations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the centered activations, which are exactly 0 for a constant unit."""
    shifted = activations - activations[0].astype(np.float64)
    shifted_mean = shifted.mean(axis=0)
    return activations[0] + shifted_mean, shifted - shifted_mean


def _compute_r_factor(matrix: np.ndarray) -> np.ndarray:
    """Compute the triangular factor of the reduced QR decomposition of `matrix`."""
    (upper,) = linalg.qr(matrix, mode="r", check_finite=False)
    return upper[: matrix.shape[1]]


def _compute_pivoted_cholesky(
    scatter: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a pivot order and an upper trapezoidal R such that RᵀR is `scatter` in that order.

    The factorization stops when the remaining fraction of each variance is below `tolerance`.
    """
    norms = np.sqrt(np.maximum(np.diag(scatter), 0))
    inverse_norms = invert_positive(norms)
    correlation = scatter * np.outer(inverse_norms, inverse_norms)
    upper, pivots, rank, _ = linalg.lapack.dpstrf(correlation, tol=tolerance)
    order = pivots - 1  # LAPACK indices start at 1
    return order, np.triu(upper[:rank]) * norms[order]


def _fit_preconditioner(mean: np.ndarray, centered: np.ndarray, dtype: np.dtype) -> _Preconditioner:
    """Fit a preconditioner to a sample of centered activations.

    A Gram matrix cannot resolve singular values below the square root of its rounding error. Each
    unit that is nearly a linear combination of the others is therefore replaced with its residual.
    """
    order, upper = _compute_pivoted_cholesky(centered.T @ centered, _SHEAR_THRESHOLD[dtype])
    basis_size = len(upper)
    shear = np.zeros((0, 0))
    if upper[:, basis_size:].any():
        shear = -linalg.solve_triangular(upper[:, :basis_size], upper[:, basis_size:]).T
    return _Preconditioner(shift=mean[order].astype(dtype), order=order, shear=shear.astype(dtype))


def _factorize_gram(
    gram: np.ndarray, preconditioner: _Preconditioner, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and a factor of the original activations, from their preconditioned Gram."""
    shifted_mean, scatter = center_gram(gram)
    pivot_order, upper = _compute_pivoted_cholesky(scatter, _GRAM_TOLERANCE[dtype])
    # The mean is stacked on the factor, so that the preconditioner is inverted on both at once.
    stacked = np.vstack([shifted_mean, upper[:, np.argsort(pivot_order)]])
    if preconditioner.shear.size > 0:
        basis_size = preconditioner.shear.shape[1]
        stacked[:, basis_size:] -= stacked[:, :basis_size] @ preconditioner.shear.T
    stacked[0] += preconditioner.shift
    stacked = stacked[:, np.argsort(preconditioner.order)]
    return stacked[0], stacked[1:]
