"""This module copies selected rows and columns of a matrix in one pass."""

import numpy as np

from libc.string cimport memcpy

from mlprune._kernels.layers cimport MatrixView, as_matrix_view, get_data_pointer


cdef const Py_ssize_t* validate_indices(str name, indices, Py_ssize_t size) except? NULL:
    """Check that all `indices` are in range(size), and return a pointer to them."""
    cdef const Py_ssize_t* data = <Py_ssize_t*>get_data_pointer(indices)
    cdef Py_ssize_t i
    for i in range(len(indices)):
        if not 0 <= data[i] < size:
            raise IndexError(f"{name} contains {data[i]}, which is out of bounds for size {size}.")
    return data


def gather_submatrix(matrix, row_indices, column_indices):
    """Return ``matrix[row_indices][:, column_indices]`` as a C-contiguous array."""
    matrix = np.ascontiguousarray(matrix)
    row_indices = np.ascontiguousarray(row_indices, np.intp)
    column_indices = np.ascontiguousarray(column_indices, np.intp)
    result = np.empty((len(row_indices), len(column_indices)), matrix.dtype)
    run_start_array = np.empty(len(column_indices) + 1, np.intp)
    cdef MatrixView source = as_matrix_view(matrix)
    cdef MatrixView target = as_matrix_view(result)
    cdef const Py_ssize_t* rows = validate_indices("row_indices", row_indices, source.row_count)
    cdef const Py_ssize_t* columns = validate_indices(
        "column_indices", column_indices, source.column_count)
    cdef Py_ssize_t* run_starts = <Py_ssize_t*>get_data_pointer(run_start_array)
    cdef Py_ssize_t itemsize = source.itemsize
    cdef Py_ssize_t run_count = 0
    cdef Py_ssize_t row, column, run, run_bytes
    cdef const char* source_run
    cdef char* target_run
    with nogil:
        # The inputs that encode one feature (its knots or levels) are adjacent, so most of the
        # selected columns form runs of consecutive indices.
        for column in range(target.column_count):
            if column == 0 or columns[column] != columns[column - 1] + 1:
                run_starts[run_count] = column
                run_count += 1
        run_starts[run_count] = target.column_count
        for row in range(target.row_count):
            for run in range(run_count):
                column = run_starts[run]
                source_run = (
                    source.data + (rows[row] * source.column_count + columns[column]) * itemsize)
                target_run = target.data + (row * target.column_count + column) * itemsize
                run_bytes = (run_starts[run + 1] - column) * itemsize
                if run_bytes == 4:
                    memcpy(target_run, source_run, 4)  # a constant size compiles to one move
                else:
                    memcpy(target_run, source_run, run_bytes)
    return result
