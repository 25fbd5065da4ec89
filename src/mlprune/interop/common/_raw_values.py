"""Row sampling, and a model's raw inputs and decoded outputs as numeric matrices."""

from collections.abc import Iterator

import numpy as np

from mlprune import _kernels
from mlprune.data import Table, TableLike, is_stream, sample_rows, take_rows, take_spaced_rows
from mlprune.encoding import EncodedRows, Encoding
from mlprune.model import Model

_SAMPLING_SEED = 0
_UNKNOWN_LEVEL_INDEX = -1


def as_reiterable(model: Model, X: TableLike) -> TableLike:
    """Return `X` in a form that supports several passes. Paths are opened by `model`."""
    return list(X) if isinstance(X, Iterator) else model.opened(X)


def sample_table(model: Model, X: TableLike, max_row_count: int) -> Table:
    """Return a deterministic sample of at most `max_row_count` rows of `X`."""
    X = model.opened(X)
    if is_stream(X):
        X = sample_rows(X, None, max_row_count, _SAMPLING_SEED).X
    table = Table(X, len(model.encoding.column_names))
    if not table.row_count:
        raise ValueError("The data has no rows.")
    if table.row_count <= max_row_count:
        return table
    row_indices = take_spaced_rows(np.arange(table.row_count), max_row_count)
    return Table(take_rows(table.data, row_indices))


def extract_raw_values(encoding: Encoding, table: Table, encoded: EncodedRows) -> np.ndarray:
    """Return the used columns of `table` as a matrix, with each level replaced by its index.

    Missing values, unknown levels and columns that `encoding` does not read are NaN.
    """
    used_columns = encoding.used_columns.tolist()
    position_by_column = {column: position for position, column in enumerate(used_columns)}
    values = np.full((table.row_count, len(used_columns)), np.nan, order="F")

    rules = encoding.numeric_rules
    numeric_columns, first_rule_indices = np.unique(rules.column_indices, return_index=True)
    numbers = table.to_numeric(encoding.locate_columns(table)[numeric_columns].tolist())
    for missing_codes in rules.missing_codes:
        numbers = np.where(numbers == missing_codes[first_rule_indices], np.nan, numbers)
    numeric_positions = [position_by_column[column] for column in numeric_columns.tolist()]
    values[:, numeric_positions] = numbers

    for column, level_indices in encoded.level_indices.items():
        is_known = level_indices < len(encoding.levels[column])
        values[:, position_by_column[column]] = np.where(is_known, level_indices, np.nan)
    return values


def extract_export_inputs(encoding: Encoding, table: Table, encoded: EncodedRows) -> np.ndarray:
    """Return the matrix of `extract_raw_values`, with -1 for an unknown level, as exports take."""
    values = extract_raw_values(encoding, table, encoded)
    used_columns = encoding.used_columns.tolist()
    for column, level_indices in encoded.level_indices.items():
        is_unknown = level_indices == len(encoding.levels[column])
        values[is_unknown, used_columns.index(column)] = _UNKNOWN_LEVEL_INDEX
    return values


def predict_decoded_outputs(model: Model, inputs: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """Return the float64 outputs for encoded `inputs`, with any target transform inverted."""
    outputs = model.network.run_kernel(_kernels.predict, inputs, n_jobs)
    outputs = outputs.astype(np.float64, copy=False)
    return model.targets.decode(outputs) if model.targets.transforms else outputs
