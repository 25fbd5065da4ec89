"""The increase in validation error that removing each dropped column was measured to cause."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlprune.pruning.search._acceptance import LossDifference
from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._input_statistics import InputStatistics
from mlprune.pruning.search._result import SearchResult


def measure_loss_increases(result: SearchResult) -> dict[int, LossDifference]:
    """Measure each dropped group in the smallest network that had it beside the kept groups."""
    kept_groups = set(result.selected.group_indices)
    sources = [
        (candidate, trace.validator)
        for trace in result.traces
        for candidate in trace.candidates
        if set(candidate.group_indices) > kept_groups
    ]
    sources.sort(key=lambda source: (len(source[0].group_indices), source[0].error))
    increases: dict[int, LossDifference] = {}
    for candidate, validator in sources:
        groups = sorted(set(candidate.group_indices) - kept_groups - increases.keys())
        if not groups:
            continue
        group_losses = compute_losses_without_groups(validator, candidate, groups)
        for group, losses in zip(groups, group_losses[:, :, None], strict=True):
            without_group = replace(
                candidate, losses=losses, error=validator.test.compute_error(losses)
            )
            increases[group] = validator.test.compute_loss_difference(without_group, candidate)
    return increases


def compute_losses_without_groups(
    validator: CrossValidator, source: Candidate, groups: Sequence[int]
) -> np.ndarray:
    """Compute the validation losses if each of `groups` alone is removed, as (group, row)."""
    node_groups = validator.problem.features.locate_groups(groups, source.input_indices)

    def compute_fold_losses(fold: int) -> np.ndarray:
        arrays = validator.get_validation_rows(fold, source.input_indices).load()
        statistics = InputStatistics(validator, source, fold)
        return np.array(list(statistics.iter_losses_without_nodes(node_groups, arrays)))

    losses = np.hstack(validator.thread_pool.map(compute_fold_losses, validator.folds))
    return losses + np.atleast_2d(validator.problem.loss_offsets).sum(axis=1)
