"""Parquet output, and CSV output that is escaped against formula injection in spreadsheets."""

from collections.abc import Iterable
from itertools import chain
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from mlprune._utils import DiagnosticWarning, create_diagnostic, emit_warning

_FORMULA_PATTERN = r"^(\s*[-=+@＝＋－＠]|[\t\r])"
# Keys such as "-x7" and "+1 (555) 0100" call nothing, and an escape would break a join on them.
_KEY_FORMULA_PATTERN = r"(?s)^\s*([=＝]|[-+@＋－＠].*([[:alpha:]]\w*\s*\(|[|!]))"
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_BATCH_ROW_COUNT = 2**16


def write_csv(frames: Iterable[pd.DataFrame], file: BinaryIO, key_count: int = 0) -> None:
    """Write `frames` under one header, prefixing `'` to text that could start a formula.

    The first `key_count` columns have Arrow types, and only a real formula in them is escaped.
    """
    column_names = None
    include_header = True
    for frame in frames:
        if column_names is None:
            header = pa.array(map(str, frame.columns), pa.string())
            column_names = _escape_formulas(header).to_pylist()
        columns = [column for _, column in frame.items()]
        arrays = [*map(_to_key_array, columns[:key_count])]
        arrays += map(_to_output_array, columns[key_count:])
        table = pa.table(arrays, names=column_names)
        if table.num_columns == 1 and table[0].null_count:
            # A null would be written as a blank line, which readers skip. "" is written in quotes.
            table = pa.table([table[0].cast(pa.string()).fill_null("")], names=column_names)
        # An empty frame takes one iteration, which writes the header.
        for start_row in range(0, max(1, len(table)), _BATCH_ROW_COUNT):
            options = arrow_csv.WriteOptions(include_header=include_header)
            arrow_csv.write_csv(table.slice(start_row, _BATCH_ROW_COUNT), file, options)
            include_header = False


def write_parquet(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write one row group for each of `frames`, with the column types of the first."""
    from pyarrow.parquet import ParquetWriter

    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first_table = next(tables)
    schema = first_table.schema.remove_metadata()
    with ParquetWriter(file, schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table.cast(schema))


def _to_key_array(column: pd.Series) -> pa.Array:
    """Convert a key column to strings, and warn if any has to be escaped."""
    try:
        text = pa.array(column).cast(pa.string())
    except pa.ArrowException:
        raise ValueError(
            f"CSV cannot hold the column {column.name!r} of type {column.dtype}. Write Parquet."
        ) from None
    escaped_text = _escape_formulas(text, _KEY_FORMULA_PATTERN)
    if escaped_text is not text:
        diagnostic = create_diagnostic("key_formula_escaped", column=column.name)
        emit_warning(diagnostic, DiagnosticWarning, stacklevel=2)
    return escaped_text


def _to_output_array(column: pd.Series) -> pa.Array:
    """Convert a column to an Arrow array of numbers or of escaped strings."""
    if column.dtype.kind in "fiu":
        return pa.array(column, from_pandas=True)
    return _escape_formulas(pa.array(column.astype("string")).cast(pa.string()))


def _escape_formulas(text: pa.Array, pattern: str = _FORMULA_PATTERN) -> pa.Array:
    """Prefix `'` to the strings that start like a formula, except for signed numbers."""
    is_formula = pc.match_substring_regex(text, pattern)
    if not pc.any(is_formula).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
