"""Views of training arrays, which the kernels read without a copy, one block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlprune.data import take_spaced_rows
from mlprune.training._arrays import TrainingArrays

# The size of a block of rows. It bounds the resident part of a memory map.
MAX_BLOCK_CELLS = 2**25
# Linux maps a file in pieces of up to 2 MB, so many short runs would make all of it resident.
_RUNS_PER_BLOCK = 32


@dataclass(frozen=True, eq=False)
class ArraySubset:
    """The rows `row_indices` and the inputs `input_indices` of `arrays`. Inputs may repeat."""

    arrays: TrainingArrays
    row_indices: np.ndarray
    input_indices: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: TrainingArrays) -> ArraySubset:
        """Create the subset that has all of `arrays`."""
        return cls(arrays, np.arange(len(arrays)), np.arange(arrays.inputs.shape[1]))

    def __len__(self) -> int:
        return len(self.row_indices)

    def load(self) -> TrainingArrays:
        """Return a copy of the subset."""
        return self.arrays.take_subset(self.row_indices, self.input_indices)

    def detach(self) -> ArraySubset:
        """Return the same subset of a copy of `arrays` that has no other rows."""
        arrays = self.arrays.take_subset(self.row_indices, np.arange(self.arrays.inputs.shape[1]))
        return ArraySubset(arrays, np.arange(len(self)), self.input_indices)

    def load_sample(self, max_row_count: int) -> TrainingArrays:
        """Return a copy of at most `max_row_count` evenly spaced rows."""
        return replace(self, row_indices=take_spaced_rows(self.row_indices, max_row_count)).load()

    def iter_blocks(
        self, batch_size: int, rng: np.random.Generator | None
    ) -> Iterator[ArraySubset]:
        """Yield the blocks of each epoch in turn. If one block has all the rows, yield it once.

        A block consists of runs of whole batches of consecutive rows. With `rng`, it has one run
        from each part of the subset, so that a sorted file gives representative blocks.
        """
        row_width = self.arrays.inputs.shape[1] + 2 * self.arrays.targets.shape[1]
        batch_count = math.ceil(len(self) / batch_size)
        block_count = min(batch_count, math.ceil(len(self) * row_width / MAX_BLOCK_CELLS))
        if block_count == 1:
            yield self
            return
        run_count = block_count * min(_RUNS_PER_BLOCK, batch_count // block_count)
        run_starts = batch_size * (np.arange(1, run_count) * batch_count // run_count)
        runs = np.split(self.row_indices, run_starts)
        while True:
            run_order = np.arange(run_count).reshape(block_count, -1)
            if rng is not None:
                run_order = rng.permuted(run_order.reshape(-1, block_count), axis=1).T
            for run_indices in run_order:
                yield replace(self, row_indices=np.concatenate([runs[i] for i in run_indices]))
                self.arrays.release_pages()
