"""Compute a p-value for each column of a simulation, by three five-fold significance tests."""

import warnings
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics, model_selection, neural_network
from sklearn.base import BaseEstimator

import mlprune
from benchmarks.explanations.simulations import Simulation

_FOLD_COUNT = 5
_PROBABILITY_EPSILON = 1e-7


def _make_estimator(library: ModuleType, simulation: Simulation) -> BaseEstimator:
    """Return the default `MLPClassifier` or `MLPRegressor` of `library`."""
    if simulation.is_classification:
        return library.MLPClassifier(random_state=0)
    return library.MLPRegressor(random_state=0)


def _make_folds(simulation: Simulation) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and validation indices of each fold, without splitting sample groups."""
    sample_groups = simulation.sample_groups
    if sample_groups is None:
        sample_groups = np.arange(len(simulation.y))
    return list(model_selection.GroupKFold(_FOLD_COUNT).split(simulation.X, groups=sample_groups))


def compute_mlprune_p_values(simulation: Simulation) -> np.ndarray:
    """Run `mlprune.significance` with a default estimator."""
    estimator = _make_estimator(mlprune, simulation)
    result = mlprune.significance(estimator, simulation.X, simulation.y, simulation.sample_groups)
    return result.p_values


def compute_loco_p_values(simulation: Simulation) -> np.ndarray:
    """Run the leave-one-covariate-out test: refit mlprune's estimator without each column."""

    def compute_row_losses(X: pd.DataFrame) -> np.ndarray:
        predictions = model_selection.cross_val_predict(
            _make_estimator(mlprune, simulation),
            X,
            simulation.y,
            cv=_make_folds(simulation),
            method="predict_proba" if simulation.is_classification else "predict",
        )
        if simulation.is_classification:
            return -np.log(np.choose(simulation.y, predictions.T) + _PROBABILITY_EPSILON)
        return (predictions - simulation.y) ** 2

    baseline_losses = compute_row_losses(simulation.X)
    loss_increases = pd.DataFrame(
        {
            column: compute_row_losses(simulation.X.drop(columns=column)) - baseline_losses
            for column in simulation.X
        }
    )
    if simulation.sample_groups is not None:
        loss_increases = loss_increases.groupby(simulation.sample_groups).mean()
    return stats.ttest_1samp(loss_increases, 0, alternative="greater").pvalue


def compute_hidimstat_p_values(simulation: Simulation) -> np.ndarray:
    """Run hidimstat's `CFICV` with scikit-learn's MLP, both with default parameters.

    A categorical column is one-hot encoded, and its indicators are tested as one feature group.
    """
    from hidimstat import CFICV

    X = pd.get_dummies(simulation.X, dtype=float)
    indices_by_column: dict[str, list[int]] = {column: [] for column in simulation.X}
    for index, encoded_name in enumerate(X):
        column = encoded_name.partition("_")[0]
        indices_by_column[column].append(index)
    options: dict[str, Any] = {"features_groups": indices_by_column}
    if simulation.is_classification:
        options |= {"method": "predict_proba", "loss": metrics.log_loss}

    row_folds = np.zeros(len(X), int)
    for fold, (_, validation_indices) in enumerate(_make_folds(simulation)):
        row_folds[validation_indices] = fold
    cv = model_selection.PredefinedSplit(row_folds)
    estimator = _make_estimator(neural_network, simulation)
    test = CFICV(estimator, cv, random_state=0, n_jobs=-1, **options)
    with warnings.catch_warnings(action="ignore"):
        test.fit_importance(X.to_numpy(), simulation.y)
    return np.asarray(test.pvalues_)


SIGNIFICANCE_TESTS = {
    "mlprune": compute_mlprune_p_values,
    "hidimstat": compute_hidimstat_p_values,
    "leave one column out": compute_loco_p_values,
}
