/* The resident kernel: B stays in shared memory, and requests are posted through host memory, one at a time.
 *
 * Every block has worker warps, which hold its columns. The link warps of the first blocks are *relays*: they
 * watch the mailbox and bring A across the link, once, into L2. Those of the next blocks are *collectors*:
 * they pick up the accumulators and finish them in long runs. Rows move in groups of 8, so on a taller
 * request the link works in both directions while the chains run. Every wait gives up after `patience_ns`. */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/finish.cuh"

constexpr uint32_t STAGE_K = STAGE_ATOMS * ATOM_K;
constexpr uint32_t TILE_STAGE_BYTES = STAGE_ATOMS * 16 * ATOM_ROW_BYTES;
constexpr uint32_t LINK_BARRIER = 1, WORKER_BARRIER = 2;
static_assert(STAGE_K == 32 * 8, "a warp moves one row's stage in one instruction");
static_assert(RESIDENT_K_STAGES_MAX == 32, "a warp watches one group's stages in one instruction");
static_assert(RESIDENT_ROWS_MAX <= 32 * RESIDENT_LINK_WARPS,
              "the link warps read the table in one instruction");

DEVICE uint64_t load_acquire_system(const uint64_t *from) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

DEVICE uint64_t load_acquire(const uint64_t *from) {
    uint64_t value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

DEVICE void store_release(uint64_t *to, uint64_t value) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE void store_release_system(uint64_t *to, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE uint4 load_fresh(uint64_t from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

/* Spins the whole warp until `ready` holds in every lane. False if that took too long. */
template <class Ready> DEVICE bool spin_until(const resident_params &p, Ready ready) {
    uint64_t deadline = 0;
#pragma unroll 1
    for (uint32_t tries = 1; !__all_sync(WHOLE_WARP, ready()); tries++) {
        if (tries % 1024 != 0)
            continue;
        if (deadline == 0)
            deadline = clock_ns() + p.patience_ns;
        if (__any_sync(WHOLE_WARP, clock_ns() > deadline))
            return false;
    }
    return true;
}

struct Post {
    uint64_t words[POST_WORDS];

    __device__ uint32_t rows() const {
        return words[POST_CONTROL] & 0xffff;
    }
    __device__ bool uses_table() const {
        return (words[POST_CONTROL] >> 16 & 0xffff) != 0;
    }
    __device__ uint32_t generation() const {
        return words[POST_CONTROL] >> 32;
    }
    __device__ uint64_t sequence() const {
        return words[POST_SEQUENCE];
    }
};

/* One warp waits for a post later than `seen`. Relays read the host's, and block 0 copies it for the rest. */
DEVICE bool post_await(const resident_params &p, uint64_t seen, Post &post) {
    constexpr uint64_t UNTAGGED = (1ULL << POST_TAG_SHIFT) - 1;
    uint32_t own = lane_id() % POST_WORDS;
    uint64_t *copy = at<resident_board>(p.board)->post + own;
    const uint64_t *from = blockIdx.x < p.relays ? at<resident_mailbox>(p.mailbox)->post + own : copy;
    uint64_t word = 0;
    bool arrived = spin_until(p, [&] {
        word = load_acquire_system(from);
        uint64_t sequence = __shfl_sync(WHOLE_WARP, word, POST_SEQUENCE) & UNTAGGED;
        return sequence > seen && word >> POST_TAG_SHIFT == (sequence & 0xffff);
    });
    if (arrived && lane_id() < POST_WORDS) {
        post.words[own] = word & UNTAGGED;
        if (blockIdx.x == 0)
            *static_cast<volatile uint64_t *>(copy) = word;
    }
    return arrived;
}

DEVICE resident_row post_row(const resident_params &p, const Post &post, const resident_row *table,
                             uint32_t row) {
    if (post.uses_table())
        return table[row];
    uint64_t c_row_bytes = p.finish.columns * (post.words[POST_C] & 1 ? 4 : 2);
    return {post.words[POST_A] + 2ULL * p.k * row, post.words[POST_C] + c_row_bytes * row};
}

DEVICE void table_fetch(const resident_params &p, const Post &post, resident_row *table) {
    uint32_t row = threadIdx.x - 32 * RESIDENT_WORKER_WARPS;
    if (row < post.rows())
        reinterpret_cast<uint4 *>(table)[row] =
            __ldcv(reinterpret_cast<const uint4 *>(at<resident_mailbox>(p.mailbox)->table) + row);
    sync_some(LINK_BARRIER, 32 * RESIDENT_LINK_WARPS);
}

/* This lane's 16 bytes of the first row of a group's stage. The group's other rows follow. */
DEVICE uint64_t relayed_stage(const resident_params &p, uint32_t group, uint32_t stage) {
    return p.a + (group * p.k_stages + stage) * RESIDENT_STAGE_BYTES + lane_id() * 16;
}

/* A warp takes one stage of one group. Neighbouring stages go to different SMs: one alone cannot fill the
 * link. */
DEVICE void relay(const resident_params &p, const Post &post, const resident_row *table, uint32_t warp) {
    uint32_t shares = (post.rows() + 7) / 8 * p.k_stages;
    for (uint32_t share = warp * p.relays + blockIdx.x; share < shares;
         share += p.relays * RESIDENT_LINK_WARPS) {
        uint32_t group = share / p.k_stages, stage = share % p.k_stages;
        uint32_t k = stage * STAGE_K + lane_id() * 8, rows = min(8, post.rows() - 8 * group);
        uint4 values[8] = {};
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            if (i < rows && k < p.k)
                values[i] = __ldcv(at<const uint4>(post_row(p, post, table, 8 * group + i).a + 2 * k));
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            if (i < rows)
                __stcg(at<uint4>(relayed_stage(p, group, stage) + i * STAGE_K * 2), values[i]);
        __syncwarp();
        if (lane_id() == 0)
            store_release(&at<resident_board>(p.board)->arrived[group][stage], post.sequence());
    }
}

/* A lane's 16 bytes of a row's stage, in a tile whose atoms hold `rows` rows. */
DEVICE uint32_t stage_offset(uint32_t rows, uint32_t row) {
    return lane_id() / 8 * rows * ATOM_ROW_BYTES + atom_offset(row, lane_id() % 8);
}

DEVICE uint32_t weights_start() {
    return dynamic_shared() + RESIDENT_WORKER_WARPS * RESIDENT_STAGES * RESIDENT_STAGE_BYTES;
}

DEVICE uint32_t own_tiles(const resident_params &p) {
    return min(p.block_tiles, p.tiles - min(p.tiles, blockIdx.x * p.block_tiles));
}

DEVICE void weights_load(const resident_params &p, uint32_t warp) {
    for (uint32_t row = warp; row < own_tiles(p) * 16; row += RESIDENT_WORKER_WARPS) {
        uint64_t from = p.b + 2ULL * p.pitch * (blockIdx.x * p.block_tiles * 16 + row);
        uint32_t to = weights_start() + row / 16 * p.k_stages * TILE_STAGE_BYTES + stage_offset(16, row % 16);
        for (uint32_t k = lane_id() * 8; k < p.k_stages * STAGE_K; k += STAGE_K, to += TILE_STAGE_BYTES)
            copy_async(to, from + (k < p.pitch ? 2 * k : 0), k < p.pitch);
    }
    copies_commit();
    copies_wait<0>();
    sync_some(WORKER_BARRIER, 32 * RESIDENT_WORKER_WARPS);
}

/* A worker streams one group of A from L2 through a ring of its own. Rows beyond the group's hold whatever
 * they held before, which touches only accumulators that nobody reads. */
struct ResidentSource {
    uint64_t from;
    uint32_t rows, k_stages, ring, weights;
    uint32_t taken = 0;

    __device__ void fetch(uint32_t stage) const {
        uint32_t to = ring + stage % RESIDENT_STAGES * RESIDENT_STAGE_BYTES;
        uint32_t wanted = stage < k_stages ? rows : 0;
        uint64_t start = from + stage * RESIDENT_STAGE_BYTES;
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            copy_async_if(i < wanted, to + stage_offset(8, i), start + i * STAGE_K * 2);
        copies_commit();
    }
    __device__ Stage upcoming() {
        uint32_t i = taken++;
        return {ring + i % RESIDENT_STAGES * RESIDENT_STAGE_BYTES, weights + min(i, k_stages - 1) * TILE_STAGE_BYTES,
                8 * ATOM_ROW_BYTES, 16 * ATOM_ROW_BYTES};
    }
    __device__ void await() const {
        copies_wait<RESIDENT_STAGES - 2>();
        __syncwarp();
    }
    __device__ void release(uint32_t stage) const {
        __syncwarp();
        fetch(stage + RESIDENT_STAGES);
    }
};

DEVICE uint64_t result_at(const resident_params &p, uint32_t row, uint32_t column) {
    return p.results + 4 * (row * p.tiles * 16 + column);
}

DEVICE bool work(const resident_params &p, const Post &post, uint32_t warp) {
    uint32_t tiles = own_tiles(p), shares = (post.rows() + 7) / 8 * tiles;
    for (uint32_t share = warp; share < shares; share += RESIDENT_WORKER_WARPS) {
        uint32_t group = share / tiles, tile = share % tiles;
        ResidentSource source = {relayed_stage(p, group, 0),
                                 min(8, post.rows() - 8 * group),
                                 in_register(p.k_stages),
                                 dynamic_shared() + warp * RESIDENT_STAGES * RESIDENT_STAGE_BYTES,
                                 weights_start() + tile * p.k_stages * TILE_STAGE_BYTES};
        const uint64_t *arrived =
            at<resident_board>(p.board)->arrived[group] + min(lane_id(), p.k_stages - 1);
        uint64_t sequence = post.sequence();
        if (!spin_until(p, [&] { return load_acquire(arrived) == sequence; }))
            return false;
        for (uint32_t stage = 0; stage < RESIDENT_STAGES; stage++)
            source.fetch(stage);

        float c[1][4] = {};
        if (p.finish.bf16)
            chain_run<true>(c, source, source.k_stages);
        else
            chain_run<false>(c, source, source.k_stages);

        uint32_t column = (blockIdx.x * p.block_tiles + tile) * 16;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (accumulator_row(i) < source.rows)
                *at<volatile float>(result_at(p, 8 * group + accumulator_row(i),
                                              column + accumulator_column(i))) = canonical(c[0][i]);
    }
    return true;
}

DEVICE uint32_t row_runs(const resident_params &p) {
    return (p.finish.columns + RESIDENT_COLLECT_COLUMNS - 1) / RESIDENT_COLLECT_COLUMNS;
}

/* A result announces itself by not being RESIDENT_EMPTY, which spares the workers a fence and a flag. */
DEVICE bool collect(const resident_params &p, const Post &post, const resident_row *table,
                    uint32_t first_run) {
    uint32_t runs = row_runs(p);
    for (uint32_t run = first_run; run < post.rows() * runs; run += p.collectors * RESIDENT_LINK_WARPS) {
        uint32_t row = run / runs, column = run % runs * RESIDENT_COLLECT_COLUMNS + lane_id() * 4;
        uint64_t from = result_at(p, row, column), c = post_row(p, post, table, row).c;
        bool present = column < p.tiles * 16;
        uint4 v = {};
        if (!spin_until(p, [&] {
                if (present)
                    v = load_fresh(from);
                return max(max(v.x, v.y), max(v.z, v.w)) != RESIDENT_EMPTY;
            }))
            return false;
        RowTarget target = {c & ~1ULL, static_cast<uint32_t>(c & 1 ? OUTPUT_F32 : OUTPUT_NARROW), 0};
        finish(p.finish, target, row, column,
               make_float4(__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z),
                           __uint_as_float(v.w)));
        if (present)
            __stcg(at<uint4>(from),
                   make_uint4(RESIDENT_EMPTY, RESIDENT_EMPTY, RESIDENT_EMPTY, RESIDENT_EMPTY));
    }
    return true;
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    resident(const __grid_constant__ resident_params p) {
    __shared__ Post post;
    __shared__ resident_row table[RESIDENT_ROWS_MAX];
    uint32_t warp = warp_id(), link_warp = warp - RESIDENT_WORKER_WARPS, collector = blockIdx.x - p.relays;
    bool is_worker = warp < RESIDENT_WORKER_WARPS, relays = blockIdx.x < p.relays;
    if (is_worker)
        weights_load(p, warp);

    for (uint64_t seen = p.first_sequence - 1;;) {
        bool on_time = link_warp != 0 || post_await(p, seen, post);
        if (!__syncthreads_and(on_time) || post.generation() != p.generation)
            return;
        seen = post.sequence();
        bool collects =
            collector < p.collectors && collector * RESIDENT_LINK_WARPS < post.rows() * row_runs(p);

        if (is_worker) {
            on_time = work(p, post, warp);
        } else if (relays || collects) {
            if (post.uses_table())
                table_fetch(p, post, table);
            if (relays)
                relay(p, post, table, link_warp);
            else
                on_time = collect(p, post, table, collector * RESIDENT_LINK_WARPS + link_warp);
        }
        if (!__syncthreads_and(on_time))
            return;
        /* The release covers the whole block's stores, which the barrier has put before it. */
        if (collects && threadIdx.x == 0)
            store_release_system(at<resident_mailbox>(p.mailbox)->done + collector, seen);
    }
}
