"""Test that generated C accepts and rejects the same rows as Python, with the same outputs."""

import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from exports import run_c
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PowerTransformer
from twins import make_random_network

import mlprune
from mlprune.data import DATE
from mlprune.encoding import PowerTransform, fit_calendar_features

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::mlprune.ExtrapolationWarning"
)
parametrize_dtypes = pytest.mark.parametrize("dtype", ["float64", "float32", "int16"])

SECONDS_PER_DAY = 86_400
CALENDAR_SOURCE = """#include <stdio.h>
#include "m.h"
int main(void) {
    int16_t input[M_N_INPUTS];
    input[M_COLUMN_TIME] = M_INPUT_0_FROM_SECONDS(SECONDS);
    input[M_COLUMN_TIME_SEASON] = M_INPUT_1_FROM_SECONDS(SECONDS);
    printf("%d %d", input[0], input[1]);
    return 0;
}"""


def create_mlp():
    return MLPRegressor(
        hidden_layer_sizes=(4,), activation="tanh", solver="lbfgs", max_iter=30, random_state=0
    )


def create_model(network, **feature_fields):
    """Wrap `network` in a model in which every numeric feature has `feature_fields`."""
    model = mlprune.as_model(network)
    features = tuple(replace(feature, **feature_fields) for feature in model.encoding.inputs)
    return replace(model, encoding=replace(model.encoding, inputs=features))


def create_calendar_model(timestamps):
    """Return a random model of the season, weekday and hour of one column, named "time"."""
    scaled_features = fit_calendar_features(0, timestamps)
    features, offsets, scales = zip(*scaled_features, strict=True)
    network = make_random_network((len(features), 5, 1), "relu")
    network = network.replace(input_offset=offsets, input_scale=scales)
    model = mlprune.as_model(make_random_network((1, 1)).replace(input_names=["time"]))
    return replace(model, network=network, encoding=replace(model.encoding, inputs=features))


@parametrize_dtypes
@pytest.mark.parametrize("feature_fields", [{}, {"fill": 0.0, "low": -1.0, "high": 1.0}])
def test_infinite_input_gives_nan(feature_fields, dtype, rng, tmp_path):
    model = create_model(make_random_network((2, 3, 2)), **feature_fields)
    rows = np.array([[np.inf, 0], [0, -np.inf], [0.5, 0.5]])
    outputs = run_c(model, rows, tmp_path, dtype=dtype, X=rng.normal(size=(100, 2)))
    assert np.isnan(outputs[:2]).all()
    assert_allclose(outputs[2:], model.predict(rows[2:]), atol=1e-3)


@parametrize_dtypes
def test_dropped_column_is_not_read(dtype, rng, tmp_path):
    X = rng.normal(size=(100, 2))
    transformer = make_column_transformer(("passthrough", [1]))
    pipeline = make_pipeline(transformer, create_mlp()).fit(X, X[:, 1])
    rows = np.array([[np.nan, 0.5], [np.inf, -0.5]])
    outputs = run_c(pipeline, rows, tmp_path, dtype=dtype, X=X)
    assert_allclose(outputs[:, 0], pipeline.predict(rows), atol=2e-3)


@parametrize_dtypes
def test_unknown_level_and_value_outside_a_domain_give_nan(dtype, rng, tmp_path):
    X = np.column_stack([rng.choice([2, 5, 7], 100), rng.lognormal(size=100)])
    logarithm = make_pipeline(SimpleImputer(), FunctionTransformer(np.log))
    transformer = make_column_transformer((OneHotEncoder(), [0]), (logarithm, [1]))
    pipeline = make_pipeline(transformer, create_mlp()).fit(X, X[:, 0] + np.log(X[:, 1]))
    rejected_rows = [[3, 1], [np.nan, 1], [2, 0], [2, -1]]
    accepted_rows = np.array([[5, np.nan], [7, 2]])
    outputs = run_c(pipeline, np.vstack([rejected_rows, accepted_rows]), tmp_path, dtype=dtype, X=X)
    assert np.isnan(outputs[:4]).all()
    assert_allclose(outputs[4:, 0], pipeline.predict(accepted_rows), atol=5e-3)


@pytest.mark.parametrize(("sign", "bounds"), [(1, {"low": 0.5}), (-1, {"high": -0.5})])
def test_integer_export_clips_before_a_transform(sign, bounds, rng, tmp_path):
    transforms = (PowerTransform(power=0, scale=sign),)
    model = create_model(make_random_network((1, 3, 1)), transforms=transforms, **bounds)
    rows = sign * np.array([[-3.0], [0.0], [0.7], [4.0]])
    outputs = run_c(model, rows, tmp_path, dtype="int16", X=sign * rng.uniform(0.1, 5, (100, 1)))
    assert_allclose(outputs[:, 0], model.predict(rows), atol=1e-3)


def test_integer_export_keeps_the_values_of_a_transformed_missing_indicator(rng, tmp_path):
    X = rng.normal(size=(100, 1))
    X[::4] = np.nan
    indicator = make_pipeline(MissingIndicator(), OneHotEncoder(sparse_output=False))
    features = make_union(SimpleImputer(), indicator)
    pipeline = make_pipeline(features, create_mlp()).fit(X, np.nan_to_num(X[:, 0], nan=3))
    outputs = run_c(pipeline, X, tmp_path, dtype="int16", X=X)
    assert_allclose(outputs[:, 0], pipeline.predict(X), atol=5e-3)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_integer_export_covers_cases_that_the_calibration_rows_lack(dtype, rng, tmp_path):
    X = pd.DataFrame({name: rng.choice(["off", "on"], 600, p=[0.8, 0.2]) for name in "abc"})
    X["x"] = np.where(rng.random(600) < 0.1, np.nan, rng.normal(size=600))
    on_counts = (X[["a", "b", "c"]] == "on").sum(axis=1)
    y = 30 * on_counts + X.x.fillna(-40)
    model = mlprune.MLPRegressor((8,), "relu", max_iter=40, random_state=0).fit(X, y)
    calibration_rows = X[(on_counts == 0) & X.x.notna()]
    export = mlprune.to_c(model, tmp_path / "m.c", dtype=dtype, X=calibration_rows)
    assert_allclose(export.predict(X)[:, 0], model.predict(X), atol=1)


def test_integer_calendar_equals_python_in_any_year(rng, tmp_path):
    training_times = 1.6e9 + rng.uniform(0, 400 * SECONDS_PER_DAY, 500).round()
    model = create_calendar_model(training_times)
    # The calibration rows span only one month.
    X = np.sort(training_times)[:40, None]
    midnights = SECONDS_PER_DAY * rng.integers(-10_000, 40_000, 200)
    times = np.concatenate([midnights, midnights - 1, rng.uniform(0, 4e9, 200)])[:, None]
    expected = model.predict(times)
    outputs = run_c(model, times, tmp_path, prefix="m", dtype="int16", X=X)
    assert_allclose(outputs[:, 0], expected, atol=0.02 * expected.std())

    export = mlprune.to_c(model, tmp_path / "m.c", prefix="m", dtype="int16", X=X)
    assert_allclose(export.predict(times), outputs)
    (tmp_path / "main.c").write_text(CALENDAR_SOURCE)
    subprocess.run(
        ["cc", "-DSECONDS=4000000009u", "main.c", "-o", "main"], cwd=tmp_path, check=True
    )
    integers = list(map(int, subprocess.check_output(tmp_path / "main").split()))
    assert integers == export.integers([[4_000_000_009]])[0].tolist()


def test_integer_trend_extrapolates_beyond_the_training_period(rng, tmp_path):
    start = 1.6e9
    duration = 700 * SECONDS_PER_DAY
    network = mlprune.Network(
        [[[1.0]]], [[0.0]], ["identity"], input_offset=[start], input_scale=[duration]
    )
    model = create_model(network, training_min=start, training_max=start + duration)
    model = replace(model, encoding=replace(model.encoding, column_kinds=(DATE,)))
    X = start + duration * rng.random((100, 1))
    export = mlprune.to_c(model, tmp_path / "m.c", dtype="int16", X=X)
    elapsed_periods = np.arange(12.0)[:, None]
    assert_allclose(export.predict(start + duration * elapsed_periods), elapsed_periods, atol=0.01)


def test_export_compares_an_imported_model_with_its_source_on_x(rng, tmp_path):
    X = rng.normal(size=(50, 2))
    source = MLPRegressor(hidden_layer_sizes=(2,), max_iter=2, random_state=0).fit(X, X[:, 0])
    original_predict = source.predict
    # The importer rejects a subclass that overrides predict, so the instance is patched.
    source.predict = lambda X: np.where(np.asarray(X)[:, 0] == -999, 123, original_predict(X))
    X[7, 0] = -999
    with pytest.raises(ValueError, match="row index 7 of X"):
        mlprune.to_c(source, tmp_path / "m.c", X=X)


@pytest.mark.parametrize("side", ["column", "output"])
@pytest.mark.parametrize(("offset", "sign"), [(1000, 1), (2020, -1)], ids=["rounding", "overflow"])
def test_float32_is_rejected_if_it_cannot_compute_a_transform(offset, sign, side, rng, tmp_path):
    normal_values = rng.normal(size=200)
    skewed_values = offset + sign * (80 + 70 * sign) * np.exp(normal_values)
    if side == "column":
        X = skewed_values[:, None]
        model = make_pipeline(PowerTransformer(), create_mlp()).fit(X, normal_values)
    else:
        X = normal_values[:, None]
        model = TransformedTargetRegressor(
            create_mlp(), transformer=PowerTransformer(), check_inverse=False
        )
        model.fit(X, skewed_values)
    with pytest.raises(ValueError, match=f"float32 cannot .* the {side}"):
        mlprune.to_c(model, tmp_path / "m.c", dtype="float32")


def test_float32_computes_an_ordinary_power_transform(rng, tmp_path):
    X = np.column_stack([rng.lognormal(size=200), rng.gamma(2, 50, 200), rng.normal(size=200)])
    pipeline = make_pipeline(PowerTransformer(), create_mlp()).fit(X, np.log(X[:, 0] * X[:, 1]))
    outputs = run_c(pipeline, X, tmp_path, dtype="float32", X=X)
    assert_allclose(outputs[:, 0], pipeline.predict(X), atol=1e-4)


@pytest.mark.parametrize("side", ["input", "output"])
def test_float32_is_rejected_if_a_value_would_overflow(side, tmp_path):
    network = make_random_network((1, 1)).replace(**{f"{side}_scale": [1e40]})
    with pytest.raises(ValueError, match="would overflow"):
        mlprune.to_c(network, tmp_path / "m.c", dtype="float32")
