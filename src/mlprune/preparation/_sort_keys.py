"""The order of a column's values, for `order_by`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from mlprune._utils import format_truncated_list
from mlprune.data import CATEGORICAL, Table, to_level_name

_DIGITS_PATTERN = re.compile(r"\d+")
# The fields of a date such as 3/1/20 or "Q3 2020" are not in order of significance.
_YEAR_LAST_PATTERN = re.compile(r"\D*\d{1,2}(?:[-/.]\d|\D+(?:\d{1,2}\D+)?\d{4}\b)")
_MAX_LISTED_LEVELS = 3


def compute_sort_keys(table: Table, column_index: int) -> np.ndarray:
    """Return a number for each row that sorts as the column's values do, or NaN if it is missing.

    Categories are sorted in their declared order, and text by the numbers or dates that it spells.
    """
    if table.infer_column_kinds()[column_index] != CATEGORICAL:
        return table.to_numeric([column_index])[:, 0]
    codes, values = table.factorize(column_index)
    levels = [to_level_name(value).strip() for value in values]
    level_keys = _get_declared_ranks(table, column_index, values) or _parse_levels(levels)
    if level_keys is None:
        level_list = format_truncated_list([repr(level) for level in levels], _MAX_LISTED_LEVELS)
        raise ValueError(
            f"order_by names the column {table.get_column_label(column_index)!r}, whose values "
            f"have no defined order: {level_list}. Convert it to dates, numbers or an ordered "
            "categorical."
        )
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(level_keys)))}
    # The appended element maps the code of a missing value, -1, to NaN.
    return np.array([*(rank_by_key[key] for key in level_keys), np.nan])[codes]


def _get_declared_ranks(table: Table, column_index: int, values: Sequence[Any]) -> list[int] | None:
    """Return the index of each of `values` among the categories of a pandas or Polars dtype.

    Returns None if the dtype declares no order. The alphabetical order of an unordered pandas
    categorical is only a default.
    """
    if isinstance(table.data, np.ndarray):
        return None
    (dtype,) = table.take_columns([column_index]).dtypes
    if type(dtype).__name__ not in ("CategoricalDtype", "Enum"):
        return None
    categories = list(dtype.categories)
    is_text = all(isinstance(category, str) for category in categories)
    if not getattr(dtype, "ordered", True) and is_text and categories == sorted(categories):
        return None
    rank_by_category = {category: rank for rank, category in enumerate(categories)}
    return [rank_by_category[value] for value in values]


def _parse_levels(levels: Sequence[str]) -> list[Any] | None:
    """Parse `levels` as numbers, ISO dates or numbered labels, or return None if they are not."""
    with suppress(ValueError):
        return [float(level) for level in levels]
    with suppress(ValueError):
        dates = map(datetime.fromisoformat, levels)
        return [date if date.tzinfo else date.replace(tzinfo=UTC) for date in dates]
    # Labels such as "week 9" and "week 10" differ only in their numbers.
    templates = {_DIGITS_PATTERN.sub("0", level) for level in levels}
    if len(templates) > 1 or any(map(_YEAR_LAST_PATTERN.match, levels)):
        return None
    return [tuple(map(int, _DIGITS_PATTERN.findall(level))) for level in levels]
