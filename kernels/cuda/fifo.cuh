/* A FIFO of slots in shared memory, which some warps fill and others read. A slot has two barriers: `full`
 * once loaded, and `empty` once read. */
#pragma once

#include "kernels/cuda/ptx.cuh"

DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE bool barrier_test(uint32_t barrier, uint32_t parity) {
    uint32_t passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return passed;
}

/* The same, but it may wait a little, and so leaves the SM to the warps that have work. */
DEVICE bool barrier_passed(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    uint32_t passed;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return passed;
#else
    if (barrier_test(barrier, parity))
        return true;
    __nanosleep(20);
    return false;
#endif
}

/* Predicated rather than branched around, so that the compiler may schedule other work across it. */
DEVICE void barrier_arrive_if(bool wanted, uint32_t barrier) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier),
        "r"(static_cast<uint32_t>(wanted))
        : "memory");
}

/* Arrives once this thread's copies so far are complete. */
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* One side's place in a FIFO. */
struct Fifo {
    uint32_t barriers, first_slot, slot_bytes, slots;
    uint32_t index = 0, parity = 0;

    __device__ uint32_t data() const {
        return first_slot + index * slot_bytes;
    }
    __device__ uint32_t full() const {
        return barriers + index * 16;
    }
    __device__ uint32_t empty() const {
        return full() + 8;
    }
    /* By at most one turn. */
    __device__ void advance(uint32_t steps = 1) {
        index += steps;
        if (index >= slots) {
            index -= slots;
            parity ^= 1;
        }
    }
};

/* One thread sets up the barriers. Others use them after a block barrier. */
template <int SLOTS> DEVICE void fifo_prepare(Fifo fifo, uint32_t writers, uint32_t readers) {
#pragma unroll
    for (fifo.index = 0; fifo.index < SLOTS; fifo.index++) {
        barrier_init(fifo.full(), writers);
        barrier_init(fifo.empty(), readers);
    }
}
