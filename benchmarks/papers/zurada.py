"""Reproduce the experiments of Zurada, Malinowski and Usui (1997), for one seed at a time."""

from typing import Any

import numpy as np
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

import mlprune
from benchmarks.papers import problems
from benchmarks.papers.problems import Metrics

# Equation (22) sums over the two outputs, whereas `error_goal` is an RMSE, which averages.
_EXPERIMENT_1_ERROR_GOAL = 0.001 / np.sqrt(2)
_TEST_SEED_OFFSET = 1000


def _select_inputs(
    estimator_class: type[mlprune.PrunedMLPRegressor | mlprune.PrunedMLPClassifier],
    X: np.ndarray,
    y: np.ndarray,
    width: int,
    seed: int,
) -> Metrics:
    """Return the 1-based inputs that `method="gap"` keeps, as published and when validated."""
    metrics = {}
    for name, tolerance in (("kept as published", None), ("kept when validated", 0.02)):
        model = estimator_class((width,), method="gap", tolerance=tolerance, random_state=seed)
        model.fit(X, y)
        metrics[name] = tuple(model.get_support(indices=True) + 1)
    return metrics


def _fit_with_profile(
    X: np.ndarray, y: np.ndarray, width: int, seed: int, **params: Any
) -> tuple[mlprune.MLPRegressor, mlprune.TrainingProfile]:
    profile = mlprune.TrainingProfile(X, y, scale="range")
    model = mlprune.MLPRegressor((width,), callback=profile, random_state=seed, **params)
    return model.fit(X, y), profile


def run_experiment_1(seed: int) -> Metrics:
    """Reproduce Figures 3 to 5: train on all inputs, without the irrelevant x4, and without x3."""
    X, y = problems.make_experiment_1(seed)
    width = 6
    metrics = _select_inputs(mlprune.PrunedMLPRegressor, X, y, width, seed)
    for name, column_indices in (
        ("all inputs", [0, 1, 2, 3]),
        ("without x4", [0, 1, 2]),
        ("without x3", [0, 1, 3]),
    ):
        _, profile = _fit_with_profile(
            X[:, column_indices], y, width, seed, error_goal=_EXPERIMENT_1_ERROR_GOAL, max_iter=100
        )
        metrics[name] = profile
        metrics[f"error {name}"] = profile.errors[-1]
        metrics[f"iterations {name}"] = profile.iterations[-1]
    final_msa = metrics["all inputs"].msa[-1]
    metrics["kept per output"] = tuple(mlprune.largest_gap(final_msa).keep + 1)
    return metrics


def run_experiment_2(seed: int) -> Metrics:
    """Reproduce Figures 6 to 9 and Table 1: the inputs that each measure keeps, for one network."""
    X, y = problems.make_experiment_2(seed)
    width = 10
    metrics = _select_inputs(mlprune.PrunedMLPRegressor, X, y, width, seed)
    params = {"solver": "adam", "max_iter": 100, "early_stopping": False}
    model, profile = _fit_with_profile(X, y, width, seed, **params)
    metrics["all inputs"] = profile
    _, metrics["five inputs"] = _fit_with_profile(X[:, [0, 2, 5, 7, 8]], y, width, seed, **params)

    sensitivity = mlprune.sensitivity(model, X)
    importances = {
        "msa": sensitivity.importance("msa", "range"),
        "mean_abs": sensitivity.importance("mean_abs", "range"),
        "max_abs": sensitivity.importance("max_abs", "range"),
        "saliency": mlprune.saliency(model, X).importance,
        "correlation": mlprune.correlation(X, y).importance,
    }
    metrics["importances"] = importances
    for name, importance in importances.items():
        cut = mlprune.largest_gap(importance)
        metrics[f"kept by {name}"] = tuple(cut.keep + 1) if cut.found else "no gap"
        metrics[f"largest gap of {name}"] = cut.gaps.max()

    X_test, y_test = problems.make_experiment_2(_TEST_SEED_OFFSET + seed)
    squared_errors = (model.predict(X_test) - y_test) ** 2
    metrics["training error"] = profile.errors[-1]
    metrics["test error"] = np.sqrt(squared_errors.sum(axis=1).mean())
    return metrics


def run_iris(seed: int) -> Metrics:
    """Reproduce Figures 10 and 11: train on 100 rows with targets of ±0.5, and test on 50."""
    X, X_test, y, y_test = train_test_split(
        *load_iris(return_X_y=True), test_size=50, random_state=seed
    )
    width = 6
    metrics = _select_inputs(mlprune.PrunedMLPClassifier, X, y, width, seed)
    targets = np.eye(3)[y] - 0.5
    for dropped_index in (None, 0, 1, 2, 3):
        column_indices = [index for index in range(X.shape[1]) if index != dropped_index]
        model = mlprune.MLPRegressor(
            (width,), solver="adam", early_stopping=False, random_state=seed
        )
        model.fit(X[:, column_indices], targets)
        predicted_classes = model.predict(X_test[:, column_indices]).argmax(axis=1)
        error_rate = (predicted_classes != y_test).mean()
        if dropped_index is None:
            metrics["test error rate all inputs"] = error_rate
            metrics["importance"] = mlprune.sensitivity(model, X).importance(scale="range")
        else:
            metrics[f"test error rate without x{dropped_index + 1}"] = error_rate
    metrics["least significant"] = (metrics["importance"].argmin() + 1,)
    metrics["correlation"] = mlprune.correlation(X, targets).importance
    metrics["gap in correlation"] = str(mlprune.largest_gap(metrics["correlation"]).found)
    return metrics


def run_ishigami(seed: int) -> Metrics:
    """Compare mean squared derivatives with their exact values. This is not from the paper."""
    model = mlprune.MLPRegressor(
        (16, 12), solver="lm", max_iter=200, early_stopping=False, random_state=seed
    )
    model.fit(*problems.make_ishigami(3000, seed))
    X_test, _ = problems.make_ishigami(400_000, _TEST_SEED_OFFSET + seed)
    mean_squares = mlprune.sensitivity(model, X_test).msa[0] ** 2
    metrics = {
        f"mean squared derivative with respect to x{number}": value
        for number, value in enumerate(mean_squares, 1)
    }
    relative_errors = np.abs(mean_squares / problems.ISHIGAMI_MEAN_SQUARED_DERIVATIVES - 1)
    metrics["worst relative error"] = relative_errors.max()
    return metrics
