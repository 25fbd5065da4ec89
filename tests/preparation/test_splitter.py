"""Test that splits respect sample groups, time order and duplicate rows."""

import numpy as np
import pytest
from sklearn.model_selection import PredefinedSplit

from mlprune.preparation import Splitter
from mlprune.training import TrainingArrays


def make_arrays(table):
    """Return training arrays whose target is the first column of `table`."""
    table = np.asarray(table, np.float32)
    return TrainingArrays(inputs=table[:, 1:].copy(), targets=table[:, :1].copy())


@pytest.mark.parametrize("row_count", [7, 300, 35_000])
def test_every_row_is_in_exactly_one_validation_fold(row_count, rng):
    arrays = make_arrays(rng.normal(size=(row_count, 3)))
    splits = Splitter.from_arrays(arrays).split_folds(None, arrays, rng)
    all_validation_rows = np.concatenate([validation_rows for _, validation_rows in splits])
    assert sorted(all_validation_rows) == list(range(row_count))
    for training_rows, validation_rows in splits:
        assert len(np.union1d(training_rows, validation_rows)) == row_count
        assert len(training_rows) + len(validation_rows) == row_count


@pytest.mark.parametrize("has_time_order", [False, True])
def test_duplicate_rows_are_not_split_and_share_a_cluster(has_time_order, rng):
    duplicate_ids = rng.integers(200, size=600)
    arrays = make_arrays(rng.normal(size=(200, 3))[duplicate_ids])
    splitter = Splitter.from_arrays(arrays, time_order=np.arange(600) if has_time_order else None)
    splits = splitter.split_folds(None, arrays, rng)
    splits.append(splitter.split_validation(0.3, rng))
    for training_rows, validation_rows in splits:
        assert set(duplicate_ids[training_rows]).isdisjoint(duplicate_ids[validation_rows])
    expected_cluster_count = 30 if has_time_order else len(set(duplicate_ids))
    assert len(set(splitter.clusters)) == expected_cluster_count


@pytest.mark.parametrize("bit_count", [3, 8])
def test_duplicates_explained_by_low_cardinality_are_independent(bit_count, rng):
    bits = rng.integers(2, size=(3000, bit_count))
    parity = bits.sum(axis=1) % 2
    arrays = make_arrays(np.column_stack([parity, bits]))
    assert Splitter.from_arrays(arrays).clusters is None


@pytest.mark.parametrize(("distinct_count", "expects_clusters"), [(49, False), (50, True)])
def test_duplicate_detection_requires_50_distinct_rows(distinct_count, expects_clusters, rng):
    table = np.repeat(rng.normal(size=(distinct_count, 6)), 10, axis=0)
    has_clusters = Splitter.from_arrays(make_arrays(table)).clusters is not None
    assert has_clusters == expects_clusters


def test_folds_keep_groups_intact_and_time_blocks_contiguous(rng):
    arrays = make_arrays(rng.normal(size=(500, 2)))
    sample_groups = rng.integers(40, size=500)
    group_splitter = Splitter.from_arrays(arrays, sample_groups=sample_groups)
    for training_rows, validation_rows in group_splitter.split_folds(None, arrays, rng):
        assert set(sample_groups[training_rows]).isdisjoint(sample_groups[validation_rows])

    time_order = rng.permutation(500)
    time_splitter = Splitter.from_arrays(arrays, time_order=time_order)
    for _, validation_rows in time_splitter.split_folds(None, arrays, rng):
        assert np.ptp(time_order[validation_rows]) == len(validation_rows) - 1


@pytest.mark.parametrize("cv_format", ["indices", "masks", "predefined"])
def test_explicit_splits_index_the_source_rows(cv_format, rng):
    source_indices = np.array([2, 3, 5, 8, 9])
    validation_mask = np.arange(10) >= 5
    cv_by_format = {
        "indices": [(np.flatnonzero(~validation_mask), np.flatnonzero(validation_mask))],
        "masks": [(~validation_mask, validation_mask)],
        "predefined": PredefinedSplit(np.where(validation_mask, 0, -1)),
    }
    splitter = Splitter(row_count=5, source_rows=(source_indices, 10))
    arrays = make_arrays(np.eye(5))
    ((training_rows, validation_rows),) = splitter.split_folds(cv_by_format[cv_format], arrays, rng)
    assert source_indices[training_rows].tolist() == [2, 3]
    assert source_indices[validation_rows].tolist() == [5, 8, 9]


def test_out_of_range_split_index_raises(rng):
    with pytest.raises(ValueError, match="cv does not index the 5 rows"):
        Splitter(row_count=5).split_folds([([0], [7])], make_arrays(np.eye(5)), rng)


@pytest.mark.parametrize(
    ("row_count", "event_fraction", "expected_split_count"),
    [(50_000, 0.13, 5), (50_000, 0.17, 1), (300_000, 0.11, 5), (300_000, 0.13, 1)],
)
def test_large_table_keeps_folds_while_its_events_are_few(
    row_count, event_fraction, expected_split_count, rng
):
    table = rng.normal(size=(row_count, 2))
    table[:, 0] = rng.random(row_count) < event_fraction
    arrays = make_arrays(table)
    assert len(Splitter(row_count=row_count).split_folds(None, arrays, rng)) == expected_split_count
