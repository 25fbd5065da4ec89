"""Full-batch solvers in float64: L-BFGS and Levenberg-Marquardt."""

import numpy as np
from scipy import linalg

from mlprune import _kernels
from mlprune._utils import MAX_SQUARE_MATRIX_SIZE, check_limit
from mlprune.training._first_order import create_backprop
from mlprune.training._monitor import TrainingMonitor

_LBFGS_EVALUATIONS_PER_ITERATION = 20
_LBFGS_FUNCTION_TOLERANCE = 1e-14

# Damping values are relative to the largest diagonal entry of the Gauss-Newton matrix.
_INITIAL_DAMPING = 1e-2
_MIN_DAMPING = 1e-15
_MAX_DAMPING = 1e8
# Levenberg-Marquardt stops after this many consecutive relative improvements below `tol`.
_MAX_STALLED_STEPS = 5


class PenalizedObjective:
    """The mean loss plus the L2 penalty, as a function of a flat vector of weights and biases."""

    def __init__(self, monitor: TrainingMonitor) -> None:
        self.monitor = monitor
        self.row_count = len(monitor.arrays)
        self._backprop = create_backprop(monitor, self.row_count, seed=0)
        self._backprop.shuffle = False
        index_blocks = monitor.layers.get_layer_views(np.arange(len(monitor.layers.parameters)))
        self._parameter_indices = np.concatenate([block.ravel() for block in index_blocks])
        bias_indices = np.concatenate([block[:, -1] for block in index_blocks])
        self.l2 = np.where(np.isin(self._parameter_indices, bias_indices), 0.0, monitor.config.l2)

    @property
    def parameters(self) -> np.ndarray:
        """The current weights and biases, as a flat vector."""
        return self.monitor.layers.parameters[self._parameter_indices]

    @property
    def bounds(self) -> np.ndarray | None:
        """The lower and upper bound of each of `parameters`, or None if they have none."""
        if self.monitor.bounds is None:
            return None
        return np.column_stack(self.monitor.bounds)[self._parameter_indices]

    def set_parameters(self, parameters: np.ndarray) -> None:
        """Set the weights and biases from a flat vector."""
        self.monitor.layers.parameters[self._parameter_indices] = parameters

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Set `parameters`, and return the objective's value and gradient there."""
        self.set_parameters(parameters)
        loss = self._backprop.compute_gradient() / self.row_count
        loss_gradient = self._backprop.gradient[self._parameter_indices] / self.row_count
        penalty_gradient = self.l2 * parameters
        penalty = penalty_gradient @ parameters / 2
        return loss + penalty, loss_gradient + penalty_gradient

    def compute_gauss_newton_matrix(self) -> np.ndarray:
        """Compute the Gauss-Newton matrix at the current weights, without storing the Jacobian."""
        monitor = self.monitor
        arrays = monitor.arrays
        matrix = _kernels.compute_gauss_newton_matrix(
            monitor.layers, arrays.inputs, monitor.thread_count, arrays.weights, arrays.loss.kernel
        )
        matrix /= self.row_count
        matrix[np.diag_indices_from(matrix)] += self.l2
        return matrix


def run_lbfgs(monitor: TrainingMonitor) -> None:
    """Train the layers of `monitor` in place with SciPy's L-BFGS-B (Byrd et al., 1995)."""
    from scipy.optimize import OptimizeResult, minimize

    objective = PenalizedObjective(monitor)
    iteration = 0

    # SciPy passes an OptimizeResult only to a parameter with this name.
    def record_iteration(intermediate_result: OptimizeResult) -> None:
        nonlocal iteration
        iteration += 1
        objective.set_parameters(intermediate_result.x)
        if monitor.should_stop(iteration, intermediate_result.fun):
            raise StopIteration

    max_iter = int(monitor.config.max_iter)
    result = minimize(
        objective,
        objective.parameters,
        jac=True,
        method="L-BFGS-B",
        bounds=objective.bounds,
        callback=record_iteration,
        options={
            "maxiter": max_iter,
            "maxfun": _LBFGS_EVALUATIONS_PER_ITERATION * max_iter,
            "gtol": monitor.config.tol,
            "ftol": _LBFGS_FUNCTION_TOLERANCE,
        },
    )
    objective.set_parameters(result.x)


def run_levenberg_marquardt(monitor: TrainingMonitor) -> None:
    """Train the layers of `monitor` in place with damped Gauss-Newton steps.

    The damping follows the update rule of Nielsen (1999).
    """
    config = monitor.config
    objective = PenalizedObjective(monitor)
    parameters = objective.parameters
    check_limit(len(parameters), MAX_SQUARE_MATRIX_SIZE, "parameters for solver='lm'")
    loss, gradient = objective(parameters)
    damping = 0.0
    stalled_step_count = 0
    for iteration in range(1, int(config.max_iter) + 1):
        curvature = objective.compute_gauss_newton_matrix()
        curvature_scale = curvature.diagonal().max() or 1.0
        if not damping:
            damping = _INITIAL_DAMPING * curvature_scale * min(1, loss)
        damping = max(damping, _MIN_DAMPING * curvature_scale)

        damping_growth = 2.0
        while True:
            step = _solve_damped_step(curvature, gradient, damping)
            new_loss, new_gradient = objective(parameters + step)
            if new_loss < loss:
                break
            damping *= damping_growth
            damping_growth *= 2
            if not damping < _MAX_DAMPING * curvature_scale:
                objective.set_parameters(parameters)
                return

        actual_decrease = loss - new_loss
        predicted_decrease = step @ (damping * step - gradient) / 2
        gain_ratio = actual_decrease / predicted_decrease
        damping *= max(1 / 3, 1 - (2 * min(gain_ratio, 1) - 1) ** 3)
        if actual_decrease < config.tol * loss:
            stalled_step_count += 1
        else:
            stalled_step_count = 0
        parameters = parameters + step
        loss = new_loss
        gradient = new_gradient
        if monitor.should_stop(iteration, loss) or stalled_step_count == _MAX_STALLED_STEPS:
            return


def _solve_damped_step(curvature: np.ndarray, gradient: np.ndarray, damping: float) -> np.ndarray:
    """Solve `(curvature + damping * I) @ step = -gradient` for `step`.

    If rounding errors make the matrix indefinite, return a zero step, so that the caller rejects it
    and increases the damping.
    """
    damped_curvature = curvature.copy()
    damped_curvature[np.diag_indices_from(damped_curvature)] += damping
    try:
        # NumPy's factorization releases the GIL, which the search's other threads need.
        cholesky_factor = np.linalg.cholesky(damped_curvature)
    except np.linalg.LinAlgError:
        return np.zeros_like(gradient)
    return -linalg.lapack.dpotrs(cholesky_factor.T, gradient)[0]
