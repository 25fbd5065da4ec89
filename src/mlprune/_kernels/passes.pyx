"""A data pass processes chunks of rows in parallel and merges their results in row order.

Chunk boundaries depend only on the network and the row count, so results are bit-identical for
any number of threads.
"""

import numpy as np

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.string cimport memset

from mlprune._kernels.layers cimport Layer, as_matrix_view, get_data_pointer
from mlprune._kernels.piecewise cimport interpolate_tile
from mlprune._kernels.propagation cimport MULTIPLY_ADDS_PER_NODE, WORKSPACE_SCRATCH_SIZE, load_rows
from mlprune._kernels.row_major cimport compute_row_major_size, propagate_row_major
from mlprune._kernels.runtime cimport (
    DYNAMIC_SCHEDULE, check_interrupt, is_backing_off, read_clock, run_tasks, update_backoff,
)
from mlprune._kernels.tile cimport (
    STATISTIC_COUNT, STATISTIC_MAX, STATISTIC_MIN_OR_ABS_SUM, STATISTIC_SQUARES, STATISTIC_SUM,
    PrefetchRange,
)

# These times are in nanoseconds. They are estimated from the number of multiply-adds.
cdef double MULTIPLY_ADDS_PER_NANOSECOND = 32
cdef double MIN_CHUNK_TIME = 2e4
cdef double MAX_CHUNK_TIME = 2e6
cdef double ROUND_TIME = 5e7  # between checks for an interrupt
cdef double MAX_SHORT_PASS_TIME = 1e6
cdef double CHUNK_TIME_PER_SUM = 60  # limits the clearing and merging of sums to a few percent

# Short passes count as consecutive if the interval between them is below this, in seconds.
cdef double MAX_SHORT_PASS_INTERVAL = 1e-3
cdef double last_short_pass_end_time = 0

cdef enum:
    MIN_TARGET_CHUNK_COUNT = 64
    MAX_TARGET_CHUNK_COUNT = 512
    EFFICIENT_CHUNK_FACTOR = 8  # up to this multiple of the minimum time, longer chunks are faster
    SMALL_CHUNK_COUNT = 16  # below this, an odd count would leave a thread idle for too long
    PARTIAL_BYTES_PER_THREAD = 1 << 22
    PARTIAL_ALIGNMENT = 16  # in doubles, so that no two partial results share a cache line
    MERGE_BLOCK_SIZE = 512


class NonFiniteError(Exception):
    """A row contains NaN or infinity, or overflows when it is scaled."""


cdef class DataPass:
    """This is the base class of passes over rows. A subclass defines `process_tile`.

    A pass accumulates `summary_count` summaries and `sum_count` plain sums. The first
    `value_summary_count` summaries are of signed values, and end as [mean, sum of squared
    deviations, negated minimum, maximum]. The others are of magnitudes, and end as [mean, sum of
    squared deviations, sum of absolute values, maximum absolute value].
    """

    cdef void bind_layers(self, PackedLayers layers) except *:
        self.layers = layers
        self.net = &layers.net
        self.multiply_adds_per_row = (
            self.net.weight_count + MULTIPLY_ADDS_PER_NODE * self.net.node_count)

    cdef void bind_inputs(self, PackedLayers layers, matrix) except *:
        self.bind_layers(layers)
        self.matrix = matrix
        self.inputs = as_matrix_view(matrix)
        if self.inputs.column_count != self.net.input_count:
            raise ValueError(
                f"matrix has {self.inputs.column_count} columns, but the network has "
                f"{self.net.input_count} inputs."
            )

    cdef bint load_tile(self, Chunk* chunk) noexcept nogil:
        """Load the inputs of the current tile, and return whether all are finite."""
        cdef Workspace* workspace = &chunk.workspace
        cdef TileRow* row_major_scratch = workspace.values + self.scratch_size - self.row_major_size
        if self.row_major_size and propagate_row_major(
            self.net, &self.inputs, chunk.first_row, workspace, self.max_row_major_layers,
            row_major_scratch,
        ):
            return True
        if not load_rows(
            self.net, &self.inputs, chunk.first_row, workspace, workspace.values, True
        ):
            return False
        interpolate_tile(self.net, workspace.values, NULL, workspace.sample_count)
        return True

    cdef void process_tile(self, Chunk* chunk) noexcept nogil:
        """Process the tile whose inputs have just been loaded."""

    cdef void update_summaries(
        self, Chunk* chunk, const TileRow* nodes, Py_ssize_t node_count, Py_ssize_t first_summary
    ) noexcept nogil:
        cdef bint use_magnitudes = first_summary >= self.value_summary_count
        self.net.simd.update_summaries(
            nodes, node_count, chunk.workspace.sample_count, use_magnitudes, chunk.is_first_tile,
            chunk.shifts + first_summary, chunk.summaries + first_summary, self.summary_count)

    cdef void summarize_inputs_and_outputs(
        self, Chunk* chunk, Py_ssize_t layer_index
    ) noexcept nogil:
        """Update the value summaries: first of a layer's inputs, then of the network's outputs."""
        cdef const Layer* layer = self.net.layers + layer_index
        cdef Py_ssize_t input_count = layer.input_count
        self.update_summaries(chunk, chunk.workspace.values + layer.first_input, input_count, 0)
        self.update_summaries(
            chunk, chunk.workspace.values + self.net.output_layer.first_unit,
            self.net.output_count, input_count)

    cdef void process_chunk(self, Py_ssize_t partial_index, int thread_index) noexcept nogil:
        """Compute the partial result of one chunk of the current round."""
        cdef const Net* net = self.net
        cdef Py_ssize_t start = (self.first_chunk + partial_index) * self.rows_per_chunk
        cdef Py_ssize_t stop = min(start + self.rows_per_chunk, self.inputs.row_count)
        cdef Py_ssize_t derivative_size = net.node_count if self.needs_derivatives else 0
        cdef Chunk chunk
        chunk.workspace.values = self.scratch + thread_index * self.scratch_size
        chunk.workspace.derivatives = chunk.workspace.values + net.node_count
        chunk.workspace.deltas = chunk.workspace.derivatives + derivative_size
        if self.needs_second_derivatives:
            chunk.workspace.second_derivatives = chunk.workspace.deltas + derivative_size
            chunk.workspace.scratch = chunk.workspace.second_derivatives + derivative_size
        else:
            chunk.workspace.second_derivatives = NULL
            chunk.workspace.scratch = chunk.workspace.deltas + derivative_size
        chunk.extra = chunk.workspace.scratch + WORKSPACE_SCRATCH_SIZE
        chunk.shifts = <double*>(chunk.extra + self.extra_size)
        chunk.summaries = self.partials + partial_index * self.partial_stride
        chunk.sums = chunk.summaries + STATISTIC_COUNT * self.summary_count
        memset(chunk.sums, 0, self.sum_count * sizeof(double))

        chunk.first_row = start
        while chunk.first_row < stop:
            chunk.is_first_tile = chunk.first_row == start
            chunk.workspace.sample_count = min(net.tile_samples, stop - chunk.first_row)
            chunk.workspace.prefetch_range = PrefetchRange(next=NULL, end=NULL, for_writing=False)
            chunk.workspace.precomputed_layer_count = 0
            if not self.load_tile(&chunk):
                self.has_non_finite = True
                return
            self.process_tile(&chunk)
            chunk.first_row += net.tile_samples

        # Convert the shifted sums to means and sums of squared deviations.
        cdef double* sums = chunk.summaries + STATISTIC_SUM * self.summary_count
        cdef double* squares = chunk.summaries + STATISTIC_SQUARES * self.summary_count
        cdef double shifted_mean
        cdef Py_ssize_t index
        for index in range(self.summary_count):
            shifted_mean = sums[index] / (stop - start)
            squares[index] -= shifted_mean * shifted_mean * (stop - start)
            sums[index] = chunk.shifts[index] + shifted_mean

    cdef void merge_partials(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Merge a range of the current round's partial results into `totals`.

        `start` and `stop` index the summaries followed by the sums. Means and squared deviations
        are merged by the pairwise update of Chan, Golub and LeVeque (1979).
        """
        cdef Py_ssize_t stride = self.summary_count
        cdef Py_ssize_t summary_stop = min(stop, self.summary_count)
        cdef Py_ssize_t value_stop = max(start, min(stop, self.value_summary_count))
        cdef Py_ssize_t sum_offset = (STATISTIC_COUNT - 1) * stride
        cdef Py_ssize_t mean_offset = STATISTIC_SUM * stride
        cdef Py_ssize_t squares_offset = STATISTIC_SQUARES * stride
        cdef Py_ssize_t min_or_sum_offset = STATISTIC_MIN_OR_ABS_SUM * stride
        cdef Py_ssize_t max_offset = STATISTIC_MAX * stride
        cdef double* totals = self.totals
        cdef const double* partial
        cdef Py_ssize_t partial_index, statistic, i, previous_row_count, chunk_row_count
        cdef double chunk_fraction, difference
        for partial_index in range(self.round_chunk_count):
            partial = self.partials + partial_index * self.partial_stride
            previous_row_count = (self.first_chunk + partial_index) * self.rows_per_chunk
            for i in range(max(start, stride) + sum_offset, stop + sum_offset):
                totals[i] = totals[i] + partial[i] if previous_row_count else partial[i]
            if previous_row_count == 0:
                for statistic in range(<Py_ssize_t>STATISTIC_COUNT):
                    for i in range(statistic * stride + start, statistic * stride + summary_stop):
                        totals[i] = partial[i]
                continue
            chunk_row_count = min(self.rows_per_chunk, self.inputs.row_count - previous_row_count)
            chunk_fraction = <double>chunk_row_count / (previous_row_count + chunk_row_count)
            for i in range(start, summary_stop):
                difference = partial[mean_offset + i] - totals[mean_offset + i]
                totals[mean_offset + i] += difference * chunk_fraction
                totals[squares_offset + i] += (
                    partial[squares_offset + i]
                    + difference * difference * previous_row_count * chunk_fraction)
            for i in range(max_offset + start, max_offset + summary_stop):
                totals[i] = max(totals[i], partial[i])
            for i in range(min_or_sum_offset + start, min_or_sum_offset + value_stop):
                totals[i] = max(totals[i], partial[i])
            for i in range(min_or_sum_offset + value_stop, min_or_sum_offset + summary_stop):
                totals[i] += partial[i]

    cdef Py_ssize_t plan_chunks(self, double total_time) noexcept:
        """Set `rows_per_chunk` from the estimated `total_time`, and return the number of chunks."""
        cdef const Net* net = self.net
        cdef Py_ssize_t row_count = self.inputs.row_count
        cdef Py_ssize_t result_size = STATISTIC_COUNT * self.summary_count + self.sum_count
        cdef double min_time = max(MIN_CHUNK_TIME, CHUNK_TIME_PER_SUM * result_size)
        # Many chunks balance the load of many threads, but each chunk has an overhead.
        cdef double target_time = min(
            total_time / <double>MIN_TARGET_CHUNK_COUNT, EFFICIENT_CHUNK_FACTOR * min_time)
        target_time = max(total_time / <double>MAX_TARGET_CHUNK_COUNT, target_time)
        cdef double chunk_time = max(min_time, min(target_time, MAX_CHUNK_TIME))

        # A chunk consists of whole tiles, unless there are too few tiles to distribute evenly.
        cdef Py_ssize_t grain_size
        if row_count > 8 * net.tile_samples:
            grain_size = net.tile_samples
        elif self.max_row_major_layers and row_count < 4 * net.tile_samples:
            grain_size = 1
        else:
            grain_size = net.simd.lane_count
        cdef Py_ssize_t grain_count = (row_count + grain_size - 1) // grain_size

        cdef Py_ssize_t max_chunk_count = (row_count - 1) // net.tile_samples + 1
        if row_count > 2 * grain_size:
            max_chunk_count = max(2, max_chunk_count)
        cdef Py_ssize_t chunk_count = max(1, <Py_ssize_t>(total_time / chunk_time))
        chunk_count = min(chunk_count, max_chunk_count)
        if 1 < chunk_count < SMALL_CHUNK_COUNT:
            chunk_count += chunk_count % 2
        self.rows_per_chunk = (grain_count + chunk_count - 1) // chunk_count * grain_size
        return (row_count + self.rows_per_chunk - 1) // self.rows_per_chunk

    cdef void run(self, int thread_count) except *:
        """Process all rows on at most `thread_count` threads."""
        global last_short_pass_end_time
        if self.inputs.row_count == 0:
            return
        # A float64 multiply-add counts as two in float32.
        cdef double multiply_adds = (
            self.inputs.row_count * self.multiply_adds_per_row * self.net.itemsize / 4)
        cdef double total_time = multiply_adds / MULTIPLY_ADDS_PER_NANOSECOND
        cdef Py_ssize_t chunk_count = self.plan_chunks(total_time)
        thread_count = min(thread_count, chunk_count)
        if thread_count == 1 or total_time > MAX_SHORT_PASS_TIME:
            self.run_rounds(chunk_count, total_time / chunk_count, thread_count)
            return

        # Waking a thread takes longer than it saves in a short pass, unless more passes follow.
        cdef double start_time = read_clock()
        if is_backing_off() or start_time > last_short_pass_end_time + MAX_SHORT_PASS_INTERVAL:
            thread_count = 1
        self.run_rounds(chunk_count, total_time / chunk_count, thread_count)
        if thread_count > 1:
            update_backoff(start_time, multiply_adds)
        last_short_pass_end_time = read_clock()

    cdef void run_rounds(
        self, Py_ssize_t chunk_count, double chunk_time, int thread_count
    ) except *:
        """Process the chunks in rounds, which bound the memory and the latency of an interrupt."""
        cdef const Net* net = self.net
        cdef Py_ssize_t result_size = STATISTIC_COUNT * self.summary_count + self.sum_count
        self.partial_stride = (
            (result_size + PARTIAL_ALIGNMENT - 1) // PARTIAL_ALIGNMENT * PARTIAL_ALIGNMENT)
        cdef Py_ssize_t result_bytes = result_size * sizeof(double)
        cdef Py_ssize_t memory_limit = max(2, PARTIAL_BYTES_PER_THREAD // (result_bytes + 1))
        cdef Py_ssize_t time_limit = <Py_ssize_t>(ROUND_TIME / chunk_time)
        cdef Py_ssize_t chunks_per_thread = max(1, min(time_limit, memory_limit))
        cdef Py_ssize_t chunks_per_round = min(chunk_count, thread_count * chunks_per_thread)

        if self.max_row_major_layers and net.output_layer.transposed_weights != NULL:
            self.row_major_size = compute_row_major_size(net, self.rows_per_chunk)
        cdef Py_ssize_t workspace_size = net.node_count + WORKSPACE_SCRATCH_SIZE
        if self.needs_derivatives:
            workspace_size += 2 * net.node_count  # the derivatives and the deltas
        if self.needs_second_derivatives:
            workspace_size += net.node_count
        cdef Py_ssize_t shifts_size = self.summary_count * sizeof(double) // sizeof(TileRow) + 1
        self.scratch_size = workspace_size + self.extra_size + shifts_size + self.row_major_size

        # One more tile row allows for the alignment.
        cdef size_t byte_count = (
            (thread_count * self.scratch_size + 1) * sizeof(TileRow)
            + chunks_per_round * self.partial_stride * sizeof(double))
        cdef void* memory = PyMem_RawMalloc(byte_count)
        if memory == NULL:
            raise MemoryError(f"Cannot allocate {byte_count} bytes for the network's workspace.")
        self.scratch = <TileRow*>((<size_t>memory // sizeof(TileRow) + 1) * sizeof(TileRow))
        self.partials = <double*>(self.scratch + thread_count * self.scratch_size)

        cdef Py_ssize_t merge_task_count = (
            (self.summary_count + self.sum_count + MERGE_BLOCK_SIZE - 1) // MERGE_BLOCK_SIZE)
        self.first_chunk = 0
        try:
            while self.first_chunk < chunk_count:
                self.round_chunk_count = min(chunks_per_round, chunk_count - self.first_chunk)
                with nogil:
                    run_tasks(
                        run_chunk_task, <void*>self, self.round_chunk_count, thread_count,
                        DYNAMIC_SCHEDULE)
                    if not self.has_non_finite:
                        run_tasks(
                            run_merge_task, <void*>self, merge_task_count, thread_count,
                            DYNAMIC_SCHEDULE)
                if self.has_non_finite:
                    raise NonFiniteError
                self.first_chunk += self.round_chunk_count
                if self.first_chunk < chunk_count:
                    check_interrupt()
        finally:
            PyMem_RawFree(memory)

    cdef tuple compute_totals(self, int thread_count):
        """Run the pass, and return the summaries, with shape (summary_count, 4), and the sums."""
        if self.inputs.row_count == 0:
            raise ValueError("The data has no rows.")
        cdef Py_ssize_t first_sum = STATISTIC_COUNT * self.summary_count
        totals = np.empty(first_sum + self.sum_count)
        self.totals = <double*>get_data_pointer(totals)
        self.run(thread_count)
        summaries = totals[:first_sum].reshape(<int>STATISTIC_COUNT, -1).T
        return summaries, totals[first_sum:]


cdef void run_chunk_task(void* context, Py_ssize_t index, int thread_index) noexcept nogil:
    (<DataPass>context).process_chunk(index, thread_index)


cdef void run_merge_task(void* context, Py_ssize_t index, int thread_index) noexcept nogil:
    cdef Py_ssize_t entry_count = (<DataPass>context).summary_count + (<DataPass>context).sum_count
    cdef Py_ssize_t start = index * MERGE_BLOCK_SIZE
    (<DataPass>context).merge_partials(start, min(start + MERGE_BLOCK_SIZE, entry_count))
