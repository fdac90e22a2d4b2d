/* The kernel for many columns or many rows, on sm_90a. A warpgroup takes 64 columns × ROWS rows. A block
 * keeps its rows and walks along the columns, and its last warp feeds the next tile while this one is
 * finished. */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/feed.cuh"
#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/wgmma.cuh"

DEVICE void warpgroup_feed(const fed_params &p, Ring ring) {
    uint32_t a_offset = p.block_columns * ATOM_ROW_BYTES, stride = gridDim.x * p.block_columns;
    for (uint32_t column = blockIdx.x * p.block_columns; column < p.finish.columns; column += stride) {
#pragma unroll 1
        for (uint32_t atom = 0; atom < p.atoms; atom++, ring.advance()) {
            barrier_wait(ring.empty(), ring.parity ^ 1);
            barrier_expect(ring.full(), ring.stage_bytes);
            tensor_load(ring.data(), p.b, column, atom, ring.full());
            tensor_load(ring.data() + a_offset, p.a, blockIdx.y * p.block_rows, atom, ring.full());
        }
    }
}

/* One atom's instructions stay in flight while the next atom's are issued, so stages are released one late.
 */
template <bool BF16, int COUNT>
DEVICE void warpgroup_accumulate(const fed_params &p, Ring &ring, uint32_t group, float (&c)[COUNT]) {
    uint32_t earlier = 0;
    wgmma_pin(c);
#pragma unroll 1
    for (uint32_t atom = 0; atom < p.atoms; atom++, ring.advance()) {
        uint64_t a = wgmma_operand(ring.data() + p.block_columns * ATOM_ROW_BYTES);
        uint64_t b = wgmma_operand(ring.data() + group * 64 * ATOM_ROW_BYTES);
        barrier_wait(ring.full(), ring.parity);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
            wgmma_step<BF16>(c, a + 2 * step, b + 2 * step);
        wgmma_commit();
        wgmma_wait<1>();
        if (atom > 0 && lane_id() == 0)
            barrier_arrive(earlier);
        earlier = ring.empty();
    }
    wgmma_wait<0>();
    wgmma_pin(c);
    if (lane_id() == 0)
        barrier_arrive(earlier);
}

/* The accumulators pass through shared memory a band of rows at a time. Registers cannot be indexed, so the
 * stores are unrolled and chosen by comparison, which leaves one copy of `finish`. */
template <int ROWS>
DEVICE void warpgroup_finish(const finish_params &p, const RowTarget *targets, uint32_t group,
                             uint32_t column, const float (&c)[ROWS / 2]) {
    constexpr int BAND = ROWS < 32 ? ROWS : 32;
    __shared__ alignas(16) float results[WARPGROUPS_MAX][BAND * WIDE_PITCH];
    float *own = results[group] + threadIdx.x / 32 % 4 * 16;
    uint32_t first_row = blockIdx.y * ROWS, rows = min(ROWS, (p.rows.count - first_row + 7) / 8 * 8);
#pragma unroll 1
    for (uint32_t row = 0; row < rows; row += BAND) {
        sync_some(1 + group, 128);
#pragma unroll
        for (int band = 0; band < ROWS; band += BAND) {
            if (band != row)
                continue;
#pragma unroll
            for (int i = 0; i < BAND; i += 8)
                accumulators_store(own + i * WIDE_PITCH, WIDE_PITCH, c + (band + i) / 2);
        }
        sync_some(1 + group, 128);
        finish_wide(p, targets + row, results[group], min(BAND, rows - row), first_row + row, column);
    }
}

template <int ROWS> DEVICE void warpgroup(const fed_params &p) {
    __shared__ RowTarget targets[ROWS];
    uint32_t groups = p.block_columns / 64, group = warp_id() / 4;
    Ring ring = ring_create(p, 1, 4 * groups);
    wait_for_previous_kernel();
    for (uint32_t i = threadIdx.x; i < ROWS; i += blockDim.x)
        targets[i] = row_target(p.finish, blockIdx.y * ROWS + i);
    __syncthreads();

    if (group == groups) {
        if (lane_id() == 0)
            warpgroup_feed(p, ring);
        return;
    }
    uint32_t stride = gridDim.x * p.block_columns;
    for (uint32_t column = blockIdx.x * p.block_columns; column < p.finish.columns; column += stride) {
        float c[ROWS / 2] = {};
        if (p.finish.bf16)
            warpgroup_accumulate<true>(p, ring, group, c);
        else
            warpgroup_accumulate<false>(p, ring, group, c);
        warpgroup_finish<ROWS>(p.finish, targets, group, column + 64 * group, c);
    }
}

#define WARPGROUP_KERNEL(rows)                                                                               \
    extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS_MAX + 32, 1)                               \
        warpgroup_##rows(const __grid_constant__ fed_params p) {                                             \
        warpgroup<rows>(p);                                                                                  \
    }
WARPGROUP_KERNEL(16)
WARPGROUP_KERNEL(32)
WARPGROUP_KERNEL(64)
WARPGROUP_KERNEL(128)
WARPGROUP_KERNEL(256)
