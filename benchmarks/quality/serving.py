"""Compare the time to predict with that of CatBoost, when both are fitted with their defaults."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import pandas as pd

import mlprune
from benchmarks.datasets import Dataset
from benchmarks.quality.boosting import encode_for_trees, fit_catboost
from benchmarks.quality.comparisons import SummaryRow
from benchmarks.reporting import print_row, print_table
from benchmarks.timing import Call, time_interleaved
from mlprune.interop.common import build_onnx_inputs

_ROW_COUNTS = (1, 100, 10_000, 500_000)
_ROUND_COUNT = 3


def _create_onnx_call(estimator: Any, X: pd.DataFrame) -> Call:
    """Return a call that runs the export of `estimator` on inputs that are already arrays."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        mlprune.to_onnx(estimator, path)
        session = onnxruntime.InferenceSession(path)
    feed = build_onnx_inputs(estimator.model_, [X[name].to_numpy() for name in X])
    return partial(session.run, None, feed)


def _measure_times(dataset: Dataset) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each row count, with the seconds that each interface takes."""
    import polars as pl

    estimator = dataset.make_pruned_estimator(random_state=0).fit(dataset.X, dataset.y)
    tree_rows, tree_test_rows = encode_for_trees(dataset)
    catboost = fit_catboost(dataset, tree_rows)
    method_name = "predict_proba" if dataset.is_classification else "predict"
    predict = getattr(estimator, method_name)
    for row_count in _ROW_COUNTS:
        X = dataset.X_test.sample(row_count, replace=True, random_state=0)
        categories = tree_test_rows.loc[X.index]
        strings = categories.astype(dict.fromkeys(categories.select_dtypes("category"), str))
        calls = {
            "categories": partial(getattr(catboost, method_name), categories),
            "strings": partial(getattr(catboost, method_name), strings),
            "pandas": partial(predict, X),
            "Polars": partial(predict, pl.from_pandas(X)),
            "ONNX": _create_onnx_call(estimator, X),
        }
        seconds = time_interleaved(calls, _ROUND_COUNT).seconds
        seconds["CatBoost"] = min(seconds.pop("categories"), seconds.pop("strings"))
        yield row_count, seconds


def compare_prediction_times(
    datasets: Sequence[Dataset], seed_count: int | None
) -> Iterator[SummaryRow]:
    """Time predictions from data frames, and by the ONNX export, at several batch sizes."""
    interfaces = ["pandas", "Polars", "ONNX"]
    print_table(
        "CatBoost's time to predict, divided by mlprune's",
        ["Dataset", "Rows", "CatBoost's microseconds", *interfaces],
    )
    frame_ratios = []
    onnx_ratios = []
    one_row_microseconds = []
    for dataset in datasets:
        for row_count, seconds in _measure_times(dataset):
            ratios = {name: seconds[name] / seconds["CatBoost"] for name in interfaces}
            speedups = [1 / ratio for ratio in ratios.values()]
            print_row(dataset.name, row_count, round(1e6 * seconds["CatBoost"]), *speedups)
            frame_ratios += [ratios["pandas"], ratios["Polars"]]
            if row_count == 1:
                one_row_microseconds.append(1e6 * seconds["pandas"])
            if row_count == _ROW_COUNTS[-1]:
                onnx_ratios.append(ratios["ONNX"])
    yield SummaryRow("time from a frame", "CatBoost", geometric_mean(frame_ratios), 0.2)
    yield SummaryRow("worst time from a frame", "CatBoost", max(frame_ratios), 0.4)
    yield SummaryRow("median microseconds for one row", "", median(one_row_microseconds), 110)
    yield SummaryRow("ONNX time for the most rows", "CatBoost", geometric_mean(onnx_ratios), 1)
