/* The AVX2 path: tiles of up to 12 of the 16 registers, wider when there are fewer rows. */
#include "kernels/cpu/accumulate.h"

#ifdef __x86_64__
#include <immintrin.h>

/* The portable path shows TSan the same accesses; here they would only slow every test down. */
#define TARGET __attribute__((target("avx2,fma,f16c"), no_sanitize("thread")))
#define SPECIALISED TARGET __attribute__((always_inline)) static inline

enum { LANES = 8, TILE_ROWS = 6, TILE_REGISTERS = 12, PREFETCH_BYTES = 2048 };

SPECIALISED __m256 widen(const uint16_t *weights, bool bf16) {
    __m128i packed = _mm_load_si128((const __m128i *)weights);
    return bf16 ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16))
                : _mm256_cvtph_ps(packed);
}

/* The last three arguments are constants at every call, so the loops unroll and the sums stay in registers.
 */
SPECIALISED void add_tile(const struct panel_block *block, size_t first_row, size_t first_column, size_t rows,
                          size_t vectors, bool bf16) {
    const float *a = block->a + first_row * block->a_pitch;
    float *stored = block->sums + first_row * PANEL_COLUMNS + first_column;
    __m256 sums[TILE_REGISTERS];
#pragma GCC unroll 12
    for (size_t i = 0; i < rows * vectors; i++)
        sums[i] = _mm256_load_ps(stored + i / vectors * PANEL_COLUMNS + i % vectors * LANES);

    for (size_t k = 0; k < block->depth; k++) {
        const uint16_t *weights = block->b + k * PANEL_COLUMNS + first_column;
        __builtin_prefetch((const char *)weights + PREFETCH_BYTES);
#pragma GCC unroll 12
        for (size_t i = 0; i < rows * vectors; i++)
            sums[i] = _mm256_fmadd_ps(_mm256_set1_ps(a[i / vectors * block->a_pitch + k]),
                                      widen(weights + i % vectors * LANES, bf16), sums[i]);
    }

#pragma GCC unroll 12
    for (size_t i = 0; i < rows * vectors; i++)
        _mm256_store_ps(stored + i / vectors * PANEL_COLUMNS + i % vectors * LANES, sums[i]);
}

SPECIALISED void add_rows(const struct panel_block *block, size_t first_row, size_t rows, size_t vectors,
                          bool bf16) {
    for (size_t column = 0; column < PANEL_COLUMNS; column += vectors * LANES)
        add_tile(block, first_row, column, rows, vectors, bf16);
}

SPECIALISED void add_tiles(const struct panel_block *block, bool bf16) {
    for (size_t row = 0; row < block->rows; row += TILE_ROWS) {
        switch (block->rows - row) {
        case 1: add_rows(block, row, 1, 8, bf16); break;
        case 2: add_rows(block, row, 2, 4, bf16); break;
        case 3: add_rows(block, row, 3, 4, bf16); break;
        case 4: add_rows(block, row, 4, 2, bf16); break;
        case 5: add_rows(block, row, 5, 2, bf16); break;
        default: add_rows(block, row, TILE_ROWS, 2, bf16);
        }
    }
}

TARGET static void add(const struct panel_block *block) {
    if (block->bf16)
        add_tiles(block, true);
    else
        add_tiles(block, false);
}

/* Every processor with these two has F16C as well. */
static bool available(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const struct accumulator accumulator_avx2 = {"avx2", available, add, 2};
#endif
