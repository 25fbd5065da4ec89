"""Targets are matched by name, and labels by value or by spelling."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import mlprune
from mlprune.encoding import TargetCodec


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_target_columns_are_matched_by_name(frame_class):
    codec = TargetCodec(names=("low", "high"), is_1d=False)
    y = frame_class({"high": [5.0], "other": [3.0], "low": [1.0]})
    assert_array_equal(codec.encode(y, 2), [[1, 5]])
    assert_array_equal(codec.encode(np.array([[5, 1]]), 2), [[5, 1]])
    with pytest.raises(ValueError, match=r"\['high', 'mid'\].*\['low', 'high'\]"):
        codec.encode(frame_class({"high": [5.0], "mid": [1.0]}), 2)


@pytest.mark.parametrize(
    "labels",
    [[False, True], ["01", "02"], ["EU", "NA"], [dt.date(2020, 1, 1), dt.date(2021, 1, 1)]],
    ids=str,
)
def test_labels_in_a_file_match_the_classes_of_a_model(labels, rng, tmp_path):
    X = pd.DataFrame({"x": rng.normal(size=100)})
    y = pd.Series([labels[int(value > 0)] for value in X.x])
    source = mlprune.MLPClassifier((4,), max_iter=20, random_state=0).fit(X, y)
    X.assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    result = mlprune.prune(source, tmp_path / "data.csv", "y", retrain=False)
    assert result.n_rows == 100
    assert np.mean(result.model.predict(X) == y) > 0.9
