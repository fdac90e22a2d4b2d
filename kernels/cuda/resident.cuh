/* The resident kernel, for sm_80 and later. It stays on the device and takes requests for any matrix through
 * host memory, one at a time, which spares each its launches and copies. Rows move through in order, so on a
 * taller request the link works in both directions while the blocks multiply.
 *
 * A block's warps have four jobs: to multiply, to feed B, to feed A, and to serve the link. */
#pragma once

#include "kernels/cuda/resident_collect.cuh"
#include "kernels/cuda/resident_multiply.cuh"

constexpr uint32_t FIRST_B_FEED_WARP = MULTIPLY_WARPS, FIRST_A_FEED_WARP = FIRST_B_FEED_WARP + B_FEED_WARPS;
constexpr uint32_t FIRST_LINK_WARP = FIRST_A_FEED_WARP + A_FEED_WARPS;

/* The first blocks form pairs, which take the rows in turn. The even block of a pair relays, and the odd one
 * collects. */
DEVICE void link(const resident_params &p, const resident_request &r, uint32_t sequence, uint32_t thread) {
    uint32_t pair = blockIdx.x / 2;
    if (pair >= p.link_pairs || r.rows == 0)
        return;
    if (blockIdx.x % 2 == 0)
        relay(p, r, pair, thread);
    else
        collect(p, r, sequence, pair, thread);
}

/* Runs one job's loop. Each job has a loop of its own, so that none holds registers for another. `begin` says
 * whether the kernel may go on to the next request. */
template <class Begin, class Work, class End> DEVICE void serve(Begin begin, Work work, End end) {
    while (sync_some_and(0, RESIDENT_THREADS, begin())) {
        work();
        sync_some(0, RESIDENT_THREADS);
        end();
    }
}

template <class Work> DEVICE void serve(Work work) {
    serve([] { return true; }, work, [] {});
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    resident(const __grid_constant__ resident_params p) {
    __shared__ resident_request request;
    __shared__ uint32_t sequence;
    uint32_t warp = warp_id();
    if (warp < FIRST_B_FEED_WARP) {
        serve([&] { multiply(p, request, warp); });
    } else if (warp < FIRST_A_FEED_WARP) {
        serve([&] { feed_weights(p, request, warp - FIRST_B_FEED_WARP); });
        copies_commit();
        copies_wait<0>();
    } else if (warp < FIRST_LINK_WARP) {
        serve([&] { feed_rows(p, request, warp - FIRST_A_FEED_WARP); });
    } else {
        uint32_t thread = threadIdx.x - 32 * FIRST_LINK_WARP;
        if (thread == 0) {
            fifos_prepare(p);
            sequence = p.sequence;
            abandoned = false;
        }
        __syncwarp();
        serve([&] { return warp != FIRST_LINK_WARP || request_await(p, request, sequence); },
              [&] { link(p, request, sequence, thread); },
              [&] {
                  if (thread == 0)
                      fifos_advance(p, request);
                  __syncwarp();
              });
    }
}
