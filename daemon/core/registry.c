#include "daemon/core/registry.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* A catalog, shared by the registry and by every view that has not yet moved on. */
struct edition {
    struct catalog catalog;
    atomic_uint references;
    struct matrix *matrices[];
};

struct registry {
    _Atomic uint64_t generation;
    pthread_mutex_t lock; /* guards `current` */
    struct edition *current;
    struct stats *stats;
};

void matrix_retain(struct matrix *matrix) {
    atomic_fetch_add_explicit(&matrix->references, 1, memory_order_relaxed);
}

void matrix_release(struct matrix *matrix) {
    if (atomic_fetch_sub_explicit(&matrix->references, 1, memory_order_acq_rel) == 1)
        matrix->release(matrix);
}

static int compare_name(const void *name, const void *entry) {
    return strcmp(name, (*(struct matrix *const *)entry)->name);
}

static int compare_entries(const void *left, const void *right) {
    return compare_name((*(struct matrix *const *)left)->name, right);
}

struct matrix *catalog_find(const struct catalog *catalog, const char *name) {
    struct matrix **entry =
        bsearch(name, catalog->matrices, catalog->count, sizeof(struct matrix *), compare_name);
    return entry != NULL ? *entry : NULL;
}

static void release_catalog(struct catalog *catalog) {
    if (catalog == NULL)
        return;
    struct edition *edition = CONTAINER_OF(catalog, struct edition, catalog);
    if (atomic_fetch_sub_explicit(&edition->references, 1, memory_order_acq_rel) != 1)
        return;
    for (size_t i = 0; i < catalog->count; i++)
        matrix_release(catalog->matrices[i]);
    free(edition);
}

/* The edition holds no references to its matrices yet. */
static struct edition *create_edition(struct stats *stats, struct matrix *const *matrices, size_t count) {
    struct edition *edition = malloc(sizeof *edition + count * sizeof(struct matrix *));
    if (edition == NULL)
        return NULL;
    for (size_t i = 0; i < count; i++)
        edition->matrices[i] = matrices[i];
    qsort(edition->matrices, count, sizeof(struct matrix *), compare_entries);
    edition->catalog = (struct catalog){.matrices = edition->matrices, .count = count, .stats = stats};
    atomic_init(&edition->references, 1);
    return edition;
}

struct registry *registry_create(void) {
    struct registry *registry = calloc(1, sizeof *registry);
    if (registry == NULL)
        return NULL;
    pthread_mutex_init(&registry->lock, NULL);
    atomic_init(&registry->generation, 1);
    registry->stats = stats_create();
    registry->current = create_edition(registry->stats, NULL, 0);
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

bool registry_publish(struct registry *registry, struct matrix *const *matrices, size_t count,
                      const char *default_name, struct error *error) {
    struct edition *edition = create_edition(registry->stats, matrices, count);
    if (edition == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for a list of %zu matrices", count);
    if (!choose_fallback(&edition->catalog, default_name, error)) {
        free(edition);
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        matrix_retain(matrices[i]);
        if (matrices[i]->stats == NULL)
            matrices[i]->stats = stats_entry(registry->stats, matrices[i]->name);
    }

    pthread_mutex_lock(&registry->lock);
    struct edition *previous = registry->current;
    registry->current = edition;
    atomic_fetch_add(&registry->generation, 1);
    pthread_mutex_unlock(&registry->lock);
    release_catalog(&previous->catalog);
    return true;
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
