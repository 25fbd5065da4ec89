"""This module computes losses and their derivatives at the output layer."""

import numpy as np

from cython cimport floating
from libc.math cimport exp, log, logf, pow

from mlprune._kernels.layers cimport get_data_pointer
from mlprune._kernels.propagation cimport compute_preactivations, propagate_forward
from mlprune._kernels.tile cimport SOFTMAX, SOFTPLUS, TILE_ROW_BYTES

cdef double MAX_LOG_MEAN = 20  # keeps the squares of float32 gradients finite


cdef class Loss:
    """This class holds a kind of loss and its parameters."""

    def __init__(self, LossKind kind, double power=0, quantiles=()):
        self.quantiles = np.array(quantiles, np.float64)
        self.function = LossFunction(kind, power, <double*>get_data_pointer(self.quantiles))

    def __reduce__(self):
        return Loss, (self.function.kind, self.function.power, self.quantiles)

    cdef const LossFunction* bind(self, const Net* net) except NULL:
        """Return the function for the outputs of `net`. It is valid while this object lives."""
        if self.function.kind == PINBALL and len(self.quantiles) != net.output_count:
            raise ValueError(
                f"There are {len(self.quantiles)} quantiles for {net.output_count} outputs.")
        return &self.function


cdef inline double clip_log_mean(double output) noexcept nogil:
    return min(max(output, -MAX_LOG_MEAN), MAX_LOG_MEAN)


cdef double compute_tweedie_curvature(double power, double output) noexcept nogil:
    """Return the expected second derivative of the loss by `output`."""
    return exp((2 - power) * clip_log_mean(output))


cdef inline double compute_tweedie_loss(
    double power, double output, double target, double* derivative
) noexcept nogil:
    """Return half the deviance of `target` from the mean exp(`output`), and set `derivative`."""
    output = clip_log_mean(output)
    cdef double mean_term = exp((2 - power) * output)
    if target == 0:
        derivative[0] = mean_term
        return mean_term / (2 - power) if power < 2 else 0
    cdef double target_term = target * exp((1 - power) * output)
    derivative[0] = mean_term - target_term
    if power == 1:
        return target * (log(target) - output) + derivative[0]
    if power == 2:
        return output - log(target) - derivative[0]
    return (
        (pow(target, 2 - power) / (2 - power) - target_term) / (1 - power)
        + mean_term / (2 - power))


cdef void compute_losses(
    const Net* net, Workspace* workspace, const LossFunction* loss, const TileRow* targets,
    const TileRow* weights,
) noexcept nogil:
    """Run the forward pass, replace the outputs by their losses, and set the output deltas.

    The activations' derivatives are stored for the backward pass. `weights` is null or has a tile
    row for each output; for softmax, those rows must be equal.
    """
    cdef Py_ssize_t first_output = net.output_layer.first_unit
    cdef Py_ssize_t node
    if loss.kind == LOG_LOSS:
        propagate_forward(net, workspace, net.layer_count - 1, True)
        compute_preactivations(net, net.output_layer, workspace)
        # The deltas temporarily hold the logits.
        for node in range(first_output, net.node_count):
            workspace.deltas[node] = workspace.values[node]
        net.simd.apply_activation(
            SOFTMAX if net.output_layer.kind == SOFTMAX else SOFTPLUS, 1,
            workspace.values + first_output, workspace.derivatives + first_output, NULL,
            net.output_count, workspace.sample_count)
    else:
        propagate_forward(net, workspace, net.layer_count, True)
    if net.itemsize == 4:
        apply_loss(net, workspace, loss, <const float*>targets, <const float*>weights)
    else:
        apply_loss(net, workspace, loss, <const double*>targets, <const double*>weights)


cdef void apply_cross_entropy(
    const Net* net, Py_ssize_t sample_count, floating* probabilities, floating* logits,
    floating* scratch, const floating* targets,
) noexcept nogil:
    """Replace `probabilities` by losses and `logits` by deltas, with one logarithm per sample."""
    cdef Py_ssize_t stride = TILE_ROW_BYTES // sizeof(floating)
    cdef floating* max_logits = scratch
    cdef floating* max_probabilities = scratch + stride
    cdef floating* max_log_probabilities = max_probabilities  # computed in place
    cdef Py_ssize_t output, sample, i
    cdef floating loss
    for sample in range(stride):
        max_logits[sample] = logits[sample]
        max_probabilities[sample] = probabilities[sample]
    for output in range(1, net.output_count):
        for sample in range(stride):
            i = output * stride + sample
            max_logits[sample] = max(max_logits[sample], logits[i])
            max_probabilities[sample] = max(max_probabilities[sample], probabilities[i])
    for sample in range(sample_count):
        if floating is float:
            max_log_probabilities[sample] = logf(max_probabilities[sample])
        else:
            max_log_probabilities[sample] = log(max_probabilities[sample])
    for output in range(net.output_count):
        for sample in range(stride):
            i = output * stride + sample
            loss = targets[i] * (max_logits[sample] - logits[i] - max_log_probabilities[sample])
            logits[i] = probabilities[i] - targets[i]
            probabilities[i] = loss


cdef void apply_loss(
    const Net* net, Workspace* workspace, const LossFunction* loss, const floating* targets,
    const floating* weights,
) noexcept nogil:
    """Replace the output layer's values by weighted losses, and set its deltas."""
    cdef Py_ssize_t stride = TILE_ROW_BYTES // sizeof(floating)
    cdef Py_ssize_t value_count = net.output_count * stride
    cdef Py_ssize_t first_output = net.output_layer.first_unit
    cdef floating* values = <floating*>(workspace.values + first_output)
    cdef floating* deltas = <floating*>(workspace.deltas + first_output)
    cdef const floating* derivatives = <floating*>(workspace.derivatives + first_output)
    cdef floating error
    cdef floating quantile
    cdef double derivative
    cdef Py_ssize_t output, i
    if loss.kind == LOG_LOSS and net.output_layer.kind == SOFTMAX:
        apply_cross_entropy(
            net, workspace.sample_count, values, deltas, <floating*>workspace.scratch, targets)
    elif loss.kind == LOG_LOSS:
        # The loss is softplus(z) - y z, and its derivative is the probability minus the target y.
        for i in range(value_count):
            values[i] -= targets[i] * deltas[i]
            deltas[i] = derivatives[i] - targets[i]
    elif loss.kind == TWEEDIE:
        for output in range(net.output_count):
            for i in range(output * stride, (output + 1) * stride):
                # The lanes beyond the samples hold stale values, which need no logarithm.
                if i - output * stride < workspace.sample_count:
                    values[i] = compute_tweedie_loss(loss.power, values[i], targets[i], &derivative)
                    deltas[i] = derivative * derivatives[i]
                else:
                    deltas[i] = 0
    elif loss.kind == PINBALL:
        for output in range(net.output_count):
            quantile = loss.quantiles[output]
            for i in range(output * stride, (output + 1) * stride):
                error = values[i] - targets[i]
                deltas[i] = 1 - quantile if error > 0 else -quantile
                values[i] = deltas[i] * error
                deltas[i] *= derivatives[i]
    else:
        for i in range(value_count):
            error = values[i] - targets[i]
            values[i] = <floating>0.5 * error * error
            deltas[i] = error * derivatives[i]
    if weights != NULL:
        for i in range(value_count):
            values[i] *= weights[i]
            deltas[i] *= weights[i]
