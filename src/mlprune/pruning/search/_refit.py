"""The final network: one of a candidate's networks, trained further on all the rows."""

from dataclasses import dataclass, replace

import numpy as np

from mlprune.network import Network
from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._reference_models import build_constant_network
from mlprune.training import ArraySubset, choose_sample_count


@dataclass(frozen=True)
class RefitConfig:
    """The numbers that steer the refit. It is gentle, since no rows are left to validate it."""

    training_budget: float = 0.2
    min_epoch_count: float = 1.5
    comparison_row_count: int = 20_000


REFIT = RefitConfig()


def select_best_fold_network(validator: CrossValidator, candidate: Candidate) -> Network:
    """Return the fold's network with the lowest loss on the validation rows of all the folds."""
    if len(candidate.networks) == 1:
        return candidate.networks[0]
    rows = ArraySubset(
        validator.problem.arrays, validator.validation_indices, candidate.input_indices
    )
    sample = rows.load_sample(REFIT.comparison_row_count)
    return min(
        candidate.networks,
        key=lambda network: validator.scorer.compute_losses(network, sample).sum(),
    )


def refit_network(
    validator: CrossValidator, candidate: Candidate, network: Network, rows: ArraySubset
) -> Network:
    """Continue to train `network` on `rows`, with the hyperparameters of `candidate`."""
    if not candidate.group_indices:
        return build_constant_network(rows.load(), network.activations[-1], network.dtype)
    hyperparameters = replace(candidate.hyperparameters, stops_early=False)
    base_epoch_count = hyperparameters.length_factor * choose_sample_count(len(rows)) / len(rows)
    proposal = replace(
        candidate,
        networks=[network],
        stage="refit",
        hyperparameters=hyperparameters,
        training_budget=max(REFIT.training_budget, REFIT.min_epoch_count / base_epoch_count),
        is_warm_start=True,
    )
    sample = ArraySubset.from_arrays(rows.load_sample(REFIT.comparison_row_count))
    job = replace(validator.create_job(proposal, 0, rows), validation_rows=sample)
    (_, old_losses), (new_network, new_losses) = validator.executor.run_jobs(
        [replace(job, config=None), job]
    )
    # With a penalty, a network need not fit better for having seen more rows.
    is_better = new_losses.sum(dtype=np.float64) <= old_losses.sum(dtype=np.float64)
    return new_network if is_better or hyperparameters.lasso else network
