"""The saliency of a layer's nodes (inputs or hidden units), and backward elimination by saliency.

Keeping only a subset of the nodes changes the outputs by a mean square of about
trace(M · Cov(nodes | kept)). M is the mean of JᵀJ, where J is the Jacobian of the outputs with
respect to the nodes.

Let P be the precision matrix (the inverse covariance) of the kept nodes, and Q what M becomes after
compensation for the removed nodes. The saliency of node j is then Q[j, j] / P[j, j]. Removing it
is a rank-one update of P and a rank-two update of Q.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mlprune import _kernels
from mlprune._utils import check_interrupt
from mlprune.analysis import compute_cross_product
from mlprune.pruning._moments import Moments, invert_positive_definite

# An updated precision matrix is recomputed once its largest diagonal entry has shrunk by this
# factor, because cancellation has then removed too many digits.
MAX_CANCELLATION = 1e4
# The updates of this many removals are deferred, and applied as one matrix product.
_UPDATE_BATCH_SIZE = 48
# P and Q are compacted when less than this fraction of their nodes is still kept. Until then, the
# copy would take more time than it saves.
_COMPACTION_THRESHOLD = 0.7


class SaliencyMatrices:
    """Holds the `correlation` of a layer's nodes, and M as `gram`, for nodes of unit variance."""

    def __init__(self, moments: Moments, jacobian_gram: np.ndarray) -> None:
        std = np.sqrt(moments.variances)
        self.correlation = moments.covariance / std
        self.correlation /= std[:, None]
        self.gram = jacobian_gram * std
        self.gram *= std[:, None]


class NodeSaliency:
    """Tracks the saliency of the kept nodes of a layer while nodes are removed.

    Initially every node is kept.
    """

    def __init__(self, matrices: SaliencyMatrices, thread_count: int = 1) -> None:
        self.thread_count = thread_count
        self.correlation = matrices.correlation
        self.gram = matrices.gram
        self.is_kept = np.ones(len(self.gram), bool)
        self._store_matrices(invert_positive_definite(self.correlation), self.gram.copy())

    def _store_matrices(self, precision: np.ndarray, compensated_gram: np.ndarray) -> None:
        """Store P and Q for exactly the kept nodes. Only their lower triangles are used."""
        self._precision = precision
        self._compensated_gram = compensated_gram
        self._stored_nodes = np.flatnonzero(self.is_kept)
        self._position_by_node = np.cumsum(self.is_kept) - 1

        # Unlike the matrices, the diagonals are updated at every removal.
        self._precision_diagonal = precision.diagonal().copy()
        self._gram_diagonal = compensated_gram.diagonal().copy()
        self._initial_max_precision = self._precision_diagonal.max(initial=1)

        # Each deferred update has three vectors: a column of P, coefficients, and Gram terms.
        #   current P = stored P - columnsᵀ coefficients
        #   current Q = stored Q - coefficientsᵀ gram_terms - gram_termsᵀ coefficients
        self._pending_updates = np.empty((3, _UPDATE_BATCH_SIZE, len(precision)))
        self._pending_count = 0

    def _compute_current_blocks(
        self,
        precision_block: np.ndarray,
        gram_block: np.ndarray,
        row_positions: np.ndarray | int,
        column_positions: np.ndarray | slice,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return blocks of the stored P and Q with the deferred updates applied."""
        columns, coefficients, gram_terms = self._pending_updates[:, : self._pending_count]
        row_coefficients = coefficients[:, row_positions].T
        column_coefficients = coefficients[:, column_positions]
        precision_block = precision_block - row_coefficients @ columns[:, column_positions]
        gram_block = gram_block - row_coefficients @ gram_terms[:, column_positions]
        gram_block = gram_block - gram_terms[:, row_positions].T @ column_coefficients
        return precision_block, gram_block

    def remove_node(self, node: int) -> None:
        """Remove `node` from the kept set, and update the saliencies of the other nodes."""
        position = int(self._position_by_node[node])
        precision_column, gram_column = self._compute_current_blocks(
            _get_symmetric_column(self._precision, position),
            _get_symmetric_column(self._compensated_gram, position),
            row_positions=position,
            column_positions=slice(None),
        )
        coefficients = precision_column / precision_column[position]
        gram_terms = gram_column - gram_column[position] / 2 * coefficients
        self._pending_updates[:, self._pending_count] = precision_column, coefficients, gram_terms
        self._pending_count += 1
        self._precision_diagonal -= precision_column * coefficients
        self._gram_diagonal -= 2 * coefficients * gram_terms
        self.is_kept[node] = False

        max_precision = self._precision_diagonal[self.is_kept[self._stored_nodes]].max(initial=1)
        if self._initial_max_precision > MAX_CANCELLATION * max_precision:
            self._recompute_matrices()
        elif self._pending_count == _UPDATE_BATCH_SIZE:
            self._apply_pending_updates()

    def _recompute_matrices(self) -> None:
        """Recompute P and Q from `correlation` and `gram`, which discards the rounding errors."""
        cross_product = partial(compute_cross_product, thread_count=self.thread_count)
        kept = np.flatnonzero(self.is_kept)
        removed = np.flatnonzero(~self.is_kept)
        kept_correlation = self.correlation[kept]
        removed_gram = self.gram[removed]

        precision = invert_positive_definite(kept_correlation.take(kept, axis=1))
        coefficients = cross_product(kept_correlation.take(removed, axis=1), precision)
        gram_terms = cross_product(removed_gram.take(removed, axis=1), coefficients) / 2
        gram_terms += removed_gram.take(kept, axis=1)
        compensated_gram = self.gram[kept].take(kept, axis=1)
        _kernels.add_product(compensated_gram, coefficients, gram_terms, self.thread_count, True)
        _kernels.add_product(compensated_gram, gram_terms, coefficients, self.thread_count, True)
        self._store_matrices(precision, compensated_gram)

    def _apply_pending_updates(self) -> None:
        """Apply a full batch of deferred updates to P and Q, and compact them if worthwhile."""
        columns, coefficients, gram_terms = self._pending_updates
        _kernels.add_product(self._precision, -coefficients, columns, self.thread_count, True)
        left = -np.vstack([coefficients, gram_terms])
        right = np.vstack([gram_terms, coefficients])
        _kernels.add_product(self._compensated_gram, left, right, self.thread_count, True)
        self._pending_count = 0

        kept_positions = np.flatnonzero(self.is_kept[self._stored_nodes])
        if len(kept_positions) < _COMPACTION_THRESHOLD * len(self._stored_nodes):
            # Compaction preserves the rounding errors, so their reference value must not be reset.
            initial_max_precision = self._initial_max_precision
            self._store_matrices(
                self._precision[kept_positions].take(kept_positions, axis=1),
                self._compensated_gram[kept_positions].take(kept_positions, axis=1),
            )
            self._initial_max_precision = initial_max_precision

    def compute_node_saliencies(self, nodes: np.ndarray) -> np.ndarray:
        """Compute the saliency of each of `nodes`, which must be kept, if it alone is removed."""
        positions = self._position_by_node[nodes]
        return np.abs(self._gram_diagonal[positions] / self._precision_diagonal[positions])

    def _compute_joint_saliency(self, nodes: np.ndarray) -> float:
        """Compute the saliency of removing all of `nodes`: trace(P⁻¹ Q) on their block."""
        positions = self._position_by_node[nodes]
        rows = np.maximum.outer(positions, positions)
        columns = np.minimum.outer(positions, positions)
        precision_block, gram_block = self._compute_current_blocks(
            self._precision[rows, columns],
            self._compensated_gram[rows, columns],
            row_positions=positions,
            column_positions=positions,
        )
        return abs(float(np.trace(np.linalg.solve(precision_block, gram_block))))

    def compute_group_saliencies(self, node_groups: Sequence[np.ndarray]) -> np.ndarray:
        """Compute the saliency of each group of kept nodes, if that group alone is removed."""
        first_nodes = np.array([nodes[0] for nodes in node_groups], int)
        saliencies = self.compute_node_saliencies(first_nodes)
        for group_index, nodes in enumerate(node_groups):
            if len(nodes) > 1:
                saliencies[group_index] = self._compute_joint_saliency(nodes)
        return saliencies

    def eliminate_groups(
        self, node_groups: Sequence[np.ndarray] | np.ndarray
    ) -> Iterator[tuple[int, float]]:
        """Run backward elimination, and yield each removed group's index and saliency."""
        first_nodes = np.array([nodes[0] for nodes in node_groups], int)
        group_sizes = np.array([len(nodes) for nodes in node_groups], int)
        # In reverse order, so that of two groups with equal saliency, such as duplicates, the first
        # is kept.
        remaining_groups = np.arange(len(node_groups))[::-1]
        while len(remaining_groups):
            check_interrupt()
            saliencies = self.compute_node_saliencies(first_nodes[remaining_groups])
            for index in np.flatnonzero(group_sizes[remaining_groups] > 1):
                nodes = node_groups[int(remaining_groups[index])]
                saliencies[index] = self._compute_joint_saliency(nodes)
            min_index = saliencies.argmin()
            removed_group = int(remaining_groups[min_index])
            for node in node_groups[removed_group]:
                self.remove_node(node)
            yield removed_group, float(saliencies[min_index])
            remaining_groups = np.delete(remaining_groups, min_index)


def _get_symmetric_column(lower_triangle: np.ndarray, index: int) -> np.ndarray:
    """Return column `index` of a symmetric matrix of which only the lower triangle is valid."""
    return np.concatenate([lower_triangle[index, :index], lower_triangle[index:, index]])
