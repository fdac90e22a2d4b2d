/* The daemon's tables, as main.c and the transports see them. SQLite holds the truth, and the device a copy.
 * Searches go through the core like products (see search.h); every other operation is a job. */
#ifndef DAEMON_TABLE_TABLES_H
#define DAEMON_TABLE_TABLES_H

#include "daemon/core/engine.h"
#include "daemon/store/state_dir.h"
#include "daemon/table/job.h"

/* All that this points to outlives the tables. */
struct tables_config {
    struct backend *backend;
    struct registry *registry;
    struct engine *engine;
    struct state_dir *state_dir;
    uint64_t probe_ms; /* between checked searches; 0 for none after the first */
};

MUST_CHECK bool tables_open(const struct tables_config *config, struct tables **tables, struct error *error);
/* Serves the tables that the state folder has. Of the job, only `done` need be set. */
void tables_load(struct tables *tables, struct table_job *job);

/* A stop goes in this order: tables_cancel, which ends a load, a backup or an import's commit early;
 * wait for every job; tables_stop; engine_stop; registry_destroy; tables_close. Each ignores NULL. */
void tables_cancel(struct tables *tables);
void tables_stop(struct tables *tables);
void tables_close(struct tables *tables);

/* The rest is for any thread, and never waits for the disk or the device. */

/* A table's writes run in the order submitted. After a job that creates or drops one, refresh registry views.
 */
void tables_submit(struct tables *tables, struct table_job *job);

struct tables_progress {
    char table[MATRIX_NAME_MAX + 1];
    uint64_t rows;
    uint64_t steps; /* grows for as long as loading gets anywhere */
};

/* False if no table is loading. */
bool tables_progress(struct tables *tables, struct tables_progress *progress);

/* A list that describes each table of the catalog; NULL if memory ran out. */
json_t *tables_describe(const struct catalog *catalog);
void tables_write_metrics(const struct catalog *catalog, FILE *out);

#endif
