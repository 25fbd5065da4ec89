"""Import an ONNX model, and verify the result against ONNX Runtime."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernelError

from mlprune.data import TableLike
from mlprune.interop.common import (
    ENCODED_TENSOR_NAME,
    RAW_OUTPUT_TENSOR_NAME,
    build_onnx_inputs,
    deserialize_model_spec,
)
from mlprune.interop.importers._graph import BinaryProbabilitiesNode, concatenate_nodes
from mlprune.interop.importers._network_builder import to_network
from mlprune.interop.importers._onnx_file import (
    NUMPY_TYPE_BY_ONNX_TYPE,
    OnnxFile,
    OnnxSource,
    create_corruption_error,
)
from mlprune.interop.importers._onnx_graph import TracedOnnxGraph
from mlprune.interop.importers._refusals import format_refusal
from mlprune.interop.importers._verification import (
    SourcePredictor,
    generate_export_columns,
    generate_probe_rows,
    verify_export_outputs,
    verify_outputs,
)
from mlprune.model import Model
from mlprune.network import Network

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

_PROBE_ROW_COUNT = 14
_PROBE_IR_VERSION = 8
_FATAL_LOG_SEVERITY = 4


def from_onnx(source: OnnxSource) -> Model:
    """Import a ``ModelProto``, or the ONNX file at a path.

    An mlprune export stores its encoding, knots and targets as metadata, which are not traced.
    """
    file = OnnxFile(source)
    metadata = {entry.key: entry.value for entry in file.model.metadata_props}
    spec_json = metadata.get("mlprune.model")
    with np.errstate(all="ignore"):
        if spec_json is None:
            network = _import_network(file, file.model, read_input_names=True)
            return Model.of(network, _read_class_labels(file))

        layers_model = _extract_layers(file.model)
        network = _import_network(file, layers_model, read_input_names=False)
        model = deserialize_model_spec(spec_json, network)
        if layers_model is not file.model:
            _verify_full_export(file.model, model)
        return model


def create_onnx_predictor(source: OnnxSource, model: Model) -> SourcePredictor | None:
    """Return a predictor that runs `source` in ONNX Runtime, or None if `to_onnx` wrote it."""
    file = OnnxFile(source)
    if any(entry.key == "mlprune.model" for entry in file.model.metadata_props):
        return None
    with np.errstate(all="ignore"):
        graph = TracedOnnxGraph(file, file.model)
    tensor_names = graph.find_output_names()

    def predict_table(table: TableLike) -> np.ndarray:
        _, outputs = _run_rows(graph, tensor_names, model.encode(table))
        # A binary classifier's single output is the probability of the last class.
        return outputs[:, -model.network.n_outputs :]

    return SourcePredictor(predict=predict_table, precision=graph.precision)


def _import_network(file: OnnxFile, onnx_model: onnx.ModelProto, read_input_names: bool) -> Network:
    """Trace and verify `onnx_model`, which is the model of `file` or a part of it."""
    graph = TracedOnnxGraph(file, onnx_model)
    tensor_names = graph.find_output_names()
    output = concatenate_nodes([graph.get_tensor(name).node for name in tensor_names])
    # A binary classifier is imported with one output, the probability of its second class.
    is_binary_classifier = isinstance(output, BinaryProbabilitiesNode)
    if is_binary_classifier:
        output = output.parents[0]

    input_names = None
    if read_input_names:
        input_names = _read_metadata_list(file.model, "input_names") or graph.get_column_names()
    output_names = _read_metadata_list(file.model, "output_names")
    network = to_network(output, input_names=input_names, output_names=output_names)

    probe_rows = generate_probe_rows(network, _PROBE_ROW_COUNT)
    rounded_rows, source_outputs = _run_rows(graph, tensor_names, probe_rows)
    if is_binary_classifier:
        source_outputs = source_outputs[:, 1:]
    verify_outputs(network, rounded_rows, source_outputs, graph.precision)
    return network


def _extract_layers(export: onnx.ModelProto) -> onnx.ModelProto:
    """Return an mlprune export without the nodes that preprocess its inputs and decode its targets.

    `export` itself is returned if it has no such nodes.
    """
    loop_bodies = (
        helper.get_node_attr_value(node, "body")
        for node in export.graph.node
        if node.op_type == "Loop"
    )
    row_graph = next(loop_bodies, export.graph)
    node_index_by_output = {
        name: node_index for node_index, node in enumerate(row_graph.node) for name in node.output
    }
    encoding_end = node_index_by_output.get(ENCODED_TENSOR_NAME)
    layers_end = node_index_by_output.get(RAW_OUTPUT_TENSOR_NAME)
    if encoding_end is None and layers_end is None:
        return export

    layers_model = onnx.ModelProto()
    layers_model.CopyFrom(export)
    graph = layers_model.graph
    del graph.node[:]
    graph.node.extend(row_graph.node)
    if layers_end is not None:
        del graph.node[layers_end + 1 :]
        graph.output[0].name = RAW_OUTPUT_TENSOR_NAME
    if encoding_end is not None:
        del graph.node[: encoding_end + 1]
        del graph.input[:]
        graph.input.extend(
            info for info in row_graph.value_info if info.name == ENCODED_TENSOR_NAME
        )
    return layers_model


def _verify_full_export(export: onnx.ModelProto, model: Model) -> None:
    """Verify `model` against an mlprune export, including its preprocessing and target decoding."""
    columns = generate_export_columns(model)
    (source_outputs,) = _run_model(export, [build_onnx_inputs(model, columns)])
    verify_export_outputs(model, columns, source_outputs)


def _read_class_labels(file: OnnxFile) -> list[Any] | None:
    """Return the class labels of a skl2onnx graph, or those in an earlier mlprune export."""
    graph = file.model.graph
    initializer_by_name = {tensor.name: tensor for tensor in graph.initializer}
    argmax_names = {name for node in graph.node if node.op_type == "ArgMax" for name in node.output}
    for node in graph.node:
        # skl2onnx indexes a tensor of labels by the argmax of the probabilities.
        if (
            node.op_type == "ArrayFeatureExtractor"
            and not argmax_names.isdisjoint(node.input)
            and node.input[0] in initializer_by_name
        ):
            return file.read_tensor(initializer_by_name[node.input[0]]).ravel().tolist()
    return _read_metadata_list(file.model, "class_labels")


def _read_metadata_list(onnx_model: onnx.ModelProto, key: str) -> list[Any] | None:
    """Return the JSON list in the metadata entry ``mlprune.<key>``, or None if it is absent."""
    for entry in onnx_model.metadata_props:
        if entry.key != f"mlprune.{key}":
            continue
        try:
            values = json.loads(entry.value)
        except ValueError, RecursionError:
            values = None
        if not isinstance(values, list):
            raise create_corruption_error(f"its metadata entry {entry.key} is not a JSON list.")
        return values
    return None


def _run_rows(
    graph: TracedOnnxGraph, tensor_names: Sequence[str], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run `rows` through ONNX Runtime, in batches of the graph's batch size.

    Returns `rows` rounded to the inputs' types, and the concatenation of the named tensors.
    """
    row_count = len(rows)
    batch_count = math.ceil(row_count / graph.batch_size)
    padded_rows = np.resize(rows, (batch_count * graph.batch_size, rows.shape[1]))
    feeds: list[dict[str, np.ndarray]] = [{} for _ in range(batch_count)]
    rounded_blocks = []
    start = 0
    for info in graph.inputs:
        tensor = graph.get_tensor(info.name)
        stop = start + tensor.node.width
        dtype = NUMPY_TYPE_BY_ONNX_TYPE[info.type.tensor_type.elem_type]
        block: np.ndarray = padded_rows[:, start:stop].astype(dtype)
        rounded_blocks.append(block)
        for feed, batch in zip(feeds, np.split(block, batch_count), strict=True):
            feed[info.name] = batch.reshape(tensor.shape)
        start = stop

    output_blocks = [
        [output.reshape(graph.batch_size, -1) for output in batch_outputs]
        for batch_outputs in _run_model(_build_probe_model(graph, tensor_names), feeds)
    ]
    return np.hstack(rounded_blocks)[:row_count], np.block(output_blocks)[:row_count]


def _build_probe_model(graph: TracedOnnxGraph, tensor_names: Sequence[str]) -> onnx.ModelProto:
    """Build a model with only the nodes that compute `tensor_names`, and no external data."""
    required_names = set(tensor_names)
    required_nodes = []
    for node in reversed(graph.model.graph.node):
        if required_names.intersection(node.output) and node.output[0] not in graph.constants:
            required_names.update(node.input)
            required_nodes.append(node)
    standard_nodes = []
    for node in reversed(required_nodes):
        standard_nodes.extend(_to_standard_nodes(node))

    initializers = [
        numpy_helper.from_array(array, name)
        for name, array in graph.constants.items()
        if name in required_names
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in tensor_names]
    probe_graph = helper.make_graph(standard_nodes, "probe", graph.inputs, outputs, initializers)
    return helper.make_model(
        probe_graph, opset_imports=graph.model.opset_import, ir_version=_PROBE_IR_VERSION
    )


def _to_standard_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Express `node` in standard operators. The nonstandard Erfc becomes ``1 - Erf``."""
    if node.op_type != "Erfc":
        return [node]
    one_name = f"{node.output[0]}/one"
    erf_name = f"{node.output[0]}/erf"
    one_tensor = numpy_helper.from_array(np.ones((), np.float32))
    return [
        helper.make_node("Constant", [], [one_name], value=one_tensor),
        helper.make_node("Erf", node.input, [erf_name]),
        helper.make_node("Sub", [one_name, erf_name], node.output),
    ]


def _run_model(
    onnx_model: onnx.ModelProto, feeds: Sequence[dict[str, np.ndarray]]
) -> list[list[np.ndarray]]:
    """Return the outputs of `onnx_model` for each of `feeds`."""
    try:
        session = _create_inference_session(onnx_model)
        return [cast(list[np.ndarray], session.run(None, feed)) for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise ValueError(
            format_refusal(f"ONNX Runtime cannot run it to verify it: {error}")
        ) from error


def _create_inference_session(
    onnx_model: onnx.ModelProto,
) -> onnxruntime.InferenceSession | ReferenceEvaluator:
    """Create an unoptimized ONNX Runtime session, or fall back to ONNX's reference evaluator."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(
            onnx_model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except MissingKernelError:
        # The model is valid, but ONNX Runtime has no float64 kernel for several activations.
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(onnx_model)
