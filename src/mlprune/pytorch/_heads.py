"""Detection of attention heads, from which inputs of a dense layer depend on which outputs.

With the autograd graph cut at every dense layer, a gradient from some inputs of an output
projection reaches only the queries, keys and values that compute them. Inputs whose gradients reach
disjoint sets belong to different heads. This needs no rule for any kind of attention. Query heads
that share their keys and values count as one head.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import nn

from mlprune._utils import MAX_SQUARE_MATRIX_SIZE
from mlprune.interop import copy_module
from mlprune.pytorch._batch_source import Batch
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._dense import DenseCall, DenseCallInterceptor, DenseLayer, TensorAxis

# For each tensor axis, a mask of the indices that a gradient reaches.
type _Support = dict[TensorAxis, np.ndarray]


def find_head_blocks(module: nn.Module, batch: Batch, unit_blocks: Sequence[Block]) -> list[Block]:
    """Return a block for each attention layer whose heads share no tensor with another's."""
    probe = _GradientProbe(module, batch)
    unit_consumers = {layer for block in unit_blocks for layer in block.consumers}
    consumers_by_input: dict[torch.Tensor, list[DenseLayer]] = {}
    for layer, inputs in probe.inputs_by_layer.items():
        if layer not in unit_consumers and inputs.requires_grad:
            consumers_by_input.setdefault(inputs, []).append(layer)
    blocks = []
    for inputs, consumers in consumers_by_input.items():
        try:
            block = _find_block(probe, inputs, consumers)
        except RuntimeError:  # The forward pass is not differentiable here.
            continue
        if block is not None:
            blocks.append(block)
    use_counts = Counter(
        tensor_axis
        for block in (*blocks, *unit_blocks)
        for tensor_axis in block.unit_indices_by_axis
    )
    return [
        block
        for block in blocks
        if max(map(use_counts.__getitem__, block.unit_indices_by_axis)) == 1
    ]


class _GradientProbe:
    """Holds the autograd graph of one forward pass, whose leaves are the dense layers' outputs."""

    def __init__(self, module: nn.Module, batch: Batch) -> None:
        self.inputs_by_layer: dict[DenseLayer, torch.Tensor] = {}
        self._outputs: list[tuple[DenseLayer, torch.Tensor]] = []
        module = copy_module(module, lambda _, tensor: tensor)
        self._parameters = {
            name: parameter.requires_grad_()
            for name, parameter in module.named_parameters()
            if parameter.is_floating_point()
        }
        with torch.enable_grad(), DenseCallInterceptor(module, self._cut_graph):
            batch.compute_heads(module)

    def _cut_graph(
        self, layer: DenseLayer, inputs: torch.Tensor, run_layer: DenseCall
    ) -> torch.Tensor:
        self.inputs_by_layer.setdefault(layer, inputs)
        with torch.no_grad():
            outputs = run_layer()
        self._outputs.append((layer, outputs.requires_grad_()))
        return outputs.clone()  # A leaf may not be modified in place.

    def find_support(
        self, inputs: torch.Tensor, columns: slice, includes_parameters: bool = False
    ) -> _Support:
        """Return the dense layers' outputs, and any parameters, on which some `inputs` depend."""
        cotangents = torch.zeros_like(inputs)
        cotangents[..., columns].normal_()
        parameters = self._parameters if includes_parameters else {}
        leaves = [*(outputs for _, outputs in self._outputs), *parameters.values()]
        gradients = torch.autograd.grad(
            inputs, leaves, cotangents, retain_graph=True, allow_unused=True
        )
        support: _Support = {}
        for (layer, _), gradient in zip(self._outputs, gradients, strict=False):
            if gradient is not None:
                mask = _find_nonzero_indices(gradient, -1)
                support[layer.output_key] = support.get(layer.output_key, False) | mask
        for name, gradient in zip(parameters, gradients[len(self._outputs) :], strict=True):
            for axis in range(0 if gradient is None else gradient.ndim):
                support[name, axis] = _find_nonzero_indices(gradient, axis)
        return support


def _find_nonzero_indices(tensor: torch.Tensor, axis: int) -> np.ndarray:
    rows = tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])
    return (rows.abs().amax(0) > 0).cpu().numpy()


def _find_block(
    probe: _GradientProbe, inputs: torch.Tensor, consumers: Collection[DenseLayer]
) -> Block | None:
    """Return the block of heads that compute `inputs`, if they are equal ranges of its columns."""
    input_count = inputs.shape[-1]
    first_support = probe.find_support(inputs, slice(0, 1))

    def is_in_later_head(column: int) -> bool:
        support = probe.find_support(inputs, slice(column, column + 1))
        return not any((mask & first_support[key]).any() for key, mask in support.items())

    if not first_support or input_count > MAX_SQUARE_MATRIX_SIZE:
        return None
    if not is_in_later_head(input_count - 1):
        return None
    divisors = [size for size in range(1, input_count) if input_count % size == 0]
    size_index = bisect_left(divisors, True, key=is_in_later_head)
    if not 0 < size_index < len(divisors):
        return None
    head_size = divisors[size_index]
    supports = [
        probe.find_support(inputs, slice(start, start + head_size), includes_parameters=True)
        for start in range(0, input_count, head_size)
    ]

    heads_by_axis = {layer.input_key: np.arange(input_count) // head_size for layer in consumers}
    for tensor_axis in supports[0]:
        masks = np.array([support[tensor_axis] for support in supports])
        is_partition = (masks.sum(axis=0) == 1).all() and np.ptp(masks.sum(axis=1)) == 0
        if is_partition:
            heads_by_axis[tensor_axis] = masks.argmax(axis=0)
    producers = [layer for layer in probe.inputs_by_layer if layer.output_key in first_support]
    if not all(layer.output_key in heads_by_axis for layer in producers):
        return None
    for layer in producers:
        if layer.bias_name is not None:
            heads_by_axis[layer.bias_name, 0] = heads_by_axis[layer.output_key]
    return Block(
        width=len(supports),
        producers=tuple(producers),
        consumers=tuple(consumers),
        unit_indices_by_axis=heads_by_axis,
        inputs_per_node=head_size,
    )
