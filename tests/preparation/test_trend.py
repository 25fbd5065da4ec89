"""The trend of a date is used if it predicts later rows, and is otherwise reported."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

import mlprune
from mlprune.preparation import expand_features, prepare_data

DAY_COUNT = 900


def make_daily_data(compute_trend, rng):
    X = pd.DataFrame({"day": pd.date_range("2021-03-01", periods=DAY_COUNT)})
    X["x"] = rng.normal(size=DAY_COUNT)
    trend = compute_trend(np.linspace(0, 1, DAY_COUNT))
    return X, X.x + trend + 0.3 * rng.normal(size=DAY_COUNT)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("compute_trend", "expected_use"),
    [
        (lambda time: 3 * time, "linear"),
        (lambda time: 2.0 * (time > 0.3), "clipped"),
        (lambda time: 2 * np.sin(np.pi * time), "unstable_trend"),
        (lambda time: np.sin(2 * np.pi * time * DAY_COUNT / 365), None),
        (np.zeros_like, None),
    ],
)
def test_trend_is_an_input_only_if_it_predicts_later_rows(compute_trend, expected_use, seed):
    X, y = make_daily_data(compute_trend, np.random.default_rng(seed))
    dataset = prepare_data(X, y, task="regression", seed=0).dataset
    row_indices = np.arange(DAY_COUNT)
    dataset = expand_features(dataset, row_indices, [], datetime_columns=[0])
    first_feature = dataset.model.encoding.inputs[0]
    actual_use = dataset.skipped_columns[0].code if dataset.skipped_columns else None
    if not first_feature.period:
        actual_use = "linear" if first_feature.high == np.inf else "clipped"
    assert actual_use == expected_use


def test_linear_trend_is_extrapolated(rng):
    X, y = make_daily_data(lambda time: 6 * time, rng)
    model = mlprune.PrunedMLPRegressor(max_iter=10, random_state=0).fit(X[:750], y[:750])
    assert model.model_.columns == ["day", "x"]
    assert root_mean_squared_error(y[750:], model.predict(X[750:])) < 0.6


def test_significance_reports_a_date_that_the_estimator_ignores(rng):
    X, y = make_daily_data(lambda time: 3 * time, rng)
    result = mlprune.significance(mlprune.MLPRegressor((2,), max_iter=3), X, y, cv=2)
    assert result.diagnostics[-1].values == {"column": "day", "reason_code": "datetime_column"}
