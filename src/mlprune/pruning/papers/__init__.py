"""The pruning procedures of Zurada et al. (1997) and Abid et al. (2002)."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.pruning.papers._alternating_training import train_by_svd
    from mlprune.pruning.papers._gap_search import run_gap_search
    from mlprune.pruning.papers._svd_search import run_svd_search
else:
    export_lazily(globals())
