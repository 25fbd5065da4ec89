"""The solver's hyperparameters, and the heuristics that resolve their `auto` values."""

import math
from dataclasses import dataclass

import numpy as np

from mlprune._utils import StoppingOptions, TrainingOptions
from mlprune.network import Network
from mlprune.training._losses import Loss

MINI_BATCH_SOLVERS = ("adam", "muon", "sgd")

_MAX_SECOND_ORDER_PARAMETERS = 600
# A Levenberg-Marquardt step takes parameter_count**2 multiplications for each row and output.
_MAX_LM_MULTIPLICATIONS = 2e9
_MAX_LBFGS_ROWS = 2000

_SECOND_ORDER_MAX_ITER = {"lm": 300, "lbfgs": 2000}
_DEFAULT_EPOCH_COUNT = 100
_EPOCH_COUNT_RANGE = (5, 1000)
_STEP_COUNT_RANGE = (5000, 30_000)

_WIDTH_INDEPENDENT_LEARNING_RATES = {"sgd": 0.02, "muon": 0.02}
_MAX_ADAM_LEARNING_RATE = 0.01
_REFERENCE_LAYER_WIDTH = 64  # Adam's learning rate decreases for wider layers


@dataclass(frozen=True, eq=False)
class SolverConfig:
    """The hyperparameters of one training run.

    Attributes
    ----------
    max_iter : the iteration limit. For a mini-batch solver it counts epochs, and may be fractional.
    l2 : the objective is the mean loss per row plus `l2 / 2` times the sum of squared weights.
    weight_decay : the decoupled weight decay of AdamW (Loshchilov and Hutter, 2019).
    n_iter_no_change : training stops after this many iterations without a lower validation error.
    error_goal : training stops once the training error, in target units, is at most this value.
    validates_error_goal : whether `error_goal` applies to the validation rows instead, if any.
    check_count : the number of evenly spaced validation checks and callback calls of a mini-batch
        solver. By default there is one after each epoch.
    group_lasso : the feature group of each input, and the penalty of each feature group.
    input_directions : the monotonic constraint on each input, -1, 0 or 1. None for no constraints.
    knot_rate_factor, knot_decay : the factor on the learning rate, and the weight decay, for the
        increments of the inputs' piecewise-linear functions.
    orthogonalization_step_count : the number of Newton-Schulz iterations in a step of `muon`.
    """

    solver: str = "adam"
    max_iter: float = 100
    batch_size: int = 128
    learning_rate: float = 0.005
    schedule: str = "cosine"
    l2: float = 0.0
    weight_decay: float = 0.01
    momentum: float = TrainingOptions.momentum
    nesterovs_momentum: bool = TrainingOptions.nesterovs_momentum
    beta_1: float = TrainingOptions.beta_1
    beta_2: float = TrainingOptions.beta_2
    epsilon: float = TrainingOptions.epsilon
    shuffle: bool = TrainingOptions.shuffle
    tol: float = StoppingOptions.tol
    n_iter_no_change: float = math.inf
    error_goal: float | None = None
    validates_error_goal: bool = False
    check_count: int | None = None
    knot_rate_factor: float = 0.7
    knot_decay: float = 0.3
    orthogonalization_step_count: int = 4
    group_lasso: tuple[np.ndarray, np.ndarray] | None = None
    input_directions: np.ndarray | None = None


def choose_batch_size(row_count: int) -> int:
    """Choose the batch size. Small datasets get small batches, and thus more steps per epoch."""
    if row_count > 100_000:
        return 256
    if row_count > 3000:
        return 128
    if row_count > 400:
        return 64
    return 32


def choose_max_iter(solver: str, row_count: int, batch_size: int) -> int:
    """Choose the iteration limit of `solver`.

    Mini-batch solvers get 100 epochs. That is increased, to at most 1,000, to reach 5,000 steps, or
    decreased, to at least 5, to stay within 30,000 steps.
    """
    if solver in _SECOND_ORDER_MAX_ITER:
        return _SECOND_ORDER_MAX_ITER[solver]
    steps_per_epoch = math.ceil(row_count / batch_size)
    step_count = np.clip(_DEFAULT_EPOCH_COUNT * steps_per_epoch, *_STEP_COUNT_RANGE)
    return int(np.clip(step_count / steps_per_epoch, *_EPOCH_COUNT_RANGE))


def choose_learning_rate(solver: str, network: Network) -> float:
    """Choose the initial learning rate of `solver` for `network`.

    An Adam step changes each weight by about the learning rate, so wider layers need a lower one.
    """
    if solver in _WIDTH_INDEPENDENT_LEARNING_RATES:
        return _WIDTH_INDEPENDENT_LEARNING_RATES[solver]
    max_width = max(network.layer_sizes[1:])
    return _MAX_ADAM_LEARNING_RATE * min(1.0, math.sqrt(_REFERENCE_LAYER_WIDTH / max_width))


def choose_solver(network: Network, loss: Loss, row_count: int) -> str:
    """Choose the solver for training `network` on `row_count` rows.

    Small problems get a second-order solver, which is then cheap and far more accurate than Adam.
    """
    if network.n_parameters > _MAX_SECOND_ORDER_PARAMETERS or not loss.is_smooth:
        return "adam"
    if loss.task == "regression":
        multiplication_count = row_count * network.n_outputs * network.n_parameters**2
        return "lm" if multiplication_count <= _MAX_LM_MULTIPLICATIONS else "adam"
    return "lbfgs" if row_count <= _MAX_LBFGS_ROWS else "adam"
