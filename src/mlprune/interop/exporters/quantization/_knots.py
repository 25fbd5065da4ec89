"""Quantization of the inputs' piecewise-linear functions, and a bit-exact model of their C code."""

import numpy as np

from mlprune.interop.common import InputFunction
from mlprune.interop.exporters.quantization._fixed_point import (
    INT16_MAX,
    Q15_BITS,
    Q15_ONE,
    choose_table_step,
    saturate_to_int16,
)

# A column's minimum and maximum lie halfway between two integers, and may be rounded either way.
# This fraction of a step moves an outer knot to the inner integer, so both give its exact value.
_OUTER_KNOT_MARGIN = 0.01


def quantize_function(
    function: InputFunction, input_origin: float, input_step: float, target_step: float
) -> tuple[InputFunction, float]:
    """Return `function` with int16 knots, and the step size of its values.

    An integer argument represents the scaled input `input_origin + input_step * integer`. The
    values are centered, and their step size is as close to `target_step` as possible.
    """
    positions = (function.positions - input_origin) / input_step
    values = function.values
    if input_step < 0:
        positions = positions[::-1]
        values = values[::-1]
    clipped_positions = positions.clip(-INT16_MAX, INT16_MAX)
    values = np.interp(clipped_positions, positions, values)
    values -= (values.min() + values.max()) / 2
    step = choose_table_step(values, target_step)

    # A knot keeps its value and is rounded as its column is, since many rows may equal a quantile.
    clipped_positions[0] += _OUTER_KNOT_MARGIN
    clipped_positions[-1] -= _OUTER_KNOT_MARGIN
    quantized_function = function._replace(
        positions=np.sort(saturate_to_int16(clipped_positions)).astype(np.int16),
        values=saturate_to_int16(values / step).astype(np.int16),
    )
    return quantized_function, step


def refit_knot_values(function: InputFunction, x: np.ndarray, targets: np.ndarray) -> InputFunction:
    """Adjust the values of a quantized `function` to fit `targets` at `x`, apart from a constant.

    This matters in a skewed column, where one integer can span several knots.
    """
    residuals = targets - interpolate_integers(function, x)
    residuals -= np.median(residuals)
    left, fractions = _locate_segments(function, x)
    row_indices = np.arange(len(x))
    basis = np.zeros((len(x), len(function.values)))
    basis[row_indices, left] = 1 - fractions / Q15_ONE
    basis[row_indices, left + 1] = fractions / Q15_ONE
    # The ridge keeps the value of a knot that few rows are near.
    gram = basis.T @ basis + np.eye(len(function.values))
    values = function.values + np.linalg.solve(gram, basis.T @ residuals)
    return function._replace(values=saturate_to_int16(values).astype(np.int16))


def interpolate_integers(function: InputFunction, x: np.ndarray) -> np.ndarray:
    """Evaluate a quantized `function` at the integers `x`, with the arithmetic of the C code."""
    values = function.values.astype(np.int64)
    left, fractions = _locate_segments(function, x)
    return values[left] + ((np.diff(values)[left] * fractions + Q15_ONE // 2) >> Q15_BITS)


def _locate_segments(function: InputFunction, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the left knot of the segment of each of `x`, and the Q15 fraction of it below `x`."""
    positions = function.positions.astype(np.int64)
    left = np.searchsorted(positions[1:-1], x)
    widths = np.maximum(np.diff(positions), 1)
    fractions = ((x - positions[left]) << Q15_BITS) // widths[left]
    return left, fractions.clip(0, Q15_ONE)
