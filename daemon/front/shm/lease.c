#include "daemon/front/shm/lease.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static void on_tenant_closed(struct letter *letter) {
    struct tenant *tenant = CONTAINER_OF(letter, struct tenant, last_letter);
    void (*closed)(void *) = tenant->closed;
    void *context = tenant->closed_context;
    free(tenant);
    closed(context);
}

static void close_if_empty(struct tenant *tenant) {
    if (!tenant->closing || tenant->lease_count != 0)
        return;
    tenant->last_letter.deliver = on_tenant_closed;
    mailbox_post(tenant->service->mailbox, &tenant->last_letter);
}

struct tenant *tenant_open(struct service *service) {
    struct tenant *tenant = calloc(1, sizeof *tenant);
    if (tenant != NULL)
        tenant->service = service;
    return tenant;
}

void tenant_close(struct tenant *tenant, void (*closed)(void *context), void *context) {
    tenant->closing = true;
    tenant->closed = closed;
    tenant->closed_context = context;
    while (tenant->serving.first != NULL)
        lease_end(CONTAINER_OF(tenant->serving.first, struct lease, in_tenant), NULL);
    close_if_empty(tenant);
}

static void on_unmade(struct loader_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    struct tenant *tenant = lease->tenant;
    struct tenant_call *call = lease->call;
    budget_give(&tenant->service->budget, BUDGET_REGIONS, lease->charged_bytes);
    rings_regions(tenant->service->rings)->leases--;
    tenant->lease_count--;
    tenant->ring_count -= lease->kind->is_ring;
    free(lease);
    close_if_empty(tenant);
    if (call != NULL)
        call->done(call);
}

static void unmake(struct loader_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    lease->kind->unmake(lease);
}

void lease_drop_hold(struct lease *lease) {
    if (--lease->holds != 0)
        return;
    lease->job = (struct loader_job){.run = unmake, .done = on_unmade};
    loader_submit(lease->tenant->service->loader, &lease->job);
}

static void on_returned(struct letter *letter) {
    lease_drop_hold(CONTAINER_OF(letter, struct lease, recall.returned));
}

void lease_end(struct lease *lease, struct tenant_call *call) {
    list_remove(&lease->tenant->serving, &lease->in_tenant);
    lease->call = call;
    lease->recall.returned.deliver = on_returned;
    lease->kind->recall(lease);
}

static void make(struct loader_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    lease->holds = lease->kind->make(lease, lease->call) ? 1 : 0;
}

static void on_made(struct loader_job *job) {
    struct lease *lease = CONTAINER_OF(job, struct lease, job);
    struct tenant *tenant = lease->tenant;
    struct tenant_call *call = lease->call;
    if (lease->holds == 0) {
        if (call->error.status == STATUS_DEVICE_FAILED)
            engine_fail(tenant->service->engine, &call->error);
        on_unmade(job);
        return;
    }
    if (tenant->closing)
        error_set(&call->error, STATUS_UNAVAILABLE, "the connection has ended");
    if (tenant->closing || !lease->kind->serve(lease, call)) {
        while (call->fd_count > 0)
            close(call->fds[--call->fd_count]);
        lease_drop_hold(lease);
        return;
    }
    list_append(&tenant->serving, &lease->in_tenant);
    lease->call = NULL;
    call->error.status = STATUS_OK;
    call->done(call);
}

static bool charge(const struct lease *lease, struct error *error) {
    const struct tenant *tenant = lease->tenant;
    struct service *service = tenant->service;
    if (tenant->lease_count >= service->options->limits.regions)
        return error_set(error, STATUS_TOO_LARGE,
                         "this connection has %zu regions and rings, and limits.regions is %" PRIu64
                         "; free some, or raise the limit",
                         tenant->lease_count, service->options->limits.regions);
    if (lease->kind->is_ring && tenant->ring_count >= TENANT_RINGS_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a connection may have %d rings; open another connection",
                         TENANT_RINGS_MAX);
    if (rings_regions(service->rings)->leases >= REGION_COUNT_MAX)
        return error_set(error, STATUS_OVERLOADED,
                         "the daemon holds %d regions and rings, which is all it can; try again shortly",
                         REGION_COUNT_MAX);
    if (budget_take(&service->budget, BUDGET_REGIONS, lease->charged_bytes, error))
        return true;
    pool_trim(service->pool);
    return budget_take(&service->budget, BUDGET_REGIONS, lease->charged_bytes, error);
}

bool lease_begin(struct lease *lease, struct tenant_call *call) {
    call->fd_count = 0;
    if (lease == NULL)
        return error_set(&call->error, STATUS_OVERLOADED, "the daemon is out of memory; try again shortly");
    if (!charge(lease, &call->error)) {
        free(lease);
        return false;
    }
    struct tenant *tenant = lease->tenant;
    rings_regions(tenant->service->rings)->leases++;
    tenant->lease_count++;
    tenant->ring_count += lease->kind->is_ring;
    lease->call = call;
    lease->job = (struct loader_job){.run = make, .done = on_made};
    loader_submit(tenant->service->loader, &lease->job);
    return true;
}
