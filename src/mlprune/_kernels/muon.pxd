from mlprune._kernels.layers cimport Net
from mlprune._kernels.tile cimport UpdateStep

# The buffers of one layer. Its update is stored as a tall matrix, transposed if necessary.
cdef struct OrthogonalizationState:
    bint is_transposed
    Py_ssize_t row_count
    Py_ssize_t column_count
    Py_ssize_t stride
    char* iterates[2]  # [row_count][stride]; each iteration reads one and writes the other
    char* gram  # [column_count][stride]
    char* polynomial  # [column_count][stride]
    char* squared_row_norms  # of `gram`

cdef class MuonOptimizer:
    cdef const Net* net
    cdef OrthogonalizationState* states
    cdef list buffers
    cdef Py_ssize_t layer_count
    cdef Py_ssize_t phase_count
    cdef Py_ssize_t phase

    cdef void store_update(
        self, Py_ssize_t layer_index, Py_ssize_t first_unit, Py_ssize_t unit_count,
        const UpdateStep* step, char* gradient, char* momentum, const char* penalty_mask,
    ) noexcept nogil
    cdef void run_phase(self, int member, int member_count) noexcept nogil
    cdef void apply_update(
        self, Py_ssize_t layer_index, Py_ssize_t first_unit, Py_ssize_t unit_count,
        double learning_rate, double decay, char* staging, const char* penalty_mask,
    ) noexcept nogil
