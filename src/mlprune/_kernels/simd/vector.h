/* The vector type and its primitive operations, for one REAL_BYTES and one VECTOR_BYTES. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "tile.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 20")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define CONCAT_TOKENS(a, b, c) a##b##c
#define CONCAT(a, b, c) CONCAT_TOKENS(a, b, c)

#if REAL_BYTES == 4
typedef float real;
typedef int32_t lane_int;
typedef uint32_t lane_uint;
#define X86_SUFFIX _ps
#else
typedef double real;
typedef int64_t lane_int;
typedef uint64_t lane_uint;
#define X86_SUFFIX _pd
#endif

enum {
    LANES = VECTOR_BYTES / REAL_BYTES,
    TILE_SAMPLES = TILE_ROW_BYTES / REAL_BYTES,
    TILE_ROW_VECTORS = TILE_SAMPLES / LANES,
};

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_int mask __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_uint uint_vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec
    __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));

INLINE vec load(const real *source) {
    return *(const unaligned_vec *)source;
}

INLINE void store(real *target, vec value) {
    *(unaligned_vec *)target = value;
}

INLINE vec broadcast(real value) {
    return value - (vec){0};
}

/* Return `value` in the lanes where `condition` is set, and zero in the others. */
INLINE vec apply_mask(mask condition, vec value) {
    return (vec)(condition & (mask)value);
}

INLINE vec select_lanes(mask condition, vec if_true, vec if_false) {
    return (vec)((condition & (mask)if_true) | (~condition & (mask)if_false));
}

/* Return a mask in which the first `count` lanes are set. */
INLINE mask make_prefix_mask(lane_int count) {
    mask lane_indices;
    for (int lane = 0; lane < LANES; lane++) {
        lane_indices[lane] = lane;
    }
    return lane_indices < count;
}

INLINE mask make_sign_mask(void) {
    return (mask)broadcast(-0.0);
}

INLINE vec vector_abs(vec x) {
    return apply_mask(~make_sign_mask(), x);
}

#if defined(__x86_64__) && VECTOR_BYTES == 64 && defined(__AVX512F__)
#define X86_PREFIX _mm512_
#elif defined(__x86_64__) && VECTOR_BYTES == 32
#define X86_PREFIX _mm256_
#elif defined(__x86_64__) && VECTOR_BYTES == 16
#define X86_PREFIX _mm_
#endif

/* The compilers' vector extensions have no maximum, minimum or square root.
 * vector_max and vector_min propagate a NaN in their second argument. */
#if defined(X86_PREFIX)
#include <immintrin.h>

INLINE vec vector_max(vec a, vec b) {
    return CONCAT(X86_PREFIX, max, X86_SUFFIX)(a, b);
}

INLINE vec vector_min(vec a, vec b) {
    return CONCAT(X86_PREFIX, min, X86_SUFFIX)(a, b);
}

INLINE vec vector_sqrt(vec x) {
    return CONCAT(X86_PREFIX, sqrt, X86_SUFFIX)(x);
}
#else
INLINE vec vector_max(vec a, vec b) {
    return select_lanes(a > b, a, b);
}

INLINE vec vector_min(vec a, vec b) {
    return select_lanes(a < b, a, b);
}

INLINE vec vector_sqrt(vec x) {
    for (int lane = 0; lane < LANES; lane++) {
        x[lane] = __builtin_sqrt(x[lane]);
    }
    return x;
}
#endif

/* Add the first `count` lanes of `value` to as many doubles, or take the elementwise maximum. */
INLINE void accumulate_lanes(double *restrict target, vec value, ptrdiff_t count,
                             const int use_maximum) {
    real lanes[LANES];
    store(lanes, value);
    NO_UNROLL for (ptrdiff_t lane = 0; lane < count; lane++) {
        const double x = lanes[lane];
        double result;
        if (!use_maximum) {
            result = target[lane] + x;
        } else {
            result = target[lane] > x ? target[lane] : x;
        }
        target[lane] = result;
    }
}

/* Keep the accumulations in source order. GCC's own schedule spills or serializes them. */
#if defined(X86_PREFIX)
#define KEEP_IN_REGISTER(value) __asm__ volatile("" : "+v"(value))
#else
#define KEEP_IN_REGISTER(value)
#endif

/* LANE_INDICES expands to the list rule(0, argument), ..., rule(LANES - 1, argument). */
#define INDICES_2(rule, i, argument) rule((i), argument), rule((i + 1), argument)
#define INDICES_4(rule, i, argument) INDICES_2(rule, i, argument), INDICES_2(rule, i + 2, argument)
#define INDICES_8(rule, i, argument) INDICES_4(rule, i, argument), INDICES_4(rule, i + 4, argument)
#if VECTOR_BYTES / REAL_BYTES == 2
#define LANE_INDICES(rule, argument) INDICES_2(rule, 0, argument)
#elif VECTOR_BYTES / REAL_BYTES == 4
#define LANE_INDICES(rule, argument) INDICES_4(rule, 0, argument)
#elif VECTOR_BYTES / REAL_BYTES == 8
#define LANE_INDICES(rule, argument) INDICES_8(rule, 0, argument)
#else
#define LANE_INDICES(rule, argument) INDICES_8(rule, 0, argument), INDICES_8(rule, 8, argument)
#endif

/* Select lanes of the concatenation of x and y. The indices must be compile-time constants. */
#ifdef __clang__
#define SHUFFLE(index_type, x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(index_type, x, y, ...) __builtin_shuffle(x, y, (index_type){__VA_ARGS__})
#endif

/* Lane i of the result is lane rule(i, argument) of the concatenation of x and y. */
#define SHUFFLE_BY_RULE(x, y, rule, argument) SHUFFLE(mask, x, y, LANE_INDICES(rule, argument))
