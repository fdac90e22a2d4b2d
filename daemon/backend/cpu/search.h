/* The work of a search on the CPU. A slice is up to three jobs: the first slice prepares the queries, each
 * scans a part of the table, and the last writes the answers. Any thread may do an item of a job; the rest is
 * for the engine thread. */
#ifndef DAEMON_BACKEND_CPU_SEARCH_H
#define DAEMON_BACKEND_CPU_SEARCH_H

#include "daemon/backend/cpu/pool.h"
#include "daemon/backend/cpu/table_rows.h"

/* The state of one pass. */
struct cpu_search;

struct cpu_search_slice {
    struct cpu_search *search;
    uint32_t first_part, parts;
    bool is_last;
};

enum search_stage { SEARCH_PREPARE, SEARCH_SCAN, SEARCH_ANSWER, SEARCH_STAGES };

/* NULL if there is no memory. Pages are touched only as far as they are needed. */
struct cpu_search *cpu_search_create(const struct search_kernels *kernels, uint32_t threads);
void cpu_search_destroy(struct cpu_search *search);

uint32_t cpu_search_rows(const struct backend_table *table);
struct cpu_search_slice cpu_search_next(struct cpu_search *search, struct search_pass *pass);
/* Starts the stage's job, if this slice has one. */
void cpu_search_start(struct cpu_search_slice *slice, enum search_stage stage, struct cpu_pool *pool);
void cpu_search_finish(struct cpu_search *search, struct search_pass *pass);

#endif
