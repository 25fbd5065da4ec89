"""Reading of files, memory maps and iterables as chunks that are paired with their targets."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlprune._utils import MAX_COLUMNS, check_limit
from mlprune.data._arrays import TableLike, is_frame
from mlprune.data._chunks import (
    NO_ROWS_MESSAGE,
    Chunk,
    as_pandas_or_array,
    is_dask_collection,
    is_labelled_chunk,
    is_table,
    prefetch_items,
    split_target,
    take_rows,
)
from mlprune.data._memory_maps import iter_row_blocks, open_npy, open_npy_table, release_pages
from mlprune.data._paths import expand_paths, get_suffix, is_path, is_path_or_paths
from mlprune.data._targets import compute_dask_targets

_DATASET_BATCH_SIZE = 4096
# These identify an array or a frame, a sparse matrix, and a lazy Polars frame.
_SINGLE_TABLE_ATTRIBUTES = ("__array__", "toarray", "collect_schema")


def is_stream(data: TableLike) -> bool:
    """Return whether `data` is read in chunks.

    That applies to files, memory maps, Dask collections, PyTorch datasets and iterables of chunks.
    """
    if is_path_or_paths(data) or isinstance(data, np.memmap):
        return True
    if is_dask_collection(data) or _is_torch_dataset(data):
        return True
    if any(hasattr(data, name) for name in _SINGLE_TABLE_ATTRIBUTES) or isinstance(data, Mapping):
        return False
    if isinstance(data, Sequence):
        return len(data) > 0 and (is_table(data[0]) or is_labelled_chunk(data[0]))
    return isinstance(data, Iterable)


def resolve_target_names(data: TableLike, y: TableLike) -> list[str] | None:
    """Return the columns of `data` that `y` names, or None if `y` provides target values."""
    if isinstance(y, str):
        return None if get_suffix(y) == ".npy" else [y]
    if not isinstance(y, list | tuple) or not y or not all(isinstance(name, str) for name in y):
        return None
    # A list of strings is either column names or class labels.
    if is_frame(data):
        is_name_list = set(y) <= set(data.columns) or len(y) != len(data)
    else:
        can_have_names = is_stream(data) and not isinstance(data, np.memmap)
        is_name_list = can_have_names and len(set(y)) == len(y)
    return list(y) if is_name_list else None


def load_target_values(y: TableLike) -> TableLike:
    """Load targets that are separate from the data as a sliceable array or pandas object."""
    if is_path(y):
        return open_npy(str(y))
    return as_pandas_or_array(compute_dask_targets(y))


def open_source(
    data: TableLike, y: TableLike = None, columns: Sequence[str] | None = None
) -> TableLike:
    """Open paths as `Files`, and return any other `data` unchanged.

    `.npy` files are memory-mapped directly, so they stay a list of paths unless `y` names columns.
    """
    if not is_path_or_paths(data):
        return data
    paths = expand_paths(data)
    if all(get_suffix(path) == ".npy" for path in paths) and not resolve_target_names(data, y):
        return paths
    from mlprune.data.files import Files

    return Files(data, expected=columns)


def read_chunks(
    data: TableLike, y: TableLike = None, columns: Sequence[str] | None = None
) -> Iterator[Chunk]:
    """Yield the non-empty chunks of `data` with their targets, in one pass in this process."""
    data = open_source(data, y, columns)
    target_names = resolve_target_names(data, y)
    if is_files_instance(data):
        if target_names:
            target_names = [data.resolve(name) for name in target_names]
            y = target_names[0] if isinstance(y, str) else target_names
        if columns is not None:
            data = data.select([*columns, *(target_names or ())])
        chunks = prefetch_items(data.iter_chunks())
    elif is_path_or_paths(data):
        chunks = _iter_npy_chunks(data)
    else:
        chunks = _iter_in_memory_chunks(data)

    target_values = None
    if y is not None and not target_names:
        target_values = load_target_values(y)
    row_count = 0
    for chunk in chunks:
        if len(chunk.table) == 0:
            continue
        if y is not None and chunk.y is not None:
            raise ValueError("The chunks are (X, y) pairs, so y must be None.")
        end_row = row_count + len(chunk.table)
        if target_names:
            features, targets = split_target(chunk.table, y)
            chunk = chunk._replace(table=features, y=targets)
        elif target_values is not None:
            if end_row > len(target_values):
                raise ValueError(f"y has {len(target_values):,} rows, but the data has more.")
            chunk = chunk._replace(y=take_rows(target_values, slice(row_count, end_row)))
        row_count = end_row
        yield chunk
        release_pages(target_values)

    if row_count == 0:
        hint = " An iterator can be read only once." if isinstance(data, Iterator) else ""
        raise ValueError(NO_ROWS_MESSAGE + hint)
    if target_values is not None and row_count != len(target_values):
        raise ValueError(f"y has {len(target_values):,} rows, but the data has {row_count:,}.")


def _is_torch_dataset(data: object) -> bool:
    """Return whether `data` is a PyTorch dataset, without importing PyTorch."""
    return isinstance(data, getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))


def is_files_instance(data: object) -> bool:
    """Return whether `data` is a `Files`, without importing `mlprune.data.files`."""
    return isinstance(data, getattr(sys.modules.get("mlprune.data.files"), "Files", ()))


def _batch_torch_dataset(dataset: Any) -> Iterable[Any]:
    """Return the batches of a PyTorch dataset."""
    from torch import Generator
    from torch.utils.data import DataLoader, TensorDataset

    if type(dataset) is TensorDataset:
        return [dataset.tensors]
    # Without a generator of its own, the loader would advance PyTorch's global random state.
    return DataLoader(dataset, batch_size=_DATASET_BATCH_SIZE, generator=Generator())


def _iter_npy_chunks(paths: Sequence[str]) -> Iterator[Chunk]:
    """Yield the rows of `.npy` files, after checking that their column counts are equal."""
    shapes = [open_npy_table(path).shape for path in paths]
    _, expected_column_count = shapes[0]
    total_row_count = 0
    for path, (row_count, column_count) in zip(paths, shapes, strict=True):
        check_limit(column_count, MAX_COLUMNS, f"columns in {path}")
        if column_count != expected_column_count:
            raise ValueError(
                f"{path} has {column_count} columns, but {paths[0]} has {expected_column_count}."
            )
        total_row_count += row_count
    for path in paths:
        start_row = 0
        for block in iter_row_blocks(open_npy_table(path)):
            yield Chunk(
                table=block, start_row=start_row, file=path, estimated_row_count=total_row_count
            )
            start_row += len(block)


def _iter_in_memory_chunks(data: TableLike) -> Iterator[Chunk]:
    """Yield the rows of a table, a memory map, a PyTorch dataset or an iterable of chunks."""
    if _is_torch_dataset(data):
        data = _batch_torch_dataset(data)
    elif isinstance(data, np.memmap) or not is_stream(data):
        data = [data]
    total_row_count = None
    if isinstance(data, list | tuple) and all(map(is_table, data)):
        total_row_count = sum(table.shape[0] for table in data)

    start_row = 0
    template = None
    is_labelled = False
    for item in data:
        table, y = _unpack_chunk(item, start_row)
        if len(table) == 0:
            continue
        if template is None:
            template = take_rows(table, slice(0))
            is_labelled = y is not None
        if (y is not None) != is_labelled:
            raise ValueError(f"Only some chunks are (X, y) pairs: see row index {start_row}.")
        table = _align_columns(table, template, start_row)
        blocks = iter_row_blocks(table) if isinstance(table, np.memmap) else [table]
        row_offset = 0
        for block in blocks:
            yield Chunk(
                table=block,
                y=take_rows(y, slice(row_offset, row_offset + len(block))),
                start_row=start_row + row_offset,
                estimated_row_count=total_row_count,
            )
            release_pages(y)
            row_offset += len(block)
        start_row += len(table)


def _unpack_chunk(item: Any, start_row: int) -> tuple[TableLike, TableLike]:
    """Validate one item of an iterable, and return its table and its targets, which may be None."""
    if isinstance(item, tuple | list) and len(item) == 1:
        (item,) = item  # A DataLoader wraps an unlabelled batch in a list.
    if is_labelled_chunk(item):
        table, y = map(as_pandas_or_array, item)
    else:
        table = as_pandas_or_array(item)
        y = None
    if not is_table(table):
        raise ValueError(
            "Expected a 2D array or frame of rows by columns, or an (X, y) pair; "
            f"got shape {np.shape(table)} at row index {start_row}."
        )
    if y is not None and len(y) != len(table):
        raise ValueError(
            f"The chunk at row index {start_row} has X and y of different lengths: "
            f"{len(table):,} and {len(y):,}."
        )
    return table, y


def _align_columns(table: TableLike, template: TableLike, start_row: int) -> TableLike:
    """Return `table` with its columns in the order of `template`, or raise if they differ."""
    if is_frame(template) == is_frame(table) and template.shape[1] == table.shape[1]:
        if not is_frame(template) or template.columns.equals(table.columns):
            return table
        if set(template.columns) == set(table.columns):
            return table[template.columns]
    raise ValueError(
        f"The chunk at row index {start_row} has different columns from the first chunk."
    )
