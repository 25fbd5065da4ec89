"""The 16-bit number formats that the quantized inputs, knots and layers share."""

import numpy as np

INT16_MAX = 32767
MISSING_SENTINEL = -32768
HEADROOM = 2  # the representable range, as a multiple of the calibration range
# Slopes, fractions and probabilities are in the Q15 fixed-point format.
Q15_BITS = 15
Q15_ONE = 2**Q15_BITS
_MIN_TABLE_STEP_COUNT = 256  # between 0 and the largest value of a table


def saturate_to_int16(values: np.ndarray) -> np.ndarray:
    """Round and clip `values` to ±`INT16_MAX`, as int64. NaN becomes `MISSING_SENTINEL`."""
    saturated = np.clip(np.rint(values), -INT16_MAX, INT16_MAX)
    return np.nan_to_num(saturated, nan=MISSING_SENTINEL).astype(np.int64)


def choose_table_step(values: np.ndarray, target_step: float) -> float:
    """Choose the step size nearest to `target_step` that resolves `values` in 16 bits."""
    max_magnitude = float(np.abs(values).max())
    if max_magnitude == 0:
        # Any step represents zeros. A small one does not coarsen the other inputs or the weights.
        return target_step or 1 / INT16_MAX
    step = max(target_step, max_magnitude / INT16_MAX)
    return min(step, max_magnitude / _MIN_TABLE_STEP_COUNT)
