"""The `mlprune prune` command."""

from argparse import Namespace

import mlprune
from mlprune._utils import create_diagnostic
from mlprune.cli._console import log_progress, queue_diagnostics
from mlprune.cli._data_options import (
    get_reader_options,
    read_column,
    read_sample_weight,
    resolve_columns,
    resolve_optional_column,
    resolve_pruning_options,
    resolve_split_options,
    to_target_argument,
)
from mlprune.cli._model_loading import open_input_files, read_model
from mlprune.cli._result_output import prepare_result_directory, write_pruning_result
from mlprune.cli._text_output import format_layer_sizes
from mlprune.data import DATE
from mlprune.data.files import Files
from mlprune.encoding import is_identifier_name
from mlprune.estimators import create_estimator_from_result


def run_command(args: Namespace) -> None:
    """Prune a trained model on the data files, and write the result."""
    data_paths = [*args.data, *(args.validation or ())]
    result_directory = prepare_result_directory(args, data_paths, args.model)
    model = read_model(args.model, args.task)
    non_input_columns = [name for name in (args.sample_weight, args.group_by) if name]
    input_files = open_input_files(model, args, non_input_columns)
    files = input_files.select_all()
    targets = resolve_columns(files, args.target)
    if not targets:
        queue_diagnostics(create_diagnostic("no_target"))
    selected_columns = [*input_files.columns, *targets]
    y = to_target_argument(targets)

    options = resolve_pruning_options(args, files, input_files.columns)
    if args.validation:
        validation_files = _open_validation_files(files, selected_columns, args)
        options["validation_data"] = (validation_files, y)
    if args.group_by:
        options["groups"] = read_column(files, files.resolve(args.group_by))
    options["order_by"] = resolve_split_options(args, files).get("order_by", "auto")
    # A model without column names reads columns by position, so it can be given no others.
    if model.encoding.has_column_names:
        excluded_columns = resolve_columns(files, [*args.ignore, *non_input_columns])
        other_columns = set(files.columns).difference(selected_columns, excluded_columns)
        selected_columns += [
            name
            for name, kind in files.kinds.items()
            if name in other_columns
            and (kind == DATE or is_identifier_name(name) or name == options["order_by"])
        ]
    weight_column = resolve_optional_column(files, args.sample_weight)
    sample_weight = read_sample_weight(files, weight_column)

    layer_sizes = format_layer_sizes(model.network.layer_sizes)
    log_progress(f"Pruning {args.model}: layer sizes {layer_sizes}")
    result = mlprune.prune(
        model,
        files.select(selected_columns),
        y,
        retrain=args.retrain,
        sample_weight=sample_weight,
        task=args.task,
        **options,
    )
    if result.evaluation.rows == "seen" and targets:
        queue_diagnostics(create_diagnostic("no_validation_data"))
    if result.model.responses is not result.network:
        queue_diagnostics(create_diagnostic("logits_converted"))

    selected_column_set = set(selected_columns)
    unused_columns = [name for name in files.columns if name not in selected_column_set]
    exclusions = dict.fromkeys(unused_columns, create_diagnostic("not_model_input"))
    estimator = create_estimator_from_result(result)
    write_pruning_result(args, result_directory, estimator, files, targets, exclusions)


def _open_validation_files(training_files: Files, columns: list[str], args: Namespace) -> Files:
    """Open `--validation` with the names of `training_files`, and the schema of its `columns`."""
    options = get_reader_options(args)
    options["missing"] = training_files.missing
    options["not_missing"] = training_files.not_missing
    return Files(
        args.validation,
        expected=training_files.columns,
        hundred=training_files.hundred,
        schema=training_files.select(columns).schema,
        **options,
    ).select(columns)
