"""The column types of data frames, read through Narwhals so that every library agrees on them.

This module is imported only when a frame is passed, so arrays do not pay for importing Narwhals.
"""

from typing import Any

import narwhals as nw
import numpy as np

from mlprune.data._conversion import (
    DURATION_SCHEMA,
    NUMBER_SCHEMA,
    TEXT_SCHEMA,
    TIME_OF_DAY_SCHEMA,
    TIMESTAMP_SCHEMA,
)
from mlprune.data._schema import TIMESTAMP, ColumnSchema

_SCHEMA_BY_DTYPE_CLASS = {
    nw.Boolean: NUMBER_SCHEMA,
    nw.Categorical: TEXT_SCHEMA,
    nw.Enum: TEXT_SCHEMA,
    nw.Date: TIMESTAMP_SCHEMA,
    nw.Time: TIME_OF_DAY_SCHEMA,
    nw.Duration: DURATION_SCHEMA,
}


def get_declared_schema(column: Any) -> ColumnSchema | None:
    """Return the schema that the dtype of a series implies, or None if its values decide."""
    dtype = nw.from_native(column, series_only=True).dtype
    if isinstance(dtype, nw.Datetime):
        return ColumnSchema(value_type=TIMESTAMP, time_zone=dtype.time_zone)
    if dtype.is_numeric():
        return NUMBER_SCHEMA
    return _SCHEMA_BY_DTYPE_CLASS.get(dtype.base_type())


def to_utc_array(column: Any) -> np.ndarray:
    """Convert a series of timestamps with a time zone to `datetime64` values in UTC."""
    series = nw.from_native(column, series_only=True)
    return series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
