"""This module selects the instruction set and runs tasks on OpenMP threads."""

import os

from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport prange, threadid
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from mlprune._kernels.tile cimport find_simd_kernels, flush_subnormals, restore_subnormals

from mlprune import _utils

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #else
    #define HAS_OPENMP 0
    #define omp_get_max_threads() 1
    #endif
    """
    bint HAS_OPENMP
    int omp_get_max_threads()

has_openmp = HAS_OPENMP
instruction_sets = tuple(
    name
    for name in ("avx512", "avx2", "baseline")
    if find_simd_kernels(name.encode(), sizeof(float)) != NULL
)
instruction_set = os.environ.get("MLPRUNE_SIMD") or instruction_sets[0]
if instruction_set not in instruction_sets:
    raise ImportError(
        f"MLPRUNE_SIMD is {instruction_set!r}, but this processor supports only {instruction_sets}."
    )

cdef const SimdKernels* float_kernels = find_simd_kernels(instruction_set.encode(), sizeof(float))
cdef const SimdKernels* double_kernels = find_simd_kernels(instruction_set.encode(), sizeof(double))

# On a loaded machine, a parallel region can wait for a whole time slice of the scheduler. After
# such a delay, short tasks in the whole process run on one thread for a backoff period, which
# grows exponentially if delays recur.
cdef double SECONDS_PER_MULTIPLY_ADD = 1.25e-10  # in float32, on one slow thread
cdef double THREAD_WAKEUP_SECONDS = 3e-4
cdef double MAX_DELAY_SECONDS = 0.02
cdef double MAX_BACKOFF_FACTOR = 64
cdef enum:
    BACKOFF_GROWTH = 4
    RECURRENCE_WINDOW = 4  # after the end of a backoff period, in multiples of the new delay

cdef double backoff_end_time = 0
cdef double backoff_factor = 1


def get_openmp_thread_limit():
    """Return the calling thread's OpenMP limit, which OMP_NUM_THREADS and threadpoolctl set."""
    return omp_get_max_threads()


cdef const SimdKernels* get_simd_kernels(Py_ssize_t itemsize) noexcept nogil:
    return float_kernels if itemsize == 4 else double_kernels


cdef void check_interrupt() except *:
    PyErr_CheckSignals()
    _utils.check_interrupt()


cdef double read_clock() noexcept nogil:
    """Return the monotonic time in seconds."""
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef bint is_backing_off() noexcept nogil:
    """Return whether short tasks should run on one thread because of a recent delay."""
    return read_clock() < backoff_end_time


cdef void update_backoff(double start_time, double multiply_adds) noexcept nogil:
    """Start a backoff period if the short parallel task that has just ended was delayed."""
    global backoff_end_time, backoff_factor
    cdef double seconds = read_clock() - start_time
    if seconds > multiply_adds * SECONDS_PER_MULTIPLY_ADD + THREAD_WAKEUP_SECONDS:
        if start_time - backoff_end_time < RECURRENCE_WINDOW * seconds:
            backoff_factor = min(BACKOFF_GROWTH * backoff_factor, MAX_BACKOFF_FACTOR)
        else:
            backoff_factor = 1
        backoff_end_time = read_clock() + backoff_factor * min(seconds, MAX_DELAY_SECONDS)


cdef inline void run_task(
    Task task, void* context, Py_ssize_t index, int thread_index
) noexcept nogil:
    cdef unsigned long floating_point_state = flush_subnormals()
    task(context, index, thread_index)
    restore_subnormals(floating_point_state)


cdef void run_tasks(
    Task task, void* context, Py_ssize_t task_count, int thread_count, Schedule schedule
) noexcept nogil:
    """Call `task` for each index below `task_count`, with subnormals flushed to zero."""
    cdef Py_ssize_t index
    if thread_count <= 1 or task_count <= 1:
        for index in range(task_count):
            run_task(task, context, index, 0)
    elif schedule == STATIC_SCHEDULE:
        for index in prange(task_count, num_threads=thread_count, schedule="static", chunksize=1):
            run_task(task, context, index, threadid())
    else:
        for index in prange(task_count, num_threads=thread_count, schedule="dynamic"):
            run_task(task, context, index, threadid())
