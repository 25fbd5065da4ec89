"""Validation and conversion of targets and sample weights."""

import numpy as np
from numpy.typing import ArrayLike

from mlprune.data._arrays import (
    BadValueError,
    TableLike,
    as_frame,
    as_numpy,
    fill_masked_with_nan,
    is_frame,
    require_finite,
)
from mlprune.data._categories import to_level_name
from mlprune.data._chunks import is_dask_collection
from mlprune.data._table import Table

# Labels of these types become strings, because saved files and exports cannot represent them.
_UNSERIALIZABLE_LABEL_TYPES = ("Interval", "Period", "UUID", "bytes")


def compute_dask_targets(y: TableLike) -> TableLike:
    """Compute `y` if it is a Dask collection, for pairing with rows that are not one."""
    if not is_dask_collection(y):
        return y
    from mlprune.data._dask import check_row_order

    check_row_order(None, y)
    return y.compute()


def to_target_table(y: TableLike) -> tuple[Table, bool]:
    """Return `y` as a table, and whether it was one-dimensional."""
    y = as_frame(compute_dask_targets(y))
    if is_frame(y):
        return Table(y), False
    if hasattr(y, "to_frame"):
        frame = y.to_frame(y.name or 0) if hasattr(y, "iloc") else y.to_frame()
        return Table(frame), True
    array = fill_masked_with_nan(as_numpy(y))
    if array.ndim == 1:
        return Table(array[:, None]), True
    return Table(array), False


def compute_labelled_mask(y: TableLike) -> np.ndarray:
    """Return a boolean mask of the rows in which at least one target is not missing."""
    table, _ = to_target_table(y)
    is_labelled = np.zeros(table.row_count, bool)
    for column_index in range(table.column_count):
        values = table.get_column_values(column_index)
        if values.dtype.kind == "f":
            is_labelled |= ~np.isnan(values)
        else:
            codes, _ = table.factorize(column_index)
            is_labelled |= codes >= 0
    return is_labelled


def validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> np.ndarray | None:
    """Validate `sample_weight` and return it as a float64 vector, or None if it is None."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.ndim == 0:
        weights = np.full(row_count, weights)
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {row_count} rows.")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        row_index = int(is_valid.argmin())
        raise ValueError(
            "sample_weight must be finite and not negative, "
            f"got {weights[row_index]:g} at row index {row_index}."
        )
    if not weights.any():
        raise ValueError("sample_weight must contain at least one weight that is not zero.")
    return weights


def compute_cell_weights(targets: np.ndarray, row_weights: np.ndarray | None) -> np.ndarray | None:
    """Return a weight for each element of `targets`, or None if all would be equal.

    `row_weights` is normalized to a mean of 1, and a missing target has the weight 0.
    """
    is_present = ~np.isnan(targets)
    if row_weights is not None:
        return is_present * (row_weights[:, None] / row_weights.mean())
    if is_present.all():
        return None
    return is_present.astype(np.float64)


def find_classes(y: TableLike) -> np.ndarray:
    """Return the sorted unique labels of a single target column."""
    try:
        table, _ = to_target_table(y)
        labels, _ = factorize_labels(table)
        return np.unique(labels)
    except TypeError:
        raise ValueError("Unknown label type: the labels in y mix text and numbers.") from None


def factorize_labels(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique labels of the first column, in any order, and each row's label index."""
    # The first row is checked first, to avoid converting a whole column to Python objects.
    if table.get_column_values(0, slice(1)).dtype.kind != "O":
        values = table.get_column_values(0)
        if values.dtype.kind == "f":
            require_finite(values[:, None], ["y"])
        if values.dtype.kind != "O":
            labels = np.unique(values)
            return labels, np.searchsorted(labels, values)
    codes, unique_labels = table.factorize(0)
    if (codes < 0).any():
        raise BadValueError("a missing label (NaN)", int(codes.argmin()), "y")
    if type(unique_labels[0]).__name__ in _UNSERIALIZABLE_LABEL_TYPES:
        unique_labels = [to_level_name(label) for label in unique_labels]
    dtype = object if isinstance(unique_labels[0], str) else None
    return np.array(unique_labels, dtype), codes


def to_numeric_targets(table: Table) -> np.ndarray:
    """Convert regression targets to a float64 matrix.

    Infinity is always an error. NaN is allowed only if there are several targets.
    """
    targets = table.to_numeric(range(table.column_count)).astype(np.float64)
    if table.column_count == 1:
        require_finite(targets, table.column_names or ["y"])
    else:
        require_finite(np.where(np.isnan(targets), 0, targets), table.column_names)
    return targets
