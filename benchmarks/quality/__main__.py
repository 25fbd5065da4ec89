"""Compare the accuracy and size of mlprune's models with other tools', on public datasets."""

import argparse
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import mlprune
from benchmarks.datasets import Dataset, read_index
from benchmarks.quality import boosting, comparisons, distillation, large, losses, serving
from benchmarks.quality.comparisons import SummaryRow
from benchmarks.reporting import (
    format_target_status,
    print_environment,
    print_row,
    print_table,
    resolve_names,
)

Part = Callable[[Sequence[Dataset], int | None], Iterator[SummaryRow]]

# A part applies to a data directory whose index.json entries have its key.
PARTS_BY_INDEX_KEY: dict[str, dict[str, Part]] = {
    "sklearn_mlp": {
        "selection": comparisons.compare_feature_selection,
        "units": comparisons.compare_unit_pruning,
        "defaults": comparisons.compare_defaults,
        "time": comparisons.compare_fit_time,
    },
    "catboost": {
        "boosting": boosting.compare_defaults,
        "sizes": boosting.compare_at_equal_size,
    },
}
# These are slow or suit only some tables, so they run only if they are named.
OPTIONAL_PARTS: dict[str, Part] = {
    "large": large.compare_defaults,
    "threads": large.compare_thread_counts,
    "distill": distillation.compare_students,
    "serving": serving.compare_prediction_times,
    "rates": losses.compare_rates,
    "monotonic": losses.compare_monotonic,
    "quantiles": losses.compare_quantiles,
}


def main() -> None:
    all_part_names = [name for parts in PARTS_BY_INDEX_KEY.values() for name in parts]
    all_part_names += OPTIONAL_PARTS
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="contains index.json and a .csv.gz for each dataset"
    )
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(all_part_names)} (default: all that apply)"
    )
    parser.add_argument("--tables", nargs="+", default=[], help="dataset names (default: all)")
    parser.add_argument(
        "--seeds", type=int, help="fits per case (default: 5 in defaults and boosting, else 1)"
    )
    parser.add_argument("--shuffle", type=int, default=0, help="the seed of the column order")
    arguments = parser.parse_args()
    if not (arguments.data_directory / "index.json").exists():
        parser.error(f"data_directory {arguments.data_directory} has no index.json")

    index = read_index(arguments.data_directory)
    first_entry = next(iter(index.values()))
    applicable_parts: dict[str, Part] = {}
    for key, parts in PARTS_BY_INDEX_KEY.items():
        if key in first_entry:
            applicable_parts |= parts
    if arguments.parts:
        applicable_parts |= OPTIONAL_PARTS
    part_names = resolve_names(parser, arguments.parts, applicable_parts)
    datasets = [
        Dataset.read(arguments.data_directory, index[name], arguments.shuffle)
        for name in resolve_names(parser, arguments.tables, index)
    ]

    warnings.simplefilter("ignore", mlprune.ExtrapolationWarning)
    print_environment()
    summary_rows: list[SummaryRow] = []
    for name in part_names:
        summary_rows += applicable_parts[name](datasets, arguments.seeds)
    print_table(
        f"Summary of {len(datasets)} datasets: geometric means, unless stated otherwise",
        ["Metric", "Relative to", "Result", "Target (maximum)", "Met"],
    )
    for row in summary_rows:
        if isinstance(row.value, str):
            print_row(*row, "")
        else:
            print_row(*row, format_target_status(row.value <= row.target))


if __name__ == "__main__":
    main()
