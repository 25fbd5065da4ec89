"""Tracking of the missing-value codes and the missing cells of a set of files."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.data import (
    MissingCode,
    detect_missing_codes,
    find_candidate_codes,
    is_consistent_with_target_trend,
)

# For each column name, the number of missing cells by marker. Only text columns distinguish their
# markers: all other missing cells are counted under "".
type MissingCellCounts = dict[str, Counter[str]]

_MAX_SUBSAMPLE_ROW_COUNT = 1000


class MissingCodeTracker:
    """Track the missing-value codes in effect, specified or inferred from the first rows (head).

    Columns are identified by their index in `column_names`.
    """

    def __init__(self, codes: list[MissingCode], column_names: list[str]) -> None:
        self.codes = codes
        # For each inferred code, the number of columns in which it occurs.
        self.inferred_column_counts: dict[float, int] = {}
        self._column_names = column_names
        # For each numeric column, a subsample of the head, followed by its minimum and maximum.
        self._head_samples: dict[int, np.ndarray] = {}

    def infer_codes(self, head_columns: dict[int, np.ndarray]) -> None:
        """Infer the codes from the first rows of the numeric columns."""
        self.codes = self._detect_codes(head_columns)
        for index, values in head_columns.items():
            extremes = [np.fmin.reduce(values), np.fmax.reduce(values)]
            self._head_samples[index] = np.append(_subsample_rows(values), extremes)
        for code in self.codes:
            self.inferred_column_counts[code.value] = sum(
                code.value in values and self._column_names[index] not in code.exempt_columns
                for index, values in head_columns.items()
            )

    def reject_informative_codes(self, features: np.ndarray, targets: np.ndarray) -> None:
        """Discard each inferred code at which a target follows its trend in some feature."""
        inferred_codes = [code for code in self.codes if code.value in self.inferred_column_counts]
        for code in inferred_codes:
            masked_targets = np.where(targets == code.value, np.nan, targets)
            if any(
                is_consistent_with_target_trend(code.value, column, masked_targets)
                for column in features.T
            ):
                self.codes.remove(code)
                del self.inferred_column_counts[code.value]

    def mask_codes(self, column_index: int, array: pa.Array) -> pa.Array:
        """Replace the codes in a numeric column by null, unless the column is exempt from them."""
        column_name = self._column_names[column_index]
        code_values = [code.value for code in self.codes if column_name not in code.exempt_columns]
        if not code_values:
            return array
        return pc.if_else(pc.is_in(array, pa.array(code_values, array.type)), None, array)

    def check_for_new_codes(
        self, frame: pd.DataFrame, column_indices: Iterable[int], path: str
    ) -> None:
        """Raise if `frame` has a code that the head did not show. Only inferred codes are checked.

        `column_indices` identifies each column of `frame`.
        """
        frame_positions = {
            index: position
            for position, index in enumerate(column_indices)
            if index in self._head_samples
        }
        if not frame_positions or len(frame) == 0:
            return
        if len(frame_positions) != frame.shape[1]:
            frame = frame.iloc[:, list(frame_positions.values())]
        matrix = frame.to_numpy()

        # Two cheap tests on a subsample precede the test on all rows.
        head_extremes = np.transpose([self._head_samples[index][-2:] for index in frame_positions])
        sample = np.vstack([_subsample_rows(matrix), head_extremes])
        candidates = find_candidate_codes(np.fmin.reduce(sample), np.fmax.reduce(sample))
        if {code.value for code in self.codes}.issuperset(candidates):
            return
        if not self._find_new_codes(_subsample_rows(matrix), frame_positions):
            return
        new_codes = self._find_new_codes(matrix, frame_positions)
        if new_codes:
            raise ValueError(
                f"After the first rows of {path}, {new_codes[0]:g} is repeated far outside the "
                "range of several columns. If it is a missing-value code, list it in the missing "
                "option; otherwise, set that option to an empty list."
            )

    def _find_new_codes(self, matrix: np.ndarray, column_indices: Iterable[int]) -> list[float]:
        """Return the codes that are detected only once `matrix` is appended to the head."""
        columns = {
            index: np.concatenate([self._head_samples[index], values])
            for index, values in zip(column_indices, matrix.T, strict=True)
        }
        known_values = {code.value for code in self.codes}
        new_values = []
        for code in self._detect_codes(columns):
            # A value that occurred in several columns of the head has already been evaluated.
            head_column_count = sum(code.value in sample for sample in self._head_samples.values())
            if code.value not in known_values and head_column_count < 2:
                new_values.append(code.value)
        return new_values

    def _detect_codes(self, columns: dict[int, np.ndarray]) -> list[MissingCode]:
        column_names = [self._column_names[index] for index in columns]
        return detect_missing_codes(list(columns.values()), column_names)


def diagnose_missing_cells(missing_counts: MissingCellCounts) -> Iterator[Diagnostic]:
    """Yield diagnostics for the missing cells by column, and for text that was read as missing."""
    column_totals = Counter({name: counts.total() for name, counts in missing_counts.items()})
    if column_totals:
        columns = [
            {"column": name, "cell_count": count} for name, count in column_totals.most_common()
        ]
        yield create_diagnostic("missing_cells", cell_count=column_totals.total(), columns=columns)
    markers = [
        {"column": name, "marker": marker, "cell_count": count}
        for name, marker_counts in missing_counts.items()
        for marker, count in marker_counts.items()
        if marker
    ]
    if markers:
        yield create_diagnostic("text_read_as_missing", markers=markers)


def _subsample_rows(values: np.ndarray) -> np.ndarray:
    """Return a strided view of at most `_MAX_SUBSAMPLE_ROW_COUNT` rows."""
    stride = 1 + len(values) // _MAX_SUBSAMPLE_ROW_COUNT
    return values[::stride]
