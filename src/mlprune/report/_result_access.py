"""Accessors for the results that the plots and the report display."""

from typing import TYPE_CHECKING

import numpy as np

from mlprune._utils import check_number
from mlprune.pruning import PruneResult

if TYPE_CHECKING:
    from mlprune.estimators import PrunedMLP

# An alias is evaluated lazily, so this does not import scikit-learn.
type PruneResultLike = PruneResult | PrunedMLP


def get_prune_result(subject: PruneResultLike) -> PruneResult:
    """Return the `result_` of a fitted pruned estimator, or `subject` if it is a `PruneResult`."""
    result = getattr(subject, "result_", subject)
    if not isinstance(result, PruneResult):
        raise TypeError(
            "subject must be a PruneResult or a fitted pruned estimator, not "
            f"{type(subject).__name__}. For a model that was not pruned, use "
            "mlprune.sensitivity(model, X)."
        )
    return result


def get_error_name(result: PruneResult) -> str:
    """Return the name of the metric that the errors of `result` measure."""
    if result.evaluation.against_model:
        return "relative output change"
    return result.model.targets.error_name


def get_target_names(result: PruneResult) -> tuple[str, ...]:
    """Return the name of each output of a regression, or a generated name if it has none."""
    network = result.network
    names = result.model.targets.output_names or network.output_names
    if names:
        return tuple(names)
    if network.n_outputs == 1:
        return ("y",)
    return tuple(f"y{index}" for index in range(network.n_outputs))


def select_top_indices(values: np.ndarray, top: int) -> np.ndarray:
    """Return the indices of the `top` largest `values`, in descending order of value."""
    check_number("top", top, 1, integer=True)
    return np.argsort(-values, kind="stable")[:top]


def resolve_output_index(output_names: tuple[str, ...], output: int | str) -> int:
    """Return the index of `output`, which is either one of `output_names` or an index into them."""
    if isinstance(output, str) and output in output_names:
        return output_names.index(output)
    if isinstance(output, int | np.integer) and 0 <= output < len(output_names):
        return int(output)
    raise ValueError(f"output must be one of {list(output_names)} or its index, not {output!r}.")
