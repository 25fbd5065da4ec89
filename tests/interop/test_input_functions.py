"""Test the export and the import of networks whose inputs have piecewise-linear functions."""

import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from exports import EXPORT_RUNNERS, list_fixed_axis_sizes, run_c, run_onnx
from numpy.testing import assert_allclose
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, PowerTransformer, StandardScaler
from twins import add_random_knots, make_random_network, to_tensor, to_torch_function

import mlprune
from mlprune import Network


def make_step_network(positions, dtype=np.float64, **scaling):
    """Return a network of one input, whose output rises by 1 between each pair of `positions`."""
    return Network(
        [np.ones((1, 1), dtype)],
        [np.zeros(1, dtype)],
        ["identity"],
        knot_positions=[positions],
        knot_values=[np.arange(len(positions))],
        **scaling,
    )


def fit_model_with_knots(X):
    """Return a model that has two inputs, mostly with knots, for each input of a fit on `X`."""
    rng = np.random.default_rng(0)
    estimator = mlprune.MLPRegressor((2,), max_iter=1, random_state=0)
    model = estimator.fit(X, rng.normal(size=len(X))).model_
    input_indices = np.repeat(np.arange(model.network.n_inputs), 2)
    model = model.with_layers(make_random_network((len(input_indices), 6, 1)), input_indices)
    return replace(model, network=add_random_knots(model.network, rng))


@pytest.fixture(scope="module")
def mixed_type_fit():
    """A frame with text, missing values and an outlier, and a model of it that has knots."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"color": rng.choice(["red", "green", "blue"], 400)})
    X["size"] = rng.normal(50, 9, 400)
    X["count"] = rng.poisson(4, 400).astype(float)
    X.loc[::9, "size"] = np.nan
    X.loc[1, "count"] = 1e7
    return X.drop(index=1), fit_model_with_knots(X)


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_export_matches_a_sum_of_ramps(run_export, dtype, tolerance, rng, tmp_path):
    network = make_random_network((7, 5, 2), "relu", dtype=dtype, scaled=True)
    network = add_random_knots(network, rng)
    knot_rows = np.nan_to_num(network.knot_positions.T) * network.input_scale + network.input_offset
    X = np.vstack([3 * rng.normal(size=(200, 7)), knot_rows]).astype(dtype)
    expected = to_torch_function(network)(to_tensor(X)).numpy()
    X[:3, 0] = [np.nan, np.inf, -np.inf]
    expected[:3] = np.nan
    assert_allclose(run_export(network, X, tmp_path), expected, atol=tolerance)


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
def test_export_interpolates_encoded_inputs(run_export, mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    assert_allclose(run_export(model, X, tmp_path)[:, 0], model.predict(X), atol=1e-9)


@pytest.mark.parametrize("run_export", EXPORT_RUNNERS)
@pytest.mark.parametrize("knot_count", [2, 3, 32, 33, 300])
def test_search_finds_every_segment(run_export, knot_count, tmp_path):
    positions = np.arange(knot_count) ** 2
    X = np.append(positions - 0.5, positions + 0.25)[:, None]
    expected = np.interp(X, positions, np.arange(knot_count))
    assert_allclose(run_export(make_step_network(positions), X, tmp_path), expected)


def test_onnx_tensors_have_no_axis_for_the_knots(tmp_path):
    mlprune.to_onnx(make_step_network(np.arange(48)), tmp_path / "m.onnx")
    assert max(list_fixed_axis_sizes(tmp_path / "m.onnx")) <= 4


@pytest.mark.parametrize("row_count", [0, 1, 4095, 4096, 4097, 12_290])
def test_onnx_blocks_cover_every_row(row_count, tmp_path):
    X = np.random.default_rng(0).uniform(-1, 9, (row_count, 1))
    outputs = run_onnx(make_step_network(np.arange(8)), X, tmp_path)
    assert_allclose(outputs, X.clip(0, 7))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("has_encoding", [False, True])
def test_exports_are_imported_unchanged(dtype, has_encoding, mixed_type_fit, rng, tmp_path):
    network = add_random_knots(make_random_network((4, 5, 2), scaled=True), rng)
    model = mlprune.as_model(network)
    if has_encoding:
        model = fit_model_with_knots(mixed_type_fit[0].drop(columns="color"))
    model = replace(model, network=model.network.astype(dtype))
    mlprune.to_onnx(model, tmp_path / "m.onnx")
    assert mlprune.as_model(tmp_path / "m.onnx") == model
    assert mlprune.as_model(mlprune.to_torch(model)) == model


def test_onnx_export_with_text_is_imported_unchanged(mixed_type_fit, tmp_path):
    _, model = mixed_type_fit
    mlprune.to_onnx(model, tmp_path / "m.onnx")
    assert mlprune.as_model(tmp_path / "m.onnx") == model


def test_module_with_replaced_knots_is_rejected():
    module = mlprune.to_torch(make_step_network([-1, 0, 1]))
    module.load_state_dict(mlprune.to_torch(make_step_network([-2, 0, 2])).state_dict())
    with pytest.raises(ValueError, match="not equivalent"):
        mlprune.as_model(module)


def test_module_has_the_gradient_of_the_function():
    x = torch.tensor([[-1.0], [1.0], [3.0], [7.0]], dtype=torch.float64, requires_grad=True)
    mlprune.to_torch(make_step_network([0, 2, 6]))(x).sum().backward()
    assert x.grad.ravel().tolist() == [0, 0.5, 0.25, 0]


def test_float32_is_rejected_only_where_a_segment_is_too_steep(tmp_path):
    steep_at_one = make_step_network([0, 1, 1 + 1e-6], np.float32)
    for export_function in (mlprune.to_onnx, mlprune.to_c):
        with pytest.raises(ValueError, match=r"'x0'.* too steep near the value 1"):
            export_function(steep_at_one, tmp_path / "m", dtype="float32")

    # float32 resolves these values near 0, but only ONNX subtracts the offset in float64.
    steep_at_zero = make_step_network([-1, -1 + 1e-6, 0], np.float32, input_offset=[1])
    mlprune.to_onnx(steep_at_zero, tmp_path / "m.onnx", dtype="float32")
    assert_allclose(run_c(steep_at_zero, np.array([[5e-7]]), tmp_path), 0.5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.02), ("int16", 0.003)])
def test_quantized_export_interpolates_encoded_inputs(dtype, tolerance, mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    export = mlprune.to_c(model, tmp_path / "m.c", dtype=dtype, X=X, tolerance=tolerance)
    expected = model.predict(X)
    assert export.bits[0] == int(dtype.removeprefix("int"))
    assert np.std(export.predict(X)[:, 0] - expected) < tolerance * expected.std()
    c_outputs = run_c(model, X, tmp_path, dtype=dtype, X=X, tolerance=tolerance)
    assert_allclose(c_outputs, export.predict(X))


@pytest.mark.parametrize("sign", [1, -1])
def test_quantization_is_exact_for_rows_that_equal_a_knot(sign, rng, tmp_path):
    # The first segments are only a few integers wide.
    positions = np.array([0.3, 0.41, 0.63, 1000.7])
    network = make_step_network(positions, input_scale=[sign])
    X = sign * rng.choice(positions, (100, 1))
    export = mlprune.to_c(network, tmp_path / "m.c", dtype="int16", X=X)
    assert_allclose(export.predict(X), network.predict(X), atol=1e-3)


def test_integer_that_spans_several_knots_gets_their_mean_value(rng, tmp_path):
    X = np.append(rng.uniform(0, 3e-6, 250), rng.uniform(0, 1, 250))[:, None]
    network = make_step_network([0, 1e-6, 2e-6, 3e-6, 1])
    export = mlprune.to_c(network, tmp_path / "m.c", dtype="int16", X=X, tolerance=1)
    assert_allclose(export.predict([[0.0], [0.1], [0.9]]).ravel(), [1.5, 3.1, 3.9], atol=0.1)


def test_outlier_beyond_the_knots_does_not_coarsen_the_quantization(rng, tmp_path):
    X = np.append(rng.normal(size=99), 1e9)[:, None]
    export = mlprune.to_c(make_step_network([-1, 0, 2]), tmp_path / "m.c", dtype="int16", X=X)
    assert export.change < 1e-3


def test_calibration_covers_a_peak_between_the_rows(rng, tmp_path):
    network = make_step_network([-1, -0.1, 0, 0.1, 1]).replace(knot_values=[[0, 1, 20, 1, 0]])
    X = rng.uniform(0.2, 1, (100, 1)) * rng.choice([-1, 1], (100, 1))
    export = mlprune.to_c(network, tmp_path / "m.c", dtype="int16", X=X)
    assert_allclose(export.predict([[0.0]]), 20, rtol=1e-3)


def test_float32_self_test_passes(mixed_type_fit, tmp_path):
    X, model = mixed_type_fit
    mlprune.to_c(model, tmp_path / "m.c", prefix="m", dtype="float32", X=X)
    (tmp_path / "main.c").write_text('#include "m.h"\nint main(void) { return m_self_test(); }')
    subprocess.run(["cc", "m.c", "main.c", "-lm", "-o", "program"], cwd=tmp_path, check=True)
    subprocess.run(tmp_path / "program", check=True)


@pytest.mark.parametrize(
    ("transformer", "keeps_knots"),
    [
        (StandardScaler(), True),
        (PowerTransformer(), True),
        (FunctionTransformer(lambda X: 1 - 3 * X), True),
        (ColumnTransformer([("a", StandardScaler(), [3, 1]), ("b", "passthrough", [0, 1])]), True),
        (PCA(3), False),
        (make_union(PCA(2), StandardScaler()), False),
    ],
    ids=["scaler", "power", "negation", "selection", "projection", "union"],
)
def test_pipeline_that_ends_in_knots_is_imported(transformer, keeps_knots, rows, tmp_path):
    X = rows * [1, 10, 0.1, 3] + [0, 5, -2, 40]
    final_model = fit_model_with_knots(transformer.fit_transform(X))
    pipeline = make_pipeline(transformer, final_model.to_estimator())
    model = mlprune.as_model(pipeline)
    assert_allclose(model.predict(X), pipeline.predict(X), atol=1e-9)
    expected_knot_count = final_model.network.knot_counts.sum() if keeps_knots else 0
    assert model.network.knot_counts.sum() == expected_knot_count
    if keeps_knots:
        assert mlprune.to_c(pipeline, tmp_path / "m.c", dtype="int16", X=X).change < 0.01


def test_wrapper_of_encoded_columns_is_imported(mixed_type_fit):
    X, model = mixed_type_fit
    regressor = FrozenEstimator(model.to_estimator())
    wrapper = TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp)
    wrapper.fit(X, np.ones(len(X)))
    assert_allclose(mlprune.as_model(wrapper).predict(X), np.exp(model.predict(X)))


def test_separate_scalers_are_merged_before_the_knots(rows, rng):
    network = add_random_knots(make_random_network((4, 5, 1), scaled=True), rng)
    model = mlprune.as_model(network, x_scaler=(3, 2), y_scaler=(10, 5))
    assert_allclose(model.predict(3 + 2 * rows), 10 + 5 * network.predict(rows)[:, 0])


def test_from_model_rejects_a_pipeline_whose_repeated_inputs_are_clipped(rng):
    X = pd.DataFrame({"size": np.append(rng.normal(size=399), 1e7)})
    scaler = StandardScaler().set_output(transform="pandas").fit(X[:-1])
    model = fit_model_with_knots(scaler.transform(X))
    assert model.encoding.clipped_features
    with pytest.raises(ValueError, match="use as_model"):
        mlprune.from_model(make_pipeline(scaler, model.to_estimator()))
