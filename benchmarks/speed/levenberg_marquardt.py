"""Compare Levenberg-Marquardt with SciPy's `least_squares`, from the same twelve tanh units."""

import contextlib
import math
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from scipy.optimize import least_squares

from benchmarks.datasets import Dataset, read_index
from benchmarks.reporting import print_row, print_table
from benchmarks.speed.adam_peers import compute_initial_network
from benchmarks.speed.cases import RunConfig
from benchmarks.speed.summary import SpeedSummary, SpeedTarget
from benchmarks.timing import wait_until_idle
from mlprune import Network

_TIME_TARGET = SpeedTarget(
    workload="`lm`, time to the same loss",
    reference="`least_squares`, analytic Jacobian",
    mean_ratio=5,
)
_MAX_TEST_ERROR = 0.01
_ERROR_TARGET = SpeedTarget(
    workload="`lm`, test error", reference=f"{_MAX_TEST_ERROR} / test error", mean_ratio=1
)
_SCIPY_VARIANTS = (("trf", 1.0), ("trf", "jac"), ("lm", "jac"))  # (method, x_scale)
_TIMEOUT_SECONDS = 15

History = list[tuple[float, np.ndarray]]  # (elapsed seconds, parameter vector)
LearningCurve = list[tuple[float, float]]  # (elapsed seconds, training RMSE)


def flatten_parameters(network: Network) -> np.ndarray:
    """Return a vector of each layer's weights followed by its biases."""
    layers = zip(network.weights, network.biases, strict=True)
    return np.concatenate([np.vstack([weight, bias]).ravel() for weight, bias in layers])


@dataclass(frozen=True)
class LeastSquaresProblem:
    """The training of one tanh layer. `X` and `y` are standardized; `X` ends in a ones column."""

    initial_network: Network
    X: np.ndarray
    y: np.ndarray

    def split_layers(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden and output layers as matrices whose last row holds the biases."""
        hidden_size = self.X.shape[1] * self.initial_network.layer_sizes[1]
        hidden_layer, output_layer = np.split(parameters, [hidden_size])
        return hidden_layer.reshape(self.X.shape[1], -1), output_layer.reshape(-1, self.y.shape[1])

    def build_network(self, parameters: np.ndarray) -> Network:
        """Return the initial network with its weights and biases replaced by `parameters`."""
        layers = self.split_layers(parameters)
        return self.initial_network.replace(
            weights=[layer[:-1] for layer in layers], biases=[layer[-1] for layer in layers]
        )

    def compute_residuals(self, parameters: np.ndarray) -> np.ndarray:
        """Return the flattened residuals of all rows and outputs."""
        hidden_layer, output_layer = self.split_layers(parameters)
        return (
            np.tanh(self.X @ hidden_layer) @ output_layer[:-1] + output_layer[-1] - self.y
        ).ravel()

    def compute_jacobian(self, parameters: np.ndarray) -> np.ndarray:
        """Return the analytic Jacobian of the residuals with respect to `parameters`."""
        hidden_layer, output_layer = self.split_layers(parameters)
        row_count, output_count = self.y.shape
        hidden = np.tanh(self.X @ hidden_layer)
        deltas = (1 - hidden**2)[:, None, :] * output_layer[:-1].T
        hidden_block = self.X[:, None, :, None] * deltas[:, :, None, :]
        output_layer_inputs = np.column_stack([hidden, np.ones(row_count)])
        output_block = output_layer_inputs[:, None, :, None] * np.eye(output_count)[:, None, :]
        return np.hstack([block.reshape(self.y.size, -1) for block in (hidden_block, output_block)])

    def compute_learning_curve(self, history: History) -> LearningCurve:
        """Return the training RMSE at each entry of `history`."""
        curve = []
        for seconds, parameters in history:
            rmse = np.sqrt(np.mean(self.compute_residuals(parameters) ** 2))
            curve.append((seconds, float(rmse)))
        return curve

    def solve_with_scipy(self, method: str, x_scale: float | str, timeout: float) -> History:
        """Run `least_squares` for about `timeout` seconds at most, and return its iterates."""
        history: History = []

        # SciPy evaluates the Jacobian once at each accepted iterate.
        def record_and_compute_jacobian(parameters: np.ndarray) -> np.ndarray:
            elapsed_seconds = perf_counter() - start_time
            history.append((elapsed_seconds, parameters.copy()))
            if elapsed_seconds > timeout:
                raise TimeoutError
            return self.compute_jacobian(parameters)

        wait_until_idle()
        start_time = perf_counter()
        with contextlib.suppress(TimeoutError):
            least_squares(
                self.compute_residuals,
                flatten_parameters(self.initial_network),
                record_and_compute_jacobian,
                method=method,
                x_scale=x_scale,
            )
        return history


def _find_time_to_rmse(curve: LearningCurve, target_rmse: float) -> float:
    return next((seconds for seconds, rmse in curve if rmse <= target_rmse), math.inf)


def compare_with_scipy(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare the times to the lowest RMSE that both mlprune and SciPy's best variant reach."""
    if config.data_directory is None:
        summary.record_skip(_TIME_TARGET, "needs --data")
        return
    dataset = Dataset.read(config.data_directory, read_index(config.data_directory)["naval"])
    X, X_test = dataset.standardize_inputs()
    is_varying = X.any(axis=0)  # Constant columns would make SciPy's Jacobian singular.
    X = X[:, is_varying]
    X_test = X_test[:, is_varying]
    y = dataset.y
    if config.quick:
        X = X[:300]
        y = y[:300]
    model = dataset.make_plain_estimator(
        hidden_layer_sizes=(12,),
        activation="tanh",
        solver="lm",
        early_stopping=False,
        random_state=config.seed,
    )
    initial_network = compute_initial_network(model, X, y)
    X_scaled = (X - initial_network.input_offset) / initial_network.input_scale
    problem = LeastSquaresProblem(
        initial_network=initial_network,
        X=np.column_stack([X_scaled, np.ones(len(X))]),
        y=(y - initial_network.output_offset) / initial_network.output_scale,
    )

    iterates: list[tuple[float, Network]] = []

    def record_iterate(_: int, network: Network) -> None:
        iterates.append((perf_counter() - start_time, network))

    wait_until_idle()
    start_time = perf_counter()
    model.set_params(callback=record_iterate)
    model.fit(X, y)
    histories = {
        "mlprune": [(seconds, flatten_parameters(network)) for seconds, network in iterates]
    }
    timeout = 1 if config.quick else _TIMEOUT_SECONDS
    for method, x_scale in _SCIPY_VARIANTS:
        name = f"SciPy {method}, x_scale={x_scale}"
        histories[name] = problem.solve_with_scipy(method, x_scale, timeout)

    curves = {name: problem.compute_learning_curve(history) for name, history in histories.items()}
    mlprune_rmse, *scipy_rmses = [curve[-1][1] for curve in curves.values()]
    target_rmse = max(mlprune_rmse, min(scipy_rmses))
    print_table(
        "Twelve tanh units on naval",
        [
            "Solver",
            f"Seconds to RMSE {target_rmse:.3g}",
            "Total seconds",
            "Final RMSE",
            "Test error",
        ],
    )
    seconds_to_target = {}
    test_errors = {}
    for name, history in histories.items():
        total_seconds, final_rmse = curves[name][-1]
        _, final_parameters = history[-1]
        predictions = problem.build_network(final_parameters).predict(X_test)
        seconds_to_target[name] = _find_time_to_rmse(curves[name], target_rmse)
        test_errors[name] = dataset.compute_test_error(predictions)
        print_row(name, seconds_to_target[name], total_seconds, final_rmse, test_errors[name])
    mlprune_seconds, *scipy_seconds = seconds_to_target.values()
    summary.record_ratio(_TIME_TARGET, "naval", min(scipy_seconds) / mlprune_seconds)
    summary.record_ratio(_ERROR_TARGET, "naval", _MAX_TEST_ERROR / test_errors["mlprune"])
