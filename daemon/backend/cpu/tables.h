/* The CPU backend's tables: table.h's operations, and the slices that they have submitted. */
#ifndef DAEMON_BACKEND_CPU_TABLES_H
#define DAEMON_BACKEND_CPU_TABLES_H

#include "daemon/backend/cpu/search.h"

struct cpu_table_slice {
    struct cpu_write write;
    struct cpu_search_slice search; /* unless its `search` is NULL */
};

struct cpu_tables {
    uint32_t threads;
    uint64_t limit_bytes;
    _Atomic uint64_t bytes;
    struct cpu_search *searches[SEARCH_PASSES];
    struct cpu_table_slice slices[BACKEND_IN_FLIGHT];
    uint32_t oldest, in_flight;
    enum search_stage next_stage; /* of the oldest slice */
};

extern const struct table_ops cpu_table_ops;

/* `tables` starts zeroed. Close it even if this fails. */
MUST_CHECK bool cpu_tables_open(struct cpu_tables *tables, const char *isa, uint32_t threads,
                                struct error *error);
void cpu_tables_close(struct cpu_tables *tables);

/* Starts the oldest slice's jobs for as long as each is finished at once. True if that completed it. */
bool cpu_tables_advance(struct cpu_tables *tables, struct cpu_pool *pool);

/* From cpu.c: the backend's tables, and a place for a table's slice among those of products. */
struct cpu_tables *cpu_tables_of(const struct backend *backend);
void cpu_queue_table_slice(struct backend *backend);

#endif
