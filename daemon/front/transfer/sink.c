/* Splicing through a pipe to /dev/null passes references to the socket's pages, where recv copies them
 * (MSG_TRUNC spares the copy on TCP, but not on a Unix stream). Any trouble with it leaves recv. */
#include "daemon/front/transfer/sink.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/arithmetic.h"

enum { COPY_BYTES = 64 << 10, PIPE_BYTES = 1 << 20 };

static void start_splicing(struct sink *sink) {
    sink->state = SINK_COPYING;
    sink->null_fd = open("/dev/null", O_WRONLY | O_CLOEXEC);
    if (sink->null_fd < 0)
        return;
    if (pipe2(sink->pipe_fds, O_NONBLOCK | O_CLOEXEC) != 0) {
        close(sink->null_fd);
        return;
    }
    (void)fcntl(sink->pipe_fds[1], F_SETPIPE_SZ, PIPE_BYTES); /* a smaller one only takes more calls */
    sink->state = SINK_SPLICING;
}

void sink_close(struct sink *sink) {
    if (sink->state == SINK_SPLICING) {
        close(sink->pipe_fds[0]);
        close(sink->pipe_fds[1]);
        close(sink->null_fd);
    }
    sink->state = SINK_COPYING;
}

static ssize_t copy(struct sink *sink, int fd, uint64_t bytes) {
    char dropped[COPY_BYTES];
    ssize_t got = recv(fd, dropped, least(sizeof dropped, bytes), 0);
    if (got == COPY_BYTES && sink->state == SINK_NEW) /* a trickle is not worth a pipe */
        start_splicing(sink);
    return got;
}

ssize_t sink_drop(struct sink *sink, int fd, uint64_t bytes) {
    if (sink->state != SINK_SPLICING)
        return copy(sink, fd, bytes);
    ssize_t got = splice(fd, NULL, sink->pipe_fds[1], NULL, least(PIPE_BYTES, bytes), SPLICE_F_NONBLOCK);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return got;
    /* What reached the pipe has left the socket, and closing the pipe drops it too. */
    if (got <= 0 ||
        splice(sink->pipe_fds[0], NULL, sink->null_fd, NULL, (size_t)got, SPLICE_F_NONBLOCK) != got)
        sink_close(sink);
    return got > 0 ? got : copy(sink, fd, bytes);
}
