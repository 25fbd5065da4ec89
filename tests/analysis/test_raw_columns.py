"""Tests that the analyses report by raw column, through the model's feature encoding."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, TargetEncoder
from sources import fit_source, make_shop_data

import mlprune
from mlprune import plot

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def compute_central_differences(estimator, X, column, step=1e-6):
    """Estimate the predictions' derivatives by `column`, with shape (n_rows, n_outputs)."""
    upper_predictions = estimator.predict(X.assign(**{column: X[column] + step}))
    lower_predictions = estimator.predict(X.assign(**{column: X[column] - step}))
    return (upper_predictions - lower_predictions).reshape(len(X), -1) / (2 * step)


def compute_reference_measures(derivatives):
    """Compute each sensitivity measure over the first axis of `derivatives`."""
    return {
        "msa": np.sqrt(np.mean(derivatives**2, axis=0)),
        "mean_abs": np.abs(derivatives).mean(axis=0),
        "max_abs": np.abs(derivatives).max(axis=0),
        "mean": derivatives.mean(axis=0),
        "std": derivatives.std(axis=0),
    }


@pytest.mark.parametrize(
    "source_name",
    ["usual", "dropped levels", "ordinal", "power", "log target", "power targets", "ours"],
)
def test_numeric_derivatives_match_finite_differences(source_name):
    estimator, X, _ = fit_source(source_name)
    result = mlprune.sensitivity(estimator, X)
    curves = mlprune.alpha_curves(estimator, X, alphas=[3])
    assert list(result.input_names) == mlprune.as_model(estimator).columns
    assert_allclose(result.outputs.std, estimator.predict(X).reshape(len(X), -1).std(axis=0))
    for column in ("size", "income"):
        index = result.input_names.index(column)
        if source_name == "ours" and column == "income":
            # The mlprune estimator winsorizes this column.
            continue
        derivatives = compute_central_differences(estimator, X, column)
        for measure, expected in compute_reference_measures(derivatives).items():
            assert_allclose(getattr(result, measure)[:, index], expected, rtol=1e-5, atol=1e-7)
        cubic_mean = np.mean(abs(derivatives) ** 3, axis=0) ** (1 / 3)
        assert_allclose(curves.values[:, index, 0], cubic_mean, rtol=1e-5)
        assert_allclose(result.inputs.std[index], X[column].std(ddof=0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("source_name", ["usual", "infrequent levels", "ordinal", "ours"])
def test_categorical_measures_match_all_pairwise_level_swaps(source_name, dtype):
    estimator, _, _ = fit_source(source_name)
    model = mlprune.as_model(estimator)
    X, _ = make_shop_data(2, 60)
    X.loc[3, "site"] = "unseen level"
    inputs = model.encode(X)
    is_site_input = np.array(model.encoding.column_names)[model.encoding.input_columns] == "site"
    # Entry (i, j) is the first-order contribution of row j's level at row i.
    contributions = model.network.jacobian(inputs)[:, 0, is_site_input] @ inputs[:, is_site_input].T
    swap_effects = contributions - contributions.diagonal()[:, None]

    cast_model = mlprune.Model(model.encoding, model.network.astype(dtype), model.targets)
    result = mlprune.sensitivity(cast_model, X.astype(dict.fromkeys(X.columns[2:], dtype)))
    index = result.input_names.index("site")
    for measure, expected in compute_reference_measures(swap_effects.ravel()).items():
        assert_allclose(getattr(result, measure)[0, index], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OneHotEncoder(drop="first"), TargetEncoder()])
def test_importance_equals_relative_effect_std_for_any_encoder(encoder, rng):
    X = pd.DataFrame({"kind": rng.choice(list("abc"), 900, p=[0.8, 0.15, 0.05])})
    X["x"] = rng.normal(size=900)
    kind_effect = X.kind.map({"a": 0.0, "b": 1.0, "c": -4.0})
    y = kind_effect + X.x
    pipeline = make_pipeline(
        make_column_transformer((encoder, ["kind"]), remainder="passthrough"),
        MLPRegressor(hidden_layer_sizes=(), solver="lbfgs", random_state=0),
    )
    result = mlprune.sensitivity(pipeline.fit(X, y), X)
    expected = np.array([kind_effect.std(), X.x.std()]) / y.std()
    assert_allclose(result.importance(), expected, rtol=0.02)


def test_importance_includes_missing_value_indicator(rng):
    X = rng.normal(size=(600, 2))
    X[::2, 0] = np.nan
    y = np.where(np.isnan(X[:, 0]), 2.0, 0.0) + X[:, 1]
    estimator = mlprune.MLPRegressor((), random_state=0).fit(X, y)
    result = mlprune.sensitivity(estimator, X)
    assert_allclose(result.importance(), np.sqrt([0.5, 0.5]), rtol=0.05)
    assert_allclose(result.mean, [[0, 1]], atol=0.01)


@pytest.mark.parametrize(
    "analysis", [mlprune.sensitivity, mlprune.alpha_curves, mlprune.interactions]
)
@pytest.mark.parametrize("source_name", ["usual, words", "log target", "ours"])
def test_chunks_with_disjoint_levels_merge_to_full_result(source_name, analysis, tmp_path):
    estimator, X, _ = fit_source(source_name)
    port_rows = X[X.site == "port"]
    other_rows = X[X.site != "port"]
    csv_path = tmp_path / "x.csv"
    X.to_csv(csv_path, index=False)
    expected = analysis(estimator, X).to_frame()
    for result in (
        analysis(estimator, port_rows).merge(analysis(estimator, other_rows)),
        analysis(estimator, iter([port_rows, other_rows])),
        analysis(estimator, csv_path),
    ):
        pd.testing.assert_frame_equal(result.to_frame(), expected, atol=1e-9)


def test_interactions_detect_level_dependent_coefficient(rng):
    X = pd.DataFrame(rng.normal(size=(600, 2)), columns=["x", "z"])
    X["kind"] = rng.choice(list("abc"), 600)
    y = X.x * X.kind.map({"a": -1, "b": 0, "c": 1}) + X.z
    estimator = mlprune.MLPRegressor((8,), random_state=0).fit(X, y)
    strongest_pair = mlprune.interactions(estimator, X).to_frame().iloc[0]
    assert strongest_pair["first"] == "x"
    assert strongest_pair["second"] == "kind"


@pytest.mark.parametrize("source_name", ["usual", "log target"])
def test_saliency_rank_and_derivative_plot_accept_raw_columns(source_name):
    from matplotlib.figure import Figure

    estimator, X, _ = fit_source(source_name)
    column_names = set(mlprune.as_model(estimator).columns)
    assert set(mlprune.saliency(estimator, X, n_samples=200).input_names) == column_names
    assert len(mlprune.hidden_rank(estimator, X)[0].mean) == 6
    assert mlprune.sensitivity(estimator, X, layer=1).msa.shape == (1, 6)
    ax = plot.derivatives(estimator, X, ax=Figure().subplots())
    assert {label.get_text() for label in ax.get_yticklabels()} == column_names
