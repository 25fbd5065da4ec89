"""Training data in the memory layout that the kernels require."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune.data import release_pages
from mlprune.network import Network
from mlprune.training._losses import Loss
from mlprune.training._regression_losses import SquaredError

# Reading a row of a memory map makes its neighbours resident too, so few are read at a time.
_MAPPED_ROWS_PER_READ = 1024


@dataclass(frozen=True, eq=False)
class TrainingArrays:
    """Scaled inputs and targets, as C-contiguous arrays of one floating-point dtype.

    `weights` is None or has the shape of `targets`, and is 0 where a target is missing. The arrays
    may be memory maps.
    """

    inputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None = None
    loss: Loss = field(default_factory=SquaredError)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def cell_weights(self) -> np.ndarray:
        """The weight of each target cell: `weights`, or ones if that is None."""
        return np.ones_like(self.targets) if self.weights is None else self.weights

    def _transform_arrays(self, transform: Callable[[np.ndarray], np.ndarray]) -> TrainingArrays:
        """Return a copy with `transform` applied to the inputs, the targets and the weights."""
        weights = None if self.weights is None else transform(self.weights)
        return replace(
            self, inputs=transform(self.inputs), targets=transform(self.targets), weights=weights
        )

    def take_rows(self, rows: slice | np.ndarray) -> TrainingArrays:
        """Return the rows selected by a slice or by an array of indices."""
        if isinstance(rows, slice):
            return self._transform_arrays(lambda array: np.ascontiguousarray(array[rows]))
        return self._transform_arrays(lambda array: array.take(rows, axis=0))

    def select_inputs(self, input_indices: np.ndarray) -> TrainingArrays:
        """Return all rows, with a copy of the inputs in `input_indices`."""
        inputs = _kernels.gather_submatrix(self.inputs, np.arange(len(self)), input_indices)
        return replace(self, inputs=inputs)

    def take_subset(self, row_indices: np.ndarray, input_indices: np.ndarray) -> TrainingArrays:
        """Return a copy of the rows in `row_indices`, restricted to `input_indices`."""
        output_indices = np.arange(self.targets.shape[1])
        weights = None
        if self.weights is not None:
            weights = _gather(self.weights, row_indices, output_indices)
        return TrainingArrays(
            inputs=_gather(self.inputs, row_indices, input_indices),
            targets=_gather(self.targets, row_indices, output_indices),
            weights=weights,
            loss=self.loss,
        )

    def release_pages(self) -> None:
        """Release the resident memory of the arrays that are memory maps."""
        for array in (self.inputs, self.targets, self.weights):
            release_pages(array)

    def astype(self, dtype: DTypeLike) -> TrainingArrays:
        """Return the same data in the floating-point type `dtype`."""
        return self._transform_arrays(lambda array: np.ascontiguousarray(array, dtype))

    def apply_class_weights(self, class_weights: np.ndarray | None) -> TrainingArrays:
        """Return these rows, each with its weight multiplied by that of its class."""
        if class_weights is None:
            return self
        class_indices = self.loss.compute_class_indices(self.targets)
        weights = class_weights[class_indices][:, None] * self.cell_weights
        return replace(self, weights=weights.astype(self.targets.dtype))

    def remove_class_weights(self, class_weights: np.ndarray | None) -> TrainingArrays:
        """Invert `apply_class_weights`. A class whose weight is 0 keeps that weight."""
        if class_weights is None:
            return self
        return self.apply_class_weights(1 / np.where(class_weights > 0, class_weights, 1))

    def concatenate_rows(self, other: TrainingArrays) -> TrainingArrays:
        """Return these rows followed by the rows of `other`."""
        weights = None
        if self.weights is not None or other.weights is not None:
            weights = np.vstack([self.cell_weights, other.cell_weights])
        return replace(
            self,
            inputs=np.vstack([self.inputs, other.inputs]),
            targets=np.vstack([self.targets, other.targets]),
            weights=weights,
        )

    def sum_output_weights(self) -> np.ndarray:
        """Return the sum of the weights over the rows, for each output."""
        if self.weights is None:
            return np.full(self.targets.shape[1], float(len(self)))
        return self.weights.sum(axis=0, dtype=np.float64)

    def compute_losses(self, network: Network, n_jobs: int | None = 1) -> np.ndarray:
        """Compute the weighted loss of `network` for each row and output."""
        return network.run_kernel(
            _kernels.compute_row_losses,
            self.inputs,
            n_jobs,
            self.targets,
            self.weights,
            self.loss.kernel,
        )

    def compute_losses_from_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Compute the weighted loss of precomputed `outputs` for each row and output."""
        weights = 1 if self.weights is None else self.weights
        return self.loss.compute_cell_losses(outputs, self.targets) * weights

    def compute_error(self, network: Network, n_jobs: int | None = 1) -> float:
        """Compute the error of `network`: its loss, as it is reported."""
        return self.compute_error_from_losses(self.compute_losses(network, n_jobs))

    def compute_error_from_losses(self, losses: np.ndarray, unscaled: bool = False) -> float:
        """Reduce weighted `losses` to an error. With `unscaled`, it is in target units."""
        if unscaled:
            losses = losses * self.loss.scale ** (1 / self.loss.error_exponent)
        return self.loss.compute_error(losses.sum(dtype=np.float64), self.sum_output_weights())


def _gather(matrix: np.ndarray, row_indices: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    """Return a copy of a submatrix, without leaving a memory map resident."""
    if not isinstance(matrix, np.memmap):
        return _kernels.gather_submatrix(matrix, row_indices, column_indices)
    submatrix = np.empty((len(row_indices), len(column_indices)), matrix.dtype)
    for start in range(0, len(row_indices), _MAPPED_ROWS_PER_READ):
        block = slice(start, start + _MAPPED_ROWS_PER_READ)
        submatrix[block] = _kernels.gather_submatrix(matrix, row_indices[block], column_indices)
        release_pages(matrix)
    return submatrix
