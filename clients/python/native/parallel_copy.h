/* Copies memory in pieces, on a few short-lived threads if it is large, so that the first pieces can be used
 * while the rest are under way. One thread starts and finishes a copy, and needs no GIL. */
#ifndef CLIENTS_PYTHON_NATIVE_PARALLEL_COPY_H
#define CLIENTS_PYTHON_NATIVE_PARALLEL_COPY_H

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

enum { COPY_PIECES_MAX = 16, COPY_HELPERS_MAX = 3 };

/* The caller sets the first four, and zeroes the rest. */
struct parallel_copy {
    char *to;
    const char *from;
    size_t bytes, piece_bytes;

    atomic_uint next;
    atomic_bool copied[COPY_PIECES_MAX];
    unsigned helper_count;
    pthread_t helpers[COPY_HELPERS_MAX];
};

void parallel_copy_start(struct parallel_copy *copy);
/* Returns once that piece is in place, and copies meanwhile. */
void parallel_copy_await(struct parallel_copy *copy, unsigned piece);
/* Completes the copy and ends its threads. */
void parallel_copy_finish(struct parallel_copy *copy);

#endif
