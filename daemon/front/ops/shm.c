/* alloc, free and ring, whose descriptors go out with the reply. */
#include <inttypes.h>
#include <unistd.h>

#include "daemon/front/ops/ops.h"
#include "daemon/front/shm/shm_object.h"

static bool prepare_object(struct exchange *exchange, enum shm_kind kind, uint64_t size,
                           struct error *error) {
    struct shm_call *call = exchange->task;
    call->kind = kind;
    call->size = size;
    exchange->work_bytes = shm_charged_bytes(call);
    return shm_check_limits(exchange, error);
}

static bool prepare_alloc(struct exchange *exchange, struct error *error) {
    const struct frame *frame = &exchange->frame;
    const struct backend_info *backend = &exchange->session->service->backend->info;
    if (frame->size == 0)
        return error_set(error, STATUS_BAD_REQUEST, "size must be at least 1 byte, got 0");
    if (frame->device_memory && !backend->device_memory)
        return error_set(error, STATUS_BAD_REQUEST,
                         "the %s backend has no device memory to share; ask for host memory", backend->name);
    return prepare_object(exchange, frame->device_memory ? SHM_DEVICE_REGION : SHM_HOST_REGION, frame->size,
                          error);
}

static bool prepare_ring(struct exchange *exchange, struct error *error) {
    const struct frame *frame = &exchange->frame;
    uint64_t entries = frame_has(frame, FIELD_ENTRIES) ? frame->entries : RING_ENTRIES_DEFAULT;
    if (!ring_entries_valid(entries))
        return error_set(error, entries > RING_ENTRIES_MAX ? STATUS_TOO_LARGE : STATUS_BAD_REQUEST,
                         "entries must be a power of two from 1 to %d, got %" PRIu64, RING_ENTRIES_MAX,
                         entries);
    ((struct shm_call *)exchange->task)->entries = (uint32_t)entries;
    return prepare_object(exchange, SHM_RING, round_up(ring_bytes((uint32_t)entries), (size_t)getpagesize()),
                          error);
}

/* The memory that the request was admitted with becomes the object's. */
static bool run_create(struct exchange *exchange, struct error *error) {
    reservation_settle(&exchange->memory, 0);
    return shm_create(exchange, error);
}

/* A client that is finishing its work may still free regions during a drain. */
static bool run_free(struct exchange *exchange, struct error *error) {
    const struct service *service = exchange->session->service;
    return ((service->status == HEALTH_DRAINING && exchange->session->shm_count > 0) ||
            service_check_ready(service, error)) &&
           shm_free_region(exchange, error);
}

static void write_created(struct exchange *exchange) {
    struct shm_call *call = exchange->task;
    if (call->kind == SHM_RING) {
        text_count_field(&exchange->reply, "layout", RING_LAYOUT);
        text_count_field(&exchange->reply, "entries", call->entries);
    } else {
        text_count_field(&exchange->reply, "region", call->region);
    }
    text_count_field(&exchange->reply, "size", call->size);
    for (size_t i = 0; i < call->fd_count; i++)
        exchange_attach_fd(exchange, call->fds[i]);
    call->fd_count = 0;
}

/* Closes descriptors that never reached a reply. */
static void release(struct exchange *exchange) {
    for (struct shm_call *call = exchange->task; call->fd_count > 0;)
        close(call->fds[--call->fd_count]);
}

#define SHM_OPERATION .task_bytes = sizeof(struct shm_call), .release = release, .barrier = true

const struct operation op_alloc = {SHM_OPERATION, .prepare = prepare_alloc, .run = run_create,
                                   .write = write_created};
const struct operation op_ring = {SHM_OPERATION, .prepare = prepare_ring, .run = run_create,
                                  .write = write_created};
const struct operation op_free = {SHM_OPERATION, .run = run_free, .any_status = true};
