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

DEVICE Ring ring_at(uint32_t first_stage, uint32_t stage_bytes, uint32_t stages) {
    __shared__ uint64_t barriers[2 * STAGES_MAX];
    return Ring{shared_offset(barriers), first_stage, stage_bytes, stages};
}

/* One thread sets up every `step`-th stage from `first` to `end`. Others use them after a block barrier. */
DEVICE void ring_prepare(Ring ring, uint32_t first, uint32_t end, uint32_t step, uint32_t readers) {
#pragma unroll 1
    for (ring.index = first; ring.index < end; ring.index += step) {
        barrier_init(ring.full(), 1);
        barrier_init(ring.empty(), readers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Loads every tile that falls to this block. A stage holds some atoms of the block's columns of B, then the
 * same atoms of its rows of A. */
struct TensorFeeder {
    Ring ring;
    uint32_t column, atom = 0, fed = 0;

    __device__ void run(const fed_params &p, uint32_t stages_in_all) {
        uint32_t a_offset = p.stage_atoms * p.block_columns * ATOM_ROW_BYTES;
#pragma unroll 1
        for (; fed < stages_in_all && column < p.finish.columns; fed++, ring.advance()) {
            if (fed >= ring.stages)
                barrier_wait(ring.empty(), ring.parity ^ 1);
            barrier_expect(ring.full(), ring.stage_bytes);
            tensor_load(ring.data(), p.b, column, atom, ring.full());
            tensor_load(ring.data() + a_offset, p.a, blockIdx.y * p.block_rows, atom, ring.full());
            atom += p.stage_atoms;
            if (atom >= p.atoms) {
                atom = 0;
                column += gridDim.x * p.block_columns;
            }
        }
    }
};

/* Every thread calls this. The block's last warp becomes the feeder, and gets false once it has fed
 * everything; the others get true at once. Setting up a stage takes 100 cycles, so the first loads do not
 * wait for the rest. */
DEVICE bool tensor_ring_start(const fed_params &p, Ring &ring) {
    constexpr uint32_t EARLY_STAGES = 2;
    uint32_t readers = blockDim.x / 32 - 1, warp = warp_id();
    ring = ring_at(dynamic_shared(), p.stage_atoms * (p.block_columns + p.block_rows) * ATOM_ROW_BYTES,
                   p.stages);
    TensorFeeder feeder = {ring, blockIdx.x * p.block_columns};
    if (lane_id() == 0 && warp < readers) {
        if (warp == 0) {
            tensor_prefetch(p.b);
            tensor_prefetch(p.a);
        }
        ring_prepare(ring, EARLY_STAGES + warp, p.stages, readers, readers);
    } else if (lane_id() == 0) {
        ring_prepare(ring, 0, EARLY_STAGES, 1, readers);
        wait_for_previous_kernel();
        feeder.run(p, EARLY_STAGES);
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (warp == readers && lane_id() == 0)
        feeder.run(p, UINT32_MAX);
    return warp < readers;
}
