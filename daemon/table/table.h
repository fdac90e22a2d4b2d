/* One open table: its file, its copy on the device, and a thread each for writes and for reads of the file.
 * The catalog and running searches hold references to `copy.matrix`, and the last of them frees the table. */
#ifndef DAEMON_TABLE_TABLE_H
#define DAEMON_TABLE_TABLE_H

#include "daemon/table/device_copy.h"
#include "daemon/table/job.h"

struct import;

/* Any thread may read these. */
struct table_figures {
    _Atomic uint64_t rows, disk_bytes;
    _Atomic uint64_t writes, commits; /* that succeeded */
    _Atomic uint64_t failed_writes;   /* for want of room, or by a fault of the disk */
};

struct table {
    struct device_copy copy;
    struct table_figures figures;
    struct table_worker writer, reader;
    struct database *writer_database, *reader_database;
    struct import *imports;       /* the writer's own */
    atomic_bool is_being_dropped; /* its last writes go into a file that is gone */

    const char *folder;
    const atomic_bool *cancelled; /* ends long work when the daemon stops */
    struct table_worker *keeper;  /* runs `freeing` */
    struct table_work freeing;
};

static inline struct table *table_of(const struct matrix *matrix) {
    return CONTAINER_OF(matrix, struct table, copy.matrix);
}

static inline bool table_goes_on(const struct table *table, struct error *error) {
    return !*table->cancelled || error_set(error, STATUS_UNAVAILABLE, "the daemon is stopping");
}

#endif
