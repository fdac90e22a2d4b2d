/* What follows a round: scores a query's most promising candidates exactly, raises its bar to the k-th best
 * exact merit, and drops the candidates that fall short. The last call scores all that are left, and answers.
 *
 * blockIdx.y is the query. Its blocks share the scoring, and whichever ends last does the rest. */
#pragma once

#include "kernels/cuda/block_select.cuh"
#include "kernels/cuda/search/rows.cuh"

constexpr uint32_t SORTED_IN_SHARED_MAX = 2048, JUDGED_TILES_MIN = 128;

/* Orders as merits do. */
DEVICE uint32_t key_of_merit(float merit) {
    uint32_t bits = __float_as_uint(merit);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

DEVICE float merit_of_key(uint32_t key) {
    return __uint_as_float(key >> 31 ? key ^ 1U << 31 : ~key);
}

DEVICE int64_t id_of(const search_params &p, candidate one) {
    return id_of(p.table, one.slot & ~CANDIDATE_EXACT);
}

template <class Stored>
DEVICE float sum_row(const table_layout &layout, const float *query, const char *vector) {
    float sum = 0;
    for_lane<16>(
        layout.pitch,
        [&](uint32_t i) {
            Stored stored = reinterpret_cast<const Stored *>(vector)[i];
            return make_float2(query[i],
                               sizeof stored == 4 ? stored : widen(stored, layout.type == VALUES_BF16));
        },
        [&](uint32_t, float2 pair) { sum = add_term(layout.metric == METRIC_L2, pair.x, pair.y, sum); });
    return fold_lanes(sum);
}

DEVICE float exact_merit(const search_params &p, uint32_t slot) {
    const table_layout &layout = p.table.layout;
    table_place place = place_of(p.table, slot);
    const float *query = p.values + blockIdx.y * layout.pitch;
    float factor = *table_factor(&layout, place);
    float sum = layout.type == VALUES_F32 ? sum_row<float>(layout, query, table_vector(&layout, place))
                                          : sum_row<uint16_t>(layout, query, table_vector(&layout, place));
    return score_merit(layout.metric, sum, factor);
}

/* Splits the list into interleaved `subsets`, scores the best of each, and moves those to the front. With
 * twice k of them, the k-th best of those is nearly the k-th best of all. */
DEVICE void score_best(const search_params &p, query_state &state, candidate *list, uint32_t count,
                       uint32_t subsets) {
    uint32_t scored = 0;
    for (uint32_t subset = warp_id() * gridDim.x + blockIdx.x; subset < subsets;
         subset += gridDim.x * blockDim.x / 32) {
        candidate best = {-INFINITY, 0};
        uint32_t place = 0;
#pragma unroll 4
        for (uint32_t i = subset + lane_id() * subsets; i < count; i += 32 * subsets) {
            candidate other = list[i];
            if (other.merit >= best.merit)
                best = other, place = i;
        }
        uint32_t key = key_of_merit(best.merit);
        int lane = __ffs(__ballot_sync(WHOLE_WARP, key == __reduce_max_sync(WHOLE_WARP, key))) - 1;
        uint32_t slot = __shfl_sync(WHOLE_WARP, best.slot, lane);
        if (!(slot & CANDIDATE_EXACT)) {
            best.merit = exact_merit(p, slot);
            scored++;
        }
        if (lane_id() == lane) {
            list[place] = list[subset];
            list[subset] = {best.merit, slot | CANDIDATE_EXACT};
        }
    }
    if (lane_id() == 0 && scored > 0)
        atomicAdd(&state.scored, scored);
}

DEVICE bool is_last_block(query_state &state) {
    if (gridDim.x == 1)
        return __syncthreads_or(true);
    __threadfence();
    __syncthreads();
    bool is_last =
        __syncthreads_or(threadIdx.x == 0 && atomicInc(&state.blocks_done, gridDim.x - 1) == gridDim.x - 1);
    __threadfence();
    return is_last;
}

/* Among few candidates, each thread counts those above its own, which is quicker than any selection. */
DEVICE float kth_best_merit(const candidate *list, uint32_t count, uint32_t k) {
    __shared__ float merits[TABLE_THREADS], found;
    if (count > TABLE_THREADS)
        return merit_of_key(
            block_kth_largest<uint32_t>(count, k, [&](uint32_t i) { return key_of_merit(list[i].merit); }));
    if (threadIdx.x < count)
        merits[threadIdx.x] = list[threadIdx.x].merit;
    __syncthreads();
    if (threadIdx.x < count) {
        uint32_t above = 0, at_least = 0;
#pragma unroll 8
        for (uint32_t i = 0; i < count; i++)
            above += merits[i] > merits[threadIdx.x], at_least += merits[i] >= merits[threadIdx.x];
        if (above < k && at_least >= k)
            found = merits[threadIdx.x];
    }
    __syncthreads();
    return found;
}

/* The first `exact` candidates are so. Returns how many are left: at most k, if all are exact. */
DEVICE uint32_t raise_bar(const search_params &p, query_state &state, candidate *list, uint32_t count,
                          uint32_t exact) {
    uint32_t k = state.request.k;
    float old_bar = state.request.bar;
    float bar = exact >= k ? fmaxf(old_bar, kth_best_merit(list, exact, k)) : old_bar;
    int64_t bar_id = bar == old_bar ? state.bar_id : INT64_MAX;
    count = block_keep(list, count, [&](candidate one) { return one.merit >= bar; });
    if (count > k && (p.is_last || !p.is_screened)) {
        auto tie_key = [&](candidate one) {
            return one.merit > bar ? ~0ULL : ~static_cast<uint64_t>(id_of(p, one));
        };
        uint64_t least = block_kth_largest<uint64_t>(count, k, [&](uint32_t i) { return tie_key(list[i]); });
        count = block_keep(list, count, [&](candidate one) { return tie_key(one) >= least; });
        bar_id = static_cast<int64_t>(~least);
    }
    if (threadIdx.x == 0)
        state.request.bar = bar, state.bar_id = bar_id, state.count = count;
    return count;
}

DEVICE void answer(const search_params &p, const query_request &request, candidate *list, uint32_t count) {
    __shared__ candidate nearby[SORTED_IN_SHARED_MAX];
    if (count <= SORTED_IN_SHARED_MAX) {
        for (uint32_t i = threadIdx.x; i < count; i += blockDim.x)
            nearby[i] = list[i];
        list = nearby;
        __syncthreads();
    }
    block_sort(list, count, [&](candidate a, candidate b) {
        return a.merit != b.merit ? a.merit > b.merit : id_of(p, a) < id_of(p, b);
    });
    for (uint32_t i = threadIdx.x; i < request.k; i += blockDim.x) {
        request.scores[i] = score_of_merit(p.table.layout.metric, i < count ? list[i].merit : -INFINITY);
        request.ids[i] = i < count ? id_of(p, list[i]) : -1;
    }
}

extern "C" __global__ void __launch_bounds__(REFINE_THREADS_MAX)
    refine(const __grid_constant__ search_params p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    query_state &state = p.queries[blockIdx.y];
    candidate *list = p.candidates + state.request.first_place;
    uint32_t count = state.count, k = state.request.k;
    query_status status = count > state.request.places ? QUERY_UNSCREENABLE : state.status;
    uint32_t exact = p.is_last || !p.is_screened ? count : min(count, refine_subsets(k));
    if (status == QUERY_ACTIVE && p.is_screened)
        score_best(p, state, list, count, exact);
    if (!is_last_block(state))
        return;

    count = status == QUERY_ACTIVE ? raise_bar(p, state, list, count, exact) : 0;
    /* If the screen keeps this share of the rows so far, it is faster to score the rest without it. That
     * costs a few queries only one reading of the table. A short first round has a low bar, so it may keep as
     * many rows as a longer one. */
    uint32_t tiles_seen = p.first + p.count,
             kept_of_tile = p.query_count <= PLAIN_QUERIES ? 1 : TILE_SLOTS / 8;
    if (count > 8 * k + max(tiles_seen, JUDGED_TILES_MIN) * kept_of_tile && tiles_seen < p.tile_count / 2)
        status = QUERY_UNSCREENABLE;
    if (threadIdx.x == 0)
        state.status = status;
    if (!p.is_last)
        return;
    if (threadIdx.x == 0)
        p.outcomes[blockIdx.y] = {status, state.scored};
    if (status != QUERY_UNSCREENABLE)
        answer(p, state.request, list, count);
}
