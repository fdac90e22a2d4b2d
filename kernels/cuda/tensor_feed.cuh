/* Feeds a block its tiles of A and B through a ring, with the tensor memory accelerator. sm_90 and later.
 *
 * blockIdx.x counts rows and blockIdx.y columns, so neighbouring SMs read the same columns of B at the same
 * time. That is up to 1.5 times as fast as letting them share rows of A, and leaves multicast nothing to
 * gain. A block keeps its rows and walks along the columns. Its last warp feeds, and the others read. */
#pragma once

#include "kernels/cuda/feed.cuh"

constexpr uint32_t RING_READY_BARRIER = 15;

DEVICE void tensor_prefetch(const tensor_map &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/* Loads the map's box. Whatever lies outside the tensor arrives as zeros. */
DEVICE void tensor_load(uint32_t to, const tensor_map &map, uint32_t row, uint32_t atom, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {0, %2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(row), "r"(atom), "r"(barrier)
                 : "memory");
}

DEVICE uint32_t block_first_row(const fed_params &p) {
    return blockIdx.x * p.block_rows;
}

DEVICE uint32_t block_first_column(const fed_params &p) {
    return blockIdx.y * p.block_columns;
}

DEVICE Ring tensor_ring(const fed_params &p) {
    Ring ring = ring_at(in_register(dynamic_shared()), p.stage_bytes, p.stages);
    ring.barriers = in_register(ring.barriers);
    return ring;
}

DEVICE bool is_feeder(const fed_params &p) {
    return warp_id() == p.readers;
}

/* A stage holds some atoms of the block's columns of B, then the same atoms of its rows of A. */
DEVICE void tensor_feed(const fed_params &p, Ring ring) {
    if (elect_one()) {
        tensor_prefetch(p.b);
        tensor_prefetch(p.a);
        ring_prepare<STAGES_MAX>(ring, p.readers);
    }
    __syncwarp();
    arrive_some(RING_READY_BARRIER, 32 * (p.readers + 1));
    wait_for_previous_kernel();
    if (!elect_one())
        return;

    uint32_t a_offset = p.stage_atoms * p.block_columns * ATOM_ROW_BYTES, row = block_first_row(p), fed = 0;
#pragma unroll 1
    for (uint32_t column = block_first_column(p); column < p.columns; column += p.column_step) {
#pragma unroll 1
        for (uint32_t atom = 0; atom < p.atoms; atom += p.stage_atoms, fed++, ring.advance()) {
            if (fed >= ring.stages)
                barrier_wait(ring.empty(), ring.parity ^ 1);
            tensor_load(ring.data(), p.b, column, atom, ring.full());
            tensor_load(ring.data() + a_offset, p.a, row, atom, ring.full());
            barrier_expect(ring.full(), ring.stage_bytes);
        }
    }
}

/* Every reader calls this before it touches the ring. */
DEVICE void tensor_ring_await(const fed_params &p) {
    sync_some(RING_READY_BARRIER, 32 * (p.readers + 1));
}
