"""The piecewise-linear functions of a network's inputs, and the validation of their knots."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# A sample is at a knot if their distance is below this fraction of the shorter adjacent segment.
# Knots are placed at values of the data, but scaling and float32 rounding displace them.
_KNOT_TOLERANCE = 1e-5
# From this many samples, comparing all with each boundary is faster than a binary search.
_MIN_SAMPLES_TO_COUNT = 4096


@dataclass(frozen=True, eq=False)
class PiecewiseFunction:
    """A piecewise-linear function of one unscaled input, which is constant beyond its knots."""

    positions: np.ndarray
    values: np.ndarray

    @classmethod
    def from_scaled_knots(
        cls, positions: np.ndarray, values: np.ndarray, offset: float, scale: float
    ) -> PiecewiseFunction:
        """Create the function whose knots apply to `(input - offset) / scale`."""
        stride = 1 if scale > 0 else -1
        return cls(positions=positions[::stride] * scale + offset, values=values[::stride])

    def evaluate(self, samples: np.ndarray | float) -> np.ndarray:
        """Compute the function at `samples`."""
        return np.interp(samples, self.positions, self.values)

    def differentiate(
        self, samples: np.ndarray, low: float = -np.inf, high: float = np.inf
    ) -> np.ndarray:
        """Compute the slope at `samples`.

        At a knot the two sides are averaged. At `low` or `high`, only the inner side counts.
        """
        boundaries, interval_slopes = self._intervals
        slopes = interval_slopes.copy()
        low_index, high_index = boundaries.searchsorted([low, high])
        if low_index % 2 == 1:
            slopes[low_index] = interval_slopes[low_index + 1]
        if high_index % 2 == 1:
            slopes[high_index] = interval_slopes[high_index - 1]
        return slopes.take(_find_intervals(boundaries, samples))

    @cached_property
    def _intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """The boundaries and the slopes of the intervals. Each odd interval surrounds a knot."""
        widths = np.diff(self.positions)
        min_widths = np.minimum(np.append(np.inf, widths), np.append(widths, np.inf))
        boundaries = self.positions[:, None] + np.outer(min_widths, [-1, 1]) * _KNOT_TOLERANCE
        slopes = np.zeros(boundaries.size + 1)
        slopes[2:-1:2] = np.diff(self.values) / widths
        slopes[1::2] = (slopes[:-1:2] + slopes[2::2]) / 2
        return boundaries.ravel(), slopes


def _find_intervals(boundaries: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the number of sorted `boundaries` that lie below each of `samples`."""
    if len(samples) < _MIN_SAMPLES_TO_COUNT or len(boundaries) > np.iinfo(np.uint8).max:
        return boundaries.searchsorted(samples)
    samples = np.ascontiguousarray(samples, np.float64)
    counts = np.zeros(len(samples), np.uint8)
    for boundary in boundaries:
        counts += (samples > boundary).view(np.uint8)
    return counts


def validate_knots(
    positions: Any, values: Any, input_count: int
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """Return the knots as read-only arrays without unused columns, or None if there are none."""
    if positions is None and values is None:
        return None, None
    shape = np.shape(positions)
    if len(shape) != 2 or shape[0] != input_count or np.shape(values) != shape:
        raise ValueError(
            f"knot_positions and knot_values must both have shape ({input_count}, n); "
            f"got {shape} and {np.shape(values)}."
        )
    knots = np.array([positions, values])
    if knots.dtype.kind not in "fiub":
        raise ValueError(
            f"knot_positions and knot_values must contain real numbers, not {knots.dtype}."
        )
    knots = knots.astype(np.float64)
    knot_counts = np.count_nonzero(np.isfinite(knots[0]), axis=1)
    is_knot = np.arange(shape[1]) < knot_counts[:, None]
    is_valid = np.where(is_knot, np.isfinite(knots), np.isnan(knots)).all(axis=(0, 2))
    is_valid &= (knot_counts != 1) & ~(knots[0, :, 1:] <= knots[0, :, :-1]).any(axis=1)
    if not is_valid.all():
        raise ValueError(
            f"Row {is_valid.argmin()} of knot_positions must hold no numbers or at least two "
            "increasing ones, followed by NaN, and knot_values must hold a number for each."
        )
    if not knot_counts.any():
        return None, None
    knots = np.where(is_knot, knots, np.nan)[:, :, : knot_counts.max()].copy()
    knots.flags.writeable = False
    return knots[0], knots[1]
