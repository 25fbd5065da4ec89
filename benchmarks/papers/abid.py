"""Reproduce the experiments of Abid, Fnaiech and Najim (2002), for one seed at a time."""

from typing import Any, NamedTuple

import numpy as np

import mlprune
from benchmarks.papers import problems
from benchmarks.papers.problems import Metrics
from benchmarks.timing import measure_cpu_time


class Problem(NamedTuple):
    """A dataset, with the settings of the networks that are trained on it."""

    data: tuple[np.ndarray, np.ndarray]
    initial_width: int
    # These two apply to the comparison with backpropagation.
    weight_range: float
    max_iter: int


class PruningOutcome(NamedTuple):
    """The remaining hidden units and the training RMSE after a fit, and its CPU time."""

    unit_count: int
    rmse: float
    cpu_seconds: float


ERROR_GOAL = 0.01
WEIGHT_RANGES = (0.1, 0.3, 1, 2, 4, 8, 16)
PROBLEMS = {
    "sine": Problem(data=problems.make_sine(), initial_width=15, weight_range=4, max_iter=50_000),
    "patterns": Problem(
        data=problems.make_patterns(), initial_width=38, weight_range=1, max_iter=5000
    ),
    "noisy patterns": Problem(
        data=problems.make_patterns(copy_count=5), initial_width=38, weight_range=0.1, max_iter=5000
    ),
}
METHODS: dict[str, dict[str, Any]] = {
    "svd as published": {"method": "svd", "tolerance": None},
    "svd validated": {"method": "svd"},
    "auto": {},
    "auto with default layer sizes": {"hidden_layer_sizes": "auto"},
}
_LEARNING_RATES = {"sgd": 0.05, "adam": 0.02}


def run_pruning(problem_name: str, method_name: str, seed: int, **params: Any) -> PruningOutcome:
    """Fit a pruning estimator with the parameters of `METHODS[method_name]` and `params`."""
    problem = PROBLEMS[problem_name]
    X, y = problem.data
    params = {"hidden_layer_sizes": (problem.initial_width,), **METHODS[method_name], **params}
    model = mlprune.PrunedMLPRegressor(error_goal=ERROR_GOAL, random_state=seed, **params)
    _, cpu_seconds = measure_cpu_time(model.fit, X, y)
    return PruningOutcome(
        unit_count=sum(model.network_.layer_sizes[1:-1]),
        rmse=np.sqrt(np.mean((model.predict(X) - y) ** 2)),
        cpu_seconds=cpu_seconds,
    )


def train_from_weight_range(problem_name: str, weight_range: float, seed: int, **options: Any):
    """Run `train_by_svd` once, on standardized inputs.

    The initial hidden weights are uniform within ±`weight_range` / sqrt(fan-in).
    """
    problem = PROBLEMS[problem_name]
    X, y = problem.data
    y = y.reshape(len(X), -1)
    input_count = X.shape[1]
    output_count = y.shape[1]
    rng = np.random.default_rng(seed)
    # The last row holds the biases.
    hidden_layer = rng.uniform(
        -weight_range, weight_range, (input_count + 1, problem.initial_width)
    )
    hidden_layer /= np.sqrt(input_count)
    initial_network = mlprune.Network(
        weights=[hidden_layer[:-1], np.zeros((problem.initial_width, output_count))],
        biases=[hidden_layer[-1], np.zeros(output_count)],
        activations=["tanh", "identity"],
        input_offset=X.mean(axis=0),
        input_scale=np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1),
        output_scale=y.std(axis=0),
    )
    return mlprune.train_by_svd(initial_network, X, y, error_goal=ERROR_GOAL, **options)


def compare_with_backprop(problem_name: str, solver: str, seed: int) -> tuple[Metrics, float]:
    """Reproduce Tables 1 and 2: full-batch iterations to `ERROR_GOAL`, with and without the SVD.

    Returns the metrics, and the CPU seconds of plain backpropagation.
    """
    problem = PROBLEMS[problem_name]
    X, y = problem.data
    backprop_model = mlprune.MLPRegressor(
        (problem.initial_width,),
        solver=solver,
        batch_size=len(X),
        learning_rate="constant",
        learning_rate_init=_LEARNING_RATES[solver],
        nesterovs_momentum=False,
        weight_decay=0,
        max_iter=problem.max_iter,
        error_goal=ERROR_GOAL,
        random_state=seed,
    )
    _, backprop_seconds = measure_cpu_time(backprop_model.fit, X, y)
    svd_result, svd_seconds = measure_cpu_time(
        train_from_weight_range,
        problem_name,
        problem.weight_range,
        seed,
        solver=solver,
        learning_rate=_LEARNING_RATES[solver],
        max_iter=problem.max_iter,
    )
    metrics = {
        f"{solver}: backprop reaches the goal": str(backprop_model.n_iter_ < problem.max_iter),
        f"{solver}: backprop iterations": backprop_model.n_iter_,
        f"{solver}: svd reaches the goal": str(svd_result.reached_goal),
        f"{solver}: svd iterations": svd_result.n_iter,
        f"{solver}: svd units": svd_result.network.layer_sizes[1],
        f"{solver}: CPU time, svd / backprop": svd_seconds / backprop_seconds,
    }
    return metrics, backprop_seconds


def run_experiment(problem_name: str, seed: int) -> Metrics:
    """Return all the metrics of one problem."""
    adam_metrics, _ = compare_with_backprop(problem_name, "adam", seed)
    sgd_metrics, backprop_seconds = compare_with_backprop(problem_name, "sgd", seed)
    metrics = adam_metrics | sgd_metrics
    for method_name in METHODS:
        outcome = run_pruning(problem_name, method_name, seed)
        metrics[f"{method_name}: units"] = outcome.unit_count
        metrics[f"{method_name}: reaches the goal"] = str(outcome.rmse <= ERROR_GOAL * 1.001)
        metrics[f"{method_name}: CPU time / sgd backprop"] = outcome.cpu_seconds / backprop_seconds
    results = [
        train_from_weight_range(problem_name, weight_range, seed) for weight_range in WEIGHT_RANGES
    ]
    metrics["units by weight range"] = [result.network.layer_sizes[1] for result in results]
    metrics["goal reached by weight range"] = [result.reached_goal for result in results]
    return metrics
