"""Matplotlib plots of results, and the HTML report that embeds them."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.report._column_plots import attributions, ranking, significance
    from mlprune.report._curve_plots import alpha_curves, singular_values, training_profile
    from mlprune.report._evaluation_plots import calibration, error_over_time, predictions
    from mlprune.report._heatmap_plots import interactions, sensitivity_map
    from mlprune.report._page import write_report as write_report
    from mlprune.report._response_plots import response_curves, response_surface
    from mlprune.report._search_plots import error_path, networks
    from mlprune.report._sensitivity_plots import derivatives, importances, mean_spread
else:
    export_lazily(globals())
