"""Loading a model file, and matching the columns of data files to the model's inputs."""

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mlprune.data import get_suffix
from mlprune.interop import as_model
from mlprune.model import Model
from mlprune.storage import load_model

if TYPE_CHECKING:
    from mlprune.data.files import Files


def read_model(path: str, requested_task: str = "auto") -> Model:
    """Read a saved model or an ONNX file, and validate the value of `--task` against it."""
    model = as_model(path) if get_suffix(path) == ".onnx" else load_model(path)
    is_fitted = model.encoding.requires_observed_value or bool(model.encoding.schema.columns)
    if is_fitted and requested_task not in ("auto", model.task):
        raise ValueError(f"--task is {requested_task}, but the model was fitted for {model.task}.")
    return model


def open_input_files(
    model: Model,
    args: Namespace,
    non_input_columns: Sequence[str] = (),
    key_columns: Sequence[str] = (),
) -> Files:
    """Open the files in `args.data`, and select the columns that `model` takes.

    Columns are matched by name or, if the model has no column names, by position. Those in
    `--target`, `--ignore` and `non_input_columns` are not inputs, and `key_columns` may be.
    """
    # This imports pandas and Arrow, which `export` does not need unless it has `--data`.
    from mlprune.cli._data_options import get_reader_options, resolve_columns

    encoding = model.encoding
    files = model.open(args.data, include_index=bool(key_columns), **get_reader_options(args))
    excluded_columns = resolve_columns(
        files.select_all(), [*args.target, *args.ignore, *non_input_columns]
    )
    if encoding.has_column_names:
        if not args.header:
            _validate_column_positions(model, files.select_all())
        model_columns = set(files.columns)
        for name in excluded_columns:
            if name in model_columns:
                raise ValueError(
                    f"The column {name!r} is an input of the model, so it cannot be excluded or "
                    "have another role."
                )
        return files

    input_columns = [name for name in files.columns if name not in excluded_columns]
    expected_count = len(encoding.column_names)
    if len(input_columns) > expected_count:
        keys = resolve_columns(files, key_columns)
        input_columns = [name for name in input_columns if name not in keys]
    if len(input_columns) not in (expected_count, len(encoding.used_columns)):
        message = (
            f"The model has no column names and takes {expected_count} columns in order, but "
            f"{files.paths[0]} provides {len(input_columns)}."
        )
        if len(input_columns) > expected_count:
            message += " Exclude the others with --target or --ignore."
        raise ValueError(message)
    return files.select(input_columns)


def open_background_files(model: Model, args: Namespace) -> Files | None:
    """Open the files of `--background` with the same options as the data, if there are any."""
    if not args.background:
        return None
    background_args = Namespace(**vars(args))
    background_args.data = args.background
    return open_input_files(model, background_args)


def _validate_column_positions(model: Model, files: Files) -> None:
    """Raise ValueError if the columns of a headerless file may have shifted since training.

    Such columns are named by position, so omitting one silently renames all those after it.
    """
    training_column_count = model.encoding.schema.file_column_count
    column_count = len(files.columns)
    if files.columns != _generate_positional_names(column_count):
        return
    if training_column_count is None or training_column_count == column_count:
        return
    if files.columns == list(model.encoding.column_names):
        return
    omitted_columns = _generate_positional_names(training_column_count)[column_count:]
    if set(omitted_columns) != set(model.targets.names or ()):
        raise ValueError(
            f"{files.paths[0]} has {column_count} columns and no header, so they cannot be matched "
            f"to the {training_column_count} columns of the training file. Provide the same "
            "columns, or add a header and pass --header."
        )


def _generate_positional_names(column_count: int) -> list[str]:
    return [str(index + 1) for index in range(column_count)]
