/* This stands apart because the kernel's header for it clashes with one that libuv includes. Any thread. */
#ifndef DAEMON_FRONT_HTTP_TCP_BYTES_H
#define DAEMON_FRONT_HTTP_TCP_BYTES_H

#include <stdint.h>

/* What has reached each end of a TCP connection so far. */
struct tcp_bytes {
    uint64_t sent, received;
};

struct tcp_bytes tcp_bytes_of(int fd);

#endif
