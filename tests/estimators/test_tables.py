"""Estimators on tables with named columns of mixed types."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

import mlprune
from mlprune import ExtrapolationWarning, MLPRegressor, PrunedMLPClassifier, PrunedMLPRegressor


@pytest.fixture(scope="module")
def mixed_data():
    rng = np.random.default_rng(0)
    row_count = 900
    X = pd.DataFrame({"row id": np.arange(row_count)})
    X["size"] = rng.normal(size=row_count)
    X["colour"] = rng.choice(["red", "green", "blue", None], row_count)
    X["shape"] = pd.Categorical(rng.choice([1, 2, 3], row_count))
    X["flag"] = rng.random(row_count) < 0.5
    counts = np.where(rng.random(row_count) < 0.1, None, rng.integers(0, 9, row_count))
    X["count"] = pd.array(counts, "Int64")
    colour_effect = np.where(X.colour == "red", 2.0, 0.0)
    y = X["size"] + colour_effect + X.flag.astype(float) + rng.normal(0, 0.1, row_count)
    X.loc[::20, "size"] = np.nan
    return X, y.where(X["size"].notna(), y - 3).rename("price")


@pytest.fixture(scope="module")
def mixed_model(mixed_data):
    return PrunedMLPRegressor(random_state=0).fit(*mixed_data)


def test_whole_columns_are_selected_and_keep_their_names(mixed_model, mixed_data):
    X, y = mixed_data
    assert mixed_model.get_feature_names_out().tolist() == ["size", "colour", "flag"]
    assert "colour=red" in mixed_model.network_.input_names
    assert mixed_model.encode(X).shape[1] == mixed_model.network_.n_inputs
    assert len(mixed_model.input_columns_) == mixed_model.network_.n_inputs
    assert set(mixed_model.input_columns_) == {1, 2, 4}
    assert mixed_model.reasons_["row id"].startswith("not used")
    pd.testing.assert_frame_equal(mixed_model.transform(X), X[["size", "colour", "flag"]])
    X_reordered = X[["flag", "colour", "size"]]
    np.testing.assert_array_equal(mixed_model.predict(X_reordered), mixed_model.predict(X))
    assert mixed_model.score(X, y) > 0.95


def test_polars_gives_the_same_network_as_pandas(mixed_data):
    X, y = mixed_data
    X = X.astype({"shape": str})
    X_polars = pl.from_pandas(X)
    pandas_model = MLPRegressor(max_iter=2, random_state=0).fit(X, y)
    polars_model = MLPRegressor(max_iter=2, random_state=0).fit(X_polars, pl.from_pandas(y))
    assert pandas_model.network_ == polars_model.network_
    np.testing.assert_array_equal(pandas_model.predict(X_polars[:1]), polars_model.predict(X[:1]))


def test_unseen_level_gets_an_intermediate_prediction(mixed_model):
    X = pd.DataFrame({"size": 0.0, "flag": False, "colour": ["green", "violet", "red"]})
    green_prediction, unseen_prediction, red_prediction = mixed_model.predict(X)
    assert green_prediction < unseen_prediction < red_prediction


def test_out_of_range_row_warns_and_all_missing_row_gives_nan(mixed_model):
    X = pd.DataFrame(
        {"size": [0, 90, None], "flag": [True, True, None], "colour": ["red", "red", None]}
    )
    with pytest.warns(ExtrapolationWarning, match="'size'.*index 1"):
        predictions = mixed_model.predict(X)
    assert np.isnan(predictions).tolist() == [False, False, True]
    assert mixed_model.outside_range(X)["size"].tolist() == [1]


def test_all_missing_row_gets_no_label(rng):
    X = rng.normal(size=(200, 1))
    model = PrunedMLPClassifier(max_iter=20, random_state=0).fit(X, np.where(X[:, 0] > 0, "a", "b"))
    assert model.predict([[2.0], [np.nan]]).tolist() == ["a", None]


def test_invalid_cell_is_reported_with_its_row_in_the_file(tmp_path):
    lines = [f"{index % 7}.5,{index if index % 3 else ''}" for index in range(60)]
    lines[41] = "inf,41"
    (tmp_path / "rows.csv").write_text("\n".join(["x,y", *lines]))
    with pytest.raises(ValueError, match=r"rows.csv has infinity in data row 42, column 'x'"):
        MLPRegressor().fit(tmp_path / "rows.csv", "y")


def test_absent_or_invalid_column_is_reported_by_name(mixed_model, mixed_data):
    X, _ = mixed_data
    with pytest.raises(ValueError, match=r"lacks.*'colour'"):
        mixed_model.predict(X.drop(columns="colour"))
    with pytest.raises(ValueError, match=r"'big'.*row index 0, column 'size'"):
        mixed_model.predict(X.assign(size="big"))


def test_every_path_step_gives_a_fitted_estimator(mixed_model, mixed_data):
    X, y = mixed_data
    path = mixed_model.path_
    assert len(path) > 4
    assert len(path.to_frame()) == len(path)
    for step_index, step in enumerate(path):
        step_model = mixed_model.at_step(step_index)
        assert step_model.get_support(indices=True).tolist() == step.kept.tolist()
        assert step_model.network_.layer_sizes == step.layer_sizes
        residuals = step_model.predict(X) - y.to_numpy()
        assert np.sqrt(np.nanmean(residuals**2)) / y.std() < 1.5 * step.error
        assert step.standard_error > 0
    assert mixed_model.at_step(path.chosen).network_ == mixed_model.network_


def test_targets_may_be_missing_in_different_rows(rng):
    X = rng.normal(size=(800, 4))
    y = np.column_stack([X[:, 0], X[:, 3] ** 2]) + rng.normal(0, 0.1, (800, 2))
    y_incomplete = np.where(rng.random(y.shape) < 0.4, np.nan, y)
    model = PrunedMLPRegressor(random_state=0).fit(X, y_incomplete)
    assert model.get_support(indices=True).tolist() == [0, 3]
    assert model.score(X, y) > 0.95


def test_sample_weights_affect_the_selection(rng):
    X = rng.normal(size=(1000, 3))
    has_full_weight = rng.random(1000) < 0.5
    y = np.where(has_full_weight, X[:, 0], X[:, 1]) + rng.normal(0, 0.2, 1000)
    sample_weight = np.where(has_full_weight, 1, 1e-4)
    model = PrunedMLPRegressor(max_iter=40, random_state=0).fit(X, y, sample_weight)
    assert model.get_support(indices=True).tolist() == [0]


@pytest.mark.parametrize("cv", [None, GroupKFold(3)])
def test_sample_groups_are_not_split_across_folds(cv, rng):
    subject_ids = rng.permutation(np.repeat(np.arange(30), 20))
    X = np.column_stack([rng.normal(size=600), rng.normal(size=(30, 3))[subject_ids]])
    y = X[:, 0] + rng.normal(size=30)[subject_ids]
    model = PrunedMLPRegressor(cv=cv, max_iter=40, random_state=0).fit(X, y, groups=subject_ids)
    assert model.evaluation_.scores["pruned"].rmse[0] > 0.6


def test_custom_cv_splitter_defines_the_validation_rows(mixed_data):
    model = PrunedMLPRegressor(cv=TimeSeriesSplit(2), max_iter=5, random_state=0).fit(*mixed_data)
    assert model.evaluation_.n_rows == 600
    assert model.evaluation_.split == "cv"


def test_exact_sizes_respect_feature_groups_and_always_keep(mixed_data):
    model = PrunedMLPRegressor(
        n_features_to_select=4,
        n_units_to_keep=(5, 3),
        feature_groups=[["size", "count"]],
        always_keep=["shape"],
        max_iter=30,
        random_state=0,
    ).fit(*mixed_data)
    assert model.get_feature_names_out().tolist() == ["size", "colour", "shape", "count"]
    assert model.network_.layer_sizes[1:] == (5, 3, 1)
    assert model.reasons_["flag"].startswith("over budget")


@pytest.mark.parametrize("unit_counts", [(3,), (70, 4, 2)])
def test_n_units_to_keep_sets_the_depth(unit_counts, mixed_data):
    model = PrunedMLPRegressor(n_units_to_keep=unit_counts, max_iter=3, random_state=0)
    assert model.fit(*mixed_data).network_.layer_sizes[1:-1] == unit_counts


def test_stability_reports_selection_frequencies_and_substitutes(rng):
    X = pd.DataFrame(rng.normal(size=(400, 3)), columns=["a", "b", "noise"])
    X["b2"] = X.b + rng.normal(0, 0.01, 400)
    y = X.a + X.b + rng.normal(0, 0.3, 400)
    result = mlprune.stability(PrunedMLPRegressor(max_iter=20), X, y, n_resamples=4)
    frequencies = dict(zip(X.columns, result.frequency, strict=True))
    assert frequencies["a"] == 1
    assert frequencies["b"] + frequencies["b2"] == 1
    assert frequencies["noise"] == 0
    assert result.stand_ins["b"].get("b2", 0) == frequencies["b2"]


@pytest.mark.parametrize("estimator_class", [MLPRegressor, mlprune.MLPClassifier])
def test_score_matches_several_targets_by_name(estimator_class, rng):
    X = rng.normal(size=(200, 2))
    y = pd.DataFrame(X > 0, columns=["first", "second"]).astype(int)
    model = estimator_class((4,), random_state=0).fit(X, y)
    assert model.score(X, y[["second", "first"]]) == model.score(X, y)
