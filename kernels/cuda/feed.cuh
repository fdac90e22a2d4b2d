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
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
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

DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Predicated rather than branched around, so that the compiler may schedule other work across it. */
DEVICE void barrier_arrive_in_block(uint32_t barrier, uint32_t block_in_cluster, bool wanted) {
    asm volatile("{ .reg .b32 there; .reg .pred p; mapa.shared::cluster.u32 there, %0, %1; setp.ne.u32 p, %2, 0;"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
                 "r"(block_in_cluster), "r"(static_cast<uint32_t>(wanted))
                 : "memory");
}

DEVICE uint32_t cluster_blocks() {
    uint32_t blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    return blocks;
}

DEVICE uint32_t cluster_rank() {
    uint32_t rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE void cluster_arrive() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE void cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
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

/* The same, into every block of the cluster for one read of L2. Only sm_90a is built to do this well. */
DEVICE void tensor_broadcast(uint32_t to, const tensor_map &map, uint32_t row, uint32_t atom,
                             uint32_t barrier) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    uint16_t everyone = (1U << cluster_blocks()) - 1;
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(atom), "r"(barrier), "h"(everyone)
                 : "memory");
#else
    __trap();
#endif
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

/* Every thread calls this. The block, or the cluster, must synchronise before it uses the ring. */
DEVICE Ring ring_create(const fed_params &p, uint32_t stage_atoms, uint32_t readers) {
    __shared__ uint64_t barriers[2 * STAGES_MAX];
    static_assert(STAGES_MAX <= 32, "one warp sets up the barriers");
    if (threadIdx.x == 32) {
        tensor_prefetch(p.b);
        tensor_prefetch(p.a);
    }
    if (threadIdx.x < p.stages) {
        barrier_init(shared_offset(barriers + 2 * threadIdx.x), 1);
        barrier_init(shared_offset(barriers + 2 * threadIdx.x + 1), readers);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    uint32_t stage_bytes = stage_atoms * (p.block_columns + p.block_rows) * ATOM_ROW_BYTES;
    return Ring{shared_offset(barriers), dynamic_shared(), stage_bytes, p.stages};
}
