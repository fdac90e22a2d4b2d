/* Looking up a batch's rows, and the keys by which their values are ranked. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

constexpr uint32_t CANONICAL_NAN = 0x7fffffff;

DEVICE row_entry row_at(const row_map &map, uint32_t row) {
    if (map.table != 0)
        return at<const row_entry>(map.table)[row];
    row_entry entry = map.first;
    entry.a += row * map.a_step_bytes;
    entry.c += row * map.c_step_bytes;
    entry.indices += row * map.c_step_bytes;
    return entry;
}

DEVICE bool is_nan_bits(uint32_t bits) {
    return (bits & 0x7fffffff) > 0x7f800000;
}

DEVICE float canonical(float value) {
    return is_nan_bits(__float_as_uint(value)) ? __uint_as_float(CANONICAL_NAN) : value;
}

DEVICE float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
}

/* Every selection is a maximum over unsigned keys. Numbers lie between the two keys of NaN; 0 is "nothing".
 */
constexpr uint32_t KEY_NAN_LOSES = 1, KEY_NAN_WINS = 0xffffffff;

DEVICE bool prefers_small(uint32_t output) {
    return output == OUTPUT_MIN || output == OUTPUT_NANMIN;
}

DEVICE uint32_t key_of(float value, uint32_t output) {
    uint32_t bits = __float_as_uint(value);
    if (is_nan_bits(bits)) {
        bool loses = output == OUTPUT_TOP_K || output == OUTPUT_NANMIN || output == OUTPUT_NANMAX;
        return loses ? KEY_NAN_LOSES : KEY_NAN_WINS;
    }
    if (output == OUTPUT_TOP_K && bits == 0x80000000)
        bits = 0;
    uint32_t key = bits & 0x80000000 ? ~bits : bits | 0x80000000;
    return prefers_small(output) ? ~key : key;
}

DEVICE float value_of(uint32_t key, uint32_t output) {
    if (key <= KEY_NAN_LOSES || key == KEY_NAN_WINS)
        return __uint_as_float(CANONICAL_NAN);
    if (prefers_small(output))
        key = ~key;
    return __uint_as_float(key & 0x80000000 ? key & 0x7fffffff : ~key);
}

constexpr uint32_t INDEX_MASK = 0x3fffffff;

/* A value's key, then its index reversed, so that no two ranks are equal; the last bit remembers a -0. */
DEVICE uint64_t rank_of(float value, uint32_t index) {
    return static_cast<uint64_t>(key_of(value, OUTPUT_TOP_K)) << 32 | (~index & INDEX_MASK) << 1 |
           (__float_as_uint(value) == 0x80000000);
}

/* Writes one place of a row's top k. */
DEVICE void rank_store(const row_entry &entry, uint32_t place, uint64_t rank) {
    at<float>(entry.c)[place] = rank & 1 ? -0.0F : value_of(rank >> 32, OUTPUT_TOP_K);
    at<uint32_t>(entry.indices)[place] = ~(rank >> 1) & INDEX_MASK;
}
