"""This module runs the first layers of a forward pass in row-major layout.

Units lie across the vector lanes, instead of samples. That is faster if there are too few rows to
fill the lanes, or if a layer has far more inputs than units, since only its pre-activations are
then transposed. The order of each sum is the same in both layouts, so results are bit-identical.
"""

from libc.math cimport isfinite
from libc.string cimport memcpy

from mlprune._kernels.layers cimport Layer
from mlprune._kernels.piecewise cimport interpolate_rows
from mlprune._kernels.propagation cimport clear_unused_lanes, get_next_tile_range
from mlprune._kernels.tile cimport EPILOGUE_STORE, INIT_FROM_C, TILE_ROW_BYTES, MatrixProduct

# Estimated times, in units of one vector multiply-add.
cdef double TRANSPOSE_TIME = 0.6  # for each pre-activation
cdef double LOAD_TIME = 1.3  # for each input of a row-major matrix that is loaded into a tile
cdef double GATHER_TIME = 4  # for each input that is gathered from a strided row
cdef double ACTIVATION_TIME = 12  # for each vector
cdef enum:
    PRODUCT_SETUP_DEPTH = 8  # the overhead of a matrix product, as additional depth

# Factors on the time of a matrix product.
cdef double SINGLE_VECTOR_SLOWDOWN = 1.15  # a product that is one vector wide waits for its loads
cdef double MULTI_PANEL_SLOWDOWN = 1.1  # each panel reads the rows again


cdef Py_ssize_t compute_row_major_size(const Net* net, Py_ssize_t row_count) noexcept nogil:
    """Return the scratch size of `propagate_row_major`: two padded buffers for the widest layer."""
    return 2 * min(row_count, net.tile_samples) * (net.max_width // net.tile_samples + 2)


cdef Py_ssize_t choose_layer_count(
    const Net* net, const MatrixView* inputs, Py_ssize_t row_count, Py_ssize_t max_layer_count
) noexcept nogil:
    """Return the number of row-major layers that minimizes the estimated time."""
    cdef Py_ssize_t lane_count = net.simd.lane_count
    cdef double sample_vectors = (row_count + lane_count - 1) // lane_count
    cdef double tile_slowdown = SINGLE_VECTOR_SLOWDOWN if sample_vectors == 1 else 1
    cdef double unit_vectors
    cdef const Layer* layer
    cdef Py_ssize_t index
    cdef Py_ssize_t best_layer_count = 0

    # These times are differences from the time in the tile layout.
    cdef double best_time = 0
    cdef double total_time
    cdef double input_time = (
        -LOAD_TIME if inputs.column_stride_bytes == inputs.itemsize else GATHER_TIME)
    cdef double cumulative_time = row_count * net.input_count * input_time

    for index in range(max_layer_count):
        layer = net.layers + index
        unit_vectors = (layer.unit_count + lane_count - 1) // lane_count
        if unit_vectors == 1:
            unit_vectors *= SINGLE_VECTOR_SLOWDOWN
        elif layer.unit_count > net.tile_samples:
            unit_vectors *= MULTI_PANEL_SLOWDOWN
        if index > 0:
            cumulative_time += ACTIVATION_TIME * (
                row_count * layer.input_count / <double>lane_count
                + row_count
                - sample_vectors * layer.input_count)
        cumulative_time += (layer.input_count + PRODUCT_SETUP_DEPTH) * (
            row_count * unit_vectors - layer.unit_count * sample_vectors * tile_slowdown)
        total_time = cumulative_time + TRANSPOSE_TIME * row_count * layer.unit_count
        if total_time < best_time:
            best_layer_count = index + 1
            best_time = total_time
    return best_layer_count


cdef bint propagate_row_major(
    const Net* net, const MatrixView* inputs, Py_ssize_t first_row, Workspace* workspace,
    Py_ssize_t max_layer_count, TileRow* scratch,
) noexcept nogil:
    """Compute the pre-activations of one of the first `max_layer_count` layers.

    `propagate_forward` resumes from that layer. The nodes before it are not stored. Returns False,
    and the caller must then use `load_rows`, if the tile layout is faster or if a row may contain
    a non-finite value.
    """
    cdef Py_ssize_t row_count = workspace.sample_count
    cdef Py_ssize_t itemsize = net.itemsize
    cdef Py_ssize_t layer_count = choose_layer_count(net, inputs, row_count, max_layer_count)
    cdef Py_ssize_t source_stride = inputs.row_stride_bytes // itemsize
    cdef const char* source = inputs.data + first_row * inputs.row_stride_bytes
    cdef TileRow* target = scratch
    cdef TileRow* next_target = scratch + compute_row_major_size(net, row_count) // 2
    cdef const Layer* layer
    cdef Py_ssize_t index
    # The tile layout overlaps the searches among the knots of many rows.
    if layer_count == 0 or (net.knot_counts != NULL and row_count >= net.simd.lane_count):
        return False
    if (
        net.input_offsets != NULL
        or net.knot_counts != NULL
        or inputs.itemsize != itemsize
        or inputs.column_stride_bytes != itemsize
        or inputs.row_stride_bytes % itemsize != 0
    ):
        net.simd.convert_rows(
            next_target, source, inputs.row_stride_bytes, inputs.column_stride_bytes,
            inputs.itemsize, row_count, net.input_count, net.input_offsets, net.input_factors)
        interpolate_rows(net, <char*>next_target, row_count)
        source = <char*>next_target
        source_stride = net.input_count
    workspace.prefetch_range = get_next_tile_range(inputs, first_row, row_count)
    for index in range(layer_count):
        layer = net.layers + index
        multiply_rows(net, layer, workspace, source, source_stride, <char*>target)
        source = <char*>target
        source_stride = layer.transposed_stride
        # A NaN or infinity in a row reaches all of its pre-activations in the first layer.
        if index == 0 and not is_first_column_finite(source, row_count, source_stride, itemsize):
            return False
        if index < layer_count - 1:
            activate_contiguous(net, layer, target, row_count * source_stride)
        target, next_target = next_target, target
    clear_unused_lanes(net, workspace.values + layer.first_unit, layer.unit_count, row_count)
    net.simd.transpose_matrix(
        workspace.values + layer.first_unit, net.tile_samples, source, source_stride, row_count,
        layer.unit_count, NULL)
    workspace.precomputed_layer_count = layer_count
    return True


cdef inline bint is_first_column_finite(
    const char* matrix, Py_ssize_t row_count, Py_ssize_t stride, Py_ssize_t itemsize
) noexcept nogil:
    cdef Py_ssize_t row
    cdef const char* element
    for row in range(row_count):
        element = matrix + row * stride * itemsize
        if not isfinite((<float*>element)[0] if itemsize == 4 else (<double*>element)[0]):
            return False
    return True


cdef inline void multiply_rows(
    const Net* net, const Layer* layer, Workspace* workspace, const char* source,
    Py_ssize_t source_stride, char* target,
) noexcept nogil:
    """Compute a layer's pre-activations by panels of weights, each of which stays in the cache."""
    cdef Py_ssize_t row, panel
    cdef Py_ssize_t row_bytes = layer.transposed_stride * net.itemsize
    cdef Py_ssize_t panel_tile_rows = 4 if workspace.sample_count <= 2 else 1
    cdef Py_ssize_t panel_width = panel_tile_rows * net.tile_samples
    cdef MatrixProduct product = MatrixProduct(
        a=source, a_row_stride=source_stride, a_depth_stride=1,
        b=NULL, b_stride=layer.transposed_stride,
        c=NULL, c_stride=layer.transposed_stride, auxiliary=NULL,
        row_count=workspace.sample_count, depth=layer.input_count, column_count=0,
        init=INIT_FROM_C, epilogue=EPILOGUE_STORE)
    # Initialize each row with the biases.
    for row in range(workspace.sample_count):
        memcpy(
            target + row * row_bytes, layer.transposed_weights + layer.input_count * row_bytes,
            row_bytes)
    for panel in range((layer.unit_count + panel_width - 1) // panel_width):
        product.b = layer.transposed_weights + panel * panel_tile_rows * TILE_ROW_BYTES
        product.c = target + panel * panel_tile_rows * TILE_ROW_BYTES
        product.column_count = min(panel_width, layer.unit_count - panel * panel_width)
        net.simd.multiply_matrices(&product, &workspace.prefetch_range)


cdef inline void activate_contiguous(
    const Net* net, const Layer* layer, TileRow* values, Py_ssize_t value_count
) noexcept nogil:
    """Apply the layer's activation in place to `value_count` contiguous values."""
    cdef Py_ssize_t full_row_count = value_count // net.tile_samples
    net.simd.apply_activation(
        layer.kind, layer.parameter, values, NULL, NULL, full_row_count, net.tile_samples)
    net.simd.apply_activation(
        layer.kind, layer.parameter, values + full_row_count, NULL, NULL, 1,
        value_count % net.tile_samples)
