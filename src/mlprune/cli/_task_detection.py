"""Inference of the task, regression or classification, from the target columns of a file."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlprune._utils import Diagnostic, Task, create_diagnostic, track_progress
from mlprune.data import Table
from mlprune.data.files import Files

_MAX_INTEGER_CLASSES = 30
_CLASS_COLUMN_PATTERN = re.compile("class|label|type|categor|species", re.IGNORECASE)

# These thresholds distinguish count data from class indices.
_MAX_REVERSAL_Z_SCORE = 3
_MIN_TAIL_LENGTH = 3
_MIN_MODE_TO_TAIL_RATIO = 10
_MIN_COUNT_TAIL_RATIO = 1.5


def resolve_task(
    files: Files, targets: Sequence[str], requested_task: Task
) -> tuple[Task, Diagnostic | None]:
    """Validate `targets`, and return the task and, if it was inferred, the reason for it."""
    for name in targets:
        kind = files.kinds[name]
        if kind == "date":
            raise ValueError(f"The target {name!r} holds dates, which cannot be predicted.")
        if kind == "numeric":
            continue
        if len(targets) > 1:
            raise ValueError(f"The target {name!r} holds text, so it must be the only target.")
        if requested_task == "regression":
            raise ValueError(
                f"The target {name!r} holds text, but --task regression requires numbers."
            )
    if requested_task != "auto":
        return requested_task, None
    task, code, details = _infer_task(files, targets)
    return task, create_diagnostic(code, task=task, targets=targets, **details)


def count_distinct_values(files: Files, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values in the numeric `columns`, and the frequency of each.

    Reading stops after the chunk in which there are more than `_MAX_INTEGER_CLASSES` values.
    """
    counter: Counter[float] = Counter()
    with track_progress(None, "Reading the target") as advance_progress:
        for chunk in files.select(columns).iter_chunks():
            cells = Table(chunk.table).to_numeric(range(len(columns))).ravel()
            chunk_values, chunk_counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
            counter.update(dict(zip(chunk_values, chunk_counts, strict=True)))
            advance_progress(len(chunk.table), chunk.estimated_row_count)
            if len(counter) > _MAX_INTEGER_CLASSES:
                break
    values = sorted(counter)
    frequencies = [counter[value] for value in values]
    return np.array(values), np.array(frequencies)


def has_count_targets(files: Files, targets: Sequence[str]) -> bool:
    """Return whether the numeric `targets` are integers from 0 or 1, with a longer right tail."""
    values, frequencies = count_distinct_values(files, targets)
    if len(values) < 3 or values[0] not in (0, 1) or (values % 1).any():
        return False
    mean = np.average(values, weights=frequencies)
    return bool(values[-1] - mean > _MIN_COUNT_TAIL_RATIO * (mean - values[0]))


def _infer_task(files: Files, targets: Sequence[str]) -> tuple[Task, str, dict[str, float]]:
    """Return the inferred task, the diagnostic code of the rule applied, and its other values."""
    if files.kinds[targets[0]] != "numeric":
        return "classification", "text_target", {}
    values, frequencies = count_distinct_values(files, targets)
    if not len(values):
        raise ValueError(f"No row has a value for the target {', '.join(map(repr, targets))}.")
    if len(targets) > 1:
        if values.tolist() == [0, 1]:
            return "classification", "multilabel_targets", {}
        return "regression", "numeric_targets", {}
    if len(values) == 2:
        return "classification", "binary_target", {}
    has_fractions = (values != np.floor(values)).any()
    if has_fractions or len(values) > _MAX_INTEGER_CLASSES:
        return "regression", "numeric_targets", {}

    value_range = {"minimum": values[0], "maximum": values[-1]}
    is_index_range = len(values) > 2 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    if not is_index_range:
        return "regression", "integer_target", value_range
    if _is_count_distribution(frequencies) and not _CLASS_COLUMN_PATTERN.search(targets[0]):
        return "regression", "count_target", value_range
    return "classification", "class_index_target", value_range


def _is_count_distribution(frequencies: np.ndarray) -> bool:
    """Return whether `frequencies` are unimodal, up to sampling noise, with a thin right tail."""
    # The variance of a difference of two Poisson counts is estimated by their sum.
    variances = frequencies[:-1] + frequencies[1:]
    z_scores = np.diff(frequencies) / np.sqrt(variances)
    mode_index = frequencies.argmax()
    increases_to_mode = (z_scores[:mode_index] > -_MAX_REVERSAL_Z_SCORE).all()
    decreases_from_mode = (z_scores[mode_index:] < _MAX_REVERSAL_Z_SCORE).all()
    has_long_tail = len(frequencies[mode_index + 1 :]) >= _MIN_TAIL_LENGTH
    has_thin_tail = _MIN_MODE_TO_TAIL_RATIO * frequencies[-1] <= frequencies[mode_index]
    return bool(increases_to_mode and decreases_from_mode and has_long_tail and has_thin_tail)
