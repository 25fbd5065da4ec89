"""Tests of the conditional permutation test.

The tolerances are loose. The benchmarks measure the false positive rate and the power.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.neural_network import MLPRegressor as SklearnMLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from twins import make_random_network

from mlprune import MLPClassifier, MLPRegressor, Network, PrunedMLPRegressor, significance

SMALL_REGRESSOR = MLPRegressor((12,), "relu", solver="adam", max_iter=30)
ADJACENT_CORRELATION = 0.8


def make_autoregressive_features(rng, row_count, column_count=5):
    """Return standard normal columns with an AR(1) correlation matrix."""
    lags = np.abs(np.subtract.outer(range(column_count), range(column_count)))
    cholesky_factor = np.linalg.cholesky(ADJACENT_CORRELATION**lags)
    return rng.normal(size=(row_count, column_count)) @ cholesky_factor.T


def test_gain_equals_uniquely_explained_variance(rng):
    X = make_autoregressive_features(rng, 4000)
    y = 2 * X[:, 2] + rng.normal(size=4000)
    result = significance(SMALL_REGRESSOR, X, y, fdr=0.001)
    conditional_variance = (1 - ADJACENT_CORRELATION**2) / (1 + ADJACENT_CORRELATION**2)
    target_variance = 5
    expected_gain = 4 * conditional_variance / target_variance
    assert result.gain[2] == pytest.approx(expected_gain, rel=0.15)
    assert result.low[2] < result.gain[2] < result.high[2]
    assert result.high[2] < 1.3 * result.low[2]
    assert result.loss == pytest.approx(0.2, rel=0.15)
    assert list(result.selected) == [False, False, True, False, False]
    assert np.allclose(result.q_values, false_discovery_control(result.p_values))


def test_false_positive_rate_is_controlled_for_correlated_null_columns():
    null_p_values = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        X = make_autoregressive_features(rng, 300, column_count=7)
        y = X[:, 3] + rng.normal(size=300)
        result = significance(SMALL_REGRESSOR, X, y)
        null_p_values.extend(np.delete(result.p_values, 3))
    assert np.mean(np.array(null_p_values) < 0.05) < 0.13


@pytest.mark.parametrize("relationship", ["square", "root", "product", "level"])
def test_nonlinear_proxy_is_not_significant(relationship, rng):
    X = pd.DataFrame(rng.normal(size=(2000, 3)), columns=list("abc"))
    signal = X.a * X.b if relationship == "product" else X.a**2
    X["proxy"] = signal + 0.5 * rng.normal(size=2000)
    if relationship == "root":
        X["a"], X["proxy"] = X.proxy, X.a
        signal = X.a
    elif relationship == "level":
        X["proxy"] = pd.qcut(X.proxy, 4, labels=list("wxyz"))
    result = significance(SMALL_REGRESSOR, X, signal + rng.normal(size=2000))
    assert result.p_values[3] > 1e-3
    assert result.p_values[0] < 1e-6


def test_highly_correlated_columns_are_tested_jointly(rng):
    X = pd.DataFrame(rng.normal(size=(600, 3)), columns=["a", "b", "c"])
    X["exp a"] = np.exp(X.a + 0.01 * rng.normal(size=600))
    y = X.a + rng.normal(size=600)
    result = significance(SMALL_REGRESSOR, X, y)
    assert result.sets == ((0, 3), (1,), (2,))
    assert result.p_values[0] == result.p_values[3]
    assert result.p_values[3] < 1e-6
    assert result.to_frame().column[0] == "a, exp a"

    unmerged_result = significance(SMALL_REGRESSOR, X, y, merge_above=None)
    assert unmerged_result.gain[0] < result.gain[0] / 5

    grouped_result = significance(SMALL_REGRESSOR, X, y, feature_groups=[["b", "c"]])
    assert grouped_result.sets == ((0, 3), (1, 2))


def test_columns_that_only_identify_the_group_are_not_significant(rng):
    subjects = np.arange(1200) % 24
    X = np.column_stack([rng.normal(size=1200), rng.normal(size=(24, 3))[subjects]])
    y = X[:, 0] + 2 * rng.normal(size=24)[subjects] + 0.3 * rng.normal(size=1200)
    result = significance(SMALL_REGRESSOR, X, y, groups=subjects)
    assert result.p_values[0] < 0.01
    assert result.p_values[1:].min() > 0.01


def test_independent_random_walks_are_not_significant(rng):
    X = np.column_stack([rng.normal(size=1500), rng.normal(size=(1500, 2)).cumsum(axis=0)])
    y = X[:, 0] + 0.1 * rng.normal(size=1500).cumsum()
    result = significance(SMALL_REGRESSOR, X, y)
    assert result.diagnostics[0].code == "split_by_autocorrelation"
    assert "contiguous" in result.notes[0]
    assert result.p_values[0] < 1e-3
    assert result.p_values[1:].min() > 1e-3


def test_shared_missingness_gives_no_spurious_gain(rng):
    X = make_autoregressive_features(rng, 1500, column_count=4)
    y = X[:, 0] + 0.5 * rng.normal(size=1500)
    X[np.arange(1500) % 300 < 20] = np.nan
    X = np.column_stack([X, rng.normal(size=1500)])
    result = significance(MLPRegressor(), X, y, order_by="rows")
    assert result.p_values[0] < 1e-4
    assert abs(result.gain[1:]).max() < 0.01


def test_overfitted_estimator_selects_no_noise_column(rng):
    """Any leakage of training rows into validation would make the noise columns significant."""
    X = rng.normal(size=(100, 20))
    y = rng.normal(size=100)
    estimator = MLPRegressor((64,), solver="lbfgs", max_iter=100, early_stopping=False)
    assert not significance(estimator, X, y, fdr=0.005).selected.any()


def test_classification_with_categorical_missing_and_untestable_columns(rng):
    X = pd.DataFrame({"x": rng.normal(size=900), "colour": rng.choice(list("rgb"), 900)})
    X["noise"] = rng.normal(size=900)
    X["constant"] = 1
    X["name"] = [f"n{index}" for index in range(900)]
    binary_labels = np.where(X.x + rng.normal(size=900) > 0, "a", "b")
    X["y"] = np.where(X.colour == "r", "c", binary_labels)
    X.loc[::20, "x"] = np.nan
    X.loc[0, "y"] = "rare"
    result = significance(MLPClassifier((8,), solver="adam", max_iter=20), X, "y", fdr=0.002)
    assert list(result.selected) == [True, True, False, False, False]
    assert result.p_values[4] == 1
    assert result.diagnostics[-1].values == {"column": "name", "reason_code": "unique_text_column"}
    assert "'name' is not tested" in repr(result)


@pytest.mark.filterwarnings("ignore:Stochastic")
@pytest.mark.parametrize(
    "estimator",
    [
        PrunedMLPRegressor((4,), max_iter=5),
        make_pipeline(
            StandardScaler(),
            SklearnMLPRegressor(hidden_layer_sizes=8, learning_rate_init=0.03, max_iter=30),
        ),
        make_random_network((3, 4, 1)),
    ],
)
def test_pruned_estimator_pipeline_and_network_are_refitted(estimator, rng):
    X = rng.normal(size=(300, 3))
    y = X[:, 1] + 0.5 * rng.normal(size=300)
    result = significance(estimator, X, y, fdr=0.001, cv=3)
    assert list(result.selected) == [False, True, False]


def test_p_values_do_not_depend_on_thread_count(rng):
    X = make_autoregressive_features(rng, 300)
    y = X[:, 0] + X[:, 1] ** 2
    serial_result = significance(SMALL_REGRESSOR, X, y, n_jobs=1)
    parallel_result = significance(SMALL_REGRESSOR, X, y, n_jobs=2)
    assert (serial_result.p_values == parallel_result.p_values).all()


def test_too_few_groups_raises(rng):
    X = make_autoregressive_features(rng, 60)
    y = rng.normal(size=60)
    with pytest.raises(ValueError, match="6 independent rows or groups are too few"):
        significance(SMALL_REGRESSOR, X, y, groups=np.arange(60) % 6)


class KnotRegressor(RegressorMixin, BaseEstimator):
    """Fits nothing, and returns a network that computes |a| as the sum of two functions of a."""

    def fit(self, X, y):
        return Network(
            [[[1.0], [1.0], [0.0]]],
            [[0.0]],
            ["identity"],
            knot_positions=[[-9, 0], [0, 9], [0, 1]],
            knot_values=[[9, 0], [0, 9], [0, 1]],
            input_names=["a", "a", "b"],
        )


def test_all_repeated_inputs_of_a_column_are_resampled_together(rng):
    X = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["b", "a"])
    y = abs(X.a) + rng.normal(0, 0.3, 3000)
    result = significance(KnotRegressor(), X, y)
    assert result.gain == pytest.approx([0, abs(X.a).var() / y.var()], rel=0.1)
