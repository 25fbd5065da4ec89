"""The schema of a table: what is inferred from the training data, and applied to all new data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Final, Literal

# The kinds of columns, which determine how a column is encoded.
NUMERIC = "numeric"
CATEGORICAL = "categorical"
DATE = "date"

# The types of values, which determine how a cell is converted.
type ValueType = Literal["number", "text", "duration", "timestamp", "time"]
NUMBER: Final = "number"
TEXT: Final = "text"
DURATION: Final = "duration"
TIMESTAMP: Final = "timestamp"
TIME_OF_DAY: Final = "time"

UTC = "UTC"
_UTC_NAMES = frozenset((UTC, "utc", "Etc/UTC", "GMT", "+00:00", "tzutc()"))
_KIND_BY_VALUE_TYPE = {
    NUMBER: NUMERIC,
    TEXT: CATEGORICAL,
    DURATION: NUMERIC,
    TIMESTAMP: DATE,
    TIME_OF_DAY: DATE,
}
_NOUN_PHRASE_BY_VALUE_TYPE = {
    NUMBER: "a number",
    TEXT: "text",
    DURATION: "a duration",
    TIMESTAMP: "a date without a time zone",
    TIME_OF_DAY: "a time of day",
}


@dataclass(frozen=True, kw_only=True)
class ColumnSchema:
    """The type of one column's values, and the format in which a file wrote them.

    A field is None if it does not apply, or if the data did not determine it.

    Attributes
    ----------
    decimal, thousands_separator : the separators in numbers.
    has_fractions : whether the column's own numbers, and not just its file, showed `decimal`.
    unit : the currency sign, percent sign or measurement unit that accompanies numbers.
    day_first : whether the day precedes the month in a date such as 03/01/2025.
    time_zone : the name or the UTC offset of the timestamps' zone. None means that they are naive.
    timestamp_range : the first and the last timestamp, in seconds since 1970.
    is_nullable : whether enough training cells were missing for a model to learn from them.
    """

    value_type: ValueType
    decimal: str | None = None
    thousands_separator: str | None = None
    has_fractions: bool = False
    unit: str | None = None
    day_first: bool | None = None
    time_zone: str | None = None
    timestamp_range: tuple[float, float] | None = None
    is_nullable: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')

    @property
    def kind(self) -> str:
        """The kind of the column: `numeric`, `categorical` or `date`."""
        return _KIND_BY_VALUE_TYPE[self.value_type]

    @property
    def is_temporal(self) -> bool:
        """Whether the values are timestamps, times of day or durations."""
        return self.value_type not in (NUMBER, TEXT)

    @property
    def has_local_time_zone(self) -> bool:
        """Whether the timestamps have a time zone other than UTC."""
        return self.time_zone is not None and self.time_zone not in _UTC_NAMES

    def with_default_format(self, other: ColumnSchema | None) -> ColumnSchema:
        """Return a copy that takes the parts of its format that are unknown from `other`."""
        if other is None or other.value_type != self.value_type:
            return self
        separator_source = other if self.decimal is None else self
        return replace(
            self,
            decimal=separator_source.decimal,
            thousands_separator=separator_source.thousands_separator,
            has_fractions=separator_source.has_fractions,
            unit=self.unit or other.unit,
            day_first=other.day_first if self.day_first is None else self.day_first,
        )

    def describe_value(self) -> str:
        """Return a noun phrase for one value of the column, for use in messages."""
        if self.time_zone is not None:
            return f"a date in the time zone {self.time_zone}"
        return _NOUN_PHRASE_BY_VALUE_TYPE[self.value_type]


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    """The schemas of a table's columns, and the settings with which its files were read.

    Attributes
    ----------
    columns : by name, the schema of each column, including the targets in a file. A column of an
        imported model, or of one saved before format version 3, has none and is read as it is.
    missing_markers : the non-standard markers and the numeric codes of a missing value.
    decimal : the decimal mark of the file as a whole.
    file_column_count : the number of columns in the files.
    percent_divisor : the number by which a percentage is divided.
    """

    columns: dict[str, ColumnSchema] = field(default_factory=dict, hash=False)
    missing_markers: tuple[Any, ...] = field(default=(), hash=False)
    decimal: str | None = None
    file_column_count: int | None = None
    percent_divisor: float = 100


@dataclass(frozen=True, kw_only=True)
class ExpectedSchemas:
    """The schemas of the columns that a model reads as numbers, or None where a column has none."""

    columns: tuple[ColumnSchema | None, ...]
    percent_divisor: float = 100

    @cached_property
    def has_temporal_columns(self) -> bool:
        """Whether plain numbers need conversion in some column."""
        return any(schema is not None and schema.is_temporal for schema in self.columns)
