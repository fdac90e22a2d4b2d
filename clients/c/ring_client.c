#include "clients/c/ring_client.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static mmd_status map(struct ring_client *ring, int memory_fd, uint32_t entries) {
    struct ring_header *header =
        mmap(NULL, ring_bytes(entries), PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);
    if (header == MAP_FAILED)
        return FAIL(MMD_NO_RESOURCES, "cannot map a ring: %s", strerror(errno));
    if (header->magic != RING_MAGIC || header->layout != RING_LAYOUT || header->entries != entries) {
        failure_describe("this library knows ring layout %d, and the daemon has %u; update the older of them",
                         RING_LAYOUT, header->layout);
        munmap(header, ring_bytes(entries));
        return MMD_PROTOCOL;
    }
    ring->view = ring_view_of(header, entries);
    /* Page faults now, instead of during some of the first requests. */
    memset(ring->view.entries, 0, entries * sizeof *ring->view.entries);
    memset(ring->view.completions, 0, entries * sizeof *ring->view.completions);
    return MMD_OK;
}

mmd_status ring_client_open(struct ring_client *ring, int memory_fd, int wake_fd, uint32_t entries) {
    mmd_status status = memory_fd < 0 || wake_fd < 0
                            ? FAIL(MMD_NO_RESOURCES, "cannot receive a ring: %s", strerror(EMFILE))
                            : map(ring, memory_fd, entries);
    if (memory_fd >= 0)
        close(memory_fd);
    if (status != MMD_OK && wake_fd >= 0)
        close(wake_fd);
    ring->wake_fd = wake_fd;
    return status;
}

void ring_client_close(struct ring_client *ring) {
    if (!ring_client_is_open(ring))
        return;
    munmap(ring->view.header, ring_bytes(ring->view.mask + 1));
    close(ring->wake_fd);
}

/* False if the target is what the daemon last heard. */
static bool update_target(struct ring_target *target, const mmd_request *request) {
    uint64_t flags = (request->matrix != NULL ? RING_HAS_MATRIX : 0) |
                     (request->label != NULL ? RING_HAS_LABEL : 0) |
                     (request->flags & MMD_MATCH_VERSION ? RING_HAS_VERSION : 0);
    if (flags == target->flags && request->version == target->version &&
        (request->matrix == NULL || strcmp(request->matrix, target->matrix) == 0) &&
        (request->label == NULL || strcmp(request->label, target->label) == 0))
        return false;
    *target = (struct ring_target){.flags = flags, .version = request->version};
    if (request->matrix != NULL)
        memcpy(target->matrix, request->matrix, strnlen(request->matrix, MATRIX_NAME_MAX));
    if (request->label != NULL)
        memcpy(target->label, request->label, strnlen(request->label, MATRIX_LABEL_MAX));
    return true;
}

void ring_client_submit(struct ring_client *ring, const struct ring_entry *entry, const mmd_request *request,
                        const char *search) {
    uint32_t index = ring->submitted & ring->view.mask;
    struct ring_entry whole = *entry;
    whole.sequence = ring->submitted++; /* not yet the number that the daemon looks for */
    whole.flags = 0;
    if (update_target(&ring->target, request)) {
        ring->view.targets[index] = ring->target;
        whole.flags = RING_NEW_TARGET;
    }
    if (search != NULL) {
        whole.flags |= RING_SEARCH;
        whole.out_dtype = DTYPE_NONE;
    }
    if (search != NULL && strcmp(search, "{}") != 0) {
        memcpy(ring->view.texts[index], search, strlen(search) + 1);
        whole.flags |= RING_FILTER;
    }
    /* One burst of stores: between them, the spinning daemon could take the cache line back. */
    ring->view.entries[index] = whole;
    ring_publish(&ring->view.entries[index].sequence, ring->submitted);
    ring_fence(); /* the entry, before the daemon's flag */
    ring_wake(&ring->view.header->daemon_asleep, ring->wake_fd);
}

mmd_status ring_client_collect(struct ring_client *ring, mmd_result *result) {
    uint32_t index = ring->collected++ & ring->view.mask;
    const struct ring_completion *completion = &ring->view.completions[index];
    const char *text = ring->view.texts[index];
    if (completion->status != STATUS_OK)
        return FAIL(failure_from_daemon(completion->status, completion->flags & RING_RETRY), "%.*s",
                    RING_TEXT_BYTES, text);
    if (completion->flags & RING_NEW_LABEL)
        *stpncpy(ring->label, text, MATRIX_LABEL_MAX) = '\0';
    result->dtype = completion->dtype;
    result->columns = completion->columns;
    result->version = completion->version;
    memcpy(result->label, ring->label, sizeof result->label);
    return MMD_OK;
}

bool ring_client_ask_wakeup(struct ring_client *ring) {
    atomic_store_explicit(&ring->view.header->client_asleep, 1, memory_order_relaxed);
    ring_fence(); /* the flag, before the last look */
    return !ring_client_has_completion(ring);
}
