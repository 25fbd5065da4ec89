"""The result of `prune_module`. This file does not import PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprune._utils import Diagnostic, Tabular, format_truncated_list

_MAX_DISPLAYED_REASONS = 8
_MAX_DISPLAYED_LAYERS = 2  # For each reason.


@dataclass(frozen=True, eq=False)
class PrunedBlock:
    """A block is a set of hidden units or attention heads, which are pruned from coupled layers.

    Attributes
    ----------
    makers, readers : The names of the dense layers that produce the units, and that consume them.
    before, after : The number of units or heads before and after pruning.
    kept : The indices, in the original module, of those that are kept.
    kind : ``units`` or ``heads``. Query heads that share their keys and values count as one head.
    """

    makers: tuple[str, ...]
    readers: tuple[str, ...]
    before: int
    kept: np.ndarray
    kind: str = "units"

    @property
    def after(self) -> int:
        return len(self.kept)

    def __repr__(self) -> str:
        return f"PrunedBlock({', '.join(self.makers)}: {self.before} -> {self.after} {self.kind})"


@dataclass(frozen=True, eq=False, repr=False)
class ModuleResult(Tabular):
    """Holds the module that ``prune_module`` returns, its new widths and its validation scores.

    Attributes
    ----------
    module : The pruned copy of the original module, of the same class.
    blocks : A :class:`PrunedBlock` for each block, in the order of the forward pass.
    diagnostics : The reason why each other dense layer is not pruned, by layer name.
        Each reason is a :class:`Diagnostic`.
    n_parameters_before, n_parameters : The parameter counts of the original and pruned modules.
    flops_before, flops : The floating-point operations of their products with weights, summed over
        all the batches. Products of queries, keys and values are not counted.
    speedup : The original module's time for the first batch, over the pruned module's.
    flops_without_config : An estimate of the FLOPs at which ``follow_config=False`` would be as
        accurate. It is None with ``keep``, and if no config was followed.
    task : ``classification`` if the outputs were treated as logits, and otherwise ``regression``.
    change : The RMS change of the outputs on the validation data, over their standard deviation.
        For logits, both are measured by the Kullback-Leibler divergence of the probabilities.
    error_rise : The relative increase in the validation RMSE or log-loss, or None without targets.
    """

    module: Any  # A torch.nn.Module.
    blocks: tuple[PrunedBlock, ...]
    diagnostics: dict[str, Diagnostic]
    n_parameters_before: int
    n_parameters: int
    task: str
    change: float
    error_rise: float | None
    flops_before: int
    flops: int
    speedup: float
    flops_without_config: int | None

    @property
    def left_alone(self) -> dict[str, str]:
        """The messages of ``diagnostics``, which say why layers are not pruned, by layer name."""
        return {name: diagnostic.message for name, diagnostic in self.diagnostics.items()}

    def format_heading(self) -> str:
        """Return a summary of the parameter counts and the validation scores."""
        if self.task == "classification":
            output_change = f"probabilities change by {self.change:.1%} of their dispersion"
        else:
            output_change = f"outputs change by {self.change:.1%} of their standard deviation"
        heading = (
            f"{self.n_parameters_before:,} -> {self.n_parameters:,} parameters, "
            f"{self.flops / self.flops_before:.1%} of the FLOPs, {self.speedup:.2f} times as fast. "
            f"On the validation rows, the {output_change}"
        )
        if self.error_rise is not None:
            heading += f", and the error changes by {self.error_rise:+.1%}"
        return f"{heading}."

    def to_dict(self) -> dict[str, Any]:
        """Return the columns of a table with one row for each block."""
        return {
            "made by": [", ".join(block.makers) for block in self.blocks],
            "read by": [", ".join(block.readers) for block in self.blocks],
            "kind": [block.kind for block in self.blocks],
            "before": [block.before for block in self.blocks],
            "after": [block.after for block in self.blocks],
        }

    def __repr__(self) -> str:
        lines = [super().__repr__()]
        if self.flops_without_config is not None and self.flops_without_config < self.flops:
            lines += [
                "",
                "With follow_config=False, the same accuracy would take an estimated "
                f"{self.flops_without_config / self.flops_before:.0%} of the FLOPs. That result "
                "is reloaded by load_module instead of from_pretrained.",
            ]
        if self.diagnostics:
            lines += ["", "Not pruned:", *format_exclusion_reasons(self.diagnostics)]
        return "\n".join(lines)


def format_exclusion_reasons(reasons_by_layer: Mapping[str, Diagnostic]) -> list[str]:
    """Return one line for each of the first few distinct reasons, with the layers it applies to."""
    layers_by_reason: dict[Diagnostic, list[str]] = {}
    for layer_name, reason in reasons_by_layer.items():
        layers_by_reason.setdefault(reason, []).append(layer_name)
    lines = [
        f"- {format_truncated_list(layer_names, _MAX_DISPLAYED_LAYERS)}: {reason.message}"
        for reason, layer_names in layers_by_reason.items()
    ]
    if len(lines) > _MAX_DISPLAYED_REASONS:
        return [*lines[:_MAX_DISPLAYED_REASONS], "- more reasons are listed in left_alone"]
    return lines
