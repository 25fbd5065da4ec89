"""Detection of targets that are data-entry errors or missing-value codes."""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtrc

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.preparation._dataset import PreparedDataset

# An outlying target is separated from the others by this multiple of their range.
_MIN_GAP_RATIO = 10
# The largest fraction of the rows that can be outliers, on each side.
_MAX_OUTLIER_FRACTION = 0.01
# A tail with more distinct values than this is a part of the target's distribution.
_MAX_DISTINCT_OUTLIER_COUNT = 10
_MIN_INLIER_COUNT = 20
# An input explains a tail if it has this correlation with the tail's indicator, or if the
# Bonferroni-adjusted p-value of their association is below this level.
_MIN_EXPLAINING_CORRELATION = 0.5
_SIGNIFICANCE_LEVEL = 0.02


def find_target_outliers(dataset: PreparedDataset, is_pretrained: bool) -> np.ndarray:
    """Return the indices of the rows whose target is extreme, isolated and unexplained.

    If `is_pretrained`, the predictions of the dataset's model can explain a target too.
    """
    outlier_mask = np.zeros(len(dataset.encoded_targets), bool)
    for values in dataset.encoded_targets.T:
        for tail_mask in (_find_isolated_tail(values), _find_isolated_tail(-values)):
            if tail_mask.any() and not _is_tail_explained(tail_mask, dataset, is_pretrained):
                outlier_mask |= tail_mask
    return np.flatnonzero(outlier_mask)


def diagnose_target_outliers(dataset: PreparedDataset, outlier_indices: np.ndarray) -> Diagnostic:
    """Report the most extreme target of each row in `outlier_indices`."""
    output_indices = np.argmax(np.abs(dataset.arrays.targets[outlier_indices]), axis=1)
    targets = dataset.model.targets.decode(dataset.encoded_targets[outlier_indices])
    values = targets[np.arange(len(targets)), output_indices]
    source_indices = dataset.raw_data.row_indices[outlier_indices]
    outliers = [
        {"value": value, "row_index": row_index}
        for value, row_index in zip(values, source_indices, strict=True)
    ]
    return create_diagnostic("target_outliers_removed", row_count=len(outliers), outliers=outliers)


def _find_isolated_tail(values: np.ndarray) -> np.ndarray:
    """Return a mask of the few largest `values`, if a large gap separates them from the others."""
    empty_mask = np.zeros(len(values), bool)
    sorted_values = np.sort(values[~np.isnan(values)])
    tail_size = max(1, int(_MAX_OUTLIER_FRACTION * len(sorted_values)))
    inliers = sorted_values[tail_size:-tail_size]
    if len(inliers) < _MIN_INLIER_COUNT or inliers[0] == inliers[-1]:
        return empty_mask
    tail = sorted_values[-tail_size - 1 :]
    # The range below each gap is measured without the lower tail.
    follows_gap = np.diff(tail) > _MIN_GAP_RATIO * (tail[:-1] - inliers[0])
    tail_mask = values >= tail[1:][follows_gap].min(initial=np.inf)
    if len(np.unique(values[tail_mask])) > _MAX_DISTINCT_OUTLIER_COUNT:
        return empty_mask
    return tail_mask


def _is_tail_explained(
    tail_mask: np.ndarray, dataset: PreparedDataset, is_pretrained: bool
) -> bool:
    """Return whether the rows of `tail_mask` are concentrated in some region of one column."""
    inputs = dataset.arrays.inputs
    if is_pretrained:
        encoded_inputs = dataset.model.encode(dataset.raw_data.table, n_jobs=dataset.thread_count)
        outputs = dataset.model.network.predict(encoded_inputs, n_jobs=dataset.thread_count)
        inputs = np.hstack([inputs, outputs])
    # A single row has no rank that is significant among many inputs, but it can have a value.
    mean_shifts = np.abs(inputs[tail_mask].mean(axis=0) - inputs.mean(axis=0))
    odds = tail_mask.sum() / (~tail_mask).sum()
    if (mean_shifts * np.sqrt(odds) > _MIN_EXPLAINING_CORRELATION * inputs.std(axis=0)).any():
        return True
    p_values = [_test_extreme_ranks(values, tail_mask) for values in inputs.T]
    p_values += _test_shared_levels(dataset, tail_mask)
    return min(p_values, default=1) * max(1, len(p_values)) < _SIGNIFICANCE_LEVEL


def _test_extreme_ranks(values: np.ndarray, tail_mask: np.ndarray) -> float:
    """Return a p-value for the rows of `tail_mask` having high, low or outlying `values`.

    This is the test of Berk and Jones (1979): a binomial test at each of those rows' thresholds.
    """
    tail_size = int(tail_mask.sum())
    p_values = []
    for scores in (values, -values, -np.abs(values - np.median(values))):
        thresholds = np.sort(scores[tail_mask])
        fractions = np.searchsorted(np.sort(scores), thresholds, side="right") / len(scores)
        p_values.append(bdtrc(np.arange(tail_size), tail_size, fractions))
    return float(np.min(p_values) * np.size(p_values))


def _test_shared_levels(dataset: PreparedDataset, tail_mask: np.ndarray) -> Iterator[float]:
    """Yield a p-value for each column whose rare levels, which have no inputs, may be the cause."""
    encoding = dataset.model.encoding
    for column_index in encoding.high_cardinality_columns:
        lookup = encoding.level_lookups[column_index]
        level_indices = lookup.compute_level_indices(dataset.raw_data.table, column_index)
        fractions = np.bincount(level_indices) / len(level_indices)
        tail_counts = np.bincount(level_indices[tail_mask], minlength=len(fractions))
        p_values = bdtrc(tail_counts - 1, int(tail_mask.sum()), fractions)
        yield float(p_values[tail_counts > 1].min(initial=1) * len(fractions))
