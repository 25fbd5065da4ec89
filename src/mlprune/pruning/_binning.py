"""A univariate, nonparametric measure of dependence: the R² of the means in quantile bins."""

import numpy as np
from scipy import sparse

from mlprune._utils import check_interrupt

_ROWS_PER_BIN = 20
_MIN_BIN_COUNT = 2
_MAX_BIN_COUNT = 32
_CHUNK_CELL_COUNT = 2**19  # Bounds the size of the temporary arrays.


def choose_bin_count(row_count: int) -> int:
    """Return a number of bins that leaves enough rows in each bin to estimate a mean."""
    return int(np.clip(row_count // _ROWS_PER_BIN, _MIN_BIN_COUNT, _MAX_BIN_COUNT))


def compute_binned_r2(inputs: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Compute the adjusted R² of each response against its means in each input's quantile bins.

    The result has shape (input, response). The adjustment for the number of bins subtracts the
    fraction of the variance that chance would explain.
    """
    row_count = len(inputs)
    bin_count = choose_bin_count(row_count)
    centered_responses = responses - responses.mean(axis=0)
    response_count = centered_responses.shape[1]
    total_squares = np.einsum("ij,ij->j", centered_responses, centered_responses) + 1e-30
    chunk_width = max(1, _CHUNK_CELL_COUNT // max(row_count, bin_count * response_count))

    r2_chunks = []
    for start in range(0, inputs.shape[1], chunk_width):
        check_interrupt()
        chunk = inputs[:, start : start + chunk_width]
        counts, sums = _sum_responses_by_bin(chunk, centered_responses, bin_count)
        explained_squares = (sums**2 / np.maximum(counts, 1)).sum(axis=1)
        unexplained_fractions = 1 - explained_squares / total_squares
        degrees_of_freedom = np.maximum(1, row_count - (counts > 0).sum(axis=1))
        r2_chunks.append(1 - unexplained_fractions * row_count / degrees_of_freedom)
    if not r2_chunks:
        return np.zeros((0, response_count))
    return np.vstack(r2_chunks)


def _sum_responses_by_bin(
    inputs: np.ndarray, responses: np.ndarray, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row counts (input, bin, 1) and the sums of `responses` (input, bin, response).

    Each input's minimum gets an additional bin, because it may be a rare level.
    """
    row_count, input_count = inputs.shape
    bins_per_input = bin_count + 1
    total_bin_count = bins_per_input * input_count
    sorted_inputs = np.sort(inputs, axis=0)

    # A value's bin is the number of edges below it, offset so that no two inputs share a bin.
    bin_indices = (inputs > sorted_inputs[0]) + bins_per_input * np.arange(input_count)
    for edges in sorted_inputs[np.arange(1, bin_count) * row_count // bin_count]:
        bin_indices += inputs > edges

    row_starts = input_count * np.arange(row_count + 1)
    membership = sparse.csc_array(
        (np.ones(bin_indices.size, responses.dtype), bin_indices.ravel(), row_starts),
        shape=(total_bin_count, row_count),
    )
    counts = np.bincount(bin_indices.ravel(), minlength=total_bin_count)
    sums = membership @ responses
    return counts.reshape(input_count, -1, 1), sums.reshape(input_count, bins_per_input, -1)
