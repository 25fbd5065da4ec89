"""The unpruned network: a search of hyperparameters, and then growth while the error falls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlprune.pruning import Moments
from mlprune.pruning.search._candidates import (
    Candidate,
    Hyperparameters,
    Proposal,
    rank_for_pruning,
)
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._error_goal import train_to_error_goal
from mlprune.pruning.search._problem import GroupIndices, SearchProblem
from mlprune.pruning.search._progress import report_stage
from mlprune.pruning.search._proposals import create_untrained_proposal
from mlprune.pruning.search._solver_settings import get_default_hyperparameters
from mlprune.training import (
    MAX_WHITENING_ROWS,
    MIN_CAPACITY_GAIN,
    Capacity,
    Whitening,
    can_whiten,
    choose_sample_count,
    grow_capacity,
    list_capacities,
)

_SMALL_WIDTHS = (32, 16)
_WIDTHS = (64, 32)


@dataclass(frozen=True)
class BaselineConfig:
    """The hyperparameters among which the search chooses, and the limits of that choice."""

    # Tables with little noise prefer these, and only these may grow.
    flexible_grid: tuple[Hyperparameters, ...] = (
        Hyperparameters("muon", _WIDTHS, "silu", function_count=2, decay_factor=2.5),
        Hyperparameters("muon", _WIDTHS, function_count=2, decay_factor=12, lasso=0.06),
    )
    # Tables of weak or sparse effects prefer these.
    regularized_grid: tuple[Hyperparameters, ...] = (
        Hyperparameters("adam", _SMALL_WIDTHS, function_count=2, decay_factor=10, lasso=0.17),
        Hyperparameters(
            "adam", _SMALL_WIDTHS, function_count=2, length_factor=0.7, decay_factor=5, lasso=0.4
        ),
        Hyperparameters("adam", _SMALL_WIDTHS, decay_factor=2.5, lasso=0.4),
        Hyperparameters("adam", _SMALL_WIDTHS, decay_factor=250),
    )
    # For nearly collinear inputs. Weight decay erodes their differences, so it must be light.
    whitened_flexible_grid: tuple[Hyperparameters, ...] = (
        Hyperparameters("muon", _WIDTHS, "silu", decay_factor=0.15, whiten=True),
    )
    whitened_regularized_grid: tuple[Hyperparameters, ...] = (
        Hyperparameters("adam", _SMALL_WIDTHS, decay_factor=3.6, whiten=True),
    )
    # The papers' procedures use one architecture, and no penalty that would affect their rankings.
    paper_grid: tuple[Hyperparameters, ...] = tuple(
        Hyperparameters(length_factor=2, decay_factor=factor, stops_early=True)
        for factor in (0.5, 2.5, 10)
    )
    max_screening_samples: int = 400_000
    max_growth_error_ratio: float = 1.02  # of a flexible entry over the best, for it to grow
    grown_function_count: int = 3
    # Under `max_parameters`, a network this many times larger has nothing more to teach.
    max_budget_multiple: int = 8
    cheap_parameter_count: int = 20_000  # Up to this size, it grows regardless.


BASELINE = BaselineConfig()


@dataclass(frozen=True)
class Baseline:
    """The unpruned candidate, and the hyperparameters that were tried, best first."""

    candidate: Candidate
    ranked_hyperparameters: Sequence[Hyperparameters]


def fit_baseline(validator: CrossValidator) -> Baseline:
    """Validate the pretrained network, or train one on all the columns."""
    problem = validator.problem
    features = problem.features
    hyperparameters = get_default_hyperparameters(problem)
    proposal = Proposal(
        group_indices=features.all_groups,
        input_indices=features.get_inputs(features.all_groups),
        networks=[problem.initial_network] * len(validator.folds),
        stage="start",
        hyperparameters=hyperparameters,
    )
    if problem.is_pretrained:
        return Baseline(validator.select_best_candidate(proposal), [hyperparameters])
    if problem.constraints.error_goal is not None:
        return Baseline(train_to_error_goal(validator, proposal), [hyperparameters])
    return fit_from_scratch(validator)


def fit_from_scratch(validator: CrossValidator) -> Baseline:
    """Choose the hyperparameters and the capacity on a few folds, and train on all of them."""
    problem = validator.problem
    groups = problem.features.all_groups
    grid = list_hyperparameters(validator, groups)
    first_proposal = create_untrained_proposal(problem, groups, "start", grid[0])
    report_stage(validator, "Choosing hyperparameters", first_proposal)
    ranked = _screen_hyperparameters(validator, groups, "start", grid)
    best = ranked[0]
    if problem.can_tune_hyperparameters and problem.constraints.method == "auto":
        flexible_grid = [
            _apply_settings(problem, entry)
            for entry in (*BASELINE.flexible_grid, *BASELINE.whitened_flexible_grid)
        ]
        flexible = next((other for other in ranked if other.hyperparameters in flexible_grid), None)
        if flexible is not None and flexible.error <= BASELINE.max_growth_error_ratio * best.error:
            best = _grow(validator, best, flexible.hyperparameters)
    ranked_hyperparameters = [
        best.hyperparameters,
        *(other.hyperparameters for other in ranked[1:]),
    ]
    return Baseline(_train_on_all_folds(validator, best), ranked_hyperparameters)


def fit_best_candidate(
    validator: CrossValidator, groups: GroupIndices, stage: str, grid: Sequence[Hyperparameters]
) -> Candidate:
    """Train new networks on `groups`, with the hyperparameters that suit those best."""
    best, *_ = _screen_hyperparameters(validator, groups, stage, grid)
    return _train_on_all_folds(validator, best)


def list_hyperparameters(validator: CrossValidator, groups: GroupIndices) -> list[Hyperparameters]:
    """Return the grid for `groups`, restricted to what the user's settings leave open."""
    problem = validator.problem
    if not problem.can_tune_hyperparameters:
        return [get_default_hyperparameters(problem)]
    is_default_search = problem.constraints.method == "auto"
    grid = BASELINE.regularized_grid if is_default_search else BASELINE.paper_grid
    # With more inputs than rows, a flexible network learns only noise.
    is_wide = len(problem.features.get_inputs(groups)) > problem.training_row_count
    if is_default_search and not is_wide:
        grid = BASELINE.flexible_grid + grid
    if _has_collinear_inputs(validator, groups):
        grid += BASELINE.whitened_flexible_grid + BASELINE.whitened_regularized_grid
    return list(dict.fromkeys(_apply_settings(problem, entry) for entry in grid))


def _apply_settings(problem: SearchProblem, hyperparameters: Hyperparameters) -> Hyperparameters:
    settings = problem.settings
    if not settings.can_change_widths:
        hyperparameters = replace(hyperparameters, widths=None)
    # SiLU is not monotonic.
    if not settings.can_change_activation or problem.features.input_directions is not None:
        hyperparameters = replace(hyperparameters, activation=None)
    if problem.features.knot_positions is None:
        hyperparameters = replace(hyperparameters, function_count=0)
    if settings.solver_config.solver != "auto":
        hyperparameters = replace(hyperparameters, solver=settings.solver_config.solver)
    return hyperparameters


def _has_collinear_inputs(validator: CrossValidator, groups: GroupIndices) -> bool:
    problem = validator.problem
    input_indices = problem.features.get_inputs(groups)
    # Whitening mixes the inputs, so it cannot precede their functions or their constraints.
    has_functions = problem.initial_network.knot_positions is not None
    if has_functions or problem.features.input_directions is not None:
        return False
    if not can_whiten(len(input_indices), problem.training_row_count):
        return False
    sample = validator.get_training_rows(0, input_indices).load_sample(MAX_WHITENING_ROWS)
    whitening = Whitening.from_covariance(Moments.from_inputs(sample.inputs).covariance)
    has_levels = np.bincount(problem.features.column_indices[input_indices]).max() > 2
    return whitening.has_near_collinear_inputs(bool(has_levels))


def _screen_hyperparameters(
    validator: CrossValidator, groups: GroupIndices, stage: str, grid: Sequence[Hyperparameters]
) -> list[Candidate]:
    """Train with each entry of `grid` on the screening folds, and sort the results by error."""
    screening_validator = validator.screening_validator
    problem = screening_validator.problem
    sample_count = choose_sample_count(problem.training_row_count)
    budget = min(1, BASELINE.max_screening_samples / sample_count)
    proposals = [create_untrained_proposal(problem, groups, stage, entry, budget) for entry in grid]
    return sorted(screening_validator.evaluate_proposals(proposals), key=rank_for_pruning)


def _train_on_all_folds(validator: CrossValidator, screened: Candidate) -> Candidate:
    """Complete a candidate of the screening folds, and reuse its networks if they are final."""
    proposal = create_untrained_proposal(
        validator.problem, screened.group_indices, screened.stage, screened.hyperparameters
    )
    networks = list(screened.networks) if screened.training_budget == 1 else []
    jobs = [validator.create_job(proposal, fold) for fold in validator.folds[len(networks) :]]
    networks += [network for network, _ in validator.executor.run_jobs(jobs)]
    return validator.select_best_candidate(replace(proposal, networks=networks, training_budget=0))


def _grow(
    validator: CrossValidator, screened: Candidate, hyperparameters: Hyperparameters
) -> Candidate:
    """Train wider, deeper and longer on the screening folds, while that improves on `screened`."""
    screening_validator = validator.screening_validator
    problem = screening_validator.problem
    if screened.training_budget < 1:
        screened = _train_on_all_folds(screening_validator, screened)
    if hyperparameters.function_count:
        hyperparameters = replace(hyperparameters, function_count=BASELINE.grown_function_count)

    def propose(capacity: Capacity) -> Proposal:
        grown = replace(
            hyperparameters, widths=capacity.widths, length_factor=capacity.length_factor
        )
        return create_untrained_proposal(
            problem, screened.group_indices, "start", _apply_settings(problem, grown)
        )

    def train(capacity: Capacity) -> Candidate:
        proposal = propose(capacity)
        report_stage(validator, "Growing the network", proposal)
        return screening_validator.select_best_candidate(proposal)

    def is_improvement(larger: Candidate, smaller: Candidate) -> bool:
        test = screening_validator.test
        difference = test.compute_loss_difference(larger, smaller)
        min_gain = MIN_CAPACITY_GAIN * test.compute_error_scale(smaller.error)
        return difference.upper_bound < 0 and -difference.estimate > min_gain

    network = screened.networks[0]
    _, *capacities = list_capacities(
        problem.training_row_count, network.n_inputs, network.n_outputs, len(validator.folds)
    )
    max_parameters = problem.constraints.max_parameters
    if max_parameters is not None:
        capacities = [
            capacity
            for capacity in capacities
            if propose(capacity).networks[0].n_parameters
            <= max(BASELINE.max_budget_multiple * max_parameters, BASELINE.cheap_parameter_count)
        ]
    return grow_capacity(screened, capacities, train, is_improvement)
