/* The resident kernel's short cut for a single row, which spares it a fence, a flag and a copy. Block 0
 * brings the row across the link, and every other block watches the row's own bytes in L2, which announce
 * themselves by not being RESIDENT_EMPTY. Requests use the two halves of `p.lone` in turn, and each clears
 * the other. */
#pragma once

#include "kernels/cuda/resident_work.cuh"

constexpr uint32_t LONE_BARRIER = 3, LONE_THREADS = 128 + 32 * RESIDENT_LINK_WARPS;
static_assert(RESIDENT_K_MAX * 2 == 16 * 32 * RESIDENT_LINK_WARPS,
              "a link thread for each 16 bytes of a row");
static_assert(RESIDENT_K_MAX * 2 * 8 <= RESIDENT_SLOTS * RESIDENT_SLOT_BYTES,
              "the idle ring holds a whole group");

DEVICE uint64_t lone_piece(const resident_params &p, uint32_t half) {
    return p.lone + half * RESIDENT_K_MAX * 2 + link_thread() * 16;
}

/* RESIDENT_EMPTY is two NaNs in either dtype, and so is what takes its place. */
DEVICE uint32_t not_empty(uint32_t pair) {
    return pair == RESIDENT_EMPTY ? 0x7fff7fff : pair;
}

/* The link warps put the row where the ring is. False if it did not come. */
DEVICE bool lone_fetch(const resident_params &p, const Post &post, volatile bool &abandoned) {
    uint32_t stage = link_thread() / 32, k = link_thread() * 8;
    uint64_t piece = lone_piece(p, post.lone_half());
    if (blockIdx.x ==
        RESIDENT_RELAYS) /* the first collector, whose answer orders this before the next request */
        __stcg(at<uint4>(lone_piece(p, 1 - post.lone_half())), empty_words());
    if (own_columns(p) == 0)
        return true;

    uint4 v = {};
    if (stage < p.k_stages && blockIdx.x == 0) {
        if (k < p.k)
            v = __ldcv(at<const uint4>(post.words[POST_A] + 2 * k));
        __stcg(at<uint4>(piece), make_uint4(not_empty(v.x), not_empty(v.y), not_empty(v.z), not_empty(v.w)));
    } else if (stage < p.k_stages && !words_await(p, piece, true, v)) {
        abandoned = true;
    }
    *static_cast<uint4 *>(
        __cvta_shared_to_generic(ring_start(p) + stage * GROUP_STAGE_BYTES + stage_offset(8, 0))) = v;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync_some(LONE_BARRIER, LONE_THREADS);
    return !abandoned;
}

template <bool BF16> DEVICE void lone_accumulate(const resident_params &p, uint32_t column, float (&c)[4]) {
    uint32_t a = wgmma_start(ring_start(p)), b = wgmma_start(dynamic_shared() + column * ATOM_ROW_BYTES);
    uint32_t b_atom = p.block_columns * ATOM_ROW_BYTES / 16;
    wgmma_pin(c);
#pragma unroll 1
    for (uint32_t stage = 0; stage < p.k_stages;
         stage++, a += GROUP_STAGE_BYTES / 16, b += STAGE_ATOMS * b_atom)
        wgmma_atoms<BF16, 8, STAGE_ATOMS>(c, {a, GROUP_ATOM_BYTES / 16}, {b, b_atom}, [] {});
    wgmma_wait<0>();
    wgmma_pin(c);
}

DEVICE void lone_work(const resident_params &p, float *tile, const volatile bool &abandoned) {
    if (own_columns(p) > 0)
        sync_some(LONE_BARRIER, LONE_THREADS);
    for (uint32_t column = 0; column < own_columns(p) && !abandoned; column += 64) {
        float c[4] = {};
        if (p.finish.bf16)
            lone_accumulate<true>(p, column, c);
        else
            lone_accumulate<false>(p, column, c);
        band_stage(tile, c);
        band_hand_over(p, tile, 0, 1, column);
    }
}
