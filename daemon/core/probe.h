/* The daemon's own products: the checked one that health rests on, and the checks of a new matrix.
 * Making, growing and destroying use the backend's loader-thread operations; one thread uses each object. */
#ifndef DAEMON_CORE_PROBE_H
#define DAEMON_CORE_PROBE_H

#include "daemon/core/request.h"

/* A request with memory of its own. Starts zeroed. */
struct internal_request {
    struct request request;
    struct flow flow;
    struct backend_buffer buffer;
    void *a;        /* for the caller to fill */
    const float *c; /* poisoned until the request is done */
};

/* Sets up all of `internal->request` but `done`, for f32 results. Keeps its memory if that is big enough. */
MUST_CHECK bool internal_request_prepare(struct internal_request *internal, struct backend *backend,
                                         struct matrix *matrix, enum dtype a_dtype, uint32_t rows,
                                         struct error *error);
void internal_request_release(struct internal_request *internal, struct backend *backend);

/* A tiny hidden matrix of small integers, whose products are exact in any order of summation. */
struct probe {
    struct matrix matrix;
    struct internal_request internal;
    uint32_t round;
};

/* `probe` starts zeroed, and needs probe_close even if this fails. */
MUST_CHECK bool probe_open(struct probe *probe, struct backend *backend, struct error *error);
void probe_close(struct probe *probe, struct backend *backend);

/* The request for the next round, with inputs unlike the last one's. Calls nothing of the backend. */
struct request *probe_next(struct probe *probe);
/* Once that request has succeeded: false, with STATUS_DEVICE_FAILED, if any value is wrong. */
MUST_CHECK bool probe_verify(const struct probe *probe, struct error *error);

#endif
