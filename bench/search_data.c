#include "bench/search_data.h"

#include <math.h>

const char *const data_names[DATA_KINDS] = {"gaussian",   "common",    "clustered", "offset",
                                            "duplicates", "opposites", "spike",     "decades",
                                            "extremes",   "aligned",   "near-ties"};

enum { NORMALS = 1 << 16, CLUSTER_ROWS = 1000 };

uint64_t data_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static double uniform(uint64_t *state) {
    return ((double)(data_random(state) >> 11) + 0.5) * 0x1p-53;
}

/* Adds normal values. They are drawn from a table, because a benchmark needs billions. */
static void add_normal(uint64_t seed, float deviation, uint32_t dim, float *values) {
    static float normals[NORMALS];
    for (uint64_t state = 0, i = 0; normals[NORMALS - 1] == 0; i += 2) {
        double radius = sqrt(-2 * log(uniform(&state)));
        normals[i] = (float)(radius * cos(2 * M_PI * uniform(&state)));
        normals[i + 1] = -normals[i];
    }
    uint64_t state = data_random(&seed), bits = 0;
    for (uint32_t i = 0; i < dim; i++, bits >>= 16) {
        if (i % 4 == 0)
            bits = data_random(&state);
        values[i] += deviation * normals[bits % NORMALS];
    }
}

/* The first value fixes the step at 1. Even numbers are then whole steps along one pattern of signs, and odd
 * ones are nearly half a step off, along it or against it. Each second pair is the last one's negative, which
 * keeps the mean, and so the screen's centre, at zero. */
static void aligned(bool is_query, uint64_t number, uint32_t dim, float *values) {
    uint64_t state = number / 4 * 2 + is_query, signs = 0;
    float size = (float)(100 + data_random(&state) % 2), off = data_random(&state) % 2 ? 0.4375F : -0.4375F;
    for (uint32_t i = 0; i < dim; i++) {
        float steps = size - (float)(data_random(&state) % 8 == 0) + (number % 2 ? off : 0);
        values[i] = (i == 0 ? 127 : data_random(&signs) % 2 ? steps : -steps) * (number & 2 ? -1.0F : 1.0F);
    }
}

void data_vector(enum data_kind kind, bool is_query, uint64_t number, uint32_t dim, float *values) {
    const uint64_t common = 1ULL << 62; /* seeds that no vector has */
    uint64_t seed = number * 2 + is_query, state = ~seed;
    float unit = 1 / sqrtf((float)dim), deviation = unit;
    for (uint32_t i = 0; i < dim; i++)
        values[i] = kind == DATA_OFFSET ? 100 : 0;
    switch (kind) {
    case DATA_COMMON: add_normal(common, 2 * unit, dim, values); break;
    case DATA_CLUSTERED:
        add_normal(common, 1.5F * unit, dim, values);
        add_normal(common + 1 + (is_query ? number % 97 : number / CLUSTER_ROWS), unit, dim, values);
        break;
    case DATA_OFFSET: deviation = 1; break;
    case DATA_DUPLICATES:
        seed = common + data_random(&state) % 7;
        deviation = seed == common ? 0 : unit;
        break;
    case DATA_OPPOSITES:
        add_normal(common, number % 8 ? unit : -unit, dim, values);
        deviation = ldexpf(unit, number % 3 ? -22 : -20);
        break;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a vector has a value
    case DATA_SPIKE: values[data_random(&state) % dim] = number % 2 ? 3000 : -3000; break;
    case DATA_DECADES: deviation = unit * powf(10, (float)(8 * uniform(&state) - 4.5)); break;
    case DATA_EXTREMES: deviation = ldexpf(unit, (int)(data_random(&state) % 205) - 145); break;
    case DATA_ALIGNED: aligned(is_query, number, dim, values); return;
    case DATA_NEAR_TIES: /* the second half decides nothing, but no centre can take it out of the slack */
        add_normal(common + is_query, unit, dim - dim / 2, values);
        add_normal(seed, ldexpf(unit, -12), dim - dim / 2, values);
        for (uint32_t i = dim - dim / 2; i < dim && !is_query; i++)
            values[i] = data_random(&state) % 2 ? unit : -unit;
        return;
    default: break;
    }
    add_normal(seed, deviation, dim, values);
}
