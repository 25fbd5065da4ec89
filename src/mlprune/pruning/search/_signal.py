"""The test of whether the inputs predict the targets at all."""

import math
from collections.abc import Sequence

import numpy as np

from mlprune.pruning.search._acceptance import NonInferiorityTest
from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._selection_bias import (
    compute_log_subset_count,
    compute_selection_bias_nats,
)

_MIN_GAIN_NATS = 3  # On noise, a network gains this much in at most one of e**3 tables.
_EARLY_STOPPING_NATS = 2  # A fold's validation rows flatter the checkpoint that they select.
_MIN_ROW_COUNT = 30  # Fewer rows could not show a signal either.
_SIGN_FLIP_COUNT = 1000
_SIGNIFICANCE_LEVEL = 0.005
_EPSILON = 1e-30


def has_signal(
    test: NonInferiorityTest, candidates: Sequence[Candidate], constant: Candidate
) -> bool:
    """Return whether a candidate significantly beats `constant`, or the inputs correlate."""
    if len(test.arrays) < _MIN_ROW_COUNT:
        return True
    for candidate in candidates:
        gain = test.arrays.loss.compute_log_likelihood_gain(
            candidate.losses, constant.losses, test.output_weights
        )
        design_effect = test.compute_loss_difference(candidate, constant).design_effect
        counts = (len(candidate.group_indices), test.available_group_count)
        # The second term is a Bonferroni correction, which bounds the bias of a large subset.
        bias = max(compute_selection_bias_nats(*counts), compute_log_subset_count(*counts))
        if candidate.hyperparameters.stops_early:
            bias += _EARLY_STOPPING_NATS * len(candidate.networks)
        if gain / design_effect > bias + _MIN_GAIN_NATS + math.log(len(candidates)):
            return True
    return _compute_correlation_p_value(test) <= _SIGNIFICANCE_LEVEL


def _compute_correlation_p_value(test: NonInferiorityTest) -> float:
    """Test all the inputs at once, which detects effects too weak for a network to gain from.

    The null distribution comes from flipping the signs of whole clusters' residuals.
    """
    arrays = test.arrays
    weights = arrays.cell_weights
    residuals = weights * (arrays.targets - np.average(arrays.targets, 0, weights + _EPSILON))
    centered_inputs = arrays.inputs - arrays.inputs.mean(axis=0)
    clusters = test.clusters % _SIGN_FLIP_COUNT
    row_order = np.argsort(clusters)
    cluster_starts = np.flatnonzero(np.diff(clusters[row_order], prepend=-1))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SIGN_FLIP_COUNT, len(cluster_starts)))
    signs[0] = 1
    statistics = np.zeros(_SIGN_FLIP_COUNT)
    for output_residuals in residuals.T:
        products = centered_inputs * output_residuals[:, None]
        scores = np.add.reduceat(products[row_order], cluster_starts)
        # The fourth power is between a sum, for many effects, and a maximum, for one.
        squared_variances = (scores**2).sum(axis=0) ** 2 + _EPSILON
        statistics += ((signs @ scores) ** 4 / squared_variances).sum(axis=1)
    return float(np.mean(statistics >= statistics[0]))
