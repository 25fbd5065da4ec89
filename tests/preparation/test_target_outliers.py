"""Extreme targets are excluded only if they are isolated and no column explains them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import mlprune
from mlprune.preparation import prepare_data

ROW_COUNT = 3000


def make_regression(rng):
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["size", "risk", "age"])
    X["region"] = rng.choice(list("abcdefgh"), ROW_COUNT)
    X["agent"] = pd.Categorical(np.arange(ROW_COUNT) % 300)
    return X, 100 + 20 * X["size"].to_numpy() + 5 * rng.normal(size=ROW_COUNT)


def find_excluded_rows(X, y, **options):
    prepared = prepare_data(X, y, task="regression", seed=0, max_level_count=24, **options)
    return np.setdiff1d(np.arange(len(X)), prepared.dataset.raw_data.row_indices)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("condition", "extreme_count"),
    [
        ("risk > 1", 8),
        ("risk < -2", 4),
        ("abs(risk) > 1.5", 8),
        ("region == 'c'", 7),
        ("agent == 299", 3),
        ("risk * age > 0", 20),
    ],
)
def test_extreme_targets_that_depend_on_columns_are_kept(condition, extreme_count, seed):
    rng = np.random.default_rng(seed)
    X, y = make_regression(rng)
    y[rng.choice(X.query(condition).index, extreme_count, replace=False)] += 20_000
    assert len(find_excluded_rows(X, y)) == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("values", [[99_999], [-9999] * 25, [11_000, 12_000, 13_000]])
def test_typing_errors_and_missing_value_codes_are_excluded(values, seed):
    rng = np.random.default_rng(seed)
    X, y = make_regression(rng)
    row_indices = np.sort(rng.choice(ROW_COUNT, len(values), replace=False))
    y[row_indices] = values
    assert_array_equal(find_excluded_rows(X, y), row_indices)


def test_extreme_target_that_the_source_model_predicts_is_kept(rng):
    X = rng.uniform(-1, 1, size=(500, 2))
    X[5] = [1, 1.01]
    network = mlprune.Network(
        [[[1, 1], [0, 1]], [[1], [1e5]]], [[0, -2], [0]], ["relu", "identity"]
    )
    source = mlprune.as_model(network)
    y = source.predict(X)
    y[9] = -9999
    assert_array_equal(find_excluded_rows(X, y, source_model=source), [9])
