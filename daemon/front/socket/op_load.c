/* reload and put: for administrators, and carried out by the loader. */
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
    if (load->kind == LOAD_PUT) {
        text_version_field(text, load->version);
        if (load->put.label[0] != '\0')
            text_string_field(text, "label", load->put.label);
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

static bool copy_name(char *to, size_t max_bytes, const char *field, const char *from, struct error *error) {
    size_t bytes = strlen(from);
    if (bytes > max_bytes)
        return error_set(error, STATUS_BAD_REQUEST, "\"%s\" may have %zu bytes; shorten \"%s\"", field,
                         max_bytes, from);
    memcpy(to, from, bytes + 1);
    return true;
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
        tensor_init(payload, service->pool, frame->shape[0], frame->bytes / frame->shape[0]);
}

static bool describe_put(struct load_task *task, struct error *error) {
    const struct frame *frame = &task->frame;
    const struct matrix *fallback = service_catalog(service_of(task))->fallback;
    uint64_t limit = service_of(task)->options->limits.tensor_bytes;
    struct load_put *put = &task->load.put;
    *put = (struct load_put){.n = frame->shape[0], .k = frame->shape[1], .dtype = frame->dtype};
    if (!frame_check_source(frame, error))
        return false;
    if (frame_tensor_bytes(frame) > limit)
        return error_set(error, STATUS_TOO_LARGE,
                         "B is larger than limits.tensor_bytes, %" PRIu64
                         "; load it from a file, or raise the limit",
                         limit);
    if (!frame_has(frame, FIELD_MATRIX) && fallback == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "put needs \"matrix\", as there is no default");
    if (!copy_name(put->matrix, MATRIX_NAME_MAX, "matrix",
                   frame_has(frame, FIELD_MATRIX) ? frame->matrix : fallback->name, error) ||
        !copy_name(put->label, MATRIX_LABEL_MAX, "label", frame->label, error))
        return false;
    if (frame->bytes > 0)
        make_room_for_payload(task);
    return true;
}

static bool check_admin(const struct connection *connection, struct error *error) {
    const char *group = connection->service->options->admin_group;
    if (peer_is_admin(connection->fd, connection->roster->admin_group))
        return true;
    log_line(LEVEL_WARNING, "refused a reload or put from a client that is no administrator");
    return error_set(error, STATUS_FORBIDDEN,
                     "reload and put are for root, the daemon's own user and members of admin_group (%s)",
                     group[0] != '\0' ? group : "not set");
}

void op_load(struct exchange *exchange, const struct line *line) {
    struct load_task *task = exchange_make_task(exchange, sizeof *task);
    if (task == NULL)
        return;
    bool is_put = line->frame.op == OP_PUT;
    *task = (struct load_task){.load = {.kind = is_put ? LOAD_PUT : LOAD_RELOAD, .done = on_loaded},
                               .exchange = exchange,
                               .frame = line->frame};
    exchange->release = release;
    exchange->accept = accept_load;

    struct error error;
    if (!check_admin(exchange->connection, &error) || !service_admits(service_of(task), &error) ||
        (is_put && !describe_put(task, &error)))
        exchange_refuse(exchange, &error);
}
