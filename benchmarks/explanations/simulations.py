"""Simulate datasets with correlated columns, in which the relevant columns are known."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

ROW_COUNT = 600
COLUMN_COUNT = 12
_ADJACENT_CORRELATION = 0.8


class Simulation(NamedTuple):
    """A simulated dataset, with the indices of the columns that `y` depends on."""

    X: pd.DataFrame
    y: np.ndarray
    relevant_indices: list[int]
    sample_groups: np.ndarray | None = None

    @property
    def is_classification(self) -> bool:
        return self.y.dtype.kind == "i"


def _draw_correlated_inputs(
    rng: Generator, row_count: int = ROW_COUNT, column_count: int = COLUMN_COUNT
) -> np.ndarray:
    """Draw standard normal columns with an AR(1) correlation matrix."""
    lags = np.abs(np.subtract.outer(range(column_count), range(column_count)))
    cholesky_factor = np.linalg.cholesky(_ADJACENT_CORRELATION**lags)
    return rng.normal(size=(row_count, column_count)) @ cholesky_factor.T


def _make_regression(
    rng: Generator,
    X: np.ndarray,
    signal: np.ndarray,
    relevant_indices: list[int],
    sample_groups: np.ndarray | None = None,
) -> Simulation:
    """Return a simulation whose target is `signal` plus standard normal noise."""
    return Simulation(
        X=pd.DataFrame(X).add_prefix("x"),
        y=signal + rng.normal(size=len(X)),
        relevant_indices=relevant_indices,
        sample_groups=sample_groups,
    )


def simulate_correlated(rng: Generator) -> Simulation:
    """Simulate a linear target of four columns."""
    X = _draw_correlated_inputs(rng)
    relevant_indices = [1, 4, 7, 10]
    signal = X[:, relevant_indices] @ [1, -0.6, 0.4, 0.3]
    return _make_regression(rng, X, signal, relevant_indices)


def simulate_nonlinear(rng: Generator) -> Simulation:
    """Simulate an additive nonlinear target. The last column is a noisy square of column 4."""
    X = _draw_correlated_inputs(rng)
    X[:, -1] = X[:, 4] ** 2 + 0.7 * rng.normal(size=len(X))
    signal = np.sin(2 * X[:, 1]) + 0.4 * X[:, 4] ** 2 + 0.6 * abs(X[:, 7])
    return _make_regression(rng, X, signal, relevant_indices=[1, 4, 7])


def simulate_interacting(rng: Generator) -> Simulation:
    """Simulate a target that is the sum of two pairwise interactions."""
    X = _draw_correlated_inputs(rng)
    signal = 0.8 * X[:, 1] * X[:, 7] + 0.5 * X[:, 4] * np.where(X[:, 10] > 0, 1, 0)
    return _make_regression(rng, X, signal, relevant_indices=[1, 4, 7, 10])


def simulate_categorical(rng: Generator) -> Simulation:
    """Simulate a binary target, with three columns that are binned into four categories."""
    X = _draw_correlated_inputs(rng)
    bin_indices = np.digitize(X, [-0.7, 0, 0.7])
    category_effects = np.array([1, -1, 0, 1])
    logits = 1.5 * X[:, 1] + category_effects[bin_indices[:, 4]] - X[:, 9]
    frame = pd.DataFrame(X).add_prefix("x")
    categories = np.array(["a", "b", "c", "d"])
    for index in (2, 4, 5):
        frame[f"x{index}"] = categories[bin_indices[:, index]]
    is_positive = logits + rng.logistic(size=len(X)) > 0
    return Simulation(X=frame, y=is_positive.astype(int), relevant_indices=[1, 4, 9])


def simulate_grouped(rng: Generator) -> Simulation:
    """Simulate 60 subjects with random intercepts. The last four columns are subject-level."""
    rows_per_subject = 10
    subject_count = ROW_COUNT // rows_per_subject
    subject_indices = np.arange(ROW_COUNT) // rows_per_subject
    row_inputs = _draw_correlated_inputs(rng, ROW_COUNT, 8)
    subject_inputs = _draw_correlated_inputs(rng, subject_count, 4)
    X = np.hstack([row_inputs, subject_inputs[subject_indices]])
    intercepts = 0.7 * rng.normal(size=subject_count)
    relevant_indices = [1, 4, 8]
    signal = X[:, relevant_indices] @ [0.8, 0.5, 1] + intercepts[subject_indices]
    return _make_regression(rng, X, signal, relevant_indices, sample_groups=subject_indices)


SIMULATIONS: dict[str, Callable[[Generator], Simulation]] = {
    "correlated": simulate_correlated,
    "nonlinear": simulate_nonlinear,
    "interacting": simulate_interacting,
    "categorical": simulate_categorical,
    "grouped": simulate_grouped,
}
