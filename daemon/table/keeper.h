/* Opens, creates, drops, backs up and frees tables, one at a time, on a thread of its own. Their files are
 * tables/NAME.sqlite in the state folder. tables.h is what the rest of the daemon sees of it. */
#ifndef DAEMON_TABLE_KEEPER_H
#define DAEMON_TABLE_KEEPER_H

#include "daemon/table/self_check.h"
#include "daemon/table/table.h"
#include "daemon/table/tables.h"

struct tables {
    struct tables_config config;
    struct table_device device;
    struct table_worker keeper, checker;
    atomic_bool cancelled;

    /* The keeper's own. */
    char folder[PATH_MAX];
    struct table *open[TABLES_MAX];
    size_t count;

    pthread_mutex_t progress_lock;
    struct tables_progress progress;

    struct self_check check; /* the checker's, once that runs */
};

/* `work` is a job's. */
void keeper_load(struct table_work *work);
void keeper_create(struct table_work *work);
void keeper_drop(struct table_work *work);
void keeper_back_up(struct table_work *work);

/* Ends a table's threads, once their queues are empty, and closes its file. */
void keeper_close_table(struct table *table);

/* NULL if memory ran out. Any thread. */
json_t *keeper_describe(const struct table *table);

#endif
