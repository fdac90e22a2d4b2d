/* An instance of libmicrohttpd, run on the loop. It reads every request's headers, and carries the visit to
 * its end unless the body is long enough for a detour. The server owns it. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_LIBRARY_H
#define DAEMON_FRONT_HTTP_LIBRARY_H

#include "daemon/front/http/visit.h"

/* The server sets the first group. */
struct library {
    struct site *site;
    dispatch_fn *dispatch;
    size_t buffer_bytes; /* for each connection; below VISIT_BUFFER_BYTES it serves only one request */

    struct carrier carrier;
    struct MHD_Daemon *daemon;
    uv_poll_t poll;  /* its epoll descriptor */
    uv_idle_t again; /* while it has work that no event will announce */
    int copy_fd;
    uint64_t idle_since_ms; /* both for the connection that is being added */
    bool has_handles;
};

MUST_CHECK bool library_open(struct library *library, unsigned connections_max, struct error *error);
/* Takes over a socket that is between two requests, and serves what has come on it. It also takes over
 * `copy_fd`, which is a second descriptor of it for a detour, or -1. */
void library_add(struct library *library, int fd, int copy_fd, const struct sockaddr *peer,
                 socklen_t peer_bytes, uint64_t idle_since_ms);
/* Closes its connections, of which none may be paused. It stays in place while it `has_handles`. */
void library_close(struct library *library);

#endif
