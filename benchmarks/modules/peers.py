"""Prune the same blocks to the same widths as `prune_module`, by other methods."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import mlprune
from benchmarks.modules.models import BenchmarkModel
from mlprune.pytorch import _statistics


def prune_by_least_squares(
    model: BenchmarkModel, keep_fractions: Sequence[float]
) -> list[nn.Module]:
    """Return a module for each of `keep_fractions`, pruned by layer-wise least squares.

    This is mlprune's procedure, with the next layer's squared reconstruction error as the
    saliency and with equal row weights.
    """

    def compute_weight_gram(statistics: _statistics.LayerStatistics) -> np.ndarray:
        weight = _statistics.as_array(statistics.weight)
        return weight @ weight.T

    def make_uniform_weights(rows: torch.Tensor) -> torch.Tensor:
        return rows.new_ones(len(rows))

    gram_method_name = _statistics.LayerStatistics.compute_jacobian_gram.__name__
    with (
        patch.object(_statistics.LayerStatistics, gram_method_name, compute_weight_gram),
        patch.object(_statistics, _statistics.compute_row_weights.__name__, make_uniform_weights),
    ):
        return [result.module for result in model.prune_to_fractions(keep_fractions)]


class TorchPruningPeer:
    """Prune with Torch-Pruning's dependency graph and importance criteria.

    Construction accumulates the gradients for the Taylor criterion, in one pass over the batches.
    """

    def __init__(self, model: BenchmarkModel) -> None:
        self.model = model
        self.module = _convert_conv1d_to_linear(model.module)
        torch.manual_seed(0)
        for batch in model.batches:
            model.compute_batch_loss(self.module, batch).backward()

    def prune(self, criterion: str, blocks: Sequence[mlprune.PrunedBlock]) -> nn.Module:
        """Return a copy pruned to the widths of `blocks`, by "Magnitude" or "Taylor" importance."""
        import torch_pruning as tp

        module = copy.deepcopy(self.module)
        for parameter, source in zip(module.parameters(), self.module.parameters(), strict=True):
            parameter.grad = source.grad
        graph = tp.DependencyGraph().build_dependency(
            module, self.model.batches[0], forward_fn=self.model.compute_batch_loss, verbose=False
        )
        compute_importance = getattr(tp.importance, f"Group{criterion}Importance")()

        def get_coupled_layers(block: mlprune.PrunedBlock, unit_indices: Iterable[int]) -> Any:
            layer = module.get_submodule(block.makers[0])
            return graph.get_pruning_group(layer, tp.prune_linear_out_channels, list(unit_indices))

        def score_nodes(block: mlprune.PrunedBlock) -> torch.Tensor:
            if block.kind == "units":
                return compute_importance(get_coupled_layers(block, range(block.before)))
            layer = module.get_submodule(block.readers[0])
            columns = list(range(layer.in_features))
            group = graph.get_pruning_group(layer, tp.prune_linear_in_channels, columns)
            return compute_importance(group).reshape(block.before, -1).sum(1)

        blocks = [block for block in blocks if block.after < block.before]
        importances = list(map(score_nodes, blocks))
        module.zero_grad()
        for block, importance in zip(blocks, importances, strict=True):
            removed_nodes = importance.argsort()[: block.before - block.after].tolist()
            if block.kind == "units":
                get_coupled_layers(block, removed_nodes).prune()
            else:
                # This equals removal, for which Torch-Pruning needs code for each architecture.
                weight = module.get_submodule(block.readers[0]).weight
                weight.data.view(len(weight), block.before, -1)[:, removed_nodes] = 0
        return module


def _convert_conv1d_to_linear(source: nn.Module) -> nn.Module:
    """Return a copy of `source` with GPT-2's `Conv1D` layers replaced by equivalent `Linear` ones.

    Torch-Pruning does not support `Conv1D`, which is a `Linear` with a transposed weight.
    """
    module = copy.deepcopy(source)
    for name, submodule in list(module.named_modules()):
        if type(submodule).__name__ == "Conv1D":
            linear = nn.Linear(*submodule.weight.shape)
            linear.load_state_dict({"weight": submodule.weight.T, "bias": submodule.bias})
            module.set_submodule(name, linear)
    return module
