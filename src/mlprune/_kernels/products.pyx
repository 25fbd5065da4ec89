"""These float64 matrix products are interruptible, and bit-identical for any number of threads."""

import numpy as np

from libc.string cimport memcpy, memset

from mlprune._kernels.layers cimport (
    MatrixView, allocate_aligned_zeros, as_matrix_view, get_data_pointer,
)
from mlprune._kernels.runtime cimport DYNAMIC_SCHEDULE, check_interrupt, get_simd_kernels, run_tasks
from mlprune._kernels.tile cimport EPILOGUE_STORE, INIT_FROM_C, MatrixProduct

cdef enum:
    ITEMSIZE = 8
    # A task's block of the result and its part of `a` fill about half of the L2 cache.
    BLOCK_HEIGHT = 192
    BLOCK_WIDTH = 384
    BLOCK_DEPTH = 256
    PANEL_WIDTH = 32
    PACKED_A_STRIDE = BLOCK_DEPTH + 8  # padded so that rows do not compete for cache sets
    # Each thread has a packed block of `a`, a packed panel of `b` and a staged panel of `c`.
    SCRATCH_SIZE = BLOCK_HEIGHT * PACKED_A_STRIDE + (BLOCK_DEPTH + BLOCK_HEIGHT) * PANEL_WIDTH
    MULTIPLY_ADDS_PER_INTERRUPT_CHECK = 1 << 30  # for each thread


cdef class BlockedProduct:
    """This class holds the state of `add_product`. Each task updates one block of `c`."""

    cdef MatrixView a
    cdef MatrixView b
    cdef MatrixView c
    cdef bint lower
    cdef Py_ssize_t first_block  # of the current round of tasks
    cdef Py_ssize_t blocks_per_row
    cdef double* scratch

    cdef void add_block(self, Py_ssize_t block, int thread_index) noexcept nogil:
        cdef Py_ssize_t top = block // self.blocks_per_row * BLOCK_HEIGHT
        cdef Py_ssize_t left = block % self.blocks_per_row * BLOCK_WIDTH
        cdef Py_ssize_t height = min(<Py_ssize_t>BLOCK_HEIGHT, self.c.row_count - top)
        cdef Py_ssize_t column_limit = top + height if self.lower else self.c.column_count
        cdef Py_ssize_t right = min(left + BLOCK_WIDTH, column_limit)
        cdef double* packed_a = self.scratch + thread_index * SCRATCH_SIZE
        cdef Py_ssize_t depth_start = 0
        cdef Py_ssize_t depth, panel, panel_left, panel_width
        while left < right and depth_start < self.a.row_count:
            depth = min(<Py_ssize_t>BLOCK_DEPTH, self.a.row_count - depth_start)
            get_simd_kernels(ITEMSIZE).transpose_matrix(
                packed_a, PACKED_A_STRIDE, get_element_pointer(&self.a, depth_start, top),
                self.a.row_stride_bytes // ITEMSIZE, depth, height, NULL)
            for panel in range((right - left + PANEL_WIDTH - 1) // PANEL_WIDTH):
                panel_left = left + panel * PANEL_WIDTH
                panel_width = min(<Py_ssize_t>PANEL_WIDTH, right - panel_left)
                self.add_panel(packed_a, top, height, panel_left, panel_width, depth_start, depth)
            depth_start += depth

    cdef void add_panel(
        self, double* packed_a, Py_ssize_t top, Py_ssize_t height, Py_ssize_t left,
        Py_ssize_t width, Py_ssize_t depth_start, Py_ssize_t depth,
    ) noexcept nogil:
        cdef double* packed_b = packed_a + BLOCK_HEIGHT * PACKED_A_STRIDE
        cdef double* staged_c = packed_b + BLOCK_DEPTH * PANEL_WIDTH
        # These rows lie entirely above the diagonal.
        cdef Py_ssize_t skipped_rows = max(0, left - top) if self.lower else 0
        cdef double* b = get_element_pointer(&self.b, depth_start, left)
        cdef Py_ssize_t b_stride = self.b.row_stride_bytes // ITEMSIZE
        cdef double* c = get_element_pointer(&self.c, top + skipped_rows, left)
        cdef Py_ssize_t c_stride = self.c.row_stride_bytes // ITEMSIZE
        cdef MatrixProduct product = MatrixProduct(
            a=packed_a + skipped_rows * PACKED_A_STRIDE, a_row_stride=PACKED_A_STRIDE,
            a_depth_stride=1,
            b=packed_b, b_stride=PANEL_WIDTH,
            c=c, c_stride=c_stride, auxiliary=NULL,
            row_count=height - skipped_rows, depth=depth, column_count=width,
            init=INIT_FROM_C, epilogue=EPILOGUE_STORE)
        if width == PANEL_WIDTH:
            copy_matrix(packed_b, PANEL_WIDTH, b, b_stride, depth, PANEL_WIDTH)
            get_simd_kernels(ITEMSIZE).multiply_matrices(&product, NULL)
            return

        # The kernel writes up to the end of its last vector, so a narrow panel of `c` is staged.
        memset(packed_b, 0, (BLOCK_DEPTH + BLOCK_HEIGHT) * PANEL_WIDTH * ITEMSIZE)
        copy_matrix(packed_b, PANEL_WIDTH, b, b_stride, depth, width)
        copy_matrix(staged_c, PANEL_WIDTH, c, c_stride, product.row_count, width)
        product.c = staged_c
        product.c_stride = PANEL_WIDTH
        get_simd_kernels(ITEMSIZE).multiply_matrices(&product, NULL)
        copy_matrix(c, c_stride, staged_c, PANEL_WIDTH, product.row_count, width)


cdef inline double* get_element_pointer(
    const MatrixView* matrix, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    return <double*>(matrix.data + row * matrix.row_stride_bytes) + column


cdef inline void copy_matrix(
    double* target, Py_ssize_t target_stride, const double* source, Py_ssize_t source_stride,
    Py_ssize_t row_count, Py_ssize_t column_count,
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(row_count):
        memcpy(target + row * target_stride, source + row * source_stride, ITEMSIZE * column_count)


cdef void run_block_task(void* context, Py_ssize_t index, int thread_index) noexcept nogil:
    cdef Py_ssize_t block = (<BlockedProduct>context).first_block + index
    (<BlockedProduct>context).add_block(block, thread_index)


def add_product(c, a, b, int thread_count, bint lower=False):
    """Add aᵀ b to `c`, a C-contiguous float64 matrix.

    With `lower`, only the lower triangle is computed, and the entries above it are undefined.
    """
    a = np.ascontiguousarray(a, np.float64)
    b = np.ascontiguousarray(b, np.float64)
    if c.shape != (a.shape[1], b.shape[1]) or len(a) != len(b):
        raise ValueError(
            f"The shapes of a {a.shape}, b {b.shape} and c {c.shape} are incompatible with "
            "c += a.T @ b."
        )
    if c.dtype != np.float64 or not c.flags.c_contiguous:
        raise ValueError(
            f"c must be a C-contiguous float64 array, but has dtype={c.dtype} and "
            f"strides={c.strides}."
        )
    if lower and len(c) != c.shape[1]:
        raise ValueError(f"With lower=True, c must be square, but has shape {c.shape}.")

    cdef BlockedProduct product = BlockedProduct.__new__(BlockedProduct)
    product.a = as_matrix_view(a)
    product.b = as_matrix_view(b)
    product.c = as_matrix_view(c)
    product.lower = lower
    product.blocks_per_row = (product.c.column_count + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    cdef Py_ssize_t block_count = (
        (product.c.row_count + BLOCK_HEIGHT - 1) // BLOCK_HEIGHT * product.blocks_per_row)
    thread_count = max(1, min(thread_count, block_count))
    scratch = allocate_aligned_zeros(thread_count * SCRATCH_SIZE, np.float64)
    product.scratch = <double*>get_data_pointer(scratch)

    cdef Py_ssize_t block_multiply_adds = BLOCK_HEIGHT * BLOCK_WIDTH * (product.a.row_count + 1)
    cdef Py_ssize_t blocks_per_round = (
        thread_count * (1 + MULTIPLY_ADDS_PER_INTERRUPT_CHECK // block_multiply_adds))
    cdef Py_ssize_t task_count
    while product.first_block < block_count:
        task_count = min(blocks_per_round, block_count - product.first_block)
        with nogil:
            run_tasks(run_block_task, <void*>product, task_count, thread_count, DYNAMIC_SCHEDULE)
        product.first_block += task_count
        check_interrupt()


def mirror_lower_triangle(double[:, ::1] matrix):
    """Make `matrix` symmetric in place, by copying its lower triangle to the upper one."""
    cdef Py_ssize_t size = matrix.shape[0]
    cdef Py_ssize_t panel, top, bottom, row, column
    with nogil:
        for panel in range((size + PANEL_WIDTH - 1) // PANEL_WIDTH):
            top = panel * PANEL_WIDTH
            bottom = min(top + PANEL_WIDTH, size)
            for column in range(bottom):
                for row in range(max(top, column + 1), bottom):
                    matrix[column, row] = matrix[row, column]
