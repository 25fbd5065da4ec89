/* The SIMD kernels. This file is compiled once for each REAL_BYTES and each INSTRUCTION_SET, with
 * that set's VECTOR_BYTES. tile.h documents the functions that it exports. */
#include "vector.h"

#include "activations.h"
#include "multiply.h"
#include "relu.h"
#include "reduce.h"
#include "transpose.h"

static void apply_elementwise(enum elementwise_operation operation, void *target, const void *a,
                              const void *b, ptrdiff_t node_count) {
#define STORE_ELEMENTWISE(expression)                                  \
    for (ptrdiff_t i = 0; i < node_count * TILE_SAMPLES; i += LANES) { \
        const vec x = load((const real *)a + i);                       \
        const vec y = load((const real *)b + i);                       \
        store((real *)target + i, expression);                         \
    }
    switch (operation) {
    case MULTIPLY:
        STORE_ELEMENTWISE(x * y)
        break;
    case ADD_PRODUCT:
        STORE_ELEMENTWISE(load((real *)target + i) + x * y)
        break;
    case SUBTRACT:
        STORE_ELEMENTWISE(x - y)
        break;
    case ADD:
        STORE_ELEMENTWISE(x + y)
        break;
    }
}

static void compute_secants(void *derivatives, const void *preactivations, const void *values,
                            void *previous_preactivations, void *previous_values,
                            ptrdiff_t node_count) {
    const real min_relative_step = REAL_BYTES == 4 ? 5e-4 : 1e-7;
    for (ptrdiff_t i = 0; i < node_count * TILE_SAMPLES; i += LANES) {
        const vec preactivation = load((const real *)preactivations + i);
        const vec value = load((const real *)values + i);
        const vec step = preactivation - load((real *)previous_preactivations + i);
        const vec previous_value = load((real *)previous_values + i);
        const mask is_resolved =
            vector_abs(step) >
            min_relative_step * vector_max(vector_abs(value), vector_abs(previous_value));
        const vec derivative = load((real *)derivatives + i);
        const vec secant = (value - previous_value) / step;
        store((real *)derivatives + i, select_lanes(is_resolved, secant, derivative));
        store((real *)previous_preactivations + i, preactivation);
        store((real *)previous_values + i, value);
    }
}

INLINE int convert_typed_columns(real *tile, const char *source, ptrdiff_t source_stride_bytes,
                                 const int is_double, ptrdiff_t node_count, ptrdiff_t sample_count,
                                 const double *offsets, const double *factors) {
#define READ_SAMPLE(i) (is_double ? ((const double *)source)[i] : ((const float *)source)[i])
    mask finite_check = {0};
    for (ptrdiff_t node = 0; node < node_count;
         node++, tile += TILE_SAMPLES, source += source_stride_bytes) {
        real *restrict target = tile;
        if (sample_count % LANES) {
            store(target + sample_count / LANES * LANES, broadcast(0));
        }
        if (offsets && !factors) {
            const real offset = offsets[node];
            for (ptrdiff_t i = 0; i < sample_count; i++) {
                target[i] = (real)READ_SAMPLE(i) - offset;
            }
        } else if (offsets) {
            const double offset = offsets[node];
            const double factor = factors[node];
            for (ptrdiff_t i = 0; i < sample_count; i++) {
                target[i] = (READ_SAMPLE(i) - offset) * factor;
            }
        } else {
            for (ptrdiff_t i = 0; i < sample_count; i++) {
                target[i] = READ_SAMPLE(i);
            }
        }
        /* x - x is zero only if x is finite. */
        for (ptrdiff_t i = 0; i < sample_count; i += LANES) {
            finite_check |= (mask)(load(target + i) - load(target + i));
        }
    }
    lane_int non_finite_bits = 0;
    for (int lane = 0; lane < LANES; lane++) {
        non_finite_bits |= finite_check[lane];
    }
    return !non_finite_bits;
}

static int convert_columns(void *tile, const void *source, ptrdiff_t source_stride_bytes,
                           ptrdiff_t itemsize, ptrdiff_t node_count, ptrdiff_t sample_count,
                           const double *offsets, const double *factors) {
/* Constant arguments specialize the inlined loop. */
#define CONVERT_COLUMNS(is_double, sample_count)                                                  \
    convert_typed_columns(tile, source, source_stride_bytes, is_double, node_count, sample_count, \
                          offsets, factors)
    if (itemsize == REAL_BYTES && sample_count == TILE_SAMPLES) {
        return CONVERT_COLUMNS(REAL_BYTES == 8, TILE_SAMPLES);
    }
    return itemsize == 8 ? CONVERT_COLUMNS(1, sample_count) : CONVERT_COLUMNS(0, sample_count);
}

INLINE void convert_row(real *restrict target, const char *source, ptrdiff_t stride_bytes,
                        const int is_double, ptrdiff_t column_count, const double *offsets,
                        const double *factors) {
#define READ_COLUMN(i)                                        \
    (is_double ? *(const double *)(source + i * stride_bytes) \
               : *(const float *)(source + i * stride_bytes))
    if (offsets) {
        for (ptrdiff_t i = 0; i < column_count; i++) {
            target[i] = (READ_COLUMN(i) - offsets[i]) * factors[i];
        }
    } else {
        for (ptrdiff_t i = 0; i < column_count; i++) {
            target[i] = READ_COLUMN(i);
        }
    }
}

static void convert_rows(void *target, const void *source, ptrdiff_t row_stride_bytes,
                         ptrdiff_t column_stride_bytes, ptrdiff_t itemsize, ptrdiff_t row_count,
                         ptrdiff_t column_count, const double *offsets, const double *factors) {
#define CONVERT_ROW(stride_bytes, is_double)                                            \
    convert_row((real *)target + row * column_count,                                    \
                (const char *)source + row * row_stride_bytes, stride_bytes, is_double, \
                column_count, offsets, factors)
    for (ptrdiff_t row = 0; row < row_count; row++) {
        if (column_stride_bytes != itemsize) {
            CONVERT_ROW(column_stride_bytes, itemsize == 8);
        } else if (itemsize == 8) {
            CONVERT_ROW(8, 1);
        } else {
            CONVERT_ROW(4, 0);
        }
    }
}

/* Adam (Kingma and Ba, 2015), with decoupled weight decay (Loshchilov and Hutter, 2019). */
static void apply_adam_step(const UpdateStep *step, void *weights, const void *gradient,
                            void *first_moment, void *second_moment, const void *penalty_mask,
                            ptrdiff_t row_count, ptrdiff_t stride) {
    const real gradient_scale = step->gradient_scale;
    const real l2 = step->l2;
    const real decay = step->decay;
    const real learning_rate = step->learning_rate;
    const real epsilon = step->epsilon;
    const real beta1 = step->beta1;
    const real one_minus_beta1 = 1 - step->beta1;
    const real beta2 = step->beta2;
    const real one_minus_beta2 = 1 - step->beta2;
    real *w = weights;
    real *m = first_moment;
    real *v = second_moment;
    for (ptrdiff_t row_start = 0; row_start < row_count * stride; row_start += stride) {
        for (ptrdiff_t column = 0; column < stride; column += LANES) {
            const ptrdiff_t i = row_start + column;
            const vec weight = load(w + i);
            const vec penalized = weight * load((const real *)penalty_mask + column);
            const vec g = load((const real *)gradient + i) * gradient_scale + l2 * penalized;
            const vec mean = beta1 * load(m + i) + one_minus_beta1 * g;
            const vec mean_square = beta2 * load(v + i) + one_minus_beta2 * g * g;
            store(m + i, mean);
            store(v + i, mean_square);
            store(w + i, weight - decay * penalized -
                             learning_rate * mean / (vector_sqrt(mean_square) + epsilon));
        }
    }
}

const SimdKernels CONCAT(kernels_, CONCAT(INSTRUCTION_SET, _, REAL_BYTES), ) = {
    .lane_count = LANES,
    .itemsize = REAL_BYTES,
    .multiply_matrices = multiply_matrices,
    .apply_activation = apply_activation,
    .apply_elementwise = apply_elementwise,
    .compute_secants = compute_secants,
    .update_summaries = update_summaries,
    .transpose_matrix = transpose_matrix,
    .convert_columns = convert_columns,
    .convert_rows = convert_rows,
    .compute_dot_products = compute_dot_products,
    .encode_active_units = encode_active_units,
    .multiply_by_lookup = multiply_by_lookup,
    .record_activity = record_activity,
    .add_pair_counts = add_pair_counts,
    .apply_adam_step = apply_adam_step,
};
