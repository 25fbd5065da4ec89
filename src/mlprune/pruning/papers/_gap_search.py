"""`method="gap"`: the feature selection of Zurada, Malinowski and Usui (1997).

It trains a network, ranks the inputs by sensitivity, drops those below the largest gap in the
ranking, and repeats.
"""

from dataclasses import replace

import numpy as np

from mlprune._utils import create_diagnostic
from mlprune.analysis import largest_gap, sensitivity
from mlprune.network import Network
from mlprune.pruning.papers._shared import is_candidate_accepted, to_bipolar_targets
from mlprune.pruning.search import (
    ACCEPTANCE,
    ERROR_GOAL,
    Candidate,
    CrossValidator,
    GroupIndices,
    SearchResult,
    adapt_solver,
    build_solver_config,
    exclude_groups,
    fit_baseline,
    get_default_hyperparameters,
    keep_groups,
    prune_units,
    select_top_groups,
)
from mlprune.training import initialize_network, train_network

_TRAINING_BUDGET = 1.5  # Applies when there is no error goal.
_MAX_TRAINING_ROUNDS = 6
_CONVERGED_ERROR_RATIO = 0.75  # Training has converged if a round leaves more of the error.


def run_gap_search(validator: CrossValidator) -> SearchResult:
    """Run the search. Hidden units are removed only if the constraints specify their number."""
    constraints = validator.problem.constraints
    unpruned = fit_baseline(validator).candidate
    if not validator.problem.is_pretrained:
        unpruned = _train_to_convergence(validator, unpruned)
    if constraints.feature_count is None:
        result = _eliminate_below_gaps(validator, unpruned)
    else:
        result = _eliminate_to_column_count(validator, unpruned, constraints.feature_count)
    if constraints.unit_counts is None:
        return result
    pruning = prune_units(validator, result.selected)
    candidates = [*result.traces[0].candidates, *pruning.candidates]
    return SearchResult.from_candidates(validator, candidates, pruning.selected, result.diagnostics)


def _eliminate_below_gaps(validator: CrossValidator, current: Candidate) -> SearchResult:
    """Drop the groups below the largest gap, until there is none or a candidate is rejected.

    A protected group that falls below a gap is kept, but is excluded from later rankings.
    """
    features = validator.problem.features
    candidates = [current]
    ranked_groups = list(current.group_indices)
    while True:
        importances = _compute_group_importances(validator, current)
        gap = largest_gap([importances[group] for group in ranked_groups])
        ranked_groups = [ranked_groups[index] for index in gap.keep]
        kept_groups = tuple(sorted({*ranked_groups, *features.protected_groups}))
        if kept_groups == current.group_indices:
            return SearchResult.from_candidates(validator, candidates, current)
        candidates.append(_retrain_on_groups(validator, current, kept_groups))
        if not is_candidate_accepted(validator, candidates[-1], candidates):
            column_count = features.count_columns(kept_groups)
            diagnostic = create_diagnostic("gap_cut_reverted", column_count=column_count)
            return SearchResult.from_candidates(validator, candidates, current, [diagnostic])
        current = candidates[-1]


def _eliminate_to_column_count(
    validator: CrossValidator, current: Candidate, column_count: int
) -> SearchResult:
    """Drop the less important half of the surplus groups, until `column_count` columns remain."""
    features = validator.problem.features
    candidates = [current]
    while features.count_columns(current.group_indices) != column_count:
        importances = _compute_group_importances(validator, current)
        removable_groups = features.list_removable_groups(current.group_indices)
        ranked_groups = sorted(removable_groups, key=lambda group: -importances[group])
        top_groups = set(select_top_groups(features, ranked_groups, column_count))
        surplus_groups = [group for group in ranked_groups if group not in top_groups]
        dropped_groups = surplus_groups[len(surplus_groups) // 2 :]
        kept_groups = exclude_groups(current.group_indices, dropped_groups)
        current = _retrain_on_groups(validator, current, kept_groups)
        candidates.append(current)
    return SearchResult.from_candidates(validator, candidates, current)


def _compute_group_importances(validator: CrossValidator, candidate: Candidate) -> dict[int, float]:
    """Compute the paper's "significance", equation (15), for each feature group of `candidate`.

    It is combined as a root mean square over the folds, and a root sum of squares over the inputs.
    """

    def compute_squared_importances(fold: int) -> np.ndarray:
        arrays = validator.get_training_rows(fold, candidate.input_indices).load()
        network = _build_ranking_network(validator, candidate, fold)
        result = sensitivity(network, arrays.inputs, measures="msa", task="regression", n_jobs=1)
        return result.importance(scale="range") ** 2

    fold_squares = validator.thread_pool.map(compute_squared_importances, validator.folds)
    mean_squares = np.mean(fold_squares, axis=0)
    input_positions = validator.problem.features.locate_groups(
        candidate.group_indices, candidate.input_indices
    )
    return {
        group: float(np.sqrt(mean_squares[positions].sum()))
        for group, positions in zip(candidate.group_indices, input_positions, strict=True)
    }


def _build_ranking_network(validator: CrossValidator, candidate: Candidate, fold: int) -> Network:
    """Return the network whose sensitivities rank the inputs in `fold`.

    A classifier's outputs saturate, so the paper trains an auxiliary network on bipolar targets.
    """
    problem = validator.problem
    network = candidate.networks[fold]
    if problem.arrays.loss.task == "regression" or not problem.constraints.retrain:
        return problem.arrays.loss.to_link_scale(network)

    arrays = to_bipolar_targets(validator.get_training_rows(fold, candidate.input_indices).load())
    rng = validator.problem.create_rng("auxiliary", len(candidate.group_indices), fold)
    auxiliary_network = initialize_network(network.layer_sizes, "tanh", "tanh", rng, network.dtype)
    auxiliary_network = auxiliary_network.replace(activations=[*network.activations[:-1], "tanh"])
    proposal = replace(
        candidate,
        hyperparameters=get_default_hyperparameters(validator.problem),
        training_budget=_TRAINING_BUDGET,
    )
    config = replace(build_solver_config(problem, proposal, len(arrays)), error_goal=None)
    return train_network(auxiliary_network, arrays, config, seed=auxiliary_network.checksum).network


def _retrain_on_groups(
    validator: CrossValidator, source: Candidate, group_indices: GroupIndices
) -> Candidate:
    """Restrict `source` to `group_indices`, and train it to convergence."""
    candidate = _train_one_round(validator, source, group_indices, can_switch_solver=False)
    return _train_to_convergence(validator, candidate)


def _train_to_convergence(validator: CrossValidator, current: Candidate) -> Candidate:
    """Continue training while the error falls substantially.

    An undertrained network is sensitive to every input, which hides the gaps.
    """
    constraints = validator.problem.constraints
    test = validator.test
    if not constraints.retrain:
        return current
    for _ in range(_MAX_TRAINING_ROUNDS):
        is_error_negligible = (
            constraints.error_goal is None and current.error < ACCEPTANCE.error_floor
        )
        if is_error_negligible or test.has_reached_error_goal(current):
            break
        retrained = _train_one_round(
            validator, current, current.group_indices, can_switch_solver=True
        )
        retrained = replace(retrained, stage=current.stage)
        has_converged = retrained.error > _CONVERGED_ERROR_RATIO * current.error
        if has_converged and not test.has_reached_error_goal(retrained):
            # Without validation rows, a small gain is noise fitted through irrelevant inputs.
            if constraints.uses_validation and retrained.error < current.error:
                return retrained
            return current
        current = retrained
    return current


def _train_one_round(
    validator: CrossValidator,
    source: Candidate,
    group_indices: GroupIndices,
    *,
    can_switch_solver: bool,
) -> Candidate:
    """Continue training `source` once, with only the feature groups `group_indices`.

    With `can_switch_solver` or an error goal, the fastest affordable solver is used.
    """
    has_error_goal = validator.problem.constraints.error_goal is not None
    budget = ERROR_GOAL.training_budget if has_error_goal else _TRAINING_BUDGET
    proposal = replace(
        keep_groups(validator, source, group_indices), stage="gap", training_budget=budget
    )
    hyperparameters = source.hyperparameters
    if can_switch_solver or has_error_goal:
        hyperparameters = adapt_solver(validator.problem, hyperparameters, proposal.networks[0])
    if hyperparameters.solver == "lm" and not has_error_goal:
        # This ridge corresponds to a standard normal prior on the weights.
        hyperparameters = replace(hyperparameters, ridge=source.error**2)
    return validator.select_best_candidate(replace(proposal, hyperparameters=hyperparameters))
