/* The reference order on mma.sync: one warp, 16 columns, TILES × 8 rows, K ascending in steps of 16.
 *
 * B is the instruction's first operand, so that the narrow side of its 16 × 8 tile holds the few rows.
 * In shared memory an atom is one 128-byte line for each row, with its 16-byte pieces swizzled by the row. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx.cuh"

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

/* Where this warp's part of a stage starts, and how far apart its atoms lie. */
struct Stage {
    uint32_t a, b, a_atom_bytes, b_atom_bytes;
};

/* Each step waits for the one before, so the time is the chain's length unless something else holds the warp
 * up. The loads therefore run one atom ahead, also across stages, and a stage's bookkeeping is done in the
 * shadow of the stage before. A source has three calls: `upcoming()` gives the next stage's place, `await()`
 * waits until that is filled, and `release(i)` says that stage i has been read, from i = -1 on. */
template <bool BF16, int TILES, class Source>
DEVICE void chain_run(float (&c)[TILES][4], Source &source, uint32_t stages) {
    static_assert(STAGE_ATOMS == 4, "the loop below is one stage");
    Atom<TILES> even, odd;
    Stage stage = source.upcoming();
    source.await();
    atom_load(even, stage.a, stage.b);
#pragma unroll 1
    for (uint32_t i = 0; i < stages; i++) {
        atom_load(odd, stage.a + stage.a_atom_bytes, stage.b + stage.b_atom_bytes);
        atom_multiply<BF16>(c, even);
        source.release(i - 1);
        atom_load(even, stage.a + 2 * stage.a_atom_bytes, stage.b + 2 * stage.b_atom_bytes);
        atom_multiply<BF16>(c, odd);
        atom_load(odd, stage.a + 3 * stage.a_atom_bytes, stage.b + 3 * stage.b_atom_bytes);
        stage = source.upcoming();
        atom_multiply<BF16>(c, even);
        if (i + 1 < stages)
            source.await();
        atom_load(even, stage.a, stage.b);
        atom_multiply<BF16>(c, odd);
    }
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
