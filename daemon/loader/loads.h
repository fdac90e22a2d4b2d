/* The three changes to what is served: the first load, a reload and a put. Each builds all that it needs
 * beside the serving matrices, then publishes once. Loader thread. */
#ifndef DAEMON_LOADER_LOADS_H
#define DAEMON_LOADER_LOADS_H

#include "daemon/loader/loaded.h"

struct loader {
    struct workshop workshop;
    struct loader_config config;
    char default_matrix[OPTION_TEXT_BYTES]; /* as last published */
    bool last_reload_failed;                /* loop thread */
};

/* Carries out the load and fills in its results. */
void loads_run(struct loader *loader, struct load *load);

#endif
