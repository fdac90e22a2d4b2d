#include "daemon/backend/cpu/work.h"

#include <math.h>
#include <string.h>

#include "daemon/backend/value_type.h"
#include "daemon/epilogue/epilogue.h"
#include "kernels/cpu/row.h"
#include "kernels/cpu/select.h"
#include "proto/arithmetic.h"

/* Costs are rough, and in steps: the time of one row's multiply-adds across a strip with AVX-512, which is
 * about a nanosecond. They decide how work is divided, never what it gives. */
enum {
    SLICE_STEPS = 600 * 1000, /* for each thread */
    ITEM_STEPS = 20 * 1000,   /* enough to be worth handing to another thread */
    MEMORY_BOUND_ROWS = 6,    /* with fewer, reading the weights takes the time */
    FINISH_STEPS = 64,
    EPILOGUE_STEPS = 1024,
    ROUNDING_VALUES = 1024,
    LINE_VALUES = 16,
};

_Static_assert(STRIP_COLUMNS % FOLD_COLUMNS == 0, "slices must end where the blocks of a reduction do");
_Static_assert(CPU_PASS_VALUES >= MATRIX_K_MAX + 2 * LINE_VALUES, "a pass must hold the longest row");
_Static_assert(CPU_SCORES >= CPU_PASS_ROWS * STRIP_COLUMNS, "a slice must hold a strip of scores");

/* An odd number of cache lines, so that rows do not compete for the same sets. */
static size_t a_pitch(const struct backend_matrix *matrix) {
    return (divide_up(matrix->spec.k, LINE_VALUES) | 1) * LINE_VALUES;
}

static uint64_t strip_steps(const struct cpu_work *work, const struct slice *slice) {
    const struct backend_matrix_spec *spec = &slice->matrix->spec;
    uint64_t rows = slice->rows;
    uint64_t depth_steps = rows * work->accumulator->relative_cost;
    uint64_t read_steps = MEMORY_BOUND_ROWS * dtype_bytes(spec->dtype) / 2;
    return spec->k * (depth_steps > read_steps ? depth_steps : read_steps) +
           rows * (spec->epilogue != NULL ? EPILOGUE_STEPS : FINISH_STEPS);
}

uint32_t cpu_work_pass_rows(const struct backend_matrix *matrix, uint64_t waiting_rows) {
    return (uint32_t)least(waiting_rows, least(CPU_PASS_ROWS, CPU_PASS_VALUES / a_pitch(matrix)));
}

uint32_t cpu_work_slice_columns(const struct cpu_work *work, const struct slice *slice) {
    uint64_t strips = work->threads * divide_up(SLICE_STEPS, strip_steps(work, slice));
    if (slice->dense_rows < slice->rows)
        strips = least(strips, CPU_SCORES / STRIP_COLUMNS / (slice->rows - slice->dense_rows));
    return (uint32_t)least(strips * STRIP_COLUMNS, slice->matrix->spec.n - slice->first_column);
}

static struct cpu_pass *current_pass(struct cpu_work *work) {
    return &work->passes[work->slice.pass];
}

static uint32_t item_end(const struct cpu_work *work, uint32_t item) {
    return (uint32_t)least(work->units, (uint64_t)(item + 1) * work->per_item);
}

/* Leaves each value as `dtype` holds it. */
static void round_values(enum dtype dtype, float *values, uint32_t count) {
    uint16_t rounded[ROUNDING_VALUES];
    for (uint32_t first = 0; first < count; first += ROUNDING_VALUES) {
        uint32_t size = (uint32_t)least(count - first, ROUNDING_VALUES);
        dtype_narrow(dtype, values + first, rounded, size);
        dtype_widen(dtype, rounded, values + first, size);
    }
}

static void gather(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    struct cpu_work *work = context;
    struct cpu_pass *pass = current_pass(work);
    const struct backend_matrix_spec *spec = &work->slice.matrix->spec;
    for (uint32_t i = item * work->per_item; i < item_end(work, item); i++) {
        struct cpu_row *row = &pass->rows[i];
        enum dtype dtype = row->segment->options.a_dtype;
        float *values = pass->a + i * a_pitch(work->slice.matrix);
        dtype_widen(dtype, row->a, values, spec->k);
        if (spec->normalize)
            row_normalize(values, spec->k);
        else if (dtype != spec->dtype)
            row->shift = row_bring_into_range(value_type_of(spec->dtype), values, spec->k);
        if (spec->dtype != DTYPE_F32 && (spec->normalize || dtype == DTYPE_F32))
            round_values(spec->dtype, values, spec->k);
    }
}

static float *scores_of(struct cpu_work *work, const struct cpu_row *row) {
    return work->scores + (size_t)row->scores_row * work->slice.columns;
}

static void finish_strip(struct cpu_work *work, uint32_t column, float *sums) {
    const struct slice *slice = &work->slice;
    const struct backend_matrix_spec *spec = &slice->matrix->spec;
    uint32_t count = (uint32_t)least(STRIP_COLUMNS, spec->n - column);
    for (uint32_t i = 0; i < slice->rows; i++, sums += STRIP_COLUMNS) {
        const struct cpu_row *row = &current_pass(work)->rows[i];
        const struct product_options *options = &row->segment->options;
        if (row->shift != 0)
            row_scale(sums, count, -row->shift);
        if (spec->normalize)
            row_clamp_cosines(sums, count);
        if (spec->epilogue != NULL)
            epilogue_evaluate(spec->epilogue, spec->vectors, column, count, sums);
        if (product_is_dense(options))
            dtype_narrow(options->out_dtype, sums, row->c + column * dtype_bytes(options->out_dtype), count);
        else
            memcpy(scores_of(work, row) + (column - slice->first_column), sums, count * sizeof *sums);
    }
}

static void multiply(void *context, uint32_t item, uint32_t thread) {
    struct cpu_work *work = context;
    const struct backend_matrix *matrix = work->slice.matrix;
    struct strip_block block = {.a = current_pass(work)->a,
                                .a_pitch = a_pitch(matrix),
                                .rows = work->slice.rows,
                                .depth = matrix->spec.k,
                                .type = value_type_of(matrix->spec.dtype),
                                .sums = work->tiles[thread].sums};
    for (uint32_t strip = item * work->per_item; strip < item_end(work, item); strip++) {
        uint32_t column = work->slice.first_column + strip * STRIP_COLUMNS;
        block.b = matrix->strips + (size_t)column * matrix->spec.k * value_bytes(block.type);
        accumulate_strip(work->accumulator, &block);
        finish_strip(work, column, block.sums);
    }
}

/* Takes in one more stretch, and returns the reduction of the row so far. */
static float reduce_row(enum reduce reduce, struct fold *fold, const float *scores, uint32_t count) {
    if (reduce == REDUCE_SUM) {
        fold_sum(fold, scores, count);
        return (float)fold->sum;
    }
    if (reduce == REDUCE_LOGSUMEXP) {
        fold_exponentials(fold, scores, count);
        return fold_logsumexp(fold);
    }
    fold_extremes(fold, scores, count);
    bool skips_nan = reduce == REDUCE_NANMIN || reduce == REDUCE_NANMAX;
    if (skips_nan ? !fold->saw_number : fold->saw_nan)
        return NAN;
    return reduce == REDUCE_MIN || reduce == REDUCE_NANMIN ? fold->least : fold->most;
}

static void summarise(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    struct cpu_work *work = context;
    struct cpu_pass *pass = current_pass(work);
    const struct slice *slice = &work->slice;
    bool last = slice->first_column + slice->columns == slice->matrix->spec.n;
    for (uint32_t i = item * work->per_item; i < item_end(work, item); i++) {
        struct cpu_row *row = &pass->rows[i];
        const struct product_options *options = &row->segment->options;
        if (options->top_k != 0) {
            select_add(row->heap, options->top_k, scores_of(work, row), slice->first_column, slice->columns);
            if (last)
                select_finish(row->heap, options->top_k, (void *)row->c, row->indices);
        } else if (options->reduce != REDUCE_NONE) {
            float value = reduce_row(options->reduce, &row->fold, scores_of(work, row), slice->columns);
            if (last)
                dtype_narrow(DTYPE_F32, &value, row->c, 1);
        }
    }
}

static void *row_address(struct buffer_ref start, size_t row, size_t row_bytes) {
    return (char *)start.buffer->host + start.offset + row * row_bytes;
}

static void list_rows(struct cpu_pass *pass, const struct slice *slice) {
    struct cpu_row *row = pass->rows;
    uint64_t *heap = pass->heaps;
    const struct backend_matrix_spec *spec = &slice->matrix->spec;
    uint32_t scores_row = 0;
    for (uint32_t s = 0; s < slice->segment_count; s++) {
        const struct segment *segment = &slice->segments[s];
        const struct product_options *options = &segment->options;
        size_t c_row_bytes = product_columns(options, spec->n) * dtype_bytes(options->out_dtype);
        for (uint32_t i = 0; i < segment->rows; i++, row++, heap += options->top_k) {
            *row = (struct cpu_row){.segment = segment,
                                    .a = row_address(segment->a, i, spec->k * dtype_bytes(options->a_dtype)),
                                    .c = row_address(segment->c, i, c_row_bytes),
                                    .heap = heap,
                                    .scores_row = scores_row,
                                    .fold = fold_start()};
            if (options->top_k != 0)
                row->indices = row_address(segment->indices, i, options->top_k * sizeof(int32_t));
            scores_row += !product_is_dense(options);
        }
    }
}

void cpu_work_begin(struct cpu_work *work, const struct slice *slice) {
    work->slice = *slice;
    if (slice->first_column == 0)
        list_rows(current_pass(work), slice);
}

static uint32_t divide_items(struct cpu_work *work, uint32_t units, uint64_t unit_steps) {
    work->units = units;
    work->per_item = (uint32_t)divide_up(ITEM_STEPS, unit_steps);
    return (uint32_t)divide_up(units, work->per_item);
}

struct cpu_job cpu_work_stage(struct cpu_work *work, enum cpu_stage stage) {
    const struct slice *slice = &work->slice;
    if (stage == CPU_GATHER && slice->first_column == 0)
        return (struct cpu_job){gather, divide_items(work, slice->rows, divide_up(slice->matrix->spec.k, 2))};
    if (stage == CPU_MULTIPLY)
        return (struct cpu_job){
            multiply,
            divide_items(work, (uint32_t)divide_up(slice->columns, STRIP_COLUMNS), strip_steps(work, slice))};
    if (stage == CPU_SUMMARISE && slice->dense_rows < slice->rows)
        return (struct cpu_job){summarise, divide_items(work, slice->rows, slice->columns)};
    return (struct cpu_job){0};
}
