"""The default search: feature selection, distillation of an ensemble, and pruning of hidden units.

Each smaller candidate is retrained, and must pass a non-inferiority test on validation rows.
`_pipeline` has the stages in order.
"""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.pruning.search._acceptance import ACCEPTANCE
    from mlprune.pruning.search._augmentation import AugmentationConfig, draw_cell_swaps
    from mlprune.pruning.search._baseline import fit_baseline
    from mlprune.pruning.search._candidates import Candidate, Proposal
    from mlprune.pruning.search._constraints import PruningConstraints
    from mlprune.pruning.search._cross_validator import CrossValidator
    from mlprune.pruning.search._error_goal import ERROR_GOAL
    from mlprune.pruning.search._executor import TrainingExecutor
    from mlprune.pruning.search._feature_selection import select_exact_feature_count
    from mlprune.pruning.search._fine_tuning import run_fine_tuning
    from mlprune.pruning.search._input_statistics import keep_groups
    from mlprune.pruning.search._limits import select_top_groups, validate_limits
    from mlprune.pruning.search._loss_increases import measure_loss_increases
    from mlprune.pruning.search._pipeline import run_default_search
    from mlprune.pruning.search._problem import (
        FeatureSpace,
        GroupIndices,
        SearchProblem,
        TrainingSettings,
        exclude_groups,
    )
    from mlprune.pruning.search._progress import report_stage
    from mlprune.pruning.search._proposals import add_inputs
    from mlprune.pruning.search._reference_models import (
        build_constant_network,
        fit_constant_model,
        fit_linear_model,
        fit_single_column_model,
    )
    from mlprune.pruning.search._refit import refit_network, select_best_fold_network
    from mlprune.pruning.search._result import SearchResult, Trace
    from mlprune.pruning.search._scoring import LossAccumulator, Scorer
    from mlprune.pruning.search._signal import has_signal
    from mlprune.pruning.search._solver_settings import (
        adapt_solver,
        build_solver_config,
        get_default_hyperparameters,
    )
    from mlprune.pruning.search._unit_pruning import prune_units
else:
    export_lazily(globals())
