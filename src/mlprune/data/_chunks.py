"""Chunks of rows, and row operations that work on any type of container."""

import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mlprune.data._arrays import BadValueError, TableLike, as_frame, as_numpy, is_frame
from mlprune.data._table import format_names

NO_ROWS_MESSAGE = "The data has no rows."


class Chunk(NamedTuple):
    """A chunk holds consecutive rows of a data source, and their targets if there are any.

    `start_row` is the index of the first row, relative to `file` if that is not None.
    `estimated_row_count` is the current estimate of the number of rows in all the chunks.
    `missing_codes` lists the numbers in the file that were read as NaN.
    `raw_arrays` holds the unconverted Arrow columns that were requested from `Files`.
    """

    table: TableLike
    y: TableLike = None
    start_row: int = 0
    file: str | None = None
    estimated_row_count: float | None = None
    missing_codes: Sequence[float] = ()
    raw_arrays: Sequence[TableLike] = ()


@contextmanager
def locate_cell_errors(
    start_row: int, file: str | None, missing_codes: Sequence[float] = ()
) -> Iterator[None]:
    """Re-raise a `BadValueError` from a chunk with its row index and file in the data source."""
    try:
        yield
    except BadValueError as error:
        description = error.description
        if description == "NaN":
            for code in missing_codes:
                description += f" or the missing-value code {code:g}"
        raise BadValueError(description, start_row + error.row_index, error.column, file) from None


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, fetching the next one on a background thread while the current one is in use.

    Use this only for file readers: a caller's iterator may reuse its buffer, or be bound to its
    thread.
    """
    item = next(items, None)
    executor = ThreadPoolExecutor(1)
    try:
        while item is not None:
            future = executor.submit(lambda: next(items, None))
            yield item
            item = future.result()
    finally:
        # An abandoned generator may be finalized on the worker thread, which cannot join itself.
        executor.shutdown(wait=False)


def is_dask_collection(data: object) -> bool:
    """Return whether `data` is a Dask collection, without importing Dask."""
    return "dask" in sys.modules and hasattr(type(data), "__dask_graph__")


def is_table(value: object) -> bool:
    """Return whether `value` is an array, a tensor or a frame with at least two dimensions."""
    return len(getattr(value, "shape", ())) >= 2


def is_labelled_chunk(value: object) -> bool:
    """Return whether `value` is an `(X, y)` pair."""
    return isinstance(value, tuple | list) and len(value) == 2 and is_table(value[0])


def as_pandas_or_array(values: TableLike) -> TableLike:
    """Convert Polars and Arrow objects to pandas, and others to an array of at most 2 dimensions.

    None and pandas objects are returned unchanged.
    """
    if values is None or hasattr(values, "iloc"):
        return values
    values = as_frame(values)
    if hasattr(values, "to_pandas"):
        return values.to_pandas()
    array = np.asanyarray(as_numpy(values))
    if array.ndim > 2:
        return array.reshape(len(array), math.prod(array.shape[1:]))
    return array


def take_rows(values: TableLike, row_indexer: Any) -> TableLike:
    """Select rows by position from a list, an array, or a pandas or Polars object.

    `row_indexer` is a slice, a boolean mask or an array of indices. Returns None if `values` is
    None.
    """
    if values is None:
        return None
    if hasattr(values, "__getitem__") and hasattr(values, "shape"):
        indexable: TableLike = getattr(values, "iloc", values)
        return indexable[row_indexer]
    return np.asarray(values)[row_indexer]


def split_target(
    table: TableLike, target_names: str | Sequence[str]
) -> tuple[TableLike, TableLike]:
    """Split a frame into its features and its targets. A single name gives a series of targets."""
    if not is_frame(table):
        raise ValueError(f"y names the column {target_names!r}, but the data has no column names.")
    name_list = [target_names] if isinstance(target_names, str) else list(target_names)
    column_labels = set(table.columns)
    for name in name_list:
        if name not in column_labels:
            column_list = format_names(list(table.columns))
            raise ValueError(f"The data has no column {name!r}; it has {column_list}.")
    features = table.drop(columns=name_list) if hasattr(table, "iloc") else table.drop(name_list)
    targets = table[target_names] if isinstance(target_names, str) else table[name_list]
    return features, targets


def concatenate_rows(parts: Sequence[TableLike]) -> TableLike:
    """Concatenate arrays or pandas objects by rows, giving each column a single type.

    Returns None if the parts are None.
    """
    if parts[0] is None:
        return None
    if not hasattr(parts[0], "iloc"):
        if any(isinstance(part, np.ma.MaskedArray) for part in parts):
            return np.ma.concatenate(parts)
        return np.concatenate(parts)
    import pandas as pd

    combined = pd.concat(parts, ignore_index=True)
    if combined.ndim == 1:
        return _unify_column_type(combined, parts)
    dtypes_by_column = zip(*(part.dtypes for part in parts), strict=True)
    for column_index, dtypes in enumerate(dtypes_by_column):
        if len(set(dtypes)) > 1:
            column_parts = [part.iloc[:, column_index] for part in parts]
            column = _unify_column_type(combined.iloc[:, column_index], column_parts)
            combined.isetitem(column_index, column)
    return combined


def _unify_column_type(column: Any, parts: Sequence[Any]) -> Any:
    """Give `column`, the concatenation of the pandas series `parts`, a single type.

    It is categorical if any part is. A mix of numeric parts and text parts is an error.
    """
    if any(part.dtype == "category" for part in parts):
        return column.astype("category")
    numeric_flags = {part.dtype.kind in "biuf" for part in parts if part.notna().any()}
    if len(numeric_flags) > 1:
        is_text = column.dropna().map(lambda value: isinstance(value, str))
        if is_text.any() and not is_text.all():
            raise ValueError(
                f"Column {column.name!r} holds numbers in some chunks and text in others. "
                "Use the same dtype in every chunk."
            )
    return column
