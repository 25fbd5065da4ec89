"""The size of a module, in parameters or FLOPs, for any widths of its blocks; and its speed."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._batches import list_tensors
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._dense import DenseCall, DenseCallInterceptor, DenseLayer

# Attention multiplies activations with each other, by batched or fused operators instead.
_WEIGHT_PRODUCT_OPERATORS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.convolution)
_FIXED_COST_KEY = ""
_TIMING_ROUND_COUNT = 5


class CostModel:
    """A cost that is linear in the number of elements of each parameter.

    `rates` has the cost of one element, by parameter name, and any fixed cost under the empty name.
    """

    def __init__(
        self, module: nn.Module, blocks: Sequence[Block], rates: Mapping[str, int]
    ) -> None:
        self.blocks = blocks
        self._original_widths = np.array([block.width for block in blocks])
        shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
        shapes[_FIXED_COST_KEY] = torch.Size()
        row_by_name = {name: row for row, name in enumerate(rates)}
        self._rates = np.array(list(rates.values()), float)

        # One row for each parameter, padded with singleton axes.
        self._shapes = np.ones((len(rates), max(map(len, shapes.values()))))
        for name, row in row_by_name.items():
            self._shapes[row, : len(shapes[name])] = shapes[name]
        # The length by which each of those axes shrinks, per node removed from each block.
        self._lengths_per_node = np.zeros((len(blocks), *self._shapes.shape))
        for block_index, block in enumerate(blocks):
            for (name, axis), node_indices in block.unit_indices_by_axis.items():
                if name in row_by_name:
                    length = np.count_nonzero(node_indices == 0)
                    self._lengths_per_node[block_index, row_by_name[name], axis] = length

    @classmethod
    def for_parameters(cls, module: nn.Module, blocks: Sequence[Block]) -> CostModel:
        """Create the model that counts parameters."""
        return cls(module, blocks, {name: 1 for name, _ in module.named_parameters()})

    def compute_costs(self, widths: np.ndarray) -> np.ndarray:
        """Compute the cost for `widths`, whose last axis has the width of each block."""
        reductions = np.tensordot(self._original_widths - widths, self._lengths_per_node, 1)
        return (self._shapes - reductions).prod(axis=-1) @ self._rates

    def compute_cost(self, widths: Mapping[Block, int]) -> int:
        """Compute the cost for `widths`. A block that is not listed has its original width."""
        width_vector = np.array([widths.get(block, block.width) for block in self.blocks])
        return round(float(self.compute_costs(width_vector)))


class _FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of products with weights, as the rates of a `CostModel`."""

    def __init__(self) -> None:
        super().__init__()
        self.rates = Counter[str]()
        self._is_inside_dense_layer = False

    def count_dense_layer(
        self, layer: DenseLayer, inputs: torch.Tensor, run_layer: DenseCall
    ) -> torch.Tensor:
        self.rates[layer.weight_name] += 2 * inputs.shape[:-1].numel()
        self._is_inside_dense_layer = True
        try:
            return run_layer()
        finally:
            self._is_inside_dense_layer = False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operator = func.overloadpacket
        if operator in _WEIGHT_PRODUCT_OPERATORS and not self._is_inside_dense_layer:
            self.rates[_FIXED_COST_KEY] += flop_registry[operator](*args, **kwargs, out_val=result)
        return result


def count_flop_rates(module: nn.Module, batch_source: BatchSource) -> Counter[str]:
    """Return the rates of the FLOPs for all the batches. Only one batch of each shape is run."""
    total_rates = Counter[str]()
    rates_by_shapes: dict[tuple[torch.Size, ...], Counter[str]] = {}
    for batch in batch_source:
        shapes = tuple(tensor.shape for tensor in list_tensors(batch.inputs))
        # A batch without tensors, such as a list of strings, may have any size.
        if shapes not in rates_by_shapes or not shapes:
            counter = _FlopCounter()
            with DenseCallInterceptor(module, counter.count_dense_layer), counter:
                batch_source.runner.compute_outputs(module, batch.inputs, batch.index)
            rates_by_shapes[shapes] = counter.rates
        total_rates += rates_by_shapes[shapes]
    return total_rates


def measure_speedup(
    run_module: Callable[[nn.Module], object],
    original_module: nn.Module,
    pruned_module: nn.Module,
    device: torch.device,
) -> float:
    """Time `run_module` on both modules alternately, and return the ratio of the shortest times."""
    min_seconds = [math.inf, math.inf]
    for _ in range(_TIMING_ROUND_COUNT):
        for index, module in enumerate([original_module, pruned_module]):
            start_time = time.perf_counter()
            run_module(module)
            torch.get_device_module(device).synchronize()
            min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    return min_seconds[0] / min_seconds[1]
