"""The `Network` class, an immutable multilayer perceptron, and the validation of its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mlprune import _kernels
from mlprune._piecewise import PiecewiseFunction, validate_knots
from mlprune._utils import MAX_LAYER_WIDTH, MAX_LAYERS, MAX_PARAMETERS, check_limit
from mlprune.data import (
    Table,
    TableLike,
    concatenate_blocks,
    is_float_matrix,
    is_stream,
    map_blocks,
    map_rows,
    raise_non_finite_error,
)

type Activation = str | tuple[str, float]

# The default parameter of each activation, or None if it takes no parameter.
ACTIVATIONS: dict[str, float | None] = {
    "identity": None,
    "tanh": None,
    "logistic": None,
    "relu": None,
    "softmax": None,
    "leaky_relu": 0.01,
    "elu": 1.0,
    "softplus": 1.0,
    "gelu": None,
    "gelu_tanh": None,
    "silu": None,
}
# The optional arrays that have an entry for each input, or for each output.
_INPUT_ARRAY_FIELDS = (
    "input_offset",
    "input_scale",
    "input_low",
    "input_high",
    "knot_positions",
    "knot_values",
)
_OUTPUT_ARRAY_FIELDS = ("output_offset", "output_scale")
# Above this ratio of offset to scale, float32 keeps under four digits of an output's variation.
_MAX_FLOAT32_OFFSET_RATIO = 1e3


def split_activation(activation: Activation) -> tuple[str, float]:
    """Return the name and the parameter of a valid activation. The parameter is 0 if unused."""
    if isinstance(activation, str):
        return activation, ACTIVATIONS[activation] or 0.0
    return activation


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """An immutable multilayer perceptron.

    It computes ``layers((x - input_offset) / input_scale) * output_scale + output_offset``,
    with ``x`` first clipped to ``input_low`` and ``input_high``. A scaled input that has knots
    passes through a piecewise-linear function before it reaches the layers.

    Parameters
    ----------
    weights : sequence of arrays
        The weight matrices, which are copied. ``weights[l]`` has shape ``(n_in, n_out)``.
    biases : sequence of arrays
        The bias vectors. ``biases[l]`` has shape ``(n_out,)``.
    activations : sequence
        The activation of each layer, including the output layer: ``identity``, ``tanh``,
        ``logistic``, ``relu``, ``softmax`` (output only), ``leaky_relu``, ``elu``, ``softplus``,
        ``gelu``, ``gelu_tanh`` or ``silu``. ``(name, parameter)`` sets the negative slope of
        ``leaky_relu``, the alpha of ``elu`` or the beta of ``softplus``.
    input_offset, input_scale, output_offset, output_scale : arrays, optional
        The scaling of the inputs and the outputs. It is applied in float64, separately from the
        weights.
    input_low, input_high : arrays, optional
        The clipping bounds of the inputs, which may be infinite. Pass both or neither.
    knot_positions, knot_values : arrays, optional
        The piecewise-linear function of each scaled input, as for :func:`numpy.interp`. Both have
        shape ``(n_inputs, max_knot_count)``, and their rows are padded with NaN. An input has
        either no knots or at least two. A column with several functions is a repeated input.
    input_names, output_names : sequence of str, optional
        The names of the inputs and the outputs. With ``input_names``, the columns of a data frame
        or a file are selected by name.

    Examples
    --------
    >>> mlprune.Network([[[2.0], [-1.0]]], [[0.5]], ["relu"]).predict([[1, 1], [0, 1]])
    array([[1.5],
           [0. ]])
    """

    weights: Sequence[np.ndarray]
    biases: Sequence[np.ndarray]
    activations: Sequence[Activation]
    _: KW_ONLY
    input_offset: np.ndarray | None = None
    input_scale: np.ndarray | None = None
    output_offset: np.ndarray | None = None
    output_scale: np.ndarray | None = None
    input_low: np.ndarray | None = None
    input_high: np.ndarray | None = None
    knot_positions: np.ndarray | None = None
    knot_values: np.ndarray | None = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    # A cache of the layers in the kernels' layout, by the dtype of the input matrix.
    _packed_layers: dict[np.dtype, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # The dataclass is frozen, so normal assignment would raise.
        set_field = partial(object.__setattr__, self)
        weights, biases = _validate_layers(self.weights, self.biases)
        set_field("weights", weights)
        set_field("biases", biases)
        set_field("activations", _validate_activations(self.activations, len(weights)))

        for side, size in (("input", self.n_inputs), ("output", self.n_outputs)):
            for field_name in (f"{side}_offset", f"{side}_scale"):
                set_field(field_name, _validate_vector(getattr(self, field_name), size, field_name))
            names = getattr(self, f"{side}_names")
            if names is not None:
                if len(names) != size:
                    raise ValueError(f"{side}_names has {len(names)} entries for {size} {side}s.")
                set_field(f"{side}_names", tuple(str(name) for name in names))
        if self.input_scale is not None and not self.input_scale.all():
            raise ValueError("input_scale must not contain a zero.")

        input_low, input_high = _validate_bounds(self.input_low, self.input_high, self.n_inputs)
        set_field("input_low", input_low)
        set_field("input_high", input_high)
        positions, values = validate_knots(self.knot_positions, self.knot_values, self.n_inputs)
        set_field("knot_positions", positions)
        set_field("knot_values", values)

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of inputs, followed by the number of units in each layer."""
        return (self.n_inputs, *(len(bias) for bias in self.biases))

    @property
    def n_inputs(self) -> int:
        """The number of inputs."""
        return len(self.weights[0])

    @property
    def n_outputs(self) -> int:
        """The number of outputs."""
        return len(self.biases[-1])

    @property
    def n_parameters(self) -> int:
        """The number of weights and biases, plus a position and a value for each knot."""
        layer_parameter_count = sum(array.size for array in (*self.weights, *self.biases))
        if self.knot_positions is None:
            return layer_parameter_count
        return layer_parameter_count + 2 * int(self.knot_counts.sum())

    @cached_property
    def knot_counts(self) -> np.ndarray:
        """The number of knots of each input, which is 0 if it has no piecewise-linear function."""
        if self.knot_positions is None:
            return np.zeros(self.n_inputs, int)
        return np.count_nonzero(~np.isnan(self.knot_positions), axis=1)

    # The function of each input that has knots, by input index. It takes the unscaled input.
    @cached_property
    def input_functions(self) -> dict[int, PiecewiseFunction]:
        if self.knot_positions is None or self.knot_values is None:
            return {}
        offset, scale = self.get_scaling("input")
        return {
            index: PiecewiseFunction.from_scaled_knots(
                self.knot_positions[index, :count],
                self.knot_values[index, :count],
                offset[index],
                scale[index],
            )
            for index, count in enumerate(self.knot_counts.tolist())
            if count > 0
        }

    @property
    def dtype(self) -> np.dtype:
        """The type of the parameters, float32 if all were passed as float32, otherwise float64."""
        return self.weights[0].dtype

    @property
    def can_classify(self) -> bool:
        """Whether the outputs can be interpreted as probabilities or logits."""
        is_unscaled = self.output_scale is None and self.output_offset is None
        return is_unscaled and self.activations[-1] in ("softmax", "logistic", "identity")

    @cached_property
    def checksum(self) -> int:
        """A CRC-32 checksum of the weights, biases and knots, which is equal in every process."""
        checksum = 0
        for array in (*self.weights, *self.biases, self.knot_positions, self.knot_values):
            if array is not None:
                checksum = crc32(array.ravel().data, checksum)
        return checksum

    def replace(self, **changes: Any) -> Network:
        """Return a copy with some constructor arguments replaced."""
        return replace(self, **changes)

    def astype(self, dtype: DTypeLike) -> Network:
        """Return a copy whose weights and biases are cast to the float type ``dtype``."""
        return self.replace(
            weights=[weight.astype(dtype) for weight in self.weights],
            biases=[bias.astype(dtype) for bias in self.biases],
        )

    def get_scaling(self, side: Literal["input", "output"]) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset and the scale of the inputs or the outputs, by default 0 and 1."""
        size = self.n_inputs if side == "input" else self.n_outputs
        offset = getattr(self, f"{side}_offset")
        if offset is None:
            offset = np.zeros(size)
        scale = getattr(self, f"{side}_scale")
        if scale is None:
            scale = np.ones(size)
        return offset, scale

    def select_inputs(self, input_indices: np.ndarray) -> Network:
        """Return a copy that has only the inputs at `input_indices`, and their weights."""
        changes: dict[str, Any] = {"weights": [self.weights[0][input_indices], *self.weights[1:]]}
        if self.input_names is not None:
            changes["input_names"] = [self.input_names[index] for index in input_indices]
        for field_name in _INPUT_ARRAY_FIELDS:
            array = getattr(self, field_name)
            if array is not None:
                changes[field_name] = array[input_indices]
        return self.replace(**changes)

    def remove_scaling(self) -> Network:
        """Return a copy of the knots and the layers alone, which maps scaled values."""
        return Network(
            self.weights,
            self.biases,
            self.activations,
            knot_positions=self.knot_positions,
            knot_values=self.knot_values,
        )

    def with_probabilities(self) -> Network:
        """Return a classifier whose logits are converted to probabilities by softmax or logistic.

        A network whose output activation is not ``identity`` is returned unchanged.
        """
        if self.activations[-1] != "identity":
            return self
        output_activation = "softmax" if self.n_outputs > 1 else "logistic"
        return self.replace(activations=[*self.activations[:-1], output_activation])

    def with_logits(self) -> Network:
        """Return a classifier that outputs logits.

        Softmax is invariant to a shift of all its logits, so those are centered.
        """
        output_weight = self.weights[-1]
        output_bias = self.biases[-1]
        if self.activations[-1] != "logistic" and self.n_outputs > 1:
            output_weight = output_weight - output_weight.mean(axis=1, keepdims=True)
            output_bias = output_bias - output_bias.mean()
        return self.replace(
            weights=[*self.weights[:-1], output_weight],
            biases=[*self.biases[:-1], output_bias],
            activations=[*self.activations[:-1], "identity"],
        )

    def predict(self, X: TableLike, *, n_jobs: int | None = None) -> np.ndarray:
        """Compute the outputs for each row, with shape ``(n, n_outputs)``.

        ``X`` is an array, a data frame, a file or glob, an iterable of chunks or a Dask
        collection. The result has the float type of the computation. It is promoted to float64 if
        an output's offset is so large, relative to its scale, that float32 would lose precision.
        """
        if is_float_matrix(X):
            return self._predict_block(X, n_jobs)
        if is_stream(X):
            return map_rows(X, self._predict_block, columns=self.input_names, n_jobs=n_jobs)
        block_outputs = map_blocks(X, self._predict_block, self.n_inputs, n_jobs)
        return concatenate_blocks(list(block_outputs.values()))

    def _predict_block(self, block: TableLike, n_jobs: int | None) -> np.ndarray:
        matrix = self._clip_inputs(self.to_input_matrix(block))
        return self.run_kernel(_kernels.predict, matrix, n_jobs)

    def _clip_inputs(self, matrix: np.ndarray) -> np.ndarray:
        """Return a clipped copy of `matrix`, or `matrix` itself if the network has no bounds."""
        if self.input_low is None:
            return matrix
        # Clipping would hide an infinity from the kernel's check.
        if not np.isfinite(matrix).all():
            raise_non_finite_error(matrix, self.input_names)
        return np.clip(matrix, self.input_low, self.input_high, out=np.empty_like(matrix))

    def jacobian(self, X: TableLike, *, n_jobs: int | None = None) -> np.ndarray:
        """Compute the Jacobian at each row, with shape ``(n, n_outputs, n_inputs)``.

        At a knot, the slopes of its two sides are averaged.
        """
        matrix = self.to_input_matrix(X)
        jacobian = self.run_kernel(_kernels.compute_jacobian, self._clip_inputs(matrix), n_jobs)
        _, input_scale = self.get_scaling("input")
        for index, function in self.input_functions.items():
            low = -np.inf if self.input_low is None else self.input_low[index]
            high = np.inf if self.input_high is None else self.input_high[index]
            slopes = function.differentiate(matrix[:, index], low, high)
            # `derivative_units` divides by the scale, which the slopes already include.
            jacobian[:, :, index] *= (slopes * input_scale[index])[:, None]
        if self.input_low is not None:
            is_unclipped = (matrix >= self.input_low) & (matrix < self.input_high)
            jacobian *= is_unclipped[:, None]
        if self.input_scale is not None or self.output_scale is not None:
            jacobian *= self.derivative_units()
        return jacobian

    def derivative_units(self) -> np.ndarray:
        """Return the factors that convert the layers' derivatives to the units of the data.

        They are ``output_scale / input_scale``, with shape ``(n_outputs, n_inputs)``.
        """
        _, output_scale = self.get_scaling("output")
        _, input_scale = self.get_scaling("input")
        return output_scale[:, None] / input_scale

    def to_input_matrix(self, X: TableLike) -> np.ndarray:
        """Convert in-memory rows to a float matrix with one column for each input."""
        if is_float_matrix(X) and X.flags.aligned:
            matrix = X
        else:
            table = Table(X, self.n_inputs)
            table.name_columns_by_label(self.input_names or ())
            if self.input_names is None or table.column_names in (None, self.input_names):
                matrix = table.to_numeric(range(table.column_count))
            else:
                matrix = table.to_numeric(table.find_column_indices(self.input_names))
        if matrix.shape[1] != len(self.weights[0]):
            raise ValueError(
                f"X has {matrix.shape[1]} columns, but the network has {self.n_inputs} inputs."
            )
        return matrix

    def run_kernel(
        self,
        kernel: Callable[..., Any],
        matrix: np.ndarray,
        n_jobs: int | None,
        *kernel_arguments: Any,
        source_matrix: np.ndarray | None = None,
    ) -> Any:
        """Run a compiled `kernel` on the rows of `matrix`, and return its result.

        If `matrix` holds only some rows of `source_matrix`, an error about a non-finite value
        gives its position in the latter.
        """
        layers = self._packed_layers.get(matrix.dtype)
        if layers is None:
            layers = self._pack_layers(matrix.dtype)
            self._packed_layers[matrix.dtype] = layers
        try:
            return kernel(layers, matrix, _kernels.resolve_thread_count(n_jobs), *kernel_arguments)
        except _kernels.NonFiniteError:
            reported_matrix = matrix if source_matrix is None else source_matrix
            raise_non_finite_error(reported_matrix, self.input_names)

    def pack_unscaled_layers(self, dtype: np.dtype, trainable: bool = False) -> Any:
        """Copy the layers and the knots, but not the scaling, into the kernels' layout."""
        return _kernels.PackedLayers(
            self.weights,
            self.biases,
            [split_activation(activation) for activation in self.activations],
            dtype,
            trainable,
            self.knot_positions,
            self.knot_values,
        )

    def _pack_layers(self, input_dtype: np.dtype) -> Any:
        """Copy the layers into the kernels' layout, for inputs of `input_dtype`."""
        needs_float64_outputs = False
        if self.output_offset is not None:
            _, output_scale = self.get_scaling("output")
            max_offsets = _MAX_FLOAT32_OFFSET_RATIO * abs(output_scale)
            needs_float64_outputs = bool((abs(self.output_offset) > max_offsets).any())
        layers = self.pack_unscaled_layers(np.result_type(self.dtype, input_dtype))
        layers.set_scaling(
            self.input_offset,
            self.input_scale,
            self.output_offset,
            self.output_scale,
            needs_float64_outputs,
        )
        return layers

    def _build_comparison_key(self) -> tuple[Any, ...]:
        """Return a hashable value that is equal for networks with the same contents."""
        vectors = [getattr(self, name) for name in _INPUT_ARRAY_FIELDS + _OUTPUT_ARRAY_FIELDS]
        array_bytes = tuple(
            None if array is None else array.tobytes()
            for array in (*self.weights, *self.biases, *vectors)
        )
        return self.layer_sizes, self.activations, self.input_names, self.output_names, array_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the constructor's arguments are pickled, without the caches.
        field_names = [attribute.name for attribute in fields(self) if attribute.init]
        arguments = {name: getattr(self, name) for name in field_names}
        return partial(Network, **arguments), ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Network):
            return False
        return self._build_comparison_key() == other._build_comparison_key()

    def __hash__(self) -> int:
        return hash(self._build_comparison_key())

    def __repr__(self) -> str:
        sizes = "-".join(map(str, self.layer_sizes))
        return f"Network({sizes}, activations={list(self.activations)}, {self.dtype})"


def _validate_layers(
    weights: Sequence[ArrayLike], biases: Sequence[ArrayLike]
) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Check the shapes of `weights` and `biases`, and return read-only copies of one float type."""
    weight_arrays = [np.asarray(weight) for weight in weights]
    bias_arrays = [np.asarray(bias) for bias in biases]
    if not weight_arrays or len(weight_arrays) != len(bias_arrays):
        raise ValueError(
            "A network needs at least one weight matrix and a bias vector for each; "
            f"got {len(weight_arrays)} weights and {len(bias_arrays)} biases."
        )
    check_limit(len(weight_arrays), MAX_LAYERS, "layers")
    check_limit(sum(weight.size for weight in weight_arrays), MAX_PARAMETERS, "weights")
    for index, (weight, bias) in enumerate(zip(weight_arrays, bias_arrays, strict=True)):
        if weight.ndim != 2 or weight.shape[1] == 0:
            raise ValueError(f"weights[{index}] must have shape (n_in, n_out), not {weight.shape}.")
        check_limit(max(weight.shape), MAX_LAYER_WIDTH, "nodes in a layer")
        if bias.shape != weight.shape[1:]:
            raise ValueError(
                f"biases[{index}] has shape {bias.shape}, but weights[{index}] of shape "
                f"{weight.shape} needs {weight.shape[1:]}."
            )
        if index > 0 and len(weight) != len(bias_arrays[index - 1]):
            raise ValueError(
                f"weights[{index}] has shape {weight.shape}, but the previous layer has "
                f"{len(bias_arrays[index - 1])} units."
            )

    is_float32 = all(array.dtype == np.float32 for array in (*weight_arrays, *bias_arrays))
    dtype = np.float32 if is_float32 else np.float64
    read_only_weights = tuple(
        _to_read_only_array(weight, dtype, f"weights[{index}]")
        for index, weight in enumerate(weight_arrays)
    )
    read_only_biases = tuple(
        _to_read_only_array(bias, dtype, f"biases[{index}]")
        for index, bias in enumerate(bias_arrays)
    )
    return read_only_weights, read_only_biases


def _validate_activations(activations: Sequence[Any], layer_count: int) -> tuple[Activation, ...]:
    """Check that there is one valid activation for each layer, and return them as a tuple."""
    if isinstance(activations, str) or len(activations) != layer_count:
        raise ValueError(
            f"activations needs one entry for each of the {layer_count} layers, including the "
            f"output layer; got {activations!r}."
        )
    valid_activations = tuple(_validate_activation(activation) for activation in activations)
    if "softmax" in valid_activations[:-1]:
        raise ValueError(
            f"activations may have softmax only for the output layer; got {activations!r}."
        )
    return valid_activations


def _validate_activation(activation: Any) -> Activation:
    """Check `activation`, and return it as a name or as a (name, parameter) tuple."""
    has_parameter = isinstance(activation, tuple | list) and len(activation) == 2
    name = activation[0] if has_parameter else activation
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}; choose from {list(ACTIVATIONS)}.")
    if not has_parameter:
        return str(name)
    if ACTIVATIONS[name] is None:
        raise ValueError(f"The activation {name!r} takes no parameter; got {activation[1]!r}.")
    parameter = float(activation[1])
    if not np.isfinite(parameter) or (name == "softplus" and parameter <= 0):
        raise ValueError(f"{parameter} is not a valid parameter for the activation {name!r}.")
    return name, parameter


def _validate_vector(values: ArrayLike | None, size: int, field_name: str) -> np.ndarray | None:
    """Return an optional vector of `size` finite numbers as a read-only float64 array."""
    if values is None:
        return None
    vector = _to_read_only_array(values, np.float64, field_name)
    if vector.shape != (size,):
        raise ValueError(f"{field_name} must have shape ({size},), not {vector.shape}.")
    return vector


def _validate_bounds(
    low: Any, high: Any, input_count: int
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """Return the clipping bounds as read-only arrays, or as None if they are all infinite."""
    if low is None and high is None:
        return None, None
    if np.shape(low) != (input_count,) or np.shape(high) != (input_count,):
        raise ValueError(
            f"input_low and input_high must both have shape ({input_count},); "
            f"got {np.shape(low)} and {np.shape(high)}."
        )
    is_ordered = np.less_equal(low, high)
    if not is_ordered.all():
        raise ValueError(
            f"input_low must not exceed input_high, but does at index {is_ordered.argmin()}."
        )
    bounds = np.array([low, high], float)
    if not np.isfinite(bounds).any():
        return None, None
    bounds.flags.writeable = False
    return bounds[0], bounds[1]


def _to_read_only_array(values: ArrayLike, dtype: DTypeLike, field_name: str) -> np.ndarray:
    """Return a read-only, C-contiguous copy of `values`, which must be finite real numbers."""
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{field_name} must contain real numbers, not {array.dtype}.")
    array = np.array(array, dtype=dtype, order="C")
    if not np.isfinite(array).all():
        raise ValueError(f"{field_name} contains NaN or infinity.")
    array.flags.writeable = False
    return array
