"""The choice of the units, inputs and knots to remove, by lowest saliency per parameter."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat

import numpy as np

from mlprune._utils import check_interrupt
from mlprune.pruning import UnitRanking
from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._input_statistics import InputStatistics
from mlprune.pruning.search._knot_ranking import rank_knots
from mlprune.pruning.search._limits import count_layer_parameters
from mlprune.pruning.search._problem import SearchProblem

_PARAMETERS_PER_KNOT = 2
_FUNCTION_SAMPLE_SIZE = 1000


class PruningPlan:
    """The parts of the first fold's network that remain, while parts are removed greedily.

    Attributes
    ----------
    input_mask, knot_mask : whether each input, and each knot, remains.
    widths : the number of units that remain in each hidden layer.
    """

    def __init__(
        self,
        problem: SearchProblem,
        source: Candidate,
        statistics: InputStatistics,
        unit_rankings: Sequence[UnitRanking],
    ) -> None:
        network = source.networks[0]
        self._problem = problem
        self._source = source
        self._statistics = statistics
        self.widths = list(source.widths)
        self.input_mask = np.ones(network.n_inputs, bool)
        self.knot_mask = (
            np.arange(network.knot_counts.max(initial=0)) < network.knot_counts[:, None]
        )
        encoding_counts = problem.features.encoding_parameter_counts[source.input_indices]
        # The parameters of each input apart from its weights, or 0 once it is removed.
        self._input_parameter_counts = encoding_counts + _PARAMETERS_PER_KNOT * network.knot_counts
        self._input_count = network.n_inputs
        self.parameter_count = source.parameter_count

        min_widths = problem.constraints.unit_counts or [1] * len(self.widths)
        # Without training, exact widths are reached in one step, so the order is irrelevant.
        is_unordered = problem.constraints.unit_counts and not problem.constraints.retrain
        self._removals: list[Iterator[float]] = []
        for layer, (ranking, min_width) in enumerate(zip(unit_rankings, min_widths, strict=True)):
            saliencies = repeat(0.0) if is_unordered else (saliency for _, saliency in ranking)
            removed_count = ranking.width - min_width
            self._removals.append(
                self._iter_unit_removals(layer, islice(saliencies, removed_count))
            )
        if problem.constraints.unit_counts is None:
            self._removals += [self._iter_input_removals(), self._iter_knot_removals()]

    @property
    def _layer_sizes(self) -> list[int]:
        return [self._input_count, *self.widths, self._source.networks[0].n_outputs]

    def remove_parts(self, max_parameter_count: float) -> bool:
        """Remove parts until at most `max_parameter_count` remain. Return whether any was removed.

        Each iterator yields the saliency per parameter of its next part, and removes that part when
        it is resumed.
        """
        priorities = [next(removals, np.inf) for removals in self._removals]
        while (
            self.parameter_count > max_parameter_count and min(priorities, default=np.inf) < np.inf
        ):
            index = priorities.index(min(priorities))
            priorities[index] = next(self._removals[index], np.inf)
            input_parameter_count = int(self._input_parameter_counts.sum())
            self.parameter_count = count_layer_parameters(self._layer_sizes) + input_parameter_count
        return self.parameter_count < self._source.parameter_count

    def _iter_unit_removals(self, layer: int, saliencies: Iterator[float]) -> Iterator[float]:
        for saliency in saliencies:
            fan_in, _, fan_out = self._layer_sizes[layer : layer + 3]
            yield saliency / (fan_in + 1 + fan_out)
            self.widths[layer] -= 1

    def _iter_knot_removals(self) -> Iterator[float]:
        statistics = self._statistics
        if not self.knot_mask.any():
            return
        ranking = rank_knots(
            statistics.network,
            statistics.inputs[:: 1 + len(statistics.inputs) // _FUNCTION_SAMPLE_SIZE],
            statistics.mean_squared_derivatives,
        )
        for saliency, input_index, knot in ranking:
            if self.input_mask[input_index]:
                yield saliency / _PARAMETERS_PER_KNOT
            if self.input_mask[input_index]:
                self.knot_mask[input_index, knot] = False
                self._input_parameter_counts[input_index] -= _PARAMETERS_PER_KNOT

    def _iter_input_removals(self) -> Iterator[float]:
        """Remove single inputs, but not a column's last. `max_parameters` also removes groups."""
        features = self._problem.features
        constraints = self._problem.constraints
        source = self._source
        columns = features.column_indices[source.input_indices]
        input_counts = np.bincount(columns)
        node_groups = []
        if constraints.max_parameters is not None and constraints.feature_count is None:
            groups = features.list_removable_groups(source.group_indices)
            node_groups = features.locate_groups(groups, source.input_indices)
        can_remove_inputs = features.can_prune_within_columns and input_counts.max(initial=0) > 1
        if not can_remove_inputs and not node_groups:
            return

        saliency = self._statistics.create_saliency()
        while True:
            check_interrupt()
            is_removable = self.input_mask & (input_counts[columns] > 1) & can_remove_inputs
            single_nodes = np.flatnonzero(is_removable)
            node_groups = [nodes[self.input_mask[nodes]] for nodes in node_groups]
            node_groups = [nodes for nodes in node_groups if 0 < len(nodes) < self._input_count]
            sizes = self._input_parameter_counts + self._layer_sizes[1]
            priorities = np.append(
                saliency.compute_node_saliencies(single_nodes) / sizes[single_nodes],
                saliency.compute_group_saliencies(node_groups)
                / [sizes[nodes].sum() for nodes in node_groups],
            )
            if not len(priorities):
                return
            index = int(priorities.argmin())
            yield float(priorities[index])
            removed_nodes = single_nodes[index : index + 1]
            if index >= len(single_nodes):
                removed_nodes = node_groups[index - len(single_nodes)]
            for node in removed_nodes.tolist():
                saliency.remove_node(node)
                input_counts[columns[node]] -= 1
            self.input_mask[removed_nodes] = False
            self._input_parameter_counts[removed_nodes] = 0
            self._input_count -= len(removed_nodes)
