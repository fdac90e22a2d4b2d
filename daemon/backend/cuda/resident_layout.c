#include "daemon/backend/cuda/resident_layout.h"

#include <sys/param.h>

#include "proto/arithmetic.h"

/* An H100's rates, in cycles. Only their ratios matter, which are much the same on other cards. */
enum {
    NARROW_STAGE_CYCLES = 400,
    F32_STAGE_CYCLES = 750,
    F32_ROW_STAGE_CYCLES = 320,
    SM_BYTES_PER_CYCLE = 50,
    MEMORY_BYTES_PER_CYCLE = 1700,
    LINK_BYTES_PER_CYCLE = 28,
    LAUNCHES_CYCLES = 10000,
};

struct resident_grid resident_grid_for(uint32_t sms, uint32_t shared_bytes) {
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

static uint32_t bands_of(const struct resident_request *request) {
    return (uint32_t)divide_up(MAX(request->rows, 1), request->row_warps * WARP_ROWS);
}

bool resident_arrange(struct resident_grid grid, struct resident_request *request) {
    uint64_t rows = request->rows;
    if (grid.blocks == 0 || rows > RESIDENT_ROWS_MAX || request->n > RESIDENT_RESULTS_BYTES ||
        rows * stages_of(request->k, request->type) * STAGE_ROW_BYTES > RELAYED_ROWS_BYTES ||
        rows * result_row_bytes(request->n) > RESIDENT_RESULTS_BYTES)
        return false;

    /* One f32 row holds two stages at once, and the ring needs room for two more. */
    uint32_t most = request->type == VALUES_F32 ? MIN(grid.b_slots / 4, MULTIPLY_WARPS) : MULTIPLY_WARPS;
    uint64_t least_cycles = UINT64_MAX;
    struct resident_request tried = *request;
    for (tried.column_warps = 1; tried.column_warps <= most; tried.column_warps *= 2) {
        tried.row_warps = MULTIPLY_WARPS / tried.column_warps;
        while (tried.row_warps > 1 && rows <= tried.row_warps / 2U * WARP_ROWS)
            tried.row_warps /= 2;
        uint64_t cycles = bands_of(&tried) * band_cycles(grid, &tried);
        if (cycles < least_cycles) {
            least_cycles = cycles;
            *request = tried;
        }
    }

    /* A launch takes about as long as the first band. The others must hide behind the link. */
    uint64_t link_bytes = rows * (request->k + request->n) * value_bytes(request->type);
    return least_cycles - least_cycles / bands_of(request) <=
           link_bytes / LINK_BYTES_PER_CYCLE + LAUNCHES_CYCLES;
}
