"""Convert a computation graph to the layers and the scaling of a `Network`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from mlprune._utils import MAX_LAYERS, MAX_PARAMETERS, check_limit
from mlprune.interop.common import InputFunction, pad_knots
from mlprune.interop.importers._activations import identify_activation, round_parameter
from mlprune.interop.importers._graph import (
    ActivationNode,
    ArithmeticNode,
    BinaryProbabilitiesNode,
    ClampNode,
    ConcatenationNode,
    DenseNode,
    GraphNode,
    InputNode,
    InterpolationNode,
    PointwiseNode,
    ProjectionNode,
    SelectionNode,
    UnsupportedModelError,
    create_input_node,
)
from mlprune.interop.importers._heads import merge_heads
from mlprune.network import Activation, Network

_MAX_NESTING_DEPTH = 3
_MAX_HEAD_COUNT = 1000
_FLOAT32_BYTES = 4
# A clamp's ReLU layers add its bounds to the values, which rounds them to the bounds' precision.
# Up to these magnitudes, that error is about 1e-5.
_MAX_FLOAT32_CLAMP_BOUND = 256
_MAX_FLOAT64_CLAMP_BOUND = 1e11
_LOG_SOFTMAX_ADVICE = (
    "A Network has no log-probability output. Import the model without that step, or with a "
    "softmax after it, as in nn.Sequential(model, nn.Softmax(dim=1))."
)


def to_network(
    output: GraphNode,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    nesting_depth: int = 0,
) -> Network:
    """Build the network that computes `output`.

    `nesting_depth` is the number of concatenations of heads that enclose `output`.
    """
    # A division by zero in the source model is reported by Network, as a non-finite value.
    with np.errstate(all="ignore"):
        root, steps = _extract_chain(output)
        if isinstance(root, ConcatenationNode) and all(map(_has_dense_layer, root.parents)):
            root, head_steps = _extract_chain(_merge_branches(root.parents, nesting_depth))
            steps = head_steps + steps

        dense_steps = [step for step in steps if isinstance(step, DenseNode)]
        check_limit(len(dense_steps), MAX_LAYERS, "layers")
        columns, remaining_steps = _absorb_input_scaling(root, steps)
        if not dense_steps:
            raise UnsupportedModelError("no linear layer")

        builder = _NetworkBuilder(columns)
        for step in remaining_steps:
            builder.add_step(step)
        needs_float64 = any(step.weight.itemsize > _FLOAT32_BYTES for step in dense_steps)
        has_large_bound = builder.max_clamp_bound > _MAX_FLOAT32_CLAMP_BOUND
        needs_float64 |= has_large_bound or builder.has_interpolation_layer
        dtype = np.float64 if needs_float64 else np.float32
        return builder.build(dtype, input_names, output_names)


def _merge_branches(branches: Sequence[GraphNode], nesting_depth: int) -> GraphNode:
    """Return a single chain of layers that computes the concatenation of `branches`."""
    if nesting_depth > _MAX_NESTING_DEPTH or len(branches) > _MAX_HEAD_COUNT:
        raise UnsupportedModelError(
            f"too many branches ({len(branches)} at nesting depth {nesting_depth})"
        )
    heads = [to_network(branch, nesting_depth=nesting_depth + 1) for branch in branches]
    return merge_heads(create_input_node(heads[0].n_inputs), heads)


def _extract_chain(node: GraphNode) -> tuple[GraphNode, list[GraphNode]]:
    """Return the nearest input or concatenation before `node`, and the steps from there to `node`.

    Each subgraph of pointwise operations is replaced by its activation or clamp.
    """
    steps: list[GraphNode] = []
    while not isinstance(node, InputNode | ConcatenationNode):
        if not isinstance(node, PointwiseNode):
            steps.append(node)
            node = node.parents[0]
        elif _is_applied_to_log_softmax(node):
            node = _rewrite_as_softmax(node)
        else:
            node, activation_steps = identify_activation(node)
            steps.extend(reversed(activation_steps))
    steps.reverse()
    return node, steps


def _has_dense_layer(node: GraphNode) -> bool:
    """Return whether a dense layer lies on the path of first parents from `node` to the input."""
    while node.parents and not isinstance(node, DenseNode):
        node = node.parents[0]
    return isinstance(node, DenseNode)


def _is_applied_to_log_softmax(node: GraphNode) -> bool:
    if len(node.parents) != 1:
        return False
    parent = node.parents[0]
    return isinstance(parent, ActivationNode) and parent.activation == "log_softmax"


def _rewrite_as_softmax(node: GraphNode) -> GraphNode:
    """Rewrite ``exp(log_softmax(x))`` as a softmax, and reject any function other than exp."""
    log_probabilities = np.linspace(-50, 0, 101)
    function = node.elementwise_function
    is_exponential = function is not None and np.allclose(
        function(log_probabilities), np.exp(log_probabilities), atol=0
    )
    if not is_exponential:
        raise UnsupportedModelError(f"{node.description} after log_softmax")
    return node.parents[0].apply_activation("softmax")


@dataclass
class _ScaledColumns:
    """The vector ``(x[column_indices] - offset) / scale`` of a row with `input_count` columns."""

    input_count: int
    column_indices: np.ndarray
    offset: np.ndarray
    scale: np.ndarray

    @classmethod
    def create_identity(cls, input_count: int) -> _ScaledColumns:
        """Create the vector that equals the input row."""
        return cls(
            input_count=input_count,
            column_indices=np.arange(input_count),
            offset=np.zeros(input_count),
            scale=np.ones(input_count),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[_ScaledColumns]) -> _ScaledColumns:
        """Concatenate vectors that are computed from the same input row."""
        return cls(
            input_count=parts[0].input_count,
            column_indices=np.concatenate([part.column_indices for part in parts]),
            offset=np.concatenate([part.offset for part in parts]),
            scale=np.concatenate([part.scale for part in parts]),
        )

    def absorb_step(self, step: GraphNode) -> bool:
        """Apply `step` in place if the vector keeps its form, and return whether it was applied."""
        if isinstance(step, SelectionNode):
            self.column_indices = self.column_indices[step.unit_indices]
            self.offset = self.offset[step.unit_indices]
            self.scale = self.scale[step.unit_indices]
            return True
        if not isinstance(step, ArithmeticNode):
            return False
        if step.operation is np.subtract:
            self.offset = self.offset + step.constant * self.scale
        elif step.operation is np.add:
            self.offset = self.offset - step.constant * self.scale
        elif step.operation is np.divide:
            self.scale = self.scale * step.constant
        elif step.constant.all():
            self.scale = self.scale / step.constant
        else:
            # A multiplication by zero would need an infinite scale.
            return False
        return True

    def expand_first_layer(
        self, weight: np.ndarray, bias: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Convert a layer on this vector to a layer on all the input columns.

        Returns the layer's weight and bias, and the offset and scale of each input column.
        """
        indices = self.column_indices
        if np.array_equal(indices, np.arange(self.input_count)):
            return weight, bias, self.offset, self.scale
        check_limit(self.input_count * len(bias), MAX_PARAMETERS, "weights")
        input_offset = np.zeros(self.input_count)
        input_offset[indices] = self.offset
        input_scale = np.ones(self.input_count)
        input_scale[indices] = self.scale

        # A column that occurs twice keeps one scaling, and the layer compensates for the other.
        scale_ratio = input_scale[indices] / self.scale
        offset_difference = (input_offset[indices] - self.offset) / self.scale
        expanded_weight = np.zeros((self.input_count, len(bias)))
        np.add.at(expanded_weight, indices, weight * scale_ratio[:, None])
        return expanded_weight, bias + offset_difference @ weight, input_offset, input_scale


def _absorb_input_scaling(
    root: GraphNode, steps: list[GraphNode], nesting_depth: int = 0
) -> tuple[_ScaledColumns, list[GraphNode]]:
    """Absorb `root` and the leading `steps` that only select and scale input columns.

    Returns the scaled columns and the remaining steps.
    """
    if isinstance(root, ConcatenationNode):
        parts = [
            _to_scaled_columns(parent, root.description, nesting_depth + 1)
            for parent in root.parents
        ]
        columns = _ScaledColumns.concatenate(parts)
    else:
        columns = _ScaledColumns.create_identity(root.width)
    for index, step in enumerate(steps):
        if not columns.absorb_step(step):
            return columns, steps[index:]
    return columns, []


def _to_scaled_columns(node: GraphNode, description: str, nesting_depth: int) -> _ScaledColumns:
    """Express `node` as scaled input columns, or report `description` as unsupported."""
    root, steps = _extract_chain(node)
    if nesting_depth <= _MAX_NESTING_DEPTH:
        columns, remaining_steps = _absorb_input_scaling(root, steps, nesting_depth)
        if not remaining_steps:
            return columns
    raise UnsupportedModelError(description)


class _NetworkBuilder:
    """Accumulates the steps of a chain as float64 layers.

    Arithmetic after the last layer is kept as the pending transform ``x * gain + shift``. It is
    merged into an adjacent layer when possible, and otherwise becomes the output scaling.
    """

    def __init__(self, columns: _ScaledColumns) -> None:
        self.columns = columns
        self.weights: list[np.ndarray] = []
        self.biases: list[np.ndarray] = []
        self.activations: list[Activation] = []
        self.is_last_layer_projection = False
        # Exporters write a bias as an addition that directly follows the matrix product.
        self.is_bias_expected = False
        self.weight_count = 0
        self.max_clamp_bound = 0.0
        self.input_functions: list[InputFunction] = []
        # The terms of such a layer cancel, so it needs float64.
        self.has_interpolation_layer = False
        self._reset_pending_transform(len(columns.column_indices))

    @property
    def last_activation(self) -> Activation | None:
        """The activation of the last layer, or None if there is no layer yet."""
        return self.activations[-1] if self.activations else None

    @property
    def _has_pending_transform(self) -> bool:
        return bool((self.gain != 1).any() or self.shift.any())

    def add_step(self, step: GraphNode) -> None:
        """Append the next step of the chain."""
        if isinstance(step, ArithmeticNode):
            self._add_arithmetic(step.operation, step.constant)
        elif isinstance(step, ActivationNode):
            self._add_activation(step.activation)
        elif isinstance(step, ClampNode):
            self._add_clamp(step)
        elif isinstance(step, InterpolationNode):
            self._add_interpolation(step.functions)
        elif isinstance(step, SelectionNode):
            self._add_selection(step)
        elif isinstance(step, BinaryProbabilitiesNode):
            raise UnsupportedModelError("a step after the probabilities of both classes")
        else:
            assert isinstance(step, DenseNode | ProjectionNode)
            self._add_layer(step.weight, step.bias)
            self.is_last_layer_projection = isinstance(step, ProjectionNode)
        self.is_bias_expected = isinstance(step, DenseNode) and step.bias is None

    def _reset_pending_transform(self, width: int) -> None:
        self.gain = np.ones(width)
        self.shift = np.zeros(width)

    def _reserve_weights(self, count: int) -> None:
        self.weight_count += count
        check_limit(self.weight_count, MAX_PARAMETERS, "weights")

    def _add_arithmetic(self, operation: np.ufunc, constant: np.ndarray | float) -> None:
        if operation is np.add and self.is_bias_expected:
            self.biases[-1] = self.biases[-1] + constant
            return
        self.shift = operation(self.shift, constant)
        if operation in (np.multiply, np.divide):
            self.gain = operation(self.gain, constant)

    def _add_clamp(self, step: ClampNode) -> None:
        """Add ``low + relu(x - low)`` and ``high - relu(high - x)``, for the finite bounds."""
        self.is_bias_expected = False
        for bound, sign in ((step.low, 1.0), (step.high, -1.0)):
            if np.isinf(bound).all():
                continue
            self.max_clamp_bound = max(self.max_clamp_bound, np.abs(bound).max())
            if self.max_clamp_bound > _MAX_FLOAT64_CLAMP_BOUND:
                raise UnsupportedModelError(f"a clamp with the bound {self.max_clamp_bound:g}")
            self._add_arithmetic(np.subtract, bound)
            self._add_arithmetic(np.multiply, sign)
            self._add_activation("relu")
            self._add_arithmetic(np.multiply, sign)
            self._add_arithmetic(np.add, bound)

    def _add_interpolation(self, functions: Sequence[InputFunction]) -> None:
        """Add `functions` as knots if they apply to distinct input columns, and else as a layer."""
        column_indices = self.columns.column_indices.tolist()
        has_distinct_columns = len(set(column_indices)) == len(column_indices)
        if self.weights or self._has_pending_transform or not has_distinct_columns:
            self._add_interpolation_layer(functions)
            return
        self.input_functions = [
            function._replace(input_index=column_indices[function.input_index])
            for function in functions
        ]

    def _add_interpolation_layer(self, functions: Sequence[InputFunction]) -> None:
        """Add a ReLU unit for each knot, and ``relu(x) - relu(-x)`` for a value that has none."""
        width = len(self.gain)
        function_by_index = {function.input_index: function for function in functions}
        # Each unit adds `coefficient * relu(sign * x[index] + bias)` to the result at `index`.
        units: list[tuple[int, float, float, float]] = []
        constants = np.zeros(width)
        for index in range(width):
            function = function_by_index.get(index)
            if function is None:
                units += [(index, 1, 0, 1), (index, -1, 0, -1)]
                continue
            constants[index] = function.values[0]
            slope_changes = np.diff(function.compute_slopes(), prepend=0)
            for position, slope_change in zip(function.positions, slope_changes, strict=True):
                units.append((index, 1, -position, slope_change))
        check_limit(self.weight_count + width * len(units), MAX_PARAMETERS, "weights")
        indices, signs, biases, coefficients = map(np.array, zip(*units, strict=True))
        selection = np.equal.outer(np.arange(width), indices)
        self._add_layer(selection * signs, biases)
        self._add_activation("relu")
        self._add_layer((selection * coefficients).T, constants)
        self.is_last_layer_projection = True
        self.has_interpolation_layer = True

    def _add_selection(self, step: SelectionNode) -> None:
        # Removing units from a softmax layer would change the other units.
        if self.last_activation in (None, "softmax", "log_softmax"):
            raise UnsupportedModelError(step.description)
        added_unit_count = max(0, step.width - len(self.gain))
        self._reserve_weights(len(self.weights[-1]) * added_unit_count)
        self.weights[-1] = self.weights[-1][:, step.unit_indices]
        self.biases[-1] = self.biases[-1][step.unit_indices]
        self.gain = self.gain[step.unit_indices]
        self.shift = self.shift[step.unit_indices]

    def _add_layer(self, weight: np.ndarray, bias: np.ndarray | None) -> None:
        """Append a linear layer, merging the pending transform and any projection into it."""
        self._reserve_weights(weight.size)
        merged_bias = self.shift @ weight + (0.0 if bias is None else bias)
        merged_weight = self.gain[:, None] * weight
        if self.is_last_layer_projection:
            merged_bias = self.biases.pop() @ merged_weight + merged_bias
            merged_weight = self.weights.pop() @ merged_weight
            self.activations.pop()
        self.weights.append(merged_weight)
        self.biases.append(merged_bias)
        self.activations.append("identity")
        self._reset_pending_transform(len(merged_bias))

    def _add_activation(self, activation: Activation) -> None:
        """Set the last layer's activation, after adding an identity layer if it already has one."""
        if activation == "identity":
            return
        width = len(self.gain)
        is_unscaled = not self._has_pending_transform
        if activation == "softmax" and self.last_activation == "log_softmax" and is_unscaled:
            self.activations[-1] = activation
            return
        if self.last_activation != "identity":
            check_limit(self.weight_count + width**2, MAX_PARAMETERS, "weights")
            self._add_layer(np.eye(width), bias=None)

        beta = self.gain[0]
        if activation == "softplus" and beta > 0 and beta != 1 and (self.gain == beta).all():
            # ONNX's Softplus has no beta, so exporters write softplus(beta * x) / beta.
            self._add_arithmetic(np.divide, beta)
            self._add_activation(("softplus", round_parameter(beta)))
            self._add_arithmetic(np.multiply, beta)
            return

        self.weights[-1] *= self.gain
        self.biases[-1] = self.biases[-1] * self.gain + self.shift
        self.activations[-1] = activation
        self.is_last_layer_projection = False
        self._reset_pending_transform(width)

    def build(
        self,
        dtype: DTypeLike,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
    ) -> Network:
        """Return the accumulated network, with weights and biases of type `dtype`."""
        if "log_softmax" in self.activations:
            raise UnsupportedModelError("log_softmax", _LOG_SOFTMAX_ADVICE)
        if "softmax" in self.activations[:-1]:
            raise UnsupportedModelError("a softmax before its last layer")
        first_weight, first_bias, input_offset, input_scale = self.columns.expand_first_layer(
            self.weights[0], self.biases[0]
        )
        return Network(
            weights=[weight.astype(dtype) for weight in (first_weight, *self.weights[1:])],
            biases=[bias.astype(dtype) for bias in (first_bias, *self.biases[1:])],
            activations=self.activations,
            input_offset=input_offset if input_offset.any() else None,
            input_scale=input_scale if (input_scale != 1).any() else None,
            output_offset=self.shift if self.shift.any() else None,
            output_scale=self.gain if (self.gain != 1).any() else None,
            input_names=input_names,
            output_names=output_names,
            **pad_knots(self.input_functions, self.columns.input_count),
        )
