/* The screen: multiplies the int8 copy by the rounded queries, and lists each row whose merit may reach a
 * query's bar.
 *
 * A block keeps its queries in shared memory. Its warps work apart, each taking whole tiles straight from
 * memory into registers. blockIdx.x counts groups of queries, which read the same tiles at about the same
 * time, so that all but the first find them in L2. */
#pragma once

#include "kernels/cuda/search/prepare.cuh"

struct __align__(16) ScreenedQuery {
    screen_query bound;
    float bar; /* NaN, which nothing reaches, unless the query is active */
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
                return {};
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

/* Leaves any value if it is not wanted. */
DEVICE uint4 load_once_if(bool wanted, const char *from) {
    uint4 v;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "
                 "@p ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4]; }"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "r"(static_cast<uint32_t>(wanted)));
    return v;
}

/* SCREEN_DEPTH values of a tile's rows, as mma's second operand: for each run, four sets of 8 rows. The sets
 * are chosen so that a lane ends up with the products of 8 consecutive rows. */
struct Fragments {
    uint4 runs[2][4];
};

DEVICE Fragments load_fragments(const Tile &tile, uint32_t depth, uint32_t copy_pitch) {
    uint32_t row = lane_id() / 8 * 8 + lane_id() / 4 % 2;
    const char *from = tile.copy + (TILE_SLOTS * (sizeof(screen_row) + depth) + row * COPY_RUN + lane_id() % 4 * 16);
    Fragments fragments;
#pragma unroll
    for (int run = 0; run < 2; run++) {
        uint32_t rows = run == 0 || depth + COPY_RUN < copy_pitch ? tile.rows >> row : 0;
#pragma unroll
        for (int set = 0; set < 4; set++)
            fragments.runs[run][set] = load_once_if(rows >> 2 * set & 1, from + (run * TILE_SLOTS + 2 * set) * COPY_RUN);
    }
    return fragments;
}

/* `products[i]` is this lane's 8 rows times query 8 × i + lane / 4. */
template <int QUERIES, bool IS_FIRST>
DEVICE void multiply(int32_t (&products)[QUERIES / 8][8], const uint4 *queries, const Fragments &rows) {
#pragma unroll
    for (int step = 0; step < 4; step++) {
#pragma unroll
        for (int i = 0; i < QUERIES / 8; i += 2) {
            uint4 a = queries[(step * QUERIES / SCREEN_QUERIES + i / 2) * 32];
#pragma unroll
            for (int set = 0; set < 4; set++) {
                uint4 b = rows.runs[step / 2][set];
                int32_t *low = products[i] + 2 * set, *high = products[i + 1] + 2 * set;
                if (IS_FIRST && step == 0)
                    low[0] = low[1] = high[0] = high[1] = 0;
                asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                             "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                             : "+r"(low[0]), "+r"(low[1]), "+r"(high[0]), "+r"(high[1])
                             : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(step % 2 ? b.z : b.x),
                               "r"(step % 2 ? b.w : b.y));
            }
        }
    }
}

/* A value of the j-th of this lane's 8 rows, given that of row `lane` in each lane. */
DEVICE float of_own_row(float value, int j) {
    return __shfl_sync(WHOLE_WARP, value, lane_id() % 4 * 8 + j);
}

DEVICE float most_of_own_rows(float value) {
#pragma unroll
    for (int half = 4; half > 0; half /= 2)
        value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, half));
    return of_own_row(value, 0);
}

DEVICE void list_rows(const search_params &p, const Tile &tile, const ScreenedQuery &query, uint32_t number,
                      const screen_row (&rows)[8], const int32_t (&products)[8], bool may_reach) {
    uint32_t first_row = lane_id() % 4 * 8, reaching = 0, wanted = may_reach ? tile.rows : 0;
    if (may_reach && p.filter_count > 1)
        wanted = p.passing[tile.number * p.filter_count + query.filter];
    float uppers[8];
#pragma unroll
    for (int j = 0; j < 8; j++) {
        uppers[j] = screen_estimate(query.bound, rows[j], products[j]) + screen_slack(query.bound, rows[j]);
        reaching |= (uppers[j] >= query.bar) << j;
    }
    reaching &= wanted >> first_row;
    if (reaching == 0)
        return;
    uint32_t place = atomicAdd(&p.queries[number].count, __popc(reaching));
#pragma unroll
    for (int j = 0; j < 8; j++)
        if (reaching >> j & 1 && place < query.places)
            p.candidates[query.first_place + place++] = {uppers[j], tile.first_slot + first_row + j, false};
}

/* Nearly all products fall far short. So a lane first tries its 8 rows at once, with the most slack that any
 * of them has, and only then each by its own. `summary` is that of row `lane`. */
template <int QUERIES>
DEVICE void screen_tile(const search_params &p, const Tile &tile, screen_row summary, const ScreenedQuery *queries,
                        const int32_t (&products)[QUERIES / 8][8]) {
    if (!(tile.rows >> lane_id() & 1))
        summary = {0, NAN, 0, 0};
    screen_row rows[8];
#pragma unroll
    for (int j = 0; j < 8; j++)
        rows[j] = {of_own_row(summary.step, j), of_own_row(summary.along, j), 0, 0};
    float error = most_of_own_rows(summary.error), length = most_of_own_rows(summary.length);
    float along = most_of_own_rows(fabsf(summary.along));

    uint32_t may_reach = 0;
#pragma unroll
    for (int i = 0; i < QUERIES / 8; i++) {
        const ScreenedQuery &query = queries[8 * i + lane_id() / 4];
        screen_query bound = query.bound;
        float rest = fmaf(bound.per_error, error,
                          fmaf(bound.per_length, length, fmaf(bound.per_along, along, bound.constant + bound.offset)));
        float best = NAN;
#pragma unroll
        for (int j = 0; j < 8; j++)
            best = fmaxf(best, fmaf(bound.step, rows[j].step * static_cast<float>(products[i][j]),
                                    bound.along * rows[j].along));
        may_reach |= (best + rest >= query.bar) << i;
    }

    uint32_t left = __reduce_or_sync(WHOLE_WARP, may_reach);
    if (left == 0)
        return;
#pragma unroll
    for (int j = 0; j < 8; j++)
        rows[j].error = of_own_row(summary.error, j), rows[j].length = of_own_row(summary.length, j);
#pragma unroll 1
    for (; left != 0; left &= left - 1) {
        uint32_t chosen = __ffs(left) - 1, query = 8 * chosen + lane_id() / 4;
        int32_t own[8];
#pragma unroll
        for (int i = 0; i < QUERIES / 8; i++)
#pragma unroll
            for (int j = 0; j < 8; j++)
                own[j] = i == 0 || i == chosen ? products[i][j] : own[j];
        list_rows(p, tile, queries[query], blockIdx.x * QUERIES + query, rows, own, may_reach >> chosen & 1);
        __syncwarp();
    }
}

/* Starts to copy the block's rounded queries, step by step. False if none of them is active. */
template <int QUERIES> DEVICE bool load_queries(const search_params &p, ScreenedQuery *queries, uint4 *rounded) {
    uint32_t number = blockIdx.x * QUERIES + threadIdx.x, depth = screen_depth(p.table);
    bool is_active = false;
    if (threadIdx.x < QUERIES) {
        const query_state &state = p.queries[min(number, p.query_count - 1)];
        const query_request &request = state.request;
        is_active = number < p.query_count && state.status == QUERY_ACTIVE;
        queries[threadIdx.x] = {state.bound, is_active ? request.bar : NAN, request.filter, request.first_place,
                                request.places};
    }
    constexpr uint32_t SETS = QUERIES / SCREEN_QUERIES;
    const int8_t *from = p.rounded + blockIdx.x * QUERIES * depth + lane_id() * 16;
    for (uint32_t i = warp_id(); i < SETS * depth / 32; i += blockDim.x / 32)
        copy_async(shared_offset(rounded + i * 32 + lane_id()),
                   reinterpret_cast<uint64_t>(from + i % SETS * SCREEN_QUERIES * depth + i / SETS * 512));
    copies_commit();
    return is_active;
}

template <int QUERIES> DEVICE void screen(const search_params &p) {
    extern __shared__ uint4 rounded[];
    __shared__ ScreenedQuery queries[QUERIES];
    let_next_kernel_start();
    wait_for_previous_kernel();
    bool is_active = load_queries<QUERIES>(p, queries, rounded);
    uint32_t pitch = p.table.copy_pitch;
    TileWalk walk;
    Tile next = walk.next(p);
    Fragments arriving = load_fragments(next, 0, pitch);
    copies_wait<0>();
    if (!__syncthreads_or(is_active))
        return;

    while (next.rows != 0) {
        Tile tile = next;
        int32_t products[QUERIES / 8][8];
        uint4 summary;
        auto advance = [&](uint32_t depth) {
            Fragments arrived = arriving;
            bool is_last = depth + SCREEN_DEPTH >= pitch;
            if (is_last)
                next = walk.next(p);
            if (depth == 0)
                summary = load_once_if(tile.rows >> lane_id() & 1, tile.copy + lane_id() * sizeof(screen_row));
            arriving = load_fragments(next, is_last ? 0 : depth + SCREEN_DEPTH, pitch);
            return arrived;
        };
        multiply<QUERIES, true>(products, rounded + lane_id(), advance(0));
#pragma unroll 1
        for (uint32_t depth = SCREEN_DEPTH; depth < pitch; depth += SCREEN_DEPTH) {
            __builtin_assume(depth != 0);
            multiply<QUERIES, false>(products, rounded + depth * QUERIES / sizeof(uint4) + lane_id(), advance(depth));
        }
        screen_tile<QUERIES>(p, tile,
                             {__uint_as_float(summary.x), __uint_as_float(summary.y), __uint_as_float(summary.z),
                              __uint_as_float(summary.w)},
                             queries, products);
    }
}

#define SCREEN_KERNEL(queries)                                                                               \
    extern "C" __global__ void __launch_bounds__(SCREEN_THREADS(queries), 1)                                 \
        screen_##queries(const __grid_constant__ search_params p) {                                          \
        screen<queries>(p);                                                                                  \
    }
SCREEN_KERNEL(16)
SCREEN_KERNEL(32)
SCREEN_KERNEL(64)
SCREEN_KERNEL(128)
