"""Export of a `Model` to ONNX."""

import json
import math
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from mlprune._utils import check_limit
from mlprune.encoding import Encoding, LevelLookup
from mlprune.interop.common import (
    ENCODED_TENSOR_NAME,
    MAX_ONNX_FILE_BYTES,
    RAW_OUTPUT_TENSOR_NAME,
    collect_metadata,
    format_description,
    list_missing_strings,
    list_onnx_input_names,
    make_unique_name,
    serialize_model_spec,
)
from mlprune.interop.exporters._level_patterns import build_level_patterns
from mlprune.interop.exporters._onnx_blocks import wrap_in_block_loop
from mlprune.interop.exporters._tensor_operations import (
    ScalingStep,
    emit_preprocessing,
    emit_scaling,
    emit_target_decoding,
    get_scaling_steps,
    requires_preprocessing,
)
from mlprune.model import Model
from mlprune.network import Activation, Network, split_activation

# This version is old enough for every runtime in use.
_OPSET_VERSION = 15
# This version added RegexFullMatch, which only the loose matching of levels needs.
_REGEX_OPSET_VERSION = 20
_ML_DOMAIN = "ai.onnx.ml"
_ML_OPSET_VERSION = 2

_ACTIVATION_OPERATORS = {
    "tanh": "Tanh",
    "logistic": "Sigmoid",
    "relu": "Relu",
    "softmax": "Softmax",
}
_SECOND_AXIS = np.array([1], np.int64)
_CAST_DTYPES = {"ToFloat64": np.float64, "ToIndex": np.int32}
_GELU_CUBIC_COEFFICIENT = 0.044715


class _GraphBuilder:
    """The nodes and constants of an ONNX graph whose layers have the type `dtype`.

    Tensors are identified by name. Each `emit` method returns the name of its result, which differs
    from all the `input_names`.
    """

    def __init__(self, dtype: np.dtype, input_names: Collection[str]) -> None:
        self.dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._input_names = frozenset(input_names)

    def create_name(self, stem: str) -> str:
        """Return a tensor name that contains `stem`."""
        return make_unique_name(f"mlprune/{stem}", self._input_names)

    def emit(self, operator: str, *operands: ArrayLike, name: str = "", **attributes: Any) -> str:
        """Append a node. Each operand is a tensor name, an array, or a scalar of type `dtype`."""
        name = name or self.create_name(f"{operator.lower()}_{len(self.nodes)}")
        input_names = [
            operand if isinstance(operand, str) else self._add_constant(operand)
            for operand in operands
        ]
        self.nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def _add_constant(self, value: ArrayLike) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, self.dtype)
        name = self.create_name(f"constant_{len(self.constants)}")
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def emit_cast(self, x: str, source_dtype: DTypeLike, target_dtype: DTypeLike) -> str:
        """Append a cast, unless the two types are equal."""
        if np.dtype(source_dtype) == np.dtype(target_dtype):
            return x
        return self.emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(target_dtype)))

    def emit_float64(self, operator: str, *operands: Any, column_axis: int = 1) -> str:
        """Append a node with float64 constants. This is the `OperatorEmitter` for ONNX.

        With `column_axis=0`, every tensor is transposed. The lookups need that layout.
        """
        if operator in _CAST_DTYPES:
            return self.emit_cast(operands[0], bool, _CAST_DTYPES[operator])
        if operator == "CountTrue":
            numbers = self.emit_cast(operands[0], bool, np.float64)
            return self.emit("ReduceSum", numbers, np.array([column_axis], np.int64))
        if operator == "SelectColumns":
            x, column_indices = operands
            return self.emit("Gather", x, np.array(column_indices, np.int64), axis=column_axis)
        if operator == "Concat":
            return self.emit("Concat", *operands, axis=column_axis)
        if operator == "SelectRows":
            table, indices = operands
            indices = self.emit_cast(indices, np.float64, np.int32)
            indices = self.emit("Concat", *[indices] * table.shape[1], axis=0)
            return self.emit_float64("SelectElements", table.T, indices)
        if operator == "SelectElements":
            table, indices = operands
            return self.emit("GatherElements", _as_float64_operand(table), indices, axis=1)
        if operator == "RoundToInputType":
            with np.errstate(over="ignore"):
                rounded_constants = operands[0].astype(self.dtype)
            return self._add_constant(_as_float64_operand(rounded_constants, column_axis))
        return self.emit(operator, *(_as_float64_operand(item, column_axis) for item in operands))

    def emit_scaling(
        self, x: str, steps: list[ScalingStep], source_dtype: DTypeLike, target_dtype: DTypeLike
    ) -> str:
        """Apply `steps` to `x` in float64, and cast the result to `target_dtype`."""
        if not steps:
            return self.emit_cast(x, source_dtype, target_dtype)
        x = self.emit_cast(x, source_dtype, np.float64)
        x = emit_scaling(self.emit_float64, x, steps)
        return self.emit_cast(x, np.float64, target_dtype)

    def emit_layers(self, x: str, network: Network) -> str:
        """Append the layers of `network`, without its scaling."""
        for weights, biases, activation in zip(
            network.weights, network.biases, network.activations, strict=True
        ):
            if len(weights):
                x = self.emit("Gemm", x, weights, biases)
            else:
                # In some runtimes, the result of Gemm is undefined for a layer with no inputs.
                x = self.emit("Add", self.emit("MatMul", x, weights), biases)
            x = self._emit_activation(x, activation)
        return x

    def _emit_activation(self, x: str, activation: Activation) -> str:
        emit = self.emit
        name, parameter = split_activation(activation)
        if name == "identity":
            return x
        if name in _ACTIVATION_OPERATORS:
            return emit(_ACTIVATION_OPERATORS[name], x)
        if name == "silu":
            if self.dtype == np.float32:
                return emit("Mul", x, emit("Sigmoid", x))
            # Some ONNX Runtime versions fuse x * Sigmoid(x) into a float32-only kernel.
            return emit("Div", x, emit("Add", emit("Exp", emit("Neg", x)), 1.0))
        if name == "gelu":
            # ONNX Runtime implements Erf only in float32.
            argument = self.emit_cast(emit("Div", x, math.sqrt(2)), self.dtype, np.float32)
            return self._emit_gelu(x, self.emit_cast(emit("Erf", argument), np.float32, self.dtype))
        if name == "gelu_tanh":
            cube = emit("Mul", emit("Mul", x, x), x)
            polynomial = emit("Add", x, emit("Mul", cube, _GELU_CUBIC_COEFFICIENT))
            return self._emit_gelu(x, emit("Tanh", emit("Mul", polynomial, math.sqrt(2 / math.pi))))
        if name == "softplus":
            return emit("Div", self._emit_softplus(emit("Mul", x, parameter)), parameter)
        if self.dtype == np.float32:
            return emit("Elu" if name == "elu" else "LeakyRelu", x, alpha=parameter)
        # The alpha of Elu and LeakyRelu is a float32, and ONNX Runtime lacks some float64 kernels.
        negative_part = emit("Min", x, 0.0)
        if name == "elu":
            negative_part = emit("Sub", emit("Exp", negative_part), 1.0)
        return emit("Add", emit("Relu", x), emit("Mul", negative_part, parameter))

    def _emit_gelu(self, x: str, erf_value: str) -> str:
        """Append `x * (erf_value + 1) / 2`."""
        return self.emit("Mul", self.emit("Mul", x, self.emit("Add", erf_value, 1.0)), 0.5)

    def _emit_softplus(self, x: str) -> str:
        """Append `log(1 + exp(x))`, in a form that does not overflow."""
        emit = self.emit
        if self.dtype == np.float32:
            return emit("Softplus", x)
        exponential = emit("Exp", emit("Neg", emit("Abs", x)))
        correction = emit("Log", emit("Add", exponential, 1.0))
        return emit("Add", emit("Relu", x), correction)


def _as_float64_operand(operand: ArrayLike, column_axis: int = 1) -> ArrayLike:
    """Convert a constant to float64, with a vector along `column_axis`. Return a name unchanged."""
    if isinstance(operand, str):
        return operand
    array = np.array(operand, np.float64)
    return array[:, None] if array.ndim == 1 and column_axis == 0 else array


def serialize_onnx_model(model: Model) -> bytes:
    """Return the contents of the ONNX file for `model`."""
    network = model.network
    check_limit(
        network.n_parameters * network.dtype.itemsize, MAX_ONNX_FILE_BYTES, "bytes of weights"
    )
    graph = _build_graph(model)
    lookups = model.encoding.level_lookups
    has_regex = not all(lookups[index].is_exact for index in model.encoding.text_columns)
    opsets = [helper.make_opsetid("", _REGEX_OPSET_VERSION if has_regex else _OPSET_VERSION)]
    if model.encoding.text_columns:
        opsets.append(helper.make_opsetid(_ML_DOMAIN, _ML_OPSET_VERSION))
    description_lines = format_description(
        model, 'Pass a level as a string, and a missing level as "".'
    )
    proto = helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="mlprune",
        doc_string="\n".join(description_lines),
    )
    properties = {
        f"mlprune.{key}": json.dumps(value)
        for key, value in collect_metadata(model).items()
        if value
    }
    properties["mlprune.model"] = serialize_model_spec(model)
    helper.set_model_props(proto, properties)
    return proto.SerializeToString()


def _build_graph(model: Model) -> onnx.GraphProto:
    """Build the graph of the preprocessing, the scaling, the layers and the target decoding."""
    network = model.network
    encoding = model.encoding
    has_decoding = model.targets.has_decoding
    dtype = network.dtype
    has_preprocessing = requires_preprocessing(model)
    input_scaling, output_scaling = get_scaling_steps(network)
    input_names = list_onnx_input_names(encoding) if encoding.text_columns else ["input"]
    builder = _GraphBuilder(dtype, input_names)

    # Each of these tensors has one float64 column, which is NaN for an invalid row and otherwise 0.
    validity_terms: list[str] = []
    if encoding.text_columns:
        x, graph_inputs, validity_terms = _emit_column_inputs(builder, encoding, input_names)
    else:
        x = "input"
        graph_inputs = [_declare_matrix(x, dtype, len(encoding.used_columns))]
    intermediate_tensors = []
    raw_values = None
    if has_preprocessing:
        if not encoding.text_columns:
            x = builder.emit_cast(x, dtype, np.float64)
        raw_values = x
        # Runtimes broadcast, gather and concatenate several times faster along a long last axis.
        x = builder.emit("Transpose", x, perm=[1, 0])
        x = emit_preprocessing(partial(builder.emit_float64, column_axis=0), x, model)
        x = builder.emit("Transpose", x, perm=[1, 0], name=ENCODED_TENSOR_NAME)
        intermediate_tensors.append(_declare_matrix(x, np.float64, network.n_inputs))
    elif network.n_inputs:
        # Infinity becomes NaN. The graph remains a chain of layers, which `as_model` can trace.
        x = builder.emit("Add", x, builder.emit("Mul", x, 0.0))

    x = builder.emit_scaling(x, input_scaling, np.float64 if has_preprocessing else dtype, dtype)
    if has_preprocessing:
        # Activation kernels can map infinity and NaN to numbers, so those bypass the layers.
        zeros = builder.emit("MatMul", x, np.zeros((network.n_inputs, 1), dtype))
        validity_terms.append(builder.emit_cast(zeros, dtype, np.float64))
    x = builder.emit_layers(x, network)
    if has_preprocessing or has_decoding:
        x = builder.emit_scaling(x, output_scaling, dtype, np.float64)
        x = builder.emit("Identity", x, name=RAW_OUTPUT_TENSOR_NAME)
        if has_decoding:
            x = emit_target_decoding(builder.emit_float64, x, raw_values, model)
        for validity_term in validity_terms:
            x = builder.emit("Add", x, validity_term)
        builder.emit_cast(x, np.float64, dtype)
    else:
        builder.emit_scaling(x, output_scaling, dtype, dtype)

    output_name = make_unique_name("output", input_names)
    builder.nodes[-1].output[0] = output_name
    graph = helper.make_graph(
        nodes=builder.nodes,
        name="mlprune",
        inputs=graph_inputs,
        outputs=[_declare_matrix(output_name, dtype, network.n_outputs)],
        initializer=builder.constants,
        value_info=intermediate_tensors,
    )
    if has_preprocessing and network.n_inputs:
        wrap_in_block_loop(graph, builder.create_name)
    return graph


def _emit_column_inputs(
    builder: _GraphBuilder, encoding: Encoding, input_names: list[str]
) -> tuple[str, list[onnx.ValueInfoProto], list[str]]:
    """Declare one graph input per used column, and concatenate them into a float64 matrix.

    Return the name of that matrix, the declarations, and the validity terms of the text columns.
    """
    graph_inputs = []
    columns = []
    validity_terms = []
    for column_index, name in zip(encoding.used_columns.tolist(), input_names, strict=True):
        if column_index not in encoding.text_columns:
            graph_inputs.append(_declare_matrix(name, builder.dtype, 1))
            columns.append(builder.emit_cast(name, builder.dtype, np.float64))
            continue
        graph_inputs.append(_declare_matrix(name, object, 1))
        lookup = encoding.level_lookups[column_index]
        level_indices = _emit_exact_match(builder, name, lookup)
        if not lookup.is_exact:
            level_indices, validity_term = _emit_loose_match(builder, name, level_indices, lookup)
            validity_terms.append(validity_term)
        columns.append(level_indices)
    return builder.emit_float64("Concat", *columns), graph_inputs, validity_terms


def _emit_exact_match(builder: _GraphBuilder, strings: str, lookup: LevelLookup) -> str:
    """Map `strings` to float64 level indices, with NaN if missing and -1 if unknown."""
    index_by_string = dict.fromkeys(list_missing_strings(lookup), np.nan)
    index_by_string |= {level: float(index) for level, index in lookup.index_by_level.items()}
    level_indices = builder.emit(
        "LabelEncoder",
        strings,
        domain=_ML_DOMAIN,
        default_float=-1.0,
        keys_strings=list(index_by_string),
        values_floats=list(index_by_string.values()),
    )
    return builder.emit_cast(level_indices, np.float32, np.float64)


def _emit_loose_match(
    builder: _GraphBuilder, strings: str, exact_indices: str, lookup: LevelLookup
) -> tuple[str, str]:
    """Match the `strings` whose `exact_indices` are -1 with regular expressions.

    Return the level indices, and a term that is NaN where a match is undecided and otherwise 0.
    """
    emit = builder.emit_float64
    patterns = build_level_patterns(lookup)

    # The patterns run once for each distinct string that has no exact match.
    is_unmatched = emit("Equal", exact_indices, -1)
    unmatched_rows = builder.emit("NonZero", builder.emit("Squeeze", is_unmatched, _SECOND_AXIS))
    unmatched_rows = builder.emit("Transpose", unmatched_rows, perm=[1, 0])
    distinct_strings = builder.emit("Unique", builder.emit("GatherND", strings, unmatched_rows))
    inverse_indices = builder.create_name(f"inverse_indices_{len(builder.nodes)}")
    builder.nodes[-1].output.extend(["", inverse_indices])
    distinct_strings = builder.emit("Unsqueeze", distinct_strings, _SECOND_AXIS)

    def emit_match(pattern: str) -> str:
        return builder.emit("RegexFullMatch", distinct_strings, pattern=pattern)

    def emit_update(row_values: str, distinct_values: str) -> str:
        updates = builder.emit("Gather", distinct_values, inverse_indices)
        return builder.emit("ScatterND", row_values, unmatched_rows, updates)

    matches = emit("Concat", *map(emit_match, patterns.weight_by_pattern))
    weights = np.array(list(patterns.weight_by_pattern.values()))[:, None]
    indices = emit("Sub", emit("MatMul", emit("ToFloat64", matches), weights), 1)
    is_unknown = emit("Equal", indices, -1)
    is_missing = emit("And", is_unknown, emit_match(patterns.missing_pattern))
    is_undecided = emit("And", is_unknown, emit_match(patterns.undecided_pattern))

    level_indices = emit_update(exact_indices, emit("Where", is_missing, np.nan, indices))
    validity_term = emit_update(
        emit("ToFloat64", is_unmatched), emit("Where", is_undecided, np.nan, 0)
    )
    return level_indices, validity_term


def _declare_matrix(name: str, dtype: DTypeLike, column_count: int) -> onnx.ValueInfoProto:
    """Declare a tensor with any number of rows and `column_count` columns."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, ["rows", column_count])
