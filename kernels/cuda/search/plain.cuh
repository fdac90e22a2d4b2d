/* Scoring without the screen: lists each row whose exact merit reaches a query's bar.
 *
 * A warp takes one tile and a few queries. Four lanes share a row, each with 8 of its 32 partial sums, and
 * they do so for four rows at once. */
#pragma once

#include "kernels/cuda/search/rows.cuh"

template <value_type TYPE> struct EightValues {
    uint4 words[TYPE == VALUES_F32 ? 2 : 1];

    __device__ float operator[](int j) const {
        const uint32_t *word = &words[0].x;
        return TYPE == VALUES_F32 ? __uint_as_float(word[j])
                                  : widen(word[j / 2] >> j % 2 * 16, TYPE == VALUES_BF16);
    }
};

/* The first two folds halve what each lane holds, so that it ends with the whole sum of one of the rows. */
DEVICE float fold_rows(const float (&sums)[4][8]) {
    bool is_upper = lane_id() & 2, is_odd = lane_id() & 1;
    float own[8];
#pragma unroll
    for (int j = 0; j < 8; j++) {
        float pair[2];
#pragma unroll
        for (int row = 0; row < 2; row++)
            pair[row] = (is_upper ? sums[row + 2][j] : sums[row][j]) +
                        __shfl_xor_sync(WHOLE_WARP, is_upper ? sums[row][j] : sums[row + 2][j], 2);
        own[j] = (is_odd ? pair[1] : pair[0]) + __shfl_xor_sync(WHOLE_WARP, is_odd ? pair[0] : pair[1], 1);
    }
    return ((own[0] + own[4]) + (own[2] + own[6])) + ((own[1] + own[5]) + (own[3] + own[7]));
}

/* Sets `totals` to the sums of row `lane` with each query. Only the `wanted` rows are read. */
template <int QUERIES, value_type TYPE, bool DIFFERENCES>
DEVICE void sum_tile(const table_layout &layout, const char *vectors, uint32_t wanted, const float *queries,
                     float (&totals)[QUERIES]) {
    using Values = EightValues<TYPE>;
    uint32_t first_row = lane_id() / 4 * 4, steps = layout.pitch / 8;
    const Values *rows = reinterpret_cast<const Values *>(vectors + first_row * layout.row_bytes);
    float sums[QUERIES][4][8] = {};
#pragma unroll(QUERIES == 1 ? 2 : 1)
    for (uint32_t step = lane_id() % 4; step < steps; step += 4) {
        Values values[4] = {};
#pragma unroll
        for (int row = 0; row < 4; row++)
            if (wanted >> (first_row + row) & 1)
                values[row] = rows[row * steps + step];
#pragma unroll
        for (int i = 0; i < QUERIES; i++) {
            auto query = reinterpret_cast<const EightValues<VALUES_F32> *>(queries)[i * steps + step];
#pragma unroll
            for (int row = 0; row < 4; row++)
#pragma unroll
                for (int j = 0; j < 8; j++)
                    sums[i][row][j] = add_term(DIFFERENCES, query[j], values[row][j], sums[i][row][j]);
        }
    }
#pragma unroll
    for (int i = 0; i < QUERIES; i++)
        totals[i] = fold_rows(sums[i]);
}

template <int QUERIES, bool DIFFERENCES>
DEVICE void sum_tile(const table_layout &layout, const char *vectors, uint32_t wanted, const float *queries,
                     float (&totals)[QUERIES]) {
    if (layout.type == VALUES_F16)
        sum_tile<QUERIES, VALUES_F16, DIFFERENCES>(layout, vectors, wanted, queries, totals);
    else if (layout.type == VALUES_BF16)
        sum_tile<QUERIES, VALUES_BF16, DIFFERENCES>(layout, vectors, wanted, queries, totals);
    else
        sum_tile<QUERIES, VALUES_F32, DIFFERENCES>(layout, vectors, wanted, queries, totals);
}

/* The host keeps a round so short that every row has a place. */
DEVICE void list_if_better(const search_params &p, query_state &state, uint32_t slot, float merit,
                           bool wanted) {
    float bar = state.request.bar;
    bool is_better = wanted && (merit > bar || (merit == bar && id_of(p.table, slot) <= state.bar_id));
    uint32_t better = __ballot_sync(WHOLE_WARP, is_better), place = 0;
    if (better == 0)
        return;
    if (lane_id() == 0)
        place = atomicAdd(&state.count, __popc(better));
    place = __shfl_sync(WHOLE_WARP, place, 0) + __popc(better & ((1U << lane_id()) - 1));
    if (is_better)
        p.candidates[state.request.first_place + place] = {merit, slot | CANDIDATE_EXACT};
}

template <int QUERIES> DEVICE void plain(const search_params &p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const table_layout &layout = p.table.layout;
    uint32_t groups = (p.query_count + QUERIES - 1) / QUERIES,
             item = blockIdx.x * (blockDim.x / 32) + warp_id();
    uint32_t tile = item / groups, first_query = item % groups * QUERIES;
    if (tile >= p.count)
        return;
    uint32_t first_slot = first_slot_of(p, tile), live = live_rows(p, first_slot), wanted[QUERIES], any = 0;
#pragma unroll
    for (int i = 0; i < QUERIES; i++) {
        const query_state &state = p.queries[first_query + i];
        wanted[i] = first_query + i >= p.query_count || state.status != QUERY_ACTIVE ? 0
                    : p.filter_count > 0 ? p.passing[tile * p.filter_count + state.request.filter]
                                         : live;
        any |= wanted[i];
    }
    if (any == 0)
        return;
    const char *vectors = table_vector(&layout, place_of(p.table, first_slot));
    const float *queries = p.values + first_query * layout.pitch;
    float totals[QUERIES], factor = *table_factor(&layout, place_of(p.table, first_slot + lane_id()));
    if (layout.metric == METRIC_L2)
        sum_tile<QUERIES, true>(layout, vectors, any, queries, totals);
    else
        sum_tile<QUERIES, false>(layout, vectors, any, queries, totals);
#pragma unroll
    for (int i = 0; i < QUERIES; i++)
        if (wanted[i] != 0)
            list_if_better(p, p.queries[first_query + i], first_slot + lane_id(),
                           score_merit(layout.metric, totals[i], factor), wanted[i] >> lane_id() & 1);
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS, 4)
    plain_one(const __grid_constant__ search_params p) {
    plain<1>(p);
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
    plain_many(const __grid_constant__ search_params p) {
    plain<PLAIN_QUERIES>(p);
}
