/* The kernel on wgmma, for sm_90a. A warpgroup takes 64 columns × the block's rows, and the next tile is fed
 * while this one is finished. The rows are any multiple of 8, so a batch is spread evenly over the SMs.
 *
 * A block's columns are any multiple of 16. Where a warpgroup has fewer than 64, wgmma reads on into whatever
 * follows in shared memory, and those results are ignored. */
#pragma once

#include "kernels/cuda/tensor_feed.cuh"
#include "kernels/cuda/warpgroup_finish.cuh"
#include "kernels/cuda/wgmma.cuh"

/* One stage's instructions stay in flight while the next one's are issued, so stages are released one late.
 * Only the last few are still to run by then, so the next stage's barrier is tested in their shadow. */
template <bool BF16, int ROWS, int ATOMS, int COUNT>
DEVICE void warpgroup_accumulate(const warpgroup_params &p, Fifo &fifo, uint32_t group, float (&c)[COUNT]) {
    constexpr uint32_t ROW_UNITS = ATOM_ROW_BYTES / 16;
    uint32_t earlier = 0, b_atom_units = p.block_columns * ROW_UNITS;
    bool is_filled = false;
#pragma unroll 1
    for (uint32_t atom = 0; atom < p.atoms; atom += ATOMS) {
        if (!is_filled)
            barrier_wait(fifo.full(), fifo.parity);
        uint32_t start = fifo.data() / 16 & 0x3fff, own = fifo.empty();
        fifo.advance();
        wgmma_atoms<BF16, ROWS, ATOMS>(c, {start + ATOMS * b_atom_units, p.block_rows * ROW_UNITS},
                                       {start + group * 64 * ROW_UNITS, b_atom_units},
                                       [&] { is_filled = barrier_test(fifo.full(), fifo.parity); });
        wgmma_wait<1>();
        barrier_arrive_if(atom > 0 && lane_id() == 0, earlier);
        earlier = own;
    }
    wgmma_wait<0>();
    wgmma_pin(c);
    barrier_arrive_if(lane_id() == 0, earlier);
}

/* An instruction's rows are part of its name, so each height has a loop of its own. It is found by halving:
 * after a switch's indirect jump, the compiler no longer knows that the whole warp is there. */
template <int LEAST, int MOST, int ATOMS, int COUNT>
DEVICE void warpgroup_multiply(const warpgroup_params &p, Fifo &fifo, uint32_t group, uint32_t rows,
                               float (&c)[COUNT]) {
    constexpr int MIDDLE = (LEAST + MOST) / 16 * 8;
    if constexpr (LEAST < MOST) {
        if (rows <= MIDDLE)
            warpgroup_multiply<LEAST, MIDDLE, ATOMS>(p, fifo, group, rows, c);
        else
            warpgroup_multiply<MIDDLE + 8, MOST, ATOMS>(p, fifo, group, rows, c);
    } else if constexpr (HAS_EPILOGUE && (MOST & (MOST - 1)) != 0) {
        __builtin_unreachable();
    } else if (p.finish.type == VALUES_BF16) {
        warpgroup_accumulate<true, MOST, ATOMS>(p, fifo, group, c);
    } else {
        warpgroup_accumulate<false, MOST, ATOMS>(p, fifo, group, c);
    }
}

template <int LEAST, int MOST, int ATOMS> DEVICE void warpgroup(const warpgroup_params &p) {
    __shared__ BlockRows<MOST> rows;
    Fifo fifo = tensor_fifo(p);
    if (is_feeder(p)) {
        tensor_feed(p, fifo);
        return;
    }
    wait_for_previous_kernel();
    bool is_plain = block_rows_look_up(p.finish, rows, block_first_row(p), p.block_rows, 32 * p.readers);
    tensor_fifo_await(p);

    uint32_t group = warp_id() / 4;
    Tile tile = {.group = group,
                 .row = block_first_row(p),
                 .rows = min(p.block_rows, p.finish.rows.count - block_first_row(p)),
                 .width = min(p.block_columns - 64 * group, 64)};
    /* The last block multiplies no more rows than it has: the power that this saves raises the clock. */
    uint32_t multiplied_rows = HAS_EPILOGUE ? p.block_rows : tile.rows;
    for (uint32_t column = block_first_column(p); column < p.columns; column += p.column_step) {
        float c[MOST / 2] = {};
        tile.column = column + 64 * group;
        wgmma_pin(c);
        warpgroup_multiply<LEAST, MOST, ATOMS>(p, fifo, group, multiplied_rows, c);
        if (is_plain)
            tile_store_plain(p.finish, rows, tile, c);
        else
            tile_finish(p.finish, rows, tile, c);
    }
}

#define WARPGROUP_KERNEL(atoms, least, most)                                                                 \
    extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS_MAX + 32, 1)                               \
        warpgroup_##atoms(const __grid_constant__ warpgroup_params p) {                                      \
        warpgroup<least, most, atoms>(p);                                                                    \
    }
WARPGROUP_KERNEL(4, 8, WARPGROUP_4_ROWS_MAX)
WARPGROUP_KERNEL(2, 8, WARPGROUP_2_ROWS_MAX)
WARPGROUP_KERNEL(1, WARPGROUP_1_ROWS_MIN, WARPGROUP_1_ROWS_MAX)
