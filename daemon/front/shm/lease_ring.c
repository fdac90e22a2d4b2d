/* A tenant's rings. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/shm/lease.h"
#include "daemon/front/shm/shared_memory.h"

struct ring_lease {
    struct lease lease;
    uint32_t entries;
    void *memory;
    size_t memory_bytes;
    struct ring_queue *queue;
};

static struct ring_lease *ring_of(struct lease *lease) {
    return CONTAINER_OF(lease, struct ring_lease, lease);
}

static bool make_queue(struct ring_lease *ring, int *client_fd, struct error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0)
        return error_set(error, STATUS_OVERLOADED, "cannot make a ring's sockets: %s; try again shortly",
                         strerror(errno));
    ring->queue = ring_queue_create(ring->memory, ring->entries, ends[0], ring->lease.tenant);
    if (ring->queue == NULL) {
        close(ends[0]);
        close(ends[1]);
        return error_set(error, STATUS_OVERLOADED, "out of memory for a ring; try again shortly");
    }
    *client_fd = ends[1];
    return true;
}

static bool make(struct lease *lease, struct tenant_call *call) {
    struct ring_lease *ring = ring_of(lease);
    if (!shared_memory_create("matmuld-ring", ring->memory_bytes, false, &ring->memory, &call->fds[0],
                              &call->error))
        return false;
    if (!make_queue(ring, &call->fds[1], &call->error)) {
        shared_memory_destroy(ring->memory, ring->memory_bytes);
        close(call->fds[0]);
        return false;
    }
    call->fd_count = 2;
    return true;
}

static void unmake(struct lease *lease) {
    struct ring_lease *ring = ring_of(lease);
    close(ring->queue->wake_fd);
    free(ring->queue);
    shared_memory_destroy(ring->memory, ring->memory_bytes);
}

static bool serve(struct lease *lease, struct tenant_call *call) {
    call->size = ring_of(lease)->memory_bytes;
    return rings_add(lease->tenant->service->rings, ring_of(lease)->queue, &call->error);
}

static void recall(struct lease *lease) {
    rings_recall_queue(lease->tenant->service->rings, ring_of(lease)->queue, &lease->recall);
}

static const struct lease_kind ring_kind = {make, unmake, serve, recall, true};

bool tenant_ring(struct tenant *tenant, uint64_t entries, struct tenant_call *call) {
    call->fd_count = 0;
    if (!ring_entries_valid(entries))
        return error_set(&call->error, entries > RING_ENTRIES_MAX ? STATUS_TOO_LARGE : STATUS_BAD_REQUEST,
                         "entries must be a power of two from 1 to %d, got %" PRIu64, RING_ENTRIES_MAX,
                         entries);
    struct ring_lease *ring = calloc(1, sizeof *ring);
    if (ring == NULL)
        return lease_begin(NULL, call);
    ring->entries = (uint32_t)entries;
    ring->memory_bytes = shared_memory_round(ring_bytes(ring->entries));
    ring->lease = (struct lease){.kind = &ring_kind,
                                 .tenant = tenant,
                                 .charged_bytes = ring->memory_bytes + ring_queue_bytes(ring->entries)};
    return lease_begin(&ring->lease, call);
}
