/* A tenant's regions. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/front/shm/lease.h"
#include "daemon/front/shm/shared_memory.h"

enum { DEVICE_PAGE_BYTES = 2 << 20 };

struct region_lease {
    struct lease lease;
    struct region region;
};

static struct region *region_of(struct lease *lease) {
    return &CONTAINER_OF(lease, struct region_lease, lease)->region;
}

static struct lease *lease_of(struct region *region) {
    return &CONTAINER_OF(region, struct region_lease, region)->lease;
}

static struct region_table *table_of(const struct tenant *tenant) {
    return rings_regions(tenant->service->rings);
}

static bool make_host(struct lease *lease, struct tenant_call *call) {
    struct backend *backend = lease->tenant->service->backend;
    struct backend_buffer *buffer = &region_of(lease)->buffer;
    buffer->bytes = lease->charged_bytes;
    if (!shared_memory_create("matmuld-region", buffer->bytes, true, &buffer->host, &call->fds[0],
                              &call->error))
        return false;
    if (!backend->ops->host_register(backend, buffer, &call->error)) {
        shared_memory_destroy(buffer->host, buffer->bytes);
        close(call->fds[0]);
        return false;
    }
    call->fd_count = 1;
    return true;
}

static void unmake_host(struct lease *lease) {
    struct backend *backend = lease->tenant->service->backend;
    struct backend_buffer *buffer = &region_of(lease)->buffer;
    void *memory = buffer->host;
    backend->ops->host_unregister(backend, buffer);
    shared_memory_destroy(memory, lease->charged_bytes);
}

static bool make_device(struct lease *lease, struct tenant_call *call) {
    struct backend *backend = lease->tenant->service->backend;
    struct region *region = region_of(lease);
    if (!backend->ops->device_alloc(backend, region->size, &region->buffer, &call->fds[0], &call->error))
        return false;
    region->size = region->buffer.bytes;
    call->fd_count = 1;
    return true;
}

static void unmake_device(struct lease *lease) {
    struct backend *backend = lease->tenant->service->backend;
    backend->ops->device_free(backend, &region_of(lease)->buffer);
}

static bool serve(struct lease *lease, struct tenant_call *call) {
    struct region *region = region_of(lease);
    region_table_add(table_of(lease->tenant), region);
    call->region = region->id;
    call->size = region->size;
    return true;
}

static void recall(struct lease *lease) {
    rings_recall_region(lease->tenant->service->rings, region_of(lease), &lease->recall);
}

static const struct lease_kind host_kind = {make_host, unmake_host, serve, recall, false};
static const struct lease_kind device_kind = {make_device, unmake_device, serve, recall, false};

bool tenant_alloc(struct tenant *tenant, uint64_t size, bool device, struct tenant_call *call) {
    const struct backend_info *backend = &tenant->service->backend->info;
    call->fd_count = 0;
    if (size == 0)
        return error_set(&call->error, STATUS_BAD_REQUEST, "size must be at least 1 byte, got 0");
    if (device && !backend->device_memory)
        return error_set(&call->error, STATUS_BAD_REQUEST,
                         "the %s backend has no device memory to share; ask for host memory", backend->name);

    struct region_lease *made = calloc(1, sizeof *made);
    if (made == NULL)
        return lease_begin(NULL, call);
    /* A device hands out, and so is charged for, far bigger pages than the host. */
    uint64_t least_bytes = device && size < DEVICE_PAGE_BYTES ? DEVICE_PAGE_BYTES : size;
    made->lease = (struct lease){.kind = device ? &device_kind : &host_kind,
                                 .tenant = tenant,
                                 .charged_bytes = shared_memory_round(least_bytes)};
    made->region = (struct region){.owner = tenant, .size = size};
    return lease_begin(&made->lease, call);
}

bool tenant_free(struct tenant *tenant, uint64_t region, struct tenant_call *call) {
    call->fd_count = 0;
    struct region *found = region_find(table_of(tenant), tenant, "free", region, &call->error);
    if (found == NULL)
        return false;
    call->error.status = STATUS_OK;
    lease_end(lease_of(found), call);
    return true;
}

static struct region *take_hold(struct region *region) {
    if (region != NULL)
        lease_of(region)->holds++;
    return region;
}

bool tenant_place(struct tenant *tenant, const struct region_range *in, const struct region_range *out,
                  struct request *request, struct tenant_hold *hold, struct error *error) {
    struct region *regions[2];
    if (!region_place(table_of(tenant), tenant, in, out, request, regions, error))
        return false;
    *hold = (struct tenant_hold){.in = take_hold(regions[0]), .out = take_hold(regions[1])};
    return true;
}

bool tenant_read(struct tenant *tenant, const struct region_range *in, uint64_t bytes,
                 struct buffer_ref *start, struct tenant_hold *hold, struct error *error) {
    struct region *region = region_locate(table_of(tenant), tenant, "in", in, bytes, error);
    if (region == NULL)
        return false;
    if (region->buffer.host == NULL)
        return error_set(error, STATUS_BAD_REQUEST,
                         "in: weights must be in host memory, and region %" PRIu64 " is on the device",
                         region->id);
    *start = (struct buffer_ref){.buffer = &region->buffer, .offset = in->offset};
    *hold = (struct tenant_hold){.in = take_hold(region)};
    return true;
}

void tenant_release(struct tenant_hold *hold) {
    if (hold->in != NULL)
        lease_drop_hold(lease_of(hold->in));
    if (hold->out != NULL)
        lease_drop_hold(lease_of(hold->out));
    *hold = (struct tenant_hold){0};
}
