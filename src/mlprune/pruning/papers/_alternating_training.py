"""The training algorithm of Abid, Fnaiech and Najim (2002), section 2.

Gradient descent on the hidden layers alternates with a least-squares solution for the output layer.
Hidden units are removed when the singular values of their activations show them to be redundant.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlprune import _kernels
from mlprune._utils import check_choice, check_number, limit_blas_threads
from mlprune.analysis import hidden_rank
from mlprune.data import TableLike, take_spaced_rows
from mlprune.interop import ModelLike, as_model, verify_import
from mlprune.network import Activation, Network
from mlprune.preparation import build_training_arrays
from mlprune.pruning import Moments, compensate_network
from mlprune.training import (
    SolverConfig,
    TrainingArrays,
    TrainingMonitor,
    compute_learning_rates,
    create_backprop,
)

# A singular value below this fraction of the largest does not count toward a layer's rank.
DEFAULT_RANK_THRESHOLD = 3e-3
# The least-squares solution is truncated at this relative singular value. Weaker directions would
# need output weights so large that any gradient step on the hidden layers would destroy the fit.
_LEAST_SQUARES_CUTOFF = 1e-3
_MAX_LEAST_SQUARES_ROW_COUNT = 10_000
_MIN_STEPS_PER_SOLVE = 5
_SOLVES_PER_RANK_CHECK = 10
# Targets are clipped to this fraction of a sigmoid's range, at whose ends the inverse is infinite.
_SATURATION_LIMIT = 0.99


def _invert_tanh(values: np.ndarray) -> np.ndarray:
    """Compute the inverse of tanh, clipped to finite values."""
    return np.arctanh(np.clip(values, -_SATURATION_LIMIT, _SATURATION_LIMIT))


def _invert_logistic(values: np.ndarray) -> np.ndarray:
    """Compute the inverse of the logistic function, clipped to finite values."""
    return 2 * _invert_tanh(2 * values - 1)


INVERSE_ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda values: values,
    "tanh": _invert_tanh,
    "logistic": _invert_logistic,
}


@dataclass(frozen=True)
class SVDTrainingResult:
    """Holds the trained network, the number of epochs, and whether the error goal was reached."""

    network: Network
    n_iter: float
    reached_goal: bool


def compute_layer_ranks(network: Network, inputs: np.ndarray, threshold: float) -> tuple[int, ...]:
    """Compute the numerical rank of each hidden layer's activations, with a minimum of 1."""
    layers = hidden_rank(network, inputs, threshold=threshold, n_jobs=1)
    return tuple(max(1, layer.rank) for layer in layers)


def prune_to_widths(network: Network, inputs: np.ndarray, widths: Sequence[int]) -> Network:
    """Keep the most linearly independent units of each hidden layer, and compensate the rest."""
    for layer, width in enumerate(widths, start=1):
        if width < network.layer_sizes[layer]:
            kept_units = hidden_rank(network, inputs, n_jobs=1)[layer - 1].most_independent(width)
            moments = Moments.from_layer(network, inputs, layer)
            network = compensate_network(network, layer, kept_units, moments)
    return network


def solve_output_layer(
    activations: np.ndarray, linear_targets: np.ndarray, cell_weights: np.ndarray | None
) -> np.ndarray:
    """Solve the paper's equation (6), the least-squares problem for the output layer, by SVD.

    `activations` are those of the last hidden layer, and `linear_targets` are the targets after the
    inverse of the output activation. The result has a row for each output, with the bias last.
    """
    if cell_weights is not None and np.ptp(cell_weights, axis=1).any():
        # The outputs weight the rows differently, so each needs a separate solution.
        solutions = [
            solve_output_layer(activations, linear_targets[:, [output]], cell_weights[:, [output]])
            for output in range(linear_targets.shape[1])
        ]
        return np.vstack(solutions)

    if cell_weights is None:
        row_weights = np.ones(len(activations))
    else:
        row_weights = cell_weights[:, 0].astype(np.float64)
    row_weights = row_weights / (row_weights.sum() or 1)
    activation_means = row_weights @ activations
    target_means = row_weights @ linear_targets
    row_scales = np.sqrt(row_weights)[:, None]
    design = (activations - activation_means) * row_scales
    responses = (linear_targets - target_means) * row_scales
    coefficients, *_ = np.linalg.lstsq(design, responses, rcond=_LEAST_SQUARES_CUTOFF)
    biases = target_means - activation_means @ coefficients
    return np.column_stack([coefficients.T, biases])


def train_alternating(
    network: Network,
    arrays: TrainingArrays,
    config: SolverConfig,
    rank_threshold: float | None,
    *,
    validation_arrays: TrainingArrays | None = None,
) -> SVDTrainingResult:
    """Train by alternating Adam or SGD on the hidden layers with least squares for the outputs.

    Each hidden layer is pruned to its numerical rank at `rank_threshold` as training proceeds. If
    `rank_threshold` is None, no unit is removed.
    """
    sample_rows = take_spaced_rows(np.arange(len(arrays)), _MAX_LEAST_SQUARES_ROW_COUNT)
    sample = arrays.take_rows(sample_rows)
    invert_activation = INVERSE_ACTIVATIONS[network.activations[-1]]
    linear_targets = invert_activation(sample.targets.astype(np.float64))
    steps_per_epoch = math.ceil(len(arrays) / config.batch_size)
    max_step_count = max(1, round(config.max_iter * steps_per_epoch))
    steps_per_solve = max(_MIN_STEPS_PER_SOLVE, len(sample) // config.batch_size)
    output_layer = len(network.weights) - 1
    step_count = 0

    def compute_required_widths(network: Network) -> tuple[int, ...]:
        if rank_threshold is None:
            return network.layer_sizes[1:-1]
        return compute_layer_ranks(network, sample.inputs, rank_threshold)

    def has_redundant_units(network: Network) -> bool:
        return compute_required_widths(network) != network.layer_sizes[1:-1]

    def should_prune(_epoch: float, network: Network) -> bool:
        is_check_due = step_count % (steps_per_solve * _SOLVES_PER_RANK_CHECK) == 0
        return is_check_due and step_count > last_pruning_step and has_redundant_units(network)

    while True:
        network = prune_to_widths(network, sample.inputs, compute_required_widths(network))
        last_pruning_step = step_count
        monitor = TrainingMonitor(network, arrays, config, validation_arrays, should_prune, 1)
        backprop = create_backprop(monitor, config.batch_size, network.checksum)
        backprop.l2 = config.l2
        backprop.momentum = config.momentum
        take_step = backprop.run_sgd if config.solver == "sgd" else backprop.run_adam
        output_parameters = monitor.layers.get_layer_views(monitor.layers.parameters)[output_layer]

        while not monitor.reached_goal:
            activations = _kernels.compute_node_values(
                monitor.layers, sample.inputs, 1, output_layer
            )
            solution = solve_output_layer(activations, linear_targets, sample.weights)
            output_parameters[:] = solution
            epoch = step_count / steps_per_epoch
            should_stop = monitor.should_stop(epoch, monitor.compute_mean_loss(sample))
            if should_stop or step_count == max_step_count:
                break
            next_solve_step = min(step_count + steps_per_solve, max_step_count)
            rates = compute_learning_rates(config, step_count, next_solve_step, max_step_count)
            for rate in rates[:, None]:
                take_step(rate)
                output_parameters[:] = solution  # Gradient steps change only the hidden layers.
                step_count += 1

        network = monitor.build_result().network
        is_finished = monitor.reached_goal or step_count == max_step_count
        if is_finished and not has_redundant_units(network):
            return SVDTrainingResult(
                network=network,
                n_iter=step_count / steps_per_epoch,
                reached_goal=monitor.reached_goal,
            )


def train_by_svd(
    model: ModelLike,
    X: TableLike,
    y: Any,
    *,
    threshold: float = DEFAULT_RANK_THRESHOLD,
    error_goal: float | None = None,
    max_iter: int = 2000,
    solver: str = "adam",
    learning_rate: float = 0.02,
) -> SVDTrainingResult:
    """Run the training of ``method="svd"`` once from a model's weights, without validation.

    This is the algorithm of Abid, Fnaiech and Najim (2002), without their search over initial
    weights. Full-batch gradient steps on the hidden layers alternate with a least-squares solution
    for the output layer, whose activation must be ``identity``, ``tanh`` or ``logistic``. The
    result has the attributes ``network``, ``n_iter`` and ``reached_goal``.

    Parameters
    ----------
    model
        Any model that :func:`as_model` accepts, trained or not. It is not modified.
    X, y
        The data, in memory and in the form that the model takes, and the target outputs.
    threshold
        One hidden unit is removed for each singular value below this fraction of the largest
        singular value of its layer.
    error_goal
        Training stops at this RMSE, on the scale of the targets.
    max_iter
        The maximum number of gradient steps.
    solver
        ``adam``, or ``sgd`` with momentum.
    learning_rate
        The learning rate, which is constant.
    """
    check_number("threshold", threshold, 0, 1)
    check_number("error_goal", error_goal, optional=True)
    check_number("max_iter", max_iter, 1, integer=True)
    check_number("learning_rate", learning_rate, exclusive_low=True)
    check_choice("solver", solver, ("adam", "sgd"))
    source = model
    model = as_model(source, task="regression")
    verify_import(source, model, X)
    network = model.network
    check_choice("The output activation of model", network.activations[-1], INVERSE_ACTIVATIONS)

    encoded_targets = model.targets.encode(y, network.n_outputs)
    arrays = build_training_arrays(model, model.encode(X), encoded_targets, None, np.float64)
    config = SolverConfig(
        solver=solver,
        max_iter=max_iter,
        batch_size=len(arrays),
        learning_rate=learning_rate,
        schedule="constant",
        error_goal=error_goal,
    )
    bare_network = network.remove_scaling().astype(np.float64)
    with limit_blas_threads():
        result = train_alternating(bare_network, arrays, config, threshold)
    trained_network = network.replace(
        weights=result.network.weights,
        biases=result.network.biases,
        knot_values=result.network.knot_values,
    )
    return replace(result, network=trained_network)
