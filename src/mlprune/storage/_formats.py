"""The records that a saved file may hold, and their names in it.

Each `saved_name`, and each key of `fields`, is part of the file format and never changes.
"""

from mlprune._utils import Diagnostic, RecordFormat
from mlprune.analysis import Response, ResponseCurves
from mlprune.encoding import ENCODING_FORMATS
from mlprune.model import Model
from mlprune.network import Network
from mlprune.pruning import Evaluation, HeldOut, Path, PruneResult, Score, Step, Verdict
from mlprune.storage import _saved_text

RECORD_FORMATS = (
    *ENCODING_FORMATS,
    RecordFormat(
        saved_name="Network",
        constructor=Network,
        fields={
            "weights": "weights",
            "biases": "biases",
            "activations": "activations",
            "input_offset": "input_offset",
            "input_scale": "input_scale",
            "output_offset": "output_offset",
            "output_scale": "output_scale",
            "input_low": "input_low",
            "input_high": "input_high",
            "knot_positions": "knot_positions",
            "knot_values": "knot_values",
            "input_names": "input_names",
            "output_names": "output_names",
        },
    ),
    RecordFormat(
        saved_name="Model",
        constructor=Model,
        fields={
            "encoding": "encoding",
            "network": "network",
            "targets": "targets",
            "distributions": "distributions",
        },
    ),
    RecordFormat(
        saved_name="Diagnostic",
        constructor=Diagnostic,
        fields={
            "code": "code",
            "severity": "severity",
            "values": "values",
        },
        preprocess=_saved_text.validate_diagnostic,
    ),
    RecordFormat(
        saved_name="PruneResult",
        constructor=PruneResult,
        fields={
            "model": "model",
            "encoding": "encoding",
            "kept_inputs": "kept_inputs",
            "path": "path",
            "columns": "columns",
            "evaluation": "evaluation",
            "notes": "notes",
            "n_rows": "n_rows",
            "doubts": "doubts",
            "curves": "curves",
            "diagnostics": "diagnostics",
        },
        preprocess=_saved_text.migrate_prune_result,
    ),
    RecordFormat(
        saved_name="Path",
        constructor=Path,
        fields={
            "steps": "steps",
            "chosen": "chosen",
        },
    ),
    RecordFormat(
        saved_name="Step",
        constructor=Step,
        fields={
            "stage": "stage",
            "kept": "kept",
            "inputs": "inputs",
            "removed": "removed",
            "added": "added",
            "error": "error",
            "standard_error": "standard_error",
            "passed": "passed",
            "importances": "importances",
            "network": "network",
            "n_values": "n_values",
            "price": "price",
        },
    ),
    RecordFormat(
        saved_name="Verdict",
        constructor=Verdict,
        fields={
            "name": "name",
            "reason": "reason",
            "detail": "detail",
            "carriers": "carriers",
            "importance": "importance",
            "importance_before": "importance_before",
            "cost": "cost",
            "cost_error": "cost_error",
            "diagnostic": "diagnostic",
        },
        preprocess=_saved_text.migrate_verdict,
    ),
    RecordFormat(
        saved_name="Evaluation",
        constructor=Evaluation,
        fields={
            "scores": "scores",
            "n_rows": "n_rows",
            "rows": "rows",
            "split": "split",
            "best_column": "best_column",
            "against_model": "against_model",
            "warning": "warning",
            "held_out": "held_out",
            "is_class_weighted": "is_class_weighted",
            "fidelity": "fidelity",
            "diagnostics": "diagnostics",
        },
        preprocess=_saved_text.migrate_evaluation,
    ),
    RecordFormat(
        saved_name="Score",
        constructor=Score,
        fields={
            "error": "error",
            "standard_error": "standard_error",
            "n_columns": "n_columns",
            "n_parameters": "n_parameters",
            "rmse": "rmse",
            "error_rate": "error_rate",
            "auc": "auc",
            "average_precision": "average_precision",
            "deviance": "deviance",
            "coverage": "coverage",
        },
    ),
    RecordFormat(
        saved_name="HeldOut",
        constructor=HeldOut,
        fields={
            "actual": "actual",
            "predicted": "predicted",
            "labels": "labels",
            "confusion": "confusion",
            "calibration": "calibration",
            "times": "times",
            "errors": "errors",
        },
    ),
    RecordFormat(
        saved_name="Response",
        constructor=Response,
        fields={
            "name": "name",
            "grid": "grid",
            "effects": "effects",
            "shares": "shares",
            "strength": "strength",
        },
    ),
    RecordFormat(
        saved_name="ResponseCurves",
        constructor=ResponseCurves,
        fields={
            "curves": "curves",
            "surfaces": "surfaces",
            "output_names": "output_names",
            "output": "output",
            "n_rows": "n_rows",
        },
    ),
)
