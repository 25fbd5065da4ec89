"""The names of the encoding's records in saved files and in the metadata of exports.

Each `saved_name`, and each key of `fields`, is part of those formats and never changes.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mlprune._utils import RecordAdapter, RecordFormat
from mlprune.data import ColumnSchema, TableSchema
from mlprune.encoding._encoding import Encoding
from mlprune.encoding._features import (
    CategoricalFeature,
    EncodedFeature,
    MissingIndicator,
    NumericFeature,
    UnusedFeature,
)
from mlprune.encoding._histograms import Histogram, TrainingDistributions
from mlprune.encoding._power_transforms import PowerTransform
from mlprune.encoding._targets import TargetCodec


@dataclass(frozen=True, kw_only=True)
class _FeatureRecord:
    """The saved form of an encoded feature of any kind.

    `role` names the kind. The fields that do not apply to that kind keep their defaults.
    """

    column: int
    role: Literal["value", "missing", "level", "unused"] = "value"
    fill: float | None = None
    unknown: float | None = None
    code: float | None = None
    low: float = -np.inf
    high: float = np.inf
    curves: tuple[PowerTransform, ...] = ()
    smallest: float = -np.inf
    largest: float = np.inf
    table: dict[str, float] = field(default_factory=dict)
    period: float = 0.0
    within: tuple[float, ...] = ()
    exact: bool = False
    direction: int = 0

    @classmethod
    def from_feature(cls, feature: EncodedFeature) -> _FeatureRecord:
        """Return the record that represents `feature`."""
        match feature:
            case NumericFeature():
                return cls(
                    column=feature.column_index,
                    role="value",
                    fill=feature.fill,
                    code=feature.missing_code,
                    low=feature.low,
                    high=feature.high,
                    curves=feature.transforms,
                    smallest=feature.training_min,
                    largest=feature.training_max,
                    period=feature.period,
                    within=feature.winsorization_bounds,
                    direction=feature.direction,
                )
            case MissingIndicator():
                return cls(
                    column=feature.column_index,
                    role="missing",
                    fill=feature.fill,
                    code=feature.missing_code,
                    low=feature.low,
                    high=feature.high,
                )
            case CategoricalFeature():
                return cls(
                    column=feature.column_index,
                    role="level",
                    fill=feature.fill,
                    unknown=feature.unknown_fill,
                    smallest=feature.training_min,
                    largest=feature.training_max,
                    table=feature.level_values,
                    exact=feature.matches_exactly,
                )
            case UnusedFeature():
                return cls(column=feature.column_index, role="unused", fill=feature.fill)
        raise TypeError(f"A feature of type {type(feature).__name__} cannot be saved.")

    def to_feature(self) -> EncodedFeature:
        """Return the feature that this record represents."""
        match self.role:
            case "value":
                return NumericFeature(
                    column_index=self.column,
                    fill=self.fill,
                    missing_code=self.code,
                    low=self.low,
                    high=self.high,
                    transforms=self.curves,
                    training_min=self.smallest,
                    training_max=self.largest,
                    period=self.period,
                    winsorization_bounds=self.within,
                    direction=self.direction,
                )
            case "missing":
                return MissingIndicator(
                    column_index=self.column,
                    fill=self.fill,
                    missing_code=self.code,
                    low=self.low,
                    high=self.high,
                )
            case "level":
                return CategoricalFeature(
                    column_index=self.column,
                    fill=self.fill,
                    unknown_fill=self.unknown,
                    training_min=self.smallest,
                    training_max=self.largest,
                    level_values=self.table,
                    matches_exactly=self.exact,
                )
            case "unused":
                return UnusedFeature(column_index=self.column, fill=self.fill)


@dataclass(frozen=True, kw_only=True)
class _SchemaRecord:
    """The saved form of a table's schema, which lists each distinct column schema only once."""

    column_groups: tuple[tuple[ColumnSchema, tuple[str, ...]], ...] = ()
    missing_markers: tuple[Any, ...] = ()
    decimal: str | None = None
    file_column_count: int | None = None
    percent_divisor: float = 100

    @classmethod
    def from_schema(cls, schema: TableSchema) -> _SchemaRecord:
        """Return the record that represents `schema`."""
        names_by_schema = defaultdict(list)
        for name, column_schema in schema.columns.items():
            names_by_schema[column_schema].append(name)
        return cls(
            column_groups=tuple(
                (column_schema, tuple(names)) for column_schema, names in names_by_schema.items()
            ),
            missing_markers=schema.missing_markers,
            decimal=schema.decimal,
            file_column_count=schema.file_column_count,
            percent_divisor=schema.percent_divisor,
        )

    def to_schema(self) -> TableSchema:
        """Return the schema that this record represents."""
        return TableSchema(
            columns={name: schema for schema, names in self.column_groups for name in names},
            missing_markers=self.missing_markers,
            decimal=self.decimal,
            file_column_count=self.file_column_count,
            percent_divisor=self.percent_divisor,
        )


_SCHEMA_FORMAT = RecordFormat(
    saved_name="TableSchema",
    constructor=_SchemaRecord,
    fields={
        "column_groups": "column_groups",
        "missing_markers": "missing_markers",
        "decimal": "decimal",
        "file_column_count": "file_column_count",
        "percent_divisor": "percent_divisor",
    },
    adapter=RecordAdapter(
        classes=(TableSchema,),
        to_record=_SchemaRecord.from_schema,
        from_record=_SchemaRecord.to_schema,
    ),
)
# The fields of an Encoding in format version 2 that version 3 has in its schema.
_SCHEMA_FIELD_BY_VERSION_2_NAME = {
    "missing": "missing_markers",
    "file_width": "file_column_count",
    "hundred": "percent_divisor",
}


def _migrate_file_settings(saved_fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move the file settings of a version 2 Encoding into a schema that has no columns.

    This does not depend on a version number, because the metadata of an export has none.
    """
    if "schema" in saved_fields:
        return saved_fields
    fields = dict(saved_fields)
    schema_fields = {
        schema_name: fields.pop(saved_name)
        for saved_name, schema_name in _SCHEMA_FIELD_BY_VERSION_2_NAME.items()
        if saved_name in fields
    }
    return {**fields, "schema": _SCHEMA_FORMAT.build_record(schema_fields)}


ENCODING_FORMATS: tuple[RecordFormat, ...] = (
    _SCHEMA_FORMAT,
    RecordFormat(
        saved_name="ColumnSchema",
        constructor=ColumnSchema,
        fields={
            "value_type": "value_type",
            "decimal": "decimal",
            "thousands_separator": "thousands_separator",
            "has_fractions": "has_fractions",
            "unit": "unit",
            "day_first": "day_first",
            "time_zone": "time_zone",
            "timestamp_range": "timestamp_range",
            "is_nullable": "is_nullable",
        },
    ),
    RecordFormat(
        saved_name="Curve",
        constructor=PowerTransform,
        fields={
            "power": "power",
            "offset": "offset",
            "scale": "scale",
            "two_sided": "is_yeo_johnson",
        },
    ),
    RecordFormat(
        saved_name="Encoding",
        constructor=Encoding,
        fields={
            "names": "column_names",
            "named": "has_column_names",
            "kinds": "column_kinds",
            "inputs": "inputs",
            "levels": "levels",
            "needs_a_value": "requires_observed_value",
            "schema": "schema",
            "exposure_column": "exposure_column",
            "background": "background",
        },
        preprocess=_migrate_file_settings,
    ),
    RecordFormat(
        saved_name="Input",
        constructor=_FeatureRecord,
        fields={
            "column": "column",
            "role": "role",
            "fill": "fill",
            "unknown": "unknown",
            "code": "code",
            "low": "low",
            "high": "high",
            "curves": "curves",
            "smallest": "smallest",
            "largest": "largest",
            "table": "table",
            "period": "period",
            "within": "within",
            "exact": "exact",
            "direction": "direction",
        },
        adapter=RecordAdapter(
            classes=(NumericFeature, MissingIndicator, CategoricalFeature, UnusedFeature),
            to_record=_FeatureRecord.from_feature,
            from_record=_FeatureRecord.to_feature,
        ),
    ),
    RecordFormat(
        saved_name="Histogram",
        constructor=Histogram,
        fields={
            "counts": "counts",
            "edges": "edges",
            "level_indices": "level_indices",
        },
    ),
    RecordFormat(
        saved_name="TrainingDistributions",
        constructor=TrainingDistributions,
        fields={
            "columns": "columns",
            "predictions": "predictions",
        },
    ),
    RecordFormat(
        saved_name="Targets",
        constructor=TargetCodec,
        fields={
            "names": "names",
            "flat": "is_1d",
            "classes": "classes",
            "multilabel": "is_multilabel",
            "curves": "transforms",
            "stated": "is_explicit",
            "tweedie_power": "tweedie_power",
            "quantiles": "quantiles",
        },
    ),
)
