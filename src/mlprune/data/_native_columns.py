"""Fast access to one column of an array, or of a pandas or Polars data frame.

Creating a pandas series takes longer than predicting a row, so these functions avoid it.
"""

from typing import Any

import numpy as np

from mlprune import _kernels
from mlprune.data._arrays import NUMERIC_DTYPE_KINDS, TableLike

# Up to this many rows, listing every cell is faster than factorizing the column.
_MAX_LISTED_ROW_COUNT = 32


def _get_storage(data: TableLike, library: str, column_index: int) -> Any:
    """Return a column as a NumPy array, a pandas extension array or a Polars series."""
    if library == "pandas":
        # The public equivalent is `data.iloc[:, column_index].array`, which is 50 times slower.
        return data._get_column_array(column_index)
    if library == "polars":
        return data.to_series(column_index)
    return data[:, column_index]


def get_number_array(data: TableLike, library: str, column_index: int) -> np.ndarray | None:
    """Return a column as an array of numbers, or None if its dtype needs a conversion."""
    values = _get_storage(data, library, column_index)
    if library == "polars":
        values = values.to_numpy()
    return (
        values if type(values) is np.ndarray and values.dtype.kind in NUMERIC_DTYPE_KINDS else None
    )


def list_cells(
    data: TableLike, library: str, column_index: int
) -> tuple[np.ndarray | None, list[Any]] | None:
    """Return each row's index into a list of cells, or -1 if it is missing, and that list.

    The indices are None if the list has every row. The result is None for a column that is neither
    short, nor of strings, objects or categories.
    """
    values = _get_storage(data, library, column_index)
    if isinstance(values, np.ndarray):
        is_short = len(values) <= _MAX_LISTED_ROW_COUNT and values.dtype.kind in NUMERIC_DTYPE_KINDS
        return (None, values.tolist()) if is_short or values.dtype.kind in "OU" else None
    if library == "polars":
        if len(values) <= _MAX_LISTED_ROW_COUNT:
            return None, values.to_list()
        dtype_name = type(values.dtype).__name__
        if dtype_name in ("Categorical", "Enum"):
            values = values.cast(str)
        elif dtype_name != "String":
            return None
    elif hasattr(values, "codes"):
        return values.codes, values.categories.tolist()
    elif getattr(values.dtype, "storage", None) == "pyarrow":
        values = values.__arrow_array__()
        if len(values) <= _MAX_LISTED_ROW_COUNT:
            return None, values.to_pylist()
    else:
        return None
    return _kernels.factorize_arrow_strings(values, len(values))
