/* The general kernel: any shape and type, on sm_80 and later. A block takes ROWS rows × 64 columns through a
 * FIFO of stages, each one atom of its rows and then one of its columns. */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/finish.cuh"

static_assert(TILE_COLUMNS == COLUMN_ALIGNMENT, "B is padded to whole tiles");
constexpr uint32_t RESULTS_PITCH = TILE_PITCH<TILE_COLUMNS>;
static_assert(TILE_ROWS_MANY * RESULTS_PITCH * sizeof(float) <= TILE_STAGES_BYTES,
              "the results take the stages' place");

template <int ROWS> constexpr uint32_t TILE_STAGE_BYTES = (ROWS + TILE_COLUMNS) * ATOM_ROW_BYTES;
template <int ROWS> constexpr uint32_t TILE_STAGES = TILE_STAGES_BYTES / TILE_STAGE_BYTES<ROWS>;

template <int ROWS> DEVICE uint32_t tile_stage(uint32_t atom) {
    return dynamic_shared() + atom % TILE_STAGES<ROWS> * TILE_STAGE_BYTES<ROWS>;
}

template <int ROWS> DEVICE void tile_fetch(const tile_params &p, uint32_t atom) {
    constexpr uint32_t STEP = TILE_THREADS / ATOM_PIECES;
    if (atom * ATOM_ROW_BYTES < p.row_bytes) {
        uint32_t piece = threadIdx.x % ATOM_PIECES, own = threadIdx.x / ATOM_PIECES;
        uint32_t to = tile_stage<ROWS>(atom) + atom_offset(own, piece);
        uint64_t row_bytes = p.row_bytes, along = atom * ATOM_ROW_BYTES + piece * 16;
#pragma unroll
        for (uint32_t i = 0; i < ROWS; i += STEP) {
            uint32_t row = blockIdx.x * ROWS + own + i;
            bool present = row < p.finish.rows.count;
            copy_async(to + i * ATOM_ROW_BYTES, p.a + (present ? row : 0) * row_bytes + along, present);
        }
#pragma unroll
        for (uint32_t i = 0; i < TILE_COLUMNS; i += STEP)
            copy_async(to + (ROWS + i) * ATOM_ROW_BYTES,
                       p.b + (blockIdx.y * TILE_COLUMNS + own + i) * row_bytes + along);
    }
    copies_commit();
}

/* Calls `multiply(atom, a, b)` for each atom in turn, and returns the place for the results. */
template <int ROWS, class Multiply> DEVICE float *tile_walk(const tile_params &p, Multiply multiply) {
    for (uint32_t atom = 0; atom < TILE_STAGES<ROWS> - 1; atom++)
        tile_fetch<ROWS>(p, atom);
#pragma unroll 1
    for (uint32_t atom = 0; atom * ATOM_ROW_BYTES < p.row_bytes; atom++) {
        copies_wait<TILE_STAGES<ROWS> - 2>();
        __syncthreads();
        tile_fetch<ROWS>(p, atom + TILE_STAGES<ROWS> - 1);
        multiply(atom, tile_stage<ROWS>(atom), tile_stage<ROWS>(atom) + ROWS * ATOM_ROW_BYTES);
    }
    __syncthreads();
    return shared_at<float>(dynamic_shared());
}

/* A warp takes 16 columns. */
template <int ROWS, bool BF16> DEVICE void tile_multiply_narrow(const tile_params &p) {
    uint32_t column = warp_id() * 16;
    float c[ROWS / 8][4] = {};
    float *results = tile_walk<ROWS>(p, [&](uint32_t, uint32_t a, uint32_t b) {
        Atom<ROWS / 8> fragments;
        atom_load(fragments, a, b + column * ATOM_ROW_BYTES);
        atom_multiply<BF16>(c, fragments);
    });
#pragma unroll
    for (int i = 0; i < ROWS / 8; i++)
        accumulators_store(results + i * 8 * RESULTS_PITCH + column, RESULTS_PITCH, c[i]);
}

/* A thread takes every eighth row and every sixteenth column. */
template <int ROWS> DEVICE void tile_multiply_f32(const tile_params &p) {
    constexpr int COLUMNS = TILE_COLUMNS / 16, COUNT = ROWS / 8 * COLUMNS;
    uint32_t row = threadIdx.x / 16, column = threadIdx.x % 16;
    float chains[COUNT] = {}, sums[COUNT] = {};
    float *results = tile_walk<ROWS>(p, [&](uint32_t atom, uint32_t a, uint32_t b) {
#pragma unroll
        for (uint32_t piece = 0; piece < ATOM_PIECES; piece++) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                chains[i] =
                    multiply_piece(chains[i], piece_at(a + i / COLUMNS * 8 * ATOM_ROW_BYTES, row, piece),
                                   piece_at(b + i % COLUMNS * 16 * ATOM_ROW_BYTES, column, piece));
        }
        if (atom % F32_CHAIN_ATOMS == F32_CHAIN_ATOMS - 1) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                sums[i] += chains[i], chains[i] = 0;
        }
    });
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        results[(row + i / COLUMNS * 8) * RESULTS_PITCH + column + i % COLUMNS * 16] = sums[i] + chains[i];
}

template <int ROWS> DEVICE void tile(const tile_params &p) {
    __shared__ RowTarget targets[ROWS];
    uint32_t first_row = blockIdx.x * ROWS;
    if (threadIdx.x < ROWS)
        targets[threadIdx.x] = row_target(p.finish, first_row + threadIdx.x);

    if (p.finish.type == VALUES_F32)
        tile_multiply_f32<ROWS>(p);
    else if (p.finish.type == VALUES_BF16)
        tile_multiply_narrow<ROWS, true>(p);
    else
        tile_multiply_narrow<ROWS, false>(p);
    __syncthreads();

    float *results = shared_at<float>(dynamic_shared());
    for (uint32_t row = 8 * warp_id(); row < ROWS && first_row + row < p.finish.rows.count;
         row += TILE_THREADS / 4)
        finish_rows<TILE_COLUMNS>(p.finish, targets + row, results + row * RESULTS_PITCH, first_row + row,
                                  blockIdx.y * TILE_COLUMNS, TILE_COLUMNS);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 3) tile_16(const __grid_constant__ tile_params p) {
    tile<TILE_ROWS_FEW>(p);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 3) tile_64(const __grid_constant__ tile_params p) {
    tile<TILE_ROWS_MANY>(p);
}
