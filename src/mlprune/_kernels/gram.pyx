"""This module computes Gram matrices of node values, activation derivatives and gradients."""

import numpy as np

from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cython cimport floating
from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from mlprune._kernels.layers cimport (
    Layer, MatrixView, Net, PackedLayers, Workspace, as_matrix_view, compute_padded_stride,
    get_data_pointer,
)
from mlprune._kernels.losses cimport (
    LOG_LOSS, TWEEDIE, Loss, LossFunction, compute_tweedie_curvature,
)
from mlprune._kernels.passes cimport Chunk, DataPass
from mlprune._kernels.propagation cimport (
    DENSE, MULTIPLY_ADDS_PER_NODE, fill_tile_row, load_rows, propagate_backward, propagate_forward,
)
from mlprune._kernels.tile cimport (
    EPILOGUE_ADD_TO_DOUBLES, EPILOGUE_STORE, INIT_FROM_C, INIT_ZERO, SOFTMAX, TILE_ROW_BYTES,
    MatrixProduct, TileRow,
)

cdef enum:
    MICROKERNEL_ROWS = 6  # MAX_ROWS in simd/multiply.h

cdef struct GramMatrix:
    Py_ssize_t width
    Py_ssize_t stride
    Py_ssize_t first_sum  # its offset among the sums of the pass
    # Only NodeGramPass uses the remaining fields. See `compute_node_grams`.
    Py_ssize_t layer_index
    Py_ssize_t basis_size
    const Py_ssize_t* node_indices
    const double* shifts
    const char* shear


cdef class GramPass(DataPass):
    """This pass accumulates Gram matrices. `Chunk.extra` starts with a transposition buffer."""

    cdef GramMatrix* grams
    cdef Py_ssize_t gram_count
    cdef Py_ssize_t transpose_buffer_size  # in tile rows

    def __dealloc__(self):
        PyMem_RawFree(self.grams)

    cdef void allocate_grams(self, list widths, Py_ssize_t updates_per_row) except *:
        """Reserve a matrix of each width. A row adds `updates_per_row` outer products to each."""
        cdef GramMatrix* gram
        self.gram_count = len(widths)
        self.grams = <GramMatrix*>PyMem_RawCalloc(self.gram_count + 1, sizeof(GramMatrix))
        if self.grams == NULL:
            raise MemoryError
        for index, width in enumerate(widths):
            gram = self.grams + <Py_ssize_t>index
            gram.width = width
            gram.stride = compute_padded_stride(self.net, width)
            gram.first_sum = self.sum_count
            self.sum_count += gram.width * gram.stride
            self.transpose_buffer_size = max(self.transpose_buffer_size, gram.stride)
            self.multiply_adds_per_row += (
                updates_per_row * gram.width * (gram.width / 2.0 + <double>MULTIPLY_ADDS_PER_NODE))
        self.extra_size = self.transpose_buffer_size

    cdef void add_outer_products(
        self, Chunk* chunk, const GramMatrix* gram, const TileRow* vectors
    ) noexcept nogil:
        """Add the outer product of each sample's vector to the lower triangle of `gram`."""
        cdef const Net* net = self.net
        cdef Py_ssize_t sample_count = chunk.workspace.sample_count
        cdef char* transposed = <char*>chunk.extra
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t stop
        cdef MatrixProduct product
        if chunk.is_first_tile:
            # Uninitialized padding could contain subnormals, which are slow.
            memset(transposed, 0, gram.stride * sizeof(TileRow))
        net.simd.transpose_matrix(
            transposed, gram.stride, vectors, net.tile_samples, gram.width, sample_count, NULL)
        while start < gram.width:
            stop = min(start + MICROKERNEL_ROWS, gram.width)
            product = MatrixProduct(
                a=vectors + start, a_row_stride=net.tile_samples, a_depth_stride=1,
                b=transposed, b_stride=gram.stride,
                c=chunk.sums + gram.first_sum + start * gram.stride, c_stride=gram.stride,
                auxiliary=NULL,
                row_count=stop - start, depth=sample_count, column_count=stop,
                init=INIT_ZERO, epilogue=EPILOGUE_ADD_TO_DOUBLES)
            net.simd.multiply_matrices(&product, NULL)
            start = stop

    cdef list unpack_matrices(self, double[::1] sums):
        """Return the symmetric matrices whose lower triangles are in `sums`."""
        cdef GramMatrix gram
        cdef Py_ssize_t row, column
        cdef double[:, ::1] view
        matrices = []
        for gram in self.grams[:self.gram_count]:
            matrix = np.empty((gram.width, gram.width))
            matrices.append(matrix)
            view = matrix
            for row in range(gram.width):
                for column in range(row + 1):
                    view[row, column] = sums[gram.first_sum + row * gram.stride + column]
                    view[column, row] = view[row, column]
        return matrices


cdef class NodeGramPass(GramPass):
    cdef bint use_derivatives
    cdef Py_ssize_t forward_layer_count

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Py_ssize_t sample_count = chunk.workspace.sample_count
        cdef TileRow* vectors = chunk.extra + self.transpose_buffer_size
        cdef const TileRow* nodes
        cdef const GramMatrix* gram
        cdef Py_ssize_t index, node, node_count
        cdef MatrixProduct product
        propagate_forward(net, &chunk.workspace, self.forward_layer_count, self.use_derivatives)
        if self.value_summary_count:
            self.summarize_inputs_and_outputs(chunk, 0)
        for index in range(self.gram_count):
            gram = self.grams + index
            nodes = chunk.workspace.derivatives if self.use_derivatives else chunk.workspace.values
            nodes += net.layers[gram.layer_index].first_input
            node_count = gram.width - 1
            if gram.node_indices:
                for node in range(node_count):
                    net.simd.convert_columns(
                        vectors + node, nodes + gram.node_indices[node], 0, net.itemsize, 1,
                        sample_count, gram.shifts + node, NULL)
            else:
                net.simd.convert_columns(
                    vectors, nodes, sizeof(TileRow), net.itemsize, node_count, sample_count,
                    gram.shifts, NULL)
            if gram.shear:
                product = MatrixProduct(
                    a=gram.shear, a_row_stride=gram.basis_size, a_depth_stride=1,
                    b=vectors, b_stride=net.tile_samples,
                    c=vectors + gram.basis_size, c_stride=net.tile_samples, auxiliary=NULL,
                    row_count=node_count - gram.basis_size, depth=gram.basis_size,
                    column_count=sample_count,
                    init=INIT_FROM_C, epilogue=EPILOGUE_STORE)
                net.simd.multiply_matrices(&product, NULL)
            fill_tile_row(net, vectors + node_count, 1)
            self.add_outer_products(chunk, gram, vectors)


def compute_node_grams(
    PackedLayers layers, matrix, int thread_count, requests, bint use_derivatives=False
):
    """Return value summaries and, for each request, the Gram matrix of a layer's inputs.

    A request is (layer_index, shifts, node_indices, shear); the last two may be None. Its matrix is
    the sum over rows of v vᵀ, where v holds the layer's inputs minus `shifts`, followed by a 1.
    `shifts` must be exactly representable in the layers' dtype. `node_indices` selects and orders
    the inputs. `shear` has shape (node_count - basis_size, basis_size), and its product with the
    first `basis_size` entries of v is added to the remaining nodes.

    With `use_derivatives`, v holds those nodes' activation derivatives, and the summaries are of
    the network's inputs and outputs. Otherwise the summaries are empty.
    """
    cdef NodeGramPass data_pass = NodeGramPass.__new__(NodeGramPass)
    cdef GramMatrix* gram
    data_pass.bind_inputs(layers, matrix)
    data_pass.allocate_grams([len(request[1]) + 1 for request in requests], 1)
    buffers = []  # keeps alive the arrays that the pass points to
    for index, (layer_index, shifts, node_indices, shear) in enumerate(requests):
        gram = data_pass.grams + <Py_ssize_t>index
        gram.layer_index = layer_index
        data_pass.forward_layer_count = max(data_pass.forward_layer_count, layer_index)
        shifts = np.ascontiguousarray(shifts, np.float64)
        gram.shifts = <double*>get_data_pointer(shifts)
        if node_indices is not None:
            node_indices = np.ascontiguousarray(node_indices, np.intp)
            gram.node_indices = <Py_ssize_t*>get_data_pointer(node_indices)
        if shear is not None and shear.size:
            shear = np.ascontiguousarray(shear, layers.dtype)
            gram.shear = get_data_pointer(shear)
            gram.basis_size = shear.shape[1]
        buffers.append((shifts, node_indices, shear))
    data_pass.extra_size += data_pass.net.max_width + 1
    if use_derivatives:
        data_pass.use_derivatives = True
        data_pass.needs_derivatives = True
        data_pass.forward_layer_count = data_pass.net.layer_count
        data_pass.value_summary_count = data_pass.net.input_count + data_pass.net.output_count
        data_pass.summary_count = data_pass.value_summary_count
    else:
        data_pass.max_row_major_layers = min([request[0] for request in requests])
    summaries, sums = data_pass.compute_totals(thread_count)
    return summaries, data_pass.unpack_matrices(sums)


cdef class GaussNewtonPass(GramPass):
    cdef MatrixView sample_weights
    cdef const LossFunction* loss

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Workspace* workspace = &chunk.workspace
        cdef TileRow* gradients = chunk.extra + self.transpose_buffer_size
        cdef TileRow* sample_weights = NULL
        cdef Py_ssize_t output
        if self.sample_weights.data:
            sample_weights = gradients + net.weight_count
            load_rows(net, &self.sample_weights, chunk.first_row, workspace, sample_weights, False)
        propagate_forward(net, workspace, net.layer_count, True)
        for output in range(net.output_count):
            if net.itemsize == 4:
                compute_sample_gradients(
                    net, workspace, self.loss, output, <float*>sample_weights, <float*>gradients)
            else:
                compute_sample_gradients(
                    net, workspace, self.loss, output, <double*>sample_weights, <double*>gradients)
            self.add_outer_products(chunk, self.grams, gradients)


cdef void compute_sample_gradients(
    const Net* net, Workspace* workspace, const LossFunction* loss, Py_ssize_t output,
    const floating* sample_weights, floating* target,
) noexcept nogil:
    """Backpropagate one column of a square root of the loss's output Hessian to every weight."""
    cdef Py_ssize_t stride = TILE_ROW_BYTES // sizeof(floating)
    cdef Py_ssize_t first_output = net.output_layer.first_unit
    cdef floating* output_deltas = <floating*>(workspace.deltas + first_output)
    cdef const floating* outputs = <floating*>(workspace.values + first_output)
    cdef const floating* derivatives = <floating*>(workspace.derivatives + first_output)
    cdef Py_ssize_t sample, unit, node, index, i
    cdef double factor
    cdef floating indicator
    memset(output_deltas, 0, net.output_count * sizeof(TileRow))
    for sample in range(workspace.sample_count):
        i = output * stride + sample
        factor = sqrt(sample_weights[i]) if sample_weights else 1
        if net.output_layer.kind == SOFTMAX:
            factor *= sqrt(outputs[i])
            for unit in range(net.output_count):
                indicator = <floating>(unit == output)
                output_deltas[unit * stride + sample] = factor * (
                    indicator - outputs[unit * stride + sample])
        elif loss.kind == LOG_LOSS:
            output_deltas[i] = factor * sqrt(derivatives[i])
        elif loss.kind == TWEEDIE:
            factor *= sqrt(compute_tweedie_curvature(loss.power, outputs[i]))
            output_deltas[i] = factor * derivatives[i]
        else:
            output_deltas[i] = factor * derivatives[i]
    propagate_backward(net, workspace, DENSE, 0)

    cdef const Layer* layer
    cdef const floating* deltas
    cdef const floating* values
    for index in range(net.layer_count):
        layer = net.layers + index
        for unit in range(layer.unit_count):
            deltas = <floating*>(workspace.deltas + layer.first_unit + unit)
            for node in range(layer.input_count):
                values = <floating*>(workspace.values + layer.first_input + node)
                for sample in range(stride):
                    target[sample] = deltas[sample] * values[sample]
                target += stride
            memcpy(target, deltas, sizeof(TileRow))  # the gradient of the bias
            target += stride


def compute_gauss_newton_matrix(
    PackedLayers layers, matrix, int thread_count, sample_weights, Loss loss not None
):
    """Return the Gauss-Newton matrix of the total loss.

    The parameters are in the order of the flattened `PackedLayers.get_layer_views`.
    """
    cdef GaussNewtonPass data_pass = GaussNewtonPass.__new__(GaussNewtonPass)
    data_pass.bind_inputs(layers, matrix)
    cdef const Net* net = data_pass.net
    data_pass.needs_derivatives = True
    data_pass.loss = loss.bind(data_pass.net)
    if sample_weights is not None:
        data_pass.sample_weights = as_matrix_view(sample_weights)
    data_pass.allocate_grams([net.weight_count], net.output_count)
    data_pass.extra_size += net.weight_count + net.output_count
    _, sums = data_pass.compute_totals(thread_count)
    return data_pass.unpack_matrices(sums)[0]
