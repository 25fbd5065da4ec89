/* Loops that saturate one core's arithmetic units or memory bandwidth.
 * roofline.py compiles this file for the host CPU when the benchmark starts. */
#include <stddef.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

enum {
    ACCUMULATOR_COUNT = 12, /* Enough independent accumulators to hide instruction latency. */
    LANE_COUNT = VECTOR_BYTES / sizeof(float)
};

#define FOR_ALL_ACCUMULATORS(i) _Pragma("GCC unroll 12") for (int i = 0; i < ACCUMULATOR_COUNT; i++)

/* Volatile, so that the compiler can neither precompute nor eliminate the loops. */
volatile float optimization_barrier = 0.5f;

/* Run fused multiply-adds on registers only, and return the number of float32 operations. */
double run_multiply_adds(ptrdiff_t step_count) {
    const vector factor = optimization_barrier - (vector){0};
    vector sums[ACCUMULATOR_COUNT];
    FOR_ALL_ACCUMULATORS(i)
        sums[i] = factor * (float)i;
    for (ptrdiff_t step = 0; step < step_count; step++)
        FOR_ALL_ACCUMULATORS(i)
            sums[i] = sums[i] * factor + factor;
    FOR_ALL_ACCUMULATORS(i)
        for (int lane = 0; lane < LANE_COUNT; lane++)
            optimization_barrier = sums[i][lane] / 2;
    return 2.0 * step_count * ACCUMULATOR_COUNT * LANE_COUNT;
}

/* Read byte_count bytes of memory repeat_count times, as one stream per accumulator. */
void read_memory(const vector *memory, ptrdiff_t byte_count, ptrdiff_t repeat_count) {
    const ptrdiff_t stream_length = byte_count / VECTOR_BYTES / ACCUMULATOR_COUNT;
    vector sums[ACCUMULATOR_COUNT] = {0};
    for (; repeat_count > 0; repeat_count--)
        for (ptrdiff_t offset = 0; offset < stream_length; offset++)
            FOR_ALL_ACCUMULATORS(i)
                sums[i] += memory[i * stream_length + offset];
    volatile vector sink;
    FOR_ALL_ACCUMULATORS(i)
        sink = sums[i];
}
