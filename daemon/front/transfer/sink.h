/* Takes bytes off a socket and drops them, as cheaply as the kernel allows. It lives for one turn of one
 * worker, and starts as `{0}`. */
#ifndef DAEMON_FRONT_TRANSFER_SINK_H
#define DAEMON_FRONT_TRANSFER_SINK_H

#include <stdint.h>
#include <sys/types.h>

struct sink {
    enum { SINK_NEW, SINK_SPLICING, SINK_COPYING } state;
    int pipe_fds[2], null_fd; /* while splicing */
};

/* Returns what recv would, for up to `bytes` from a socket that does not block. */
ssize_t sink_drop(struct sink *sink, int fd, uint64_t bytes);
void sink_close(struct sink *sink);

#endif
