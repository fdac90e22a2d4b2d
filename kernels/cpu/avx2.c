/* The AVX2 path: tiles of up to 12 of the 16 registers, wider when there are fewer rows. */
#include "kernels/cpu/accumulate.h"

#ifdef __x86_64__
#include <immintrin.h>

/* The portable path shows TSan the same accesses; here they would only slow every test down. */
#define TARGET __attribute__((target("avx2,fma,f16c"), no_sanitize("thread")))
#define SPECIALISED TARGET __attribute__((always_inline)) static inline

enum { LANES = 8, TILE_ROWS = 6, TILE_REGISTERS = 12, PREFETCH_BYTES = 2048 };

SPECIALISED __m256 widen(const char *weights, enum value_type type) {
    if (type == VALUES_F32)
        return _mm256_load_ps((const float *)weights);
    __m128i packed = _mm_load_si128((const __m128i *)weights);
    return type == VALUES_BF16 ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16))
                               : _mm256_cvtph_ps(packed);
}

/* The last three arguments are constants at every call, so the loops unroll and the sums stay in registers.
 */
SPECIALISED void add_tile(const struct strip_block *block, size_t first_row, size_t first_column, size_t rows,
                          size_t vectors, enum value_type type) {
    const float *a = block->a + first_row * block->a_pitch;
    float *stored = block->sums + first_row * STRIP_COLUMNS + first_column;
    __m256 sums[TILE_REGISTERS];
#pragma GCC unroll 12
    for (size_t i = 0; i < rows * vectors; i++)
        sums[i] = type == VALUES_F32
                      ? _mm256_setzero_ps()
                      : _mm256_load_ps(stored + i / vectors * STRIP_COLUMNS + i % vectors * LANES);

    for (size_t k = 0; k < block->depth; k++) {
        const char *weights = block->b + (k * STRIP_COLUMNS + first_column) * value_bytes(type);
        __builtin_prefetch(weights + PREFETCH_BYTES);
#pragma GCC unroll 12
        for (size_t i = 0; i < rows * vectors; i++)
            sums[i] =
                _mm256_fmadd_ps(_mm256_set1_ps(a[i / vectors * block->a_pitch + k]),
                                widen(weights + i % vectors * LANES * value_bytes(type), type), sums[i]);
    }

#pragma GCC unroll 12
    for (size_t i = 0; i < rows * vectors; i++) {
        float *to = stored + i / vectors * STRIP_COLUMNS + i % vectors * LANES;
        _mm256_store_ps(to, type == VALUES_F32 ? _mm256_add_ps(_mm256_load_ps(to), sums[i]) : sums[i]);
    }
}

SPECIALISED void add_rows(const struct strip_block *block, size_t first_row, size_t rows, size_t vectors,
                          enum value_type type) {
    for (size_t column = 0; column < STRIP_COLUMNS; column += vectors * LANES)
        add_tile(block, first_row, column, rows, vectors, type);
}

SPECIALISED void add_tiles(const struct strip_block *block, enum value_type type) {
    for (size_t row = 0; row < block->rows; row += TILE_ROWS) {
        switch (block->rows - row) {
        case 1: add_rows(block, row, 1, 8, type); break;
        case 2: add_rows(block, row, 2, 4, type); break;
        case 3: add_rows(block, row, 3, 4, type); break;
        case 4: add_rows(block, row, 4, 2, type); break;
        case 5: add_rows(block, row, 5, 2, type); break;
        default: add_rows(block, row, TILE_ROWS, 2, type);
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

/* Every processor with these two has F16C as well. */
static bool available(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const struct accumulator accumulator_avx2 = {"avx2", available, add, 2};
#endif
