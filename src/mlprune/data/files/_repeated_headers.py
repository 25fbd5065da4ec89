"""Removal of the headers that recur where several tables were concatenated.

The rows around a repeated header are removed with it: the totals of the previous table, empty rows,
titles, and a row of measurement units.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlprune.data.files._layout import (
    Preamble,
    TextRow,
    count_nonempty_cells,
    is_totals_row,
    is_word,
    strip_cells,
)

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_LINE_BREAK_REGEX = re.compile(rb"\r\n|[\r\n]")
_MAX_CANDIDATE_NAME_COUNT = 5
_MAX_SAMPLE_MATCH_COUNT = 2
_MAX_PADDING_BYTES_PER_NAME = 32

type _Span = tuple[int, int]


def remove_repeated_headers(rows: Sequence[list[str]], preamble: Preamble) -> list[list[str]]:
    """Return `rows` without the repetitions of `preamble`."""
    data_rows: list[list[str]] = []
    follows_header = False
    for row in rows:
        if _is_repeated_header(row, preamble):
            separator_count = _count_separator_rows(reversed(data_rows), preamble)
            del data_rows[len(data_rows) - separator_count :]
            follows_header = True
            continue
        if not (follows_header and _is_units_row(row, preamble)):
            data_rows.append(row)
        follows_header = False
    return data_rows


class RepeatedHeaderFilter:
    """Remove the repetitions of `preamble` from delimited text, parsing only the lines near them.

    `header_line` is the header as the file spells it, and `data_sample` is some of the text below
    it. `parse_line` splits a line into cells.
    """

    def __init__(
        self,
        preamble: Preamble,
        header_line: str,
        data_sample: str,
        parse_line: Callable[[bytearray], list[str]],
    ) -> None:
        self._preamble = preamble
        self._parse_line = parse_line
        self._search_text = _choose_search_text(preamble.header, header_line, data_sample).encode()
        max_padding_bytes = _MAX_PADDING_BYTES_PER_NAME * len(preamble.header)
        self._max_header_bytes = len(header_line.encode()) + max_padding_bytes

    def find_spans(self, block: bytearray, search_end: int) -> list[_Span]:
        """Return the byte ranges to remove for the headers that start before `search_end`."""
        spans = []
        previous_end = 0
        quote_count = 0
        counted_end = 0
        for offset in self._find_matches(block, search_end):
            start = find_line_start(block, offset)
            end = _find_line_end(block, offset)
            if start < previous_end or end - start > self._max_header_bytes:
                continue
            quote_count += block.count(b'"', counted_end, start)
            counted_end = start
            is_in_quoted_field = quote_count % 2 == 1
            row = self._parse_line(block[start:end].removeprefix(BYTE_ORDER_MARK))
            if is_in_quoted_field or not _is_repeated_header(row, self._preamble):
                continue
            next_line_end = _find_line_end(block, end)
            if _is_units_row(self._parse_line(block[end:next_line_end]), self._preamble):
                end = next_line_end
            rows_above = self._iter_rows_above(block, previous_end, start)
            for _ in range(_count_separator_rows(rows_above, self._preamble)):
                start = find_line_start(block, start - 1)
            spans.append((start, end))
            previous_end = end
        return spans

    def _find_matches(self, block: bytearray, search_end: int) -> Iterator[int]:
        """Yield the offset of each match of the search text that starts before `search_end`."""
        if not _has_substring(block, self._search_text):
            return
        offset = block.find(self._search_text)
        while 0 <= offset < search_end:
            yield offset
            offset = block.find(self._search_text, _find_line_end(block, offset))

    def _iter_rows_above(self, block: bytearray, start: int, end: int) -> Iterator[list[str]]:
        """Yield the rows of `block[start:end]`, from the last, up to a row of several lines."""
        while end > start:
            line_start = find_line_start(block, end - 1)
            if block.count(b'"', line_start, end) % 2 == 1:
                return
            yield self._parse_line(block[line_start:end].removeprefix(BYTE_ORDER_MARK))
            end = line_start


def remove_spans(block: bytearray, spans: Iterable[_Span]) -> bytearray:
    """Return a copy of `block` without the byte ranges `spans`, which are sorted and disjoint."""
    remainder = bytearray()
    previous_end = 0
    for start, end in spans:
        remainder += block[previous_end:start]
        previous_end = end
    remainder += block[previous_end:]
    return remainder


def find_line_start(text: bytes | bytearray, offset: int) -> int:
    """Return the offset just after the last line break before `offset`, or 0 if there is none."""
    if text[offset - 1 : offset + 1] == b"\r\n":
        offset -= 1
    line_feed_offset = text.rfind(b"\n", 0, offset)
    carriage_return_offset = text.rfind(b"\r", line_feed_offset + 1, offset)
    return max(line_feed_offset, carriage_return_offset) + 1


def _choose_search_text(header: TextRow, header_line: str, data_sample: str) -> str:
    """Return a name that is rare in `data_sample` or, if there is none, the whole header line.

    A single name also finds a header with other quotes, other padding or another order.
    """
    header_line = header_line.strip()
    longest_names = sorted(header, key=len, reverse=True)[:_MAX_CANDIDATE_NAME_COUNT]
    match_counts = {}
    for name in longest_names:
        if is_word(name) and name in header_line:
            if name not in data_sample:
                return name
            match_counts[name] = data_sample.count(name) - data_sample.count(header_line)
    if match_counts and min(match_counts.values()) <= _MAX_SAMPLE_MATCH_COUNT:
        return min(match_counts, key=match_counts.__getitem__)
    return header_line


def _has_substring(block: bytearray, substring: bytes) -> bool:
    """Search with Arrow's vectorized RE2, which outruns `bytearray.find` and releases the GIL."""
    offsets = pa.py_buffer(np.array([0, len(block)], np.int64))
    array = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(block)])
    pattern = "".join(f"\\x{byte:02x}" for byte in substring)
    return pc.match_substring_regex(array, pattern)[0].as_py()


def _find_line_end(block: bytearray, offset: int) -> int:
    """Return the offset just after the first line break from `offset` on, or `len(block)`."""
    match = _LINE_BREAK_REGEX.search(block, offset)
    return match.end() if match else len(block)


def _count_separator_rows(rows_above: Iterable[TextRow], preamble: Preamble) -> int:
    """Count the rows that separate a repeated header from the data above it.

    `rows_above` starts with the row directly above the header, and continues upwards.
    """
    unmatched_titles = list(preamble.titles)
    row_count = 0
    for row in map(strip_cells, rows_above):
        if any(row):
            is_undelimited_text = len(row) == 1 < len(preamble.header) and is_word(row[0])
            if unmatched_titles and _is_similar_title(row, unmatched_titles[-1], preamble.header):
                unmatched_titles.pop()
            elif preamble.has_totals and is_totals_row(row):
                return row_count + 1
            elif not is_undelimited_text:
                break
        row_count += 1
    return row_count


def _is_similar_title(row: TextRow, title: TextRow, header: TextRow) -> bool:
    """Return whether `row` equals `title`, or has as many cells and under half the header's."""
    cell_count = count_nonempty_cells(row)
    is_sparse = 2 * cell_count < count_nonempty_cells(header)
    return _is_same_row(row, title) or (is_sparse and cell_count == count_nonempty_cells(title))


def _is_repeated_header(row: TextRow, preamble: Preamble) -> bool:
    """Return whether `row` equals the header. Raise if it has the same names in another order."""
    names = list(filter(None, strip_cells(row)))
    header_names = list(filter(None, preamble.header))
    if names != header_names and set(names) == set(header_names):
        raise ValueError(
            f"{preamble.path} repeats its header with the columns in another order. "
            "Save each table as a separate file, so that columns are matched by name."
        )
    return names == header_names


def _is_units_row(row: TextRow, preamble: Preamble) -> bool:
    return preamble.units is not None and _is_same_row(row, preamble.units)


def _is_same_row(row: TextRow, other_row: TextRow) -> bool:
    """Return whether two rows have the same non-empty cells, in the same order."""
    return list(filter(None, strip_cells(row))) == list(filter(None, other_row))
