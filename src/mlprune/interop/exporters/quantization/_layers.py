"""Quantization of dense layers and activations, and a bit-exact NumPy model of their C code."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mlprune.interop.exporters.quantization._fixed_point import (
    HEADROOM,
    INT16_MAX,
    Q15_BITS,
    Q15_ONE,
    saturate_to_int16,
)
from mlprune.interop.exporters.quantization._rounding import (
    compute_damped_covariance,
    round_weights,
)
from mlprune.network import Activation, Network, split_activation

MAX_LOGIT = 2**30  # logits saturate here, so that their differences fit in 32 bits

# A lookup table takes arguments in [-TABLE_ARGUMENT_LIMIT, TABLE_ARGUMENT_LIMIT).
_TABLE_ARGUMENT_BITS = 19
TABLE_ARGUMENT_LIMIT = 2**_TABLE_ARGUMENT_BITS
_MAX_ARGUMENT_SHIFT = 10  # the shifted width of a table must fit in 32 bits
_TABLE_INTERVAL_BITS = (15, 14, 13, 12, 11)  # from 32 to 512 intervals
_MAX_TABLE_ERROR = 3  # in quantization steps of the result
_TABLE_PROBE_STRIDE = 97
_Q13_BITS = 13  # the format of the position within an interval
_Q13_ONE = 2**_Q13_BITS

# Beyond these arguments, the activations are constant at 16-bit resolution.
_SATURATION_ARGUMENTS = {"tanh": 6.0, "logistic": 12.0}
_SOFTMAX_LOGIT_RANGE = 12.0  # at 16-bit resolution, a probability below exp(-12) is 0
_EXP_TABLE_SCALE = 22_000  # low enough that the table's last padding entry does not saturate

_MAX_STEP_INCREASE = 2**4  # an activation may lose 4 bits, so that the next weights gain them
_ACCUMULATOR_BUDGET = 2**30  # the products and the bias each get half of the int32 range
_MAX_OUTPUT_SHIFT = 30
_MAX_INPUT_MAGNITUDE = 2**15
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class LookupTable:
    """A smooth function as a table of integers, with interpolation between entries.

    Entries are `2**interval_bits` apart. `values` has one padding entry beyond each end. Quadratic
    interpolation needs fewer entries, but its rounding errors are not monotonic.
    """

    values: np.ndarray
    interval_bits: int
    is_quadratic: bool = True

    @classmethod
    def from_function(
        cls, function: Callable[[np.ndarray], np.ndarray], is_quadratic: bool = True
    ) -> LookupTable:
        """Return the shortest table within `_MAX_TABLE_ERROR` of `function`, or else the longest.

        `function` maps integer arguments to unrounded results, in quantization steps.
        """
        probes = np.arange(-TABLE_ARGUMENT_LIMIT, TABLE_ARGUMENT_LIMIT, _TABLE_PROBE_STRIDE)
        expected = function(probes).clip(-INT16_MAX, INT16_MAX)
        for interval_bits in _TABLE_INTERVAL_BITS:
            interval = 2**interval_bits
            padded_limit = TABLE_ARGUMENT_LIMIT + interval
            arguments = np.arange(-padded_limit, padded_limit + 1, interval)
            table = cls(saturate_to_int16(function(arguments)), interval_bits, is_quadratic)
            if np.abs(table.interpolate(probes) - expected).max() <= _MAX_TABLE_ERROR:
                break
        return table

    def interpolate(self, arguments: np.ndarray) -> np.ndarray:
        """Evaluate the table at integer `arguments`, with the same arithmetic as the C code."""
        arguments = arguments.clip(-TABLE_ARGUMENT_LIMIT, TABLE_ARGUMENT_LIMIT - 1)
        positions = arguments + TABLE_ARGUMENT_LIMIT
        interval_indices = positions >> self.interval_bits
        remainders = positions & (2**self.interval_bits - 1)
        fractions = (remainders << _Q13_BITS) >> self.interval_bits
        outer_left = self.values[interval_indices]
        left = self.values[interval_indices + 1]
        right = self.values[interval_indices + 2]
        outer_right = self.values[interval_indices + 3]
        curvatures = (left + right - outer_left - outer_right) * self.is_quadratic
        corrections = (curvatures * (_Q13_ONE - fractions)) >> (_Q13_BITS + 2)
        increments = ((right - left + corrections) * fractions + _Q13_ONE // 2) >> _Q13_BITS
        return (left + increments).clip(-INT16_MAX, INT16_MAX)


@dataclass(frozen=True, eq=False)
class QuantizedLayer:
    """A dense layer with `bits`-bit weights, a 32-bit accumulator and 16-bit outputs.

    A unit accumulates its bias and its products, each shifted right by `product_shift`. The total
    is shifted right by the unit's entry in `shifts`. It is then shifted left by `argument_shift`
    and passed through `lookup_table`. Without a table, it is saturated, and multiplied by the Q15
    `negative_slope` if it is negative.

    An integer output represents the value `offsets + step_sizes * integer`.
    """

    bits: int
    weights: np.ndarray
    biases: np.ndarray
    product_shift: int
    shifts: np.ndarray
    argument_shift: int
    activation_name: str
    negative_slope: int
    lookup_table: LookupTable | None
    offsets: np.ndarray
    step_sizes: np.ndarray

    @property
    def min_table_value(self) -> int:
        """The lower bound of the interpolated values. A logistic probability is never 0."""
        return {"logistic": 1, "softmax": 0}.get(self.activation_name, -INT16_MAX)

    def sum_products(self, inputs: np.ndarray) -> np.ndarray:
        """Return the sum of the shifted products, without the bias, for each row and unit."""
        if self.product_shift == 0:
            # float64 represents these sums exactly, and its matrix product is faster.
            return (inputs.astype(float) @ self.weights).astype(np.int64)
        unit_sums = [
            ((inputs * unit_weights) >> self.product_shift).sum(axis=1)
            for unit_weights in self.weights.T
        ]
        return np.column_stack(unit_sums)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        """Compute the integer outputs for rows of integer `inputs`, exactly as the C code does."""
        preactivations = (self.sum_products(inputs) + self.biases) >> self.shifts
        if self.lookup_table is None:
            saturated = preactivations.clip(-INT16_MAX, INT16_MAX)
            return np.where(saturated < 0, (saturated * self.negative_slope) >> Q15_BITS, saturated)
        if self.activation_name != "softmax":
            arguments = preactivations << self.argument_shift
            return self.lookup_table.interpolate(arguments).clip(min=self.min_table_value)
        logits = preactivations.clip(-MAX_LOGIT, MAX_LOGIT)
        differences = logits - logits.max(axis=1, keepdims=True)
        arguments = (differences << self.argument_shift) + TABLE_ARGUMENT_LIMIT - 1
        exponentials = self.lookup_table.interpolate(arguments).clip(min=self.min_table_value)
        probabilities = (exponentials << Q15_BITS) // exponentials.sum(axis=1, keepdims=True)
        return probabilities.clip(1, INT16_MAX)


def apply_activation(activation: Activation, preactivations: np.ndarray) -> np.ndarray:
    """Apply an elementwise activation, which excludes softmax, in float64."""
    single_unit = Network([np.ones((1, 1))], [np.zeros(1)], [activation])
    outputs = single_unit.predict(preactivations.reshape(-1, 1).astype(float), n_jobs=1)
    return outputs.reshape(preactivations.shape)


def quantize_layer(
    weights: np.ndarray,
    activation: Activation,
    inputs: np.ndarray,
    preactivations: np.ndarray,
    training_mask: np.ndarray,
    jacobian_gram: np.ndarray,
    bits: int,
    preferred_steps: np.ndarray | None,
    monotonic_mask: np.ndarray,
    has_quadratic_table: bool,
) -> QuantizedLayer:
    """Fit an integer layer that reproduces the float model's `preactivations` from `inputs`.

    Parameters
    ----------
    weights : the float weights, per quantization step of each input.
    inputs : the integer outputs of the preceding quantized layer or encoding.
    training_mask : the rows on which the weights are fitted. All rows calibrate the ranges.
    jacobian_gram : the Gram matrix of the outputs' Jacobian with respect to `preactivations`.
    preferred_steps : values to which the units' step sizes should be proportional, as nearly as
        possible. It is all zeros for no preference, and None for the output layer.
    monotonic_mask : the inputs that depend on a constrained column. Their weights keep their signs.
    has_quadratic_table : as for `LookupTable.is_quadratic`.
    """
    is_free = ~monotonic_mask[:, None]
    can_be_negative = is_free | (weights < 0)
    can_be_positive = is_free | (weights > 0)
    training_inputs = inputs[training_mask]
    training_targets = preactivations[training_mask]
    covariance = compute_damped_covariance(training_inputs)
    input_mean = training_inputs.mean(axis=0)
    # Refitting the weights partly compensates for the quantization error of earlier layers.
    residuals = training_targets - training_inputs @ weights
    cross_covariance = (training_inputs - input_mean).T @ residuals / len(training_inputs)
    weights = weights + np.linalg.solve(covariance, cross_covariance)
    input_count, unit_count = weights.shape

    activation_name, _ = split_activation(activation)
    negative_slope = _compute_negative_slope(activation)
    lookup_table = None
    offsets = np.zeros(unit_count)
    if negative_slope is None:
        lookup_table, argument_step, result_step = _build_lookup_table(
            activation, preactivations, has_quadratic_table
        )
        preactivation_steps = np.full(unit_count, argument_step)
    else:
        if activation_name == "identity" and preferred_steps is None:
            offsets = (preactivations.max(axis=0) + preactivations.min(axis=0)) / 2
        preactivation_steps = _choose_preactivation_steps(
            preactivations - offsets, activation_name, preferred_steps
        )

    # The weight steps and `product_shift` are chosen so that no input overflows the accumulator.
    max_weight = 2 ** (bits - 1) - 1
    float_biases = training_targets.mean(axis=0) - offsets - input_mean @ weights
    weight_steps = np.maximum.reduce(
        [
            np.abs(weights).max(axis=0, initial=0) / max_weight,
            np.abs(float_biases) / _ACCUMULATOR_BUDGET * 2,
            preactivation_steps / 2**_MAX_OUTPUT_SHIFT,
        ]
    )
    # Each weight gets a margin of two steps, since rounding and compensation may increase it.
    weight_norms = np.abs(weights / weight_steps).sum(axis=0) + 2 * input_count
    max_product_sum = max(weight_norms.max() * _MAX_INPUT_MAGNITUDE, 1)
    product_shift = max(0, int(np.ceil(np.log2(max_product_sum / _ACCUMULATOR_BUDGET))))

    fractional_shifts = np.log2(preactivation_steps / weight_steps) - product_shift
    argument_shift = 0
    if lookup_table is None:
        shifts = np.ceil(fractional_shifts).clip(0).astype(int)
        output_steps = weight_steps * 2.0 ** (shifts + product_shift)
    else:
        # The table fixes the pre-activation step, so the weight step is that over a power of two.
        # Large weights would saturate at that step, so their sums are shifted left instead.
        argument_shift = int(np.clip(-np.floor(fractional_shifts.min()), 0, _MAX_ARGUMENT_SHIFT))
        shifts = np.floor(fractional_shifts + argument_shift).clip(0, _MAX_OUTPUT_SHIFT).astype(int)
        weight_steps = preactivation_steps / 2.0 ** (shifts + product_shift - argument_shift)
        output_steps = np.full(unit_count, result_step)

    scaled_gram = jacobian_gram * np.outer(weight_steps, weight_steps)
    layer = QuantizedLayer(
        bits=bits,
        weights=round_weights(
            weights / weight_steps,
            covariance,
            scaled_gram,
            -max_weight * can_be_negative,
            max_weight * can_be_positive,
        ),
        biases=np.zeros(unit_count, np.int64),
        product_shift=product_shift,
        shifts=shifts,
        argument_shift=argument_shift,
        activation_name=activation_name,
        negative_slope=negative_slope or 0,
        lookup_table=lookup_table,
        offsets=offsets,
        step_sizes=output_steps,
    )
    accumulator_targets = (training_targets - offsets) / (weight_steps * 2**product_shift)
    return replace(layer, biases=_fit_biases(layer, training_inputs, accumulator_targets))


def _compute_negative_slope(activation: Activation) -> int | None:
    """Return the Q15 slope of `activation` below zero, or None if it requires a lookup table."""
    name, parameter = split_activation(activation)
    if name == "identity":
        return Q15_ONE
    if name == "relu":
        return 0
    if name == "leaky_relu" and abs(parameter) <= 1:
        return round(parameter * Q15_ONE)
    return None


def _build_lookup_table(
    activation: Activation, preactivations: np.ndarray, is_quadratic: bool
) -> tuple[LookupTable, float, float]:
    """Return the table of `activation`, and the step sizes of its argument and of its result."""
    name, _ = split_activation(activation)
    if name == "softmax":
        logit_step = _SOFTMAX_LOGIT_RANGE / (2 * TABLE_ARGUMENT_LIMIT)
        exp_table = LookupTable.from_function(
            lambda x: _EXP_TABLE_SCALE * np.exp((x - TABLE_ARGUMENT_LIMIT) * logit_step)
        )
        return exp_table, logit_step, 1 / Q15_ONE

    if name in _SATURATION_ARGUMENTS:
        max_argument = _SATURATION_ARGUMENTS[name]
        result_step = 1 / Q15_ONE
    else:
        max_argument = max(HEADROOM * np.abs(preactivations).max(), 1.0)
        # The grid extends 10% beyond the range, to cover the table's padding entries.
        results = apply_activation(activation, np.linspace(-1.1, 1.1, 99) * max_argument)
        result_step = np.abs(results).max() / INT16_MAX
    argument_step = max_argument / TABLE_ARGUMENT_LIMIT
    table = LookupTable.from_function(
        lambda x: apply_activation(activation, x * argument_step) / result_step, is_quadratic
    )
    return table, argument_step, result_step


def _choose_preactivation_steps(
    preactivations: np.ndarray, activation_name: str, preferred_steps: np.ndarray | None
) -> np.ndarray:
    """Choose for each piecewise-linear unit a step size at which its range fits in 16 bits."""
    magnitudes = np.abs(preactivations).max(axis=0)
    if activation_name == "relu":
        # ReLU discards negative values, so they only set a lower bound on the range.
        magnitudes = np.maximum(preactivations.max(axis=0), magnitudes / 4)
    min_steps = HEADROOM * np.where(magnitudes > 0, magnitudes, 1) / INT16_MAX
    if preferred_steps is None or not preferred_steps.any():
        return min_steps
    target_steps = scale_preferred_steps(preferred_steps, min_steps)
    return np.clip(target_steps, min_steps, min_steps * _MAX_STEP_INCREASE)


def scale_preferred_steps(preferred_steps: np.ndarray, min_steps: np.ndarray) -> np.ndarray:
    """Return the smallest multiple of `preferred_steps` that is at least half of `min_steps`.

    Entries of 0 have no preference, and are ignored.
    """
    has_preference = preferred_steps > 0
    factor = (min_steps[has_preference] / preferred_steps[has_preference]).max()
    return preferred_steps * factor / 2


def _fit_biases(
    layer: QuantizedLayer, inputs: np.ndarray, accumulator_targets: np.ndarray
) -> np.ndarray:
    """Return the integer biases at which the accumulators equal their targets on average."""
    mean_residuals = (accumulator_targets - layer.sum_products(inputs)).mean(axis=0)
    # This offset makes the truncating right shift round to the nearest integer.
    rounding_offsets = (2**layer.shifts - 1) / 2
    weight_norms = np.abs(layer.weights).sum(axis=0)
    max_product_sums = (weight_norms * _MAX_INPUT_MAGNITUDE) >> layer.product_shift
    max_biases = _INT32_MAX - max_product_sums - len(layer.weights)
    return np.rint(mean_residuals + rounding_offsets).clip(-max_biases, max_biases).astype(np.int64)
