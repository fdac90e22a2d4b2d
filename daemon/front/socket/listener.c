#include "daemon/front/socket/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { ACCEPTS_PER_TURN = 16, PAUSE_MS = 50 };

static void on_ready(uv_poll_t *poll, int status, int events);

static int accept_client(const struct listener *listener) {
    return accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

static void take_spare(struct listener *listener) {
    if (listener->spare_fd < 0)
        listener->spare_fd = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
}

static bool refuse_with_spare(struct listener *listener) {
    if (listener->spare_fd < 0)
        return false;
    close(listener->spare_fd);
    listener->spare_fd = -1;
    int fd = accept_client(listener);
    bool served = fd >= 0 || errno == EAGAIN;
    if (fd >= 0)
        roster_turn_away(listener->roster, fd);
    take_spare(listener);
    return served;
}

static void on_pause_over(uv_timer_t *pause) {
    struct listener *listener = pause->data;
    take_spare(listener);
    uv_poll_start(&listener->poll, UV_READABLE, on_ready);
}

/* A client that cannot be accepted keeps the socket readable, so going on would spin. */
static void pause_accepting(struct listener *listener, int cause) {
    log_line(LEVEL_WARNING, "cannot accept a connection: %s", strerror(cause));
    uv_poll_stop(&listener->poll);
    uv_timer_start(&listener->pause, on_pause_over, PAUSE_MS, 0);
}

static void on_ready(uv_poll_t *poll, int status, int events) {
    (void)events;
    struct listener *listener = poll->data;
    int cause = -status;
    for (int i = 0; i < ACCEPTS_PER_TURN && cause == 0; i++) {
        int fd = accept_client(listener);
        if (fd >= 0)
            roster_admit(listener->roster, fd);
        else
            cause = errno;
    }
    if (cause == 0 || cause == EAGAIN || cause == EINTR || cause == ECONNABORTED)
        return;
    if ((cause != EMFILE && cause != ENFILE) || !refuse_with_spare(listener))
        pause_accepting(listener, cause);
}

static void close_socket(struct listener *listener) {
    if (!listener->inherited)
        socket_file_remove(&listener->file);
    if (listener->spare_fd >= 0)
        close(listener->spare_fd);
    close(listener->fd);
}

bool listener_open(struct listener *listener, struct roster *roster, int inherited_fd, struct error *error) {
    const struct service *service = roster->service;
    *listener = (struct listener){
        .roster = roster, .fd = inherited_fd, .inherited = inherited_fd >= 0, .spare_fd = -1};
    if (!listener->inherited && !socket_file_listen(service->options, &listener->file, &listener->fd, error))
        return false;
    int failure = uv_poll_init(service->loop, &listener->poll, listener->fd); /* makes it non-blocking */
    if (failure != 0) {
        close_socket(listener);
        return error_set(error, STATUS_BAD_REQUEST, "cannot watch the socket: %s", uv_strerror(failure));
    }
    uv_timer_init(service->loop, &listener->pause);
    listener->poll.data = listener->pause.data = listener;
    listener->open_handles = 2;
    on_pause_over(&listener->pause);
    return true;
}

void listener_step_back(struct listener *listener) {
    if (!listener->inherited)
        return;
    uv_poll_stop(&listener->poll);
    uv_timer_stop(&listener->pause);
}

static void on_handle_closed(uv_handle_t *handle) {
    struct listener *listener = handle->data;
    if (--listener->open_handles == 0)
        listener->closed(listener);
}

void listener_close(struct listener *listener, void (*closed)(struct listener *)) {
    listener->closed = closed;
    uv_close((uv_handle_t *)&listener->poll, on_handle_closed);
    uv_close((uv_handle_t *)&listener->pause, on_handle_closed);
    close_socket(listener);
}
