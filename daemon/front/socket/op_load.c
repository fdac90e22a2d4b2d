/* reload, put and revert: for administrators, and carried out by the loader. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/shm/tenant.h"
#include "daemon/front/socket/connection.h"
#include "daemon/front/socket/ops.h"
#include "daemon/front/socket/peer.h"

struct load_task {
    struct load load;
    struct exchange *exchange;
    struct frame frame;
    struct tenant_hold hold;
    struct backend_buffer reserved; /* a put's payload, if the administrators' reserve holds it */
};

static struct service *service_of(const struct load_task *task) {
    return task->exchange->connection->service;
}

static void release(struct exchange *exchange) {
    struct load_task *task = exchange->task;
    tenant_release(&task->hold);
    tensor_release(&exchange->payload);
    free(task->reserved.host);
    budget_give(&service_of(task)->budget, BUDGET_RESERVE, task->reserved.bytes);
    task->reserved = (struct backend_buffer){0};
}

static void on_loaded(struct load *load) {
    struct exchange *exchange = CONTAINER_OF(load, struct load_task, load)->exchange;
    if (!exchange_return(exchange))
        return;
    if (load->error.status != STATUS_OK) {
        exchange_refuse(exchange, &load->error);
        return;
    }
    struct text *text = exchange_succeed(exchange);
    if (load->kind != LOAD_RELOAD) {
        text_version_field(text, load->version);
        if (load->label[0] != '\0')
            text_string_field(text, "label", load->label);
    } else {
        text_count_field(text, "loaded", load->loaded);
        text_count_field(text, "kept", load->kept);
        text_count_field(text, "removed", load->removed);
        if (load->needs_restart[0] != '\0')
            text_string_field(text, "needs_restart", load->needs_restart);
    }
    release(exchange);
    exchange_answer(exchange);
}

static bool find_rows(struct load_task *task, struct error *error) {
    struct row_store *rows = &task->load.put.rows;
    if (!frame_has(&task->frame, FIELD_IN)) {
        *rows = tensor_row_store(&task->exchange->payload);
        return true;
    }
    struct region_range in = ops_range(task->frame.in);
    struct tenant *tenant = ops_tenant(task->exchange, error);
    return tenant != NULL &&
           tenant_read(tenant, &in, frame_tensor_bytes(&task->frame), &rows->start, &task->hold, error);
}

static void accept_load(struct exchange *exchange) {
    struct load_task *task = exchange->task;
    struct error error;
    if (!service_admits(service_of(task), &error) ||
        (task->load.kind == LOAD_PUT && !find_rows(task, &error))) {
        exchange_refuse(exchange, &error);
        return;
    }
    exchange_leave_blocking(exchange);
    loader_load(service_of(task)->loader, &task->load);
}

/* The reserve comes first, so that no load on the daemon can keep out a put that fits there. */
static void make_room_for_payload(struct load_task *task) {
    struct service *service = service_of(task);
    struct tensor *payload = &task->exchange->payload;
    const struct frame *frame = &task->frame;
    struct error ignored;
    if (budget_take(&service->budget, BUDGET_RESERVE, frame->bytes, &ignored))
        task->reserved = (struct backend_buffer){.host = malloc(frame->bytes), .bytes = frame->bytes};
    if (task->reserved.host != NULL)
        tensor_borrow(payload, &task->reserved);
    else
        tensor_init(payload, service->pool, task->load.put.n, task->load.put.row_bytes);
}

static bool check_admin(const struct connection *connection, struct error *error) {
    const char *group = connection->service->options->admin_group;
    if (peer_is_admin(connection->fd, connection->roster->admin_group))
        return true;
    log_line(LEVEL_WARNING, "refused a reload, put or revert from a client that is no administrator");
    return error_set(
        error, STATUS_FORBIDDEN,
        "reload, put and revert are for root, the daemon's own user and members of admin_group (%s)",
        group[0] != '\0' ? group : "not set");
}

void op_load(struct exchange *exchange, const struct line *line) {
    struct load_task *task = exchange_make_task(exchange, sizeof *task);
    if (task == NULL)
        return;
    *task = (struct load_task){.load = {.done = on_loaded}, .exchange = exchange, .frame = line->frame};
    exchange->release = release;
    exchange->accept = accept_load;

    struct error error;
    if (!check_admin(exchange->connection, &error) || !service_admits(service_of(task), &error) ||
        !load_from_frame(&task->frame, service_catalog(service_of(task)), service_of(task)->options,
                         &task->load, &error))
        exchange_refuse(exchange, &error);
    else if (task->frame.bytes > 0)
        make_room_for_payload(task);
}
