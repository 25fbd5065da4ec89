"""Parallel processing of large in-memory tables, one block of rows per task.

Converting such a table at once would use a single thread, and could need many times its memory.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mlprune._kernels import resolve_thread_count
from mlprune.data._arrays import TableLike, as_frame, is_frame
from mlprune.data._chunks import locate_cell_errors, take_rows

_BLOCK_CELL_COUNT = 2**20
_MIN_ARRAY_BLOCK_ROW_COUNT = 2**10
_MIN_FRAME_BLOCK_ROW_COUNT = 2**15  # Larger, to amortize the per-column overhead of a frame.
_MIN_BLOCK_COUNT = 4


def map_blocks[Result](
    table: TableLike,
    function: Callable[[TableLike, int | None], Result],
    input_count: int,
    n_jobs: int | None,
) -> dict[int, Result]:
    """Call `function(block, n_jobs)` on blocks of rows, and return the results by start row.

    `input_count` is the number of network inputs that a row expands to, and determines the block
    size. A small table is a single block.
    """
    if type(table) is not np.ndarray:
        table = as_frame(table)
    block_row_count = 1 + _BLOCK_CELL_COUNT // max(1, input_count)
    if type(table) is np.ndarray and table.ndim == 2:
        block_row_count = max(block_row_count, _MIN_ARRAY_BLOCK_ROW_COUNT)
    elif is_frame(table):
        block_row_count = max(2 * block_row_count, _MIN_FRAME_BLOCK_ROW_COUNT)
    else:
        return {0: function(table, n_jobs)}
    if len(table) < _MIN_BLOCK_COUNT * block_row_count:
        return {0: function(table, n_jobs)}

    start_rows = range(0, len(table), block_row_count)
    total_thread_count = resolve_thread_count(n_jobs)
    threads_per_block = max(1, total_thread_count // len(start_rows))

    def process_block(start_row: int, block: TableLike) -> Result:
        with locate_cell_errors(start_row, None):
            return function(block, threads_per_block)

    blocks = (take_rows(table, slice(start, start + block_row_count)) for start in start_rows)
    with ThreadPoolExecutor(total_thread_count) as executor:
        results = executor.map(process_block, start_rows, blocks)
        return dict(zip(start_rows, results, strict=True))


def concatenate_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    """Concatenate arrays by rows. A single array is returned without a copy."""
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
