/* What comes before the first round: brings a pass's queries and filters to the device. */
#pragma once

#include "kernels/cuda/search/rows.cuh"

DEVICE uint32_t screen_depth(const device_table &table) {
    return (table.copy_pitch + SCREEN_DEPTH - 1) / SCREEN_DEPTH * SCREEN_DEPTH;
}

/* Rounded queries lie as tensor cores read them, in blocks of 8 queries by 16 values. Which 16 is free, so
 * they are those that let each lane load 16 consecutive bytes of a row's COPY_CHUNK. */
DEVICE uint32_t rounded_query_offset(uint32_t depth, uint32_t query, uint32_t i) {
    uint32_t block = i / COPY_CHUNK * 4 + i / 4 % 4;
    return query / 8 * 8 * depth + block * 128 + query % 8 * 16 + i / 16 % 4 * 4 + i % 4;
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
