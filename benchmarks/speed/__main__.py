"""Time mlprune against the fastest variant of each peer. Exits with 1 if their results differ."""

import argparse
import sys
from pathlib import Path

import mlprune
from benchmarks.reporting import (
    QUICK_HELP,
    print_environment,
    print_row,
    print_table,
    resolve_names,
)
from benchmarks.speed import comparisons, large_inputs, levenberg_marquardt, parallelism
from benchmarks.speed.cases import RunConfig
from benchmarks.speed.roofline import measure_peak_flop_rate
from benchmarks.speed.summary import SpeedSummary

PARTS = {
    "sensitivity": comparisons.compare_sensitivity,
    "neuralsens": comparisons.compare_with_neuralsens,
    "msa": comparisons.compare_msa,
    "adam": comparisons.compare_adam,
    "rank": comparisons.compare_hidden_rank,
    "predict": comparisons.compare_prediction,
    "units": large_inputs.compare_unit_pruning,
    "csv": large_inputs.compare_csv_reading,
    "threads": comparisons.compare_thread_counts,
    "lm": levenberg_marquardt.compare_with_scipy,
}
_DTYPES = ("float32", "float64")


def _measure_flop_rates(config: RunConfig) -> dict[str, float]:
    """Print the peak and matrix-product FLOP rates, and return the peak for each dtype."""
    blas_libraries = parallelism.get_blas_controller().info()
    kernel_names = {str(library.get("architecture")) for library in blas_libraries}
    print_table(
        f"Floating-point throughput (BLAS kernel: {', '.join(kernel_names)})",
        ["dtype", "Operation", "GFLOP/s"],
    )
    matrix_size = 256 if config.quick else 2048
    peak_rates = {}
    for dtype in config.dtypes:
        matmul_rates = parallelism.measure_matmul_rates(dtype, matrix_size, 4 * config.round_count)
        peak_rates[dtype] = measure_peak_flop_rate(dtype, 2 * config.round_count)
        print_row(dtype, "fused multiply-adds (peak)", peak_rates[dtype] / 1e9)
        for library_name, rate in matmul_rates.items():
            print_row(dtype, f"matrix product in {library_name}", rate / 1e9)
    return peak_rates


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random shapes")
    parser.add_argument(
        "--shapes", type=int, help="the number of random shapes (default: 4, or 1 with --quick)"
    )
    parser.add_argument("--dtype", choices=_DTYPES, help="the floating-point type (default: both)")
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    parser.add_argument("--compile", action="store_true", help="also try torch.compile (slow)")
    parser.add_argument("--data", type=Path, help="the directory of public datasets, for lm")
    arguments = parser.parse_args()
    part_names = resolve_names(parser, arguments.parts, PARTS)
    random_shape_count = arguments.shapes
    if random_shape_count is None:
        random_shape_count = 1 if arguments.quick else 4
    config = RunConfig(
        seed=arguments.seed,
        random_shape_count=random_shape_count,
        dtypes=[arguments.dtype] if arguments.dtype else _DTYPES,
        quick=arguments.quick,
        use_torch_compile=arguments.compile,
        data_directory=arguments.data,
    )

    print_environment()
    summary = SpeedSummary(_measure_flop_rates(config), config.round_count)
    for name in mlprune.__all__:  # Trigger the lazy imports before timing.
        getattr(mlprune, name)
    for name in part_names:
        PARTS[name](config, summary)
    summary.print_report()
    return 1 if summary.mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
