/* Matrix transposition in blocks of four columns. Where possible, the shuffles stay within 16-byte
 * lanes. */

typedef real quad __attribute__((vector_size(4 * REAL_BYTES)));
typedef real unaligned_quad
    __attribute__((vector_size(4 * REAL_BYTES), aligned(REAL_BYTES), may_alias));

/* A strip is loaded with four elements from each of one or two source rows. After the shuffles it
 * holds STRIP_LENGTH consecutive elements of one source column. */
#if REAL_BYTES == 4 && defined(__AVX__)
enum { STRIP_LENGTH = 8 };
#define STRIP_INDEX(index) (index + index / 4 * 4)
#define STRIP_INDICES(a, b, c, d)                                   \
    STRIP_INDEX(a), STRIP_INDEX(b), STRIP_INDEX(c), STRIP_INDEX(d), \
    STRIP_INDEX(a) + 4, STRIP_INDEX(b) + 4, STRIP_INDEX(c) + 4, STRIP_INDEX(d) + 4
#define LOAD_STRIP(source, stride)                                     \
    _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(source)), \
                         _mm_loadu_ps(source + 4 * stride), 1)
#else
enum { STRIP_LENGTH = 4 };
#define STRIP_INDICES(a, b, c, d) a, b, c, d
#define LOAD_STRIP(source, stride) (*(const unaligned_quad *)(source))
#endif

typedef real strip __attribute__((vector_size(STRIP_LENGTH * REAL_BYTES)));
typedef lane_int strip_mask __attribute__((vector_size(STRIP_LENGTH * REAL_BYTES)));
typedef real unaligned_strip
    __attribute__((vector_size(STRIP_LENGTH * REAL_BYTES), aligned(REAL_BYTES), may_alias));

/* Apply the same shuffle of four elements to each quad of two strips. */
#define SHUFFLE_QUADS(x, y, ...) SHUFFLE(strip_mask, x, y, STRIP_INDICES(__VA_ARGS__))

/* Transpose STRIP_LENGTH rows by four columns. Add zero times each element to `finite_check`, which
 * therefore becomes NaN unless all elements are finite. */
INLINE void transpose_block(real *target, ptrdiff_t target_stride, const real *source,
                            ptrdiff_t source_stride, strip *finite_check) {
    strip rows[4];
    UNROLL for (int row = 0; row < 4; row++) {
        rows[row] = LOAD_STRIP(source + row * source_stride, source_stride);
    }
    *finite_check += rows[0] * 0 + rows[1] * 0 + rows[2] * 0 + rows[3] * 0;
#if REAL_BYTES == 4
    const strip a = SHUFFLE_QUADS(rows[0], rows[1], 0, 4, 1, 5);
    const strip c = SHUFFLE_QUADS(rows[0], rows[1], 2, 6, 3, 7);
    const strip b = SHUFFLE_QUADS(rows[2], rows[3], 0, 4, 1, 5);
    const strip d = SHUFFLE_QUADS(rows[2], rows[3], 2, 6, 3, 7);
    const int second_row = 1;
    const int third_row = 2;
#else
    const strip a = SHUFFLE_QUADS(rows[0], rows[1], 0, 4, 2, 6);
    const strip c = SHUFFLE_QUADS(rows[0], rows[1], 1, 5, 3, 7);
    const strip b = SHUFFLE_QUADS(rows[2], rows[3], 0, 4, 2, 6);
    const strip d = SHUFFLE_QUADS(rows[2], rows[3], 1, 5, 3, 7);
    const int second_row = 2;
    const int third_row = 1;
#endif
    *(unaligned_strip *)target = SHUFFLE_QUADS(a, b, 0, 1, 4, 5);
    *(unaligned_strip *)(target + second_row * target_stride) = SHUFFLE_QUADS(a, b, 2, 3, 6, 7);
    *(unaligned_strip *)(target + third_row * target_stride) = SHUFFLE_QUADS(c, d, 0, 1, 4, 5);
    *(unaligned_strip *)(target + 3 * target_stride) = SHUFFLE_QUADS(c, d, 2, 3, 6, 7);
}

static int transpose_matrix(void *target_data, ptrdiff_t target_stride, const void *source_data,
                            ptrdiff_t source_stride, ptrdiff_t row_count, ptrdiff_t column_count,
                            const char *prefetch_address) {
    real *target = target_data;
    const real *source = source_data;
    int is_finite = 1;
    if (row_count < STRIP_LENGTH || column_count < 4) {
        if (row_count < column_count) {
            for (ptrdiff_t row = 0; row < row_count; row++, source += source_stride) {
                for (ptrdiff_t column = 0; column < column_count; column++) {
                    target[column * target_stride + row] = source[column];
                    const int is_element_finite =
                        __builtin_isfinite(target[column * target_stride + row]);
                    is_finite &= is_element_finite;
                }
            }
        } else {
            for (ptrdiff_t column = 0; column < column_count; column++, target += target_stride) {
                for (ptrdiff_t row = 0; row < row_count; row++) {
                    target[row] = source[row * source_stride + column];
                    const int is_element_finite = __builtin_isfinite(target[row]);
                    is_finite &= is_element_finite;
                }
            }
        }
        return is_finite;
    }

    strip finite_check = {0};
    /* A last block that would exceed the matrix is moved back to overlap the previous block. */
    for (ptrdiff_t next_column = 0; next_column < column_count; next_column += 4) {
        const ptrdiff_t column = next_column + 4 <= column_count ? next_column : column_count - 4;
        for (ptrdiff_t next_row = 0; next_row < row_count; next_row += STRIP_LENGTH) {
            const ptrdiff_t row =
                next_row + STRIP_LENGTH <= row_count ? next_row : row_count - STRIP_LENGTH;
            transpose_block(target + column * target_stride + row, target_stride,
                            source + row * source_stride + column, source_stride, &finite_check);
            UNROLL for (size_t line = 0;
                        prefetch_address && line < 4 * sizeof(strip) / CACHE_LINE_BYTES; line++) {
                __builtin_prefetch(prefetch_address, PREFETCH_READ, PREFETCH_TO_L2);
                prefetch_address += CACHE_LINE_BYTES;
            }
        }
    }
    for (int lane = 0; lane < STRIP_LENGTH; lane++) {
        is_finite &= finite_check[lane] == 0;
    }
    return is_finite;
}
