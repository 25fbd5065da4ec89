# Declarations of the SIMD kernels. simd/tile.h documents them.

cdef extern from "simd/tile.h" nogil:
    enum:
        CACHE_LINE_BYTES
        TILE_ROW_BYTES
        UNITS_PER_CODE
        LOOKUP_VECTORS
        BITSET_SAMPLES
        PREFETCH_READ
        PREFETCH_TO_L2

    enum activation:
        IDENTITY, TANH, LOGISTIC, RELU, SOFTMAX, LEAKY_RELU, ELU, SOFTPLUS, GELU, GELU_TANH, SILU

    enum product_init:
        INIT_ZERO, INIT_BIAS, INIT_FROM_C

    enum product_epilogue:
        EPILOGUE_STORE, EPILOGUE_RELU, EPILOGUE_MULTIPLY, EPILOGUE_ADD_TO_DOUBLES

    enum elementwise_operation:
        MULTIPLY, ADD_PRODUCT, SUBTRACT, ADD

    ctypedef struct MatrixProduct:
        const void* a
        Py_ssize_t a_row_stride
        Py_ssize_t a_depth_stride
        const void* b
        Py_ssize_t b_stride
        void* c
        Py_ssize_t c_stride
        void* auxiliary
        Py_ssize_t row_count
        Py_ssize_t depth
        Py_ssize_t column_count
        product_init init
        product_epilogue epilogue

    ctypedef struct PrefetchRange:
        const char* next
        const char* end
        bint for_writing

    ctypedef struct ActivityBitset:
        pass

    enum statistic:
        STATISTIC_SUM, STATISTIC_SQUARES, STATISTIC_MIN_OR_ABS_SUM, STATISTIC_MAX

    enum:
        STATISTIC_COUNT

    ctypedef struct UpdateStep:
        double gradient_scale
        double l2
        double decay
        double learning_rate
        double beta1
        double beta2
        double epsilon

    ctypedef struct SimdKernels:
        Py_ssize_t lane_count
        Py_ssize_t itemsize
        void (*multiply_matrices)(const MatrixProduct*, PrefetchRange*) noexcept nogil
        void (*apply_activation)(
            activation, double, void*, void*, void*, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*apply_elementwise)(
            elementwise_operation, void*, const void*, const void*, Py_ssize_t) noexcept nogil
        void (*compute_secants)(
            void*, const void*, const void*, void*, void*, Py_ssize_t) noexcept nogil
        void (*update_summaries)(
            const void*, Py_ssize_t, Py_ssize_t, int, int, double*, double*,
            Py_ssize_t) noexcept nogil
        int (*transpose_matrix)(
            void*, Py_ssize_t, const void*, Py_ssize_t, Py_ssize_t, Py_ssize_t,
            const char*) noexcept nogil
        int (*convert_columns)(
            void*, const void*, Py_ssize_t, Py_ssize_t, Py_ssize_t, Py_ssize_t,
            const double*, const double*) noexcept nogil
        void (*convert_rows)(
            void*, const void*, Py_ssize_t, Py_ssize_t, Py_ssize_t, Py_ssize_t, Py_ssize_t,
            const double*, const double*) noexcept nogil
        void (*compute_dot_products)(
            void*, Py_ssize_t, const void*, const void*, Py_ssize_t, Py_ssize_t,
            int) noexcept nogil
        void (*encode_active_units)(void*, const void*, Py_ssize_t) noexcept nogil
        void (*multiply_by_lookup)(const MatrixProduct*, const void*) noexcept nogil
        void (*record_activity)(
            ActivityBitset*, const void*, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*add_pair_counts)(double*, const ActivityBitset*, Py_ssize_t) noexcept nogil
        void (*apply_adam_step)(
            const UpdateStep*, void*, const void*, void*, void*, const void*,
            Py_ssize_t, Py_ssize_t) noexcept nogil

    const SimdKernels* find_simd_kernels(const char*, Py_ssize_t)
    unsigned long flush_subnormals()
    void restore_subnormals(unsigned long)

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void*, int, int)

# One node's values for the samples of a tile, in either floating-point type. Scratch memory is
# addressed and sized in tile rows.
ctypedef struct TileRow:
    char bytes[TILE_ROW_BYTES]
