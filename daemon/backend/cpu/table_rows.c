#include "daemon/backend/cpu/table_rows.h"

#include <sys/mman.h>

#include "daemon/backend/value_type.h"

enum { ITEM_VALUES = 32 << 10, SLICE_ITEMS = 8 /* for each thread */ };

static void *map_zeroed(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory != MAP_FAILED ? memory : NULL;
}

bool cpu_table_create(const struct backend_table_spec *spec, struct backend_table **created,
                      struct error *error) {
    struct backend_table *table = map_zeroed(sizeof *table);
    if (table == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of host memory for another table");
    table->layout =
        table_layout_of(spec->metric, value_type_of(spec->dtype), spec->dim, spec->attribute_count);
    table->screened = !spec->unscreened;
    if (table->screened)
        table->copy_bytes =
            (screen_block_bytes(table->layout.pitch) << table->layout.piece_shift) / SCREEN_ROWS;
    *created = table;
    return true;
}

/* A piece's copy and its rows are one mapping. */
static size_t mapping_bytes(const struct backend_table *table) {
    return round_up(table->copy_bytes + table->layout.piece_bytes, 2 << 20);
}

static void unmap_pieces(struct backend_table *table, uint32_t first, uint32_t end) {
    for (uint32_t i = first; i < end; i++)
        munmap(table->pieces[i].copy, mapping_bytes(table));
}

bool cpu_table_reserve(struct backend_table *table, uint32_t slots, uint64_t room_bytes,
                       struct error *error) {
    uint32_t had = table->piece_count, wanted = (uint32_t)divide_up(slots, 1U << table->layout.piece_shift);
    if (wanted <= had)
        return true;
    uint64_t bytes = (uint64_t)(wanted - had) * mapping_bytes(table);
    bool fits = wanted <= TABLE_PIECES_MAX && bytes <= room_bytes;
    uint32_t count = had;
    for (char *memory; fits && count < wanted && (memory = map_zeroed(mapping_bytes(table))) != NULL;
         count++) {
        if (count > 0) /* a small table touches only a few small pages */
            (void)madvise(memory, mapping_bytes(table), MADV_HUGEPAGE);
        table->pieces[count] = (struct table_piece){.rows = memory + table->copy_bytes, .copy = memory};
    }
    if (count < wanted) {
        unmap_pieces(table, had, count);
        return error_set(error, STATUS_OVERLOADED, "out of host memory: room for %u rows needs %llu MiB more",
                         slots, (unsigned long long)(bytes >> 20));
    }
    table->piece_count = wanted;
    return true;
}

void cpu_table_destroy(struct backend_table *table) {
    unmap_pieces(table, 0, table->piece_count);
    munmap(table, sizeof *table);
}

uint64_t cpu_table_bytes(const struct backend_table *table) {
    return (uint64_t)table->piece_count * (table->copy_bytes + table->layout.piece_bytes);
}

static enum dtype dtype_of(const struct table_layout *layout) {
    return layout->type == VALUES_F32 ? DTYPE_F32 : layout->type == VALUES_BF16 ? DTYPE_BF16 : DTYPE_F16;
}

static void scale_values(float *values, uint32_t pitch, float factor) {
    for (size_t i = 0; i < pitch; i += SCORE_SUMS)
        for (size_t j = 0; j < SCORE_SUMS; j++)
            values[i + j] *= factor;
}

static void round_slot(const struct backend_table *table, uint32_t slot, float *values) {
    const struct table_layout *layout = &table->layout;
    struct table_place place = table_place_of(layout, table->pieces, slot);
    dtype_widen(dtype_of(layout), table_vector(layout, place), values, layout->pitch);
    if (layout->metric == METRIC_COSINE)
        scale_values(values, layout->pitch, *table_factor(layout, place));
    screen_round_row(layout->metric, values, table->centre, layout->pitch, cpu_table_block(table, slot),
                     slot % SCREEN_ROWS);
}

static void store_vector(const struct table_write *write, uint32_t row, float *values) {
    const struct table_layout *layout = &write->table->layout;
    struct table_place place = table_place_of(layout, write->table->pieces, write->slots[row]);
    size_t bytes = layout->dim * dtype_bytes(dtype_of(layout));
    char *vector = memcpy(table_vector(layout, place), (const char *)write->vectors + row * bytes, bytes);
    dtype_widen(dtype_of(layout), vector, values, layout->pitch);
    double squares = score_squares(values, layout->pitch);
    float scale = score_row_scale(layout->metric, squares);
    if (scale != 1) {
        scale_values(values, layout->pitch, scale);
        dtype_narrow(dtype_of(layout), values, vector, layout->dim);
    }
    *table_factor(layout, place) = score_row_factor(squares, scale);
    if (write->table->screened)
        round_slot(write->table, write->slots[row], values);
}

static void store_key(const struct table_layout *layout, struct table_place place, uint32_t column,
                      int64_t key, bool present) {
    uint32_t *bits = table_bits(layout, place, column), bit = 1U << place.index % 32;
    *bits = present ? *bits | bit : *bits & ~bit;
    *table_key(layout, place, column) = key;
}

static void store_keys(const struct table_write *write, uint32_t row) {
    const struct table_layout *layout = &write->table->layout;
    struct table_place place = table_place_of(layout, write->table->pieces, write->slots[row]);
    bool is_new = !table_holds_row(layout, place);
    store_key(layout, place, FILTER_ID, write->ids[row], write->ids[row] >= 0);
    for (uint32_t i = 0; i < layout->attribute_count && write->ids[row] >= 0; i++) {
        if (write->attributes != NULL)
            store_key(layout, place, i, write->attributes[(size_t)row * layout->attribute_count + i],
                      write->present[row] >> i & 1);
        else if (is_new)
            store_key(layout, place, i, 0, false);
    }
}

/* Sets `values` to the row as it counts towards the mean. */
static void read_sample(const struct backend_table *table, uint32_t slot, float *values) {
    const struct table_layout *layout = &table->layout;
    struct table_place place = table_place_of(layout, table->pieces, slot);
    dtype_widen(dtype_of(layout), table_vector(layout, place), values, layout->pitch);
    if (layout->metric != METRIC_L2)
        scale_values(values, layout->pitch, *table_factor(layout, place));
}

static double distance_squares(const float *a, const float *b, uint32_t dim) {
    double sum = 0;
    for (uint32_t i = 0; i < dim; i++)
        sum += (double)(a[i] - b[i]) * (a[i] - b[i]);
    return sum;
}

/* Sets `mean`, and each sample's squared distance from it. Returns the mean of those. */
static double average(const struct backend_table *table, const uint32_t *samples, uint32_t count, float *mean,
                      double *distances) {
    float values[TABLE_DIM_MAX];
    uint32_t dim = table->layout.dim;
    memset(mean, 0, dim * sizeof *mean);
    for (uint32_t sample = 0; sample < count; sample++) {
        read_sample(table, samples[sample], values);
        for (uint32_t i = 0; i < dim; i++)
            mean[i] += (values[i] - mean[i]) / (float)(sample + 1);
    }
    double spread = 0;
    for (uint32_t sample = 0; sample < count; sample++) {
        read_sample(table, samples[sample], values);
        spread += distances[sample] = distance_squares(values, mean, dim);
    }
    return spread / count;
}

static void find_centre(struct backend_table *table, uint32_t slots) {
    const struct table_layout *layout = &table->layout;
    uint32_t samples[SCREEN_SAMPLES] = {0}, count = 0, kept = 0;
    for (uint32_t i = 0; i < least(slots, SCREEN_SAMPLES); i++) {
        samples[count] = screen_sample_slot(i, slots);
        count += table_holds_row(layout, table_place_of(layout, table->pieces, samples[count]));
    }
    table->has_drifted = false;
    if (count == 0)
        return;
    float mean[TABLE_DIM_MAX];
    double distances[SCREEN_SAMPLES], spread = average(table, samples, count, mean, distances);
    for (uint32_t i = 0; i < count; i++)
        if (screen_is_typical(distances[i], spread))
            samples[kept++] = samples[i];
    spread = average(table, samples, kept, mean, distances);
    table->has_drifted = screen_has_drifted(distance_squares(mean, table->mean, layout->dim), spread);
    if (!table->has_drifted)
        return;
    memcpy(table->mean, mean, layout->dim * sizeof *mean);
    double scale = screen_centre_scale(layout->metric, score_squares(mean, layout->dim));
    for (uint32_t i = 0; i < layout->dim; i++)
        table->centre[i] = (float)(mean[i] * scale);
}

static uint32_t item_rows(const struct backend_table *table) {
    return ITEM_VALUES / table->layout.pitch;
}

struct cpu_write cpu_write_next(const struct table_write *write, uint32_t threads) {
    struct backend_table *table = write->table;
    uint32_t rows = item_rows(table) * SLICE_ITEMS * threads;
    return (struct cpu_write){*write, write_next_step(&table->progress, write, table->screened, rows, rows)};
}

/* Neighbouring slots share the words of a bitmap, so keys are stored here. */
uint32_t cpu_write_begin(const struct cpu_write *slice) {
    struct backend_table *table = slice->write.table;
    struct write_step step = slice->step;
    if (step.stage == WRITE_FIND_CENTRE) {
        find_centre(table, step.count);
        return 0;
    }
    for (uint32_t i = 0; i < step.count && step.stage == WRITE_STORE; i++)
        store_keys(&slice->write, step.first + i);
    bool has_work = step.stage == WRITE_STORE ? slice->write.vectors != NULL : table->has_drifted;
    return has_work ? (uint32_t)divide_up(step.count, item_rows(table)) : 0;
}

void cpu_write_item(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    const struct cpu_write *slice = context;
    const struct backend_table *table = slice->write.table;
    float values[TABLE_DIM_MAX];
    uint32_t first = slice->step.first + item * item_rows(table);
    uint32_t end = (uint32_t)least(first + item_rows(table), slice->step.first + slice->step.count);
    for (uint32_t i = first; i < end; i++) {
        if (slice->step.stage == WRITE_STORE && slice->write.ids[i] >= 0)
            store_vector(&slice->write, i, values);
        if (slice->step.stage == WRITE_ROUND_AGAIN &&
            table_holds_row(&table->layout, table_place_of(&table->layout, table->pieces, i)))
            round_slot(table, i, values);
    }
}
