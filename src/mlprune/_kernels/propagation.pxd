from mlprune._kernels.layers cimport Layer, MatrixView, Net, Workspace
from mlprune._kernels.tile cimport PrefetchRange, TileRow

cdef enum:
    STAGED_COLUMNS = 16  # transposed at one time, so that they stay in the L1 cache
    WORKSPACE_SCRATCH_SIZE = 2 * STAGED_COLUMNS  # in tile rows
    MULTIPLY_ADDS_PER_NODE = 16  # the estimated time of a node's activation, loads and stores
    DENSE = -1  # replaces the index of the only nonzero node, if any node may be nonzero

cdef PrefetchRange get_next_tile_range(
    const MatrixView* matrix, Py_ssize_t first_row, Py_ssize_t row_count
) noexcept nogil
cdef void clear_unused_lanes(
    const Net* net, TileRow* nodes, Py_ssize_t node_count, Py_ssize_t sample_count
) noexcept nogil
cdef bint load_rows(
    const Net* net, const MatrixView* matrix, Py_ssize_t first_row, Workspace* workspace,
    TileRow* target, bint apply_scaling,
) noexcept nogil
cdef void propagate_forward(
    const Net* net, Workspace* workspace, Py_ssize_t layer_count, bint store_derivatives
) noexcept nogil
cdef void compute_preactivations(
    const Net* net, const Layer* layer, Workspace* workspace
) noexcept nogil
cdef void compute_layer_vjp(
    const Net* net, const Layer* layer, Py_ssize_t sample_count, const TileRow* deltas,
    Py_ssize_t nonzero_unit, Py_ssize_t first_input, Py_ssize_t input_count, TileRow* target,
    TileRow* derivatives,
) noexcept nogil
cdef void compute_layer_jvp(
    const Net* net, const Layer* layer, Py_ssize_t sample_count, const TileRow* tangents,
    Py_ssize_t nonzero_input, TileRow* target, TileRow* derivatives,
) noexcept nogil
cdef void propagate_backward(
    const Net* net, Workspace* workspace, Py_ssize_t nonzero_output, Py_ssize_t stop_layer
) noexcept nogil
cdef void propagate_backward_from(
    const Net* net, Workspace* workspace, Py_ssize_t start_layer, Py_ssize_t nonzero_output,
    Py_ssize_t stop_layer,
) noexcept nogil
cdef Py_ssize_t seed_output_deltas(
    const Net* net, Workspace* workspace, Py_ssize_t output
) noexcept nogil
cdef void compute_input_derivatives(
    const Net* net, Workspace* workspace, Py_ssize_t nonzero_output, Py_ssize_t layer_index,
    Py_ssize_t first_input, Py_ssize_t input_count, TileRow* target,
) noexcept nogil
cdef void fill_tile_row(const Net* net, TileRow* target, double value) noexcept nogil
