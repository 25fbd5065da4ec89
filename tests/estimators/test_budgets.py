"""Limits on the parameter count and on the total cost of the selected features."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from twins import make_random_network

import mlprune
from mlprune import PrunedMLPClassifier, PrunedMLPRegressor, plot

FAST_OPTIONS = {
    "hidden_layer_sizes": (16,),
    "activation": "relu",
    "max_iter": 40,
    "random_state": 0,
}


@pytest.fixture
def sensor_data(rng):
    """A regression in which the column `lidar` is a function of the columns `a` and `b`."""
    X = pd.DataFrame(rng.normal(size=(1200, 5)), columns=["a", "b", "heat", "humidity", "noise"])
    X["lidar"] = abs(X.a - X.b)
    y = 2 * X.lidar + X.heat + 0.5 * X.humidity + rng.normal(0, 0.5, 1200)
    return X, y


def get_kept_columns(model):
    return set(model.get_feature_names_out())


@pytest.mark.parametrize(("max_parameters", "min_score"), [(8, 0.5), (40, 0.85), (300, 0.85)])
@pytest.mark.parametrize("estimator_class", [PrunedMLPRegressor, PrunedMLPClassifier])
def test_max_parameters_is_respected(max_parameters, min_score, estimator_class, sensor_data):
    X, y = sensor_data
    X = X.assign(colour=np.resize(list("rgb"), len(X)))
    if estimator_class is PrunedMLPClassifier:
        y = y > y.median()
    model = estimator_class(max_parameters=max_parameters, max_iter=10, random_state=0).fit(X, y)
    assert model.model_.n_parameters == model.path_[model.step_].n_parameters
    assert model.model_.n_parameters <= max_parameters
    assert "lidar" in get_kept_columns(model)
    assert model.score(X, y) > min_score


@pytest.mark.parametrize("retrain", [True, False])
def test_larger_parameter_budget_gives_lower_error(retrain, rng):
    network = make_random_network((8, 30, 20, 2))
    X = rng.normal(size=(1500, 8))
    small_result = mlprune.prune(network, X, max_parameters=20, retrain=retrain)
    large_result = mlprune.prune(network, X, max_parameters=300, retrain=retrain)
    assert small_result.model.n_parameters <= 20
    assert 250 < large_result.model.n_parameters <= 300
    small_error = small_result.evaluation.scores["pruned"].error
    assert large_result.evaluation.scores["pruned"].error < small_error / 2


def test_parameter_budget_respects_always_keep_and_feature_groups(sensor_data):
    model = PrunedMLPRegressor(
        max_parameters=7,
        always_keep=["noise"],
        feature_groups=[["lidar", "humidity"]],
        **FAST_OPTIONS,
    ).fit(*sensor_data)
    kept_columns = get_kept_columns(model)
    assert "noise" in kept_columns
    assert ("lidar" in kept_columns) == ("humidity" in kept_columns)


@pytest.mark.parametrize(
    ("feature_costs", "expected_columns"),
    [({"lidar": 80}, {"a", "b"}), ({"a": 80}, {"lidar"}), ({"lidar": 0, "noise": 0}, {"lidar"})],
)
def test_cheapest_non_inferior_subset_is_selected(feature_costs, expected_columns, sensor_data):
    model = PrunedMLPRegressor(feature_costs=feature_costs, tolerance=0.1, **FAST_OPTIONS)
    kept_columns = get_kept_columns(model.fit(*sensor_data))
    assert kept_columns == expected_columns | {"heat", "humidity"}
    expected_price = sum(feature_costs.get(name, 1) for name in kept_columns)
    assert model.path_[model.step_].price == expected_price


@pytest.mark.parametrize(
    ("max_cost", "expected_columns"),
    [(3, {"heat", "humidity"}), (8, {"a", "b"}), (10, {"a", "b", "heat"})],
)
def test_most_accurate_subset_within_max_cost_is_selected(max_cost, expected_columns, sensor_data):
    feature_costs = {"lidar": 10, "a": 4, "b": 4, "heat": 2}
    model = PrunedMLPRegressor(feature_costs=feature_costs, max_cost=max_cost, **FAST_OPTIONS)
    assert get_kept_columns(model.fit(*sensor_data)) == expected_columns


def test_feature_group_is_charged_once_and_the_path_records_prices(sensor_data, tmp_path):
    model = PrunedMLPRegressor(
        feature_costs={"lidar": 7, "a": 5, "b": 5},
        feature_groups=[["a", "b"]],
        tolerance=0.1,
        **FAST_OPTIONS,
    )
    mlprune.save(model.fit(*sensor_data), tmp_path / "model.npz")
    loaded = mlprune.load(tmp_path / "model.npz")
    assert get_kept_columns(loaded) == {"a", "b", "heat", "humidity"}
    assert loaded.path_.to_frame().price[[0, loaded.step_]].tolist() == [15, 7]
    assert plot.error_path(loaded, ax=Figure().subplots()).get_xlabel() == "price"


def test_prune_accepts_feature_costs(sensor_data):
    X, y = sensor_data
    source = mlprune.MLPRegressor((16,), random_state=0).fit(X, y)
    result = mlprune.prune(source, X, y, feature_costs={"lidar": 80}, max_cost=4)
    assert set(result.model.columns) == {"a", "b", "heat", "humidity"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_parameters": 5}, "cannot be met.* 6 parameters"),
        ({"max_cost": 0.5}, "cannot be met: the cheapest choice costs 1"),
        ({"max_cost": 5, "feature_costs": {"a": 6}, "always_keep": "a"}, "always_keep costs 6"),
        ({"feature_costs": {"radar": 1}}, "unknown column: 'radar'"),
        ({"feature_costs": {"a": -1}}, "cost of 'a'"),
        ({"feature_costs": [1, 2]}, "costs of all 6"),
        ({"max_cost": 3, "n_features_to_select": 2}, "not both"),
        ({"max_parameters": 50, "method": "gap"}, "needs method='auto'"),
    ],
)
def test_invalid_budget_is_rejected(options, message, sensor_data):
    with pytest.raises(ValueError, match=message):
        PrunedMLPRegressor(**options).fit(*sensor_data)
