/* A request's way from the loop thread to the engine and back, for the transports whose tensors lie in the
 * pinned pool. Its holder owns it, and keeps it in place while it is away. Loop thread only. */
#ifndef DAEMON_FRONT_SUBMISSION_H
#define DAEMON_FRONT_SUBMISSION_H

#include "daemon/front/memory/tensor.h"
#include "daemon/front/service.h"

struct submission {
    struct request request;
    /* The holder sets `waiter.resume`, which sends again if anybody still waits, and `letter.deliver`, which
     * finds the outcome in the request. */
    struct pool_waiter waiter;
    struct letter letter;
    struct mailbox *mailbox; /* a copy, so that the engine thread need not read the service */
};

/* A, C and the indices. One that lies in a region, or is not asked for, has no chunks. */
struct submission_tensors {
    const struct tensor *each[3];
};

/* The validated request, with its rows in place, is accepted as of now. */
void submission_accept(struct submission *submission, struct service *service, struct flow *flow);

/* Hands it to the engine or, while a tensor is still being registered, to the pool. Exactly one of the two
 * callbacks follows, after this has returned. False if the device will never be able to use the tensors. */
MUST_CHECK bool submission_send(struct submission *submission, struct service *service,
                                struct submission_tensors tensors, struct error *error);

#endif
