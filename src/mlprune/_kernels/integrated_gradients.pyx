"""This module computes integrated gradients (Sundararajan, Taly and Yan, 2017).

The derivatives are summed along the straight path from each background row to each row. In each
step, a unit's derivative is replaced by its secant slope, so the attributions sum to the change of
the output for any number of steps. The first layer's pre-activations are linear along the path, so
its weights are multiplied only once for each path.
"""

import numpy as np

from cython cimport floating
from libc.string cimport memcpy, memset

from mlprune._kernels.layers cimport Layer, Net, PackedLayers, Workspace, get_data_pointer
from mlprune._kernels.passes cimport Chunk
from mlprune._kernels.per_row cimport PerRowPass
from mlprune._kernels.propagation cimport (
    DENSE, compute_layer_vjp, compute_preactivations, propagate_backward, seed_output_deltas,
)
from mlprune._kernels.tile cimport ADD, ADD_PRODUCT, SOFTMAX, TILE_ROW_BYTES, TileRow


# The buffers in Chunk.extra, in memory order.
cdef struct PathBuffers:
    TileRow* end_preactivations  # of the first layer, at the rows to explain
    TileRow* preactivation_steps  # the first layer's change in one step
    TileRow* preactivations  # of all layers, at the current point
    TileRow* previous_preactivations
    TileRow* previous_values
    TileRow* delta_sums  # the first layer's deltas for each output, summed over the steps
    TileRow* input_steps  # the inputs' change in one step, divided by the background's row count
    TileRow* attributions


cdef class IntegratedGradientsPass(PerRowPass):
    cdef char* background  # each row's scaled inputs, then its first layer's pre-activations
    cdef Py_ssize_t background_count
    cdef Py_ssize_t step_count
    # The integrated segment, in fractions of the path.
    cdef double segment_start
    cdef double segment_length

    cdef Py_ssize_t assign_buffers(self, PathBuffers* buffers, TileRow* extra) noexcept nogil:
        """Partition `extra` into `buffers`, unless that is null, and return their total size."""
        cdef const Net* net = self.net
        cdef Py_ssize_t first_width = net.layers[0].unit_count
        cdef Py_ssize_t unit_count = net.node_count - net.input_count
        cdef Py_ssize_t input_step_offset = (
            2 * first_width + 3 * unit_count + net.output_count * first_width)
        if buffers:
            buffers.end_preactivations = extra
            buffers.preactivation_steps = extra + first_width
            buffers.preactivations = extra + 2 * first_width
            buffers.previous_preactivations = buffers.preactivations + unit_count
            buffers.previous_values = buffers.preactivations + 2 * unit_count
            buffers.delta_sums = buffers.preactivations + 3 * unit_count
            buffers.input_steps = extra + input_step_offset
            buffers.attributions = buffers.input_steps + net.input_count
        return input_step_offset + net.input_count + self.result_width

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Workspace* workspace = &chunk.workspace
        cdef Py_ssize_t input_count = net.input_count
        cdef Py_ssize_t first_width = net.layers[0].unit_count
        cdef Py_ssize_t row, output
        cdef const char* baseline_inputs
        cdef const char* baseline_preactivations
        cdef PathBuffers buffers
        self.assign_buffers(&buffers, chunk.extra)
        compute_preactivations(net, net.layers, workspace)
        memcpy(
            buffers.end_preactivations, workspace.values + input_count,
            first_width * sizeof(TileRow))
        memset(buffers.attributions, 0, self.result_width * sizeof(TileRow))
        for row in range(self.background_count):
            baseline_inputs = self.background + row * (input_count + first_width) * net.itemsize
            self.prepare_path(
                buffers.input_steps, NULL, workspace.values, baseline_inputs, input_count,
                self.background_count)
            baseline_preactivations = baseline_inputs + input_count * net.itemsize
            self.prepare_path(
                buffers.preactivation_steps, buffers.preactivations, buffers.end_preactivations,
                baseline_preactivations, first_width, 1)
            self.integrate_deltas(&buffers, workspace)
            for output in range(net.output_count):
                compute_layer_vjp(
                    net, net.layers, workspace.sample_count,
                    buffers.delta_sums + output * first_width,
                    output if net.layer_count == 1 else DENSE, 0, input_count, workspace.deltas,
                    NULL)
                net.simd.apply_elementwise(
                    ADD_PRODUCT, buffers.attributions + output * input_count, workspace.deltas,
                    buffers.input_steps, input_count)
        self.store_columns(chunk, buffers.attributions, self.result_width, 0)

    cdef void prepare_path(
        self, TileRow* steps, TileRow* starts, const TileRow* ends, const char* baseline,
        Py_ssize_t node_count, double step_divisor,
    ) noexcept nogil:
        """Call `interpolate_path` in the layers' dtype, with steps divided by `step_divisor`."""
        cdef double step_fraction = self.segment_length / self.step_count / step_divisor
        if self.net.itemsize == 4:
            interpolate_path(
                <float*>steps, <float*>starts, <const float*>ends, <const float*>baseline,
                node_count, <float>step_fraction, <float>self.segment_start)
        else:
            interpolate_path(
                <double*>steps, <double*>starts, <const double*>ends, <const double*>baseline,
                node_count, step_fraction, self.segment_start)

    cdef void integrate_deltas(self, PathBuffers* buffers, Workspace* workspace) noexcept nogil:
        """Compute `buffers.delta_sums`, starting at the first layer's `buffers.preactivations`."""
        cdef const Net* net = self.net
        cdef Py_ssize_t first_unit = net.input_count
        cdef Py_ssize_t unit_count = net.node_count - first_unit
        cdef Py_ssize_t first_width = net.layers[0].unit_count
        cdef Py_ssize_t _step, output, nonzero_output
        cdef TileRow* delta_sums
        memset(buffers.delta_sums, 0, net.output_count * first_width * sizeof(TileRow))
        self.evaluate_point(buffers, workspace)
        memcpy(
            buffers.previous_preactivations, buffers.preactivations, unit_count * sizeof(TileRow))
        memcpy(buffers.previous_values, workspace.values + first_unit, unit_count * sizeof(TileRow))
        for _step in range(self.step_count):
            net.simd.apply_elementwise(
                ADD, buffers.preactivations, buffers.preactivations, buffers.preactivation_steps,
                first_width)
            self.evaluate_point(buffers, workspace)
            net.simd.compute_secants(
                workspace.derivatives + first_unit, buffers.preactivations,
                workspace.values + first_unit, buffers.previous_preactivations,
                buffers.previous_values, unit_count)
            for output in range(net.output_count):
                nonzero_output = seed_output_deltas(net, workspace, output)
                propagate_backward(net, workspace, nonzero_output, 0)
                delta_sums = buffers.delta_sums + output * first_width
                net.simd.apply_elementwise(
                    ADD, delta_sums, delta_sums, workspace.deltas + first_unit, first_width)

    cdef void evaluate_point(self, PathBuffers* buffers, Workspace* workspace) noexcept nogil:
        """Run the forward pass from the first layer's pre-activations, and store the later ones."""
        cdef const Net* net = self.net
        cdef const Layer* layer
        cdef Py_ssize_t index
        cdef TileRow* values
        for index in range(net.layer_count):
            layer = net.layers + index
            values = workspace.values + layer.first_unit
            if index > 0:
                compute_preactivations(net, layer, workspace)
                memcpy(
                    buffers.preactivations + layer.first_unit - net.input_count, values,
                    layer.unit_count * sizeof(TileRow))
            else:
                memcpy(values, buffers.preactivations, layer.unit_count * sizeof(TileRow))
            net.simd.apply_activation(
                layer.kind, layer.parameter, values, workspace.derivatives + layer.first_unit, NULL,
                layer.unit_count, workspace.sample_count)


cdef void interpolate_path(
    floating* steps, floating* starts, const floating* ends, const floating* baseline,
    Py_ssize_t node_count, floating step_fraction, floating start_fraction,
) noexcept nogil:
    """Compute the step from `baseline` towards `ends` and, unless `starts` is null, the start."""
    cdef Py_ssize_t stride = TILE_ROW_BYTES // sizeof(floating)
    cdef Py_ssize_t node, i
    cdef floating origin
    for node in range(node_count):
        origin = baseline[node]
        for i in range(node * stride, node * stride + stride):
            steps[i] = (ends[i] - origin) * step_fraction
        if starts:
            for i in range(node * stride, node * stride + stride):
                starts[i] = origin + (ends[i] - origin) * start_fraction


def compute_integrated_gradients(
    PackedLayers layers, matrix, int thread_count, background, Py_ssize_t step_count,
    double start=0, double stop=1,
):
    """Return the attributions, with shape (row_count, output_count, input_count).

    They exclude the output scaling, and are averaged over `background`. Each of its rows holds
    scaled inputs followed by the first layer's pre-activations. `start` and `stop` select a segment
    of each path, as fractions of its length.
    """
    cdef IntegratedGradientsPass data_pass = (
        IntegratedGradientsPass.__new__(IntegratedGradientsPass))
    data_pass.bind_inputs(layers, matrix)
    cdef const Net* net = data_pass.net
    cdef Py_ssize_t background_width = net.input_count + net.layers[0].unit_count
    background = np.ascontiguousarray(background, layers.dtype)
    if background.shape[1:] != (background_width,):
        raise ValueError(
            f"background must have {background_width} columns, but has shape {background.shape}."
        )
    if net.output_layer.kind == SOFTMAX:
        raise ValueError("The output activation of layers must not be softmax.")
    data_pass.background = get_data_pointer(background)
    data_pass.background_count = len(background)
    data_pass.step_count = step_count
    data_pass.segment_start = start
    data_pass.segment_length = stop - start
    data_pass.needs_derivatives = True
    data_pass.result_width = net.output_count * net.input_count
    data_pass.extra_size = data_pass.assign_buffers(NULL, NULL)

    cdef double first_layer_multiply_adds = net.input_count * net.layers[0].unit_count
    cdef double step_multiply_adds = data_pass.multiply_adds_per_row - first_layer_multiply_adds
    cdef double path_multiply_adds = first_layer_multiply_adds + step_count * step_multiply_adds
    data_pass.multiply_adds_per_row = (
        data_pass.background_count * (1 + net.output_count) * path_multiply_adds)
    shape = (data_pass.inputs.row_count, net.output_count, net.input_count)
    return data_pass.compute_result(shape, layers.dtype, thread_count)
