"""Train with Adam in other libraries, from the same weights and on the same batches.

Every variant returns the trained network.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

import mlprune
from benchmarks.speed import parallelism
from benchmarks.speed.jacobian_peers import to_torch_sequential
from benchmarks.timing import VariantSweeps
from mlprune import Network

BATCH_SIZE = 128
_LEARNING_RATE = 1e-3
_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8


def compute_initial_network(estimator: BaseEstimator, X: np.ndarray, y: np.ndarray) -> Network:
    """Return the network from which `estimator` would start training on `X` and `y`.

    It fits a copy for one epoch, with a learning rate that is too small to change any weight.
    """
    overrides = {"solver": "adam", "max_iter": 1, "learning_rate_init": 1e-30}
    params = estimator.get_params() | overrides
    return type(estimator)(**params).fit(X, y).network_


@dataclass(frozen=True)
class TrainingTask:
    """A training run. `X` and `y` are standardized, so mlprune's scaling has no effect."""

    initial_network: Network
    X: np.ndarray
    y: np.ndarray
    epoch_count: int

    def build_network(self, weights: Sequence[Any], biases: Sequence[Any]) -> Network:
        """Return a network with the trained `weights` and `biases`."""
        return Network(weights, biases, self.initial_network.activations)

    def compute_error_reduction(self, network: Network) -> float:
        """Return the decrease in the residual norm from the initial network to `network`.

        Libraries are compared on this value, because rounding makes their weights diverge.
        """
        initial_error = np.linalg.norm(self.initial_network.predict(self.X) - self.y)
        final_error = np.linalg.norm(network.predict(self.X) - self.y)
        return float(initial_error - final_error)

    def split_into_batches(self) -> list[np.ndarray]:
        """Return `X` and `y`, each with the shape ``(batch_count, BATCH_SIZE, column_count)``."""
        return [array.reshape(-1, BATCH_SIZE, array.shape[1]) for array in (self.X, self.y)]


def _get_common_params(network: Network, epoch_count: int) -> dict[str, Any]:
    """Return the parameters that mlprune's and scikit-learn's `MLPRegressor` have in common."""
    return {
        "hidden_layer_sizes": network.layer_sizes[1:-1],
        "activation": network.activations[0],
        "solver": "adam",
        "alpha": 0.0,
        "batch_size": BATCH_SIZE,
        "learning_rate": "constant",
        "learning_rate_init": _LEARNING_RATE,
        "beta_1": _BETA_1,
        "beta_2": _BETA_2,
        "epsilon": _EPSILON,
        "max_iter": epoch_count,
        "shuffle": False,
        "early_stopping": False,
        "random_state": 0,
    }


def make_mlprune_estimator(network: Network, epoch_count: int) -> mlprune.MLPRegressor:
    """Return an unfitted estimator with the architecture of `network` and the peers' settings."""
    return mlprune.MLPRegressor(weight_decay=0.0, **_get_common_params(network, epoch_count))


def make_jax_variants(task: TrainingTask) -> VariantSweeps:
    """Return one variant, which runs every step of every epoch in one compiled ``scan``."""
    jax = parallelism.import_jax()
    jnp = jax.numpy
    network = task.initial_network
    activate = jnp.tanh if network.activations[0] == "tanh" else jax.nn.relu

    def compute_loss(parameters: Any, values: Any, targets: Any) -> Any:
        for layer_index, (weight, bias) in enumerate(zip(*parameters, strict=True)):
            if layer_index > 0:
                values = activate(values)
            values = values @ weight + bias
        return ((values - targets) ** 2).sum() / (2 * BATCH_SIZE)

    def run_step(state: Any, batch: Any) -> tuple[Any, None]:
        parameters, first_moment, second_moment, step_count = state
        gradient = jax.grad(compute_loss)(parameters, *batch)
        step_count = step_count + 1
        first_moment = jax.tree.map(
            lambda m, g: _BETA_1 * m + (1 - _BETA_1) * g, first_moment, gradient
        )
        second_moment = jax.tree.map(
            lambda v, g: _BETA_2 * v + (1 - _BETA_2) * g * g, second_moment, gradient
        )
        bias_correction = jnp.sqrt(1 - _BETA_2**step_count)
        step_size = _LEARNING_RATE * bias_correction / (1 - _BETA_1**step_count)
        epsilon = _EPSILON * bias_correction
        parameters = jax.tree.map(
            lambda p, m, v: p - step_size * m / (jnp.sqrt(v) + epsilon),
            parameters,
            first_moment,
            second_moment,
        )
        return (parameters, first_moment, second_moment, step_count), None

    def train_parameters(parameters: Any, batches: Any) -> Any:
        def run_epoch(state: Any, _: None) -> tuple[Any, None]:
            return jax.lax.scan(run_step, state, batches)

        zeros = jax.tree.map(jnp.zeros_like, parameters)
        initial_state = (parameters, zeros, zeros, jnp.zeros((), task.X.dtype))
        final_state, _ = jax.lax.scan(run_epoch, initial_state, length=task.epoch_count)
        return final_state[0]

    arguments = jax.device_put(((network.weights, network.biases), task.split_into_batches()))
    train_compiled = jax.jit(train_parameters).lower(*arguments).compile()
    return [[lambda: task.build_network(*train_compiled(*arguments))]]


def make_sklearn_variants(task: TrainingTask) -> VariantSweeps:
    """Return scikit-learn's `MLPRegressor` with one BLAS thread, and with one per core."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor

    warnings.simplefilter("ignore", ConvergenceWarning)
    network = task.initial_network
    params = _get_common_params(network, epoch_count=1)
    model = MLPRegressor(n_iter_no_change=10**9, warm_start=True, **params)
    y = task.y.squeeze()
    # A first fit initializes the estimator, so that a warm start uses the weights set below.
    model.fit(task.X[:BATCH_SIZE], y[:BATCH_SIZE])
    model.set_params(max_iter=task.epoch_count)

    def train_network() -> Network:
        model.coefs_ = [weight.copy() for weight in network.weights]
        model.intercepts_ = [bias.copy() for bias in network.biases]
        model.fit(task.X, y)
        return task.build_network(model.coefs_, model.intercepts_)

    variants = [
        partial(parallelism.call_with_blas_threads, thread_count, train_network)
        for thread_count in (1, parallelism.CORE_COUNT)
    ]
    return [variants]


def make_torch_variants(task: TrainingTask) -> VariantSweeps:
    """Return eager PyTorch with fused Adam and no data loader, on one thread and on all cores."""
    import torch

    X_batches, y_batches = map(torch.from_numpy, task.split_into_batches())
    batches = list(zip(X_batches, y_batches, strict=True))

    def train_network(epoch_count: int = task.epoch_count) -> Network:
        module = to_torch_sequential(task.initial_network)
        optimizer = torch.optim.Adam(
            module.parameters(), _LEARNING_RATE, (_BETA_1, _BETA_2), _EPSILON, fused=True
        )
        for _ in range(epoch_count):
            for X, y in batches:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(module(X), y).backward()
                optimizer.step()
        arrays = [parameter.detach().numpy().T for parameter in module.parameters()]
        return task.build_network(weights=arrays[::2], biases=arrays[1::2])

    train_network(epoch_count=0)  # Creating the first optimizer triggers slow imports.
    variants = [
        partial(parallelism.call_with_torch_threads, thread_count, train_network)
        for thread_count in (1, parallelism.CORE_COUNT)
    ]
    return [variants]
