/* The steps of the reference order. For 16-bit types a warp takes 16 columns and TILES × 8 rows through
 * mma.sync, with K ascending in steps of 16. For f32, numerics.h gives the order.
 *
 * B is the instruction's first operand, so that the narrow side of its 16 × 8 tile holds the few rows.
 * In shared memory an atom is one 128-byte line for each row, with its 16-byte pieces swizzled by the row. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

constexpr uint32_t ATOM_PIECES = ATOM_ROW_BYTES / 16;
constexpr uint32_t F32_CHAIN_ATOMS = F32_CHAIN_K * sizeof(float) / ATOM_ROW_BYTES;

DEVICE uint32_t atom_offset(uint32_t row, uint32_t piece) {
    return row * ATOM_ROW_BYTES + ((piece ^ (row % 8)) * 16);
}

template <int TILES> struct Atom {
    uint4 b[4];
    uint4 a[TILES][2];
};

template <int TILES> DEVICE void atom_load(Atom<TILES> &atom, uint32_t a, uint32_t b) {
    uint32_t lane = lane_id();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        atom.b[2 * half] = load_matrices(b + atom_offset(lane % 16, 4 * half + lane / 16));
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            atom.a[tile][half] = load_matrices(a + atom_offset(8 * tile + lane % 8, 4 * half + lane / 8));
        atom.b[2 * half + 1] = load_matrices(b + atom_offset(lane % 16, 4 * half + 2 + lane / 16));
    }
}

template <bool BF16, int TILES> DEVICE void atom_multiply(float (&c)[TILES][4], const Atom<TILES> &atom) {
#pragma unroll
    for (int step = 0; step < 4; step++) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            uint4 a = atom.a[tile][step / 2];
            multiply_step<BF16>(c[tile], atom.b[step], step % 2 ? a.z : a.x, step % 2 ? a.w : a.y);
        }
    }
}

/* Four steps of an f32 chain. */
DEVICE float multiply_piece(float chain, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, chain))));
}

DEVICE float4 piece_at(uint32_t atom, uint32_t row, uint32_t piece) {
    return *shared_at<float4>(atom + atom_offset(row, piece));
}

/* Where a lane's i-th accumulator lies in the tile of 8 rows × 16 columns. wgmma's are laid out alike. */
DEVICE uint32_t accumulator_row(int i) {
    return lane_id() % 4 * 2 + i % 2;
}

DEVICE uint32_t accumulator_column(int i) {
    return lane_id() / 4 + i / 2 * 8;
}

/* A pitch of 4 more than a multiple of 16 spreads these stores over all banks. */
DEVICE void accumulators_store(float *tile, uint32_t pitch, const float *c) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        tile[accumulator_row(i) * pitch + accumulator_column(i)] = c[i];
}
