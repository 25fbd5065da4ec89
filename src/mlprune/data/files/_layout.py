"""Detection of titles, the header and the columns in the first rows of a text file or a sheet.

Cells are missing-value markers, *values* (numbers, amounts, dates or times) or *words* (all other
text). A header is recognized by having words in fields whose data consists of values. In a table
without values, it is recognized by having words that do not recur in their columns.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from mlprune._utils import MAX_COLUMNS, Diagnostic, check_limit, create_diagnostic
from mlprune.data import normalize_text
from mlprune.data.files._column_names import deduplicate_names, generate_default_names
from mlprune.data.files._numbers import NUMERIC_MISSING_MARKERS

type TextRow = Sequence[str]

_VALUE_REGEX = re.compile(
    r"[-+−($€£]*[.,]?\d[-+\d.,:/\sTZeE]*[%)]?|[-+]?inf(inity)?", re.IGNORECASE
)
_TOTALS_LABEL_REGEX = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_DECIMAL_FRACTION_REGEX = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_DASHES = frozenset({"-", "--", "–", "—"})
_SAMPLE_ROW_COUNT = 20
_MAX_TITLE_LENGTH = 60
_MIN_INTEGER_HEADER_LENGTH = 3


@dataclass(frozen=True)
class Preamble:
    """A preamble holds the non-empty rows above the data, which concatenated tables repeat.

    `has_totals` is False if a label such as "Total" is a level of the data.
    """

    path: str
    titles: Sequence[TextRow]
    header_index: int
    header: TextRow
    units: TextRow | None
    has_totals: bool


@dataclass(frozen=True)
class TableLayout:
    """A layout locates a table within the rows of a file.

    The data starts at `start_row`. Each row has `field_count` fields, and those at `field_indices`
    are the columns. `preamble` is None if there is no header, or if a data row could equal it.
    `has_total_level` means that a label such as "Total" is a level of the data.
    """

    start_row: int
    field_count: int
    field_indices: list[int]
    column_names: list[str]
    diagnostics: list[Diagnostic]
    has_total_level: bool
    preamble: Preamble | None = None


def strip_cells(row: TextRow) -> list[str]:
    """Remove the whitespace, and the NUL padding of fixed-width exports, around each cell."""
    return [cell.strip("\0").strip() for cell in row]


def count_nonempty_cells(row: TextRow) -> int:
    """Return the number of cells other than ""."""
    return len(row) - row.count("")


def is_word(cell: str) -> bool:
    """Return whether `cell` is neither a value nor a missing-value marker."""
    return cell not in NUMERIC_MISSING_MARKERS and not _VALUE_REGEX.fullmatch(cell)


def get_first_nonempty_cell(row: TextRow) -> str:
    """Return the first cell that is not blank, stripped, or "" if there is none."""
    return next(filter(None, map(str.strip, row)), "")


def is_totals_row(row: TextRow) -> bool:
    """Return whether the first non-empty cell is a label such as "Total" or "Sum"."""
    return _TOTALS_LABEL_REGEX.fullmatch(get_first_nonempty_cell(row)) is not None


def detect_layout(
    rows: Sequence[TextRow],
    path: str,
    has_header: bool | None,
    expected_names: Sequence[str] | None,
) -> TableLayout:
    """Detect the layout of a table from its first rows. `has_header=None` detects the header."""
    check_limit(max(map(len, rows), default=0), MAX_COLUMNS, f"columns in {path}")
    rows = [strip_cells(row) for row in rows]
    if not any(map(any, rows)):
        raise ValueError(f"{path} is empty.")
    return _LayoutDetector(rows, path, expected_names).detect(has_header)


class _LayoutDetector:
    """Classify the first rows of a table, given as stripped cells that are not all empty."""

    def __init__(
        self, rows: Sequence[TextRow], path: str, expected_names: Sequence[str] | None
    ) -> None:
        self.path = path
        self.expected_names = expected_names
        self.field_count, _ = Counter(map(len, _sample_last_rows(rows))).most_common(1)[0]
        self.original_rows = rows
        # In one column, a duplicate row is no more than a recurring level.
        self.rows = _clear_duplicate_word_rows(rows) if self.field_count > 1 else list(rows)
        self.nonempty_indices = [index for index, row in enumerate(self.rows) if any(row)]
        sample_rows = _sample_last_rows(self.rows)
        self.value_fields = [
            field
            for field in range(self.field_count)
            if _has_value_majority([row[field] for row in sample_rows if field < len(row)])
        ]
        self.matches_expected_count = len(expected_names or ()) == self.field_count

    def detect(self, has_header: bool | None) -> TableLayout:
        """Return the layout. `has_header` overrides the detection of a header unless it is None."""
        header_index = None
        if has_header is not False:
            short_header_index = self._align_short_header()
            header_index = self._find_header()
            if header_index is None:
                header_index = short_header_index
        if header_index is None and has_header:
            header_index = next(
                index
                for index in self.nonempty_indices
                if len(self.rows[index]) >= self.field_count
            )
        if header_index is None:
            return self._build_layout_without_header()
        return self._build_layout_with_header(header_index)

    def _align_short_header(self) -> int | None:
        """Prepend an empty label to a header that does not name the row labels, as in R's files.

        Returns the index of that header, or None if there is none.
        """
        short_indices = list(
            takewhile(lambda index: len(self.rows[index]) < self.field_count, self.nonempty_indices)
        )
        if not short_indices:
            return None
        header_index = short_indices[-1]
        labels = self.rows[header_index]
        # One name above two fields may be a title, or name numbers with decimal commas.
        if len(labels) < 2 or len(labels) != self.field_count - 1:
            return None
        if not all(labels) or not any(map(is_word, labels)):
            return None
        start_row = self.nonempty_indices[len(short_indices)]
        # Rows that end with a delimiter also have one field more than their header.
        if len(labels) not in self._find_nonempty_fields(start_row):
            return None
        # Concatenated tables repeat their row labels, so only the first table is tested.
        first_table_rows = takewhile(lambda row: row != labels, self.original_rows[start_row:])
        if not _are_row_labels([row[0] for row in first_table_rows if any(row)]):
            return None
        self.rows[header_index] = ["", *labels]
        return header_index

    def _build_layout_without_header(self) -> TableLayout:
        first_index = self.nonempty_indices[0]
        start_row = next(
            (index for index in self.nonempty_indices if self._is_data_row(self.rows[index])),
            first_index,
        )
        # This may be one column of numbers with decimal commas, under its name.
        if start_row != first_index and self.field_count == 2 and len(self.rows[first_index]) == 1:
            raise ValueError(
                f"{self.path} starts with one name, but its rows split into two fields. If it has "
                "one column, quote its values; if it has two, name both."
            )
        diagnostics = self._diagnose_title_rows(start_row)
        if self.matches_expected_count:
            column_count = self.field_count
        else:
            column_count = max(self._find_nonempty_fields(start_row), default=0) + 1
        column_names = generate_default_names(column_count, self.expected_names)
        diagnostics.append(create_diagnostic("no_header", path=self.path, columns=column_names))
        return TableLayout(
            start_row=start_row,
            field_count=self.field_count,
            field_indices=list(range(column_count)),
            column_names=column_names,
            diagnostics=diagnostics,
            has_total_level=self._has_total_level(start_row),
        )

    def _build_layout_with_header(self, header_index: int) -> TableLayout:
        diagnostics = self._diagnose_title_rows(header_index)
        if len(self.rows[header_index]) > len(self.original_rows[header_index]):
            diagnostics.append(create_diagnostic("row_labels_inferred", path=self.path))
        start_row = header_index + 1
        units = None
        if start_row < self.nonempty_indices[-1] and self._is_units_row(start_row):
            units = self.rows[start_row]
            diagnostics.append(create_diagnostic("units_row_skipped", path=self.path))
            start_row += 1
        nonempty_fields = self._find_nonempty_fields(start_row)
        labels = self._read_header_labels(header_index)
        if len(labels) <= max(nonempty_fields, default=-1):
            raise ValueError(
                f"The header of {self.path} has {len(labels)} names, "
                f"but its rows have {self.field_count} fields."
            )
        field_indices = [
            field for field, label in enumerate(labels) if label or field in nonempty_fields
        ]
        column_names = [labels[field] or f"Unnamed: {field}" for field in field_indices]
        return TableLayout(
            start_row=start_row,
            field_count=max(self.field_count, field_indices[-1] + 1),
            field_indices=field_indices,
            column_names=deduplicate_names(column_names),
            diagnostics=diagnostics,
            has_total_level=self._has_total_level(start_row),
            preamble=self._build_preamble(header_index, units),
        )

    def _build_preamble(self, header_index: int, units: TextRow | None) -> Preamble | None:
        """Return the rows above the data, or None if a data row could equal the header."""
        header = self.rows[header_index]
        data_rows = self.rows[header_index + 1 :]
        has_unique_name = any(
            is_word(label) and not _has_cell(data_rows, field, label)
            for field, label in enumerate(header)
        )
        is_distinct_from_data = (
            has_unique_name
            or self._find_word_fields(header)
            or self._is_integer_header(header, data_rows[:_SAMPLE_ROW_COUNT])
        )
        if not is_distinct_from_data:
            return None
        return Preamble(
            path=self.path,
            titles=[row for row in self.rows[:header_index] if any(row)],
            header_index=header_index,
            header=header,
            units=units,
            has_totals=not self._has_total_level(header_index + 1),
        )

    def _has_total_level(self, start_row: int) -> bool:
        """Return whether data follows a label such as "Total", which is then an ordinary level."""
        return any(
            any(next_row) and self._is_data_row(next_row) and not is_totals_row(next_row)
            for row, next_row in pairwise(self.rows[start_row:])
            if is_totals_row(row)
        )

    def _diagnose_title_rows(self, table_start_row: int) -> list[Diagnostic]:
        """Return a diagnostic for the non-empty rows above `table_start_row`, if there are any."""
        first_index = self.nonempty_indices[0]
        if table_start_row <= first_index:
            return []
        title = " ".join(filter(None, self.rows[first_index]))[:_MAX_TITLE_LENGTH]
        diagnostic = create_diagnostic(
            "title_rows_skipped", path=self.path, row_count=table_start_row, title=title
        )
        return [diagnostic]

    def _find_nonempty_fields(self, start_row: int) -> set[int]:
        """Return the indices of the fields that are non-empty in some row from `start_row` on."""
        return {
            field
            for row in self.rows[start_row:]
            for field, cell in enumerate(row[: self.field_count])
            if cell
        }

    def _find_word_fields(self, row: TextRow) -> list[int]:
        """Return the indices of the value fields in which `row` has a word."""
        return [field for field in self.value_fields if field < len(row) and is_word(row[field])]

    def _is_data_row(self, row: TextRow) -> bool:
        is_title = self.field_count > 1 and is_word(row[0]) and not any(row[1:])
        if is_title or len(row) < self.field_count - 1:
            return False
        return 2 * len(self._find_word_fields(row)) <= len(self.value_fields)

    def _is_units_row(self, index: int) -> bool:
        """Return whether a row holds measurement units: words, and no values, in value fields.

        A dash is the unit of a dimensionless column, unless it marks missing values further down.
        """
        row = self.rows[index]
        if any(row) and _DASHES.issuperset(filter(None, row)):
            return all(map(_DASHES.isdisjoint, self.rows[index + 1 :]))
        if len(self.value_fields) < 2:
            return False
        cells = [row[field] for field in self.value_fields if field < len(row)]
        return any(map(is_word, cells)) and not any(map(_is_value, cells))

    def _find_header(self) -> int | None:
        """Return the index of the row that names the columns, or None if there is none."""
        expected_keys = {
            normalize_text(name) for name in self.expected_names or () if not name.isdecimal()
        }
        if expected_keys:
            for index in self.nonempty_indices:
                if 2 * _count_matching_names(self.rows[index], expected_keys) > len(expected_keys):
                    return index

        cell_counts = {
            index: count_nonempty_cells(self.rows[index]) for index in self.nonempty_indices
        }
        max_cell_count = max(cell_counts.values())
        # A dense row has over half as many cells as the fullest row, and two or more if possible.
        min_dense_count = min(max_cell_count, max(2, max_cell_count // 2 + 1))
        dense_indices = [index for index, count in cell_counts.items() if count >= min_dense_count]
        first_dense_index = dense_indices[0]

        if not self.value_fields:
            return None if self._is_text_data(first_dense_index) else first_dense_index

        data_start_row = next(
            (index for index in dense_indices if not self._find_word_fields(self.rows[index])),
            len(self.rows),
        )
        scores = self._score_header_candidates(data_start_row, max_cell_count)
        if scores:
            return max(scores, key=scores.__getitem__)
        dense_rows = [self.rows[index] for index in dense_indices[:_SAMPLE_ROW_COUNT]]
        if len(dense_rows) > 1 and self._is_integer_header(dense_rows[0], dense_rows[1:]):
            return first_dense_index
        return None

    def _is_text_data(self, index: int) -> bool:
        """Return whether the first row of a table without values is data, and not a header."""
        row = self.rows[index]
        if self.expected_names:
            if _count_matching_names(row, set(map(normalize_text, self.expected_names))):
                return False
            # A model has numbered columns if its training file had no header.
            if self.matches_expected_count or all(map(str.isdecimal, self.expected_names)):
                return True
        data_rows = self.rows[index + 1 :]
        recurring_count = 0
        novel_count = 0
        for field, cell in enumerate(row):
            column = [data_row[field] for data_row in data_rows if field < len(data_row)]
            cells = list(filter(is_word, column))
            levels = set(cells)
            # A constant column may mark presence with its own name, and identifiers never recur.
            if len(levels) < 2 or not is_word(cell):
                continue
            if cell in levels:
                recurring_count += 1
            elif 2 * len(levels) <= len(cells):
                novel_count += 1
        return recurring_count > novel_count and recurring_count >= min(2, self.field_count)

    def _score_header_candidates(
        self, data_start_row: int, max_cell_count: int
    ) -> dict[int, tuple[int, bool, int, int]]:
        """Return a sort key for each possible header above `data_start_row`, by row index."""
        data_rows = self.rows[data_start_row:]
        scores = {}
        for nonempty_rows_above, index in enumerate(self.nonempty_indices):
            if index >= data_start_row:
                break
            row = self.rows[index]
            # A word that recurs further down its column is a level, such as "5more".
            names = {
                row[field]
                for field in self._find_word_fields(row)
                if not _has_cell(data_rows, field, row[field])
            }
            spans_narrow_table = len(row) >= self.field_count and max_cell_count <= 2
            if names and (count_nonempty_cells(row) > 1 or spans_narrow_table):
                unique_cell_count = len(set(row[: self.field_count]) - {""})
                # The tie-breakers treat comments, and rows above an empty row, as titles.
                is_comment = row[0].startswith("#")
                empty_rows_above = index - nonempty_rows_above
                name_score = len(names) + unique_cell_count
                scores[index] = (name_score, not is_comment, empty_rows_above, -index)
        return scores

    def _is_integer_header(self, row: TextRow, data_rows: Sequence[TextRow]) -> bool:
        """Return whether `row` has consecutive integers, such as years, above non-integer data."""
        fields = [field for field in self.value_fields if field < len(row) and row[field]]
        labels = [row[field] for field in fields]
        if len(labels) < _MIN_INTEGER_HEADER_LENGTH or not labels[0].isdecimal():
            return False
        consecutive_labels = [str(int(labels[0]) + offset) for offset in range(len(labels))]
        data_cells = [
            data_row[field] for data_row in data_rows for field in fields if field < len(data_row)
        ]
        integer_count = sum(cell.lstrip("-").isdecimal() for cell in data_cells)
        return labels == consecutive_labels and 2 * integer_count < len(data_cells)

    def _read_header_labels(self, header_index: int) -> list[str]:
        """Return the label of each field in the header, or "" for a field that has none."""
        labels = [unicodedata.normalize("NFC", cell) for cell in self.rows[header_index]]
        # `numpy.savetxt` writes its header as a comment.
        if labels[0] == "#" and len(labels) == self.field_count + 1:
            del labels[0]
        # The label of a vertically merged cell is stored in the row of group titles above.
        group_titles = self.rows[header_index - 1] if header_index > 0 else ()
        if len(group_titles) == len(labels) and count_nonempty_cells(group_titles) > 1:
            labels = [label or title for label, title in zip(labels, group_titles, strict=True)]
        return labels


def _is_value(cell: str) -> bool:
    return cell not in NUMERIC_MISSING_MARKERS and not is_word(cell)


def _sample_last_rows(rows: Sequence[TextRow]) -> list[TextRow]:
    """Return some of the last non-empty rows, which are the least likely to be titles."""
    nonempty_rows = [row for row in rows if any(row)]
    return nonempty_rows[len(nonempty_rows) // 2 :][-_SAMPLE_ROW_COUNT:]


def _clear_duplicate_word_rows(rows: Sequence[TextRow]) -> list[TextRow]:
    """Empty each duplicate row that has a word, so that a repeated header is not taken for data."""
    previous_rows = set()
    cleared_rows: list[TextRow] = []
    for row in rows:
        # Each concatenated file may start with a byte-order mark.
        key = "\0".join(row).removeprefix("\ufeff")
        is_duplicate = key in previous_rows and any(map(is_word, row))
        cleared_rows.append([] if is_duplicate else row)
        previous_rows.add(key)
    return cleared_rows


def _are_row_labels(labels: Sequence[str]) -> bool:
    """Return whether `labels` are words, or are unique values other than fractions."""
    if not _has_value_majority(labels):
        return True
    has_fractions = any(map(_DECIMAL_FRACTION_REGEX.fullmatch, labels))
    return not has_fractions and len(set(labels)) == len(labels)


def _has_value_majority(cells: Sequence[str]) -> bool:
    """Return whether `cells` contains more values than words."""
    present_cells = [cell for cell in cells if cell not in NUMERIC_MISSING_MARKERS]
    return 2 * sum(map(is_word, present_cells)) < len(present_cells)


def _has_cell(rows: Sequence[TextRow], field: int, cell: str) -> bool:
    """Return whether any of `rows` has `cell` at the index `field`."""
    return cell in [row[field] for row in rows if field < len(row)]


def _count_matching_names(row: TextRow, normalized_names: set[str]) -> int:
    return len(normalized_names.intersection(map(normalize_text, row)))
