"""Feature selection: within the tolerance, to an exact count, or by the costs of the columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlprune.pruning.search._baseline import fit_best_candidate, list_hyperparameters
from mlprune.pruning.search._candidates import Candidate, get_error
from mlprune.pruning.search._column_ranker import (
    ColumnRanker,
    satisfies_column_limit,
    schedule_retraining,
)
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._elimination import (
    Elimination,
    LimitRule,
    Schedule,
    ToleranceRule,
    run_backward_elimination,
)
from mlprune.pruning.search._limits import select_top_groups
from mlprune.pruning.search._problem import GroupIndices, exclude_groups
from mlprune.pruning.search._screening import screen_residuals
from mlprune.pruning.search._swaps import change_groups, improve_by_swaps


@dataclass(frozen=True)
class FeatureSelectionConfig:
    """The numbers that steer feature selection."""

    margin_fraction: float = 0.15  # The rest is left for the hidden units.
    cost_margin_fraction: float = 0.5  # With feature costs, the columns matter more.
    kept_fraction: float = 0.8
    # Among more groups than this, most are irrelevant, so a step keeps fewer of them.
    many_groups: int = 30
    many_groups_kept_fraction: float = 0.6
    resolution: float = 0.06
    # A set that is rejected, but is not significantly worse, may train this much longer.
    retry_budget_factor: float = 2.5
    max_exclusion_count: int = 8  # With feature costs, the restarts without one expensive group.


FEATURE_SELECTION = FeatureSelectionConfig()


def _get_kept_fraction(group_count: int) -> float:
    if group_count > FEATURE_SELECTION.many_groups:
        return FEATURE_SELECTION.many_groups_kept_fraction
    return FEATURE_SELECTION.kept_fraction


_SCHEDULE = Schedule(_get_kept_fraction, FEATURE_SELECTION.resolution)


def select_features(
    validator: CrossValidator, start: Candidate, references: Sequence[Candidate] = ()
) -> Elimination:
    """Select among the columns of `start`. The tolerance also applies against `references`."""
    problem = validator.problem
    if problem.constraints.feature_count is not None:
        return select_exact_feature_count(validator, start, problem.constraints.feature_count)
    if problem.features.group_costs is not None:
        return _select_by_cost(validator, start, references)
    return _select_within_tolerance(validator, start, references)


def _select_within_tolerance(
    validator: CrossValidator, start: Candidate, references: Sequence[Candidate]
) -> Elimination:
    """Select the fewest columns whose error is within the tolerance."""
    margin_fraction = FEATURE_SELECTION.margin_fraction
    if validator.problem.constraints.unit_counts is not None:
        margin_fraction = 1
    ranker = ColumnRanker(validator)

    def eliminate(source: Candidate, earlier_candidates: Sequence[Candidate]) -> Elimination:
        rule = ToleranceRule(validator.test, [*references, *earlier_candidates], margin_fraction)
        elimination = run_backward_elimination(source, ranker, _SCHEDULE, rule)
        return _retry_smaller_sets(validator, elimination, ranker, rule)

    return _eliminate_with_restarts(validator, start, eliminate)


def _eliminate_with_restarts(
    validator: CrossValidator,
    start: Candidate,
    eliminate: Callable[[Candidate, Sequence[Candidate]], Elimination],
) -> Elimination:
    """Run `eliminate`, and run it again while restoring removed columns lowers the error."""
    elimination = eliminate(start, [])
    selected = elimination.selected
    candidates = list(elimination.candidates)
    while restored_groups := screen_residuals(validator, selected, start.group_indices):
        groups = (*selected.group_indices, *restored_groups)
        widened = _fit_on_groups(validator, start, groups, "forward")
        if validator.test.is_accepted(selected, [widened]):
            break
        elimination = eliminate(widened, candidates)
        candidates += elimination.candidates
        if elimination.selected.error >= selected.error:
            break
        selected = elimination.selected
    return Elimination(selected, candidates)


def _retry_smaller_sets(
    validator: CrossValidator, elimination: Elimination, ranker: ColumnRanker, rule: ToleranceRule
) -> Elimination:
    """Reconsider rejected sets, whose rejection a lack of training or chance may explain."""
    test = validator.test
    candidates = list(elimination.candidates)
    selected_size = ranker.get_size(elimination.selected)
    rejected = [
        candidate
        for candidate in candidates
        if ranker.get_size(candidate) < selected_size
        and not test.is_significantly_worse(candidate, [*rule.references, *candidates])
    ]
    if not rejected or not validator.problem.constraints.retrain:
        return elimination
    finalists = dict.fromkeys([max(rejected, key=ranker.get_size), min(rejected, key=get_error)])
    candidates += validator.evaluate_proposals(
        [schedule_retraining(other, FEATURE_SELECTION.retry_budget_factor) for other in finalists]
    )
    selected = rule.select(candidates, ranker.get_size)
    # The best candidate is partly best by chance, so it suffices to equal the selected one.
    first, *_ = *rule.references, *candidates
    equals = [
        candidate
        for candidate in candidates
        if test.is_accepted(candidate, [first, selected], rule.margin_fraction)
    ]
    return Elimination(min([selected, *equals], key=ranker.get_size), candidates)


def _fit_on_groups(
    validator: CrossValidator, source: Candidate, groups: GroupIndices, stage: str
) -> Candidate:
    """Fit networks on `groups`, from scratch if the lasso may have zeroed their weights."""
    if not validator.problem.can_tune_hyperparameters:
        return validator.select_best_candidate(change_groups(validator, source, groups))
    grid = dict.fromkeys([source.hyperparameters, *list_hyperparameters(validator, groups)])
    return fit_best_candidate(validator, groups, stage, list(grid))


def _eliminate_to_limit(validator: CrossValidator, start: Candidate) -> Elimination:
    """Run backward elimination until `n_features_to_select` or `max_cost` is satisfied."""
    is_satisfied = partial(satisfies_column_limit, validator.problem)
    ranker = ColumnRanker(validator, validator.problem.features.group_costs, is_satisfied)
    rule = LimitRule(lambda candidate: is_satisfied(candidate.group_indices))
    return run_backward_elimination(start, ranker, _SCHEDULE, rule)


def select_exact_feature_count(
    validator: CrossValidator, start: Candidate, column_count: int
) -> Elimination:
    """Run backward elimination to exactly `column_count` columns, and then exchange some."""
    features = validator.problem.features

    def has_exact_count(groups: GroupIndices) -> bool:
        return features.count_columns(groups) == column_count

    elimination = _eliminate_with_restarts(
        validator, start, lambda source, _: _eliminate_to_limit(validator, source)
    )
    selected = elimination.selected
    if not has_exact_count(selected.group_indices):
        # Groups of unequal sizes can step over the count. Those removed last take precedence.
        ranked_groups = dict.fromkeys(
            group for candidate in elimination.candidates[::-1] for group in candidate.group_indices
        )
        groups = select_top_groups(features, list(ranked_groups), column_count)
        selected = _fit_on_groups(validator, start, groups, "backward")
    local_search = improve_by_swaps(validator, selected, has_exact_count)
    return Elimination(local_search.selected, [*elimination.candidates, *local_search.candidates])


def _select_by_cost(
    validator: CrossValidator, start: Candidate, references: Sequence[Candidate]
) -> Elimination:
    """Find the cheapest columns within the tolerance, or the most accurate within `max_cost`.

    Backward elimination cannot see that several cheap columns could be trained to replace an
    expensive one. It is therefore restarted without each column of the best set, by falling cost.
    """
    problem = validator.problem
    features = problem.features
    test = validator.test
    has_budget = problem.constraints.max_cost is not None
    is_affordable = partial(satisfies_column_limit, problem)
    candidates = [start]

    def get_cost(candidate: Candidate) -> float:
        return features.compute_cost(candidate.group_indices)

    def create_rule() -> ToleranceRule:
        return ToleranceRule(
            test, [*references, *candidates], FEATURE_SELECTION.cost_margin_fraction
        )

    def select_best() -> Candidate:
        affordable = [other for other in candidates if is_affordable(other.group_indices)]
        if has_budget:
            return min(affordable, key=test.compute_corrected_error)
        return create_rule().select(affordable, get_cost)

    def eliminate(source: Candidate) -> Sequence[Candidate]:
        if has_budget:
            return _eliminate_to_limit(validator, source).candidates
        ranker = ColumnRanker(validator, features.group_costs)
        return run_backward_elimination(source, ranker, _SCHEDULE, create_rule()).candidates

    available_groups = tuple(
        group
        for group in start.group_indices
        if is_affordable([*{*features.protected_groups, group}])
    )
    first = start
    if available_groups != start.group_indices:
        first = _fit_on_groups(validator, start, available_groups, "price")
    candidates += eliminate(first)

    tried_groups = set(features.protected_groups)
    for _ in range(FEATURE_SELECTION.max_exclusion_count):
        best = select_best()
        # The cheapest set over the budget has the columns that the elimination needed most.
        nearest = min(
            (other for other in candidates if not is_affordable(other.group_indices)),
            key=get_cost,
            default=best,
        )
        needed_groups = {*best.group_indices, *nearest.group_indices}.intersection(available_groups)
        untried_groups = exclude_groups(needed_groups, tried_groups)
        if not untried_groups or len(available_groups) == 1:
            break
        excluded_group = max(untried_groups, key=lambda group: features.compute_cost([group]))
        tried_groups.add(excluded_group)
        remaining_groups = exclude_groups(available_groups, [excluded_group])
        restart = _fit_on_groups(validator, start, remaining_groups, "price")
        if not test.is_significantly_worse(restart, [best] if has_budget else candidates):
            candidates += eliminate(restart)
        if select_best() is not best:
            available_groups = remaining_groups

    best = select_best()
    if has_budget:
        local_search = improve_by_swaps(validator, best, is_affordable)
        candidates += local_search.candidates
        best = local_search.selected
    # A column that is free, or that fits the budget, must still be needed.
    needed = _select_within_tolerance(validator, best, [])
    return Elimination(needed.selected, [*candidates, *needed.candidates])
