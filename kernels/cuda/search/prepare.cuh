/* What comes before a round: bringing a pass's queries and filters to the device, and running the filters. */
#pragma once

#include "kernels/cuda/search/rows.cuh"

DEVICE uint32_t screen_depth(const device_table &table) {
    return (table.copy_pitch + SCREEN_DEPTH - 1) / SCREEN_DEPTH * SCREEN_DEPTH;
}

/* Rounded queries lie as tensor cores read them, in blocks of 8 queries by 16 values. Which 16 is free, so
 * they are those that let each lane load 16 consecutive bytes of a row's COPY_RUN. */
DEVICE uint32_t rounded_query_offset(uint32_t depth, uint32_t query, uint32_t i) {
    uint32_t block = i / COPY_RUN * 4 + i / 4 % 4;
    return query / 8 * 8 * depth + block * 128 + query % 8 * 16 + i / 16 % 4 * 4 + i % 4;
}

DEVICE uint32_t first_slot_of(const search_params &p, uint32_t tile_in_round) {
    return static_cast<uint64_t>(p.first + tile_in_round) * p.stride % p.tile_count * TILE_SLOTS;
}

DEVICE uint32_t live_rows(const search_params &p, uint32_t first_slot) {
    return *table_bits(&p.table.layout, place_of(p.table, first_slot), FILTER_ID);
}

DEVICE void prepare_query(const search_params &p, query_state &state, float *values) {
    const table_layout &layout = p.table.layout;
    auto load = [&](uint32_t i) { return values[i]; };
    double squares = sum_squares(layout.dim, load), inverse = score_inverse_length(squares);
    if (!score_takes(layout.metric, squares)) {
        state.status = QUERY_BAD;
        return;
    }
    if (layout.metric == METRIC_COSINE)
        for_lane(layout.dim, load,
                 [&](uint32_t i, float value) { values[i] = static_cast<float>(value * inverse); });
    if (!p.is_screened)
        return;
    uint32_t depth = screen_depth(p.table);
    auto store = [&](uint32_t i, int8_t steps) {
        p.rounded[rounded_query_offset(depth, blockIdx.x, i)] = steps;
    };
    Rounding rounding = round_vector(p.table, load, store);
    for (uint32_t i = layout.pitch + lane_id(); i < depth; i += 32)
        store(i, 0);
    state.bound = screen_query_of(layout.metric, layout.pitch, rounding.measures, rounding.residual_squares);
    if (isinf(state.bound.constant))
        state.status = QUERY_UNSCREENABLE;
}

/* A block for each query. Any further blocks copy the filters. */
extern "C" __global__ void __launch_bounds__(TABLE_THREADS) prepare(const __grid_constant__ search_params p) {
    let_next_kernel_start();
    if (blockIdx.x >= p.query_count) {
        uint32_t i = (blockIdx.x - p.query_count) * TABLE_THREADS + threadIdx.x;
        if (i < p.filter_bytes / sizeof(uint4))
            reinterpret_cast<uint4 *>(p.filters)[i] = reinterpret_cast<const uint4 *>(p.staged_filters)[i];
        return;
    }
    /* Every read of host memory crosses the link, so the request is read once. */
    __shared__ query_request request;
    if (threadIdx.x < sizeof request / sizeof(uint4))
        reinterpret_cast<uint4 *>(&request)[threadIdx.x] =
            reinterpret_cast<const uint4 *>(p.requests + blockIdx.x)[threadIdx.x];
    __syncthreads();
    const table_layout &layout = p.table.layout;
    float *values = p.values + blockIdx.x * layout.pitch;
    uint32_t share = (layout.pitch + TABLE_THREADS - 1) / TABLE_THREADS * 32, first = warp_id() * share;
    if (first < layout.pitch)
        for_lane<4>(
            min(share, layout.pitch - first),
            [&](uint32_t i) {
                return value_at(request.type, request.values, min(first + i, layout.dim - 1));
            },
            [&](uint32_t i, float value) { values[first + i] = first + i < layout.dim ? value : 0; });
    __syncthreads();
    if (warp_id() != 0)
        return;
    query_state state = {request, {}, QUERY_ACTIVE, INT64_MAX, 0, 0, 0};
    prepare_query(p, state, values);
    if (lane_id() == 0)
        p.queries[blockIdx.x] = state;
}

/* A lane's row of each of FILTER_TILES tiles, with their keys in the column that was last tested. */
struct FilterRows {
    table_place places[FILTER_TILES];
    int64_t keys[FILTER_TILES];
    uint32_t live = 0, present; /* a bit for each row */
    uint32_t column = UINT32_MAX;

    __device__ void load(const table_layout &layout, uint32_t wanted) {
        if (column == wanted)
            return;
        column = wanted;
        present = 0;
#pragma unroll
        for (int j = 0; j < FILTER_TILES; j++) {
            keys[j] = __ldg(table_key(&layout, places[j], column));
            present |= (__ldg(table_bits(&layout, places[j], column)) >> lane_id() & 1) << j;
        }
    }
};

/* A lane follows its rows through the tests. The warp takes the earliest test that any awaits. */
DEVICE uint32_t run_filter(const search_params &p, filter_program filter, FilterRows &rows) {
    uint32_t awaited[FILTER_TILES], next = filter.test_count > 0 ? 0 : FILTER_PASS;
#pragma unroll
    for (int j = 0; j < FILTER_TILES; j++)
        awaited[j] = rows.live >> j & 1 ? next : FILTER_FAIL;
    while (next < FILTER_PASS) {
        filter_test test = p.tests[filter.first_test + next];
        uint32_t earliest = FILTER_FAIL;
        rows.load(p.table.layout, test.column);
        auto follow = [&](auto is_inside) {
#pragma unroll
            for (int j = 0; j < FILTER_TILES; j++) {
                uint32_t target = !(rows.present >> j & 1)  ? test.if_null
                                  : is_inside(rows.keys[j]) ? test.if_inside
                                                            : test.if_outside;
                awaited[j] = awaited[j] == next ? target : awaited[j];
                earliest = min(earliest, awaited[j]);
            }
        };
        if (test.value_count == 0) /* which needs no branches */
            follow([&](int64_t key) { return (key >= test.low) & (key <= test.high); });
        else
            follow([&](int64_t key) {
                return filter_is_inside(&test, p.filter_values + filter.first_value, key);
            });
        next = __reduce_min_sync(WHOLE_WARP, earliest);
    }
    uint32_t own = 0;
#pragma unroll
    for (int j = 0; j < FILTER_TILES; j++) {
        uint32_t passed = __ballot_sync(WHOLE_WARP, awaited[j] == FILTER_PASS);
        own = lane_id() == j ? passed : own;
    }
    return own;
}

/* A warp takes FILTER_TILES tiles through every gridDim.y-th filter. */
extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    run_filters(const __grid_constant__ search_params p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    uint32_t first = (blockIdx.x * (TABLE_THREADS / 32) + warp_id()) * FILTER_TILES, tile = first + lane_id();
    if (first >= p.count)
        return;
    uint32_t own_slot = first_slot_of(p, min(tile, p.count - 1));
    FilterRows rows;
#pragma unroll
    for (int j = 0; j < FILTER_TILES; j++) {
        rows.places[j] = place_of(p.table, __shfl_sync(WHOLE_WARP, own_slot, j) + lane_id());
        rows.live |= table_holds_row(&p.table.layout, rows.places[j]) << j;
    }
    for (uint32_t filter = blockIdx.y; filter < p.filter_count; filter += gridDim.y) {
        uint32_t passed = run_filter(p, p.filters[filter], rows);
        if (lane_id() < FILTER_TILES && tile < p.count)
            p.passing[tile * p.filter_count + filter] = passed;
    }
}
