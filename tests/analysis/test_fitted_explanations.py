"""Test the importances, interactions, backgrounds and metrics that a fitted model provides."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import average_precision_score
from twins import make_random_network

import mlprune
from mlprune import MLPRegressor, PrunedMLPClassifier, PrunedMLPRegressor, plot


def test_importance_is_the_root_of_the_total_sobol_index(rng):
    X = rng.normal(size=(4000, 3))
    X[:12, 1] = 80
    effects = np.column_stack([X[:, 0], 0.3 * X[:, 1].clip(max=3), 0.6 * np.sign(X[:, 2])])
    model = PrunedMLPRegressor(max_iter=20, random_state=0).fit(X, effects.sum(axis=1))
    expected = effects.std(axis=0) / effects.sum(axis=1).std()
    assert_allclose(model.feature_importances_, expected, atol=0.04)


def test_importance_follows_the_sample_weights(rng):
    X = rng.normal(size=(2000, 2))
    X[:1000, 0] = 0
    X[1000:, 1] = 0
    weights = np.repeat([9, 1], 1000)
    model = MLPRegressor((), solver="lm").fit(X, X.sum(axis=1), sample_weight=weights)
    assert_allclose(model.feature_importances_, np.sqrt([0.1, 0.9]), atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_relu_network_ranks_the_interacting_pair_first(seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 1, (600, 5))
    y = 2 * X[:, 0] + np.sin(3 * X[:, 1]) + X[:, 2] * X[:, 3]
    model = MLPRegressor(random_state=seed).fit(X, y)
    result = mlprune.interactions(model, X)
    assert result.to_frame().loc[0, ["first", "second"]].tolist() == ["x2", "x3"]
    assert result.mean[0, 2, 3] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("layer_sizes", [(3, 8, 5, 2), (7, 4, 2)])
def test_automatic_step_takes_mixed_differences_toward_the_mean(layer_sizes, rng):
    network = make_random_network(layer_sizes, "relu", scaled=True)
    X = rng.normal(size=(50, network.n_inputs))
    steps = np.where(X.mean(axis=0) < X, -1, 1) * X.std(axis=0)
    first, second = (steps * (np.arange(network.n_inputs) == index) for index in (0, 2))
    differences = network.predict(X + first + second) + network.predict(X)
    differences -= network.predict(X + first) + network.predict(X + second)
    quotients = differences / (steps[:, [0]] * steps[:, [2]])
    result = mlprune.interactions(network, X)
    assert_allclose(result.mean[:, 2, 0], quotients.mean(axis=0), atol=1e-12)
    assert_allclose(result.rms[:, 0, 2], np.sqrt(np.mean(quotients**2, axis=0)), atol=1e-12)


@pytest.mark.parametrize("estimator_class", [MLPRegressor, PrunedMLPRegressor])
def test_stored_background_makes_attributions_independent_of_the_batch(
    estimator_class, tmp_path, rng
):
    X = rng.normal(size=(1500, 3))
    model = estimator_class(max_iter=20, random_state=0).fit(X, X[:, 0] ** 2 + X[:, 1] * X[:, 2])
    mlprune.save(model, tmp_path / "model.npz")
    batch = mlprune.attributions(model, X[:200])
    single = mlprune.attributions(mlprune.load(tmp_path / "model.npz"), X[7:8])
    assert_allclose(single.values[0], batch.values[7], atol=1e-12)
    assert batch.base[0] == pytest.approx(model.predict(X).mean(), abs=0.1)
    assert not np.isin(model.model_.encoding.background, X).any()


def test_class_weights_are_disclosed_and_do_not_inflate_the_precision(rng):
    X = rng.normal(size=(6000, 1))
    y = 1.5 * X[:, 0] + rng.logistic(size=6000) > 3.5
    model = PrunedMLPClassifier(class_weight="balanced", max_iter=10, random_state=0).fit(X, y)
    expected = average_precision_score(y, X[:, 0])
    assert model.evaluation_.scores["pruned"].average_precision == pytest.approx(expected, abs=0.03)
    assert model.evaluation_.format_heading().startswith("Class-weighted errors")
    _, frequencies, row_counts = model.evaluation_.held_out.calibration.T
    assert np.average(frequencies, weights=row_counts) == pytest.approx(y.mean(), rel=0.01)


def test_calibration_curve_applies_sample_weights(rng):
    X = rng.normal(size=(3000, 1))
    y = X[:, 0] + rng.logistic(size=3000) > 0
    estimator = PrunedMLPClassifier(max_iter=10, random_state=0)
    estimator.fit(X, y, sample_weight=np.where(y, 1, 8))
    probabilities, frequencies, _ = estimator.evaluation_.held_out.calibration.T
    assert_allclose(frequencies, probabilities, atol=0.08)


def test_response_plot_shows_a_rare_strong_level_and_omits_an_outlier(rng):
    levels = [f"{index:02}" for index in range(14)]
    X = pd.DataFrame({"level": rng.choice(levels, 2000, p=[0.075] * 13 + [0.025])})
    X["ratio"] = np.append(rng.random(1999), 500)
    y = 3 * (X.level == "13") + X.ratio.clip(upper=1)
    model = MLPRegressor((6,), max_iter=20, random_state=0).fit(X, y)
    curves = mlprune.response_curves(model, X)
    level_axes, ratio_axes = plot.response_curves(curves, columns=["level", "ratio"])
    assert "13" in [label.get_text() for label in level_axes.get_xticklabels()]
    assert 0.99 < ratio_axes.get_xlim()[1] < 1.1
    assert curves["ratio"].grid[-1] == 500
    assert plot.response_surface(curves).get_ylim()[1] < 1.1
