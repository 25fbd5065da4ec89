"""Results as JSON, which `--json` prints and `result.json` contains."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import date
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from mlprune._utils import Diagnostic, Tabular
from mlprune.analysis import largest_gap
from mlprune.cli._console import format_note

if TYPE_CHECKING:
    from mlprune.analysis import LayerRank, Sensitivity
    from mlprune.data.files import Files
    from mlprune.estimators import PrunedMLP
    from mlprune.pruning import Step

type Record = dict[str, Any]

_VERDICT_FIELDS = ("reason", "detail", "carriers", "cost", "cost_error", "diagnostic")
_LAYER_RANK_FIELDS = ("rank", "redundant", "singular_values")


def serialize_record(record: Record) -> str:
    """Return `record` and the package version as strict JSON. Non-finite numbers become null."""
    document = _to_json_value({"version": version("mlprune"), **record})
    return json.dumps(document, indent=2, allow_nan=False)


def to_label_list(classes: np.ndarray) -> list[Any]:
    """Return class labels as a list, restoring the integers that the reader parsed as floats."""
    if classes.dtype.kind == "f" and (classes % 1 == 0).all():
        return [int(label) for label in classes]
    return classes.tolist()


def build_pruning_record(
    estimator: PrunedMLP, files: Files, targets: list[str], exclusions: Mapping[str, Diagnostic]
) -> Record:
    """Return the JSON record of a fitted pruned estimator.

    `exclusions` has the reason for each column of `files` that the estimator did not receive.
    """
    result = estimator.result_
    evaluation = result.evaluation
    column_kinds = {name: kind for name, kind in files.kinds.items() if name not in targets}
    kept_verdicts = [verdict for verdict in result.columns if verdict.kept]
    dropped_columns = {
        verdict.name: _select_attributes(verdict, _VERDICT_FIELDS)
        for verdict in result.columns
        if not verdict.kept
    }
    for name, diagnostic in exclusions.items():
        dropped_columns[name] = _build_exclusion_record(diagnostic)
    return {
        "task": result.task,
        "loss": result.model.targets.loss_name,
        "error_name": result.model.targets.error_name,
        "class_weighted": evaluation.is_class_weighted,
        "outputs": result.model.targets.output_names or targets,
        "targets": targets,
        "classes": to_label_list(estimator.classes_) if hasattr(estimator, "classes_") else None,
        "rows": estimator.n_rows_,
        "numeric": [name for name, kind in column_kinds.items() if kind == "numeric"],
        "categorical": [name for name, kind in column_kinds.items() if kind != "numeric"],
        "dates": [name for name, kind in column_kinds.items() if kind == "date"],
        "missing": files.missing,
        "kept": [verdict.name for verdict in kept_verdicts],
        "importance": {verdict.name: verdict.importance for verdict in kept_verdicts},
        "dropped": {
            name: dropped_columns[name] for name in column_kinds if name in dropped_columns
        },
        "before": _build_size_record(result.path[0]),
        "after": _build_size_record(result.path[result.path.chosen]),
        "split": evaluation.split,
        "evaluated_on": evaluation.rows,
        "evaluated_rows": evaluation.n_rows,
        "errors": {name: asdict(score) for name, score in evaluation.scores.items()},
        "best_column": evaluation.best_column,
        "path": to_row_records(result.path),
        "chosen_step": result.path.chosen,
    }


def build_sensitivity_record(
    sensitivity: Sensitivity, ranks: Sequence[LayerRank], analyses: Mapping[str, Tabular]
) -> Record:
    """Return the JSON record of `sensitivity`, the hidden layers' `ranks` and other `analyses`.

    Each measure is a matrix of shape `(n_outputs, n_inputs)`.
    """
    importances = sensitivity.importance(sensitivity.measures[0])
    inputs_above_gap = None
    if len(importances):
        gap_cut = largest_gap(importances)
        if gap_cut.found:
            inputs_above_gap = [sensitivity.input_names[index] for index in gap_cut.keep]
    record = {
        "task": sensitivity.task,
        "output": sensitivity.output,
        "rows": sensitivity.n_rows,
        "inputs": sensitivity.input_names,
        "outputs": sensitivity.output_names,
        "importance": dict(zip(sensitivity.input_names, importances, strict=True)),
        **_select_attributes(sensitivity, sensitivity.measures),
        "above_gap": inputs_above_gap,
    }
    if ranks:
        record["ranks"] = [_select_attributes(rank, _LAYER_RANK_FIELDS) for rank in ranks]
    for name, analysis in analyses.items():
        record[name] = to_row_records(analysis)
    return record


def build_diagnostics_record(diagnostics: Sequence[Diagnostic]) -> Record:
    """Return the entries `notes` and `diagnostics`, which correspond item by item."""
    return {
        "notes": [format_note(diagnostic) for diagnostic in diagnostics],
        "diagnostics": diagnostics,
    }


def _build_exclusion_record(diagnostic: Diagnostic) -> Record:
    """Return the fields of a verdict for a column that the estimator did not receive."""
    return {
        "reason": "not used",
        "detail": diagnostic.message,
        "carriers": (),
        "cost": None,
        "cost_error": None,
        "diagnostic": diagnostic,
    }


def _build_size_record(step: Step) -> Record:
    """Return the architecture, the parameter count and any feature cost of `step`."""
    record: Record = {
        "layer_sizes": step.network.layer_sizes,
        "activations": step.network.activations,
        "n_parameters": step.n_parameters,
    }
    if step.price is not None:
        record["price"] = step.price
    return record


def _select_attributes(instance: object, names: Sequence[str]) -> Record:
    return {name: getattr(instance, name) for name in names}


def to_row_records(result: Tabular) -> list[Record]:
    """Convert the column-oriented table of `result` to one record for each row."""
    table = result.to_dict()
    rows = zip(*table.values(), strict=True)
    return [dict(zip(table, row, strict=True)) for row in rows]


def _to_json_value(value: Any) -> Any:
    """Convert `value` recursively to types that strict JSON can represent."""
    if isinstance(value, Diagnostic):
        value = asdict(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
