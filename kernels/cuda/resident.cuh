/* The resident kernel, for sm_90a: B stays in shared memory, and requests are posted through host memory, one
 * at a time. Every block works on its own columns. Besides, the link warps of the first blocks are *relays*,
 * which bring A across the link, once, into L2, and those of the next blocks are *collectors*, which pick up
 * the results and store them in long runs. Rows move through in order, so on a taller request the link
 * works in both directions while the chains run. Every wait for another block gives up after `patience_ns`.
 */
#pragma once

#include "kernels/cuda/resident_lone.cuh"

/* A warp takes one stage of one group of 8 rows. One SM cannot fill the link, so neighbouring stages go to
 * different ones. */
DEVICE void relay(const resident_params &p, const Post &post, const resident_row *table, uint32_t warp) {
    uint32_t shares = warp < RESIDENT_RELAY_WARPS ? (post.rows() + 7) / 8 * p.k_stages : 0;
    for (uint32_t share = warp * RESIDENT_RELAYS + blockIdx.x; share < shares;
         share += RESIDENT_RELAYS * RESIDENT_RELAY_WARPS) {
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
                __stcg(at<uint4>(relayed_stage(p, group, stage) + stage_offset(8, i)), values[i]);
        __syncwarp();
        if (lane_id() == 0)
            store_release(&at<resident_board>(p.board)->arrived[group][stage], post.sequence());
    }
}

DEVICE uint32_t row_runs(const resident_params &p) {
    return (p.finish.columns + RESIDENT_COLLECT_COLUMNS - 1) / RESIDENT_COLLECT_COLUMNS;
}

DEVICE bool collect(const resident_params &p, const Post &post, const resident_row *table,
                    uint32_t first_run) {
    uint32_t runs = row_runs(p);
    for (uint32_t run = first_run; run < post.rows() * runs;
         run += RESIDENT_COLLECTORS * RESIDENT_LINK_WARPS) {
        uint32_t row = run / runs, column = run % runs * RESIDENT_COLLECT_COLUMNS + lane_id() * 4;
        uint64_t from = result_at(p, row, column), c = post_row(p, post, table, row).c;
        bool present = column < p.columns;
        uint4 v = {};
        if (!words_await(p, from, present, v))
            return false;
        RowTarget target = {c & ~1ULL, static_cast<uint32_t>(c & 1 ? OUTPUT_F32 : OUTPUT_NARROW), 0};
        float x[4] = {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
        if (column < p.finish.columns)
            store_dense(p.finish, target, column, x, static_cast<int>(min(4, p.finish.columns - column)));
        if (present)
            __stcg(at<uint4>(from), empty_words());
    }
    return true;
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    resident(const __grid_constant__ resident_params p) {
    __shared__ Post post;
    __shared__ resident_row table[RESIDENT_ROWS_MAX];
    __shared__ float tile[BAND_ROWS * TILE_PITCH<64>];
    __shared__ bool abandoned;
    uint32_t warp = warp_id(), link_warp = warp - FIRST_LINK_WARP, collector = blockIdx.x - RESIDENT_RELAYS;
    bool relays = blockIdx.x < RESIDENT_RELAYS;
    Ring ring = ring_at(ring_start(p), RESIDENT_SLOT_BYTES, RESIDENT_SLOTS);
    if (threadIdx.x == 4 * 32) {
        ring_prepare<RESIDENT_SLOTS>(ring, 4);
        abandoned = false;
    }
    if (warp < 4)
        weights_load(p, warp);

    for (uint64_t seen = p.first_sequence - 1;;) {
        bool on_time = link_warp != 0 || post_await(p, seen, post);
        if (!__syncthreads_and(on_time))
            return;
        if (blockIdx.x == 0 && warp >= FIRST_LINK_WARP)
            post_publish(p, post, table);
        if (post.generation() != p.generation)
            return;
        seen = post.sequence();
        bool collects =
            collector < RESIDENT_COLLECTORS && collector * RESIDENT_LINK_WARPS < post.rows() * row_runs(p);

        bool is_lone = __shfl_sync(WHOLE_WARP, post.rows(), 0) == 1;
        if (warp < 4) {
            if (is_lone)
                lone_work(p, tile, abandoned);
            else
                work(p, post, ring, tile, abandoned);
        } else if (warp < FIRST_LINK_WARP) {
            if (!is_lone)
                feed(p, post, ring, abandoned);
            on_time = !abandoned;
        } else {
            if (post.uses_table() && blockIdx.x != 0 && (relays || collects))
                table_fetch(p, post, table);
            if (is_lone)
                on_time = lone_fetch(p, post, abandoned);
            else if (relays)
                relay(p, post, table, link_warp);
            if (collects && on_time)
                on_time = collect(p, post, table, collector * RESIDENT_LINK_WARPS + link_warp);
        }
        if (!__syncthreads_and(on_time))
            return;
        /* The release covers the whole block's stores, which the barrier has put before it. */
        if (collects && link_thread() == 32)
            store_release_system(at<resident_mailbox>(p.mailbox)->done + collector, seen);
    }
}
