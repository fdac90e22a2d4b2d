/* The host's side of the resident kernel: when it starts and leaves, and the requests posted to it.
 * Opened and closed with the backend; otherwise for the engine thread, except resident_forget. */
#ifndef DAEMON_BACKEND_CUDA_RESIDENT_H
#define DAEMON_BACKEND_CUDA_RESIDENT_H

#include <pthread.h>

#include "daemon/backend/cuda/resident_layout.h"
#include "daemon/backend/cuda/weights.h"

struct resident {
    struct gpu *gpu;
    struct resident_grid grid; /* no blocks if it may not run */
    cudaStream_t stream;
    struct resident_mailbox *mailbox;
    uint64_t memory;
    /* The watchdog of a card with a display kills a kernel after a few seconds, and under MPS another process
     * may be waiting for these very SMs. There the kernel is started afresh several times a second. */
    bool stays_briefly;

    cudaKernel_t running;             /* NULL for none. Matrices without an epilogue share one. */
    struct resident_request request;  /* the last that was posted */
    struct resident_request arranged; /* the last that it could take, which saves arranging its like */
    uint32_t generation, sequence;
    uint32_t awaited;        /* pairs that owe an answer to it */
    bool must_leave;         /* once they have answered */
    uint64_t started_ns;     /* 0 until the turn after a start */
    uint64_t posted_ns;      /* 0 until the turn after a post */
    uint64_t served;         /* by the running kernel */
    uint16_t relayed_stages; /* of the last slice's rows */

    cudaKernel_t streak_kernel; /* which could have taken each of the last `streak` slices */
    uint32_t streak, streak_needed;
    bool has_backlog; /* so many rows wait that launches, which overlap, are faster */

    /* Of the last slice of a client, if the kernel took it. No request may be holding the matrix, so it is
     * followed only under the lock. */
    uint32_t last_rows;
    _Atomic(const struct backend_matrix *) last_matrix;
    pthread_mutex_t last_matrix_lock;
};

/* With NULL for the built-in `kernel`, it never runs. */
MUST_CHECK bool resident_open(struct resident *resident, struct gpu *gpu, const struct kernel *kernel,
                              struct error *error);
void resident_close(struct resident *resident);

/* Tells it what is waiting. Returns how many rows it would take next, if they are like the last ones; else 0.
 */
uint32_t resident_pass_rows(struct resident *resident, const struct backend_matrix *matrix,
                            uint64_t waiting_rows);

/* Every slice is offered. True if the kernel has taken it; false if it must be launched, and then the kernel
 * makes way. `alone` says that no other slice is in flight. */
bool resident_offer(struct resident *resident, const struct slice *slice, bool alone);

/* For a slice of a table, which it never takes. */
void resident_make_way(struct resident *resident);

/* Whether the slice that it took is complete. */
bool resident_answered(struct resident *resident);

/* For a slice that is overdue: cudaErrorNotReady while the kernel runs, and cudaSuccess if it has run out of
 * patience and left, in which case the slice must be launched after all. */
cudaError_t resident_check(struct resident *resident);

/* Every turn: keeps an idle kernel from giving up, and sends it away for the loader or after its stay. */
void resident_tend(struct resident *resident, uint64_t now_ns);

/* As in backend.h. */
void resident_rest(struct resident *resident);
void resident_warm_up(struct resident *resident);

/* With `loader_busy` set, before a matrix is destroyed: waits until the kernel has neither its weights nor
 * its code in use. */
void resident_forget(struct resident *resident, const struct backend_matrix *matrix);

#endif
