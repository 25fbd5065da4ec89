"""Test the floating-point exports to PyTorch, ONNX and C."""

import inspect
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from exports import EXPORT_RUNNERS, run_c, run_onnx, run_torch
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, StandardScaler

import mlprune
from mlprune.interop import class_labels, from_model, to_c, to_onnx, to_torch

HIDDEN_ACTIVATIONS = [
    "tanh",
    ("leaky_relu", 0.3),
    ("elu", 0.5),
    ("softplus", 2.0),
    "gelu",
    "gelu_tanh",
    "silu",
    "identity",
    "softplus",
    "relu",
    "logistic",
]
TIMESTAMP_SCALING = {"input_offset": np.full(4, 1e9), "input_scale": np.full(4, 1e3)}

parametrize_exports = pytest.mark.parametrize("run_export", EXPORT_RUNNERS)


def make_preprocessing_model(network, **values_by_field):
    """Wrap `network` in a model whose features have the given `fill`, `low` or `high` values."""
    model = mlprune.as_model(network)
    features = []
    for index, feature in enumerate(model.encoding.inputs):
        changes = {field: values[index] for field, values in values_by_field.items()}
        features.append(replace(feature, **changes))
    return replace(model, encoding=replace(model.encoding, inputs=tuple(features)))


@pytest.fixture(params=[np.float32, np.float64])
def deep_network(request, make_network):
    """A network with every activation, input and output scaling, and names."""
    hidden_sizes = [6] * len(HIDDEN_ACTIVATIONS)
    network = make_network(
        (4, *hidden_sizes, 3),
        [*HIDDEN_ACTIVATIONS, "softmax"],
        request.param,
        input_offset=[1, 2, 3, 4],
        input_scale=[3, 1, -2, 7],
        output_offset=[0, 1, 2],
        output_scale=[3, 2, 1],
        input_names=list("abcd"),
        output_names=list("xyz"),
    )
    return network.replace(weights=[weights / 2 for weights in network.weights])


@parametrize_exports
def test_export_matches_network_predictions(run_export, deep_network, rows, tmp_path):
    X = (rows * 5).astype(deep_network.dtype)
    outputs = run_export(deep_network, X, tmp_path)
    expected_dtype = np.float64 if run_export is run_c else deep_network.dtype
    assert outputs.dtype == expected_dtype
    if deep_network.dtype == np.float32:
        tolerance = 1e-5
    elif run_export is run_onnx:
        tolerance = 1e-6  # the ONNX graph computes Erf in float32
    else:
        tolerance = 1e-12
    assert_allclose(outputs, deep_network.predict(X), atol=tolerance, rtol=0)


def test_network_round_trips_through_torch_and_onnx(deep_network, tmp_path):
    to_onnx(deep_network, tmp_path / "m.onnx")
    assert from_model(to_torch(deep_network)) == deep_network
    assert from_model(tmp_path / "m.onnx") == deep_network


@parametrize_exports
@pytest.mark.parametrize("layer_sizes", [(4, 2), (0, 2), (0, 3, 1), (1, 1, 1)])
def test_export_supports_minimal_networks(run_export, layer_sizes, make_network, rows, tmp_path):
    input_count = layer_sizes[0]
    input_scale = np.full(input_count, 2.0) if input_count else None
    network = make_network(layer_sizes, ["tanh"] * (len(layer_sizes) - 1), input_scale=input_scale)
    X = rows[:, :input_count].copy()
    assert_allclose(run_export(network, X, tmp_path), network.predict(X), atol=1e-12)
    if run_export is run_torch:
        assert from_model(to_torch(network)) == network
    elif run_export is run_onnx:
        assert from_model(tmp_path / "m.onnx") == network


@parametrize_exports
def test_float32_network_scales_timestamps_accurately(run_export, make_network, rows, tmp_path):
    network = make_network((4, 5, 1), ["tanh", "identity"], np.float32, **TIMESTAMP_SCALING)
    X = (rows * 1e3 + 1e9).astype(np.float32 if run_export is run_onnx else np.float64)
    assert_allclose(run_export(network, X, tmp_path), network.predict(X), atol=1e-5)


@parametrize_exports
def test_float64_dtype_applies_to_inputs_and_outputs(run_export, make_network, rows, tmp_path):
    network = make_network((4, 1), ["tanh"], np.float32, output_offset=[1e9], **TIMESTAMP_SCALING)
    X = rows * 1e3 + 1e9
    outputs = run_export(network, X, tmp_path, dtype=np.float64)
    assert_allclose(outputs, network.predict(X), rtol=0, atol=1e-6)


@parametrize_exports
def test_export_imputes_and_clips_before_scaling(run_export, make_network, rows, tmp_path):
    network = make_network((4, 5, 1), ["tanh", "identity"], input_scale=[2, 3, 4, 5])
    fill = np.array([0.9, 0.5, -0.5, 0.0])
    low = np.array([-1, -np.inf, -2, -np.inf])
    high = np.array([1, 0.7, np.inf, np.inf])
    rows[::3, ::2] = np.nan
    imputed_rows = np.where(np.isnan(rows), fill, rows)
    expected = network.predict(np.clip(imputed_rows, low, high))
    model = make_preprocessing_model(network, fill=fill, low=low, high=high)
    assert_allclose(run_export(model, rows, tmp_path), expected, atol=1e-12)


@parametrize_exports
def test_exported_estimator_handles_outliers_and_missing_values(run_export, tmp_path):
    X = np.random.default_rng(0).normal(5, 3, size=(200, 3))
    y = X[:, 0].copy()
    X[0, 1] = 1e7
    X[1::9, 2] = np.nan
    model = mlprune.MLPRegressor(hidden_layer_sizes=(3,), max_iter=2, random_state=0).fit(X, y)
    X[::7, 0] = np.nan
    assert_allclose(run_export(model, X, tmp_path)[:, 0], model.predict(X), atol=1e-10)


@parametrize_exports
def test_nan_propagates_through_clipping_and_relu(run_export, make_network, tmp_path):
    network = make_network((2, 3, 1), ["relu", "identity"])
    model = make_preprocessing_model(network, low=[-1, -1], high=[1, 1])
    outputs = run_export(model, np.array([[np.nan, 0.0]]), tmp_path)
    assert np.isnan(outputs).all()


@pytest.mark.parametrize("run_export", [run_torch, run_onnx])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_non_finite_input_of_a_network_gives_nan(
    run_export, dtype, activation, make_network, tmp_path
):
    network = make_network((1, 1, 1), [activation, "logistic"], dtype)
    outputs = run_export(network, np.array([[np.inf], [-np.inf], [np.nan], [0]], dtype), tmp_path)
    assert np.isnan(outputs[:, 0]).tolist() == [True, True, True, False]


@pytest.mark.parametrize("run_export", [run_torch, run_onnx])
def test_export_ignores_a_column_that_the_pipeline_drops(run_export, rows, tmp_path):
    transformer = make_column_transformer((StandardScaler(), [1, 2]))
    mlp = MLPRegressor(hidden_layer_sizes=(2,), tol=1e9, random_state=0)
    pipeline = make_pipeline(transformer, mlp).fit(rows, rows[:, 1])
    rows[:, [0, 3]] = [np.nan, np.inf]
    assert_allclose(run_export(pipeline, rows, tmp_path)[:, 0], pipeline.predict(rows))


def test_torch_module_keeps_float64_constants_after_a_cast_to_float32(rows):
    # The fitted power is so large that the offset of the transformed years overflows float32.
    years = 2020 - np.floor(8 * np.exp(rows[:, 0]))
    X = np.column_stack([years, np.resize([0.1, 0.7, 3], 40), np.resize([1, 2, -999.9], 40)])
    transformer = make_column_transformer(
        (PowerTransformer(), [0]),
        (OneHotEncoder(), [1]),
        (SimpleImputer(missing_values=-999.9), [2]),
    )
    mlp = MLPRegressor(hidden_layer_sizes=(3,), activation="tanh", tol=1e9, random_state=0)
    pipeline = make_pipeline(transformer, mlp).fit(X, rows[:, 0])
    module = to_torch(pipeline).float()
    outputs = module(torch.tensor(X, dtype=torch.float32))
    assert outputs.dtype == torch.float32
    assert_allclose(outputs.detach()[:, 0], pipeline.predict(X), atol=1e-5)


def test_torch_module_with_extreme_constants_can_be_traced(make_network, rows):
    scales = np.array([1e-300, 0.1, 1e40, 1e300])
    network = make_network((4, 2), ["tanh"], input_offset=scales / 3, input_scale=scales)
    X = torch.tensor(rows * scales)
    module = torch.export.export(to_torch(network).float().double(), (X,)).module()
    assert_allclose(module(X).detach(), network.predict(rows * scales), atol=1e-5)


def test_torch_module_is_importable_inside_another_module(make_network, rows):
    network = make_network((4, 3, 2), ["tanh", "identity"], input_scale=[1, 2, 3, 4])
    imported_network = from_model(torch.nn.Sequential(to_torch(network)))
    assert_allclose(imported_network.predict(rows), network.predict(rows))


@pytest.mark.parametrize(
    "preprocessing", [{"fill": [0.0, 1.0]}, {"low": [-1.0, 0.0], "high": [1.0, 2.0]}]
)
def test_imputation_and_clipping_round_trip(preprocessing, make_network, tmp_path):
    model = make_preprocessing_model(make_network((2, 1), ["identity"]), **preprocessing)
    to_onnx(model, tmp_path / "m.onnx")
    assert mlprune.as_model(tmp_path / "m.onnx") == model
    assert mlprune.as_model(to_torch(model)) == model


def test_import_rejects_onnx_metadata_that_contradicts_the_graph(make_network, tmp_path):
    model = make_preprocessing_model(make_network((2, 1), ["identity"]), fill=[7.0, 7.0])
    to_onnx(model, tmp_path / "m.onnx")
    proto = onnx.load(tmp_path / "m.onnx")
    (model_entry,) = (entry for entry in proto.metadata_props if entry.key == "mlprune.model")
    model_entry.value = model_entry.value.replace("7.0", "8.0")
    with pytest.raises(ValueError, match="probe rows"):
        mlprune.as_model(proto)


def test_c_literals_ignore_numpy_print_options(deep_network, tmp_path):
    to_c(deep_network, tmp_path / "default.c")
    with np.printoptions(legacy="1.13", precision=2):
        to_c(deep_network, tmp_path / "legacy.c")
    assert (tmp_path / "default.c").read_text() == (tmp_path / "legacy.c").read_text()


def test_exports_record_class_labels(make_network, tmp_path):
    network = make_network((2, 1), ["logistic"])
    model = mlprune.Model.of(network, np.array(["no", "yes"], object))
    to_onnx(model, tmp_path / "m.onnx")
    to_c(model, tmp_path / "m.c")
    assert class_labels(tmp_path / "m.onnx").tolist() == ["no", "yes"]
    assert class_labels(to_torch(model)).tolist() == ["no", "yes"]
    assert 'output[0]  probability of "yes"' in (tmp_path / "m.c").read_text()
    assert class_labels(model.network) is None


def test_column_names_are_escaped_in_the_c_comment(make_network, rows, tmp_path):
    names = ["a */ oops /* b", "*??/\n/ ???/", 'tail\\\n"\r\0\\', "température °C \u202e"]
    network = make_network((4, 1), ["identity"], input_names=names, output_names=["*\\\n/"])
    assert_allclose(run_c(network, rows, tmp_path, prefix="pump"), network.predict(rows))
    lines = (tmp_path / "m.c").read_text("ascii").splitlines()
    input_lines = [line for line in lines if " *   input[" in line]
    assert [json.loads(line.split("]", 1)[1]) for line in input_lines] == names


def test_failed_export_preserves_the_existing_file(make_network, tmp_path):
    network = make_network((2, 1), ["identity"])
    source_path = tmp_path / "m.c"
    source_path.write_text("old")
    with pytest.raises(ValueError, match="C identifier"):
        to_c(network, source_path, prefix="a b")
    with pytest.raises(ValueError, match="needs X"):
        to_c(network, source_path, dtype=np.int8)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_to_c_signature_resolves_its_return_annotation():
    assert inspect.signature(to_c).return_annotation == mlprune.IntegerExport | None
