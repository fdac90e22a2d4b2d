#include "daemon/front/exchange.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/front/peer.h"

enum {
    LOOP_REPLY_BYTES = 4096,     /* a longer reply is written off the loop thread */
    ENVELOPE_BYTES = 4096,       /* what a reply may take beyond `reply_bytes` */
    UNRESERVED_BYTES = 64 << 10, /* a reply that outgrows its memory by more must fit the budget */
};

static struct service *service_of(const struct exchange *exchange) {
    return exchange->session->service;
}

/* ---- Released ---- */

/* Everything but the reply. */
static void release_work(struct exchange *exchange) {
    if (exchange->task != NULL && exchange->operation->release != NULL)
        exchange->operation->release(exchange);
    free(exchange->task);
    exchange->task = NULL;
    tensor_release(&exchange->memory.body);
    for (size_t i = 0; i < COUNT_OF(exchange->memory.results) && !exchange->sends_results; i++)
        tensor_release(&exchange->memory.results[i]);
    reservation_settle(&exchange->memory, text_heap_bytes(&exchange->reply) + exchange->attachment.iov_len);
}

static void drop_reply(struct exchange *exchange) {
    exchange_close_fds(exchange);
    text_free(&exchange->reply);
    free(exchange->attachment.iov_base);
    exchange->attachment = (struct iovec){0};
    exchange->sends_results = false;
}

static void destroy(struct exchange *exchange) {
    struct session *session = exchange->session;
    drop_reply(exchange);
    release_work(exchange);
    exchange->transport->destroy(exchange);
    session_release(session);
}

static void enter(struct exchange *exchange, enum exchange_state state) {
    if (exchange->state == EXCHANGE_WAITING)
        reservation_cancel(&exchange->memory);
    if (exchange->state == EXCHANGE_RUNNING)
        list_remove(&service_of(exchange)->running, &exchange->in_running);
    if (state == EXCHANGE_RUNNING)
        list_append(&service_of(exchange)->running, &exchange->in_running);
    exchange->state = state;
}

void exchange_release(struct exchange *exchange) {
    enter(exchange, EXCHANGE_ANSWERED);
    exchange->released = true;
    if (exchange->delays_drain)
        service_of(exchange)->unanswered--;
    if (exchange->holds == 0)
        destroy(exchange);
}

void exchange_hold(struct exchange *exchange) {
    exchange->holds++;
}

bool exchange_unhold(struct exchange *exchange) {
    bool released = exchange->released;
    if (--exchange->holds == 0 && released)
        destroy(exchange);
    else if (exchange->holds == 0 && exchange->state == EXCHANGE_ANSWERED)
        release_work(exchange);
    return !released;
}

/* ---- Written ---- */

static void answer(struct exchange *exchange) {
    enter(exchange, EXCHANGE_ANSWERED);
    if (exchange->holds == 0)
        release_work(exchange);
    exchange->transport->changed(exchange);
}

static void count_error(struct exchange *exchange) {
    const struct frame *frame = &exchange->frame;
    struct gemm_call call = {.matrix = frame_has(frame, FIELD_MATRIX) ? frame->matrix : NULL};
    bool of_matrix = exchange->operation != NULL && exchange->operation->on_device;
    if (!exchange->counted)
        request_count_refusal(of_matrix ? &call : NULL, service_catalog(service_of(exchange)),
                              exchange->error.status);
    exchange->counted = true;
}

void exchange_fail(struct exchange *exchange, const struct error *error) {
    if (error != &exchange->error)
        error_set(&exchange->error, error->status, "%s", error->message);
    count_error(exchange);
    drop_reply(exchange);
    exchange->transport->write_reply(exchange);
    answer(exchange);
}

void exchange_fail_all(struct service *service, const struct error *error, bool running_too) {
    admission_refuse_waiting(&service->admission, error);
    while (running_too && service->running.first != NULL)
        exchange_fail(CONTAINER_OF(service->running.first, struct exchange, in_running), error);
}

static void write_reply(struct work_item *work) {
    struct exchange *exchange = CONTAINER_OF(work, struct exchange, work);
    if (exchange->reply_bytes > 0)
        text_resize(&exchange->reply, exchange->reply_bytes + ENVELOPE_BYTES);
    exchange->transport->write_reply(exchange);
    text_resize(&exchange->reply, exchange->reply.bytes);
}

static bool reply_fits(struct exchange *exchange) {
    struct admission *admission = &service_of(exchange)->admission;
    uint64_t bytes = exchange->reply.bytes + exchange->attachment.iov_len;
    return bytes <= exchange->memory.heap_bytes + UNRESERVED_BYTES ||
           pool_make_room(admission->pool, &admission->budget, bytes - exchange->memory.heap_bytes);
}

static void finish_reply(struct exchange *exchange) {
    if (!exchange->reply.incomplete && reply_fits(exchange)) {
        answer(exchange);
        return;
    }
    error_set(&exchange->error, STATUS_OVERLOADED, "there is no memory for the reply; try again shortly");
    exchange_fail(exchange, &exchange->error);
}

static void on_written(struct work_item *work) {
    struct exchange *exchange = CONTAINER_OF(work, struct exchange, work);
    if (exchange_unhold(exchange))
        finish_reply(exchange);
}

size_t exchange_reply_bytes(const struct exchange *exchange) {
    const struct tensor *results = exchange->memory.results;
    return exchange->reply.bytes + (exchange->sends_results ? results[0].bytes + results[1].bytes : 0) +
           exchange->attachment.iov_len;
}

struct iovec exchange_reply_span(const struct exchange *exchange, size_t offset) {
    if (offset < exchange->reply.bytes)
        return (struct iovec){exchange->reply.data + offset, exchange->reply.bytes - offset};
    offset -= exchange->reply.bytes;
    for (size_t i = 0; i < COUNT_OF(exchange->memory.results) && exchange->sends_results; i++) {
        if (offset < exchange->memory.results[i].bytes)
            return tensor_span(&exchange->memory.results[i], offset);
        offset -= exchange->memory.results[i].bytes;
    }
    return (struct iovec){(char *)exchange->attachment.iov_base + offset,
                          exchange->attachment.iov_len - offset};
}

void exchange_attach_fd(struct exchange *exchange, int fd) {
    exchange->fds[exchange->fd_count++] = fd;
    quota_add(exchange->session->user, RESOURCE_DESCRIPTORS, 1);
}

void exchange_close_fds(struct exchange *exchange) {
    while (exchange->fd_count > 0) {
        close(exchange->fds[--exchange->fd_count]);
        quota_add(exchange->session->user, RESOURCE_DESCRIPTORS, -1);
    }
}

/* ---- Computed ---- */

void exchange_complete(struct exchange *exchange, const struct error *error) {
    bool awaited = exchange->state == EXCHANGE_RUNNING;
    if (!exchange_unhold(exchange) || !awaited)
        return;
    if (error != NULL) {
        exchange_fail(exchange, error);
        return;
    }
    exchange->counted = false;
    if (exchange->reply_bytes <= LOOP_REPLY_BYTES) {
        write_reply(&exchange->work);
        finish_reply(exchange);
        return;
    }
    enter(exchange, EXCHANGE_WRITING);
    exchange_hold(exchange);
    work_start(&exchange->work, &service_of(exchange)->json_work, write_reply, on_written);
}

/* ---- Admitted ---- */

/* True if the memory is held now. If not, the exchange is waiting to go on to `next`, or has failed. */
static bool reserve(struct exchange *exchange, uint64_t heap_bytes, enum exchange_state next) {
    uint64_t wait_ms = exchange->must_not_wait ? 0 : service_of(exchange)->options->limits.wait_ms;
    if (exchange->frame.timeout_us != 0)
        wait_ms = least(wait_ms, divide_up(exchange->frame.timeout_us, 1000));
    if (service_of(exchange)->status > HEALTH_READY)
        wait_ms = 0;
    enum grant grant =
        reservation_acquire(&exchange->memory, heap_bytes, exchange->alone, wait_ms, &exchange->error);
    if (grant == GRANT_REFUSED) {
        exchange_fail(exchange, &exchange->error);
    } else if (grant == GRANT_LATER) {
        enter(exchange, EXCHANGE_WAITING);
        exchange->after_wait = next;
    }
    return grant == GRANT_GIVEN;
}

void exchange_reserve_text(struct exchange *exchange) {
    (void)reserve(exchange, exchange_header_limit(service_of(exchange)), EXCHANGE_HEADER);
}

/* If it may have to wait it keeps only what its text takes, or a few such requests would fill the memory. */
void exchange_reserve_parse(struct exchange *exchange, uint64_t text_bytes, uint64_t parsed_bytes) {
    if (text_bytes + parsed_bytes > exchange->memory.heap_bytes)
        reservation_settle(&exchange->memory, least(text_bytes, exchange->memory.heap_bytes));
    (void)reserve(exchange, text_bytes + parsed_bytes, EXCHANGE_HEADER);
}

static bool is_served(struct exchange *exchange) {
    return exchange->operation->any_status || service_check_ready(service_of(exchange), &exchange->error);
}

/* True if it has been prepared on the present catalog, and holds the memory for that. */
static bool prepare(struct exchange *exchange, enum exchange_state next) {
    struct service *service = service_of(exchange);
    (void)service_catalog(service);
    exchange->generation = service->view.generation;
    if (exchange->operation->prepare != NULL && !exchange->operation->prepare(exchange, &exchange->error)) {
        exchange_fail(exchange, &exchange->error);
        return false;
    }
    return reserve(exchange, exchange->decoded_bytes + exchange->work_bytes + exchange->reply_bytes, next);
}

static bool is_permitted(struct exchange *exchange) {
    const struct service *service = service_of(exchange);
    const char *group = service->options->admin_group;
    if (!exchange->operation->for_admins || peer_is_admin(exchange->session->peer_fd, service->admin_group))
        return true;
    log_line(LEVEL_WARNING, "refused a change from a client that is no administrator");
    return error_set(&exchange->error, STATUS_FORBIDDEN,
                     "this is for root, the daemon's own user and members of admin_group (%s)",
                     group[0] != '\0' ? group : "not set");
}

void exchange_begin(struct exchange *exchange) {
    if (exchange->memory.heap_bytes != exchange->decoded_bytes)
        reservation_settle(&exchange->memory, exchange->decoded_bytes);
    if (exchange->error.status != STATUS_OK || !is_permitted(exchange) || !is_served(exchange))
        exchange_fail(exchange, &exchange->error);
    else if (prepare(exchange, EXCHANGE_BODY))
        enter(exchange, EXCHANGE_BODY);
}

/* ---- Accepted ---- */

static void on_registered(struct loop_task *posted) {
    struct exchange *exchange = CONTAINER_OF(posted, struct exchange, posted);
    if (!exchange_unhold(exchange) || exchange->state != EXCHANGE_RUNNING)
        return;
    exchange->transport->changed(exchange);
    exchange_accept(exchange);
}

/* Whether the device can use its tensors: a new slab of the pool is registered while the body comes. */
static enum grant device_state(struct exchange *exchange) {
    const struct reservation *memory = &exchange->memory;
    enum grant state = tensor_state(&memory->body, &exchange->error);
    for (size_t i = 0; i < COUNT_OF(memory->results) && state == GRANT_GIVEN; i++)
        state = tensor_state(&memory->results[i], &exchange->error);
    if (state == GRANT_REFUSED && exchange->error.status == STATUS_DEVICE_FAILED)
        engine_fail(service_of(exchange)->engine, &exchange->error);
    return state;
}

void exchange_accept(struct exchange *exchange) {
    struct service *service = service_of(exchange);
    const struct operation *operation = exchange->operation;
    if (exchange->state != EXCHANGE_RUNNING && !is_served(exchange)) {
        exchange_fail(exchange, &exchange->error);
        return;
    }
    /* The version is the one that is served now, however long ago the header came. */
    (void)service_catalog(service);
    exchange->blocks = true;
    if (exchange->generation != service->view.generation && !prepare(exchange, EXCHANGE_RUNNING))
        return;
    enter(exchange, EXCHANGE_RUNNING);
    exchange_hold(exchange);
    enum grant state = operation->on_device ? device_state(exchange) : GRANT_GIVEN;
    exchange->blocks = operation->barrier || state == GRANT_LATER;
    if (state == GRANT_LATER) {
        exchange->posted.run = on_registered;
        pool_wait(service->admission.pool, &exchange->posted);
    } else if (state == GRANT_REFUSED ||
               (operation->run != NULL && !operation->run(exchange, &exchange->error))) {
        exchange_complete(exchange, &exchange->error);
    } else if (operation->run == NULL) {
        exchange_complete(exchange, NULL);
    }
}

/* ---- Header ---- */

static void on_decided(struct reservation *memory, const struct error *error) {
    struct exchange *exchange = CONTAINER_OF(memory, struct exchange, memory);
    bool body_is_whole = exchange->after_wait == EXCHANGE_RUNNING;
    exchange->state = body_is_whole ? EXCHANGE_BODY : exchange->after_wait;
    if (error != NULL)
        exchange_fail(exchange, error);
    else if (body_is_whole)
        exchange_accept(exchange);
    else
        exchange->transport->changed(exchange);
}

void exchange_init(struct exchange *exchange, struct session *session, const struct transport *transport) {
    struct service *service = session->service;
    memset(exchange, 0, offsetof(struct exchange, reply));
    exchange->session = session;
    exchange->transport = transport;
    exchange->memory.admission = &service->admission;
    exchange->memory.user = session->user;
    exchange->memory.decided = on_decided;
    text_init(&exchange->reply);
    exchange->frame.given = 0;
    exchange->frame.id.kind = ID_NONE;
    exchange->frame.timeout_us = 0;
    exchange->error.status = STATUS_OK;
    session->references++;
    exchange->delays_drain = service->status <= HEALTH_READY;
    if (exchange->delays_drain)
        service->unanswered++;
}

/* Parsed JSON takes many times its text, so a longer one could not be parsed anyway. */
uint64_t exchange_header_limit(const struct service *service) {
    return least(service->options->limits.line_bytes, admission_most_bytes(&service->admission) / 4);
}

bool exchange_decode(struct exchange *exchange, const struct operation *operation, const json_t *header) {
    exchange->operation = operation;
    if (exchange->task == NULL && operation->task_bytes > 0) {
        exchange->task = calloc(1, operation->task_bytes);
        if (exchange->task == NULL)
            return budget_host_exhausted(&exchange->error);
    }
    return header == NULL || operation->decode == NULL ||
           operation->decode(exchange, header, &exchange->error);
}
