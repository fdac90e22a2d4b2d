/* How a product is divided into blocks for the warpgroup kernels, and which layouts are worth timing. Pure
 * functions; any thread. */
#ifndef DAEMON_BACKEND_CUDA_TILING_H
#define DAEMON_BACKEND_CUDA_TILING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Suits a batch of any height: the rows are shared evenly between `row_blocks`, or more if they do not fit.
 */
struct block_layout {
    uint32_t row_blocks, block_columns;
};

struct tiling {
    uint32_t row_blocks, column_blocks; /* the grid */
    uint32_t block_rows, block_columns;
    uint32_t readers; /* warps that multiply */
    uint32_t stage_atoms, stage_bytes;
};

struct tiling tiling_of(struct block_layout layout, uint32_t rows, uint32_t columns, uint32_t sms,
                        bool is_linked);

enum { TILING_LAYOUTS_MAX = 3 };

/* The layouts that should be quickest, best first. */
size_t tiling_layouts(uint32_t rows, uint32_t columns, uint32_t sms,
                      struct block_layout layouts[TILING_LAYOUTS_MAX]);

#endif
