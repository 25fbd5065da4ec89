from mlprune._kernels.passes cimport Chunk, DataPass
from mlprune._kernels.tile cimport TileRow


cdef class PerRowPass(DataPass):
    cdef char* result
    cdef Py_ssize_t result_width

    cdef compute_result(self, shape, dtype, int thread_count)
    cdef void store_columns(
        self, Chunk* chunk, const TileRow* columns, Py_ssize_t column_count, Py_ssize_t first_column
    ) noexcept nogil


cdef class PredictionPass(PerRowPass):
    cdef bint use_float64_output

    cdef compute_outputs(self, int thread_count)
