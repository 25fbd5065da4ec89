"""The application of an `Encoding` to the rows of a table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mlprune import _kernels
from mlprune.data import BadValueError, ExpectedSchemas, Table, require_finite
from mlprune.encoding._power_transforms import apply_power_transforms, create_domain_error

if TYPE_CHECKING:
    from mlprune.encoding._encoding import Encoding

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


@dataclass(slots=True, kw_only=True)
class RowAnnotations:
    """The by-products of encoding some rows.

    Attributes
    ----------
    all_missing_mask : the rows that get no prediction because every used column is missing, or
        None if there are none.
    out_of_range_rows : by column name, the rows that are far outside the training range.
    unseen_level_rows : by column index, the rows that have an unknown level.
    level_indices : by column index, each row's level index, as in `LevelLookup`.
    exposures : the values of the exposure column, if there is one.
    """

    all_missing_mask: np.ndarray | None = None
    out_of_range_rows: dict[str, np.ndarray] = field(default_factory=dict)
    unseen_level_rows: dict[int, np.ndarray] = field(default_factory=dict)
    level_indices: dict[int, np.ndarray] = field(default_factory=dict)
    exposures: np.ndarray | None = None


@dataclass(slots=True, kw_only=True)
class EncodedRows(RowAnnotations):
    """The network inputs for some rows, with the by-products of encoding them.

    Attributes
    ----------
    inputs : the unscaled inputs, of shape (row count, input count).
    untransformed_values : by input index, the values before their power transforms.
    unclipped_values : the numeric columns as they were read, or None if they equal `inputs`.
    """

    inputs: np.ndarray
    untransformed_values: dict[int, np.ndarray] = field(default_factory=dict)
    unclipped_values: np.ndarray | None = None


class Encoder:
    """Encodes tables, with everything that depends only on the encoding computed once."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        rules = encoding.numeric_rules
        is_first_of_column = np.diff(rules.column_indices, prepend=-1) != 0
        # For each numeric rule, the position of its column among `_numeric_columns`.
        self._source_positions = np.cumsum(is_first_of_column) - 1
        self._numeric_columns: list[int] = rules.column_indices[is_first_of_column].tolist()
        if encoding.exposure_column is not None:
            self._numeric_columns.append(encoding.exposure_column)
        self._schemas = ExpectedSchemas(
            columns=tuple(map(encoding.get_column_schema, self._numeric_columns)),
            percent_divisor=encoding.schema.percent_divisor,
        )
        self._kernel_rules = _kernels.EncodingRules(
            len(encoding.inputs),
            np.column_stack([self._source_positions, rules.input_indices]),
            rules.to_kernel_matrix(),
            [lookup.list_all_entries() for lookup in encoding.level_lookups.values()],
        )
        self._last_location: tuple[object, list[int], list[int]] = (None, [], [])

        # The columns are the inputs themselves, either always or within these bounds.
        self._is_always_passthrough = False
        self._passthrough_bounds = None
        has_only_numeric_inputs = len(rules.input_indices) == len(encoding.inputs)
        if encoding.is_one_to_one and has_only_numeric_inputs and rules.missing_codes.size == 0:
            has_no_range = all(feature.training_max == np.inf for feature in encoding.inputs)
            self._is_always_passthrough = encoding.is_identity and has_no_range
            self._passthrough_bounds = (
                np.maximum(rules.in_range_low, rules.low),
                np.minimum(rules.in_range_high, rules.high),
            )

    def encode(self, table: Table, n_jobs: int | None, estimator_name: str | None) -> EncodedRows:
        """Encode `table`, which stays bound to the schema. The result may share its memory."""
        numeric_indices, level_indices = self._bind_table(table, estimator_name)
        thread_count = _kernels.resolve_thread_count(n_jobs)
        raw_values = table.to_numeric(numeric_indices)
        if self._is_always_passthrough:
            return EncodedRows(inputs=raw_values)
        if self._passthrough_bounds is not None:
            low, high = self._passthrough_bounds
            if table.is_within_bounds(low, high, thread_count):
                return EncodedRows(inputs=raw_values)

        numbers = list(raw_values.T)
        levels = self._read_levels(table, level_indices)
        kernel_encoder = self._create_kernel_encoder(table, numbers, levels)
        inputs = kernel_encoder.encode(thread_count)
        encoded = EncodedRows(inputs=inputs, unclipped_values=raw_values, level_indices=levels)
        self._annotate_rows(encoded, table, numbers, kernel_encoder)
        for input_index, feature in self._encoding.transformed_features.items():
            values = inputs[:, input_index].copy()
            encoded.untransformed_values[input_index] = values
            inputs[:, input_index] = apply_power_transforms(feature.transforms, values)
            invalid_rows = np.flatnonzero(~np.isfinite(inputs[:, input_index]))
            if len(invalid_rows):
                table_index = self._find_table_index(table, feature.column_index)
                column_label = table.get_column_label(table_index)
                raise create_domain_error(values, int(invalid_rows[0]), column_label)
        return encoded

    def predict(
        self,
        table: Table,
        run_kernel: Callable[..., Any],
        n_jobs: int | None,
        estimator_name: str | None,
    ) -> tuple[np.ndarray, RowAnnotations]:
        """Return the outputs of the network that has `run_kernel`, encoding a tile at a time."""
        may_be_inputs = self._passthrough_bounds is not None and type(table.data) is np.ndarray
        if not (may_be_inputs or self._encoding.transformed_features):
            numeric_indices, level_indices = self._bind_table(table, estimator_name)
            numbers = table.get_numeric_columns(numeric_indices)
            annotations = RowAnnotations(level_indices=self._read_levels(table, level_indices))
            kernel_encoder = self._create_kernel_encoder(table, numbers, annotations.level_indices)
            outputs = run_kernel(_kernels.predict_table, kernel_encoder, n_jobs)
            # If an input is not finite, the full encoding below identifies the cell.
            if outputs is not None:
                self._annotate_rows(annotations, table, numbers, kernel_encoder)
                return outputs, annotations
        encoded = self.encode(table, n_jobs, estimator_name)
        return run_kernel(_kernels.predict, encoded.inputs, n_jobs), encoded

    def _bind_table(self, table: Table, estimator_name: str | None) -> tuple[list[int], list[int]]:
        """Bind `table` to the schema, and return its indices of the numeric and level columns."""
        key = (table.column_names, table.column_count, estimator_name)
        cached_key, numeric_indices, level_indices = self._last_location
        if table.column_names is None or key != cached_key:
            table_indices = self._encoding.locate_columns(table, estimator_name)
            numeric_indices = table_indices[self._numeric_columns].tolist()
            level_indices = table_indices[list(self._encoding.level_lookups)].tolist()
            self._last_location = (key, numeric_indices, level_indices)
        table.bind_schemas(numeric_indices, self._schemas)
        return numeric_indices, level_indices

    def _find_table_index(self, table: Table, column_index: int) -> int:
        return int(self._encoding.locate_columns(table)[column_index])

    def _read_levels(self, table: Table, table_indices: list[int]) -> dict[int, np.ndarray]:
        lookups = self._encoding.level_lookups.items()
        return {
            column_index: lookup.read_valid_level_indices(table, table_index)
            for (column_index, lookup), table_index in zip(lookups, table_indices, strict=True)
        }

    def _create_kernel_encoder(
        self, table: Table, numbers: list[np.ndarray], levels: dict[int, np.ndarray]
    ) -> Any:
        is_float32 = bool(numbers) and all(column.dtype == _FLOAT32 for column in numbers)
        dtype = _FLOAT32 if is_float32 and not self._encoding.transformed_features else _FLOAT64
        return _kernels.TableEncoder(
            self._kernel_rules, numbers, list(levels.values()), table.row_count, dtype
        )

    def _annotate_rows(
        self,
        annotations: RowAnnotations,
        table: Table,
        numbers: list[np.ndarray],
        kernel_encoder: Any,
    ) -> None:
        """Record what the kernel flagged, or raise for an infinity or an unfilled missing cell."""
        encoding = self._encoding
        flags_by_position = kernel_encoder.get_flags()
        if flags_by_position:
            column_indices = self._numeric_columns + list(encoding.level_lookups)
            table_indices = encoding.locate_columns(table)
        for position, flags in flags_by_position.items():
            column_index = column_indices[position]
            row_indices = np.flatnonzero(flags)
            if position >= len(numbers):
                annotations.unseen_level_rows[column_index] = row_indices
                continue
            is_unfilled = flags[row_indices] & _kernels.CellFlag.UNFILLED
            flagged_values = np.where(is_unfilled, np.nan, numbers[position][row_indices])
            column_label = table.get_column_label(table_indices[column_index])
            require_finite(flagged_values[:, None], [column_label], row_indices)
            annotations.out_of_range_rows[encoding.column_names[column_index]] = row_indices

        observed_mask = kernel_encoder.observed_mask
        has_empty_rows = np.count_nonzero(observed_mask) < table.row_count
        if has_empty_rows and encoding.requires_observed_value and encoding.inputs:
            annotations.all_missing_mask = ~observed_mask
        if encoding.exposure_column is not None:
            annotations.exposures = numbers[-1].astype(np.float64)
            table_index = self._find_table_index(table, encoding.exposure_column)
            validate_exposures(annotations.exposures, table.get_column_label(table_index))

    def find_unseen_levels(
        self, table: Table, annotations: RowAnnotations
    ) -> dict[str, np.ndarray]:
        """Return the indices of the rows that have an unknown level, by column name.

        Raises `ValueError` if nearly every row of a large batch has one.
        """
        unseen_rows = {}
        for column_index, row_indices in annotations.unseen_level_rows.items():
            self._encoding.level_lookups[column_index].check_unseen_fraction(
                table,
                self._find_table_index(table, column_index),
                annotations.level_indices[column_index],
            )
            unseen_rows[self._encoding.column_names[column_index]] = row_indices
        return unseen_rows

    def extract_numbers(self, encoded: EncodedRows) -> dict[int, np.ndarray]:
        """Return the numeric columns as they were read, by index, with NaN for a missing value."""
        values = encoded.inputs if encoded.unclipped_values is None else encoded.unclipped_values
        numbers = dict(zip(self._numeric_columns, values.T, strict=True))
        rules = self._encoding.numeric_rules
        for codes in rules.missing_codes:
            for column_index, code in dict(zip(rules.column_indices, codes, strict=True)).items():
                column = numbers[column_index]
                numbers[column_index] = np.where(column == column.dtype.type(code), np.nan, column)
        return numbers

    def get_unclipped_values(self, encoded: EncodedRows, input_index: int) -> np.ndarray:
        """Return the values of one of the `clipped_features`, imputed but not clipped."""
        if encoded.unclipped_values is None:
            return encoded.inputs[:, input_index]
        rules = self._encoding.numeric_rules
        rule_index = int(np.searchsorted(rules.input_indices, input_index))
        values = encoded.unclipped_values[:, self._source_positions[rule_index]].astype(np.float64)
        missing_mask = np.isnan(values) | np.isin(values, rules.missing_codes[:, rule_index])
        return np.where(missing_mask, rules.fill[rule_index], values)


def validate_exposures(exposures: np.ndarray, column_label: int | str) -> None:
    """Raise `BadValueError` for the first exposure that is not positive and finite."""
    invalid_rows = np.flatnonzero(~((exposures > 0) & (exposures < np.inf)))
    if len(invalid_rows):
        row_index = int(invalid_rows[0])
        description = f"the exposure {exposures[row_index]:g}, which is not a positive number,"
        raise BadValueError(description, row_index, column_label)
