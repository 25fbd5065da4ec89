"""Run both papers' experiments on one thread, print the results and regenerate the figures."""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import mlprune.network  # Loads the kernels, so that threadpool_limits applies to them.
from benchmarks.papers import abid, figures, problems, zurada
from benchmarks.papers.problems import Metrics

_FIGURE_DIRECTORY = Path(__file__).parents[2] / "docs" / "figures"


def _format_outcome(outcome: str | tuple[int, ...]) -> str:
    return outcome if isinstance(outcome, str) else ", ".join(map(str, outcome))


def print_summary(title: str, runs: list[Metrics]) -> None:
    """Print the median and range of each numeric metric, and the counts of each categorical one."""
    print(f"\n{title}, {len(runs)} seeds")
    for name, first_value in runs[0].items():
        values = [run[name] for run in runs]
        if isinstance(first_value, tuple | str):
            counts = Counter(map(_format_outcome, values))
            texts = [f"{outcome} ({count} times)" for outcome, count in counts.most_common()]
            print(f"  {name}: {'; '.join(texts)}")
        elif np.isscalar(first_value):
            print(f"  {name}: {np.median(values):.5g} ({min(values):.5g} to {max(values):.5g})")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="the number of seeds (default: 20)")
    parser.add_argument(
        "--out",
        type=Path,
        default=_FIGURE_DIRECTORY,
        help="the directory for the figures (default: docs/figures)",
    )
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    def run_all_seeds(title: str, run_experiment: Callable[[int], Metrics]) -> list[Metrics]:
        runs = [run_experiment(seed) for seed in range(arguments.seeds)]
        print_summary(title, runs)
        return runs

    def save_figure(name: str, figure: Figure) -> None:
        figure.savefig(arguments.out / f"papers-{name}.png", dpi=90)

    print("Table 1")
    for column in problems.TABLE_1:
        cut = mlprune.largest_gap(problems.reconstruct_table_1(column))
        kept_inputs = cut.keep + 1 if cut.found else "all"
        print(f"  {column}: ratio {cut.ratio:.3f}, keeps {kept_inputs}")

    runs = run_all_seeds("Experiment 1", zurada.run_experiment_1)
    save_figure("experiment-1", figures.plot_experiment_1(runs))
    runs = run_all_seeds("Experiment 2", zurada.run_experiment_2)
    save_figure("experiment-2", figures.plot_experiment_2(runs))
    runs = run_all_seeds("Iris", zurada.run_iris)
    save_figure("iris", figures.plot_iris(runs))
    run_all_seeds("Ishigami", zurada.run_ishigami)

    runs_by_problem = {
        name: run_all_seeds(name, partial(abid.run_experiment, name)) for name in abid.PROBLEMS
    }
    save_figure("ranges", figures.plot_units_by_weight_range(runs_by_problem))
    save_figure("glyphs", figures.plot_glyphs())


if __name__ == "__main__":
    with threadpool_limits(1):
        mlprune.show_config()
        main()
