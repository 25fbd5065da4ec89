from mlprune._kernels.layers cimport MatrixView, Net, Workspace
from mlprune._kernels.tile cimport TileRow

cdef Py_ssize_t compute_row_major_size(const Net* net, Py_ssize_t row_count) noexcept nogil
cdef bint propagate_row_major(
    const Net* net, const MatrixView* inputs, Py_ssize_t first_row, Workspace* workspace,
    Py_ssize_t max_layer_count, TileRow* scratch,
) noexcept nogil
