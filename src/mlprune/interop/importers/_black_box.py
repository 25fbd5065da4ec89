"""Any model as a black box: a function from rows to checked targets or probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlprune._utils import Task, format_truncated_list
from mlprune.data import (
    NUMERIC,
    Table,
    TableLike,
    as_numpy,
    find_classes,
    get_column_names,
    take_rows,
    to_target_table,
)
from mlprune.interop.common import create_frozen_copy, is_instance_by_name

_PROBABILITY_TOLERANCE = 1e-3


class BlackBoxModel:
    """Queries `source`, whose task and classes are determined from its outputs for `rows`.

    Attributes
    ----------
    classes : the label of each probability, or None for a regression.
    is_task_inferred : whether the task was guessed from the values of the outputs.
    names : the names of the targets, if `source` returns a data frame.
    """

    def __init__(self, source: Any, rows: TableLike, y: Any, task: Task) -> None:
        self._is_module = is_instance_by_name(source, "torch.nn", "Module")
        has_probabilities = task != "regression" and hasattr(source, "predict_proba")
        self._predict = _find_predict_function(source, has_probabilities)
        self._shape: tuple[int, ...] | None = None
        self.names: tuple[str, ...] | None = None
        outputs = self._call(rows)
        self._shape = outputs.shape[1:]

        stated_classes: Any = getattr(source, "classes_", getattr(source, "classes", None))
        # CatBoost's regressors have an empty list of classes.
        has_classes = np.ndim(stated_classes) == 1 and len(stated_classes) > 1
        self._returns_labels = not has_probabilities and (
            outputs.dtype.kind not in "fiu" or (has_classes and task != "regression")
        )
        is_classifier = has_probabilities or self._returns_labels or task == "classification"
        self.is_task_inferred = task == "auto" and not is_classifier and not hasattr(source, "fit")
        if task == "auto" and not is_classifier:
            is_classifier = self._suggests_classes(outputs, y)
        if is_classifier and task == "regression":
            raise ValueError("task is 'regression', but the teacher returns labels, not numbers.")

        self.classes: np.ndarray | None = None
        if has_classes and is_classifier:
            self.classes = np.asarray(stated_classes)
        elif self._returns_labels or (is_classifier and outputs.ndim == 1 and _is_integer(outputs)):
            self._returns_labels = True
            self.classes = find_classes(outputs)
        elif is_classifier:
            class_count = max(2, outputs[0].size)
            labels = np.zeros(0) if y is None else find_classes(y)
            self.classes = labels if len(labels) == class_count else np.arange(class_count)

    def predict(self, rows: TableLike) -> np.ndarray:
        """Return the targets, or a probability for each of `classes`. `rows` may be modified."""
        outputs = self._call(rows)
        if self.classes is None:
            return outputs.astype(np.float64)
        if self._returns_labels:
            indicators = outputs.reshape(len(outputs), -1) == self.classes
            if not indicators.any(axis=1).all():
                label = outputs.ravel()[indicators.any(axis=1).argmin()]
                raise ValueError(
                    f"The teacher returned the label {label!r}, which is not among the classes "
                    f"{self.classes.tolist()}. Pass a teacher that returns probabilities."
                )
            return indicators.astype(np.float64)

        outputs = outputs.reshape(len(outputs), -1).astype(np.float64)
        if self._is_module and not _are_probabilities(outputs):
            outputs = _convert_logits(outputs)
        if not _are_probabilities(outputs):
            raise ValueError(
                "A classifier's probabilities must be between 0 and 1, and sum to 1 in each row, "
                f"but the teacher returned values from {outputs.min():g} to {outputs.max():g}. "
                "For logits or several labels, pass a function of them with task='regression'."
            )
        if outputs.shape[1] == 1:
            outputs = np.hstack([1 - outputs, outputs])
        if outputs.shape[1] != len(self.classes):
            raise ValueError(
                f"The teacher has {len(self.classes)} classes, but returned {outputs.shape[1]} "
                "probabilities for each row."
            )
        outputs = outputs.clip(0, 1)
        return outputs / outputs.sum(axis=1, keepdims=True)

    def _suggests_classes(self, outputs: np.ndarray, y: Any) -> bool:
        """Return whether numeric outputs are the probabilities or logits of the labels `y`."""
        outputs = outputs.reshape(len(outputs), -1)
        if y is None:
            return outputs.shape[1] > 1 and _are_probabilities(outputs)
        table, _ = to_target_table(y)
        if table.column_count > 1:
            return False
        if outputs.shape[1] > 1 or table.infer_column_kinds() != [NUMERIC]:
            return True
        is_binary = bool(np.isin(table.to_numeric([0]), (0, 1)).all())
        return is_binary and (self._is_module or _are_probabilities(outputs))

    def _call(self, rows: TableLike) -> np.ndarray:
        """Return the raw outputs for `rows`, or raise ValueError if they are unusable."""
        row_count = len(rows)
        try:
            result = self._predict(rows)
        except Exception as error:
            raise ValueError(
                f"The teacher raised {type(error).__name__} on a batch of {row_count:,} rows: "
                f"{error}. It must accept the columns of X, with cells exchanged between rows."
            ) from error
        self.names = get_column_names(result)
        try:
            outputs = np.asarray(as_numpy(result))
        except ValueError:  # The items of a list have different shapes.
            outputs = np.zeros(())
        is_consistent = self._shape in (None, outputs.shape[1:])
        if not (outputs.ndim in (1, 2) and len(outputs) == row_count and outputs.size):
            is_consistent = False
        if not is_consistent:
            raise ValueError(
                f"The teacher returned a {type(result).__name__} of shape {outputs.shape} for "
                f"{row_count:,} rows, but must return one value, or equally many, for each row."
            )
        if outputs.dtype.kind == "O" and not any(isinstance(item, str) for item in outputs.flat):
            outputs = outputs.astype(np.float64)
        if outputs.dtype.kind == "f" and not np.isfinite(outputs).all():
            is_invalid = ~np.isfinite(outputs.reshape(row_count, -1)).all(axis=1)
            table = Table(take_rows(rows, np.flatnonzero(is_invalid)[:1]))
            cells = [
                f"{table.get_column_label(index)}={table.get_column_values(index)[0]}"
                for index in range(table.column_count)
            ]
            raise ValueError(
                f"The teacher returned NaN or infinity for {is_invalid.sum():,} of {row_count:,} "
                f"rows, such as the one with {format_truncated_list(cells)}."
            )
        return outputs


def _find_predict_function(source: Any, has_probabilities: bool) -> Callable[[TableLike], Any]:
    if has_probabilities:
        return source.predict_proba
    if hasattr(source, "predict"):
        return source.predict
    if is_instance_by_name(source, "torch.nn", "Module"):
        return _wrap_module(source)
    if not callable(source):
        raise TypeError(
            "teacher must have a method predict or predict_proba, or be a function; got a "
            f"{type(source).__name__}."
        )
    return source


def _wrap_module(module: Any) -> Callable[[TableLike], Any]:
    """Return a function that runs a copy of a PyTorch module in evaluation mode."""
    import torch

    module = create_frozen_copy(module)
    parameter = next(module.parameters(), torch.zeros(0))

    def predict(rows: TableLike) -> Any:
        table = Table(rows)
        return module(parameter.new_tensor(table.to_numeric(range(table.column_count))))

    return predict


def _is_integer(outputs: np.ndarray) -> bool:
    return outputs.dtype.kind in "iu"


def _are_probabilities(outputs: np.ndarray) -> bool:
    is_normalized = outputs.shape[1] == 1 or np.allclose(
        outputs.sum(axis=1), 1, atol=_PROBABILITY_TOLERANCE
    )
    return bool(is_normalized and np.abs(outputs - 0.5).max() <= 0.5 + _PROBABILITY_TOLERANCE)


def _convert_logits(logits: np.ndarray) -> np.ndarray:
    from scipy.special import expit, softmax

    return expit(logits) if logits.shape[1] == 1 else softmax(logits, axis=1)
