/* A ring of shared-memory stages that the tensor memory accelerator fills. sm_90 and later. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

constexpr int64_t BARRIER_PATIENCE_CYCLES = 16'000'000'000; /* about 8 s */

/* True in one lane of the warp. Unlike a test of the lane, it lets the compiler keep that lane's values in
 * uniform registers, which the accelerator's instructions take; otherwise each costs a loop of 200 cycles. */
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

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

DEVICE Ring ring_at(uint32_t first_stage, uint32_t stage_bytes, uint32_t stages) {
    __shared__ uint64_t barriers[2 * STAGES_MAX];
    return Ring{shared_offset(barriers), first_stage, stage_bytes, stages};
}

/* One thread sets up the barriers. Others use them after a block barrier. */
template <int STAGES> DEVICE void ring_prepare(Ring ring, uint32_t readers) {
    static_assert(STAGES <= STAGES_MAX, "ring_at has room for them");
#pragma unroll
    for (ring.index = 0; ring.index < STAGES; ring.index++) {
        barrier_init(ring.full(), 1);
        barrier_init(ring.empty(), readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
