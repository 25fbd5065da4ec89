"""This module computes directional derivatives, along directions that vary from row to row."""

from cython cimport floating
from libc.string cimport memset

from mlprune._kernels.layers cimport as_matrix_view
from mlprune._kernels.propagation cimport load_rows
from mlprune._kernels.tile cimport MULTIPLY, TILE_ROW_BYTES

# The columns of `terms`.
cdef enum:
    TERM_SUM, TERM_SLOT, TERM_FACTOR


cdef class DirectionProgram:
    """This class evaluates sums of products that map input derivatives to directional derivatives.

    The slots hold the derivatives with respect to the inputs, followed by the sums. The last
    `direction_count` sums are the result. Each row (sum, slot, factor) of `terms` adds the product
    of its coefficient, the slot and the factor to the sum. A factor of -1 means none, one below
    `input_count` is a scaled input, and the higher ones are the columns of `factors`. The leading
    columns of `factors`, one for each output, multiply that output's results.
    """

    def __init__(
        self, Py_ssize_t input_count, Py_ssize_t sum_count, Py_ssize_t direction_count, terms,
        coefficients, factors,
    ):
        self.input_count = input_count
        self.sum_count = sum_count
        self.direction_count = direction_count
        self.terms = terms
        self.coefficients = coefficients
        if factors is not None:
            self.factor_array = factors
            self.factors = as_matrix_view(factors)

    cdef Py_ssize_t get_scratch_size(self) noexcept nogil:
        """Return the number of tile rows that the slots and the factors occupy."""
        return self.input_count + self.sum_count + self.factors.column_count

    cdef TileRow* project_derivatives(
        self, const Net* net, Workspace* workspace, Py_ssize_t first_row, Py_ssize_t output,
        TileRow* slots,
    ) noexcept nogil:
        """Return one output's directional derivatives, from the input derivatives in `slots`.

        The outputs of a tile must be processed in order, since output 0 loads the factors.
        """
        cdef TileRow* sums = slots + self.input_count
        cdef TileRow* factors = sums + self.sum_count
        cdef TileRow* results = factors - self.direction_count
        cdef TileRow* target
        cdef TileRow* source
        cdef TileRow* factor
        cdef Py_ssize_t term, factor_index, direction
        if output == 0 and self.factors.column_count:
            load_rows(net, &self.factors, first_row, workspace, factors, False)
        memset(sums, 0, self.sum_count * sizeof(TileRow))
        for term in range(self.terms.shape[0]):
            target = sums + self.terms[term, <Py_ssize_t>TERM_SUM]
            source = slots + self.terms[term, <Py_ssize_t>TERM_SLOT]
            factor_index = self.terms[term, <Py_ssize_t>TERM_FACTOR]
            if factor_index < 0:
                factor = NULL
            elif factor_index < self.input_count:
                factor = workspace.values + factor_index
            else:
                factor = factors + (factor_index - self.input_count)
            if net.itemsize == 4:
                add_term(
                    <float*>target, <float*>source, <float*>factor, <float>self.coefficients[term])
            else:
                add_term(<double*>target, <double*>source, <double*>factor, self.coefficients[term])
        if self.factors.column_count:
            for direction in range(self.direction_count):
                net.simd.apply_elementwise(
                    MULTIPLY, results + direction, results + direction, factors + output, 1)
        return results


cdef inline void add_term(
    floating* target, floating* source, floating* factor, floating coefficient
) noexcept nogil:
    cdef Py_ssize_t tile_samples = TILE_ROW_BYTES // sizeof(floating)
    cdef Py_ssize_t sample
    if factor == NULL:
        for sample in range(tile_samples):
            target[sample] += coefficient * source[sample]
    else:
        for sample in range(tile_samples):
            target[sample] += coefficient * source[sample] * factor[sample]
