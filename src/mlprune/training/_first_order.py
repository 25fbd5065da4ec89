"""Mini-batch solvers: Adam (Kingma and Ba, 2015), Muon, and gradient descent with momentum."""

import math
from collections.abc import Iterator

import numpy as np

from mlprune import _kernels
from mlprune.training._monitor import TrainingMonitor
from mlprune.training._solver_config import SolverConfig
from mlprune.training._subsets import ArraySubset

_MAX_WARMUP_STEPS = 20


def create_backprop(
    monitor: TrainingMonitor, batch_size: int, seed: int, rows: ArraySubset | None = None
) -> _kernels.BackpropTrainer:
    """Create the backpropagation kernel for the layers of `monitor`, by default on its arrays."""
    if rows is None:
        rows = ArraySubset.from_arrays(monitor.arrays)
    return _kernels.BackpropTrainer(
        monitor.layers, rows, rows.arrays.loss.kernel, batch_size, seed, monitor.thread_budget
    )


def compute_learning_rates(
    config: SolverConfig, start_step: int, stop_step: int, step_count: int
) -> np.ndarray:
    """Compute the learning rates of `range(start_step, stop_step)` in a run of `step_count` steps.

    The cosine schedule is a linear warm-up times cosine annealing (Loshchilov and Hutter, 2017).
    """
    if config.schedule == "constant":
        return np.full(stop_step - start_step, float(config.learning_rate))
    steps = np.arange(start_step, stop_step)
    warmup_step_count = min(_MAX_WARMUP_STEPS, 1 + step_count // 4)
    warmup_factors = np.minimum(1, (steps + 1) / warmup_step_count)
    annealing_factors = 0.5 + 0.5 * np.cos(steps * (np.pi / step_count))
    return config.learning_rate * warmup_factors * annealing_factors


def run_gradient_descent(
    monitor: TrainingMonitor, blocks: Iterator[ArraySubset], row_count: int, seed: int
) -> None:
    """Train the layers of `monitor` in place with the configured mini-batch solver.

    `blocks` comes from `ArraySubset.iter_blocks`, and an epoch has `row_count` rows.
    """
    config = monitor.config
    block = next(blocks)
    backprop = create_backprop(monitor, config.batch_size, seed, block)
    # OpenMP destroys and recreates threads whenever a parallel region has fewer than the last.
    monitor.max_thread_count = backprop.thread_team.size
    backprop.l2 = config.l2
    backprop.decay = config.weight_decay
    backprop.beta1 = config.beta_1
    backprop.beta2 = config.beta_2
    backprop.momentum = config.momentum
    backprop.nesterov = config.nesterovs_momentum
    backprop.epsilon = config.epsilon
    backprop.shuffle = config.shuffle
    if config.group_lasso is not None:
        backprop.set_group_lasso(*config.group_lasso)
    if monitor.bounds is not None:
        backprop.set_bounds(*monitor.bounds)
    backprop.knot_rate_factor = config.knot_rate_factor
    backprop.knot_decay = config.knot_decay
    backprop.orthogonalization_step_count = config.orthogonalization_step_count
    step_functions = {"adam": backprop.run_adam, "muon": backprop.run_muon, "sgd": backprop.run_sgd}
    run_steps = step_functions[config.solver]

    steps_per_epoch = math.ceil(row_count / config.batch_size)
    step_count = max(1, round(config.max_iter * steps_per_epoch))
    steps_per_check = steps_per_epoch
    if config.check_count:
        steps_per_check = math.ceil(step_count / config.check_count)
    # The step before which the next block is loaded.
    block_stop_step = math.ceil(len(block) / config.batch_size)
    if len(block) == row_count:
        block_stop_step = step_count
    for start_step in range(0, step_count, steps_per_check):
        stop_step = min(start_step + steps_per_check, step_count)
        total_loss = 0.0
        step = start_step
        while step < stop_step:
            if step == block_stop_step:
                block = next(blocks)
                backprop.set_rows(block)
                block_stop_step += math.ceil(len(block) / config.batch_size)
            next_step = min(stop_step, block_stop_step)
            total_loss += run_steps(compute_learning_rates(config, step, next_step, step_count))
            step = next_step
        mean_loss = total_loss * steps_per_epoch / ((stop_step - start_step) * row_count)
        if monitor.should_stop(stop_step / steps_per_epoch, mean_loss):
            return
