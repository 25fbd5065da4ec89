/* The interface between the Cython loops and the SIMD kernels.
 *
 * A tile holds a few samples as [node][sample], in tile rows of TILE_ROW_BYTES each, so samples lie
 * across the vector lanes and no layer width needs padding. Strides count elements unless their
 * names end in `_bytes`. A function may read and write a row up to the end of its last vector.
 * No function allocates memory or starts a thread, and every sum has one fixed order.
 */
#ifndef MLPRUNE_TILE_H
#define MLPRUNE_TILE_H

#include <stddef.h>

#define CACHE_LINE_BYTES 64
#define TILE_ROW_BYTES 256
#define UNITS_PER_CODE 4
#define LOOKUP_VECTORS 4
#define BITSET_SAMPLES 512

/* The arguments of __builtin_prefetch. */
#define PREFETCH_READ 0
#define PREFETCH_WRITE 1
#define PREFETCH_TO_L2 2

enum activation {
    IDENTITY, TANH, LOGISTIC, RELU, SOFTMAX, LEAKY_RELU, ELU, SOFTPLUS, GELU, GELU_TANH, SILU
};

/* The initial value of a matrix product's accumulators. */
enum product_init {
    INIT_ZERO,
    INIT_BIAS, /* a row's bias is its entry k = depth of `a` */
    INIT_FROM_C
};

/* How a matrix product's accumulators are written to `c`. */
enum product_epilogue {
    EPILOGUE_STORE,
    EPILOGUE_RELU,          /* the derivatives go to `auxiliary` unless it is null */
    EPILOGUE_MULTIPLY,      /* elementwise, by `auxiliary` */
    EPILOGUE_ADD_TO_DOUBLES /* `c` points to doubles, whatever the tile's type */
};

enum elementwise_operation {
    MULTIPLY,    /* target = a * b */
    ADD_PRODUCT, /* target += a * b */
    SUBTRACT,    /* target = a - b */
    ADD          /* target = a + b */
};

/* c[row][column] = epilogue(init + sum over k of a[row][k] * b[k][column]) */
typedef struct {
    const void *a;
    ptrdiff_t a_row_stride;
    ptrdiff_t a_depth_stride;
    const void *b;
    ptrdiff_t b_stride;
    void *c;
    ptrdiff_t c_stride;
    void *auxiliary; /* has the layout of `c` */
    ptrdiff_t row_count;
    ptrdiff_t depth;
    ptrdiff_t column_count;
    enum product_init init;
    enum product_epilogue epilogue;
} MatrixProduct;

/* Memory to prefetch incrementally, interleaved with computation. `next` advances to `end`. */
typedef struct {
    const char *next;
    const char *end;
    int for_writing;
} PrefetchRange;

/* One bit for each of a ReLU unit's last BITSET_SAMPLES samples, set where the unit is active. */
typedef struct {
    unsigned long long words[BITSET_SAMPLES / 64];
} ActivityBitset;

/* A summary is four running statistics of one node over samples. Its two sums are of the values
 * minus a shift that is near their mean. Summaries are stored as [statistic][node]. The last two
 * statistics depend on whether the summary is of signed values or of magnitudes. */
enum statistic {
    STATISTIC_SUM,
    STATISTIC_SQUARES,
    STATISTIC_MIN_OR_ABS_SUM, /* values: the negated minimum; magnitudes: their sum */
    STATISTIC_MAX,            /* values: the maximum; magnitudes: the largest absolute value */
    STATISTIC_COUNT
};

/* The hyperparameters of one weight update. */
typedef struct {
    double gradient_scale;
    double l2;
    double decay;
    double learning_rate;
    double beta1;
    double beta2;
    double epsilon;
} UpdateStep;

/* The kernels for one instruction set and one floating-point type. */
typedef struct {
    ptrdiff_t lane_count;
    ptrdiff_t itemsize;

    /* Compute a matrix product. `prefetch_range` may be null. */
    void (*multiply_matrices)(const MatrixProduct *product, PrefetchRange *prefetch_range);

    /* Apply an activation in place. Either array of derivatives may be null. SOFTMAX writes
     * neither. */
    void (*apply_activation)(enum activation kind, double parameter, void *values,
                             void *derivatives, void *second_derivatives, ptrdiff_t node_count,
                             ptrdiff_t sample_count);

    /* Apply `operation` to whole tile rows. */
    void (*apply_elementwise)(enum elementwise_operation operation, void *target, const void *a,
                              const void *b, ptrdiff_t node_count);

    /* Replace each derivative by the slope of the secant from the previous point, unless the two
     * points are too close to resolve it. Then copy the current point to the previous one.
     * Operates on whole tile rows. */
    void (*compute_secants)(void *derivatives, const void *preactivations, const void *values,
                            void *previous_preactivations, void *previous_values,
                            ptrdiff_t node_count);

    /* Add a tile to its nodes' summaries. With `reset`, first initialize them and the shifts. */
    void (*update_summaries)(const void *tile, ptrdiff_t node_count, ptrdiff_t sample_count,
                             int use_magnitudes, int reset, double *shifts, double *summaries,
                             ptrdiff_t statistic_stride);

    /* Transpose exactly row_count by column_count elements, and return whether all are finite.
     * Unless `prefetch_address` is null, prefetch as many bytes from that address. */
    int (*transpose_matrix)(void *target, ptrdiff_t target_stride, const void *source,
                            ptrdiff_t source_stride, ptrdiff_t row_count, ptrdiff_t column_count,
                            const char *prefetch_address);

    /* Fill tile rows from contiguous columns of floats or doubles, and return whether all results
     * are finite. The result is (x - offset) * factor, computed in double; without `factors` it
     * is x - offset in the tile's type; without `offsets` it is x. Unused lanes are zeroed. */
    int (*convert_columns)(void *tile, const void *source, ptrdiff_t source_stride_bytes,
                           ptrdiff_t itemsize, ptrdiff_t node_count, ptrdiff_t sample_count,
                           const double *offsets, const double *factors);

    /* Convert as `convert_columns` does, but to contiguous rows. `offsets` requires `factors`. */
    void (*convert_rows)(void *target, const void *source, ptrdiff_t row_stride_bytes,
                         ptrdiff_t column_stride_bytes, ptrdiff_t itemsize, ptrdiff_t row_count,
                         ptrdiff_t column_count, const double *offsets, const double *factors);

    /* Add the dot product over samples of `factors` and nodes[j] to target[j * target_stride].
     * With `overwrite`, store it instead. */
    void (*compute_dot_products)(void *target, ptrdiff_t target_stride, const void *factors,
                                 const void *nodes, ptrdiff_t node_count, ptrdiff_t sample_count,
                                 int overwrite);

    /* Write one tile row of codes for each UNITS_PER_CODE units. A code identifies the subset of
     * those units whose derivative is positive. */
    void (*encode_active_units)(void *codes, const void *derivatives, ptrdiff_t unit_count);

    /* Set c[sample][column] to the sum of a[k] * b[k][column] over the sample's active units k.
     * `row_count` counts samples. A row of `c` has LOOKUP_VECTORS vectors; c_stride is ignored. */
    void (*multiply_by_lookup)(const MatrixProduct *product, const void *codes);

    /* Shift a whole tile of bits into each bitset, set where the derivative is positive. */
    void (*record_activity)(ActivityBitset *bitsets, const void *derivatives, ptrdiff_t unit_count,
                            ptrdiff_t sample_count);

    /* Add the size of each pair of bitsets' intersection to a row-major packed lower triangle. */
    void (*add_pair_counts)(double *counts, const ActivityBitset *bitsets, ptrdiff_t unit_count);

    /* Update `weights` by Adam. `penalty_mask` has one entry for each column: 1 where l2 and decay
     * apply, and 0 elsewhere. */
    void (*apply_adam_step)(const UpdateStep *step, void *weights, const void *gradient,
                            void *first_moment, void *second_moment, const void *penalty_mask,
                            ptrdiff_t row_count, ptrdiff_t stride);
} SimdKernels;

/* Return the kernels for floats of `itemsize` bytes, or null if this processor does not support
 * `instruction_set`. */
const SimdKernels *find_simd_kernels(const char *instruction_set, ptrdiff_t itemsize);

/* Flush subnormal results to zero on this thread. Return the state for restore_subnormals. */
unsigned long flush_subnormals(void);
void restore_subnormals(unsigned long state);

#endif
