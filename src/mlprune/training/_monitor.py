"""Monitoring of a training run: learning curves, early stopping and divergence checks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlprune import _kernels
from mlprune._utils import check_interrupt
from mlprune.network import Network
from mlprune.training._arrays import TrainingArrays
from mlprune.training._monotonicity import pack_monotonic_bounds
from mlprune.training._solver_config import SolverConfig

_DIVERGENCE_FACTOR = 1e4  # relative to 1 + the initial loss
INITIAL_LOSS_ROW_COUNT = 256

# Takes the iteration and the current network. A true result stops the training.
type TrainingCallback = Callable[[float, Network], object]


class DivergenceError(ValueError):
    """Raised when the training loss or the weights grow without bound."""


@dataclass(frozen=True)
class TrainingResult:
    """A trained network and its learning curves. The losses are means over the rows."""

    network: Network
    iteration_count: float
    loss_curve: list[float]
    validation_curve: list[float]
    reached_goal: bool


class TrainingMonitor:
    """The state of a training run, including the packed layers that a solver updates in place.

    It records the learning curves, checkpoints the weights with the lowest validation error, and
    decides when to stop. For a mini-batch solver without an error goal, `arrays` may be a sample.
    """

    def __init__(
        self,
        network: Network,
        arrays: TrainingArrays,
        config: SolverConfig,
        validation: TrainingArrays | None,
        callback: TrainingCallback | None,
        thread_budget: int | np.ndarray,
    ) -> None:
        self.layers = network.pack_unscaled_layers(arrays.inputs.dtype, trainable=True)
        self.bounds = None
        if config.input_directions is not None and config.input_directions.any():
            self.bounds = pack_monotonic_bounds(network, config.input_directions, self.layers.dtype)
        self.arrays = arrays
        self.config = config
        self.thread_budget = np.atleast_1d(np.asarray(thread_budget, np.intc))
        self.max_thread_count = math.inf
        self._initial_network = network
        self._validation = validation
        self._callback = callback
        self._training_losses: list[float] = []
        self._validation_errors: list[float] = []
        self._iteration = 0.0
        self._best_iteration = 0.0
        self._best_parameters: np.ndarray | None = None
        self._best_error = np.inf
        first_rows = arrays.take_rows(slice(INITIAL_LOSS_ROW_COUNT))
        self._initial_loss = self.compute_mean_loss(first_rows)
        self._record_validation_error()
        self.reached_goal = self._is_error_goal_met()

    @property
    def thread_count(self) -> int:
        """The number of threads that may currently be used."""
        return int(min(self.thread_budget[0], self.max_thread_count))

    def compute_row_losses(self, arrays: TrainingArrays) -> np.ndarray:
        """Compute the weighted losses of the rows of `arrays` with the current weights."""
        return _kernels.compute_row_losses(
            self.layers,
            arrays.inputs,
            self.thread_count,
            arrays.targets,
            arrays.weights,
            arrays.loss.kernel,
        )

    def compute_mean_loss(self, arrays: TrainingArrays) -> float:
        """Compute the mean loss per row of `arrays` with the current weights."""
        return float(self.compute_row_losses(arrays).sum(dtype=np.float64)) / len(arrays)

    def should_stop(self, iteration: float, loss: float) -> bool:
        """Record an iteration that ended at the current weights, and return whether to stop."""
        check_interrupt()
        # The negated comparison also catches NaN.
        if not loss < _DIVERGENCE_FACTOR * (1 + self._initial_loss):
            raise self._create_divergence_error(
                f"the loss reached {loss:.3g} at iteration {iteration:g}"
            )
        self._iteration = iteration
        self._training_losses.append(loss)
        self._record_validation_error()
        self.reached_goal = self._is_error_goal_met()
        if self._callback is not None and self._callback(iteration, self._build_network()):
            return True
        if self._validation and iteration - self._best_iteration >= self.config.n_iter_no_change:
            return True
        return bool(self.reached_goal)

    def build_result(self) -> TrainingResult:
        """Return the result of the run.

        Its weights are those that reached the error goal, else those with the lowest validation
        error, else the last ones.
        """
        if self._best_parameters is not None and not self.reached_goal:
            self.layers.parameters[:] = self._best_parameters
        return TrainingResult(
            network=self._build_network(),
            iteration_count=self._iteration,
            loss_curve=self._training_losses,
            validation_curve=self._validation_errors[1:],  # the first entry precedes training
            reached_goal=self.reached_goal,
        )

    def _record_validation_error(self) -> None:
        """Record the current validation error, and checkpoint the weights if it is the lowest."""
        if not self._validation:
            return
        losses = self.compute_row_losses(self._validation)
        error = self._validation.compute_error_from_losses(losses)
        self._validation_errors.append(error)
        if error < self._best_error:
            self._best_error = error
            self._best_iteration = self._iteration
            self._best_parameters = self.layers.parameters.copy()

    def _is_error_goal_met(self) -> bool:
        """Return whether the error, in target units, is at most `config.error_goal`."""
        if self.config.error_goal is None:
            return False
        arrays = self.arrays
        if self.config.validates_error_goal and self._validation:
            arrays = self._validation
        error = arrays.compute_error_from_losses(self.compute_row_losses(arrays), unscaled=True)
        return error <= self.config.error_goal

    def _build_network(self) -> Network:
        """Return a network with the current weights."""
        if not np.isfinite(self.layers.parameters).all():
            raise self._create_divergence_error("the weights overflowed")
        blocks = self.layers.get_layer_views(self.layers.parameters)
        knot_positions = self._initial_network.knot_positions
        knot_values = None
        if knot_positions is not None:
            packed_values = self.layers.knot_values[:, : knot_positions.shape[1]]
            knot_values = np.where(np.isnan(knot_positions), np.nan, packed_values)
        return self._initial_network.replace(
            weights=[block[:, :-1].T for block in blocks],
            biases=[block[:, -1] for block in blocks],
            knot_values=knot_values,
        )

    def _create_divergence_error(self, cause: str) -> DivergenceError:
        return DivergenceError(
            f"Training diverged: {cause}. Decrease learning_rate_init "
            f"(currently {self.config.learning_rate:g}), or use solver='lbfgs'."
        )
