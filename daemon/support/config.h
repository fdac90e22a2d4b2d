/* What the config file, the environment and the flags ask for together. Its maker frees it. Any thread. */
#ifndef DAEMON_SUPPORT_CONFIG_H
#define DAEMON_SUPPORT_CONFIG_H

#include "daemon/support/flags.h"
#include "daemon/support/matrix_entry.h"

enum { CONFIG_BYTES_MAX = 4 << 20, CONFIG_MATRICES_MAX = 4096 };

struct config {
    struct options options;
    struct matrix_entry *matrices;
    size_t matrix_count;
};

/* Reads the file that the flags name, if any, and applies the flags over it. Holds nothing after a failure.
 */
MUST_CHECK bool config_load(const struct flags *flags, struct config *config, struct error *error);

/* The file's part alone, from its bytes. `path` is for messages and for relative paths. */
MUST_CHECK bool config_parse(const char *path, const void *bytes, size_t size, struct config *config,
                             struct error *error);

void config_free(struct config *config);

/* NULL if there is none of that name. */
struct matrix_entry *config_find_matrix(const struct config *config, const char *name);
/* The same, with a message that lists the matrices there are. */
struct matrix_entry *config_require_matrix(const struct config *config, const char *name,
                                           struct error *error);

#endif
