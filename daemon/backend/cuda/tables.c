#include "daemon/backend/cuda/tables.h"

#include <stdlib.h>

struct table_scratch {
    struct table_kernels kernels;
    struct write_staging staging;
    struct gpu_search searches[SEARCH_PASSES];
};

static struct gpu_tables *tables_of(const struct backend *backend) {
    return (struct gpu_tables *)backend->tables;
}

/* These two bracket each operation that may block, and make the resident kernel leave. */
static struct gpu *take_device(const struct gpu_tables *tables) {
    struct gpu *gpu = tables->pipeline->gpu;
    gpu_enter(gpu);
    atomic_fetch_add(&gpu->loader_busy, 1);
    return gpu;
}

static bool return_device(struct gpu *gpu, bool outcome) {
    atomic_fetch_sub(&gpu->loader_busy, 1);
    return outcome;
}

static bool open_scratch(struct gpu_tables *tables, struct gpu *gpu, struct error *error) {
    struct table_scratch *scratch = tables->scratch = calloc(1, sizeof *scratch);
    if (scratch == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of host memory for the scratch of searches");
    bool opened = table_kernels_open(&scratch->kernels, gpu, error) &&
                  write_staging_open(&scratch->staging, gpu, error);
    for (size_t i = 0; i < SEARCH_PASSES && opened; i++)
        opened = gpu_search_open(&scratch->searches[i], gpu, error);
    if (!opened)
        gpu_tables_close(tables);
    return opened;
}

static bool create(struct backend *backend, const struct backend_table_spec *spec,
                   struct backend_table **table, struct error *error) {
    struct gpu_tables *tables = tables_of(backend);
    struct gpu *gpu = take_device(tables);
    return return_device(gpu, (tables->scratch != NULL || open_scratch(tables, gpu, error)) &&
                                  gpu_table_create(&tables->scratch->kernels, spec, table, error));
}

static bool reserve(struct backend *backend, struct backend_table *table, uint32_t slots,
                    struct error *error) {
    uint32_t pieces = divide_up(slots, 1U << table->device.layout.piece_shift);
    if (pieces <= table->piece_count)
        return true;
    struct gpu *gpu = take_device(tables_of(backend));
    return return_device(gpu, gpu_table_grow(&tables_of(backend)->scratch->kernels, table, pieces, error));
}

static void destroy(struct backend *backend, struct backend_table *table) {
    struct gpu *gpu = take_device(tables_of(backend));
    gpu_table_destroy(gpu, table);
    return_device(gpu, true);
}

static uint64_t bytes(const struct backend_table *table) {
    return table->bytes;
}

/* These two bracket the launches of a slice. */
static struct table_scratch *begin_slice(struct gpu_tables *tables, struct backend_table *table) {
    gpu_enter(tables->pipeline->gpu);
    resident_make_way(&tables->pipeline->resident);
    pthread_mutex_lock(&table->lock);
    return tables->scratch;
}

static bool end_slice(struct gpu_tables *tables, struct backend_table *table, bool is_last) {
    pthread_mutex_unlock(&table->lock);
    pipeline_follow(tables->pipeline, tables->scratch->kernels.stream, tables->scratch->kernels.failure);
    return is_last;
}

static bool write_submit(struct backend *backend, const struct table_write *write) {
    struct table_scratch *scratch = begin_slice(tables_of(backend), write->table);
    return end_slice(tables_of(backend), write->table,
                     gpu_table_write(&scratch->kernels, &scratch->staging, write));
}

static bool search_submit(struct backend *backend, struct search_pass *pass) {
    struct table_scratch *scratch = begin_slice(tables_of(backend), pass->table);
    return end_slice(tables_of(backend), pass->table,
                     gpu_search_submit(&scratch->searches[pass->slot], &scratch->kernels, pass));
}

static bool search_finish(struct backend *backend, struct search_pass *pass) {
    return gpu_search_finish(&tables_of(backend)->scratch->searches[pass->slot], pass);
}

void gpu_tables_open(struct gpu_tables *tables, struct backend *backend, struct pipeline *pipeline) {
    *tables = (struct gpu_tables){.ops = {.create = create,
                                          .reserve = reserve,
                                          .destroy = destroy,
                                          .bytes = bytes,
                                          .write_submit = write_submit,
                                          .search_rows = gpu_search_rows,
                                          .search_submit = search_submit,
                                          .search_finish = search_finish},
                                  .pipeline = pipeline};
    backend->tables = &tables->ops;
}

void gpu_tables_close(struct gpu_tables *tables) {
    struct table_scratch *scratch = tables->scratch;
    if (scratch == NULL)
        return;
    for (size_t i = 0; i < SEARCH_PASSES; i++)
        gpu_search_close(&scratch->searches[i], tables->pipeline->gpu);
    write_staging_close(&scratch->staging, tables->pipeline->gpu);
    table_kernels_close(&scratch->kernels);
    free(scratch);
    tables->scratch = NULL;
}
