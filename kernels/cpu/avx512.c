/* The AVX-512 path: tiles of up to six rows by a whole panel, in 24 of the 32 registers. */
#include "kernels/cpu/accumulate.h"

#ifdef __x86_64__
#include <immintrin.h>

/* The portable path shows TSan the same accesses; here they would only slow every test down. */
#define TARGET __attribute__((target("avx512f"), no_sanitize("thread")))
#define SPECIALISED TARGET __attribute__((always_inline)) static inline

enum { LANES = 16, VECTORS = PANEL_COLUMNS / LANES, TILE_ROWS = 6, PREFETCH_BYTES = 2048 };

SPECIALISED __m512 widen(const uint16_t *weights, bool bf16) {
    __m256i packed = _mm256_load_si256((const __m256i *)weights);
    return bf16 ? _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(packed), 16))
                : _mm512_cvtph_ps(packed);
}

/* `rows` and `bf16` are constants at every call, so the loops unroll and the sums stay in registers. */
SPECIALISED void add_tile(const struct panel_block *block, size_t first_row, size_t rows, bool bf16) {
    const float *a = block->a + first_row * block->a_pitch;
    float *stored = block->sums + first_row * PANEL_COLUMNS;
    __m512 sums[TILE_ROWS * VECTORS];
#pragma GCC unroll 24
    for (size_t i = 0; i < rows * VECTORS; i++)
        sums[i] = _mm512_load_ps(stored + i * LANES);

    for (size_t k = 0; k < block->depth; k++) {
        const uint16_t *weights = block->b + k * PANEL_COLUMNS;
        __builtin_prefetch((const char *)weights + PREFETCH_BYTES);
        __builtin_prefetch((const char *)weights + PREFETCH_BYTES + 64);
        __m512 b[VECTORS];
#pragma GCC unroll 4
        for (size_t i = 0; i < VECTORS; i++)
            b[i] = widen(weights + i * LANES, bf16);
#pragma GCC unroll 24
        for (size_t i = 0; i < rows * VECTORS; i++)
            sums[i] =
                _mm512_fmadd_ps(_mm512_set1_ps(a[i / VECTORS * block->a_pitch + k]), b[i % VECTORS], sums[i]);
    }

#pragma GCC unroll 24
    for (size_t i = 0; i < rows * VECTORS; i++)
        _mm512_store_ps(stored + i * LANES, sums[i]);
}

SPECIALISED void add_tiles(const struct panel_block *block, bool bf16) {
    for (size_t row = 0; row < block->rows; row += TILE_ROWS) {
        switch (block->rows - row) {
        case 1: add_tile(block, row, 1, bf16); break;
        case 2: add_tile(block, row, 2, bf16); break;
        case 3: add_tile(block, row, 3, bf16); break;
        case 4: add_tile(block, row, 4, bf16); break;
        case 5: add_tile(block, row, 5, bf16); break;
        default: add_tile(block, row, TILE_ROWS, bf16);
        }
    }
}

TARGET static void add(const struct panel_block *block) {
    if (block->bf16)
        add_tiles(block, true);
    else
        add_tiles(block, false);
}

static bool available(void) {
    return __builtin_cpu_supports("avx512f");
}

const struct accumulator accumulator_avx512 = {"avx512", available, add, 1};
#endif
