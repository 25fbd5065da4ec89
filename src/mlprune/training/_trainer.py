"""Random initialization of a network, and the entry point of a training run."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from mlprune._utils import MAX_LAYER_WIDTH, MAX_PARAMETERS, check_limit, limit_blas_threads
from mlprune.network import Activation, Network
from mlprune.training._arrays import TrainingArrays
from mlprune.training._first_order import run_gradient_descent
from mlprune.training._monitor import (
    INITIAL_LOSS_ROW_COUNT,
    TrainingCallback,
    TrainingMonitor,
    TrainingResult,
)
from mlprune.training._monotonicity import make_monotonic
from mlprune.training._second_order import run_lbfgs, run_levenberg_marquardt
from mlprune.training._solver_config import MINI_BATCH_SOLVERS, SolverConfig
from mlprune.training._subsets import ArraySubset
from mlprune.training._whitening import Whitening, remap_inputs

_MIN_HIDDEN_BIAS_STD = 0.1
_MAX_HIDDEN_BIAS_STD = 0.5  # for a layer with one input


def initialize_network(
    layer_sizes: Sequence[int],
    hidden_activation: Activation,
    output_activation: Activation,
    rng: np.random.Generator,
    dtype: DTypeLike = np.float32,
) -> Network:
    """Create a network with the uniform weight initialization of Glorot and Bengio (2010)."""
    shapes = list(pairwise(layer_sizes))
    check_limit(max(layer_sizes), MAX_LAYER_WIDTH, "nodes in a layer")
    check_limit(sum(fan_in * fan_out for fan_in, fan_out in shapes), MAX_PARAMETERS, "weights")
    hidden_layer_count = len(shapes) - 1
    weights = []
    biases = []
    for layer_index, (fan_in, fan_out) in enumerate(shapes):
        bound = np.sqrt(6 / (fan_in + fan_out))
        weights.append(rng.uniform(-bound, bound, (fan_in, fan_out)).astype(dtype))
        bias_std = 0.0
        if layer_index < hidden_layer_count:
            # With few inputs, only different biases break the symmetry between hidden units.
            bias_std = max(_MIN_HIDDEN_BIAS_STD, _MAX_HIDDEN_BIAS_STD / np.sqrt(max(fan_in, 1)))
        biases.append(rng.normal(0, bias_std, fan_out).astype(dtype))
    activations = [hidden_activation] * hidden_layer_count + [output_activation]
    return Network(weights, biases, activations)


def train_network(
    network: Network,
    rows: TrainingArrays | ArraySubset,
    config: SolverConfig,
    *,
    seed: int = 0,
    validation: TrainingArrays | None = None,
    callback: TrainingCallback | None = None,
    whitening: Whitening | None = None,
    thread_budget: int | np.ndarray = 1,
) -> TrainingResult:
    """Train a network that has no input or output scaling. The result has the dtype of `rows`.

    With `validation`, the result has the weights with the lowest validation error, which may be the
    initial ones. `callback(iteration, network)` is called after each iteration, and may return True
    to stop. With `whitening`, the solver runs on whitened inputs. `thread_budget` is a thread
    count, or a one-element array in which the caller may change that count during the run.
    """
    if isinstance(rows, TrainingArrays):
        rows = ArraySubset.from_arrays(rows)
    if config.input_directions is not None:
        network = make_monotonic(network, config.input_directions)
    is_first_order = config.solver in MINI_BATCH_SOLVERS
    needs_all_rows = not is_first_order or config.error_goal is not None
    arrays = rows.load() if needs_all_rows else rows.load_sample(INITIAL_LOSS_ROW_COUNT)
    blocks = rows.iter_blocks(
        config.batch_size, np.random.default_rng(seed) if config.shuffle else None
    )
    if whitening:
        network = remap_inputs(network, whitening.inverse_matrix)
        arrays = whitening.whiten_arrays(arrays)
        blocks = (
            ArraySubset.from_arrays(whitening.whiten_arrays(block.load())) for block in blocks
        )
        if validation:
            validation = whitening.whiten_arrays(validation)
    result_dtype = arrays.inputs.dtype
    if not is_first_order:
        arrays = arrays.astype(np.float64)

    monitor = TrainingMonitor(network, arrays, config, validation, callback, thread_budget)
    if not monitor.reached_goal:
        if is_first_order:
            run_gradient_descent(monitor, blocks, len(rows), seed)
        else:
            # Levenberg-Marquardt needs second derivatives, and takes no bounds.
            can_use_lm = arrays.loss.is_smooth and monitor.bounds is None
            run_solver = (
                run_levenberg_marquardt if config.solver == "lm" and can_use_lm else run_lbfgs
            )
            with limit_blas_threads(), np.errstate(over="ignore", invalid="ignore"):
                run_solver(monitor)

    result = monitor.build_result()
    trained_network = result.network
    if whitening:
        trained_network = remap_inputs(trained_network, whitening.matrix)
    if trained_network.dtype != result_dtype:
        trained_network = trained_network.astype(result_dtype)
    return replace(result, network=trained_network)
