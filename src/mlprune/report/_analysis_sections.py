"""The report's sections for analyses of a model, such as sensitivity and attributions."""

from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

from mlprune.analysis import Attributions, Interactions, Ranking, ResponseCurves, Sensitivity
from mlprune.inference import Significance
from mlprune.report import (
    _column_plots,
    _curve_plots,
    _heatmap_plots,
    _response_plots,
    _sensitivity_plots,
)
from mlprune.report._axes import compute_figure_height
from mlprune.report._html import (
    render_aside,
    render_figure,
    render_grid,
    render_section,
    render_table,
)

if TYPE_CHECKING:
    from mlprune.analysis import LayerRank

IMPORTANCE_DEFINITION = (
    "Importance is the change in the output, in standard deviations, for a change of one standard "
    "deviation in an input, estimated from the derivative. It describes the model, and does not "
    "imply causation."
)
MAX_PLOT_ROWS = 20
# These heights are in inches.
LINE_PLOT_HEIGHT = 3.0
SCATTER_PLOT_HEIGHT = 3.2
_OUTPUT_LABEL_HEIGHT = 0.6
_INPUT_LABEL_HEIGHT = 1.3

_MAX_ATTRIBUTION_COLUMNS = 12
_MAX_INTERACTION_INPUTS = 12
_MAX_INTERACTION_PAIRS = 15
_MAX_RESPONSE_CURVES = 12
_PANELS_PER_FIGURE = 6
_PANELS_PER_ROW = 2


def render_sensitivity_section(sensitivity: Sensitivity) -> str:
    """Render the importance ranking, the heatmap over outputs and the table of derivatives."""
    if not sensitivity.input_names:
        return ""
    measure = sensitivity.measures[0]
    has_multiple_outputs = len(sensitivity.output_names) > 1
    height = compute_figure_height(min(len(sensitivity.input_names), MAX_PLOT_ROWS))
    ranking_figure = render_figure(
        "The inputs, ranked by importance.",
        height,
        _sensitivity_plots.importances,
        sensitivity,
        measure=measure,
        top=MAX_PLOT_ROWS,
    )
    figures = [ranking_figure]
    if has_multiple_outputs:
        heatmap_figure = render_figure(
            "The sensitivity of each output to each input.",
            height + _OUTPUT_LABEL_HEIGHT,
            _heatmap_plots.sensitivity_map,
            sensitivity,
            measure=measure,
            top=MAX_PLOT_ROWS,
        )
        figures.append(heatmap_figure)
    if "std" in sensitivity.measures:
        caption = (
            "An input near the horizontal axis has a linear effect. One far above it has a "
            "nonlinear effect or an interaction."
        )
        figures.append(
            render_figure(caption, LINE_PLOT_HEIGHT, _sensitivity_plots.mean_spread, sensitivity)
        )

    table = sensitivity.to_dict()
    if not has_multiple_outputs:
        del table["output"]
    scale_note = "The other measures summarize the derivative on the scale of the raw data"
    if "msa" in table:
        scale_note += "; msa is its root mean square"
    return render_section(
        "Sensitivity to each input",
        render_grid(*figures),
        render_table(table),
        render_aside(f"{sensitivity.format_heading()}. {IMPORTANCE_DEFINITION} {scale_note}."),
    )


def render_significance_section(significance: Significance) -> str:
    """Render the significance test of each column, and the notes on the tests."""
    figure = render_figure(
        "The gain in predictive power from each column, with its 95% confidence interval. Filled "
        "markers are selected columns.",
        compute_figure_height(min(len(significance.sets), MAX_PLOT_ROWS)),
        _column_plots.significance,
        significance,
        top=MAX_PLOT_ROWS,
    )
    notes = [f"{significance.format_heading()}.", *significance.notes]
    return render_section(
        "Significance of each column",
        render_grid(figure),
        render_table(significance.to_dict()),
        *(render_aside(note) for note in notes),
    )


def render_response_section(curves: ResponseCurves | None) -> str:
    """Render the strongest response curves, and the surfaces of the interacting pairs."""
    if not curves:
        return ""
    column_names = [curve.name for curve in curves.ranked[:_MAX_RESPONSE_CURVES]]
    figures: list[str] = []
    for panel_names in batched(column_names, _PANELS_PER_FIGURE, strict=False):
        if figures:
            caption = "The columns with the next largest effects, on a separate scale."
        else:
            caption = "The columns with the largest effects."
        figure = render_figure(
            caption,
            _response_plots.compute_panel_grid_height(len(panel_names), _PANELS_PER_ROW),
            _response_plots.response_curves,
            curves,
            columns=panel_names,
            across=_PANELS_PER_ROW,
        )
        figures.append(figure)
    for index, surface in enumerate(curves.surfaces):
        figure = render_figure(
            f"The interaction of {' and '.join(surface.names)}, excluding their main effects.",
            SCATTER_PLOT_HEIGHT,
            _response_plots.response_surface,
            curves,
            pair=index,
        )
        figures.append(figure)
    definition = (
        "Each curve shows how the prediction differs from its mean as one column changes, among "
        "rows that are otherwise similar. It describes the model, and does not imply causation."
    )
    return render_section("Response curves", render_grid(*figures), render_aside(definition))


def render_attribution_section(attributions: Attributions) -> str:
    """Render the distribution of each column's attributions over the rows."""
    if not attributions.input_names:
        return ""
    plotted_count = min(len(attributions.input_names), _MAX_ATTRIBUTION_COLUMNS)
    figure = render_figure(
        f"{attributions.format_heading()}.",
        compute_figure_height(2 * plotted_count),
        _column_plots.attributions,
        attributions,
        top=_MAX_ATTRIBUTION_COLUMNS,
    )
    return render_section("Attributions", render_grid(figure), render_table(attributions.to_dict()))


def render_interaction_section(interactions: Interactions) -> str:
    """Render the heatmap of interactions, and a table of the strongest pairs."""
    input_count = len(interactions.input_names)
    if input_count < 2:
        return ""
    figure = render_figure(
        "Standardized second derivatives. The diagonal is the curvature in each input.",
        compute_figure_height(min(input_count, _MAX_INTERACTION_INPUTS)) + _INPUT_LABEL_HEIGHT,
        _heatmap_plots.interactions,
        interactions,
        top=_MAX_INTERACTION_INPUTS,
    )
    strongest_pairs = {
        name: values[:_MAX_INTERACTION_PAIRS] for name, values in interactions.to_dict().items()
    }
    return render_section(
        "Interactions between inputs", render_grid(figure, render_table(strongest_pairs))
    )


def render_connection_weight_section(ranking: Ranking) -> str:
    """Render an importance ranking that was computed from the weights alone."""
    if not ranking.input_names:
        return ""
    figure = render_figure(
        f"{ranking.format_heading()}.",
        compute_figure_height(min(len(ranking.input_names), MAX_PLOT_ROWS)),
        _column_plots.ranking,
        ranking,
        top=MAX_PLOT_ROWS,
    )
    return render_section(
        "Importance from connection weights", render_grid(figure), render_table(ranking.to_dict())
    )


def render_rank_section(ranks: Sequence[LayerRank]) -> str:
    """Render the singular values and the number of redundant units of each hidden layer."""
    table = {
        "layer": [layer_rank.layer for layer_rank in ranks],
        "units": [len(layer_rank.mean) for layer_rank in ranks],
        "redundant": [len(layer_rank.mean) - layer_rank.rank for layer_rank in ranks],
    }
    caption = (
        "Each singular value below the dashed line corresponds to a unit that is a linear "
        "combination of the others."
    )
    figure = render_figure(caption, LINE_PLOT_HEIGHT, _curve_plots.singular_values, ranks)
    return render_section("Rank of each hidden layer", render_grid(figure, render_table(table)))
