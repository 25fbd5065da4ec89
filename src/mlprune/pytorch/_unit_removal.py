"""Copying of a module with fewer hidden units, and with size attributes that match."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from mlprune.interop import copy_module
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._resizing import get_tensor_shapes, update_size_attributes

# The indices of the units to keep in each block, ascending.
KeptUnits = Mapping[Block, np.ndarray]


def remove_units(
    module: nn.Module, kept_units: KeptUnits, replacements: Mapping[str, torch.Tensor]
) -> nn.Module:
    """Return a copy of `module` that has only the `kept_units` of the blocks listed there.

    `replacements` overrides parameters and buffers by name, before any unit is removed. The copy
    shares all unchanged tensors with `module`.
    """
    keep_masks = _build_keep_masks(kept_units)

    def prune_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = replacements.get(name, tensor)
        for axis, keep_mask in keep_masks.get(name, {}).items():
            indices = torch.as_tensor(np.flatnonzero(keep_mask), device=tensor.device)
            tensor = tensor.index_select(axis, indices)
        return tensor

    pruned_module = copy_module(module, prune_tensor)
    update_size_attributes(pruned_module, get_tensor_shapes(module))
    return pruned_module


def _build_keep_masks(kept_units: KeptUnits) -> dict[str, dict[int, np.ndarray]]:
    """Return a mask of the indices to keep, by tensor name and then by axis."""
    keep_masks: dict[str, dict[int, np.ndarray]] = {}
    for block, units in kept_units.items():
        for (name, axis), unit_indices in block.unit_indices_by_axis.items():
            keep_mask = (unit_indices < 0) | np.isin(unit_indices, units)
            masks_by_axis = keep_masks.setdefault(name, {})
            if axis in masks_by_axis:
                keep_mask &= masks_by_axis[axis]
            masks_by_axis[axis] = keep_mask
    return keep_masks


def create_standalone_copy(original_module: nn.Module, pruned_module: nn.Module) -> nn.Module:
    """Return a copy of `pruned_module` that shares no memory with it.

    The dtypes, `requires_grad` flags and training modes are restored from `original_module`.
    """
    named_tensors = (*original_module.named_parameters(), *original_module.named_buffers())
    dtypes = {name: tensor.dtype for name, tensor in named_tensors}
    module = copy_module(pruned_module, lambda name, tensor: tensor.to(dtypes.get(name), copy=True))
    for parameter, original in zip(module.parameters(), original_module.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
    for layer, original_layer in zip(module.modules(), original_module.modules(), strict=True):
        layer.training = original_layer.training
    return module


def create_evaluation_copy(module: nn.Module) -> nn.Module:
    """Return a copy of `module` in evaluation mode, which keeps its dtypes and shares matrices."""
    module = copy_module(module, lambda _, tensor: tensor.clone() if tensor.ndim < 2 else tensor)
    for layer in module.modules():
        layer.training = False
    return module
