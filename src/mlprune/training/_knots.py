"""Initialization of the piecewise-linear functions that a network learns for its numeric inputs."""

import numpy as np

# Fewer rows in a segment cannot reveal a change of slope.
_MIN_ROWS_PER_SEGMENT = 20
_INITIAL_AMPLITUDE = 0.5
_SIGMOID_SLOPE = 4
_CENTER_SPACING = 0.382  # The golden section spreads any number of centers evenly.
_MIN_KNOT_COUNT = 3  # With two distinct values, every function of an input is linear.


def compute_knot_positions(
    inputs: np.ndarray, numeric_mask: np.ndarray, max_segment_count: int
) -> np.ndarray:
    """Return quantiles of each input in `numeric_mask`, as a row of `Network.knot_positions`."""
    segment_count = min(max_segment_count, len(inputs) // _MIN_ROWS_PER_SEGMENT)
    positions = np.full((len(numeric_mask), segment_count + 1), np.nan)
    if segment_count + 1 < _MIN_KNOT_COUNT:
        return positions
    for input_index in np.flatnonzero(numeric_mask):
        knots, value_counts = np.unique(inputs[:, input_index], return_counts=True)
        if len(knots) > segment_count + 1:
            # Without a cap, a very frequent value, such as 0, would take up most of the quantiles.
            capped_counts = np.minimum(value_counts, len(inputs) / segment_count)
            ranks = np.linspace(0, capped_counts.sum(), segment_count + 1)[:-1]
            knot_indices = np.searchsorted(np.cumsum(capped_counts), ranks)
            knots = np.unique([*knots[knot_indices], knots[-1]])
        if len(knots) >= _MIN_KNOT_COUNT:
            positions[input_index, : len(knots)] = knots
    return positions


def repeat_inputs(
    input_indices: np.ndarray, positions: np.ndarray, function_count: int
) -> np.ndarray:
    """Return `input_indices` with one more copy of an input for each of its functions."""
    knot_counts = np.count_nonzero(~np.isnan(positions[input_indices]), axis=1)
    # The functions and the input itself cannot span more dimensions than there are segments.
    return np.repeat(input_indices, np.clip(knot_counts - 1, 1, function_count + 1))


def create_initial_knots(
    input_indices: np.ndarray, positions: np.ndarray, monotonic_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the knot positions and values of a new network, from the result of `repeat_inputs`.

    The first copy of an input stays linear, so that the network can extrapolate. The others start
    as cosines of increasing frequency in the input's quantile, which are nearly uncorrelated. For
    an input in `monotonic_mask`, they start as sigmoids at different quantiles.
    """
    frequencies = np.arange(len(input_indices)) - np.searchsorted(input_indices, input_indices)
    knot_positions = np.where(frequencies[:, None] > 0, positions[input_indices], np.nan)
    is_knot = ~np.isnan(knot_positions)
    segment_counts = np.maximum(1, is_knot.sum(axis=1, keepdims=True) - 1)
    quantiles = np.arange(positions.shape[1]) / segment_counts
    cosines = np.cos(np.pi * frequencies[:, None] * quantiles)
    centers = (frequencies[:, None] * _CENTER_SPACING) % 1
    sigmoids = np.tanh(_SIGMOID_SLOPE * (quantiles - centers))
    values = _INITIAL_AMPLITUDE * np.where(monotonic_mask[:, None], sigmoids, cosines)
    return knot_positions, np.where(is_knot, values, np.nan)
