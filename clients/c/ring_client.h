/* The client's side of a ring. It starts zeroed, and belongs to one client. */
#ifndef CLIENTS_C_RING_CLIENT_H
#define CLIENTS_C_RING_CLIENT_H

#include "clients/c/failure.h"
#include "proto/ring.h"

struct ring_client {
    struct ring_view view; /* its header is NULL until the ring is open */
    int wake_fd;
    uint32_t submitted, collected; /* the numbers of the latest entry and completion */
    struct ring_target target;     /* as the daemon last heard it */
    char label[MMD_LABEL_BYTES];   /* as we last heard it */
};

/* Maps the ring. It takes over both descriptors, which are -1 if they did not arrive. */
MUST_CHECK mmd_status ring_client_open(struct ring_client *ring, int memory_fd, int wake_fd,
                                       uint32_t entries);
/* Touches no shared byte. */
void ring_client_close(struct ring_client *ring);

static inline bool ring_client_is_open(const struct ring_client *ring) {
    return ring->view.header != NULL;
}

/* Submits `entry`, whose sequence and flags are set here, for the matrix that `request` asks for.
 * The caller keeps the outstanding entries within the ring's size. */
void ring_client_submit(struct ring_client *ring, const struct ring_entry *entry, const mmd_request *request,
                        const char *search);

static inline bool ring_client_has_completion(const struct ring_client *ring) {
    return ring_is_published(&ring->view.completions[ring->collected & ring->view.mask].sequence,
                             ring->collected + 1);
}

/* Takes the completion that has come. On success it sets the result's dtype, columns, version and label. */
mmd_status ring_client_collect(struct ring_client *ring, mmd_result *result);

/* Asks for a wakeup with the next completion. False if that has come already. */
bool ring_client_ask_wakeup(struct ring_client *ring);

#endif
