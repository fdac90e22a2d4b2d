#include "daemon/backend/cuda/resident_layout.h"

#include <sys/param.h>

#include "proto/arithmetic.h"

/* An H100's rates, in cycles. Only their ratios matter, which are much the same on other cards. */
enum {
    NARROW_STAGE_CYCLES = 440,
    F32_STAGE_CYCLES = 750,
    F32_ROW_STAGE_CYCLES = 320,
    SM_BYTES_PER_CYCLE = 50,
    MEMORY_BYTES_PER_CYCLE = 1700,
    LAUNCHES_CYCLES = 7500, /* beyond what a post takes */
};

/* On a card with 99 KiB, this and the smallest FIFOs leave the kernel 2 KiB of static shared memory. */
enum { ALIGNING_BYTES = 1024 };

struct resident_grid resident_grid_for(uint32_t sms, uint32_t shared_bytes) {
    shared_bytes -= MIN(shared_bytes, ALIGNING_BYTES);
    /* B comes first, since it is what can stay from one request to the next. */
    uint32_t least_a_bytes = A_FEED_WARPS * A_SLOT_BYTES;
    uint32_t b_slots = MIN((shared_bytes - MIN(shared_bytes, least_a_bytes)) / B_SLOT_BYTES, B_SLOTS_MAX);
    b_slots -= b_slots % B_FEED_WARPS;
    uint32_t a_slots = MIN((shared_bytes - b_slots * B_SLOT_BYTES) / A_SLOT_BYTES, A_SLOTS_MAX);
    if (sms < 2 || b_slots < 2 * MULTIPLY_WARPS)
        return (struct resident_grid){0};
    return (struct resident_grid){.blocks = sms,
                                  .link_pairs = MIN(sms / 2, LINK_PAIRS_MAX),
                                  .a_slots = a_slots - a_slots % A_FEED_WARPS,
                                  .b_slots = b_slots};
}

uint32_t resident_shared_bytes(struct resident_grid grid) {
    return grid.a_slots * A_SLOT_BYTES + grid.b_slots * B_SLOT_BYTES + ALIGNING_BYTES;
}

static uint64_t band_cycles(struct resident_grid grid, const struct resident_request *request) {
    uint32_t stages = stages_of(request->k, request->type);
    uint32_t tile_columns = request->column_warps * WARP_COLUMNS;
    uint64_t steps = divide_up(divide_up(request->n, tile_columns), grid.blocks) * stages;
    bool stays = steps * request->column_warps <= grid.b_slots;
    uint32_t step_rows = MIN(request->rows, request->row_warps * WARP_ROWS) + (stays ? 0 : tile_columns);
    uint32_t multiplying = request->type != VALUES_F32 ? NARROW_STAGE_CYCLES
                           : request->rows == 1        ? F32_ROW_STAGE_CYCLES
                                                       : F32_STAGE_CYCLES;
    uint64_t reading = stays ? 0 : (uint64_t)request->n * stages * STAGE_ROW_BYTES / MEMORY_BYTES_PER_CYCLE;
    uint64_t working = steps * MAX(multiplying, step_rows * STAGE_ROW_BYTES / SM_BYTES_PER_CYCLE);
    return MAX(working, reading) + MIN(working, reading) / 4;
}

/* Sets the fastest arrangement, and returns its cycles. */
static uint64_t arrange(struct resident_grid grid, struct resident_request *request) {
    /* For one f32 row each of several warps holds two stages, and the FIFO needs room for two more. */
    uint32_t most = request->type == VALUES_F32 ? MIN(grid.b_slots / 4, MULTIPLY_WARPS) : MULTIPLY_WARPS;
    uint64_t least_cycles = UINT64_MAX;
    struct resident_request tried = *request;
    for (tried.column_warps = 1; tried.column_warps <= most; tried.column_warps *= 2) {
        tried.row_warps = MULTIPLY_WARPS / tried.column_warps;
        while (tried.row_warps > 1 && tried.rows <= tried.row_warps / 2U * WARP_ROWS)
            tried.row_warps /= 2;
        uint64_t bands = divide_up(MAX(tried.rows, 1), tried.row_warps * WARP_ROWS);
        uint64_t cycles = bands * band_cycles(grid, &tried);
        if (cycles < least_cycles) {
            least_cycles = cycles;
            *request = tried;
        }
    }
    return least_cycles;
}

bool resident_arrange(struct resident_grid grid, struct resident_request *request) {
    uint64_t rows = request->rows;
    if (grid.blocks == 0 || rows > RESIDENT_ROWS_MAX || request->n > RESIDENT_RESULTS_BYTES ||
        rows * stages_of(request->k, request->type) * STAGE_ROW_BYTES > RELAYED_ROWS_BYTES ||
        rows * result_row_bytes(request->n) > RESIDENT_RESULTS_BYTES)
        return false;
    uint64_t cycles = arrange(grid, request);

    /* A launched kernel takes this many rows about as fast as this one takes two. */
    struct resident_request two = *request;
    two.rows = 2;
    return rows <= two.rows || cycles <= arrange(grid, &two) + LAUNCHES_CYCLES;
}
