"""This module computes statistics of the per-sample input Hessians without storing them."""

from mlprune._kernels.layers cimport Layer, Net, PackedLayers, Workspace
from mlprune._kernels.passes cimport Chunk, DataPass
from mlprune._kernels.propagation cimport (
    DENSE, compute_input_derivatives, compute_layer_jvp, compute_layer_vjp, fill_tile_row,
    propagate_backward, propagate_forward, seed_output_deltas,
)
from mlprune._kernels.tile cimport ADD, ADD_PRODUCT, MULTIPLY, STATISTIC_COUNT, SUBTRACT, TileRow


cdef class HessianPass(DataPass):
    """This pass summarizes the Hessians, as [output][input][input], after the value summaries."""

    cdef void summarize_hessian_row(
        self, Chunk* chunk, const TileRow* row, Py_ssize_t output, Py_ssize_t input_index
    ) noexcept nogil:
        cdef Py_ssize_t input_count = self.net.input_count
        cdef Py_ssize_t first_entry = (output * input_count + input_index) * input_count
        self.update_summaries(chunk, row, input_count, self.value_summary_count + first_entry)


cdef class ExactHessianPass(HessianPass):
    """This pass computes a Hessian-vector product for each input (Pearlmutter, 1994)."""

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t output, input_index
        propagate_forward(self.net, &chunk.workspace, self.net.layer_count, True)
        self.summarize_inputs_and_outputs(chunk, 0)
        for output in range(self.net.output_count):
            self.compute_curvatures(&chunk.workspace, output, chunk.extra)
            for input_index in range(self.net.input_count):
                self.compute_hessian_row(&chunk.workspace, output, input_index, chunk.extra)
                self.summarize_hessian_row(chunk, chunk.workspace.deltas, output, input_index)

    cdef void compute_curvatures(
        self, Workspace* workspace, Py_ssize_t output, TileRow* curvatures
    ) noexcept nogil:
        """Compute each unit's second derivative times the output's derivative by its activation."""
        cdef const Net* net = self.net
        cdef Py_ssize_t output_node = net.output_layer.first_unit + output
        cdef const Layer* layer
        cdef Py_ssize_t index, first_node
        curvatures[output_node] = workspace.second_derivatives[output_node]
        seed_output_deltas(net, workspace, output)
        for index in range(net.layer_count - 1, 0, -1):
            layer = net.layers + index
            first_node = layer.first_input
            compute_input_derivatives(
                net, workspace, output, index, 0, layer.input_count, curvatures + first_node)
            net.simd.apply_elementwise(
                MULTIPLY, workspace.deltas + first_node, curvatures + first_node,
                workspace.derivatives + first_node, layer.input_count)
            net.simd.apply_elementwise(
                MULTIPLY, curvatures + first_node, curvatures + first_node,
                workspace.second_derivatives + first_node, layer.input_count)

    cdef void compute_hessian_row(
        self, Workspace* workspace, Py_ssize_t output, Py_ssize_t input_index, TileRow* curvatures
    ) noexcept nogil:
        """Store one row of an output's Hessian in the inputs' deltas."""
        cdef const Net* net = self.net
        cdef TileRow* tangents = curvatures + net.node_count  # of the pre-activations
        cdef Py_ssize_t sample_count = workspace.sample_count
        cdef const Layer* layer
        cdef Py_ssize_t index, first_node

        # In the forward sweep, the deltas hold the tangents of the activations.
        fill_tile_row(net, workspace.deltas, 1)
        for index in range(net.layer_count):
            layer = net.layers + index
            first_node = layer.first_unit
            compute_layer_jvp(
                net, layer, sample_count, workspace.deltas + layer.first_input,
                DENSE if index > 0 else input_index, tangents + first_node, NULL)
            net.simd.apply_elementwise(
                MULTIPLY, workspace.deltas + first_node, tangents + first_node,
                workspace.derivatives + first_node, layer.unit_count)

        cdef Py_ssize_t output_node = net.output_layer.first_unit + output
        net.simd.apply_elementwise(
            MULTIPLY, workspace.deltas + output_node, tangents + output_node,
            curvatures + output_node, 1)
        for index in range(net.layer_count - 1, -1, -1):
            layer = net.layers + index
            first_node = layer.first_input
            compute_layer_vjp(
                net, layer, sample_count, workspace.deltas + layer.first_unit,
                output if layer == net.output_layer else DENSE, 0, layer.input_count,
                workspace.deltas + first_node,
                workspace.derivatives + first_node if index > 0 else NULL)
            if index > 0:
                net.simd.apply_elementwise(
                    ADD_PRODUCT, workspace.deltas + first_node, tangents + first_node,
                    curvatures + first_node, layer.input_count)


cdef class FiniteDifferencePass(HessianPass):
    """This pass computes central differences of the Jacobian along each input."""

    cdef const double[::1] steps

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Workspace* workspace = &chunk.workspace
        cdef Py_ssize_t input_count = net.input_count
        cdef TileRow* original_input = chunk.extra
        cdef TileRow* step = original_input + 1
        cdef TileRow* differences
        cdef Py_ssize_t input_index, output, nonzero_output, side
        cdef bint is_lower_side
        propagate_forward(net, workspace, net.layer_count, False)
        self.summarize_inputs_and_outputs(chunk, 0)
        for input_index in range(input_count):
            original_input[0] = workspace.values[input_index]
            fill_tile_row(net, step, self.steps[input_index])
            for side in range(2):
                is_lower_side = side == 1
                net.simd.apply_elementwise(
                    SUBTRACT if is_lower_side else ADD, workspace.values + input_index,
                    original_input, step, 1)
                propagate_forward(net, workspace, net.layer_count, True)
                for output in range(net.output_count):
                    differences = step + 1 + output * input_count
                    nonzero_output = seed_output_deltas(net, workspace, output)
                    propagate_backward(net, workspace, nonzero_output, 0)
                    compute_input_derivatives(
                        net, workspace, nonzero_output, 0, 0, input_count,
                        workspace.deltas if is_lower_side else differences)
                    if is_lower_side:
                        net.simd.apply_elementwise(
                            SUBTRACT, differences, differences, workspace.deltas, input_count)
                        self.summarize_hessian_row(chunk, differences, output, input_index)
            workspace.values[input_index] = original_input[0]


def summarize_hessian(PackedLayers layers, matrix, int thread_count, steps):
    """Return the value summaries of the inputs and outputs, and the summaries of the Hessians.

    The second result has shape (output_count, input_count, input_count, 4). If `steps` is None, the
    Hessians are exact, and the output activation must not be softmax. Otherwise they are central
    differences of the Jacobian, which the caller must divide by twice each input's step.
    """
    cdef HessianPass data_pass
    if steps is None:
        data_pass = ExactHessianPass.__new__(ExactHessianPass)
    else:
        data_pass = FiniteDifferencePass.__new__(FiniteDifferencePass)
    data_pass.bind_inputs(layers, matrix)
    cdef Py_ssize_t input_count = data_pass.net.input_count
    cdef Py_ssize_t output_count = data_pass.net.output_count
    cdef Py_ssize_t value_count = input_count + output_count
    if steps is None:
        data_pass.needs_second_derivatives = True
        data_pass.extra_size = 2 * data_pass.net.node_count
    else:
        (<FiniteDifferencePass>data_pass).steps = steps
        data_pass.extra_size = 2 + output_count * input_count
    data_pass.needs_derivatives = True
    data_pass.value_summary_count = value_count
    data_pass.summary_count = value_count + output_count * input_count * input_count
    data_pass.multiply_adds_per_row *= 1 + 2 * input_count * output_count
    summaries, _ = data_pass.compute_totals(thread_count)
    hessian_shape = (output_count, input_count, input_count, <int>STATISTIC_COUNT)
    return summaries[:value_count], summaries[value_count:].reshape(hessian_shape)
