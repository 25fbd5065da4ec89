"""The target coding and the acceptance rule that the gap search and the SVD search share."""

from collections.abc import Sequence
from dataclasses import replace

from mlprune.pruning.search import Candidate, CrossValidator
from mlprune.training import SquaredError, TrainingArrays


def to_bipolar_targets(arrays: TrainingArrays) -> TrainingArrays:
    """Convert classification arrays to a regression on targets of ±0.5.

    A tanh output reaches those targets without saturating.
    """
    return replace(arrays, targets=arrays.targets - 0.5, loss=SquaredError())


def is_candidate_accepted(
    validator: CrossValidator, candidate: Candidate, references: Sequence[Candidate]
) -> bool:
    """Return whether `candidate` is non-inferior to `references`.

    With `tolerance=None`, every candidate is accepted, as in the published procedures.
    """
    if validator.problem.constraints.tolerance is None:
        return True
    return validator.test.is_accepted(candidate, references)
