#include "daemon/backend/cpu/tables.h"

#include "daemon/support/memory_limit.h"

bool cpu_tables_open(struct cpu_tables *tables, const char *isa, uint32_t threads, struct error *error) {
    tables->threads = threads;
    /* A mapping succeeds far beyond what there is, and the kernel would end the daemon as its pages filled.
     */
    tables->limit_bytes = memory_limit_bytes() / 4 * 3;
    for (size_t i = 0; i < SEARCH_PASSES; i++) {
        tables->searches[i] = cpu_search_create(search_kernels_find(isa), threads);
        if (tables->searches[i] == NULL)
            return error_set(error, STATUS_OVERLOADED, "no memory for the scratch of searches");
    }
    return true;
}

void cpu_tables_close(struct cpu_tables *tables) {
    for (size_t i = 0; i < SEARCH_PASSES; i++)
        cpu_search_destroy(tables->searches[i]);
}

static bool create(struct backend *backend, const struct backend_table_spec *spec,
                   struct backend_table **table, struct error *error) {
    (void)backend;
    return cpu_table_create(spec, table, error);
}

static bool reserve(struct backend *backend, struct backend_table *table, uint32_t slots,
                    struct error *error) {
    struct cpu_tables *tables = cpu_tables_of(backend);
    uint64_t before = cpu_table_bytes(table);
    uint64_t used = least(backend->ops->memory_bytes(backend), tables->limit_bytes);
    bool reserved = cpu_table_reserve(table, slots, tables->limit_bytes - used, error);
    tables->bytes += cpu_table_bytes(table) - before;
    return reserved;
}

static void destroy(struct backend *backend, struct backend_table *table) {
    cpu_tables_of(backend)->bytes -= cpu_table_bytes(table);
    cpu_table_destroy(table);
}

static void queue(struct backend *backend, struct cpu_table_slice slice) {
    struct cpu_tables *tables = cpu_tables_of(backend);
    tables->slices[(tables->oldest + tables->in_flight++) % BACKEND_IN_FLIGHT] = slice;
    cpu_queue_table_slice(backend);
}

static bool write_submit(struct backend *backend, const struct table_write *write) {
    struct cpu_write slice = cpu_write_next(write, cpu_tables_of(backend)->threads);
    queue(backend, (struct cpu_table_slice){.write = slice});
    return slice.step.is_last;
}

static bool search_submit(struct backend *backend, struct search_pass *pass) {
    struct cpu_search_slice slice = cpu_search_next(cpu_tables_of(backend)->searches[pass->slot], pass);
    queue(backend, (struct cpu_table_slice){.search = slice});
    return slice.is_last;
}

static bool search_finish(struct backend *backend, struct search_pass *pass) {
    cpu_search_finish(cpu_tables_of(backend)->searches[pass->slot], pass);
    return true;
}

const struct table_ops cpu_table_ops = {
    .create = create,
    .reserve = reserve,
    .destroy = destroy,
    .bytes = cpu_table_bytes,
    .write_submit = write_submit,
    .search_rows = cpu_search_rows,
    .search_submit = search_submit,
    .search_finish = search_finish,
};

bool cpu_tables_advance(struct cpu_tables *tables, struct cpu_pool *pool) {
    struct cpu_table_slice *slice = &tables->slices[tables->oldest];
    for (; cpu_pool_finished(pool); tables->next_stage++) {
        if (tables->next_stage == SEARCH_STAGES) {
            tables->next_stage = SEARCH_PREPARE;
            tables->oldest = (tables->oldest + 1) % BACKEND_IN_FLIGHT;
            tables->in_flight--;
            return true;
        }
        if (slice->search.search != NULL) {
            cpu_search_start(&slice->search, tables->next_stage, pool);
        } else if (tables->next_stage == SEARCH_PREPARE) {
            uint32_t items = cpu_write_begin(&slice->write);
            if (items > 0)
                cpu_pool_start(pool, cpu_write_item, &slice->write, items);
        }
    }
    return false;
}
