"""Conversion of a `Model` to one SQL query. Requires ``mlprune[sql]``."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.exporters.sql._query import build_query
else:
    export_lazily(globals())
