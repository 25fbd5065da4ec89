"""The file reader interface, and the readers of all formats except delimited text.

A reader yields raw Arrow columns. `Files` infers their types and converts them.
"""

import csv
import io
import os
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pyarrow as pa

from mlprune._utils import MAX_COLUMNS, Diagnostic, check_limit, create_diagnostic
from mlprune.data import get_suffix, iter_row_blocks, open_npy_table, parse_hive_partition
from mlprune.data.files._column_names import (
    deduplicate_names,
    generate_default_names,
    match_name_spellings,
)
from mlprune.data.files._layout import detect_layout, is_totals_row
from mlprune.data.files._repeated_headers import remove_repeated_headers

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

BATCH_BYTES = 24 * 2**20
HEAD_ROW_COUNT = 200  # Rows from which the layout is detected.

_BYTES_PER_CELL = 8
_MIN_BATCH_ROW_COUNT = 16
_MAX_BATCH_ROW_COUNT = 2**20
_MIN_EFFICIENT_ROW_COUNT = 16384  # In shorter batches, the per-column overhead is significant.
_PARQUET_BUFFER_BYTES = 2**16
_MAX_SINGLE_THREAD_COLUMN_COUNT = 32
_MAX_LISTED_MEMBER_COUNT = 5

_ARROW_FILE_SIGNATURE = b"ARROW1"
_ARFF_DATA_PATTERN = r"(?im)^\s*@data\b"
# Captures an attribute's name and the first character of its type, which is "{" if it is nominal.
_ARFF_ATTRIBUTE_PATTERN = r"""(?im)^\s*@attribute\s+('.+?'|".+?"|[^\s{]+)\s*(\S)"""

# The columns of a batch of rows, and the estimated number of rows in the whole file.
type ColumnBatch = tuple[list[pa.Array], float]


@dataclass(frozen=True)
class ReaderOptions:
    """These options pass the arguments of `Files` to each reader.

    `directories` lists the paths that were directories, which are the roots of Hive partitions.
    """

    sheet: str | int | None
    header: bool | None
    expected_columns: Sequence[str] | None
    delimiter: str | None
    decimal: str | None
    encoding: str
    numeric_missing_markers: Sequence[str]
    include_index: bool
    directories: Sequence[str]


class FileReader:
    """Read one file as batches of raw columns.

    `decimal` is the file's decimal mark, if known. `plain_numeric_candidates` holds the indices of
    the columns whose first cell is an unformatted number.
    """

    column_names: list[str]
    plain_numeric_candidates: Collection[int] = ()

    def __init__(self, path: str, options: ReaderOptions) -> None:
        self.path = path
        self.options = options
        self.decimal = options.decimal
        self.diagnostics: list[Diagnostic] = []

    def iter_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        """Yield the selected columns in batches of tens of megabytes.

        The reader may parse the columns at `plain_numeric_indices` as floats.
        """
        raise NotImplementedError

    def read_head(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> list[pa.Array]:
        """Return the columns of the first batch, or an empty list if there is no batch."""
        first_batch = next(self.iter_batches(column_indices, plain_numeric_indices), None)
        if first_batch is None:
            return []
        arrays, _ = first_batch
        return arrays

    def record_skipped_rows(self, code: str) -> None:
        """Record the diagnostic `code` for this file, once however many passes read it."""
        diagnostic = create_diagnostic(code, path=self.path)
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)


@contextmanager
def open_binary_file(path: str) -> Iterator[pa.NativeFile]:
    """Open a file, or the only member of a ZIP archive, for binary reading."""
    if get_suffix(path) != ".zip":
        with pa.OSFile(os.fsencode(path)) as file:
            yield file
        return
    try:
        with ZipFile(path) as archive, archive.open(resolve_archive_member(path)) as member:
            yield pa.PythonFile(member, "r")
    except (BadZipFile, RuntimeError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a ZIP archive: {error}") from None


def resolve_archive_member(path: str) -> str:
    """Return the name of the only member of a ZIP archive, or `path` for any other file."""
    if get_suffix(path) != ".zip" or not is_zipfile(path):
        return path
    with ZipFile(path) as archive:
        member_names = [
            name
            for name in archive.namelist()
            if not name.endswith("/") and "__MACOSX/" not in name
        ]
    if len(member_names) != 1:
        raise ValueError(
            f"{path} must contain one file, but it contains {len(member_names)}: "
            f"{member_names[:_MAX_LISTED_MEMBER_COUNT]}."
        )
    return member_names[0]


class ParquetReader(FileReader):
    """Read a Parquet file, with its Hive partition keys as additional columns."""

    def __init__(self, path: str, options: ReaderOptions) -> None:
        super().__init__(path, options)
        with self._open_file() as file:
            schema = file.schema_arrow
        stored_names = _get_data_column_names(schema, path, options)
        root_directory = next(filter(Path(path).is_relative_to, options.directories), None)
        partition_values = parse_hive_partition(path, root_directory) if root_directory else {}
        self._partition_values = {
            name: value for name, value in partition_values.items() if name not in stored_names
        }
        self.column_names = [*stored_names, *self._partition_values]

    def iter_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        requested_names = [self.column_names[index] for index in column_indices]
        stored_names = [name for name in requested_names if name not in self._partition_values]
        if not stored_names:
            stored_names = self.column_names[:1]  # One column is needed to count the rows.
        batch_size = _choose_parquet_batch_size(len(stored_names))
        # Each Arrow thread retains the memory that it frees, and releasing that is slow. On a
        # narrow table, one thread is as fast as the kernels.
        use_threads = len(stored_names) > _MAX_SINGLE_THREAD_COLUMN_COUNT
        with self._open_file() as file:
            try:
                batches = file.iter_batches(
                    batch_size, columns=stored_names, use_threads=use_threads
                )
                for batch in batches:
                    yield self._get_columns(batch, requested_names), file.metadata.num_rows
                    if use_threads:
                        pa.default_memory_pool().release_unused()
            except (pa.ArrowInvalid, OSError) as error:
                raise ValueError(f"{self.path} is corrupt: {error}") from None

    @contextmanager
    def _open_file(self) -> Iterator[ParquetFile]:
        from pyarrow.parquet import ParquetFile

        with open_binary_file(self.path) as source:
            try:
                # With a buffer, a row group of any size is read incrementally.
                file = ParquetFile(source, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
            except pa.ArrowInvalid as error:
                raise ValueError(f"{self.path} is not a valid Parquet file: {error}") from None
            yield file

    def _get_columns(self, batch: pa.RecordBatch, names: Sequence[str]) -> list[pa.Array]:
        """Return columns of `batch` by name, with a constant column for each partition key."""
        arrays = []
        for name in names:
            if name in self._partition_values:
                value = pa.scalar(self._partition_values[name], pa.string())
                arrays.append(pa.repeat(value, len(batch)).dictionary_encode())
            else:
                arrays.append(batch[name])
        return arrays


class FeatherReader(FileReader):
    """Read Arrow IPC data in the file format (Feather) or in the streaming format."""

    def __init__(self, path: str, options: ReaderOptions) -> None:
        super().__init__(path, options)
        with self._open_file() as (schema, _):
            self.column_names = _get_data_column_names(schema, path, options)

    def iter_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        """Yield the record batches, joining small ones so that the first suffices for inference."""
        requested_names = [self.column_names[index] for index in column_indices]
        pending_batches = []
        pending_byte_count = 0
        row_count = 0
        with self._open_file() as (_, batches):
            for batch, fraction_read in batches:
                pending_batches.append(batch.select(requested_names))
                pending_byte_count += batch.nbytes
                row_count += len(batch)
                if pending_byte_count >= BATCH_BYTES // 3:
                    yield _concatenate_batches(pending_batches), row_count / fraction_read
                    pending_batches = []
                    pending_byte_count = 0
        if pending_batches:
            yield _concatenate_batches(pending_batches), row_count

    @contextmanager
    def _open_file(self) -> Iterator[tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, float]]]]:
        """Yield the schema, and each record batch with the fraction of the file read so far."""
        with open_binary_file(self.path) as source:
            try:
                signature = source.read(len(_ARROW_FILE_SIGNATURE))
                source.seek(0)
                if signature == _ARROW_FILE_SIGNATURE:
                    file = pa.ipc.open_file(source)
                    yield file.schema, _iter_stored_batches(file)
                else:
                    file_size = source.size()
                    stream = pa.ipc.open_stream(source)
                    yield stream.schema, ((batch, source.tell() / file_size) for batch in stream)
            except (pa.ArrowInvalid, OSError) as error:
                raise ValueError(
                    f"{self.path} is not a valid Feather file or Arrow IPC stream: {error}"
                ) from None


class NpyReader(FileReader):
    """Read a two-dimensional `.npy` file through a memory map."""

    def __init__(self, path: str, options: ReaderOptions) -> None:
        super().__init__(path, options)
        _, column_count = open_npy_table(path).shape
        check_limit(column_count, MAX_COLUMNS, f"columns in {path}")
        self.column_names = generate_default_names(column_count, options.expected_columns)

    def iter_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        matrix = open_npy_table(self.path)
        for block in iter_row_blocks(matrix):
            # Arrow accepts only the native byte order.
            block = block.astype(block.dtype.newbyteorder("="), copy=False)
            yield [pa.array(np.array(block[:, index])) for index in column_indices], len(matrix)


class _EagerReader(FileReader):
    """Load a whole file into `_arrays` on construction, and yield it as one batch."""

    _arrays: list[pa.Array]

    def iter_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        yield [self._arrays[index] for index in column_indices], len(self._arrays[0])


class ArffReader(_EagerReader):
    """Read a dense ARFF file.

    SciPy's reader is not used because it rejects string attributes, non-ASCII characters, and
    quotes that do not occur in the first row.
    """

    def __init__(self, path: str, options: ReaderOptions) -> None:
        super().__init__(path, options)
        with open_binary_file(path) as file:
            text = file.read().decode(options.encoding).removeprefix("\ufeff")
        sections = re.split(_ARFF_DATA_PATTERN, text, maxsplit=1)
        attributes = re.findall(_ARFF_ATTRIBUTE_PATTERN, sections[0])
        if len(sections) < 2 or not attributes:
            raise ValueError(f"{path} is not ARFF: it needs @attribute lines and a @data line.")
        rows = self._parse_rows(sections[1], len(attributes))
        self.column_names = deduplicate_names([name.strip("'\"") for name, _ in attributes])
        self.decimal = "."
        self._arrays = []
        for index, (_, type_prefix) in enumerate(attributes):
            array = pa.array([row[index] for row in rows], pa.string())
            is_nominal = type_prefix == "{"
            self._arrays.append(array.dictionary_encode() if is_nominal else array)

    def _parse_rows(self, data_section: str, attribute_count: int) -> list[list[str]]:
        """Split the text after `@data` into rows of cells, skipping comments and blank lines."""
        stripped_lines = map(str.strip, data_section.splitlines())
        lines = [line for line in stripped_lines if line and not line.startswith("%")]
        quote_character = max("'\"", key=data_section.count)
        parser = csv.reader(
            lines, quotechar=quote_character, escapechar="\\", skipinitialspace=True
        )
        rows = [_remove_surplus_commas(row, attribute_count) for row in parser]
        for row_number, row in enumerate(rows, 1):
            # A row in braces is sparse, which is not supported.
            if len(row) != attribute_count or row[0].startswith("{"):
                raise ValueError(
                    f"Data row {row_number:,} of {self.path} does not have one value for each of "
                    f"the {attribute_count} attributes."
                )
        return rows


class SpreadsheetReader(_EagerReader):
    """Read one sheet of a workbook as text, so that it is typed in the same way as a CSV file."""

    def __init__(self, path: str, options: ReaderOptions) -> None:
        super().__init__(path, options)
        rows = [[_format_cell(cell) for cell in row] for row in self._read_cells()]
        while rows and not any(map(str.strip, rows[-1])):
            rows.pop()
        layout = detect_layout(
            rows[:HEAD_ROW_COUNT], path, options.header, options.expected_columns
        )
        self.column_names = layout.column_names
        self._check_default_sheet()
        self.decimal = options.decimal or "."
        self.diagnostics += layout.diagnostics
        rows = rows[layout.start_row :]
        if layout.preamble is not None:
            original_row_count = len(rows)
            rows = remove_repeated_headers(rows, layout.preamble)
            if len(rows) < original_row_count:
                self.record_skipped_rows("repeated_header_skipped")
        # If an earlier row also starts with "Total", that is a level of the first column.
        if len(rows) > 2 and is_totals_row(rows[-1]) and not any(map(is_totals_row, rows[:-1])):
            rows.pop()
            self.record_skipped_rows("totals_row_skipped")
        self._arrays = [
            pa.array([row[field] for row in rows], pa.string()) for field in layout.field_indices
        ]

    def _check_default_sheet(self) -> None:
        """Raise if the first of several sheets was read by default, and has no expected column."""
        expected_names = self.options.expected_columns
        if not expected_names or self.options.sheet is not None or len(self._sheet_names) < 2:
            return
        if set(expected_names).isdisjoint(match_name_spellings(self.column_names, expected_names)):
            raise ValueError(
                f"The first sheet of {self.path} has none of the expected columns, such as "
                f"{expected_names[0]!r}. Set sheet to one of {self._sheet_names}."
            )

    def _read_cells(self) -> Sequence[Sequence[object]]:
        """Return the rows of the selected sheet, as Python values."""
        from python_calamine import CalamineError, CalamineWorkbook

        try:
            with open_binary_file(self.path) as file:
                workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
            self._sheet_names = workbook.sheet_names
            sheet_name = self._select_sheet(self._sheet_names)
            return workbook.get_sheet_by_name(sheet_name, load_merged_cells=False).to_python()
        except CalamineError as error:
            raise ValueError(f"{self.path} cannot be read as a workbook: {error}") from None

    def _select_sheet(self, sheet_names: list[str]) -> str:
        """Resolve the `sheet` option, a case-insensitive name or a 1-based number, to a name."""
        sheet = self.options.sheet
        if sheet is None and sheet_names:
            first_name, *other_names = sheet_names
            if other_names:
                diagnostic = create_diagnostic(
                    "first_sheet_read", path=self.path, sheet=first_name, other_sheets=other_names
                )
                self.diagnostics.append(diagnostic)
            return first_name
        name_by_key = {str(number): name for number, name in enumerate(sheet_names, 1)}
        name_by_key |= {name.casefold(): name for name in sheet_names}
        key = str(sheet).casefold()
        if key not in name_by_key:
            raise ValueError(f"{self.path} has no sheet {sheet!r}; its sheets are {sheet_names}.")
        return name_by_key[key]


def _iter_stored_batches(file: pa.RecordBatchFileReader) -> Iterator[tuple[pa.RecordBatch, float]]:
    """Yield each record batch of a Feather file, with the fraction of the batches read so far."""
    for batch_index in range(file.num_record_batches):
        yield file.get_batch(batch_index), (batch_index + 1) / file.num_record_batches


def _concatenate_batches(batches: Sequence[pa.RecordBatch]) -> list[pa.Array]:
    """Return the columns of consecutive record batches. A single batch is not copied."""
    if len(batches) == 1:
        return batches[0].columns
    return [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]


def _remove_surplus_commas(row: list[str], attribute_count: int) -> list[str]:
    """Remove empty cells from the end of an overlong ARFF row, or else from anywhere in it.

    ARFF writes a missing value as "?", and Weka reads consecutive commas as one.
    """
    if not any(map(str.strip, row[attribute_count:])):
        return row[:attribute_count]
    return [cell for cell in row if cell.strip()]


def _get_data_column_names(schema: pa.Schema, path: str, options: ReaderOptions) -> list[str]:
    """Return the names in `schema`, except those of a pandas index that no model expects."""
    check_limit(len(schema), MAX_COLUMNS, f"columns in {path}")
    index_entries = (schema.pandas_metadata or {}).get("index_columns", ())
    # A RangeIndex is described by a dictionary, and is not stored as a column.
    index_names = {entry for entry in index_entries if isinstance(entry, str)}
    excluded_names = index_names - set(options.expected_columns or ())
    if options.include_index:
        excluded_names.clear()
    column_names = [
        name
        for name in schema.names
        if name not in excluded_names and not name.startswith("__index_level_")
    ]
    for name, unique_name in zip(column_names, deduplicate_names(column_names), strict=True):
        if name != unique_name:
            raise ValueError(f"{path} has two columns of the same name, {name!r}.")
    return column_names


def _choose_parquet_batch_size(column_count: int) -> int:
    """Return the number of rows in a Parquet batch.

    Where that is efficient, a batch is a third of `BATCH_BYTES`, because the decoder itself holds
    megabytes for each column.
    """
    full_row_count = BATCH_BYTES // (_BYTES_PER_CELL * max(1, column_count))
    reduced_row_count = max(full_row_count // 3, _MIN_EFFICIENT_ROW_COUNT)
    return max(_MIN_BATCH_ROW_COUNT, min(_MAX_BATCH_ROW_COUNT, full_row_count, reduced_row_count))


def _format_cell(cell: object) -> str:
    """Format a spreadsheet cell as it would appear in a CSV file."""
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
