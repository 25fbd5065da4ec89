"""Time end-to-end calls on large inputs against the single library call that could replace each."""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mlprune
from benchmarks import synthetic
from benchmarks.interpolative_decomposition import (
    compute_pruning_errors,
    prune_hidden_units,
    select_units_by_pivoted_qr,
)
from benchmarks.reporting import print_row, print_table
from benchmarks.speed.cases import Case, RunConfig, get_case_activation
from benchmarks.speed.summary import SpeedSummary, SpeedTarget
from benchmarks.timing import Call, time_interleaved

_CSV_SHAPES = [(200_000, 10), (3_000_000, 10), (300_000, 40), (50_000, 400)]


class PruningTask(NamedTuple):
    """A network with one hidden layer, to be pruned to `kept_unit_count` on `row_count` rows."""

    layer_sizes: tuple[int, ...]
    activation: str
    row_count: int
    kept_unit_count: int


def _make_pruning_tasks(config: RunConfig) -> list[PruningTask]:
    """Return one fixed task, followed by random ones with 1,000 to 3,000 hidden units."""
    if config.quick:
        return [
            PruningTask(layer_sizes=(8, 50, 2), activation="relu", row_count=500, kept_unit_count=9)
        ]
    tasks = [
        PruningTask(
            layer_sizes=(64, 2100, 4), activation="relu", row_count=8000, kept_unit_count=500
        )
    ]
    rng = np.random.default_rng(config.seed)
    for index in range(config.random_shape_count):
        layer_sizes = tuple(rng.integers(low=[20, 1000, 1], high=[200, 3000, 11]).tolist())
        width = layer_sizes[1]
        tasks.append(
            PruningTask(
                layer_sizes=layer_sizes,
                activation=get_case_activation(index),
                row_count=int(width * rng.uniform(3, 8)),
                kept_unit_count=int(width * rng.uniform(0.1, 0.4)),
            )
        )
    return tasks


def compare_unit_pruning(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare unit pruning with pivoted QR, whose refit counts in its error but not in its time."""
    target = SpeedTarget(
        workload="pruning units without retraining", reference="pivoted QR", mean_ratio=2
    )
    print_table(
        target.workload,
        ["Network", "Rows", "Units kept", "mlprune, s", "QR, s", "Ratio", "Error / QR's"],
    )
    for layer_sizes, activation, row_count, kept_unit_count in _make_pruning_tasks(config):
        for dtype in config.dtypes:
            case = Case(layer_sizes=layer_sizes, activation=activation, dtype=dtype)
            X, X_test = np.split(case.make_inputs(2 * row_count), 2)
            calls: dict[str, Call] = {
                "mlprune": partial(prune_hidden_units, case.network, X, kept_unit_count),
                "qr": partial(select_units_by_pivoted_qr, case.network, X, kept_unit_count),
            }
            seconds = time_interleaved(calls, config.round_count).seconds
            ratio = seconds["qr"] / seconds["mlprune"]
            mlprune_error, qr_error = compute_pruning_errors(
                case.network, X, X_test, kept_unit_count
            )
            summary.record_ratio(target, str(case), ratio)
            print_row(
                case,
                row_count,
                kept_unit_count,
                seconds["mlprune"],
                seconds["qr"],
                ratio,
                mlprune_error / qr_error,
            )


def compare_csv_reading(config: RunConfig, summary: SpeedSummary) -> None:
    """Compare `sensitivity` on a CSV file with Arrow only parsing that file, on all cores."""
    from pyarrow.csv import read_csv

    target = SpeedTarget(
        workload="sensitivity from a CSV file", reference="Arrow's reader alone", mean_ratio=1 / 1.2
    )
    print_table(target.workload, ["Rows", "Columns", "MB", "mlprune, s", "Arrow, s", "Ratio"])
    shapes = [(500, 4)] if config.quick else _CSV_SHAPES
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.csv")
        for row_count, column_count in shapes:
            network = synthetic.make_network((column_count, 32, 1))
            synthetic.write_table(
                path, synthetic.make_inputs(row_count, column_count, seed=config.seed)
            )
            calls: dict[str, Call] = {
                "mlprune": partial(mlprune.sensitivity, network, path),
                "arrow": partial(read_csv, path),
            }
            seconds = time_interleaved(calls, config.round_count).seconds
            ratio = seconds["arrow"] / seconds["mlprune"]
            summary.record_ratio(target, f"{row_count:,} by {column_count}", ratio)
            megabytes = path.stat().st_size // 10**6
            print_row(
                row_count, column_count, megabytes, seconds["mlprune"], seconds["arrow"], ratio
            )
