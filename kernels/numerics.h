/* The parts of the arithmetic that the CPU and the GPU share. docs/precision.md states them for users. */
#ifndef KERNELS_NUMERICS_H
#define KERNELS_NUMERICS_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define NUMERICS static __host__ __device__ __forceinline__
#else
#define NUMERICS static inline
#endif

enum value_type { VALUES_F16, VALUES_BF16, VALUES_F32 };

NUMERICS uint32_t value_bytes(enum value_type type) {
    return type == VALUES_F32 ? 4 : 2;
}

/* A product with f32 weights takes K in chains of this many fused multiply-adds, each from +0, and adds the
 * chains' sums to +0 in ascending order. Chains can run side by side, and round less than one long chain. */
enum { F32_CHAIN_K = 128 };

/* A row's squares are summed as doubles. Value k goes to partial sum k / 8 % 128, each 32 partial sums are
 * folded in halves, and the four results are added in ascending order. */
enum { SQUARES_RUN = 8, SQUARES_SUMS = 128, SQUARES_FOLD = 32 };

/* The power of two by which an f32 row is multiplied before it is rounded to `type`; its sums are divided by
 * it afterwards. `largest` is the greatest of its values' bits, without their signs. It is 0 unless the row
 * would overflow, or is so small that subnormals would cost it digits. */
NUMERICS int row_shift(enum value_type type, uint32_t largest) {
    bool f16 = type == VALUES_F16;
    int exponent = (int)(largest >> 23) - 127;
    if (type == VALUES_F32 || largest == 0 || largest >= 0x7f800000)
        return 0;
    if (largest >= (f16 ? 0x477ff000U : 0x7f7f8000U)) /* the least that rounds to infinity */
        return (f16 ? 14 : 126) - exponent;
    if (exponent >= (f16 ? -8 : -100))
        return 0;
    /* The top of f16's range keeps the most of the small values; bf16 must leave room for its weights. */
    int shift = (f16 ? 14 : -64) - exponent;
    return shift < 126 ? shift : 126;
}

/* Rounding can take a cosine a little past 1. A NaN stays one. */
NUMERICS float clamp_cosine(float x) {
    return x > 1 ? 1 : x < -1 ? -1 : x;
}

#endif
