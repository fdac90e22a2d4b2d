/* Puts one version of a matrix on the device: streams its weights to the backend, names the version, plans it
 * and checks it. Load threads. The last reference, dropped on any thread, has it destroyed. */
#ifndef DAEMON_LOADER_LOADED_H
#define DAEMON_LOADER_LOADED_H

#include "daemon/loader/definition.h"
#include "daemon/loader/job_thread.h"
#include "daemon/loader/saved_put.h"

/* The backend as loads share it. It outlives every matrix. */
struct device {
    struct backend *backend;
    struct engine *engine;
    pthread_mutex_t mutex;     /* held for one call on a matrix, and never while a file is read or written */
    struct job_thread cleanup; /* destroys matrices and replaced files */
    struct driver_calls calls;
};

/* Where a version's weights came from. */
enum origin { ORIGIN_CONFIG, ORIGIN_PUT, ORIGIN_UNSAVED_PUT };

/* All that describes a version, but for its weights and vectors. */
struct version_info {
    struct definition *definition;
    enum origin origin;
    uint64_t weights_hash; /* of the configured weights that it holds or replaces, as in the definition */
    uint64_t vectors_hash; /* of the definition's hash and the vectors */
    char label[MATRIX_LABEL_MAX + 1];
    char configured_label[MATRIX_LABEL_MAX + 1]; /* the definition's may be older */
};

struct loaded {
    struct matrix matrix;
    struct version_info info; /* holds a reference to the definition */
    struct matrix *owner;     /* the version whose storage this one shares, or NULL */
    struct device *device;
    struct loader_job destruction;
};

static inline struct loaded *loaded_of(struct matrix *matrix) {
    return CONTAINER_OF(matrix, struct loaded, matrix);
}

struct load_inputs {
    struct source *source;
    const float *vectors;
    struct put_writer *writer; /* gets the source's rows as they are read; may be NULL */
};

/* Each gives an unpublished matrix with one reference. */
MUST_CHECK bool loaded_build(struct device *device, const struct version_info *info,
                             const struct load_inputs *inputs, struct progress *progress,
                             struct matrix **matrix, struct error *error);
/* The same weights on the device, described anew. */
MUST_CHECK bool loaded_share(struct loaded *serving, const struct version_info *info, struct matrix **matrix,
                             struct error *error);

#endif
