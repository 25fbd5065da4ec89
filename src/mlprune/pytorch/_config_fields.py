"""Discovery of the Hugging Face config fields that set the widths of blocks.

`from_pretrained` rebuilds a model from its config, so the config must state the pruned widths. The
blocks that a field controls are found empirically: the model is instantiated on the meta device
with that field changed, and its tensor shapes are compared with the original ones.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from mlprune.interop import is_instance_by_name
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._resizing import HEAD_COUNT_PATTERN, get_tensor_shapes

type _TensorShapes = dict[str, list[int]]
type _AttributePath = tuple[str, ...]


@dataclass(frozen=True)
class ConfigField:
    """Identifies values in the config of the submodule `module_name` that are scaled together.

    They and the widths of `blocks` are proportional to one of `allowed_steps`, which descend from
    the original one. Only head counts have several values.
    """

    module_name: str
    original_values: dict[_AttributePath, float]
    allowed_steps: Sequence[int]
    blocks: tuple[Block, ...] = ()

    def scale_values(self, config: object, numerator: int, denominator: int) -> None:
        """Set the values in `config` to a fraction of the original ones."""
        for (*parent_path, attribute), value in self.original_values.items():
            parent_config = reduce(getattr, parent_path, config)
            setattr(parent_config, attribute, value * numerator // denominator)


def find_config_fields(
    module: nn.Module, blocks: Sequence[Block], name: str = ""
) -> tuple[list[ConfigField], list[Block]]:
    """Return the fields that set the widths of `blocks`, and the blocks that lack such a field.

    A block outside any Hugging Face model needs no field, and is in neither list.
    """
    prefix = f"{name}." if name else ""
    blocks = [block for block in blocks if block.producers[0].weight_name.startswith(prefix)]
    if not blocks:
        return [], []
    is_pretrained = is_instance_by_name(module, "transformers.modeling_utils", "PreTrainedModel")
    original_shapes = _compute_tensor_shapes(module, prefix) if is_pretrained else None
    if original_shapes is not None:
        fields = _find_model_fields(module, name, blocks, original_shapes)
        return fields, _list_unmatched_blocks(blocks, fields)

    # A model whose constructor has other arguments may contain one that takes only the config.
    fields = []
    unmatched_blocks = []
    for child_name, child in module.named_children():
        child_fields, child_blocks = find_config_fields(child, blocks, prefix + child_name)
        fields += child_fields
        unmatched_blocks += child_blocks
    return fields, _list_unmatched_blocks(blocks, fields) if is_pretrained else unmatched_blocks


def _find_model_fields(
    model: nn.Module, name: str, blocks: Sequence[Block], original_shapes: _TensorShapes
) -> list[ConfigField]:
    """Return the fields in the config of the Hugging Face `model` that set any of `blocks`."""
    prefix = f"{name}." if name else ""
    fields: list[ConfigField] = []
    candidates = _iter_candidate_fields(name, model.config, blocks)
    for candidate in sorted(candidates, key=lambda field: -field.allowed_steps[0]):
        unmatched_blocks = _list_unmatched_blocks(blocks, fields)
        if any(block in unmatched_blocks for block in candidate.blocks):
            field = _verify_field(model, prefix, candidate, unmatched_blocks, original_shapes)
            if field.blocks:
                fields.append(field)
    return fields


def _list_unmatched_blocks(blocks: Sequence[Block], fields: Sequence[ConfigField]) -> list[Block]:
    return [block for block in blocks if not any(block in field.blocks for field in fields)]


def _iter_candidate_fields(
    model_name: str, config: object, blocks: Sequence[Block], parent_path: _AttributePath = ()
) -> Iterator[ConfigField]:
    """Yield the fields of `config` and its nested configs, with the blocks that they might set.

    A field may hold a width, its ratio to another size, or None for a default.
    """

    def create_field(values: dict[_AttributePath, float], has_heads: bool) -> ConfigField:
        step_count = math.gcd(*map(int, values.values()))
        candidate_blocks = tuple(
            block
            for block in blocks
            if block.has_heads == has_heads and block.width % step_count == 0
        )
        return ConfigField(model_name, values, range(step_count, 0, -1), candidate_blocks)

    head_counts: dict[_AttributePath, float] = {}
    for key, value in sorted(vars(config).items(), key=lambda item: item[1] is None):
        path = (*parent_path, key)
        is_nested_config = hasattr(value, "to_json_string")
        if is_nested_config:
            yield from _iter_candidate_fields(model_name, value, blocks, path)
        elif value is None and not key.startswith("_"):
            for width in {block.width for block in blocks if not block.has_heads}:
                yield create_field({path: width}, has_heads=False)
        elif type(value) is int and value > 0 and HEAD_COUNT_PATTERN.search(key):
            head_counts[path] = value
        elif type(value) in (int, float) and value >= 2 and value % 1 == 0:
            yield create_field({path: value}, has_heads=False)
    if head_counts:
        yield create_field(head_counts, has_heads=True)


def _compute_tensor_shapes(
    model: nn.Module, prefix: str, field: ConfigField | None = None, step: int = 0
) -> _TensorShapes | None:
    """Return the tensor shapes of a new model with `field` at `step`, or None if that fails."""
    config: Any = copy.deepcopy(model.config)
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            if field is not None:
                field.scale_values(config, step, field.allowed_steps[0])
            if hasattr(config, "validate"):
                config.validate()
            meta_model = type(model)(config)
    except Exception:  # The constructor and the config's validators are user code.
        return None
    return {prefix + name: list(shape) for name, shape in get_tensor_shapes(meta_model).items()}


def _verify_field(
    model: nn.Module,
    prefix: str,
    field: ConfigField,
    blocks: Sequence[Block],
    original_shapes: _TensorShapes,
) -> ConfigField:
    """Return `field` with those of `blocks` that it shrinks, if it changes no other shape."""
    step_count, *smaller_steps = field.allowed_steps
    # A config may reject a head count that does not divide another size, so each one is tried.
    has_heads = field.blocks[0].has_heads
    verified_steps = [step_count]
    controlled_blocks: list[Block] = []
    for step in smaller_steps if has_heads else [step_count // 2]:
        shapes = _compute_tensor_shapes(model, prefix, field, step)
        if shapes is None:
            continue
        changed_blocks = []
        expected_shapes = copy.deepcopy(original_shapes)
        for block in blocks:
            weight_name = block.producers[0].weight_name
            if shapes.get(weight_name) == original_shapes.get(weight_name):
                continue
            changed_blocks.append(block)
            width = block.width * step / step_count
            for (name, axis), node_indices in block.unit_indices_by_axis.items():
                if name in expected_shapes:
                    expected_shapes[name][axis] -= int(np.count_nonzero(node_indices >= width))
        is_divisible = all(block.width % step_count == 0 for block in changed_blocks)
        if not (changed_blocks and is_divisible and expected_shapes == shapes):
            break
        controlled_blocks = changed_blocks
        verified_steps.append(step)
    allowed_steps = verified_steps if has_heads else field.allowed_steps
    return replace(field, allowed_steps=allowed_steps, blocks=tuple(controlled_blocks))
