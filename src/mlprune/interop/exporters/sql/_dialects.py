"""What SQLGlot does not translate: the databases' types, query planners and limits."""

from sqlglot import exp
from sqlglot.dialects.dialect import Dialect

from mlprune.data import DURATION, TIME_OF_DAY, TIMESTAMP
from mlprune.interop.exporters.sql._expressions import (
    Expression,
    apply_operator,
    call,
    cast,
    multiply,
    select_case,
    subtract,
)

_SECONDS_PER_DAY = 86_400.0
_JULIAN_DAY_OF_1970 = 2_440_587.5
_JULIAN_DAY_OF_2000 = 2_451_544.5  # SQLite gives a time of day this date.
_MILLISECOND_DIGITS = 3
_MAX_MYSQL_ROW_COUNT = 2**64 - 1


class Database:
    """A database that converts types as the SQL standard does, and has no known limits.

    Attributes
    ----------
    max_column_count : the limit on the length of a select list, or None.
    max_query_bytes : the limit on the length of a query, or None.
    """

    max_column_count: int | None = None
    max_query_bytes: int | None = None

    def read_number(self, column: Expression, may_be_boolean: bool) -> Expression:
        """Convert a numeric or boolean column to a double, which is NULL if it is missing."""
        return cast(column, "double")

    def read_seconds(self, column: Expression, value_type: str) -> Expression:
        """Convert a timestamp, a time of day or a duration to seconds."""
        if value_type == TIMESTAMP:
            column = exp.TimeToUnix(this=column)
        return cast(column, "double")

    def prevent_inlining(self, select: exp.Select) -> None:
        """Keep the planner from copying the expressions of `select` into each use of them.

        That would take exponential time in the number of layers.
        """


class _DuckDB(Database):
    def read_number(self, column: Expression, may_be_boolean: bool) -> Expression:
        return call("NULLIF", cast(column, "double"), cast("NaN", "double"))

    def read_seconds(self, column: Expression, value_type: str) -> Expression:
        type_name = {TIMESTAMP: "timestamp", TIME_OF_DAY: "time", DURATION: "interval"}[value_type]
        seconds = call("EPOCH", cast(column, type_name))
        if value_type != TIMESTAMP:
            return seconds
        # A cast between the two kinds of timestamps would depend on the session's time zone.
        has_time_zone = apply_operator(exp.EQ, call("TYPEOF", column), "TIMESTAMP WITH TIME ZONE")
        return select_case([(has_time_zone, call("EPOCH", cast(column, "timestamptz")))], seconds)


class _PostgreSQL(Database):
    max_column_count = 1664
    max_query_bytes = 2**30

    def read_number(self, column: Expression, may_be_boolean: bool) -> Expression:
        number = cast(column, "double")
        if may_be_boolean:
            # There is no cast from a boolean to a double.
            text = cast(column, "text")
            number = select_case([("true", 1), ("false", 0)], cast(text, "double"), text)
        return call("NULLIF", number, cast("NaN", "double"))

    def read_seconds(self, column: Expression, value_type: str) -> Expression:
        return cast(exp.Extract(this=exp.var("EPOCH"), expression=column), "double")

    def prevent_inlining(self, select: exp.Select) -> None:
        select.offset(0, copy=False)


class _SQLite(Database):
    max_column_count = 2000
    max_query_bytes = 10**9

    def read_number(self, column: Expression, may_be_boolean: bool) -> Expression:
        # Any column may hold text, and a cast alone would turn '' and 'NA' into 0.
        number = cast(column, "double")
        return select_case([(apply_operator(exp.EQ, number, column), number)])

    def read_seconds(self, column: Expression, value_type: str) -> Expression:
        if value_type == DURATION:
            return self.read_number(column, may_be_boolean=False)
        origin = _JULIAN_DAY_OF_1970 if value_type == TIMESTAMP else _JULIAN_DAY_OF_2000
        days = subtract(call("JULIANDAY", column, "auto"), origin)
        return call("ROUND", multiply(days, _SECONDS_PER_DAY), _MILLISECOND_DIGITS)

    def prevent_inlining(self, select: exp.Select) -> None:
        select.limit(-1, copy=False)
        select.offset(0, copy=False)


class _MySQL(Database):
    max_column_count = 4096

    def prevent_inlining(self, select: exp.Select) -> None:
        select.limit(_MAX_MYSQL_ROW_COUNT, copy=False)


_DATABASE_BY_DIALECT = {
    "duckdb": _DuckDB,
    "postgres": _PostgreSQL,
    "sqlite": _SQLite,
    "mysql": _MySQL,
}


def resolve_dialect(dialect: str) -> tuple[str, Database]:
    """Return SQLGlot's name for `dialect`, and its database. An unknown one raises ValueError."""
    name = str(dialect).lower().replace("postgresql", "postgres")
    Dialect.get_or_raise(name)
    return name, _DATABASE_BY_DIALECT.get(name, Database)()
