/* The matrices and tables being served. A change publishes a whole new catalog at once; every thread
 * reads through a view of its own, which takes no lock until the catalog changes. */
#ifndef DAEMON_CORE_REGISTRY_H
#define DAEMON_CORE_REGISTRY_H

#include <stdatomic.h>

#include "daemon/backend/table.h"
#include "daemon/core/list.h"
#include "daemon/core/stats.h"

/* The rows that wait for one model. The batcher's own. */
struct model_queue {
    struct list_node turn;    /* among the models that have work */
    struct list small, large; /* subqueues with few rows, and with many */
    uint64_t rows;
    uint64_t due_ns;   /* until then, the rows may wait for more */
    struct pass *open; /* the pass that has slices still to submit */
    bool listed, favour_small;

    /* Of a table. */
    struct request *first_write, *last_write; /* waiting, linked by `next`; they go before every search */
    struct list repeats;                      /* passes that must run again */
    bool half_written;                        /* no search may begin until a further write has come */
};

/* A name that requests are sent to, with what lasts from one of its versions to the next. */
struct model {
    struct matrix_stats *stats;
    atomic_uint references; /* one for each version */
    struct model_queue queue;
};

/* One version of a model's weights, or a table, which has one version and no `n`. It starts zeroed, and never
 * changes once it is published. */
struct matrix {
    char name[MATRIX_NAME_MAX + 1];
    char label[MATRIX_LABEL_MAX + 1]; /* empty for none */
    uint64_t version;                 /* 16 hex digits in JSON */
    uint32_t n, k;
    enum dtype dtype;
    const char *narrowed_from; /* the file's type ("f32", "f64", …) if rounding was needed, else NULL */
    const char *epilogue;      /* its expression or file name, else NULL */
    const char *source;        /* of the weights: "config", "put" or "unsaved_put" */
    struct backend_matrix *storage;
    struct backend_table *table; /* a table has this instead of `storage` */
    struct model *model;         /* set by registry_publish; a table brings its own, from calloc */
    bool writable, normalize;

    atomic_uint references;
    /* Called when the last reference goes, on whichever thread dropped it; must not block. */
    void (*release)(struct matrix *);
};

void matrix_retain(struct matrix *matrix);
void matrix_release(struct matrix *matrix);

struct catalog {
    struct matrix **matrices; /* sorted by name */
    size_t count;
    struct matrix **tables; /* likewise */
    size_t table_count;
    struct matrix *fallback; /* serves a request that names none; may be NULL */
    struct stats *stats;
};

struct matrix *catalog_find(const struct catalog *catalog, const char *name);
struct matrix *catalog_find_table(const struct catalog *catalog, const char *name);

struct registry;

struct registry *registry_create(void);
void registry_destroy(struct registry *registry);
struct stats *registry_stats(const struct registry *registry);

/* Serves these matrices from now on, taking a reference to each. `default_name` may be NULL; a lone
 * matrix is then the fallback. */
MUST_CHECK bool registry_publish(struct registry *registry, struct matrix *const *matrices, size_t count,
                                 const char *default_name, struct error *error);

/* These leave the rest of the catalog as it is. Tables and matrices share one set of names, so adding a table
 * and registry_publish both fail for a name that the other kind has. */
MUST_CHECK bool registry_add_table(struct registry *registry, struct matrix *table, struct error *error);
MUST_CHECK bool registry_remove_table(struct registry *registry, const struct matrix *table,
                                      struct error *error);

/* Starts as `{.registry = registry}`. A view keeps its catalog's matrices alive, so after a publish each
 * view's thread must be woken to call registry_view_catalog. */
struct registry_view {
    struct registry *registry;
    struct catalog *catalog;
    uint64_t generation;
};

/* The current catalog, never NULL, valid until the next call on this view. */
const struct catalog *registry_view_catalog(struct registry_view *view);
void registry_view_close(struct registry_view *view);

#endif
