/* From a warpgroup's accumulators to results. They are turned in shared memory, a band of rows at a time, so
 * that each row leaves in whole lines. */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/finish.cuh"

constexpr int BAND = 32, PLAIN_BAND = 64;
constexpr uint32_t FIRST_GROUP_BARRIER = 1, ROWS_BARRIER = FIRST_GROUP_BARRIER + WARPGROUPS_MAX;

/* In shared memory. A top-k row has nothing to finish once no value is above its entry in `floors`, which is
 * soon nearly always so; the entry of any other row of the batch, or of one with a shift, is NaN. */
template <int ROWS> struct BlockRows {
    RowTarget targets[ROWS];
    alignas(8) float floors[ROWS];
    alignas(128) float bands[WARPGROUPS_MAX][BAND * TILE_PITCH<64>];
    uint4 votes[WARPGROUPS_MAX];
};
static_assert(PLAIN_BAND * ATOM_ROW_BYTES <= sizeof(float) * BAND * TILE_PITCH<64>, "either band fits");

/* What one warpgroup holds. `row` and `column` count from the slice's first. */
struct Tile {
    uint32_t group, row, rows, column, width;
};

DEVICE void group_sync(const Tile &tile) {
    sync_some(FIRST_GROUP_BARRIER + tile.group, 128);
}

/* All `threads` readers call this. True if the rows are *plain*: they need only rounding to the matrix's
 * dtype, and go out in aligned runs of 8 columns. */
template <int ROWS>
DEVICE bool block_rows_look_up(const finish_params &p, BlockRows<ROWS> &rows, uint32_t first, uint32_t count,
                               uint32_t threads) {
    bool is_plain = p.columns % 8 == 0 && !p.normalize;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < ROWS; i += threads) {
        RowTarget target = rows.targets[i] = row_target(p, i < count ? first + i : UINT32_MAX);
        uint32_t threshold = target.shift == 0 ? target.threshold : 0;
        rows.floors[i] = target.output == OUTPUT_NONE ? INFINITY : value_of(threshold, OUTPUT_TOP_K);
        is_plain &= target.output == OUTPUT_NONE || (target.output == p.type && target.shift == 0 &&
                                                     (target.c + 2 * p.first_column) % 16 == 0);
    }
    return sync_some_and(ROWS_BARRIER, threads, is_plain) && !HAS_EPILOGUE;
}

/* Stores four 8 × 8 matrices of 16-bit values, each transposed. A lane gives the address of one row. */
DEVICE void store_matrices_transposed(uint32_t to, const uint32_t (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v[0]),
                 "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

/* The same bits as tile_finish, for plain rows, in a quarter of the time: values are rounded before they are
 * turned, and nothing is decided for each row. */
template <int ROWS>
DEVICE void tile_store_plain(const finish_params &p, BlockRows<ROWS> &rows, const Tile &tile,
                             const float (&c)[ROWS / 2]) {
    static_assert(ROWS % 16 == 0, "an instruction takes 16 rows");
    auto *band = reinterpret_cast<uint8_t *>(rows.bands[tile.group]);
    uint32_t lane = lane_id(), thread = threadIdx.x % 128, piece = thread % 8;
    uint32_t to = shared_offset(band) + atom_offset(lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2);
    uint32_t column = tile.column + 8 * piece;
    bool present = 8 * piece < tile.width && column < p.columns;
    bool bf16 = p.type == VALUES_BF16;
    uint64_t offset = 2 * static_cast<uint64_t>(p.first_column + column);
#pragma unroll
    for (int first = 0; first < ROWS; first += PLAIN_BAND) {
        if (first >= tile.rows)
            break;
        group_sync(tile);
#pragma unroll
        for (int row = 0; row < PLAIN_BAND && first + row < ROWS; row += 16) {
            const float *x = c + (first + row) / 2;
            store_matrices_transposed(to + row * ATOM_ROW_BYTES,
                                      {narrow_pair(x[0], x[1], bf16), narrow_pair(x[2], x[3], bf16),
                                       narrow_pair(x[4], x[5], bf16), narrow_pair(x[6], x[7], bf16)});
        }
        group_sync(tile);
#pragma unroll
        for (int row = 0; row < PLAIN_BAND && first + row < ROWS; row += 16) {
            uint32_t own = row + thread / 8;
            uint4 values = *reinterpret_cast<uint4 *>(band + atom_offset(own, piece));
            store_if(present && first + own < tile.rows, rows.targets[first + own].c + offset, values);
        }
    }
}

/* A bit for each band that has anything to finish. */
template <int ROWS>
DEVICE uint32_t bands_wanted(BlockRows<ROWS> &rows, const Tile &tile, const float (&c)[ROWS / 2]) {
    uint32_t bands = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row += 8) {
        float2 floor = *reinterpret_cast<const float2 *>(rows.floors + row + accumulator_row(0));
        const float *x = c + row / 2;
        if (!(fmaxf(x[0], x[2]) <= floor.x) | !(fmaxf(x[1], x[3]) <= floor.y))
            bands |= 1U << row / BAND;
    }
    bands = __reduce_or_sync(WHOLE_WARP, bands);
    uint4 &votes = rows.votes[tile.group];
    group_sync(tile);
    reinterpret_cast<uint32_t *>(&votes)[threadIdx.x / 32 % 4] = bands;
    group_sync(tile);
    return votes.x | votes.y | votes.z | votes.w;
}

/* Registers cannot be indexed, so the stores are unrolled and chosen by comparison, which leaves one copy of
 * `finish`. */
template <int ROWS>
DEVICE void tile_finish(const finish_params &p, BlockRows<ROWS> &rows, const Tile &tile,
                        const float (&c)[ROWS / 2]) {
    static_assert(ROWS % BAND == 0, "bands are whole");
    bool sifts = !HAS_EPILOGUE && !p.has_dense_rows && tile.rows > BAND;
    uint32_t wanted = sifts ? bands_wanted(rows, tile, c) : UINT32_MAX, warp = warp_id() % 4;
    float *band = rows.bands[tile.group];
#pragma unroll 1
    for (uint32_t first = 0; first < tile.rows && wanted != 0; first += BAND) {
        uint32_t own = first + 8 * warp;
        if ((wanted >> first / BAND & 1) == 0)
            continue;
        group_sync(tile);
#pragma unroll
        for (int each = 0; each < ROWS; each += BAND) {
            if (each != first)
                continue;
#pragma unroll
            for (int i = 0; i < BAND; i += 8)
                accumulators_store(band + 16 * warp + i * TILE_PITCH<64>, TILE_PITCH<64>, c + (each + i) / 2);
        }
        group_sync(tile);
        if (own < tile.rows)
            finish_rows<64>(p, rows.targets + own, band + 8 * warp * TILE_PITCH<64>, tile.row + own,
                            tile.column, tile.width);
    }
}
