from mlprune._kernels.tile cimport PrefetchRange, SimdKernels, TileRow, activation

# A view of a two-dimensional float32 or float64 array. The caller must keep the array alive.
cdef struct MatrixView:
    char* data
    Py_ssize_t row_count
    Py_ssize_t column_count
    Py_ssize_t row_stride_bytes
    Py_ssize_t column_stride_bytes
    Py_ssize_t itemsize

# The nodes of a network are its inputs, followed by the units of each layer in order.
cdef struct Layer:
    Py_ssize_t input_count
    Py_ssize_t unit_count
    Py_ssize_t first_input  # a node index
    Py_ssize_t first_unit  # a node index
    char* weights  # [unit_count][stride], with the bias in column input_count
    Py_ssize_t stride
    char* transposed_weights  # [input_count + 1][transposed_stride]; null in trainable layers
    Py_ssize_t transposed_stride
    activation kind
    double parameter  # of the activation

cdef struct Net:
    const SimdKernels* simd
    Py_ssize_t itemsize
    Py_ssize_t tile_samples  # the number of samples in a full tile
    Py_ssize_t layer_count
    Py_ssize_t input_count
    Py_ssize_t output_count
    Py_ssize_t node_count
    Py_ssize_t weight_count  # including the biases
    Py_ssize_t max_width  # of the inputs and the layers
    Layer* layers
    Layer* output_layer
    const double* input_offsets  # null, or as SimdKernels.convert_columns takes them
    const double* input_factors
    const double* output_offsets
    const double* output_scales
    # The piecewise-linear functions of the scaled inputs. Each array is [input][knot_stride].
    const Py_ssize_t* knot_counts  # for each input; null if no input has a function
    Py_ssize_t knot_stride
    const char* knot_positions
    const char* knot_inverse_widths  # of the segment that starts at each knot
    char* knot_values  # the last part of PackedLayers.parameters

# The state of one tile of samples. The first four arrays are indexed by node.
cdef struct Workspace:
    TileRow* values
    TileRow* derivatives  # of the activations
    TileRow* deltas  # derivatives with respect to the pre-activations
    TileRow* second_derivatives  # of the activations; may be null
    TileRow* scratch
    Py_ssize_t sample_count
    # If this is not zero, the forward pass resumes in the last of that many leading layers, whose
    # pre-activations are already in `values`.
    Py_ssize_t precomputed_layer_count
    PrefetchRange prefetch_range  # prefetched during the products of the forward pass

cdef class PackedLayers:
    cdef Net net
    cdef readonly object dtype
    cdef readonly object parameters
    cdef readonly object knot_values  # a view of `parameters`, with a padded row for each input
    cdef readonly object output_dtype
    cdef list buffers  # keeps alive the arrays that `net` points to

    cdef void pack_knots(self, positions, values) except *

cdef MatrixView as_matrix_view(array) except *
cdef char* get_data_pointer(array) except? NULL
cdef allocate_aligned_zeros(Py_ssize_t size, dtype)
cdef Py_ssize_t compute_padded_stride(const Net* net, Py_ssize_t width) noexcept nogil
