"""The test of whether a pretrained network owes its low error to having memorized the rows."""

from dataclasses import dataclass

import numpy as np

from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._cross_validator import CrossValidator


@dataclass(frozen=True)
class MemorizationConfig:
    """The evidence that is required before a user's network is set aside."""

    # More rows could gain about the gap between new networks' training and validation losses.
    min_gap_multiple: float = 3
    # Networks that have learned less than this cannot say what there is to learn.
    min_gain_nats: float = 30
    min_parameters_per_row: float = 0.5  # Fewer cannot store the rows' noise.
    training_sample_size: int = 20_000
    # Up to this ratio of errors, a wrong guess that the model saw the rows costs little.
    min_small_lead_ratio: float = 0.8


MEMORIZATION = MemorizationConfig()


def has_small_lead(source: Candidate, new: Candidate) -> bool:
    """Return whether ordinary overfitting could explain the lower error of `source`."""
    return source.error > MEMORIZATION.min_small_lead_ratio * new.error


def is_lead_due_to_size(validator: CrossValidator, pruned: Candidate, new: Candidate) -> bool:
    """Return whether `new` is better by Akaike's criterion, if `pruned` has seen the rows."""
    test = validator.test
    lead = test.arrays.loss.compute_nats_between(pruned.error, new.error, test.output_weights)
    return lead < pruned.parameter_count - new.parameter_count


def has_memorized_rows(
    validator: CrossValidator, source: Candidate, new: Candidate, min_parameter_count: int
) -> bool:
    """Return whether neither more rows nor a simple rule explains the lead of `source` over `new`.

    `min_parameter_count` is the size of the smallest network that reproduces `source`.
    """
    test = validator.test
    if min_parameter_count < MEMORIZATION.min_parameters_per_row * len(validator.problem.arrays):
        return False
    gain = test.arrays.loss.compute_nats_between(
        new.error, test.constant_error, test.output_weights
    )
    if gain < MEMORIZATION.min_gain_nats:
        return False
    training_losses = []
    for fold, network in enumerate(new.networks):
        rows = validator.get_training_rows(fold, new.input_indices)
        sample = rows.load_sample(MEMORIZATION.training_sample_size)
        training_losses.append(sample.compute_losses(network, validator.thread_pool.n_jobs).mean())
    generalization_gap = abs(new.losses.mean() - np.mean(training_losses))
    lead = new.losses.mean() - source.losses.mean()
    return bool(lead > MEMORIZATION.min_gap_multiple * generalization_gap)
