"""Groups, time order, labels and validation rows, as every entry point reads them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import root_mean_squared_error

import mlprune
from mlprune.preparation import _raw_data, prepare_data

MONTHS = ["Jan", "Feb", "Mar", "Apr"]


def prepare_regression(X, y, **options):
    return prepare_data(X, y, task="regression", seed=0, **options)


def fit_source_model(X, y):
    return mlprune.MLPRegressor((4,), max_iter=20, random_state=0).fit(X, y)


def get_codes(diagnostics):
    return [diagnostic.code for diagnostic in diagnostics]


@pytest.mark.parametrize(
    "ascending_column",
    [
        pd.Series(pd.Categorical(MONTHS, MONTHS, ordered=True)),
        pd.Series(pd.Categorical(MONTHS, MONTHS)),
        pl.Series(MONTHS, dtype=pl.Enum(MONTHS)),
        pd.Series([2, 9, 10, 100], dtype="category"),
        pd.Series(["-1", "2.5", "9", "10"], dtype="category"),
        pd.Series(["week 2", "week 9", "week 10", "week 11"]),
        pl.Series(["2019-Q4", "2020-Q1", "2020-Q2", "2021-Q1"]),
        pd.Series(["2020-01-01", "2020-01-01T09:00", "2020-01-02T00:00+05:00", "2020-01-02"]),
    ],
)
def test_order_by_sorts_a_categorical_column_by_value(ascending_column, rng):
    ranks = rng.permutation(np.arange(40) % 4)
    library = pd if isinstance(ascending_column, pd.Series) else pl
    X = library.DataFrame({"period": ascending_column[ranks], "x": rng.normal(size=40)})
    splitter = prepare_regression(X, rng.normal(size=40), order_by="period").splitter
    assert_array_equal(splitter.time_order, ranks)


@pytest.mark.parametrize("levels", [MONTHS, ["3/1/20", "1/2/21"], ["Q4 2019", "Q1 2020"]])
def test_order_by_rejects_text_without_a_defined_order(levels, rng):
    X = pd.DataFrame({"period": rng.choice(levels, 40), "x": rng.normal(size=40)})
    with pytest.raises(ValueError, match="'period', whose values have no defined order"):
        prepare_regression(X, X.x, order_by="period")


@pytest.mark.parametrize("labels", [[1, 2, np.nan], ["a", "b", None], ["a", "b", np.nan]])
@pytest.mark.parametrize("parameter_name", ["groups", "group_by"])
def test_each_row_without_a_group_label_is_a_separate_group(parameter_name, labels, rng):
    X = pd.DataFrame({"site": labels * 10, "x": rng.normal(size=30)})
    value = "site" if parameter_name == "group_by" else labels * 10
    splitter = prepare_regression(X, X.x, **{parameter_name: value}).splitter
    _, group_sizes = np.unique(splitter.sample_groups, return_counts=True)
    assert sorted(group_sizes) == [1] * 10 + [10, 10]


@pytest.mark.parametrize(
    ("column_name", "options", "expected_split", "expected_codes"),
    [
        ("day", {}, "contiguous", ["split_by_date"]),
        ("day", {"order_by": None}, "random", []),
        ("patient_id", {}, "groups", ["grouped_by_identifier"]),
        ("site", {"group_by": "site"}, "groups", []),
        ("site", {}, "random", []),
    ],
)
def test_prune_splits_by_dates_and_identifiers(
    column_name, options, expected_split, expected_codes, rng
):
    X = pd.DataFrame({"x": rng.normal(size=120)})
    y = X.x + 0.1 * rng.normal(size=120)
    source = fit_source_model(X, y)
    is_date = column_name == "day"
    X[column_name] = pd.date_range("2024-01-01", periods=120) if is_date else np.arange(120) // 4
    result = mlprune.prune(source, X, y, retrain=False, cv=3, **options)
    assert get_codes(result.diagnostics) == expected_codes
    prepared = prepare_regression(X, y, source_model=source.model_, **options)
    assert prepared.splitter.strategy == expected_split


def test_rows_without_a_date_are_spread_over_the_blocks(rng):
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=100), "x": rng.normal(size=100)})
    X.loc[:19, "day"] = pd.NaT
    splits = prepare_regression(X, X.x).splitter.split_k_folds(rng)
    assert [np.count_nonzero(rows < 20) for _, rows in splits] == [4] * 5


def test_autocorrelation_orders_the_rows_unless_the_model_is_trained(rng):
    X = rng.normal(size=(300, 1))
    y = X[:, 0] + np.repeat(rng.normal(size=20), 15)
    assert prepare_regression(X, y).splitter.strategy == "contiguous"
    source = fit_source_model(X, y).model_
    assert prepare_regression(X, y, source_model=source).splitter.strategy == "random"


def test_identifier_that_the_source_model_takes_is_a_feature(rng):
    store_indices = rng.integers(12, size=200)
    X = pd.DataFrame({"store_id": [f"s{index}" for index in store_indices]})
    source = fit_source_model(X, store_indices)
    prepared = prepare_regression(X, store_indices, source_model=source.model_)
    assert prepared.splitter.strategy == "random"


def test_prune_ignores_an_extra_column_of_lists(rng):
    X = pd.DataFrame({"x": rng.normal(size=60)})
    source = fit_source_model(X, X.x)
    result = mlprune.prune(source, X.assign(tags=[["a"]] * 60), X.x, retrain=False)
    assert result.model.columns == ["x"]


def test_stability_subsamples_whole_groups(monkeypatch, rng):
    X = pd.DataFrame({"x": rng.normal(size=100), "site": np.arange(100) // 5})
    group_sizes = []
    original_fit = mlprune.PrunedMLPRegressor.fit

    def record_fit(estimator, X, *arguments):
        group_sizes.extend(X.site.value_counts())
        return original_fit(estimator, X, *arguments)

    monkeypatch.setattr(mlprune.PrunedMLPRegressor, "fit", record_fit)
    estimator = mlprune.PrunedMLPRegressor((2,), max_iter=1, group_by="site")
    mlprune.stability(estimator, X, X.x, n_resamples=1)
    assert group_sizes == [5] * 16


def test_error_goal_is_measured_on_validation_data(rng):
    X = rng.uniform(-2, 2, size=(260, 1))
    y = np.sin(2 * X[:, 0])
    model = mlprune.PrunedMLPRegressor((8,), error_goal=0.02, random_state=0)
    model.fit(X[:60], y[:60], validation_data=(X[60:], y[60:]))
    actual_error = root_mean_squared_error(y[60:], model.predict(X[60:]))
    assert model.evaluation_.split == "given"
    assert model.evaluation_.scores["pruned"].rmse[0] == pytest.approx(actual_error, rel=1e-3)
    assert actual_error <= 0.0201


@pytest.mark.parametrize("container", [tuple, list])
def test_validation_data_with_weights_is_rejected(container, rng):
    X = rng.normal(size=(30, 2))
    validation_data = container([X, X[:, 0], np.ones(30)])
    with pytest.raises(ValueError, match=r"validation_data must be a pair \(X, y\), but has 3"):
        mlprune.MLPRegressor().fit(X, X[:, 0], validation_data=validation_data)


def test_evaluation_of_a_stream_uses_the_sample_weights(monkeypatch, rng):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 200)
    X = rng.normal(size=(900, 1))
    weights = np.arange(900) % 3
    y = X[:, 0] + np.array([5, 0.4, 0.1])[weights] * rng.normal(size=900)
    chunks = [(X[start : start + 250], y[start : start + 250]) for start in range(0, 900, 250)]
    network = mlprune.Network([[[1.0]]], [[0.0]], ["identity"])
    evaluation = mlprune.prune(network, chunks, sample_weight=weights, retrain=False).evaluation
    expected_error = root_mean_squared_error(y, X[:, 0], sample_weight=weights)
    assert evaluation.scores["unpruned"].rmse[0] == pytest.approx(expected_error, rel=1e-5)
    assert evaluation.n_rows == 600


def test_test_fraction_without_a_usable_column_is_rejected(rng):
    X = pd.DataFrame({"id": np.arange(50)})
    with pytest.raises(ValueError, match="Every column of X is constant or left out"):
        mlprune.PrunedMLPRegressor(test_fraction=0.2).fit(X, rng.normal(size=50))


@pytest.mark.parametrize("row_count", [30, 200])
def test_unseen_levels_are_rejected_or_reported_by_prune(row_count, rng):
    X = pd.DataFrame({"x": rng.normal(size=row_count), "plan": rng.choice(["a", "b"], row_count)})
    y = X.x + 3 * (X.plan == "a")
    source = fit_source_model(X, y)
    with pytest.raises(ValueError, match=r"'plan' has .*levels that were not seen"):
        mlprune.prune(source, X.assign(plan=X.plan + "2"), y)
    X.loc[7, "plan"] = "c"
    (diagnostic,) = mlprune.prune(source, X, y, retrain=False).diagnostics
    assert diagnostic.code == "unseen_level_rows"
    assert diagnostic.values["first_row_index"] == 7


@pytest.mark.parametrize("classes", [[False, True], ["01", "02"], ["1.5", "2"]])
def test_prune_converts_labels_in_a_text_file_to_the_classes(classes, monkeypatch, tmp_path, rng):
    monkeypatch.setattr(_raw_data, "MAX_SAMPLE_ROWS", 100)
    X = pd.DataFrame({"x": rng.normal(size=150)})
    y = np.where(X.x > 0, *classes)
    source = mlprune.MLPClassifier((2,), max_iter=20, random_state=0).fit(X, y)
    X.assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    result = mlprune.prune(source, tmp_path / "data.csv", "y", retrain=False)
    assert result.model.classes.tolist() == classes
    expected_error_rate = 1 - source.score(X, y)
    assert result.evaluation.scores["unpruned"].error_rate == pytest.approx(expected_error_rate)
