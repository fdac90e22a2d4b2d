/* One table operation other than a search, as any transport hands it over. docs/protocol.md has their fields.
 */
#ifndef DAEMON_TABLE_JOB_H
#define DAEMON_TABLE_JOB_H

#include "daemon/table/rows.h"
#include "daemon/table/worker.h"

enum table_op {
    TABLE_CREATE,
    TABLE_DROP,
    TABLE_LIST,
    TABLE_UPSERT,
    TABLE_DELETE,
    TABLE_GET,
    TABLE_IDS,
    TABLE_IMPORT,
    TABLE_BACKUP,
    TABLE_OPS
};

/* The transport owns it, and leaves it and its request alone from tables_submit until `done`. */
struct table_job {
    enum table_op op;
    const char *name; /* of the table; may be NULL only for TABLE_LIST */
    struct message_parts request;
    void (*done)(struct table_job *); /* called once, on any thread, perhaps before tables_submit returns */

    /* The outcome, which the transport frees with table_job_clear. */
    struct error error; /* STATUS_OK, or why nothing changed */
    json_t *reply;      /* an object, to be merged into the reply's */
    char *result;       /* the reply's payload, or NULL */
    size_t result_bytes;
    int fd; /* goes with the reply; -1 for none */

    /* The tables' own. */
    struct table_work work;
    struct tables *tables;
    struct table *table;
};

void table_job_clear(struct table_job *job);

/* Ends the job. Unless `ok`, its error must be set. Takes over `reply`; NULL with `ok` means no memory. */
void table_job_end(struct table_job *job, bool ok, json_t *reply);

#endif
