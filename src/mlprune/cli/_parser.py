"""The commands and their flags. NumPy is not imported, so that `--help` starts quickly."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn, get_args

from mlprune._utils import (
    ClassWeightOptions,
    ConnectionWeightMethod,
    LossOptions,
    OutputKind,
    PruningOptions,
    SplittingOptions,
    Task,
    TrainingOptions,
)
from mlprune.cli._argument_types import (
    parse_delimiter,
    parse_encoding,
    parse_list,
    parse_markers,
    parse_path,
    parse_quantiles,
    parse_seed,
    parse_tolerance,
    parse_unit_counts,
)

# The base class of parsers and argument groups, which has no public name.
type _ArgumentContainer = argparse._ActionsContainer

STANDARD_OUTPUT_PATHS = (None, "-", "/dev/stdout")

_EXIT_USAGE_ERROR = 2
_DEFAULT_TEST_FRACTION = 0.2
_EXAMPLE_DATASETS = ("digits", "iris", "wine", "diabetes", "breast_cancer")
_MODEL_HELP = "a saved model such as model.npz, or an .onnx file"
_DATA_HELP = "CSV, Parquet, .npy or spreadsheet files, or a quoted glob pattern"
_COLUMN_LIST_SETTINGS: dict[str, Any] = {"action": "append", "default": [], "metavar": "COLUMNS"}

# The metavar of a library option determines how its flag is parsed. The default type is float.
_REPEATABLE_METAVARS = ("COLUMNS", "NAME=PRICE,...", "NAME=SIGN,...")
_TYPE_BY_METAVAR: dict[str, Callable[[str], object]] = {
    "N": int,
    "N,N": parse_unit_counts,
    "LAYERS": parse_unit_counts,
    "TOLERANCE": parse_tolerance,
    "Q,Q": parse_quantiles,
    "NAME": str,
    "COLUMN": str,
    "balanced": str,
}


class _ConciseErrorParser(ArgumentParser):
    """A parser that reports a usage error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_USAGE_ERROR, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


class _VersionAction(argparse.Action):
    """An action that prints the version, and reads the package metadata only when invoked."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"mlprune {version('mlprune')}")
        parser.exit()


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """Parse the command and its flags. A usage error exits with code 2."""
    parser = _ConciseErrorParser(
        prog="mlprune",
        description="Feature selection and structured pruning for multilayer perceptrons.",
        epilog="Example: mlprune fit --example digits",
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_fit_arguments(add_command("fit", "Select features and train a small network on a table."))
    _add_predict_arguments(add_command("predict", "Write a prediction for each row."))
    _add_evaluate_arguments(add_command("evaluate", "Compare models on labelled rows."))
    _add_sensitivity_arguments(
        add_command("sensitivity", "Show how strongly a model's outputs depend on each input.")
    )
    _add_prune_arguments(add_command("prune", "Prune a model that is already trained."))
    _add_export_arguments(add_command("export", "Export a model as C, ONNX or SQL."))
    add_command("config", "Show the version, the instruction set and the number of threads.")
    for command_parser in subparsers.choices.values():
        command_parser.add_argument(
            "-q", "--quiet", action="store_true", help="disable progress output"
        )

    args = parser.parse_args(argv, Namespace(order_by=None, group_by=None))
    _validate_flag_combinations(subparsers.choices[args.command], args)
    return args


def get_specified_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return the options in `names` that are not None, so the others keep the library's default."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def get_library_options(args: Namespace, options_class: type) -> dict[str, Any]:
    """Return the fields of the dataclass `options_class` whose flags are specified."""
    names = [option.name for option in fields(options_class) if option.metadata["flag"]]
    return {name: getattr(args, name) for name in names if name in args}


def _validate_flag_combinations(parser: ArgumentParser, args: Namespace) -> None:
    """Exit with a usage error if a flag lacks, or conflicts with, another argument."""
    if args.command == "fit":
        if bool(args.data) == bool(args.example):
            parser.error("specify either data files or --example")
        if args.data and not (args.target or args.warm_start_path):
            parser.error("--target must name the column to predict")
    if args.command in ("fit", "prune"):
        is_tolerance_disabled = "tolerance" in args and args.tolerance is None
        if is_tolerance_disabled and getattr(args, "method", "auto") == "auto":
            parser.error("--tolerance none requires --method gap or svd")
    if getattr(args, "background", None) and not args.attributions:
        parser.error("--background requires --attributions")
    if args.command == "predict" and args.json and args.out in STANDARD_OUTPUT_PATHS:
        parser.error("--json uses standard output, so --out must name a file for the predictions")
    if args.command == "sensitivity":
        has_significance_flags = any([args.fdr, args.feature_groups, args.group_by, args.order_by])
        if has_significance_flags and not args.significance:
            parser.error(
                "--fdr, --feature-groups, --group-by and --order-by require --significance"
            )


def _add_fit_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s (DATA... --target COLUMN | --example NAME) [options]"
    parser.add_argument("data", nargs="*", metavar="DATA", help=_DATA_HELP)
    parser.add_argument(
        "--example", choices=_EXAMPLE_DATASETS, help="use a dataset bundled with scikit-learn"
    )
    column_group = _add_common_flags(parser, target_help="the columns to predict")
    column_group.add_argument(
        "--inputs", **_COLUMN_LIST_SETTINGS, help="the only candidates for feature selection"
    )
    _add_library_flags(column_group, SplittingOptions, exclude={"error_goal"})
    parser.set_defaults(test_fraction=_DEFAULT_TEST_FRACTION)
    _add_pruning_flags(parser, column_group)
    training_group = parser.add_argument_group("training")
    training_group.add_argument(
        "--warm-start",
        dest="warm_start_path",
        metavar="MODEL",
        help="continue to train this model, and keep its columns and layer sizes",
    )
    _add_library_flags(training_group, TrainingOptions, exclude={"error_goal"})
    _add_library_flags(training_group, LossOptions, exclude={"error_goal"})
    _add_library_flags(training_group, ClassWeightOptions, exclude={"error_goal"})
    _add_reader_flags(parser)
    _add_result_flags(parser, file_names="model.npz, result.json and report.html")


def _add_predict_arguments(parser: ArgumentParser) -> None:
    _add_model_and_data_arguments(
        parser, target_help="columns that are not inputs, for a model without column names"
    )
    output_group = parser.add_argument_group("output")
    output_group.add_argument(
        "--proba", action="store_true", help="add the probability of each class"
    )
    _add_attribution_flags(
        output_group, "add each column's attribution to each output, or to a classifier's logits"
    )
    output_group.add_argument(
        "--keep-columns", **_COLUMN_LIST_SETTINGS, help="columns to copy unchanged, such as a key"
    )
    output_group.add_argument(
        "--status",
        action="store_true",
        help="add each row's status: ok, missing, unseen level or out of range",
    )
    output_group.add_argument(
        "--strict",
        action="store_true",
        help="if the rows have drifted from the training rows, write nothing and exit with code 3",
    )
    output_group.add_argument(
        "--json", action="store_true", help="print the row counts, the drift and the notes as JSON"
    )
    _add_destination_flags(
        output_group, "FILE", "the CSV or Parquet file to write (default: CSV to standard output)"
    )


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    column_group = _add_model_and_data_arguments(
        parser, target_help="the columns of true values (default: the first model's targets)"
    )
    parser.usage = "%(prog)s MODEL [MODEL...] DATA... [options]"
    column_group.add_argument("--sample-weight", metavar="COLUMN", help="the weight of each row")
    column_group.add_argument(
        "--group-by", metavar="COLUMN", help="rows with the same value are not independent"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object instead of the table"
    )


def _add_sensitivity_arguments(parser: ArgumentParser) -> None:
    _add_model_and_data_arguments(parser, target_help="the target columns, which are not inputs")
    analysis_group = parser.add_argument_group("analysis")
    analysis_group.add_argument(
        "--measures",
        type=parse_list,
        metavar="NAMES",
        help="the summaries of the derivatives to compute: any of msa (root mean square), "
        "mean_abs, max_abs, mean and std",
    )
    analysis_group.add_argument(
        "--output",
        choices=get_args(OutputKind),
        help="whether to differentiate a classifier's logits or its probabilities (response)",
    )
    analysis_group.add_argument(
        "--layer",
        type=int,
        metavar="N",
        help="analyze the units of this hidden layer instead of the inputs",
    )
    analysis_group.add_argument(
        "--rank", action="store_true", help="add the numerical rank of each hidden layer"
    )
    analysis_group.add_argument(
        "--interactions", action="store_true", help="add the pairs of inputs that interact"
    )
    analysis_group.add_argument(
        "--response-curves",
        action="store_true",
        help="add each column's response curve (accumulated local effects)",
    )
    _add_attribution_flags(analysis_group, "add each column's attributions for up to 2,000 rows")
    analysis_group.add_argument(
        "--connection-weights",
        nargs="?",
        const="olden",
        choices=get_args(ConnectionWeightMethod),
        help="add an importance ranking that is computed from the weights alone",
    )

    significance_group = parser.add_argument_group("significance")
    significance_group.add_argument(
        "--significance",
        action="store_true",
        help="test the significance of each column, by training new networks",
    )
    significance_group.add_argument(
        "--fdr", type=float, metavar="RATE", help="the false discovery rate (default: 0.05)"
    )
    significance_group.add_argument(
        "--feature-groups", **_COLUMN_LIST_SETTINGS, help="columns to test jointly"
    )
    _add_library_flags(
        significance_group, SplittingOptions, exclude={"error_goal", "test_fraction", "knots"}
    )
    _add_result_flags(parser, file_names="result.json and report.html")


def _add_prune_arguments(parser: ArgumentParser) -> None:
    column_group = _add_model_and_data_arguments(
        parser, target_help="the columns that the model predicts (default: match its own outputs)"
    )
    _add_library_flags(
        column_group, SplittingOptions, exclude={"error_goal", "test_fraction", "knots"}
    )
    pruning_group = _add_pruning_flags(parser, column_group)
    pruning_group.add_argument(
        "--no-retrain",
        dest="retrain",
        action="store_false",
        help="compensate in the remaining weights, but take no gradient steps",
    )
    pruning_group.add_argument(
        "--validation",
        action="append",
        metavar="DATA",
        help="validation rows that the model was not trained on",
    )
    _add_result_flags(parser, file_names="model.npz, result.json and report.html")


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument(
        "--dtype",
        choices=("float32", "float64", "int16", "int8"),
        help="the data type of the weights (default: the model's)",
    )
    parser.add_argument(
        "--data",
        "--X",
        nargs="+",
        metavar="DATA",
        help="representative rows, which calibrate quantization and provide a self-test",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the maximum quantization error, relative to the standard deviation of the outputs",
    )
    parser.add_argument("--prefix", metavar="NAME", help="name the C function NAME_predict")
    parser.add_argument("--table", metavar="NAME", help="the table that SQL reads (default: data)")
    parser.add_argument(
        "--dialect",
        metavar="NAME",
        help="duckdb (default), postgres, sqlite or another SQL dialect",
    )
    parser.add_argument(
        "--keep-columns", **_COLUMN_LIST_SETTINGS, help="columns that SQL selects unchanged"
    )
    _add_destination_flags(parser, "FILE", "the .c, .onnx or .sql file to write", required=True)
    parser.add_argument(
        "--target",
        "--ignore",
        **_COLUMN_LIST_SETTINGS,
        help="the columns of --data that are not inputs",
    )
    parser.set_defaults(ignore=[])
    _add_reader_flags(parser)


def _add_model_and_data_arguments(parser: ArgumentParser, target_help: str) -> _ArgumentContainer:
    """Add the arguments of a command that applies a model to data. Return the column group."""
    parser.usage = "%(prog)s MODEL DATA... [options]"
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("data", nargs="+", metavar="DATA", help=_DATA_HELP)
    column_group = _add_common_flags(parser, target_help)
    _add_reader_flags(parser)
    return column_group


def _add_common_flags(parser: ArgumentParser, target_help: str) -> _ArgumentContainer:
    """Add `--n-jobs` and the group of flags that name columns. Return that group."""
    parser.add_argument(
        "--n-jobs", type=int, metavar="N", help="the number of threads (default: all available)"
    )
    group = parser.add_argument_group(
        "columns",
        "COLUMNS is a comma-separated list of case-insensitive names. Such flags can be repeated.",
    )
    group.add_argument("--target", **_COLUMN_LIST_SETTINGS, help=target_help)
    group.add_argument("--ignore", **_COLUMN_LIST_SETTINGS, help="the columns to exclude")
    group.add_argument(
        "--task", choices=get_args(Task), default="auto", help="the task (default: inferred)"
    )
    return group


def _add_pruning_flags(
    parser: ArgumentParser, column_group: _ArgumentContainer
) -> _ArgumentContainer:
    """Add the flags that `fit` and `prune` have in common. Return the pruning group."""
    column_group.add_argument("--sample-weight", metavar="COLUMN", help="the weight of each row")
    group = parser.add_argument_group("pruning")
    _add_library_flags(group, PruningOptions)
    group.add_argument(
        "--seed",
        "--random-state",
        type=parse_seed,
        default=0,
        metavar="N",
        help="the random seed (default: 0)",
    )
    return group


def _add_attribution_flags(group: _ArgumentContainer, attributions_help: str) -> None:
    group.add_argument("--attributions", action="store_true", help=attributions_help)
    group.add_argument(
        "--background",
        action="append",
        metavar="DATA",
        help="the reference rows for attributions (default: the model's stored summary)",
    )


def _add_reader_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading", "These flags override the format that is detected from the file."
    )
    group.add_argument("--sheet", help="the name of a sheet, or its number starting at 1")
    group.add_argument(
        "--missing",
        action="extend",
        type=parse_markers,
        metavar="VALUES",
        help="missing-value codes, such as -200; '' declares that there are none",
    )
    group.add_argument(
        "--not-missing",
        action="extend",
        type=parse_markers,
        metavar="VALUES",
        help="strings, such as NA, to read as categories instead of missing values",
    )
    group.add_argument("--encoding", type=parse_encoding, help="the text encoding (default: UTF-8)")
    group.add_argument(
        "--delimiter",
        type=parse_delimiter,
        metavar="CHARACTER",
        help="the field delimiter: one character, or the word tab",
    )
    group.add_argument(
        "--decimal",
        choices=(".", ","),
        metavar="CHARACTER",
        help="the decimal separator: a point or a comma",
    )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row holds column names",
    )
    group.add_argument(
        "--day-first",
        action=argparse.BooleanOptionalAction,
        help="whether the day precedes the month in dates, so that 01/02 is 1 February",
    )


def _add_result_flags(parser: ArgumentParser, file_names: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--json", action="store_true", help="print one JSON object instead of the text summary"
    )
    _add_destination_flags(group, "DIR", f"the output directory for {file_names}")


def _add_destination_flags(
    group: _ArgumentContainer, metavar: str, out_help: str, *, required: bool = False
) -> None:
    group.add_argument("--out", type=parse_path, metavar=metavar, required=required, help=out_help)
    group.add_argument("--force", action="store_true", help="overwrite existing output")


def _add_library_flags(
    group: _ArgumentContainer, options_class: type, exclude: Collection[str] = ()
) -> None:
    """Add a flag for each field of `options_class` that declares one and is not in `exclude`.

    An unspecified flag is absent from the namespace, so that the library's default applies.
    """
    for option in fields(options_class):
        if option.metadata["flag"] and option.name not in exclude:
            group.add_argument(
                "--" + option.name.replace("_", "-"),
                default=argparse.SUPPRESS,
                help=_format_option_help(option),
                **_get_parsing_settings(option),
            )


def _format_option_help(option: Field[Any]) -> str:
    """Return the first sentence of the description of `option`, without its Sphinx markup."""
    first_sentence = option.metadata["about"].split(". ")[0].rstrip(".")
    text = re.sub(r":class:|`", "", first_sentence)
    return text[0].lower() + text[1:]


def _get_parsing_settings(option: Field[Any]) -> dict[str, Any]:
    """Return the arguments of `add_argument` that determine how `option` is parsed."""
    if option.metadata["choices"]:
        return {"choices": option.metadata["choices"]}
    metavar = option.metadata["flag"]
    if metavar in _REPEATABLE_METAVARS:
        return {"metavar": metavar, "action": "append"}
    return {"metavar": metavar, "type": _TYPE_BY_METAVAR.get(metavar, float)}
