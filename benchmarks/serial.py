"""Measure the serial fraction: the part of a call's CPU time when one of two threads is idle."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

# Set before OpenMP loads: a thread that spin-waits would be counted as working.
os.environ["OMP_WAIT_POLICY"] = "passive"

from benchmarks.reporting import QUICK_HELP, print_environment, print_row, print_table
from benchmarks.speed.cases import FIXED_SHAPES, Case, get_case_activation
from benchmarks.synthetic import parse_layer_sizes

_MAX_CELLS = 3e8
_MAX_ROWS = 4_000_000
_MAX_FLOPS = 2e11


def measure_serial_fraction(call: Callable[..., object], round_count: int) -> tuple[float, float]:
    """Return the lowest serial fraction of `round_count` runs, and the CPU seconds of that run.

    The minimum is used because other load on the machine can only raise the fraction.
    """
    measurements = []
    for _ in range(round_count):
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        call(n_jobs=2)
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
        measurements.append((2 * wall_seconds / cpu_seconds - 1, cpu_seconds))
    return min(measurements)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serial", description=__doc__)
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    quick = parser.parse_args().quick
    shapes = FIXED_SHAPES[:1] if quick else FIXED_SHAPES
    round_count = 2 if quick else 5
    print_environment()
    print_table(
        "Serial fraction", ["Network", "Workload", "Rows", "CPU seconds", "Serial fraction"]
    )
    for index, shape in enumerate(shapes):
        case = Case(
            layer_sizes=parse_layer_sizes(shape),
            activation=get_case_activation(index),
            dtype="float32",
        )
        row_count = 2000 if quick else int(min(_MAX_ROWS, _MAX_CELLS / case.layer_sizes[0]))
        X = case.make_inputs(row_count)
        for operation in case.operations:
            X_subset = X[: int(_MAX_FLOPS / operation.flops_per_row)]
            call = partial(operation.function, case.network, X_subset)
            fraction, cpu_seconds = measure_serial_fraction(call, round_count)
            print_row(case, operation.name, f"{len(X_subset):,}", cpu_seconds, f"{fraction:.1%}")


if __name__ == "__main__":
    main()
