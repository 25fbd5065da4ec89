"""A framework-independent computation graph for one row, which every importer builds."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from mlprune._utils import MAX_LAYER_WIDTH, check_limit
from mlprune.interop.common import InputFunction, list_input_functions
from mlprune.interop.importers._refusals import format_refusal
from mlprune.network import Activation, Network

type ElementwiseFunction = Callable[..., np.ndarray]
type Indexer = slice | Sequence[int] | np.ndarray

_DEFAULT_ADVICE = "Only chains of linear layers and activations can be imported."
_CREATION_COUNTER = itertools.count()


class UnsupportedModelError(ValueError):
    """The source model contains an operation that a `Network` cannot represent.

    `description` is a noun phrase for the operation, and `advice` suggests a workaround.
    """

    def __init__(self, description: str, advice: str = _DEFAULT_ADVICE) -> None:
        super().__init__(description, advice)
        self.description = description
        self.advice = advice

    def __str__(self) -> str:
        return format_refusal(f"it contains {self.description}. {self.advice}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GraphNode:
    """A vector computed from one input row. Each subclass represents one kind of operation.

    Nodes are immutable and compare by identity. An `apply_*` method returns a child node.

    Attributes
    ----------
    width : the number of units in the vector.
    parents : the operands of the operation.
    description : names the operation in error messages.
    elementwise_function : maps the parents' values to the node's values, if the operation applies
        the same scalar function to every unit.
    creation_index : increases with each new node, and so gives a topological order.
    """

    width: int
    parents: tuple[GraphNode, ...] = ()
    description: str = ""
    elementwise_function: ElementwiseFunction | None = None
    creation_index: int = field(default_factory=lambda: next(_CREATION_COUNTER))

    def is_function_of(self, source: GraphNode) -> bool:
        """Return whether a path of elementwise operations leads from `source` to this node."""
        frontier = {self}
        while frontier and source not in frontier:
            frontier = {
                parent for node in frontier if node.elementwise_function for parent in node.parents
            }
        return bool(frontier)

    def select_units(self, indexer: Indexer) -> GraphNode:
        """Select the units at `indexer`, in that order."""
        all_indices = np.arange(self.width)
        unit_indices = all_indices[indexer]
        if np.array_equal(unit_indices, all_indices):
            return self
        return SelectionNode(
            width=len(unit_indices),
            parents=(self,),
            description="a selection of units",
            unit_indices=unit_indices,
        )

    def apply_arithmetic(self, operation: np.ufunc, constant: ArrayLike | None) -> GraphNode:
        """Add, subtract, multiply or divide by a scalar or a per-unit `constant`, unless None."""
        if constant is None:
            return self
        vector = np.asarray(constant, dtype=np.float64).ravel()
        if len(vector) not in (1, self.width):
            raise ValueError(f"Cannot scale {self.width} columns by {len(vector)} values.")

        def apply_scalar(values: np.ndarray) -> np.ndarray:
            return operation(values, vector[0])

        is_uniform = len(vector) > 0 and (vector == vector[0]).all()
        return ArithmeticNode(
            width=self.width,
            parents=(self,),
            elementwise_function=apply_scalar if is_uniform else None,
            operation=operation,
            constant=vector,
        )

    def standardize(self, offset: ArrayLike | None, scale: ArrayLike | None) -> GraphNode:
        """Compute ``(x - offset) / scale``, skipping an operand that is None."""
        return self.apply_arithmetic(np.subtract, offset).apply_arithmetic(np.divide, scale)

    def unstandardize(self, offset: ArrayLike | None, scale: ArrayLike | None) -> GraphNode:
        """Compute ``x * scale + offset``, skipping an operand that is None."""
        return self.apply_arithmetic(np.multiply, scale).apply_arithmetic(np.add, offset)

    def apply_dense(self, weight: np.ndarray, bias: np.ndarray | None = None) -> GraphNode:
        """Apply a linear layer that remains a layer of the imported network."""
        self._validate_weight(weight)
        return DenseNode(width=weight.shape[1], parents=(self,), weight=weight, bias=bias)

    def apply_projection(self, weight: np.ndarray, bias: np.ndarray) -> GraphNode:
        """Apply a linear map that is to be merged into the next layer."""
        self._validate_weight(weight)
        return ProjectionNode(width=weight.shape[1], parents=(self,), weight=weight, bias=bias)

    def _validate_weight(self, weight: np.ndarray) -> None:
        if weight.ndim != 2 or len(weight) != self.width:
            raise ValueError(
                f"A weight matrix of shape {weight.shape} cannot be applied to {self.width} inputs."
            )
        check_limit(weight.shape[1], MAX_LAYER_WIDTH, "nodes in a layer")

    def apply_activation(self, activation: Activation) -> GraphNode:
        """Apply an activation that `Network` supports, or "log_softmax"."""
        return ActivationNode(width=self.width, parents=(self,), activation=activation)

    def apply_clamp(self, low: ArrayLike, high: ArrayLike) -> GraphNode:
        """Compute ``min(max(x, low), high)``, for scalar or per-unit bounds."""
        return ClampNode(
            width=self.width,
            parents=(self,),
            low=np.array(low, np.float64, ndmin=1),
            high=np.array(high, np.float64, ndmin=1),
        )

    def apply_network(self, network: Network) -> GraphNode:
        """Apply the input scaling, the knots, the layers and the output scaling of `network`."""
        validate_input_count(self.width, network.n_inputs)
        node = self.standardize(network.input_offset, network.input_scale)
        functions = list_input_functions(network)
        if functions:
            node = InterpolationNode(width=node.width, parents=(node,), functions=functions)
        layers = zip(network.weights, network.biases, network.activations, strict=True)
        for weight, bias, activation in layers:
            node = node.apply_dense(weight, bias).apply_activation(activation)
        return node.unstandardize(network.output_offset, network.output_scale)


class InputNode(GraphNode):
    """The input row of the model."""


class ConcatenationNode(GraphNode):
    """The concatenation of the parents' units."""


class PointwiseNode(GraphNode):
    """An elementwise operation that is not yet identified as part of an activation."""


class BinaryProbabilitiesNode(GraphNode):
    """The class probabilities ``[1 - p, p]`` of a binary classifier. The parent is ``p``."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SelectionNode(GraphNode):
    """The parent's units at `unit_indices`."""

    unit_indices: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ArithmeticNode(GraphNode):
    """The result of ``operation(parent, constant)``, for one of the four arithmetic operations."""

    operation: np.ufunc
    constant: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DenseNode(GraphNode):
    """The linear layer ``parent @ weight + bias``."""

    weight: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProjectionNode(GraphNode):
    """A linear preprocessing step such as PCA, which does not count as a layer."""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ActivationNode(GraphNode):
    """An identified activation of the parent."""

    activation: Activation


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClampNode(GraphNode):
    """The parent's units, limited to the interval from `low` to `high`, which may be infinite."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InterpolationNode(GraphNode):
    """The parent's units, some of which pass through the piecewise-linear `functions`."""

    functions: Sequence[InputFunction]


def create_input_node(width: int) -> GraphNode:
    """Create the node of an input row with `width` columns."""
    check_limit(width, MAX_LAYER_WIDTH, "inputs")
    return InputNode(width=width)


def concatenate_nodes(nodes: Sequence[GraphNode]) -> GraphNode:
    """Concatenate the units of `nodes`, in order."""
    if len(nodes) == 1:
        return nodes[0]
    width = sum(node.width for node in nodes)
    check_limit(width, MAX_LAYER_WIDTH, "nodes in a layer")
    return ConcatenationNode(
        width=width,
        parents=tuple(nodes),
        description="a concatenation (possibly a skip connection)",
    )


def validate_input_count(column_count: int, input_count: int) -> None:
    """Raise ValueError unless the preprocessing yields as many columns as the model has inputs."""
    if column_count != input_count:
        raise ValueError(
            f"The preprocessing yields {column_count} columns, but the model has {input_count} "
            "inputs."
        )
