#include "proto/random_matrix.h"

#include <string.h>

enum { LANES = 8 };
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef float floats __attribute__((vector_size(4 * LANES)));

/* SplitMix64's output function. */
static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* Each value is the sum of four 16-bit uniform numbers, centred and scaled to variance one. All but the last
 * multiplication is exact, so every instruction set gives the same bits. */
__attribute__((always_inline)) static inline void fill(uint64_t key, uint32_t k, float *values) {
    const float scale = 0x1.bb67aep-16F; /* the square root of 3, over 2^16 */
    words columns = {0, 1, 2, 3, 4, 5, 6, 7};
    for (uint32_t i = 0; i < k; i += LANES, columns += LANES) {
        words x = (columns + (uint32_t)key) * 0x9e3779b1U;
        x = ((x ^ x >> 16) + (uint32_t)(key >> 32)) * 0x85ebca6bU;
        x = (x ^ x >> 13) * 0xc2b2ae35U;
        x ^= x >> 16;
        words y = (x ^ (uint32_t)key) * 0x2c1b3c6dU;
        y ^= y >> 15;
        integers sum = (integers)((x & 0xffff) + (x >> 16) + (y & 0xffff) + (y >> 16)) - 2 * 0xffff;
        floats group = __builtin_convertvector(sum, floats) * scale;
        if (k - i >= LANES)
            memcpy(values + i, &group, sizeof group);
        else
            memcpy(values + i, &group, (k - i) * sizeof *values);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void fill_avx2(uint64_t key, uint32_t k, float *values) {
    fill(key, k, values);
}
#endif

void random_matrix_row(uint64_t seed, uint64_t row, uint32_t k, float *values) {
    uint64_t key = scramble(scramble(seed) + (row + 1) * 0x9e3779b97f4a7c15U);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        fill_avx2(key, k, values);
        return;
    }
#endif
    fill(key, k, values);
}
