"""The tests that accept or reject a smaller network, from its losses on the validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from mlprune.pruning.search._candidates import Candidate, get_error
from mlprune.pruning.search._constraints import PruningConstraints
from mlprune.pruning.search._selection_bias import compute_selection_bias_nats
from mlprune.pruning.search._subgroups import SubgroupTest
from mlprune.training import TrainingArrays


@dataclass(frozen=True)
class AcceptanceConfig:
    """The thresholds of the acceptance tests."""

    confidence: float = 0.84  # With many rows, this is one standard error.
    significant_z_score: float = 2
    # The tolerance applies to the error, or to this multiple of the gain over a constant if that is
    # less. Where little is predictable, a small part of the error is most of what was learned.
    max_gain_multiple: float = 2.5
    conclusive_gain_multiple: float = 1.25  # of the selection bias; noise gains about half of it
    # An increase below this fraction of that gain is the optimizer's noise.
    error_floor: float = 0.003
    rounding_floor: float = 1e-5  # replaces `error_floor` if nothing is trained


ACCEPTANCE = AcceptanceConfig()


@dataclass(frozen=True)
class LossDifference:
    """The amount by which one error exceeds another.

    `design_effect` is the number of rows that are as informative as one independent row.
    """

    estimate: float
    standard_error: float
    upper_bound: float
    design_effect: float


class NonInferiorityTest:
    """Accepts a candidate if paired losses show that its error is within a margin of the best.

    `arrays` has the validation rows of all the folds, and `clusters` an id that dependent rows
    share. If those rows helped to select the columns, `available_group_count` is the number of
    groups that were available, and otherwise it is 0.
    """

    def __init__(
        self,
        arrays: TrainingArrays,
        constraints: PruningConstraints,
        clusters: np.ndarray | None = None,
        available_group_count: int = 0,
    ) -> None:
        self.arrays = arrays
        self.constraints = constraints
        self.available_group_count = available_group_count
        self.output_weights = arrays.sum_output_weights()
        self.clusters = np.arange(len(arrays))
        if clusters is not None:
            _, self.clusters = np.unique(clusters, return_inverse=True)
        self.constant_error = arrays.loss.compute_baseline_error(arrays.targets, arrays.weights)
        self._subgroup_test = SubgroupTest(arrays)

    def compute_error(self, losses: np.ndarray) -> float:
        """Reduce the loss of each row and output to an error."""
        error = self.arrays.loss.compute_error(losses.sum(dtype=np.float64), self.output_weights)
        return error if np.isfinite(error) else np.inf

    def compute_loss_difference(
        self, candidate: Candidate, reference: Candidate | None = None
    ) -> LossDifference:
        """Estimate the error of `candidate` minus that of `reference`, which defaults to 0."""
        estimate = candidate.error
        differences = candidate.losses.sum(axis=1, dtype=np.float64)
        worse = candidate
        if reference is not None:
            estimate -= reference.error
            differences -= reference.losses.sum(axis=1, dtype=np.float64)
            worse = max(candidate, reference, key=get_error)
        if not np.isfinite(estimate):
            return LossDifference(estimate, 0.0, estimate, 1.0)
        differences -= differences.mean()
        squares = np.bincount(self.clusters, differences) ** 2
        if len(squares) < 2 or not squares.any():
            return LossDifference(estimate, 0.0, estimate, 1.0)

        variance = squares.sum() * len(squares) / (len(squares) - 1)
        relative_error = np.sqrt(variance) / worse.losses.sum(dtype=np.float64)
        standard_error = float(self.arrays.loss.error_exponent * worse.error * relative_error)
        # If a few clusters or positives dominate the variance, it is itself uncertain.
        degrees_of_freedom = min(len(squares) - 1, 2 * squares.sum() ** 2 / (squares @ squares))
        quantile = float(stdtrit(degrees_of_freedom, ACCEPTANCE.confidence))
        return LossDifference(
            estimate=estimate,
            standard_error=standard_error,
            upper_bound=estimate + quantile * standard_error,
            design_effect=max(1.0, variance / (differences @ differences)),
        )

    def has_reached_error_goal(self, candidate: Candidate) -> bool:
        """Return whether there is an error goal, and `candidate` meets it."""
        error_goal = self.constraints.error_goal
        if error_goal is None:
            return False
        return self.arrays.compute_error_from_losses(candidate.losses, unscaled=True) <= error_goal

    def compute_margin(self, reference_error: float) -> float:
        """Compute the largest increase over `reference_error` that is acceptable."""
        tolerance = self.constraints.tolerance
        if tolerance is None:
            return np.inf
        max_error = self.arrays.loss.add_error_floor(
            reference_error + tolerance * self.compute_error_scale(reference_error),
            self._compute_error_floor(reference_error),
        )
        return max_error - reference_error

    def compute_error_scale(self, reference_error: float) -> float:
        """Compute the amount to which a change in `reference_error` is relative."""
        gain = abs(self.constant_error - reference_error)
        return min(reference_error, ACCEPTANCE.max_gain_multiple * gain)

    def _compute_error_floor(self, reference_error: float) -> float:
        fraction = ACCEPTANCE.error_floor if self.constraints.retrain else 0
        gain = abs(self.constant_error - reference_error)
        return fraction * min(1, gain) + ACCEPTANCE.rounding_floor

    def is_accepted(
        self, candidate: Candidate, references: Sequence[Candidate], margin_fraction: float = 1
    ) -> bool:
        """Return whether `candidate` is as accurate as the best of `references`, and as the first.

        The estimated increase may use `margin_fraction` of the margin, and its bound all of it.
        """
        # A candidate that is best by chance must still show that it is no worse than the others.
        others = [other for other in references[1:] if other is not candidate]
        best = self._find_best_reference(candidate, [references[0], *others])
        if self.has_reached_error_goal(best) or self.has_reached_error_goal(candidate):
            return self.has_reached_error_goal(candidate)
        tolerance = self.constraints.tolerance
        if tolerance is None:
            return True
        return self._is_within_margin(candidate, best, references[0], tolerance, margin_fraction)

    def _is_within_margin(
        self,
        candidate: Candidate,
        best: Candidate,
        first: Candidate,
        tolerance: float,
        margin_fraction: float,
    ) -> bool:
        increase = self.compute_loss_difference(candidate, best)
        margin = self.compute_margin(best.error)
        bias = self._correct_for_selection(best, candidate, increase.design_effect) - best.error
        if increase.estimate - bias > margin_fraction * margin:
            return False
        if increase.upper_bound - bias > margin:
            return False

        # The first reference selected no columns, so only its error is free of selection bias.
        if candidate.group_indices != first.group_indices:
            increase = self.compute_loss_difference(candidate, first)
            bias = self.estimate_selection_bias(candidate, increase.design_effect)
            if increase.upper_bound + bias > self.compute_margin(min(candidate.error, first.error)):
                return False

        loss_floor = self._compute_error_floor(best.error) ** (1 / self.arrays.loss.error_exponent)
        return not self._subgroup_test.is_any_subgroup_worse(
            candidate.losses, best.losses, tolerance, loss_floor
        )

    def is_significantly_worse(
        self, candidate: Candidate, references: Sequence[Candidate], margin_multiple: float = 1
    ) -> bool:
        """Return whether `candidate` exceeds a multiple of the margin by more than chance."""
        best = self._find_best_reference(candidate, references)
        if self.has_reached_error_goal(best):
            return not self.has_reached_error_goal(candidate)
        increase = self.compute_loss_difference(candidate, best)
        lower_bound = increase.estimate - ACCEPTANCE.significant_z_score * increase.standard_error
        return lower_bound > margin_multiple * self.compute_margin(best.error)

    def estimate_selection_bias(self, candidate: Candidate, design_effect: float = 1) -> float:
        """Estimate by how much selecting its columns on these rows lowers a candidate's error."""
        loss = self.arrays.loss
        nats = design_effect * compute_selection_bias_nats(
            len(candidate.group_indices), self.available_group_count
        )
        # Columns that gain far more than noise could would have been selected on any rows.
        gain = loss.compute_nats_between(candidate.error, self.constant_error, self.output_weights)
        nats *= np.exp(min(0, (ACCEPTANCE.conclusive_gain_multiple * nats - gain) / design_effect))
        corrected_error = loss.increase_error_by_nats(candidate.error, nats, self.output_weights)
        return corrected_error - candidate.error

    def compute_corrected_error(self, candidate: Candidate) -> float:
        """Return the error of `candidate` plus its selection bias."""
        return candidate.error + self.estimate_selection_bias(candidate)

    def _find_best_reference(
        self, candidate: Candidate, references: Sequence[Candidate]
    ) -> Candidate:
        return min(references, key=lambda other: self._correct_for_selection(other, candidate))

    def _correct_for_selection(
        self, reference: Candidate, candidate: Candidate, design_effect: float = 1
    ) -> float:
        """Return the error of `reference`, plus the bias of the columns that only it has."""
        extra_count = len(set(reference.group_indices) - set(candidate.group_indices))
        nats = design_effect * compute_selection_bias_nats(
            extra_count, self.available_group_count - len(candidate.group_indices)
        )
        return self.arrays.loss.increase_error_by_nats(reference.error, nats, self.output_weights)


class OutputDistanceTest(NonInferiorityTest):
    """Accepts a candidate whose distance from a model's outputs is at most the tolerance."""

    def compute_margin(self, reference_error: float) -> float:
        if self.constraints.tolerance is None:
            return np.inf
        return self.constraints.tolerance + ACCEPTANCE.rounding_floor - reference_error

    def _is_within_margin(
        self,
        candidate: Candidate,
        best: Candidate,
        first: Candidate,
        tolerance: float,
        margin_fraction: float,
    ) -> bool:
        return candidate.error <= margin_fraction * self.compute_margin(0)
