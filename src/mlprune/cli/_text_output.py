"""Results as text for the terminal. Long lists are truncated; the JSON record has them in full."""

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlprune._utils import (
    Diagnostic,
    Tabular,
    format_text_table,
    format_truncated_list,
    format_with_standard_error,
)
from mlprune.cli._console import escape_control_characters, format_note
from mlprune.cli._json_output import Record

if TYPE_CHECKING:
    from mlprune.analysis import LayerRank, Sensitivity
    from mlprune.pruning import PruneResult

_MAX_TABLE_ROWS = 30
_MAX_ANNOTATED_COLUMNS = 12  # for each reason for dropping
_MAX_RMSE_TARGETS = 3
_INDENT = "  "
# These widths are in characters.
_MAX_BAR_WIDTH = 20
_MAX_CELL_WIDTH = 40
_MIN_LINE_WIDTH = 40
_MAX_LINE_WIDTH = 100


def format_pruning_summary(result: PruneResult, record: Record) -> str:
    """Format the kept and dropped columns, the model sizes, the errors and the notes.

    `record` is the JSON record of `result`, including its diagnostics.
    """
    importances = record["importance"]
    dropped_columns = record["dropped"]
    column_count = len(importances) + len(dropped_columns)
    heading = f"Kept {len(importances):,} of {column_count:,} columns"
    if record["targets"]:
        heading += f" to predict {format_truncated_list(record['targets'])}"
    heading += f" ({record['task']}, {record['rows']:,} rows)"
    importance_table = {"column": list(importances), "importance": list(importances.values())}
    evaluation = result.evaluation
    return _join_sections(
        [_wrap_text(f"Warning: {format_note(warning)}") for warning in evaluation.diagnostics],
        [_wrap_text(heading), *_format_importance_table(importance_table, include_bars=True)],
        _format_dropped_columns(dropped_columns),
        [
            _wrap_text(f"Layer sizes before pruning: {_format_model_size(record['before'])}"),
            _wrap_text(f"Layer sizes after pruning:  {_format_model_size(record['after'])}"),
        ],
        [
            _wrap_text(evaluation.format_heading()),
            _indent_text(format_text_table(_build_error_table(record))),
        ],
        _format_notes(record["diagnostics"], exclude=evaluation.diagnostics),
    )


def format_sensitivity_summary(
    sensitivity: Sensitivity,
    ranks: Sequence[LayerRank],
    analyses: Mapping[str, Tabular],
    record: Record,
) -> str:
    """Format the inputs in order of importance, then `ranks`, other `analyses` and the notes.

    Each input's measures are those of the output that is most sensitive to it. `record` is the
    JSON record of the other arguments, including its diagnostics.
    """
    input_indices = np.arange(len(sensitivity.input_names))
    output_indices = np.abs(sensitivity.scaled(sensitivity.measures[0])).argmax(axis=0)
    table: dict[str, Any] = {
        "input": sensitivity.input_names,
        "importance": list(record["importance"].values()),
    }
    if len(sensitivity.output_names) > 1:
        table["most sensitive output"] = [
            sensitivity.output_names[index] for index in output_indices
        ]
    for measure in sensitivity.measures:
        table[measure] = getattr(sensitivity, measure)[output_indices, input_indices]

    if sensitivity.n_rows == 1:
        # Importance is scaled by standard deviations, which a single row does not have.
        del table["importance"]
        first_rows = {name: values[:_MAX_TABLE_ROWS] for name, values in table.items()}
        table_lines = [_indent_text(format_text_table(first_rows))]
        gap_lines = []
    else:
        table_lines = _format_importance_table(table, include_bars=False)
        gap_lines = [_wrap_text(_format_gap(record["above_gap"]))]
    # A truncated table refers to `to_frame()`, whose command-line equivalent is `--json`.
    analysis_sections = [
        [repr(analysis).replace("to_frame()", "--json")] for analysis in analyses.values()
    ]
    return _join_sections(
        [sensitivity.format_heading(), *table_lines],
        gap_lines,
        [layer_rank.format_heading() for layer_rank in ranks],
        *analysis_sections,
        _format_notes(record["diagnostics"]),
    )


def format_comparison(comparison: Tabular, diagnostics: Sequence[Diagnostic]) -> str:
    """Format the table of `mlprune evaluate`, and the notes."""
    columns = comparison.to_dict()
    table = {name: columns[name] for name in ("metric", "model", "value")}
    table["std. error"] = [float(f"{error:.2g}") for error in columns["standard_error"]]
    if len(set(columns["model"])) > 1:
        differences = zip(columns["difference"], columns["difference_standard_error"], strict=True)
        table["difference from the first"] = [
            "" if difference is None else format_with_standard_error(difference, error)
            for difference, error in differences
        ]
    return _join_sections(
        [comparison.format_heading(), _indent_text(format_text_table(table))],
        _format_notes(diagnostics),
    )


def format_layer_sizes(layer_sizes: Sequence[int]) -> str:
    """Join `layer_sizes` with hyphens, as in `13-9-3`."""
    return "-".join(map(str, layer_sizes))


def _format_model_size(size_record: Record) -> str:
    details = f"{size_record['n_parameters']:,} parameters"
    if "price" in size_record:
        details += f", feature cost {size_record['price']:g}"
    return f"{format_layer_sizes(size_record['layer_sizes'])} ({details})"


def _format_gap(inputs_above_gap: Sequence[str] | None) -> str:
    if inputs_above_gap:
        finding = f"Above the largest gap in importance: {format_truncated_list(inputs_above_gap)}."
    else:
        finding = "The importances show no clear gap."
    return f"{finding} Run mlprune prune to find what can be removed without increasing the error."


def _format_importance_table(table: Mapping[str, Any], *, include_bars: bool) -> list[str]:
    """Format `table` in descending order of its column `importance`.

    Rows beyond `_MAX_TABLE_ROWS` are listed only by their name, which is the first column.
    """
    importances = np.array(table["importance"])
    if not len(importances):
        return []
    order = np.argsort(-importances, kind="stable")
    top_indices = order[:_MAX_TABLE_ROWS]
    remaining_indices = order[_MAX_TABLE_ROWS:]
    top_rows = {
        header: [values[index] for index in top_indices] for header, values in table.items()
    }
    if include_bars:
        max_importance = importances.max() or 1
        bar_widths = np.ceil(_MAX_BAR_WIDTH * importances[top_indices] / max_importance)
        top_rows[""] = ["#" * int(width) for width in bar_widths]
    lines = [_indent_text(format_text_table(top_rows, max_width=_MAX_CELL_WIDTH))]
    if len(remaining_indices):
        names = next(iter(table.values()))
        remaining_names = format_truncated_list([names[index] for index in remaining_indices])
        lines.append(_wrap_text(f"followed by {remaining_names}", _INDENT))
    return lines


def _format_dropped_columns(verdicts: Mapping[str, Record]) -> list[str]:
    """Format the dropped columns, grouped by reason, in descending order of loss increase."""
    if not verdicts:
        return []
    columns_by_reason = defaultdict(list)
    for name in sorted(verdicts, key=lambda name: -(verdicts[name]["cost"] or 0)):
        reason, annotation = _describe_verdict(verdicts[name])
        columns_by_reason[reason].append((name, annotation))
    lines = [f"Dropped {len(verdicts):,}"]
    for reason, columns in columns_by_reason.items():
        lines.extend(_format_reason_group(reason, columns))
    if any(verdict["cost"] is not None for verdict in verdicts.values()):
        lines.append(f"{_INDENT}[change in error when the column is removed ± standard error]")
    return lines


def _describe_verdict(verdict: Record) -> tuple[str, str]:
    """Return the reason under which a dropped column is listed, and the text after its name."""
    diagnostic = verdict["diagnostic"]
    if diagnostic.code == "carried":
        reason = "redundant with kept columns"
        predictors = ", ".join(diagnostic.values["carriers"])
        annotation = f" is explained by {predictors} (R² {diagnostic.values['r_squared']:.3f})"
    else:
        reason = format_note(diagnostic)
        annotation = ""
    if verdict["cost"] is not None:
        annotation += f" [{format_with_standard_error(verdict['cost'], verdict['cost_error'])}]"
    return reason, annotation


def _format_reason_group(reason: str, columns: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yield the lines for one `reason`, whose `columns` are pairs of a name and an annotation."""
    heading = f"{reason} ({len(columns):,}): "
    annotated_lines = [
        name + annotation for name, annotation in columns[:_MAX_ANNOTATED_COLUMNS] if annotation
    ]
    remaining_names = format_truncated_list([name for name, _ in columns[len(annotated_lines) :]])
    if not annotated_lines:
        yield _wrap_text(heading + remaining_names, _INDENT)
        return
    yield _wrap_text(heading, _INDENT)
    for line in annotated_lines:
        yield _wrap_text(line, 2 * _INDENT)
    if remaining_names:
        yield _wrap_text(f"also {remaining_names}", 2 * _INDENT)


def _build_error_table(record: Record) -> dict[str, list[Any]]:
    """Return a table with the size and the metrics of each evaluated model."""
    scores = list(record["errors"].values())
    targets = record["targets"]
    display_names = {
        "linear": "linear model",
        "constant": "constant predictor",
        "single column": f"{record['best_column']} alone",
    }
    table = {
        "": [display_names.get(name, name) for name in record["errors"]],
        "columns": [score["n_columns"] for score in scores],
        "parameters": [score["n_parameters"] for score in scores],
    }
    prefix = "class-weighted " if record["class_weighted"] else ""
    error_name = prefix + record["error_name"]
    if scores[0]["error_rate"] is not None:
        table[f"{prefix}error rate %"] = [100 * score["error_rate"] for score in scores]
        if scores[0]["auc"] is not None:
            table["AUC"] = [score["auc"] for score in scores]
            table["avg. precision"] = [score["average_precision"] for score in scores]
    for metric, label in {"rmse": "RMSE", "deviance": "deviance", "coverage": "coverage"}.items():
        if scores[0][metric] is not None and 0 < len(targets) <= _MAX_RMSE_TARGETS:
            for index, name in enumerate(record["outputs"]):
                table[f"{label} of {name}"] = [score[metric][index] for score in scores]
    if not targets:
        error_name = "relative output change"
    table[error_name] = [score["error"] for score in scores]
    table["std. error"] = [float(f"{score['standard_error']:.2g}") for score in scores]
    return table


def _format_notes(
    diagnostics: Sequence[Diagnostic], exclude: Sequence[Diagnostic] = ()
) -> list[str]:
    """Format the `diagnostics` that are not in `exclude` as a bulleted list with a heading."""
    items = [
        _wrap_text(f"- {format_note(diagnostic)}", _INDENT)
        for diagnostic in diagnostics
        if diagnostic not in exclude
    ]
    return ["Notes", *items] if items else []


def _wrap_text(text: str, indent: str = "") -> str:
    """Escape `text` and wrap it to the width of the terminal, with a hanging indent."""
    terminal_width = shutil.get_terminal_size(fallback=(_MAX_LINE_WIDTH, 0)).columns
    return textwrap.fill(
        escape_control_characters(text),
        width=max(_MIN_LINE_WIDTH, min(_MAX_LINE_WIDTH, terminal_width)),
        initial_indent=indent,
        subsequent_indent=indent + _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _indent_text(text: str) -> str:
    return textwrap.indent(text, _INDENT)


def _join_sections(*sections: Sequence[str]) -> str:
    """Join the lines of each non-empty section, with a blank line between sections."""
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
