"""The public export functions. They import PyTorch or ONNX only when called."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlprune._utils import atomic_write, check_choice, check_number, limit_blas_threads
from mlprune.data import Table, TableLike
from mlprune.interop.common import extract_raw_values, require_extra, sample_table

# These packages load their members on attribute access, including from an annotation.
from mlprune.interop.exporters import c_codegen, quantization
from mlprune.interop.exporters._precision import (
    describe_float32_precision_loss,
    describe_float32_transform_loss,
    is_fitted_on_float32,
)
from mlprune.interop.importers import ModelLike, as_model, verify_import
from mlprune.model import Model

_FLOAT_DTYPES = ("float32", "float64")
_BITS_BY_INTEGER_DTYPE = {"int16": 16, "int8": 8}
_MAX_CALIBRATION_ROWS = 20_000

_MAX_TABLE_NAME_PARTS = 3
_DEFAULT_TOLERANCE = 0.01
_MIN_DEFAULT_TOLERANCE = 1e-3
_MAX_DEFAULT_TOLERANCE = 0.02
# Independent errors add in quadrature, and sqrt(1 + 0.14**2) is an increase of 1%.
_TOLERANCE_PER_ERROR = 0.14


def to_torch(model: ModelLike, *, dtype: Any = None) -> Any:
    """Convert `model` to a ``torch.nn.Sequential`` in evaluation mode, with encoding and scaling.

    The module takes one number for each of the model's columns: NaN for a missing value and, for a
    text column, the index of the level in ``levels[column]``. Its outputs have type `dtype`, by
    default the network's. Its attributes ``input_names``, ``output_names`` and ``classes_``
    describe the inputs and outputs, and are None if unknown.
    """
    require_extra("torch")
    from mlprune.interop.exporters._to_torch import build_torch_module

    return build_torch_module(_convert_model(model, dtype))


def to_onnx(model: ModelLike, path: str | os.PathLike[str], *, dtype: Any = None) -> None:
    """Write `model` as an ONNX file, including its encoding and scaling.

    If all its columns are numeric, the graph takes one matrix named ``input``. Otherwise it takes
    one ``(n, 1)`` input per column, named after the column, with strings for text. Numbers have
    type `dtype`, by default the network's. The file's description and metadata list the columns and
    the class labels. float32 raises a ``ValueError`` if it lacks the precision for a column, such
    as a timestamp.
    """
    require_extra("onnx")
    from mlprune.interop.exporters._to_onnx import serialize_onnx_model

    model = _convert_model(model, dtype)
    if dtype is not None or not is_fitted_on_float32(model):
        _check_precision(model, describe_float32_precision_loss(model))
    _write_file(path, serialize_onnx_model(model))


def to_sql(
    model: ModelLike,
    table: str | Sequence[str] = "data",
    *,
    dialect: str = "duckdb",
    keep_columns: str | Sequence[str] = (),
) -> str:
    """Return one SQL query that computes the outputs of `model` from the raw columns of a table.

    The query has one result column for each output: a target, a quantile, or the probability of a
    class. Two classes may share one output, the probability of the second. The outputs are NULL for
    a row that the model rejects. A ValueError names any limit of the database that is exceeded.

    Parameters
    ----------
    table
        The name of the table or view, such as ``customers`` or ``sales.customers``. Pass a sequence
        of the parts if one contains a dot. Names are quoted, so their case must match.
    dialect
        ``duckdb``, ``postgres``, ``sqlite``, or the name of another SQLGlot dialect.
    keep_columns
        Columns, such as a key, that are selected unchanged before the outputs.

    Examples
    --------
    >>> import sqlite3
    >>> network = mlprune.Network([[[2.0], [-1.0]]], [[0.5]], ["identity"], input_names="ab")
    >>> database = sqlite3.connect(":memory:")
    >>> _ = database.execute("CREATE TABLE data AS SELECT '007' AS id, 1 AS a, 1 AS b")
    >>> database.execute(mlprune.to_sql(network, dialect="sqlite", keep_columns="id")).fetchall()
    [('007', 1.5)]
    >>> database.close()
    """
    require_extra("sql")
    from mlprune.interop.exporters.sql import build_query

    table_parts = table.split(".") if isinstance(table, str) else list(table)
    if not 1 <= len(table_parts) <= _MAX_TABLE_NAME_PARTS or not all(table_parts):
        raise ValueError(f"table must be a name of one to three non-empty parts, got {table!r}.")
    key_names = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)
    return build_query(as_model(model), table_parts, key_names, dialect)


def to_c(
    model: ModelLike,
    path: str | os.PathLike[str],
    *,
    prefix: str = "mlprune",
    dtype: Any = None,
    X: TableLike = None,
    tolerance: float | None = None,
) -> quantization.IntegerExport | None:
    """Write `model` as one C99 file without dynamic allocation, and a header next to it.

    The file defines ``void <prefix>_predict(const double *input, double *output)``, which predicts
    one row in the input format of :func:`to_torch`.

    Parameters
    ----------
    dtype
        ``float64``; ``float32``, for which that function wraps ``<prefix>_predict_float``; or
        ``int16`` or ``int8``, for which it wraps ``<prefix>_predict_fixed``. The default is the
        network's type, or float64 if float32 lacks the precision for a column.
    X
        Representative rows, from which ``<prefix>_self_test`` is generated. The integer types
        require them, to calibrate the quantization scales.
    tolerance
        For the integer types, the maximum RMS change of the outputs, relative to their standard
        deviation, and the maximum fraction of the rows of `X` whose label changes. A layer gets
        16-bit weights if 8 bits would exceed it. The default is 0.01 or, for a pruned regressor,
        the change that would increase its error by 1%, up to 0.02.

    Returns
    -------
    IntegerExport or None
        For the integer types, the remaining change of the outputs, and the flash and stack usage.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise ValueError(
            f"prefix must be a C identifier that starts with a letter, got {prefix!r}."
        )
    check_number("tolerance", tolerance, exclusive_low=True, optional=True)
    converted_model = as_model(model)
    dtype_name = _get_dtype_name(dtype)
    check_choice("dtype", dtype_name, (None, *_FLOAT_DTYPES, *_BITS_BY_INTEGER_DTYPE))
    table = None
    if X is not None:
        table = sample_table(converted_model, X, _MAX_CALIBRATION_ROWS)
        verify_import(model, converted_model, table.data)
    float32_loss = _describe_float32_loss_in_c(converted_model, table)

    integer_export = None
    if dtype_name in _BITS_BY_INTEGER_DTYPE:
        if table is None:
            raise ValueError(
                f"dtype={dtype_name!r} needs X: representative rows to calibrate the quantization."
            )
        if tolerance is None:
            tolerance = _choose_default_tolerance(model)
        with limit_blas_threads():
            files, integer_export = quantization.build_fixed_point_files(
                converted_model, table, prefix, _BITS_BY_INTEGER_DTYPE[dtype_name], tolerance
            )
    elif tolerance is not None:
        raise ValueError(
            f"tolerance={tolerance!r} requires dtype 'int8' or 'int16', got {dtype_name!r}."
        )
    else:
        if dtype_name is None and float32_loss:
            dtype_name = "float64"
        float_model = _convert_model(converted_model, dtype_name)
        _check_precision(float_model, float32_loss)
        files = c_codegen.build_float_files(float_model, prefix, table)
    files.requires_float64 = float32_loss is not None

    _write_file(path, files.render_source().encode("ascii"))
    header_path = Path(path).with_suffix(".h")
    if header_path != Path(path):
        _write_header(header_path, files.render_header())
    return integer_export


def _choose_default_tolerance(source: ModelLike) -> float:
    """Choose the quantization tolerance, from the validation error if `source` has one."""
    result = getattr(source, "result_", source)
    evaluation = getattr(result, "evaluation", None)
    if evaluation is None or evaluation.against_model or as_model(source).task != "regression":
        return _DEFAULT_TOLERANCE
    tolerance = _TOLERANCE_PER_ERROR * evaluation.scores["pruned"].error
    return min(max(tolerance, _MIN_DEFAULT_TOLERANCE), _MAX_DEFAULT_TOLERANCE)


def _describe_float32_loss_in_c(model: Model, table: Table | None) -> str | None:
    """Describe why `model` needs float64 in C, which also computes its transforms in that type."""
    raw_values = None
    if table is not None:
        raw_values = extract_raw_values(model.encoding, table, model.encoding.encode(table))
    transform_loss = describe_float32_transform_loss(model, raw_values)
    return transform_loss or describe_float32_precision_loss(model, raw_values)


def _check_precision(model: Model, float32_loss: str | None) -> None:
    """Raise a ValueError if `model` is float32 and `float32_loss` describes a loss of precision."""
    if float32_loss and model.network.dtype == "float32":
        raise ValueError(
            f"{float32_loss} Export with dtype='float64', or standardize the values before fitting."
        )


def _get_dtype_name(dtype: Any) -> str | None:
    """Return the name of a NumPy or PyTorch dtype. Strings and None are returned unchanged."""
    if dtype is None:
        return None
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


def _convert_model(source: ModelLike, dtype: Any) -> Model:
    """Convert `source` to a `Model`, and cast its network to `dtype` unless that is None."""
    model = as_model(source)
    if dtype is None:
        return model
    dtype_name = _get_dtype_name(dtype)
    if dtype_name not in _FLOAT_DTYPES:
        raise ValueError(f"dtype must be float32 or float64, got {dtype!r}.")
    return replace(model, network=model.network.astype(dtype_name))


def _write_header(path: Path, header: str) -> None:
    """Write `header` to `path`, or warn if that would overwrite a file that is not generated."""
    if path.exists():
        first_line = path.read_bytes().partition(b"\n")[0]
        if c_codegen.GENERATED_FILE_MARKER.encode() not in first_line:
            warnings.warn(
                f"{path} is not mlprune's generated header, so it was not overwritten.",
                stacklevel=3,
            )
            return
    _write_file(path, header.encode("ascii"))


def _write_file(path: str | os.PathLike[str], content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
