"""The sizes of a network and of its training run, which grow while the validation error falls."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mlprune.network import Network

# A run of the base length lasts ten epochs. It is longer for a small table that is not wide, and
# shorter for a large one.
_MIN_SAMPLE_COUNT = 60_000
_EPOCH_COUNT = 10
_MAX_EPOCH_COUNT = 200
_MAX_SMALL_TABLE_CELLS = 15_000_000
_MIN_WIDE_SAMPLE_COUNT = 6000
_LARGE_TABLE_EPOCH_COUNT = 3
_LARGE_TABLE_EXTRA_SAMPLES = 200_000

# The batch size and the number of steps both grow with the square root of a run's length.
_BATCH_SIZE_FACTOR = 0.6
_BATCH_SIZE_RANGE = (32, 4096)
_MIN_STEPS_PER_EPOCH = 3
# The time of a Muon step grows with the cube of a layer's width, so wide layers need large batches.
_BATCH_ROWS_PER_UNIT = 3.5
_WEIGHTS_PER_BATCH_ROW = 32

# The hidden widths of each capacity, and its length as a multiple of the base length.
_CAPACITY_LEVELS = (((64, 32), 1), ((96, 48), 2), ((128, 128, 64), 3), ((256, 256, 128), 4))
# The runs of one capacity may together take as long as this many epochs of the largest network, or
# this many products of a weight and a sample each.
_MAX_LARGEST_NETWORK_EPOCHS = 7.5
_ALWAYS_AFFORDABLE_WORK = 1.4e9
# A larger network must lower the error by this fraction, since it costs several times as much.
MIN_CAPACITY_GAIN = 0.005


@dataclass(frozen=True)
class Capacity:
    """The hidden widths of a network, and its training length over `choose_sample_count`."""

    widths: tuple[int, ...]
    length_factor: float


def choose_sample_count(row_count: int, input_count: int = 0) -> int:
    """Choose how many samples a run of the base length visits, counting repeated rows."""
    affordable_count = max(_MIN_WIDE_SAMPLE_COUNT, _MAX_SMALL_TABLE_CELLS // max(1, input_count))
    small_table_count = min(_MIN_SAMPLE_COUNT, _MAX_EPOCH_COUNT * row_count, affordable_count)
    large_table_count = _LARGE_TABLE_EPOCH_COUNT * row_count + _LARGE_TABLE_EXTRA_SAMPLES
    return max(small_table_count, min(_EPOCH_COUNT * row_count, large_table_count))


def _compute_min_batch_size(width: int) -> float:
    """Compute the batch size that amortizes a Muon step on a square matrix of this `width`."""
    return max(_BATCH_ROWS_PER_UNIT * width, width**2 / _WEIGHTS_PER_BATCH_ROW)


def choose_run_batch_size(network: Network, sample_count: float, row_count: int) -> int:
    """Choose the batch size of a run that visits `sample_count` samples of `row_count` rows."""
    width = max(min(weights.shape) for weights in network.weights)
    batch_size = max(_BATCH_SIZE_FACTOR * math.sqrt(sample_count), _compute_min_batch_size(width))
    batch_size = min(batch_size, row_count / _MIN_STEPS_PER_EPOCH)
    power_of_two = 2 ** round(math.log2(np.clip(batch_size, *_BATCH_SIZE_RANGE)))
    # A much shorter last batch would take a full step on a noisy gradient.
    return math.ceil(row_count / math.ceil(row_count / power_of_two))


def list_capacities(
    row_count: int, input_count: int, output_count: int, run_count: int = 1
) -> list[Capacity]:
    """List the capacities that are affordable for `run_count` runs each, smallest first."""

    def count_weights(widths: tuple[int, ...]) -> int:
        layer_shapes = pairwise((input_count, *widths, output_count))
        return sum(fan_in * fan_out for fan_in, fan_out in layer_shapes)

    largest_widths, _ = _CAPACITY_LEVELS[-1]
    total_work = _MAX_LARGEST_NETWORK_EPOCHS * row_count * count_weights(largest_widths)
    max_work = max(_ALWAYS_AFFORDABLE_WORK, total_work / run_count)
    capacities = [Capacity(*_CAPACITY_LEVELS[0])]
    for widths, length_factor in _CAPACITY_LEVELS[1:]:
        # The batches of a tiny table are too small to amortize the steps of a wide network.
        width = max(map(min, pairwise((input_count, *widths))))
        step_overhead = max(1, _compute_min_batch_size(width) * _MIN_STEPS_PER_EPOCH / row_count)
        sample_count = choose_sample_count(row_count, input_count)
        affordable_factor = max_work / (count_weights(widths) * sample_count * step_overhead)
        if affordable_factor >= 1:
            capacities.append(Capacity(widths, min(length_factor, affordable_factor)))
    return capacities


def grow_capacity[Result](
    result: Result,
    capacities: Iterable[Capacity],
    train: Callable[[Capacity], Result],
    is_improvement: Callable[[Result, Result], bool],
) -> Result:
    """Train each capacity in turn until `is_improvement(larger, result)` fails. Return the best."""
    for capacity in capacities:
        larger_result = train(capacity)
        if not is_improvement(larger_result, result):
            break
        result = larger_result
    return result
