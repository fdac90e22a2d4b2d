#include "daemon/front/socket/connection.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/shm/shm_object.h"
#include "daemon/front/socket/reader.h"
#include "daemon/front/socket/writer.h"

enum {
    SEND_BUFFER_BYTES = 1 << 20, /* the kernel cuts this to net.core.wmem_max */
    OVER_LIMIT_MS = 500,         /* for a connection beyond the limit to begin a request */
    LINGER_MS = 1000,            /* for a client to finish a write and read the error that closes it */
    CHECK_MS = 100,
    /* Asks for nothing, yet libuv still reports a hang-up, which is a full close. A half-close is not one. */
    WATCH_HANG_UP = UV_PRIORITIZED,
};

/* Only now is the descriptor closed, since a worker may have been using it. */
static void destroy(struct session *session) {
    struct connection *connection = CONTAINER_OF(session, struct connection, session);
    reader_release(connection);
    close(session->peer_fd);
    quota_release_user(session->user);
    connection->table->unfreed_count--;
    free(connection);
}

static void on_handle_closed(uv_handle_t *handle) {
    session_release(&((struct connection *)handle->data)->session);
}

static void close_now(struct connection *connection) {
    connection->closed = connection->finished = true;
    connection->incoming = NULL;
    atomic_store(&connection->session.flow.cancelled, true);
    uv_close((uv_handle_t *)&connection->poll, on_handle_closed);
    uv_close((uv_handle_t *)&connection->timer, on_handle_closed);
    shutdown(connection->session.peer_fd, SHUT_RDWR);
    connection_count(connection, -1);
    while (connection->first != NULL)
        writer_dequeue(connection);
    shm_end_all(&connection->session);
}

static bool wants_input(const struct connection *connection) {
    return !connection->at_end && !connection->worker_reads &&
           (connection->finished || reader_may_advance(connection));
}

static void on_ready(uv_poll_t *poll, int status, int events);
static void on_check(uv_timer_t *timer);

/* Each change costs two system calls, and a client that waits for its replies causes none. */
static void watch_socket(struct connection *connection) {
    int events = (wants_input(connection) ? UV_READABLE : 0) | (connection->write_blocked ? UV_WRITABLE : 0);
    if (events == 0)
        events = WATCH_HANG_UP;
    if (events != connection->events)
        uv_poll_start(&connection->poll, events, on_ready);
    connection->events = events;
}

/* For how long the client may now make no progress; 0 if the daemon is not waiting for it. */
static uint64_t stall_limit_ms(const struct connection *connection) {
    const struct service *service = connection->session.service;
    if (connection->lingering)
        return LINGER_MS;
    if (connection->write_blocked)
        return service->options->limits.stall_ms;
    if (reader_is_mid_frame(connection) && reader_may_advance(connection))
        return service_sender_stall_ms(service);
    return connection->over_limit && connection->first == NULL ? OVER_LIMIT_MS : 0;
}

static void watch_clock(struct connection *connection) {
    bool waiting = stall_limit_ms(connection) > 0, running = uv_is_active((uv_handle_t *)&connection->timer);
    if (!running || connection->progress_bytes >= PROGRESS_BYTES) {
        connection->progress_ms = uv_now(connection->timer.loop);
        connection->progress_bytes = 0;
    }
    if (waiting && !running) {
        uint64_t check_ms = least(connection->session.service->options->limits.stall_ms / 8 + 1, CHECK_MS);
        uv_timer_start(&connection->timer, on_check, check_ms, check_ms);
    } else if (!waiting && running) {
        uv_timer_stop(&connection->timer);
    }
}

static void advance(struct connection *connection) {
    reader_advance(connection);
    bool was_held = !reader_may_advance(connection);
    bool sound = connection->write_blocked || writer_flush(connection);
    bool over = connection->finished && connection->first == NULL;
    if (!sound || (over && connection->at_end)) {
        close_now(connection);
        return;
    }
    if (was_held && reader_may_advance(connection))
        connection_schedule(connection);
    /* Closing a socket under a client that is still writing would show it EPIPE instead of the error. */
    if (over && !connection->lingering)
        shutdown(connection->session.peer_fd, SHUT_WR);
    connection->lingering = over;
    watch_clock(connection);
    watch_socket(connection);
}

static void on_turn(struct loop_task *turn) {
    struct connection *connection = CONTAINER_OF(turn, struct connection, turn);
    connection->scheduled = false;
    if (!connection->closed)
        advance(connection);
    session_release(&connection->session);
}

/* Frames that were held back in the buffer come before any more are read. */
static bool receive(struct connection *connection) {
    reader_advance(connection);
    return connection->yielded || !wants_input(connection) || reader_receive(connection);
}

static void on_ready(uv_poll_t *poll, int status, int events) {
    struct connection *connection = poll->data;
    if (status < 0 || (events & WATCH_HANG_UP) != 0 ||
        ((events & UV_READABLE) != 0 && !receive(connection))) {
        close_now(connection);
        return;
    }
    if ((events & UV_WRITABLE) != 0)
        connection->write_blocked = false;
    advance(connection);
}

static void give_up(struct connection *connection) {
    const struct service *service = connection->session.service;
    bool stalled = connection->write_blocked || reader_is_mid_frame(connection);
    if (stalled && !connection->lingering && service->status <= HEALTH_READY)
        log_line(LEVEL_WARNING, "closing a client that stalled in a %s for limits.stall_ms (%" PRIu64 ")",
                 connection->write_blocked ? "reply" : "frame", service->options->limits.stall_ms);
    struct error error;
    if (connection->lingering || connection->write_blocked) {
        close_now(connection);
        return;
    }
    if (stalled)
        service_explain_stall(service, &error);
    if (stalled || !reader_bring_within_limit(connection, &error))
        reader_abort(connection, &error);
    advance(connection);
}

static void on_check(uv_timer_t *timer) {
    struct connection *connection = timer->data;
    /* A socket shows as writable only when mostly empty, so a slow reader is noticed by trying. */
    connection->write_blocked = false;
    advance(connection);
    uint64_t allowed_ms = connection->closed ? 0 : stall_limit_ms(connection);
    if (allowed_ms > 0 && uv_now(timer->loop) - connection->progress_ms >= allowed_ms)
        give_up(connection);
}

bool connection_open(struct connection_table *table, int fd, struct user *user) {
    struct service *service = table->service;
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection == NULL || uv_poll_init(service->loop, &connection->poll, fd) != 0) {
        free(connection);
        return false;
    }
    uv_timer_init(service->loop, &connection->timer);
    connection->poll.data = connection->timer.data = connection;
    connection->session = (struct session){
        .service = service, .user = user, .peer_fd = fd, .references = 2, .destroy = destroy};
    connection->buffer = (struct read_buffer){.admission = &service->admission, .user = user};
    connection->table = table;
    connection->turn.run = on_turn;
    connection->over_limit = !connection_user_has_room(user);
    connection_count(connection, 1);
    table->unfreed_count++;
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
    watch_clock(connection);
    watch_socket(connection);
    return true;
}

void connection_stop(struct connection *connection, const struct error *error) {
    if (receive(connection)) {
        reader_advance(connection);
        bool is_parsing = connection->worker_reads && connection->line.open;
        if (!connection->finished && !is_parsing &&
            (reader_is_mid_frame(connection) || connection->over_limit))
            reader_abort(connection, error);
        (void)writer_flush(connection);
    }
    close_now(connection);
}
