/* The kernel on wgmma, for sm_90a. A warpgroup takes 64 columns × ROWS rows. A block keeps its rows and walks
 * along the columns, and its last warp feeds the next tile while this one is finished.
 *
 * For few rows a block may have only 16 or 32 columns, so that every SM has some. wgmma then reads on into
 * whatever follows in shared memory, and those results are ignored.
 */
#pragma once

#include "kernels/cuda/chain.cuh"
#include "kernels/cuda/feed.cuh"
#include "kernels/cuda/finish.cuh"
#include "kernels/cuda/wgmma.cuh"

/* One stage's instructions stay in flight while the next one's are issued, so stages are released one late.
 */
template <bool BF16, int ROWS, int ATOMS>
DEVICE void warpgroup_accumulate(const fed_params &p, Ring &ring, uint32_t group, float (&c)[ROWS / 2]) {
    constexpr uint32_t ROW_UNITS = ATOM_ROW_BYTES / 16;
    uint32_t earlier = 0, b_atom_units = p.block_columns * ROW_UNITS;
    wgmma_pin(c);
#pragma unroll 1
    for (uint32_t atom = 0; atom < p.atoms; atom += ATOMS, ring.advance()) {
        barrier_wait(ring.full(), ring.parity);
        uint32_t start = wgmma_start(ring.data());
        wgmma_atoms<BF16, ATOMS>(c, start + ATOMS * b_atom_units, ROWS * ROW_UNITS,
                                 start + group * 64 * ROW_UNITS, b_atom_units);
        wgmma_wait<1>();
        barrier_arrive_if(atom > 0 && lane_id() == 0, earlier);
        earlier = ring.empty();
    }
    wgmma_wait<0>();
    wgmma_pin(c);
    barrier_arrive_if(lane_id() == 0, earlier);
}

/* A bit for each band of 32 rows that has anything to finish. A top-k row has nothing once no value is above
 * its `floors` entry, which is soon nearly always so; any other row's entry is NaN. */
template <int ROWS>
DEVICE uint32_t bands_wanted(const float *floors, uint32_t group, const float (&c)[ROWS / 2]) {
    __shared__ uint4 votes[WARPGROUPS_MAX];
    uint32_t bands = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row += 8) {
        float2 floor = *reinterpret_cast<const float2 *>(floors + row + accumulator_row(0));
        const float *x = c + row / 2;
        if (!(fmaxf(x[0], x[2]) <= floor.x) | !(fmaxf(x[1], x[3]) <= floor.y))
            bands |= 1U << row / 32;
    }
    bands = __reduce_or_sync(WHOLE_WARP, bands);
    sync_some(1 + group, 128);
    reinterpret_cast<uint32_t *>(votes + group)[threadIdx.x / 32 % 4] = bands;
    sync_some(1 + group, 128);
    return votes[group].x | votes[group].y | votes[group].z | votes[group].w;
}

/* The accumulators pass through shared memory a band of rows at a time. Registers cannot be indexed, so the
 * stores are unrolled and chosen by comparison, which leaves one copy of `finish`. */
template <int ROWS>
DEVICE void warpgroup_finish(const finish_params &p, const RowTarget *targets, uint32_t group,
                             uint32_t column, uint32_t width, uint32_t bands, const float (&c)[ROWS / 2]) {
    constexpr int BAND = ROWS < 32 ? ROWS : 32;
    __shared__ alignas(16) float results[WARPGROUPS_MAX][BAND * TILE_PITCH<64>];
    uint32_t warp = warp_id() % 4, own_row = 8 * warp;
    float *own = results[group] + 16 * warp;
    uint32_t first_row = blockIdx.y * ROWS, rows = min(ROWS, (p.rows.count - first_row + 7) / 8 * 8);
#pragma unroll 1
    for (uint32_t row = 0; row < rows; row += BAND) {
        if ((bands >> row / 32 & 1) == 0) {
            summarise_as_beaten(p, first_row + row + own_row, column, width);
            continue;
        }
        sync_some(1 + group, 128);
#pragma unroll
        for (int band = 0; band < ROWS; band += BAND) {
            if (band != row)
                continue;
#pragma unroll
            for (int i = 0; i < BAND && band + i < ROWS; i += 8)
                accumulators_store(own + i * TILE_PITCH<64>, TILE_PITCH<64>, c + (band + i) / 2);
        }
        sync_some(1 + group, 128);
        if (own_row < min(BAND, rows - row))
            finish_rows<64>(p, targets + row + own_row, results[group] + own_row * TILE_PITCH<64>,
                            first_row + row + own_row, column, width);
    }
}

template <int ROWS, int ATOMS> DEVICE void warpgroup(const fed_params &p) {
    __shared__ RowTarget targets[ROWS];
    __shared__ alignas(8) float floors[ROWS];
    uint32_t groups = (p.block_columns + 63) / 64, group = warp_id() / 4;
    Ring ring;
    if (!tensor_ring_start(p, ring))
        return;
    for (uint32_t i = threadIdx.x; i < ROWS; i += 128 * groups) {
        targets[i] = row_target(p.finish, blockIdx.y * ROWS + i);
        floors[i] = value_of(targets[i].threshold, OUTPUT_TOP_K);
    }
    sync_some(1 + WARPGROUPS_MAX, 128 * groups);
    uint32_t stride = gridDim.x * p.block_columns;
    for (uint32_t column = blockIdx.x * p.block_columns; column < p.finish.columns; column += stride) {
        float c[ROWS / 2] = {};
        if (p.finish.bf16)
            warpgroup_accumulate<true, ROWS, ATOMS>(p, ring, group, c);
        else
            warpgroup_accumulate<false, ROWS, ATOMS>(p, ring, group, c);
        bool sifts = ROWS >= 64 && !HAS_EPILOGUE && !p.finish.has_dense_rows;
        warpgroup_finish<ROWS>(p.finish, targets, group, column + 64 * group, min(p.block_columns, 64),
                               sifts ? bands_wanted<ROWS>(floors, group, c) : UINT32_MAX, c);
    }
}

/* A stage must hold enough atoms to cover its own bookkeeping, and few enough that several stages fit. */
#define WARPGROUP_KERNEL(rows, atoms)                                                                        \
    extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS_MAX + 32, 1)                               \
        warpgroup_##rows##_##atoms(const __grid_constant__ fed_params p) {                                   \
        warpgroup<rows, atoms>(p);                                                                           \
    }
WARPGROUP_KERNEL(16, 4)
WARPGROUP_KERNEL(32, 4)
WARPGROUP_KERNEL(48, 4)
WARPGROUP_KERNEL(64, 4)
WARPGROUP_KERNEL(64, 2)
WARPGROUP_KERNEL(128, 2)
WARPGROUP_KERNEL(256, 1)
