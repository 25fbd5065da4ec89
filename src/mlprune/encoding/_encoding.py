"""The encoding of a table's columns as the unscaled inputs of a network."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from mlprune.data import (
    CATEGORICAL,
    NUMERIC,
    ColumnSchema,
    Table,
    TableLike,
    TableSchema,
)
from mlprune.encoding._encoder import EncodedRows, Encoder
from mlprune.encoding._features import CategoricalFeature, EncodedFeature, NumericFeature
from mlprune.encoding._level_lookup import LevelLookup
from mlprune.encoding._numeric_rules import NumericRules, build_numeric_rules

if TYPE_CHECKING:
    from mlprune.data.files import Files


@dataclass(frozen=True)
class Encoding:
    """An immutable mapping from a table's columns to a network's inputs.

    Attributes
    ----------
    column_names, column_kinds : the name and the kind of every column, used or not.
    has_column_names : whether the names came from the table, and were not generated.
    inputs : the feature of each network input. The inputs of one column are adjacent.
    levels : by column index, the known levels.
    requires_observed_value : whether a row in which every column is missing gets no prediction.
    schema : the types and formats of the training columns, to which new rows are converted.
    exposure_column : the column that multiplies the predictions. It is used, but has no input.
    background : the unscaled inputs of some centroids of the training rows, or None.
    """

    column_names: tuple[str, ...]
    has_column_names: bool
    column_kinds: tuple[str, ...]
    inputs: tuple[EncodedFeature, ...]
    levels: dict[int, tuple[str, ...]] = field(default_factory=dict, hash=False)
    requires_observed_value: bool = False
    schema: TableSchema = field(default_factory=TableSchema)
    exposure_column: int | None = None
    background: np.ndarray | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        column_count = len(self.column_names)
        if len(self.column_kinds) != column_count:
            raise ValueError(
                f"column_kinds has {len(self.column_kinds)} entries for {column_count} columns."
            )
        used_columns = self.used_columns.tolist()
        for column_index in used_columns:
            if not 0 <= column_index < column_count:
                raise ValueError(
                    f"inputs refers to column {column_index}, but there are {column_count} columns."
                )
        if len(set(used_columns)) != len(used_columns):
            raise ValueError(
                "The inputs of each column must be adjacent, and the exposure has none."
            )
        if self.background is not None and self.background.shape[1:] != (len(self.inputs),):
            raise ValueError(
                f"background has shape {self.background.shape}, but there are "
                f"{len(self.inputs)} inputs."
            )

        level_sets = {column_index: set(levels) for column_index, levels in self.levels.items()}
        for feature in self.inputs:
            if not feature.has_levels:
                continue
            known_levels = level_sets.get(feature.column_index)
            if known_levels is None or not known_levels.issuperset(feature.level_values):
                raise ValueError(
                    f"levels lacks a level that an input of column {feature.column_index} uses."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the fields are pickled, without the cached properties.
        return Encoding, tuple(getattr(self, attribute.name) for attribute in fields(self))

    @staticmethod
    @lru_cache(16)
    def create_identity(column_count: int, column_names: tuple[str, ...] | None = None) -> Encoding:
        """Create the encoding in which each numeric column is one input, unchanged."""
        return Encoding(
            column_names=column_names or generate_column_names(column_count),
            has_column_names=column_names is not None,
            column_kinds=(NUMERIC,) * column_count,
            inputs=tuple(NumericFeature(column_index=index) for index in range(column_count)),
        )

    @property
    def missing_markers(self) -> tuple[Any, ...]:
        """The markers and the codes of a missing value in the training files."""
        return self.schema.missing_markers

    @cached_property
    def input_columns(self) -> np.ndarray:
        """The index of each input's source column."""
        return np.array([feature.column_index for feature in self.inputs], int)

    @cached_property
    def used_columns(self) -> np.ndarray:
        """The indices of the columns that have inputs, in their order, and of any exposure."""
        column_indices = [index for index, _ in groupby(self.input_columns.tolist())]
        if self.exposure_column is not None:
            insort(column_indices, self.exposure_column)
        return np.array(column_indices, int)

    @property
    def exposure_position(self) -> int | None:
        """The position of the exposure among `used_columns`, or None if there is none."""
        if self.exposure_column is None:
            return None
        return self.used_columns.tolist().index(self.exposure_column)

    @cached_property
    def input_directions(self) -> np.ndarray:
        """The monotonic constraint on each input: 1, -1, or 0 for none."""
        return np.array([feature.direction for feature in self.inputs], int)

    @cached_property
    def used_column_names(self) -> tuple[str, ...]:
        """The names of `used_columns`."""
        return tuple(self.column_names[index] for index in self.used_columns)

    @cached_property
    def required_columns(self) -> list[int]:
        """The indices of the used columns whose values are read, which a table must contain."""
        read_columns = {feature.column_index for feature in self.inputs if feature.is_column_read}
        return [
            column_index
            for column_index in self.used_columns.tolist()
            if column_index in read_columns or column_index == self.exposure_column
        ]

    @property
    def input_names(self) -> list[str] | None:
        """The name of each input, or None if the inputs are just columns that have no names.

        Knots repeat the name of their column.
        """
        if not self.has_column_names:
            has_one_input_per_column = len(self.used_columns) == len(self.inputs)
            if has_one_input_per_column or all(feature.is_plain_numeric for feature in self.inputs):
                return None
        return [
            feature.format_name(self.column_names[feature.column_index]) for feature in self.inputs
        ]

    @cached_property
    def numeric_features(self) -> dict[int, NumericFeature]:
        """The features that encode the value of a numeric column, by input index."""
        return {
            index: feature
            for index, feature in enumerate(self.inputs)
            if isinstance(feature, NumericFeature)
        }

    @cached_property
    def transformed_features(self) -> dict[int, NumericFeature]:
        """The features that have power transforms, by input index."""
        return {
            index: feature for index, feature in self.numeric_features.items() if feature.transforms
        }

    @cached_property
    def clipped_features(self) -> dict[int, NumericFeature]:
        """The features that equal their column clipped to an interval, by input index."""
        return {
            index: feature
            for index, feature in self.numeric_features.items()
            if feature.is_plain_numeric and (feature.low > -np.inf or feature.high < np.inf)
        }

    @cached_property
    def knot_mask(self) -> np.ndarray:
        """A mask of the knots: the plain numeric inputs that follow another of the same column."""
        numeric_inputs = np.flatnonzero([feature.is_plain_numeric for feature in self.inputs])
        repeats_column = np.diff(self.input_columns[numeric_inputs]) == 0
        knot_inputs = numeric_inputs[1:][repeats_column]
        return np.isin(np.arange(len(self.inputs)), knot_inputs)

    @cached_property
    def parameter_counts(self) -> np.ndarray:
        """The number of parameters that each input stores: a knot's position, or level values."""
        return np.array([feature.parameter_count for feature in self.inputs], int)

    @property
    def clip_bounds(self) -> dict[str, np.ndarray]:
        """The keyword arguments with which a `Network` clips the `clipped_features` itself."""
        input_low = np.full(len(self.inputs), -np.inf)
        input_high = np.full(len(self.inputs), np.inf)
        for index, feature in self.clipped_features.items():
            input_low[index] = feature.low
            input_high[index] = feature.high
        return {"input_low": input_low, "input_high": input_high}

    @cached_property
    def level_lookups(self) -> dict[int, LevelLookup]:
        """The lookup of each column that has levels, by column index."""
        features_by_column: dict[int, dict[int, CategoricalFeature]] = {}
        for input_index, feature in enumerate(self.inputs):
            if isinstance(feature, CategoricalFeature):
                features_by_column.setdefault(feature.column_index, {})[input_index] = feature
        return {
            column_index: LevelLookup(
                features_by_input=features,
                levels=self.levels[column_index],
                is_numeric=self.column_kinds[column_index] != CATEGORICAL,
            )
            for column_index, features in features_by_column.items()
        }

    @cached_property
    def numeric_rules(self) -> NumericRules:
        """The imputation and clipping rules of the inputs that are read as numbers."""
        return build_numeric_rules(self.inputs, self.column_names, self.missing_markers)

    @cached_property
    def is_one_to_one(self) -> bool:
        """Whether each used column is one numeric input, at most imputed or clipped."""
        if len(self.used_columns) != len(self.inputs) or self.exposure_column is not None:
            return False
        return all(feature.is_plain_numeric for feature in self.inputs)

    @cached_property
    def is_identity(self) -> bool:
        """Whether each used column is one numeric input, with no imputation or clipping."""
        rules = self.numeric_rules
        imputes_or_clips = np.isfinite(np.stack([rules.fill, rules.low, rules.high])).any()
        return self.is_one_to_one and not imputes_or_clips and rules.missing_codes.size == 0

    @property
    def high_cardinality_columns(self) -> list[int]:
        """The indices of the columns that have a known level which sets no input."""
        return [
            column_index
            for column_index, lookup in self.level_lookups.items()
            if not all(lookup.entries_by_level[: len(lookup.levels)])
        ]

    @property
    def text_columns(self) -> list[int]:
        """The indices of the used columns whose levels are text."""
        return [index for index in self.level_lookups if self.column_kinds[index] == CATEGORICAL]

    @cached_property
    def encoder(self) -> Encoder:
        """The object that applies the encoding to tables."""
        return Encoder(self)

    def get_column_schema(self, column_index: int) -> ColumnSchema | None:
        """Return the schema of a column, if it has one."""
        return self.schema.columns.get(self.column_names[column_index])

    def select_inputs(self, input_indices: Sequence[int] | np.ndarray) -> Encoding:
        """Return the encoding that has only the inputs at `input_indices`.

        A row that misses all of their columns gets a prediction if each was missing in training.
        """
        inputs = tuple(self.inputs[index] for index in input_indices)
        levels = {
            feature.column_index: self.levels[feature.column_index]
            for feature in inputs
            if feature.has_levels
        }
        column_schemas = (self.get_column_schema(feature.column_index) for feature in inputs)
        is_nullable = bool(inputs) and all(
            schema is not None and schema.is_nullable for schema in column_schemas
        )
        return replace(
            self,
            inputs=inputs,
            levels=levels,
            requires_observed_value=self.requires_observed_value and not is_nullable,
            background=self._select_background(input_indices),
        )

    def _select_background(self, input_indices: Sequence[int] | np.ndarray) -> np.ndarray | None:
        return None if self.background is None else self.background[:, list(input_indices)]

    def with_training_schema(self, table: Table, files: Files | None) -> Encoding:
        """Return a copy that stores the schema of the training `table`, and of its `files`."""
        schema = TableSchema() if files is None else files.schema
        nullable_columns = {
            feature.column_index for feature in self.inputs if _is_missing_indicator(feature)
        }
        column_schemas = dict(schema.columns)
        for column_index, table_schema in enumerate(table.infer_column_schemas()):
            name = self.column_names[column_index]
            column_schema = column_schemas.get(name, table_schema)
            if table_schema.timestamp_range is not None:
                column_schema = replace(column_schema, timestamp_range=table_schema.timestamp_range)
            if column_index in nullable_columns:
                column_schema = replace(column_schema, is_nullable=True)
            column_schemas[name] = column_schema
        return replace(self, schema=replace(schema, columns=column_schemas))

    def with_file_settings(self, files: Files | None) -> Encoding:
        """Return a copy that also records how `files` were parsed, where its schema is silent."""
        if files is None:
            return self
        file_schema = files.schema
        kind_by_name = dict(zip(self.column_names, self.column_kinds, strict=True))
        column_schemas = {
            name: schema
            for name, schema in file_schema.columns.items()
            if kind_by_name.get(name, schema.kind) == schema.kind
        }
        for name, schema in self.schema.columns.items():
            column_schemas[name] = schema.with_default_format(column_schemas.get(name))
        decimal = self.schema.decimal or file_schema.decimal
        return replace(self, schema=replace(file_schema, columns=column_schemas, decimal=decimal))

    def align_to_table(self, table: Table) -> Encoding:
        """Return the encoding in terms of the column order and names of `table`.

        The inputs whose columns are not read are dropped.
        """
        table_indices = self.locate_columns(table).tolist()
        read_inputs = [index for index, feature in enumerate(self.inputs) if feature.is_column_read]
        if table.column_names is None and table.column_count == len(self.column_names):
            return self.select_inputs(read_inputs)
        column_kinds: list[str] = [NUMERIC] * table.column_count
        column_names = table.column_names or self.used_column_names
        column_schemas = dict(self.schema.columns) if self.has_column_names else {}
        for column_index in self.required_columns:
            table_index = table_indices[column_index]
            column_kinds[table_index] = self.column_kinds[column_index]
            if column_schema := self.get_column_schema(column_index):
                column_schemas[column_names[table_index]] = column_schema
        inputs = tuple(
            replace(feature, column_index=table_indices[feature.column_index])
            for feature in self.inputs
            if feature.is_column_read
        )
        return replace(
            self,
            column_names=column_names,
            has_column_names=self.has_column_names or table.column_names is not None,
            column_kinds=tuple(column_kinds),
            inputs=inputs,
            levels={table_indices[index]: levels for index, levels in self.levels.items()},
            schema=replace(self.schema, columns=column_schemas),
            exposure_column=None
            if self.exposure_column is None
            else table_indices[self.exposure_column],
            background=self._select_background(read_inputs),
        )

    def locate_columns(self, table: Table, estimator_name: str | None = None) -> np.ndarray:
        """Return an array that maps the index of each required column to its index in `table`.

        Columns are matched by name if both sides have names. Otherwise `table` must have all the
        columns or, unless an estimator is calling and passes `estimator_name`, just the used ones.
        """
        column_count = len(self.column_names)
        table_indices = np.arange(column_count)
        if self.has_column_names and table.column_names is None:
            table.name_columns_by_label(self.column_names)
        if self.has_column_names and table.column_names is not None:
            if table.column_names != self.column_names:
                required_names = [self.column_names[index] for index in self.required_columns]
                table_indices[self.required_columns] = table.find_column_indices(required_names)
        elif table.column_count != column_count:
            if estimator_name:
                # scikit-learn's estimator checks match this wording.
                raise ValueError(
                    f"X has {table.column_count} features, but {estimator_name} is expecting "
                    f"{column_count} features as input."
                )
            if table.column_count != len(self.used_columns):
                raise ValueError(
                    f"X has {table.column_count} columns, but the model takes {column_count} "
                    "inputs."
                )
            table_indices[self.used_columns] = np.arange(len(self.used_columns))
        return table_indices

    def encode(
        self, rows: TableLike, n_jobs: int | None = None, estimator_name: str | None = None
    ) -> EncodedRows:
        """Encode in-memory `rows`. They are not modified, and the result may share their memory.

        If `rows` is a `Table`, it stays bound to the schema.
        """
        table = rows if isinstance(rows, Table) else Table(rows, len(self.column_names))
        return self.encoder.encode(table, n_jobs, estimator_name)


def _is_missing_indicator(feature: EncodedFeature) -> bool:
    """Return whether `feature` indicates a missing cell in a numeric or a categorical column."""
    if feature.has_levels:
        return not feature.level_values and feature.fill == 1
    return feature.is_auxiliary


def generate_column_names(column_count: int) -> tuple[str, ...]:
    """Return the names x0, x1, ... for the columns of a table that has none."""
    return tuple(f"x{index}" for index in range(column_count))
