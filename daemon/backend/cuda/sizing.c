#include "daemon/backend/cuda/sizing.h"

#include <sys/param.h>

/* What an H100 does in about 60 µs. A slower card takes longer over the same slices. Without tensor cores,
 * f32 does few multiplies in that time, and a smaller slice would leave SMs idle. */
enum { LINK_BYTES = 1792 << 10, WEIGHT_BYTES = 192 << 20 };
static const uint64_t narrow_multiplies = 18000000000, f32_multiplies = 2200000000;

enum { DIRECT_BYTES = 512 << 10, UNSPLIT_BYTES = 1 << 20, THRESHOLDS_FIRST_ROWS = 64 };

static uint64_t columns_in_time(struct padded_shape shape, uint32_t rows, uint32_t dense_rows,
                                uint32_t link_bytes) {
    uint64_t multiplies = shape.dtype == DTYPE_F32 ? f32_multiplies : narrow_multiplies;
    uint64_t columns = MIN(WEIGHT_BYTES / shape.row_bytes, multiplies / shape_k(shape) / rows);
    if (dense_rows > 0)
        columns = MIN(columns, link_bytes / (dtype_bytes(shape.dtype) * dense_rows));
    columns = MIN(columns, MIN(SIZING_VALUES / rows, SELECT_COLUMNS_MAX));
    return MAX(columns - columns % COLUMN_ALIGNMENT, COLUMN_ALIGNMENT);
}

static bool is_one_slice(struct padded_shape shape, uint32_t rows, uint32_t link_bytes) {
    return columns_in_time(shape, rows, rows, link_bytes) >= shape.columns;
}

static uint32_t rows_in_time(struct padded_shape shape, uint32_t link_bytes) {
    uint32_t most = MIN(link_bytes / shape.row_bytes, BACKEND_PASS_ROWS);
    while (most > SIZING_SLICED_ROWS && !is_one_slice(shape, most, link_bytes))
        most = MAX(most / 2, SIZING_SLICED_ROWS);
    return most;
}

uint32_t sizing_rows_max(struct padded_shape shape) {
    return MAX(rows_in_time(shape, LINK_BYTES), rows_in_time(shape, SIZING_A_BYTES));
}

bool sizing_stages_whole(struct padded_shape shape, uint32_t rows) {
    return rows <= sizing_rows_max(shape) && !sizing_is_direct(rows, 2ULL * shape.columns) &&
           (rows > SIZING_SLICED_ROWS || is_one_slice(shape, rows, LINK_BYTES));
}

/* Every copy leaves the link idle for about 3 µs, which costs a solitary stream less if its copies are long.
 */
uint32_t sizing_rows(const struct backend_matrix *matrix, uint64_t waiting_rows, enum traffic traffic) {
    uint32_t row_bytes = matrix->shape.row_bytes;
    uint32_t link_bytes = traffic == TRAFFIC_SOLITARY && waiting_rows * row_bytes > 2 * SIZING_A_BYTES
                              ? SIZING_A_BYTES
                              : LINK_BYTES;
    struct padded_shape whole = matrix->shape;
    whole.columns = matrix->n;
    uint32_t most = rows_in_time(whole, link_bytes);

    /* Where reading B is the cost, a pass takes all that it can. Where the link is, the last passes shrink by
     * halves, because nothing overlaps the way back of the very last. */
    uint32_t rows = (uint32_t)MIN(waiting_rows, 2 * most);
    if (traffic != TRAFFIC_SWARM && rows * row_bytes > UNSPLIT_BYTES && is_one_slice(whole, most, link_bytes))
        rows = MIN(rows, round_up(rows / 2, 32));
    return MIN(rows, most);
}

bool sizing_is_direct(uint32_t rows, uint64_t row_bytes) {
    return rows * row_bytes <= DIRECT_BYTES;
}

/* Until a row has a threshold, all of its scores are written out. For many rows that is worth cutting short.
 */
static bool wants_thresholds_first(const struct slice *slice) {
    return slice->first_column == 0 && slice->rows - slice->dense_rows >= THRESHOLDS_FIRST_ROWS;
}

bool sizing_finds_thresholds(const struct slice *slice) {
    return wants_thresholds_first(slice) && slice->columns < slice->matrix->n;
}

uint32_t sizing_columns(const struct gpu *gpu, const struct slice *slice) {
    uint32_t left = slice->matrix->n - slice->first_column;
    uint32_t columns =
        (uint32_t)columns_in_time(slice->matrix->shape, slice->rows, slice->dense_rows, LINK_BYTES);
    if (left <= columns || slice->rows > SIZING_SLICED_ROWS)
        return left;
    uint32_t wave = 128 * (uint32_t)gpu->properties.multiProcessorCount;
    if (columns <= wave)
        return columns;
    return wants_thresholds_first(slice) ? wave : columns - columns % wave;
}
