#include "proto/dtype.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

static const char *const names[] = {"none", "f16", "bf16", "f32"};

const char *dtype_name(enum dtype dtype) {
    return (unsigned)dtype < COUNT_OF(names) ? names[dtype] : "unknown";
}

bool dtype_parse(const char *name, enum dtype *dtype) {
    for (size_t i = DTYPE_F16; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            *dtype = (enum dtype)i;
            return true;
        }
    }
    return false;
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float widen_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t magnitude = half & 0x7fffU;
    if (magnitude >= 0x7c00)
        return float_of(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x0400)
        return float_of(sign | bits_of((float)magnitude * 0x1p-24F));
    return float_of(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}

static uint16_t narrow_f16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return 0x7fff;
    if (magnitude >= bits_of(65520.0F))
        return (uint16_t)(sign | 0x7c00);
    /* The last place of 0.5 is f16's smallest step, so the addition does the rounding. */
    if (magnitude < bits_of(0x1p-14F))
        return (uint16_t)(sign | (bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F)));
    magnitude += 0xfff + (magnitude >> 13 & 1);
    return (uint16_t)(sign | (magnitude - ((127U - 15U) << 23)) >> 13);
}

static uint16_t narrow_bf16(float value) {
    uint32_t bits = bits_of(value);
    return isnan(value) ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* The vector loops return how many values they converted; the scalar ones do the rest. */
#ifdef __x86_64__
__attribute__((target("avx2,f16c"))) static size_t widen_f16_vector(const char *from, float *to,
                                                                    size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + 2 * i))));
    return i;
}

/* Stops before the first group that holds a NaN or would overflow. */
__attribute__((target("avx2,f16c"))) static size_t narrow_f16_vector(const float *from, char *to,
                                                                     size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256 values = _mm256_loadu_ps(from + i);
        __m256 magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), values);
        if (_mm256_movemask_ps(_mm256_cmp_ps(magnitudes, _mm256_set1_ps(65520.0F), _CMP_NLT_UQ)))
            break;
        _mm_storeu_si128((void *)(to + 2 * i), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
    return i;
}
#endif

void dtype_widen(enum dtype dtype, const void *from, float *to, size_t count) {
    if (dtype == DTYPE_F32) {
        memmove(to, from, count * sizeof *to);
        return;
    }
    size_t i = 0;
#ifdef __x86_64__
    if (dtype == DTYPE_F16 && __builtin_cpu_supports("avx2"))
        i = widen_f16_vector(from, to, count);
#endif
    for (; i < count; i++) {
        uint16_t half;
        memcpy(&half, (const char *)from + 2 * i, sizeof half);
        to[i] = dtype == DTYPE_F16 ? widen_f16(half) : float_of((uint32_t)half << 16);
    }
}

void dtype_narrow(enum dtype dtype, const float *from, void *to, size_t count) {
    if (dtype == DTYPE_F32) {
        for (size_t i = 0; i < count; i++) {
            uint32_t bits = isnan(from[i]) ? 0x7fffffff : bits_of(from[i]);
            memcpy((char *)to + 4 * i, &bits, sizeof bits);
        }
        return;
    }
    size_t i = 0;
#ifdef __x86_64__
    if (dtype == DTYPE_F16 && __builtin_cpu_supports("avx2"))
        i = narrow_f16_vector(from, to, count);
#endif
    for (; i < count; i++) {
        uint16_t half = dtype == DTYPE_F16 ? narrow_f16(from[i]) : narrow_bf16(from[i]);
        memcpy((char *)to + 2 * i, &half, sizeof half);
    }
}

/* An f32's upper half is a bf16 with the same exponent. */
static inline uint16_t upper_half(const void *values, size_t bytes, size_t index) {
    return bytes == 4 ? (uint16_t)(bits_of(((const float *)values)[index]) >> 16)
                      : ((const uint16_t *)values)[index];
}

/* Blocks of a fixed length let the compiler vectorise
 * the common case. */
__attribute__((always_inline)) static inline size_t find_exponent(const void *values, size_t bytes,
                                                                  uint16_t exponent, size_t count) {
    enum { BLOCK = 256 };
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        uint16_t found = 0;
        for (size_t i = 0; i < BLOCK; i++)
            found |= (upper_half(values, bytes, at + i) & exponent) == exponent;
        if (found)
            break;
    }
    while (at < count && (upper_half(values, bytes, at) & exponent) != exponent)
        at++;
    return at;
}

size_t dtype_find_not_finite(enum dtype dtype, const void *values, size_t count) {
    if (dtype == DTYPE_F32)
        return find_exponent(values, 4, 0x7f80, count);
    return find_exponent(values, 2, dtype == DTYPE_F16 ? 0x7c00 : 0x7f80, count);
}
