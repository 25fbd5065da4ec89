from mlprune._kernels.layers cimport Net
from mlprune._kernels.tile cimport TileRow

cdef void interpolate_tile(
    const Net* net, TileRow* inputs, TileRow* coordinates, Py_ssize_t sample_count
) noexcept nogil
cdef void interpolate_rows(const Net* net, char* rows, Py_ssize_t row_count) noexcept nogil
cdef void add_knot_gradient(
    const Net* net, char* gradient, const TileRow* coordinates, const TileRow* deltas,
    Py_ssize_t sample_count,
) noexcept nogil
cdef void convert_to_increment_gradient(
    const Net* net, char* gradient, Py_ssize_t knot_count
) noexcept nogil
cdef void accumulate_increments(
    const Net* net, char* values, const char* increments, Py_ssize_t knot_count
) noexcept nogil
