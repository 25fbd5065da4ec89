"""Expansion of paths, globs and directories to lists of files."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_PARQUET_CODEC_SUFFIXES = (".gzip", ".gz", ".snappy", ".zst")
_HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
# A path component such as "_SUCCESS" or "_temporary", but not a partition such as "_key=1".
_METADATA_COMPONENT_PATTERN = r"(^|/)_[^/=]*(/|$)"


def is_path(value: object) -> bool:
    """Return whether `value` is a single path or glob."""
    return isinstance(value, str | os.PathLike)


def is_path_or_paths(value: object) -> bool:
    """Return whether `value` is a path, a glob or a non-empty list of them."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and is_path(value[0])
    return is_path(value)


def get_suffix(path: str) -> str:
    """Return the file extension in lower case.

    A codec suffix after `.parquet` is ignored, because Parquet is compressed internally.
    """
    suffixes = [suffix.lower() for suffix in Path(path).suffixes]
    if not suffixes:
        return ""
    if len(suffixes) > 1 and suffixes[-2] == ".parquet" and suffixes[-1] in _PARQUET_CODEC_SUFFIXES:
        return ".parquet"
    return suffixes[-1]


def parse_hive_partition(path: str, root_directory: str) -> dict[str, str | None]:
    """Parse the Hive partition keys, such as ``year=2020``, between `root_directory` and a file."""
    partition_values: dict[str, str | None] = {}
    for component in Path(path).relative_to(root_directory).parent.parts:
        name, separator, value = component.partition("=")
        if separator:
            partition_values[unquote(name)] = None if value == _HIVE_NULL_VALUE else unquote(value)
    return partition_values


def expand_user_paths(paths: Any) -> list[str]:
    """Return a path or an iterable of paths as a list of strings, with `~` expanded."""
    if is_path(paths):
        paths = [paths]
    return [os.path.expanduser(path) for path in paths]


def expand_paths(paths: Any) -> list[str]:
    """List the files that a path, a glob, a Parquet directory or a list of those refers to.

    The files of each glob or directory are in natural sort order: part2 precedes part10.
    """
    file_paths: list[str] = []
    for path in expand_user_paths(paths):
        if os.path.isdir(path):
            file_paths += _list_parquet_files(path)
        elif os.path.isfile(path):
            file_paths.append(path)
        elif os.path.exists(path):
            raise ValueError(f"{path} is a pipe or a device. Save its rows to a file first.")
        else:
            matching_paths = _sort_files(glob.glob(path, recursive=True))
            if not matching_paths:
                raise FileNotFoundError(f"No file matches {path}.")
            file_paths += matching_paths
    if not file_paths:
        raise ValueError("The list of files is empty.")
    return file_paths


def _list_parquet_files(directory: str) -> list[str]:
    """List the Parquet files under `directory`, except hidden ones (prefixed by "." or "_")."""
    file_paths = _sort_files(
        os.path.join(directory, relative_path)
        for relative_path in glob.glob("**", root_dir=directory, recursive=True)
        if get_suffix(relative_path) in PARQUET_SUFFIXES
        and not re.search(_METADATA_COMPONENT_PATTERN, relative_path)
    )
    if not file_paths:
        example_glob = os.path.join(directory, "*.csv")
        raise IsADirectoryError(
            f"{directory} is a directory with no Parquet file. "
            f"Pass a glob that matches its files, such as {example_glob!r}."
        )
    return file_paths


def _sort_files(paths: Iterable[str]) -> list[str]:
    """Return the regular files among `paths`, in natural sort order."""
    return sorted(filter(os.path.isfile, paths), key=_to_natural_sort_key)


def _to_natural_sort_key(path: str) -> tuple[list[int | str], str]:
    # The capturing group puts the runs of digits at the odd indices.
    tokens = re.split(r"(\d+)", path)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path
