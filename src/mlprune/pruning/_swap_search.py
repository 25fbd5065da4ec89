"""Subset selection for a layer's nodes: a greedy ranking, and local search by pairwise swaps.

Both minimize the total saliency of the removed nodes, as defined in `_saliency`.

The sweep operator (Goodnight, 1979) moves a node into or out of the kept set, and leaves a matrix
from which the effect of every next swap can be read. It needs only the rows and columns of the
nodes that may move. Swaps are therefore made within a shortlist, and the whole layer is examined
only to select the next shortlist.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
from scipy.linalg import lapack

from mlprune._utils import check_interrupt
from mlprune.analysis import compute_cross_product, compute_jacobian_gram
from mlprune.network import Network
from mlprune.pruning._moments import Moments, invert_positive_definite
from mlprune.pruning._saliency import MAX_CANCELLATION, NodeSaliency, SaliencyMatrices
from mlprune.training import Loss

# A node whose residual variance is a smaller fraction of its variance is collinear with those kept.
_MIN_RESIDUAL_VARIANCE = 1e-9
_MIN_PERTURBATION_VARIANCE = 1e3 * _MIN_RESIDUAL_VARIANCE  # The same, for a random swap.
_GRAM_RANK_TOLERANCE = 1e-12  # A fraction of the largest diagonal entry.
_SHORTLIST_SIZE = 128  # The shortlist has up to this many kept nodes, and as many removed nodes.
_MAX_SWAPS_PER_NODE = 4
# The fractions of the total saliency by which a swap must reduce it, and by which the swaps in one
# shortlist must reduce it for the search to continue.
_MIN_SWAP_GAIN = 1e-6
_MIN_SHORTLIST_GAIN = 5e-3
_MIN_PERTURBATION_SIZE = 2
_MAX_PERTURBATION_SIZE = 6


def _compute_swap_changes(
    precisions: np.ndarray,
    residual_variances: np.ndarray,
    reconstruction_weights: np.ndarray,
    coefficients: np.ndarray,
    residual_covariances: np.ndarray,
) -> np.ndarray:
    """Compute the change in total saliency for every swap, with shape (kept node, removed node).

    The change is the increase from removing the kept node, minus the decrease from then adding the
    removed one. `precisions` is the diagonal of `NodeSubset.precision`, and the other parameters
    are the fields of `NodeSubset` with the same names.
    """
    squared_norms = np.einsum("ij,ij->i", coefficients, coefficients)[:, None]
    removal_increases = squared_norms / precisions[:, None]

    scaled_weights = reconstruction_weights / precisions[:, None]
    cross_terms = 2 * coefficients @ residual_covariances.T
    squared_covariances = np.einsum("ij,ij->i", residual_covariances, residual_covariances)
    gains = squared_covariances + scaled_weights * (cross_terms + scaled_weights * squared_norms)
    new_variances = residual_variances + reconstruction_weights * scaled_weights
    is_independent = new_variances > _MIN_RESIDUAL_VARIANCE
    gains *= is_independent / np.maximum(new_variances, _MIN_RESIDUAL_VARIANCE)
    return removal_increases - gains


def _sweep_node(swept_matrix: np.ndarray, responses: np.ndarray, node: int, sign: int) -> None:
    """Apply the sweep operator in place: `sign` is 1 to add `node`, and -1 to remove it."""
    column = swept_matrix[node].copy()
    pivot = swept_matrix[node, node]
    response_row = responses[node] / pivot
    swept_matrix -= np.outer(column, column / pivot)
    responses -= np.outer(column, response_row)
    new_column = sign * column / pivot
    swept_matrix[node] = new_column
    swept_matrix[:, node] = new_column
    swept_matrix[node, node] = -1 / pivot
    responses[node] = sign * response_row


def _apply_greedy_swaps(
    swept_matrix: np.ndarray, responses: np.ndarray, kept_count: int, min_gain: float
) -> np.ndarray:
    """Apply the best swap while it gains more than `min_gain`, and return the kept indices.

    Initially the first `kept_count` nodes are kept. In both matrices, which are overwritten, the
    rows of kept nodes hold regression coefficients and the other rows hold residual covariances.
    """
    node_count = len(swept_matrix)
    kept, removed = np.split(np.arange(node_count), [kept_count])
    peak_precision = 0.0
    for _ in range(_MAX_SWAPS_PER_NODE * node_count):
        diagonal = swept_matrix.diagonal()
        precisions = -diagonal[kept]
        max_precision = precisions.max()
        peak_precision = max(peak_precision, max_precision)
        changes = _compute_swap_changes(
            precisions=precisions,
            residual_variances=diagonal[removed],
            reconstruction_weights=swept_matrix[kept][:, removed],
            coefficients=responses[kept],
            residual_covariances=responses[removed],
        )
        leaving, entering = np.unravel_index(changes.argmin(), changes.shape)
        is_improvement = changes[leaving, entering] < -min_gain
        if not is_improvement or peak_precision > MAX_CANCELLATION * max_precision:
            break
        _sweep_node(swept_matrix, responses, int(kept[leaving]), sign=-1)
        _sweep_node(swept_matrix, responses, int(removed[entering]), sign=1)
        kept[leaving], removed[entering] = removed[entering], kept[leaving]
    return kept


@dataclass(frozen=True, eq=False)
class NodeSubset:
    """Describes a set of kept nodes, and the regressions on them.

    The nodes have unit variance. The responses are those defined in `SwapSearch`.

    Attributes
    ----------
    kept_indices, removed_indices
        The sorted indices of the kept and the removed nodes.
    precision
        The inverse of the kept nodes' correlation matrix.
    cross_correlation
        The correlations between the kept and the removed nodes.
    reconstruction_weights, residual_variances
        The coefficients and the residual variances of the removed nodes on the kept nodes.
    coefficients
        The coefficients of the responses on the kept nodes.
    residual_covariances
        The covariances between the residuals of the removed nodes and the responses.
    total_saliency
        The saliency of all the removed nodes together.
    """

    kept_indices: np.ndarray
    removed_indices: np.ndarray
    precision: np.ndarray
    cross_correlation: np.ndarray
    reconstruction_weights: np.ndarray
    residual_variances: np.ndarray
    coefficients: np.ndarray
    residual_covariances: np.ndarray
    total_saliency: float


class SwapSearch:
    """Improves a subset of a layer's nodes, at a fixed size, by swapping kept and removed nodes.

    With the Jacobian Gram matrix factorized as M = F Fᵀ, the total saliency of a subset is the
    residual variance of the responses `nodes @ F` when they are regressed on the kept nodes.
    """

    def __init__(self, matrices: SaliencyMatrices, thread_count: int = 1) -> None:
        self._correlation = matrices.correlation
        self._thread_count = thread_count
        tolerance = _GRAM_RANK_TOLERANCE * matrices.gram.diagonal().max()
        upper_factor, pivots, rank, _ = lapack.dpstrf(matrices.gram.T, tol=tolerance)
        self._gram_factor = np.triu(upper_factor[:rank])[:, np.argsort(pivots)].T
        self._response_covariances = compute_cross_product(
            self._correlation, self._gram_factor, self._thread_count
        )

    def select_forward(self, node_count: int) -> np.ndarray:
        """Return `node_count` nodes, each of which most reduced the saliency when it was added."""
        residual_covariances = self._response_covariances.copy()
        residual_variances = np.ones(len(self._correlation))
        cholesky_rows = np.empty((node_count, len(self._correlation)))
        kept_indices = np.empty(node_count, int)
        for rank in range(node_count):
            check_interrupt()
            gains = np.einsum("ij,ij->i", residual_covariances, residual_covariances)
            is_independent = residual_variances > _MIN_RESIDUAL_VARIANCE
            gains /= np.maximum(residual_variances, _MIN_RESIDUAL_VARIANCE)
            gains[~is_independent] = -1
            gains[kept_indices[:rank]] = -np.inf
            node = gains.argmax()
            kept_indices[rank] = node
            # A collinear node explains nothing more.
            scale = residual_variances[node] ** -0.5 if is_independent[node] else 0
            row = self._correlation[node] - cholesky_rows[:rank, node] @ cholesky_rows[:rank]
            row *= scale
            cholesky_rows[rank] = row
            residual_covariances -= np.outer(row, scale * residual_covariances[node])
            residual_variances -= row**2
        return np.sort(kept_indices)

    def evaluate_subset(self, kept_indices: np.ndarray) -> NodeSubset:
        """Regress the other nodes and the responses on the nodes `kept_indices`."""
        kept_indices = np.sort(kept_indices)
        removed_indices = np.delete(np.arange(len(self._correlation)), kept_indices)
        kept_correlation = self._correlation[kept_indices]
        precision = invert_positive_definite(kept_correlation.take(kept_indices, axis=1))
        cross_correlation = kept_correlation.take(removed_indices, axis=1)
        weights = compute_cross_product(precision, cross_correlation, self._thread_count)
        coefficients = precision @ self._response_covariances[kept_indices]
        explained_covariances = cross_correlation.T @ coefficients
        residual_covariances = self._response_covariances[removed_indices] - explained_covariances
        return NodeSubset(
            kept_indices=kept_indices,
            removed_indices=removed_indices,
            precision=precision,
            cross_correlation=cross_correlation,
            reconstruction_weights=weights,
            residual_variances=1 - np.einsum("ij,ij->j", cross_correlation, weights),
            coefficients=coefficients,
            residual_covariances=residual_covariances,
            total_saliency=float(np.vdot(self._gram_factor[removed_indices], residual_covariances)),
        )

    def _search_shortlist(self, subset: NodeSubset, fixed_indices: np.ndarray) -> np.ndarray:
        """Return the nodes that are kept after greedy swaps among the most promising nodes."""
        swappable = np.flatnonzero(~np.isin(subset.kept_indices, fixed_indices))
        if not len(swappable) or not len(subset.removed_indices):
            return subset.kept_indices
        changes = _compute_swap_changes(
            precisions=subset.precision.diagonal(),
            residual_variances=subset.residual_variances,
            reconstruction_weights=subset.reconstruction_weights,
            coefficients=subset.coefficients,
            residual_covariances=subset.residual_covariances,
        )

        # These index `subset.kept_indices` and `subset.removed_indices`.
        kept_order = np.argsort(changes.min(axis=1)[swappable], kind="stable")
        leaving = swappable[kept_order[:_SHORTLIST_SIZE]]
        entering = np.argsort(changes[leaving].min(axis=0), kind="stable")[:_SHORTLIST_SIZE]
        entering_nodes = subset.removed_indices[entering]
        shortlist = np.append(subset.kept_indices[leaving], entering_nodes)

        weights = subset.reconstruction_weights[:, entering]
        explained_block = subset.cross_correlation[:, entering].T @ weights
        residual_block = self._correlation[np.ix_(entering_nodes, entering_nodes)] - explained_block
        swept_matrix = np.block(
            [
                [-subset.precision[np.ix_(leaving, leaving)], weights[leaving]],
                [weights[leaving].T, residual_block],
            ]
        )
        responses = np.vstack([subset.coefficients[leaving], subset.residual_covariances[entering]])
        min_gain = _MIN_SWAP_GAIN * abs(subset.total_saliency) + 1e-300
        selected = _apply_greedy_swaps(swept_matrix, responses, len(leaving), min_gain)
        return np.sort(np.append(np.delete(subset.kept_indices, leaving), shortlist[selected]))

    def improve_subset(
        self, kept_indices: np.ndarray, fixed_indices: np.ndarray | tuple[()] = ()
    ) -> NodeSubset:
        """Swap nodes until the total saliency converges. The nodes `fixed_indices` stay kept."""
        best_subset = self.evaluate_subset(kept_indices)
        while True:
            kept_indices = self._search_shortlist(best_subset, np.asarray(fixed_indices))
            if np.array_equal(kept_indices, best_subset.kept_indices):
                return best_subset
            check_interrupt()
            previous_saliency = best_subset.total_saliency
            subset = self.evaluate_subset(kept_indices)
            if subset.total_saliency < previous_saliency:
                best_subset = subset
            gain = previous_saliency - best_subset.total_saliency
            if not gain > _MIN_SHORTLIST_GAIN * abs(previous_saliency):
                return best_subset

    def improve_with_perturbations(
        self, kept_indices: np.ndarray, perturbation_count: int
    ) -> NodeSubset:
        """Run iterated local search, and return the best subset.

        `improve_subset` is restarted `perturbation_count` times, each time after a few random swaps
        in the best subset so far.
        """
        rng = np.random.default_rng(0)
        best_subset = self.improve_subset(kept_indices)
        for _ in range(perturbation_count):
            is_independent = best_subset.residual_variances > _MIN_PERTURBATION_VARIANCE
            eligible_nodes = best_subset.removed_indices[is_independent]
            swap_count = int(rng.integers(_MIN_PERTURBATION_SIZE, _MAX_PERTURBATION_SIZE + 1))
            swap_count = min(len(kept_indices), len(eligible_nodes), swap_count)
            retained_nodes = rng.permutation(best_subset.kept_indices)[swap_count:]
            added_nodes = rng.permutation(eligible_nodes)[:swap_count]
            subset = self.improve_subset(np.append(retained_nodes, added_nodes))
            if subset.total_saliency < best_subset.total_saliency:
                best_subset = subset
        return best_subset


class UnitRanking:
    """Ranks a hidden layer's units by backward elimination, lowest saliency first.

    Iteration yields (unit, saliency) pairs. They are computed on demand, and cached.
    """

    def __init__(
        self, network: Network, inputs: np.ndarray, layer: int, loss: Loss, thread_count: int
    ) -> None:
        self.network = network
        self.width = network.layer_sizes[layer]
        self.moments = Moments.from_layer(network, inputs, layer, thread_count)
        gram = compute_jacobian_gram(loss.to_link_scale(network), inputs, layer, thread_count)
        self._matrices = SaliencyMatrices(self.moments, gram)
        self._thread_count = thread_count
        self._cached_removals: list[tuple[int, float]] = []

    @cached_property
    def _elimination(self) -> Iterator[tuple[int, float]]:
        saliency = NodeSaliency(self._matrices, self._thread_count)
        return saliency.eliminate_groups(np.arange(self.width)[:, None])

    def __iter__(self) -> Iterator[tuple[int, float]]:
        for rank in range(self.width):
            if rank == len(self._cached_removals):
                self._cached_removals.append(next(self._elimination))
            yield self._cached_removals[rank]

    def select_units(self, unit_count: int) -> np.ndarray:
        """Return the sorted indices of the `unit_count` units that are eliminated last."""
        removed_units = [unit for unit, _ in islice(self, self.width - unit_count)]
        return np.delete(np.arange(self.width), removed_units)

    def search_units(self, unit_count: int, perturbation_count: int) -> np.ndarray:
        """Return the sorted indices of `unit_count` units, after a local search by swaps."""
        # After the swaps both starts are equally good, so the one with fewer steps is taken.
        if unit_count < self.width - unit_count - len(self._cached_removals):
            kept_units = self._swap_search.select_forward(unit_count)
        else:
            kept_units = self.select_units(unit_count)
        subset = self._swap_search.improve_with_perturbations(kept_units, perturbation_count)
        return subset.kept_indices

    @cached_property
    def _swap_search(self) -> SwapSearch:
        return SwapSearch(self._matrices, self._thread_count)
