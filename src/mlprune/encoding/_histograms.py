"""The distributions of a model's columns and predictions on its training rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_QUANTILES = np.array([0.05, *np.linspace(0.1, 0.9, 9), 0.95])
_MAX_LEVEL_COUNT = 20


@dataclass(frozen=True)
class Histogram:
    """The number of rows in each bin of one variable. The last bin has the missing values.

    Attributes
    ----------
    edges : the boundaries between the bins of a number, or None for a categorical variable.
    level_indices : the levels that have a bin each. The next two bins have the other known levels,
        and the unknown levels.
    """

    counts: tuple[int, ...]
    edges: tuple[float, ...] | None = None
    level_indices: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        bin_count = len(self.level_indices) + 3 if self.edges is None else len(self.edges) + 2
        if len(self.counts) != bin_count:
            raise ValueError(f"counts has {len(self.counts)} entries for {bin_count} bins.")

    @classmethod
    def from_numbers(cls, values: np.ndarray) -> Self:
        """Create bins of about equal counts. NaN is a missing value."""
        observed = np.sort(values[~np.isnan(values)]).astype(np.float64)
        # An edge lies midway between two values, so that rounding moves no tie across it.
        ranks = 1 + np.flatnonzero(observed[1:] > observed[:-1])
        if len(ranks):
            midpoints = (ranks[1:] + ranks[:-1]) / 2
            ranks = np.unique(ranks[np.searchsorted(midpoints, _QUANTILES * len(observed))])
        counts = np.diff([0, *ranks, len(observed), len(values)])
        edges = observed[ranks - 1] / 2 + observed[ranks] / 2
        return cls(counts=tuple(counts.tolist()), edges=tuple(edges.tolist()))

    @classmethod
    def from_levels(cls, level_indices: np.ndarray, level_count: int) -> Self:
        """Create a bin for each frequent level. `level_indices` are as in `LevelLookup`."""
        level_counts = np.bincount(level_indices, minlength=level_count)[:level_count]
        frequent_levels = np.argsort(-level_counts, kind="stable")[:_MAX_LEVEL_COUNT].tolist()
        counts = _count_levels(level_indices, level_count, frequent_levels)
        return cls(counts=tuple(counts.tolist()), level_indices=tuple(frequent_levels))

    def count_values(self, values: np.ndarray, level_count: int) -> np.ndarray:
        """Count other numbers, or other indices of `level_count` levels, in the same bins."""
        if self.edges is None:
            return _count_levels(values, level_count, list(self.level_indices))
        values = np.ascontiguousarray(values, np.float64)
        cumulative_counts = [np.count_nonzero(values <= edge) for edge in (*self.edges, np.inf)]
        return np.diff([0, *cumulative_counts, len(values)])


@dataclass(frozen=True)
class TrainingDistributions:
    """The histograms of the used columns that are not dates, by name, and of the predictions."""

    columns: dict[str, Histogram]
    predictions: tuple[Histogram, ...]


def _count_levels(values: np.ndarray, level_count: int, binned_levels: list[int]) -> np.ndarray:
    counts = np.bincount(values, minlength=level_count + 2)
    binned_counts = counts[binned_levels]
    other_count = counts[:level_count].sum() - binned_counts.sum()
    return np.array([*binned_counts, other_count, *counts[level_count:]])
