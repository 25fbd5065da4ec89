"""The `mlprune fit` command."""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlprune import PrunedMLPClassifier, PrunedMLPRegressor, _kernels, load
from mlprune._utils import (
    ClassWeightOptions,
    Diagnostic,
    LossOptions,
    TrainingOptions,
    create_diagnostic,
)
from mlprune.cli._console import log_progress, queue_diagnostics
from mlprune.cli._data_options import (
    get_reader_options,
    parse_column_values,
    read_sample_weight,
    resolve_columns,
    resolve_optional_column,
    resolve_pruning_options,
    resolve_split_options,
    to_target_argument,
    validate_disjoint_columns,
    validate_input_membership,
)
from mlprune.cli._model_loading import read_model
from mlprune.cli._parser import get_library_options
from mlprune.cli._result_output import prepare_result_directory, write_pruning_result
from mlprune.cli._task_detection import count_distinct_values, has_count_targets, resolve_task
from mlprune.data import Table, get_suffix
from mlprune.data.files import Files
from mlprune.estimators import PrunedMLP, create_warm_start_estimator
from mlprune.preparation import find_date_columns


@dataclass(frozen=True, kw_only=True)
class _ColumnRoles:
    """The role that the flags assign to each column of the data.

    Attributes
    ----------
    targets : the columns to predict.
    inputs : the other columns that the estimator receives, including those of `split_options`.
    sample_weight : the column of `--sample-weight`, if there is one.
    exposure : the column of `--exposure`, if there is one. It is among `inputs`.
    split_options : the estimator's options `group_by` and `order_by`.
    exclusions : the reason for each column that the estimator does not receive.
    """

    targets: list[str]
    inputs: list[str]
    sample_weight: str | None
    exposure: str | None
    split_options: dict[str, Any]
    exclusions: dict[str, Diagnostic]


def run_command(args: Namespace) -> None:
    """Fit a pruned estimator on the data files or on an example dataset, and write the result."""
    if not _kernels.has_openmp:
        queue_diagnostics(create_diagnostic("no_openmp"))
    if not args.example:
        _fit_files(args)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, args.example)
        _write_example_dataset(args.example, path)
        args.data = [str(path)]
        args.target = args.target or ["target"]
        _fit_files(args)


def _write_example_dataset(name: str, path: Path) -> None:
    """Write the scikit-learn dataset `name` to `path` as CSV, in its original units."""
    from sklearn import datasets

    load_dataset = getattr(datasets, f"load_{name}")
    options = {"scaled": False} if name == "diabetes" else {}
    load_dataset(as_frame=True, **options).frame.to_csv(path, index=False)


def _fit_files(args: Namespace) -> None:
    """Fit a pruned estimator on the files in `args.data`, and write the result."""
    model_paths = [args.warm_start_path] if args.warm_start_path else []
    result_directory = prepare_result_directory(args, args.data, *model_paths)
    if args.warm_start_path:
        estimator, files = _load_warm_start(args)
        roles = _assign_column_roles(args, files)
        estimator.set_params(**_resolve_estimator_options(args, files, roles))
    else:
        files = Files(args.data, **get_reader_options(args))
        roles = _assign_column_roles(args, files)
        estimator, files = _create_estimator(args, files, roles)

    task = "classification" if isinstance(estimator, PrunedMLPClassifier) else "regression"
    log_progress(f"Fitting {', '.join(roles.targets)} ({task}) on {len(roles.inputs):,} columns")
    estimator.fit(
        files.select([*roles.inputs, *roles.targets]),
        to_target_argument(roles.targets),
        sample_weight=read_sample_weight(files, roles.sample_weight),
    )
    write_pruning_result(args, result_directory, estimator, files, roles.targets, roles.exclusions)


def _load_warm_start(args: Namespace) -> tuple[PrunedMLP, Files]:
    """Load the estimator of `--warm-start`, and open the data with its schema."""
    model = read_model(args.warm_start_path, args.task).for_task(args.task)
    is_onnx = get_suffix(args.warm_start_path) == ".onnx"
    source = None if is_onnx else load(args.warm_start_path)
    estimator = create_warm_start_estimator(source if isinstance(source, PrunedMLP) else model)
    args.target = args.target or list(model.targets.names or ())
    return estimator, model.open(args.data, **get_reader_options(args)).select_all()


def _resolve_estimator_options(
    args: Namespace, files: Files, roles: _ColumnRoles
) -> dict[str, Any]:
    """Return the parameters of the estimator that the flags specify."""
    options = {
        **resolve_pruning_options(args, files, roles.inputs),
        **get_library_options(args, TrainingOptions),
        **get_library_options(args, ClassWeightOptions),
        **get_library_options(args, LossOptions),
        **roles.split_options,
        "knots": getattr(args, "knots", "auto"),
        "test_fraction": args.test_fraction,
    }
    if "monotonic_cst" in options:
        flag = "--monotonic-cst"
        options["monotonic_cst"] = parse_column_values(files, args.monotonic_cst, flag, "age=-1")
        validate_input_membership(flag, options["monotonic_cst"], roles.inputs)
    if roles.exposure is not None:
        options["exposure"] = roles.exposure
    return options


def _create_estimator(
    args: Namespace, files: Files, roles: _ColumnRoles
) -> tuple[PrunedMLP, Files]:
    """Return the estimator for the task, and `files` with the targets read as it needs them."""
    options = _resolve_estimator_options(args, files, roles)
    loss_options = get_library_options(args, LossOptions)
    loss_options.pop("error_goal", None)
    if loss_options and args.task == "classification":
        flag = next(iter(loss_options)).replace("_", "-")
        raise ValueError(f"--{flag} applies only to regression, but --task is classification.")
    task, task_diagnostic = resolve_task(
        files, roles.targets, "regression" if loss_options else args.task
    )
    if task_diagnostic is not None:
        queue_diagnostics(task_diagnostic)
    if task == "regression" and not loss_options and has_count_targets(files, roles.targets):
        queue_diagnostics(create_diagnostic("poisson_loss_suggested", targets=roles.targets))
    if task == "classification" and _has_fractional_binary_labels(files, roles.targets):
        # A classifier rejects fractional labels as a continuous target, but accepts their text.
        files = Files(args.data, text_columns=roles.targets, **get_reader_options(args))
    if task == "regression" and "class_weight" in options:
        raise ValueError(
            "--class-weight applies only to classification, but the task is regression."
        )
    estimator_class = PrunedMLPRegressor if task == "regression" else PrunedMLPClassifier
    return estimator_class(**options), files


def _assign_column_roles(args: Namespace, files: Files) -> _ColumnRoles:
    """Resolve the flags that name columns, and raise ValueError if they conflict."""
    targets = resolve_columns(files, args.target)
    if not targets:
        raise ValueError(f"--target must name the column to predict, but is {args.target!r}.")
    weight_column = resolve_optional_column(files, args.sample_weight)
    exposure = resolve_optional_column(files, getattr(args, "exposure", None))
    split_options = resolve_split_options(args, files)
    ignored_columns = resolve_columns(files, args.ignore)
    listed_columns = resolve_columns(files, args.inputs)

    columns_by_flag: dict[str, Sequence[str | None]] = {
        "--target": targets,
        "--ignore": ignored_columns,
        "--inputs": listed_columns,
    }
    if weight_column and weight_column not in ignored_columns:
        columns_by_flag["--sample-weight"] = [weight_column]
    validate_disjoint_columns(columns_by_flag)
    validate_disjoint_columns(columns_by_flag | {"--inputs": [], "--exposure": [exposure]})
    validate_disjoint_columns(
        {"--target": targets, "--group-by or --order-by": list(split_options.values())}
    )

    exclusions = dict.fromkeys(ignored_columns, create_diagnostic("ignored_column"))
    if listed_columns:
        named_columns = {*listed_columns, exposure, *targets, *ignored_columns}
        unlisted_columns = [name for name in files.columns if name not in named_columns]
        exclusions |= dict.fromkeys(unlisted_columns, create_diagnostic("unlisted_column"))
        if split_options.get("order_by", "auto") == "auto":
            # A date column determines the validation split even if it is not an input.
            date_column = _find_first_date_column(files, unlisted_columns)
            if date_column is not None:
                split_options["order_by"] = date_column
    if weight_column:
        exclusions[weight_column] = create_diagnostic("sample_weight_column")
    for name in split_options.values():
        exclusions.pop(name, None)

    inputs = [name for name in files.columns if name not in exclusions and name not in targets]
    if not inputs:
        raise ValueError(
            f"No input column remains: each of the {len(files.columns):,} columns is a target, or "
            "is excluded by --ignore, --inputs or --sample-weight."
        )
    return _ColumnRoles(
        targets=targets,
        inputs=inputs,
        sample_weight=weight_column,
        exposure=exposure,
        split_options=split_options,
        exclusions=exclusions,
    )


def _find_first_date_column(files: Files, columns: list[str]) -> str | None:
    """Return the first of `columns` that holds calendar dates in the first chunk, or None."""
    datetime_columns = [name for name in columns if files.kinds[name] == "date"]
    if not datetime_columns:
        return None
    first_chunk = next(iter(files.select(datetime_columns)))
    date_indices = find_date_columns(Table(first_chunk))
    return datetime_columns[date_indices[0]] if len(date_indices) else None


def _has_fractional_binary_labels(files: Files, targets: list[str]) -> bool:
    """Return whether the only target has two distinct numeric values that are not both integers."""
    if len(targets) > 1 or files.kinds[targets[0]] != "numeric":
        return False
    first_chunk = next(iter(files.select(targets)))
    labels = Table(first_chunk).to_numeric([0])
    if not (labels % 1 > 0).any():
        return False
    distinct_values, _ = count_distinct_values(files, targets)
    return len(distinct_values) == 2
