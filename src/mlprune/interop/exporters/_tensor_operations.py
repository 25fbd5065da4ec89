"""Encoding, scaling, interpolation and target decoding as tensor operations, for ONNX and PyTorch.

`emit(name, *operands)` appends the ONNX operator `name` to a graph, and returns its result tensor.
An operand is a tensor or a constant, and all arithmetic is in float64. These operators are not part
of ONNX:

- `SelectColumns(x, indices)` selects columns by index.
- `SelectRows(table, indices)` selects a row of `table` for each row of the one-column `indices`.
- `SelectElements(table, indices)` looks up column `i` of the integer `indices` in `table[i]`.
- `CountTrue(x)` counts the true elements of each row.
- `ToFloat64(x)` and `ToIndex(x)` cast booleans to numbers and to integers.
- `RoundToInputType(constants)` rounds to the floating-point type that the export takes.

Nodes and constants are numbered in emission order, so reordering the calls changes the exports.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, zip_longest
from typing import Any

import numpy as np

from mlprune.encoding import Encoding, LevelLookup, PowerTransform
from mlprune.interop.common import InputFunction, list_input_functions
from mlprune.model import Model
from mlprune.network import Network

type Tensor = Any  # the name of an ONNX tensor, or a `torch.fx.Proxy`
type OperatorEmitter = Callable[..., Tensor]
type ScalingStep = tuple[str, np.ndarray]  # an operator and its second operand


def requires_preprocessing(model: Model) -> bool:
    """Return whether more than scaling lies between the used columns and the layers."""
    encoding = model.encoding
    has_unread_columns = len(encoding.required_columns) < len(encoding.used_columns)
    has_knots = model.network.knot_positions is not None
    return not encoding.is_identity or has_unread_columns or has_knots


def emit_preprocessing(emit: OperatorEmitter, raw_values: Tensor, model: Model) -> Tensor:
    """Emit the encoding of `raw_values` and, if there are knots, its scaling and interpolation."""
    if not model.encoding.inputs:
        return emit("SelectColumns", raw_values, [])
    features, positions = _emit_feature_encoding(emit, raw_values, model.encoding)
    network = model.network
    if functions := list_input_functions(network):
        features, positions = _emit_interpolation(emit, features, positions, network, functions)
    return emit("SelectColumns", features, positions)


def _emit_feature_encoding(
    emit: OperatorEmitter, raw_values: Tensor, encoding: Encoding
) -> tuple[Tensor, np.ndarray]:
    """Emit the distinct features of `raw_values`, and return them with each input's position.

    `raw_values` has the used columns. A row that `encoding` rejects gets at least one NaN input.
    """
    rules = encoding.numeric_rules
    position_by_column = {column: i for i, column in enumerate(encoding.used_columns.tolist())}
    # `blocks` are concatenated, and `input_positions` selects each input from the result.
    blocks = []
    input_positions = np.zeros(len(encoding.inputs), int)
    total_width = 0
    missing_masks = []

    def append_block(block: Tensor, input_indices: Sequence[int]) -> None:
        nonlocal total_width
        blocks.append(block)
        input_positions[input_indices] = total_width + np.arange(len(input_indices))
        total_width += len(input_indices)

    unused_inputs = [i for i, feature in enumerate(encoding.inputs) if not feature.is_column_read]
    if unused_inputs:
        # The weights of these inputs are 0, which would not cancel a NaN in their columns.
        values = emit("SelectColumns", raw_values, [0] * len(unused_inputs))
        append_block(_emit_zeros(emit, values), unused_inputs)

    if len(rules.input_indices):
        # The functions of one column have equal rules, which are applied once.
        rule_matrix = np.column_stack([rules.column_indices, rules.to_kernel_matrix()])
        first_rules, distinct_positions = _find_distinct_rows(rule_matrix)
        column_indices = rules.column_indices[first_rules].tolist()
        values = emit("SelectColumns", raw_values, [*map(position_by_column.get, column_indices)])
        is_missing = emit("IsNaN", values)
        for codes in rules.missing_codes[:, first_rules]:
            is_missing = emit("Or", is_missing, _emit_equality(emit, values, codes))
        missing_masks.append(is_missing)
        if rules.period.any():
            values = _emit_modulo(emit, values, rules.period[first_rules])
        values = _emit_clipping(emit, values, rules.low[first_rules], rules.high[first_rules])
        values = emit("Where", is_missing, rules.fill[first_rules], values)
        append_block(values, rules.input_indices[first_rules].tolist())
        first_inputs = rules.input_indices[first_rules][distinct_positions]
        input_positions[rules.input_indices] = input_positions[first_inputs]
        for input_index, feature in encoding.transformed_features.items():
            x = emit(
                "SelectColumns", values, distinct_positions[rules.input_indices == input_index]
            )
            for transform in feature.transforms:
                x = emit("Div", emit("Sub", x, transform.offset), transform.scale)
                x = _emit_power_transform(emit, x, transform)
            append_block(_emit_infinity_to_nan(emit, x), [input_index])

    for column_index, lookup in encoding.level_lookups.items():
        values = emit("SelectColumns", raw_values, [position_by_column[column_index]])
        is_missing = emit("IsNaN", values)
        missing_masks.append(is_missing)
        level_indices = _emit_level_indices(emit, values, is_missing, lookup)
        for block, input_indices in _emit_level_features(emit, level_indices, lookup):
            append_block(block, input_indices)

    if encoding.requires_observed_value:
        observed_counts = emit("CountTrue", emit("Not", emit("Concat", *missing_masks)))
        # This is NaN for a row in which every cell is missing, and otherwise 1.
        factors = emit("Div", observed_counts, observed_counts)
        blocks[-1] = emit("Mul", blocks[-1], factors)
    return emit("Concat", *blocks), input_positions


def _find_distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct row, and the position of every row among those."""
    position_by_row: dict[bytes, int] = {}
    positions = [position_by_row.setdefault(row.tobytes(), len(position_by_row)) for row in matrix]
    return np.unique(positions, return_index=True)[1], np.array(positions)


def _emit_clipping(emit: OperatorEmitter, x: Tensor, low: np.ndarray, high: np.ndarray) -> Tensor:
    """Emit `x` clipped to the bounds, or NaN where it is not finite."""
    clipped = x
    for operator, bound in (("Max", low), ("Min", high)):
        if np.isfinite(bound).any():
            clipped = emit(operator, clipped, bound)
    # In some runtimes, Max and Min do not propagate NaN.
    return emit("Add", clipped, emit("Sub", x, x))


def emit_target_decoding(
    emit: OperatorEmitter, outputs: Tensor, raw_values: Tensor | None, model: Model
) -> Tensor:
    """Emit `TargetCodec.decode`. `raw_values` has the used columns, if one is an exposure."""
    codec = model.targets
    columns = [emit("SelectColumns", outputs, [index]) for index in range(model.network.n_outputs)]
    for index, transforms in enumerate(codec.transforms):
        for transform in reversed(transforms):
            x = _emit_power_transform(emit, columns[index], transform, inverse=True)
            columns[index] = emit("Add", emit("Mul", x, transform.scale), transform.offset)
    for index in range(1, len(codec.quantiles)):
        lower, upper = columns[index - 1 : index + 1]
        columns[index] = emit("Where", emit("Less", upper, lower), lower, upper)
    predictions = emit("Concat", *columns)
    if model.encoding.exposure_position is None:
        return predictions
    exposures = emit("SelectColumns", raw_values, [model.encoding.exposure_position])
    exposures = emit("Where", emit("Greater", exposures, 0), exposures, np.nan)
    return emit("Mul", predictions, _emit_infinity_to_nan(emit, exposures))


def get_scaling_steps(network: Network) -> tuple[list[ScalingStep], list[ScalingStep]]:
    """Return the steps between the preprocessing and the layers, and those after the layers."""
    input_steps = [("Sub", network.input_offset), ("Div", network.input_scale)]
    if network.knot_positions is not None:
        input_steps = []
    output_steps = [("Mul", network.output_scale), ("Add", network.output_offset)]
    return (
        [(operator, operand) for operator, operand in input_steps if operand is not None],
        [(operator, operand) for operator, operand in output_steps if operand is not None],
    )


def emit_scaling(emit: OperatorEmitter, x: Tensor, steps: Sequence[ScalingStep]) -> Tensor:
    """Emit the application of `steps` to `x`."""
    for operator, operand in steps:
        x = emit(operator, x, operand)
    return x


def _emit_interpolation(
    emit: OperatorEmitter,
    features: Tensor,
    positions: np.ndarray,
    network: Network,
    functions: Sequence[InputFunction],
) -> tuple[Tensor, np.ndarray]:
    """Emit the scaled and interpolated inputs, given the `positions` of their `features`.

    Returns a tensor and each input's position in it. No tensor has an axis for the knots.
    """
    function_inputs = np.array([function.input_index for function in functions])
    plain_inputs = np.delete(np.arange(network.n_inputs), function_inputs)
    offsets, scales = network.get_scaling("input")

    def emit_scaled_inputs(input_indices: np.ndarray) -> Tensor:
        x = emit("SelectColumns", features, positions[input_indices])
        return emit("Div", emit("Sub", x, offsets[input_indices]), scales[input_indices])

    # The functions of one column usually have the same knots, and then share one search.
    knots = _stack_padded([function.positions for function in functions])
    sources = np.column_stack([positions, offsets, scales])[function_inputs]
    first_functions, search_positions = _find_distinct_rows(np.hstack([sources, knots]))
    knots = knots[first_functions]
    x = emit_scaled_inputs(function_inputs[first_functions])
    x = _emit_clipping(emit, x, knots[:, 0], np.array(np.inf))
    knot_indices = _emit_binary_search(emit, x, knots)
    distances = emit("Sub", x, emit("SelectElements", knots, knot_indices))

    knot_indices = emit("SelectColumns", knot_indices, search_positions)
    distances = emit("SelectColumns", distances, search_positions)
    slopes = _stack_padded([function.compute_slopes() for function in functions])
    values = _stack_padded([function.values for function in functions])
    increments = emit("Mul", distances, emit("SelectElements", slopes, knot_indices))
    results = emit("Add", increments, emit("SelectElements", values, knot_indices))
    if len(plain_inputs):
        results = emit("Concat", results, emit_scaled_inputs(plain_inputs))
    return results, np.argsort(np.concatenate([function_inputs, plain_inputs]))


def _stack_padded(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """Stack `vectors` as rows, padded with NaN."""
    return np.array(list(zip_longest(*vectors, fillvalue=np.nan))).T


def _emit_infinity_to_nan(emit: OperatorEmitter, x: Tensor) -> Tensor:
    """Emit `x` with each infinity replaced by NaN."""
    return emit("Add", x, emit("Sub", x, x))


def _is_exact_in_float32(constants: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(constants.astype(np.float32), constants, equal_nan=True)


def _emit_equality(emit: OperatorEmitter, x: Tensor, constants: np.ndarray) -> Tensor:
    """Emit a test of whether `x` equals `constants`, either exact or rounded to the input type."""
    is_equal = emit("Equal", x, constants)
    if _is_exact_in_float32(constants):
        return is_equal
    return emit("Or", is_equal, emit("Equal", x, emit("RoundToInputType", constants)))


def _emit_modulo(emit: OperatorEmitter, x: Tensor, periods: np.ndarray) -> Tensor:
    """Emit `x` modulo `periods`, leaving the columns of period 0 unchanged."""
    divisors = np.where(periods > 0, periods, 1)
    quotients = emit("Floor", emit("Div", x, divisors))
    remainders = emit("Sub", x, emit("Mul", quotients, divisors))
    is_periodic = emit("Less", emit("Mul", x, 0), periods)
    return emit("Where", is_periodic, remainders, x)


def _emit_level_indices(
    emit: OperatorEmitter, values: Tensor, is_missing: Tensor, lookup: LevelLookup
) -> Tensor:
    """Emit the level indices of `LevelLookup`, from a column of indices or of numeric levels."""
    level_count = len(lookup.levels)
    level_indices = emit("Where", is_missing, level_count + 1, level_count)
    if lookup.numeric_levels is None:
        is_in_range = emit("And", emit("Greater", values, -1), emit("Less", values, level_count))
        is_known = emit("And", is_in_range, emit("Equal", emit("Floor", values), values))
        return emit("Where", is_known, values, level_indices)

    # The NaNs keep the keys from being empty. They are sorted last, and equal no value.
    levels = np.append(lookup.numeric_levels, [np.nan, np.nan])
    order = np.argsort(levels)[None]
    keys = levels[order]
    # Each search has its keys, and the table whose entry must then equal the value.
    searches = [(keys, keys)]
    if not _is_exact_in_float32(levels):
        # The exact levels are searched last, so that they take precedence.
        with np.errstate(over="ignore"):
            searches.insert(0, (keys.astype(np.float32), emit("RoundToInputType", keys)))
    for search_keys, matched_keys in searches:
        key_indices = _emit_binary_search(emit, values, search_keys)
        is_known = emit("Equal", emit("SelectElements", matched_keys, key_indices), values)
        matched_indices = emit("SelectElements", order, key_indices)
        level_indices = emit("Where", is_known, matched_indices, level_indices)
    return level_indices


def _emit_binary_search(emit: OperatorEmitter, values: Tensor, keys: np.ndarray) -> Tensor:
    """Emit the index of the last key that is at most each value, or else of the first key.

    Column `i` of `values` is searched in `keys[i]`, which is sorted and may end in NaN. Each step
    appends one bit to the indices.
    """
    step_count = (keys.shape[1] - 1).bit_length()
    keys = np.pad(keys, [(0, 0), (0, 2**step_count - keys.shape[1])], constant_values=np.nan)
    indices = emit("ToIndex", emit("GreaterOrEqual", values, keys[:, 2 ** (step_count - 1)]))
    for exponent in reversed(range(step_count - 1)):
        pivots = emit("SelectElements", keys[:, 2**exponent :: 2 ** (exponent + 1)], indices)
        bits = emit("ToIndex", emit("GreaterOrEqual", values, pivots))
        indices = emit("Add", emit("Add", indices, indices), bits)
    return indices


def _emit_zeros(emit: OperatorEmitter, x: Tensor) -> Tensor:
    """Emit zeros in the shape of `x`, even where `x` is not finite."""
    return emit("ToFloat64", emit("Less", x, -np.inf))


def _emit_level_features(
    emit: OperatorEmitter, level_indices: Tensor, lookup: LevelLookup
) -> Iterator[tuple[Tensor, list[int]]]:
    """Emit the inputs of one categorical column. Yield blocks of inputs, with their indices."""
    input_indices = np.array(lookup.input_indices)
    one_hot_levels = [feature.one_hot_level for feature in lookup.features]
    one_hot_mask = np.array([level is not None for level in one_hot_levels])

    if not one_hot_mask.all():
        features = compress(lookup.features, ~one_hot_mask)
        level_values = np.column_stack([lookup.get_level_values(feature) for feature in features])
        table = np.vstack([level_values, lookup.fallback_values[:, ~one_hot_mask]])
        yield emit("SelectRows", table, level_indices), input_indices[~one_hot_mask].tolist()

    if one_hot_mask.any():
        # A table of indicators would be quadratic in the level count. This one has three rows: for
        # a known level, an unknown level and a missing cell.
        table = np.insert(lookup.fallback_values[:, one_hot_mask], 0, 0.0, axis=0)
        keys = [lookup.index_by_level[level] for level in one_hot_levels if level is not None]
        indicators = emit("ToFloat64", emit("Equal", level_indices, keys))
        if table.any():
            table_rows = emit("Relu", emit("Sub", level_indices, len(lookup.levels) - 1))
            indicators = emit("Add", indicators, emit("SelectRows", table, table_rows))
        yield indicators, input_indices[one_hot_mask].tolist()


def _emit_power_transform(
    emit: OperatorEmitter, x: Tensor, transform: PowerTransform, inverse: bool = False
) -> Tensor:
    """Emit a Box-Cox or Yeo-Johnson transform, or its inverse, without its offset and scale."""

    def emit_box_cox(argument: Tensor, power: float) -> Tensor:
        if power == 0:
            return emit("Exp" if inverse else "Log", argument)
        if inverse:
            return emit("Pow", emit("Add", emit("Mul", argument, power), 1), 1 / power)
        return emit("Div", emit("Sub", emit("Pow", argument, power), 1), power)

    if not transform.is_yeo_johnson:
        return emit_box_cox(x, transform.power)
    # Each Yeo-Johnson branch is box_cox(|x| + 1), and its inverse is inverse_box_cox(|x|) - 1.
    argument_offset = 0 if inverse else 1
    result_offset = 1 if inverse else 0
    magnitude = emit("Add", emit("Abs", x), argument_offset)
    negative_branch = emit("Sub", emit_box_cox(magnitude, 2 - transform.power), result_offset)
    positive_branch = emit("Sub", emit_box_cox(magnitude, transform.power), result_offset)
    return emit("Where", emit("Less", x, 0), emit("Mul", negative_branch, -1), positive_branch)
