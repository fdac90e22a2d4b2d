/* A table's rows on the device. Changes go to the engine in parts of bounded size, and searches see all the
 * parts up to a device_copy_publish or none. One thread at a time, which may block. */
#ifndef DAEMON_TABLE_DEVICE_COPY_H
#define DAEMON_TABLE_DEVICE_COPY_H

#include "daemon/core/engine.h"
#include "daemon/table/database.h"
#include "daemon/table/dictionary.h"
#include "daemon/table/slots.h"

/* What all tables share. */
struct table_device {
    struct backend *backend;
    struct engine *engine;
    pthread_mutex_t lock;      /* over the backend's blocking calls */
    atomic_uint dropped_count; /* of tables that are dropped, and whose memory is not yet free */
};

struct write_part;

struct device_copy {
    struct matrix matrix; /* as the core sees it */
    struct definition definition;
    struct dictionary dictionary;

    /* The rest is this module's own. */
    struct table_device *device;
    struct slots slots;
    uint32_t reserved_rows;
    uint32_t string_count;    /* of attributes that are strings */
    int64_t *strings;         /* the keys that each slot holds */
    uint32_t string_capacity; /* in slots */
    struct write_part *part;  /* being filled */
    struct id_list replaced;  /* the keys of the strings that it replaces */
    pthread_mutex_t lock;
    pthread_cond_t part_done;
    size_t queued_bytes; /* of the parts that the engine has */
};

/* `copy` starts zeroed, and needs device_copy_close even if this fails. Its matrix has one reference. */
MUST_CHECK bool device_copy_open(struct device_copy *copy, struct table_device *device, const char *name,
                                 const struct definition *definition, struct error *error);
/* Once no request uses it. */
void device_copy_close(struct device_copy *copy);

/* Makes room for this many rows in all. */
MUST_CHECK bool device_copy_reserve(struct device_copy *copy, uint64_t rows, struct error *error);

/* These fail only if memory runs out, and the copy is then fit only to be closed. `expected` is how many more
 * calls of the same kind may follow, this one included. */
MUST_CHECK bool device_copy_set(struct device_copy *copy, const struct stored_row *row, size_t expected,
                                struct error *error);
MUST_CHECK bool device_copy_remove(struct device_copy *copy, int64_t id, size_t expected,
                                   struct error *error);
MUST_CHECK bool device_copy_clear(struct device_copy *copy, struct error *error);

/* Every search that is submitted after this returns sees the changes. It need not wait for the device. */
void device_copy_publish(struct device_copy *copy);
/* Waits until the engine is done with all that was published. */
void device_copy_wait(struct device_copy *copy);

#endif
