from libc.stdint cimport uint64_t

from mlprune._kernels.tile cimport SimdKernels

ctypedef void (*Task)(void* context, Py_ssize_t index, int thread_index) noexcept nogil

cdef enum Schedule:
    DYNAMIC_SCHEDULE
    STATIC_SCHEDULE  # an index always runs on the same thread, so its data stays in one cache

cdef const SimdKernels* get_simd_kernels(Py_ssize_t itemsize) noexcept nogil
cdef void check_interrupt() except *
cdef double read_clock() noexcept nogil
cdef bint is_backing_off() noexcept nogil
cdef void update_backoff(double start_time, double multiply_adds) noexcept nogil
cdef void run_tasks(
    Task task, void* context, Py_ssize_t task_count, int thread_count, Schedule schedule
) noexcept nogil


cdef inline uint64_t hash_bits(uint64_t bits) noexcept nogil:
    """Apply the mixing steps of SplitMix64. The high bits of the result are pseudorandom."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    return (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
