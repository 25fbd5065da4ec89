"""This module computes statistics of the per-sample Jacobians without storing them."""

import numpy as np

from cython cimport floating
from libc.math cimport fabs, pow
from libc.string cimport memcpy

from mlprune._kernels.directions cimport DirectionProgram
from mlprune._kernels.layers cimport Layer, Net, PackedLayers, Workspace
from mlprune._kernels.passes cimport Chunk, DataPass
from mlprune._kernels.propagation cimport (
    DENSE, compute_input_derivatives, compute_layer_jvp, fill_tile_row, propagate_backward,
    propagate_backward_from, propagate_forward, seed_output_deltas,
)
from mlprune._kernels.tile cimport (
    EPILOGUE_STORE, IDENTITY, INIT_ZERO, LOOKUP_VECTORS, MULTIPLY, RELU, SOFTMAX, TILE_ROW_BYTES,
    UNITS_PER_CODE, MatrixProduct, TileRow,
)

cdef enum:
    BLOCK_SIZE = 48  # derivatives that are computed and consumed together, within the L1 cache
    # Estimated times, in multiply-adds.
    OUTER_PRODUCT_TIME = 4  # for each element of a product of depth one
    SUMMARY_TIME = 8  # for each Jacobian entry
    POWER_TIME = 16  # for each power of a Jacobian entry

cdef double MAX_FORWARD_MODE_RATIO = 0.9  # to the estimated time of reverse mode


cdef class JacobianPass(DataPass):
    """This pass calls `accumulate_entries` on the Jacobian of the outputs.

    The derivatives are with respect to the inputs of a layer, or along `directions`.
    """

    cdef Py_ssize_t layer_index
    cdef Py_ssize_t node_count  # the inputs of that layer
    cdef Py_ssize_t entries_per_output
    cdef DirectionProgram directions
    cdef bint use_forward_mode  # the entries are then [node][output] instead of [output][node]
    cdef bint use_lookup_tables  # replaces products where ReLU units feed linear outputs

    cdef void configure_jacobian(
        self, PackedLayers layers, matrix, Py_ssize_t layer_index, DirectionProgram directions
    ) except *:
        self.bind_inputs(layers, matrix)
        cdef const Net* net = self.net
        cdef const Layer* layer = net.layers + layer_index
        cdef const Layer* output_layer = net.output_layer
        self.layer_index = layer_index
        self.node_count = layer.input_count
        self.needs_derivatives = True
        self.extra_size = BLOCK_SIZE

        cdef double weight_count = 0
        cdef Py_ssize_t index
        for index in range(layer_index, net.layer_count):
            weight_count += net.layers[index].input_count * net.layers[index].unit_count
        # In each mode, the first product has depth one.
        cdef double reverse_time = net.output_count * (
            weight_count - output_layer.input_count * (net.output_count - OUTER_PRODUCT_TIME))
        cdef double forward_time = self.node_count * (
            weight_count - layer.unit_count * (self.node_count - OUTER_PRODUCT_TIME))
        self.use_forward_mode = (
            directions is None
            and output_layer.kind != SOFTMAX
            and forward_time < MAX_FORWARD_MODE_RATIO * reverse_time)
        self.use_lookup_tables = (
            not self.use_forward_mode
            and layer_index < net.layer_count - 1
            and output_layer.kind == IDENTITY
            and (output_layer - 1).kind == RELU)
        if self.use_lookup_tables:
            self.extra_size += 2 * LOOKUP_VECTORS * net.simd.lane_count
            self.extra_size += output_layer.input_count // UNITS_PER_CODE

        self.directions = directions
        self.entries_per_output = self.node_count
        if directions is not None:
            self.entries_per_output = directions.direction_count
            self.extra_size += directions.get_scratch_size()
        cdef double jacobian_time = forward_time if self.use_forward_mode else reverse_time
        self.multiply_adds_per_row += (
            jacobian_time + SUMMARY_TIME * self.entries_per_output * net.output_count)

    cdef void process_derivatives(
        self, Chunk* chunk, const TileRow* derivatives, Py_ssize_t node_count, Py_ssize_t output,
        Py_ssize_t first_node,
    ) noexcept nogil:
        """Process one output's derivatives with respect to a range of nodes.

        With `directions`, the ranges are buffered, and projected after the last one.
        """
        if self.directions is None:
            self.accumulate_entries(
                chunk, derivatives, node_count, output * self.node_count + first_node)
            return
        cdef TileRow* slots = chunk.extra + self.extra_size - self.directions.get_scratch_size()
        cdef TileRow* projections
        memcpy(slots + first_node, derivatives, node_count * sizeof(TileRow))
        if first_node + node_count == self.node_count:
            projections = self.directions.project_derivatives(
                self.net, &chunk.workspace, chunk.first_row, output, slots)
            self.accumulate_entries(
                chunk, projections, self.entries_per_output, output * self.entries_per_output)

    cdef void accumulate_entries(
        self, Chunk* chunk, const TileRow* entries, Py_ssize_t entry_count, Py_ssize_t first_entry
    ) noexcept nogil:
        """Add a range of Jacobian entries to the chunk's results. A subclass defines this."""

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        propagate_forward(self.net, &chunk.workspace, self.net.layer_count, True)
        if self.value_summary_count:
            self.summarize_inputs_and_outputs(chunk, self.layer_index)
        if self.use_forward_mode:
            self.run_forward_mode(chunk)
        elif self.use_lookup_tables:
            self.run_lookup_mode(chunk)
        else:
            self.run_reverse_mode(chunk)

    cdef void run_reverse_mode(self, Chunk* chunk) noexcept nogil:
        cdef Py_ssize_t output, nonzero_output
        for output in range(self.net.output_count):
            nonzero_output = seed_output_deltas(self.net, &chunk.workspace, output)
            propagate_backward(self.net, &chunk.workspace, nonzero_output, self.layer_index)
            self.process_deltas(chunk, output, nonzero_output)

    cdef void process_deltas(
        self, Chunk* chunk, Py_ssize_t output, Py_ssize_t nonzero_output
    ) noexcept nogil:
        """Compute and process one output's derivatives in blocks, from the layer's deltas."""
        cdef Py_ssize_t first_node = 0
        cdef Py_ssize_t block_size
        while first_node < self.node_count:
            block_size = min(<Py_ssize_t>BLOCK_SIZE, self.node_count - first_node)
            compute_input_derivatives(
                self.net, &chunk.workspace, nonzero_output, self.layer_index, first_node,
                block_size, chunk.extra)
            self.process_derivatives(chunk, chunk.extra, block_size, output, first_node)
            first_node += block_size

    cdef void run_lookup_mode(self, Chunk* chunk) noexcept nogil:
        """Run reverse mode with lookup tables for the last hidden layer.

        The derivative with respect to an input of that layer is a sum over its active ReLU units.
        """
        cdef const Net* net = self.net
        cdef const Layer* relu_layer = net.output_layer - 1
        cdef Workspace* workspace = &chunk.workspace
        cdef Py_ssize_t block_size = LOOKUP_VECTORS * net.simd.lane_count
        cdef TileRow* codes = chunk.extra + max(<Py_ssize_t>BLOCK_SIZE, 2 * block_size)
        cdef bint ends_at_relu_layer = self.layer_index == net.layer_count - 2
        cdef MatrixProduct product = MatrixProduct(
            a=NULL, a_row_stride=0, a_depth_stride=1,
            b=NULL, b_stride=relu_layer.stride,
            c=chunk.extra + block_size, c_stride=block_size, auxiliary=NULL,
            row_count=workspace.sample_count, depth=relu_layer.unit_count, column_count=0,
            init=INIT_ZERO, epilogue=EPILOGUE_STORE)
        cdef Py_ssize_t output, first_input
        cdef TileRow* target
        net.simd.encode_active_units(
            codes, workspace.derivatives + relu_layer.first_unit, relu_layer.unit_count)
        for output in range(net.output_count):
            product.a = net.output_layer.weights + output * net.output_layer.stride * net.itemsize
            first_input = 0
            while first_input < relu_layer.input_count:
                product.b = relu_layer.weights + first_input * net.itemsize
                product.column_count = min(block_size, relu_layer.input_count - first_input)
                net.simd.multiply_by_lookup(&product, codes)
                if ends_at_relu_layer:
                    target = chunk.extra
                else:
                    target = workspace.deltas + relu_layer.first_input + first_input
                net.simd.transpose_matrix(
                    target, net.tile_samples, product.c, block_size, workspace.sample_count,
                    product.column_count, NULL)
                if ends_at_relu_layer:
                    self.process_derivatives(
                        chunk, target, product.column_count, output, first_input)
                else:
                    net.simd.apply_elementwise(
                        MULTIPLY, target, target,
                        workspace.derivatives + relu_layer.first_input + first_input,
                        product.column_count)
                first_input += block_size
            if not ends_at_relu_layer:
                propagate_backward_from(
                    net, workspace, net.layer_count - 3, DENSE, self.layer_index)
                self.process_deltas(chunk, output, DENSE)

    cdef void run_forward_mode(self, Chunk* chunk) noexcept nogil:
        cdef const Net* net = self.net
        cdef Workspace* workspace = &chunk.workspace
        cdef const Layer* layer
        cdef Py_ssize_t node, index
        cdef bint is_first_layer
        # The deltas hold the tangents, and chunk.extra holds the initial tangent of 1.
        fill_tile_row(net, chunk.extra, 1)
        for node in range(self.node_count):
            for index in range(self.layer_index, net.layer_count):
                layer = net.layers + index
                is_first_layer = index == self.layer_index
                compute_layer_jvp(
                    net, layer, workspace.sample_count,
                    chunk.extra if is_first_layer else workspace.deltas + layer.first_input,
                    node if is_first_layer else DENSE,
                    workspace.deltas + layer.first_unit, workspace.derivatives + layer.first_unit)
            self.accumulate_entries(
                chunk, workspace.deltas + net.output_layer.first_unit, net.output_count,
                node * net.output_count)

    cdef reshape_by_output(self, results):
        """Reshape `results`, with one row per entry, to (output_count, entries_per_output, -1)."""
        if self.use_forward_mode:
            results = results.reshape(self.node_count, self.net.output_count, results.shape[1])
            return results.swapaxes(0, 1)
        return results.reshape(self.net.output_count, self.entries_per_output, results.shape[1])


cdef class JacobianSummaryPass(JacobianPass):
    cdef void accumulate_entries(
        self, Chunk* chunk, const TileRow* entries, Py_ssize_t entry_count, Py_ssize_t first_entry
    ) noexcept nogil:
        self.update_summaries(chunk, entries, entry_count, self.value_summary_count + first_entry)


def summarize_jacobian(
    PackedLayers layers, matrix, int thread_count, Py_ssize_t layer_index, directions=None
):
    """Return summaries of the node values and of the Jacobian with respect to a layer's inputs.

    The first result has the value summaries of those inputs and then of the outputs. The second has
    the magnitude summaries of the derivatives, with shape (output_count, entries_per_output, 4).
    """
    cdef JacobianSummaryPass data_pass = JacobianSummaryPass.__new__(JacobianSummaryPass)
    data_pass.configure_jacobian(layers, matrix, layer_index, directions)
    cdef Py_ssize_t output_count = data_pass.net.output_count
    cdef Py_ssize_t value_count = data_pass.node_count + output_count
    data_pass.value_summary_count = value_count
    data_pass.summary_count = value_count + data_pass.entries_per_output * output_count
    summaries, _ = data_pass.compute_totals(thread_count)
    return summaries[:value_count], data_pass.reshape_by_output(summaries[value_count:])


cdef class JacobianPowerPass(JacobianPass):
    cdef const double[::1] exponents
    cdef const double[::1] factors

    cdef void accumulate_entries(
        self, Chunk* chunk, const TileRow* entries, Py_ssize_t entry_count, Py_ssize_t first_entry
    ) noexcept nogil:
        cdef Py_ssize_t exponent_count = self.exponents.shape[0]
        cdef Py_ssize_t sample_count = chunk.workspace.sample_count
        cdef Py_ssize_t entry
        cdef double* sums
        for entry in range(first_entry, first_entry + entry_count):
            sums = chunk.sums + entry * exponent_count
            if self.net.itemsize == 4:
                add_powers(
                    <const float*>entries, sample_count, self.factors[entry], &self.exponents[0],
                    exponent_count, sums)
            else:
                add_powers(
                    <const double*>entries, sample_count, self.factors[entry], &self.exponents[0],
                    exponent_count, sums)
            entries += 1


cdef void add_powers(
    const floating* values, Py_ssize_t sample_count, double factor, const double* exponents,
    Py_ssize_t exponent_count, double* sums,
) noexcept nogil:
    """Add the sum over samples of (|value| * factor) ** exponents[k] to each sums[k]."""
    cdef double powers[TILE_ROW_BYTES]
    cdef double lane_sums[4]
    cdef Py_ssize_t padded_count = (sample_count + 3) // 4 * 4
    cdef Py_ssize_t k, sample, block, lane
    for sample in range(sample_count, padded_count):
        powers[sample] = 0
    for k in range(exponent_count):
        if k > 0 and exponents[k] == 2 * exponents[k - 1]:
            for sample in range(sample_count):
                powers[sample] *= powers[sample]
        elif exponents[k] == 1:
            for sample in range(sample_count):
                powers[sample] = fabs(values[sample]) * factor
        else:
            for sample in range(sample_count):
                powers[sample] = pow(fabs(values[sample]) * factor, exponents[k])
        lane_sums[:] = [0, 0, 0, 0]
        for block in range(padded_count // 4):
            for lane in range(4):
                lane_sums[lane] += powers[4 * block + lane]
        sums[k] += (lane_sums[0] + lane_sums[1]) + (lane_sums[2] + lane_sums[3])


def sum_jacobian_powers(
    PackedLayers layers, matrix, int thread_count, Py_ssize_t layer_index, factors, exponents,
    directions=None,
):
    """Return the sums over rows of (|derivative| * factor) ** exponent.

    The result has shape (output_count, entries_per_output, len(exponents)).
    """
    cdef JacobianPowerPass data_pass = JacobianPowerPass.__new__(JacobianPowerPass)
    data_pass.configure_jacobian(layers, matrix, layer_index, directions)
    factors = np.broadcast_to(factors, (data_pass.net.output_count, data_pass.entries_per_output))
    data_pass.factors = np.ravel(factors.T if data_pass.use_forward_mode else factors)
    data_pass.exponents = exponents
    data_pass.sum_count = factors.size * len(exponents)
    data_pass.multiply_adds_per_row += POWER_TIME * data_pass.sum_count
    _, sums = data_pass.compute_totals(thread_count)
    return data_pass.reshape_by_output(sums.reshape(-1, len(exponents)))
