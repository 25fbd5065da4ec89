"""Forward screening: which of the columns that a network lacks could lower its loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from mlprune import _kernels
from mlprune.data import take_spaced_rows
from mlprune.pruning import choose_bin_count, compute_binned_r2, compute_input_moments
from mlprune.pruning.search._candidates import Proposal
from mlprune.pruning.search._cross_validator import CrossValidator
from mlprune.pruning.search._problem import exclude_groups


@dataclass(frozen=True)
class ScreeningConfig:
    """The numbers that steer forward screening."""

    residual_row_count: int = 2000
    min_residual_r2: float = 0.1  # that a column must explain to be restored
    max_restored_count: int = 3
    score_row_count: int = 10_000
    # An input with less of its variance left, given the kept ones, is collinear with them.
    min_residual_variance: float = 1e-7


SCREENING = ScreeningConfig()
_EPSILON = 1e-30


def screen_residuals(
    validator: CrossValidator, source: Proposal, available_groups: Sequence[int]
) -> list[int]:
    """Return the few `available_groups` that best explain the out-of-fold residuals of `source`.

    Among more columns than rows, the lasso finds linear effects first, and may never let a
    nonlinear one grow. Such a column predicts the residuals, or their magnitudes if it interacts.
    """
    problem = validator.problem
    groups = exclude_groups(available_groups, source.group_indices)
    if not groups or not problem.can_tune_hyperparameters:
        return []
    arrays = validator.test.arrays
    sample = take_spaced_rows(np.arange(len(arrays)), SCREENING.residual_row_count)
    predictions = arrays.loss.to_targets(validator.predict_out_of_fold(source))
    all_residuals = arrays.cell_weights * (arrays.targets - predictions)
    residuals = all_residuals[sample]
    responses = np.column_stack([residuals, np.abs(residuals).sum(axis=1)])
    # Ranks keep one outlier from passing for an effect.
    ranks = responses.argsort(axis=0, kind="stable").argsort(axis=0).astype(np.float32)
    input_indices = problem.features.get_inputs(groups)
    inputs = problem.arrays.take_subset(validator.validation_indices[sample], input_indices).inputs
    r2 = compute_binned_r2(inputs, ranks)
    # Tied residuals keep their order, which a sorted column would seem to explain.
    r2[:, :-1] *= np.ptp(residuals, axis=0) > 0

    bin_count = choose_bin_count(len(sample))
    chance_r2 = (chdtri(bin_count, 1 / r2.size) - bin_count) / len(sample)
    node_groups = problem.features.locate_groups(groups, input_indices)
    group_r2 = np.array([r2[nodes].max() for nodes in node_groups])
    order = np.argsort(-group_r2, kind="stable")[: SCREENING.max_restored_count]
    min_r2 = max(chance_r2, SCREENING.min_residual_r2)
    return [groups[index] for index in order if group_r2[index] > min_r2]


def rank_additions(validator: CrossValidator, source: Proposal) -> list[int]:
    """Sort the groups that `source` lacks by a score test for adding them to the first layer.

    With r an input's residual on the kept inputs, and d a row's loss gradient at the first
    pre-activations, the input's score is |Σ r d|² / Σ r² |d|². It uses training rows only.
    """
    features = validator.problem.features
    groups = exclude_groups(features.all_groups, source.group_indices)
    other_indices = features.get_inputs(groups)
    kept = validator.get_training_rows(0, source.input_indices).load_sample(
        SCREENING.score_row_count
    )
    others = validator.get_training_rows(0, other_indices).load_sample(SCREENING.score_row_count)
    deltas = source.networks[0].run_kernel(
        _kernels.compute_row_losses,
        kept.inputs,
        validator.thread_pool.n_jobs,
        kept.targets,
        kept.weights,
        kept.loss.kernel,
        True,
    )

    _, distinct_nodes = np.unique(source.input_indices, return_index=True)
    predictors = kept.inputs[:, distinct_nodes].astype(np.float64)
    moments = compute_input_moments(predictors)
    predictors -= moments.mean
    residuals = others.inputs - others.inputs.mean(axis=0, dtype=np.float64)
    variances = residuals.var(axis=0)
    cross_covariance = predictors.T @ residuals / len(residuals)
    residuals -= predictors @ moments.solve_regression(
        np.arange(len(moments.mean)), cross_covariance
    )

    null_scores = np.einsum("ij,ij->i", deltas, deltas) @ residuals**2
    scores = ((residuals.T @ deltas) ** 2).sum(axis=1) / (null_scores + _EPSILON)
    scores *= residuals.var(axis=0) > SCREENING.min_residual_variance * variances
    group_scores = [
        (scores[nodes] - 1).sum() / np.sqrt(len(nodes))
        for nodes in features.locate_groups(groups, other_indices)
    ]
    return [groups[index] for index in np.argsort(-np.array(group_scores), kind="stable")]
