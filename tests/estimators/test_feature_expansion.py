"""Knots, calendar features and target encoding: training, export and derivatives by raw column."""

import numpy as np
import pandas as pd
import pytest
from exports import EXPORT_RUNNERS
from numpy.testing import assert_allclose
from sklearn.metrics import root_mean_squared_error

import mlprune
from mlprune import MLPRegressor, PrunedMLPRegressor


@pytest.fixture(scope="module")
def sawtooth_case():
    """A model of a piecewise-linear target, and test rows."""
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 12, size=(2600, 3)) * [1, 1, 100] + [0, 0, 5000]
    sawtooth = np.abs(X[:, 0] % 2 - 1)
    ramp = np.where(X[:, 2] > 5600, X[:, 0] / 12, 0)
    y = sawtooth + ramp + 0.03 * rng.normal(size=2600)
    model = PrunedMLPRegressor(max_iter=40, random_state=0).fit(X[:2000], y[:2000])
    return model, X[2000:], y[2000:]


@pytest.fixture(scope="module")
def calendar_case():
    """A model with calendar features and a target encoding, and rows with an unseen level."""
    rng = np.random.default_rng(0)
    hours = rng.integers(-9000, 9000, size=1500)
    level_indices = rng.integers(60, size=1500)
    X = pd.DataFrame({"when": pd.to_datetime(hours, unit="h"), "a": rng.normal(size=1500)})
    weekend_effect = np.where(X.when.dt.dayofweek > 4, 1, 0)
    level_effect = rng.normal(size=60)[level_indices]
    y = weekend_effect + X.when.dt.hour / 12 + np.where(X.a > 0, 1, 0) + level_effect
    X["kind"] = [f"k{index}" for index in level_indices]
    X = X.mask(rng.random(X.shape) < 0.02)
    model = PrunedMLPRegressor(max_iter=10, random_state=0).fit(X, y)
    X.loc[3, "kind"] = "new"
    return model, X[:200]


def test_knots_are_repeated_columns_with_learned_functions(sawtooth_case):
    model, X, y = sawtooth_case
    result = model.result_
    predictions = model.predict(X)
    assert set(result.kept_inputs) == {0, 2}
    assert len(result.kept_inputs) <= 8
    assert root_mean_squared_error(y, predictions) < 0.13
    inputs = X[:, result.kept_inputs]
    assert_allclose(result.network.predict(inputs).ravel(), predictions)
    assert_allclose(mlprune.as_model(result.network).predict(inputs), predictions)
    assert result.network.knot_counts.max() > 10
    assert result.model.n_parameters == result.evaluation.scores["pruned"].n_parameters


def test_sensitivity_matches_finite_differences_by_raw_column(sawtooth_case):
    model, X, _ = sawtooth_case
    X = X + 1e-4  # Some training rows lie on a knot, where there is no derivative.
    steps = 1e-7 * np.diag(X.std(axis=0))[[0, 2]]
    derivatives = np.array(
        [(model.predict(X + step) - model.predict(X - step)) / (2 * step.sum()) for step in steps]
    )
    result = mlprune.sensitivity(model, X)
    assert_allclose(result.mean[0], derivatives.mean(axis=1), rtol=1e-3, atol=1e-3)
    assert_allclose(result.msa[0], np.sqrt(np.mean(derivatives**2, axis=1)), rtol=1e-3)
    assert_allclose(result.inputs.std, X[:, [0, 2]].std(axis=0), rtol=0.1)
    jacobian = model.network_.jacobian(X[:, model.input_columns_])[:, 0]
    assert_allclose(jacobian[:, model.input_columns_ == 0].sum(axis=1), derivatives[0], atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"knots": 0}, {"hidden_layer_sizes": (8,)}, {"method": "gap"}, {"solver": "lbfgs"}]
)
def test_explicit_options_disable_knots(sawtooth_case, options):
    _, X, y = sawtooth_case
    model = PrunedMLPRegressor(max_iter=3, random_state=0, **options).fit(X, y)
    assert len(model.result_.encoding.inputs) == 3
    assert model.network_.knot_positions is None


def test_knots_with_an_unsupported_method_are_rejected(sawtooth_case):
    _, X, y = sawtooth_case
    with pytest.raises(ValueError, match="knots need method='auto'"):
        PrunedMLPRegressor(knots=4, method="svd").fit(X, y)


def test_input_clipping_rejects_infinity_and_reversed_bounds():
    network = mlprune.Network([[[1.0]]], [[0.0]], ["identity"], input_low=[0], input_high=[1])
    assert network.predict([[-3], [0.5], [7]]).ravel().tolist() == [0, 0.5, 1]
    with pytest.raises(ValueError, match="infinity at row index 1"):
        network.predict([[0], [np.inf]])
    with pytest.raises(ValueError, match="must not exceed input_high"):
        network.replace(input_low=[2])


def test_calendar_features_extrapolate_past_the_last_date(rng):
    hours = np.sort(rng.integers(35_000, size=3000))
    dates = pd.Timestamp("1968-01-01") + pd.to_timedelta(hours, "h")
    season_effect = 3 * np.sin(2 * np.pi * dates.dayofyear / 365)
    signal = season_effect + np.where(dates.dayofweek > 4, 2, 0) + np.where(dates.hour > 8, 1, 0)
    X = pd.DataFrame({"when": dates, "a": rng.normal(size=3000)})
    y = signal + rng.normal(0, 0.1, 3000)
    model = PrunedMLPRegressor(max_iter=40, random_state=0).fit(X[:2400], y[:2400])
    assert model.model_.columns == ["when"]
    assert root_mean_squared_error(y[2400:], model.predict(X[2400:])) < 0.25
    assert mlprune.sensitivity(model, X).importance() == pytest.approx([1], abs=0.3)


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
def test_exports_and_saved_files_accept_raw_dates_and_levels(calendar_case, run_export, tmp_path):
    model, X = calendar_case
    features = model.model_.encoding.inputs
    assert any(feature.period for feature in features)
    assert any(len(feature.level_values) == 60 for feature in features)
    mlprune.save(model, tmp_path / "m.npz")
    X_in_seconds = X.assign(when=(X.when - pd.Timestamp(0)).dt.total_seconds())
    outputs = run_export(mlprune.load(tmp_path / "m.npz"), X_in_seconds, tmp_path)
    assert_allclose(outputs[:, 0], model.predict(X), atol=1e-9)
    if (tmp_path / "m.onnx").exists():
        assert mlprune.as_model(tmp_path / "m.onnx") == model.model_


@pytest.mark.parametrize("estimator_class", [PrunedMLPRegressor, MLPRegressor])
def test_target_encoding_learns_thousands_of_levels(estimator_class, rng):
    level_indices = rng.integers(2000, size=22_000)
    levels = [f"k{index}" for index in level_indices]
    X = pd.DataFrame({"a": rng.normal(size=22_000), "kind": levels})
    y = 2 * X.a + rng.normal(size=2000)[level_indices] + 0.1 * rng.normal(size=22_000)
    model = estimator_class(max_iter=10, random_state=0).fit(X[:20_000], y[:20_000])
    assert root_mean_squared_error(y[20_000:], model.predict(X[20_000:])) < 0.2
    assert 1990 < model.model_.n_parameters - model.network_.n_parameters < 2100
    unseen_rows = pd.DataFrame({"a": [1.0, 1.0], "kind": ["never seen", None]})
    assert_allclose(model.predict(unseen_rows), 2, atol=0.4)


def test_target_encoding_of_noise_does_not_leak_the_target(rng):
    X = pd.DataFrame({"a": rng.normal(size=1500), "kind": rng.integers(400, size=1500)})
    X["kind"] = X.kind.astype("category")
    model = PrunedMLPRegressor(max_iter=30, random_state=0).fit(X, X.a + rng.normal(size=1500))
    assert model.model_.columns == ["a"]
    assert model.evaluation_.scores["unpruned"].rmse[0] > 0.93
