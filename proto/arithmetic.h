/* Arithmetic on sizes and counts. Rounding up does not look for overflow: the caller bounds its values. */
#ifndef PROTO_ARITHMETIC_H
#define PROTO_ARITHMETIC_H

#include <stdint.h>

static inline uint64_t least(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t divide_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step;
}

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return divide_up(value, step) * step;
}

#endif
