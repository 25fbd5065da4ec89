"""Weight compensation: each consumer reconstructs the removed units from the kept ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from mlprune._utils import track_progress
from mlprune.pruning import Moments, compensate_weights
from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._calibration import Calibration
from mlprune.pytorch._dense import DenseCall, DenseCallInterceptor, DenseLayer
from mlprune.pytorch._normalization import rebalance_normalization
from mlprune.pytorch._objectives import Objective
from mlprune.pytorch._statistics import (
    MomentAccumulator,
    as_array,
    record_layer_calls,
    select_masked_rows,
)
from mlprune.pytorch._unit_removal import KeptUnits, remove_units
from mlprune.pytorch._widths import BlockWidths

_ROWS_PER_UNIT = 60  # The sample size of a regression that needs its own pass over the batches.


@dataclass
class WeightCompensator:
    """Builds pruned copies of `module` at any widths, from the results of one calibration pass."""

    module: nn.Module
    batch_source: BatchSource
    objective: Objective
    calibration: Calibration

    def build_pruned_module(self, widths: BlockWidths) -> nn.Module:
        """Return a compensated copy of the module at `widths`, sharing its unchanged tensors."""
        kept_units: dict[Block, np.ndarray] = {}
        replacements: dict[str, torch.Tensor] = {}
        rankings = self.calibration.rankings
        pruned_blocks = [
            block for block in rankings if widths.get(block, block.width) < block.width
        ]
        with track_progress(len(pruned_blocks), "Compensating", "blocks") as advance:
            for block in pruned_blocks:
                follows_pruned_block = any(
                    set(earlier_block.consumers) & set(block.producers)
                    for earlier_block in kept_units
                )
                kept_units[block] = rankings[block].get_kept_units(widths[block])
                if block.normalization_names:
                    updated_module = remove_units(self.module, {}, replacements)
                    replacements |= rebalance_normalization(
                        updated_module, block, kept_units[block], self.batch_source
                    )
                # In both cases, the kept units no longer have their original activations.
                joint_accumulators = {}
                if block.normalization_names or follows_pruned_block:
                    joint_accumulators = self._accumulate_joint_moments(
                        block, kept_units, replacements
                    )
                self._compensate_block(block, kept_units[block], joint_accumulators, replacements)
                advance()
        return remove_units(self.module, kept_units, replacements)

    def _accumulate_joint_moments(
        self, block: Block, kept_units: KeptUnits, replacements: Mapping[str, torch.Tensor]
    ) -> dict[DenseLayer, MomentAccumulator]:
        """Run the original and the pruned module, and accumulate joint moments for each consumer.

        The columns are all the units of `block` in the original module, followed by its kept units
        in the pruned module.
        """
        pruned_module = remove_units(self.module, kept_units, replacements)
        accumulators = {layer: MomentAccumulator() for layer in block.consumers}
        pruned_inputs: list[torch.Tensor] = []

        def record_inputs(
            layer: DenseLayer, inputs: torch.Tensor, run_layer: DenseCall
        ) -> torch.Tensor:
            if layer in accumulators:
                pruned_inputs.append(inputs.clone())
            return run_layer()

        for batch in self.batch_source.iter_low_discrepancy():
            pruned_inputs.clear()
            with DenseCallInterceptor(pruned_module, record_inputs):
                batch.compute_heads(pruned_module)
            calls = record_layer_calls(self.module, batch, self.objective, accumulators)
            for call, inputs in zip(calls, pruned_inputs, strict=False):
                if inputs.shape[:-1] != call.row_mask.shape:
                    continue  # The pruned module routed different rows to this layer.
                original_columns = block.get_input_indices(call.layer)
                pruned_columns = _get_pruned_input_indices(block, call.layer, kept_units)
                original_rows = call.inputs[:, original_columns]
                pruned_rows = select_masked_rows(inputs, call.row_mask)[:, pruned_columns]
                joint_rows = torch.hstack([original_rows, pruned_rows])
                accumulators[call.layer].add_rows(joint_rows, call.row_weights)
            min_row_count = min(accumulator.row_count for accumulator in accumulators.values())
            if min_row_count >= _ROWS_PER_UNIT * block.input_count:
                break
        return accumulators

    def _compensate_block(
        self,
        block: Block,
        units: np.ndarray,
        joint_accumulators: Mapping[DenseLayer, MomentAccumulator],
        replacements: dict[str, torch.Tensor],
    ) -> None:
        """Add to `replacements` the parameters of each consumer, refitted on the kept `units`.

        A consumer uses its joint moments if they have enough rows, and otherwise the moments from
        the calibration pass.
        """
        ranking = self.calibration.rankings[block]
        positions = block.get_input_positions(units)
        accumulators = self.calibration.load_accumulators(block)
        for layer, accumulator in zip(block.consumers, accumulators, strict=True):
            regressor_columns = positions
            regressor_count = block.input_count
            joint_accumulator = joint_accumulators.get(layer)
            if joint_accumulator is not None and joint_accumulator.row_count > block.input_count:
                accumulator = joint_accumulator
                regressor_count = len(positions)
                regressor_columns = block.input_count + np.arange(regressor_count)
            moments = accumulator.compute_moments(
                has_bias=layer.bias_name is not None,
                unexplained_fraction=ranking.compute_unexplained_fraction(len(units)),
                regressor_count=regressor_count,
            )
            self._compensate_layer(
                block, layer, positions, regressor_columns, moments, replacements
            )

    def _compensate_layer(
        self,
        block: Block,
        layer: DenseLayer,
        positions: np.ndarray,
        regressor_columns: np.ndarray,
        moments: Moments,
        replacements: dict[str, torch.Tensor],
    ) -> None:
        """Add to `replacements` the compensated weight and bias of the consumer `layer`.

        In `moments`, the original inputs come first, and the kept ones, at `positions` in the
        block, are `regressor_columns`.
        """

        def get_current_parameter(name: str) -> torch.Tensor:
            return replacements.get(name, self.module.get_parameter(name))

        weight = get_current_parameter(layer.weight_name).clone()
        weight_by_input = weight.movedim(layer.input_axis, 0)
        input_indices = block.get_input_indices(layer)
        block_weight = np.zeros((len(moments.mean), weight_by_input[0].numel()))
        block_weight[: len(input_indices)] = as_array(weight_by_input[input_indices])
        compensated_weight, bias_shift = compensate_weights(
            block_weight, regressor_columns, moments
        )
        weight_by_input[input_indices[positions]] = weight.new_tensor(compensated_weight)
        replacements[layer.weight_name] = weight
        if layer.bias_name is not None:
            bias = get_current_parameter(layer.bias_name)
            replacements[layer.bias_name] = bias + bias.new_tensor(bias_shift)


def _get_pruned_input_indices(block: Block, layer: DenseLayer, kept_units: KeptUnits) -> np.ndarray:
    """Return the indices of the kept units of `block` among the pruned `layer`'s inputs.

    They also depend on the units removed from any other block that `layer` consumes.
    """
    is_kept = np.ones(len(block.unit_indices_by_axis[layer.input_key]), bool)
    for pruned_block, units in kept_units.items():
        if layer.input_key in pruned_block.unit_indices_by_axis:
            positions = pruned_block.get_input_positions(units)
            removed_inputs = np.delete(pruned_block.get_input_indices(layer), positions)
            is_kept[removed_inputs] = False
    pruned_indices = np.cumsum(is_kept) - 1
    kept_inputs = block.get_input_indices(layer)[block.get_input_positions(kept_units[block])]
    return pruned_indices[kept_inputs]
