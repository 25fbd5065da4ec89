/* Matrix multiplication by microkernels, each of which accumulates up to six rows by a few vectors
 * of the result in registers. */

enum {
    MAX_ROWS = 6,
    /* A product that is one vector wide uses more rows, for enough independent accumulators. */
    SINGLE_VECTOR_ROWS = 8,
    MAX_VECTORS = 8,
    /* With MAX_ROWS rows, this many vectors fill the 32 or 16 registers. */
    FULL_VECTORS = VECTOR_BYTES == 64 ? 4 : 2,
    /* A panel of `b` of this depth stays in the L2 cache. */
    DEPTH_BLOCK = 1024,
    /* The steps of depth between prefetches, and the limit on cache lines in flight. */
    PREFETCH_INTERVAL = 32,
    MAX_PREFETCH_LINES = 20,
};

/* Loop over the accumulators [r][v], for the `row_count` and `vector_count` in scope. */
#define FOR_EACH_ACCUMULATOR                   \
    UNROLL for (int r = 0; r < row_count; r++) \
        UNROLL for (int v = 0; v < vector_count; v++)

/* The state of one call of multiply_matrices. */
typedef struct {
    MatrixProduct product;
    const real *bias;
    PrefetchRange *prefetch_range;
    ptrdiff_t prefetch_line_count; /* for each PREFETCH_INTERVAL */
} ProductContext;

INLINE void prefetch_lines(PrefetchRange *range, ptrdiff_t line_count) {
    const char *next = range->next;
    const char *end = range->end - next > CACHE_LINE_BYTES * line_count
                          ? next + CACHE_LINE_BYTES * line_count
                          : range->end;
    for (; next < end; next += CACHE_LINE_BYTES) {
        if (range->for_writing) {
            __builtin_prefetch(next, PREFETCH_WRITE, PREFETCH_TO_L2);
        } else {
            __builtin_prefetch(next, PREFETCH_READ, PREFETCH_TO_L2);
        }
    }
    range->next = next;
}

/* Compute the block of the result whose first element is c[row][column]. */
INLINE void run_microkernel(const ProductContext *context, ptrdiff_t row, ptrdiff_t column,
                            const int row_count, const int vector_count) {
    const MatrixProduct *product = &context->product;
    const ptrdiff_t a_row_stride = product->a_row_stride;
    const ptrdiff_t a_depth_stride = product->a_depth_stride;
    const ptrdiff_t b_stride = product->b_stride;
    const ptrdiff_t c_stride = product->c_stride;
    const ptrdiff_t c_offset = row * c_stride + column;
    const real *a = (const real *)product->a + row * a_row_stride;
    const real *b = (const real *)product->b + column;
    real *c = (real *)product->c + c_offset;
    vec sums[SINGLE_VECTOR_ROWS][MAX_VECTORS];

    if (product->init == INIT_ZERO) {
        FOR_EACH_ACCUMULATOR {
            sums[r][v] = broadcast(0);
        }
    } else if (product->init == INIT_BIAS) {
        FOR_EACH_ACCUMULATOR {
            sums[r][v] = broadcast(context->bias[(row + r) * a_row_stride]);
        }
    } else {
        FOR_EACH_ACCUMULATOR {
            sums[r][v] = load(c + r * c_stride + v * LANES);
        }
    }

    for (ptrdiff_t remaining_depth = product->depth; remaining_depth > 0;) {
        ptrdiff_t step_count = remaining_depth;
        if (context->prefetch_line_count) {
            step_count = remaining_depth < PREFETCH_INTERVAL + PREFETCH_INTERVAL / 2
                             ? remaining_depth
                             : PREFETCH_INTERVAL;
            prefetch_lines(context->prefetch_range, context->prefetch_line_count);
        }
        remaining_depth -= step_count;
        do {
            vec b_vectors[MAX_VECTORS];
            UNROLL for (int v = 0; v < vector_count; v++) {
                b_vectors[v] = load(b + v * LANES);
            }
            FOR_EACH_ACCUMULATOR {
                sums[r][v] += a[r * a_row_stride] * b_vectors[v];
                KEEP_IN_REGISTER(sums[r][v]);
            }
            a += a_depth_stride;
            b += b_stride;
        } while (--step_count);
    }

    if (product->epilogue == EPILOGUE_STORE) {
        FOR_EACH_ACCUMULATOR {
            store(c + r * c_stride + v * LANES, sums[r][v]);
        }
    } else if (product->epilogue == EPILOGUE_MULTIPLY) {
        const real *factors = (const real *)product->auxiliary + c_offset;
        FOR_EACH_ACCUMULATOR {
            store(c + r * c_stride + v * LANES,
                  sums[r][v] * load(factors + r * c_stride + v * LANES));
        }
    } else if (product->epilogue == EPILOGUE_RELU) {
        FOR_EACH_ACCUMULATOR {
            store(c + r * c_stride + v * LANES, vector_max(broadcast(0), sums[r][v]));
        }
        if (product->auxiliary) {
            real *derivatives = (real *)product->auxiliary + c_offset;
            FOR_EACH_ACCUMULATOR {
                store(derivatives + r * c_stride + v * LANES,
                      apply_mask(sums[r][v] > 0, broadcast(1)));
            }
        }
    } else {
        double *totals = (double *)product->c + c_offset;
        FOR_EACH_ACCUMULATOR {
            accumulate_lanes(totals + r * c_stride + v * LANES, sums[r][v], LANES, false);
        }
    }
}

/* Each shape is a separate function, so that it can use all the registers. The function computes
 * `block_count` horizontally adjacent blocks. */
#define DEFINE_MICROKERNEL(row_count, vector_count)                                     \
    static __attribute__((noinline)) void run_microkernel_##row_count##_##vector_count( \
        const ProductContext *restrict context, ptrdiff_t row, ptrdiff_t column,        \
        ptrdiff_t block_count) {                                                        \
        for (; block_count > 0; block_count--, column += vector_count * LANES) {        \
            run_microkernel(context, row, column, row_count, vector_count);             \
        }                                                                               \
    }
#define DEFINE_MICROKERNELS(row_count) \
    DEFINE_MICROKERNEL(row_count, 1)   \
    DEFINE_MICROKERNEL(row_count, 2)   \
    DEFINE_MICROKERNEL(row_count, 3)   \
    DEFINE_MICROKERNEL(row_count, 4)
DEFINE_MICROKERNELS(1)
DEFINE_MICROKERNELS(2)
DEFINE_MICROKERNELS(3)
DEFINE_MICROKERNELS(4)
DEFINE_MICROKERNELS(5)
DEFINE_MICROKERNELS(6)
DEFINE_MICROKERNEL(1, 8)
DEFINE_MICROKERNEL(8, 1)

typedef void Microkernel(const ProductContext *context, ptrdiff_t row, ptrdiff_t column,
                         ptrdiff_t block_count);

#define LIST_MICROKERNELS(row_count)                                   \
    {run_microkernel_##row_count##_1, run_microkernel_##row_count##_2, \
     run_microkernel_##row_count##_3, run_microkernel_##row_count##_4}

/* Compute `row_count` whole rows of the result. With fewer rows a block has more vectors, for
 * enough independent accumulators. */
INLINE void multiply_rows(const ProductContext *context, ptrdiff_t row, const int row_count) {
    /* Indexed by [row_count - 1][vector_count - 1]. */
    static Microkernel *const microkernels[MAX_ROWS][4] = {
        LIST_MICROKERNELS(1), LIST_MICROKERNELS(2), LIST_MICROKERNELS(3),
        LIST_MICROKERNELS(4), LIST_MICROKERNELS(5), LIST_MICROKERNELS(6),
    };
    const size_t block_vectors = row_count <= 2 ? 4 : FULL_VECTORS;
    size_t remaining_vectors = (context->product.column_count + LANES - 1) / LANES;
    size_t column = 0;
    if (row_count == 1 && remaining_vectors >= MAX_VECTORS) {
        run_microkernel_1_8(context, row, 0, remaining_vectors / MAX_VECTORS);
        column = remaining_vectors / MAX_VECTORS * MAX_VECTORS * LANES;
        remaining_vectors %= MAX_VECTORS;
    }
    /* Five vectors are faster as three and two than as four and one, so the last full block may
     * be narrowed to three vectors. */
    const size_t narrow_block_count =
        block_vectors == 4 && remaining_vectors % 4 == 1 && remaining_vectors > 4 ? 1 : 0;
    const size_t full_block_count = remaining_vectors / block_vectors - narrow_block_count;
    if (full_block_count) {
        microkernels[row_count - 1][block_vectors - 1](context, row, column, full_block_count);
    }
    column += full_block_count * block_vectors * LANES;
    remaining_vectors -= full_block_count * block_vectors;
    if (narrow_block_count) {
        microkernels[row_count - 1][2](context, row, column, 1);
    }
    if (remaining_vectors) {
        microkernels[row_count - 1][remaining_vectors - 3 * narrow_block_count - 1](
            context, row, column + 3 * narrow_block_count * LANES, 1);
    }
}

static void multiply_depth_block(const ProductContext *context) {
    ptrdiff_t row = 0;
    if (context->product.column_count <= LANES) {
        for (; context->product.row_count - row >= SINGLE_VECTOR_ROWS; row += SINGLE_VECTOR_ROWS) {
            run_microkernel_8_1(context, row, 0, 1);
        }
    }
    for (; context->product.row_count - row >= MAX_ROWS; row += MAX_ROWS) {
        multiply_rows(context, row, MAX_ROWS);
    }
    switch (context->product.row_count - row) {
    case 5:
        multiply_rows(context, row, 5);
        break;
    case 4:
        multiply_rows(context, row, 4);
        break;
    case 3:
        multiply_rows(context, row, 3);
        break;
    case 2:
        multiply_rows(context, row, 2);
        break;
    case 1:
        multiply_rows(context, row, 1);
        break;
    }
}

/* Compute a product of depth one, with EPILOGUE_MULTIPLY, on a full tile. Each backward pass starts
 * with such a product, which is too shallow to amortize the setup of a microkernel. */
static void compute_outer_product(const MatrixProduct *product) {
    const real *a = product->a;
    const real *b = product->b;
    const real *factors = product->auxiliary;
    real *c = product->c;
    const ptrdiff_t a_row_stride = product->a_row_stride;
    vec b_vectors[TILE_ROW_VECTORS];
    UNROLL for (int v = 0; v < TILE_ROW_VECTORS; v++) {
        b_vectors[v] = load(b + v * LANES);
    }
    for (ptrdiff_t remaining_rows = product->row_count; remaining_rows > 0;) {
        const real a_value = *a;
        UNROLL for (int v = 0; v < TILE_ROW_VECTORS; v++) {
            store(c + v * LANES, a_value * b_vectors[v] * load(factors + v * LANES));
        }
        remaining_rows--;
        a += a_row_stride;
        c += TILE_SAMPLES;
        factors += TILE_SAMPLES;
    }
}

static void multiply_matrices(const MatrixProduct *product, PrefetchRange *prefetch_range) {
    if (product->depth == 1 && product->init == INIT_ZERO &&
        product->epilogue == EPILOGUE_MULTIPLY && product->column_count == TILE_SAMPLES &&
        product->c_stride == TILE_SAMPLES) {
        compute_outer_product(product);
        return;
    }
    ProductContext context = {
        .product = *product,
        .bias = NULL,
        .prefetch_range = prefetch_range,
        .prefetch_line_count = 0,
    };
    if (product->init == INIT_BIAS) {
        context.bias = (const real *)product->a + product->depth * product->a_depth_stride;
    }
    if (prefetch_range && prefetch_range->next < prefetch_range->end) {
        /* Distribute the prefetches evenly over the product. */
        const ptrdiff_t microkernel_count =
            product->column_count <= LANES
                ? product->row_count / SINGLE_VECTOR_ROWS
                : product->row_count / MAX_ROWS *
                      (1 + (product->column_count - 1) / (FULL_VECTORS * LANES));
        const ptrdiff_t interval_count =
            microkernel_count * ((product->depth + PREFETCH_INTERVAL / 2) / PREFETCH_INTERVAL);
        context.prefetch_line_count = 1 + (prefetch_range->end - prefetch_range->next) /
                                              CACHE_LINE_BYTES / (interval_count + 1);
        if (context.prefetch_line_count > MAX_PREFETCH_LINES) {
            context.prefetch_line_count = MAX_PREFETCH_LINES;
        }
    }
    if (product->depth <= DEPTH_BLOCK || product->epilogue == EPILOGUE_ADD_TO_DOUBLES) {
        multiply_depth_block(&context);
        return;
    }
    const ptrdiff_t block_count = (product->depth + DEPTH_BLOCK - 1) / DEPTH_BLOCK;
    MatrixProduct *partial = &context.product;
    for (ptrdiff_t block = 0; block < block_count; block++) {
        const ptrdiff_t start = product->depth * block / block_count;
        partial->a = (const real *)product->a + start * product->a_depth_stride;
        partial->b = (const real *)product->b + start * product->b_stride;
        partial->depth = product->depth * (block + 1) / block_count - start;
        partial->init = block ? INIT_FROM_C : product->init;
        partial->epilogue = block + 1 < block_count ? EPILOGUE_STORE : product->epilogue;
        multiply_depth_block(&context);
    }
}
