"""The `mlprune predict` command."""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from mlprune._utils import atomic_write, create_diagnostic
from mlprune.analysis import AttributionExplainer, DriftMonitor, prepare_analysis
from mlprune.cli._chunk_predictor import ChunkPredictor
from mlprune.cli._console import drain_diagnostics, log_progress, print_to_stderr, queue_diagnostics
from mlprune.cli._data_options import resolve_columns
from mlprune.cli._json_output import build_diagnostics_record, serialize_record, to_row_records
from mlprune.cli._model_loading import open_background_files, open_input_files, read_model
from mlprune.cli._output_paths import validate_output_file
from mlprune.cli._parser import STANDARD_OUTPUT_PATHS
from mlprune.data import PARQUET_SUFFIXES, expand_paths, get_suffix
from mlprune.data.files import Files, write_csv, write_parquet
from mlprune.model import Model

_EXIT_DRIFT = 3
_UNSUPPORTED_SUFFIXES = frozenset(
    (".xlsx", ".xls", ".npy", ".npz", ".onnx", ".json", ".gz", ".zip", ".feather", ".arrow")
)


class _OutputRejectedError(Exception):
    """Leaves the block of an output file, which discards it."""


def run_command(args: Namespace) -> int | None:
    """Write one row of predictions for each row of the data, and return any exit code."""
    _validate_output(args)
    model = read_model(args.model, args.task).for_task(args.task)
    files = open_input_files(model, args, key_columns=args.keep_columns)
    if args.task == "auto" and not model.targets.is_explicit:
        queue_diagnostics(create_diagnostic("task_inferred", task=model.task))
    if args.proba and model.task == "regression":
        raise ValueError("--proba applies only to classification, but the task is regression.")
    key_names = resolve_columns(files.select_all(), args.keep_columns)
    monitor = DriftMonitor(model) if args.strict or model.distributions else None
    predictor = ChunkPredictor(
        model,
        key_names=key_names,
        target_names=_get_target_names(model, args.target),
        include_probabilities=args.proba,
        include_status=args.status,
        explainer=_create_explainer(model, files, args) if args.attributions else None,
        monitor=monitor,
        n_jobs=args.n_jobs,
    )
    with suppress(_OutputRejectedError), _open_output(args.out, args.strict) as output_file:
        if get_suffix(args.out or "") in PARQUET_SUFFIXES:
            write_parquet(predictor.iter_frames(files), output_file)
        else:
            write_csv(predictor.iter_frames(files), output_file, len(key_names))
        drift = monitor.compare() if monitor else None
        is_rejected = args.strict and drift is not None and bool(drift.drifted)
        if is_rejected:
            raise _OutputRejectedError

    queue_diagnostics(*drift.diagnostics if drift else ())
    queue_diagnostics(*files.diagnostics, *predictor.iter_diagnostics())
    if args.json:
        record = {
            "rows": predictor.row_count,
            "written": not is_rejected,
            "drifted": drift and drift.drifted,
            "drift": drift and to_row_records(drift),
            **build_diagnostics_record(drain_diagnostics()),
        }
        print(serialize_record(record))
    if is_rejected:
        print_to_stderr("mlprune: the rows have drifted, so --strict wrote no predictions.")
        return _EXIT_DRIFT
    if args.out:
        log_progress(f"Wrote {predictor.row_count:,} rows to {args.out}.")
    return None


def _is_stream(path: str | None) -> bool:
    """Return whether `path` is standard output, a device or a pipe, which cannot be replaced."""
    if path is None or path in STANDARD_OUTPUT_PATHS:
        return True
    return Path(path).is_char_device() or Path(path).is_fifo()


def _validate_output(args: Namespace) -> None:
    """Validate `--out` before the work starts."""
    if _is_stream(args.out):
        return
    if get_suffix(args.out) in _UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"Predictions are written as CSV or Parquet, so --out cannot be {args.out}."
        )
    data_paths = expand_paths([*args.data, *(args.background or ())])
    validate_output_file(args.out, args.force, [args.model, *data_paths])


@contextmanager
def _open_output(path: str, is_atomic: bool) -> Iterator[BinaryIO]:
    """Open `--out`. An exception discards what was written, unless it is a non-atomic stream."""
    if not _is_stream(path):
        with atomic_write(path) as file:
            yield file
        return
    is_stdout = path in STANDARD_OUTPUT_PATHS
    with nullcontext(sys.stdout.buffer) if is_stdout else open(path, "wb") as stream:
        if not is_atomic:
            yield stream
            return
        with tempfile.TemporaryFile() as buffer:
            yield buffer
            buffer.seek(0)
            shutil.copyfileobj(buffer, stream)


def _get_target_names(model: Model, flag_values: Sequence[str]) -> Sequence[str]:
    """Return the headers of the prediction columns.

    They come from the model, or else from the `flag_values` of `--target`, or else are generated.
    """
    has_target_per_output = model.task == "regression" or model.targets.is_multilabel
    target_count = model.network.n_outputs if has_target_per_output else 1
    if model.targets.output_names:
        return model.targets.output_names
    if has_target_per_output and model.network.output_names:
        return model.network.output_names
    if len(flag_values) == target_count:
        return flag_values
    if target_count == 1:
        return ["prediction"]
    return [f"prediction {index + 1}" for index in range(target_count)]


def _create_explainer(model: Model, files: Files, args: Namespace) -> AttributionExplainer:
    """Create the explainer for `--attributions`, which uses one background for all the chunks."""
    analysis_model, metadata = prepare_analysis(model)
    background_files = open_background_files(model, args)
    return AttributionExplainer(
        analysis_model, metadata, files, background_files, n_jobs=args.n_jobs
    )
