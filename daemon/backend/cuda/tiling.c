#include "daemon/backend/cuda/tiling.h"

#include <stdlib.h>
#include <sys/param.h>

#include "kernels/cuda/params.h"
#include "proto/arithmetic.h"

enum { WARP_COLUMNS = 16, BLOCK_COLUMNS_MAX = 64 * WARPGROUPS_MAX };

static uint32_t block_rows_max(struct cut cut) {
    if (cut.family == FAMILY_WARPGROUP)
        return WARPGROUP_1_ROWS_MAX;
    return 16 * (FEW_ROWS_WARPS_MAX / (cut.block_columns / WARP_COLUMNS));
}

/* A stage must hold enough atoms to cover its own bookkeeping, and few enough that several stages fit. */
static uint32_t warpgroup_atoms(uint32_t rows, uint32_t columns) {
    if (rows <= WARPGROUP_4_ROWS_MAX && rows + columns <= 80)
        return 4;
    return rows < WARPGROUP_1_ROWS_MIN || (rows <= WARPGROUP_2_ROWS_MAX && rows + columns <= 160) ? 2 : 1;
}

struct tiling tiling_of(struct cut cut, uint32_t rows, uint32_t columns, uint32_t sms, bool is_linked) {
    uint32_t share = (uint32_t)divide_up(rows, MAX(cut.row_blocks, divide_up(rows, block_rows_max(cut))));
    struct tiling tiling = {.block_rows = (uint32_t)round_up(share, 8),
                            .block_columns = cut.block_columns,
                            .column_blocks = (uint32_t)divide_up(columns, cut.block_columns)};
    if (cut.family == FAMILY_FEW_ROWS) {
        tiling.warp_rows = tiling.block_rows <= block_rows_max(cut) / 2 ? 8 : 16;
        tiling.block_rows = (uint32_t)round_up(share, tiling.warp_rows);
        tiling.readers = tiling.block_rows / tiling.warp_rows * (cut.block_columns / WARP_COLUMNS);
        tiling.stage_atoms = STAGE_ATOMS;
    } else {
        while (is_linked && !powerof2(tiling.block_rows))
            tiling.block_rows += 8;
        tiling.readers = 4 * (uint32_t)divide_up(cut.block_columns, 64);
        tiling.stage_atoms = warpgroup_atoms(tiling.block_rows, cut.block_columns);
    }
    tiling.stage_bytes = tiling.stage_atoms * (tiling.block_rows + cut.block_columns) * ATOM_ROW_BYTES;
    tiling.row_blocks = (uint32_t)divide_up(rows, tiling.block_rows);
    if (cut.family == FAMILY_WARPGROUP)
        tiling.column_blocks = MIN(tiling.column_blocks, sms / tiling.row_blocks);
    tiling.column_blocks = MAX(tiling.column_blocks, 1);
    return tiling;
}

/* Tenths of a cycle for each 16 of K, on an H200. An SM takes in about 90 bytes a cycle; a step of wgmma
 * takes the longer of reading its operands and multiplying them. The slower of the two counts, and a little
 * of the other. */
static uint64_t estimate(struct cut cut, uint32_t rows, uint32_t columns, uint32_t sms) {
    struct tiling tiling = tiling_of(cut, rows, columns, sms, false);
    uint64_t loading = (tiling.block_rows + tiling.block_columns) * 32 * 10 / 90;
    uint64_t multiplying =
        cut.family == FAMILY_FEW_ROWS
            ? 160 + 10 * tiling.warp_rows
            : tiling.readers / 4 * MAX(160 + 5 * tiling.block_rows / 2, 5 * tiling.block_rows);
    uint64_t tiles = divide_up(divide_up(columns, cut.block_columns), tiling.column_blocks);
    uint64_t waves = divide_up((uint64_t)tiling.row_blocks * tiling.column_blocks, sms);
    if (cut.family == FAMILY_FEW_ROWS && waves > 1)
        return UINT64_MAX;
    return waves * tiles * (MAX(loading, multiplying) + MIN(loading, multiplying) / 4);
}

struct estimated_cut {
    struct cut cut;
    uint64_t time;
};

static int quickest_first(const void *first, const void *second) {
    const struct estimated_cut *a = first;
    const struct estimated_cut *b = second;
    if (a->time != b->time)
        return a->time < b->time ? -1 : 1;
    return (int)b->cut.block_columns - (int)a->cut.block_columns;
}

size_t tiling_cuts(enum family family, uint32_t rows, uint32_t columns, uint32_t sms,
                   struct cut cuts[TILING_CUTS_MAX]) {
    struct estimated_cut best[BLOCK_COLUMNS_MAX / WARP_COLUMNS];
    size_t widths = family == FAMILY_FEW_ROWS ? FEW_ROWS_WARPS_MAX : BLOCK_COLUMNS_MAX / WARP_COLUMNS;
    for (uint32_t i = 0; i < widths; i++) {
        struct cut cut = {.family = family, .row_blocks = 1, .block_columns = (i + 1) * WARP_COLUMNS};
        best[i] = (struct estimated_cut){cut, UINT64_MAX};
        for (; cut.row_blocks <= MIN(divide_up(rows, 8), sms); cut.row_blocks++) {
            uint64_t time = estimate(cut, rows, columns, sms);
            if (time < best[i].time)
                best[i] = (struct estimated_cut){cut, time};
        }
    }
    qsort(best, widths, sizeof *best, quickest_first);
    size_t count = 0;
    for (; count < TILING_CUTS_MAX && best[count].time != UINT64_MAX &&
           best[count].time <= best->time + best->time / 5;
         count++)
        cuts[count] = best[count].cut;
    return count;
}
