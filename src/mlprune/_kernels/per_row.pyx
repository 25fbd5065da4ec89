"""These passes return a result for each row: predictions, node values, Jacobians and losses."""

import numpy as np

from cython cimport floating
from libc.stdint cimport uint64_t
from libc.string cimport memset

from mlprune._kernels.layers cimport (
    Layer, MatrixView, Net, PackedLayers, Workspace, as_matrix_view, get_data_pointer,
)
from mlprune._kernels.losses cimport Loss, LossFunction, compute_losses
from mlprune._kernels.passes cimport Chunk, DataPass
from mlprune._kernels.propagation cimport (
    DENSE, compute_input_derivatives, load_rows, propagate_backward, propagate_forward,
    seed_output_deltas,
)
from mlprune._kernels.runtime cimport hash_bits
from mlprune._kernels.tile cimport SOFTMAX, TileRow

# This type is specialized independently of `floating`.
ctypedef fused result_floating:
    float
    double

cdef object allocate_array = np.empty  # avoids an attribute lookup in each call


cdef class PerRowPass(DataPass):
    """This pass fills a C-contiguous array that has `result_width` values for each row."""

    cdef compute_result(self, shape, dtype, int thread_count):
        result = allocate_array(shape, dtype)
        self.result = get_data_pointer(result)
        self.run(thread_count)
        return result

    cdef void store_columns(
        self, Chunk* chunk, const TileRow* columns, Py_ssize_t column_count, Py_ssize_t first_column
    ) noexcept nogil:
        """Write tile rows to a range of the result's columns, for the current tile."""
        cdef Py_ssize_t offset = chunk.first_row * self.result_width + first_column
        self.net.simd.transpose_matrix(
            self.result + offset * self.net.itemsize, self.result_width, columns,
            self.net.tile_samples, column_count, chunk.workspace.sample_count, NULL)


cdef class PredictionPass(PerRowPass):
    cdef compute_outputs(self, int thread_count):
        self.result_width = self.net.output_count
        self.use_float64_output = self.layers.output_dtype is not self.layers.dtype
        shape = (self.inputs.row_count, self.result_width)
        return self.compute_result(shape, self.layers.output_dtype, thread_count)

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef const TileRow* outputs = chunk.workspace.values + net.output_layer.first_unit
        cdef Py_ssize_t offset = chunk.first_row * net.output_count
        cdef Py_ssize_t sample_count = chunk.workspace.sample_count
        propagate_forward(net, &chunk.workspace, net.layer_count, False)
        if net.output_offsets == NULL:
            self.store_columns(chunk, outputs, net.output_count, 0)
        elif net.itemsize == 8:
            scale_outputs(net, <const double*>outputs, sample_count, <double*>self.result + offset)
        elif self.use_float64_output:
            scale_outputs(net, <const float*>outputs, sample_count, <double*>self.result + offset)
        else:
            scale_outputs(net, <const float*>outputs, sample_count, <float*>self.result + offset)


cdef void scale_outputs(
    const Net* net, const floating* outputs, Py_ssize_t sample_count, result_floating* result
) noexcept nogil:
    """Apply the output scaling to a tile in float64, and store it in row-major order."""
    cdef Py_ssize_t output_count = net.output_count
    cdef Py_ssize_t output, sample
    cdef double offset, scale
    for output in range(output_count):
        offset = net.output_offsets[output]
        scale = net.output_scales[output]
        for sample in range(sample_count):
            result[sample * output_count + output] = <result_floating>(
                outputs[sample] * scale + offset)
        outputs += net.tile_samples


def predict(PackedLayers layers, matrix, int thread_count):
    """Return the outputs on the targets' scale, with shape (row_count, output_count)."""
    cdef PredictionPass data_pass = PredictionPass.__new__(PredictionPass)
    data_pass.bind_inputs(layers, matrix)
    data_pass.max_row_major_layers = data_pass.net.layer_count
    return data_pass.compute_outputs(thread_count)


cdef class NodeValuePass(PerRowPass):
    cdef Py_ssize_t layer_index
    cdef bint use_derivatives

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef Workspace* workspace = &chunk.workspace
        cdef TileRow* nodes = workspace.derivatives if self.use_derivatives else workspace.values
        propagate_forward(self.net, workspace, self.layer_index, self.use_derivatives)
        self.store_columns(
            chunk, nodes + self.net.layers[self.layer_index].first_input, self.result_width, 0)


def compute_node_values(
    PackedLayers layers, matrix, int thread_count, Py_ssize_t layer_index,
    bint use_derivatives=False,
):
    """Return each row's inputs to a layer, or those nodes' activation derivatives."""
    cdef NodeValuePass data_pass = NodeValuePass.__new__(NodeValuePass)
    data_pass.bind_inputs(layers, matrix)
    data_pass.layer_index = layer_index
    data_pass.result_width = data_pass.net.layers[layer_index].input_count
    data_pass.use_derivatives = use_derivatives
    data_pass.needs_derivatives = use_derivatives
    data_pass.max_row_major_layers = layer_index
    shape = (data_pass.inputs.row_count, data_pass.result_width)
    return data_pass.compute_result(shape, layers.dtype, thread_count)


cdef class RowJacobianPass(PerRowPass):
    cdef Py_ssize_t layer_index
    cdef Py_ssize_t node_count
    cdef Py_ssize_t projection_count
    cdef bint use_preactivations

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Workspace* workspace = &chunk.workspace
        cdef const Layer* layer = net.layers + self.layer_index
        cdef Py_ssize_t first_node = (
            layer.first_unit if self.use_preactivations else layer.first_input)
        cdef TileRow* jacobian_row = workspace.deltas + first_node
        cdef Py_ssize_t nonzero_output = DENSE
        cdef Py_ssize_t projection
        propagate_forward(net, workspace, net.layer_count, True)
        for projection in range(self.projection_count):
            if layer == net.output_layer or self.projection_count < net.output_count:
                memset(
                    workspace.deltas + net.output_layer.first_unit, 0,
                    net.output_count * sizeof(TileRow))
            if self.projection_count == net.output_count:
                nonzero_output = seed_output_deltas(net, workspace, projection)
            elif net.itemsize == 4:
                seed_random_projection(
                    net, chunk, projection, self.projection_count, <float*>workspace.derivatives)
            else:
                seed_random_projection(
                    net, chunk, projection, self.projection_count, <double*>workspace.derivatives)
            propagate_backward(net, workspace, nonzero_output, self.layer_index)
            if not self.use_preactivations:
                compute_input_derivatives(
                    net, workspace, nonzero_output, self.layer_index, 0, self.node_count,
                    jacobian_row)
            self.store_columns(chunk, jacobian_row, self.node_count, projection * self.node_count)


cdef void seed_random_projection(
    const Net* net, Chunk* chunk, Py_ssize_t projection, Py_ssize_t projection_count,
    const floating* derivatives,
) noexcept nogil:
    """Seed the outputs whose index modulo `projection_count` is `projection`, with random signs.

    Each sign is a hash of the row index and the output index.
    """
    cdef floating* deltas = <floating*>chunk.workspace.deltas
    cdef Py_ssize_t output = projection
    cdef Py_ssize_t sample, i
    cdef uint64_t bits
    while output < net.output_count:
        for sample in range(chunk.workspace.sample_count):
            i = (net.output_layer.first_unit + output) * net.tile_samples + sample
            bits = hash_bits((chunk.first_row + sample) * net.output_count + output)
            deltas[i] = derivatives[i] * (<floating>(bits >> 63) * 2 - 1)
        output += projection_count


def compute_jacobian(
    PackedLayers layers, matrix, int thread_count, Py_ssize_t layer_index=0,
    bint use_preactivations=False, projection_count=None,
):
    """Return each row's Jacobian, with shape (row_count, output_count, node_count).

    The derivatives are with respect to a layer's inputs, or to its pre-activations, and exclude the
    input and output scaling. If `projection_count` is below the number of outputs, and the output
    activation is not softmax, that many sums of outputs with random signs replace the outputs.
    """
    cdef RowJacobianPass data_pass = RowJacobianPass.__new__(RowJacobianPass)
    data_pass.bind_inputs(layers, matrix)
    cdef const Net* net = data_pass.net
    cdef const Layer* layer = net.layers + layer_index
    data_pass.layer_index = layer_index
    data_pass.use_preactivations = use_preactivations
    data_pass.needs_derivatives = True
    data_pass.node_count = layer.unit_count if use_preactivations else layer.input_count
    if projection_count and net.output_layer.kind != SOFTMAX:
        data_pass.projection_count = projection_count
    else:
        data_pass.projection_count = net.output_count
    data_pass.result_width = data_pass.projection_count * data_pass.node_count
    data_pass.multiply_adds_per_row *= 1 + data_pass.projection_count
    shape = (data_pass.inputs.row_count, data_pass.projection_count, data_pass.node_count)
    return data_pass.compute_result(shape, layers.dtype, thread_count)


cdef class LossPass(PerRowPass):
    cdef MatrixView targets
    cdef MatrixView sample_weights
    cdef const LossFunction* loss
    cdef bint return_deltas

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Workspace* workspace = &chunk.workspace
        cdef TileRow* targets = chunk.extra
        cdef TileRow* sample_weights = NULL
        load_rows(net, &self.targets, chunk.first_row, workspace, targets, False)
        if self.sample_weights.data:
            sample_weights = targets + net.output_count
            load_rows(net, &self.sample_weights, chunk.first_row, workspace, sample_weights, False)
        compute_losses(net, workspace, self.loss, targets, sample_weights)
        if self.return_deltas:
            propagate_backward(net, workspace, DENSE, 0)
            self.store_columns(chunk, workspace.deltas + net.input_count, self.result_width, 0)
        else:
            self.store_columns(
                chunk, workspace.values + net.output_layer.first_unit, self.result_width, 0)


def compute_row_losses(
    PackedLayers layers, matrix, int thread_count, targets, sample_weights, Loss loss not None,
    bint return_deltas=False,
):
    """Return each row's weighted loss for each output.

    With `return_deltas`, return instead the gradient of each row's loss with respect to the first
    layer's pre-activations.
    """
    cdef LossPass data_pass = LossPass.__new__(LossPass)
    data_pass.bind_inputs(layers, matrix)
    cdef const Net* net = data_pass.net
    target_shape = (data_pass.inputs.row_count, net.output_count)
    if targets.shape != target_shape:
        raise ValueError(f"targets must have shape {target_shape}, not {targets.shape}.")
    if sample_weights is not None and sample_weights.shape != target_shape:
        raise ValueError(
            f"sample_weights must have shape {target_shape}, not {sample_weights.shape}."
        )
    data_pass.targets = as_matrix_view(targets)
    if sample_weights is not None:
        data_pass.sample_weights = as_matrix_view(sample_weights)
    data_pass.loss = loss.bind(net)
    data_pass.return_deltas = return_deltas
    data_pass.needs_derivatives = True
    data_pass.extra_size = 2 * net.output_count
    data_pass.result_width = net.layers[0].unit_count if return_deltas else net.output_count
    shape = (data_pass.inputs.row_count, data_pass.result_width)
    return data_pass.compute_result(shape, layers.dtype, thread_count)
