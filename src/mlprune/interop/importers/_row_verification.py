"""Compare an imported model with its source on a sample of the user's rows."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mlprune.data import (
    Table,
    TableLike,
    is_frame,
    is_path_or_paths,
    is_stream,
    read_chunks,
    take_rows,
    take_spaced_rows,
)
from mlprune.interop.importers._refusals import format_refusal
from mlprune.interop.importers._verification import Mismatch, SourcePredictor, find_mismatch
from mlprune.model import Model

_MAX_SAMPLE_ROW_COUNT = 1000
# If either model rejects the sample, this many of its rows are compared one at a time.
_MAX_SINGLE_ROW_COUNT = 16


class RowSelection(NamedTuple):
    """In-memory `rows`, and the indices of those that can be compared."""

    rows: TableLike
    row_indices: np.ndarray


def read_leading_rows(model: Model, X: TableLike) -> RowSelection | None:
    """Return in-memory rows whole, and otherwise the first chunk of `X`.

    Returns None if reading could consume `X` or start a computation, and if `X` is invalid, which
    the caller reports when it reads the rows.
    """
    try:
        if is_path_or_paths(X) or hasattr(X, "paths"):
            return _restore_column_types(model, next(read_chunks(model.opened(X))).table)
        if isinstance(X, np.memmap) or not is_stream(X):
            table = Table(X, len(model.encoding.column_names))
            return RowSelection(rows=table.data, row_indices=np.arange(table.row_count))
        return read_leading_rows(model, X[0]) if isinstance(X, Sequence) else None
    except ValueError, TypeError, OSError:
        return None


def _restore_column_types(model: Model, rows: TableLike) -> RowSelection:
    """Convert the rows of a file to the types that the source was fitted with.

    A file does not say whether missing text was None or NaN, so such rows are left out.
    """
    if not is_frame(rows):
        return RowSelection(rows=rows, row_indices=np.arange(len(rows)))
    encoding = model.encoding
    text_columns = set(encoding.text_columns)
    table = Table(rows)
    table_indices = encoding.locate_columns(table)
    is_complete = np.ones(table.row_count, bool)
    rows = rows.copy()
    for column_index in encoding.required_columns:
        table_index = int(table_indices[column_index])
        column = rows.iloc[:, table_index]
        if column_index in text_columns:
            is_complete &= column.notna().to_numpy()
        elif column.dtype.kind == "O":
            rows.isetitem(table_index, table.to_numeric([table_index])[:, 0])
    return RowSelection(rows=rows, row_indices=np.flatnonzero(is_complete))


def verify_rows(model: Model, selection: RowSelection, predictor: SourcePredictor) -> None:
    """Raise ValueError if `model` differs from its source on a sampled row that both accept."""
    row_indices = take_spaced_rows(selection.row_indices, _MAX_SAMPLE_ROW_COUNT)
    mismatch = None
    # The source is user code, and may raise anything for a row that it rejects.
    try:
        mismatch = _compare_rows(model, selection.rows, row_indices, predictor)
    except Exception:
        for row_index in take_spaced_rows(row_indices, _MAX_SINGLE_ROW_COUNT):
            with suppress(Exception):
                mismatch = _compare_rows(model, selection.rows, np.array([row_index]), predictor)
            if mismatch is not None:
                break
    if mismatch is not None:
        raise ValueError(
            format_refusal(
                f"for row index {mismatch.row_index} of X, its output "
                f"{mismatch.output_index} is {mismatch.expected:.8g}, but the imported model's is "
                f"{mismatch.actual:.8g}. Import the steps after the preprocessing, and pass them "
                "the transformed data."
            )
        )


def _compare_rows(
    model: Model, table: TableLike, row_indices: np.ndarray, predictor: SourcePredictor
) -> Mismatch | None:
    """Return the first mismatch among the rows at `row_indices`, with its index in `table`."""
    with warnings.catch_warnings(action="ignore"):
        # Each side gets its own copy, because a step with copy=False modifies its input.
        source_outputs = predictor.predict(take_rows(table, row_indices))
        rows = take_rows(table, row_indices)
        mismatch = find_mismatch(model, rows, source_outputs, predictor.precision)
    if mismatch is None:
        return None
    return mismatch._replace(row_index=int(row_indices[mismatch.row_index]))
