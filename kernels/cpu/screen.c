#include "kernels/cpu/screen.h"

#include <string.h>

#define INLINE __attribute__((always_inline)) static inline

/* The loops over SCORE_SUMS lanes are there for the compiler to vectorise. */
static float fold(float sums[SCORE_SUMS]) {
    for (uint32_t half = SCORE_SUMS / 2; half > 0; half /= 2)
        for (uint32_t j = 0; j < half; j++)
            sums[j] += sums[j + half];
    return sums[0];
}

static float dot(const float *a, const float *b, uint32_t pitch) {
    float sums[SCORE_SUMS] = {0};
    for (size_t i = 0; i < pitch; i += SCORE_SUMS)
        for (size_t j = 0; j < SCORE_SUMS; j++)
            sums[j] += a[i + j] * b[i + j];
    return fold(sums);
}

/* Leaves the residual in `vector`. */
static struct screen_measures take_residual(enum metric metric, float *restrict vector,
                                            const float *restrict centre, uint32_t pitch) {
    float along = metric == METRIC_L2 ? 1 : dot(vector, centre, pitch);
    float largest[SCORE_SUMS] = {0};
    for (size_t i = 0; i < pitch; i += SCORE_SUMS) {
        for (size_t j = 0; j < SCORE_SUMS; j++) {
            vector[i + j] -= along * centre[i + j];
            largest[j] = fabsf(vector[i + j]) > largest[j] ? fabsf(vector[i + j]) : largest[j];
        }
    }
    struct screen_measures measures = {.along = metric == METRIC_L2 ? dot(vector, vector, pitch) : along};
    for (size_t j = 0; j < SCORE_SUMS; j++)
        measures.largest = largest[j] > measures.largest ? largest[j] : measures.largest;
    if (!screen_takes(metric, measures.along, measures.largest))
        memset(vector, 0, pitch * sizeof *vector);
    return measures;
}

/* Leaves whole numbers of steps in `residual`. */
static void round_residual(float *residual, uint32_t pitch, struct screen_measures *measures) {
    float step = screen_step(measures->largest), inverse = 1 / step;
    float errors[SCORE_SUMS] = {0}, lengths[SCORE_SUMS] = {0};
    for (size_t i = 0; i < pitch; i += SCORE_SUMS) {
        for (size_t j = 0; j < SCORE_SUMS; j++) {
            float steps = screen_round(residual[i + j], inverse);
            float rounded = steps * step, error = residual[i + j] - rounded;
            errors[j] += error * error;
            lengths[j] += rounded * rounded;
            residual[i + j] = steps;
        }
    }
    measures->error_squares = fold(errors);
    measures->rounded_squares = fold(lengths);
}

void screen_round_row(enum metric metric, float *vector, const float *centre, uint32_t pitch,
                      struct screen_block *block, uint32_t row) {
    struct screen_measures measures = take_residual(metric, vector, centre, pitch);
    round_residual(vector, pitch, &measures);
    for (size_t i = 0; i < pitch; i += SCORE_SUMS) {
        uint8_t bytes[SCORE_SUMS];
        for (size_t j = 0; j < SCORE_SUMS; j++)
            bytes[j] = (uint8_t)((int32_t)vector[i + j] + 128);
        for (size_t j = 0; j < SCORE_SUMS; j += 4)
            memcpy(block->values[(i + j) / 4][row], bytes + j, 4);
    }
    struct screen_row summary = screen_row_of(metric, measures);
    block->step[row] = summary.step;
    block->along[row] = summary.along;
    block->error[row] = summary.error;
    block->length[row] = summary.length;
}

void screen_round_query(enum metric metric, float *vector, const float *centre, uint32_t pitch,
                        struct screen_probe *probe) {
    struct screen_measures measures = take_residual(metric, vector, centre, pitch);
    float residual_squares = dot(vector, vector, pitch);
    round_residual(vector, pitch, &measures);
    probe->bound = screen_query_of(metric, pitch, measures, residual_squares);
    probe->total = 0;
    for (size_t i = 0; i < pitch; i++) {
        probe->values[i] = (int8_t)vector[i];
        probe->total += (int32_t)vector[i];
    }
}

INLINE uint64_t bound(const struct screen_block *restrict block, const struct screen_query *query,
                      const int32_t *restrict products, float bar, float *restrict uppers) {
    struct screen_query own = *query;
    int32_t any = 0;
    for (size_t i = 0; i < SCREEN_ROWS; i++) {
        struct screen_row row = {block->step[i], block->along[i], block->error[i], block->length[i]};
        uppers[i] = screen_estimate(own, row, products[i]) + screen_slack(own, row);
        any |= -(uppers[i] >= bar);
    }
    uint64_t reached = 0;
    for (size_t i = 0; any != 0 && i < SCREEN_ROWS; i++)
        reached |= (uint64_t)(uppers[i] >= bar) << i;
    return reached;
}

static uint64_t bound_portable(const struct screen_block *block, const struct screen_query *query,
                               const int32_t *products, float bar, float *uppers) {
    return bound(block, query, products, bar, uppers);
}

static uint64_t within_portable(const int64_t *keys, int64_t low, int64_t high) {
    uint64_t inside = 0;
    for (size_t i = 0; i < SCREEN_ROWS; i++)
        inside |= (uint64_t)((keys[i] >= low) & (keys[i] <= high)) << i;
    return inside;
}

static void multiply_portable(const struct screen_block *block, uint32_t pitch,
                              const struct screen_probe *const *probes, uint32_t count,
                              int32_t products[][SCREEN_ROWS]) {
    for (uint32_t query = 0; query < count; query++) {
        int32_t sums[SCREEN_ROWS] = {0};
        for (size_t i = 0; i < pitch / 4; i++) {
            const int8_t *four = probes[query]->values + 4 * i;
            for (size_t row = 0; row < SCREEN_ROWS; row++) {
                const uint8_t *values = block->values[i][row];
                sums[row] +=
                    values[0] * four[0] + values[1] * four[1] + values[2] * four[2] + values[3] * four[3];
            }
        }
        for (size_t row = 0; row < SCREEN_ROWS; row++)
            products[query][row] = sums[row] - 128 * probes[query]->total;
    }
}

#ifdef __x86_64__
#include <immintrin.h>

/* The portable path shows TSan the same accesses; here they would only slow every test down. */
#define AVX2 __attribute__((target("avx2"), no_sanitize("thread")))
#define AVX512 __attribute__((target("avx512f,avx512vnni"), no_sanitize("thread")))

enum { PREFETCH_BYTES = 4096 };

/* Calls `function` with the count as a constant, so that its loops unroll and its sums stay in registers. */
#define WITH_COUNT(function)                                                                                 \
    switch (count) {                                                                                         \
    case 1: function(block, pitch, probes, 1, products); break;                                              \
    case 2: function(block, pitch, probes, 2, products); break;                                              \
    case 3: function(block, pitch, probes, 3, products); break;                                              \
    case 4: function(block, pitch, probes, 4, products); break;                                              \
    case 5: function(block, pitch, probes, 5, products); break;                                              \
    default: function(block, pitch, probes, SCREEN_QUERIES, products);                                       \
    }

INLINE int32_t four_values(const struct screen_probe *probe, size_t i) {
    int32_t four;
    memcpy(&four, probe->values + 4 * i, sizeof four);
    return four;
}

AVX512 INLINE void multiply_some_avx512(const struct screen_block *block, uint32_t pitch,
                                        const struct screen_probe *const *probes, size_t count,
                                        int32_t products[][SCREEN_ROWS]) {
    __m512i sums[SCREEN_QUERIES * 4];
#pragma GCC unroll 24
    for (size_t j = 0; j < count * 4; j++)
        sums[j] = _mm512_set1_epi32(-128 * probes[j / 4]->total);
    for (size_t i = 0; i < pitch / 4; i++) {
        __m512i rows[4];
#pragma GCC unroll 4
        for (size_t j = 0; j < 4; j++) {
            rows[j] = _mm512_load_si512(block->values[i][16 * j]);
            __builtin_prefetch(block->values[i][16 * j] + PREFETCH_BYTES);
        }
#pragma GCC unroll 24
        for (size_t j = 0; j < count * 4; j++) {
            /* As an intrinsic, GCC 12 copies every sum to another register and back. */
            __asm__("vpdpbusd %2, %1, %0"
                    : "+v"(sums[j])
                    : "v"(rows[j % 4]), "v"(_mm512_set1_epi32(four_values(probes[j / 4], i))));
        }
    }
#pragma GCC unroll 24
    for (size_t j = 0; j < count * 4; j++)
        _mm512_storeu_si512(&products[j / 4][j % 4 * 16], sums[j]);
}

AVX512 static void multiply_avx512(const struct screen_block *block, uint32_t pitch,
                                   const struct screen_probe *const *probes, uint32_t count,
                                   int32_t products[][SCREEN_ROWS]){WITH_COUNT(multiply_some_avx512)}

AVX512 static uint64_t bound_avx512(const struct screen_block *block, const struct screen_query *query,
                                    const int32_t *products, float bar, float *uppers) {
    return bound(block, query, products, bar, uppers);
}

/* AVX2 adds pairs of products in 16 bits, which is safe only with the row's sign moved to the query. */
AVX2 INLINE void multiply_some_avx2(const struct screen_block *block, uint32_t pitch,
                                    const struct screen_probe *const *probes, size_t count,
                                    int32_t products[][SCREEN_ROWS]) {
    for (size_t first = 0; first < SCREEN_ROWS; first += 8) {
        __m256i sums[SCREEN_QUERIES] = {0};
        for (size_t i = 0; i < pitch / 4; i++) {
            __m256i rows =
                _mm256_load_si256((const __m256i *)block->values[i][first]) ^ _mm256_set1_epi8(-128);
            __m256i magnitudes = _mm256_abs_epi8(rows);
            /* The eight sweeps fetch the next block between them, in order. */
            __builtin_prefetch((const char *)block + screen_block_bytes(pitch) + first * pitch + 32 * i);
#pragma GCC unroll 6
            for (size_t j = 0; j < count; j++) {
                __m256i query = _mm256_sign_epi8(_mm256_set1_epi32(four_values(probes[j], i)), rows);
                __m256i pairs = _mm256_maddubs_epi16(magnitudes, query);
                sums[j] = _mm256_add_epi32(sums[j], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
        }
#pragma GCC unroll 6
        for (size_t j = 0; j < count; j++)
            _mm256_storeu_si256((__m256i *)&products[j][first], sums[j]);
    }
}

AVX2 static void multiply_avx2(const struct screen_block *block, uint32_t pitch,
                               const struct screen_probe *const *probes, uint32_t count,
                               int32_t products[][SCREEN_ROWS]){WITH_COUNT(multiply_some_avx2)}

AVX2 static uint64_t bound_avx2(const struct screen_block *block, const struct screen_query *query,
                                const int32_t *products, float bar, float *uppers) {
    return bound(block, query, products, bar, uppers);
}

AVX2 static uint64_t within_avx2(const int64_t *keys, int64_t low, int64_t high) {
    uint64_t outside = 0;
#pragma GCC unroll 16
    for (size_t i = 0; i < SCREEN_ROWS; i += 4) {
        __m256i four = _mm256_loadu_si256((const __m256i *)(keys + i));
        outside |= (uint64_t)_mm256_movemask_pd((__m256d)((four < low) | (four > high))) << i;
    }
    return ~outside;
}
#endif

const struct search_kernels *search_kernels_find(const char *isa) {
    static const struct search_kernels portable = {score_sum_portable, multiply_portable, bound_portable,
                                                   within_portable};
#ifdef __x86_64__
    static const struct search_kernels avx2 = {score_sum_avx2, multiply_avx2, bound_avx2, within_avx2};
    static const struct search_kernels avx512 = {score_sum_avx2, multiply_avx512, bound_avx512, within_avx2};
    if (strcmp(isa, "avx512") == 0 && __builtin_cpu_supports("avx512vnni"))
        return &avx512;
    if (strcmp(isa, "portable") != 0)
        return &avx2;
#endif
    (void)isa;
    return &portable;
}
