"""`Files`, which reads a table from one or more files as typed chunks."""

import copy
import difflib
import os
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

try:
    import pandas as pd
    import pyarrow as pa
except ImportError as error:
    raise ImportError(f"Reading files needs {error.name}: pip install 'mlprune[cli]'") from error

from mlprune._utils import Diagnostic, create_diagnostic, format_messages, track_progress
from mlprune.data import (
    NUMBER,
    PARQUET_SUFFIXES,
    TEXT,
    BadValueError,
    Chunk,
    ColumnSchema,
    TableSchema,
    expand_paths,
    expand_user_paths,
    get_suffix,
    locate_cell_errors,
    normalize_text,
    parse_missing_markers,
)
from mlprune.data.files import _readers
from mlprune.data.files._column_names import match_name_spellings
from mlprune.data.files._column_types import TEXT_TYPE, ColumnConverter, ColumnType
from mlprune.data.files._delimited import DelimitedReader
from mlprune.data.files._missing_values import (
    MissingCellCounts,
    MissingCodeTracker,
    diagnose_missing_cells,
)
from mlprune.data.files._numbers import infer_decimal_mark
from mlprune.data.files._readers import FileReader, ReaderOptions

_READER_BY_SUFFIX: dict[str, type[FileReader]] = {
    ".npy": _readers.NpyReader,
    ".arff": _readers.ArffReader,
    **dict.fromkeys(PARQUET_SUFFIXES, _readers.ParquetReader),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), _readers.FeatherReader),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _readers.SpreadsheetReader),
}
_MAX_LAYOUT_DIAGNOSTICS = 5
_MAX_LISTED_COLUMN_COUNT = 20
_MAX_LISTED_MISMATCH_COUNT = 10
_DECIMAL_SAMPLE_CELL_COUNT = 5000
# pandas has no type of its own for a time of day.
_PANDAS_DTYPE_BY_ARROW_TYPE = {pa.time64("us"): pd.ArrowDtype(pa.time64("us"))}


class Files:
    """Read one table from one or more files, as a re-iterable of pandas data frames.

    Every frame has the same column types. The types and the missing-value codes are inferred from
    about the first 10 MB. A later cell that contradicts them raises an error that identifies it.

    Parameters
    ----------
    paths : path, glob or list of them
        Delimited text, Parquet files or directories, Feather, ARFF, ``.npy`` files or workbooks.
    sheet : str or int, optional
        The name of a sheet, or its number, starting at 1. The default is the first sheet.
    missing : sequence of numbers and strings, optional
        Missing-value markers in addition to the standard ones, such as ``?`` and ``NA``. By
        default, numeric codes are detected. Any sequence, even ``[]``, disables the detection.
    not_missing : sequence of str
        Strings such as ``NA`` to read as ordinary levels in text columns.
    text_columns : sequence of str
        Columns to keep as text. Names that are not in the file are ignored.
    expected : sequence of str, optional
        The columns that a model was fitted on, in order. They identify the header row and determine
        the spelling of its names. A file with no header and as many columns is given these names.
    header, delimiter, decimal, day_first : optional
        Override the settings that are otherwise detected from the file.
    encoding : str
        The encoding of text files.
    hundred : float
        The divisor of percentages. By default, ``5%`` is read as 0.05.
    schema : optional
        The stored formats of columns, which are then not inferred. :meth:`mlprune.Model.open`
        passes those of the training data.
    include_index : bool
        Whether to read a named pandas index in a Parquet or Feather file as a column.
    """

    def __init__(
        self,
        paths: Any,
        *,
        sheet: str | int | None = None,
        missing: Any = None,
        not_missing: Sequence[str] = (),
        text_columns: Sequence[str] = (),
        expected: Sequence[str] | None = None,
        header: bool | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        encoding: str = "utf-8",
        hundred: float = 100,
        schema: TableSchema | None = None,
        include_index: bool = False,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
        self.paths = expand_paths(paths)
        self.hundred = hundred
        self.not_missing = _as_string_list(not_missing)
        self.stored_schema = schema
        self._source_paths = paths
        # `reopen` keeps the options that were set, which are those that differ from the defaults.
        self._options = {
            "sheet": sheet,
            "missing": missing,
            "not_missing": self.not_missing,
            "text_columns": _as_string_list(text_columns),
            "expected": expected,
            "header": header,
            "delimiter": delimiter,
            "decimal": decimal,
            "day_first": day_first,
            "encoding": encoding,
            "hundred": None if hundred == 100 else hundred,
            "include_index": include_index,
        }
        codes, self._text_markers = parse_missing_markers(() if missing is None else missing)
        self._converter = ColumnConverter(
            missing_markers=self._text_markers,
            not_missing=self.not_missing,
            day_first=day_first,
            percent_divisor=hundred,
        )
        options = ReaderOptions(
            sheet=sheet,
            header=header,
            expected_columns=expected,
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
            numeric_missing_markers=self._converter.numeric_missing_markers.to_pylist(),
            include_index=include_index,
            directories=list(filter(os.path.isdir, expand_user_paths(paths))),
        )
        self._readers = [_create_reader(path, options) for path in self.paths]
        first_reader = self._readers[0]
        # A column index refers to the first file. These maps convert it to an index in each file.
        self._column_maps = [_map_columns(first_reader, reader) for reader in self._readers]
        self._column_names = match_name_spellings(first_reader.column_names, expected or ())
        self._all_columns = {name: index for index, name in enumerate(self._column_names)}
        self._selected_columns = self._all_columns

        # Selections are shallow copies, so they share these two mutable objects.
        self._code_tracker = MissingCodeTracker(codes, self._column_names)
        self._missing_counts: MissingCellCounts = {}

        is_text_column = self._match_text_columns(set(_as_string_list(text_columns)))
        head_arrays = self._read_head(is_text_column)
        self._column_types = self._infer_column_types(head_arrays, is_text_column)
        if missing is None:
            self._infer_missing_codes(head_arrays)

    @property
    def columns(self) -> list[str]:
        """The names of the selected columns."""
        return list(self._selected_columns)

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each selected column: ``numeric``, ``categorical`` or ``date``."""
        return {
            name: self._column_types[index].schema.kind
            for name, index in self._selected_columns.items()
        }

    @property
    def schema(self) -> TableSchema:
        """The formats of the selected columns, and the settings that a model stores."""
        return TableSchema(
            columns={
                name: self._column_types[index].schema
                for name, index in self._selected_columns.items()
            },
            missing_markers=tuple(self.missing),
            decimal=self._readers[0].decimal,
            file_column_count=len(self._column_names),
            percent_divisor=self.hundred,
        )

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The records of skipped rows, of inferred settings, and of missing cells read so far."""
        layout_diagnostics = [
            diagnostic for reader in self._readers for diagnostic in reader.diagnostics
        ]
        diagnostics = layout_diagnostics[:_MAX_LAYOUT_DIAGNOSTICS]
        omitted_count = len(layout_diagnostics) - len(diagnostics)
        if omitted_count:
            diagnostics.append(create_diagnostic("file_notes_omitted", note_count=omitted_count))
        diagnostics += self._diagnose_ambiguous_dates()
        for value, column_count in self._code_tracker.inferred_column_counts.items():
            diagnostics.append(
                create_diagnostic("missing_code_inferred", value=value, column_count=column_count)
            )
        diagnostics += diagnose_missing_cells(self._missing_counts)
        return diagnostics

    @property
    def notes(self) -> list[str]:
        """The messages of ``diagnostics``."""
        return list(format_messages(self.diagnostics))

    @property
    def missing(self) -> list[Any]:
        """The non-standard markers in effect, in a JSON-serializable form valid as ``missing``."""
        return [*(code.to_json() for code in self._code_tracker.codes), *self._text_markers]

    def resolve(self, name: str) -> str:
        """Return the selected column that matches `name`, exactly or else in another case."""
        if name in self._selected_columns:
            return name
        return self._resolve_name(name, self._group_names_by_key())

    def _group_names_by_key(self) -> dict[str, list[str]]:
        """Return the names of the selected columns, by their case-insensitive key."""
        names_by_key = defaultdict(list)
        for name in self._selected_columns:
            names_by_key[normalize_text(name)].append(name)
        return names_by_key

    def _resolve_name(self, name: str, names_by_key: dict[str, list[str]]) -> str:
        """Return the selected column that matches `name`, or raise an error with suggestions."""
        if name in self._selected_columns:
            return name
        matches = names_by_key.get(normalize_text(name), [])
        if len(matches) == 1:
            return matches[0]
        suggestions = matches or difflib.get_close_matches(name, self.columns, n=2)
        hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
        column_list = ", ".join(self.columns[:_MAX_LISTED_COLUMN_COUNT])
        if len(self._selected_columns) > _MAX_LISTED_COLUMN_COUNT:
            column_list += ", …"
        raise ValueError(
            f"{self.paths[0]} has no column {name!r}.{hint} Its columns are {column_list}."
        )

    def select(self, names: Sequence[str]) -> Files:
        """Return a view with only the columns `names`, in that order and with that spelling."""
        names_by_key = self._group_names_by_key()
        view = copy.copy(self)
        view._selected_columns = {
            name: self._selected_columns[self._resolve_name(name, names_by_key)] for name in names
        }
        return view

    def select_all(self) -> Files:
        """Return a view with every column of the files, regardless of the current selection."""
        view = copy.copy(self)
        view._selected_columns = self._all_columns
        return view

    def reopen(self, default_options: dict[str, Any]) -> Files:
        """Open the selected columns again, with `default_options` for the options not set."""
        options = {name: value for name, value in self._options.items() if value is not None}
        for name in ("not_missing", "text_columns"):
            options[name] = [*default_options.get(name, ()), *options.get(name, ())]
        files = Files(self._source_paths, **(default_options | options))
        if self._selected_columns is not self._all_columns:
            files._all_columns = self._selected_columns
            files._selected_columns = self._selected_columns
        files._missing_counts = self._missing_counts
        return files

    def read(self) -> pd.DataFrame:
        """Read all rows into one data frame."""
        frames = []
        with track_progress(None, "Reading") as advance_progress:
            for chunk in self.iter_chunks():
                frames.append(chunk.table)
                advance_progress(len(chunk.table), chunk.estimated_row_count)
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return (chunk.table for chunk in self.iter_chunks())

    def __repr__(self) -> str:
        ellipsis = ", …" if len(self.paths) > 1 else ""
        return f"Files({self.paths[0]!r}{ellipsis})"

    def iter_chunks(self, raw_columns: Sequence[str] = ()) -> Generator[Chunk]:
        """Yield each non-empty frame as a `Chunk`, with its file and its start row in that file.

        Each chunk also has the cells of `raw_columns`, selected or not, as they are in the file.
        """
        raw_indices = [self._all_columns[name] for name in raw_columns]
        # If no column is selected, one is still read to count the rows.
        column_indices = list(dict.fromkeys(self._selected_columns.values())) or [0]
        plain_numeric_indices = [
            index
            for index in column_indices
            if self._column_types[index].is_plain_numeric and index not in raw_indices
        ]
        read_indices = list(dict.fromkeys([*column_indices, *raw_indices]))
        column_labels = pd.Index(self.columns)
        code_values = [code.value for code in self._code_tracker.codes]
        missing_counts: MissingCellCounts = defaultdict(Counter)
        file_sizes = [os.path.getsize(path) for path in self.paths]
        total_bytes = sum(file_sizes)
        cumulative_bytes = 0
        previous_row_count = 0
        files = zip(self._readers, self._column_maps, file_sizes, strict=True)
        for reader, column_map, file_size in files:
            cumulative_bytes += file_size
            start_row = 0
            schemas = self._resolve_schemas(reader, column_map, column_indices)
            # The CSV parser applies the file's decimal mark, which a column's schema may override.
            batches = reader.iter_batches(
                [column_map[index] for index in read_indices],
                {
                    column_map[index]
                    for index in plain_numeric_indices
                    if schemas[index].decimal in (None, reader.decimal)
                },
            )
            for arrays, file_row_count in batches:
                array_by_index = dict(zip(read_indices, arrays, strict=True))
                with locate_cell_errors(start_row, reader.path):
                    frame = self._build_frame(
                        {index: array_by_index[index] for index in column_indices},
                        schemas,
                        column_labels,
                        reader,
                        missing_counts,
                    )
                if len(frame):
                    cumulative_row_count = previous_row_count + file_row_count
                    yield Chunk(
                        table=frame,
                        start_row=start_row,
                        file=reader.path,
                        estimated_row_count=cumulative_row_count * total_bytes / cumulative_bytes,
                        missing_codes=code_values,
                        raw_arrays=[array_by_index[index] for index in raw_indices],
                    )
                start_row += len(frame)
            previous_row_count += start_row
        # Only a complete pass updates the counts, and it replaces those of an earlier pass.
        self._missing_counts.update(missing_counts)

    def reject_informative_codes(self, target_names: Sequence[str]) -> None:
        """Discard each inferred code to which a target responds as to a real measurement.

        The test uses the first chunk.
        """
        if not self._code_tracker.inferred_column_counts:
            return
        unmasked_view = self.select_all()
        unmasked_view._code_tracker = MissingCodeTracker([], self._column_names)
        frame = next(iter(unmasked_view))
        target_indices = [self._selected_columns[self.resolve(name)] for name in target_names]
        target_columns = [self._column_names[index] for index in target_indices]
        targets = pd.get_dummies(frame[target_columns]).to_numpy(float)
        features = frame.drop(columns=target_columns).select_dtypes("floating").to_numpy(float)
        self._code_tracker.reject_informative_codes(features, targets)

    def _match_text_columns(self, text_columns: set[str]) -> list[bool]:
        """Return, for each column, whether `text_columns` names it in some spelling."""
        matched_names = match_name_spellings(self._column_names, list(text_columns))
        return [name in text_columns for name in matched_names]

    def _read_head(self, is_text_column: Sequence[bool]) -> list[pa.Array]:
        """Read the first rows of every column, from as many files as inference requires."""
        batches = []
        byte_count = 0
        for reader, column_map in zip(self._readers, self._column_maps, strict=True):
            text_indices = compress(column_map, is_text_column)
            plain_numeric_indices = set(reader.plain_numeric_candidates).difference(text_indices)
            arrays = reader.read_head(column_map, plain_numeric_indices)
            if arrays and len(arrays[0]):
                batches.append(arrays)
                byte_count += sum(array.nbytes for array in arrays)
            if byte_count > _readers.BATCH_BYTES / 3:
                break
        if not batches:
            raise ValueError(f"{self.paths[0]} has column names but no rows.")
        return [_concatenate_arrays(column_parts) for column_parts in zip(*batches, strict=True)]

    def _infer_column_types(
        self, head_arrays: Sequence[pa.Array], is_text_column: Sequence[bool]
    ) -> list[ColumnType]:
        """Infer the type of each column that is not declared as text or by a stored schema."""
        decimal = self._readers[0].decimal
        stored_schemas = self.stored_schema.columns if self.stored_schema else {}
        names = match_name_spellings(self._column_names, list(stored_schemas))
        column_types = []
        for name, array, is_text in zip(names, head_arrays, is_text_column, strict=True):
            if is_text:
                column_type = TEXT_TYPE
            elif name in stored_schemas:
                column_type = self._converter.resolve_type(array, decimal, stored_schemas[name])
            else:
                column_type = self._converter.infer_type(array, decimal)
            column_types.append(column_type)
        return column_types

    def _resolve_schemas(
        self, reader: FileReader, column_map: Sequence[int], column_indices: Sequence[int]
    ) -> dict[int, ColumnSchema]:
        """Return the schemas by which to read columns of one file, by column index.

        Their decimal marks do not apply if the file is known to follow another convention.
        """
        schemas = {index: self._column_types[index].schema for index in column_indices}
        if reader.decimal is None:
            return schemas
        if all(schema.decimal in (None, reader.decimal) for schema in schemas.values()):
            return schemas
        if reader.options.decimal and self.stored_schema is not None:
            return {index: replace(schema, decimal=None) for index, schema in schemas.items()}
        if not isinstance(reader, DelimitedReader):
            # In the text of a spreadsheet's numeric cell, a point is always a decimal mark.
            return {
                index: replace(schema, thousands_separator=None)
                for index, schema in schemas.items()
            }
        if self._shows_other_decimal_mark(reader, column_map):
            return {index: replace(schema, decimal=None) for index, schema in schemas.items()}
        return schemas

    def _shows_other_decimal_mark(self, reader: FileReader, column_map: Sequence[int]) -> bool:
        """Return whether a file's cells prove a decimal mark other than the reference file's.

        The reference is the training file if there is a stored schema, and otherwise the first.
        """
        reference_schema = self.stored_schema or self.select_all().schema
        if reader.decimal == reference_schema.decimal:
            return False
        row_count = 1 + _DECIMAL_SAMPLE_CELL_COUNT // len(column_map)
        cells = []
        for name, array in zip(self._column_names, reader.read_head(column_map, ()), strict=False):
            column_schema = reference_schema.columns.get(name)
            if column_schema is None or column_schema.decimal != reader.decimal:
                cells += array[:row_count].drop_null().to_pylist()
        return infer_decimal_mark(cells) == reader.decimal

    def _infer_missing_codes(self, head_arrays: Sequence[pa.Array]) -> None:
        """Infer the missing-value codes from the first rows of the numeric columns."""
        numeric_columns = {}
        for index, array in enumerate(head_arrays):
            schema = self._column_types[index].schema
            if schema.value_type == NUMBER:
                numbers = self._converter.to_numeric(array, schema.decimal or ".")
                numeric_columns[index] = numbers.to_numpy(zero_copy_only=False)
        self._code_tracker.infer_codes(numeric_columns)

    def _diagnose_ambiguous_dates(self) -> Iterator[Diagnostic]:
        """Yield a diagnostic for each column whose order of day and month was ambiguous."""
        for name, column_type in zip(self._column_names, self._column_types, strict=True):
            if column_type.has_ambiguous_dates:
                first_field = "day" if column_type.schema.day_first else "month"
                yield create_diagnostic(
                    "ambiguous_date_order", column=name, first_field=first_field
                )

    def _build_frame(
        self,
        raw_arrays: dict[int, pa.Array],
        schemas: dict[int, ColumnSchema],
        column_labels: pd.Index,
        reader: FileReader,
        missing_counts: MissingCellCounts,
    ) -> pd.DataFrame:
        """Convert a batch of raw columns, keyed by index, to a frame; update `missing_counts`."""
        if not self._selected_columns:
            return pd.DataFrame(index=range(len(raw_arrays[0])))
        converted_arrays = {
            index: self._convert_column(index, array, schemas[index], reader)
            for index, array in raw_arrays.items()
        }
        column_indices = self._selected_columns.values()
        arrays = []
        for index in column_indices:
            array = converted_arrays[index]
            arrays.append(array)
            if array.null_count:
                marker_counts = {}
                if schemas[index].value_type == TEXT:
                    marker_counts = self._converter.count_missing_markers(raw_arrays[index])
                unmarked_count = array.null_count - sum(marker_counts.values())
                column_counts = missing_counts[self._column_names[index]]
                column_counts.update({"": unmarked_count, **marker_counts})
        frame = _to_frame(pa.table(arrays, names=self.columns), column_labels)
        self._code_tracker.check_for_new_codes(frame, column_indices, reader.path)
        return frame

    def _convert_column(
        self, column_index: int, array: pa.Array, schema: ColumnSchema, reader: FileReader
    ) -> pa.Array:
        """Convert a raw column to `schema`, with null for missing values and codes."""
        name = self._column_names[column_index]
        try:
            array = self._converter.convert(array, name, schema, reader.decimal)
        except BadValueError:
            raise
        except ValueError as error:
            raise ValueError(f"Cannot read column {name!r} of {reader.path}: {error}.") from None
        if schema.value_type == NUMBER:
            return self._code_tracker.mask_codes(column_index, array)
        return array


def _as_string_list(strings: str | Sequence[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)


def _create_reader(path: str, options: ReaderOptions) -> FileReader:
    """Create the reader for the file's extension. An unknown extension means delimited text."""
    suffix = get_suffix(_readers.resolve_archive_member(path))
    reader_class = _READER_BY_SUFFIX.get(suffix, DelimitedReader)
    return reader_class(path, options)


def _map_columns(first_reader: FileReader, reader: FileReader) -> list[int]:
    """Return the index in `reader` of each column of `first_reader`."""
    matched_names = match_name_spellings(reader.column_names, first_reader.column_names)
    index_by_name = {name: index for index, name in enumerate(matched_names)}
    mismatched_names = sorted(set(first_reader.column_names) ^ set(index_by_name))
    if mismatched_names:
        raise ValueError(
            f"{reader.path} and {first_reader.path} must have the same columns, "
            f"but only one of them has {mismatched_names[:_MAX_LISTED_MISMATCH_COUNT]}."
        )
    return [index_by_name[name] for name in first_reader.column_names]


def _concatenate_arrays(arrays: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Array:
    """Concatenate plain or chunked Arrow arrays, as strings if their types differ."""
    if len({array.type for array in arrays}) > 1:
        arrays = [array.cast(pa.string()) for array in arrays]
    chunks = []
    for array in arrays:
        if isinstance(array, pa.ChunkedArray):
            chunks += array.chunks
        else:
            chunks.append(array)
    return pa.concat_arrays(chunks)


def _to_frame(table: pa.Table, column_labels: pd.Index) -> pd.DataFrame:
    """Convert an Arrow table to a pandas data frame."""
    if len(table) and set(table.schema.types) in ({pa.float32()}, {pa.float64()}):
        # For columns of one float type, this is several times faster than `to_pandas`.
        blocks = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in table.to_batches()]
        return pd.DataFrame(np.concatenate(blocks), columns=column_labels, copy=False)
    return table.to_pandas(use_threads=False, types_mapper=_PANDAS_DTYPE_BY_ARROW_TYPE.get)
