from mlprune._kernels.layers cimport MatrixView, Net, Workspace
from mlprune._kernels.tile cimport TileRow

cdef class DirectionProgram:
    cdef const Py_ssize_t[:, ::1] terms
    cdef const double[::1] coefficients
    cdef object factor_array  # keeps `factors` alive
    cdef MatrixView factors
    cdef Py_ssize_t input_count
    cdef Py_ssize_t sum_count
    cdef Py_ssize_t direction_count

    cdef Py_ssize_t get_scratch_size(self) noexcept nogil
    cdef TileRow* project_derivatives(
        self, const Net* net, Workspace* workspace, Py_ssize_t first_row, Py_ssize_t output,
        TileRow* slots,
    ) noexcept nogil
