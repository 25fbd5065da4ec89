"""The stages of `prune_module`: find the blocks, calibrate once, and evaluate candidate widths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import IO

import numpy as np
import torch
from torch import nn

from mlprune._utils import Task
from mlprune.interop import create_frozen_copy
from mlprune.pytorch._batch_source import BatchSource
from mlprune.pytorch._batches import TensorTree
from mlprune.pytorch._block_selection import BlockSelection, find_excluded_tensors
from mlprune.pytorch._block_verification import find_prunable_blocks, verify_copy
from mlprune.pytorch._blocks import Block
from mlprune.pytorch._calibration import Calibration
from mlprune.pytorch._compensation import WeightCompensator
from mlprune.pytorch._costs import CostModel, count_flop_rates, measure_speedup
from mlprune.pytorch._distillation import (
    compute_default_step_count,
    distill_module,
    find_trainable_parameter_names,
)
from mlprune.pytorch._loss_curves import measure_loss_curves
from mlprune.pytorch._objectives import select_objective
from mlprune.pytorch._result import ModuleResult, PrunedBlock
from mlprune.pytorch._runner import ForwardFunction, ModuleRunner, find_pooled_outputs
from mlprune.pytorch._unit_removal import create_evaluation_copy, create_standalone_copy
from mlprune.pytorch._validation import ValidationResult, validate_pruned_module
from mlprune.pytorch._widths import (
    BlockWidths,
    CoupledLayers,
    PathPoint,
    build_width_path,
    find_coupled_layers,
    select_min_widths,
    select_widths_by_fraction,
)

# When every candidate is retrained, bisection stops once the remaining sizes are within this ratio.
_CONVERGED_SIZE_RATIO = 1.05


@dataclass(frozen=True)
class _Candidate:
    """Holds a standalone module pruned to `widths`, and its result on the validation batches."""

    widths: BlockWidths
    module: nn.Module
    validation: ValidationResult


class ModulePruner:
    """Prunes one module to any number of targets, with one shared calibration pass.

    The constructor finds the blocks, and rejects an unprunable module before any full pass over the
    batches. Its options are those of `prune_module`, and `moments_file` is a temporary file.
    """

    def __init__(
        self,
        module: nn.Module,
        batches: Sequence[TensorTree],
        moments_file: IO[bytes],
        *,
        includes_heads: bool,
        follow_config: bool = True,
        exclude: Sequence[str] = (),
        forward: ForwardFunction | None = None,
        task: Task = "auto",
        multiple_of: int | None = None,
        retrain: bool = False,
        n_steps: int | None = None,
    ) -> None:
        self.multiple_of = multiple_of
        self.retrain = retrain
        self.step_count = n_steps
        self._moments_file = moments_file
        self.original_module = module
        self.frozen_module = create_frozen_copy(module)
        self._excluded_tensors = find_excluded_tensors(module, exclude)
        runner = ModuleRunner.from_module(self.frozen_module, forward)
        runner = runner.make_deterministic(self.frozen_module, batches[0])
        # The frozen copy of a half-precision module may have other dtypes.
        self._source_runner = replace(ModuleRunner.from_module(module, forward), seed=runner.seed)
        verify_copy(module, self._source_runner, batches)
        pooled_outputs = find_pooled_outputs(runner, self.frozen_module, batches[0])
        self._all_batches = BatchSource(runner, batches, range(len(batches)), pooled_outputs)
        self.objective = select_objective(self.frozen_module, self._all_batches, task)
        self.training_batches, self.validation_batches = self._all_batches.split_validation()
        blocks, reasons = find_prunable_blocks(
            self.frozen_module, self._all_batches.get_batch(0), includes_heads
        )
        self.selection = BlockSelection(
            self.frozen_module, blocks, reasons, follow_config, self._excluded_tensors
        )
        self._parameter_model = CostModel.for_parameters(self.frozen_module, blocks)

    def prune_to_fraction(self, keep_fraction: float) -> ModuleResult:
        """Prune every block to the allowed width nearest to `keep_fraction` of its units."""
        # The first selection fails early. Calibration may then exclude more blocks.
        select_widths_by_fraction(self._find_coupled_layers(), keep_fraction)
        self._calibrate(self.selection.blocks)
        widths = select_widths_by_fraction(self._find_coupled_layers(), keep_fraction)
        return self._build_result(self._build_candidate(widths))

    def prune_to_parameter_count(self, max_parameters: int) -> ModuleResult:
        """Prune to the first widths on the greedy path that have at most `max_parameters`."""
        return self._prune_to_cost(
            self._parameter_model,
            max_parameters,
            lambda cost: (
                f"max_parameters={max_parameters:,} cannot be met: with every block at "
                f"its minimum width, the module has {cost:,} parameters."
            ),
        )

    def prune_to_flops(self, max_fraction: float) -> ModuleResult:
        """Prune to the first widths on the greedy path that have `max_fraction` of the FLOPs."""
        original_flops = self.flop_model.compute_cost({})
        return self._prune_to_cost(
            self.flop_model,
            max_fraction * original_flops,
            lambda cost: (
                f"max_flops={max_fraction:g} cannot be met: with every block at its "
                f"minimum width, the module has {cost / original_flops:.1%} of its FLOPs."
            ),
        )

    def _prune_to_cost(
        self, cost_model: CostModel, max_cost: float, format_error: Callable[[int], str]
    ) -> ModuleResult:
        def validate_budget() -> None:
            min_cost = cost_model.compute_cost(select_min_widths(self._find_coupled_layers()))
            if min_cost > max_cost:
                advice = " Try follow_config=False." if self.selection.has_config else ""
                raise ValueError(format_error(min_cost) + advice)

        # The first check fails early. Calibration may then exclude more blocks.
        validate_budget()
        path = self._build_path(cost_model)
        validate_budget()
        point = next(point for point in path if point.cost <= max_cost)
        return self._build_result(self._build_candidate(point.widths), point)

    def prune_within_tolerance(self, tolerance: float) -> ModuleResult:
        """Prune to the smallest widths within `tolerance`, by bisection on the greedy path."""
        path = self._build_path(self._parameter_model)
        best_candidate = None
        passing_index = 0  # The path starts at the original widths.
        failing_index = len(path)
        while failing_index - passing_index > 1:
            min_cost = path[failing_index - 1].cost
            has_converged = path[passing_index].cost < _CONVERGED_SIZE_RATIO * min_cost
            if self.retrain and best_candidate is not None and has_converged:
                break
            middle_index = (passing_index + failing_index) // 2
            candidate = self._build_candidate(path[middle_index].widths, tolerance)
            if candidate.validation.is_within_tolerance(tolerance):
                best_candidate = candidate
                passing_index = middle_index
            else:
                failing_index = middle_index
        return self._build_result(best_candidate or self._build_candidate({}), path[passing_index])

    @cached_property
    def flop_model(self) -> CostModel:
        """The FLOPs for all the batches, as a function of the widths."""
        rates = count_flop_rates(self.frozen_module, self._all_batches)
        return CostModel(self.frozen_module, self._parameter_model.blocks, rates)

    def _calibrate(self, blocks: Sequence[Block]) -> None:
        """Calibrate on the first call. This may exclude blocks, so it precedes choosing widths."""
        if hasattr(self, "_calibration"):
            return
        self._calibration = Calibration(
            self.frozen_module, blocks, self.training_batches, self.objective, self._moments_file
        )
        self.selection.exclude_uncalibrated_blocks(self._calibration)
        self._compensator = WeightCompensator(
            self.frozen_module, self.training_batches, self.objective, self._calibration
        )

    @cached_property
    def _loss_curves(self) -> dict[Block, np.ndarray]:
        return measure_loss_curves(
            self._compensator, self.selection.unconstrained_blocks, self.validation_batches
        )

    def _find_coupled_layers(self) -> list[CoupledLayers]:
        selection = self.selection
        return find_coupled_layers(selection.blocks, selection.config_fields, self.multiple_of)

    def _build_path(self, cost_model: CostModel) -> list[PathPoint]:
        self._calibrate(self.selection.unconstrained_blocks)
        return build_width_path(self._find_coupled_layers(), cost_model, self._loss_curves)

    def _build_candidate(self, widths: BlockWidths, tolerance: float | None = None) -> _Candidate:
        """Prune to `widths` and, with `retrain`, distill the result if that reduces its change.

        Distillation is skipped if compensation alone is exact, or is within `tolerance`.
        """
        pruned_module = self._compensator.build_pruned_module(widths)
        compensated = self._evaluate_module(pruned_module, widths)
        if not self.retrain or compensated.validation.output_change == 0:
            return compensated
        if tolerance is not None and compensated.validation.is_within_tolerance(tolerance):
            return compensated
        trainable_names = find_trainable_parameter_names(self.original_module)
        student = distill_module(
            teacher=self.frozen_module,
            initial_student=pruned_module,
            trainable_names=trainable_names - self._excluded_tensors,
            batch_source=self.training_batches,
            objective=self.objective,
            step_count=self._resolve_step_count(),
        )
        distilled = self._evaluate_module(student, widths)
        if distilled.validation.output_change < compensated.validation.output_change:
            return distilled
        return compensated

    def _evaluate_module(self, pruned_module: nn.Module, widths: BlockWidths) -> _Candidate:
        """Validate the module as it would be returned, with its dtypes and its updated config."""
        module = create_standalone_copy(self.original_module, pruned_module)
        for field in self.selection.config_fields:
            block = field.blocks[0]
            if widths.get(block, block.width) < block.width:
                config = module.get_submodule(field.module_name).config
                field.scale_values(config, widths[block], block.width)
        validation = validate_pruned_module(
            self.frozen_module, create_frozen_copy(module), self.validation_batches, self.objective
        )
        return _Candidate(widths=widths, module=module, validation=validation)

    def _resolve_step_count(self) -> int:
        """Return `n_steps`, or a default for the size of the module and of the data."""
        if self.step_count is not None:
            return self.step_count
        row_count = max(self._calibration.row_counts.values())
        parameter_count = self._parameter_model.compute_cost({})
        return compute_default_step_count(parameter_count, row_count, len(self.training_batches))

    def _estimate_flops_without_config(self, point: PathPoint) -> int:
        """Return the lowest FLOPs that have the estimated loss of `point`, with free widths."""
        blocks = self.selection.unconstrained_blocks
        coupled_layers = find_coupled_layers(blocks, [], self.multiple_of)
        path = build_width_path(coupled_layers, self.flop_model, self._loss_curves)
        return round(min(item.cost for item in path if item.loss_increase <= point.loss_increase))

    def _build_result(self, candidate: _Candidate, point: PathPoint | None = None) -> ModuleResult:
        rankings = self._calibration.rankings
        pruned_blocks = tuple(
            PrunedBlock(
                makers=tuple(layer.name for layer in block.producers),
                readers=tuple(layer.name for layer in block.consumers),
                before=block.width,
                kept=rankings[block].get_kept_units(candidate.widths.get(block, block.width)),
                kind="heads" if block.has_heads else "units",
            )
            for block in self.selection.blocks
        )
        flops_without_config = None
        if point is not None and self.selection.has_config:
            flops_without_config = self._estimate_flops_without_config(point)
        speedup = measure_speedup(
            partial(self._source_runner.run_batch, batch=self._all_batches.batches[0]),
            create_evaluation_copy(self.original_module),
            create_evaluation_copy(candidate.module),
            self._source_runner.device,
        )
        return ModuleResult(
            module=candidate.module,
            blocks=pruned_blocks,
            diagnostics=self.selection.reasons,
            n_parameters_before=self._parameter_model.compute_cost({}),
            n_parameters=sum(parameter.numel() for parameter in candidate.module.parameters()),
            task="classification" if self.objective.uses_logits else "regression",
            change=candidate.validation.output_change,
            error_rise=candidate.validation.error_increase,
            flops_before=self.flop_model.compute_cost({}),
            flops=self.flop_model.compute_cost(candidate.widths),
            speedup=speedup,
            flops_without_config=flops_without_config,
        )


def unwrap_module(module: object) -> nn.Module:
    """Return `module` without any `torch.compile` wrapper, and check that it can be pruned."""
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"module must be a torch.nn.Module, not a {type(module).__name__}. "
            "For other models, use mlprune.prune."
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "module is a TorchScript module, which cannot be pruned. "
            "Pass the torch.nn.Module that it was compiled from."
        )
    return module
