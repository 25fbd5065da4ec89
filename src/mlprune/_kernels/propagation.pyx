"""This module propagates one tile of samples forward and backward through the layers."""

from cython cimport floating
from libc.string cimport memcpy, memset

from mlprune._kernels.runtime cimport get_simd_kernels
from mlprune._kernels.tile cimport (
    CACHE_LINE_BYTES, EPILOGUE_MULTIPLY, EPILOGUE_RELU, EPILOGUE_STORE, IDENTITY, INIT_BIAS,
    INIT_ZERO, PREFETCH_READ, PREFETCH_TO_L2, RELU, SOFTMAX, TILE_ROW_BYTES, MatrixProduct,
    PrefetchRange, prefetch,
)

cdef enum:
    MIN_UNITS_TO_PREFETCH = 8  # in the first layer, for its product to hide the memory latency
    MIN_COLUMNS_TO_TRANSPOSE = 4  # the width of a block in simd/transpose.h


cdef PrefetchRange get_next_tile_range(
    const MatrixView* matrix, Py_ssize_t first_row, Py_ssize_t row_count
) noexcept nogil:
    """Return the memory of the tile that follows the one at `first_row`.

    The range is empty unless that tile has `row_count` contiguous rows.
    """
    cdef const char* start = matrix.data + (first_row + row_count) * matrix.row_stride_bytes
    if (
        matrix.row_stride_bytes != matrix.column_count * matrix.itemsize
        or first_row + 2 * row_count > matrix.row_count
    ):
        return PrefetchRange(next=NULL, end=NULL, for_writing=False)
    return PrefetchRange(
        next=start, end=start + row_count * matrix.row_stride_bytes, for_writing=False)


cdef void clear_unused_lanes(
    const Net* net, TileRow* nodes, Py_ssize_t node_count, Py_ssize_t sample_count
) noexcept nogil:
    """Zero the cache line that will hold each node's last vector, if that vector is partial."""
    cdef Py_ssize_t node
    cdef Py_ssize_t line_start = sample_count * net.itemsize // CACHE_LINE_BYTES * CACHE_LINE_BYTES
    if sample_count % net.simd.lane_count == 0:
        return
    for node in range(node_count):
        memset(nodes[node].bytes + line_start, 0, CACHE_LINE_BYTES)


cdef bint load_rows(
    const Net* net, const MatrixView* matrix, Py_ssize_t first_row, Workspace* workspace,
    TileRow* target, bint apply_scaling,
) noexcept nogil:
    """Load a tile from the rows at `first_row`, and return whether all values are finite.

    `matrix` may have any memory order. Each of its columns becomes one tile row of `target`.
    """
    cdef Py_ssize_t row_count = workspace.sample_count
    cdef Py_ssize_t itemsize = matrix.itemsize
    cdef const char* tile_data = matrix.data + first_row * matrix.row_stride_bytes
    cdef char* staging = <char*>workspace.scratch
    cdef Py_ssize_t staging_stride_bytes = net.tile_samples * itemsize
    cdef bint has_next_tile = first_row + 2 * row_count <= matrix.row_count
    cdef bint is_row_major = (
        matrix.column_stride_bytes == itemsize and matrix.row_stride_bytes % itemsize == 0)

    # The hardware prefetcher cannot predict this access pattern, so the next tile is prefetched
    # explicitly: during the first layer's product if that is long enough, or else while loading.
    cdef const char* prefetch_address = get_next_tile_range(matrix, first_row, row_count).next
    if target == workspace.values and net.layers[0].unit_count >= MIN_UNITS_TO_PREFETCH:
        workspace.prefetch_range = get_next_tile_range(matrix, first_row, row_count)
        prefetch_address = NULL

    cdef bint needs_scaling = apply_scaling and net.input_offsets != NULL
    if (
        is_row_major
        and not needs_scaling
        and itemsize == net.itemsize
        and matrix.column_count >= MIN_COLUMNS_TO_TRANSPOSE
    ):
        clear_unused_lanes(net, target, matrix.column_count, row_count)
        return net.simd.transpose_matrix(
            target, net.tile_samples, tile_data, matrix.row_stride_bytes // itemsize, row_count,
            matrix.column_count, prefetch_address)

    cdef bint is_finite = True
    cdef Py_ssize_t first_column = 0
    cdef Py_ssize_t column_count, source_stride_bytes, row, column, line
    cdef const char* source
    cdef const char* next_column
    while first_column < matrix.column_count:
        column_count = min(<Py_ssize_t>STAGED_COLUMNS, matrix.column_count - first_column)
        source = tile_data + first_column * matrix.column_stride_bytes
        source_stride_bytes = staging_stride_bytes
        if matrix.row_stride_bytes == itemsize or row_count == 1:
            # Each column is already contiguous.
            source_stride_bytes = matrix.column_stride_bytes
            if has_next_tile:
                for column in range(column_count):
                    next_column = source + column * source_stride_bytes + row_count * itemsize
                    for line in range(row_count * itemsize // CACHE_LINE_BYTES):
                        prefetch(
                            next_column + line * CACHE_LINE_BYTES, PREFETCH_READ, PREFETCH_TO_L2)
        elif is_row_major:
            get_simd_kernels(itemsize).transpose_matrix(
                staging, net.tile_samples, source, matrix.row_stride_bytes // itemsize, row_count,
                column_count,
                prefetch_address + first_column * row_count * itemsize
                if prefetch_address else NULL)
            source = staging
        else:
            for column in range(column_count):
                for row in range(row_count):
                    copy_element(
                        staging + column * staging_stride_bytes + row * itemsize,
                        source + row * matrix.row_stride_bytes
                        + column * matrix.column_stride_bytes,
                        itemsize)
            source = staging
        is_finite &= net.simd.convert_columns(
            target + first_column, source, source_stride_bytes, itemsize, column_count, row_count,
            net.input_offsets + first_column if needs_scaling else NULL,
            net.input_factors + first_column if needs_scaling else NULL)
        first_column += column_count
    return is_finite


cdef inline void copy_element(char* target, const char* source, Py_ssize_t itemsize) noexcept nogil:
    # A memcpy of constant size compiles to one move.
    if itemsize == 4:
        memcpy(target, source, 4)
    else:
        memcpy(target, source, 8)


cdef inline MatrixProduct make_forward_product(
    const Net* net, const Layer* layer, Workspace* workspace
) noexcept nogil:
    return MatrixProduct(
        a=layer.weights, a_row_stride=layer.stride, a_depth_stride=1,
        b=workspace.values + layer.first_input, b_stride=net.tile_samples,
        c=workspace.values + layer.first_unit, c_stride=net.tile_samples, auxiliary=NULL,
        row_count=layer.unit_count, depth=layer.input_count, column_count=workspace.sample_count,
        init=INIT_BIAS, epilogue=EPILOGUE_STORE)


cdef void compute_preactivations(
    const Net* net, const Layer* layer, Workspace* workspace
) noexcept nogil:
    """Store the pre-activations of `layer` in its units' `workspace.values`."""
    cdef MatrixProduct product = make_forward_product(net, layer, workspace)
    net.simd.multiply_matrices(&product, &workspace.prefetch_range)


cdef void propagate_forward(
    const Net* net, Workspace* workspace, Py_ssize_t layer_count, bint store_derivatives
) noexcept nogil:
    """Compute the activations of the first `layer_count` layers."""
    cdef const Layer* layer
    cdef MatrixProduct product
    cdef Py_ssize_t index
    cdef TileRow* derivatives
    cdef TileRow* second_derivatives
    for index in range(max(0, workspace.precomputed_layer_count - 1), layer_count):
        layer = net.layers + index
        derivatives = workspace.derivatives + layer.first_unit if store_derivatives else NULL
        if index >= workspace.precomputed_layer_count:
            if layer.kind == RELU and workspace.second_derivatives == NULL:
                # ReLU is fused into the product.
                product = make_forward_product(net, layer, workspace)
                product.epilogue = EPILOGUE_RELU
                product.auxiliary = derivatives
                net.simd.multiply_matrices(&product, &workspace.prefetch_range)
                continue
            compute_preactivations(net, layer, workspace)
        if store_derivatives or layer.kind != IDENTITY:
            second_derivatives = NULL
            if workspace.second_derivatives != NULL:
                second_derivatives = workspace.second_derivatives + layer.first_unit
            net.simd.apply_activation(
                layer.kind, layer.parameter, workspace.values + layer.first_unit, derivatives,
                second_derivatives, layer.unit_count, workspace.sample_count)


cdef void compute_layer_vjp(
    const Net* net, const Layer* layer, Py_ssize_t sample_count, const TileRow* deltas,
    Py_ssize_t nonzero_unit, Py_ssize_t first_input, Py_ssize_t input_count, TileRow* target,
    TileRow* derivatives,
) noexcept nogil:
    """Compute the vector-Jacobian product of `deltas` for a range of the layer's inputs.

    The result is multiplied by `derivatives` unless that is null. `nonzero_unit` is the only unit
    whose delta is nonzero, or DENSE.
    """
    cdef Py_ssize_t first_unit = max(nonzero_unit, 0)
    cdef const char* weights = layer.weights
    cdef Py_ssize_t input_stride = 1
    cdef Py_ssize_t unit_stride = layer.stride
    if layer.transposed_weights != NULL:
        weights = layer.transposed_weights
        input_stride = layer.transposed_stride
        unit_stride = 1
    cdef MatrixProduct product = MatrixProduct(
        a=weights + (first_input * input_stride + first_unit * unit_stride) * net.itemsize,
        a_row_stride=input_stride, a_depth_stride=unit_stride,
        b=deltas + first_unit, b_stride=net.tile_samples,
        c=target, c_stride=net.tile_samples, auxiliary=derivatives,
        row_count=input_count, depth=layer.unit_count if nonzero_unit < 0 else 1,
        column_count=sample_count,
        init=INIT_ZERO, epilogue=EPILOGUE_MULTIPLY if derivatives else EPILOGUE_STORE)
    net.simd.multiply_matrices(&product, NULL)


cdef void compute_layer_jvp(
    const Net* net, const Layer* layer, Py_ssize_t sample_count, const TileRow* tangents,
    Py_ssize_t nonzero_input, TileRow* target, TileRow* derivatives,
) noexcept nogil:
    """Compute the Jacobian-vector product of the layer's pre-activations with `tangents`.

    The result is multiplied by `derivatives` unless that is null. `nonzero_input` is DENSE, or the
    only input whose tangent is nonzero; `tangents` then points to that one tile row.
    """
    cdef MatrixProduct product = MatrixProduct(
        a=layer.weights + max(nonzero_input, 0) * net.itemsize,
        a_row_stride=layer.stride, a_depth_stride=1,
        b=tangents, b_stride=net.tile_samples,
        c=target, c_stride=net.tile_samples, auxiliary=derivatives,
        row_count=layer.unit_count, depth=layer.input_count if nonzero_input < 0 else 1,
        column_count=sample_count,
        init=INIT_ZERO, epilogue=EPILOGUE_MULTIPLY if derivatives else EPILOGUE_STORE)
    net.simd.multiply_matrices(&product, NULL)


cdef void propagate_backward(
    const Net* net, Workspace* workspace, Py_ssize_t nonzero_output, Py_ssize_t stop_layer
) noexcept nogil:
    """Backpropagate the output layer's deltas to the units of `stop_layer`.

    `nonzero_output` is the only output whose delta is nonzero, or DENSE.
    """
    propagate_backward_from(net, workspace, net.layer_count - 1, nonzero_output, stop_layer)


cdef void propagate_backward_from(
    const Net* net, Workspace* workspace, Py_ssize_t start_layer, Py_ssize_t nonzero_output,
    Py_ssize_t stop_layer,
) noexcept nogil:
    """Backpropagate the deltas of `start_layer` to the units of `stop_layer`."""
    cdef const Layer* layer
    cdef Py_ssize_t index
    for index in range(start_layer, stop_layer, -1):
        layer = net.layers + index
        compute_layer_vjp(
            net, layer, workspace.sample_count, workspace.deltas + layer.first_unit,
            nonzero_output if layer == net.output_layer else DENSE, 0, layer.input_count,
            workspace.deltas + layer.first_input, workspace.derivatives + layer.first_input)


cdef Py_ssize_t seed_output_deltas(
    const Net* net, Workspace* workspace, Py_ssize_t output
) noexcept nogil:
    """Set the output layer's deltas to the derivatives of one output.

    Returns the `nonzero_output` argument for `propagate_backward`.
    """
    cdef Py_ssize_t first_output = net.output_layer.first_unit
    cdef TileRow* outputs = workspace.values + first_output
    cdef TileRow* deltas = workspace.deltas + first_output
    if net.output_layer.kind != SOFTMAX:
        deltas[output] = workspace.derivatives[first_output + output]
        return output
    if net.itemsize == 4:
        seed_softmax_deltas(<float*>outputs, <float*>deltas, net, output)
    else:
        seed_softmax_deltas(<double*>outputs, <double*>deltas, net, output)
    return DENSE


cdef void seed_softmax_deltas(
    const floating* probabilities, floating* deltas, const Net* net, Py_ssize_t output
) noexcept nogil:
    cdef Py_ssize_t stride = TILE_ROW_BYTES // sizeof(floating)
    cdef const floating* output_probabilities = probabilities + output * stride
    cdef Py_ssize_t unit, sample
    cdef floating indicator
    for unit in range(net.output_count):
        indicator = <floating>(unit == output)
        for sample in range(stride):
            deltas[unit * stride + sample] = output_probabilities[sample] * (
                indicator - probabilities[unit * stride + sample])


cdef void compute_input_derivatives(
    const Net* net, Workspace* workspace, Py_ssize_t nonzero_output, Py_ssize_t layer_index,
    Py_ssize_t first_input, Py_ssize_t input_count, TileRow* target,
) noexcept nogil:
    """Compute the derivatives with respect to a range of a layer's inputs.

    `propagate_backward` must have reached `layer_index`, with the same `nonzero_output`.
    """
    cdef const Layer* layer = net.layers + layer_index
    compute_layer_vjp(
        net, layer, workspace.sample_count, workspace.deltas + layer.first_unit,
        nonzero_output if layer == net.output_layer else DENSE, first_input, input_count, target,
        NULL)


cdef void fill_tile_row(const Net* net, TileRow* target, double value) noexcept nogil:
    cdef Py_ssize_t sample
    for sample in range(net.tile_samples):
        if net.itemsize == 4:
            (<float*>target)[sample] = <float>value
        else:
            (<double*>target)[sample] = value
