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
#pragma unroll 8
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

/* Bit 8 r says whether the lane's row r passes the query's filter. */
DEVICE uint32_t passing_in_lane(const search_params &p, const Tile &tile, const ScreenedQuery &query) {
    return p.passing[tile.number * p.filter_count + query.filter] >> lane_id() / 4 & 0x01010101;
}

/* Lists those of the lane's 4 rows that may reach the query's bar. */
DEVICE void list_rows(const search_params &p, const Tile &tile, const ScreenedQuery &query,
                      query_state &state, const screen_row (&rows)[4], const int32_t (&products)[4]) {
    uint32_t first_row = lane_id() / 4, reaching = 0;
    float uppers[4];
#pragma unroll
    for (int r = 0; r < 4; r++) {
        uppers[r] = screen_estimate(query.bound, rows[r], products[r]) + screen_slack(query.bound, rows[r]);
        reaching |= (uppers[r] >= query.bar) << 8 * r;
    }
    if (p.filter_count > 1)
        reaching &= passing_in_lane(p, tile, query);
    if (reaching == 0)
        return;
    uint32_t place = atomicAdd(&state.count, __popc(reaching));
    if (place + __popc(reaching) > query.places)
        return;
    candidate *list = p.candidates + query.first_place;
#pragma unroll
    for (int r = 0; r < 4; r++)
        if (reaching >> 8 * r & 1)
            list[place++] = {uppers[r], tile.first_slot + first_row + 8 * r};
}

/* Of numbers that are not negative. */
DEVICE float warp_largest(float value) {
    return __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(value)));
}

/* The query's bar, less the most slack that a row of the tile has, in the query's steps. */
DEVICE float bar_in_steps(const ScreenedQuery &query, screen_row most) {
    return (query.bar - (screen_slack(query.bound, most) + query.bound.offset)) * query.inverse_step;
}

/* A block's queries, and what each of its warps knows of the tile in hand. */
template <int QUERIES> struct ScreenShared {
    ScreenedQuery queries[QUERIES];
    alignas(8) float along_in_steps[QUERIES];
    struct {
        screen_row rows[TILE_SLOTS];
        float bars[QUERIES];
    } warps[SCREEN_THREADS(QUERIES) / 32];
};

DEVICE void fetch_screen_rows(screen_row *rows, const Tile &tile) {
    copy_async(shared_offset(rows + lane_id()),
               reinterpret_cast<uint64_t>(tile.copy + lane_id() * sizeof(screen_row)),
               tile.rows >> lane_id() & 1);
    copies_commit();
}

/* Nearly all products fall far short. So they are first tried against a bar for the whole tile, which takes
 * under four instructions each, and only then each by its own slack. */
template <int QUERIES>
DEVICE void screen_tile(const search_params &p, const Tile &tile, const Tile &next,
                        ScreenShared<QUERIES> &shared, const int32_t (&products)[2][QUERIES / 2]) {
    auto &own = shared.warps[warp_id()];
    copies_wait<0>();
    __syncwarp();
    screen_row most = own.rows[lane_id()], rows[4];
    most = {0, warp_largest(fabsf(most.along)), warp_largest(most.error), warp_largest(most.length)};
#pragma unroll
    for (int i = 0; i < QUERIES; i += 32)
        if (i + lane_id() < QUERIES)
            own.bars[i + lane_id()] = bar_in_steps(shared.queries[i + lane_id()], most);
#pragma unroll
    for (int r = 0; r < 4; r++) {
        uint32_t row = lane_id() / 4 + 8 * r;
        rows[r] = own.rows[row];
        if (!(tile.rows >> row & 1))
            rows[r].along = NAN; /* which reaches no bar */
    }
    __syncwarp();
    fetch_screen_rows(own.rows, next);

    /* Bit 2 i + c is the sign of the least shortfall. The slack has a surplus, so a row that is needed never
     * falls short by exactly 0; and a NaN that comes out of arithmetic is positive. */
    uint32_t first_query = lane_id() % 4 * 2, may_reach = 0;
#pragma unroll
    for (int i = QUERIES / 8 - 1; i >= 0; i--) {
        float2 along = *reinterpret_cast<const float2 *>(shared.along_in_steps + 8 * i + first_query);
        float2 bar = *reinterpret_cast<const float2 *>(own.bars + 8 * i + first_query);
#pragma unroll
        for (int c = 1; c >= 0; c--) {
            uint32_t signs = 0;
#pragma unroll
            for (int r = 0; r < 4; r++) {
                float needed = fmaf(c ? along.y : along.x, -rows[r].along, c ? bar.y : bar.x);
                float product = static_cast<float>(products[r / 2][4 * i + r % 2 * 2 + c]);
                signs |= __float_as_uint(fmaf(-rows[r].step, product, needed));
            }
            may_reach = __funnelshift_l(signs, may_reach, 1);
        }
    }

    /* A strict filter has a low bar, which many rows reach that only other filters pass. */
    auto query_of = [&](uint32_t bit) { return bit / 2 * 8 + first_query + bit % 2; };
#pragma unroll 1
    for (uint32_t left = p.filter_count > 1 ? may_reach : 0; left != 0; left &= left - 1)
        if (passing_in_lane(p, tile, shared.queries[query_of(__ffs(left) - 1)]) == 0)
            may_reach ^= left & -left;

#pragma unroll 1
    for (; may_reach != 0; may_reach &= may_reach - 1) {
        uint32_t chosen = __ffs(may_reach) - 1, query = query_of(chosen);
        int32_t four[4];
#pragma unroll
        for (int j = 0; j < QUERIES / 4; j++)
#pragma unroll
            for (int r = 0; r < 4; r++)
                four[r] = j == 0 || j == chosen ? products[r / 2][j / 2 * 4 + r % 2 * 2 + j % 2] : four[r];
        list_rows(p, tile, shared.queries[query], p.queries[blockIdx.x * QUERIES + query], rows, four);
    }
    __syncwarp();
}

/* Starts to copy the block's rounded queries. True in a thread that has found an active one. */
template <int QUERIES>
DEVICE bool load_queries(const search_params &p, ScreenShared<QUERIES> &shared, uint32_t rounded) {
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
    shared.queries[threadIdx.x] = {state.bound,    is_active ? request.bar : NAN, inverse_step,
                                   request.filter, request.first_place,           request.places};
    shared.along_in_steps[threadIdx.x] = state.bound.along * inverse_step;
    return is_active;
}

template <int QUERIES> DEVICE void screen(const search_params &p) {
    constexpr bool IN_WARPGROUPS = QUERIES == WARPGROUP_QUERIES;
    extern __shared__ __align__(128) int8_t rounded_queries[];
    __shared__ ScreenShared<QUERIES> shared;
    uint32_t rounded = shared_offset(rounded_queries), pitch = p.table.copy_pitch;
    let_next_kernel_start();
    if (p.filter_count > 0)
        wait_for_previous_kernel();
    TileWalk walk;
    Tile next = walk.next(p);
    Fragments arriving;
    load_fragments(arriving, next.copy, next.rows, 0, pitch);
    fetch_screen_rows(shared.warps[warp_id()].rows, next);
    wait_for_previous_kernel();
    bool is_active = load_queries(p, shared, rounded);
    copies_wait<0>();
    fence_for_wgmma();
    if (!__syncthreads_or(is_active))
        return;

    while (IN_WARPGROUPS ? !sync_some_and(1 + warp_id() / 4, 128, next.rows == 0) : next.rows != 0) {
        Tile tile = next;
        int32_t products[2][QUERIES / 2];
        /* The next values, of this tile or the next, are on their way while these are multiplied. */
        auto multiply = [&](uint32_t depth, auto is_first) {
            Fragments rows = arriving;
            bool is_last = depth + SCREEN_DEPTH >= pitch;
            if (is_last)
                next = walk.next(p);
            load_fragments(arriving, next.copy, next.rows, is_last ? 0 : depth + SCREEN_DEPTH, pitch);
            if constexpr (IN_WARPGROUPS) /* whose few warps cannot wait out a read of memory */
                prefetch_values(next.copy, next.rows, (is_last ? 0 : depth + SCREEN_DEPTH) + SCREEN_DEPTH,
                                pitch);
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
        screen_tile(p, tile, next, shared, products);
    }
    copies_wait<0>();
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
