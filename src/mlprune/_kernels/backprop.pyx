"""This module trains a network by backpropagation, with many mini-batches in each call.

The forward and backward passes are parallel over samples, and the weight gradient over units. The
summation order of each weight's gradient depends only on the sizes, so training is bit-identical
for any number of threads.
"""

import numpy as np

from cython cimport floating
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from mlprune._kernels.gather cimport validate_indices
from mlprune._kernels.layers cimport (
    Layer, MatrixView, Net, PackedLayers, Workspace, allocate_aligned_zeros, as_matrix_view,
    get_data_pointer,
)
from mlprune._kernels.losses cimport Loss, LossFunction, compute_losses
from mlprune._kernels.muon cimport MuonOptimizer
from mlprune._kernels.piecewise cimport (
    accumulate_increments, add_knot_gradient, convert_to_increment_gradient, interpolate_tile,
)
from mlprune._kernels.propagation cimport (
    DENSE, MULTIPLY_ADDS_PER_NODE, WORKSPACE_SCRATCH_SIZE, compute_layer_vjp, fill_tile_row,
    propagate_backward,
)
from mlprune._kernels.runtime cimport check_interrupt, hash_bits
from mlprune._kernels.thread_team cimport ThreadTeam
from mlprune._kernels.tile cimport (
    CACHE_LINE_BYTES, EPILOGUE_STORE, INIT_FROM_C, INIT_ZERO, PREFETCH_READ, PREFETCH_TO_L2,
    TILE_ROW_BYTES, MatrixProduct, PrefetchRange, TileRow, UpdateStep, prefetch,
)
from mlprune._kernels.updates cimport (
    ADAM, MOMENTUM, MUON, NO_UPDATE, GroupLasso, ParameterBounds, UpdateRule,
    apply_bias_correction, apply_momentum_step,
)

cdef enum:
    MICROBATCH_TILES = 16  # a larger batch accumulates its gradient over several micro-batches
    UNITS_PER_BLOCK = 12
    MAX_NARROW_UNITS = 8  # the gradient of so few units does not amortize transposing their inputs
    TILE_LOSS_STRIDE = 16  # in doubles, against false sharing
    MAX_PREFETCH_LINES = 8  # for each row
    MAX_INLINE_COPY_BYTES = 128
    UPDATE_OVERHEAD_ROWS = 8  # a weight update takes as long as this many rows
    MULTIPLY_ADDS_PER_THREAD = 80000  # with less work in a micro-batch, a thread is a net loss
    MULTIPLY_ADDS_PER_SHUFFLED_ROW = 128  # the equivalent time
    MULTIPLY_ADDS_PER_PARALLEL_REGION = 1 << 25
    MULTIPLY_ADDS_PER_INTERRUPT_CHECK = 1 << 30
    MAX_INTERRUPT_DELAY = 4  # in intervals between checks, for a batch to finish


cdef class BackpropTrainer:
    """This class trains `layers` in place on a subset of arrays that have the layers' dtype.

    The objective is the batch's mean weighted loss plus `l2` / 2 times the sum of squared weights.
    `thread_limit` is an array whose one element is the number of threads to use. Another thread
    may change it at any time. Adam and Muon also train the values of the inputs' knots, by Adam.
    """

    cdef readonly PackedLayers layers
    cdef readonly object gradient
    cdef public double l2
    cdef public double decay
    cdef public double beta1
    cdef public double beta2
    cdef public double epsilon
    cdef public double momentum
    cdef public double knot_rate_factor  # multiplies the learning rate of the knots' increments
    cdef public double knot_decay
    cdef public Py_ssize_t orthogonalization_step_count
    cdef public bint shuffle
    cdef public bint nesterov

    cdef const Net* net
    cdef const LossFunction* loss
    # These keep alive the arrays behind the pointers and views below.
    cdef tuple buffers
    cdef tuple row_buffers
    cdef MatrixView inputs
    cdef const Py_ssize_t* input_indices  # the columns of `inputs` to read; null for all
    cdef MatrixView targets
    cdef MatrixView sample_weights
    cdef readonly ThreadTeam thread_team
    cdef readonly Py_ssize_t max_tile_count  # in a micro-batch
    cdef const int[::1] thread_limit
    cdef double multiply_adds_per_row
    cdef Py_ssize_t batch_size
    cdef Py_ssize_t next_row  # an index into `row_order`
    cdef Py_ssize_t step_count
    cdef uint64_t random_state
    cdef Py_ssize_t[::1] row_order
    cdef Py_ssize_t[::1] layer_offsets  # the cumulative sums of the layers' strides
    cdef double[:, ::1] tile_losses
    cdef TileRow* scratch
    cdef Py_ssize_t scratch_size  # for each tile, in tile rows
    cdef char* penalty_mask
    cdef char* tile_gradients  # null unless each tile computes a separate gradient
    cdef TileRow ones
    cdef Py_ssize_t parameter_count  # including the padding
    # The offsets from a weight to its gradient and to the optimizer's state.
    cdef Py_ssize_t gradient_offset_bytes
    cdef Py_ssize_t first_moment_offset_bytes
    cdef Py_ssize_t second_moment_offset_bytes

    cdef GroupLasso group_lasso
    cdef ParameterBounds bounds
    cdef MuonOptimizer muon
    cdef char* knot_increments  # has the layout of the knots' values
    cdef char* knot_penalty_mask

    # The state of the current call.
    cdef const double[::1] learning_rates
    cdef Py_ssize_t completed_batch_count
    cdef UpdateRule update_rule
    cdef double total_loss

    # The state of the current micro-batch.
    cdef Py_ssize_t microbatch_start
    cdef Py_ssize_t microbatch_size
    cdef Py_ssize_t tile_count
    cdef bint is_first_microbatch
    cdef UpdateRule microbatch_update_rule  # NO_UPDATE except at the end of a batch
    cdef UpdateStep step
    cdef UpdateStep knot_step

    def __init__(
        self, PackedLayers layers, rows, Loss loss not None, Py_ssize_t batch_size, uint64_t seed,
        const int[::1] thread_limit,
    ):
        cdef const Net* net = &layers.net
        cdef Py_ssize_t index
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")

        self.layers = layers
        self.net = net
        self.loss = loss.bind(net)
        self.set_rows(rows)
        self.batch_size = min(batch_size, self.row_order.shape[0])
        self.random_state = seed
        self.shuffle = True
        self.beta1 = 0.9
        self.beta2 = 0.999
        self.epsilon = 1e-8
        self.knot_rate_factor = 1
        strides = [net.layers[index].stride for index in range(net.layer_count)]
        self.layer_offsets = np.cumsum([0] + strides, dtype=np.intp)
        cdef Py_ssize_t total_stride = self.layer_offsets[net.layer_count]

        cdef Py_ssize_t tile_count = min(
            <Py_ssize_t>MICROBATCH_TILES,
            (self.batch_size + net.tile_samples - 1) // net.tile_samples)
        cdef Py_ssize_t max_microbatch_size = min(self.batch_size, tile_count * net.tile_samples)
        # A float64 multiply-add counts as two in float32.
        self.multiply_adds_per_row = (
            (net.weight_count + MULTIPLY_ADDS_PER_NODE * net.node_count) * net.itemsize // 4)
        cdef double microbatch_multiply_adds = max_microbatch_size * self.multiply_adds_per_row
        self.thread_team = ThreadTeam(
            max(1, int(microbatch_multiply_adds / MULTIPLY_ADDS_PER_THREAD)))
        self.thread_limit = thread_limit
        self.max_tile_count = tile_count
        self.tile_losses = np.zeros((tile_count, <int>TILE_LOSS_STRIDE))

        # A tile's scratch memory holds each layer's row-major inputs; the workspace; and the
        # targets, the sample weights and a staging buffer for both.
        self.scratch_size = (
            total_stride + 3 * net.node_count + WORKSPACE_SCRATCH_SIZE + 3 * net.output_count)
        scratch = allocate_aligned_zeros(
            tile_count * self.scratch_size * net.tile_samples, layers.dtype)
        penalty_mask = allocate_aligned_zeros(total_stride, layers.dtype)
        self.scratch = <TileRow*>get_data_pointer(scratch)
        self.penalty_mask = get_data_pointer(penalty_mask)
        tile_scratch = scratch.reshape(tile_count, self.scratch_size * net.tile_samples)
        cdef Py_ssize_t start, stop, input_count, first_bias_input
        for index in range(net.layer_count):
            start = self.layer_offsets[index]
            stop = self.layer_offsets[index + 1]
            input_count = net.layers[index].input_count
            penalty_mask[start:start + input_count] = 1
            # The bias multiplies a constant input of 1.
            first_bias_input = start * net.tile_samples + input_count
            tile_scratch[:, first_bias_input:stop * net.tile_samples:stop - start] = 1
        fill_tile_row(net, &self.ones, 1)

        self.parameter_count = len(layers.parameters)
        self.gradient = allocate_aligned_zeros(self.parameter_count, layers.dtype)
        first_moment = allocate_aligned_zeros(self.parameter_count, layers.dtype)
        second_moment = allocate_aligned_zeros(self.parameter_count, layers.dtype)
        self.gradient_offset_bytes = get_data_pointer(self.gradient) - net.layers[0].weights
        self.first_moment_offset_bytes = get_data_pointer(first_moment) - net.layers[0].weights
        self.second_moment_offset_bytes = get_data_pointer(second_moment) - net.layers[0].weights

        # A small network's gradient is less data to move between cores than a tile's nodes.
        tile_gradients = None
        self.tile_gradients = NULL
        if tile_count > 1 and self.parameter_count < net.node_count * net.tile_samples:
            tile_gradients = allocate_aligned_zeros(tile_count * self.parameter_count, layers.dtype)
            self.tile_gradients = get_data_pointer(tile_gradients)

        knot_increments = None
        knot_penalty_mask = None
        if net.knot_counts != NULL:
            knot_increments = np.diff(layers.knot_values, prepend=layers.knot_values[:, :1])
            knot_penalty_mask = np.ones(net.knot_stride, layers.dtype)
            self.knot_increments = get_data_pointer(knot_increments)
            self.knot_penalty_mask = get_data_pointer(knot_penalty_mask)
        self.buffers = (
            scratch, penalty_mask, first_moment, second_moment, tile_gradients, knot_increments,
            knot_penalty_mask, loss,
        )

    def set_rows(self, rows):
        """Start an epoch on `rows`, an `ArraySubset`, and keep the optimizer's state."""
        inputs = rows.arrays.inputs
        targets = rows.arrays.targets
        sample_weights = rows.arrays.weights
        dtype = self.layers.dtype
        _validate_array("inputs", inputs, (len(inputs), inputs.shape[1]), dtype)
        _validate_array("targets", targets, (len(inputs), self.net.output_count), dtype)
        if sample_weights is not None:
            _validate_array("sample_weights", sample_weights, targets.shape, dtype)
        if len(rows.row_indices) == 0:
            raise ValueError("row_indices is empty.")
        if len(rows.input_indices) != self.net.input_count:
            raise ValueError(
                f"input_indices has {len(rows.input_indices)} entries for {self.net.input_count} "
                "inputs."
            )
        row_order = np.array(rows.row_indices, np.intp)
        input_indices = np.array(rows.input_indices, np.intp)
        validate_indices("row_indices", row_order, len(inputs))
        self.input_indices = validate_indices("input_indices", input_indices, inputs.shape[1])
        if np.array_equal(input_indices, np.arange(inputs.shape[1])):
            self.input_indices = NULL
        self.row_buffers = (inputs, targets, sample_weights, input_indices)
        self.inputs = as_matrix_view(inputs)
        self.targets = as_matrix_view(targets)
        self.sample_weights.data = NULL
        if sample_weights is not None:
            self.sample_weights = as_matrix_view(sample_weights)
        self.row_order = row_order
        self.next_row = 0

    def set_group_lasso(self, feature_groups, penalties):
        """Apply the group lasso's proximal operator to the first layer after each step."""
        self.group_lasso = GroupLasso(feature_groups, penalties)

    def set_bounds(self, lower, upper):
        """Clip the weights and the knots' increments after each step.

        The bounds have the layout and the type of `layers.parameters`.
        """
        for name, bounds in (("lower", lower), ("upper", upper)):
            _validate_array(name, bounds, (self.parameter_count,), self.layers.dtype)
        self.bounds = ParameterBounds(lower, upper)

    def run_adam(self, const double[::1] learning_rates):
        """Take one Adam step for each learning rate, and return the total loss of the rows used.

        The batches continue from the previous call, across epochs.
        """
        return self.run_batches(learning_rates, ADAM)

    def run_muon(self, const double[::1] learning_rates):
        """Take steps as `run_adam` does, but by Muon in the hidden layers."""
        if self.muon is None:
            self.muon = MuonOptimizer(self.layers, self.orthogonalization_step_count)
        return self.run_batches(learning_rates, MUON)

    def run_sgd(self, const double[::1] learning_rates):
        """Take steps as `run_adam` does, but by gradient descent with momentum."""
        return self.run_batches(learning_rates, MOMENTUM)

    def compute_gradient(self):
        """Return the next batch's total loss, without `l2`, and set `gradient` to its gradient."""
        return self.run_batches(np.zeros(1), NO_UPDATE)

    cdef double run_batches(
        self, const double[::1] learning_rates, UpdateRule update_rule
    ) except? -1:
        cdef double multiply_adds
        self.learning_rates = learning_rates
        self.update_rule = update_rule
        self.completed_batch_count = 0
        self.total_loss = 0
        while self.completed_batch_count < learning_rates.shape[0]:
            multiply_adds = 0
            with nogil:
                while (
                    self.completed_batch_count < learning_rates.shape[0]
                    and multiply_adds < MULTIPLY_ADDS_PER_INTERRUPT_CHECK
                ):
                    multiply_adds += self.thread_team.run(
                        run_leader_task, <void*>self, self.thread_limit[0])
            check_interrupt()
        return self.total_loss

    cdef double run_microbatches(self) noexcept nogil:
        """Run the micro-batches of one parallel region, and return their multiply-adds."""
        cdef double multiply_adds = 0
        cdef double max_multiply_adds = MULTIPLY_ADDS_PER_PARALLEL_REGION
        while (
            self.completed_batch_count < self.learning_rates.shape[0]
            and multiply_adds < max_multiply_adds
        ):
            if self.next_row == 0 and self.shuffle:
                self.shuffle_rows()
                multiply_adds += MULTIPLY_ADDS_PER_SHUFFLED_ROW * self.row_order.shape[0]
            self.run_microbatch()
            # The three products are the forward pass, the backward pass and the gradient.
            multiply_adds += (
                3 * (self.microbatch_size + UPDATE_OVERHEAD_ROWS) * self.multiply_adds_per_row)
            # The team compares the times of regions, so each should include its batches' updates.
            max_multiply_adds = MULTIPLY_ADDS_PER_PARALLEL_REGION
            if self.next_row % self.batch_size:
                max_multiply_adds = MAX_INTERRUPT_DELAY * <double>MULTIPLY_ADDS_PER_INTERRUPT_CHECK
        return multiply_adds

    cdef void run_microbatch(self) noexcept nogil:
        cdef Py_ssize_t batch_start = self.next_row // self.batch_size * self.batch_size
        cdef Py_ssize_t batch_stop = min(batch_start + self.batch_size, self.row_order.shape[0])
        cdef double learning_rate = self.learning_rates[self.completed_batch_count]
        cdef Py_ssize_t tile, phase
        self.is_first_microbatch = self.next_row == batch_start
        if self.is_first_microbatch:
            self.prepare_step(learning_rate, batch_stop - batch_start, self.update_rule)
        self.microbatch_start = self.next_row
        self.microbatch_size = min(
            MICROBATCH_TILES * self.net.tile_samples, batch_stop - self.next_row)
        self.tile_count = (
            (self.microbatch_size + self.net.tile_samples - 1) // self.net.tile_samples)
        self.next_row += self.microbatch_size
        self.microbatch_update_rule = self.update_rule if self.next_row == batch_stop else NO_UPDATE
        self.thread_team.run_step(run_propagation_task)
        self.thread_team.run_step(run_update_task)
        for tile in range(self.tile_count):
            self.total_loss += self.tile_losses[tile, 0]
        if self.next_row < batch_stop:
            return

        if self.update_rule == MUON:
            for phase in range(self.muon.phase_count):
                self.muon.phase = phase
                self.thread_team.run_step(run_orthogonalization_task)
            self.thread_team.run_step(run_muon_update_task)
        self.next_row %= self.row_order.shape[0]
        self.completed_batch_count += 1
        cdef Py_ssize_t weight_count = self.parameter_count
        if self.net.knot_counts != NULL:
            weight_count -= self.net.input_count * self.net.knot_stride
        if self.bounds is not None and self.update_rule != NO_UPDATE:
            self.bounds.clip_values(self.net.layers[0].weights, 0, weight_count)
        if self.group_lasso is None:
            return
        cdef const Layer* first_layer = self.net.layers
        if self.net.itemsize == 4:
            self.group_lasso.shrink_weights(first_layer, <float*>first_layer.weights, learning_rate)
        else:
            self.group_lasso.shrink_weights(
                first_layer, <double*>first_layer.weights, learning_rate)

    cdef void shuffle_rows(self) noexcept nogil:
        """Permute `row_order` by the Fisher-Yates shuffle, with the SplitMix64 generator."""
        cdef Py_ssize_t i, j
        cdef double uniform
        for i in range(self.row_order.shape[0] - 1, 0, -1):
            self.random_state += 0x9E3779B97F4A7C15ULL
            # The 52 high bits give a number in [0, 1).
            uniform = <double><long long>(hash_bits(self.random_state) >> 12) * 2.0 ** -52
            j = <Py_ssize_t>(uniform * (i + 1))
            self.row_order[i], self.row_order[j] = self.row_order[j], self.row_order[i]

    cdef void prepare_step(
        self, double learning_rate, Py_ssize_t row_count, UpdateRule update_rule
    ) noexcept nogil:
        """Set `step` for a batch of `row_count` rows."""
        if update_rule != NO_UPDATE:
            self.step_count += 1
        self.step = UpdateStep(
            gradient_scale=1.0 / row_count,
            l2=self.l2,
            decay=learning_rate * self.decay,
            learning_rate=learning_rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
        )
        if update_rule == ADAM or update_rule == MUON:
            apply_bias_correction(&self.step, self.step_count)
        else:
            self.step.l2 += self.decay
        self.knot_step = self.step
        self.knot_step.learning_rate *= self.knot_rate_factor
        self.knot_step.decay = learning_rate * self.knot_decay

    cdef inline Py_ssize_t get_tile_start(self, Py_ssize_t tile) noexcept nogil:
        """Return a tile's first row in the micro-batch, whose vectors are divided evenly."""
        cdef Py_ssize_t lane_count = self.net.simd.lane_count
        cdef Py_ssize_t vector_count = (self.microbatch_size + lane_count - 1) // lane_count
        return min(self.microbatch_size, vector_count * tile // self.tile_count * lane_count)

    cdef inline TileRow* get_row_major_inputs(
        self, Py_ssize_t tile, Py_ssize_t layer_index
    ) noexcept nogil:
        """Return a tile's buffer for the inputs of a layer, as [sample][stride]."""
        return self.scratch + tile * self.scratch_size + self.layer_offsets[layer_index]

    cdef inline TileRow* get_node_values(self, Py_ssize_t tile) noexcept nogil:
        """Return a tile's node values, which its derivatives and its deltas follow."""
        return self.scratch + tile * self.scratch_size + self.layer_offsets[self.net.layer_count]

    cdef inline PrefetchRange make_shared_range(
        self, const char* start, Py_ssize_t element_count, bint for_writing
    ) noexcept nogil:
        """Return a range to prefetch from other cores' caches. On one thread it is empty."""
        if self.thread_team.member_count <= 1:
            element_count = 0
        return PrefetchRange(
            next=start, end=start + element_count * self.net.itemsize, for_writing=for_writing)

    cdef void gather_rows(
        self, const MatrixView* matrix, const Py_ssize_t* columns, Py_ssize_t start,
        Py_ssize_t sample_count, char* staging, Py_ssize_t staging_stride, TileRow* target,
    ) noexcept nogil:
        """Copy rows, from `row_order[start]` on, to `staging`, and transpose them to `target`.

        `columns` is null, or has a column for each of the network's inputs. The corresponding rows
        of the next batch are prefetched.
        """
        cdef Py_ssize_t row_bytes = matrix.column_count * matrix.itemsize
        cdef Py_ssize_t staging_stride_bytes = staging_stride * matrix.itemsize
        # The line that holds a row's last element is prefetched separately.
        cdef Py_ssize_t line_count = min(
            (row_bytes - 4 + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES,
            <Py_ssize_t>MAX_PREFETCH_LINES)
        cdef Py_ssize_t prefetch_distance = self.batch_size
        cdef Py_ssize_t prefetch_row_count = self.row_order.shape[0] - start - prefetch_distance
        cdef const Py_ssize_t* row_indices = &self.row_order[start]
        cdef const char* data = matrix.data
        cdef const char* prefetch_row
        cdef const char* source_row
        cdef char* staged_row
        cdef Py_ssize_t column_count = self.net.input_count if columns else matrix.column_count
        cdef Py_ssize_t sample, line
        for sample in range(sample_count):
            source_row = data + row_indices[sample] * row_bytes
            staged_row = staging + sample * staging_stride_bytes
            if columns == NULL:
                copy_row(staged_row, source_row, row_bytes)
            elif matrix.itemsize == 4:
                copy_columns(<float*>staged_row, <const float*>source_row, columns, column_count)
            else:
                copy_columns(<double*>staged_row, <const double*>source_row, columns, column_count)
            if sample < prefetch_row_count:
                prefetch_row = data + row_indices[sample + prefetch_distance] * row_bytes
                prefetch(prefetch_row + row_bytes - 1, PREFETCH_READ, PREFETCH_TO_L2)
                for line in range(line_count):
                    prefetch(prefetch_row + CACHE_LINE_BYTES * line, PREFETCH_READ, PREFETCH_TO_L2)
        self.net.simd.transpose_matrix(
            target, self.net.tile_samples, staging, staging_stride, sample_count, column_count,
            NULL)

    cdef void propagate_tile(self, Py_ssize_t tile, bint prefetch_weights) noexcept nogil:
        """Run the forward and backward passes of one tile, and store its total loss."""
        cdef const Net* net = self.net
        cdef Py_ssize_t tile_start = self.get_tile_start(tile)
        cdef Py_ssize_t sample_count = self.get_tile_start(tile + 1) - tile_start
        cdef Workspace workspace
        workspace.values = self.get_node_values(tile)
        workspace.derivatives = workspace.values + net.node_count
        workspace.deltas = workspace.values + 2 * net.node_count
        workspace.second_derivatives = NULL
        workspace.scratch = workspace.deltas + net.node_count
        workspace.sample_count = sample_count
        workspace.precomputed_layer_count = 0
        workspace.prefetch_range = self.make_shared_range(
            net.layers[0].weights, self.parameter_count if prefetch_weights else 0, False)
        cdef TileRow* targets = workspace.scratch + WORKSPACE_SCRATCH_SIZE
        cdef TileRow* sample_weights = (
            targets + net.output_count if self.sample_weights.data else NULL)
        cdef char* staging = <char*>(targets + 2 * net.output_count)

        cdef Py_ssize_t start = self.microbatch_start + tile_start
        self.gather_rows(
            &self.inputs, self.input_indices, start, sample_count,
            <char*>self.get_row_major_inputs(tile, 0), net.layers[0].stride, workspace.values)
        self.gather_rows(
            &self.targets, NULL, start, sample_count, staging, net.output_count, targets)
        if sample_weights:
            self.gather_rows(
                &self.sample_weights, NULL, start, sample_count, staging, net.output_count,
                sample_weights)
        # The inputs have no activation, so their derivatives' rows can hold the knot coordinates.
        interpolate_tile(net, workspace.values, workspace.derivatives, sample_count)
        compute_losses(net, &workspace, self.loss, targets, sample_weights)
        propagate_backward(net, &workspace, DENSE, 0)
        if net.knot_counts != NULL:
            compute_layer_vjp(
                net, net.layers, sample_count, workspace.deltas + net.input_count, DENSE, 0,
                net.input_count, workspace.deltas, NULL)

        cdef const Layer* layer
        cdef Py_ssize_t index
        for index in range(net.layer_count):
            layer = net.layers + index
            if layer.unit_count > MAX_NARROW_UNITS if index > 0 else net.knot_counts != NULL:
                net.simd.transpose_matrix(
                    self.get_row_major_inputs(tile, index), layer.stride,
                    workspace.values + layer.first_input, net.tile_samples, layer.input_count,
                    sample_count, NULL)

        cdef char* gradient
        if self.tile_gradients:
            gradient = self.tile_gradients + tile * self.parameter_count * net.itemsize
            workspace.prefetch_range = self.make_shared_range(gradient, self.parameter_count, True)
            for index in range(net.layer_count):
                layer = net.layers + index
                self.add_tile_gradient(
                    tile, index, 0, layer.unit_count,
                    gradient + (layer.weights - net.layers[0].weights), True,
                    &workspace.prefetch_range)

        cdef TileRow* losses = workspace.values + net.output_layer.first_unit
        if net.itemsize == 4:
            self.tile_losses[tile, 0] = sum_losses(<float*>losses, net, sample_count)
        else:
            self.tile_losses[tile, 0] = sum_losses(<double*>losses, net, sample_count)

    cdef void add_tile_gradient(
        self, Py_ssize_t tile, Py_ssize_t layer_index, Py_ssize_t first_unit, Py_ssize_t unit_count,
        char* target, bint overwrite, PrefetchRange* prefetch_range,
    ) noexcept nogil:
        """Add one tile's gradient for a range of a layer's units to `target`, or overwrite it."""
        cdef const Net* net = self.net
        cdef const Layer* layer = net.layers + layer_index
        cdef const TileRow* values = self.get_node_values(tile)
        cdef const TileRow* deltas = values + 2 * net.node_count + layer.first_unit + first_unit
        cdef Py_ssize_t sample_count = self.get_tile_start(tile + 1) - self.get_tile_start(tile)
        cdef bint use_dot_products = layer_index > 0 and layer.unit_count <= MAX_NARROW_UNITS
        # The bias is excluded from the product where it would need one more vector.
        cdef bint is_bias_separate = (
            use_dot_products or layer.input_count % net.simd.lane_count == 0)
        cdef MatrixProduct product = MatrixProduct(
            a=deltas, a_row_stride=net.tile_samples, a_depth_stride=1,
            b=self.get_row_major_inputs(tile, layer_index), b_stride=layer.stride,
            c=target, c_stride=layer.stride, auxiliary=NULL,
            row_count=unit_count, depth=sample_count,
            column_count=layer.input_count if is_bias_separate else layer.input_count + 1,
            init=INIT_ZERO if overwrite else INIT_FROM_C, epilogue=EPILOGUE_STORE)
        cdef Py_ssize_t unit
        if use_dot_products:
            for unit in range(unit_count):
                net.simd.compute_dot_products(
                    target + unit * layer.stride * net.itemsize, 1, deltas + unit,
                    values + layer.first_input, layer.input_count, sample_count, overwrite)
        else:
            net.simd.multiply_matrices(&product, prefetch_range)
        if is_bias_separate:
            net.simd.compute_dot_products(
                target + layer.input_count * net.itemsize, layer.stride, &self.ones, deltas,
                unit_count, sample_count, overwrite)

    cdef void update_member_units(self, int member, int member_count) noexcept nogil:
        """Update one member's range of each layer's units.

        The range is the same at every step, so its weights stay in that member's cache.
        """
        cdef Py_ssize_t index, unit, stop
        for index in range(self.net.layer_count):
            unit = self.net.layers[index].unit_count * member // member_count
            stop = self.net.layers[index].unit_count * (member + 1) // member_count
            while unit < stop:
                self.update_unit_block(index, unit, min(<Py_ssize_t>UNITS_PER_BLOCK, stop - unit))
                unit += UNITS_PER_BLOCK

    cdef void update_member_knots(self, int member, int member_count) noexcept nogil:
        """Accumulate some inputs' knot gradients and, at the end of a batch, update the values."""
        cdef const Net* net = self.net
        cdef Py_ssize_t row_bytes = net.knot_stride * net.itemsize
        cdef Py_ssize_t first_input = net.input_count * member // member_count
        cdef Py_ssize_t index, tile
        cdef const TileRow* nodes
        cdef char* values
        cdef char* gradient
        cdef char* increments
        for index in range(first_input, net.input_count * (member + 1) // member_count):
            if net.knot_counts[index] == 0:
                continue
            values = net.knot_values + index * row_bytes
            gradient = values + self.gradient_offset_bytes
            if self.is_first_microbatch:
                memset(gradient, 0, row_bytes)
            for tile in range(self.tile_count):
                nodes = self.get_node_values(tile) + index
                add_knot_gradient(
                    net, gradient, nodes + net.node_count, nodes + 2 * net.node_count,
                    self.get_tile_start(tile + 1) - self.get_tile_start(tile))
            if self.microbatch_update_rule != ADAM and self.microbatch_update_rule != MUON:
                continue
            increments = self.knot_increments + index * row_bytes
            convert_to_increment_gradient(net, gradient, net.knot_counts[index])
            net.simd.apply_adam_step(
                &self.knot_step, increments, gradient, values + self.first_moment_offset_bytes,
                values + self.second_moment_offset_bytes, self.knot_penalty_mask, 1,
                net.knot_stride)
            if self.bounds is not None:
                self.bounds.clip_values(
                    increments, (values - net.layers[0].weights) // net.itemsize, net.knot_stride)
            accumulate_increments(net, values, increments, net.knot_counts[index])

    cdef void apply_member_muon_update(self, int member, int member_count) noexcept nogil:
        cdef const Net* net = self.net
        cdef const Layer* layer
        cdef Py_ssize_t index, start, stop
        for index in range(self.muon.layer_count):
            layer = net.layers + index
            start = layer.unit_count * member // member_count
            stop = layer.unit_count * (member + 1) // member_count
            self.muon.apply_update(
                index, start, stop - start, self.learning_rates[self.completed_batch_count],
                self.step.decay,
                layer.weights + start * layer.stride * net.itemsize + self.gradient_offset_bytes,
                self.penalty_mask + self.layer_offsets[index] * net.itemsize)

    cdef void update_unit_block(
        self, Py_ssize_t layer_index, Py_ssize_t first_unit, Py_ssize_t unit_count
    ) noexcept nogil:
        """Accumulate a few units' gradients and, at the end of a batch, update their weights."""
        cdef const Net* net = self.net
        cdef const Layer* layer = net.layers + layer_index
        cdef char* weights = layer.weights + first_unit * layer.stride * net.itemsize
        cdef char* gradient = weights + self.gradient_offset_bytes
        cdef char* penalty_mask = self.penalty_mask + self.layer_offsets[layer_index] * net.itemsize
        cdef PrefetchRange prefetch_range = self.make_shared_range(
            weights, unit_count * layer.stride, True)
        cdef MatrixProduct product
        cdef Py_ssize_t tile
        if self.tile_gradients:
            # A product with a row of ones sums the tiles' gradients.
            product = MatrixProduct(
                a=&self.ones, a_row_stride=0, a_depth_stride=0,
                b=self.tile_gradients + (weights - net.layers[0].weights),
                b_stride=self.parameter_count,
                c=gradient, c_stride=0, auxiliary=NULL,
                row_count=1, depth=self.tile_count, column_count=unit_count * layer.stride,
                init=INIT_ZERO if self.is_first_microbatch else INIT_FROM_C,
                epilogue=EPILOGUE_STORE)
            net.simd.multiply_matrices(&product, &prefetch_range)
        else:
            for tile in range(self.tile_count):
                self.add_tile_gradient(
                    tile, layer_index, first_unit, unit_count, gradient,
                    self.is_first_microbatch and tile == 0, &prefetch_range)

        if self.microbatch_update_rule == MUON and layer != net.output_layer:
            self.muon.store_update(
                layer_index, first_unit, unit_count, &self.step, gradient,
                weights + self.first_moment_offset_bytes, penalty_mask)
        elif self.microbatch_update_rule == ADAM or self.microbatch_update_rule == MUON:
            net.simd.apply_adam_step(
                &self.step, weights, gradient, weights + self.first_moment_offset_bytes,
                weights + self.second_moment_offset_bytes, penalty_mask, unit_count, layer.stride)
        elif self.microbatch_update_rule == MOMENTUM and net.itemsize == 4:
            self.apply_momentum(<float*>weights, <float*>penalty_mask, unit_count, layer.stride)
        elif self.microbatch_update_rule == MOMENTUM:
            self.apply_momentum(<double*>weights, <double*>penalty_mask, unit_count, layer.stride)

    cdef void apply_momentum(
        self, floating* weights, floating* penalty_mask, Py_ssize_t unit_count, Py_ssize_t stride
    ) noexcept nogil:
        cdef floating* gradient = <floating*>(<char*>weights + self.gradient_offset_bytes)
        cdef floating* velocity = <floating*>(<char*>weights + self.first_moment_offset_bytes)
        apply_momentum_step(
            &self.step, self.momentum, self.nesterov, weights, gradient, velocity, penalty_mask,
            unit_count, stride)


cdef void _validate_array(str name, array, shape, dtype) except *:
    if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous:
        raise ValueError(
            f"{name} must be a C-contiguous {dtype} array of shape {shape}, but has "
            f"dtype={array.dtype}, shape={array.shape} and strides={array.strides}."
        )


cdef inline void copy_row(char* target, const char* source, Py_ssize_t byte_count) noexcept nogil:
    """Copy a row. A short row uses inlined moves, which take less time than a call of memcpy."""
    cdef Py_ssize_t block
    if byte_count > MAX_INLINE_COPY_BYTES:
        memcpy(target, source, byte_count)
    elif byte_count >= 16:
        for block in range(byte_count // 16):
            memcpy(target + 16 * block, source + 16 * block, 16)
        memcpy(target + byte_count - 16, source + byte_count - 16, 16)
    elif byte_count >= 8:
        memcpy(target, source, 8)
        memcpy(target + byte_count - 8, source + byte_count - 8, 8)
    elif byte_count:
        memcpy(target, source, 4)


cdef inline void copy_columns(
    floating* target, const floating* source, const Py_ssize_t* columns, Py_ssize_t column_count
) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(column_count):
        target[index] = source[columns[index]]


cdef double sum_losses(floating* losses, const Net* net, Py_ssize_t sample_count) noexcept nogil:
    """Return a tile's total loss. Each sample's total overwrites its loss for the first output."""
    cdef Py_ssize_t stride = TILE_ROW_BYTES // sizeof(floating)
    cdef double total = 0
    cdef Py_ssize_t output, sample
    for output in range(1, net.output_count):
        for sample in range(stride):
            losses[sample] += losses[output * stride + sample]
    for sample in range(sample_count):
        total += losses[sample]
    return total


cdef double run_leader_task(void* context) noexcept nogil:
    return (<BackpropTrainer>context).run_microbatches()


cdef void run_propagation_task(void* context, int member, int member_count) noexcept nogil:
    cdef Py_ssize_t tile_count = (<BackpropTrainer>context).tile_count
    cdef Py_ssize_t first_tile = tile_count * member // member_count
    cdef Py_ssize_t tile
    for tile in range(first_tile, tile_count * (member + 1) // member_count):
        (<BackpropTrainer>context).propagate_tile(tile, tile == first_tile)


cdef void run_update_task(void* context, int member, int member_count) noexcept nogil:
    (<BackpropTrainer>context).update_member_units(member, member_count)
    if (<BackpropTrainer>context).net.knot_counts != NULL:
        (<BackpropTrainer>context).update_member_knots(member, member_count)


cdef void run_orthogonalization_task(void* context, int member, int member_count) noexcept nogil:
    (<BackpropTrainer>context).muon.run_phase(member, member_count)


cdef void run_muon_update_task(void* context, int member, int member_count) noexcept nogil:
    (<BackpropTrainer>context).apply_member_muon_update(member, member_count)
