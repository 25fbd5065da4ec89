"""Local search among the sets of columns that satisfy an exact count or a cost budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from mlprune.pruning.search._candidates import Candidate, Proposal, get_error
from mlprune.pruning.search._column_ranker import rank_groups, schedule_retraining
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._elimination import Elimination
from mlprune.pruning.search._input_statistics import compute_input_statistics, keep_groups
from mlprune.pruning.search._problem import GroupIndices, exclude_groups
from mlprune.pruning.search._proposals import add_groups
from mlprune.pruning.search._screening import rank_additions


@dataclass(frozen=True)
class SwapConfig:
    """The numbers that steer the local search."""

    max_round_count: int = 10
    max_failure_count: int = 3  # consecutive rounds without a better set
    removal_count: int = 6  # The groups of lowest saliency that may be swapped out.
    neighbor_count: int = 8  # The sets that a round screens.
    finalist_count: int = 2  # Those that it validates on every fold.
    finalist_budget_factor: float = 2
    min_z_score: float = 0.5  # by which a set must beat the best so far


SWAPS = SwapConfig()


def improve_by_swaps(
    validator: CrossValidator, start: Candidate, is_feasible: Callable[[GroupIndices], bool]
) -> Elimination:
    """Add or exchange one group at a time, and return the best set that `is_feasible`.

    The search also moves to worse sets, since a better one may be two exchanges away.
    """
    screening_validator = validator.screening_validator
    # The lasso would hold the weights of an added group at zero, and short runs can rank the sets.
    hyperparameters = replace(start.hyperparameters, lasso=0, length_factor=1)
    best = replace(start, hyperparameters=hyperparameters)
    current = best
    candidates = [start]
    visited_sets = {start.group_indices}
    failure_count = 0
    for _ in range(SWAPS.max_round_count):
        neighbors = _list_neighbors(validator, current, is_feasible, visited_sets)
        if not neighbors:
            break
        visited_sets.update(neighbors)
        screening_source = replace(
            current, networks=current.networks[: len(screening_validator.folds)]
        )
        screened = screening_validator.evaluate_proposals(
            [change_groups(screening_validator, screening_source, groups) for groups in neighbors]
        )
        finalists = sorted(screened, key=get_error)[: SWAPS.finalist_count]
        # The best set trains on beside the finalists, so that none wins by training alone.
        proposals = [
            best,
            *(change_groups(validator, current, finalist.group_indices) for finalist in finalists),
        ]
        best, *challengers = validator.evaluate_proposals(
            [schedule_retraining(proposal, SWAPS.finalist_budget_factor) for proposal in proposals]
        )
        current = min(challengers, key=get_error)
        difference = validator.test.compute_loss_difference(current, best)
        failure_count += 1
        if difference.estimate < -SWAPS.min_z_score * difference.standard_error:
            best = current
            failure_count = 0
        candidates.append(best)
        if failure_count == SWAPS.max_failure_count:
            break
    return Elimination(candidates[-1], candidates)


def change_groups(validator: CrossValidator, source: Proposal, groups: GroupIndices) -> Proposal:
    """Return a proposal to retrain `source` on `groups`, which compensate for the removed ones."""
    widened = add_groups(validator.problem, source, exclude_groups(groups, source.group_indices))
    return schedule_retraining(replace(keep_groups(validator, widened, groups), stage="swap"))


def _list_neighbors(
    validator: CrossValidator,
    source: Candidate,
    is_feasible: Callable[[GroupIndices], bool],
    visited_sets: set[GroupIndices],
) -> list[GroupIndices]:
    """List the most promising unvisited sets that add one group, and remove at most one."""
    features = validator.problem.features
    if source.group_indices == features.all_groups:
        return []
    statistics = compute_input_statistics(validator, source)
    ranking = rank_groups(validator, source, statistics, features.group_costs)
    removals = islice(ranking, SWAPS.removal_count)
    ranked_sets = []
    for removal_rank, removed_groups in enumerate([[], *([group] for group in removals)]):
        kept_groups = exclude_groups(source.group_indices, removed_groups)
        remainder = keep_groups(validator, source, kept_groups, statistics)
        additions = rank_additions(validator, remainder)
        group_sets = (
            tuple(sorted([*kept_groups, group]))
            for group in additions
            if group not in removed_groups
        )
        feasible_sets = filter(is_feasible, group_sets)
        max_count = len(visited_sets) + SWAPS.neighbor_count
        for addition_rank, groups in enumerate(islice(feasible_sets, max_count), 1):
            if groups not in visited_sets:
                ranked_sets.append((addition_rank * max(1, removal_rank) ** 0.7, groups))
    return [groups for _, groups in sorted(ranked_sets)[: SWAPS.neighbor_count]]
