"""Compare attributions, significance tests and feature rankings with peers and ground truth."""

import argparse
import time
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import stats

import mlprune
from benchmarks import synthetic
from benchmarks.explanations.p_values import SIGNIFICANCE_TESTS
from benchmarks.explanations.simulations import SIMULATIONS
from benchmarks.reporting import print_environment, print_row, print_table, resolve_names
from benchmarks.timing import Call, time_interleaved

if TYPE_CHECKING:
    import torch

NETWORKS = [
    ((20, 32, 1), "tanh"),
    ((32, 64, 1), "relu"),
    ((12, 64, 32, 1), "relu"),
    ((100, 64, 64, 3), "gelu"),
    ((300, 128, 64, 32, 2), "relu"),
]
_EXPLAINED_ROW_COUNT = 256
_BACKGROUND_ROW_COUNT = 16
_REFERENCE_ROW_COUNT = 16  # The error is measured on this many of the explained rows.
_REFERENCE_STEP_COUNT = 2048
_SUFFICIENT_ERROR = 1e-3
_CAPTUM_STEP_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_CAPTUM_QUADRATURES = ("gausslegendre", "riemann_middle")
_SIGNIFICANCE_LEVEL = 0.05
_FALSE_DISCOVERY_RATE = 0.1
_RANKING_REPEAT_COUNT = 30


def _attribute_with_captum(
    module: torch.nn.Module,
    X: torch.Tensor,
    background: torch.Tensor,
    output_count: int,
    step_count: int,
    quadrature: str,
) -> np.ndarray:
    """Return Captum's integrated gradients for each row, output and input, averaged over baselines.

    All pairs of a row and a background row are passed in one call, in batches that fit in cache.
    """
    from captum.attr import IntegratedGradients

    inputs = X.repeat_interleave(len(background), 0)
    baselines = background.repeat(len(X), 1)
    attributions_by_output = []
    for output_index in range(output_count):
        pair_attributions = IntegratedGradients(module).attribute(
            inputs,
            baselines,
            output_index,
            n_steps=step_count,
            method=quadrature,
            internal_batch_size=max(len(inputs), 4096),
        )
        pair_attributions = pair_attributions.detach().reshape(len(X), len(background), -1)
        attributions_by_output.append(pair_attributions.mean(1))
    return np.stack(attributions_by_output, 1)


def _compare_attributions(layer_sizes: tuple[int, ...], activation: str) -> None:
    """Time mlprune and Captum at matched accuracy on one network, and print its table row."""
    import torch

    network = synthetic.make_network(layer_sizes, activation)
    rows = synthetic.make_inputs(_EXPLAINED_ROW_COUNT + _BACKGROUND_ROW_COUNT, layer_sizes[0])
    X, background = np.split(rows, [_EXPLAINED_ROW_COUNT])
    X_tensor, background_tensor = torch.tensor(rows).split(_EXPLAINED_ROW_COUNT)
    run_captum = partial(
        _attribute_with_captum,
        mlprune.to_torch(network),
        background=background_tensor,
        output_count=layer_sizes[-1],
    )
    run_mlprune = partial(mlprune.attributions, network, X, background)
    reference = mlprune.attributions(
        network, X[:_REFERENCE_ROW_COUNT], background, n_steps=_REFERENCE_STEP_COUNT
    ).values
    output_std = network.predict(rows).std()

    def compute_error(values: np.ndarray) -> float:
        squared_distances = np.square(values[:_REFERENCE_ROW_COUNT] - reference).sum(axis=2)
        return float(np.sqrt(squared_distances.mean()) / output_std)

    def compute_captum_error(step_count: int, quadrature: str) -> float:
        X_reference = X_tensor[:_REFERENCE_ROW_COUNT]
        return compute_error(run_captum(X_reference, step_count=step_count, quadrature=quadrature))

    result = run_mlprune()
    mlprune_error = compute_error(result.values)
    for step_count in _CAPTUM_STEP_COUNTS:
        captum_error, best_quadrature = min(
            (compute_captum_error(step_count, quadrature), quadrature)
            for quadrature in _CAPTUM_QUADRATURES
        )
        if captum_error <= max(mlprune_error, _SUFFICIENT_ERROR):
            break

    calls: dict[str, Call] = {
        "mlprune": run_mlprune,
        "captum": partial(run_captum, X_tensor, step_count=step_count, quadrature=best_quadrature),
    }
    seconds = time_interleaved(calls, round_count=5).seconds
    print_row(
        f"{synthetic.format_layer_sizes(layer_sizes)} {activation}",
        result.n_steps,
        mlprune_error,
        step_count,
        captum_error,
        1e3 * seconds["mlprune"],
        seconds["captum"] / seconds["mlprune"],
    )


def benchmark_attributions(_: argparse.Namespace) -> None:
    """Compare the time of integrated gradients with Captum's.

    Captum uses the smallest step count at which its better quadrature rule reaches mlprune's error
    or `_SUFFICIENT_ERROR`.
    """
    print_table(
        f"Integrated gradients of {_EXPLAINED_ROW_COUNT} rows "
        f"from {_BACKGROUND_ROW_COUNT} background rows",
        ["Network", "mlprune steps", "Error", "Captum steps", "Error", "mlprune, ms", "Speed-up"],
    )
    for layer_sizes, activation in NETWORKS:
        _compare_attributions(layer_sizes, activation)


def benchmark_significance(arguments: argparse.Namespace) -> None:
    """Measure the false positive rate, power and false discovery rate of each test."""
    print_table(
        "Significance",
        [
            "Simulation",
            "Test",
            "Repeats",
            "False positive rate",
            "Worst column",
            "Power",
            "False discovery rate",
            "Seconds",
        ],
    )
    repeat_counts = dict(zip(SIGNIFICANCE_TESTS, arguments.repeats, strict=True))
    for simulation_name, simulate in SIMULATIONS.items():
        for test_name, compute_p_values in SIGNIFICANCE_TESTS.items():
            repeat_count = repeat_counts[test_name]
            simulations = [
                simulate(np.random.default_rng([arguments.seed, repeat]))
                for repeat in range(repeat_count)
            ]
            if not simulations:
                continue
            start_time = time.perf_counter()
            p_values = np.array([compute_p_values(simulation) for simulation in simulations])
            seconds = (time.perf_counter() - start_time) / repeat_count

            is_relevant = np.isin(range(p_values.shape[1]), simulations[0].relevant_indices)
            rejection_rates = (p_values < _SIGNIFICANCE_LEVEL).mean(axis=0)
            is_discovery = stats.false_discovery_control(p_values, axis=1) <= _FALSE_DISCOVERY_RATE
            false_discovery_counts = is_discovery[:, ~is_relevant].sum(axis=1)
            discovery_counts = np.maximum(is_discovery.sum(axis=1), 1)
            print_row(
                simulation_name,
                test_name,
                repeat_count,
                rejection_rates[~is_relevant].mean(),
                rejection_rates[~is_relevant].max(),
                rejection_rates[is_relevant].mean(),
                (false_discovery_counts / discovery_counts).mean(),
                seconds,
            )


def _score_ranking(importance: np.ndarray, relevant_indices: list[int]) -> float:
    """Return the fraction of (relevant, irrelevant) column pairs that are ranked correctly."""
    irrelevant_importance = np.delete(importance, relevant_indices)
    return (importance[relevant_indices, None] > irrelevant_importance).mean()


def benchmark_rankings(arguments: argparse.Namespace) -> None:
    """Measure how often each importance measure ranks a relevant column above an irrelevant one."""
    print_table("Rankings", ["Simulation", "Sensitivity", "Attributions", "Olden", "Garson"])
    for name in ("correlated", "nonlinear", "interacting"):
        scores = []
        for repeat in range(_RANKING_REPEAT_COUNT):
            rng = np.random.default_rng([arguments.seed, repeat])
            X, y, relevant_indices, _ = SIMULATIONS[name](rng)
            model = mlprune.MLPRegressor(random_state=0).fit(X, y)
            importances = [
                mlprune.sensitivity(model, X).importance(),
                mlprune.attributions(model, X).importance()[0],
                mlprune.connection_weights(model, "olden").importance,
                mlprune.connection_weights(model, "garson").importance,
            ]
            scores.append([_score_ranking(values, relevant_indices) for values in importances])
        print_row(name, *np.mean(scores, axis=0))


PARTS = {
    "attributions": benchmark_attributions,
    "significance": benchmark_significance,
    "rankings": benchmark_rankings,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.explanations", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seed", type=int, default=1, help="the seed of the simulations")
    parser.add_argument(
        "--repeats",
        type=int,
        nargs=3,
        default=[200] * 3,
        help=f"the number of repeats for each of {', '.join(SIGNIFICANCE_TESTS)}",
    )
    arguments = parser.parse_args()
    part_names = resolve_names(parser, arguments.parts, PARTS)
    print_environment()
    for name in part_names:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
