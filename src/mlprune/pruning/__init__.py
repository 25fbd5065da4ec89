"""Structured pruning: removal of inputs and hidden units, and the results that describe it."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.pruning._binning import choose_bin_count, compute_binned_r2
    from mlprune.pruning._columns import build_feature_space
    from mlprune.pruning._compensation import compensate_network, compensate_weights
    from mlprune.pruning._evaluation import compute_clustered_standard_error
    from mlprune.pruning._held_out import HeldOut
    from mlprune.pruning._importances import compute_column_importances
    from mlprune.pruning._moments import (
        ImplicitMoments,
        Moments,
        compute_input_moments,
        invert_positive_definite,
        solve_positive_definite,
    )
    from mlprune.pruning._prune import prune
    from mlprune.pruning._result import (
        Evaluation,
        Path,
        PruneResult,
        Score,
        Step,
        Verdict,
        format_fidelity,
    )
    from mlprune.pruning._run import EvaluationData, run_pruning
    from mlprune.pruning._saliency import NodeSaliency, SaliencyMatrices
    from mlprune.pruning._swap_search import SwapSearch, UnitRanking
else:
    export_lazily(globals())
