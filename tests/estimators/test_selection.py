"""Feature selection with default settings, on problems whose relevant columns are known."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from mlprune import Diagnostic, NoSignalWarning, PrunedMLPClassifier, PrunedMLPRegressor


@pytest.fixture(params=range(3))
def seed(request):
    return request.param


def select_columns(X, y, seed, estimator_class=PrunedMLPRegressor):
    model = estimator_class(random_state=seed).fit(X, y)
    return model.get_support(indices=True).tolist()


def draw_columns_and_noise(rng, row_count=2000, column_count=8):
    X = rng.normal(size=(row_count, column_count))
    noise = rng.normal(size=row_count)
    return X, noise


def make_autocorrelated_data(rng, row_count=2500):
    """Return smooth series as the columns, and a target with smooth, unpredictable noise."""
    white_noise = rng.normal(size=(row_count + 99, 7))
    series = np.apply_along_axis(np.convolve, 0, white_noise, np.hanning(100), "valid")
    series /= series.std(0)
    X = pd.DataFrame(series[:, :6], columns=list("abcdef"))
    return X, series[:, 0] + 0.7 * series[:, 6]


def test_selection_is_invariant_to_scale_and_offset(rng, seed):
    X, noise = draw_columns_and_noise(rng)
    y = np.sin(X[:, 0]) + X[:, 3] * X[:, 5] + 0.2 * noise
    X_rescaled = X * [1e-6, 1e6, 1, -1e3, 1, 1e3, 1, 1] + [0, 0, 1e9, 5, 0, 1e9, 0, 0]
    assert select_columns(X_rescaled, 1e-8 * y + 1, seed) == [0, 3, 5]


def test_one_of_two_collinear_columns_is_kept_and_reasons_are_reported(rng, seed):
    X, noise = draw_columns_and_noise(rng)
    X[:, 4] = 3 - 2 * X[:, 1]
    X[:, 6] = 1.5
    model = PrunedMLPRegressor(random_state=seed).fit(X, X[:, 1] ** 2 + X[:, 2] + 0.2 * noise)
    assert model.get_support(indices=True).tolist() in ([1, 2], [2, 4])
    kept_name = "x1" if model.get_support()[1] else "x4"
    (dropped_name,) = {"x1", "x4"} - {kept_name}
    assert model.reasons_[dropped_name].startswith(f"carried by {kept_name}")
    assert model.reasons_["x6"] == "constant"
    assert model.reasons_["x0"].startswith("no effect")
    assert ((model.feature_importances_ > 0) == model.get_support()).all()
    assert model.reasons_["x0"].split("changed by ")[1] in str(model.result_)


def test_three_way_xor_columns_are_selected(rng, seed):
    X, _ = draw_columns_and_noise(rng, row_count=3000, column_count=15)
    y = X[:, 2] * X[:, 7] * X[:, 11] > 0
    assert select_columns(X, y, seed, PrunedMLPClassifier) == [2, 7, 11]


def test_nearly_collinear_columns_are_kept_if_their_difference_is_the_signal(rng, seed):
    X, noise = draw_columns_and_noise(rng)
    y = X[:, 5] + 0.1 * noise
    X[:, 5] = X[:, 1] + 1e-3 * X[:, 5]
    assert select_columns(X, y, seed) == [1, 5]


def test_column_with_extreme_outliers_is_selected(rng, seed):
    X, noise = draw_columns_and_noise(rng)
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.2 * noise
    X[:5, 1] = 1000
    assert select_columns(X, y, seed) == [0, 1]


def test_informative_heavy_tail_is_not_winsorized(rng, seed):
    X = rng.lognormal(0, 1.5, size=(2000, 3))
    model = PrunedMLPRegressor(random_state=seed).fit(X, X[:, 0] + rng.normal(size=2000))
    assert np.isclose(model.predict(X).max(), X[:, 0].max(), rtol=0.1)


def test_column_needed_only_by_the_low_noise_target_is_selected(rng, seed):
    X, noise = draw_columns_and_noise(rng)
    low_noise_target = X[:, 0] + 0.06 * X[:, 4] + 0.02 * rng.normal(size=len(X))
    high_noise_target = X[:, 1] + 2 * noise
    y = np.column_stack([low_noise_target, high_noise_target])
    assert select_columns(X, y, seed) == [0, 1, 4]


def test_rare_indicator_column_is_selected(rng, seed):
    X, noise = draw_columns_and_noise(rng, row_count=4000)
    X[:, 3] = rng.random(len(X)) < 0.01
    assert select_columns(X, 2 * X[:, 0] + 1.5 * X[:, 3] + noise, seed) == [0, 3]


def test_column_that_predicts_a_rare_class_is_selected(rng, seed):
    X, noise = draw_columns_and_noise(rng, row_count=4000)
    y = np.where(X[:, 6] > 2.33, 2, X[:, 0] + noise > 0)
    model = PrunedMLPClassifier(random_state=seed).fit(X, y)
    assert model.get_support(indices=True).tolist() == [0, 6]
    assert (model.predict(X)[y == 2] == 2).mean() > 0.8


def test_selection_works_with_more_columns_than_rows(rng, seed):
    X, noise = draw_columns_and_noise(rng, row_count=100, column_count=300)
    y = X[:, 10] - X[:, 200] + X[:, 250] + 0.2 * noise
    assert select_columns(X, y, seed) == [10, 200, 250]


@pytest.mark.parametrize(("row_count", "column_count"), [(1000, 10), (100, 200)])
@pytest.mark.parametrize("estimator_class", [PrunedMLPRegressor, PrunedMLPClassifier])
def test_pure_noise_warns_and_keeps_no_column(estimator_class, row_count, column_count, rng, seed):
    X, noise = draw_columns_and_noise(rng, row_count, column_count)
    y = noise if estimator_class is PrunedMLPRegressor else noise > 0
    with pytest.warns(NoSignalWarning):
        model = estimator_class(random_state=seed).fit(X, y)
    assert not model.get_support().any()
    assert not model.feature_importances_.any()
    assert len(set(model.predict(X))) == 1


def test_autocorrelated_residuals_lead_to_contiguous_folds(rng, seed):
    X, y = make_autocorrelated_data(rng)
    default_model = PrunedMLPRegressor(max_iter=30, random_state=seed).fit(X, y)
    shuffled_model = PrunedMLPRegressor(order_by=None, max_iter=30, random_state=seed).fit(X, y)
    assert default_model.evaluation_.split == "contiguous"
    assert shuffled_model.evaluation_.split == "random"
    assert default_model.evaluation_.scores["pruned"].rmse[0] > 0.55
    assert shuffled_model.evaluation_.scores["pruned"].rmse[0] < 0.55 / 2


def test_date_column_orders_shuffled_rows(rng, seed):
    X, y = make_autocorrelated_data(rng)
    frame = X.assign(when=pd.date_range("2020", periods=len(X), freq="h"), y=y)
    frame = frame.sample(frac=1, random_state=0)
    model = PrunedMLPRegressor(max_iter=30, test_fraction=0.2, random_state=seed).fit(frame, "y")
    assert model.evaluation_.split == "contiguous"
    assert model.evaluation_.rows == "test"
    assert model.evaluation_.scores["pruned"].rmse[0] > 0.4
    assert "when" in model.reasons_


@pytest.mark.parametrize("sort_column", ["x", "y"])
def test_sorted_rows_are_not_mistaken_for_a_time_series(sort_column, rng, seed):
    frame = pd.DataFrame({"x": rng.uniform(0, 12, 600), "z": rng.normal(size=600)})
    frame = frame.assign(y=np.sin(frame.x) + rng.normal(0, 0.05, 600)).sort_values(sort_column)
    model = PrunedMLPRegressor(random_state=seed).fit(frame, "y")
    assert model.evaluation_.split == "random"
    assert model.score(frame, frame.y) > 0.98


def test_rows_sorted_by_class_are_split_randomly_without_a_leakage_warning(seed):
    model = PrunedMLPClassifier(max_iter=50, test_fraction=0.2, random_state=seed)
    model.fit(*load_iris(return_X_y=True))
    assert model.evaluation_.split == "random"
    assert "target_leakage" not in [diagnostic.code for diagnostic in model.result_.diagnostics]


def test_target_leakage_is_reported(rng, seed):
    X, y = draw_columns_and_noise(rng, row_count=600, column_count=4)
    X[:, 2] = np.exp(y / 3)
    model = PrunedMLPRegressor(random_state=seed).fit(X, y)
    expected = Diagnostic(code="target_leakage", severity="warning", values={"column": "x2"})
    assert expected in model.result_.diagnostics
