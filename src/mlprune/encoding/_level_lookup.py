"""The lookup from a categorical column's levels to the values of its network inputs."""

from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

import numpy as np

from mlprune._utils import format_truncated_list
from mlprune.data import BadValueError, CategoryMatcher, Table, is_missing, to_level_name
from mlprune.encoding._features import CategoricalFeature

# A batch is rejected if this many rows, and this fraction of its non-missing rows, are unseen.
_MIN_REJECTED_ROW_COUNT = 100
_MIN_REJECTED_FRACTION = 0.95
# More unseen levels than this multiple of the known ones are new entities, not misspellings.
_MAX_MISSPELLED_LEVEL_RATIO = 2
_MAX_LISTED_LEVELS = 5
# The input index that pads a scatter pass, for a level that sets no input in that pass.
_NO_INPUT = -1


class _IndexByCell(dict[object, int]):
    """Maps a cell to its level index, or raises KeyError if the cell needs a conversion."""

    def __init__(self, matcher: CategoryMatcher, numeric_levels: np.ndarray | None) -> None:
        self._matcher = matcher
        self._is_text = numeric_levels is None
        self[None] = len(matcher.exact_indices) + 1
        if numeric_levels is not None:
            for number in numeric_levels.tolist():
                self[number] = matcher.find_index(to_level_name(number))
            return
        self.update(matcher.exact_indices)
        for number, index in matcher.index_by_number.items():
            # As dictionary keys, True and False equal 1 and 0.
            if number not in (0, 1) or matcher.find_index(str(bool(number))) == index:
                self[number] = index

    def __missing__(self, cell: object) -> int:
        if self._is_text and isinstance(cell, str):
            return self._matcher.find_index(cell)
        if is_missing(cell):
            return self[None]
        raise KeyError(cell)


class LevelLookup:
    """The values that each level of one column gives to that column's network inputs.

    A row's level index is the index of its level in `levels`. Two more indices follow those:
    `len(levels)` for an unknown level, and `len(levels) + 1` for a missing cell.

    Attributes
    ----------
    input_indices, features : the column's network inputs, and their features.
    levels : the known levels.
    is_exact : whether a level must be spelled exactly as it was in training.
    matcher : finds the index of a level.
    index_by_level : the index of each level, by its exact spelling.
    numeric_levels : the levels as numbers if the column is numeric, and otherwise None.
    fallback_values : the inputs for an unknown level (row 0) and for a missing cell (row 1). NaN
        makes that case an error.
    entries_by_level : for each level index, the (input index, value) pairs that it sets.
    scatter_passes : those entries as pairs of arrays over the level indices. Each pass sets at most
        one input of every row, so a one-hot column needs only one.
    """

    def __init__(
        self,
        features_by_input: dict[int, CategoricalFeature],
        levels: Sequence[str],
        is_numeric: bool,
    ) -> None:
        self.input_indices = list(features_by_input)
        self.features = list(features_by_input.values())
        self.levels = levels
        self.is_exact = any(feature.matches_exactly for feature in self.features)
        self.matcher = CategoryMatcher(levels, self.is_exact)
        self.index_by_level = self.matcher.exact_indices
        self.numeric_levels = np.array(levels, float) if is_numeric else None
        fallback_pairs = [(feature.unknown_fill, feature.fill) for feature in self.features]
        self.fallback_values = np.array(fallback_pairs, float).T
        lacks_fallback = np.isnan(self.fallback_values).any(axis=1)
        self._invalid_level_indices = (len(levels) + np.flatnonzero(lacks_fallback)).tolist()

        self.entries_by_level: list[list[tuple[int, float]]] = [[] for _ in range(len(levels) + 2)]
        for input_index, feature in features_by_input.items():
            for level, value in feature.level_values.items():
                self.entries_by_level[self.index_by_level[level]].append((input_index, value))

        self.scatter_passes: list[tuple[np.ndarray, np.ndarray]] = []
        for entries in zip_longest(*self.entries_by_level, fillvalue=(_NO_INPUT, 0.0)):
            input_indices, values = zip(*entries, strict=True)
            self.scatter_passes.append((np.array(input_indices), np.array(values)))

    def get_level_values(self, feature: CategoricalFeature) -> np.ndarray:
        """Return the value of `feature` for each of `levels`."""
        return np.array([feature.level_values.get(level, 0.0) for level in self.levels])

    def compute_level_indices(self, table: Table, column_index: int) -> np.ndarray:
        """Return the level index of each row, for the column at `column_index` of `table`."""
        if listing := table.list_cells(column_index):
            codes, cells = listing
            if codes is not None:
                cells.append(None)  # The code -1 selects this.
            try:
                indices = np.fromiter(map(self._index_by_cell.__getitem__, cells), np.int64)
                return indices if codes is None else indices.take(codes)
            except KeyError, TypeError:
                pass  # Some cell must be converted, or is invalid.
        codes, table_levels = self._factorize_column(table, column_index)
        # A missing cell has the code -1, which selects the last entry.
        missing_index = len(self.levels) + 1
        index_by_code = np.array([*map(self.matcher.find_index, table_levels), missing_index])
        return index_by_code[codes]

    def check_unseen_fraction(
        self, table: Table, column_index: int, level_indices: np.ndarray
    ) -> None:
        """Raise `ValueError` if a large batch appears to spell the column's levels differently."""
        unknown_index = len(self.levels)
        unseen_mask = level_indices == unknown_index
        unseen_count = unseen_mask.sum()
        observed_count = (level_indices <= unknown_index).sum()
        if unseen_count < max(_MIN_REJECTED_ROW_COUNT, _MIN_REJECTED_FRACTION * observed_count):
            return
        codes, table_levels = self._factorize_column(table, column_index)
        unseen_levels = [table_levels[code] for code in np.unique(codes[unseen_mask])]
        if len(unseen_levels) <= _MAX_MISSPELLED_LEVEL_RATIO * len(self.levels):
            raise ValueError(
                f"In {unseen_count:,} of {len(level_indices):,} rows, column "
                f"{table.get_column_label(column_index)!r} has levels that were not seen in "
                f"training: {_format_levels(unseen_levels)}. The known levels are "
                f"{_format_levels(self.levels)}. Use the same spelling or, if the levels are new, "
                "leave those cells empty."
            )

    def read_valid_level_indices(self, table: Table, column_index: int) -> np.ndarray:
        """Return the level indices, or raise `BadValueError` for a cell that has no inputs."""
        level_indices = self.compute_level_indices(table, column_index)
        for invalid_index in self._invalid_level_indices:
            invalid_rows = np.flatnonzero(level_indices == invalid_index)
            if len(invalid_rows):
                raise self._create_cell_error(table, column_index, int(invalid_rows[0]))
        return level_indices

    def list_all_entries(self) -> list[list[tuple[int, float]]]:
        """Return `entries_by_level`, with the inputs of an unknown level and of a missing cell."""
        fallback_entries = [
            [entry for entry in zip(self.input_indices, values, strict=True) if entry[1] != 0]
            for values in self.fallback_values.tolist()
        ]
        return self.entries_by_level[: len(self.levels)] + fallback_entries

    @cached_property
    def _index_by_cell(self) -> _IndexByCell:
        return _IndexByCell(self.matcher, self.numeric_levels)

    def _factorize_column(self, table: Table, column_index: int) -> tuple[np.ndarray, list[str]]:
        # Merging spellings here would make a row's level depend on the other rows of its batch.
        return table.factorize_levels(column_index, self.numeric_levels is not None, is_exact=True)

    def _create_cell_error(self, table: Table, column_index: int, row_index: int) -> BadValueError:
        """Create the error for a missing cell or an unknown level that has no fallback value."""
        codes, table_levels = self._factorize_column(table, column_index)
        code = codes[row_index]
        description = "NaN" if code < 0 else f"the unknown level {table_levels[code]!r}"
        return BadValueError(description, row_index, table.get_column_label(column_index))


def _format_levels(levels: Sequence[str]) -> str:
    return format_truncated_list([repr(level) for level in levels], _MAX_LISTED_LEVELS)
