"""This module computes the Gram matrix of ReLU derivatives, by counting co-active units."""

import numpy as np

from libc.string cimport memset

from mlprune._kernels.layers cimport Net, PackedLayers
from mlprune._kernels.passes cimport Chunk, DataPass
from mlprune._kernels.propagation cimport propagate_forward
from mlprune._kernels.tile cimport BITSET_SAMPLES, ActivityBitset, TileRow


cdef class ActivePairPass(DataPass):
    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Py_ssize_t unit_count = net.layers[0].unit_count
        cdef Py_ssize_t sample_count = chunk.workspace.sample_count
        # The rows of this tile, relative to the start of the chunk.
        cdef Py_ssize_t start = chunk.first_row % self.rows_per_chunk
        cdef Py_ssize_t stop = start + sample_count
        cdef ActivityBitset* bitsets = <ActivityBitset*>chunk.extra
        propagate_forward(net, &chunk.workspace, net.layer_count, True)
        self.summarize_inputs_and_outputs(chunk, 0)
        if start % BITSET_SAMPLES == 0:
            memset(bitsets, 0, unit_count * sizeof(ActivityBitset))
        net.simd.record_activity(
            bitsets, chunk.workspace.derivatives + net.input_count, unit_count, sample_count)
        cdef bint is_last_tile = (
            stop == self.rows_per_chunk or chunk.first_row + sample_count == self.inputs.row_count)
        if stop % BITSET_SAMPLES == 0 or is_last_tile:
            net.simd.add_pair_counts(chunk.sums, bitsets, unit_count)


def count_active_pairs(PackedLayers layers, matrix, int thread_count):
    """Return the value summaries of the inputs and outputs, and a matrix of co-activation counts.

    Entry (i, j) is the number of rows in which units i and j of the first layer are both active.
    """
    cdef ActivePairPass data_pass = ActivePairPass.__new__(ActivePairPass)
    data_pass.bind_inputs(layers, matrix)
    cdef Py_ssize_t unit_count = data_pass.net.layers[0].unit_count
    data_pass.needs_derivatives = True
    data_pass.extra_size = unit_count * sizeof(ActivityBitset) // sizeof(TileRow) + 1
    data_pass.summary_count = data_pass.net.input_count + data_pass.net.output_count
    data_pass.value_summary_count = data_pass.summary_count
    data_pass.sum_count = unit_count * (unit_count + 1) // 2
    data_pass.multiply_adds_per_row += data_pass.sum_count // 4
    summaries, sums = data_pass.compute_totals(thread_count)

    counts = np.empty((unit_count, unit_count))
    cdef double[:, ::1] count_view = counts
    cdef double[::1] packed_triangle = sums
    cdef Py_ssize_t packed_index = 0
    cdef Py_ssize_t row, column
    cdef double count
    for row in range(unit_count):
        for column in range(row + 1):
            count = packed_triangle[packed_index]
            count_view[row, column] = count
            count_view[column, row] = count
            packed_index += 1
    return summaries, counts
