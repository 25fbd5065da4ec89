"""Symbolic tensors, which record operations on a batch as a computation graph for one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlprune._utils import MAX_LAYER_WIDTH, check_limit
from mlprune.interop.importers._graph import (
    ArithmeticNode,
    ElementwiseFunction,
    GraphNode,
    PointwiseNode,
    UnsupportedModelError,
    concatenate_nodes,
)
from mlprune.network import Activation

# A tensor that depends on the model's input, or a constant.
type Operand = TracedTensor | np.ndarray


@dataclass(frozen=True)
class TracedTensor:
    """A tensor whose elements, in C order, are the units of `node` for each row of the batch.

    Operations take a `description`, which names the source's operation in error messages.
    """

    node: GraphNode
    shape: tuple[int, ...]

    @property
    def row_count(self) -> int:
        """The number of rows in the batch."""
        return math.prod(self.shape) // self.node.width if self.node.width else self.shape[0]

    def validate_unit_axis(self, axis: int, description: str) -> None:
        """Raise UnsupportedModelError unless each slice along `axis` is exactly one row."""
        if not self.shape or self.shape[axis] != self.node.width:
            raise UnsupportedModelError(f"{description} across rows, or on part of a row")
        trailing_sizes = self.shape[axis:][1:]
        if math.prod(trailing_sizes) != 1:
            raise UnsupportedModelError(f"{description} across rows")

    def replace_node(self, node: GraphNode, description: str, axis: int = -1) -> TracedTensor:
        """Return the tensor of `node`, the result of an operation on whole rows along `axis`."""
        self.validate_unit_axis(axis, description)
        shape = list(self.shape)
        shape[axis] = node.width
        return TracedTensor(node=node, shape=tuple(shape))

    def apply_activation(self, activation: Activation, axis: int) -> TracedTensor:
        """Apply softmax or log_softmax along `axis`."""
        return self.replace_node(self.node.apply_activation(activation), str(activation), axis)

    def get_flat_indices(self) -> np.ndarray:
        """Return an array of this shape that holds each element's index in C order.

        Apply an indexing operation to it, and pass the result to `gather_elements`.
        """
        return np.arange(self.row_count * self.node.width).reshape(self.shape)

    def gather_elements(self, flat_indices: np.ndarray, description: str) -> TracedTensor:
        """Gather the elements at `flat_indices`, which must select the same units of every row."""
        row_count = self.row_count
        if flat_indices.size and flat_indices.size % row_count == 0:
            check_limit(flat_indices.size // row_count, MAX_LAYER_WIDTH, "nodes in a layer")
            indices_by_row = flat_indices.reshape(row_count, -1)
            row_indices, unit_indices = np.divmod(indices_by_row, self.node.width)
            is_row_order_kept = (np.arange(row_count) == row_indices.T).all()
            if is_row_order_kept and (unit_indices == unit_indices[0]).all():
                node = self.node.select_units(unit_indices[0])
                return TracedTensor(node=node, shape=flat_indices.shape)
        raise UnsupportedModelError(f"{description} across rows")

    def broadcast_to_units(
        self, constant: np.ndarray | float, description: str
    ) -> tuple[np.ndarray, tuple[int, ...]]:
        """Broadcast `constant` against this tensor, and return its values and the result's shape.

        The values are a vector with one entry per unit, or with a single entry for all units.
        """
        constant = np.asarray(constant)
        shape = np.broadcast_shapes(self.shape, constant.shape)
        if math.prod(shape) != math.prod(self.shape):
            raise UnsupportedModelError(f"{description}, which repeats its input by broadcasting")
        if constant.size == 1:
            return constant.ravel(), shape
        rows = np.broadcast_to(constant, shape).reshape(self.row_count, self.node.width)
        if (rows != rows[0]).any() and not np.isnan(rows[0]).any():
            raise UnsupportedModelError(f"{description} with a constant that differs between rows")
        return rows[0].copy(), shape


def concatenate_tensors(operands: Sequence[Operand], axis: int, description: str) -> TracedTensor:
    """Concatenate traced tensors along `axis`, which must be the axis of their units."""
    tensors = [operand for operand in operands if isinstance(operand, TracedTensor)]
    if len(tensors) < len(operands):
        raise UnsupportedModelError(f"{description} with a constant")
    for tensor in tensors:
        tensor.validate_unit_axis(axis, description)
    node = concatenate_nodes([tensor.node for tensor in tensors])
    return tensors[0].replace_node(node, description, axis)


def apply_celu(tensor: TracedTensor, alpha: float) -> TracedTensor:
    """Apply CELU, as ``alpha * elu(x / alpha)``."""
    node = tensor.node.apply_arithmetic(np.divide, alpha).apply_activation("elu")
    return TracedTensor(node=node.apply_arithmetic(np.multiply, alpha), shape=tensor.shape)


def apply_matmul(left: Operand, right: Operand, description: str) -> TracedTensor:
    """Multiply the traced rows `left` by the constant matrix or vector `right`."""
    if (
        not isinstance(left, TracedTensor)
        or isinstance(right, TracedTensor)
        or right.ndim not in (1, 2)
    ):
        raise UnsupportedModelError(
            f"{description} that does not multiply rows by constant weights"
        )
    if left.shape[-1:] != (left.node.width,):
        raise UnsupportedModelError(f"{description} across rows, or on part of a row")
    weight = right if right.ndim == 2 else right[:, None]
    return TracedTensor(node=left.node.apply_dense(weight), shape=left.shape[:-1] + right.shape[1:])


def apply_arithmetic(
    operation: np.ufunc, left: Operand | float, right: Operand | float, description: str
) -> TracedTensor:
    """Add, subtract, multiply or divide two operands, of which at least one is traced."""
    if not isinstance(right, TracedTensor):
        assert isinstance(left, TracedTensor)
        constant, shape = left.broadcast_to_units(right, description)
        return TracedTensor(node=left.node.apply_arithmetic(operation, constant), shape=shape)
    if isinstance(left, TracedTensor) and operation is np.multiply:
        return _multiply_tensors(left, right, description)
    if isinstance(left, TracedTensor) or operation is np.divide:
        return apply_pointwise(operation, [_as_operand(left), right], description)
    # The constant is on the left, so the operands are swapped.
    if operation is np.subtract:
        negated = apply_arithmetic(np.multiply, right, -1.0, description)
        return apply_arithmetic(np.add, negated, left, description)
    return apply_arithmetic(operation, right, left, description)


def _as_operand(value: Operand | float) -> Operand:
    return value if isinstance(value, TracedTensor) else np.asarray(value)


def has_per_unit_bounds(operands: Sequence[Operand | float | None]) -> bool:
    """Return whether `operands` are one traced tensor, then constants that differ between units."""
    tensor, *bounds = operands
    if not isinstance(tensor, TracedTensor):
        return False
    if any(isinstance(bound, TracedTensor) for bound in bounds):
        return False
    return any(isinstance(bound, np.ndarray) and len(np.unique(bound)) > 1 for bound in bounds)


def apply_clamp(
    tensor: TracedTensor, description: str, low: np.ndarray | None, high: np.ndarray | None
) -> TracedTensor:
    """Limit each unit to its own bounds. None stands for no bound."""
    low_bounds, _ = tensor.broadcast_to_units(-np.inf if low is None else low, description)
    high_bounds, _ = tensor.broadcast_to_units(np.inf if high is None else high, description)
    return TracedTensor(node=tensor.node.apply_clamp(low_bounds, high_bounds), shape=tensor.shape)


def _multiply_tensors(left: TracedTensor, right: TracedTensor, description: str) -> TracedTensor:
    """Multiply two traced tensors, moving a factor's per-unit gains outside the product.

    TensorFlow rewrites ``silu(x) * gains`` as ``x * (sigmoid(x) * gains)``, in which the activation
    could not be identified.
    """
    for factor, other_factor in ((left, right), (right, left)):
        node = factor.node
        if (
            isinstance(node, ArithmeticNode)
            and node.operation is np.multiply
            and node.elementwise_function is None
            and not other_factor.node.is_function_of(node)
        ):
            unscaled_factor = TracedTensor(node=node.parents[0], shape=factor.shape)
            product = apply_pointwise(np.multiply, [unscaled_factor, other_factor], description)
            scaled_node = product.node.apply_arithmetic(np.multiply, node.constant)
            return TracedTensor(node=scaled_node, shape=product.shape)
    return apply_pointwise(np.multiply, [left, right], description)


def apply_batch_norm(
    tensor: TracedTensor,
    *,
    gain: np.ndarray | None,
    shift: np.ndarray | None,
    mean: np.ndarray,
    variance: np.ndarray,
    epsilon: float,
    description: str,
) -> TracedTensor:
    """Apply batch normalization with the running statistics `mean` and `variance`."""
    if tensor.shape[1:2] != (tensor.node.width,):
        raise UnsupportedModelError(f"{description} over channels")
    standard_deviation = np.sqrt(np.asarray(variance, dtype=np.float64) + epsilon)
    node = tensor.node.standardize(mean, standard_deviation).unstandardize(shift, gain)
    return TracedTensor(node=node, shape=tensor.shape)


def apply_pointwise(
    function: ElementwiseFunction, operands: Sequence[Operand], description: str
) -> TracedTensor:
    """Apply an elementwise `function` to traced tensors and to constants that are uniform."""
    tensors = [operand for operand in operands if isinstance(operand, TracedTensor)]
    width = tensors[0].node.width
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    for tensor in tensors:
        if tensor.node.width != width or math.prod(tensor.shape) != math.prod(shape):
            raise UnsupportedModelError(f"{description}, which combines values of different shapes")

    constant_by_position = {}
    for position, operand in enumerate(operands):
        if not isinstance(operand, TracedTensor):
            constant_by_position[position], _ = tensors[0].broadcast_to_units(operand, description)
    if any(len(np.unique(constant)) > 1 for constant in constant_by_position.values()):
        raise UnsupportedModelError(f"{description} with a different parameter for each unit")

    def call_with_constants(*parent_values: np.ndarray) -> np.ndarray:
        arguments = list(parent_values)
        for position, constant in constant_by_position.items():
            arguments.insert(position, constant[:1])
        return function(*arguments)

    node = PointwiseNode(
        width=width,
        parents=tuple(tensor.node for tensor in tensors),
        description=description,
        elementwise_function=call_with_constants,
    )
    return TracedTensor(node=node, shape=shape)
