"""Matplotlib plots. Each draws on ``ax``, or on a new figure, and returns the axes."""

from mlprune.report._column_plots import attributions, ranking, significance
from mlprune.report._curve_plots import alpha_curves, singular_values, training_profile
from mlprune.report._fit_plots import calibration, error_over_time, predictions
from mlprune.report._input_plots import derivatives, importances, mean_spread
from mlprune.report._map_plots import interactions, sensitivity_map
from mlprune.report._response_plots import response_curves, response_surface
from mlprune.report._search_plots import error_path, networks

__all__ = [
    "alpha_curves",
    "attributions",
    "calibration",
    "derivatives",
    "error_over_time",
    "error_path",
    "importances",
    "interactions",
    "mean_spread",
    "networks",
    "predictions",
    "ranking",
    "response_curves",
    "response_surface",
    "sensitivity_map",
    "significance",
    "singular_values",
    "training_profile",
]
