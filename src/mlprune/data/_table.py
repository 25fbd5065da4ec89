"""Uniform access to the columns of NumPy arrays and of pandas and Polars data frames."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from numbers import Number, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune._utils import MAX_COLUMNS, check_limit, format_truncated_list
from mlprune.data._arrays import (
    NUMERIC_DTYPE_KINDS,
    BadValueError,
    TableLike,
    as_2d_array,
    as_frame,
    convert_records,
    get_column_names,
    get_library_name,
    is_frame,
    is_records,
    to_skl2onnx_name,
)
from mlprune.data._categories import is_missing, merge_equivalent_levels, to_level_name
from mlprune.data._conversion import (
    DURATION_SCHEMA,
    NUMBER_SCHEMA,
    TEXT_SCHEMA,
    TIME_OF_DAY_SCHEMA,
    TIMESTAMP_SCHEMA,
    convert_numbers,
    convert_objects,
    has_text_format,
    infer_value_schema,
    to_seconds,
)
from mlprune.data._native_columns import get_number_array, list_cells
from mlprune.data._schema import TIMESTAMP, UTC, ColumnSchema, ExpectedSchemas

_SCHEMA_BY_DTYPE_KIND = {
    **dict.fromkeys(NUMERIC_DTYPE_KINDS, NUMBER_SCHEMA),
    "M": TIMESTAMP_SCHEMA,
    "m": DURATION_SCHEMA,
}
_NUMBER_TYPES = frozenset((float, int, bool, type(None)))
_NO_SCHEMAS = ExpectedSchemas(columns=())
_MAX_LISTED_NAME_COUNT = 20
_CATEGORICAL_TYPE_NAMES = ("Interval", "UUID", "bytes")
_KIND_SAMPLE_ROW_COUNT = 5000
# In an array, a column of numeric strings with more distinct values than this is numeric.
_MAX_NUMERIC_LEVEL_COUNT = 20
# Up to this size, NumPy checks bounds faster than a call of the kernel does.
_SMALL_TABLE_CELL_COUNT = 4096


class Table:
    """A table wraps an in-memory array, a pandas or Polars data frame, or records.

    `column_names` is None unless some column is named by a string. Multidimensional rows are
    flattened if they have `expected_column_count` elements.
    """

    def __init__(self, data: TableLike, expected_column_count: int | None = None) -> None:
        data = as_frame(data)
        self.data: TableLike
        self.column_names: tuple[str, ...] | None = None
        if is_frame(data):
            self.data = data
            self.column_names = get_column_names(data)
        elif is_records(data):
            self.data, self.column_names = convert_records(data)
        else:
            self.data = as_2d_array(data, expected_column_count)
        self.row_count, self.column_count = self.data.shape
        self._library = get_library_name(self.data)
        self._bound_columns: Sequence[int] = ()
        self._bound_schemas = _NO_SCHEMAS
        self._schema_by_column: dict[int, ColumnSchema | None] | None = None
        # The last result of `to_numeric` is cached, because `fit` requests the same columns twice
        # and the conversion may copy them.
        self._cached_columns: list[int] = []
        self._cached_matrix: np.ndarray = np.empty((self.row_count, 0), np.float32)
        self._cached_summary: tuple[np.ndarray, ...] | None = None
        self._is_cache_from_numeric_dtypes = True
        check_limit(self.column_count, MAX_COLUMNS, "columns")
        if self.column_names and len(set(self.column_names)) < len(self.column_names):
            name_counts = Counter(self.column_names)
            duplicate_names = sorted(name for name, count in name_counts.items() if count > 1)
            raise ValueError(
                f"Column names must be unique, but these repeat: {format_names(duplicate_names)}."
            )

    def get_column_label(self, column_index: int) -> int | str:
        """Return the name of a column, or its index if it has none, for use in messages."""
        return self.column_names[column_index] if self.column_names else int(column_index)

    def resolve_columns(self, columns: Any, parameter_name: str) -> list[int]:
        """Return the indices of `columns`: None, a name, an index, or an iterable of those.

        `parameter_name` identifies the source of `columns` in the error message.
        """
        if columns is None:
            return []
        if isinstance(columns, str | int | np.integer):
            columns = [columns]
        column_indices = []
        for column in columns:
            if isinstance(column, str) and column in self._index_by_name:
                column_indices.append(self._index_by_name[column])
            elif isinstance(column, int | np.integer) and 0 <= column < self.column_count:
                column_indices.append(int(column))
            else:
                raise ValueError(f"{parameter_name} names an unknown column: {column!r}.")
        return column_indices

    def to_column_mapping(self, values: Any) -> dict[Any, Any] | None:
        """Convert a mapping, or one value for each column, to a dict. Otherwise return None."""
        if hasattr(values, "items"):  # A pandas Series is not a Mapping.
            return dict(values.items())
        if np.shape(values) == (self.column_count,):
            return dict(enumerate(values))
        return None

    def resolve_feature_groups(self, feature_groups: Any) -> list[list[int]]:
        """Return the column indices of each group in `feature_groups`, a sequence or a mapping."""
        if feature_groups is None:
            return []
        if hasattr(feature_groups, "keys"):
            feature_groups = feature_groups.values()
        return [self.resolve_columns(group, "feature_groups") for group in feature_groups]

    def find_column_indices(self, required_names: Sequence[str]) -> list[int]:
        """Return the indices of the columns that a model requires.

        A name without an exact match may match one column name as sanitized by skl2onnx.
        """
        index_by_name = {name: index for index, name in enumerate(self.column_names or ())}
        if not all(name in index_by_name for name in required_names):
            sanitized_names = [to_skl2onnx_name(name) for name in index_by_name]
            name_counts = Counter(sanitized_names)
            for index, name in enumerate(sanitized_names):
                if name_counts[name] == 1:
                    index_by_name.setdefault(name, index)
            missing_names = [name for name in required_names if name not in index_by_name]
            if missing_names:
                raise ValueError(
                    f"The data lacks columns that the model needs: {format_names(missing_names)}."
                )
        return [index_by_name[name] for name in required_names]

    def name_columns_by_label(self, known_names: Sequence[str]) -> None:
        """Name the columns of a frame that has no string label, if all are among `known_names`.

        A model fitted on the labels "age", 2020 and 2021 may be given only the last two.
        """
        if self._library != "pandas" or self.column_names is not None:
            return
        labels = self.data.columns.tolist()
        names = tuple(map(str, labels))
        has_default_labels = labels == list(range(self.column_count))
        if not has_default_labels and set(known_names).issuperset(names):
            self.column_names = names

    def take_columns(self, column_indices: Sequence[int]) -> TableLike:
        """Return the selected columns in a container of the same type as `data`."""
        if self._library == "pandas":
            return self.data.take(column_indices, axis=1)
        return self.data[:, np.asarray(column_indices, int)]

    def get_column_values(self, column_index: int, row_slice: slice | None = None) -> np.ndarray:
        """Return a column, or `row_slice` of it, as an array with the column's native dtype."""
        column = self._get_native_column(column_index)
        if row_slice is not None:
            column = getattr(column, "iloc", column)[row_slice]
        return column if isinstance(column, np.ndarray) else column.to_numpy()

    def infer_column_kinds(self) -> list[str]:
        """Infer each column's kind from its dtype or, for strings and objects, from its values."""
        return [schema.kind for schema in self._inferred_schemas]

    def infer_column_schemas(self) -> list[ColumnSchema]:
        """Infer each column's value type, and the time zone and the range of its timestamps."""
        schemas = list(self._inferred_schemas)
        for column_index, schema in enumerate(schemas):
            if schema.value_type != TIMESTAMP:
                continue
            # An invalid cell is an error only if a model uses its column.
            with suppress(BadValueError):
                seconds = self._convert_column(column_index)
                seconds = seconds[~np.isnan(seconds)]
                if len(seconds):
                    timestamp_range = (float(seconds.min()), float(seconds.max()))
                    schemas[column_index] = replace(schema, timestamp_range=timestamp_range)
        return schemas

    def bind_schemas(self, column_indices: Sequence[int], schemas: ExpectedSchemas) -> None:
        """Make `to_numeric` convert the columns at `column_indices` to `schemas`, or raise."""
        is_temporal = schemas.has_temporal_columns or self._bound_schemas.has_temporal_columns
        self._bound_columns = column_indices
        self._bound_schemas = schemas
        self._schema_by_column = None
        if self._cached_columns and (is_temporal or not self._is_cache_from_numeric_dtypes):
            self._cached_columns = []
            self._cached_matrix = np.empty((self.row_count, 0), np.float32)
            self._cached_summary = None

    def factorize(self, column_index: int) -> tuple[np.ndarray, list[Any]]:
        """Encode a column as integer codes, and return them with the column's unique values.

        A code is an index into the unique values, or -1 for a missing value.
        """
        column = self._get_native_column(column_index)
        if self._library == "pandas":
            codes, unique_values = column.factorize()
        elif self._library == "polars":
            unique_values = column.drop_nulls().unique().sort()
            if unique_values.dtype.is_float():
                unique_values = unique_values.drop_nans()
            unique_codes = np.arange(len(unique_values))
            codes = column.replace_strict(unique_values, unique_codes, default=-1).to_numpy()
        elif column.dtype.kind in "biu":
            unique_values, codes = np.unique(column, return_inverse=True)
        else:
            cells = column.tolist() if column.dtype.kind in "OUS" else list(column)
            unique_values = [value for value in dict.fromkeys(cells) if not is_missing(value)]
            code_by_value = {value: code for code, value in enumerate(unique_values)}
            codes = np.fromiter(map(code_by_value.get, cells, repeat(-1)), int, len(cells))
        return codes, list(unique_values)

    def factorize_levels(
        self, column_index: int, is_numeric: bool = False, is_exact: bool = False
    ) -> tuple[np.ndarray, list[str]]:
        """Encode a column as indices into its sorted level names, and return both.

        A missing value has the index -1. If `is_numeric`, the values are parsed as numbers before
        they are named. Unless `is_exact`, spellings such as `true` and `TRUE` are one level.
        """
        codes, unique_values = self.factorize(column_index)
        if is_numeric:
            unique_values = self._convert_unique_values(column_index, codes, unique_values).tolist()
        value_names = np.array([to_level_name(value) for value in unique_values], object)
        spellings, spelling_by_code = np.unique(value_names, return_inverse=True)
        merged_spellings = spellings
        if not is_exact:
            merged_spellings = np.array(merge_equivalent_levels(spellings.tolist()), object)
        level_names, level_by_spelling = np.unique(merged_spellings, return_inverse=True)
        # The appended element maps the code -1 to itself.
        level_by_code = np.append(level_by_spelling[spelling_by_code], -1)
        return level_by_code[codes], level_names.tolist()

    def to_numeric(self, column_indices: Sequence[int]) -> np.ndarray:
        """Return the selected columns as a float matrix, with NaN for missing values.

        The result may share memory with the caller's array.
        """
        requested_columns = np.asarray(column_indices, int).tolist()
        if requested_columns != self._cached_columns:
            self._cached_matrix = self._convert_columns(requested_columns)
            self._cached_columns = requested_columns
            self._cached_summary = None
        return self._cached_matrix

    def get_numeric_columns(self, column_indices: Sequence[int]) -> list[np.ndarray]:
        """Return the columns of `to_numeric` as vectors, which keep any numeric dtype."""
        if isinstance(self.data, np.ndarray) and self.data.dtype.kind not in NUMERIC_DTYPE_KINDS:
            return list(self.to_numeric(column_indices).T)
        columns = []
        for column_index in column_indices:
            values = get_number_array(self.data, self._library, column_index)
            if values is None:
                values = self._convert_column(column_index).astype(np.float64, copy=False)
            elif self._expects_temporal_values(column_index):
                values = values.astype(np.float32 if values.dtype == np.float32 else np.float64)
                values = self._convert_numbers(column_index, values, NUMBER_SCHEMA)
            columns.append(values)
        return columns

    def list_cells(self, column_index: int) -> tuple[np.ndarray | None, list[Any]] | None:
        """Apply `list_cells` to a column, which is a faster `factorize` for common types."""
        return list_cells(self.data, self._library, column_index)

    def summarize_numeric(
        self, thread_count: int, dtype: DTypeLike = np.float64
    ) -> tuple[np.ndarray, ...] | None:
        """Compute column statistics of the last result of `to_numeric`.

        Returns the means, standard deviations, minima and maxima, or None if any value is not
        finite.
        """
        if self._cached_summary is None:
            with suppress(_kernels.NonFiniteError):
                self._cached_summary = _kernels.summarize_columns(
                    self._cached_matrix, thread_count, dtype
                )
        return self._cached_summary

    def is_within_bounds(
        self, lower_bounds: np.ndarray, upper_bounds: np.ndarray, thread_count: int
    ) -> bool:
        """Return whether the last result of `to_numeric` is strictly within per-column bounds."""
        matrix = self._cached_matrix
        if matrix.size <= _SMALL_TABLE_CELL_COUNT:
            return bool(((matrix > lower_bounds) & (matrix < upper_bounds)).all())
        summary = self.summarize_numeric(thread_count, matrix.dtype)
        if summary is None:
            return False
        _, _, minima, maxima = summary
        return bool(((minima > lower_bounds) & (maxima < upper_bounds)).all())

    def _get_native_column(self, column_index: int) -> Any:
        """Return a column as a series or a 1D array, depending on the type of `data`."""
        if self._library == "pandas":
            return self.data.iloc[:, column_index]
        return self.data[:, int(column_index)]

    def _get_bound_schema(self, column_index: int) -> ColumnSchema | None:
        """Return the schema to which a column is converted, if it has one."""
        if self._schema_by_column is None:
            pairs = zip(self._bound_columns, self._bound_schemas.columns, strict=True)
            self._schema_by_column = dict(pairs)
        return self._schema_by_column.get(column_index)

    def _expects_temporal_values(self, column_index: int) -> bool:
        if not self._bound_schemas.has_temporal_columns:
            return False
        schema = self._get_bound_schema(column_index)
        return schema is not None and schema.is_temporal

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.column_names or ())}

    @cached_property
    def _inferred_schemas(self) -> list[ColumnSchema]:
        """The schema of each column, from its dtype or else from its values."""
        if isinstance(self.data, np.ndarray):
            dtypes = [self.data.dtype] * self.column_count
        else:
            dtypes = list(self.data.dtypes)
        # Extracting a column is slow, so only one of each dtype is examined.
        declared_schemas = {
            dtype: self._get_declared_schema(self._get_native_column(column_index))
            for dtype, column_index in {dtype: index for index, dtype in enumerate(dtypes)}.items()
        }
        return [
            declared_schemas[dtype] or self._infer_schema_from_values(column_index)
            for column_index, dtype in enumerate(dtypes)
        ]

    @staticmethod
    def _get_declared_schema(column: Any) -> ColumnSchema | None:
        """Return the schema that the dtype of a native column implies, if any."""
        if isinstance(column.dtype, np.dtype):
            return _SCHEMA_BY_DTYPE_KIND.get(column.dtype.kind)
        from mlprune.data._frames import get_declared_schema

        return get_declared_schema(column)

    def _infer_schema_from_values(self, column_index: int) -> ColumnSchema:
        """Infer the schema of a string or object column from evenly spaced rows."""
        column_label = self.get_column_label(column_index)
        stride = 1 + self.row_count // _KIND_SAMPLE_ROW_COUNT
        sample = self.get_column_values(column_index, slice(None, None, stride))
        if sample.dtype.kind == "c":
            raise ValueError(f"Complex data not supported: column {column_label!r}.")
        values = [value for value in sample if not is_missing(value)]
        if not values and sample.dtype.kind == "O":
            # The rows of a sparse column may all lie between the sampled ones.
            values = [cell for cell in self.get_column_values(column_index) if not is_missing(cell)]
        if values and all(infer_value_schema(value).is_temporal for value in values):
            return _merge_temporal_schemas([infer_value_schema(value) for value in values])
        if not _is_all_hashable(values) and is_frame(self.data):
            raise ValueError(f"Column {column_label!r} holds lists, not one value per row.")
        if any(type(value).__name__ in _CATEGORICAL_TYPE_NAMES for value in values):
            return TEXT_SCHEMA
        if not _has_text(values) and not _has_text(self.get_column_values(column_index)):
            return NUMBER_SCHEMA
        # Strings in a frame were typed deliberately. An array has one dtype for all its columns,
        # so its strings may be numbers.
        if is_frame(self.data) and not any(isinstance(value, Number) for value in values):
            return TEXT_SCHEMA
        try:
            _, level_names = self.factorize_levels(column_index)
            unique_numbers = {float(name) for name in level_names}
        except ValueError:
            return TEXT_SCHEMA
        number_count = sum(isinstance(value, Real) for value in values)
        if 2 * number_count > len(values) or len(unique_numbers) > _MAX_NUMERIC_LEVEL_COUNT:
            return NUMBER_SCHEMA
        return TEXT_SCHEMA

    def _convert_columns(self, column_indices: list[int]) -> np.ndarray:
        """Convert columns to a float matrix, in one operation if their dtypes allow it."""
        if column_indices == list(range(self.column_count)):
            subset = self.data
        else:
            subset = self.take_columns(column_indices)
        array = subset if isinstance(subset, np.ndarray) else self._convert_frame(subset)
        if array is not None and _has_only_numbers(array):
            self._is_cache_from_numeric_dtypes = True
            dtype = np.float32 if array.dtype == np.float32 else np.float64
            matrix = np.require(array, dtype, "A")
            if self._bound_schemas.has_temporal_columns:
                return self._convert_temporal_numbers(matrix, column_indices)
            return matrix
        self._is_cache_from_numeric_dtypes = False
        matrix = np.empty((self.row_count, len(column_indices)), order="F")
        for output_index, column_index in enumerate(column_indices):
            matrix[:, output_index] = self._convert_column(column_index)
        return matrix

    def _convert_frame(self, frame: TableLike) -> np.ndarray | None:
        """Convert a frame whose dtypes are all equal or all numeric; return None for others."""
        is_polars = self._library == "polars"
        dtypes = set(frame.dtypes if is_polars else frame.dtypes.tolist())
        if len(dtypes) == 1 or len(set(map(str, dtypes))) == 1:
            return frame.to_numpy()
        if all(map(_is_numeric_numpy_dtype, dtypes)):
            return frame.to_numpy(np.float64)
        if is_polars and all(dtype.is_numeric() for dtype in dtypes):
            return np.column_stack([column.cast(float).to_numpy() for column in frame])
        return None

    def _convert_temporal_numbers(
        self, matrix: np.ndarray, column_indices: list[int]
    ) -> np.ndarray:
        """Convert columns of `matrix` that have a temporal schema, in a copy if any changes."""
        converted_matrix = matrix
        for matrix_index, column_index in enumerate(column_indices):
            if not self._expects_temporal_values(column_index):
                continue
            values = matrix[:, matrix_index]
            seconds = self._convert_numbers(column_index, values, NUMBER_SCHEMA)
            if seconds is not values:
                converted_matrix = converted_matrix.astype(
                    np.float64, copy=converted_matrix is matrix
                )
                converted_matrix[:, matrix_index] = seconds
        return converted_matrix

    def _convert_column(self, column_index: int) -> np.ndarray:
        """Convert one column to numbers. Dates, times and durations become seconds."""
        column = self._get_native_column(column_index)
        # NumPy has no time zones, and would hold each time of day as a Python object.
        declared_schema = self._get_declared_schema(column) if _is_temporal_dtype(column) else None
        if declared_schema is not None and declared_schema.time_zone is not None:
            from mlprune.data._frames import to_utc_array

            seconds = to_seconds(to_utc_array(column))
            return self._convert_numbers(column_index, seconds, declared_schema)
        if declared_schema is TIME_OF_DAY_SCHEMA:
            return self._convert_factorized(column_index, *self.factorize(column_index))

        values = column if isinstance(column, np.ndarray) else column.to_numpy()
        source = _SCHEMA_BY_DTYPE_KIND.get(values.dtype.kind)
        if source is not None:
            numbers = to_seconds(values) if source.is_temporal else values
            return self._convert_numbers(column_index, numbers, source)
        expected = self._get_bound_schema(column_index)
        first_value = next((value for value in values if not is_missing(value)), None)
        has_format = expected is not None and has_text_format(expected)
        if not has_format and not infer_value_schema(first_value).is_temporal:
            with suppress(TypeError, ValueError):
                return values.astype(np.float64)
        if not _is_all_hashable(values):
            return values.astype(np.float64)  # Raises NumPy's error, which names the invalid type.
        return self._convert_factorized(column_index, *Table(values[:, None]).factorize(0))

    def _convert_numbers(
        self, column_index: int, values: np.ndarray, source: ColumnSchema
    ) -> np.ndarray:
        """Convert the numbers of `source` cells to the column's bound schema, if it has one."""
        expected = self._get_bound_schema(column_index)
        if expected is None:
            return values
        column_label = self.get_column_label(column_index)
        is_array = isinstance(self.data, np.ndarray)
        return convert_numbers(values, source, expected, column_label, is_array)

    def _convert_factorized(
        self, column_index: int, codes: np.ndarray, unique_values: list[Any]
    ) -> np.ndarray:
        """Return the number of each row of a factorized column."""
        numbers = self._convert_unique_values(column_index, codes, unique_values)
        return np.append(numbers, np.nan)[codes]

    def _convert_unique_values(
        self, column_index: int, codes: np.ndarray, unique_values: list[Any]
    ) -> np.ndarray:
        """Convert the values of a factorized column to numbers, or raise `BadValueError`."""
        try:
            return convert_objects(
                unique_values,
                self._get_bound_schema(column_index),
                self.get_column_label(column_index),
                is_array=isinstance(self.data, np.ndarray),
                percent_divisor=self._bound_schemas.percent_divisor,
            )
        except BadValueError as error:
            row_index = int(np.argmax(codes == error.row_index))
            raise BadValueError(error.description, row_index, error.column) from None


def take_cells(table: Table, row_indices: np.ndarray) -> TableLike:
    """Return a table of the same type whose column `j` has the rows `row_indices[j]` of `table`."""
    data = table.data
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(np.take_along_axis(data, row_indices.T, axis=0))
    if get_library_name(data) == "polars":
        return type(data)([data[:, index].gather(rows) for index, rows in enumerate(row_indices)])
    columns = {
        index: data.iloc[rows, index].reset_index(drop=True)
        for index, rows in enumerate(row_indices)
    }
    return type(data)(columns).set_axis(data.columns, axis=1)


def format_names(names: Sequence[object]) -> str:
    """Format column names as a list for an error message, truncated if it is long."""
    return f"[{format_truncated_list([repr(name) for name in names], _MAX_LISTED_NAME_COUNT)}]"


def _merge_temporal_schemas(schemas: list[ColumnSchema]) -> ColumnSchema:
    """Return the schema of a column whose values have the temporal `schemas`."""
    first_schema = schemas[0]
    has_naive_values = TIMESTAMP_SCHEMA in schemas
    if has_naive_values and any(schema.time_zone for schema in schemas):
        # Only UTC admits timestamps both with and without a time zone.
        return ColumnSchema(value_type=TIMESTAMP, time_zone=UTC)
    return next((schema for schema in schemas if schema.has_local_time_zone), first_schema)


def _is_temporal_dtype(column: Any) -> bool:
    """Return whether a native column may have a temporal dtype that NumPy lacks."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return False
    return dtype.is_temporal() if hasattr(dtype, "is_temporal") else dtype.kind in "MO"


def _is_numeric_numpy_dtype(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_DTYPE_KINDS


def _has_only_numbers(array: np.ndarray) -> bool:
    """Return whether `array` has a numeric dtype, or holds only Python numbers and None."""
    if array.dtype.kind == "O":
        return _NUMBER_TYPES.issuperset(map(type, array.flat))
    return array.dtype.kind in NUMERIC_DTYPE_KINDS


def _has_text(values: Iterable[object]) -> bool:
    return any(isinstance(value, str | bytes) for value in values)


def _is_all_hashable(values: Iterable[object]) -> bool:
    return all(isinstance(value, Hashable) for value in values)
