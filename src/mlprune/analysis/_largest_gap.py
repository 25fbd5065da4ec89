"""The largest-gap rule: Zurada, Malinowski and Usui (1997), equations (17) to (20)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlprune._utils import Tabular, check_number


@dataclass(frozen=True, eq=False, repr=False)
class GapCut(Tabular):
    """The inputs that the largest-gap rule selects.

    Attributes
    ----------
    found : Whether the rule drops any input.
    keep : The sorted indices of the kept inputs. All are kept if ``found`` is false.
    importance : The ranked values. With several outputs, each input's maximum over them.
    order : The indices of all inputs, in decreasing importance.
    gaps : The ratio of each non-zero importance to the next one, in that order.
    ratio : The second-largest gap divided by the largest, or NaN if there are fewer than two gaps.
    per_output : With several outputs, the result for each output.
    """

    found: bool
    keep: np.ndarray
    importance: np.ndarray
    order: np.ndarray
    gaps: np.ndarray
    ratio: float
    per_output: tuple[GapCut, ...] = ()

    def format_heading(self) -> str:
        if not self.found:
            return f"No clear gap in the importances of {len(self.order)} inputs"
        return f"The largest-gap rule keeps {len(self.keep)} of {len(self.order)} inputs"

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each input, in decreasing importance."""
        padding = np.full(len(self.order) - len(self.gaps), np.nan)
        return {
            "input": self.order,
            "importance": self.importance[self.order],
            "gap": np.append(self.gaps, padding),
            "kept": np.isin(self.order, self.keep),
        }


def largest_gap(importance: ArrayLike, c: float = 0.5) -> GapCut:
    """Select the inputs above the largest gap in their sorted importances.

    A gap is the ratio of two consecutive importances. The inputs below the largest gap are dropped
    if ``c`` times that gap exceeds the second largest (Zurada, Malinowski and Usui, 1997). Inputs
    with an importance of exactly 0 are dropped, unless all are 0, and are excluded from the gaps.
    With fewer than three non-zero importances, none of those is dropped.

    If ``importance`` has shape ``(n_outputs, n_inputs)``, as from :meth:`Sensitivity.scaled`, the
    rule is applied to each output. An input is then dropped only if every output drops it.

    The rule ignores the prediction error, so validate its selection, as :func:`prune` does.
    """
    check_number("c", c, 0, 1, exclusive_low=True)
    values = np.array(importance, dtype=np.float64)
    if values.ndim not in (1, 2) or values.size == 0:
        raise ValueError(
            f"importance must be a non-empty vector or matrix; got shape {values.shape}."
        )
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        raise ValueError(f"importance must be finite and non-negative; got {values[~is_valid][0]}.")
    per_output: tuple[GapCut, ...] = ()
    if values.ndim == 2:
        per_output = tuple(largest_gap(output_values, c) for output_values in values)
        values = values.max(axis=0)

    order = np.argsort(-values, kind="stable")
    nonzero_count = int(np.count_nonzero(values))
    sorted_values = values[order[:nonzero_count]]
    gaps = sorted_values[:-1] / sorted_values[1:]
    kept_count = nonzero_count if nonzero_count > 0 else len(values)
    ratio = np.nan
    if len(gaps) >= 2:
        second_gap, max_gap = np.sort(gaps)[-2:]
        ratio = second_gap / max_gap
        if c * max_gap > second_gap:
            kept_count = int(gaps.argmax()) + 1

    kept_by_output = [cut.keep for cut in per_output if cut.importance.any()]
    if kept_by_output:
        kept_indices = np.unique(np.concatenate(kept_by_output))
    else:
        kept_indices = np.sort(order[:kept_count])
    return GapCut(
        found=len(kept_indices) < len(values),
        keep=kept_indices,
        importance=values,
        order=order,
        gaps=gaps,
        ratio=float(ratio),
        per_output=per_output,
    )
