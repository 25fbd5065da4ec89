"""Means, standard deviations and ranges that can be merged across sets of rows.

The kernels return four accumulators for each quantity, along the last axis. The first two are the
mean and the sum of squared deviations. For node values, the others are the negated minimum and the
maximum. For derivatives, they are the sum and the maximum of the absolute values.
"""

from dataclasses import dataclass

import numpy as np

from mlprune import _kernels
from mlprune._utils import check_choice
from mlprune.network import Network


def merge_means(first: np.ndarray, second: np.ndarray, second_fraction: float) -> np.ndarray:
    """Merge the means of two sets of rows; the second set is `second_fraction` of all rows."""
    return first + (second - first) * second_fraction


def merge_rms(first: np.ndarray, second: np.ndarray, second_fraction: float) -> np.ndarray:
    """Merge the root mean squares of two sets of rows, weighted as in `merge_means`."""
    return np.hypot(first * np.sqrt(1 - second_fraction), second * np.sqrt(second_fraction))


def merge_std(
    first: np.ndarray, second: np.ndarray, mean_difference: np.ndarray, second_fraction: float
) -> np.ndarray:
    """Merge the standard deviations of two sets of rows whose means differ by `mean_difference`."""
    within_std = merge_rms(first, second, second_fraction)
    between_std = mean_difference * np.sqrt(second_fraction * (1 - second_fraction))
    return np.hypot(within_std, between_std)


def invert_positive(values: np.ndarray) -> np.ndarray:
    """Return the reciprocal of each positive value, and 0 for the other values."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def compute_mean_and_std(accumulators: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the means and standard deviations from a kernel's accumulators."""
    if not np.isfinite(accumulators).all():
        raise ValueError(
            "The network's values overflow on the rows of X. Check that X is scaled as the "
            "network expects."
        )
    variance = np.maximum(accumulators[..., 1], 0) / row_count
    return accumulators[..., 0], np.sqrt(variance)


@dataclass(frozen=True, eq=False)
class SummaryStatistics:
    """The mean, standard deviation, minimum and maximum of each column, on its original scale."""

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray

    @classmethod
    def from_accumulators(
        cls,
        accumulators: np.ndarray,
        row_count: int,
        offset: np.ndarray | None,
        scale: np.ndarray | None,
    ) -> SummaryStatistics:
        """Convert the accumulators of scaled node values, undoing `offset` and `scale`."""
        mean, std = compute_mean_and_std(accumulators, row_count)
        shift = 0.0 if offset is None else offset
        factor = 1.0 if scale is None else scale
        # A negative scale swaps the two bounds.
        first_bound = -accumulators[:, 2] * factor + shift
        second_bound = accumulators[:, 3] * factor + shift
        return cls(
            mean=mean * factor + shift,
            std=std * abs(factor),
            min=np.minimum(first_bound, second_bound),
            max=np.maximum(first_bound, second_bound),
        )

    def merge(self, other: SummaryStatistics, other_fraction: float) -> SummaryStatistics:
        """Return the statistics of both sets of rows; `other` is `other_fraction` of them."""
        return SummaryStatistics(
            mean=merge_means(self.mean, other.mean, other_fraction),
            std=merge_std(self.std, other.std, self.mean - other.mean, other_fraction),
            min=np.minimum(self.min, other.min),
            max=np.maximum(self.max, other.max),
        )

    def compute_scale(self, scale: str | None) -> np.ndarray:
        """Return each column's `std` or `range`, or ones if `scale` is None."""
        check_choice("scale", scale, ("std", "range", None))
        if scale is None:
            return np.ones_like(self.std)
        if scale == "std":
            return self.std
        return self.max - self.min

    def compute_inverse_scale(self, scale: str | None) -> np.ndarray:
        """Return the reciprocal of `compute_scale`, with 0 for a constant column."""
        return invert_positive(self.compute_scale(scale))


def summarize_columns(matrix: np.ndarray, n_jobs: int | None) -> SummaryStatistics:
    """Compute the statistics of each column of a finite `matrix`."""
    thread_count = _kernels.resolve_thread_count(n_jobs)
    return SummaryStatistics(*_kernels.summarize_columns(matrix, thread_count))


def summarize_nodes_and_outputs(
    network: Network, layer: int, accumulators: np.ndarray, inputs: np.ndarray, n_jobs: int | None
) -> tuple[SummaryStatistics, SummaryStatistics]:
    """Convert a kernel's value accumulators to statistics of `layer`'s nodes and of the outputs.

    For layer 0, the statistics are those of the unscaled `inputs` on which the kernel ran.
    """
    row_count = len(inputs)
    node_count = network.layer_sizes[layer]
    if layer == 0 and network.input_functions:
        # The accumulators hold the interpolated values, which do not determine the inputs.
        node_statistics = summarize_columns(inputs, n_jobs)
    else:
        node_offset = network.input_offset if layer == 0 else None
        node_scale = network.input_scale if layer == 0 else None
        node_statistics = SummaryStatistics.from_accumulators(
            accumulators[:node_count], row_count, node_offset, node_scale
        )
    output_statistics = SummaryStatistics.from_accumulators(
        accumulators[node_count:], row_count, network.output_offset, network.output_scale
    )
    return node_statistics, output_statistics
