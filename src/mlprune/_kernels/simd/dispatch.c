/* Run-time selection of the instruction set, and control of the floating-point mode. */
#include <string.h>

#include "tile.h"

#define RETURN_KERNELS(set)                     \
    extern const SimdKernels kernels_##set##_4; \
    extern const SimdKernels kernels_##set##_8; \
    return itemsize == 4 ? &kernels_##set##_4 : &kernels_##set##_8

const SimdKernels *find_simd_kernels(const char *instruction_set, ptrdiff_t itemsize) {
#ifdef HAS_AVX512
    if (!strcmp(instruction_set, "avx512") && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        RETURN_KERNELS(avx512);
    }
#endif
#ifdef HAS_AVX2
    if (!strcmp(instruction_set, "avx2") && __builtin_cpu_supports("avx2") &&
        __builtin_cpu_supports("fma")) {
        RETURN_KERNELS(avx2);
    }
#endif
#ifdef HAS_BASELINE
    if (!strcmp(instruction_set, "baseline")) {
        RETURN_KERNELS(baseline);
    }
#endif
    return NULL;
}

#if defined(__x86_64__)
#include <xmmintrin.h>

unsigned long flush_subnormals(void) {
    unsigned state = _mm_getcsr();
    _mm_setcsr(state | _MM_FLUSH_ZERO_ON);
    return state;
}

void restore_subnormals(unsigned long state) {
    _mm_setcsr((unsigned)state);
}
#else
/* Other processors handle subnormals at full speed. */
unsigned long flush_subnormals(void) {
    return 0;
}

void restore_subnormals(unsigned long state) {
    (void)state;
}
#endif
