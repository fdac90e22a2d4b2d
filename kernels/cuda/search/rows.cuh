/* One warp's work on one vector: reading it, summing over it in the order of kernels/score.h, and rounding
 * it for the screen. Lane j has the values j, j + 32, and so on. */
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/search/params.h"

static_assert(SCORE_SUMS == 32 && TILE_SLOTS == 32,
              "a lane for each partial sum, and for each slot of a tile");

DEVICE float value_at(value_type type, const char *vector, uint32_t i) {
    return type == VALUES_F32 ? reinterpret_cast<const float *>(vector)[i]
                              : widen(reinterpret_cast<const uint16_t *>(vector)[i], type == VALUES_BF16);
}

template <class T> DEVICE T fold_lanes(T sum) {
#pragma unroll
    for (int half = 16; half > 0; half /= 2)
        sum += __shfl_xor_sync(WHOLE_WARP, sum, half);
    return sum;
}

/* Calls `use(i, load(i))` for this lane's i, with many loads in flight. */
template <int BATCH = 8, class Load, class Use> DEVICE void for_lane(uint32_t count, Load load, Use use) {
#pragma unroll 1
    for (uint32_t first = lane_id(); first < count; first += 32 * BATCH) {
        decltype(load(0)) loaded[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; j++)
            loaded[j] = load(min(first + 32 * j, count - 1));
#pragma unroll
        for (int j = 0; j < BATCH; j++)
            if (first + 32 * j < count)
                use(first + 32 * j, loaded[j]);
    }
}

template <class Load> DEVICE double sum_squares(uint32_t dim, Load load) {
    double sum = 0;
    for_lane(dim, load, [&](uint32_t, float value) { sum += static_cast<double>(value) * value; });
    return fold_lanes(sum);
}

DEVICE float add_term(bool differences, float query, float row, float sum) {
    return differences ? fmaf(query - row, query - row, sum) : fmaf(query, row, sum);
}

DEVICE table_place place_of(const device_table &table, uint32_t slot) {
    return table_place_of(&table.layout, table.pieces, slot);
}

DEVICE int64_t id_of(const device_table &table, uint32_t slot) {
    return *table_key(&table.layout, place_of(table, slot), FILTER_ID);
}

DEVICE uint32_t first_slot_of(const search_params &p, uint32_t tile_in_round) {
    return static_cast<uint64_t>(p.first + tile_in_round) * p.stride % p.tile_count * TILE_SLOTS;
}

DEVICE uint32_t live_rows(const search_params &p, uint32_t first_slot) {
    return *table_bits(&p.table.layout, place_of(p.table, first_slot), FILTER_ID);
}

DEVICE char *copy_of_tile(const device_table &table, uint32_t slot) {
    uint32_t index = slot & ((1U << table.layout.piece_shift) - 1);
    return table.pieces[slot >> table.layout.piece_shift].copy +
           index / TILE_SLOTS * copy_tile_bytes(table.copy_pitch);
}

struct Rounding {
    screen_measures measures;
    float residual_squares;
};

/* Hands `store` each of the `pitch` values of the residual, in whole steps. */
template <class Load, class Store>
DEVICE Rounding round_vector(const device_table &table, Load load, Store store) {
    uint32_t pitch = table.layout.pitch;
    metric metric = table.layout.metric;
    auto with_centre = [&](uint32_t i) { return make_float2(load(i), table.centre[i]); };
    float along = 1, largest = 0, squares = 0, errors = 0, lengths = 0;
    if (metric != METRIC_L2) {
        float sum = 0;
        for_lane(pitch, with_centre, [&](uint32_t, float2 pair) { sum += pair.x * pair.y; });
        along = fold_lanes(sum);
    }
    auto residual = [&](uint32_t i) { return load(i) - along * table.centre[i]; };
    for_lane(pitch, residual, [&](uint32_t, float value) {
        largest = fmaxf(largest, fabsf(value));
        squares += value * value;
    });
    squares = fold_lanes(squares);
    largest = __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(largest)));
    screen_measures measures = {metric == METRIC_L2 ? squares : along, largest, 0, 0};

    bool is_taken = screen_takes(metric, measures.along, largest);
    float step = screen_step(largest), inverse = 1 / step;
    for_lane(pitch, residual, [&](uint32_t i, float value) {
        float steps = is_taken ? screen_round(value, inverse) : 0;
        float rounded = steps * step, error = value - rounded;
        errors += error * error;
        lengths += rounded * rounded;
        store(i, static_cast<int8_t>(steps));
    });
    measures.error_squares = fold_lanes(errors);
    measures.rounded_squares = fold_lanes(lengths);
    return {measures, squares};
}
