"""The order in which backward elimination removes feature groups."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlprune._utils import check_interrupt
from mlprune.pruning.search._candidates import Candidate, Proposal
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._input_statistics import (
    InputStatistics,
    compute_input_statistics,
    keep_groups,
)
from mlprune.pruning.search._problem import GroupIndices, SearchProblem


@dataclass(frozen=True)
class ColumnPruningConfig:
    """The numbers that steer the removal of columns."""

    # The training after a removal. A network that trains longer needs a smaller fraction of that.
    training_budget: float = 0.3
    # A fraction of the mean cost, which is added to each cost so that free columns are ranked too.
    min_relative_cost: float = 1e-3


COLUMN_PRUNING = ColumnPruningConfig()


def satisfies_column_limit(problem: SearchProblem, groups: Sequence[int]) -> bool:
    """Return whether `groups` are within any `n_features_to_select` and `max_cost`."""
    constraints = problem.constraints
    if constraints.feature_count is not None:
        return problem.features.count_columns(groups) <= constraints.feature_count
    return (
        constraints.max_cost is None
        or problem.features.compute_cost(groups) <= constraints.max_cost
    )


def rank_groups(
    validator: CrossValidator,
    source: Proposal,
    statistics: Sequence[InputStatistics],
    group_costs: np.ndarray | None,
) -> Iterator[int]:
    """Yield the removable groups of `source`, by lowest saliency per cost given those that remain.

    The saliency is summed over the folds, and uses training rows only.
    """
    features = validator.problem.features
    groups = features.list_removable_groups(source.group_indices)
    node_groups = features.locate_groups(groups, source.input_indices)
    costs = np.ones(len(groups))
    if group_costs is not None:
        min_cost = COLUMN_PRUNING.min_relative_cost * (group_costs.mean() or 1)
        costs = group_costs[groups] + min_cost
    saliencies = validator.thread_pool.map(InputStatistics.create_saliency, statistics)

    def compute_priorities(indices: Sequence[int]) -> np.ndarray:
        selected_groups = [node_groups[index] for index in indices]
        fold_values = [
            saliency.compute_group_saliencies(selected_groups) for saliency in saliencies
        ]
        return np.sum(fold_values, axis=0) / costs[indices]

    # Of two groups with equal saliency, such as duplicates, the later is removed first.
    priorities = compute_priorities(list(range(len(groups))))
    heap = [(priority, -index) for index, priority in enumerate(priorities.tolist())]
    heapq.heapify(heap)
    while heap:
        check_interrupt()
        _, negated_index = heapq.heappop(heap)
        index = -negated_index
        # A removal seldom lowers another saliency, so only the lowest needs to be updated.
        entry = (float(compute_priorities([index])[0]), negated_index)
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
            continue
        yield groups[index]
        for saliency in saliencies:
            for node in node_groups[index].tolist():
                saliency.remove_node(node)


class ColumnRanker:
    """Removes feature groups, and ends a step early once `is_limit_reached` for those left."""

    def __init__(
        self,
        validator: CrossValidator,
        group_costs: np.ndarray | None = None,
        is_limit_reached: Callable[[GroupIndices], bool] | None = None,
    ) -> None:
        self._validator = validator
        self._group_costs = group_costs
        self._is_limit_reached = is_limit_reached

    def get_size(self, candidate: Candidate) -> int:
        """Return the number of groups in `candidate`."""
        return len(candidate.group_indices)

    def prune(self, source: Candidate, max_size: float) -> Candidate | None:
        """Remove at least one group. Return the better of the networks before and after training.

        Training adds noise of its own, so a harmless removal may show best without it.
        """
        validator = self._validator
        features = validator.problem.features
        if self.get_size(source) == max(1, len(features.protected_groups)):
            return None
        statistics = compute_input_statistics(validator, source)
        kept_groups = set(source.group_indices)
        for group in rank_groups(validator, source, statistics, self._group_costs):
            kept_groups.remove(group)
            if len(kept_groups) <= max(1, round(max_size)):
                break
            if self._is_limit_reached and self._is_limit_reached(tuple(kept_groups)):
                break
        proposal = keep_groups(validator, source, sorted(kept_groups), statistics)
        if not validator.problem.constraints.retrain:
            return validator.select_best_candidate(proposal)
        return validator.select_best_candidate(proposal, schedule_retraining(proposal))


def schedule_retraining(proposal: Proposal, budget_factor: float = 1) -> Proposal:
    """Return `proposal` with the brief training that follows a change of its columns."""
    budget = COLUMN_PRUNING.training_budget / np.sqrt(
        max(1, proposal.hyperparameters.length_factor)
    )
    return replace(proposal, training_budget=budget_factor * budget, is_warm_start=True)
