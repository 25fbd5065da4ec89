"""Structured pruning and sensitivity analysis of arbitrary PyTorch modules."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.pytorch._load import load_module
    from mlprune.pytorch._prune import prune_module
    from mlprune.pytorch._result import ModuleResult, PrunedBlock
    from mlprune.pytorch._sensitivity import compute_module_sensitivity
else:
    export_lazily(globals())
