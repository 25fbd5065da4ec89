"""NumPy implementations of ONNX operators, for constant folding and for identifying activations.

Keyword parameters are named after the operators' attributes, which are passed by name.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mlprune._utils import check_limit
from mlprune.interop.importers._graph import UnsupportedModelError
from mlprune.interop.importers._onnx_file import NUMPY_TYPE_BY_ONNX_TYPE
from mlprune.interop.importers._traced_tensor import Operand

# An attribute's type depends on the operator: a number, bytes, a list or an array.
type Attributes = Mapping[str, Any]
type _OperatorTable = dict[str, Callable[..., ArrayLike]]

_MAX_AXIS_COUNT = 64
_SELU_ALPHA = 1.6732632423543772
_SELU_GAMMA = 1.0507009873554805
_GELU_CUBIC_COEFFICIENT = 0.044715


def _compute_elu(x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _compute_gelu(x: np.ndarray, approximate: bytes = b"none") -> np.ndarray:
    if approximate == b"tanh":
        return x * special.expit(math.sqrt(8 / math.pi) * (x + _GELU_CUBIC_COEFFICIENT * x**3))
    return x * special.ndtr(x)


def _compute_quotient(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """Divide in the operands' type, so that a quotient of integers is truncated."""
    return (dividend / divisor).astype(np.result_type(dividend, divisor))


ELEMENTWISE_OPERATORS: _OperatorTable = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Clip": lambda x, min=-np.inf, max=np.inf: np.clip(x, min, max),
    "Div": _compute_quotient,
    "Elu": _compute_elu,
    "Equal": np.equal,
    "Erf": special.erf,
    "Erfc": special.erfc,  # This is not in the standard, but tf2onnx emits it for Keras's gelu.
    "Exp": np.exp,
    "Gelu": _compute_gelu,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "LeakyRelu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": lambda *operands: reduce(np.maximum, operands),
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Mod": lambda x, divisor, fmod=0: np.fmod(x, divisor) if fmod else np.mod(x, divisor),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Selu": lambda x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: gamma * _compute_elu(x, alpha),
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *operands: reduce(np.add, operands),
    "Swish": lambda x, alpha=1.0: x * special.expit(alpha * x),
    "Tanh": np.tanh,
    "Where": np.where,
}


def _to_int_tuple(values: ArrayLike) -> tuple[int, ...]:
    """Convert a shape or a list of axes to a tuple of integers."""
    check_limit(np.size(values), _MAX_AXIS_COUNT, "axes")
    return tuple(int(value) for value in np.ravel(values))


def _to_optional_axes(axes: ArrayLike | None) -> tuple[int, ...] | None:
    return None if axes is None else _to_int_tuple(axes)


def _reshape_tensor(x: np.ndarray, shape: ArrayLike, allowzero: int = 0) -> np.ndarray:
    """Reshape `x`. Unless `allowzero` is set, a size of 0 keeps the size of that axis of `x`."""
    sizes = _to_int_tuple(shape)
    if allowzero:
        return x.reshape(sizes)
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)])


def _flatten_tensor(x: np.ndarray, axis: int = 1) -> np.ndarray:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _get_shape(x: np.ndarray, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], dtype=np.int64)


def _reduce_tensor(
    reduction: Callable[..., np.ndarray],
    x: np.ndarray,
    axes: ArrayLike | None = None,
    keepdims: int = 1,
    **_: object,
) -> np.ndarray:
    return reduction(x, _to_optional_axes(axes), keepdims=bool(keepdims))


def _compute_l2_norm(x: np.ndarray, *operands: Any, **attributes: Any) -> np.ndarray:
    return np.sqrt(_reduce_tensor(np.sum, x * x, *operands, **attributes))


def _expand_tensor(x: np.ndarray, shape: ArrayLike) -> np.ndarray:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, _to_int_tuple(shape)))


def _slice_tensor(
    x: np.ndarray,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: ArrayLike | None = None,
    steps: Sequence[int] | None = None,
) -> np.ndarray:
    slices = [slice(None)] * x.ndim
    sliced_axes = range(len(starts)) if axes is None else _to_int_tuple(axes)
    for index, axis in enumerate(sliced_axes):
        step = 1 if steps is None else steps[index]
        slices[axis] = slice(starts[index], ends[index], step)
    return x[tuple(slices)]


# These operators preserve the C order of the elements.
RESHAPE_OPERATORS: _OperatorTable = {
    "Flatten": _flatten_tensor,
    "Identity": lambda x: x,
    "Reshape": _reshape_tensor,
    "Squeeze": lambda x, axes=None: np.squeeze(x, _to_optional_axes(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _to_int_tuple(axes)),
}
# These operators read only the shape of a tensor.
SHAPE_OPERATORS: _OperatorTable = {
    "Shape": _get_shape,
    "Size": lambda x: np.array(x.size, dtype=np.int64),
}
# These operators select or reorder elements.
INDEXING_OPERATORS: _OperatorTable = {
    "ArrayFeatureExtractor": lambda x, indices: np.take(x, np.ravel(indices), -1),
    "Expand": _expand_tensor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Slice": _slice_tensor,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
}
# These implementations are used only to fold constants.
_CONSTANT_OPERATORS: _OperatorTable = {
    "Cast": lambda x, to, **_: x.astype(NUMPY_TYPE_BY_ONNX_TYPE[to]),
    "CastLike": lambda x, target, **_: x.astype(target.dtype),
    "Concat": lambda *operands, axis: np.concatenate(operands, axis),
    "ConstantOfShape": lambda shape, value=0.0: _expand_tensor(np.reshape(value, ()), shape),
    "ReduceL2": _compute_l2_norm,
    "ReduceProd": partial(_reduce_tensor, np.prod),
}
_ALL_OPERATORS = (
    ELEMENTWISE_OPERATORS
    | RESHAPE_OPERATORS
    | SHAPE_OPERATORS
    | INDEXING_OPERATORS
    | _CONSTANT_OPERATORS
)


def estimate_result_size(operator: str, operands: Sequence[Operand | None]) -> int:
    """Return an upper bound on the number of elements in the result of `operator`."""
    shapes = [operand.shape for operand in operands if operand is not None]
    if operator in ELEMENTWISE_OPERATORS:
        return math.prod(np.broadcast_shapes(*shapes))
    if operator in ("Expand", "ConstantOfShape"):
        target_shape = _to_int_tuple(np.asarray(operands[-1]))
        return math.prod(np.broadcast_shapes(*shapes[:-1], target_shape))
    if operator in ("Gather", "ArrayFeatureExtractor"):
        data_shape = shapes[0]
        index_count = math.prod(shapes[1])
        return index_count * math.prod(data_shape) // max(1, min(data_shape))
    return sum(math.prod(shape) for shape in shapes)


def evaluate_operator(
    operator: str, operands: Sequence[np.ndarray | None], attributes: Attributes, description: str
) -> np.ndarray:
    """Evaluate `operator` on constant `operands`, in which None is an omitted optional input."""
    if operator not in _ALL_OPERATORS:
        raise UnsupportedModelError(description)
    if operator == "Clip":
        # The bounds are optional inputs since opset 11, and were attributes before that.
        named_inputs = zip(("min", "max"), operands[1:], strict=False)
        bounds = {name: bound for name, bound in named_inputs if bound is not None}
        attributes = {**attributes, **bounds}
        operands = operands[:1]
    function = _ALL_OPERATORS[operator]
    # A ufunc would take a surplus operand as its output array, and an attribute as an option.
    if isinstance(function, np.ufunc) and (attributes or len(operands) != function.nin):
        raise ValueError(
            f"expected {function.nin} inputs and no attributes, but got {len(operands)} inputs "
            f"and the attributes {list(attributes)}"
        )
    return np.asarray(function(*operands, **attributes))
