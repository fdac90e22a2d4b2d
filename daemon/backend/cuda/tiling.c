#include "daemon/backend/cuda/tiling.h"

#include <stdlib.h>
#include <sys/param.h>

#include "kernels/cuda/params.h"
#include "proto/arithmetic.h"

enum { BLOCK_COLUMNS_STEP = 16, BLOCK_COLUMNS_MAX = 64 * WARPGROUPS_MAX };

/* A stage must hold enough atoms to cover its own bookkeeping, and few enough that several stages fit. */
static uint32_t warpgroup_atoms(uint32_t rows, uint32_t columns) {
    if (rows <= WARPGROUP_4_ROWS_MAX && rows + columns <= 80)
        return 4;
    return rows < WARPGROUP_1_ROWS_MIN || (rows <= WARPGROUP_2_ROWS_MAX && rows + columns <= 160) ? 2 : 1;
}

struct tiling tiling_of(struct block_layout layout, uint32_t rows, uint32_t columns, uint32_t sms,
                        bool is_linked) {
    uint32_t share = (uint32_t)divide_up(rows, MAX(layout.row_blocks, divide_up(rows, WARPGROUP_1_ROWS_MAX)));
    struct tiling tiling = {.block_rows = (uint32_t)round_up(share, 8),
                            .block_columns = layout.block_columns,
                            .column_blocks = (uint32_t)divide_up(columns, layout.block_columns)};
    while (is_linked && !powerof2(tiling.block_rows))
        tiling.block_rows += 8;
    tiling.readers = 4 * (uint32_t)divide_up(layout.block_columns, 64);
    tiling.stage_atoms = warpgroup_atoms(tiling.block_rows, layout.block_columns);
    tiling.stage_bytes = tiling.stage_atoms * (tiling.block_rows + layout.block_columns) * ATOM_ROW_BYTES;
    tiling.row_blocks = (uint32_t)divide_up(rows, tiling.block_rows);
    tiling.column_blocks = MAX(MIN(tiling.column_blocks, sms / tiling.row_blocks), 1);
    return tiling;
}

/* Tenths of a cycle for each 16 of K, on an H200. An SM takes in about 90 bytes a cycle; a step of wgmma
 * takes the longer of reading its operands and multiplying them. The slower of the two counts, and a little
 * of the other. */
static uint64_t estimate(struct block_layout layout, uint32_t rows, uint32_t columns, uint32_t sms) {
    struct tiling tiling = tiling_of(layout, rows, columns, sms, false);
    uint64_t loading = (tiling.block_rows + tiling.block_columns) * 32 * 10 / 90;
    uint64_t multiplying = tiling.readers / 4 * MAX(160 + 5 * tiling.block_rows / 2, 5 * tiling.block_rows);
    uint64_t tiles = divide_up(divide_up(columns, layout.block_columns), tiling.column_blocks);
    uint64_t waves = divide_up((uint64_t)tiling.row_blocks * tiling.column_blocks, sms);
    return waves * tiles * (MAX(loading, multiplying) + MIN(loading, multiplying) / 4);
}

struct estimated_layout {
    struct block_layout layout;
    uint64_t time;
};

static int quickest_first(const void *first, const void *second) {
    const struct estimated_layout *a = first;
    const struct estimated_layout *b = second;
    if (a->time != b->time)
        return a->time < b->time ? -1 : 1;
    return (int)b->layout.block_columns - (int)a->layout.block_columns;
}

size_t tiling_layouts(uint32_t rows, uint32_t columns, uint32_t sms,
                      struct block_layout layouts[TILING_LAYOUTS_MAX]) {
    struct estimated_layout best[BLOCK_COLUMNS_MAX / BLOCK_COLUMNS_STEP];
    size_t widths = BLOCK_COLUMNS_MAX / BLOCK_COLUMNS_STEP;
    for (uint32_t i = 0; i < widths; i++) {
        struct block_layout layout = {.row_blocks = 1, .block_columns = (i + 1) * BLOCK_COLUMNS_STEP};
        best[i] = (struct estimated_layout){layout, UINT64_MAX};
        for (; layout.row_blocks <= MIN(divide_up(rows, 8), sms); layout.row_blocks++) {
            uint64_t time = estimate(layout, rows, columns, sms);
            if (time < best[i].time)
                best[i] = (struct estimated_layout){layout, time};
        }
    }
    qsort(best, widths, sizeof *best, quickest_first);
    size_t count = 0;
    for (; count < TILING_LAYOUTS_MAX && best[count].time <= best->time + best->time / 5; count++)
        layouts[count] = best[count].layout;
    return count;
}
