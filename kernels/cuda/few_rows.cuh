/* The kernel for few rows, on sm_90 and later. The reference order forbids splitting K, so the only way to
 * use every SM is to give each few columns: 16 for a warp. Warp 0 feeds the others. Every block needs all of
 * A, which soon outweighs its share of B, so the blocks of a cluster each fetch a part of A for all of them.
 */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/feed.cuh"
#include "kernels/cuda/finish.cuh"

constexpr uint32_t NARROW_PITCH = 16 + 4;

DEVICE void few_rows_feed(const fed_params &p, Ring ring, uint32_t k_stages) {
    uint32_t column = blockIdx.x * p.block_columns, row = blockIdx.y * p.block_rows;
    uint32_t blocks = cluster_blocks(), own_atom = cluster_rank() * (STAGE_ATOMS / blocks);
    uint32_t own_a = (STAGE_ATOMS * p.block_columns + own_atom * p.block_rows) * ATOM_ROW_BYTES;
#pragma unroll 1
    for (uint32_t i = 0; i < k_stages; i++, ring.advance()) {
        if (i >= ring.stages)
            barrier_wait(ring.empty(), ring.parity ^ 1);
        barrier_expect(ring.full(), ring.stage_bytes);
        tensor_load(ring.data(), p.b, column, i * STAGE_ATOMS, ring.full());
        if (blocks == 1)
            tensor_load(ring.data() + own_a, p.a, row, i * STAGE_ATOMS, ring.full());
        else
            tensor_broadcast(ring.data() + own_a, p.a, row, i * STAGE_ATOMS + own_atom, ring.full());
    }
}

struct FewRowsSource {
    Ring filled, read;
    Stage own; /* relative to a stage's start */
    uint32_t refills, blocks;
    uint32_t barrier, parity;
    bool is_filled;

    __device__ Stage upcoming() {
        Stage stage = {filled.data() + own.a, filled.data() + own.b, own.a_atom_bytes, own.b_atom_bytes};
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
    /* Every block of the cluster writes into the stage, so every one is told. */
    __device__ void release(uint32_t i) {
        barrier_arrive_in_block(read.empty(), lane_id() & (blocks - 1), i < refills && lane_id() < blocks);
        read.advance();
    }
};

template <int TILES> DEVICE void few_rows_multiply(const fed_params &p, Ring ring, uint32_t k_stages) {
    __shared__ alignas(16) float results[FEW_ROWS_WARPS_MAX][TILES * 8 * NARROW_PITCH];
    __shared__ RowTarget targets[FEW_ROWS_WARPS_MAX][TILES * 8];
    uint32_t warp = warp_id() - 1, lane = lane_id(), column_warps = p.block_columns / 16;
    uint32_t column = warp % column_warps * 16, row = warp / column_warps * TILES * 8;
    Stage own = {(STAGE_ATOMS * p.block_columns + row) * ATOM_ROW_BYTES, column * ATOM_ROW_BYTES,
                 p.block_rows * ATOM_ROW_BYTES, p.block_columns * ATOM_ROW_BYTES};
    own.a_atom_bytes = in_register(own.a_atom_bytes);
    own.b_atom_bytes = in_register(own.b_atom_bytes);
    ring.stages = in_register(ring.stages);
    ring.stage_bytes = in_register(ring.stage_bytes);
    k_stages = in_register(k_stages);
    FewRowsSource source = {ring, ring, own, k_stages - min(k_stages, ring.stages), in_register(cluster_blocks())};
    row += blockIdx.y * p.block_rows;
    column += blockIdx.x * p.block_columns;
    if (lane < TILES * 8)
        targets[warp][lane] = row_target(p.finish, row + lane);

    float c[TILES][4] = {};
    if (p.finish.bf16)
        chain_run<true>(c, source, k_stages);
    else
        chain_run<false>(c, source, k_stages);

#pragma unroll
    for (int i = 0; i < TILES; i++)
        accumulators_store(results[warp] + i * 8 * NARROW_PITCH, NARROW_PITCH, c[i]);
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane / 4; i < TILES * 8; i += 8) {
        float4 values = *reinterpret_cast<float4 *>(results[warp] + i * NARROW_PITCH + lane % 4 * 4);
        finish(p.finish, targets[warp][i], row + i, column + lane % 4 * 4, values);
    }
}

template <int TILES> DEVICE void few_rows(const fed_params &p) {
    bool clustered = cluster_blocks() > 1;
    uint32_t k_stages = (p.atoms + STAGE_ATOMS - 1) / STAGE_ATOMS;
    Ring ring = ring_create(p, STAGE_ATOMS, (blockDim.x / 32 - 1) * cluster_blocks());
    __syncthreads();
    if (clustered) {
        cluster_arrive();
        cluster_wait();
    }
    wait_for_previous_kernel();

    if (warp_id() > 0)
        few_rows_multiply<TILES>(p, ring, k_stages);
    else if (lane_id() == 0)
        few_rows_feed(p, ring, k_stages);

    /* No block may leave while a copy that it started is still on its way to another. */
    if (clustered) {
        cluster_arrive();
        cluster_wait();
    }
}

#define FEW_ROWS_KERNEL(rows)                                                                                \
    extern "C" __global__ void __launch_bounds__(32 * (1 + FEW_ROWS_WARPS_MAX), 1)                           \
        few_rows_##rows(const __grid_constant__ fed_params p) {                                              \
        few_rows<(rows) / 8>(p);                                                                             \
    }
FEW_ROWS_KERNEL(8)
FEW_ROWS_KERNEL(16)
FEW_ROWS_KERNEL(24)
