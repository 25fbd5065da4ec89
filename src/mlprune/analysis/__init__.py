"""Sensitivity, rank, interaction and attribution analyses of a trained model."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.analysis._alpha_curves import AlphaCurves, alpha_curves
    from mlprune.analysis._attributions import AttributionExplainer, Attributions, attributions
    from mlprune.analysis._covariance import (
        compute_cross_product,
        compute_jacobian_gram,
        compute_node_covariance,
        validate_layer_widths,
    )
    from mlprune.analysis._directions import compute_row_derivatives, find_run_starts
    from mlprune.analysis._drift import Drift, DriftMonitor, attach_distributions, detect_drift
    from mlprune.analysis._hidden_rank import LayerRank, hidden_rank
    from mlprune.analysis._input_nodes import linearize_input_weights
    from mlprune.analysis._interactions import Interactions, interactions
    from mlprune.analysis._largest_gap import GapCut, largest_gap
    from mlprune.analysis._local_effects import average_cell_corners, compute_inlier_range
    from mlprune.analysis._metadata import AnalysisMetadata, prepare_analysis
    from mlprune.analysis._node_perturbation import NodePerturbation
    from mlprune.analysis._rankings import Ranking, connection_weights, correlation, saliency
    from mlprune.analysis._response_curves import Response, ResponseCurves, Surface, response_curves
    from mlprune.analysis._sensitivity import SINGLE_ROW_DIAGNOSTIC, Scale, Sensitivity, sensitivity
    from mlprune.analysis._summary_statistics import SummaryStatistics
else:
    export_lazily(globals())
