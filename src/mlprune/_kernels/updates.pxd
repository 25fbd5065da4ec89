from cython cimport floating
from libc.math cimport pow, sqrt

from mlprune._kernels.layers cimport Layer
from mlprune._kernels.tile cimport UpdateStep

cdef enum UpdateRule:
    NO_UPDATE, ADAM, MOMENTUM, MUON

cdef void apply_momentum_step(
    const UpdateStep* step, double momentum, bint nesterov, floating* weights, floating* gradient,
    floating* velocity, floating* penalty_mask, Py_ssize_t unit_count, Py_ssize_t stride,
) noexcept nogil

cdef class GroupLasso:
    cdef const Py_ssize_t[::1] feature_groups
    cdef const double[::1] penalties
    cdef double[::1] squared_norms
    cdef double[::1] scratch

    cdef void shrink_weights(
        self, const Layer* layer, floating* weights, double learning_rate
    ) noexcept nogil


cdef inline void apply_bias_correction(UpdateStep* step, Py_ssize_t step_count) noexcept nogil:
    """Absorb Adam's bias correction of both moments into the learning rate and epsilon."""
    cdef double correction = sqrt(1 - pow(step.beta2, step_count))
    step.learning_rate *= correction / (1 - pow(step.beta1, step_count))
    step.epsilon *= correction

cdef class ParameterBounds:
    cdef tuple buffers
    cdef Py_ssize_t itemsize
    cdef char* lower
    cdef char* upper

    cdef void clip_values(self, char* values, Py_ssize_t start, Py_ssize_t count) noexcept nogil
