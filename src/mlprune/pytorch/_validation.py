"""Comparison of a pruned module with the original one, on the validation batches."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from mlprune.pytorch._batch_source import BatchSource, HeadOutputs
from mlprune.pytorch._objectives import Objective


@dataclass(frozen=True)
class ValidationResult:
    """Summarizes how a pruned module differs from the original one.

    `output_change` is the RMS change of the outputs, relative to their dispersion.
    `error_increase` is the relative increase in the error on the targets, or None without targets,
    and `standard_error` is that of `error_increase`.
    """

    output_change: float
    error_increase: float | None = None
    standard_error: float = 0.0

    def is_within_tolerance(self, tolerance: float) -> bool:
        """Return whether the error increase, plus one standard error, is at most `tolerance`.

        Without targets, `tolerance` bounds the output change instead.
        """
        if self.error_increase is None:
            return self.output_change <= tolerance
        return self.error_increase + self.standard_error <= tolerance


class _DispersionAccumulator:
    """Accumulates the divergence of outputs from their mean, summed over the rows."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._total_potential = 0.0
        # The keys are (head index, column count), since a head's width may vary between batches.
        self._column_sums: dict[tuple[int, int], torch.Tensor] = {}
        self._row_counts: Counter[tuple[int, int]] = Counter()

    @property
    def row_count(self) -> int:
        return self._row_counts.total()

    def add_heads(self, heads: HeadOutputs) -> None:
        """Add the outputs for one batch."""
        terms = self._objective.compute_dispersion_terms(heads)
        for head_index, (column_sums, potential) in enumerate(terms):
            key = (head_index, len(column_sums))
            self._column_sums[key] = self._column_sums.get(key, 0) + column_sums
            self._row_counts[key] += len(heads[head_index])
            self._total_potential += float(potential)

    def compute_dispersion(self) -> float:
        """Return the total Bregman potential of the rows, minus that of their mean."""
        mean_potentials = []
        for key, row_count in self._row_counts.items():
            if row_count > 0:
                mean = self._column_sums[key] / row_count
                potential = float(self._objective.compute_bregman_potential(mean))
                mean_potentials.append(row_count * potential)
        return self._total_potential - sum(mean_potentials)


@dataclass
class _PairedLossAccumulator:
    """Accumulates the original module's row losses, and the pruned module's paired differences."""

    row_count: int = 0
    original_loss: float = 0.0
    difference_sum: float = 0.0
    squared_difference_sum: float = 0.0

    def add_losses(self, original_losses: torch.Tensor, pruned_losses: torch.Tensor) -> None:
        """Add both modules' row losses for one batch."""
        differences = pruned_losses - original_losses
        self.row_count += len(differences)
        self.original_loss += float(original_losses.sum())
        self.difference_sum += float(differences.sum())
        self.squared_difference_sum += float(differences.square().sum())

    def compute_error_increase(self, objective: Objective) -> tuple[float, float]:
        """Return the relative increase in the error, and its standard error."""

        def to_error_increase(loss_difference: float) -> float:
            loss_ratio = max(1 + loss_difference / self.original_loss, 0.0)
            return objective.convert_loss_to_error(loss_ratio) - 1

        sum_variance = self.squared_difference_sum - self.difference_sum**2 / self.row_count
        sum_standard_error = math.sqrt(max(sum_variance, 0))
        error_increase = to_error_increase(self.difference_sum)
        upper_bound = to_error_increase(self.difference_sum + sum_standard_error)
        return error_increase, upper_bound - error_increase


def validate_pruned_module(
    original_module: nn.Module,
    pruned_module: nn.Module,
    batch_source: BatchSource,
    objective: Objective,
) -> ValidationResult:
    """Compare the two modules in one pass over `batch_source`."""
    divergence = 0.0
    dispersion_accumulator = _DispersionAccumulator(objective)
    loss_accumulator = _PairedLossAccumulator()
    has_targets = True
    for batch in batch_source:
        original_heads = batch.compute_finite_heads(original_module, objective.uses_logits)
        pruned_heads = batch.compute_heads(pruned_module)
        divergence += float(objective.compute_divergence(original_heads, pruned_heads))
        dispersion_accumulator.add_heads(original_heads)
        targets = batch.select_target_rows()
        if targets is None:
            has_targets = False
            continue
        original_losses = objective.compute_row_losses(original_heads, targets)
        pruned_losses = objective.compute_row_losses(pruned_heads, targets)
        if original_losses is None or pruned_losses is None:
            has_targets = False
        else:
            loss_accumulator.add_losses(original_losses, pruned_losses)

    if dispersion_accumulator.row_count == 0:
        raise ValueError("batches has too few samples to hold out any for validation.")
    dispersion = dispersion_accumulator.compute_dispersion()
    output_change = math.sqrt(max(divergence, 0) / dispersion) if dispersion > 0 else math.inf
    if not (has_targets and loss_accumulator.original_loss > 0):
        return ValidationResult(output_change=output_change if divergence else 0.0)
    error_increase, standard_error = loss_accumulator.compute_error_increase(objective)
    return ValidationResult(
        output_change=output_change, error_increase=error_increase, standard_error=standard_error
    )
