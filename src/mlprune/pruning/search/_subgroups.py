"""Detection of a loss increase that an average hides: on one target, one class or a rare input."""

import numpy as np

from mlprune.data import take_spaced_rows
from mlprune.training import TrainingArrays

_MAX_RARE_FRACTION = 0.05
# The relative increase on a subgroup that is always allowed. An average barely shows even this.
_SUBGROUP_LOSS_INCREASE = 0.5
_MIN_SUBGROUP_SIZE = 4
_MEDIAN_SAMPLE_SIZE = 501
_TARGET_Z_SCORE = 2
_FAMILYWISE_ERROR_RATE = 0.1


class SubgroupTest:
    """Compares two networks' losses within the subgroups of the validation rows `arrays`."""

    def __init__(self, arrays: TrainingArrays) -> None:
        self._has_several_targets = arrays.loss.task == "regression" and arrays.targets.shape[1] > 1
        medians = np.median(take_spaced_rows(arrays.inputs, _MEDIAN_SAMPLE_SIZE), axis=0)
        is_unusual = arrays.inputs != medians
        masks = [is_unusual[:, is_unusual.mean(axis=0) <= _MAX_RARE_FRACTION]]
        if arrays.loss.task == "classification":
            masks += [arrays.targets > 0.5, arrays.targets[:, :1] <= 0.5]
        membership = np.hstack(masks)
        is_large_enough = membership.sum(axis=0) >= _MIN_SUBGROUP_SIZE
        self._membership = membership[:, is_large_enough].astype(np.float32)
        self._sizes = self._membership.sum(axis=0)

    def is_any_subgroup_worse(
        self, losses: np.ndarray, reference_losses: np.ndarray, tolerance: float, loss_floor: float
    ) -> bool:
        """Return whether `losses` significantly exceed their limit on any target or subgroup."""
        increases = losses - reference_losses
        if self._has_several_targets:
            max_relative_increase = (1 + 2 * tolerance) ** 2 - 1
            limits = max_relative_increase * reference_losses.mean(axis=0) + 2 * loss_floor
            standard_errors = increases.std(axis=0) / np.sqrt(len(increases))
            if (increases.mean(axis=0) - _TARGET_Z_SCORE * standard_errors > limits).any():
                return True

        row_increases = increases.sum(axis=1)
        means = row_increases @ self._membership / self._sizes
        variances = np.maximum(row_increases**2 @ self._membership / self._sizes - means**2, 0)
        standard_errors = np.sqrt(variances / (self._sizes - 1))
        reference_means = reference_losses.sum(axis=1) @ self._membership / self._sizes
        max_relative_increase = _SUBGROUP_LOSS_INCREASE + tolerance / _MAX_RARE_FRACTION / 2
        limits = max_relative_increase * reference_means + loss_floor / _MAX_RARE_FRACTION
        z_score = np.sqrt(2 * np.log(max(1, len(self._sizes)) / _FAMILYWISE_ERROR_RATE))
        return bool(((means > limits) & (means > z_score * standard_errors)).any())
