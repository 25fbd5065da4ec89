"""This module packs a network's weights in the layout that the SIMD kernels multiply."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree

from mlprune._kernels cimport tile
from mlprune._kernels.runtime cimport get_simd_kernels
from mlprune._kernels.tile cimport CACHE_LINE_BYTES, TILE_ROW_BYTES

cdef enum:
    CACHE_ALIASING_BYTES = 256  # rows at a multiple of this stride compete for the same cache sets

cdef dict ACTIVATION_KINDS = {
    "identity": tile.IDENTITY,
    "tanh": tile.TANH,
    "logistic": tile.LOGISTIC,
    "relu": tile.RELU,
    "softmax": tile.SOFTMAX,
    "leaky_relu": tile.LEAKY_RELU,
    "elu": tile.ELU,
    "softplus": tile.SOFTPLUS,
    "gelu": tile.GELU,
    "gelu_tanh": tile.GELU_TANH,
    "silu": tile.SILU,
}


cdef MatrixView as_matrix_view(array) except *:
    cdef Py_buffer buffer
    cdef MatrixView view
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    try:
        if buffer.ndim != 2 or buffer.itemsize not in (4, 8):
            raise ValueError(
                "array must be a two-dimensional float32 or float64 array, but has "
                f"ndim={buffer.ndim} and itemsize={buffer.itemsize}."
            )
        view = MatrixView(
            data=<char*>buffer.buf,
            row_count=buffer.shape[0],
            column_count=buffer.shape[1],
            row_stride_bytes=buffer.strides[0],
            column_stride_bytes=buffer.strides[1],
            itemsize=buffer.itemsize,
        )
    finally:
        PyBuffer_Release(&buffer)
    return view


cdef char* get_data_pointer(array) except? NULL:
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef char* data = <char*>buffer.buf
    PyBuffer_Release(&buffer)
    return data


cdef allocate_aligned_zeros(Py_ssize_t size, dtype):
    """Return an array of `size` zeros that starts at a cache line boundary."""
    array = np.zeros(size + CACHE_LINE_BYTES, dtype)
    cdef size_t padding_bytes = (-<size_t>get_data_pointer(array)) % CACHE_LINE_BYTES
    cdef Py_ssize_t start = padding_bytes // <size_t>array.itemsize
    return array[start:start + size]


cdef Py_ssize_t compute_padded_stride(const Net* net, Py_ssize_t width) noexcept nogil:
    """Round `width` up to whole vectors, avoiding multiples of CACHE_ALIASING_BYTES."""
    cdef Py_ssize_t lane_count = net.simd.lane_count
    cdef Py_ssize_t stride = (width + lane_count - 1) // lane_count * lane_count
    if stride * net.itemsize % CACHE_ALIASING_BYTES == 0:
        return stride + lane_count
    return stride


cdef class PackedLayers:
    """This class holds a network's weights in the kernels' layout.

    `activations` has a (name, parameter) pair for each layer. With `trainable`, each weight is
    stored only once, in `parameters`; otherwise each layer also has a transposed copy.
    `knot_positions` and `knot_values` are as in `Network`.
    """

    def __init__(
        self, weights, biases, activations, dtype, bint trainable=False, knot_positions=None,
        knot_values=None,
    ):
        cdef Net* net = &self.net
        cdef Layer* layer
        cdef Py_ssize_t index
        cdef Py_ssize_t padded_parameter_count = 0
        self.dtype = np.dtype(dtype)
        self.output_dtype = self.dtype
        self.buffers = []
        net.itemsize = self.dtype.itemsize
        net.simd = get_simd_kernels(net.itemsize)
        net.tile_samples = TILE_ROW_BYTES // net.itemsize
        net.layer_count = len(weights)
        net.layers = <Layer*>PyMem_RawCalloc(net.layer_count, sizeof(Layer))
        if net.layers == NULL:
            raise MemoryError
        net.output_layer = net.layers + net.layer_count - 1
        net.input_count = len(weights[0])
        net.node_count = net.input_count
        net.max_width = net.input_count
        for index in range(net.layer_count):
            layer = net.layers + index
            layer.input_count, layer.unit_count = weights[index].shape
            layer.first_input = net.node_count - layer.input_count
            layer.first_unit = net.node_count
            layer.stride = compute_padded_stride(net, layer.input_count + 1)
            layer.kind = ACTIVATION_KINDS[activations[index][0]]
            layer.parameter = activations[index][1]
            net.node_count += layer.unit_count
            net.weight_count += (layer.input_count + 1) * layer.unit_count
            net.max_width = max(net.max_width, layer.unit_count)
            padded_parameter_count += layer.unit_count * layer.stride
        net.output_count = net.output_layer.unit_count

        if knot_positions is not None:
            net.knot_stride = compute_padded_stride(net, knot_positions.shape[1] + 1)
        self.parameters = allocate_aligned_zeros(
            padded_parameter_count + net.input_count * net.knot_stride, dtype)
        if knot_positions is not None:
            self.knot_values = self.parameters[padded_parameter_count:].reshape(net.input_count, -1)
            self.pack_knots(knot_positions, knot_values)
        for index, view in enumerate(self.get_layer_views(self.parameters)):
            layer = net.layers + index
            view[:, :layer.input_count] = weights[index].T
            view[:, layer.input_count] = biases[index]
            layer.weights = get_data_pointer(view)
            if not trainable:
                layer.transposed_stride = compute_padded_stride(net, layer.unit_count)
                transposed = allocate_aligned_zeros(
                    (layer.input_count + 1) * layer.transposed_stride, dtype)
                transposed.reshape(layer.input_count + 1, -1)[:, :layer.unit_count] = view.T
                layer.transposed_weights = get_data_pointer(transposed)
                self.buffers.append(transposed)

    cdef void pack_knots(self, positions, values) except *:
        is_knot = ~np.isnan(positions)
        counts = is_knot.sum(axis=1, dtype=np.intp)
        width = positions.shape[1]
        tables = np.zeros((2, *self.knot_values.shape), self.dtype)
        np.copyto(tables[0, :, :width], positions, where=is_knot)
        np.copyto(self.knot_values[:, :width], values, where=is_knot)
        # Distinct positions may be equal after rounding to `dtype`.
        widths = np.diff(tables[0, :, :width])
        np.divide(1, widths, tables[1, :, :width - 1], where=widths > 0)
        self.buffers += [counts, tables]
        self.net.knot_counts = <Py_ssize_t*>get_data_pointer(counts)
        self.net.knot_positions = get_data_pointer(tables[0])
        self.net.knot_inverse_widths = get_data_pointer(tables[1])
        self.net.knot_values = get_data_pointer(self.knot_values)

    def __dealloc__(self):
        PyMem_RawFree(self.net.layers)

    def get_layer_views(self, array):
        """Return a view of each layer's part of `array`, which has the layout of `parameters`.

        A view has shape (unit_count, input_count + 1), with the biases in the last column.
        """
        cdef Layer layer
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t stop
        views = []
        for layer in self.net.layers[:self.net.layer_count]:
            stop = start + layer.unit_count * layer.stride
            padded_view = array[start:stop].reshape(layer.unit_count, -1)
            views.append(padded_view[:, :layer.input_count + 1])
            start += padded_view.size
        return views

    def set_scaling(
        self, input_offset, input_scale, output_offset, output_scale, use_float64_output
    ):
        """Set the affine scaling of the inputs and the outputs. Each vector may be None."""
        if input_offset is not None or input_scale is not None:
            scaling = _stack_scaling(input_offset, input_scale, self.net.input_count)
            self.buffers.append(scaling)
            scaling[1] = 1 / scaling[1]
            self.net.input_offsets = <double*>get_data_pointer(scaling)
            self.net.input_factors = self.net.input_offsets + self.net.input_count
        if output_offset is not None or output_scale is not None:
            scaling = _stack_scaling(output_offset, output_scale, self.net.output_count)
            self.buffers.append(scaling)
            self.net.output_offsets = <double*>get_data_pointer(scaling)
            self.net.output_scales = self.net.output_offsets + self.net.output_count
        if use_float64_output:
            self.output_dtype = np.dtype(np.float64)


def _stack_scaling(offset, scale, size):
    """Return `offset` and `scale` as the two rows of a float64 array. None means no scaling."""
    scaling = np.empty((2, size))
    scaling[0] = 0 if offset is None else offset
    scaling[1] = 1 if scale is None else scale
    return scaling
