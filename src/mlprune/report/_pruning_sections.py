"""The report's sections for a `PruneResult`, which follow its summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlprune._utils import Diagnostic
from mlprune.pruning import PruneResult
from mlprune.report import _evaluation_plots, _search_plots, _sensitivity_plots
from mlprune.report._analysis_sections import (
    LINE_PLOT_HEIGHT,
    MAX_PLOT_ROWS,
    SCATTER_PLOT_HEIGHT,
    render_response_section,
)
from mlprune.report._axes import compute_figure_height
from mlprune.report._html import (
    render_aside,
    render_details,
    render_figure,
    render_grid,
    render_section,
    render_table,
)
from mlprune.report._result_access import get_error_name, get_target_names

_MAX_PLOTTED_TARGETS = 4
_OUTPUT_METRIC_LABELS = {"rmse": "RMSE", "deviance": "deviance", "coverage": "coverage"}
_IMPORTANCE_DEFINITION = (
    "Importance is the change in the predictions when a column is permuted, relative to the change "
    "when all the columns are. It describes the model, and does not imply causation."
)
_HEADER_BY_FIELD = {
    "n_columns": "columns",
    "n_parameters": "parameters",
    "layer_sizes": "layer sizes",
    "standard_error": "±",
    "error_rate": "error rate",
    "auc": "AUC",
    "average_precision": "average precision",
}


def render_pruning_sections(result: PruneResult, exclusions: Mapping[str, Diagnostic]) -> str:
    """Render the baselines, predictions, response curves, column verdicts and search path.

    `exclusions` has the reason for each column that was excluded before pruning.
    """
    sections = [
        _render_baseline_section(result),
        _render_prediction_section(result),
        render_response_section(result.curves),
        _render_column_section(result, exclusions),
        _render_search_section(result),
    ]
    return "".join(sections)


def _render_baseline_section(result: PruneResult) -> str:
    """Render the errors of the pruned network, the unpruned network and the baseline models."""
    scores = result.evaluation.to_dict()
    output_metrics = {
        label: scores.pop(name) for name, label in _OUTPUT_METRIC_LABELS.items() if name in scores
    }
    leading_columns = {name: scores.pop(name) for name in ("model", "error", "standard_error")}
    table = leading_columns | scores
    for label, values_by_model in output_metrics.items():
        values_by_output = zip(*values_by_model, strict=True)
        for name, values in zip(get_target_names(result), values_by_output, strict=True):
            table[f"{label} of {name}"] = values
    return render_section(
        "Comparison with baseline models",
        _render_metric_table(table, result),
        render_aside(f"{result.evaluation.format_heading()}; ± is one standard error."),
    )


def _render_prediction_section(result: PruneResult) -> str:
    """Render the comparisons of predictions with targets that apply to the task."""
    evaluation = result.evaluation
    held_out = evaluation.held_out
    if held_out is None:
        return ""
    figures = []
    # Single counts and costs are mostly noise, so their rates are compared in bins.
    if held_out.actual is not None and held_out.calibration is None:
        for index, name in enumerate(get_target_names(result)[:_MAX_PLOTTED_TARGETS]):
            caption = f"{name}: each point is a row, and the line marks equality."
            figure = render_figure(
                caption, SCATTER_PLOT_HEIGHT, _evaluation_plots.predictions, result, output=index
            )
            figures.append(figure)
    if held_out.calibration is not None:
        caption = "Calibration: on the diagonal, the mean prediction equals the observed mean."
        figure = render_figure(caption, SCATTER_PLOT_HEIGHT, _evaluation_plots.calibration, result)
        figures.append(figure)
    if held_out.times is not None:
        caption = "The error over time. The dashed line is the error over all these rows."
        figure = render_figure(
            caption, SCATTER_PLOT_HEIGHT, _evaluation_plots.error_over_time, result
        )
        figures.append(figure)

    confusion_table = ""
    if held_out.confusion is not None:
        columns: dict[str, Sequence[Any]] = {"actual": held_out.labels}
        for label, counts in zip(held_out.labels, held_out.confusion.T, strict=True):
            columns[f"predicted {label}"] = counts
        confusion_table = render_table(columns)
    reference = "the original model's outputs" if evaluation.against_model else "actual values"
    return render_section(
        f"Predictions against {reference}",
        render_grid(*figures),
        confusion_table,
        render_aside(f"{evaluation.format_heading()}."),
    )


def _render_column_section(result: PruneResult, exclusions: Mapping[str, Diagnostic]) -> str:
    """Render each column's importance and verdict, and the network before and after pruning."""
    verdicts = result.ranked_columns
    importance_figure = render_figure(
        "Importance before and after pruning. Columns below a dashed line were dropped.",
        compute_figure_height(min(len(verdicts), MAX_PLOT_ROWS)),
        _sensitivity_plots.importances,
        result,
        top=MAX_PLOT_ROWS,
    )
    networks = (result.unpruned, result.network)
    node_row_count = sum(
        min(max(network.layer_sizes), _search_plots.MAX_NODES_PER_LAYER) for network in networks
    )
    title_row_count = len(networks)
    network_figure = render_figure(
        "The size and the most important nodes of each layer. Positive weights are blue.",
        compute_figure_height(node_row_count + title_row_count),
        _search_plots.networks,
        result,
    )

    table: dict[str, list[Any]] = {
        "column": [verdict.name for verdict in verdicts],
        "reason": [verdict.detail for verdict in verdicts],
        "importance": [verdict.importance if verdict.kept else None for verdict in verdicts],
        "before pruning": [verdict.importance_before for verdict in verdicts],
    }
    for name, diagnostic in exclusions.items():
        table["column"].append(name)
        table["reason"].append(diagnostic.message)
        table["importance"].append(None)
        table["before pruning"].append(None)
    return render_section(
        "Why each column was kept or dropped",
        render_grid(importance_figure, network_figure),
        render_table(table),
        render_aside(_IMPORTANCE_DEFINITION),
    )


def _render_search_section(result: PruneResult) -> str:
    """Render the validation error and the size of each network that the search evaluated."""
    path = result.path
    size_descriptions = {
        "columns": "number of columns",
        "price": "total feature cost (price)",
        "parameters": "number of parameters",
    }
    input_size = "columns" if path[0].price is None else "price"
    figures = [
        render_figure(
            f"The error that guided the search, against the {size_descriptions[size]}.",
            LINE_PLOT_HEIGHT,
            _search_plots.error_path,
            result,
            size=size,
        )
        for size in (input_size, "parameters")
    ]
    table = path.to_dict()
    del table["removed"]
    table["passed"] = ["yes" if step.passed else "no" for step in path]
    table["step"][path.chosen] = f"{path.chosen} (chosen)"
    return render_section(
        "Search path",
        render_grid(*figures),
        render_details(path.format_heading(), _render_metric_table(table, result)),
    )


def _render_metric_table(table: Mapping[str, Sequence[Any]], result: PruneResult) -> str:
    """Render `table` with readable headers in place of the field names of `result`."""
    headers = _HEADER_BY_FIELD | {"error": get_error_name(result)}
    return render_table({headers.get(name, name): values for name, values in table.items()})
