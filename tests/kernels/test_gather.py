import numpy as np
import pytest

from mlprune import _kernels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("column_indices", [[], [4], [0, 1, 2, 5, 7, 8], [8, 7, 7, 0, 1]])
def test_gather_matches_numpy_indexing(column_indices, dtype, rng):
    matrix = rng.normal(size=(6, 9)).astype(dtype)
    row_indices = [5, 0, 0, 3]
    actual = _kernels.gather_submatrix(matrix, row_indices, column_indices)
    np.testing.assert_array_equal(actual, matrix[row_indices][:, column_indices], strict=True)


@pytest.mark.parametrize(
    ("row_indices", "column_indices"), [([2], [0]), ([-1], [0]), ([0], [1, 3])]
)
def test_out_of_bounds_index_raises(row_indices, column_indices):
    with pytest.raises(IndexError):
        _kernels.gather_submatrix(np.zeros((2, 3)), row_indices, column_indices)
