"""Trace ONNX operators whose operands depend on the model's input."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from mlprune.interop.importers._graph import (
    ArithmeticNode,
    BinaryProbabilitiesNode,
    GraphNode,
    PointwiseNode,
    UnsupportedModelError,
)
from mlprune.interop.importers._onnx_evaluation import (
    ELEMENTWISE_OPERATORS,
    INDEXING_OPERATORS,
    RESHAPE_OPERATORS,
    SHAPE_OPERATORS,
    Attributes,
    evaluate_operator,
)
from mlprune.interop.importers._onnx_file import NUMPY_TYPE_BY_ONNX_TYPE
from mlprune.interop.importers._traced_tensor import (
    Operand,
    TracedTensor,
    apply_arithmetic,
    apply_batch_norm,
    apply_celu,
    apply_clamp,
    apply_matmul,
    apply_pointwise,
    concatenate_tensors,
    has_per_unit_bounds,
)

# An operator's first output, or a list of all its outputs.
type OperatorResult = Operand | list[TracedTensor]

_ARITHMETIC_OPERATORS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_SOFTMAX_OPERATORS = {"Softmax": "softmax", "LogSoftmax": "log_softmax"}
# From this opset on, the default axis of a softmax is the last axis rather than axis 1.
_LAST_AXIS_SOFTMAX_OPSET = 13
_DEFAULT_BATCH_NORM_EPSILON = 1e-5


def trace_operator(
    operator: str,
    optional_operands: Sequence[Operand | None],
    attributes: Attributes,
    description: str,
    opset: int,
) -> OperatorResult:
    """Trace an operator with at least one traced operand. None stands for an omitted input.

    A malformed node may raise any built-in error, which the caller reports as corruption.
    """
    operands = cast(Sequence[Operand], optional_operands)
    if operator in _ARITHMETIC_OPERATORS:
        left, right = operands
        return apply_arithmetic(_ARITHMETIC_OPERATORS[operator], left, right, description)
    if operator == "Sum":
        return _trace_sum(operands, description)
    if operator == "Celu":
        return apply_celu(cast(TracedTensor, operands[0]), attributes.get("alpha", 1.0))
    if operator in ("Max", "Min") and len(operands) == 2 and has_per_unit_bounds(operands):
        tensor = cast(TracedTensor, operands[0])
        bound = cast(np.ndarray, operands[1])
        if operator == "Max":
            return apply_clamp(tensor, description, low=bound, high=None)
        return apply_clamp(tensor, description, low=None, high=bound)
    if operator in ELEMENTWISE_OPERATORS:
        return _trace_elementwise(operator, optional_operands, attributes, description)
    if operator == "MatMul":
        return apply_matmul(operands[0], operands[1], description)
    if operator == "Gemm":
        return _trace_gemm(description, *operands, **attributes)
    if operator == "Concat":
        return _trace_concat(operands, attributes["axis"], description)
    if operator == "CastLike":
        # Traced tensors are treated as real numbers. Verification detects a loss of precision.
        return operands[0]

    if any(isinstance(operand, TracedTensor) for operand in operands[1:]):
        raise UnsupportedModelError(description)
    tensor = cast(TracedTensor, operands[0])
    constants = cast(Sequence[np.ndarray], operands[1:])
    return _trace_unary(operator, tensor, constants, attributes, description, opset)


def _trace_unary(
    operator: str,
    tensor: TracedTensor,
    constants: Sequence[np.ndarray],
    attributes: Attributes,
    description: str,
    opset: int,
) -> OperatorResult:
    """Trace an operator whose first operand is `tensor` and whose others are `constants`."""
    if operator in RESHAPE_OPERATORS or operator in SHAPE_OPERATORS:
        # A broadcast scalar has the tensor's shape, but allocates no memory.
        placeholder = np.broadcast_to(False, tensor.shape)
        result = evaluate_operator(operator, [placeholder, *constants], attributes, description)
        if operator in SHAPE_OPERATORS:
            return result
        return TracedTensor(node=tensor.node, shape=result.shape)
    if operator in INDEXING_OPERATORS:
        operands = [tensor.get_flat_indices(), *constants]
        flat_indices = evaluate_operator(operator, operands, attributes, description)
        return tensor.gather_elements(flat_indices, description)
    if operator == "Split":
        return _trace_split(tensor, constants, attributes, description)
    if operator in _SOFTMAX_OPERATORS:
        default_axis = -1 if opset >= _LAST_AXIS_SOFTMAX_OPSET else 1
        axis = attributes.get("axis", default_axis)
        return tensor.apply_activation(_SOFTMAX_OPERATORS[operator], axis)
    if operator == "Scaler":
        node = tensor.node.apply_arithmetic(np.subtract, attributes.get("offset"))
        node = node.apply_arithmetic(np.multiply, attributes.get("scale"))
        return tensor.replace_node(node, description)
    if operator == "BatchNormalization" and not attributes.get("training_mode"):
        gain, shift, mean, variance = constants
        return apply_batch_norm(
            tensor,
            gain=gain,
            shift=shift,
            mean=mean,
            variance=variance,
            epsilon=attributes.get("epsilon", _DEFAULT_BATCH_NORM_EPSILON),
            description=description,
        )
    if operator == "Dropout":
        # The optional inputs are the ratio and then the training mode.
        is_training = any(np.any(training_mode) for training_mode in constants[1:])
        if not is_training:
            return tensor
    if operator == "Cast":
        dtype: np.dtype = np.dtype(NUMPY_TYPE_BY_ONNX_TYPE.get(attributes["to"], bool))
        if dtype.kind == "f":
            return tensor
    raise UnsupportedModelError(description)


def _trace_sum(operands: Sequence[Operand], description: str) -> Operand:
    # Traced terms come first, so that every partial sum is traced.
    total, *terms = sorted(operands, key=lambda operand: not isinstance(operand, TracedTensor))
    for term in terms:
        total = apply_arithmetic(np.add, total, term, description)
    return total


def _trace_split(
    tensor: TracedTensor, constants: Sequence[np.ndarray], attributes: Attributes, description: str
) -> list[TracedTensor]:
    """Trace Split, whose sizes are an attribute, an input or, by default, equal."""
    axis = attributes.get("axis", 0)
    part_count = attributes["num_outputs"]
    sizes = attributes.get("split", constants[0] if constants else None)
    if sizes is None:
        part_size = (tensor.shape[axis] + part_count - 1) // part_count
        sizes = [part_size] * part_count
    boundaries = np.cumsum(sizes[:part_count])[:-1]
    index_parts = np.split(tensor.get_flat_indices(), boundaries, axis)
    return [tensor.gather_elements(flat_indices, description) for flat_indices in index_parts]


def _trace_elementwise(
    operator: str, operands: Sequence[Operand | None], attributes: Attributes, description: str
) -> TracedTensor:
    is_omitted = [operand is None for operand in operands]

    def evaluate_arrays(*arrays: np.ndarray) -> np.ndarray:
        array_iterator = iter(arrays)
        arguments = [None if omitted else next(array_iterator) for omitted in is_omitted]
        return evaluate_operator(operator, arguments, attributes, description)

    present_operands = [operand for operand in operands if operand is not None]
    # A trial evaluation makes invalid attributes fail now, while their node is known.
    evaluate_arrays(*(np.ones(1) for _ in present_operands))
    return apply_pointwise(evaluate_arrays, present_operands, description)


def _trace_gemm(
    description: str,
    rows: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> TracedTensor:
    """Trace ``alpha * rows @ weight + beta * bias``. The keywords are Gemm's attributes."""
    if transA or isinstance(weight, TracedTensor):
        raise UnsupportedModelError(
            f"{description} that does not multiply rows by constant weights"
        )
    if transB:
        weight = weight.T
    if alpha != 1:
        weight = alpha * weight
    product = apply_matmul(rows, weight, description)
    if bias is None:
        return product
    if isinstance(bias, TracedTensor):
        bias = apply_arithmetic(np.multiply, bias, beta, description)
    else:
        bias = beta * bias
    return apply_arithmetic(np.add, product, bias, description)


def _trace_concat(operands: Sequence[Operand], axis: int, description: str) -> TracedTensor:
    """Trace Concat, recognizing the ``[1 - p, p]`` that skl2onnx emits for a binary classifier."""
    result = concatenate_tensors(operands, axis, description)
    if len(operands) == 2:
        complement, probability = result.node.parents
        if probability.width == 1 and _is_complement(complement, probability):
            node = BinaryProbabilitiesNode(width=2, parents=(probability,))
            return TracedTensor(node=node, shape=result.shape)
    return result


def _is_complement(node: GraphNode, probability: GraphNode) -> bool:
    """Return whether `node` computes ``1 - probability``, as a negation and an addition."""
    if not isinstance(node, ArithmeticNode) or not isinstance(probability, PointwiseNode):
        return False
    negation = node.parents[0]
    if negation.parents != (probability,):
        return False
    if node.elementwise_function is None or negation.elementwise_function is None:
        return False
    negated_values = negation.elementwise_function(np.array([0.0, 1.0]))
    return node.elementwise_function(negated_values).tolist() == [1, 0]
