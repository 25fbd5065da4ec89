"""Detection and conversion of in-memory containers, and the error that identifies a bad cell."""

import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np

# An array, a tensor or a data frame; or files, chunks, a PyTorch dataset or a Dask collection.
type TableLike = Any

NUMERIC_DTYPE_KINDS = "fiub"
_FLOAT_DTYPES = frozenset((np.dtype(np.float32), np.dtype(np.float64)))
_FINITE_CHECK_CELL_COUNT = 2**20  # Bounds the size of the temporary mask in `require_finite`.


class BadValueError(ValueError):
    """A cell holds an invalid value.

    `description` is a noun phrase for the value, such as "NaN". `row_index` starts at 0, and is
    relative to `file` if that is not None.
    """

    def __init__(
        self, description: str, row_index: int, column: int | str, file: str | None = None
    ) -> None:
        super().__init__(description, row_index, column, file)
        self.description = description
        self.row_index = row_index
        self.column = column
        self.file = file

    def __str__(self) -> str:
        if self.file is None:
            return (
                f"The data has {self.description} at row index {self.row_index}, "
                f"column {self.column!r}."
            )
        return (
            f"{self.file} has {self.description} in data row {self.row_index + 1}, "
            f"column {self.column!r}."
        )


def is_frame(table: object) -> bool:
    """Return whether `table` is a pandas or Polars data frame, without importing either library."""
    if type(table) is np.ndarray:
        return False
    for library in ("pandas", "polars"):
        if isinstance(table, getattr(sys.modules.get(library), "DataFrame", ())):
            return True
    return False


def get_library_name(value: object) -> str:
    """Return the top-level package that defines the type of `value`, such as "pandas"."""
    return type(value).__module__.partition(".")[0]


def as_frame(table: TableLike) -> TableLike:
    """Convert an Arrow table or a lazy Polars frame to a data frame; return others unchanged."""
    type_name = type(table).__name__
    if type_name in ("Table", "RecordBatch") and get_library_name(table) == "pyarrow":
        return table.to_pandas()
    if type_name == "LazyFrame" and get_library_name(table) == "polars":
        return table.collect()
    return table


def get_column_names(table: TableLike) -> tuple[str, ...] | None:
    """Return the column labels of a data frame as strings if any is one, and otherwise None."""
    if not is_frame(table):
        return None
    labels = tuple(table.columns.tolist() if hasattr(table, "iloc") else table.columns)
    if {str}.issuperset(map(type, labels)):
        return labels
    return tuple(map(str, labels)) if any(isinstance(label, str) for label in labels) else None


def is_records(rows: object) -> bool:
    """Return whether `rows` is a dict that holds one row, or a list of such dicts."""
    first_row = rows[0] if type(rows) is list and rows else rows
    # One of SciPy's sparse formats is a dict.
    return not hasattr(rows, "shape") and isinstance(first_row, Mapping)


def convert_records(rows: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert records, which must all have the same keys, to an object array and column names."""
    records = rows if type(rows) is list else [rows]
    keys = records[0].keys()
    cells: list[Any] = []
    for row_index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise TypeError(f"Row {row_index} is a {type(record).__name__}, but row 0 is a dict.")
        if record.keys() != keys:
            raise ValueError(
                f"Only one of rows 0 and {row_index} has the key {(keys ^ record.keys()).pop()!r}. "
                "Use None for a missing value."
            )
        cells += map(record.__getitem__, keys)
    if any(map(_is_collection_type, set(map(type, cells)))):
        raise ValueError(
            "A dict is one row, so each of its values must be one cell. For a dict of columns, "
            "pass pandas.DataFrame(X)."
        )
    array = np.fromiter(cells, object, len(cells)).reshape(len(records), len(keys))
    return array, tuple(map(str, keys))


@cache
def _is_collection_type(cell_type: type) -> bool:
    return issubclass(cell_type, Collection) and not issubclass(cell_type, str | bytes)


def to_skl2onnx_name(name: str) -> str:
    """Sanitize a column name in the way that skl2onnx does."""
    return re.sub(r"^(?=\d)|[^\w+]", "_", name)


def as_numpy(values: Any) -> Any:
    """Convert a PyTorch tensor to an array, reject sparse input, and return others unchanged."""
    if hasattr(values, "toarray"):
        raise TypeError(
            f"Sparse input is not supported, got {type(values).__name__}: pass X.toarray()."
        )
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    if "bfloat16" in str(tensor.dtype):
        tensor = tensor.float()  # NumPy has no bfloat16.
    return tensor.numpy()


def fill_masked_with_nan(values: Any) -> np.ndarray:
    """Return `values` as a plain array, with NaN in place of any masked elements."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    dtype = float if values.dtype.kind in "biuf" else object
    return np.ma.filled(values.astype(dtype), np.nan)


def as_2d_array(rows: TableLike, expected_column_count: int | None = None) -> np.ndarray:
    """Convert rows that are not a data frame to a 2D array of any dtype except complex.

    Multidimensional rows, such as images, are flattened if they have `expected_column_count`
    elements.
    """
    rows = as_numpy(rows)
    array = fill_masked_with_nan(rows)
    if array.dtype.kind in "US" and not isinstance(rows, np.ndarray):
        # A string dtype would turn the numbers of a mixed list into text.
        array = np.array(rows, dtype=object)
    if array.ndim > 2 and math.prod(array.shape[1:]) == expected_column_count:
        array = array.reshape(len(array), expected_column_count)
    if array.ndim != 2:
        raise ValueError(
            f"Expected a 2D array of rows by columns, got shape {array.shape}. Reshape your data "
            "with X.reshape(-1, 1) for one column or X.reshape(1, -1) for one row."
        )
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: expected real numbers, got {array.dtype}.")
    return array


def is_float_matrix(table: TableLike) -> bool:
    """Return whether `table` is a plain 2D float32 or float64 array."""
    return type(table) is np.ndarray and table.dtype in _FLOAT_DTYPES and table.ndim == 2


def raise_non_finite_error(matrix: np.ndarray, column_names: Sequence[str] | None) -> NoReturn:
    """Raise an error that identifies the cause of a non-finite value that a kernel reported."""
    require_finite(matrix, column_names)
    raise ValueError("The data overflows once it is scaled for the network.") from None


def require_finite(
    matrix: np.ndarray,
    column_labels: Sequence[int | str] | None = None,
    row_indices: np.ndarray | None = None,
) -> None:
    """Raise `BadValueError` for the first NaN or infinity in `matrix`.

    If `matrix` is a subset of a table, `column_labels` and `row_indices` locate it in that table.
    """
    block_row_count = max(1, _FINITE_CHECK_CELL_COUNT // max(1, matrix.shape[1]))
    for start_row in range(0, len(matrix), block_row_count):
        is_finite = np.isfinite(matrix[start_row : start_row + block_row_count])
        if is_finite.all():
            continue
        row_offset, column_index = np.argwhere(~is_finite)[0].tolist()
        row_index = start_row + row_offset
        description = "NaN" if np.isnan(matrix[row_index, column_index]) else "infinity"
        if row_indices is not None:
            row_index = int(row_indices[row_index])
        column_label = column_labels[column_index] if column_labels else column_index
        raise BadValueError(description, row_index, column_label) from None
