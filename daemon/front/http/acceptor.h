/* The TCP listener. It keeps spare descriptors, so that health can be asked when the process has no others.
 * Its holder owns it. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_ACCEPTOR_H
#define DAEMON_FRONT_HTTP_ACCEPTOR_H

#include <uv.h>

#include "daemon/front/http/endpoint.h"

enum { ACCEPTOR_SPARES = 8 };

struct acceptor {
    /* Takes over `fd`. */
    void (*accepted)(struct acceptor *, int fd, const struct sockaddr *peer, socklen_t peer_bytes);
    /* A client waits and the spares are gone too: close a connection if one can go. */
    void (*starved)(struct acceptor *);

    int fd;
    bool deferring;
    uint64_t last_turn_ns; /* when it last stopped accepting */
    uv_poll_t poll;
    uv_timer_t pause;
    int spares[ACCEPTOR_SPARES];
    size_t spare_count;
};

/* The callbacks must be set. */
MUST_CHECK bool acceptor_open(struct acceptor *acceptor, uv_loop_t *loop, const struct endpoint *endpoint,
                              struct error *error);
/* Connections may have closed: takes their descriptors back as spares. */
void acceptor_restock(struct acceptor *acceptor);
/* While deferring, a connection is accepted only with its first bytes, or after a second without any. */
void acceptor_defer(struct acceptor *acceptor, bool deferring);
/* It stays in place until the loop's next turn. */
void acceptor_close(struct acceptor *acceptor);

#endif
