/* The screen: multiplies the int8 copy by the rounded queries, and lists each row whose merit may reach a
 * query's bar.
 *
 * A block keeps its queries in shared memory. Its warps work apart, each taking whole tiles straight from
 * memory into registers. blockIdx.x counts groups of queries, which read the same tiles at about the same
 * time, so that all but the first find them in L2. */
#pragma once

#include <cuda/std/type_traits>

#include "kernels/cuda/search/multiply.cuh"
#include "kernels/cuda/search/prepare.cuh"

struct __align__(16) ScreenedQuery {
    screen_query bound;
    float bar; /* NaN, which nothing reaches, unless the query is active */
    float inverse_step;
    uint32_t filter, first_place, places;
};

struct Tile {
    const char *copy;
    uint32_t number; /* in the round */
    uint32_t first_slot;
    uint32_t rows; /* those that some query wants; 0 after the last tile */
};

/* A warp's tiles, without those that nobody wants. Its lanes look up the next 32 together. */
struct TileWalk {
    Tile own = {};
    uint32_t waiting = 0, looked_up = 0;

    __device__ Tile next(const search_params &p) {
        while (waiting == 0) {
            uint32_t warps = blockDim.x / 32;
            own.number = ((looked_up + lane_id()) * warps + warp_id()) * gridDim.y + blockIdx.y;
            if (__all_sync(WHOLE_WARP, own.number >= p.count))
                return {
                    reinterpret_cast<const char *>(p.rounded)}; /* an address, from which nothing is read */
            looked_up += 32;
            own.rows = 0;
            if (own.number < p.count) {
                own.first_slot = first_slot_of(p, own.number);
                own.copy = copy_of_tile(p.table, own.first_slot);
                if (p.filter_count == 0)
                    own.rows = live_rows(p, own.first_slot);
#pragma unroll 4
                for (uint32_t i = 0; i < p.filter_count; i++)
                    own.rows |= p.passing[own.number * p.filter_count + i];
            }
            waiting = __ballot_sync(WHOLE_WARP, own.rows != 0);
        }
        int lane = __ffs(waiting) - 1;
        waiting &= waiting - 1;
        return {at<char>(__shfl_sync(WHOLE_WARP, reinterpret_cast<uint64_t>(own.copy), lane)),
                __shfl_sync(WHOLE_WARP, own.number, lane), __shfl_sync(WHOLE_WARP, own.first_slot, lane),
                __shfl_sync(WHOLE_WARP, own.rows, lane)};
    }
};

/* Lists the lane's 4 rows for two neighbouring queries, `products` being as multiply.cuh has them. */
DEVICE void list_rows(const search_params &p, const Tile &tile, const ScreenedQuery *queries,
                      query_state *states, const screen_row (&rows)[4], const int32_t (&products)[8]) {
    uint32_t first_row = lane_id() / 4, reaching[2] = {}, places[2];
    float uppers[2][4];
#pragma unroll
    for (int c = 0; c < 2; c++) {
        screen_query bound = queries[c].bound;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            uppers[c][r] =
                screen_estimate(bound, rows[r], products[2 * r + c]) + screen_slack(bound, rows[r]);
            reaching[c] |= (uppers[c][r] >= queries[c].bar) << 8 * r;
        }
        if (p.filter_count > 1)
            reaching[c] &= p.passing[tile.number * p.filter_count + queries[c].filter] >> first_row;
    }
#pragma unroll
    for (int c = 0; c < 2; c++)
        places[c] = reaching[c] != 0 ? atomicAdd(&states[c].count, __popc(reaching[c])) : 0;
#pragma unroll
    for (int c = 0; c < 2; c++)
#pragma unroll
        for (int r = 0; r < 4; r++)
            if (reaching[c] >> 8 * r & 1 && places[c] < queries[c].places)
                p.candidates[queries[c].first_place + places[c]++] = {
                    uppers[c][r], tile.first_slot + first_row + 8 * r, false};
}

/* Of numbers that are not negative. */
DEVICE float warp_largest(float value) {
    return __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(value)));
}

/* The query's bar, less the most slack that a row of the tile has, in the query's steps. */
DEVICE float bar_in_steps(const ScreenedQuery &query, screen_row most) {
    return (query.bar - (screen_slack(query.bound, most) + query.bound.offset)) * query.inverse_step;
}

/* Nearly all products fall far short. So they are first tried against a bar for the whole tile, which takes
 * four instructions each, and only then each by its own slack. `alongs` has each query's, in its steps. */
template <int QUERIES>
DEVICE void screen_tile(const search_params &p, const Tile &tile, const screen_row *summaries,
                        const ScreenedQuery *queries, const float *alongs,
                        const int32_t (&products)[2][QUERIES / 2]) {
    screen_row most = summaries[lane_id()], rows[4];
    most = {0, warp_largest(fabsf(most.along)), warp_largest(most.error), warp_largest(most.length)};
    float bars[(QUERIES + 31) / 32];
#pragma unroll
    for (int i = 0; 32 * i < QUERIES; i++)
        bars[i] = bar_in_steps(queries[(32 * i + lane_id()) % QUERIES], most);
#pragma unroll
    for (int r = 0; r < 4; r++) {
        uint32_t row = lane_id() / 4 + 8 * r;
        rows[r] = summaries[row];
        if (!(tile.rows >> row & 1))
            rows[r].along = NAN; /* which reaches no bar */
    }

    uint32_t first_query = lane_id() % 4 * 2, may_reach = 0;
#pragma unroll
    for (int i = 0; i < QUERIES / 8; i++) {
        float2 along = *reinterpret_cast<const float2 *>(alongs + 8 * i + first_query);
        bool reaches = false;
#pragma unroll
        for (int c = 0; c < 2; c++) {
            float bar = __shfl_sync(WHOLE_WARP, bars[i / 4], i % 4 * 8 + first_query + c);
#pragma unroll
            for (int r = 0; r < 4; r++) {
                float product = static_cast<float>(products[r / 2][4 * i + r % 2 * 2 + c]);
                reaches |= fmaf(rows[r].step, product, (c ? along.y : along.x) * rows[r].along) >= bar;
            }
        }
        may_reach |= reaches << i;
    }

#pragma unroll 1
    for (; may_reach != 0; may_reach &= may_reach - 1) {
        uint32_t chosen = __ffs(may_reach) - 1, query = 8 * chosen + first_query;
        int32_t own[8];
#pragma unroll
        for (int i = 0; i < QUERIES / 8; i++)
#pragma unroll
            for (int j = 0; j < 8; j++)
                own[j] = i == 0 || i == chosen ? products[j / 4][4 * i + j % 4] : own[j];
        list_rows(p, tile, queries + query, p.queries + blockIdx.x * QUERIES + query, rows, own);
    }
    __syncwarp();
}

/* Starts to copy the block's rounded queries. True in a thread that has found an active one. */
template <int QUERIES>
DEVICE bool load_queries(const search_params &p, ScreenedQuery *queries, float *alongs, uint32_t rounded) {
    uint32_t number = blockIdx.x * QUERIES + threadIdx.x, bytes = QUERIES * screen_depth(p.table);
    for (uint32_t i = 16 * threadIdx.x; i < bytes; i += 16 * blockDim.x)
        copy_async(rounded + i, reinterpret_cast<uint64_t>(p.rounded + blockIdx.x * bytes + i));
    copies_commit();
    if (threadIdx.x >= QUERIES)
        return false;
    const query_state &state = p.queries[min(number, p.query_count - 1)];
    const query_request &request = state.request;
    bool is_active = number < p.query_count && state.status == QUERY_ACTIVE;
    float inverse_step = 1 / state.bound.step;
    queries[threadIdx.x] = {state.bound,    is_active ? request.bar : NAN, inverse_step,
                            request.filter, request.first_place,           request.places};
    alongs[threadIdx.x] = state.bound.along * inverse_step;
    return is_active;
}

template <int QUERIES> DEVICE void screen(const search_params &p) {
    constexpr bool IN_WARPGROUPS = QUERIES == WARPGROUP_QUERIES;
    extern __shared__ __align__(128) int8_t rounded_queries[];
    __shared__ ScreenedQuery queries[QUERIES];
    __shared__ __align__(8) float alongs[QUERIES];
    __shared__ screen_row summaries[SCREEN_THREADS(QUERIES) / 32][TILE_SLOTS];
    let_next_kernel_start();
    wait_for_previous_kernel();
    uint32_t rounded = shared_offset(rounded_queries), pitch = p.table.copy_pitch;
    bool is_active = load_queries<QUERIES>(p, queries, alongs, rounded);
    TileWalk walk;
    Tile next = walk.next(p);
    Fragments arriving = {};
    load_fragments(arriving, next.copy, next.rows, 0, pitch);
    copies_wait<0>();
    fence_for_wgmma();
    if (!__syncthreads_or(is_active))
        return;

    while (IN_WARPGROUPS ? !sync_some_and(1 + warp_id() / 4, 128, next.rows == 0) : next.rows != 0) {
        Tile tile = next;
        int32_t products[2][QUERIES / 2];
        copy_async(shared_offset(summaries[warp_id()] + lane_id()),
                   reinterpret_cast<uint64_t>(tile.copy + lane_id() * sizeof(screen_row)),
                   tile.rows >> lane_id() & 1);
        copies_commit();
        /* The next values, of this tile or the next, are on their way while these are multiplied. */
        auto multiply = [&](uint32_t depth, auto is_first) {
            Fragments rows = arriving;
            bool is_last = depth + SCREEN_DEPTH >= pitch;
            if (is_last)
                next = walk.next(p);
            load_fragments(arriving, next.copy, next.rows, is_last ? 0 : depth + SCREEN_DEPTH, pitch);
            __syncwarp(); /* or the compiler would put those loads off */
            if constexpr (IN_WARPGROUPS)
                multiply_in_warpgroup<is_first>(products, rows, rounded + 8 * depth, screen_depth(p.table));
            else
                multiply_in_warp<QUERIES, is_first>(products, rows, rounded + 8 * depth,
                                                    screen_depth(p.table));
        };
        multiply(0, cuda::std::true_type());
#pragma unroll 1
        for (uint32_t depth = SCREEN_DEPTH; depth < pitch; depth += SCREEN_DEPTH)
            multiply(depth, cuda::std::false_type());
        copies_wait<0>();
        __syncwarp();
        screen_tile<QUERIES>(p, tile, summaries[warp_id()], queries, alongs, products);
    }
}

#define SCREEN_KERNEL(queries)                                                                               \
    extern "C" __global__ void __launch_bounds__(SCREEN_THREADS(queries), 1)                                 \
        screen_##queries(const __grid_constant__ search_params p) {                                          \
        screen<queries>(p);                                                                                  \
    }
SCREEN_KERNEL(8)
SCREEN_KERNEL(16)
SCREEN_KERNEL(32)
SCREEN_KERNEL(64)
SCREEN_KERNEL(128)
