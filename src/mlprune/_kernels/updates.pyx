"""This module defines the weight update rules. Adam's update is a SIMD kernel, in simd/tile.c."""

import numpy as np

from libc.math cimport sqrt

from mlprune._kernels.layers cimport get_data_pointer

cdef double MIN_SQUARED_NORM = 1e-60  # prevents a division by zero


cdef void apply_momentum_step(
    const UpdateStep* step, double momentum, bint nesterov, floating* weights, floating* gradient,
    floating* velocity, floating* penalty_mask, Py_ssize_t unit_count, Py_ssize_t stride,
) noexcept nogil:
    """Update `weights` and `velocity` by gradient descent with classical or Nesterov momentum."""
    cdef floating gradient_scale = step.gradient_scale
    cdef floating learning_rate = step.learning_rate
    cdef floating l2 = step.l2
    cdef floating velocity_decay = momentum
    cdef floating change
    cdef Py_ssize_t unit, column, i
    for unit in range(unit_count):
        for column in range(stride):
            i = unit * stride + column
            change = -learning_rate * (
                gradient[i] * gradient_scale + l2 * penalty_mask[column] * weights[i])
            velocity[i] = velocity_decay * velocity[i] + change
            weights[i] += velocity_decay * velocity[i] + change if nesterov else velocity[i]


cdef class GroupLasso:
    """This class applies the proximal operator of the group lasso to a layer's weights.

    `feature_groups` has the group index of each input, and `penalties` has one entry per group.
    """

    def __init__(self, feature_groups, penalties):
        self.feature_groups = feature_groups
        self.penalties = penalties
        self.squared_norms = np.empty(len(penalties))
        self.scratch = np.empty(len(feature_groups) + 1)

    cdef void shrink_weights(
        self, const Layer* layer, floating* weights, double learning_rate
    ) noexcept nogil:
        """Reduce the norm of each group's weights by `learning_rate` times the group's penalty."""
        cdef floating* input_squares = <floating*>&self.scratch[0]
        cdef floating* factors = input_squares  # reuses the memory
        cdef Py_ssize_t input_count = layer.input_count
        cdef Py_ssize_t stride = layer.stride
        cdef Py_ssize_t unit, node, group
        cdef floating weight
        cdef double threshold
        for node in range(input_count):
            input_squares[node] = 0
        for unit in range(layer.unit_count):
            for node in range(input_count):
                weight = weights[unit * stride + node]
                input_squares[node] += weight * weight
        self.squared_norms[:] = MIN_SQUARED_NORM
        for node in range(input_count):
            self.squared_norms[self.feature_groups[node]] += input_squares[node]
        for node in range(input_count):
            group = self.feature_groups[node]
            threshold = learning_rate * self.penalties[group]
            factors[node] = max(0.0, 1 - threshold / sqrt(self.squared_norms[group]))
        for unit in range(layer.unit_count):
            for node in range(input_count):
                weights[unit * stride + node] *= factors[node]


cdef class ParameterBounds:
    """This class projects parameters onto the box between the arrays `lower` and `upper`."""

    def __init__(self, lower, upper):
        self.buffers = (lower, upper)
        self.itemsize = lower.itemsize
        self.lower = get_data_pointer(lower)
        self.upper = get_data_pointer(upper)

    cdef void clip_values(self, char* values, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
        """Clip `count` values to the bounds from the index `start` on."""
        if self.itemsize == 4:
            clip(<float*>values, <float*>self.lower + start, <float*>self.upper + start, count)
        else:
            clip(<double*>values, <double*>self.lower + start, <double*>self.upper + start, count)


cdef void clip(floating* values, floating* lower, floating* upper, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = min(max(values[i], lower[i]), upper[i])
