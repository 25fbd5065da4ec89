"""Measure memory, throughput and correctness on large files, wide tables and 2³¹-cell arrays."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import mlprune
from benchmarks import synthetic
from benchmarks.numpy_network import compute_activations
from benchmarks.reporting import (
    QUICK_HELP,
    print_environment,
    print_row,
    print_table,
    resolve_names,
)
from benchmarks.workloads import CLI_COMMAND, compute_hidden_ranks

_LAYER_SIZES = (10, 64, 1)
_WRITE_BLOCK_ROWS = 2**20
_NPY_BUFFER_BYTES = 2**20
_PARQUET_BATCH_ROWS = 2**18

# A generator function that yields twice: after its untimed setup, and then with its result.
Workload = Callable[..., Iterator[Any]]


class Measurement(NamedTuple):
    """The duration, peak resident memory and result of a workload."""

    seconds: float
    peak_megabytes: float
    result: Any


def _measure_in_subprocess(workload: Workload, *arguments: object) -> Measurement:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_measure_workload, workload, *arguments).result()


def _measure_workload(workload: Workload, *arguments: object) -> Measurement:
    phases = workload(*arguments)
    next(phases)
    start_time = perf_counter()
    result = next(phases)
    seconds = perf_counter() - start_time
    # getrusage would include the peak of the parent process.
    process_status = Path("/proc/self/status").read_text()
    peak_kibibytes = int(process_status.partition("VmHWM:")[2].split()[0])
    return Measurement(seconds=seconds, peak_megabytes=peak_kibibytes * 1024 / 1e6, result=result)


def benchmark_files(directory: Path, quick: bool) -> bool:
    """Measure `sensitivity` over 50 million rows in files, and return whether it is correct.

    Each source is run in three new processes. The shortest time and the highest peak count.
    """
    row_count = 100_000 if quick else 50_000_000
    repeat_count = 1 if quick else 3
    npy_path = directory / "rows.npy"
    parquet_path = directory / "rows.parquet"
    _write_input_files(npy_path, parquet_path, row_count)

    def measure_repeatedly(workload: Workload, *arguments: object) -> Measurement:
        runs = [_measure_in_subprocess(workload, *arguments) for _ in range(repeat_count)]
        return Measurement(
            seconds=min(run.seconds for run in runs),
            peak_megabytes=max(run.peak_megabytes for run in runs),
            result=runs[0].result,
        )

    print_table(
        f"Sensitivity of a {_LAYER_SIZES} network over {row_count:,} float32 rows",
        [
            "Source",
            "Peak, MB",
            "Million rows/s",
            "Throughput / in-memory",
            "Throughput / reader alone",
            "Correct",
        ],
    )
    in_memory = measure_repeatedly(_run_sensitivity, npy_path, np.load)
    throughput = row_count / in_memory.seconds / 1e6
    print_row("in memory", round(in_memory.peak_megabytes), throughput, "", "", "")
    outcomes = []
    for path, reader in ((npy_path, _read_npy), (parquet_path, _read_parquet)):
        reader_alone = measure_repeatedly(reader, path)
        from_file = measure_repeatedly(_run_sensitivity, path, str)
        is_correct = np.allclose(from_file.result, in_memory.result, rtol=1e-4, atol=0)
        outcomes.append(is_correct)
        print_row(
            path.suffix,
            round(from_file.peak_megabytes),
            row_count / from_file.seconds / 1e6,
            f"{in_memory.seconds / from_file.seconds:.0%}",
            f"{reader_alone.seconds / from_file.seconds:.0%}",
            is_correct,
        )
    return all(outcomes)


def _write_input_files(npy_path: Path, parquet_path: Path, row_count: int) -> None:
    """Write the same `row_count` random rows to both files, a block at a time."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    column_count = _LAYER_SIZES[0]
    memmap = np.lib.format.open_memmap(npy_path, "w+", np.float32, (row_count, column_count))
    schema = pa.schema([(f"x{index}", pa.float32()) for index in range(column_count)])
    with ParquetWriter(parquet_path, schema, use_dictionary=False) as writer:
        for start in range(0, row_count, _WRITE_BLOCK_ROWS):
            stop = min(start + _WRITE_BLOCK_ROWS, row_count)
            block = synthetic.make_inputs(stop - start, column_count, seed=start)
            memmap[start:stop] = block
            writer.write_table(pa.table(list(block.T), schema=schema))
    memmap.flush()


def _run_sensitivity(path: Path, to_source: Callable[[Path], np.ndarray | str]) -> Iterator[Any]:
    network = synthetic.make_network(_LAYER_SIZES)
    source = to_source(path)
    # A small file of the same format triggers the same imports before the timing starts.
    warmup_path = path.with_stem("small")
    synthetic.write_table(warmup_path, synthetic.make_inputs(100, _LAYER_SIZES[0]))
    mlprune.sensitivity(network, to_source(warmup_path))
    yield None
    yield mlprune.sensitivity(network, source).msa


def _read_npy(path: Path) -> Iterator[None]:
    buffer = bytearray(_NPY_BUFFER_BYTES)
    yield None
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    yield None


def _read_parquet(path: Path) -> Iterator[int | None]:
    from pyarrow.parquet import ParquetFile

    yield None
    yield sum(map(len, ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS)))


def benchmark_fit_command(directory: Path, quick: bool) -> bool:
    """Time `mlprune fit` on CSV files, including start-up, and return whether it is correct."""
    column_count = 8 if quick else 100
    row_counts = (300,) if quick else (100_000, 1_000_000)
    relevant_columns = {f"x{index}" for index in range(synthetic.RELEVANT_COLUMN_COUNT)}
    print_table(
        f"`mlprune fit` on {column_count} columns, {len(relevant_columns)} of which are relevant",
        [
            "Rows",
            "Seconds",
            "Time / previous row's",
            "Columns kept",
            "All rows read, relevant columns kept",
        ],
    )
    previous_seconds = None
    outcomes = []
    for row_count in row_counts:
        path = directory / f"{row_count}.csv"
        synthetic.write_table(path, *synthetic.make_regression(row_count, column_count))
        flags = ["--target", "y", "--json", "--out", str(directory / str(row_count))]
        start_time = perf_counter()
        result = json.loads(subprocess.check_output([*CLI_COMMAND, "fit", str(path), *flags]))
        seconds = perf_counter() - start_time
        is_correct = result["rows"] == row_count and relevant_columns <= set(result["kept"])
        outcomes.append(is_correct)
        time_ratio = "" if previous_seconds is None else seconds / previous_seconds
        print_row(f"{row_count:,}", seconds, time_ratio, len(result["kept"]), is_correct)
        previous_seconds = seconds
    return all(outcomes)


def benchmark_fit_memory(directory: Path, quick: bool) -> bool:
    """Measure a default fit on a large Parquet file, and return whether it is correct."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    row_count = 1000 if quick else 10_000_000
    column_count = 30
    path = directory / "rows.parquet"

    def create_block(start: int) -> pa.Table:
        block_row_count = min(_WRITE_BLOCK_ROWS, row_count - start)
        X, y = synthetic.make_regression(block_row_count, column_count, seed=start)
        return pa.Table.from_pandas(synthetic.to_frame(X, y), preserve_index=False)

    with ParquetWriter(path, create_block(0).schema, use_dictionary=False) as writer:
        for start in range(0, row_count, _WRITE_BLOCK_ROWS):
            writer.write_table(create_block(start))
    seconds, peak_megabytes, result = _measure_in_subprocess(_fit_file, path)
    is_correct = result == (row_count, list(range(synthetic.RELEVANT_COLUMN_COUNT)))
    print_table(
        f"`fit` on {row_count:,} rows by {column_count} columns, from Parquet",
        ["Seconds", "Peak, MB", "All rows read, only the relevant columns kept"],
        [(seconds, round(peak_megabytes), is_correct)],
    )
    return is_correct


def _fit_file(path: Path) -> Iterator[tuple[int, list[int]] | None]:
    estimator = mlprune.PrunedMLPRegressor(random_state=0)
    yield None
    estimator.fit(path, "y")
    yield estimator.n_rows_, estimator.get_support(indices=True).tolist()


def benchmark_wide_inputs(directory: Path, quick: bool) -> bool:
    """Measure fits on wide tables and the pruning of a wide layer, each in a new process.

    Returns whether all the results are correct.
    """
    print_table("Wide tables and layers", ["Workload", "Seconds", "Peak, MB", "Correct"])
    column_counts = (300,) if quick else (2000, 20_000, 100_000)
    outcomes = []
    for column_count in column_counts:
        seconds, peak_megabytes, is_correct = _measure_in_subprocess(_fit_wide_table, column_count)
        outcomes.append(is_correct)
        label = f"`fit`, 200 rows by {column_count:,}"
        print_row(label, seconds, round(peak_megabytes), is_correct)

    shape = "16-64-16" if quick else "256-4096-256"
    seconds, peak_megabytes, is_correct = _measure_in_subprocess(_prune_wide_layer, shape)
    outcomes.append(is_correct)
    print_row(f"`prune` of {shape}, 20,000 rows", seconds, round(peak_megabytes), is_correct)
    return all(outcomes)


def _fit_wide_table(column_count: int) -> Iterator[bool | None]:
    """Fit on 200 rows, and yield whether exactly the relevant columns are kept."""
    X, y, relevant_indices = synthetic.make_sparse_regression(200, column_count, seed=3)
    estimator = mlprune.PrunedMLPRegressor(random_state=0)
    yield None
    estimator.fit(X, y)
    yield estimator.get_support(indices=True).tolist() == relevant_indices


def _prune_wide_layer(shape: str) -> Iterator[bool | None]:
    """Prune without `y`, and yield whether the outputs on test rows change by less than 3%."""
    network = synthetic.make_network(synthetic.parse_layer_sizes(shape))
    X, X_test = np.split(synthetic.make_inputs(40_000, network.n_inputs), 2)
    expected = network.predict(X_test)
    yield None
    residuals = mlprune.prune(network, X).model.predict(X_test) - expected
    yield bool(residuals.std() < 0.03 * expected.std())


def check_large_indices(directory: Path, quick: bool) -> bool:
    """Return whether the kernels are correct on an array of more than 2³¹ cells.

    Only the first and last rows are non-zero, so the expected results need only those rows.
    """
    column_count = 128
    nonzero_count = 4096
    cell_count = 2**20 if quick else 2**31
    row_count = cell_count // column_count + nonzero_count
    network = synthetic.make_network((column_count, 8, 1))
    nonzero_indices = np.r_[: nonzero_count // 2, row_count - nonzero_count // 2 : row_count]
    nonzero_rows = synthetic.make_inputs(nonzero_count, column_count)

    distinct_rows = np.vstack([nonzero_rows, np.zeros((1, column_count))])
    multiplicities = np.append(np.ones(nonzero_count), row_count - nonzero_count)
    _, hidden, outputs = compute_activations(network, distinct_rows)
    jacobian = (1 - hidden**2) * network.weights[1].T @ network.weights[0].T

    def center_and_weight(values: np.ndarray) -> np.ndarray:
        mean = multiplicities @ values / row_count
        return np.sqrt(multiplicities)[:, None] * (values - mean)

    # All the variance comes from the non-zero rows, so skipping or misreading them is detected.
    expected_std = np.linalg.norm(center_and_weight(jacobian), axis=0) / np.sqrt(row_count)
    _, expected_singular_values, _ = np.linalg.svd(center_and_weight(hidden), full_matrices=False)
    checks: dict[str, tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]] = {
        "predict": (lambda X: network.predict(X)[nonzero_indices], outputs[:-1]),
        "sensitivity": (lambda X: mlprune.sensitivity(network, X).std[0], expected_std),
        "hidden_rank": (lambda X: compute_hidden_ranks(network, X), expected_singular_values),
    }

    print_table(
        f"{row_count * column_count:,} cells", ["Call", "Order", "Relative error", "Correct"]
    )
    outcomes = []
    for order in ("C", "F"):
        # Pages that are never written use no physical memory.
        X = np.zeros((row_count, column_count), np.float32, order)
        X[nonzero_indices] = nonzero_rows
        for name, (compute_actual, expected) in checks.items():
            error = float(np.linalg.norm(compute_actual(X) - expected) / np.linalg.norm(expected))
            is_correct = error < 1e-3
            outcomes.append(is_correct)
            print_row(name, order, error, is_correct)
    return all(outcomes)


PARTS = {
    "files": benchmark_files,
    "fit": benchmark_fit_command,
    "memory": benchmark_fit_memory,
    "wide": benchmark_wide_inputs,
    "indices": check_large_indices,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    arguments = parser.parse_args()
    part_names = resolve_names(parser, arguments.parts, PARTS)
    print_environment()
    outcomes = []
    for name in part_names:
        with tempfile.TemporaryDirectory() as directory:
            outcomes.append(PARTS[name](Path(directory), arguments.quick))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
