"""The `mlprune sensitivity` command."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import mlprune
from mlprune._utils import Tabular, create_diagnostic
from mlprune.analysis import SINGLE_ROW_DIAGNOSTIC, Sensitivity
from mlprune.cli._console import drain_diagnostics, queue_diagnostics
from mlprune.cli._data_options import (
    resolve_columns,
    resolve_feature_groups,
    resolve_split_options,
    to_target_argument,
)
from mlprune.cli._json_output import build_diagnostics_record, build_sensitivity_record
from mlprune.cli._model_loading import open_background_files, open_input_files, read_model
from mlprune.cli._parser import get_specified_options
from mlprune.cli._result_output import prepare_result_directory, write_result
from mlprune.cli._text_output import format_sensitivity_summary
from mlprune.data import get_suffix
from mlprune.data.files import Files
from mlprune.interop import sample_table
from mlprune.model import Model

if TYPE_CHECKING:
    from mlprune.analysis import LayerRank, Ranking
    from mlprune.inference import Significance

_MAX_ATTRIBUTION_ROWS = 2000


def run_command(args: Namespace) -> None:
    """Summarize the model's derivatives, run any additional analyses, and write the result."""
    data_paths = [*args.data, *(args.background or ())]
    result_directory = prepare_result_directory(args, data_paths, args.model)
    model = read_model(args.model, args.task)
    files = open_input_files(model, args)
    X = files.paths if _can_memory_map(model, files) else files

    options = get_specified_options(args, "measures", "layer", "output", "n_jobs")
    sensitivity = mlprune.sensitivity(model, X, task=args.task, **options)
    if args.task == "auto" and not model.targets.is_explicit:
        queue_diagnostics(create_diagnostic("task_inferred", task=sensitivity.task))
    if sensitivity.n_rows == 1 and not args.attributions:
        queue_diagnostics(SINGLE_ROW_DIAGNOSTIC)
    analyses = _run_additional_analyses(model, files, args)
    ranks: Sequence[LayerRank] = ()
    if args.rank:
        ranks = mlprune.hidden_rank(model, X, n_jobs=args.n_jobs)

    sensitivity = _apply_column_names(sensitivity, model, files, args.target)
    record = build_sensitivity_record(sensitivity, ranks, analyses)
    record |= build_diagnostics_record(drain_diagnostics(files.diagnostics))
    summary = format_sensitivity_summary(sensitivity, ranks, analyses, record)
    write_result(args, result_directory, record, summary, sensitivity, ranks=ranks, **analyses)


def _can_memory_map(model: Model, files: Files) -> bool:
    """Return whether `files` are `.npy` arrays that `model` can read without any conversion."""
    return (
        all(get_suffix(path) == ".npy" for path in files.paths)
        and files.columns == files.select_all().columns
        and not files.missing
        and not model.encoding.level_lookups
    )


def _apply_column_names(
    sensitivity: Sensitivity, model: Model, files: Files, target_flag_values: Sequence[str]
) -> Sensitivity:
    """Name the inputs and outputs of `sensitivity` after columns, where `model` has no names."""
    metadata = sensitivity.about.with_column_names(model, files.columns)
    targets = resolve_columns(files.select_all(), target_flag_values)
    if model.network.output_names is None and len(targets) == model.network.n_outputs:
        metadata = replace(metadata, output_names=tuple(targets))
    return replace(sensitivity, about=metadata)


def _run_additional_analyses(model: Model, files: Files, args: Namespace) -> dict[str, Tabular]:
    """Run the analyses that the flags request, and key them by the parameter of `write_report`."""
    analyses: dict[str, Tabular] = {}
    options = get_specified_options(args, "task", "output", "n_jobs")
    if args.interactions:
        analyses["interactions"] = mlprune.interactions(model, files, **options)
    if args.response_curves:
        analyses["curves"] = mlprune.response_curves(model, files, **options)
    if args.attributions:
        sample = sample_table(model, files, _MAX_ATTRIBUTION_ROWS).data
        background_files = open_background_files(model, args)
        analyses["attributions"] = mlprune.attributions(model, sample, background_files, **options)
    if args.connection_weights:
        analyses["weights"] = _compute_connection_weights(model, files, args)
    if args.significance:
        task_model = model.for_task(args.task)
        analyses["significance"] = _compute_significance(task_model, files.select_all(), args)
    return analyses


def _compute_connection_weights(model: Model, files: Files, args: Namespace) -> Ranking:
    """Rank the inputs by connection weights, and name them after columns if they have no names."""
    ranking = mlprune.connection_weights(model, args.connection_weights)
    if model.encoding.has_column_names or len(files.columns) != len(ranking.input_names):
        return ranking
    return replace(ranking, input_names=tuple(files.columns))


def _compute_significance(model: Model, files: Files, args: Namespace) -> Significance:
    """Test every column of `files` that is not ignored, by training new networks.

    `model` provides only the task and the default targets. Testing it directly would be biased,
    because its columns may have been selected on these rows.
    """
    targets = resolve_columns(files, args.target or model.targets.names or ())
    if not targets:
        raise ValueError("--significance requires --target to name the column to predict.")
    excluded_columns = {*resolve_columns(files, args.ignore), *targets}
    input_columns = [name for name in files.columns if name not in excluded_columns]
    estimator = mlprune.MLPRegressor() if model.task == "regression" else mlprune.MLPClassifier()
    return mlprune.significance(
        estimator,
        files.select([*input_columns, *targets]),
        to_target_argument(targets),
        feature_groups=resolve_feature_groups(files, args.feature_groups),
        **resolve_split_options(args, files),
        **get_specified_options(args, "fdr", "n_jobs"),
    )
