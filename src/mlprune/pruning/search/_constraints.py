"""The constraints under which a network is pruned."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprune._utils import PruningMethod, PruningOptions, check_number
from mlprune.network import Network

# For each budget, the exact size that contradicts it.
_CONFLICTING_OPTIONS = {
    "max_parameters": "n_units_to_keep",
    "feature_costs": "n_features_to_select",
    "max_cost": "n_features_to_select",
}


@dataclass(frozen=True)
class PruningConstraints:
    """The options that say when a network is small enough, and how it may be changed."""

    method: PruningMethod
    tolerance: float | None
    feature_count: int | None = None
    unit_counts: tuple[int, ...] | None = None
    error_goal: float | None = None
    retrain: bool = True
    max_parameters: int | None = None
    max_cost: float | None = None
    keeps_size: bool = False  # as in a warm start, which only trains

    @classmethod
    def from_options(cls, options: PruningOptions, retrain: bool = True) -> PruningConstraints:
        """Validate and convert the public options."""
        check_number("tolerance", options.tolerance, optional=options.method != "auto")
        unit_counts: Any = options.n_units_to_keep
        if unit_counts is not None:
            unit_counts = tuple(unit_counts) if np.iterable(unit_counts) else (unit_counts,)
        for budget_name, size_name in _CONFLICTING_OPTIONS.items():
            if getattr(options, budget_name) is None:
                continue
            if options.method != "auto" or options.error_goal is not None:
                raise ValueError(f"{budget_name} needs method='auto', and no error_goal.")
            if getattr(options, size_name) is not None:
                raise ValueError(f"Pass {budget_name} or {size_name}, not both.")
        return cls(
            method=options.method,
            tolerance=options.tolerance,
            feature_count=options.n_features_to_select,
            unit_counts=unit_counts,
            error_goal=options.error_goal,
            retrain=retrain,
            max_parameters=options.max_parameters,
            max_cost=options.max_cost,
        )

    @property
    def uses_validation(self) -> bool:
        """Whether rows are held out. An error goal, or a published procedure, trains on all."""
        return self.error_goal is None and self.tolerance is not None

    @property
    def limits_columns(self) -> bool:
        """Whether the selection of columns may have to exceed the tolerance."""
        return self.feature_count is not None or self.max_cost is not None

    @property
    def limits_units(self) -> bool:
        """Whether the pruning of hidden units may have to exceed the tolerance."""
        return self.unit_counts is not None or self.max_parameters is not None

    @property
    def is_size_unconstrained(self) -> bool:
        """Whether no exact size or budget was given."""
        return not self.limits_columns and not self.limits_units

    def validate_unit_counts(self, network: Network) -> None:
        """Raise `ValueError` if pruning `network` cannot give `unit_counts`."""
        if self.unit_counts is None:
            return
        widths = network.layer_sizes[1:-1]
        if len(self.unit_counts) != len(widths):
            raise ValueError(
                f"n_units_to_keep needs one entry for each of the {len(widths)} hidden layers; "
                f"got {list(self.unit_counts)}."
            )
        for unit_count, width in zip(self.unit_counts, widths, strict=True):
            check_number("n_units_to_keep", unit_count, 1, width, integer=True)
