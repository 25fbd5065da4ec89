"""Augmented samples: training rows in which some columns have the values of a similar row."""

from dataclasses import dataclass, replace

import numpy as np

from mlprune._utils import ThreadPool
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._problem import GroupIndices
from mlprune.training import TrainingArrays


@dataclass(frozen=True)
class AugmentationConfig:
    """The numbers that steer the augmentation, which resembles MUNGE (Bucilă et al., 2006)."""

    swapped_fraction: float = 0.2  # of the cells
    neighbor_fraction: float = 0.9  # of the donor rows; the others are random
    # With this few rows, neighbors leave much unexplored, so half of the cells come from any row.
    sparse_row_count: int = 60
    # Each row has this many neighbors, each the nearest of a pool of this size.
    neighbor_count: int = 4
    pool_size: int = 256
    rows_per_block: int = 2048


AUGMENTATION = AugmentationConfig()


def augment_rows(validator: CrossValidator, groups: GroupIndices, count: int) -> TrainingArrays:
    """Return `count` rows: the training rows of the folds, followed by augmented copies.

    Only the inputs of `groups` are swapped. The targets are those of the unchanged rows.
    """
    problem = validator.problem
    rng = problem.create_rng("augmentation")
    training_rows = np.unique(np.concatenate([rows for rows, _ in problem.splits]))
    all_inputs = np.arange(problem.arrays.inputs.shape[1])
    real = problem.arrays.take_subset(rng.permutation(training_rows)[:count], all_inputs)
    augmented = real.take_rows(np.arange(count) % len(real))

    group_inputs = real.inputs[:, problem.features.get_inputs(groups)]
    donors, swap_mask = draw_cell_swaps(
        group_inputs, len(groups), count, rng, validator.thread_pool
    )
    for group, is_swapped in zip(groups, swap_mask, strict=True):
        input_indices = problem.features.group_inputs[group]
        donor_cells = real.inputs[np.ix_(donors[is_swapped], input_indices)]
        augmented.inputs[np.ix_(is_swapped, input_indices)] = donor_cells

    if augmented.weights is None:
        return augmented
    # A teacher also labels the targets that were missing.
    row_weights = augmented.weights.max(axis=1, keepdims=True)
    return replace(augmented, weights=row_weights.repeat(augmented.targets.shape[1], axis=1))


def draw_cell_swaps(
    inputs: np.ndarray,
    group_count: int,
    sample_count: int,
    rng: np.random.Generator,
    thread_pool: ThreadPool,
    config: AugmentationConfig = AUGMENTATION,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's donor row, and a mask of the swapped cells, as (group, sample).

    Sample `i` is a copy of row `i` modulo the row count of the shuffled `inputs`. The first copy of
    each row is unchanged.
    """
    row_count = len(inputs)
    sparsity = min(1, config.sparse_row_count / row_count)
    changed_rows = np.arange(row_count, sample_count)
    neighbors = _find_neighbors(thread_pool, inputs, min(row_count, len(changed_rows)), config)
    neighbor_columns = rng.integers(config.neighbor_count, size=len(changed_rows))
    neighbor_probability = min(config.neighbor_fraction, 1 - sparsity)
    donors = np.arange(sample_count)
    donors[row_count:] = np.where(
        rng.random(len(changed_rows)) < neighbor_probability,
        neighbors[changed_rows % row_count, neighbor_columns],
        rng.integers(row_count, size=len(changed_rows)),
    )
    swap_probability = max(config.swapped_fraction, sparsity / 2)
    swap_mask = np.zeros((group_count, sample_count), bool)
    for is_swapped in swap_mask:
        is_swapped[row_count:] = rng.random(len(changed_rows)) < swap_probability
    return donors, swap_mask


def _find_neighbors(
    thread_pool: ThreadPool, inputs: np.ndarray, row_count: int, config: AugmentationConfig
) -> np.ndarray:
    """Find approximate nearest neighbors for the first `row_count` of the shuffled `inputs`."""
    neighbor_count = config.neighbor_count
    pool_size = int(np.clip(len(inputs) // neighbor_count, 1, config.pool_size))
    pool_rows = np.resize(np.arange(len(inputs)), neighbor_count * pool_size)
    pool = inputs[pool_rows]
    squared_norms = (pool**2).sum(axis=1)

    def search_block(start: int) -> np.ndarray:
        rows = np.arange(start, min(row_count, start + config.rows_per_block))
        distances = squared_norms - 2 * inputs[rows] @ pool.T
        distances[rows[:, None] == pool_rows] = np.inf
        nearest = distances.reshape(len(rows), neighbor_count, pool_size).argmin(axis=2)
        return pool_rows[nearest + pool_size * np.arange(neighbor_count)]

    block_starts = range(0, row_count + 1, config.rows_per_block)
    return np.vstack(thread_pool.map(search_block, block_starts))
