"""Verification that a module still works when it is copied, and when nodes are removed."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from mlprune._utils import create_diagnostic
from mlprune.pytorch._batch_source import Batch
from mlprune.pytorch._batches import TensorTree
from mlprune.pytorch._blocks import Block, ExclusionReasons, build_exclusion_reasons, find_blocks
from mlprune.pytorch._heads import find_head_blocks
from mlprune.pytorch._runner import ModuleRunner, is_close
from mlprune.pytorch._tracing import MODULE_OUTPUT_REASON, DependencyTracer
from mlprune.pytorch._unit_removal import KeptUnits, create_evaluation_copy, remove_units

_REMOVAL_STRIDE = 3  # The trial removes one unit in this many.


def find_prunable_blocks(
    module: nn.Module, batch: Batch, includes_heads: bool
) -> tuple[list[Block], ExclusionReasons]:
    """Trace `module` on `batch`, and return the blocks that pass a trial removal of nodes.

    Also return the reason why each other dense layer is excluded.
    """
    tracer = DependencyTracer(module)
    runner = batch.batch_source.runner
    inputs = runner.copy_to_device(batch.inputs)
    with tracer.record_operations():
        tracer.exclude_units(
            runner.compute_outputs(module, inputs, batch.index), MODULE_OUTPUT_REASON
        )
    blocks, reasons = find_blocks(tracer)
    if includes_heads:
        blocks += find_head_blocks(module, batch, blocks)
        blocks.sort(key=lambda block: list(tracer.layers).index(block.producers[0]))
    for block in blocks:
        for layer in block.producers:
            reasons.pop(layer.name, None)

    trials = {"hard_coded_width": partial(_has_expected_outputs, module, batch, tracer.epsilon)}
    if _runs_in_training_mode(module, batch, {}):
        trials["training_mode_consumer"] = partial(_runs_in_training_mode, module, batch)
    for code, passes_trial in trials.items():
        kept_units = {
            block: _select_trial_nodes(block, index) for index, block in enumerate(blocks)
        }
        if blocks and not passes_trial(kept_units):
            failed_blocks = [
                block for block in blocks if not passes_trial({block: kept_units[block]})
            ]
            reasons |= build_exclusion_reasons(failed_blocks, create_diagnostic(code))
            blocks = [block for block in blocks if block not in failed_blocks]
    return blocks, reasons


def _select_trial_nodes(block: Block, block_index: int) -> np.ndarray:
    """Return the nodes that a trial keeps."""
    nodes = np.arange(block.width)
    if not block.has_heads:
        return nodes[nodes % _REMOVAL_STRIDE != 1]
    # Unequal numbers of heads expose a tensor that several layers share, such as a position bias.
    removed_count = min(block.width - 1, 1 + block_index // 2 % 2)
    return np.sort(np.roll(nodes, block_index // 2)[removed_count:])


def _runs_in_training_mode(module: nn.Module, batch: Batch, kept_units: KeptUnits) -> bool:
    # Training mode updates running statistics, which other copies share.
    pruned_module = create_evaluation_copy(remove_units(module, kept_units, {}))
    try:
        batch.compute_heads(pruned_module.train())
    except ValueError, NotImplementedError:
        return False
    return True


def _has_expected_outputs(
    module: nn.Module, batch: Batch, epsilon: float, kept_units: KeptUnits
) -> bool:
    """Return whether removing nodes gives the same outputs as zeroing their consumers' weights.

    That equivalence does not hold for a normalized block, so only its output shapes are compared.
    """
    unnormalized_units = {
        block: units for block, units in kept_units.items() if not block.normalization_names
    }
    masked_weights = _mask_consumer_weights(module, unnormalized_units)
    expected_heads = batch.compute_heads(remove_units(module, {}, masked_weights))
    try:
        actual_heads = batch.compute_heads(remove_units(module, unnormalized_units, {}))
        fully_pruned_heads = actual_heads
        if len(unnormalized_units) < len(kept_units):
            fully_pruned_heads = batch.compute_heads(remove_units(module, kept_units, {}))
    except ValueError:
        return False
    if [head.shape for head in fully_pruned_heads] != [head.shape for head in expected_heads]:
        return False
    return all(map(partial(is_close, epsilon=epsilon), expected_heads, actual_heads, strict=True))


def verify_copy(source: nn.Module, runner: ModuleRunner, batches: Sequence[TensorTree]) -> None:
    """Raise ValueError unless a copy of `source` has its outputs on the first and last batch."""
    module_copy = create_evaluation_copy(source)
    training_modes = {layer: layer.training for layer in source.modules()}
    try:
        for layer in training_modes:
            layer.training = False
        for index in sorted({0, len(batches) - 1}):
            actual_outputs = runner.run_batch(module_copy, batches[index], index).values()
            expected_outputs = runner.run_batch(source, batches[index], index).values()
            if not all(map(is_close, expected_outputs, actual_outputs, strict=True)):
                raise ValueError(
                    f"A copy of the module has other outputs than the module on batch {index}. A "
                    "hook or another function probably refers to the original, which copy.deepcopy "
                    "does not change. Make that function a method."
                )
    finally:
        for layer, is_training in training_modes.items():
            layer.training = is_training


def _mask_consumer_weights(module: nn.Module, kept_units: KeptUnits) -> dict[str, torch.Tensor]:
    """Return copies of the consumers' weights, zeroed at the units that are not kept."""
    masked_weights: dict[str, torch.Tensor] = {}
    for block, units in kept_units.items():
        for consumer in block.consumers:
            name = consumer.weight_name
            if name not in masked_weights:
                masked_weights[name] = module.get_parameter(name).clone()
            removed_inputs = np.delete(
                block.get_input_indices(consumer), block.get_input_positions(units)
            )
            masked_weights[name].movedim(consumer.input_axis, 0)[removed_inputs.tolist()] = 0
    return masked_weights
