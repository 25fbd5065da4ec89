"""The rows of a stream that its sample lacks, as training arrays in memory-mapped files."""

import tempfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from mlprune.data import TableLike, take_rows, visit_labelled_chunks
from mlprune.preparation._arrays import encode_chunk
from mlprune.preparation._dataset import PreparedDataset
from mlprune.training import TrainingArrays

# Takes a chunk and the indices of its rows in the stream, and returns a mask of those rows.
type RowFilter = Callable[[TableLike, np.ndarray], np.ndarray]


def append_stream_rows(
    dataset: PreparedDataset, arrays: TrainingArrays, row_filter: RowFilter | None = None
) -> tuple[TrainingArrays, np.ndarray]:
    """Return `arrays` followed by the usable rows outside the sample, and a mask of the latter.

    The mask has the values of `row_filter`, or is true. `dataset.row_count` then includes those
    rows. If `dataset` is no sample, there are none.
    """
    raw_data = dataset.raw_data
    if raw_data.stream is None:
        return arrays, np.zeros(0, bool)
    dtype = arrays.inputs.dtype
    is_unsampled = np.ones(raw_data.total_row_count, bool)
    is_unsampled[raw_data.row_indices] = False
    mean_weight = 1.0 if raw_data.weights is None else raw_data.weights.mean()
    masks = [np.zeros(0, bool)]
    chunk_start = 0
    has_weights = False

    with (
        tempfile.TemporaryFile() as input_file,
        tempfile.TemporaryFile() as target_file,
        tempfile.TemporaryFile() as weight_file,
    ):

        def write_arrays(chunk: TrainingArrays) -> None:
            nonlocal has_weights
            has_weights = has_weights or bool((chunk.cell_weights != 1).any())
            input_file.write(chunk.inputs.data)
            target_file.write(chunk.targets.data)
            weight_file.write(chunk.cell_weights.data)

        def write_chunk(X: TableLike, y: Any) -> None:
            nonlocal chunk_start
            row_indices = np.arange(chunk_start, chunk_start + len(X))
            chunk_start += len(X)
            row_weights = is_unsampled[row_indices] / mean_weight
            if raw_data.all_weights is not None:
                row_weights *= take_rows(raw_data.all_weights, row_indices)
            filter_mask = (
                np.ones(len(X), bool) if row_filter is None else row_filter(X, row_indices)
            )
            for filter_value in (True, False):
                part_weights = row_weights * (filter_mask == filter_value)
                chunk = encode_chunk(dataset.model, dtype, X, y, part_weights, dataset.thread_count)
                if chunk is not None:
                    chunk.inputs[:, dataset.constant_mask] = 0
                    write_arrays(chunk.apply_class_weights(dataset.class_weights))
                    masks.append(np.full(len(chunk), filter_value))

        write_arrays(arrays)
        visit_labelled_chunks(*raw_data.stream, write_chunk)
        mask = np.concatenate(masks)
        dataset.row_count += len(mask)
        row_count = len(arrays) + len(mask)
        target_shape = (row_count, arrays.targets.shape[1])
        all_arrays = TrainingArrays(
            inputs=_open_memory_map(input_file, dtype, (row_count, arrays.inputs.shape[1])),
            targets=_open_memory_map(target_file, dtype, target_shape),
            weights=_open_memory_map(weight_file, dtype, target_shape) if has_weights else None,
            loss=arrays.loss,
        )
    return all_arrays, mask


def _open_memory_map(file: IO[bytes], dtype: np.dtype, shape: tuple[int, int]) -> np.ndarray:
    """Return the contents of `file` as a read-only matrix."""
    file.flush()
    if shape[1] == 0:
        return np.empty(shape, dtype)  # an empty file cannot be mapped
    return np.memmap(file, dtype, mode="r", shape=shape)
