/* The host's side of the resident kernel: when it starts and leaves, and the posts to it.
 * Opened and closed with the backend; otherwise for the engine thread, except resident_await_exit. */
#ifndef DAEMON_BACKEND_CUDA_RESIDENT_H
#define DAEMON_BACKEND_CUDA_RESIDENT_H

#include "daemon/backend/cuda/weights.h"

struct resident {
    struct gpu *gpu;
    bool allowed;
    cudaStream_t stream;
    struct resident_mailbox *mailbox;
    uint64_t memory;

    uint64_t matrix_id; /* of the running kernel; 0 for none */
    uint32_t generation;
    uint64_t sequence;
    uint32_t lone_half; /* the flag of the next single row */
    uint32_t awaited;   /* collectors that owe an answer to the last post */
    bool must_leave;    /* once they have answered */
    uint64_t posted_ns; /* 0 until the turn after a post */
    uint32_t served;    /* by the running kernel */

    uint64_t streak_id; /* the matrix of the last `streak` slices, all of which it could have taken */
    uint32_t streak, streak_needed;
    bool has_backlog; /* so many rows wait that launches, which overlap, are faster */
};

MUST_CHECK bool resident_open(struct resident *resident, struct gpu *gpu, bool allowed, struct error *error);
void resident_close(struct resident *resident);

/* Tells it what is waiting. Returns how many rows it would take next, if they are like the last ones; else 0.
 */
uint32_t resident_expect(struct resident *resident, const struct backend_matrix *matrix,
                         uint64_t waiting_rows);

/* Every slice is offered. True if the kernel has taken it; false if it must be launched, and then the kernel
 * makes way. `alone` says that no other slice is in flight. */
bool resident_offer(struct resident *resident, const struct slice *slice, bool alone);

/* Whether the slice that it took is complete. */
bool resident_answered(struct resident *resident);

/* For a slice that is overdue: cudaErrorNotReady while the kernel runs, and cudaSuccess if it has run out of
 * patience and left, in which case the slice must be launched after all. */
cudaError_t resident_check(struct resident *resident);

/* Every turn: keeps an idle kernel from giving up, and sends it away if the loader needs the device. */
void resident_tend(struct resident *resident, uint64_t now_ns);
void resident_rest(struct resident *resident);

/* Loader thread, with `loader_busy` set. */
void resident_await_exit(const struct resident *resident);

#endif
