from mlprune._kernels.layers cimport MatrixView, Net, PackedLayers, Workspace
from mlprune._kernels.tile cimport TileRow

# The state of one thread while it processes a chunk of rows.
cdef struct Chunk:
    Workspace workspace
    TileRow* extra  # scratch memory for the subclass of DataPass
    double* shifts  # one for each summary
    double* summaries  # [statistic][summary]
    double* sums
    Py_ssize_t first_row  # of the current tile
    bint is_first_tile

cdef class DataPass:
    cdef PackedLayers layers
    cdef const Net* net
    cdef object matrix  # keeps `inputs` alive
    cdef MatrixView inputs

    # These are set for each subclass.
    cdef bint needs_derivatives
    cdef bint needs_second_derivatives
    cdef Py_ssize_t extra_size  # of Chunk.extra, in tile rows
    cdef Py_ssize_t value_summary_count
    cdef Py_ssize_t summary_count
    cdef Py_ssize_t sum_count
    # `process_tile` reads no node before the units of the last of this many leading layers.
    cdef Py_ssize_t max_row_major_layers
    cdef double multiply_adds_per_row

    cdef Py_ssize_t rows_per_chunk
    cdef Py_ssize_t first_chunk  # of the current round
    cdef Py_ssize_t round_chunk_count
    cdef Py_ssize_t partial_stride
    cdef Py_ssize_t scratch_size  # for each thread, in tile rows
    cdef Py_ssize_t row_major_size  # the last part of scratch_size
    cdef TileRow* scratch
    cdef double* partials  # the summaries and sums of each chunk of the round
    cdef double* totals
    cdef bint has_non_finite

    cdef void bind_layers(self, PackedLayers layers) except *
    cdef void bind_inputs(self, PackedLayers layers, matrix) except *
    cdef bint load_tile(self, Chunk* chunk) noexcept nogil
    cdef void process_tile(self, Chunk* chunk) noexcept nogil
    cdef void update_summaries(
        self, Chunk* chunk, const TileRow* nodes, Py_ssize_t node_count, Py_ssize_t first_summary
    ) noexcept nogil
    cdef void summarize_inputs_and_outputs(
        self, Chunk* chunk, Py_ssize_t layer_index
    ) noexcept nogil
    cdef void process_chunk(self, Py_ssize_t partial_index, int thread_index) noexcept nogil
    cdef void merge_partials(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef Py_ssize_t plan_chunks(self, double total_time) noexcept
    cdef void run(self, int thread_count) except *
    cdef void run_rounds(self, Py_ssize_t chunk_count, double chunk_time, int thread_count) except *
    cdef tuple compute_totals(self, int thread_count)
