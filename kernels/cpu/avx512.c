/* The AVX-512 path: tiles of up to six rows by a whole strip, in 24 of the 32 registers. */
#include "kernels/cpu/accumulate.h"

#ifdef __x86_64__
#include <immintrin.h>

/* The portable path shows TSan the same accesses; here they would only slow every test down. */
#define TARGET __attribute__((target("avx512f"), no_sanitize("thread")))
#define SPECIALISED TARGET __attribute__((always_inline)) static inline

enum { LANES = 16, VECTORS = STRIP_COLUMNS / LANES, TILE_ROWS = 6, PREFETCH_BYTES = 2048 };

SPECIALISED __m512 widen(const char *weights, enum value_type type) {
    if (type == VALUES_F32)
        return _mm512_load_ps((const float *)weights);
    __m256i packed = _mm256_load_si256((const __m256i *)weights);
    return type == VALUES_BF16 ? _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(packed), 16))
                               : _mm512_cvtph_ps(packed);
}

/* `rows` and `type` are constants at every call, so the loops unroll and the sums stay in registers. */
SPECIALISED void add_tile(const struct strip_block *block, size_t first_row, size_t rows,
                          enum value_type type) {
    const float *a = block->a + first_row * block->a_pitch;
    float *stored = block->sums + first_row * STRIP_COLUMNS;
    __m512 sums[TILE_ROWS * VECTORS];
#pragma GCC unroll 24
    for (size_t i = 0; i < rows * VECTORS; i++)
        sums[i] = type == VALUES_F32 ? _mm512_setzero_ps() : _mm512_load_ps(stored + i * LANES);

    for (size_t k = 0; k < block->depth; k++) {
        const char *weights = block->b + k * STRIP_COLUMNS * value_bytes(type);
#pragma GCC unroll 4
        for (size_t byte = 0; byte < STRIP_COLUMNS * value_bytes(type); byte += 64)
            __builtin_prefetch(weights + PREFETCH_BYTES + byte);
        __m512 b[VECTORS];
#pragma GCC unroll 4
        for (size_t i = 0; i < VECTORS; i++)
            b[i] = widen(weights + i * LANES * value_bytes(type), type);
#pragma GCC unroll 24
        for (size_t i = 0; i < rows * VECTORS; i++)
            sums[i] =
                _mm512_fmadd_ps(_mm512_set1_ps(a[i / VECTORS * block->a_pitch + k]), b[i % VECTORS], sums[i]);
    }

#pragma GCC unroll 24
    for (size_t i = 0; i < rows * VECTORS; i++) {
        float *to = stored + i * LANES;
        _mm512_store_ps(to, type == VALUES_F32 ? _mm512_add_ps(_mm512_load_ps(to), sums[i]) : sums[i]);
    }
}

SPECIALISED void add_tiles(const struct strip_block *block, enum value_type type) {
    for (size_t row = 0; row < block->rows; row += TILE_ROWS) {
        switch (block->rows - row) {
        case 1: add_tile(block, row, 1, type); break;
        case 2: add_tile(block, row, 2, type); break;
        case 3: add_tile(block, row, 3, type); break;
        case 4: add_tile(block, row, 4, type); break;
        case 5: add_tile(block, row, 5, type); break;
        default: add_tile(block, row, TILE_ROWS, type);
        }
    }
}

TARGET static void add(const struct strip_block *block) {
    switch (block->type) {
    case VALUES_F16: add_tiles(block, VALUES_F16); break;
    case VALUES_BF16: add_tiles(block, VALUES_BF16); break;
    case VALUES_F32: add_tiles(block, VALUES_F32); break;
    }
}

static bool available(void) {
    return __builtin_cpu_supports("avx512f");
}

const struct accumulator accumulator_avx512 = {"avx512", available, add, 1};
#endif
