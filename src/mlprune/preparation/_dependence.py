"""Dependence between rows: sample groups or a time order, specified by the user or detected."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from mlprune._utils import ColumnKey, Diagnostic, create_diagnostic
from mlprune.data import CATEGORICAL, DATE, Table, TableLike, take_rows
from mlprune.encoding import is_identifier_name
from mlprune.preparation._raw_data import RawData
from mlprune.preparation._sort_keys import compute_sort_keys
from mlprune.preparation._stream_arrays import RowFilter

# A column named like an identifier, but with fewer distinct values, is a category code.
_MIN_GROUP_COUNT = 10
# NumPy converts NaN in a list of strings to "nan".
_MISSING_GROUP_LABELS = ("", "nan")


@dataclass
class SampleDependence:
    """The sample groups and the time order that a split of the rows must respect.

    `sample_groups` and `order_keys` are None or have one entry per row. `excluded_columns` has the
    columns that define them and so must not be inputs. `diagnostics` reports what was detected.
    `group_column`, `group_labels` and `order_column` are their sources, for the rows of a stream.
    """

    sample_groups: np.ndarray | None = None
    order_keys: np.ndarray | None = None
    is_ordered_by_date: bool = False
    excluded_columns: dict[int, Diagnostic] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    group_column: int | None = None
    group_labels: np.ndarray | None = None
    order_column: int | None = None

    @classmethod
    def from_options(
        cls,
        raw_data: RawData,
        groups: ArrayLike | None,
        group_by: ColumnKey | None,
        order_by: ColumnKey | None,
    ) -> SampleDependence:
        """Resolve the dependence that the user specified. `order_by="auto"` specifies none."""
        if groups is not None and group_by is not None:
            raise ValueError(
                f"Pass groups or group_by, not both: got groups and group_by={group_by!r}."
            )
        table = raw_data.table
        dependence = cls()
        if groups is not None:
            labels = raw_data.align_row_values(groups, "groups")
            dependence.group_labels = np.asarray(groups)
            dependence.sample_groups = _number_groups(*Table(labels[:, None]).factorize(0))
        elif group_by is not None:
            (column_index,) = table.resolve_columns([group_by], "group_by")
            dependence.sample_groups = _number_groups(*table.factorize_levels(column_index))
            dependence.group_column = column_index
            dependence.excluded_columns[column_index] = create_diagnostic("group_by_column")

        # A column named "rows" or "auto" takes precedence over the keyword.
        is_keyword = order_by in ("rows", "auto") and order_by not in (table.column_names or ())
        if is_keyword and order_by == "rows":
            dependence.order_keys = raw_data.row_indices
        elif not is_keyword and order_by is not None:
            (column_index,) = table.resolve_columns([order_by], "order_by")
            dependence.order_keys = compute_sort_keys(table, column_index)
            dependence.order_column = column_index
            dependence.is_ordered_by_date = column_index in find_date_columns(table)
            dependence.excluded_columns[column_index] = create_diagnostic("order_by_column")
        return dependence

    def detect_identifier_groups(self, table: Table, feature_columns: Collection[int]) -> None:
        """Group ungrouped rows by a column that is named like an identifier and has repeats.

        If several columns qualify, the one with the most distinct values is used. Those in
        `feature_columns` never do.
        """
        if self.sample_groups is not None:
            return
        distinct_counts = {}
        for column_index, name in enumerate(table.column_names or ()):
            if not is_identifier_name(name) or column_index in feature_columns:
                continue
            codes, labels = table.factorize(column_index)
            if _MIN_GROUP_COUNT <= len(labels) < np.count_nonzero(codes >= 0):
                distinct_counts[column_index] = len(labels)
        if not distinct_counts:
            return
        column_index = max(distinct_counts, key=distinct_counts.__getitem__)
        self.sample_groups = _number_groups(*table.factorize_levels(column_index))
        self.group_column = column_index
        self.excluded_columns[column_index] = create_diagnostic("group_identifier_column")
        self.diagnostics.append(
            create_diagnostic("grouped_by_identifier", column=table.get_column_label(column_index))
        )

    def detect_date_order(self, table: Table) -> None:
        """Order the rows by the first date column, if there is one."""
        date_columns = find_date_columns(table)
        if not date_columns:
            return
        self.order_keys = compute_sort_keys(table, date_columns[0])
        self.order_column = date_columns[0]
        self.is_ordered_by_date = True
        label = table.get_column_label(date_columns[0])
        self.diagnostics.append(create_diagnostic("split_by_date", column=label))

    def create_independence_filter(self, raw_data: RawData, held_out_rows: np.ndarray) -> RowFilter:
        """Return a filter for the rows of a stream that may train beside some held-out sample rows.

        Those are the rows of other groups, or else the rows that precede all of `held_out_rows`.
        """
        if not len(held_out_rows):
            return _accept_all_rows
        held_out = Table(take_rows(raw_data.table.data, held_out_rows))
        held_out_indices = raw_data.row_indices[held_out_rows]

        def get_group_labels(table: Table, row_indices: np.ndarray) -> tuple[np.ndarray, list[str]]:
            if self.group_labels is not None:
                return Table(self.group_labels[row_indices, None]).factorize_levels(0)
            assert self.group_column is not None
            return table.factorize_levels(self.group_column)

        def get_order_keys(table: Table, row_indices: np.ndarray) -> np.ndarray:
            if self.order_column is None:
                return row_indices
            return table.to_numeric([self.order_column])[:, 0]

        if self.sample_groups is not None:
            held_out_labels = set(get_group_labels(held_out, held_out_indices)[1])

            def filter_groups(chunk: TableLike, row_indices: np.ndarray) -> np.ndarray:
                codes, labels = get_group_labels(Table(chunk), row_indices)
                # The appended element applies to the code of a missing value, -1.
                return np.array([*(label not in held_out_labels for label in labels), True])[codes]

            return filter_groups
        if self.order_keys is None:
            return _accept_all_rows
        column_kinds = raw_data.table.infer_column_kinds()
        if self.order_column is not None and column_kinds[self.order_column] == CATEGORICAL:
            # The sort keys of text are ranks within one table.
            return lambda chunk, _: np.zeros(len(chunk), bool)
        first_key = np.fmin.reduce(get_order_keys(held_out, held_out_indices))
        return lambda chunk, row_indices: get_order_keys(Table(chunk), row_indices) < first_key


def _accept_all_rows(chunk: TableLike, row_indices: np.ndarray) -> np.ndarray:
    return np.ones(len(row_indices), bool)


def _number_groups(codes: np.ndarray, labels: Sequence[object]) -> np.ndarray:
    """Return a group index for each row of a factorized column.

    Nothing links the rows whose label is missing, so each of them forms a separate group.
    """
    # The appended element applies to the code of a missing value, -1.
    is_missing_code = np.array([*(str(label) in _MISSING_GROUP_LABELS for label in labels), True])
    missing_mask = is_missing_code[codes]
    return np.where(missing_mask, len(labels) - 1 + np.cumsum(missing_mask), codes)


def find_datetime_columns(table: Table) -> list[int]:
    """Return the indices of the date and time-of-day columns."""
    return [index for index, kind in enumerate(table.infer_column_kinds()) if kind == DATE]


def find_date_columns(table: Table) -> list[int]:
    """Return the indices of the date columns, which order the rows, unlike a time of day."""
    schemas = table.infer_column_schemas()
    return [index for index, schema in enumerate(schemas) if schema.timestamp_range is not None]
