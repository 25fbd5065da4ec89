"""Reading of CSV and other delimited text, in blocks that Arrow parses on all cores."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.csv as arrow_csv

from mlprune.data import get_suffix, prefetch_items
from mlprune.data.files._layout import (
    count_nonempty_cells,
    detect_layout,
    get_first_nonempty_cell,
    is_totals_row,
    strip_cells,
)
from mlprune.data.files._numbers import infer_decimal_mark
from mlprune.data.files._readers import (
    HEAD_ROW_COUNT,
    ColumnBatch,
    FileReader,
    ReaderOptions,
    open_binary_file,
)
from mlprune.data.files._repeated_headers import (
    BYTE_ORDER_MARK,
    RepeatedHeaderFilter,
    find_line_start,
    remove_spans,
)

BLOCK_BYTES = 12 * 2**20
_HEAD_BYTES = 2**18
_MIN_HEAD_LINE_COUNT = 8
_TAIL_WINDOW_BYTES = 2**12
_PREAMBLE_MARGIN_BYTES = 2**9
_MAX_ROW_BYTES = 2**26
_MAX_QUOTED_BYTES = 2**20
_MIN_ARROW_BLOCK_BYTES = 2**20
_ARROW_BLOCK_BYTES_PER_FIELD = 2048
_MAX_EXCERPT_LENGTH = 80

_DECIMAL_SAMPLE_CELL_COUNT = 5000
_DELIMITER_SAMPLE_LINE_COUNT = 20
_DELIMITER_SAMPLE_LENGTH = 20_000  # In characters.

_DECIMAL_POINT_REGEX = re.compile(r"\d\.\d+(,|$)")
_DECIMAL_COMMA_FIELDS_REGEX = re.compile(r"(^|,)[-+]?\d+,\d+(,|$)")
_END_OF_FILE_PADDING = b"\x1a\0"  # The end-of-file character of DOS, and NUL.
_CANDIDATE_DELIMITERS = ",;\t| "
_DEFAULT_DECIMAL_BY_DELIMITER = {",": ".", ";": ","}
_CODEC_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SPACE_ALIGNED_NUMBERS_REGEX = re.compile(r"[-+.\d?]+ +[-+.\d?]+ +[-+.\d?]+\s")
_PLAIN_NUMBER_REGEX = re.compile(r"-?\d+\.?\d*([eE][-+]?\d+)?")

# Both are keyed by the index of a field in a row.
type _FieldTypes = dict[int, pa.DataType]
type _FieldArrays = dict[int, pa.Array]


class DelimitedReader(FileReader):
    """Read delimited text, detecting its delimiter, layout and decimal mark from its head."""

    def __init__(self, path: str, options: ReaderOptions) -> None:
        super().__init__(path, options)
        # The block that `read_head` parsed, and its arrays, until the next pass consumes them.
        self._cached_head: tuple[bytearray | None, _FieldArrays] = (None, {})
        with self._open_stream() as (stream, _):
            head_bytes = self._read_head_bytes(stream)
            encoded_lines = head_bytes.splitlines(keepends=True)[:HEAD_ROW_COUNT]
            lines = [line.decode() for line in encoded_lines]
        self._data_offset = 0
        if head_bytes.startswith(BYTE_ORDER_MARK):
            self._data_offset = len(BYTE_ORDER_MARK)
            lines[0] = lines[0].removeprefix("\ufeff")
        self._delimiter = options.delimiter or _detect_delimiter(lines)

        parser = self._create_parser(lines, strict=False)
        rows = []
        row_start_lines = [0]  # A row spans several lines if a quoted field has a line break.
        for row in parser:
            rows.append(row)
            row_start_lines.append(parser.line_num)
        self._is_tab_aligned = self._delimiter == "\t" and _has_alignment_tabs(rows)
        if self._is_tab_aligned:
            rows = _collapse_full_rows(rows)
        self._layout = detect_layout(rows, path, options.header, options.expected_columns)
        self.column_names = self._layout.column_names
        self.diagnostics = self._layout.diagnostics
        preamble_lines = lines[: row_start_lines[self._layout.start_row]]
        self._data_offset += len("".join(preamble_lines).encode())

        self._header_filter = None
        preamble = self._layout.preamble
        if preamble is not None:
            header_line = lines[row_start_lines[preamble.header_index]]
            data_sample = "".join(lines[len(preamble_lines) :])
            self._header_filter = RepeatedHeaderFilter(
                preamble, header_line, data_sample, self._parse_line
            )

        data_rows = rows[self._layout.start_row :]
        if self._delimiter == "," and options.decimal != ".":
            self._reject_unquoted_decimal_commas(lines[len(preamble_lines) :])
        self.decimal = options.decimal or self._detect_decimal_mark(data_rows)
        if self.decimal != "," and data_rows:
            self.plain_numeric_candidates = self._find_plain_numeric_columns(data_rows[0])

    def read_head(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> list[pa.Array]:
        """Return the columns of the first block, or an empty list if the file has no rows.

        The result is cached for the next pass, because a small file has no other block.
        """
        with self._open_stream() as (stream, _):
            stream.read(self._data_offset)
            block = next(self._iter_blocks(stream), None)
            if block is None:
                return []
            field_types = self._choose_field_types(column_indices, plain_numeric_indices)
            arrays = self._parse_block(block, field_types, start_row=0)
        self._cached_head = (block, arrays)
        return [arrays[self._layout.field_indices[index]] for index in column_indices]

    def iter_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        return prefetch_items(self._parse_batches(column_indices, plain_numeric_indices))

    def _detect_decimal_mark(self, data_rows: Sequence[list[str]]) -> str | None:
        """Infer the decimal mark from the first cells or, failing that, from the delimiter."""
        sample_row_count = 1 + _DECIMAL_SAMPLE_CELL_COUNT // self._layout.field_count
        cells = (cell for row in data_rows[:sample_row_count] for cell in row)
        return infer_decimal_mark(cells) or _DEFAULT_DECIMAL_BY_DELIMITER.get(self._delimiter)

    def _find_plain_numeric_columns(self, row: list[str]) -> set[int]:
        """Return the indices of the columns in which `row` has an unformatted number."""
        return {
            column_index
            for column_index, field in enumerate(self._layout.field_indices)
            if field < len(row) and _PLAIN_NUMBER_REGEX.fullmatch(row[field])
        }

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        """Open a stream of decompressed UTF-8 text, and yield it with the underlying file."""
        _, suffix = os.path.splitext(self.path)
        codec = _CODEC_BY_SUFFIX.get(suffix.lower())
        with open_binary_file(self.path) as file:
            try:
                stream = pa.input_stream(file, compression=codec)
                yield pa.transcoding_input_stream(stream, self.options.encoding, "utf-8"), file
            except UnicodeError:
                raise ValueError(
                    f"{self.path} is not {self.options.encoding} text. "
                    'Save it as "CSV UTF-8", or specify its encoding.'
                ) from None
            except (csv.Error, OSError) as error:
                raise ValueError(f"{self.path} is corrupt, or is not a table: {error}") from None

    def _read_head_bytes(self, stream: pa.NativeFile) -> bytes:
        """Read complete lines from the start of `stream`, doubling the size until enough fit."""
        head_bytes = stream.read(_HEAD_BYTES)
        while next_bytes := stream.read(len(head_bytes) or 1):
            head_bytes += next_bytes
            line_count = max(head_bytes.count(b"\n"), head_bytes.count(b"\r"))
            if line_count > _MIN_HEAD_LINE_COUNT:
                return head_bytes[: find_line_start(head_bytes, len(head_bytes))]
            self._check_row_size(len(head_bytes) // _MIN_HEAD_LINE_COUNT)
        return head_bytes

    def _check_row_size(self, byte_count: int) -> None:
        if byte_count > _MAX_ROW_BYTES:
            raise ValueError(f"{self.path} has a row of more than {_MAX_ROW_BYTES:,} bytes.")

    def _create_parser(self, lines: Iterable[str], strict: bool) -> Any:
        """Return a `csv.reader`. With a space as delimiter, runs of blanks separate fields."""
        if self._delimiter == " ":
            lines = (line.strip().replace("\t", " ") for line in lines)
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict)

    def _reject_unquoted_decimal_commas(self, data_lines: Sequence[str]) -> None:
        """Raise if the field that the header does not name may come from a decimal comma."""
        if not any(diagnostic.code == "row_labels_inferred" for diagnostic in self.diagnostics):
            return
        lines = [line.strip() for line in data_lines if line.strip()]
        # R quotes its row labels, and a file uses only one decimal mark.
        if any(line.startswith('"') or _DECIMAL_POINT_REGEX.search(line) for line in lines):
            return
        if all(map(_DECIMAL_COMMA_FIELDS_REGEX.search, lines)):
            raise ValueError(
                f"The rows of {self.path} have one field more than its header, as in "
                f"{lines[0][:_MAX_EXCERPT_LENGTH]!r}. If a number has a decimal comma, quote it. "
                "If the first field is a row label, name it in the header or set decimal to '.'."
            )

    def _parse_line(self, line: bytearray) -> list[str]:
        """Return the cells of the first row in `line`, which may end within a character."""
        text = line.decode(errors="replace")
        return next(self._create_parser(text.splitlines(), strict=False), [])

    def _choose_field_types(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> _FieldTypes:
        """Return the Arrow type in which to parse the field of each selected column."""
        field_indices = self._layout.field_indices
        return {
            field_indices[index]: pa.float64() if index in plain_numeric_indices else pa.string()
            for index in column_indices
        }

    def _parse_batches(
        self, column_indices: Sequence[int], plain_numeric_indices: Collection[int]
    ) -> Iterator[ColumnBatch]:
        """Parse and yield each block, while a background thread reads the next one."""
        fields = [self._layout.field_indices[index] for index in column_indices]
        field_types = self._choose_field_types(column_indices, plain_numeric_indices)
        row_count = 0
        with self._open_stream() as (stream, file):
            # Finding the size of a ZIP member takes a seek, which would decompress all of it.
            file_size = 0 if get_suffix(self.path) == ".zip" else file.size()
            stream.read(self._data_offset)
            for block in prefetch_items(self._iter_blocks(stream)):
                arrays = self._pop_cached_arrays(block, field_types)
                if arrays is None:
                    arrays = self._parse_block(block, field_types, start_row=row_count)
                row_count += len(arrays[fields[0]])
                estimated_row_count = row_count * max(1, file_size / max(1, file.tell()))
                yield [arrays[field] for field in fields], estimated_row_count

    def _pop_cached_arrays(self, block: bytearray, field_types: _FieldTypes) -> _FieldArrays | None:
        """Clear the cache, and return its arrays if they match `block` and `field_types`."""
        cached_block, arrays = self._cached_head
        self._cached_head = (None, {})
        if cached_block != block:
            return None
        if any(arrays[field].type != dtype for field, dtype in field_types.items()):
            return None
        return arrays

    def _iter_blocks(self, stream: pa.NativeFile) -> Iterator[bytearray]:
        """Yield blocks of complete rows, without repeated headers, final empty rows or totals."""
        padding = b" \t\r\n" + _END_OF_FILE_PADDING + self._delimiter.encode()
        # A repetition of the preamble extends at most this far to each side of its header.
        margin = self._data_offset + _PREAMBLE_MARGIN_BYTES
        pending_bytes = bytearray()
        while True:
            buffer = stream.read_buffer(BLOCK_BYTES)
            pending_bytes += buffer
            is_final = len(buffer) < BLOCK_BYTES
            search_end = len(pending_bytes) if is_final else len(pending_bytes) - margin
            pending_bytes = self._remove_repeated_headers(pending_bytes, search_end)
            content_end = _find_content_end(pending_bytes, padding)
            if is_final:
                break
            # The last rows are carried over: they may be incomplete, totals, or part of a preamble.
            block_end = _find_row_start(pending_bytes, max(0, content_end - 2 * margin))
            self._check_row_size(len(pending_bytes) - block_end)
            block = pending_bytes
            pending_bytes = block[block_end:]
            del block[block_end:]
            if block:
                yield block
        if content_end > 0:
            yield self._trim_final_block(pending_bytes, content_end)

    def _remove_repeated_headers(self, block: bytearray, search_end: int) -> bytearray:
        """Return `block` without the repeated headers that start before `search_end`."""
        spans = self._header_filter.find_spans(block, search_end) if self._header_filter else []
        if not spans:
            return block
        self.record_skipped_rows("repeated_header_skipped")
        return remove_spans(block, spans)

    def _trim_final_block(self, block: bytearray, content_end: int) -> bytearray:
        """Remove the lines after `content_end` and a final row of totals, in place."""
        last_row_start = _find_row_start(block, content_end)
        # The padding up to the line break may hold the delimiters of empty fields.
        line_remainder = (block[content_end:] + b"\n").splitlines()[0]
        last_row = block[last_row_start:content_end] + line_remainder.rstrip(_END_OF_FILE_PADDING)
        del block[last_row_start:]
        if self._is_totals_line(last_row, block):
            self.record_skipped_rows("totals_row_skipped")
        else:
            block += last_row + b"\n"
        return block

    def _is_totals_line(self, line: bytearray, preceding_bytes: bytearray) -> bool:
        """Return whether `line` has a totals label that does not occur in the preceding rows."""
        row = self._parse_line(line)
        if self._layout.has_total_level or not is_totals_row(row):
            return False
        if len(preceding_bytes.splitlines()) < 2:
            return False
        return get_first_nonempty_cell(row).encode() not in preceding_bytes

    def _parse_block(
        self, block: bytearray, field_types: _FieldTypes, start_row: int
    ) -> _FieldArrays:
        """Parse `block` with Arrow, falling back first to string types and then to `csv`."""
        has_quotes = b'"' in block
        if not has_quotes or not self._has_irregular_quotes(block):
            string_types = dict.fromkeys(field_types, pa.string())
            for attempted_types in (field_types, string_types):
                with suppress(pa.ArrowInvalid):
                    return self._parse_with_arrow(block, attempted_types, has_quotes)
        rows = list(self._parse_irregular_rows(block, start_row))
        return {field: pa.array([row[field] for row in rows], pa.string()) for field in field_types}

    def _has_irregular_quotes(self, block: bytearray) -> bool:
        """Return whether `block` has quotes that Arrow would misread without an error.

        Arrow lets an unclosed quote absorb the following rows, and treats a quote after a space as
        part of the value.
        """
        return block.count(b'"') % 2 == 1 or self._delimiter.encode() + b' "' in block

    def _parse_with_arrow(
        self, block: bytearray, field_types: _FieldTypes, has_quotes: bool
    ) -> _FieldArrays:
        """Parse rows that all have the same field count, or raise `pyarrow.ArrowInvalid`."""
        field_count = self._layout.field_count
        # The null type makes Arrow reject a value in a field that is not a column.
        field_types = dict.fromkeys(self._find_unused_fields(field_count), pa.null()) | field_types
        table = arrow_csv.read_csv(
            pa.BufferReader(block),
            read_options=arrow_csv.ReadOptions(
                column_names=[str(field) for field in range(field_count)],
                block_size=max(_MIN_ARROW_BLOCK_BYTES, _ARROW_BLOCK_BYTES_PER_FIELD * field_count),
            ),
            parse_options=arrow_csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=has_quotes,
                ignore_empty_lines=field_count > 1,
            ),
            convert_options=arrow_csv.ConvertOptions(
                column_types={str(field): dtype for field, dtype in field_types.items()},
                include_columns=[str(field) for field in field_types],
                null_values=self.options.numeric_missing_markers,
                decimal_point=self.decimal or ".",
            ),
        )
        return dict(zip(field_types, table.columns, strict=True))

    def _find_unused_fields(self, field_count: int) -> set[int]:
        """Return the fields below `field_count` that had no name and no value in the first rows."""
        return set(range(field_count)).difference(self._layout.field_indices)

    def _parse_irregular_rows(self, block: bytearray, start_row: int) -> Iterator[list[str]]:
        """Yield rows that may be padded with spaces, or vary in their number of empty fields."""
        min_field_count = self._layout.field_indices[-1] + 1
        unused_fields = self._find_unused_fields(min_field_count)
        row_number = start_row
        try:
            for row in self._create_parser(io.StringIO(block.decode(), newline=""), strict=True):
                if not any(map(str.strip, row)):
                    # A blank line is a row of missing values only in a one-column table.
                    if len(row) <= 1 and min_field_count > 1:
                        continue
                    row = [""] * min_field_count
                row_number += 1
                # Among aligned rows, the column of an empty field in a long row is unknown.
                has_alignment_tabs = self._is_tab_aligned and len(row) > self._layout.field_count
                if not has_alignment_tabs and _is_valid_row(row, min_field_count, unused_fields):
                    yield row
                else:
                    yield self._realign_row(row, row_number)
        except csv.Error as error:
            raise ValueError(
                f"Data row {row_number + 1:,} of {self.path} has a misplaced or unclosed quote "
                f"({error})."
            ) from None

    def _realign_row(self, row: list[str], row_number: int) -> list[str]:
        """Fit a row that is aligned with repeated tabs to the layout, and reject any other row."""
        cells = list(filter(None, strip_cells(row)))
        is_aligned = self._delimiter == "\t" and len(row) != self._layout.field_count
        if not is_aligned or len(cells) != len(self.column_names):
            excerpt = self._delimiter.join(row)[:_MAX_EXCERPT_LENGTH]
            raise ValueError(
                f"Data row {row_number:,} of {self.path} does not fit the table's "
                f"{len(self.column_names)} columns: {excerpt!r}."
            )
        realigned_row = [""] * self._layout.field_count
        for field, cell in zip(self._layout.field_indices, cells, strict=True):
            realigned_row[field] = cell
        return realigned_row


def _has_alignment_tabs(rows: Sequence[list[str]]) -> bool:
    """Return whether the rows with the most values differ in length and in their empty fields.

    An empty field that is a missing value does not change the length of its row.
    """
    if len(set(map(len, rows))) < 2:
        return False
    stripped_rows = [strip_cells(row) for row in rows]
    max_cell_count = max(map(count_nonempty_cells, stripped_rows))
    full_rows = [row for row in stripped_rows if count_nonempty_cells(row) == max_cell_count]
    occupied_fields = {field for row in full_rows for field, cell in enumerate(row) if cell}
    return len(set(map(len, full_rows))) > 1 and len(occupied_fields) > max_cell_count


def _collapse_full_rows(rows: Sequence[list[str]]) -> list[list[str]]:
    """Remove the empty cells of the rows that have the most values."""
    stripped_rows = [strip_cells(row) for row in rows]
    max_cell_count = max(map(count_nonempty_cells, stripped_rows))
    return [
        list(filter(None, row)) if count_nonempty_cells(row) == max_cell_count else row
        for row in stripped_rows
    ]


def _is_valid_row(row: list[str], min_field_count: int, unused_fields: set[int]) -> bool:
    """Return whether `row` has a field for every column, and only blanks in its other fields."""
    if len(row) < min_field_count:
        return False
    extra_cells = row[min_field_count:] + [row[field] for field in unused_fields]
    return not any(map(str.strip, extra_cells))


def _find_content_end(block: bytearray, padding: bytes) -> int:
    """Return `len(block.rstrip(padding))`, without copying the whole block."""
    for window_end in range(len(block), 0, -_TAIL_WINDOW_BYTES):
        window_start = max(0, window_end - _TAIL_WINDOW_BYTES)
        content = block[window_start:window_end].rstrip(padding)
        if content:
            return window_start + len(content)
    return 0


def _find_row_start(block: bytearray, offset: int) -> int:
    """Return the last line start before `offset` that is not inside a quoted field."""
    line_start = find_line_start(block, offset)
    row_start = line_start
    quote_count = block.count(b'"', 0, row_start) if b'"' in block else 0
    while quote_count % 2 == 1:
        previous_start = find_line_start(block, block.rfind(b'"', 0, row_start))
        quote_count -= block.count(b'"', previous_start, row_start)
        row_start = previous_start
        if line_start - row_start > _MAX_QUOTED_BYTES:
            # An unpaired quote this far back is a literal character, as in 5" nail.
            return line_start
    return row_start


def _has_constant_field_count(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether `delimiter` occurs equally often in every line."""
    return len({line.count(delimiter) for line in lines}) == 1


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Detect the delimiter from the last of `lines`, which are the least likely to be titles."""
    # CleverCSV rejects NUL.
    lines = [line.replace("\0", "") for line in lines]
    nonempty_lines = [line.strip("\r\n ") for line in lines if line.strip()]
    if not nonempty_lines:
        return "\t"
    line_budget = _DELIMITER_SAMPLE_LENGTH // len(nonempty_lines[-1])
    sample_size = max(2, min(_DELIMITER_SAMPLE_LINE_COUNT, line_budget))
    sample_lines = nonempty_lines[-sample_size:]
    if all(_SPACE_ALIGNED_NUMBERS_REGEX.match(line) for line in sample_lines):
        return " "

    candidates = [
        delimiter
        for delimiter in _CANDIDATE_DELIMITERS
        if 2 * sum(delimiter in line for line in sample_lines) > len(sample_lines)
    ]
    # A space after another candidate is padding.
    visible_candidates = [delimiter for delimiter in candidates if delimiter != " "]
    if any(f"{delimiter} " in line for delimiter in visible_candidates for line in sample_lines):
        candidates = visible_candidates
    # The header tells a delimiter from a character that the values contain.
    checked_lines = nonempty_lines[:_MIN_HEAD_LINE_COUNT] + sample_lines
    candidates = [
        delimiter for delimiter in candidates if _has_constant_field_count(checked_lines, delimiter)
    ] or candidates
    if len(candidates) > 1:
        from clevercsv import Detector

        sample_text = "\n".join(line[:_DELIMITER_SAMPLE_LENGTH] for line in sample_lines)
        dialect = Detector().detect(sample_text, delimiters=candidates)
        if dialect is not None and dialect.delimiter in candidates:
            return dialect.delimiter
    if candidates:
        return candidates[0]
    # The file has one column, or its data rows do not outnumber its title lines.
    return next((delimiter for delimiter in "\t;," if delimiter in sample_lines[-1]), "\t")
