"""A query as a chain of common table expressions, each of which reads only the one before it."""

from collections.abc import Sequence

from sqlglot import exp

from mlprune.interop.exporters.sql._dialects import resolve_dialect
from mlprune.interop.exporters.sql._expressions import (
    Expression,
    combine_terms,
    select_case,
    validate_text,
)

_SOURCE_ALIAS = "mlprune_source"
_VALIDITY_COLUMN = "is_valid"


class StagedQuery:
    """Builds the stages, and carries the key columns and each row's validity through them."""

    def __init__(self, table_parts: Sequence[str], key_names: Sequence[str], dialect: str) -> None:
        self._dialect, self.database = resolve_dialect(dialect)
        identifiers = reversed([_quote(part) for part in table_parts])
        self._source = exp.Table(
            **dict(zip(("this", "db", "catalog"), identifiers, strict=False)),
            alias=exp.TableAlias(this=exp.to_identifier(_SOURCE_ALIAS)),
        )
        self._key_names = key_names
        self._keys = list(map(self.get_source_column, key_names))
        self._conditions: list[Expression] = []
        self._stages: list[exp.CTE] = []

    @staticmethod
    def get_source_column(name: str) -> Expression:
        """Return a column of the table, for use in the first stage."""
        # SQLite would read an unqualified name that matches no column as a string.
        return exp.Column(this=_quote(name), table=exp.to_identifier(_SOURCE_ALIAS))

    def require(self, condition: Expression) -> None:
        """Make the outputs NULL unless `condition`, which reads the last stage, is true."""
        self._conditions.append(condition)

    def add_stage(self, expressions: Sequence[Expression]) -> list[Expression]:
        """Compute `expressions` once, and return the columns that hold them."""
        names = [f"x{index}" for index in range(len(expressions))]
        key_names = [f"key{index}" for index in range(len(self._keys))]
        columns = dict(zip(key_names + names, [*self._keys, *expressions], strict=True))
        if self._conditions:
            # Not every database has boolean columns.
            is_valid = combine_terms(exp.And, self._conditions)
            columns[_VALIDITY_COLUMN] = select_case([(is_valid, 1)], 0)
            self._conditions = [exp.column(_VALIDITY_COLUMN).eq(1)]
        if not columns:
            return []
        select = self._select([(exp.to_identifier(name), value) for name, value in columns.items()])
        self.database.prevent_inlining(select)
        name = exp.to_identifier(f"mlprune_{len(self._stages)}")
        self._stages.append(exp.CTE(this=select, alias=exp.TableAlias(this=name)))
        self._source = exp.Table(this=name)
        self._keys = list(map(exp.column, key_names))
        return list(map(exp.column, names))

    def render(self, output_names: Sequence[str], outputs: Sequence[Expression]) -> str:
        """Return the text of the query that selects the key columns and `outputs`."""
        if self._conditions:
            is_valid = combine_terms(exp.And, self._conditions)
            outputs = [select_case([(is_valid, output)]) for output in outputs]
        names = map(_quote, [*self._key_names, *output_names])
        select = self._select(list(zip(names, [*self._keys, *outputs], strict=True)))
        select.set("with_", exp.With(expressions=self._stages) if self._stages else None)
        query = select.sql(self._dialect)
        self._check_limit(len(query.encode()), self.database.max_query_bytes, "bytes")
        return query

    def _select(self, columns: Sequence[tuple[exp.Identifier, Expression]]) -> exp.Select:
        self._check_limit(len(columns), self.database.max_column_count, "columns in a select list")
        aliases = [exp.Alias(this=value, alias=name) for name, value in columns]
        return exp.Select(expressions=aliases).from_(self._source, copy=False)

    def _check_limit(self, count: int, limit: int | None, unit: str) -> None:
        if limit is not None and count > limit:
            raise ValueError(
                f"The query needs {count:,} {unit}, but the limit of {self._dialect} is {limit:,}. "
                "Prune the model further."
            )


def _quote(name: str) -> exp.Identifier:
    return exp.Identifier(this=validate_text(name), quoted=True)
