"""These passes summarize and standardize the columns of a matrix, without a network."""

import numpy as np

from mlprune._kernels.layers cimport PackedLayers
from mlprune._kernels.passes cimport Chunk, DataPass

from mlprune._kernels.per_row import compute_node_values


def _make_placeholder_layers(Py_ssize_t column_count, dtype):
    """Return layers that are never evaluated, for a pass that only loads its inputs."""
    weights = [np.zeros((column_count, 1))]
    biases = [np.zeros(1)]
    return PackedLayers(weights, biases, [("identity", 0)], dtype, trainable=True)


cdef class ColumnSummaryPass(DataPass):
    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        self.update_summaries(chunk, chunk.workspace.values, self.summary_count, 0)


def summarize_columns(matrix, int thread_count, dtype=np.float64):
    """Return each column's mean, standard deviation, minimum and maximum.

    Raises NonFiniteError if `matrix` contains NaN or infinity.
    """
    cdef ColumnSummaryPass data_pass = ColumnSummaryPass.__new__(ColumnSummaryPass)
    data_pass.bind_inputs(_make_placeholder_layers(matrix.shape[1], dtype), matrix)
    data_pass.summary_count = data_pass.net.input_count
    data_pass.value_summary_count = data_pass.summary_count
    summaries, _ = data_pass.compute_totals(thread_count)
    means, squared_deviations, negated_minima, maxima = summaries.T
    standard_deviations = np.sqrt(np.maximum(squared_deviations, 0) / len(matrix))
    return means, standard_deviations, -negated_minima, maxima


def standardize_columns(matrix, offset, scale, dtype, int thread_count):
    """Return (matrix - offset) / scale, computed in float64, as a C-contiguous array of `dtype`."""
    layers = _make_placeholder_layers(matrix.shape[1], dtype)
    layers.set_scaling(offset, scale, None, None, False)
    return compute_node_values(layers, matrix, thread_count, 0)
