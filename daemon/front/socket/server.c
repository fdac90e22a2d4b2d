#include "daemon/front/socket/server.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/socket/reader.h"

enum { ACCEPTS_PER_TURN = 16, PAUSE_MS = 50, OVER_LIMIT_MAX = 16 };

static struct connection *connection_at(struct list_node *node) {
    return CONTAINER_OF(node, struct connection, in_table);
}

/* Of the connections beyond the limit, closes the oldest of the user who has most, preferring idle ones. */
static void make_room_over_limit(struct connection_table *table) {
    struct connection *chosen = connection_at(table->over_limit.first);
    for (struct list_node *node = table->over_limit.first; node != NULL; node = node->next) {
        struct connection *each = connection_at(node);
        size_t has = each->session.user->references, most = chosen->session.user->references;
        if (has > most || (has == most && each->first == NULL && chosen->first != NULL))
            chosen = each;
    }
    struct error error;
    if (!reader_bring_within_limit(chosen, &error))
        connection_stop(chosen, &error);
}

static void take_client(struct connection_table *table, int fd) {
    struct ucred peer;
    struct user *user = getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0
                            ? quota_user(&table->service->admission.quota, peer.uid)
                            : NULL;
    if (user != NULL && connection_open(table, fd, user)) {
        if (table->over_limit_count > OVER_LIMIT_MAX)
            make_room_over_limit(table);
        return;
    }
    if (user != NULL)
        quota_release_user(user);
    close(fd);
}

static void on_ready(uv_poll_t *poll, int status, int events);

static void start_accepting(uv_timer_t *pause) {
    uv_poll_start(&CONTAINER_OF(pause, struct server, pause)->poll, UV_READABLE, on_ready);
}

static void on_ready(uv_poll_t *poll, int status, int events) {
    (void)events;
    struct server *server = CONTAINER_OF(poll, struct server, poll);
    int cause = -status;
    for (int i = 0; i < ACCEPTS_PER_TURN && cause == 0; i++) {
        int fd = accept4(server->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0)
            take_client(&server->table, fd);
        else
            cause = errno;
    }
    if (cause == 0 || cause == EAGAIN || cause == EINTR || cause == ECONNABORTED)
        return;
    /* A client that cannot be accepted keeps the socket readable, so going on would spin. */
    log_line(LEVEL_WARNING, "cannot accept a connection: %s", strerror(cause));
    uv_poll_stop(poll);
    uv_timer_start(&server->pause, start_accepting, PAUSE_MS, 0);
}

static void close_socket(struct server *server) {
    if (!server->inherited)
        socket_file_remove(&server->file);
    close(server->fd);
}

bool server_start(struct server *server, struct service *service, int inherited_fd, struct error *error) {
    *server = (struct server){.table.service = service, .fd = inherited_fd, .inherited = inherited_fd >= 0};
    if (!server->inherited && !socket_file_listen(service->options, &server->file, &server->fd, error))
        return false;
    int failure = uv_poll_init(service->loop, &server->poll, server->fd); /* makes it non-blocking */
    if (failure != 0) {
        close_socket(server);
        return error_set(error, STATUS_BAD_REQUEST, "cannot watch the socket: %s", uv_strerror(failure));
    }
    copy_queue_init(&server->table.copies, service->loop, service->options->copy_threads);
    uv_timer_init(service->loop, &server->pause);
    start_accepting(&server->pause);
    return true;
}

void server_drain(struct server *server) {
    if (!server->inherited)
        return;
    uv_poll_stop(&server->poll);
    uv_timer_stop(&server->pause);
}

void server_stop(struct server *server, const struct error *error) {
    uv_close((uv_handle_t *)&server->poll, NULL);
    uv_close((uv_handle_t *)&server->pause, NULL);
    close_socket(server);
    while (server->table.over_limit.first != NULL)
        connection_stop(connection_at(server->table.over_limit.first), error);
    while (server->table.within_limit.first != NULL)
        connection_stop(connection_at(server->table.within_limit.first), error);
}
