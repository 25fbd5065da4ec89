"""Compare the test loss after `prune_module` with Torch-Pruning and layer-wise least squares."""

import argparse
import time
from functools import partial
from itertools import product, starmap
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.modules.models import MODEL_LOADERS, BenchmarkModel
from benchmarks.modules.peers import TorchPruningPeer, prune_by_least_squares
from benchmarks.reporting import print_environment, print_row, print_table, resolve_names
from benchmarks.timing import time_interleaved

KEEP_FRACTIONS = (0.5, 0.25)
# These are fractions of the FLOPs of the blocks, which exclude a language model's output layer.
FLOP_FRACTIONS_BY_MODEL = {
    "DistilBERT": (1 / 3, 1 / 5),
    "ViT": (0.7,),
    "MiniLM": (0.6,),
    "distilgpt2": (0.6,),
    "SmolLM2": (0.6,),
}


@torch.no_grad()
def measure_speedup(model: BenchmarkModel, pruned_module: nn.Module) -> float:
    """Return the speed-up of `pruned_module` over the unpruned one, for one forward pass."""
    calls = {
        "unpruned": partial(model.run_first_batch, model.module),
        "pruned": partial(model.run_first_batch, pruned_module),
    }
    seconds = time_interleaved(calls, round_count=7).seconds
    return seconds["unpruned"] / seconds["pruned"]


def compare_without_retraining(name: str, model: BenchmarkModel) -> list[tuple[float, float]]:
    """Prune to each of `KEEP_FRACTIONS` with every method, and print a table row for each.

    Returns, for each fraction, mlprune's loss increase divided by that of Torch-Pruning's better
    criterion, and by that of least squares.
    """
    baseline_loss = model.compute_test_loss(model.module)

    def compute_loss_increase(module: nn.Module) -> float:
        return model.compute_test_loss(module) - baseline_loss

    torch_pruning = TorchPruningPeer(model)
    start_time = time.perf_counter()
    results = model.prune_to_fractions(KEEP_FRACTIONS)
    seconds = time.perf_counter() - start_time
    least_squares_modules = prune_by_least_squares(model, KEEP_FRACTIONS)

    ratios = []
    for keep_fraction, result, least_squares_module in zip(
        KEEP_FRACTIONS, results, least_squares_modules, strict=True
    ):
        mlprune_increase = compute_loss_increase(result.module)
        magnitude_increase = compute_loss_increase(torch_pruning.prune("Magnitude", result.blocks))
        taylor_increase = compute_loss_increase(torch_pruning.prune("Taylor", result.blocks))
        least_squares_increase = compute_loss_increase(least_squares_module)
        torch_pruning_ratio = mlprune_increase / min(magnitude_increase, taylor_increase)
        least_squares_ratio = mlprune_increase / least_squares_increase
        ratios.append((torch_pruning_ratio, least_squares_ratio))
        print_row(
            name,
            keep_fraction,
            baseline_loss,
            magnitude_increase,
            taylor_increase,
            least_squares_increase,
            mlprune_increase,
            torch_pruning_ratio,
            least_squares_ratio,
            seconds,
            measure_speedup(model, result.module),
        )
    return ratios


def compare_at_equal_flops(name: str, model: BenchmarkModel, includes_peer: bool) -> None:
    """Prune heads and units to each fraction of the FLOPs, and print a table row for each."""
    baseline_loss = model.compute_test_loss(model.module)
    compute_accuracy = model.compute_test_accuracy
    baseline_accuracy = compute_accuracy(model.module) if compute_accuracy else 0.0
    results = []
    start_time = time.perf_counter()
    with model.open_pruner(includes_heads=True) as pruner:
        count_flops = pruner.flop_model.compute_cost
        blocks = pruner.selection.blocks
        total_flops = count_flops({})
        block_flops = total_flops - count_flops(dict.fromkeys(blocks, 0))
        unit_flops = total_flops - count_flops(
            {block: 0 for block in blocks if not block.has_heads}
        )
        for fraction in FLOP_FRACTIONS_BY_MODEL[name]:
            removed_flops = (1 - fraction) * block_flops
            result = pruner.prune_to_flops(1 - removed_flops / total_flops)
            seconds = "" if results else time.perf_counter() - start_time
            keep_fraction = 1 - removed_flops / unit_flops
            uniform_result = pruner.prune_to_fraction(keep_fraction) if keep_fraction > 0 else None
            results.append((fraction, seconds, result, uniform_result))

    peer = TorchPruningPeer(model) if includes_peer else None
    for fraction, seconds, result, uniform_result in results:
        loss_increase = model.compute_test_loss(result.module) - baseline_loss
        accuracy_text = ""
        if compute_accuracy:
            accuracy_text = f"{baseline_accuracy:.1%} to {compute_accuracy(result.module):.1%}"
        uniform_increase = "impossible"
        allocations = [result.blocks]
        if uniform_result is not None:
            uniform_increase = model.compute_test_loss(uniform_result.module) - baseline_loss
            allocations.append(uniform_result.blocks)
        peer_increase = "not run"
        if peer is not None:
            peer_modules = starmap(peer.prune, product(("Magnitude", "Taylor"), allocations))
            peer_losses = []
            peer_accuracies = []
            for module in peer_modules:
                peer_losses.append(model.compute_test_loss(module))
                if compute_accuracy:
                    peer_accuracies.append(compute_accuracy(module))
            peer_increase = min(peer_losses) - baseline_loss
            if compute_accuracy:
                accuracy_text += f" (Torch-Pruning: {max(peer_accuracies):.1%})"
        cells = [loss_increase, uniform_increase, peer_increase, accuracy_text, seconds]
        print_row(name, fraction, baseline_loss, *cells, measure_speedup(model, result.module))


def benchmark_retraining(name: str, model: BenchmarkModel) -> None:
    """Prune to a fifth of the parameters with retraining, and print the table row."""
    parameter_count = sum(parameter.numel() for parameter in model.module.parameters())
    start_time = time.perf_counter()
    result = model.prune(max_parameters=parameter_count // 5, retrain=True)
    seconds = time.perf_counter() - start_time
    loss_ratio = model.compute_test_loss(result.module) / model.compute_test_loss(model.module)
    speedup = measure_speedup(model, result.module)
    print_row(
        name, parameter_count, result.n_parameters, f"{loss_ratio - 1:+.1%}", seconds, speedup
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.modules", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="contains the datasets, and WikiText-2 under text/"
    )
    parser.add_argument(
        "models", nargs="*", help=f"any of {', '.join(MODEL_LOADERS)} (default: all)"
    )
    parser.add_argument("--flops", action="store_true", help="prune heads too, to a FLOP budget")
    parser.add_argument("--no-peer", action="store_true", help="with --flops, omit Torch-Pruning")
    arguments = parser.parse_args()
    known_names = FLOP_FRACTIONS_BY_MODEL if arguments.flops else MODEL_LOADERS
    model_names = resolve_names(parser, arguments.models, known_names)
    print_environment()
    if arguments.flops:
        print_table(
            "Increase in test loss at equal FLOPs, without retraining",
            [
                "Model",
                "Fraction of FLOPs",
                "Unpruned loss",
                "mlprune",
                "Equal feed-forward widths",
                "Torch-Pruning",
                "Accuracy",
                "Seconds",
                "Speed-up",
            ],
        )
        for name in model_names:
            model = MODEL_LOADERS[name](arguments.data_directory)
            compare_at_equal_flops(name, model, includes_peer=not arguments.no_peer)
        return

    print_table(
        "Increase in test loss, without retraining",
        [
            "Model",
            "Fraction kept",
            "Unpruned loss",
            "Magnitude",
            "Taylor",
            "Least squares",
            "mlprune",
            "mlprune / Torch-Pruning",
            "mlprune / least squares",
            "Seconds",
            "Speed-up",
        ],
    )
    ratios = []
    tabular_models = {}
    for name in model_names:
        model = MODEL_LOADERS[name](arguments.data_directory)
        ratios += compare_without_retraining(name, model)
        if model.is_tabular:
            tabular_models[name] = model
    # A ratio is negative where one of the losses decreased, and then has no geometric mean.
    positive_ratios = np.array([pair for pair in ratios if min(pair) > 0])
    mean_ratios = np.exp(np.log(positive_ratios).mean(axis=0))
    print(
        f"\nRatios over {len(positive_ratios)} rows: geometric means {mean_ratios.round(3)}, "
        f"worst {positive_ratios.max(axis=0).round(3)}"
    )

    print_table(
        "A fifth of the parameters, with retraining",
        ["Model", "Parameters", "After pruning", "Change in test loss", "Seconds", "Speed-up"],
    )
    for name, model in tabular_models.items():
        benchmark_retraining(name, model)


if __name__ == "__main__":
    main()
