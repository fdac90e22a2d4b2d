#include "daemon/core/registry.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A catalog, shared by the registry and by every view that has not yet moved on. */
struct shared_catalog {
    struct catalog catalog;
    atomic_uint references;
    struct matrix *entries[]; /* the matrices, and then the tables */
};

struct registry {
    _Atomic uint64_t generation;
    pthread_mutex_t change_lock; /* held throughout a change */
    pthread_mutex_t lock;        /* guards `current` */
    struct shared_catalog *current;
    struct stats *stats;
};

static void release_model(struct model *model) {
    if (model != NULL && atomic_fetch_sub_explicit(&model->references, 1, memory_order_acq_rel) == 1)
        free(model);
}

void matrix_retain(struct matrix *matrix) {
    atomic_fetch_add_explicit(&matrix->references, 1, memory_order_relaxed);
}

void matrix_release(struct matrix *matrix) {
    if (atomic_fetch_sub_explicit(&matrix->references, 1, memory_order_acq_rel) != 1)
        return;
    release_model(matrix->model);
    matrix->model = NULL;
    matrix->release(matrix);
}

static int compare_name(const void *name, const void *entry) {
    return strcmp(name, (*(struct matrix *const *)entry)->name);
}

static int compare_entries(const void *left, const void *right) {
    return compare_name((*(struct matrix *const *)left)->name, right);
}

static struct matrix *find(struct matrix *const *entries, size_t count, const char *name) {
    struct matrix **entry = bsearch(name, entries, count, sizeof(struct matrix *), compare_name);
    return entry != NULL ? *entry : NULL;
}

struct matrix *catalog_find(const struct catalog *catalog, const char *name) {
    return find(catalog->matrices, catalog->count, name);
}

struct matrix *catalog_find_table(const struct catalog *catalog, const char *name) {
    return find(catalog->tables, catalog->table_count, name);
}

static void release_catalog(struct catalog *catalog) {
    if (catalog == NULL)
        return;
    struct shared_catalog *shared = CONTAINER_OF(catalog, struct shared_catalog, catalog);
    if (atomic_fetch_sub_explicit(&shared->references, 1, memory_order_acq_rel) != 1)
        return;
    for (size_t i = 0; i < catalog->count + catalog->table_count; i++)
        matrix_release(shared->entries[i]);
    free(shared);
}

/* A copy that holds no references yet, and has room for one more table. */
static struct shared_catalog *copy_catalog(const struct catalog *from) {
    struct shared_catalog *shared =
        malloc(sizeof *shared + (from->count + from->table_count + 1) * sizeof(struct matrix *));
    if (shared == NULL)
        return NULL;
    shared->catalog = *from;
    shared->catalog.matrices = shared->entries;
    shared->catalog.tables = shared->entries + from->count;
    for (size_t i = 0; i < from->count + from->table_count; i++)
        shared->entries[i] = i < from->count ? from->matrices[i] : from->tables[i - from->count];
    qsort(shared->entries, from->count, sizeof(struct matrix *), compare_entries);
    atomic_init(&shared->references, 1);
    return shared;
}

struct registry *registry_create(void) {
    struct registry *registry = calloc(1, sizeof *registry);
    if (registry == NULL)
        return NULL;
    pthread_mutex_init(&registry->change_lock, NULL);
    pthread_mutex_init(&registry->lock, NULL);
    atomic_init(&registry->generation, 1);
    registry->stats = stats_create();
    registry->current = copy_catalog(&(struct catalog){.stats = registry->stats});
    if (registry->stats != NULL && registry->current != NULL)
        return registry;
    registry_destroy(registry);
    return NULL;
}

void registry_destroy(struct registry *registry) {
    if (registry == NULL)
        return;
    if (registry->current != NULL)
        release_catalog(&registry->current->catalog);
    stats_destroy(registry->stats);
    pthread_mutex_destroy(&registry->change_lock);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}

struct stats *registry_stats(const struct registry *registry) {
    return registry->stats;
}

static bool choose_fallback(struct catalog *catalog, const char *default_name, struct error *error) {
    if (default_name == NULL) {
        catalog->fallback = catalog->count == 1 ? catalog->matrices[0] : NULL;
        return true;
    }
    catalog->fallback = catalog_find(catalog, default_name);
    return catalog->fallback != NULL ||
           error_set(error, STATUS_BAD_REQUEST, "default_matrix is \"%s\", but no matrix has that name",
                     default_name);
}

/* Gives a new version the model of the version that it replaces, or else a new one. */
static bool assign_model(struct registry *registry, struct matrix *matrix, struct error *error) {
    if (matrix->model != NULL)
        return true;
    const struct matrix *replaced = catalog_find(&registry->current->catalog, matrix->name);
    struct model *model = replaced != NULL ? replaced->model : calloc(1, sizeof *model);
    if (model == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the queue of \"%s\"", matrix->name);
    if (replaced == NULL)
        model->stats = stats_entry(registry->stats, matrix->name);
    atomic_fetch_add_explicit(&model->references, 1, memory_order_relaxed);
    matrix->model = model;
    return true;
}

static bool check_names(const struct catalog *catalog, struct error *error) {
    for (size_t i = 0; i < catalog->table_count; i++) {
        if (catalog_find(catalog, catalog->tables[i]->name) != NULL)
            return error_set(error, STATUS_BAD_REQUEST,
                             "a matrix and a table cannot both be named \"%s\"; choose another name",
                             catalog->tables[i]->name);
    }
    return true;
}

/* Takes the change lock and copies the current catalog, with other matrices unless `matrices` is NULL. */
static struct shared_catalog *begin_change(struct registry *registry, struct matrix *const *matrices,
                                           size_t count, struct error *error) {
    pthread_mutex_lock(&registry->change_lock);
    struct catalog next = registry->current->catalog;
    if (matrices != NULL) {
        next.matrices = (struct matrix **)matrices;
        next.count = count;
    }
    struct shared_catalog *shared = copy_catalog(&next);
    if (shared == NULL) {
        pthread_mutex_unlock(&registry->change_lock);
        error_set(error, STATUS_OVERLOADED, "no memory for a list of %zu matrices", next.count);
    }
    return shared;
}

static bool end_change(struct registry *registry, struct shared_catalog *shared, bool valid) {
    if (!valid) {
        pthread_mutex_unlock(&registry->change_lock);
        free(shared);
        return false;
    }
    for (size_t i = 0; i < shared->catalog.count + shared->catalog.table_count; i++)
        matrix_retain(shared->entries[i]);

    pthread_mutex_lock(&registry->lock);
    struct shared_catalog *previous = registry->current;
    registry->current = shared;
    atomic_fetch_add(&registry->generation, 1);
    pthread_mutex_unlock(&registry->lock);
    pthread_mutex_unlock(&registry->change_lock);
    release_catalog(&previous->catalog);
    return true;
}

bool registry_publish(struct registry *registry, struct matrix *const *matrices, size_t count,
                      const char *default_name, struct error *error) {
    static struct matrix *const none[1];
    struct shared_catalog *shared = begin_change(registry, count > 0 ? matrices : none, count, error);
    if (shared == NULL)
        return false;
    bool valid =
        check_names(&shared->catalog, error) && choose_fallback(&shared->catalog, default_name, error);
    for (size_t i = 0; valid && i < count; i++)
        valid = assign_model(registry, matrices[i], error);
    return end_change(registry, shared, valid);
}

bool registry_add_table(struct registry *registry, struct matrix *table, struct error *error) {
    struct shared_catalog *shared = begin_change(registry, NULL, 0, error);
    if (shared == NULL)
        return false;
    struct catalog *catalog = &shared->catalog;
    catalog->tables[catalog->table_count++] = table;
    qsort(catalog->tables, catalog->table_count, sizeof(struct matrix *), compare_entries);
    table->model->stats = stats_entry(registry->stats, table->name);
    return end_change(registry, shared, check_names(catalog, error));
}

bool registry_remove_table(struct registry *registry, const struct matrix *table, struct error *error) {
    struct shared_catalog *shared = begin_change(registry, NULL, 0, error);
    if (shared == NULL)
        return false;
    struct catalog *catalog = &shared->catalog;
    size_t kept = 0;
    for (size_t i = 0; i < catalog->table_count; i++) {
        if (catalog->tables[i] != table)
            catalog->tables[kept++] = catalog->tables[i];
    }
    catalog->table_count = kept;
    return end_change(registry, shared, true);
}

const struct catalog *registry_view_catalog(struct registry_view *view) {
    struct registry *registry = view->registry;
    if (view->generation == atomic_load(&registry->generation))
        return view->catalog;

    registry_view_close(view);
    pthread_mutex_lock(&registry->lock);
    atomic_fetch_add_explicit(&registry->current->references, 1, memory_order_relaxed);
    view->catalog = &registry->current->catalog;
    view->generation = atomic_load(&registry->generation);
    pthread_mutex_unlock(&registry->lock);
    return view->catalog;
}

void registry_view_close(struct registry_view *view) {
    release_catalog(view->catalog);
    view->catalog = NULL;
    view->generation = 0;
}
