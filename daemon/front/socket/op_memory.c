/* alloc, free and ring: passed on to the connection's tenant, whose descriptors go out with the reply. */
#include <unistd.h>

#include "daemon/front/shm/tenant.h"
#include "daemon/front/socket/connection.h"
#include "daemon/front/socket/ops.h"
#include "proto/ring.h"

struct memory_task {
    struct tenant_call call;
    struct exchange *exchange;
    struct frame frame;
};

/* Closes descriptors that never reached a reply. */
static void release(struct exchange *exchange) {
    struct memory_task *task = exchange->task;
    while (task->call.fd_count > 0)
        close(task->call.fds[--task->call.fd_count]);
}

static void on_done(struct tenant_call *call) {
    struct memory_task *task = CONTAINER_OF(call, struct memory_task, call);
    struct exchange *exchange = task->exchange;
    if (!exchange_return(exchange))
        return;
    if (call->error.status != STATUS_OK) {
        exchange_refuse(exchange, &call->error);
        return;
    }
    struct text *text = exchange_succeed(exchange);
    if (task->frame.op == OP_ALLOC)
        text_count_field(text, "region", call->region);
    if (task->frame.op == OP_RING) {
        text_count_field(text, "layout", RING_LAYOUT);
        text_count_field(text, "entries", task->frame.entries);
    }
    if (task->frame.op != OP_FREE)
        text_count_field(text, "size", call->size);
    exchange_attach_fds(exchange, call->fds, call->fd_count);
    call->fd_count = 0;
    exchange_answer(exchange);
}

static bool start(struct memory_task *task) {
    struct connection *connection = task->exchange->connection;
    struct service *service = connection->service;
    const struct frame *frame = &task->frame;
    struct error *error = &task->call.error;
    bool may_free = frame->op == OP_FREE && connection->tenant != NULL && service->status == HEALTH_DRAINING;
    struct tenant *tenant =
        may_free || service_admits(service, error) ? ops_tenant(task->exchange, error) : NULL;
    if (tenant == NULL)
        return false;
    if (frame->op == OP_FREE)
        return tenant_free(tenant, frame->region, &task->call);
    if (frame->op == OP_RING)
        return tenant_ring(tenant, frame->entries, &task->call);
    return tenant_alloc(tenant, frame->size, frame->device_memory, &task->call);
}

static void accept_call(struct exchange *exchange) {
    struct memory_task *task = exchange->task;
    if (start(task))
        exchange_leave_blocking(exchange);
    else
        exchange_refuse(exchange, &task->call.error);
}

void op_memory(struct exchange *exchange, const struct line *line) {
    struct memory_task *task = exchange_make_task(exchange, sizeof *task);
    if (task == NULL)
        return;
    *task = (struct memory_task){.call.done = on_done, .exchange = exchange, .frame = line->frame};
    if (!frame_has(&task->frame, FIELD_ENTRIES))
        task->frame.entries = RING_ENTRIES_DEFAULT;
    exchange->release = release;
    exchange->accept = accept_call;
}
