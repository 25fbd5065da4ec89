"""Interpret an ONNX graph node by node, folding constants and tracing what depends on the input."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx
from onnx import AttributeProto, helper

from mlprune._utils import MAX_LAYERS, MAX_PARAMETERS, check_limit
from mlprune.interop.importers._graph import UnsupportedModelError, create_input_node
from mlprune.interop.importers._onnx_evaluation import (
    INDEXING_OPERATORS,
    Attributes,
    estimate_result_size,
    evaluate_operator,
)
from mlprune.interop.importers._onnx_file import (
    NUMPY_TYPE_BY_ONNX_TYPE,
    OnnxFile,
    create_corruption_error,
)
from mlprune.interop.importers._onnx_tracing import OperatorResult, trace_operator
from mlprune.interop.importers._refusals import format_refusal
from mlprune.interop.importers._traced_tensor import Operand, TracedTensor

type _TensorValue = Operand | UnsupportedModelError

# A graph with a dynamic batch dimension is traced with this many rows.
_DEFAULT_BATCH_SIZE = 7
_MAX_INPUT_RANK = 8
_MAX_NODE_COUNT = 50 * MAX_LAYERS
# A small file can request arbitrarily large tensors. Tracing may compute this many values, plus
# the second number for each value that the file stores.
_MAX_COMPUTED_VALUES = 20_000_000
_COMPUTED_VALUES_PER_STORED_VALUE = 8
_DEFAULT_DOMAINS = ("", "ai.onnx")
_SUPPORTED_DOMAINS = (*_DEFAULT_DOMAINS, "ai.onnx.ml")
_MALFORMED_NODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_KERAS_NORMALIZATION_ADVICE = (
    "With the TensorFlow backend, Keras exports a Normalization layer's statistics as inputs "
    "without values: use Rescaling instead, or export with KERAS_BACKEND=torch."
)


class _LabelOutputError(UnsupportedModelError):
    """Marks a predicted class label, which exporters emit in addition to the probabilities."""


class TracedOnnxGraph:
    """The value of every tensor in an ONNX graph, for a symbolic batch of rows.

    A value is a constant array, a traced tensor, or the error of an unsupported operator that it
    depends on. Such an error is raised only if an imported output needs the value.

    Attributes
    ----------
    constants : the initializers and the outputs of Constant nodes, by name.
    inputs : the graph's inputs that are not initializers.
    batch_size : the number of rows in each input.
    precision : float16 if an input or a cast has that type, and otherwise float32.
    """

    def __init__(self, file: OnnxFile, model: onnx.ModelProto) -> None:
        graph = model.graph
        check_limit(len(graph.node), _MAX_NODE_COUNT, "ONNX nodes")
        self.model = model
        self.constants = {tensor.name: file.read_tensor(tensor) for tensor in graph.initializer}
        self.inputs = [info for info in graph.input if info.name not in self.constants]
        self.precision: type[np.floating] = np.float32
        self._file = file
        self._opset = max(
            (opset.version for opset in model.opset_import if opset.domain in _DEFAULT_DOMAINS),
            default=0,
        )
        self._value_by_name: dict[str, _TensorValue] = dict(self.constants)
        self._producer_by_name: dict[str, onnx.NodeProto] = {}
        self._computed_value_count = 0
        self._define_inputs()
        for node in graph.node:
            self._visit_node(node)

    def get_tensor(self, name: str) -> TracedTensor:
        """Return the traced tensor of an input, or of a name from `find_output_names`."""
        return cast(TracedTensor, self._value_by_name[name])

    def get_column_names(self) -> list[str] | None:
        """Return the input names if each input is one column, as skl2onnx exports a data frame."""
        names = [info.name for info in self.inputs]
        if len(names) > 1 and all(self.get_tensor(name).node.width == 1 for name in names):
            return names
        return None

    def find_output_names(self) -> list[str]:
        """Return the names of the tensors to import: the graph's outputs, except class labels."""
        all_names = [info.name for info in self.model.graph.output]
        if not all_names or any(name not in self._value_by_name for name in all_names):
            raise create_corruption_error(f"its outputs {all_names} are empty or undefined.")
        names = [
            name
            for name in all_names
            if not isinstance(self._value_by_name[name], _LabelOutputError)
        ]
        if not names:
            # Every output is a label, so the first is reported as unsupported.
            names = [all_names[0]]
        for name in names:
            value = self._value_by_name[name]
            if isinstance(value, UnsupportedModelError):
                raise value
            if not isinstance(value, TracedTensor):
                raise UnsupportedModelError(f"the output {name!r}, which is a constant")
        return [self._skip_zipmap(name) for name in names]

    def _skip_zipmap(self, name: str) -> str:
        """Return the tensor before any final ZipMap, which turns probabilities into mappings."""
        while name in self._producer_by_name:
            producer = self._producer_by_name[name]
            if producer.op_type not in ("ZipMap", "Identity"):
                break
            name = producer.input[0]
        return name

    def _define_inputs(self) -> None:
        """Define each input as consecutive columns of a single input row."""
        if not self.inputs:
            raise create_corruption_error("it has no input.")
        shapes = [_infer_batch_shape(info) for info in self.inputs]
        self.batch_size = shapes[0][0]
        widths = [math.prod(shape[1:]) for shape in shapes]
        input_node = create_input_node(sum(widths))
        start = 0
        for info, shape, width in zip(self.inputs, shapes, widths, strict=True):
            if shape[0] != self.batch_size:
                raise UnsupportedModelError(
                    f"the input {info.name!r}, whose batch size differs from the first input's",
                    _KERAS_NORMALIZATION_ADVICE,
                )
            tensor_type = info.type.tensor_type
            if tensor_type.elem_type == onnx.TensorProto.FLOAT16:
                self.precision = np.float16
            has_batch_axis = len(tensor_type.shape.dim) == len(shape)
            tensor = TracedTensor(
                node=input_node.select_units(slice(start, start + width)),
                shape=shape if has_batch_axis else shape[1:],
            )
            self._define_tensor(info.name, tensor)
            start += width

    def _define_tensor(self, name: str, value: _TensorValue) -> None:
        if name in self._value_by_name:
            raise create_corruption_error(f"the tensor {name!r} is defined twice.")
        if isinstance(value, TracedTensor):
            check_limit(math.prod(value.shape), _MAX_COMPUTED_VALUES, "values in a batch")
            self._reserve_values(value.node.width)
        self._value_by_name[name] = value

    def _reserve_values(self, value_count: int) -> None:
        """Add `value_count` to the number of computed values, and enforce the limit on it."""
        self._computed_value_count += value_count
        limit = _MAX_COMPUTED_VALUES + _COMPUTED_VALUES_PER_STORED_VALUE * self._file.value_count
        check_limit(
            self._computed_value_count,
            min(MAX_PARAMETERS, limit),
            "values computed while reading the ONNX model",
        )

    def _visit_node(self, node: onnx.NodeProto) -> None:
        """Define the outputs of `node`."""
        description = f"{node.op_type} (node {node.name!r})" if node.name else str(node.op_type)
        undefined_names = [name for name in node.input if name and name not in self._value_by_name]
        if undefined_names or not node.output:
            raise create_corruption_error(
                f"{description} has no output, or reads the undefined tensors {undefined_names}."
            )
        try:
            result = self._evaluate_node(node, description)
        except UnsupportedModelError as error:
            result = error
        except _MALFORMED_NODE_ERRORS as error:
            raise create_corruption_error(f"{description}: {error}") from error

        self._producer_by_name[node.output[0]] = node
        values: Sequence[_TensorValue] = result if isinstance(result, list) else [result]
        # Outputs that were not computed, such as the mask of a Dropout, are unsupported.
        fallback = UnsupportedModelError(description)
        if isinstance(result, UnsupportedModelError):
            fallback = result
        for index, name in enumerate(node.output):
            if name:
                self._define_tensor(name, values[index] if index < len(values) else fallback)

    def _evaluate_node(
        self, node: onnx.NodeProto, description: str
    ) -> OperatorResult | UnsupportedModelError:
        """Fold or trace `node`, or propagate the error of an unsupported operand."""
        operator = node.op_type
        operands: list[Operand | None] = []
        for name in node.input:
            value = self._value_by_name[name] if name else None
            if isinstance(value, UnsupportedModelError):
                return value
            operands.append(value)
        if operator in ("ArgMax", "Binarizer"):
            return _LabelOutputError(description)
        if node.domain not in _SUPPORTED_DOMAINS:
            return UnsupportedModelError(f"{description} of the domain {node.domain!r}")

        attributes = {
            attribute.name: self._read_attribute(attribute, description)
            for attribute in node.attribute
        }
        if operator == "Constant":
            constant = _to_constant_array(attributes)
            self.constants[node.output[0]] = constant
            return constant
        if operator == "ZipMap":
            return cast(Operand, operands[0])
        if operator == "Split":
            attributes["num_outputs"] = len(node.output)
        if operator == "Cast" and attributes["to"] == onnx.TensorProto.FLOAT16:
            self.precision = np.float16

        is_traced = any(isinstance(operand, TracedTensor) for operand in operands)
        if not is_traced or operator in INDEXING_OPERATORS or operator == "Split":
            self._reserve_values(estimate_result_size(operator, operands))
        elif operator == "Gemm" and attributes.get("alpha", 1) != 1:
            # Scaling by alpha copies the weights.
            self._reserve_values(math.prod(cast(Operand, operands[1]).shape))
        if is_traced:
            return trace_operator(operator, operands, attributes, description, self._opset)
        constants = cast(Sequence[np.ndarray | None], operands)
        return evaluate_operator(operator, constants, attributes, description)

    def _read_attribute(self, attribute: AttributeProto, description: str) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self._file.read_tensor(attribute.t)
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.SPARSE_TENSOR):
            raise UnsupportedModelError(description)
        return helper.get_attribute_value(attribute)


def _to_constant_array(attributes: Attributes) -> np.ndarray:
    """Return the value of a Constant node, whose only attribute is named after its type."""
    ((name, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in name else None)


def _infer_batch_shape(info: onnx.ValueInfoProto) -> tuple[int, ...]:
    """Return the batch size with which to trace an input, followed by the shape of one row."""
    tensor_type = info.type.tensor_type
    if tensor_type.elem_type not in NUMPY_TYPE_BY_ONNX_TYPE:
        raise UnsupportedModelError(f"the input {info.name!r}, which is not a numeric tensor")
    # None stands for a dynamic dimension.
    sizes = [
        dimension.dim_value
        if dimension.HasField("dim_value") and dimension.dim_value >= 0
        else None
        for dimension in tensor_type.shape.dim
    ]
    if len(sizes) == 1 and sizes[0]:
        # A vector of fixed length is a single row without a batch axis.
        sizes.insert(0, 1)
    row_shape = [size for size in sizes[1:] if size is not None]
    if len(row_shape) != len(sizes) - 1 or len(sizes) > _MAX_INPUT_RANK:
        raise ValueError(
            format_refusal(
                f"its input {info.name!r} must declare a fixed number of columns, in at "
                f"most {_MAX_INPUT_RANK} dimensions; its shape is {sizes}."
            )
        )
    batch_size = sizes[0] or _DEFAULT_BATCH_SIZE
    return (batch_size, *row_shape)
