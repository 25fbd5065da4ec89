"""Objectives that measure the divergence of a pruned module's outputs from the original ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import ClassVar

import torch
from torch import nn

from mlprune._utils import Task
from mlprune.pytorch._batch_source import BatchSource, HeadOutputs

# The outputs' standard deviations are estimated until either limit is reached.
_SCALE_ROW_COUNT = 2000
_MAX_SCALE_BATCH_COUNT = 64
# An output column is constant if its standard deviation is within these tolerances of zero.
_CONSTANT_RELATIVE_TOLERANCE = 1e-6
_CONSTANT_ABSOLUTE_TOLERANCE = 1e-20
_MIN_STD_QUANTILE = 0.1
_MIN_LOG_PROBABILITY = -1e4  # Keeps the divergence finite for logits of minus infinity.
_PROBABILITY_SUM_TOLERANCE = 1e-3

# For each head, the sum of its transformed rows and the sum of their Bregman potentials.
DispersionTerms = list[tuple[torch.Tensor, torch.Tensor]]


class RegressionObjective:
    """Measures squared error, with each output divided by its standard deviation."""

    uses_logits = False

    def __init__(self, module: nn.Module, batch_source: BatchSource) -> None:
        sampled_heads = []
        row_count = 0
        for batch in islice(batch_source.iter_low_discrepancy(), _MAX_SCALE_BATCH_COUNT):
            heads = batch.compute_finite_heads(module, are_logits=False)
            sampled_heads.append(heads)
            row_count += len(heads[0])
            if row_count >= _SCALE_ROW_COUNT:
                break
        self._scales = [
            _compute_inverse_std(head_batches) for head_batches in zip(*sampled_heads, strict=True)
        ]

    def _scale_heads(self, heads: HeadOutputs) -> Iterator[torch.Tensor]:
        """Yield each head scaled by column, or by the median scale if its column count varies."""
        for head, scales in zip(heads, self._scales, strict=True):
            if len(scales) == head.shape[1]:
                yield head * scales
            else:
                yield head * scales.median()

    def sample_cotangents(self, heads: HeadOutputs) -> HeadOutputs:
        """Return random cotangents whose expected outer product is the divergence's curvature."""
        return list(self._scale_heads([_sample_signs(head) for head in heads]))

    def compute_divergence(self, reference_heads: HeadOutputs, heads: HeadOutputs) -> torch.Tensor:
        """Return the squared scaled difference from `reference_heads`, summed over the rows."""
        differences = [
            head - reference for head, reference in zip(heads, reference_heads, strict=True)
        ]
        squared_errors = [scaled.square().sum() for scaled in self._scale_heads(differences)]
        return reduce(torch.add, squared_errors)

    def compute_dispersion_terms(self, heads: HeadOutputs) -> DispersionTerms:
        """Return the sufficient statistics for the divergence of `heads` from their mean."""
        scaled_heads = map(_to_cpu_float64, self._scale_heads(heads))
        return [(rows.sum(0), self.compute_bregman_potential(rows)) for rows in scaled_heads]

    def compute_bregman_potential(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the sum of squares, whose Bregman divergence is the squared error."""
        return rows.square().sum()

    def compute_row_losses(self, heads: HeadOutputs, targets: torch.Tensor) -> torch.Tensor | None:
        """Return each row's scaled squared error, or None if `targets` do not match `heads`."""
        has_same_row_count = all(len(head) == len(targets) for head in heads)
        has_same_size = targets.numel() == sum(head.numel() for head in heads)
        if not (targets.is_floating_point() and has_same_row_count and has_same_size):
            return None
        column_counts = [head.shape[1] for head in heads]
        head_targets = targets.reshape(len(targets), -1).split(column_counts, dim=1)
        residuals = [head - target for head, target in zip(heads, head_targets, strict=True)]
        return torch.hstack(list(self._scale_heads(residuals))).square().sum(1)

    def convert_loss_to_error(self, loss: float) -> float:
        """Convert a mean squared error to the RMSE, to which `tolerance` applies."""
        return loss**0.5


@dataclass(frozen=True)
class ClassificationObjective:
    """Measures the Kullback-Leibler divergence between the probabilities that logits define.

    The probabilities are those of a softmax or, if `is_multilabel` or a head has one column, those
    of a sigmoid of each column.
    """

    is_multilabel: bool = False
    uses_logits: ClassVar[bool] = True

    def _has_sigmoids(self, head: torch.Tensor) -> bool:
        return self.is_multilabel or head.shape[1] == 1

    def _to_softmax_logits(self, head: torch.Tensor) -> torch.Tensor:
        """Return logits of shape (rows, labels, classes). A sigmoid gets a second logit of 0."""
        return (
            nn.functional.pad(head[..., None], (0, 1))
            if self._has_sigmoids(head)
            else head[:, None]
        )

    def _compute_log_probabilities(self, head: torch.Tensor) -> torch.Tensor:
        return self._to_softmax_logits(head).log_softmax(-1).clamp(min=_MIN_LOG_PROBABILITY)

    def sample_cotangents(self, heads: HeadOutputs) -> HeadOutputs:
        """Return random cotangents whose expected outer product is the Fisher information."""
        cotangents = []
        for head in heads:
            probabilities = self._to_softmax_logits(head.detach()).softmax(-1)
            cotangent = _sample_signs(probabilities).mul_(probabilities.sqrt())
            cotangent.addcmul_(probabilities, cotangent.sum(-1, keepdim=True), value=-1)
            cotangents.append(cotangent[..., 0] if self._has_sigmoids(head) else cotangent[:, 0])
        return cotangents

    def compute_divergence(self, reference_heads: HeadOutputs, heads: HeadOutputs) -> torch.Tensor:
        """Return KL(`reference_heads` || `heads`), summed over the rows."""
        divergence = heads[0].new_zeros(())
        for reference_head, head in zip(reference_heads, heads, strict=True):
            log_p = self._compute_log_probabilities(reference_head)
            log_q = self._compute_log_probabilities(head)
            divergence += (log_p.exp() * (log_p - log_q)).sum()
        return divergence

    def compute_dispersion_terms(self, heads: HeadOutputs) -> DispersionTerms:
        """Return the sufficient statistics for the divergence of `heads` from their mean."""
        terms = []
        for head in heads:
            probabilities = self._to_softmax_logits(head).softmax(-1).flatten(1)
            column_sums = _to_cpu_float64(probabilities.sum(0))
            potential = _to_cpu_float64(self.compute_bregman_potential(probabilities))
            terms.append((column_sums, potential))
        return terms

    def compute_bregman_potential(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the negative entropy, whose Bregman divergence is the KL divergence."""
        return torch.xlogy(rows, rows).sum()

    def compute_row_losses(self, heads: HeadOutputs, targets: torch.Tensor) -> torch.Tensor | None:
        """Return each row's log-loss, or None unless `targets` fit a lone head.

        They are class indices, or probabilities with the shape of the head.
        """
        head = heads[0]
        if len(heads) > 1:
            return None
        log_probabilities = self._compute_log_probabilities(head)
        if targets.shape == head.shape:
            probabilities = targets.to(head.dtype)
            if not ((probabilities >= 0) & (probabilities <= 1)).all():
                return None
            if self._has_sigmoids(head):
                probabilities = torch.stack([probabilities, 1 - probabilities], -1)
            return -(probabilities.reshape_as(log_probabilities) * log_probabilities).sum((1, 2))
        labels = targets.flatten()
        class_indices = labels.long()
        is_class_index = (labels == class_indices) & (labels >= 0) & (labels < head.shape[1])
        if self._has_sigmoids(head) or len(labels) != len(head) or not is_class_index.all():
            return None
        return -log_probabilities[:, 0].gather(1, class_indices[:, None])[:, 0]

    def convert_loss_to_error(self, loss: float) -> float:
        """Return the log-loss unchanged, since `tolerance` applies to it directly."""
        return loss


Objective = RegressionObjective | ClassificationObjective


def select_objective(module: nn.Module, batch_source: BatchSource, task: Task) -> Objective:
    """Return the objective for `task`.

    With `auto`, outputs are treated as logits if they have several columns and are named `logits`,
    if the targets are their class indices, or if their probabilities fit targets of 0 and 1.
    """
    batch = batch_source.get_batch(0)
    names = batch_source.runner.run_batch(module, batch_source.batches[0])
    heads = batch.compute_finite_heads(module, are_logits=True)
    targets = batch.select_target_rows()
    are_probabilities = _is_probability_matrix(heads[0])
    if task == "classification" and are_probabilities:
        raise ValueError(
            "task='classification' requires logits, but the module returns probabilities. "
            "Pass forward=lambda module, batch: module(batch).log()."
        )
    is_classifier = task == "classification"
    if task == "auto" and all(head.shape[1] > 1 for head in heads):
        is_classifier = all(name.endswith("logits") for name in names) or (
            not are_probabilities and _has_class_index_targets(heads, targets)
        )
    has_indicators = len(heads) == 1 and targets is not None and targets.shape == heads[0].shape
    if task != "regression" and has_indicators:
        assert targets is not None
        indicators = targets.to(heads[0].dtype)
        if ((indicators == 0) | (indicators == 1)).all():
            is_multilabel = indicators.shape[1] == 1 or bool((indicators.sum(1) != 1).any())
            probabilities = heads[0].sigmoid() if is_multilabel else heads[0].softmax(1)
            if is_classifier or probabilities.dist(indicators) < heads[0].dist(indicators):
                return ClassificationObjective(is_multilabel)
    return ClassificationObjective() if is_classifier else RegressionObjective(module, batch_source)


def _is_probability_matrix(head: torch.Tensor) -> bool:
    """Return whether `head` has several rows, each non-negative and summing to 1."""
    if len(head) <= 1:
        return False
    max_sum_error = (head.sum(1) - 1).abs().max()
    return bool(head.min() >= 0 and max_sum_error < _PROBABILITY_SUM_TOLERANCE)


def _has_class_index_targets(heads: HeadOutputs, targets: torch.Tensor | None) -> bool:
    """Return whether `targets` are integers that index the columns of a lone head."""
    if targets is None or targets.is_floating_point() or targets.shape == heads[0].shape:
        return False
    return ClassificationObjective().compute_row_losses(heads, targets) is not None


def _to_cpu_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double()


def _sample_signs(template: torch.Tensor) -> torch.Tensor:
    """Return Rademacher samples with the shape, dtype and device of `template`."""
    return torch.empty_like(template, requires_grad=False).uniform_(-1, 1).sign_()


def _compute_inverse_std(head_batches: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the reciprocal standard deviation of each column of one head.

    The columns are pooled if their number varies between batches, or if there is only one row.
    """
    column_counts = {head.shape[1] for head in head_batches}
    row_count = sum(map(len, head_batches))
    if len(column_counts) > 1 or row_count < 2:
        head_batches = [head.reshape(-1, 1) for head in head_batches]
    rows = torch.cat(list(head_batches))
    std = rows.std(0, correction=0)
    threshold = _CONSTANT_RELATIVE_TOLERANCE * rows.mean(0).abs() + _CONSTANT_ABSOLUTE_TOLERANCE
    is_varying = std > threshold
    if not is_varying.any():
        return torch.ones_like(std)
    # Wide embeddings have a few nearly constant columns, which would otherwise dominate the error.
    min_std = std[is_varying].quantile(_MIN_STD_QUANTILE, interpolation="lower")
    return 1 / std.clamp(min=min_std)
