"""Reading of memory-mapped arrays with bounded resident memory."""

import mmap
from collections.abc import Iterator

import numpy as np

from mlprune.data._arrays import TableLike

CHUNK_BYTES = 48 * 2**20


def open_npy(path: str) -> np.ndarray:
    """Open a `.npy` file as a read-only memory map."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a valid .npy file of numbers: {error}") from None


def open_npy_table(path: str) -> np.ndarray:
    """Open a `.npy` file as a read-only memory map, and require it to be two-dimensional."""
    array = open_npy(path)
    if array.ndim != 2:
        raise ValueError(
            f"{path} must contain a 2D array of rows by columns, got shape {array.shape}."
        )
    return array


def iter_row_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield views of consecutive rows, releasing each view's pages when the next is requested."""
    bytes_per_row = max(1, array[:1].nbytes, abs(array.strides[0]))
    block_row_count = max(1, CHUNK_BYTES // bytes_per_row)
    for start_row in range(0, len(array), block_row_count):
        yield np.asarray(array[start_row : start_row + block_row_count])
        release_pages(array)


def release_pages(array: TableLike) -> None:
    """Release the resident pages of `array` if it is a memory map.

    They are reloaded from the page cache on the next access.
    """
    mapping = getattr(array, "_mmap", None)
    # Releasing the pages of a copy-on-write map (mode "c") would discard its modifications.
    if mapping is not None and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
