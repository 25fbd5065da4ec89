"""Training to an error goal, where a miss is more often a local minimum than a lack of capacity."""

from dataclasses import dataclass, replace

import numpy as np

from mlprune.pruning.search._candidates import Candidate, Hyperparameters, Proposal, get_error
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._proposals import create_untrained_proposal
from mlprune.pruning.search._solver_settings import LEVENBERG_MARQUARDT, adapt_solver


@dataclass(frozen=True)
class ErrorGoalConfig:
    """The numbers that steer training to an error goal."""

    training_budget: float = 25
    retraining_budget: float = 12
    # Units that start nearly linear can stall far from the goal, where steeper ones may not.
    restart_weight_factor: float = 4
    restart_count: int = 4
    restart_budget: float = 3
    tanh_width_range: tuple[int, int] = (4, 24)


ERROR_GOAL = ErrorGoalConfig()


def train_to_error_goal(validator: CrossValidator, proposal: Proposal) -> Candidate:
    """Train an untrained network, and train it again from steeper weights if it misses the goal."""
    (network,) = proposal.networks
    candidate = _continue_training(validator, proposal, ERROR_GOAL.training_budget)
    if validator.test.has_reached_error_goal(candidate):
        return candidate
    steep_weights = ERROR_GOAL.restart_weight_factor * network.weights[0]
    steep = replace(
        proposal, networks=[network.replace(weights=[steep_weights, *network.weights[1:]])]
    )
    return min(
        candidate, _continue_training(validator, steep, ERROR_GOAL.training_budget), key=get_error
    )


def fit_tanh_network(validator: CrossValidator, source: Candidate) -> Candidate:
    """Fit one layer of tanh units, which can reach a goal with far fewer units than ReLU layers."""
    problem = validator.problem
    parameters_per_unit = len(source.input_indices) + 1 + problem.initial_network.n_outputs
    width = np.clip(
        LEVENBERG_MARQUARDT.max_parameters // parameters_per_unit - 1, *ERROR_GOAL.tanh_width_range
    )
    hyperparameters = Hyperparameters(widths=(int(width),), activation="tanh", stops_early=True)
    proposal = create_untrained_proposal(problem, source.group_indices, "units", hyperparameters)
    warm_start = validator.select_best_candidate(proposal)
    return _continue_training(validator, warm_start, ERROR_GOAL.retraining_budget)


def restart_from_scratch(validator: CrossValidator, pruned: Candidate) -> Candidate:
    """Return the better of `pruned`, which misses the goal, and new networks of its shape."""
    hyperparameters = replace(pruned.hyperparameters, widths=pruned.widths)
    proposals = [
        create_untrained_proposal(
            validator.problem,
            pruned.group_indices,
            "units",
            hyperparameters,
            ERROR_GOAL.restart_budget,
            draw,
        )
        for draw in range(ERROR_GOAL.restart_count)
    ]
    restart = validator.select_best_candidate(*proposals)
    return min(
        pruned, _continue_training(validator, restart, ERROR_GOAL.training_budget), key=get_error
    )


def _continue_training(validator: CrossValidator, proposal: Proposal, budget: float) -> Candidate:
    hyperparameters = adapt_solver(
        validator.problem, proposal.hyperparameters, proposal.networks[0]
    )
    return validator.select_best_candidate(
        replace(proposal, hyperparameters=hyperparameters, training_budget=budget)
    )
