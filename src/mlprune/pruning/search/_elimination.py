"""Backward elimination: the one loop that removes columns or hidden units, under any constraint."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlprune.pruning.search._acceptance import NonInferiorityTest
from mlprune.pruning.search._candidates import Candidate

# An error that exceeds the margin this many times over is not worth confirming with another step.
_CONCLUSIVE_MARGIN_MULTIPLE = 2.5


class Ranker(Protocol):
    """Decides which parts of a candidate are removed next."""

    def get_size(self, candidate: Candidate) -> int:
        """Return the size of `candidate`, in the units that this ranker removes."""

    def prune(self, source: Candidate, max_size: float) -> Candidate | None:
        """Remove parts down to `max_size` and retrain, or return None if none can be removed."""


@dataclass(frozen=True)
class Schedule:
    """The sizes that backward elimination visits.

    Attributes
    ----------
    get_kept_fraction : returns the fraction of a size that the next step keeps.
    resolution : bisection ends when the interval is at most this fraction of its upper end.
    """

    get_kept_fraction: Callable[[int], float]
    resolution: float


@dataclass(frozen=True)
class ToleranceRule:
    """Stops when candidates are significantly worse than the best, and selects the smallest one.

    The candidates are compared with each other and with `references`.
    """

    test: NonInferiorityTest
    references: Sequence[Candidate] = ()
    margin_fraction: float = 1.0

    def should_stop(self, candidates: Sequence[Candidate]) -> bool:
        """Return whether the last candidate failed conclusively, or the last two failed."""
        if len(candidates) < 2:
            return False
        references = [*self.references, *candidates]
        is_worse = self.test.is_significantly_worse
        if is_worse(candidates[-1], references, _CONCLUSIVE_MARGIN_MULTIPLE):
            return True
        return all(is_worse(candidate, references) for candidate in candidates[-2:])

    def select(
        self, candidates: Sequence[Candidate], get_size: Callable[[Candidate], float]
    ) -> Candidate:
        """Return the smallest candidate that is accepted, or else the most accurate one."""
        references = [*self.references, *candidates]
        for candidate in sorted(candidates, key=lambda other: (get_size(other), other.error)):
            if self.test.is_accepted(candidate, references, self.margin_fraction):
                return candidate
        return min(candidates, key=self.test.compute_corrected_error)


@dataclass(frozen=True)
class LimitRule:
    """Stops at the first candidate that satisfies an exact size or a budget, and selects it."""

    is_satisfied: Callable[[Candidate], bool]

    def should_stop(self, candidates: Sequence[Candidate]) -> bool:
        """Return whether the last candidate satisfies the limit."""
        return self.is_satisfied(candidates[-1])

    def select(
        self, candidates: Sequence[Candidate], get_size: Callable[[Candidate], float]
    ) -> Candidate:
        """Return the last candidate, which is the smallest."""
        return candidates[-1]


@dataclass(frozen=True)
class Elimination:
    """The result of a stage: its selection, and all the candidates that it evaluated."""

    selected: Candidate
    candidates: Sequence[Candidate]


def run_backward_elimination(
    start: Candidate, ranker: Ranker, schedule: Schedule, rule: ToleranceRule | LimitRule
) -> Elimination:
    """Prune `start` step by step until `rule` stops, and then bisect below the selected size."""
    candidates = [start]
    while not rule.should_stop(candidates):
        size = ranker.get_size(candidates[-1])
        smaller = ranker.prune(candidates[-1], schedule.get_kept_fraction(size) * size)
        if smaller is None:
            break
        candidates.append(smaller)

    # Sizes are not consecutive, so a step may end far below the size that it was asked for.
    max_rejected_request = 0
    while True:
        selected = rule.select(candidates, ranker.get_size)
        size = ranker.get_size(selected)
        sizes = [*map(ranker.get_size, candidates), max_rejected_request or size]
        rejected_size = max((other for other in sizes if other < size), default=size)
        if size - rejected_size <= max(1, schedule.resolution * size):
            return Elimination(selected, candidates)
        requested_size = math.ceil(math.sqrt(size * rejected_size) - 0.5)
        requested_size = max(requested_size, rejected_size + 1)
        smaller = ranker.prune(selected, requested_size)
        if smaller is None:
            return Elimination(selected, candidates)
        candidates.append(smaller)
        if rule.select(candidates, ranker.get_size) is not smaller:
            max_rejected_request = requested_size
