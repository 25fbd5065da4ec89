"""The `mlprune evaluate` command."""

from argparse import Namespace
from itertools import takewhile

import numpy as np

from mlprune._utils import create_diagnostic
from mlprune.cli._console import drain_diagnostics, queue_diagnostics
from mlprune.cli._data_options import read_sample_weight, resolve_columns, resolve_optional_column
from mlprune.cli._json_output import build_diagnostics_record, serialize_record, to_row_records
from mlprune.cli._model_loading import open_input_files, read_model
from mlprune.cli._text_output import format_comparison
from mlprune.data import BadValueError, get_suffix, locate_row_in_files
from mlprune.inference import ModelPredictions, compare_predictions

_MODEL_SUFFIXES = (".npz", ".onnx")


def run_command(args: Namespace) -> None:
    """Print the errors of each model on the labelled data, and its differences from the first."""
    paths = [args.model, *args.data]
    model_paths = [args.model, *takewhile(_is_model_path, args.data[:-1])]
    args.data = paths[len(model_paths) :]
    if _is_model_path(args.data[0]):
        raise ValueError(f"{args.data[0]} is a model, but the last argument must be labelled data.")
    models = {path: read_model(path, args.task).for_task(args.task) for path in model_paths}
    reference_model = models[args.model]
    args.target = args.target or list(reference_model.targets.names or ())
    if not args.target:
        raise ValueError(f"{args.model} stores no name of its target, so --target must give it.")

    non_input_columns = list(filter(None, [args.sample_weight, args.group_by]))
    predictions = {}
    files_by_model = {}
    for path, model in models.items():
        # A model that has column names may be weighted or grouped by one of its inputs.
        excluded_columns = () if model.encoding.has_column_names else non_input_columns
        files_by_model[path] = open_input_files(model, args, excluded_columns)
        values = model.map(files_by_model[path], np.asarray, args.n_jobs)
        predictions[path] = ModelPredictions(model.targets, values)

    files = files_by_model[args.model].select_all()
    y = files.select(resolve_columns(files, args.target)).read()
    weights = read_sample_weight(files, resolve_optional_column(files, args.sample_weight))
    clusters = None
    if args.group_by:
        groups = files.select([args.group_by]).read()[args.group_by]
        clusters, _ = groups.factorize(use_na_sentinel=False)
    try:
        comparison = compare_predictions(predictions, y, weights, clusters)
    except BadValueError as error:
        row_index, file = locate_row_in_files(files, error.row_index)
        raise BadValueError(error.description, row_index, error.column, file) from None
    if skipped_count := len(y) - comparison.row_count:
        queue_diagnostics(
            create_diagnostic("unscored_rows", row_count=skipped_count, total_row_count=len(y))
        )

    diagnostics = drain_diagnostics(files.diagnostics)
    record = {
        "models": list(models),
        "targets": list(y.columns),
        "rows": comparison.row_count,
        "metrics": to_row_records(comparison),
        **build_diagnostics_record(diagnostics),
    }
    print(serialize_record(record) if args.json else format_comparison(comparison, diagnostics))


def _is_model_path(path: str) -> bool:
    return get_suffix(path) in _MODEL_SUFFIXES
