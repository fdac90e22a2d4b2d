/* Elementary functions without branches, tables or libm, so that a loop over them vectorises and gives the
 * same bits with every instruction set and C library. Each is within 4 ulp, except where it says otherwise.
 */
#ifndef DAEMON_EPILOGUE_LANE_MATH_H
#define DAEMON_EPILOGUE_LANE_MATH_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "proto/attributes.h"

#define LANE_INLINE static inline __attribute__((always_inline))

#define LANE_LN2_HIGH 0x1.62e4p-1F /* ends in zeros, so its product with an exponent is exact */
#define LANE_LN2_LOW 0x1.7f7d1cp-20F
#define LANE_ROUNDER 0x1.8p23F /* adding it leaves the nearest integer in the low bits */

union lane {
    float value;
    uint32_t bits;
};

LANE_INLINE uint32_t lane_bits(float value) {
    return (union lane){.value = value}.bits;
}

LANE_INLINE float lane_value(uint32_t bits) {
    return (union lane){.bits = bits}.value;
}

LANE_INLINE float lane_select(bool condition, float chosen, float otherwise) {
    uint32_t mask = -(uint32_t)condition;
    return lane_value((lane_bits(chosen) & mask) | (lane_bits(otherwise) & ~mask));
}

/* Highest power first. */
LANE_INLINE float lane_polynomial(float x, const float *coefficients, size_t count) {
    float sum = coefficients[0];
#pragma GCC unroll 16
    for (size_t i = 1; i < count; i++)
        sum = sum * x + coefficients[i];
    return sum;
}

LANE_INLINE float lane_power_of_two(uint32_t exponent) {
    return lane_value((exponent + 127) << 23);
}

/* e^x = 2^exponent · (1 + excess), with the exponent in two's complement. */
struct lane_exponential {
    uint32_t exponent;
    float excess;
};

LANE_INLINE struct lane_exponential lane_split_exp(float x) {
    static const float taylor[] = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2};
    float rounded = x * (float)M_LOG2E + LANE_ROUNDER;
    float k = rounded - LANE_ROUNDER;
    float r = x - k * LANE_LN2_HIGH - k * LANE_LN2_LOW;
    return (struct lane_exponential){lane_bits(rounded) - lane_bits(LANE_ROUNDER),
                                     r + r * r * lane_polynomial(r, taylor, COUNT_OF(taylor))};
}

LANE_INLINE float lane_exp(float x) {
    x = lane_select(x > 89, 89, lane_select(x < -105, -105, x));
    struct lane_exponential split = lane_split_exp(x);
    /* Two factors reach the denormals and infinity, which one cannot. */
    uint32_t half = ((split.exponent + 256) >> 1) - 128;
    return (1 + split.excess) * lane_power_of_two(half) * lane_power_of_two(split.exponent - half);
}

/* x = 2^k · (1 + f) with 1 + f in [√½, √2), and log(1 + f) = 2 atanh(f / (2 + f)). */
LANE_INLINE float lane_log(float x) {
    static const float taylor[] = {2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3};
    const uint32_t lowest = lane_bits((float)M_SQRT1_2);
    bool denormal = x < 0x1p-126F;
    uint32_t bits = lane_bits(x * lane_select(denormal, 0x1p23F, 1)) + (lane_bits(1) - lowest);
    float k = (float)(int32_t)(bits >> 23) - lane_select(denormal, 127 + 23, 127);
    float f = lane_value((bits & 0x7fffff) + lowest) - 1;
    float s = f / (2 + f);
    float rest = s * s * lane_polynomial(s * s, taylor, COUNT_OF(taylor));
    float result = k * LANE_LN2_HIGH + (f - (s * (f - rest) - k * LANE_LN2_LOW));
    result = lane_select(x > 0, result, lane_select(x == 0, -INFINITY, NAN));
    return lane_select(x == INFINITY, x, result);
}

/* t / (t + 2) with t = e^2|x| - 1. */
LANE_INLINE float lane_tanh(float x) {
    float size = fabsf(x);
    struct lane_exponential split = lane_split_exp(2 * lane_select(size > 10, 10, size));
    float scale = lane_power_of_two(split.exponent);
    float t = scale * split.excess + (scale - 1);
    return copysignf(t / (t + 2), x);
}

/* For x ≥ 0: e^-x² · t · Q(t - ½) with t = 2 / (2 + x), Q being a least-squares fit for x up to 10.5.
 * Rounding x² costs a further x² ulp, as much as rounding x did. */
LANE_INLINE float lane_erfc_positive(float x) {
    static const float fit[] = {0.0367094167F, -0.0130471531F, -0.0759094879F, 0.0535015464F,
                                0.0979792401F, -0.10363467F,   -0.172043338F,  0.145767793F,
                                0.55894351F,   0.687160671F,   0.510791361F};
    float t = 2 / (2 + x);
    return lane_exp(-(x * x)) * (t * lane_polynomial(t - 0.5F, fit, COUNT_OF(fit)));
}

LANE_INLINE float lane_erfc(float x) {
    float tail = lane_erfc_positive(fabsf(x));
    return lane_select(x < 0, 2 - tail, tail);
}

/* Below 1, x · P(x²), P being a least-squares fit. */
LANE_INLINE float lane_erf(float x) {
    static const float fit[] = {7.847292e-05F, -0.00080082292F, 0.00518810749F, -0.0268536992F,
                                0.112835824F,  -0.37612626F,    1.12837911F};
    float size = fabsf(x);
    float near_zero = size * lane_polynomial(x * x, fit, COUNT_OF(fit));
    return copysignf(lane_select(size < 1, near_zero, 1 - lane_erfc_positive(size)), x);
}

#endif
