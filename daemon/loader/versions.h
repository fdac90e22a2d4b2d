/* Decides what a matrix's next version is made of: its configured weights, its saved put, a new put, or the
 * weights that serve already. Load threads. */
#ifndef DAEMON_LOADER_VERSIONS_H
#define DAEMON_LOADER_VERSIONS_H

#include "daemon/loader/loaded.h"

struct load_context {
    struct device *device;
    struct state_dir *state;
    struct progress *progress;
};

struct next_version {
    struct matrix *matrix; /* unpublished, with one reference; or NULL */
    bool ends_saved_put;   /* the configured weights have changed, so the caller removes the saved put */
};

/* Whether a reload can tell, without reading a file, that it has nothing to do for this matrix. */
bool version_is_current(const struct loaded *serving, const struct matrix_entry *entry);

/* Reads only the header of the entry's weights, to find a wrong path or tensor before a long load begins. */
MUST_CHECK bool version_check_header(const struct matrix_entry *entry, struct progress *progress,
                                     struct error *error);

/* `serving` may be NULL. */
MUST_CHECK bool version_from_entry(const struct load_context *context, const struct matrix_entry *entry,
                                   struct loaded *serving, struct next_version *next, struct error *error);
/* These two change the state folder, so the caller must have the matrix to itself. They may fail and still
 * give a matrix, which a restart would then serve and which the caller must publish. */
MUST_CHECK bool version_from_put(const struct load_context *context, struct loaded *serving,
                                 const struct load *load, struct matrix **matrix, struct error *error);
MUST_CHECK bool version_from_revert(const struct load_context *context, struct loaded *serving,
                                    struct matrix **matrix, struct error *error);

#endif
