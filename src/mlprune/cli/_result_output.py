"""Writing a result to the directory of `--out` and to standard output."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlprune._utils import Diagnostic
from mlprune.cli._console import drain_diagnostics, escape_control_characters, format_note
from mlprune.cli._json_output import (
    Record,
    build_diagnostics_record,
    build_pruning_record,
    serialize_record,
)
from mlprune.cli._output_paths import (
    JSON_FILE_NAME,
    MODEL_FILE_NAME,
    REPORT_FILE_NAME,
    ResultDirectory,
)
from mlprune.cli._text_output import format_pruning_summary
from mlprune.data import expand_paths
from mlprune.data.files import Files
from mlprune.storage import save

if TYPE_CHECKING:
    from mlprune.analysis import Sensitivity
    from mlprune.estimators import PrunedMLP


def prepare_result_directory(
    args: Namespace, data_paths: list[str], *model_paths: str
) -> ResultDirectory | None:
    """Validate the directory of `--out` before the work starts. Return None if there is none.

    The result may not overwrite any of `data_paths`, which may be globs, or of `model_paths`.
    """
    if not args.out:
        return None
    input_paths = [*expand_paths(data_paths), *model_paths]
    return ResultDirectory(args.out, args.force, input_paths)


def write_pruning_result(
    args: Namespace,
    result_directory: ResultDirectory | None,
    estimator: PrunedMLP,
    files: Files,
    targets: list[str],
    exclusions: Mapping[str, Diagnostic],
) -> None:
    """Write the result of `fit` or `prune`.

    `exclusions` has the reason for each column of `files` that `estimator` did not receive.
    """
    record = build_pruning_record(estimator, files, targets, exclusions)
    record["seed"] = args.seed
    diagnostics = drain_diagnostics([*files.diagnostics, *estimator.result_.diagnostics])
    record |= build_diagnostics_record(diagnostics)
    summary = format_pruning_summary(estimator.result_, record)
    if result_directory is None:
        summary += "\n\nNothing was saved. Pass --out DIR to save the model and a report."
    write_result(args, result_directory, record, summary, estimator, left_out=exclusions)


def write_result(
    args: Namespace,
    result_directory: ResultDirectory | None,
    record: Record,
    summary: str,
    subject: PrunedMLP | Sensitivity,
    **report_options: Any,
) -> None:
    """Write the files of `result_directory`, then print `summary` or, with `--json`, `record`.

    `subject` and `report_options` are passed to `write_report`. An estimator is also saved.
    """
    json_text = serialize_record(record)
    if result_directory is not None:
        from mlprune.report import write_report

        prune_result = getattr(subject, "result_", None)
        # The report adds the diagnostics of a PruneResult itself.
        reported_diagnostics = () if prune_result is None else prune_result.diagnostics
        notes = [
            format_note(diagnostic)
            for diagnostic in record["diagnostics"]
            if diagnostic not in reported_diagnostics
        ]
        title = f"mlprune {args.command}: {Path(args.data[0]).name}"
        with result_directory.stage_files() as staging_directory:
            if prune_result is not None:
                save(subject, staging_directory / MODEL_FILE_NAME)
            report_path = staging_directory / REPORT_FILE_NAME
            write_report(subject, report_path, title=title, notes=notes, **report_options)
            (staging_directory / JSON_FILE_NAME).write_text(json_text + "\n", encoding="utf-8")
            file_names = sorted(path.name for path in staging_directory.iterdir())
        summary += f"\n\nWrote {', '.join(file_names)} to {escape_control_characters(args.out)}"
    print(json_text if args.json else summary)
