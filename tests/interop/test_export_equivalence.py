"""Compare Python with a saved file and with each export, on seeded tables of every column kind."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from exports import run_c, run_onnx, run_torch
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    StandardScaler,
    TargetEncoder,
)

import mlprune

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(2)
TRAINING_ROW_COUNT = 700
TEST_ROW_COUNT = 70
MISSING_CODE = -999.9
SPELLINGS_BY_LEVEL = {
    "red": ["RED", " Red\t", "\uff52\uff45\uff44"],
    "Crème brûlée": ["CRÈME BRÛLÉE", "cre\u0300me\xa0bru\u0302le\u0301e"],
    "Straße": ["STRASSE", "straße "],
    "a.b (c)": ["A.B (C)"],
    "1": ["1.0", "TRUE", "01", "+1e0"],
    "2.5": ["2.50", " 2.5"],
}
UNSEEN_LEVELS = ["violet", "Zürich", "axb (c)", "3", "2.51"]
MISSING_MARKERS = ["NA", " n/a ", "?", "NULL"]
NUMERIC_LEVELS = [-3.0, 0.1, 7.0, 16_777_217.0, 1e12]
NUMERIC_COLUMNS = ["plain", "sparse", "coded", "skewed", "positive", "floor"]


class Case(NamedTuple):
    """A model, rows for it, and the prediction of each row alone, which is NaN if it is rejected.

    `listed_rows` are `rows` with each level spelled as the PyTorch and C exports list it.
    """

    model: mlprune.Model
    rows: pd.DataFrame
    listed_rows: pd.DataFrame
    expected: np.ndarray


def draw_table(rng, row_count):
    """Draw a table, and a target that depends on each of its columns."""
    hours = rng.integers(400_000, 420_000, row_count)
    shop_indices = rng.integers(60, size=row_count)
    label_indices = rng.integers(len(SPELLINGS_BY_LEVEL), size=row_count)
    X = pd.DataFrame(
        {
            "plain": rng.normal(size=row_count),
            "sparse": rng.normal(50, 10, row_count),
            "coded": rng.normal(size=row_count),
            "skewed": rng.normal(size=row_count),
            "positive": rng.lognormal(size=row_count),
            "floor": rng.choice(NUMERIC_LEVELS, row_count),
            "when": pd.to_datetime(hours, unit="h"),
            "flag": rng.random(row_count) < 0.5,
            "label": np.array(list(SPELLINGS_BY_LEVEL))[label_indices],
            "shop": [f"shop {index}" for index in shop_indices],
        }
    )
    y = np.abs(X.plain) + X["sparse"] / 10 + X.coded + X.skewed + np.log(X.positive) + X.flag
    y += hours % 24 / 6 + np.sin(shop_indices) + label_indices % 3
    X.loc[0, "skewed"] = 1e7
    for name in ("sparse", "label"):
        missing_mask = rng.random(row_count) < 0.1
        X[name] = X[name].mask(missing_mask)
        y += 2 * missing_mask
    return X, y


def fit_plain_regressor(X, y, seed):
    return mlprune.MLPRegressor((5,), "tanh", max_iter=3, random_state=seed).fit(X, y)


def fit_plain_classifier(X, y, seed):
    classes = pd.qcut(y, 3, labels=False)
    return mlprune.MLPClassifier((5,), "relu", max_iter=3, random_state=seed).fit(X, classes)


def fit_pruned_regressor(X, y, seed):
    return mlprune.PrunedMLPRegressor(max_iter=5, random_state=seed, n_jobs=1).fit(X, y)


def fit_lenient_pipeline(X, y, seed):
    """Fit a pipeline that imputes missing values and accepts unknown levels."""
    transformer = make_column_transformer(
        (SimpleImputer(add_indicator=True), ["plain", "sparse"]),
        (SimpleImputer(missing_values=MISSING_CODE), ["coded"]),
        (PowerTransformer(), ["skewed"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["label", "floor", "flag"]),
        (TargetEncoder(target_type="continuous"), ["shop"]),
    )
    mlp = MLPRegressor(hidden_layer_sizes=(5,), activation="tanh", max_iter=3, random_state=seed)
    return make_pipeline(transformer, StandardScaler(), mlp).fit(X, y)


def fit_strict_pipeline(X, y, seed):
    """Fit a pipeline that rejects missing numbers, unknown levels and non-positive logarithms."""
    transformer = make_column_transformer(
        (FunctionTransformer(np.log), ["positive"]),
        (StandardScaler(), ["plain"]),
        (OneHotEncoder(drop="first", sparse_output=False), ["label"]),
        (OrdinalEncoder(), ["floor"]),
    )
    mlp = MLPRegressor(hidden_layer_sizes=(5,), max_iter=3, random_state=seed)
    pipeline = make_pipeline(transformer, mlp)
    return TransformedTargetRegressor(pipeline, transformer=PowerTransformer()).fit(X, y)


FITTED_MODEL_FACTORIES = [fit_plain_regressor, fit_plain_classifier, fit_pruned_regressor]
MODEL_FACTORIES = [*FITTED_MODEL_FACTORIES, fit_lenient_pipeline, fit_strict_pipeline]


def draw_test_rows(rng):
    """Draw rows with irregular cells. Return them with other spellings, and with listed levels."""
    rows, _ = draw_table(rng, TEST_ROW_COUNT)
    irregular_values = dict.fromkeys(
        NUMERIC_COLUMNS, (np.nan, np.inf, -np.inf, MISSING_CODE, 0, 1e5)
    )
    irregular_values |= {"when": [pd.NaT], "label": UNSEEN_LEVELS, "shop": [None, "shop 60"]}
    irregular_cells = [
        (name, value) for name in irregular_values for value in irregular_values[name]
    ]
    row_indices = rng.permutation(TEST_ROW_COUNT - 1)
    for row_index, (name, value) in zip(row_indices, irregular_cells, strict=False):
        rows.loc[row_index, name] = value
    rows["flag"] = rows.flag.astype(float)
    rows.iloc[-1] = None

    respelled_labels = []
    for label in rows.label:
        spellings = MISSING_MARKERS if pd.isna(label) else SPELLINGS_BY_LEVEL.get(label, [label])
        respelled_labels.append(rng.choice(spellings) if rng.random() < 0.5 else label)
    return rows.assign(label=pd.Series(respelled_labels, dtype="str")), rows


def predict_outputs(model, rows):
    predict = model.predict if model.task == "regression" else model.predict_proba
    return predict(rows).reshape(len(rows), -1)


def predict_each_row(model, rows):
    """Predict each row alone, with NaN for a row that `model` rejects."""
    outputs = np.full((len(rows), model.network.n_outputs), np.nan)
    for row_index in range(len(rows)):
        with suppress(ValueError):
            outputs[row_index] = predict_outputs(model, rows.iloc[[row_index]])
    return outputs


@cache
def create_case(fit_model, seed):
    rng = np.random.default_rng(seed)
    model = mlprune.as_model(fit_model(*draw_table(rng, TRAINING_ROW_COUNT), seed))
    rows, listed_rows = draw_test_rows(rng)
    if fit_model in FITTED_MODEL_FACTORIES:
        # A model has such a marker if it is fitted on files.
        schema = replace(model.encoding.schema, missing_markers=(MISSING_CODE,))
        model = replace(model, encoding=replace(model.encoding, schema=schema))
    else:
        # An imported model treats every other spelling as an unknown level.
        listed_rows = rows
    return Case(model, rows, listed_rows, predict_each_row(model, rows))


@pytest.fixture(
    params=list(product(MODEL_FACTORIES, SEEDS)),
    ids=lambda parameters: f"{parameters[0].__name__}-{parameters[1]}",
)
def case(request):
    return create_case(*request.param)


def convert_dates_to_seconds(rows):
    return rows.assign(when=(rows.when - pd.Timestamp(0)).dt.total_seconds())


def test_cases_cover_every_kind_of_feature():
    models = [
        create_case(fit_model, seed).model for fit_model, seed in product(MODEL_FACTORIES, SEEDS)
    ]
    features = [feature for model in models for feature in model.encoding.inputs]
    assert any(model.encoding.knot_mask.any() for model in models)
    assert any(feature.period for feature in features)
    assert any(feature.transforms for feature in features)
    assert any(feature.is_auxiliary for feature in features)
    assert any(feature.has_level_values for feature in features)
    assert any(feature.missing_code == MISSING_CODE for feature in features)
    assert any(feature.high < feature.training_max == 1e7 for feature in features)


def test_sql_equals_python(case, database):
    outputs = database.predict(case.model, case.listed_rows)
    assert_allclose(outputs, case.expected, rtol=1e-9, atol=1e-9)


def test_saved_file_equals_python_in_a_batch_of_either_spelling(case, tmp_path):
    mlprune.save(case.model, tmp_path / "m.npz")
    loaded_model = mlprune.load(tmp_path / "m.npz")
    assert loaded_model == case.model
    accepted_mask = ~np.isnan(case.expected[:, 0])
    assert 10 < accepted_mask.sum() < TEST_ROW_COUNT
    for rows in (case.rows, case.listed_rows):
        outputs = predict_outputs(loaded_model, rows[accepted_mask])
        assert_allclose(outputs, case.expected[accepted_mask], rtol=1e-12)


@pytest.mark.parametrize("run_export", [run_onnx, run_torch, run_c])
def test_export_equals_python(case, run_export, tmp_path):
    rows = case.rows if run_export is run_onnx else case.listed_rows
    outputs = run_export(case.model, convert_dates_to_seconds(rows), tmp_path)
    assert_allclose(outputs, case.expected, rtol=1e-9, atol=1e-9)
    if run_export is run_onnx:
        assert mlprune.as_model(tmp_path / "m.onnx") == case.model
