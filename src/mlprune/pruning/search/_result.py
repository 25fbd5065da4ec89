"""The result of a search method, from which the final network and the pruning path are built."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlprune._utils import Diagnostic
from mlprune.pruning.search._candidates import Candidate
from mlprune.pruning.search._cross_validator import CrossValidator


@dataclass(frozen=True, eq=False)
class Trace:
    """The candidates that one validator evaluated. The first is the one that the others prune."""

    validator: CrossValidator
    candidates: Sequence[Candidate]

    def is_accepted(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is within the tolerance of the best in this trace."""
        return self.validator.test.is_accepted(candidate, self.candidates)


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The selected candidate, and how it was found.

    Attributes
    ----------
    unpruned : the candidate that represents the unpruned network, on the real rows.
    selected : a candidate of the last of `traces`.
    cross_validated : `selected`, or for a student its copies that are scored on the real rows.
    traces : that of the real rows, and then that of the distillation set if there is a student.
    """

    unpruned: Candidate
    selected: Candidate
    cross_validated: Candidate
    traces: Sequence[Trace]
    diagnostics: Sequence[Diagnostic] = ()

    @classmethod
    def from_candidates(
        cls,
        validator: CrossValidator,
        candidates: Sequence[Candidate],
        selected: Candidate,
        diagnostics: Sequence[Diagnostic] = (),
    ) -> SearchResult:
        """Create the result of a search without a student, whose first candidate is unpruned."""
        trace = Trace(validator, list(dict.fromkeys([*candidates, selected])))
        return cls(candidates[0], selected, selected, [trace], diagnostics)

    @property
    def is_distilled(self) -> bool:
        """Whether the selected candidate is a student."""
        return self.selected is not self.cross_validated
