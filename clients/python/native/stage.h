/* Copies memory in pieces, on a few short-lived threads if it is large, so that the first pieces can be used
 * while the rest are under way. One thread starts and finishes a stage, and needs no GIL. */
#ifndef CLIENTS_PYTHON_NATIVE_STAGE_H
#define CLIENTS_PYTHON_NATIVE_STAGE_H

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

enum { STAGE_PIECES_MAX = 16, STAGE_HELPERS_MAX = 3 };

/* The caller sets the first four, and zeroes the rest. */
struct stage {
    char *to;
    const char *from;
    size_t bytes, piece_bytes;

    atomic_uint next;
    atomic_bool copied[STAGE_PIECES_MAX];
    unsigned helper_count;
    pthread_t helpers[STAGE_HELPERS_MAX];
};

void stage_start(struct stage *stage);
/* Returns once that piece is in place, and copies meanwhile. */
void stage_await(struct stage *stage, unsigned piece);
/* Completes the copy and ends its threads. */
void stage_finish(struct stage *stage);

#endif
