/* This stands apart because the kernel's header for it clashes with one that libuv includes. Any thread. */
#ifndef DAEMON_FRONT_HTTP_TCP_BYTES_H
#define DAEMON_FRONT_HTTP_TCP_BYTES_H

#include <stdint.h>

/* The bytes that have reached either end of a TCP connection so far. */
uint64_t tcp_bytes_moved(int fd);

#endif
