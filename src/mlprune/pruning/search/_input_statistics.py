"""The saliency of a network's inputs, and their removal with least-squares compensation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mlprune import _kernels
from mlprune._utils import check_interrupt
from mlprune.analysis import NodePerturbation, compute_jacobian_gram
from mlprune.data import take_spaced_rows
from mlprune.network import Network
from mlprune.pruning import (
    ImplicitMoments,
    Moments,
    NodeSaliency,
    SaliencyMatrices,
    compensate_network,
    compute_input_moments,
    invert_positive_definite,
    solve_positive_definite,
)
from mlprune.pruning.search._candidates import Proposal
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.training import TrainingArrays

# With more inputs, inverting their covariance would take longer than training, so their saliencies
# ignore their correlations.
MAX_CORRELATED_INPUTS = 1000
JACOBIAN_ROW_COUNT = 2000  # over all the folds
# The covariance uses many more rows if that is cheap, so that it includes rarely set inputs.
_COVARIANCE_WORK = 1e8  # over all the folds
_WORK_PER_CELL = 100
_MIN_ROWS_PER_INPUT = 4
_MAX_SAMPLE_CELLS = 20_000_000
# A fraction of the variance of an input that is constant beyond some range. Such an input may
# reconstruct another within the rows' range, but not outside it.
_BOUNDED_INPUT_RIDGE = 0.01


class InputStatistics:
    """Describes the input nodes of one fold's network, on that fold's training rows.

    A node is the value that reaches the first layer, after any piecewise-linear function.
    """

    def __init__(self, validator: CrossValidator, proposal: Proposal, fold: int) -> None:
        self.network = proposal.networks[fold]
        self._validator = validator
        input_count = max(1, self.network.n_inputs)
        work_per_row = len(validator.folds) * input_count * (input_count + _WORK_PER_CELL)
        row_count = max(_MIN_ROWS_PER_INPUT * input_count, int(_COVARIANCE_WORK / work_per_row))
        row_count = min(row_count, _MAX_SAMPLE_CELLS // input_count)
        rows = validator.get_training_rows(fold, proposal.input_indices)
        self.inputs = rows.load_sample(row_count).inputs
        self._input_indices = proposal.input_indices

    @cached_property
    def moments(self) -> Moments | ImplicitMoments:
        """The mean and the covariance of the nodes."""
        parameter_counts = self._validator.problem.features.encoding_parameter_counts
        is_bounded = (self.network.knot_counts + parameter_counts[self._input_indices]) > 0
        return compute_input_moments(
            self._compute_nodes(self.inputs),
            self._validator.thread_pool.n_jobs,
            _BOUNDED_INPUT_RIDGE * is_bounded,
        )

    def _compute_nodes(self, inputs: np.ndarray) -> np.ndarray:
        if self.network.knot_positions is None:
            return inputs
        n_jobs = self._validator.thread_pool.n_jobs
        return self.network.run_kernel(_kernels.compute_node_values, inputs, n_jobs, 0)

    @property
    def _jacobian_inputs(self) -> np.ndarray:
        return take_spaced_rows(self.inputs, JACOBIAN_ROW_COUNT // len(self._validator.folds))

    @property
    def _link_network(self) -> Network:
        return self._validator.problem.arrays.loss.to_link_scale(self.network)

    @cached_property
    def jacobian_gram(self) -> np.ndarray:
        """The mean of JᵀJ, where J is the Jacobian of the outputs by the nodes."""
        n_jobs = self._validator.thread_pool.n_jobs
        return compute_jacobian_gram(self._link_network, self._jacobian_inputs, 0, n_jobs)

    @cached_property
    def mean_squared_derivatives(self) -> np.ndarray:
        """The diagonal of `jacobian_gram`, computed without the rest of it."""
        network = self._link_network
        first_weights = network.weights[0]
        # The Gram matrix at the first pre-activations is that of a network with identity weights.
        identity = np.eye(first_weights.shape[1], dtype=network.dtype)
        tail = Network([identity, *network.weights[1:]], network.biases, network.activations)
        sums = self._compute_nodes(self._jacobian_inputs) @ first_weights
        gram = compute_jacobian_gram(tail, sums, 0, self._validator.thread_pool.n_jobs)
        return np.einsum("ij,ij->i", first_weights @ gram, first_weights)

    def create_saliency(self) -> NodeSaliency | IndependentSaliency:
        """Create an object that tracks the nodes' saliencies while they are removed."""
        if self.network.n_inputs > MAX_CORRELATED_INPUTS:
            variances = self._compute_nodes(self.inputs).var(axis=0)
            return IndependentSaliency(self.mean_squared_derivatives * variances)
        moments = self.moments.select_nodes(np.arange(self.network.n_inputs))
        matrices = SaliencyMatrices(moments, self.jacobian_gram)
        return NodeSaliency(matrices, self._validator.thread_pool.n_jobs)

    def keep_nodes(self, kept_nodes: np.ndarray) -> Network:
        """Return the network with only `kept_nodes`, which compensate for the others."""
        if len(kept_nodes) == self.network.n_inputs:
            return self.network
        return compensate_network(self.network, 0, kept_nodes, self.moments)

    def iter_losses_without_nodes(
        self, node_groups: Sequence[np.ndarray], arrays: TrainingArrays
    ) -> Iterator[np.ndarray]:
        """For each group of nodes, yield the row losses on `arrays` if it alone is removed."""
        network = self.network
        nodes = self._compute_nodes(arrays.inputs)
        deviations = nodes - self._compute_nodes(self.inputs).mean(axis=0, dtype=np.float64).astype(
            nodes.dtype
        )
        precision = None
        if network.n_inputs <= MAX_CORRELATED_INPUTS:
            moments = self.moments.select_nodes(np.arange(network.n_inputs))
            precision = invert_positive_definite(moments.covariance)

        perturbation = NodePerturbation(network, nodes)
        for group in node_groups:
            check_interrupt()
            residuals = deviations[:, group]
            if precision is not None:
                slopes = solve_positive_definite(precision[np.ix_(group, group)], precision[group])
                residuals = deviations @ slopes.T.astype(nodes.dtype)
            changed_arrays = replace(
                arrays, inputs=perturbation.values - perturbation.project(group, residuals)
            )
            n_jobs = self._validator.thread_pool.n_jobs
            yield self._validator.scorer.compute_losses(
                perturbation.tail, changed_arrays, n_jobs
            ).sum(axis=1)


class IndependentSaliency:
    """Provides the methods of `NodeSaliency` for nodes that are assumed to be uncorrelated."""

    def __init__(self, saliencies: np.ndarray) -> None:
        self._saliencies = saliencies

    def compute_node_saliencies(self, nodes: np.ndarray) -> np.ndarray:
        """Return the saliency of each of `nodes`."""
        return self._saliencies[nodes]

    def compute_group_saliencies(self, node_groups: Sequence[np.ndarray]) -> np.ndarray:
        """Return the total saliency of each group of nodes."""
        return np.array([self._saliencies[nodes].sum() for nodes in node_groups])

    def remove_node(self, node: int) -> None:
        """Leave the other nodes' saliencies as they are, since they do not depend on `node`."""


def compute_input_statistics(
    validator: CrossValidator, proposal: Proposal
) -> list[InputStatistics]:
    """Compute the statistics of each fold's network."""
    return validator.thread_pool.map(
        lambda fold: InputStatistics(validator, proposal, fold), validator.folds
    )


def keep_groups(
    validator: CrossValidator,
    source: Proposal,
    groups: Sequence[int],
    statistics: Sequence[InputStatistics] | None = None,
) -> Proposal:
    """Return `source` with only the inputs of `groups`. `statistics` may be those of `source`."""
    input_groups = validator.problem.features.group_by_input[source.input_indices]
    kept_nodes = np.flatnonzero(np.isin(input_groups, groups))
    networks = validator.thread_pool.map(
        lambda fold_statistics: fold_statistics.keep_nodes(kept_nodes),
        statistics or compute_input_statistics(validator, source),
    )
    return Proposal(
        group_indices=tuple(sorted(groups)),
        input_indices=source.input_indices[kept_nodes],
        networks=networks,
        stage="backward",
        hyperparameters=source.hyperparameters,
    )
