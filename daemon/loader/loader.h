/* The loader thread: all slow device work, and the way from a config entry or a put to a resident matrix.
 * The functions here are for the loop thread, and callbacks come on it. */
#ifndef DAEMON_LOADER_LOADER_H
#define DAEMON_LOADER_LOADER_H

#include "daemon/core/engine.h"

struct loader;

/* A short piece of blocking work, such as registering or freeing memory. Jobs run in order, between the steps
 * of a load, so none waits for a big file. The caller owns the job. */
struct loader_job {
    void (*run)(struct loader_job *);  /* loader thread */
    void (*done)(struct loader_job *); /* loop thread; may free the job */
    struct loader_job *next;           /* the loader's own */
};

void loader_submit(struct loader *loader, struct loader_job *job);

#endif
