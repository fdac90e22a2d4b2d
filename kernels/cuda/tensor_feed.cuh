/* Feeds a block its tiles of A and B through a FIFO, with the tensor memory accelerator.
 *
 * blockIdx.x counts rows and blockIdx.y columns, so neighbouring SMs read the same columns of B at the same
 * time. That is up to 1.5 times as fast as letting them share rows of A, and leaves multicast nothing to
 * gain. A block keeps its rows and walks along the columns. Its last warp feeds, and the others read. */
#pragma once

#include "kernels/cuda/fifo.cuh"
#include "kernels/cuda/params.h"

constexpr uint32_t FIFO_READY_BARRIER = 15;
constexpr int64_t BARRIER_PATIENCE_CYCLES = 16'000'000'000; /* about 8 s */

/* True in one lane of the warp. Unlike a test of the lane, it lets the compiler keep that lane's values in
 * uniform registers, which the accelerator's instructions take; otherwise each costs a loop of 200 cycles. */
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
    if (barrier_passed(barrier, parity))
        return;
    int64_t deadline = clock64() + BARRIER_PATIENCE_CYCLES;
#pragma unroll 1
    while (!barrier_passed(barrier, parity))
        if (clock64() > deadline)
            __trap();
}

DEVICE void barrier_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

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

DEVICE uint32_t block_first_row(const warpgroup_params &p) {
    return blockIdx.x * p.block_rows;
}

DEVICE uint32_t block_first_column(const warpgroup_params &p) {
    return blockIdx.y * p.block_columns;
}

DEVICE Fifo tensor_fifo(const warpgroup_params &p) {
    __shared__ uint64_t barriers[2 * WARPGROUP_STAGES_MAX];
    return {in_register(shared_offset(barriers)), in_register(dynamic_shared()), p.stage_bytes, p.stages};
}

DEVICE bool is_feeder(const warpgroup_params &p) {
    return warp_id() == p.readers;
}

/* A stage holds some atoms of the block's columns of B, then the same atoms of its rows of A. */
DEVICE void tensor_feed(const warpgroup_params &p, Fifo fifo) {
    if (elect_one()) {
        tensor_prefetch(p.b);
        tensor_prefetch(p.a);
        fifo_prepare<WARPGROUP_STAGES_MAX>(fifo, 1, p.readers);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    arrive_some(FIFO_READY_BARRIER, 32 * (p.readers + 1));
    wait_for_previous_kernel();
    if (!elect_one())
        return;

    uint32_t a_offset = p.stage_atoms * p.block_columns * ATOM_ROW_BYTES, row = block_first_row(p), fed = 0;
#pragma unroll 1
    for (uint32_t column = block_first_column(p); column < p.columns; column += p.column_step) {
#pragma unroll 1
        for (uint32_t atom = 0; atom < p.atoms; atom += p.stage_atoms, fed++, fifo.advance()) {
            if (fed >= fifo.slots)
                barrier_wait(fifo.empty(), fifo.parity ^ 1);
            tensor_load(fifo.data(), p.b, column, atom, fifo.full());
            tensor_load(fifo.data() + a_offset, p.a, row, atom, fifo.full());
            barrier_expect(fifo.full(), fifo.slot_bytes);
        }
    }
}

/* Every reader calls this before it touches the FIFO. */
DEVICE void tensor_fifo_await(const warpgroup_params &p) {
    sync_some(FIFO_READY_BARRIER, 32 * (p.readers + 1));
}
