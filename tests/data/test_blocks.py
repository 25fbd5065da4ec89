"""Tests of the block-wise processing of large in-memory tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from twins import make_random_network

from mlprune import ExtrapolationWarning, MLPClassifier
from mlprune.data import _blocks

TABLE_CONSTRUCTORS = [np.asarray, pd.DataFrame, pl.DataFrame]


def reduce_block_size(monkeypatch):
    for name in ("_BLOCK_CELL_COUNT", "_MIN_ARRAY_BLOCK_ROW_COUNT", "_MIN_FRAME_BLOCK_ROW_COUNT"):
        monkeypatch.setattr(_blocks, name, 37)


@pytest.mark.parametrize("create_table", TABLE_CONSTRUCTORS)
def test_labels_and_warnings_are_independent_of_block_size(create_table, monkeypatch, rng):
    X = rng.normal(size=(700, 3))
    model = MLPClassifier((4,), max_iter=5).fit(X, np.where(X[:, 0] > 0, "yes", "no"))
    X[[100, 650], 2] = 99
    X[400, 0] = -99
    X[500] = np.nan

    def predict_with_warning():
        with pytest.warns(ExtrapolationWarning, match="^3 row.* index 100;") as warning_records:
            labels = model.predict(create_table(X))
        assert [record.filename for record in warning_records] == [__file__]
        return labels.tolist()

    expected_labels = predict_with_warning()
    reduce_block_size(monkeypatch)
    block_results = _blocks.map_blocks(create_table(X), lambda *_: None, input_count=3, n_jobs=2)
    assert len(block_results) > 4
    assert predict_with_warning() == expected_labels
    assert expected_labels[500] is None


@pytest.mark.parametrize("create_table", TABLE_CONSTRUCTORS)
def test_first_bad_cell_is_reported_with_its_global_row_index(create_table, monkeypatch):
    X = np.zeros((700, 3), object if create_table is np.asarray else float)
    X[[333, 600], 1] = np.inf
    reduce_block_size(monkeypatch)
    with pytest.raises(ValueError, match="infinity at row index 333, column 1"):
        make_random_network((3, 4, 1)).predict(create_table(X))


def test_integer_blocks_give_the_same_predictions_as_floats(monkeypatch, rng):
    network = make_random_network((9, 4, 2))
    X = rng.integers(0, 256, (1000, 9), np.uint8)
    reduce_block_size(monkeypatch)
    np.testing.assert_array_equal(network.predict(X), network.predict(X.astype(float)))
