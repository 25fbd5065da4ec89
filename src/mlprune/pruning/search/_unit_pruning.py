"""Pruning of hidden units, and of the inputs and knots that the kept columns do not need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlprune.network import Network
from mlprune.pruning import UnitRanking, compensate_network
from mlprune.pruning.search._candidates import Candidate, Proposal, get_error
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._elimination import (
    Elimination,
    LimitRule,
    Schedule,
    ToleranceRule,
    run_backward_elimination,
)
from mlprune.pruning.search._error_goal import ERROR_GOAL, restart_from_scratch
from mlprune.pruning.search._input_statistics import JACOBIAN_ROW_COUNT, compute_input_statistics
from mlprune.pruning.search._knot_ranking import keep_knots
from mlprune.pruning.search._limits import validate_parameter_count
from mlprune.pruning.search._pruning_plan import PruningPlan
from mlprune.pruning.search._solver_settings import adapt_solver


@dataclass(frozen=True)
class UnitPruningConfig:
    """The numbers that steer the pruning of hidden units."""

    kept_fraction: float = 0.5  # of the parameters, at each step
    resolution: float = 0.25
    resolution_without_training: float = 0.005
    # A step trains for this budget if the network has `reference_size` parameters. Smaller networks
    # learn more slowly and cost less, so the budget varies with the inverse root of the size.
    training_budget: float = 0.7
    reference_size: int = 5000
    budget_factor_range: tuple[float, float] = (0.35, 2.5)
    final_training_budget: float = 3  # for the network that meets an exact size or a budget
    min_rows_per_unit: int = 3  # for the covariance of a layer
    # Without training, the compensation and the choice of units are all that there is.
    row_count_without_training: int = 20_000
    perturbation_work: float = 3e6
    max_perturbation_count: int = 200


UNIT_PRUNING = UnitPruningConfig()


def prune_units(
    validator: CrossValidator,
    start: Candidate,
    references: Sequence[Candidate] = (),
    margin_fraction: float = 1.0,
) -> Elimination:
    """Prune `start` to an exact size or a budget, or else as far as the tolerance allows."""
    constraints = validator.problem.constraints
    ranker = UnitRanker(validator)
    resolution = UNIT_PRUNING.resolution
    kept_fraction = UNIT_PRUNING.kept_fraction
    if not constraints.retrain or constraints.error_goal is not None:
        resolution = UNIT_PRUNING.resolution_without_training
    if not constraints.retrain and constraints.limits_units:
        kept_fraction = 0
    schedule = Schedule(lambda _: kept_fraction, resolution)
    if not constraints.limits_units:
        rule = ToleranceRule(validator.test, references, margin_fraction)
        return run_backward_elimination(start, ranker, schedule, rule)

    def is_satisfied(candidate: Candidate) -> bool:
        if constraints.max_parameters is None:
            return candidate.widths == constraints.unit_counts
        return candidate.parameter_count <= constraints.max_parameters

    elimination = run_backward_elimination(start, ranker, schedule, LimitRule(is_satisfied))
    selected = elimination.selected
    if constraints.max_parameters is not None:
        validate_parameter_count(selected.parameter_count, constraints.max_parameters)
    if selected is start or not constraints.retrain or constraints.error_goal is not None:
        return elimination
    longer = validator.select_best_candidate(
        replace(selected, training_budget=UNIT_PRUNING.final_training_budget)
    )
    return Elimination(min(selected, longer, key=get_error), [*elimination.candidates, longer])


class UnitRanker:
    """Removes hidden units, inputs and knots. Every fold gets the sizes of the first one."""

    def __init__(self, validator: CrossValidator) -> None:
        self._validator = validator
        self._problem = validator.problem
        # The last ranking of each fold and layer, since several steps may start from one network.
        self._rankings: dict[tuple[int, int], UnitRanking] = {}

    def get_size(self, candidate: Candidate) -> int:
        """Return the number of parameters in `candidate`."""
        return candidate.parameter_count

    def prune(self, source: Candidate, max_size: float) -> Candidate | None:
        """Remove parts down to `max_size` parameters, but not below `max_parameters`."""
        validator = self._validator
        problem = self._problem
        statistics = compute_input_statistics(validator, source)
        rankings = validator.thread_pool.map(
            lambda layer: self._rank_units(0, source.networks[0], source.input_indices, layer),
            range(1, 1 + len(source.widths)),
        )
        plan = PruningPlan(problem, source, statistics[0], rankings)
        if not plan.remove_parts(max(max_size, problem.constraints.max_parameters or 0)):
            return None
        kept_nodes = np.flatnonzero(plan.input_mask)
        input_indices = source.input_indices[kept_nodes]

        def prune_fold(fold: int) -> Network:
            network = statistics[fold].keep_nodes(kept_nodes)
            max_knot_count = network.knot_counts.max(initial=0)
            network = keep_knots(network, plan.knot_mask[kept_nodes, :max_knot_count])
            for layer, width in enumerate(plan.widths, 1):
                network = self._keep_units(fold, network, input_indices, layer, width)
            return network

        networks = validator.thread_pool.map(prune_fold, validator.folds)
        size_factor = np.sqrt(UNIT_PRUNING.reference_size / plan.parameter_count)
        budget: float = UNIT_PRUNING.training_budget * np.clip(
            size_factor, *UNIT_PRUNING.budget_factor_range
        )
        if problem.constraints.error_goal is not None:
            budget = ERROR_GOAL.retraining_budget
        proposal = Proposal(
            group_indices=problem.features.find_groups(input_indices),
            input_indices=input_indices,
            networks=networks,
            stage="units",
            hyperparameters=adapt_solver(problem, source.hyperparameters, networks[0]),
            training_budget=float(budget),
        )
        # Training adds noise of its own, so a harmless removal may show best without it.
        pruned = validator.select_best_candidate(proposal, replace(proposal, training_budget=0))
        has_reached_goal = validator.test.has_reached_error_goal
        can_restart = pruned.hyperparameters.solver == "lm" and problem.constraints.retrain
        if can_restart and has_reached_goal(source) and not has_reached_goal(pruned):
            return restart_from_scratch(validator, pruned)
        return pruned

    def _rank_units(
        self, fold: int, network: Network, input_indices: np.ndarray, layer: int
    ) -> UnitRanking:
        ranking = self._rankings.pop((fold, layer), None)
        if ranking is None or ranking.network is not network:
            del ranking  # Its matrices are large.
            row_count = max(
                JACOBIAN_ROW_COUNT // len(self._validator.folds),
                UNIT_PRUNING.min_rows_per_unit * network.layer_sizes[layer],
                0 if self._problem.constraints.retrain else UNIT_PRUNING.row_count_without_training,
            )
            sample = self._validator.get_training_rows(fold, input_indices).load_sample(row_count)
            n_jobs = self._validator.thread_pool.n_jobs
            ranking = UnitRanking(network, sample.inputs, layer, sample.loss, n_jobs)
        self._rankings[fold, layer] = ranking
        return ranking

    def _keep_units(
        self, fold: int, network: Network, input_indices: np.ndarray, layer: int, width: int
    ) -> Network:
        """Return `network` with the `width` most salient units of `layer`, and compensation."""
        constraints = self._problem.constraints
        if width == network.layer_sizes[layer]:
            return network
        ranking = self._rank_units(fold, network, input_indices, layer)
        if constraints.retrain:
            kept_units = ranking.select_units(width)
        else:
            perturbation_count = 0
            if constraints.unit_counts is not None:
                affordable_count = int(UNIT_PRUNING.perturbation_work / ranking.width**2)
                perturbation_count = min(UNIT_PRUNING.max_perturbation_count, affordable_count)
            kept_units = ranking.search_units(width, perturbation_count)
        return compensate_network(network, layer, kept_units, ranking.moments)
