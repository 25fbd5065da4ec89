"""Migration of the records of format version 1 to the current classes."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlprune._utils import RecordFormat
from mlprune.data import CATEGORICAL, TableSchema
from mlprune.encoding import (
    CategoricalFeature,
    EncodedFeature,
    Encoding,
    MissingIndicator,
    NumericFeature,
    TargetCodec,
)
from mlprune.model import Model
from mlprune.network import Network
from mlprune.pruning import Evaluation, Path, PruneResult, Verdict
from mlprune.storage._saved_text import convert_notes

# Codes in the saved array `roles`. Any other code means a numeric value.
_MISSING_ROLE = 1
_LEVEL_ROLE = 2
# The saved arrays with one entry for each network input, and the kind of each one's dtype.
_INPUT_ARRAY_KINDS = {
    "column_indices": "i",
    "roles": "i",
    "fill": "f",
    "low": "f",
    "high": "f",
    "training_min": "f",
    "training_max": "f",
}


def _migrate_encoding(
    column_names: tuple[str, ...],
    has_column_names: bool,
    column_kinds: tuple[str, ...],
    levels: tuple[str, ...],
    missing_markers: tuple[Any, ...] = (),
    **arrays: np.ndarray,
) -> Encoding:
    """Convert parallel arrays, with one entry for each network input, to feature records."""
    for name, dtype_kind in _INPUT_ARRAY_KINDS.items():
        array = arrays[name]
        if array.dtype.kind != dtype_kind or array.shape != (len(levels),):
            raise ValueError(
                f"the encoding's array {name} has dtype {array.dtype} and shape {array.shape}, "
                f"for {len(levels)} inputs"
            )
    indicator_columns = set(arrays["column_indices"][arrays["roles"] == _MISSING_ROLE].tolist())
    features: list[EncodedFeature] = []
    levels_by_column: dict[int, tuple[str, ...]] = {}
    input_rows = zip(levels, *(arrays[name].tolist() for name in _INPUT_ARRAY_KINDS), strict=True)
    for level, column_index, role, fill, low, high, training_min, training_max in input_rows:
        if column_kinds[column_index] == CATEGORICAL:
            level_values = {level: 1.0} if role == _LEVEL_ROLE else {}
            unknown_fill = fill if level_values else 0.0
            if column_index in indicator_columns:
                fill = float(role == _MISSING_ROLE)
            features.append(
                CategoricalFeature(
                    column_index=column_index,
                    fill=fill,
                    unknown_fill=unknown_fill,
                    level_values=level_values,
                    training_min=training_min,
                    training_max=training_max,
                )
            )
            earlier_levels = levels_by_column.get(column_index, ())
            levels_by_column[column_index] = (*earlier_levels, *level_values)
        elif role == _MISSING_ROLE:
            features.append(MissingIndicator(column_index=column_index))
        else:
            features.append(
                NumericFeature(
                    column_index=column_index,
                    fill=fill,
                    low=low,
                    high=high,
                    training_min=training_min,
                    training_max=training_max,
                )
            )
    return Encoding(
        column_names=column_names,
        has_column_names=has_column_names,
        column_kinds=column_kinds,
        inputs=tuple(features),
        levels=levels_by_column,
        requires_observed_value=True,
        schema=TableSchema(missing_markers=missing_markers, percent_divisor=1),
    )


def _migrate_targets(
    names: tuple[str, ...] | None,
    is_1d: bool,
    classes: np.ndarray | None,
    is_multilabel: bool,
    **scaling: np.ndarray | None,
) -> TargetCodec:
    """Convert the saved targets. Their `scaling` is dropped, since the network holds it too."""
    return TargetCodec(names=names, is_1d=is_1d, classes=classes, is_multilabel=is_multilabel)


def _migrate_prune_result(
    network: Network,
    kept_inputs: np.ndarray,
    path: Path,
    columns: tuple[Verdict, ...],
    evaluation: Evaluation,
    task: str,
    notes: tuple[str, ...],
    classes: np.ndarray | None,
) -> PruneResult:
    """Convert a result, which had no encoding: the unpruned network's inputs become its columns."""
    unpruned_step = path[0]
    input_names = unpruned_step.network.input_names
    if input_names is None:
        encoding = Encoding.create_identity(len(columns)).select_inputs(unpruned_step.kept)
    else:
        encoding = Encoding.create_identity(unpruned_step.network.n_inputs, tuple(input_names))
    bare_model = Model.of(network, classes)
    if task == "regression":
        bare_model = bare_model.for_task("regression")
    model = Model(
        encoding=encoding.select_inputs(path[path.chosen].inputs),
        network=network,
        targets=replace(bare_model.targets, is_explicit=True),
    )
    return PruneResult(
        model=model,
        encoding=encoding,
        kept_inputs=kept_inputs,
        path=path,
        columns=columns,
        evaluation=evaluation,
        diagnostics=convert_notes(notes),
    )


MIGRATIONS = (
    RecordFormat(
        saved_name="Encoding",
        constructor=_migrate_encoding,
        fields={
            "names": "column_names",
            "named": "has_column_names",
            "kinds": "column_kinds",
            "columns": "column_indices",
            "roles": "roles",
            "levels": "levels",
            "fill": "fill",
            "low": "low",
            "high": "high",
            "smallest": "training_min",
            "largest": "training_max",
            "offset": "offset",
            "scale": "scale",
            "missing": "missing_markers",
        },
    ),
    RecordFormat(
        saved_name="Targets",
        constructor=_migrate_targets,
        fields={
            "names": "names",
            "flat": "is_1d",
            "offset": "offset",
            "scale": "scale",
            "classes": "classes",
            "multilabel": "is_multilabel",
        },
    ),
    RecordFormat(
        saved_name="PruneResult",
        constructor=_migrate_prune_result,
        fields={
            "network": "network",
            "kept_inputs": "kept_inputs",
            "path": "path",
            "columns": "columns",
            "evaluation": "evaluation",
            "task": "task",
            "notes": "notes",
            "classes": "classes",
        },
    ),
)


def migrate_estimator_state(saved_state: dict[str, Any]) -> dict[str, Any]:
    """Convert the fitted state of an estimator, whose records are already migrated."""
    state = dict(saved_state)
    targets = state.pop("targets")
    encoding = state.pop("encoding")
    schema = replace(encoding.schema, file_column_count=state.pop("file_width", None))
    encoding = replace(encoding, schema=schema)
    if "result" not in state:
        model = Model(encoding=encoding, network=state.pop("network"), targets=targets)
        return {"model": model, **state}

    result = state["result"]
    kept_encoding = encoding.select_inputs(result.path[result.path.chosen].inputs)
    model = Model(encoding=kept_encoding, network=result.network, targets=targets)
    result = replace(result, model=model, encoding=encoding, n_rows=state["n_rows"])
    return {"model": result.model_at(state["step"]), "result_": result, "step_": state["step"]}
