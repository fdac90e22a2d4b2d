#include "kernels/cpu/score.h"

#include <string.h>

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float fold(float sums[SCORE_SUMS]) {
    for (uint32_t half = SCORE_SUMS / 2; half > 0; half /= 2)
        for (uint32_t j = 0; j < half; j++)
            sums[j] += sums[j + half];
    return sums[0];
}

static float add_term(bool differences, float query, float row, float sum) {
    return differences ? fmaf(query - row, query - row, sum) : fmaf(query, row, sum);
}

double score_squares(const float *values, uint32_t dim) {
    double sums[SCORE_SUMS] = {0};
    size_t whole = dim - dim % SCORE_SUMS;
    for (size_t i = 0; i < whole; i += SCORE_SUMS)
        for (size_t j = 0; j < SCORE_SUMS; j++)
            sums[j] += (double)values[i + j] * values[i + j];
    for (size_t i = whole; i < dim; i++)
        sums[i - whole] += (double)values[i] * values[i];
    for (uint32_t half = SCORE_SUMS / 2; half > 0; half /= 2)
        for (uint32_t j = 0; j < half; j++)
            sums[j] += sums[j + half];
    return sums[0];
}

bool score_prepare_query(enum metric metric, float *query, uint32_t dim) {
    double squares = score_squares(query, dim);
    if (!score_takes(metric, squares))
        return false;
    double inverse = score_inverse_length(squares);
    for (uint32_t i = 0; i < dim && metric == METRIC_COSINE; i++)
        query[i] = (float)(query[i] * inverse);
    return true;
}

float score_reference(enum metric metric, enum value_type type, uint32_t dim, const float *query,
                      const float *row) {
    double inverse = metric == METRIC_COSINE ? score_inverse_length(score_squares(query, dim)) : 1;
    double row_squares = score_squares(row, dim);
    float scale = score_row_scale(metric, row_squares);
    float sums[SCORE_SUMS] = {0};
    for (uint32_t i = 0; i < dim; i++) {
        float value = row[i] * scale;
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        if (type == VALUES_BF16)
            value = float_of(score_round_to_bf16(bits));
        sums[i % SCORE_SUMS] =
            add_term(metric == METRIC_L2, (float)(query[i] * inverse), value, sums[i % SCORE_SUMS]);
    }
    return score_of_merit(metric, score_merit(metric, fold(sums), score_row_factor(row_squares, scale)));
}

/* Stored values are finite, so an f16 is its bits in an f32's places, times a power of two. */
static float widen(enum value_type type, const void *row, size_t i) {
    if (type == VALUES_F32)
        return ((const float *)row)[i];
    uint32_t half = ((const uint16_t *)row)[i];
    if (type == VALUES_BF16)
        return float_of(half << 16);
    return float_of((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112F;
}

float score_sum_portable(bool differences, enum value_type type, const float *query, const void *row,
                         uint32_t pitch) {
    float sums[SCORE_SUMS] = {0};
    for (size_t i = 0; i < pitch; i += SCORE_SUMS)
        for (size_t j = 0; j < SCORE_SUMS; j++)
            sums[j] = add_term(differences, query[i + j], widen(type, row, i + j), sums[j]);
    return fold(sums);
}

#ifdef __x86_64__
#include <immintrin.h>

/* The portable path shows TSan the same accesses; here they would only slow every test down. */
#define TARGET __attribute__((target("avx2,fma,f16c"), no_sanitize("thread")))
#define SPECIALISED TARGET __attribute__((always_inline)) static inline

SPECIALISED __m256 widen_eight(enum value_type type, const void *row, size_t i) {
    if (type == VALUES_F32)
        return _mm256_loadu_ps((const float *)row + i);
    __m128i packed = _mm_loadu_si128((const __m128i *)((const uint16_t *)row + i));
    return type == VALUES_BF16 ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16))
                               : _mm256_cvtph_ps(packed);
}

SPECIALISED float sum_as(bool differences, enum value_type type, const float *query, const void *row,
                         uint32_t pitch) {
    __m256 sums[4] = {0};
    for (size_t i = 0; i < pitch; i += SCORE_SUMS) {
#pragma GCC unroll 4
        for (size_t j = 0; j < 4; j++) {
            __m256 a = _mm256_loadu_ps(query + i + 8 * j), b = widen_eight(type, row, i + 8 * j);
            sums[j] = differences ? _mm256_fmadd_ps(a - b, a - b, sums[j]) : _mm256_fmadd_ps(a, b, sums[j]);
        }
    }
    __m256 eight = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

SPECIALISED float sum_of(enum value_type type, bool differences, const float *query, const void *row,
                         uint32_t pitch) {
    return differences ? sum_as(true, type, query, row, pitch) : sum_as(false, type, query, row, pitch);
}

TARGET float score_sum_avx2(bool differences, enum value_type type, const float *query, const void *row,
                            uint32_t pitch) {
    switch (type) {
    case VALUES_F16: return sum_of(VALUES_F16, differences, query, row, pitch);
    case VALUES_BF16: return sum_of(VALUES_BF16, differences, query, row, pitch);
    default: return sum_of(VALUES_F32, differences, query, row, pitch);
    }
}
#endif
