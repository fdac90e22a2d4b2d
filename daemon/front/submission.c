#include "daemon/front/submission.h"

#include "proto/clock.h"

/* Engine thread. */
static void on_done(struct request *request) {
    struct submission *submission = CONTAINER_OF(request, struct submission, request);
    mailbox_post(submission->mailbox, &submission->letter);
}

void submission_accept(struct submission *submission, struct service *service, struct flow *flow) {
    struct request *request = &submission->request;
    request->flow = flow;
    request->accepted_ns = clock_now_ns();
    request->done = on_done;
    submission->mailbox = service->mailbox;
    mailbox_stay_awake(service->mailbox, request->accepted_ns);
}

bool submission_send(struct submission *submission, struct service *service,
                     struct submission_tensors tensors, struct error *error) {
    enum pool_state state = POOL_REGISTERED;
    for (size_t i = 0; i < COUNT_OF(tensors.each) && state == POOL_REGISTERED; i++)
        state = tensor_state(tensors.each[i], error);
    if (state == POOL_REGISTERED)
        engine_submit(service->engine, &submission->request);
    else if (state == POOL_REGISTERING)
        pool_wait(service->pool, &submission->waiter);
    else if (error->status == STATUS_DEVICE_FAILED)
        engine_fail(service->engine, error);
    return state != POOL_REFUSED;
}
