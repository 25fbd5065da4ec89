"""Import of ONNX models from skl2onnx and Keras, and rejection of corrupt files.

Models that PyTorch exports are tested in test_from_torch.py.
"""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

import mlprune
from mlprune.interop import class_labels, from_model, to_onnx

onnx = pytest.importorskip("onnx")
helper = onnx.helper
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

KERAS_FILES = sorted(Path(__file__).with_name("keras_files").glob("*.onnx"))
KERAS_ACTIVATIONS = {
    "regressor": ["gelu", "silu", "gelu", "identity"],
    "normalized": ["relu", "identity"],
    "classifier": ["elu", "gelu_tanh", "softplus", "leaky_relu", "softmax"],
    "binary": ["relu", "elu", "tanh", "logistic"],
}
REPLACEMENT_OPERATORS = [
    "Gemm",
    "Add",
    "Reshape",
    "Expand",
    "Concat",
    "Gather",
    "Softmax",
    "Constant",
    "ConstantOfShape",
    "BatchNormalization",
    "Clip",
    "Scaler",
    "Cast",
    "Identity",
]


def fit_and_convert_pipeline(steps, X, y, **mlp_options):
    """Fit `steps` and an MLP, and return the pipeline and its skl2onnx conversion."""
    skl2onnx = pytest.importorskip("skl2onnx")
    mlp_class = MLPRegressor if y.dtype.kind == "f" else MLPClassifier
    mlp = mlp_class(hidden_layer_sizes=(5, 3), activation="tanh", max_iter=3, random_state=0)
    pipeline = make_pipeline(*steps, mlp).fit(X, y)
    options = {id(mlp): mlp_options} if mlp_options else None
    return pipeline, skl2onnx.to_onnx(pipeline, X[:1], options=options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", [["no", "yes"], [7, 3, 5], [[1, 0, 1], [1, 1, 0], [0, 1, 0]]])
def test_skl2onnx_classifier_matches_its_pipeline(labels, zipmap, dtype, rows):
    X = (rows * 5 + 20).astype(dtype)
    y = np.array(labels)[np.arange(len(rows)) % len(labels)]
    pipeline, proto = fit_and_convert_pipeline([StandardScaler()], X, y, zipmap=zipmap)
    original_bytes = proto.SerializeToString()
    network = from_model(proto)
    assert proto.SerializeToString() == original_bytes
    assert network.dtype == dtype
    expected_network = from_model(pipeline)
    assert network.activations == expected_network.activations
    assert_allclose(network.predict(X), expected_network.predict(X), atol=1e-5)
    if y.ndim == 1:
        assert np.array_equal(class_labels(proto), pipeline.classes_)


@pytest.mark.parametrize("target_count", [1, 2])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        [MinMaxScaler()],
        [RobustScaler(), PCA(2)],
        [SelectKBest(lambda X, y: X.std(0), k=2)],
    ],
)
def test_skl2onnx_regressor_matches_its_pipeline(steps, target_count, rows):
    X = rows.astype(np.float32)
    pipeline, proto = fit_and_convert_pipeline(steps, X, rows[:, :target_count].squeeze())
    assert_allclose(from_model(proto).predict(X).squeeze(), pipeline.predict(X), atol=1e-5)
    assert class_labels(proto) is None


def test_per_column_inputs_become_input_names(rows):
    frame = pd.DataFrame(rows.astype(np.float32), columns=list("abcd"))
    transformer = make_column_transformer((StandardScaler(), ["d", "a"]), remainder="passthrough")
    pipeline, proto = fit_and_convert_pipeline([transformer], frame, rows[:, 0])
    network = from_model(proto)
    assert network.input_names == tuple("abcd")
    assert_allclose(network.predict(frame)[:, 0], pipeline.predict(frame), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_names_sanitized_by_skl2onnx_match_the_original_columns(rows, tmp_path):
    import skl2onnx

    sanitized_names = ["sepal_length__cm_", "_2nd", "a_b", "é+"]
    X = pd.DataFrame(rows.astype(np.float32), columns=sanitized_names)
    transformer = make_column_transformer(("passthrough", sanitized_names))
    pipeline = make_pipeline(transformer, MLPRegressor(max_iter=2)).fit(X, rows[:, 0])
    proto = skl2onnx.to_onnx(pipeline, X[:1])
    expected = pipeline.predict(X)

    X.columns = ["sepal length (cm)", "2nd", "a.b", "é+"]
    reordered_frame = X[X.columns[::-1]]
    csv_path = tmp_path / "x.csv"
    reordered_frame.to_csv(csv_path, index=False)
    for table in (reordered_frame, csv_path):
        assert_allclose(mlprune.as_model(proto).predict(table), expected, atol=1e-5)
    result = mlprune.prune(proto, reordered_frame, retrain=False)
    assert set(result.model.columns) == set(X.columns)


def test_sum_and_split_operators_are_imported(rows, rng):
    weight = rng.normal(size=(4, 5))
    bias = rng.normal(size=5)
    constants = {"weight": weight, "bias": bias, "sizes": np.array([2, 3])}
    graph = helper.make_graph(
        nodes=[
            helper.make_node("MatMul", ["x", "weight"], ["product"]),
            helper.make_node("Sum", ["bias", "product", "bias"], ["sum"]),
            helper.make_node("Split", ["sum", "sizes"], ["left", "right"], axis=1),
        ],
        name="graph",
        inputs=[helper.make_tensor_value_info("x", onnx.TensorProto.DOUBLE, [None, 4])],
        outputs=[helper.make_empty_tensor_value_info(name) for name in ("right", "left")],
        initializer=[
            onnx.numpy_helper.from_array(array, name) for name, array in constants.items()
        ],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)])
    expected = np.roll(rows @ weight + 2 * bias, shift=3, axis=1)
    assert_allclose(from_model(proto).predict(rows), expected)


@pytest.mark.parametrize("path", KERAS_FILES, ids=lambda path: path.stem)
def test_keras_export_matches_recorded_outputs(path):
    if path.stem == "normalized_tensorflow":
        # The exporter omits the layer's mean from the file.
        with pytest.raises(ValueError, match="Normalization layer"):
            from_model(path)
        return
    expected = json.loads(path.with_suffix(".json").read_text())
    network = from_model(path)
    activation_names = [
        activation if isinstance(activation, str) else activation[0]
        for activation in network.activations
    ]
    architecture_name = path.stem.split("_")[0]
    assert activation_names == KERAS_ACTIVATIONS[architecture_name]
    assert_allclose(network.predict(expected["rows"]), expected["outputs"], rtol=1e-5, atol=1e-6)


@pytest.fixture
def model_path(make_network, tmp_path):
    """The path of a small exported network, in a subdirectory of `tmp_path`."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    network = make_network((4, 5, 2), ["gelu", "softmax"], np.float32, input_offset=np.ones(4))
    to_onnx(network, path)
    return path


def corrupt_bytes(content, rng):
    """Insert, replace or delete a few random bytes, and occasionally truncate the content."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content))
        replacement = rng.bytes(1)
        replaced_length = rng.choice([0, 1, 1, 1, 1, 9])
        content[start : start + replaced_length] = replacement
    if rng.random() < 0.1:
        content = content[: rng.integers(len(content))]
    return bytes(content)


def corrupt_graph(content, rng):
    """Apply one random structural mutation to a serialized model."""
    model = onnx.ModelProto.FromString(content)
    graph = model.graph

    def choose_item(items):
        return items[rng.integers(len(items))]

    node = choose_item(graph.node)
    tensor = choose_item(graph.initializer)
    size = choose_item([-1, 0, 1, 3, 2**31, 2**62])
    names = ["", "absent", graph.input[0].name, tensor.name, choose_item(graph.node).output[0]]
    attribute_name = choose_item(["axis", "alpha", "to", "transB", "value"])
    attribute_value = choose_item([size, 0.5, "x", [1, 2]])
    input_type = graph.input[0].type.tensor_type

    def replace_node_input():
        if node.input:
            index = choose_item([0, -1])
            node.input[index] = choose_item(names)

    mutations = [
        lambda: graph.node.remove(node),
        lambda: graph.node.append(node),
        lambda: graph.initializer.remove(tensor),
        lambda: graph.ClearField(choose_item(["input", "output", "node"])),
        lambda: model.ClearField("opset_import"),
        lambda: node.ClearField(choose_item(["input", "output", "attribute"])),
        lambda: node.input.insert(choose_item([0, 1, 2]), choose_item(names)),
        lambda: node.input.reverse(),
        replace_node_input,
        lambda: node.attribute.append(helper.make_attribute(attribute_name, attribute_value)),
        lambda: setattr(node, "op_type", choose_item(REPLACEMENT_OPERATORS)),
        lambda: setattr(graph.output[0], "name", choose_item(names)),
        lambda: setattr(choose_item(input_type.shape.dim), "dim_value", size),
        lambda: setattr(input_type, "elem_type", choose_item(range(20))),
        lambda: setattr(tensor, "data_type", choose_item(range(30))),
        lambda: setattr(tensor, "raw_data", b"\xff" * len(tensor.raw_data)),
        lambda: tensor.dims.insert(0, size),
        lambda: tensor.dims.reverse(),
    ]
    apply_mutation = choose_item(mutations)
    apply_mutation()
    return model.SerializeToString()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("corrupt_content", [corrupt_bytes, corrupt_graph])
def test_corrupt_file_is_imported_or_raises_value_error(corrupt_content, model_path, rows):
    binary_labels = np.arange(len(rows)) % 2
    _, classifier_proto = fit_and_convert_pipeline(
        [StandardScaler()], rows.astype(np.float32), binary_labels
    )
    valid_contents = [path.read_bytes() for path in (model_path, *KERAS_FILES)]
    valid_contents.append(classifier_proto.SerializeToString())
    rejected_count = 0
    for seed in range(400):
        content = valid_contents[seed % len(valid_contents)]
        model_path.write_bytes(corrupt_content(content, np.random.default_rng(seed)))
        try:
            class_labels(model_path)
            from_model(model_path)
        except ValueError as error:
            assert str(error)
            rejected_count += 1
    # The other files are still valid models, for example with one changed weight.
    assert rejected_count > 200


def enlarge_initializer(graph):
    graph.initializer[0].dims[:] = [10**5, 10**5]


def enlarge_input_width(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 10**9


def enlarge_batch_size(graph):
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 10**9


def insert_large_constant(graph):
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([10**4, 10**4]), "size"))
    graph.node.insert(0, helper.make_node("ConstantOfShape", ["size"], ["zeros"]))


@pytest.mark.parametrize(
    "enlarge_graph",
    [enlarge_initializer, enlarge_input_width, enlarge_batch_size, insert_large_constant],
)
def test_excessive_size_is_rejected_before_allocation(enlarge_graph, model_path):
    # This loads the importer's modules, so that their memory is not measured.
    from_model(model_path)
    proto = onnx.load(model_path)
    enlarge_graph(proto.graph)
    tracemalloc.start()
    with pytest.raises(ValueError, match="more than the limit"):
        from_model(proto)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 5e6


def test_external_data_is_read_only_from_the_model_directory(model_path):
    network = from_model(model_path)
    onnx.save(
        onnx.load(model_path),
        model_path,
        save_as_external_data=True,
        location="weights",
        size_threshold=0,
    )
    assert from_model(model_path) == network
    proto = onnx.load(model_path, load_external_data=False)
    with pytest.raises(ValueError, match="pass the model's path"):
        from_model(proto)

    content = model_path.with_name("weights").read_bytes()
    outside_path = model_path.parent.with_name("weights")
    outside_path.write_bytes(content)
    model_path.with_name("link").symlink_to(outside_path)
    model_path.with_name("short").write_bytes(content[:-1])
    message_by_location = {
        "../weights": "outside the model's directory",
        str(outside_path): "outside the model's directory",
        "link": "outside the model's directory",
        "absent": "not found in the model's directory",
        "short": "is truncated",
    }
    for location, message in message_by_location.items():
        for tensor in proto.graph.initializer:
            entry = next(entry for entry in tensor.external_data if entry.key == "location")
            entry.value = location
        model_path.write_bytes(proto.SerializeToString())
        with pytest.raises(ValueError, match=message):
            from_model(model_path)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"PK\x03\x04"])
def test_file_of_another_format_is_rejected(content, model_path):
    model_path.write_bytes(content)
    with pytest.raises(ValueError, match="not an ONNX file"):
        from_model(model_path)
