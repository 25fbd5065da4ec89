"""This module implements the Muon optimizer (Jordan et al., 2024) for the hidden layers.

Muon replaces a layer's Nesterov momentum by a matrix with the same singular vectors, and singular
values near 1. A Newton-Schulz iteration computes that matrix from products alone. Each product is a
phase, whose rows are divided among the members of a thread team.
"""

from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cython cimport floating
from libc.math cimport sqrt
from libc.string cimport memcpy

from mlprune._kernels.layers cimport (
    Layer, PackedLayers, allocate_aligned_zeros, compute_padded_stride, get_data_pointer,
)
from mlprune._kernels.tile cimport EPILOGUE_STORE, INIT_ZERO, MatrixProduct

cdef enum:
    GRAM_PHASE, POLYNOMIAL_PHASE, ITERATE_PHASE, PHASES_PER_ITERATION

# An iteration maps each singular value s to LINEAR * s + CUBIC * s**3 + QUINTIC * s**5.
cdef double LINEAR = 3.4445
cdef double CUBIC = -4.7750
cdef double QUINTIC = 2.0315
# The root mean square of an update over the learning rate. Adam's is similar, so the two optimizers
# can share the learning rate and the weight decay.
cdef double UPDATE_RMS = 0.3
cdef double MIN_GRAM_NORM = 1e-14  # a smaller update is rounding error, and is not amplified


cdef class MuonOptimizer:
    """This class holds the buffers for all the layers of `layers` except the output layer."""

    def __init__(self, PackedLayers layers, Py_ssize_t iteration_count):
        cdef OrthogonalizationState* state
        cdef const Layer* layer
        cdef Py_ssize_t index
        self.net = &layers.net
        self.layer_count = self.net.layer_count - 1
        self.phase_count = iteration_count * PHASES_PER_ITERATION
        self.buffers = [layers]
        self.states = <OrthogonalizationState*>PyMem_RawCalloc(
            self.net.layer_count, sizeof(OrthogonalizationState))
        if self.states == NULL:
            raise MemoryError
        for index in range(self.layer_count):
            layer = self.net.layers + index
            state = self.states + index
            # The biases are the last column of the matrix.
            state.is_transposed = layer.unit_count < layer.input_count + 1
            state.row_count = max(layer.unit_count, layer.input_count + 1)
            state.column_count = min(layer.unit_count, layer.input_count + 1)
            state.stride = compute_padded_stride(self.net, state.column_count)
            buffers = [
                allocate_aligned_zeros(row_count * state.stride, layers.dtype)
                for row_count in [state.row_count] * 2 + [state.column_count] * 2 + [1]
            ]
            state.iterates[0] = get_data_pointer(buffers[0])
            state.iterates[1] = get_data_pointer(buffers[1])
            state.gram = get_data_pointer(buffers[2])
            state.polynomial = get_data_pointer(buffers[3])
            state.squared_row_norms = get_data_pointer(buffers[4])
            self.buffers += buffers

    def __dealloc__(self):
        PyMem_RawFree(self.states)

    cdef void store_update(
        self, Py_ssize_t layer_index, Py_ssize_t first_unit, Py_ssize_t unit_count,
        const UpdateStep* step, char* gradient, char* momentum, const char* penalty_mask,
    ) noexcept nogil:
        """Update some units' `momentum`, and store their part of the first iterate."""
        cdef const Net* net = self.net
        cdef const Layer* layer = net.layers + layer_index
        cdef OrthogonalizationState* state = self.states + layer_index
        cdef char* weights = layer.weights + first_unit * layer.stride * net.itemsize
        cdef Py_ssize_t unit
        if net.itemsize == 4:
            apply_nesterov_momentum(
                step, <float*>weights, <float*>gradient, <float*>momentum, <float*>penalty_mask,
                unit_count, layer.stride)
        else:
            apply_nesterov_momentum(
                step, <double*>weights, <double*>gradient, <double*>momentum,
                <double*>penalty_mask, unit_count, layer.stride)
        if state.is_transposed:
            net.simd.transpose_matrix(
                state.iterates[0] + first_unit * net.itemsize, state.stride, gradient,
                layer.stride, unit_count, state.row_count, NULL)
            return
        for unit in range(unit_count):
            memcpy(
                state.iterates[0] + (first_unit + unit) * state.stride * net.itemsize,
                gradient + unit * layer.stride * net.itemsize, state.column_count * net.itemsize)

    cdef void run_phase(self, int member, int member_count) noexcept nogil:
        """Compute one member's rows of each layer's product number `self.phase`."""
        cdef const Net* net = self.net
        cdef Py_ssize_t iteration = self.phase // PHASES_PER_ITERATION
        cdef Py_ssize_t kind = self.phase % PHASES_PER_ITERATION
        cdef OrthogonalizationState* state
        cdef MatrixProduct product
        cdef Py_ssize_t index, row_count, start, stop, offset_bytes
        cdef char* iterate
        for index in range(self.layer_count):
            state = self.states + index
            row_count = state.row_count if kind == ITERATE_PHASE else state.column_count
            start = row_count * member // member_count
            stop = row_count * (member + 1) // member_count
            if start == stop:
                continue
            offset_bytes = start * state.stride * net.itemsize
            iterate = state.iterates[iteration % 2]
            product = MatrixProduct(
                a=iterate + offset_bytes, a_row_stride=state.stride, a_depth_stride=1,
                b=state.polynomial, b_stride=state.stride,
                c=state.iterates[1 - iteration % 2] + offset_bytes, c_stride=state.stride,
                auxiliary=NULL,
                row_count=stop - start, depth=state.column_count, column_count=state.column_count,
                init=INIT_ZERO, epilogue=EPILOGUE_STORE)
            if kind == GRAM_PHASE:
                product.a = iterate + start * net.itemsize
                product.a_row_stride = 1
                product.a_depth_stride = state.stride
                product.b = iterate
                product.c = state.gram + offset_bytes
                product.depth = state.row_count
            elif kind == POLYNOMIAL_PHASE:
                product.a = state.gram + offset_bytes
                product.b = state.gram
                product.c = state.polynomial + offset_bytes
            net.simd.multiply_matrices(&product, NULL)
            if net.itemsize == 4:
                finish_phase(state, self.phase, start, stop, <float*>state.gram)
            else:
                finish_phase(state, self.phase, start, stop, <double*>state.gram)

    cdef void apply_update(
        self, Py_ssize_t layer_index, Py_ssize_t first_unit, Py_ssize_t unit_count,
        double learning_rate, double decay, char* staging, const char* penalty_mask,
    ) noexcept nogil:
        """Subtract the last iterate from some units' weights. `staging` has their layout."""
        cdef const Net* net = self.net
        cdef const Layer* layer = net.layers + layer_index
        cdef OrthogonalizationState* state = self.states + layer_index
        cdef char* weights = layer.weights + first_unit * layer.stride * net.itemsize
        cdef char* iterate = state.iterates[self.phase_count // PHASES_PER_ITERATION % 2]
        cdef char* update = iterate + first_unit * state.stride * net.itemsize
        cdef double step_size = learning_rate * UPDATE_RMS * sqrt(state.row_count)
        if state.is_transposed:
            update = staging
            net.simd.transpose_matrix(
                staging, layer.stride, iterate + first_unit * net.itemsize, state.stride,
                state.row_count, unit_count, NULL)
        if net.itemsize == 4:
            subtract_update(
                layer, <float*>weights, <float*>update, <float*>penalty_mask, unit_count,
                step_size, decay)
        else:
            subtract_update(
                layer, <double*>weights, <double*>update, <double*>penalty_mask, unit_count,
                step_size, decay)


cdef void apply_nesterov_momentum(
    const UpdateStep* step, floating* weights, floating* gradient, floating* momentum,
    floating* penalty_mask, Py_ssize_t unit_count, Py_ssize_t stride,
) noexcept nogil:
    """Update `momentum`, and overwrite `gradient` with the direction of Nesterov's method."""
    cdef floating gradient_scale = step.gradient_scale
    cdef floating l2 = step.l2
    cdef floating beta = step.beta1
    cdef floating mean_gradient
    cdef Py_ssize_t unit, column, i
    for unit in range(unit_count):
        for column in range(stride):
            i = unit * stride + column
            mean_gradient = gradient[i] * gradient_scale + l2 * penalty_mask[column] * weights[i]
            momentum[i] = beta * momentum[i] + mean_gradient
            gradient[i] = beta * momentum[i] + mean_gradient


cdef void finish_phase(
    OrthogonalizationState* state, Py_ssize_t phase, Py_ssize_t start, Py_ssize_t stop,
    floating* gram,
) noexcept nogil:
    """Apply the elementwise operations that follow a product to its rows from `start` to `stop`."""
    cdef floating* polynomial = <floating*>state.polynomial
    cdef floating* squared_row_norms = <floating*>state.squared_row_norms
    cdef Py_ssize_t size = state.column_count
    cdef Py_ssize_t row, i
    cdef double squared_norm = 0
    cdef double gram_scale = 1
    if phase == GRAM_PHASE:
        for row in range(start, stop):
            squared_norm = 0
            for i in range(row * state.stride, row * state.stride + size):
                squared_norm += gram[i] * gram[i]
            squared_row_norms[row] = <floating>squared_norm
    if phase % PHASES_PER_ITERATION != POLYNOMIAL_PHASE:
        return
    if phase == POLYNOMIAL_PHASE:
        # The Frobenius norm of the Gram matrix bounds the largest squared singular value.
        for row in range(size):
            squared_norm += squared_row_norms[row]
        gram_scale = 1 / max(sqrt(squared_norm), MIN_GRAM_NORM)
    cdef floating linear = LINEAR * sqrt(gram_scale)
    cdef floating cubic = CUBIC * sqrt(gram_scale) * gram_scale
    cdef floating quintic = QUINTIC * sqrt(gram_scale) * gram_scale * gram_scale
    for row in range(start, stop):
        for i in range(row * state.stride, row * state.stride + size):
            polynomial[i] = cubic * gram[i] + quintic * polynomial[i]
        polynomial[row * state.stride + row] += linear


cdef void subtract_update(
    const Layer* layer, floating* weights, floating* update, floating* penalty_mask,
    Py_ssize_t unit_count, floating step_size, floating decay,
) noexcept nogil:
    cdef Py_ssize_t unit, column, i
    for unit in range(unit_count):
        for column in range(layer.input_count + 1):
            i = unit * layer.stride + column
            weights[i] -= decay * penalty_mask[column] * weights[i] + step_size * update[i]
