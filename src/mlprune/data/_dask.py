"""Map, reduce and sample over Dask collections, with one task per partition.

A task returns its result in a list, which is empty if the partition has no rows.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from mlprune._utils import is_progress_enabled, track_progress
from mlprune.data._arrays import BadValueError, TableLike
from mlprune.data._chunks import (
    NO_ROWS_MESSAGE,
    concatenate_rows,
    is_dask_collection,
    locate_cell_errors,
    split_target,
    take_rows,
)
from mlprune.data._sampling import RowSample, Seed, sample_row_indices
from mlprune.data._sources import load_target_values, resolve_target_names

# This is called as `function(table, y_partition, n_jobs)`.
type _PartitionFunction[Result] = Callable[[TableLike, TableLike, int | None], Result]

_MERGE_FAN_IN = 8
# If the partitions' lengths are unknown, `BadValueError.file` is this and the partition's index.
_PARTITION_PREFIX = "Partition "
# These tasks belong to the disk and peer-to-peer shuffles, whose row order differs between runs.
_SHUFFLE_TASK_PREFIXES = ("diskshuffle-", "shuffle-barrier-")


class DaskPartitions:
    """Pair each partition of a Dask array or data frame with its targets."""

    def __init__(
        self, data: TableLike, y: TableLike = None, columns: Sequence[str] | None = None
    ) -> None:
        if data.ndim != 2:
            raise ValueError(f"Expected a 2D Dask array or frame, got {data.ndim} dimensions.")
        target_names = resolve_target_names(data, y)
        if columns is not None and not isinstance(data, da.Array):
            required_columns = list(dict.fromkeys([*columns, *(target_names or ())]))
            if set(required_columns) <= set(data.columns):
                data = data[required_columns]
        # If their graphs were optimized separately, X and y would each get their own shuffle,
        # with a different row order.
        self._tables, self._row_counts = _to_delayed_partitions(
            data, optimize_graph=not is_dask_collection(y)
        )
        self._target_names = y if target_names else None
        self._targets: list[Delayed | None] = [None] * len(self._tables)
        if y is not None and not target_names:
            check_row_order(data, y)
            self._targets = self._partition_targets(y)

    def __iter__(self) -> Iterator[tuple[TableLike, TableLike]]:
        """Compute and yield the non-empty `(table, y)` partitions, one at a time."""
        yield from self._compute_sequentially(lambda table, y, n_jobs: (table, y))

    def reduce[Result](
        self,
        function: _PartitionFunction[Result],
        merge_results: Callable[[Result, Result], Result],
        n_jobs: int | None,
    ) -> Result:
        """Call `function(table, y, n_jobs)` on each partition, and merge the results in a tree."""
        leaf_tasks = self._create_tasks(function, n_jobs)
        create_merge_task = dask.delayed(
            functools.partial(_merge_task_results, merge_results), name="merge", pure=False
        )
        tasks = leaf_tasks
        while len(tasks) > 1:
            tasks = [
                create_merge_task(*tasks[start : start + _MERGE_FAN_IN])
                for start in range(0, len(tasks), _MERGE_FAN_IN)
            ]
        try:
            results = _compute_with_progress(tasks[0], leaf_tasks, n_jobs)
        except BadValueError as error:
            location = str(error.file)
            if not location.startswith(_PARTITION_PREFIX):
                raise
            partition_index = int(location.removeprefix(_PARTITION_PREFIX))
            start_row = self._compute_row_boundaries()[partition_index]
            with locate_cell_errors(start_row, None):
                raise
        if not results:
            raise ValueError(NO_ROWS_MESSAGE)
        return results[0]

    def map(self, function: _PartitionFunction[np.ndarray], n_jobs: int | None) -> da.Array:
        """Return the lazy concatenation of `function(table, y, n_jobs)` over the partitions.

        One row is computed immediately, to determine the dtype and the shape of the result.
        """

        def create_empty_output(table: TableLike, y: TableLike, n_jobs: int | None) -> np.ndarray:
            return function(take_rows(table, slice(1)), y, 1)[:0]

        empty_output = next(self._compute_sequentially(create_empty_output))
        unwrap_result = dask.delayed(
            lambda results: results[0] if results else empty_output, name="rows", pure=False
        )
        tasks = self._create_tasks(function, n_jobs)
        unknown_counts = [np.nan] * len(tasks)
        row_counts = self._row_counts or unknown_counts
        row_shape = empty_output.shape[1:]
        outputs = [
            da.from_delayed(unwrap_result(task), (row_count, *row_shape), meta=empty_output)
            for task, row_count in zip(tasks, row_counts, strict=True)
        ]
        return da.concatenate(outputs)

    def sample(self, max_rows: int, seed: Seed) -> RowSample:
        """Draw a uniform sample of rows, transferring only those rows from the workers."""
        boundaries = self._compute_row_boundaries()
        total_row_count = boundaries[-1]
        if total_row_count == 0:
            raise ValueError(NO_ROWS_MESSAGE)
        row_indices = sample_row_indices(total_row_count, max_rows, seed)
        indices_by_partition = np.split(row_indices, np.searchsorted(row_indices, boundaries[1:-1]))
        create_sample_task = dask.delayed(
            functools.partial(_take_labelled_rows, self._target_names), name="sample", pure=False
        )
        partitions = zip(
            self._tables, self._targets, indices_by_partition, boundaries[:-1], strict=True
        )
        tasks = [
            create_sample_task(table, y, indices - start_row)
            for table, y, indices, start_row in partitions
            if len(indices)
        ]
        table_parts, target_parts = zip(*dask.compute(*tasks), strict=True)
        return RowSample(
            X=concatenate_rows(table_parts),
            y=concatenate_rows(target_parts),
            row_indices=row_indices,
            total_row_count=total_row_count,
        )

    def _compute_sequentially[Result](
        self, function: _PartitionFunction[Result]
    ) -> Iterator[Result]:
        """Yield the result of `function` for each non-empty partition; raise if there is none."""
        has_rows = False
        for task in self._create_tasks(function, n_jobs=1):
            results = task.compute()
            if results:
                has_rows = True
                yield results[0]
        if not has_rows:
            raise ValueError(NO_ROWS_MESSAGE)

    def _compute_row_boundaries(self) -> list[int]:
        """Return the start row of each partition, followed by the total row count."""
        if not self._row_counts:
            self._row_counts = _count_rows(self._tables)
        return [0, *np.cumsum(self._row_counts).tolist()]

    def _partition_targets(self, y: TableLike) -> list[Delayed | None]:
        """Split `y` at the boundaries of the data's partitions. An empty partition gets None."""
        y_parts: list[TableLike]
        if is_dask_collection(y):
            y_parts, y_row_counts = _to_delayed_partitions(y, optimize_graph=False)
            y_row_counts = y_row_counts or _count_rows(y_parts)
            slice_rows = dask.delayed(take_rows)
        else:
            y_parts = [load_target_values(y)]
            y_row_counts = [len(y_parts[0])]
            slice_rows = take_rows
        boundaries = self._compute_row_boundaries()
        y_boundaries = np.cumsum([0, *y_row_counts])
        if y_boundaries[-1] != boundaries[-1]:
            raise ValueError(
                f"y has {y_boundaries[-1]:,} rows, but the data has {boundaries[-1]:,}."
            )

        targets: list[Delayed | None] = []
        for start_row, end_row in pairwise(boundaries):
            if start_row == end_row:
                targets.append(None)
                continue
            is_overlapping = (y_boundaries[:-1] < end_row) & (y_boundaries[1:] > start_row)
            overlapping_parts = []
            for part_index in np.flatnonzero(is_overlapping):
                part_start_row = y_boundaries[part_index]
                row_slice = slice(max(0, start_row - part_start_row), end_row - part_start_row)
                overlapping_parts.append(slice_rows(y_parts[part_index], row_slice))
            targets.append(dask.delayed(concatenate_rows)(overlapping_parts))
        return targets

    def _create_tasks(self, function: _PartitionFunction[Any], n_jobs: int | None) -> list[Delayed]:
        """Create a task for each partition that applies `function` to it."""
        task_function = functools.partial(
            _process_partition, function, self._target_names, n_jobs, len(self._tables)
        )
        create_task = dask.delayed(task_function, name="partition", pure=False)
        # Counting rows takes a pass over the data, so it is deferred until an error requires it.
        boundaries = self._compute_row_boundaries() if self._row_counts else None
        tasks = []
        for index, (table, y) in enumerate(zip(self._tables, self._targets, strict=True)):
            if boundaries:
                tasks.append(create_task(table, y, boundaries[index], None))
            else:
                tasks.append(create_task(table, y, 0, f"{_PARTITION_PREFIX}{index}"))
        return tasks


def check_row_order(data: TableLike, y: TableLike) -> None:
    """Raise unless `data` and `y` depend on the same shuffles, which then run once for both."""
    if _find_shuffles(data) != _find_shuffles(y):
        raise ValueError(
            "The rows of X and y cannot be paired: they do not come from the same run of a Dask "
            "shuffle (shuffle, merge, set_index or sort_values), and each run orders the rows "
            "differently. Pass the Dask data frame as X and the name of its target column as y, "
            "or call frame = frame.persist() before you derive X and y from it."
        )


def _find_shuffles(values: TableLike) -> set[str]:
    """Return the names of the shuffles that `values` depends on. In-memory values have none."""
    if not is_dask_collection(values):
        return set()
    task_names = {key[0] if isinstance(key, tuple) else key for key in values.__dask_graph__()}
    return {name for name in map(str, task_names) if name.startswith(_SHUFFLE_TASK_PREFIXES)}


def _to_delayed_partitions(
    collection: TableLike, optimize_graph: bool
) -> tuple[list[Delayed], list[int] | None]:
    """Return delayed partitions of complete rows, and their row counts if those are known."""
    if not isinstance(collection, da.Array):
        return list(collection.to_delayed(optimize_graph)), None
    if collection.ndim == 2 and collection.numblocks[1] > 1:
        collection = collection.rechunk({1: -1})
    partitions = list(collection.to_delayed(optimize_graph).ravel())
    row_counts = list(collection.chunks[0])
    if np.isnan(row_counts).any():
        return partitions, None
    return partitions, row_counts


def _count_rows(partitions: Sequence[Delayed]) -> list[int]:
    """Compute the number of rows in each partition."""
    return list(dask.compute(*map(dask.delayed(len), partitions)))


def _process_partition[Result](
    function: _PartitionFunction[Result],
    target_names: str | Sequence[str] | None,
    n_jobs: int | None,
    task_count: int,
    table: TableLike,
    y: TableLike,
    start_row: int,
    partition_label: str | None,
) -> list[Result]:
    """Return a list of the result of `function`, or an empty list if `table` has no rows."""
    if len(table) == 0:
        return []
    if target_names is not None:
        table, y = split_target(table, target_names)
    with locate_cell_errors(start_row, partition_label):
        return [function(table, y, _choose_threads_per_task(n_jobs, task_count))]


def _choose_threads_per_task(n_jobs: int | None, task_count: int) -> int:
    """Return the number of kernel threads for one task.

    Dask runs a task on each of its threads, so a task gets several only if there are few tasks.
    """
    worker = _get_distributed_object("get_worker")
    if worker:
        dask_thread_count = worker.state.nthreads
    else:
        dask_thread_count = dask.config.get("num_workers", 0) or CPU_COUNT
    if dask_thread_count < 2 * task_count:
        return 1
    from mlprune._kernels import resolve_thread_count

    return max(1, min(dask_thread_count, resolve_thread_count(n_jobs)) // task_count)


def _merge_task_results[Result](
    merge_results: Callable[[Result, Result], Result], *task_results: list[Result]
) -> list[Result]:
    """Merge the results of several tasks in order, skipping those of empty partitions."""
    results = [task_result[0] for task_result in task_results if task_result]
    if not results:
        return []
    return [functools.reduce(merge_results, results)]


def _take_labelled_rows(
    target_names: str | Sequence[str] | None,
    table: TableLike,
    y: TableLike,
    row_indices: np.ndarray,
) -> tuple[TableLike, TableLike]:
    """Return the features and the targets of the selected rows of a partition."""
    table = take_rows(table, row_indices)
    if target_names is None:
        return table, take_rows(y, row_indices)
    return split_target(table, target_names)


def _get_distributed_object(getter_name: str) -> Any:
    """Return the current `distributed` worker or client, or None, without importing the package."""
    with suppress(KeyError, ValueError):
        return getattr(sys.modules["distributed"], getter_name)()
    return None


def _compute_with_progress(
    root_task: Delayed, leaf_tasks: Sequence[Delayed], n_jobs: int | None
) -> list[Any]:
    """Compute `root_task`, and report progress as each of `leaf_tasks` finishes."""
    client = _get_distributed_object("default_client")
    with track_progress(len(leaf_tasks), "Reading", "partitions") as advance_progress:
        if client is None:
            leaf_keys = {task.key for task in leaf_tasks}

            def record_finished_task(key: object, *_: object) -> None:
                advance_progress(1 if key in leaf_keys else 0)

            # Dask's order of callbacks is (start, start_state, pretask, posttask, finish).
            callbacks = [(None, None, None, record_finished_task, None)]
            if n_jobs is not None and n_jobs > 0:
                return root_task.compute(callbacks=callbacks, num_workers=n_jobs)
            return root_task.compute(callbacks=callbacks)
        if not is_progress_enabled():
            return root_task.compute()
        from distributed import as_completed

        root_future, *leaf_futures = client.compute([root_task, *leaf_tasks])
        for future in as_completed(leaf_futures):
            advance_progress()
            if future.status == "error":
                future.result()  # Raises the task's exception.
        return root_future.result()
