/* A ring of shared-memory stages that the tensor memory accelerator fills. sm_90 and later. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

constexpr uint64_t BARRIER_PATIENCE_NS = 8'000'000'000;

DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE bool barrier_test(uint32_t barrier, uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
    return passed;
}

/* The same, but it may wait a little. */
DEVICE bool barrier_passed(uint32_t barrier, uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
    return passed;
}

/* The clock is slow to read, so only a wait that has already been long looks at it. */
DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
    uint64_t deadline = 0;
#pragma unroll 1
    for (uint32_t tries = 1; !barrier_passed(barrier, parity); tries++) {
        if (tries % 1024 != 0)
            continue;
        if (deadline == 0)
            deadline = clock_ns() + BARRIER_PATIENCE_NS;
        else if (clock_ns() > deadline)
            __trap();
    }
}

DEVICE void barrier_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Predicated rather than branched around, so that the compiler may schedule other work across it. */
DEVICE void barrier_arrive_if(bool wanted, uint32_t barrier) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
        "r"(static_cast<uint32_t>(wanted))
        : "memory");
}

/* Orders ordinary writes, which this thread has made or seen, before reads by the accelerator or by wgmma. */
DEVICE void fence_for_async_reads() {
    asm volatile("fence.proxy.async;" ::: "memory");
}

DEVICE void bulk_load(uint32_t to, uint64_t from, uint32_t bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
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

/* One side's place in the ring. A stage has two barriers: `full` once loaded, `empty` once read. */
struct Ring {
    uint32_t barriers, first_stage, stage_bytes, stages;
    uint32_t index = 0, parity = 0;

    __device__ uint32_t data() const {
        return first_stage + index * stage_bytes;
    }
    __device__ uint32_t full() const {
        return barriers + index * 16;
    }
    __device__ uint32_t empty() const {
        return full() + 8;
    }
    __device__ void advance() {
        if (++index == stages) {
            index = 0;
            parity ^= 1;
        }
    }
};

/* Every thread calls this, and the block synchronises before it uses the ring. */
DEVICE Ring ring_create(uint32_t first_stage, uint32_t stage_bytes, uint32_t stages, uint32_t readers) {
    __shared__ uint64_t barriers[2 * STAGES_MAX];
    if (threadIdx.x < stages) {
        barrier_init(shared_offset(barriers + 2 * threadIdx.x), 1);
        barrier_init(shared_offset(barriers + 2 * threadIdx.x + 1), readers);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    return Ring{shared_offset(barriers), first_stage, stage_bytes, stages};
}

/* A stage of this ring holds some atoms of the block's columns of B, then the same atoms of its rows of A. */
DEVICE Ring tensor_ring_create(const fed_params &p, uint32_t readers) {
    if (threadIdx.x == 32) {
        tensor_prefetch(p.b);
        tensor_prefetch(p.a);
    }
    return ring_create(dynamic_shared(), p.stage_atoms * (p.block_columns + p.block_rows) * ATOM_ROW_BYTES,
                       p.stages, readers);
}

/* One thread feeds the ring with every tile that falls to this block. */
DEVICE void tensor_ring_feed(const fed_params &p, Ring ring) {
    uint32_t a_offset = p.stage_atoms * p.block_columns * ATOM_ROW_BYTES,
             stride = gridDim.x * p.block_columns;
    uint32_t fed = 0;
    for (uint32_t column = blockIdx.x * p.block_columns; column < p.finish.columns; column += stride) {
#pragma unroll 1
        for (uint32_t atom = 0; atom < p.atoms; atom += p.stage_atoms, ring.advance(), fed++) {

            if (fed >= ring.stages)
                barrier_wait(ring.empty(), ring.parity ^ 1);
            barrier_expect(ring.full(), ring.stage_bytes);
            tensor_load(ring.data(), p.b, column, atom, ring.full());
            tensor_load(ring.data() + a_offset, p.a, blockIdx.y * p.block_rows, atom, ring.full());
        }
    }
}
