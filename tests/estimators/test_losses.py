"""Test the Poisson, Gamma, Tweedie and quantile losses from `fit` to the exports."""

import numpy as np
import pandas as pd
import pytest
from exports import run_c, run_onnx, run_torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import linear_model, neural_network
from sklearn.metrics import d2_pinball_score, d2_tweedie_score, mean_poisson_deviance

import mlprune
from mlprune import MLPRegressor, PrunedMLPRegressor
from mlprune.preparation import _raw_data
from mlprune.report import write_report

QUANTILES = (0.05, 0.5, 0.95)
POISSON_OPTIONS = {"loss": "poisson", "exposure": "years", "max_iter": 30, "random_state": 0}


def generate_claims(row_count, seed=0):
    """Return policies, their claim counts and their true rates."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "risk": rng.uniform(-2, 2, row_count),
            "years": rng.uniform(0.01, 2, row_count),
            "region": rng.choice(["north", "south"], row_count),
            "noise": rng.normal(size=row_count),
        }
    )
    rates = np.exp(np.abs(X.risk) - 1.5 + 0.7 * (X.region == "north")).to_numpy()
    return X, rng.poisson(rates * X.years), rates


def generate_heteroscedastic(row_count, seed=0):
    """Return inputs, targets and their true quantiles. The second input sets only the noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 1, (row_count, 3))
    distribution = stats.norm(3 * X[:, :1], 0.1 + X[:, 1:2])
    return X, distribution.rvs(random_state=rng).ravel(), distribution.ppf(QUANTILES)


X, COUNTS, _ = generate_claims(4000)
X_TEST, TEST_COUNTS, TEST_RATES = generate_claims(4000, seed=1)


@pytest.fixture(scope="module")
def count_model():
    return PrunedMLPRegressor(**POISSON_OPTIONS).fit(X, COUNTS)


@pytest.fixture(scope="module")
def quantile_model():
    inputs, targets, _ = generate_heteroscedastic(4000)
    estimator = PrunedMLPRegressor(loss="quantile", quantile=QUANTILES, max_iter=40, random_state=0)
    return estimator.fit(inputs, targets)


def test_poisson_model_recovers_the_rates_and_is_balanced(count_model):
    assert count_model.model_.columns == ["risk", "years", "region"]
    assert "years" not in count_model.network_.input_names
    rates = count_model.predict(X_TEST) / X_TEST.years
    assert np.abs(rates / TEST_RATES - 1).mean() < 0.1
    assert count_model.predict(X).sum() == pytest.approx(COUNTS.sum(), rel=1e-4)
    assert_allclose(count_model.predict(X_TEST.assign(years=1 / 365)), rates / 365)


def test_reported_metrics_are_those_of_the_poisson_loss(count_model):
    scores = count_model.evaluation_.scores
    constant = np.full(len(X), COUNTS.sum() / X.years.sum())
    deviance = mean_poisson_deviance(COUNTS / X.years, constant, sample_weight=X.years)
    assert scores["constant"].deviance == pytest.approx((deviance,), rel=0.01)
    assert scores["constant"].error == pytest.approx(1, rel=0.01)
    rates = count_model.predict(X_TEST) / X_TEST.years
    expected = d2_tweedie_score(
        TEST_COUNTS / X_TEST.years, rates, sample_weight=X_TEST.years, power=1
    )
    assert count_model.score(X_TEST, TEST_COUNTS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("solver", ["lm", "lbfgs"])
@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
def test_network_without_hidden_layers_is_a_glm(loss, power, solver, rng):
    inputs = rng.normal(size=(500, 2))
    y = rng.gamma(2, np.exp(inputs @ [0.5, -0.3]))
    model = MLPRegressor((), loss=loss, solver=solver, early_stopping=False).fit(inputs, y)
    glm = linear_model.TweedieRegressor(power=power, link="log", alpha=0, tol=1e-9).fit(inputs, y)
    expected = glm.predict(inputs)
    assert_allclose(model.predict(inputs), expected * y.sum() / expected.sum(), rtol=2e-3)


@pytest.mark.parametrize("estimator_class", [MLPRegressor, PrunedMLPRegressor])
def test_weighted_costs_in_a_stream_are_balanced(estimator_class, monkeypatch, rng):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 1000)
    frame = X.assign(cost=rng.gamma(COUNTS, 800))
    weights = rng.uniform(0, 2, len(X))
    chunks = [frame[start : start + 1000] for start in range(0, len(X), 1000)]
    estimator = estimator_class(**POISSON_OPTIONS | {"loss": "tweedie", "max_iter": 10})
    predictions = estimator.fit(chunks, "cost", sample_weight=weights).predict(X)
    assert predictions.min() > 0
    assert weights @ predictions == pytest.approx(weights @ frame.cost, rel=1e-4)


def test_quantiles_are_calibrated_and_keep_the_column_of_the_noise_level(quantile_model):
    inputs, targets, expected = generate_heteroscedastic(20_000, seed=1)
    predictions = quantile_model.predict(inputs)
    assert quantile_model.get_support().tolist() == [True, True, False]
    assert np.abs(predictions - expected).mean() < 0.08
    assert_allclose((targets[:, None] <= predictions).mean(axis=0), QUANTILES, atol=0.025)


def test_score_of_one_quantile_is_its_d2():
    inputs, targets, _ = generate_heteroscedastic(1000)
    model = MLPRegressor(loss="quantile", quantile=0.8, max_iter=20).fit(inputs, targets)
    expected = d2_pinball_score(targets, model.predict(inputs), alpha=0.8)
    assert model.score(inputs, targets) == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")
@pytest.mark.parametrize("run_export", [run_torch, run_onnx, run_c])
def test_quantiles_never_cross(quantile_model, run_export, tmp_path, rng):
    model = quantile_model.model_
    inputs = rng.normal(0, 30, (500, 2))
    assert (np.diff(model.network.predict(model.encode(inputs))) < 0).any()
    predictions = run_export(model, inputs, tmp_path)
    assert (np.diff(predictions) >= 0).all()
    assert_allclose(predictions, model.predict(inputs), atol=1e-8)


@pytest.mark.parametrize(
    ("run_export", "options", "tolerance"),
    [
        (run_torch, {}, 1e-9),
        (run_onnx, {}, 1e-9),
        (run_c, {"X": X}, 1e-9),
        (run_c, {"X": X, "dtype": "int16"}, 0.01),
    ],
)
def test_exports_multiply_by_the_exposure(count_model, run_export, options, tolerance, tmp_path):
    rows = X_TEST[:100].copy()
    expected = count_model.predict(rows)
    rows.loc[:2, "years"] = [0, -1, np.nan]
    expected[:3] = np.nan
    assert_allclose(run_export(count_model, rows, tmp_path, **options)[:, 0], expected, tolerance)


def test_exposure_survives_saving_importing_and_pruning(tmp_path):
    numeric = X[["risk", "years"]]
    model = MLPRegressor((12,), **POISSON_OPTIONS).fit(numeric, COUNTS)
    expected = model.predict(numeric)
    mlprune.save(model, tmp_path / "model.npz")
    mlprune.to_onnx(model, tmp_path / "model.onnx")
    for source in (
        mlprune.load(tmp_path / "model.npz"),
        tmp_path / "model.onnx",
        mlprune.to_torch(model),
    ):
        assert_allclose(mlprune.as_model(source).predict(numeric), expected, 1e-6)
    for y in (None, COUNTS):
        pruned = mlprune.prune(model, X, y).model
        assert pruned.to_estimator().get_params()["exposure"] == "years"
        assert np.abs(pruned.predict(X) / expected - 1).mean() < 0.2


@pytest.mark.parametrize("run_export", [run_torch, run_onnx, run_c])
def test_rate_without_signal_is_a_constant_times_the_exposure(run_export, tmp_path, rng):
    rows = X[["noise", "years"]][:500]
    y = rng.poisson(rows.years)
    with pytest.warns(mlprune.NoSignalWarning):
        model = PrunedMLPRegressor(**POISSON_OPTIONS | {"max_iter": 5}).fit(rows, y)
    expected = rows.years * y.sum() / rows.years.sum()
    assert_allclose(model.predict(rows), expected, 1e-5)
    assert_allclose(run_export(model, rows, tmp_path)[:, 0], expected, 1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_poisson_mlp_is_pruned_by_its_deviance(rng):
    inputs = rng.normal(size=(2000, 4))
    y = rng.poisson(np.exp(inputs[:, 0] - 1))
    source = neural_network.MLPRegressor(
        loss="poisson", hidden_layer_sizes=(16,), max_iter=50, random_state=0
    )
    result = mlprune.prune(source.fit(inputs, y), inputs, y)
    assert result.model.columns == [0]
    assert result.model.predict(inputs).sum() == pytest.approx(y.sum(), rel=1e-3)
    assert result.evaluation.scores["pruned"].deviance is not None


def test_analyses_describe_the_rate(count_model):
    result = mlprune.attributions(count_model, X_TEST[:20])
    assert result.input_names == ("risk", "region")
    rates = count_model.predict(X_TEST[:20]) / X_TEST.years[:20]
    assert_allclose(result.values.sum(axis=2)[:, 0] + result.base, rates)
    assert mlprune.sensitivity(count_model, X_TEST).input_names == ("risk", "region")


def test_significance_uses_the_estimators_loss():
    result = mlprune.significance(MLPRegressor(**POISSON_OPTIONS), X, COUNTS, fdr=0.001, cv=2)
    assert result.selected.tolist() == [True, False, True, False]
    assert result.loss_name == "poisson"
    inputs, targets, _ = generate_heteroscedastic(2000)
    estimator = MLPRegressor(loss="quantile", quantile=QUANTILES, max_iter=30)
    result = mlprune.significance(estimator, inputs, targets, fdr=0.001, cv=2)
    assert result.selected.tolist() == [True, True, False]


def test_report_names_the_loss(count_model, quantile_model, tmp_path):
    for model, text in ((count_model, "Poisson deviance"), (quantile_model, "coverage of y q0.95")):
        write_report(model, tmp_path / "report.html")
        assert text in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"loss": "poisson"}, {"y": -1}, "-1, where loss='poisson' needs a non-negative.*index 3"),
        ({"loss": "gamma"}, {"y": 0}, "0, where loss='gamma' needs a positive"),
        (POISSON_OPTIONS, {"years": 0}, "exposure 0, which is not a positive.*index 3.*'years'"),
        (POISSON_OPTIONS, {"years": np.nan}, "exposure nan"),
        ({"loss": "poisson", "exposure": "region"}, {}, "'region' is not numeric"),
        ({"loss": "poisson", "exposure": "months"}, {}, "unknown column: 'months'"),
        ({"loss": "poisson", "exposure": np.ones(50)}, {}, "name or index of a column"),
        ({"exposure": "years"}, {}, "exposure needs loss='poisson'"),
        ({"quantile": 0.9}, {}, "quantile needs loss='quantile'"),
        ({"loss": "quantile", "quantile": 1}, {}, "strictly between 0 and 1"),
        ({"loss": "quantile", "quantile": (0.9, 0.1)}, {}, "increasing order"),
        ({"loss": "quantile", "solver": "lm"}, {}, "smooth loss"),
        ({"loss": "tweedie", "tweedie_power": 0.5}, {}, "tweedie_power must be"),
        ({"loss": "huber"}, {}, "loss must be"),
    ],
)
def test_invalid_input_is_rejected(options, changes, message):
    frame = X[:50].assign(y=COUNTS[:50] + 1.0)
    for column, value in changes.items():
        frame.loc[3, column] = value
    with pytest.raises(ValueError, match=message):
        PrunedMLPRegressor(**options).fit(frame, "y")


def test_predict_needs_a_positive_exposure(count_model):
    with pytest.raises(ValueError, match="exposure -1"):
        count_model.predict(X.assign(years=-1))
    with pytest.raises(ValueError, match="years"):
        count_model.predict(X.drop(columns="years"))
