"""The solver's settings for one training run. They depend on sizes, and never on the clock."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mlprune.network import Network
from mlprune.pruning.search._candidates import Hyperparameters, Proposal
from mlprune.pruning.search._problem import SearchProblem
from mlprune.training import (
    SolverConfig,
    choose_learning_rate,
    choose_run_batch_size,
    choose_sample_count,
)

# The iterations of each second-order solver that gain about as much as a run of the base length.
_SECOND_ORDER_ITERATIONS = {"lm": 30, "lbfgs": 200}
_SECOND_ORDER_TOLERANCE = 1e-5
_MIN_ITERATIONS_WITHOUT_CHANGE = 8
# The runs are short, so their learning rates are this multiple of a plain estimator's.
_RATE_FACTORS = {"adam": 2, "muon": 2, "sgd": 1}
# Weight decay limits how many steps a weight remembers, which must span a large table's epochs.
_FULL_DECAY_ROW_COUNT = 25_000
_DECAY_EXPONENT = 0.75
_STEPS_PER_VALIDATION = 100
_VALIDATION_COUNT_RANGE = (2, 12)
_WORK_PER_PROGRESS_REPORT = 1e10


@dataclass(frozen=True)
class LevenbergMarquardtConfig:
    """The limits within which Levenberg-Marquardt replaces a mini-batch solver."""

    max_parameters: int = 400
    # A step takes the square of the parameter count for each row and output, in every fold.
    max_step_work: float = 4e8
    error_goal_work_factor: float = 10  # Often no other solver can reach an error goal.


LEVENBERG_MARQUARDT = LevenbergMarquardtConfig()


def build_solver_config(problem: SearchProblem, proposal: Proposal, row_count: int) -> SolverConfig:
    """Return the settings with which a network of `proposal` is trained on `row_count` rows."""
    settings = problem.settings
    hyperparameters = proposal.hyperparameters
    network = proposal.networks[0]
    length = proposal.training_budget * hyperparameters.length_factor * settings.training_budget
    config = replace(
        settings.solver_config,
        solver=hyperparameters.solver,
        l2=settings.solver_config.l2 + hyperparameters.ridge / row_count,
        error_goal=problem.constraints.error_goal,
        input_directions=problem.features.get_directions(proposal.input_indices),
    )
    if config.solver in _SECOND_ORDER_ITERATIONS:
        max_iter = math.ceil(length * _SECOND_ORDER_ITERATIONS[config.solver])
        return replace(
            config,
            max_iter=max_iter,
            n_iter_no_change=max(_MIN_ITERATIONS_WITHOUT_CHANGE, max_iter // 3),
            tol=_SECOND_ORDER_TOLERANCE,
        )

    sample_count = length * choose_sample_count(row_count, network.n_inputs)
    batch_size = min(
        row_count, settings.batch_size or choose_run_batch_size(network, sample_count, row_count)
    )
    learning_rate = settings.learning_rate
    if learning_rate is None:
        learning_rate = _RATE_FACTORS[config.solver] * choose_learning_rate(config.solver, network)
    # After a removal, whitened weights are far from their optimum.
    if proposal.is_warm_start and not hyperparameters.whiten:
        learning_rate *= min(1, proposal.training_budget)

    group_lasso = None
    if hyperparameters.lasso:
        # The mean step on the weights of an irrelevant input has this norm, and the largest of
        # many such norms grows with the root of the logarithm of their number.
        step_norm = math.sqrt(network.layer_sizes[1] * batch_size / row_count)
        max_step_norm = step_norm * math.sqrt(math.log(1 + len(proposal.group_indices)))
        penalties = np.full(network.n_inputs, hyperparameters.lasso * max_step_norm)
        group_lasso = (np.arange(network.n_inputs), penalties)

    decay_scale = min(1, _FULL_DECAY_ROW_COUNT / row_count) ** _DECAY_EXPONENT
    # Muon's steps are as large for noise as for signal, and only decay bounds their sum.
    weight_decay = config.weight_decay * (1 if config.solver == "muon" else decay_scale)
    check_count = sample_count * network.n_parameters / _WORK_PER_PROGRESS_REPORT
    if hyperparameters.stops_early:
        validation_count = sample_count / batch_size / _STEPS_PER_VALIDATION
        check_count = np.clip(validation_count, *_VALIDATION_COUNT_RANGE)
    return replace(
        config,
        max_iter=sample_count / row_count,
        batch_size=batch_size,
        learning_rate=learning_rate * hyperparameters.rate_factor,
        weight_decay=weight_decay * hyperparameters.decay_factor,
        knot_decay=config.knot_decay * decay_scale,
        group_lasso=group_lasso,
        check_count=math.ceil(check_count),
    )


def compute_max_lm_parameters(problem: SearchProblem) -> float:
    """Compute the size of the largest network for which Levenberg-Marquardt is affordable."""
    max_work = LEVENBERG_MARQUARDT.max_step_work
    if problem.constraints.error_goal is not None:
        max_work *= LEVENBERG_MARQUARDT.error_goal_work_factor
    row_count = sum(len(training_rows) for training_rows, _ in problem.splits)
    cell_count = row_count * problem.initial_network.n_outputs
    return min(LEVENBERG_MARQUARDT.max_parameters, math.sqrt(max_work / cell_count))


def get_default_hyperparameters(problem: SearchProblem) -> Hyperparameters:
    """Return the user's solver, or Adam, with early stopping and no further regularization."""
    solver = problem.settings.solver_config.solver
    return Hyperparameters(solver="adam" if solver == "auto" else solver, stops_early=True)


def adapt_solver(
    problem: SearchProblem, hyperparameters: Hyperparameters, network: Network
) -> Hyperparameters:
    """Switch to Levenberg-Marquardt if the user left the solver open, and it suits `network`."""
    is_smooth = problem.arrays.loss.task == "regression" and network.activations[0] == "tanh"
    is_suitable = is_smooth or problem.constraints.error_goal is not None
    is_affordable = hyperparameters.ridge > 0 or network.n_parameters <= compute_max_lm_parameters(
        problem
    )
    if problem.settings.solver_config.solver == "auto" and is_suitable and is_affordable:
        return replace(hyperparameters, solver="lm", length_factor=1, lasso=0, stops_early=True)
    return hyperparameters
