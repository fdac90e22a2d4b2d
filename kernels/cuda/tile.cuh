/* The general kernel: any shape, on sm_80 and later. A block takes 64 rows × 64 columns, a warp 16 columns.
 */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/finish.cuh"

constexpr uint32_t TILE_ATOM_BYTES = TILE_SIDE * ATOM_ROW_BYTES;
static_assert(TILE_SIDE == COLUMN_ALIGNMENT, "B is padded to whole tiles");
static_assert(TILE_SIDE * TILE_PITCH<TILE_SIDE> * sizeof(float) <= TILE_STAGES * 2 * TILE_ATOM_BYTES,
              "the results take the stages' place");

DEVICE uint32_t tile_stage(uint32_t atom) {
    return dynamic_shared() + atom % TILE_STAGES * 2 * TILE_ATOM_BYTES;
}

DEVICE void tile_fetch(const tile_params &p, uint32_t atom) {
    if (atom * ATOM_K < p.pitch) {
        uint32_t piece = threadIdx.x % 8;
        uint64_t row_bytes = 2 * p.pitch, along = atom * ATOM_ROW_BYTES + piece * 16;
#pragma unroll
        for (uint32_t i = threadIdx.x / 8; i < TILE_SIDE; i += TILE_THREADS / 8) {
            uint32_t to = tile_stage(atom) + atom_offset(i, piece), row = blockIdx.y * TILE_SIDE + i;
            bool present = row < p.finish.rows.count;
            copy_async(to, p.a + (present ? row : 0) * row_bytes + along, present);
            copy_async(to + TILE_ATOM_BYTES, p.b + (blockIdx.x * TILE_SIDE + i) * row_bytes + along);
        }
    }
    copies_commit();
}

template <bool BF16> DEVICE void tile_accumulate(const tile_params &p, float (&c)[TILE_SIDE / 8][4]) {
    uint32_t own_columns = TILE_ATOM_BYTES + warp_id() * 16 * ATOM_ROW_BYTES;
    for (uint32_t atom = 0; atom < TILE_STAGES - 1; atom++)
        tile_fetch(p, atom);
#pragma unroll 1
    for (uint32_t atom = 0; atom * ATOM_K < p.pitch; atom++) {
        copies_wait<TILE_STAGES - 2>();
        __syncthreads();
        tile_fetch(p, atom + TILE_STAGES - 1);
        Atom<TILE_SIDE / 8> fragments;
        atom_load(fragments, tile_stage(atom), tile_stage(atom) + own_columns);
        atom_multiply<BF16>(c, fragments);
    }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS) tile(const __grid_constant__ tile_params p) {
    __shared__ RowTarget targets[TILE_SIDE];
    uint32_t first_row = blockIdx.y * TILE_SIDE;
    wait_for_previous_kernel();
    if (threadIdx.x < TILE_SIDE)
        targets[threadIdx.x] = row_target(p.finish, first_row + threadIdx.x);

    float c[TILE_SIDE / 8][4] = {};
    if (p.finish.bf16)
        tile_accumulate<true>(p, c);
    else
        tile_accumulate<false>(p, c);

    __syncthreads();
    auto *results = static_cast<float *>(__cvta_shared_to_generic(dynamic_shared()));
#pragma unroll
    for (int i = 0; i < TILE_SIDE / 8; i++)
        accumulators_store(results + i * 8 * TILE_PITCH<TILE_SIDE> + warp_id() * 16, TILE_PITCH<TILE_SIDE>,
                           c[i]);
    __syncthreads();
    for (uint32_t row = 8 * warp_id(); row < TILE_SIDE && first_row + row < p.finish.rows.count;
         row += TILE_THREADS / 4)
        finish_rows<TILE_SIDE>(p.finish, targets + row, results + row * TILE_PITCH<TILE_SIDE>,
                               first_row + row, blockIdx.x * TILE_SIDE, TILE_SIDE);
}
