"""Map, reduce and sample over out-of-core data: files, memory maps, iterables and Dask."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from mlprune._kernels import resolve_thread_count
from mlprune._utils import track_progress
from mlprune.data._arrays import TableLike, as_frame, is_frame
from mlprune.data._chunks import Chunk, is_dask_collection, locate_cell_errors
from mlprune.data._paths import is_path_or_paths
from mlprune.data._sampling import RowSample, Seed, sample_chunks
from mlprune.data._sources import is_stream, open_source, read_chunks

if TYPE_CHECKING:
    from mlprune.data._dask import DaskPartitions

# These are called as `function(table, n_jobs)` and `function(table, y_chunk, n_jobs)`.
type _TableFunction[Result] = Callable[[TableLike, int | None], Result]
type _LabelledFunction[Result] = Callable[[TableLike, TableLike, int | None], Result]

# Once a chunk of a file takes less time than this, the rest are processed concurrently.
_FAST_CHUNK_SECONDS = 0.03
_CONCURRENT_CHUNK_COUNT = 2


def reduce_rows[Result](
    data: TableLike,
    function: _TableFunction[Result],
    merge_results: Callable[[Result, Result], Result],
    *,
    columns: Sequence[str] | None = None,
    n_jobs: int | None = None,
) -> Result:
    """Call `function(table, n_jobs)` on each chunk, and merge the results in row order.

    In-memory data is passed as a single chunk. Only `columns` are read from a file that has column
    names. A `BadValueError` from `function` is re-raised with the file and the row in that file.
    """
    if not is_stream(data):
        return function(as_frame(data), n_jobs)
    return reduce_labelled_rows(
        data, None, _ignore_targets(function), merge_results, columns=columns, n_jobs=n_jobs
    )


def reduce_labelled_rows[Result](
    data: TableLike,
    y: TableLike,
    function: _LabelledFunction[Result],
    merge_results: Callable[[Result, Result], Result],
    *,
    columns: Sequence[str] | None = None,
    n_jobs: int | None = None,
) -> Result:
    """Call `function(table, y_chunk, n_jobs)` on each chunk, and merge the results in row order.

    See `open_labelled_chunks` for the forms of `y`, and `reduce_rows` for `columns` and errors.
    """
    if is_dask_collection(data):
        return _open_partitions(data, y, columns).reduce(function, merge_results, n_jobs)
    return reduce(merge_results, _map_chunks(function, read_chunks(data, y, columns), n_jobs))


def map_rows(
    data: TableLike,
    function: _TableFunction[np.ndarray],
    *,
    columns: Sequence[str] | None = None,
    n_jobs: int | None = None,
) -> TableLike:
    """Call `function(table, n_jobs)` on each chunk, and concatenate the results.

    The result is a lazy Dask array if `data` is a Dask collection, and a NumPy array otherwise.
    """
    if not is_stream(data):
        return function(as_frame(data), n_jobs)
    if is_dask_collection(data):
        return _open_partitions(data, None, columns).map(_ignore_targets(function), n_jobs)
    chunks = read_chunks(data, None, columns)
    return np.concatenate(list(_map_chunks(_ignore_targets(function), chunks, n_jobs)))


def open_labelled_chunks(data: TableLike, y: TableLike) -> Iterable[tuple[TableLike, TableLike]]:
    """Return an iterable of `(table, y_chunk)` pairs that supports repeated passes.

    `y` is one of:

    - a column name or a list of names, which are removed from the table;
    - an array, a Dask collection or a `.npy` file, with one row for each row of `data`;
    - None, if the chunks are `(X, y)` pairs or have no targets.
    """
    if is_dask_collection(data):
        return _open_partitions(data, y, None)
    return _LabelledChunks(open_source(data, y), y)


def visit_labelled_chunks(
    data: TableLike, y: TableLike, callback: Callable[[TableLike, TableLike], object]
) -> None:
    """Call `callback(table, y_chunk)` on each chunk in order, on the calling thread.

    See `open_labelled_chunks` for the forms of `y`.
    """
    if is_dask_collection(data):
        for table, y_chunk in open_labelled_chunks(data, y):
            callback(table, y_chunk)
        return
    for chunk in _track_chunks(read_chunks(data, y), "Reading"):
        with locate_cell_errors(chunk.start_row, chunk.file, chunk.missing_codes):
            callback(chunk.table, chunk.y)


def locate_row_in_files(data: TableLike, row_index: int) -> tuple[int, str | None]:
    """Convert a row index in `data` to an index within a file, and return it with that file.

    Returns `(row_index, None)` if `data` does not consist of files.
    """
    if hasattr(data, "paths") or is_path_or_paths(data):
        row_offset = row_index
        for chunk in read_chunks(data):
            if row_offset < len(chunk.table):
                return chunk.start_row + row_offset, chunk.file
            row_offset -= len(chunk.table)
    return row_index, None


def sample_rows(data: TableLike, y: TableLike, max_rows: int, seed: Seed) -> RowSample:
    """Draw a uniform sample of at most `max_rows` rows that is independent of the chunking."""
    if max_rows < 1:
        raise ValueError(f"max_rows must be at least 1, not {max_rows}.")
    if is_dask_collection(data):
        return _open_partitions(data, y, None).sample(max_rows, seed)
    return sample_chunks(_track_chunks(read_chunks(data, y), "Sampling"), max_rows, seed)


class _LabelledChunks:
    """Yield the `(table, y_chunk)` pairs of a data source, reading it anew for each pass."""

    def __init__(self, data: TableLike, y: TableLike) -> None:
        self._data = data
        self._y = y
        self._has_started = False

    def __iter__(self) -> Iterator[tuple[TableLike, TableLike]]:
        if self._has_started and isinstance(self._data, Iterator):
            raise ValueError(
                "Several passes over the data are required, but an iterator can be read only once. "
                "Pass a list of chunks, files, or an object whose __iter__ returns a new iterator."
            )
        self._has_started = True
        return ((chunk.table, chunk.y) for chunk in read_chunks(self._data, self._y))


def _open_partitions(
    data: TableLike, y: TableLike, columns: Sequence[str] | None
) -> DaskPartitions:
    """Wrap a Dask collection. The import is deferred because it loads Dask."""
    from mlprune.data._dask import DaskPartitions

    return DaskPartitions(data, y, columns)


def _ignore_targets[Result](function: _TableFunction[Result]) -> _LabelledFunction[Result]:
    """Adapt `function(table, n_jobs)` to the signature `(table, y_chunk, n_jobs)`."""
    return lambda table, y_chunk, n_jobs: function(table, n_jobs)


def _map_chunks[Result](
    function: _LabelledFunction[Result], chunks: Iterable[Chunk], n_jobs: int | None
) -> Iterator[Result]:
    """Yield the result of `function` for each chunk, in order."""

    def process_chunk(chunk: Chunk, n_jobs: int | None) -> Result:
        with locate_cell_errors(chunk.start_row, chunk.file, chunk.missing_codes):
            return function(chunk.table, chunk.y, n_jobs)

    remaining_chunks = _track_chunks(chunks, "Reading")
    threads_per_chunk = resolve_thread_count(n_jobs) // _CONCURRENT_CHUNK_COUNT
    for chunk in remaining_chunks:
        start_time = perf_counter()
        result = process_chunk(chunk, n_jobs)
        is_fast = perf_counter() - start_time < _FAST_CHUNK_SECONDS
        yield result
        # The file reader's thread occupies a core, so every short parallel region that used all
        # the cores would wait for it.
        if is_fast and threads_per_chunk > 0 and chunk.file and is_frame(chunk.table):
            process_with_fewer_threads = partial(process_chunk, n_jobs=threads_per_chunk)
            yield from _map_concurrently(process_with_fewer_threads, remaining_chunks)


def _map_concurrently[Result](
    function: Callable[[Chunk], Result], chunks: Iterator[Chunk]
) -> Iterator[Result]:
    """Yield `function(chunk)` in order, from a thread pool with a bounded queue."""
    with ThreadPoolExecutor(_CONCURRENT_CHUNK_COUNT) as executor:
        pending_futures: deque[Future[Result]] = deque()
        for chunk in chunks:
            pending_futures.append(executor.submit(function, chunk))
            if len(pending_futures) > _CONCURRENT_CHUNK_COUNT:
                yield pending_futures.popleft().result()
        for future in pending_futures:
            yield future.result()


def _track_chunks(chunks: Iterable[Chunk], description: str) -> Iterator[Chunk]:
    """Yield `chunks`, and report progress after each one has been consumed."""
    with track_progress(None, description, "rows") as advance_progress:
        for chunk in chunks:
            yield chunk
            advance_progress(len(chunk.table), chunk.estimated_row_count)
