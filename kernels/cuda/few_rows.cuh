/* The kernel for few rows on mma.sync, for sm_90 and later. The reference order forbids splitting K, so the
 * only way to use every SM is to give each few columns: 16 for a warp. The last warp feeds the others. */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/tensor_feed.cuh"

struct FewRowsSource {
    Ring filled;
    Stage own; /* relative to a stage's start */
    uint32_t refills;
    uint32_t barrier, parity, being_read, was_read;
    bool is_filled;

    __device__ Stage upcoming() {
        Stage stage = {filled.data() + own.a, filled.data() + own.b, own.a_atom_bytes, own.b_atom_bytes};
        was_read = being_read;
        being_read = filled.empty();
        barrier = filled.full();
        parity = filled.parity;
        is_filled = barrier_test(barrier, parity);
        filled.advance();
        return stage;
    }
    __device__ void await() const {
        if (!is_filled)
            barrier_wait(barrier, parity);
    }
    __device__ void release(uint32_t i) const {
        barrier_arrive_if(i < refills && lane_id() == 0, was_read);
    }
};

template <int TILES> DEVICE void few_rows(const fed_params &p) {
    __shared__ alignas(16) float results[FEW_ROWS_WARPS_MAX][TILES * 8 * TILE_PITCH<16>];
    __shared__ RowTarget targets[FEW_ROWS_WARPS_MAX][TILES * 8];
    Ring ring = tensor_ring(p);
    if (is_feeder(p)) {
        tensor_feed(p, ring);
        return;
    }
    wait_for_previous_kernel();
    uint32_t k_stages = (p.atoms + STAGE_ATOMS - 1) / STAGE_ATOMS;
    uint32_t warp = warp_id(), lane = lane_id(), column_warps = p.block_columns / 16;
    uint32_t column = warp % column_warps * 16, row = warp / column_warps * TILES * 8;
    Stage own = {(STAGE_ATOMS * p.block_columns + row) * ATOM_ROW_BYTES, column * ATOM_ROW_BYTES,
                 p.block_rows * ATOM_ROW_BYTES, p.block_columns * ATOM_ROW_BYTES};
    own.a_atom_bytes = in_register(own.a_atom_bytes);
    own.b_atom_bytes = in_register(own.b_atom_bytes);
    ring.stages = in_register(ring.stages);
    ring.stage_bytes = in_register(ring.stage_bytes);
    k_stages = in_register(k_stages);
    FewRowsSource source = {ring, own, k_stages - min(k_stages, ring.stages)};
    row += block_first_row(p);
    column += block_first_column(p);
    if (lane < TILES * 8)
        targets[warp][lane] = row_target(p.finish, row + lane);
    tensor_ring_await(p);

    float c[TILES][4] = {};
    if (p.finish.bf16)
        chain_run<true>(c, source, k_stages);
    else
        chain_run<false>(c, source, k_stages);

#pragma unroll
    for (int i = 0; i < TILES; i++)
        accumulators_store(results[warp] + i * 8 * TILE_PITCH<16>, TILE_PITCH<16>, c[i]);
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = 0; i < TILES * 8; i += 8)
        finish_rows<16>(p.finish, targets[warp] + i, results[warp] + i * TILE_PITCH<16>, row + i, column, 16);
}

#define FEW_ROWS_KERNEL(rows)                                                                                \
    extern "C" __global__ void __launch_bounds__(32 * (1 + FEW_ROWS_WARPS_MAX), 1)                           \
        few_rows_##rows(const __grid_constant__ fed_params p) {                                              \
        few_rows<(rows) / 8>(p);                                                                             \
    }
FEW_ROWS_KERNEL(8)
FEW_ROWS_KERNEL(16)
