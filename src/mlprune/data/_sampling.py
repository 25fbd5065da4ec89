"""Row sampling.

The uniform sample is a reservoir sample: each row draws a random key, and the rows with the lowest
keys are kept. The keys come from one random stream, so the sample is independent of the chunking.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlprune.data._arrays import TableLike
from mlprune.data._chunks import Chunk, concatenate_rows, take_rows

type Seed = int | np.random.SeedSequence | np.random.Generator | None

_KEY_BATCH_SIZE = 2**20
# The reservoir is trimmed when it exceeds this multiple of the sample size.
_RESERVOIR_GROWTH_FACTOR = 1.5
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True, eq=False)
class RowSample:
    """A sample holds the rows at the ascending `row_indices`, out of `total_row_count` rows."""

    X: TableLike
    y: TableLike
    row_indices: np.ndarray
    total_row_count: int


class _ReservoirPart(NamedTuple):
    """A part holds the rows of one chunk that are still in the reservoir, and their keys."""

    keys: np.ndarray
    row_indices: np.ndarray
    X: TableLike
    y: TableLike


def sample_chunks(chunks: Iterable[Chunk], max_rows: int, seed: Seed) -> RowSample:
    """Draw a uniform sample of at most `max_rows` rows in one pass.

    At most about twice `max_rows` rows are retained between chunks.
    """
    rng = np.random.default_rng(seed)
    reservoir: list[_ReservoirPart] = []
    reservoir_row_count = 0
    total_row_count = 0
    key_threshold = 1.0
    for chunk in chunks:
        keys = rng.random(len(chunk.table))
        row_offsets = np.flatnonzero(keys < key_threshold)
        row_offsets = row_offsets[_select_lowest_keys(keys[row_offsets], max_rows)]
        if len(row_offsets):
            reservoir.append(
                _ReservoirPart(
                    keys=keys[row_offsets],
                    row_indices=total_row_count + row_offsets,
                    X=take_rows(chunk.table, row_offsets),
                    y=take_rows(chunk.y, row_offsets),
                )
            )
        total_row_count += len(keys)
        reservoir_row_count += len(row_offsets)
        if reservoir_row_count > _RESERVOIR_GROWTH_FACTOR * max_rows:
            key_threshold = _trim_reservoir(reservoir, max_rows)
            reservoir_row_count = max_rows
    _trim_reservoir(reservoir, max_rows)
    return RowSample(
        X=concatenate_rows([part.X for part in reservoir]),
        y=concatenate_rows([part.y for part in reservoir]),
        row_indices=np.concatenate([part.row_indices for part in reservoir]),
        total_row_count=total_row_count,
    )


def sample_row_indices(row_count: int, max_rows: int, seed: Seed) -> np.ndarray:
    """Return the indices that `sample_chunks` would select out of `row_count` rows."""
    batch_sizes = np.diff([*range(0, row_count, _KEY_BATCH_SIZE), row_count])
    placeholder_chunks = (Chunk(table=np.empty((size, 0))) for size in batch_sizes)
    return sample_chunks(placeholder_chunks, max_rows, seed).row_indices


def take_spaced_rows(matrix: np.ndarray, max_row_count: int) -> np.ndarray:
    """Return at most `max_row_count` rows, spaced deterministically over all of `matrix`."""
    if len(matrix) <= max_row_count:
        return matrix
    # Unlike a fixed stride, a golden-ratio sequence does not alias with a period in the data.
    fractions = np.arange(max_row_count) * _INVERSE_GOLDEN_RATIO % 1
    row_indices = (fractions * len(matrix)).astype(int)
    return matrix[np.sort(row_indices)]


def sample_by_weight(row_count: int, weights: np.ndarray | None, sample_size: int) -> np.ndarray:
    """Return at most `sample_size` sorted row indices, which recur in proportion to any weights."""
    if weights is None:
        return take_spaced_rows(np.arange(row_count), sample_size)
    fractions = (np.arange(sample_size) + 0.5) * _INVERSE_GOLDEN_RATIO % 1
    cumulative_weights = np.cumsum(weights, dtype=np.float64)
    return np.searchsorted(cumulative_weights, np.sort(fractions) * cumulative_weights[-1])


def _select_lowest_keys(keys: np.ndarray, max_count: int) -> np.ndarray:
    """Return a boolean mask of the `max_count` lowest keys."""
    if len(keys) <= max_count:
        return np.ones(len(keys), bool)
    is_selected = np.zeros(len(keys), bool)
    is_selected[np.argpartition(keys, max_count)[:max_count]] = True
    return is_selected


def _trim_reservoir(reservoir: list[_ReservoirPart], max_rows: int) -> float:
    """Keep the `max_rows` rows with the lowest keys, in place, and return the highest kept key."""
    keys = np.concatenate([part.keys for part in reservoir])
    is_kept = _select_lowest_keys(keys, max_rows)
    part_ends = np.cumsum([len(part.keys) for part in reservoir])
    for part_index, part_mask in enumerate(np.split(is_kept, part_ends[:-1])):
        if not part_mask.all():
            kept_fields = [take_rows(field, part_mask) for field in reservoir[part_index]]
            reservoir[part_index] = _ReservoirPart._make(kept_fields)
    reservoir[:] = [part for part in reservoir if len(part.keys)]
    return float(keys[is_kept].max())
