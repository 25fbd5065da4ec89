"""The `mlprune export` command."""

from argparse import Namespace
from typing import Any

from mlprune import load, to_c, to_onnx, to_sql
from mlprune._utils import atomic_write
from mlprune.cli._console import format_flag, log_progress
from mlprune.cli._model_loading import open_input_files, read_model
from mlprune.cli._output_paths import validate_output_file
from mlprune.cli._parser import get_specified_options
from mlprune.data import get_suffix
from mlprune.interop import ModelLike
from mlprune.model import Model

_INTEGER_DTYPES = ("int8", "int16")
_MAX_LISTED_INPUTS = 30
_FLAGS_BY_SUFFIX = {
    ".c": ("dtype", "prefix", "data", "tolerance"),
    ".onnx": ("dtype",),
    ".sql": ("table", "dialect", "keep_columns"),
}


def run_command(args: Namespace) -> None:
    """Export the model as C, ONNX or SQL, according to the suffix of `--out`."""
    _validate_flags(args)
    validate_output_file(args.out, args.force, [args.model])
    model = read_model(args.model)
    options = get_specified_options(args, "dtype", "prefix", "tolerance")
    if get_suffix(args.out) == ".onnx":
        to_onnx(model, args.out, **options)
    elif get_suffix(args.out) == ".sql":
        _export_sql(model, args)
    else:
        _export_c(model, args, options)

    message = f"Wrote {args.out}."
    if model.encoding.has_column_names and 0 < len(model.columns) <= _MAX_LISTED_INPUTS:
        message += f" Its inputs, in order: {', '.join(model.columns)}."
    log_progress(message)


def _validate_flags(args: Namespace) -> None:
    """Raise ValueError if the flags do not apply to the output format, or are incomplete."""
    suffix = get_suffix(args.out)
    if suffix not in _FLAGS_BY_SUFFIX:
        raise ValueError(f"--out must end in .c, .onnx or .sql, not {args.out!r}.")
    for other_suffix, names in _FLAGS_BY_SUFFIX.items():
        for name in names:
            if getattr(args, name) and name not in _FLAGS_BY_SUFFIX[suffix]:
                raise ValueError(
                    f"{format_flag(name)} applies to a {other_suffix} file, but --out is "
                    f"{args.out!r}."
                )
    is_quantized = args.dtype in _INTEGER_DTYPES
    if is_quantized and suffix != ".c":
        raise ValueError(f"--dtype {args.dtype} applies to a .c file, but --out is {args.out!r}.")
    if is_quantized and not args.data:
        raise ValueError(
            f"--dtype {args.dtype} requires --data: representative rows that calibrate the "
            "quantization scales."
        )


def _export_c(model: Model, args: Namespace, options: dict[str, Any]) -> None:
    """Write the C source and header, and print the summary of a quantized export."""
    source: ModelLike = model
    if args.dtype in _INTEGER_DTYPES and get_suffix(args.model) != ".onnx":
        # Unlike a Model, a saved estimator stores its error, which sets the default tolerance.
        source = load(args.model)
    calibration_files = open_input_files(model, args) if args.data else None
    integer_export = to_c(source, args.out, X=calibration_files, **options)
    if integer_export is not None:
        print(integer_export)


def _export_sql(model: Model, args: Namespace) -> None:
    keep_columns = [name for value in args.keep_columns for name in value.split(",") if name]
    options = get_specified_options(args, "table", "dialect")
    query = to_sql(model, keep_columns=keep_columns, **options)
    with atomic_write(args.out) as file:
        file.write(f"{query}\n".encode())
