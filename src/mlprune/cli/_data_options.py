"""Conversion of the flags that refer to files and columns into arguments for the library."""

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlprune._utils import PruningOptions
from mlprune.cli._parser import get_library_options, get_specified_options
from mlprune.data import Table, normalize_text
from mlprune.data.files import Files

_READER_OPTION_NAMES = (
    "sheet",
    "missing",
    "encoding",
    "delimiter",
    "decimal",
    "header",
    "day_first",
    "not_missing",
)
_ORDER_BY_KEYWORDS = {"auto": "auto", "rows": "rows", "none": None}
# Only a comma that follows a number is a separator, so a column name may contain commas.
_PAIR_PATTERN = re.compile(r"(.+?)=\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*(?:,|$)")
_FINAL_NUMBER_PATTERN = re.compile(r"=[^,]+,?$")


def get_reader_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Files` that the command line specifies."""
    return get_specified_options(args, *_READER_OPTION_NAMES)


def resolve_columns(files: Files, flag_values: Sequence[str]) -> list[str]:
    """Return the distinct columns that the values of a repeatable flag name.

    A value is split at commas, unless the whole value is the name of a column.
    """
    names: list[str] = []
    for value in flag_values:
        if _has_column(files, value):
            names.append(value)
        else:
            names.extend(name for name in value.split(",") if name)
    return list(dict.fromkeys(files.resolve(name) for name in names))


def resolve_optional_column(files: Files, name: str | None) -> str | None:
    """Return the column that a flag names, or None if the flag is absent."""
    return None if name is None else files.resolve(name)


def resolve_split_options(args: Namespace, files: Files) -> dict[str, Any]:
    """Return the option `group_by` and, if `--order-by` is specified, the option `order_by`."""
    options = {"group_by": resolve_optional_column(files, args.group_by)}
    if args.order_by is None:
        return options
    keyword = args.order_by.lower()
    if keyword in _ORDER_BY_KEYWORDS and not _has_column(files, args.order_by):
        options["order_by"] = _ORDER_BY_KEYWORDS[keyword]
    else:
        options["order_by"] = files.resolve(args.order_by)
    return options


def resolve_pruning_options(
    args: Namespace, files: Files, input_columns: Sequence[str]
) -> dict[str, Any]:
    """Return the keyword arguments that `prune` and the pruned estimators have in common."""
    options = get_library_options(args, PruningOptions)
    always_keep = resolve_columns(files, options.get("always_keep", ()))
    feature_groups = resolve_feature_groups(files, options.get("feature_groups", ()))
    validate_input_membership("--always-keep", always_keep, input_columns)
    for feature_group in feature_groups:
        validate_input_membership("--feature-groups", feature_group, input_columns)
    if "feature_costs" in options:
        costs = parse_column_values(files, options["feature_costs"], "--feature-costs", "lidar=80")
        options["feature_costs"] = {
            name: cost for name, cost in costs.items() if name in input_columns
        }
    return {
        **options,
        **get_specified_options(args, "n_jobs"),
        "always_keep": always_keep or None,
        "feature_groups": feature_groups or None,
        "random_state": args.seed,
    }


def resolve_feature_groups(files: Files, flag_values: Sequence[str]) -> list[list[str]]:
    """Return a list of columns for each occurrence of `--feature-groups`."""
    return [resolve_columns(files, [value]) for value in flag_values]


def to_target_argument(targets: list[str]) -> str | list[str] | None:
    """Return `targets` as the library's `y`: None, one column name or a list of several."""
    if not targets:
        return None
    return targets[0] if len(targets) == 1 else targets


def read_column(files: Files, name: str) -> np.ndarray:
    """Read all the values of one column into memory."""
    return files.select([name]).read()[name].to_numpy()


def read_sample_weight(files: Files, column: str | None) -> np.ndarray | None:
    """Read and validate the `column` of `--sample-weight`. Return None if there is none."""
    if column is None:
        return None
    kind = files.kinds[column]
    if kind != "numeric":
        raise ValueError(f"--sample-weight requires a numeric column, but {column!r} is {kind}.")
    weights = Table(files.select([column]).read()).to_numeric([0])[:, 0]
    is_valid = np.isfinite(weights) & (weights >= 0)
    invalid_indices = np.flatnonzero(~is_valid)
    if len(invalid_indices):
        row_index = invalid_indices[0]
        raise ValueError(
            f"--sample-weight must not be missing, infinite or negative, but data row "
            f"{row_index + 1} of the column {column!r} has {weights[row_index]:g}."
        )
    return weights


def validate_disjoint_columns(columns_by_flag: Mapping[str, Sequence[str | None]]) -> None:
    """Raise ValueError if two different flags name the same column."""
    flag_by_column: dict[str, str] = {}
    for flag, columns in columns_by_flag.items():
        for column in filter(None, columns):
            first_flag = flag_by_column.setdefault(column, flag)
            if first_flag != flag:
                raise ValueError(f"The column {column!r} is in both {first_flag} and {flag}.")


def _has_column(files: Files, name: str) -> bool:
    """Return whether `files` has a column called `name`, compared case-insensitively."""
    return normalize_text(name) in map(normalize_text, files.columns)


def validate_input_membership(
    flag: str, columns: Sequence[str], input_columns: Sequence[str]
) -> None:
    input_column_set = set(input_columns)
    for column in columns:
        if column not in input_column_set:
            raise ValueError(f"{flag} names {column!r}, which is not among the inputs.")


def parse_column_values(
    files: Files, flag_values: Sequence[str], flag: str, example: str
) -> dict[str, float]:
    """Parse values such as `a=1,b=2.5` into a number for each named column."""
    numbers: dict[str, float] = {}
    for value in flag_values:
        pairs = _PAIR_PATTERN.findall(value)
        if len(pairs) != value.count("=") or not _FINAL_NUMBER_PATTERN.search(value):
            raise ValueError(f"{flag} takes pairs such as {example}, not {value!r}.")
        for name, number in pairs:
            numbers[files.resolve(name.strip())] = float(number)
    return numbers
