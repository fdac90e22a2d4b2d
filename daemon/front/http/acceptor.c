#include "daemon/front/http/acceptor.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "proto/arithmetic.h"

enum { TURN_NS_MAX = 2000000, PAUSE_MS = 2 };

static void on_readable(uv_poll_t *poll, int status, int events);

void acceptor_restock(struct acceptor *acceptor) {
    while (acceptor->spare_count < ACCEPTOR_SPARES) {
        int spare = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (spare < 0)
            return;
        acceptor->spares[acceptor->spare_count++] = spare;
    }
}

static void on_pause_over(uv_timer_t *timer) {
    struct acceptor *acceptor = CONTAINER_OF(timer, struct acceptor, pause);
    uv_poll_start(&acceptor->poll, UV_READABLE, on_readable);
}

/* Returns 0 or an errno. */
static int accept_one(struct acceptor *acceptor) {
    struct sockaddr_storage peer;
    socklen_t peer_bytes = sizeof peer;
    int fd = accept4(acceptor->fd, (struct sockaddr *)&peer, &peer_bytes, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno;
    acceptor->accepted(acceptor, fd, (struct sockaddr *)&peer, peer_bytes);
    return 0;
}

/* Newcomers get as long as everything else took since their last turn, so that neither starves the other. */
static void on_readable(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    struct acceptor *acceptor = CONTAINER_OF(poll, struct acceptor, poll);
    uint64_t now_ns = uv_hrtime(), end_ns = now_ns + least(now_ns - acceptor->last_turn_ns, TURN_NS_MAX);
    int failure = accept_one(acceptor);
    /* EMFILE comes whether or not a client waits, and only for this first try do we know that one does. */
    if ((failure == EMFILE || failure == ENFILE) && acceptor->spare_count > 0) {
        close(acceptor->spares[--acceptor->spare_count]);
        failure = accept_one(acceptor);
    }
    if (failure == EMFILE || failure == ENFILE || failure == ENOBUFS || failure == ENOMEM) {
        acceptor->starved(acceptor);
        uv_poll_stop(poll);
        uv_timer_start(&acceptor->pause, on_pause_over, PAUSE_MS, 0);
    }
    while (failure == 0 && uv_hrtime() < end_ns)
        failure = accept_one(acceptor);
    acceptor->last_turn_ns = uv_hrtime();
}

static void log_address(int fd) {
    struct sockaddr_storage address = {0};
    socklen_t bytes = sizeof address;
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
    if (getsockname(fd, (struct sockaddr *)&address, &bytes) != 0 ||
        getnameinfo((struct sockaddr *)&address, bytes, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return;
    bool v6 = address.ss_family == AF_INET6;
    log_line(LEVEL_INFO, "listening on http://%s%s%s:%s", v6 ? "[" : "", host, v6 ? "]" : "", port);
}

bool acceptor_open(struct acceptor *acceptor, uv_loop_t *loop, const struct endpoint *endpoint,
                   struct error *error) {
    const int on = 1;
    int fd = socket(endpoint->address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(fd, (const struct sockaddr *)&endpoint->address, endpoint->address_bytes) != 0 ||
        listen(fd, SOMAXCONN) != 0 || uv_poll_init(loop, &acceptor->poll, fd) != 0) {
        (void)error_set(error, STATUS_BAD_REQUEST, "%s; choose another address with --http or http.listen",
                        strerror(errno));
        if (fd >= 0)
            close(fd);
        return false;
    }
    acceptor->fd = fd;
    uv_timer_init(loop, &acceptor->pause);
    uv_poll_start(&acceptor->poll, UV_READABLE, on_readable);
    acceptor_restock(acceptor);
    log_address(fd);
    return true;
}

void acceptor_defer(struct acceptor *acceptor, bool deferring) {
    if (deferring != acceptor->deferring)
        (void)setsockopt(acceptor->fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){deferring}, sizeof(int));
    acceptor->deferring = deferring;
}

void acceptor_close(struct acceptor *acceptor) {
    uv_close((uv_handle_t *)&acceptor->poll, NULL);
    uv_close((uv_handle_t *)&acceptor->pause, NULL);
    close(acceptor->fd);
    acceptor->fd = -1;
    while (acceptor->spare_count > 0)
        close(acceptor->spares[--acceptor->spare_count]);
}
