/* The changes to what is served: the first load, a reload, a put and a revert. Each builds all that it needs
 * beside the serving matrices, then publishes once. Load threads. */
#ifndef DAEMON_LOADER_LOADS_H
#define DAEMON_LOADER_LOADS_H

#include "daemon/loader/load_queue.h"
#include "daemon/loader/loaded.h"

struct loader {
    struct loader_config config;
    struct device device;
    struct load_queue loads;
    struct job_thread jobs;
    struct finished_jobs finished;
    pthread_mutex_t publish_mutex;          /* from reading the catalog to publishing the next */
    char default_matrix[OPTION_TEXT_BYTES]; /* as last published; under that mutex */
    bool last_reload_failed;                /* loop thread */
};

/* Carries out the load and fills in its results. */
void loads_run(struct load *load, struct progress *progress);

#endif
