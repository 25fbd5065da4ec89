"""Conversion of any container of batches to a sequence that is identical on every pass."""

import copy
import os
import pickle
import tempfile
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 256  # Rows per batch, when a single table or a Dataset is split into batches.

# A tensor or array, or any nesting of tuples, lists and mappings that contains some.
TensorTree = Any


def map_tensors(transform: Callable[[torch.Tensor], torch.Tensor], tree: TensorTree) -> TensorTree:
    """Return `tree` with `transform` applied to every tensor and numeric array in it."""
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        tree = torch.tensor(np.ascontiguousarray(tree))
    if isinstance(tree, torch.Tensor):
        return transform(tree)
    if isinstance(tree, Mapping):
        # A tokenizer's result is a UserDict, whose items `forward` may read as attributes.
        mapping = copy.copy(tree) if isinstance(tree, UserDict) else {}
        mapping.update({key: map_tensors(transform, child) for key, child in tree.items()})
        return mapping
    if isinstance(tree, tuple | list):
        children = [map_tensors(transform, child) for child in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*children) if is_named_tuple else type(tree)(children)
    return tree


def list_named_tensors(tree: TensorTree, path: str = "") -> list[tuple[str, torch.Tensor]]:
    """Return the tensors in `tree`, each with its dotted path, in the order of `map_tensors`."""
    if isinstance(tree, torch.Tensor):
        return [(path, tree)]
    if not isinstance(tree, Mapping | tuple | list):
        return []
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    named_tensors = []
    for key, child in children:
        child_path = f"{path}.{key}" if path else str(key)
        named_tensors += list_named_tensors(child, child_path)
    return named_tensors


def list_tensors(tree: TensorTree) -> list[torch.Tensor]:
    """Return the tensors in `tree`, in the order of `map_tensors`."""
    return [tensor for _, tensor in list_named_tensors(tree)]


class SpooledList[Item](Sequence[Item]):
    """A list whose items are stored in `file`, and are read again on each access."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: list[int] = []

    def append(self, item: Item) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)


def _is_single_table(batches: object) -> bool:
    """Return whether `batches` is one tensor, one dict of tensors, or a tuple such as `(X, y)`.

    A tuple of tensors with the same layout is a sequence of batches instead.
    """
    if not isinstance(batches, tuple) or not batches:
        return isinstance(batches, torch.Tensor | np.ndarray | Mapping)
    if not all(isinstance(array, torch.Tensor | np.ndarray) and array.ndim for array in batches):
        return False
    if len(batches) == 2:
        layouts = {(array.shape[1:], array.dtype) for array in batches}
    else:
        layouts = {(array.ndim, array.dtype) for array in batches}
    row_counts = {len(array) for array in batches}
    return len(layouts) > 1 and len(row_counts) == 1


def _split_table(table: TensorTree) -> list[TensorTree]:
    """Split every tensor in `table` into batches of `BATCH_SIZE` rows."""
    table = map_tensors(torch.Tensor.detach, table)
    row_count = min(map(len, list_tensors(table)), default=0)

    def slice_batch(start: int) -> TensorTree:
        return map_tensors(lambda tensor: tensor[start : start + BATCH_SIZE], table)

    return [slice_batch(start) for start in range(0, row_count, BATCH_SIZE)]


@contextmanager
def open_batches(batches: Any) -> Iterator[Sequence[TensorTree]]:
    """Yield `batches` as a non-empty sequence, splitting a single table or a `Dataset`."""
    if _is_single_table(batches):
        batches = _split_table(batches)
    elif isinstance(batches, Dataset):
        batches = DataLoader(batches, BATCH_SIZE)
    elif isinstance(batches, str) or hasattr(batches, "columns") or not np.iterable(batches):
        raise TypeError(
            "batches must be a DataLoader or a list of tensors, tuples or dicts, "
            f"not a {type(batches).__name__}."
        )
    with tempfile.TemporaryFile() as file:
        if not isinstance(batches, list | tuple):
            # A generator runs only once, and a loader may reshuffle.
            spooled_batches = SpooledList[TensorTree](file)
            for batch in batches:
                # Without the clone, pickling a slice would write the whole underlying storage.
                spooled_batches.append(map_tensors(lambda tensor: tensor.detach().clone(), batch))
            batches = spooled_batches
        if len(batches) == 0:
            raise ValueError("The data contains no batches; at least one is required.")
        yield batches
