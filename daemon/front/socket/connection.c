#include "daemon/front/socket/connection.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/shm/tenant.h"
#include "daemon/front/socket/writer.h"

enum {
    SEND_BUFFER_BYTES = 1 << 20, /* the kernel cuts this to net.core.wmem_max */
    GUEST_MS = 500,              /* for a guest to begin a request */
    LINGER_MS = 1000,            /* for a client to finish a write and read the error that closes it */
    STALL_CHECKS = 8,            /* in each limits.stall_ms */
    /* Asks for nothing, yet libuv still reports a hang-up, which is a full close. A half-close is not one. */
    WATCH_HANG_UP = UV_PRIORITIZED,
};

void connection_drop_holder(struct connection *connection) {
    if (--connection->holders > 0)
        return;
    struct roster *roster = connection->roster;
    reader_release(&connection->reader);
    free(connection);
    roster_note_freed(roster);
}

static void on_handle_closed(uv_handle_t *handle) {
    connection_drop_holder(handle->data);
}

static void on_tenant_closed(void *connection) {
    connection_drop_holder(connection);
}

static bool is_socket_away(const struct connection *connection) {
    return reader_is_away(&connection->reader) || connection->reply_hauling;
}

void connection_note_frame(struct connection *connection) {
    stall_note_frame(&connection->stall);
    connection->last_frame_ms = uv_now(connection->service->loop);
}

void connection_regain_socket(struct connection *connection) {
    if (connection->closed && !is_socket_away(connection))
        close(connection->fd);
}

static void close_now(struct connection *connection) {
    connection->closed = true;
    reader_close(connection);
    atomic_store(&connection->flow.cancelled, true);
    uv_close((uv_handle_t *)&connection->poll, on_handle_closed);
    uv_close((uv_handle_t *)&connection->timer, on_handle_closed);
    if (is_socket_away(connection))
        shutdown(connection->fd, SHUT_RDWR);
    else
        close(connection->fd);
    roster_remove(connection);

    while (connection->queue.first != NULL)
        exchange_dequeue(connection->queue.first);
    if (connection->tenant != NULL) {
        connection->holders++;
        tenant_close(connection->tenant, on_tenant_closed, connection);
        connection->tenant = NULL;
    }
}

static bool wants_input(const struct connection *connection) {
    const struct reader *reader = &connection->reader;
    return !reader->at_end && reader->parsing == NULL && !reader_is_away(reader) &&
           (reader->finished || reader_may_advance(connection));
}

static void on_ready(uv_poll_t *poll, int status, int events);
static void on_deadline(uv_timer_t *timer);

/* Each change costs two system calls, and a client that waits for its replies causes none. */
static void watch_socket(struct connection *connection) {
    int events = (wants_input(connection) ? UV_READABLE : 0) | (connection->write_blocked ? UV_WRITABLE : 0);
    if (events == 0)
        events = WATCH_HANG_UP;
    if (events != connection->events)
        uv_poll_start(&connection->poll, events, on_ready);
    connection->events = events;
}

static void set_deadline(struct connection *connection, enum deadline deadline) {
    if (deadline == connection->deadline)
        return;
    connection->deadline = deadline;
    uint64_t check_ms = connection->service->options->limits.stall_ms / STALL_CHECKS + 1;
    if (deadline == DEADLINE_NONE)
        uv_timer_stop(&connection->timer);
    else if (deadline == DEADLINE_STALL)
        uv_timer_start(&connection->timer, on_deadline, check_ms, check_ms);
    else
        uv_timer_start(&connection->timer, on_deadline, deadline == DEADLINE_GUEST ? GUEST_MS : LINGER_MS, 0);
}

/* Returns for how long the client has been stalling. */
static uint64_t watch_clock(struct connection *connection) {
    bool waiting = connection->write_blocked ||
                   (reader_may_advance(connection) && reader_is_mid_frame(&connection->reader));
    if (waiting)
        set_deadline(connection, DEADLINE_STALL);
    else
        set_deadline(connection,
                     connection->guest && connection->queue.count == 0 ? DEADLINE_GUEST : DEADLINE_NONE);
    return stall_update(&connection->stall, waiting, uv_now(connection->service->loop));
}

/* Closing a socket under a client that is still writing would show it EPIPE instead of the error. */
static void linger(struct connection *connection) {
    if (connection->deadline != DEADLINE_LINGER)
        shutdown(connection->fd, SHUT_WR);
    set_deadline(connection, DEADLINE_LINGER);
}

static bool flush(struct connection *connection) {
    enum writer_outcome outcome = connection->write_blocked ? WRITER_BLOCKED : writer_flush(connection);
    connection->write_blocked = outcome == WRITER_BLOCKED;
    return outcome != WRITER_BROKEN;
}

static void advance(struct connection *connection) {
    reader_advance(connection);
    bool was_held = !reader_may_advance(connection);
    bool sound = flush(connection);
    bool over = connection->reader.finished && connection->queue.count == 0;
    if (!sound || (over && connection->reader.at_end)) {
        close_now(connection);
        return;
    }
    if (was_held && reader_may_advance(connection))
        connection_schedule(connection);
    if (over)
        linger(connection);
    else
        watch_clock(connection);
    watch_socket(connection);
}

static void on_turn(struct letter *turn) {
    struct connection *connection = CONTAINER_OF(turn, struct connection, turn);
    connection->scheduled = false;
    if (!connection->closed)
        advance(connection);
    connection_drop_holder(connection);
}

void connection_schedule(struct connection *connection) {
    if (connection->scheduled || connection->closed)
        return;
    connection->scheduled = true;
    connection->holders++;
    mailbox_post(connection->service->mailbox, &connection->turn);
}

/* Frames that were held back in the buffer come before any more are read. */
static bool receive(struct connection *connection) {
    reader_advance(connection);
    return connection->reader.yielded || !wants_input(connection) || reader_receive(connection);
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

static void check_stall(struct connection *connection) {
    /* A socket shows as writable only when mostly empty, so a slow reader is noticed by trying. */
    connection->write_blocked = false;
    advance(connection);
    uint64_t stall_ms = connection->service->options->limits.stall_ms;
    if (connection->closed || reader_is_away(&connection->reader) || connection->deadline != DEADLINE_STALL ||
        watch_clock(connection) < stall_ms)
        return;
    log_line(LEVEL_WARNING, "closing a client that stalled in a %s for limits.stall_ms (%" PRIu64 ")",
             connection->write_blocked ? "reply" : "frame", stall_ms);
    if (connection->write_blocked) {
        close_now(connection);
        return;
    }
    struct error error;
    error_set(&error, STATUS_TIMEOUT,
              "the frame made no progress for limits.stall_ms (%" PRIu64 "); send each frame without pausing",
              stall_ms);
    reader_abort(connection, &error);
    advance(connection);
}

static void on_deadline(uv_timer_t *timer) {
    struct connection *connection = timer->data;
    struct error error;
    if (connection->deadline == DEADLINE_STALL) {
        check_stall(connection);
    } else if (connection->deadline == DEADLINE_LINGER) {
        close_now(connection);
    } else {
        if (!roster_allows(connection, OP_NONE, &error))
            reader_abort(connection, &error);
        advance(connection);
    }
}

struct connection *connection_open(struct roster *roster, int fd, bool guest) {
    struct service *service = roster->service;
    struct connection *connection = calloc(1, sizeof *connection);
    if (connection == NULL || uv_poll_init(service->loop, &connection->poll, fd) != 0) {
        free(connection);
        return NULL;
    }
    uv_timer_init(service->loop, &connection->timer);
    connection->poll.data = connection->timer.data = connection;
    connection->holders = 2;
    connection->service = service;
    connection->roster = roster;
    connection->guest = guest;
    connection->fd = fd;
    connection->reader.buffer.budget = &service->budget;
    connection->reader.header_first = service->pool != NULL && pool_is_busy(service->pool);
    connection->turn.deliver = on_turn;
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
    watch_clock(connection);
    watch_socket(connection);
    return connection;
}

void connection_fail(struct connection *connection, const struct error *error) {
    for (struct exchange *exchange = connection->queue.first; exchange != NULL; exchange = exchange->next) {
        if (exchange->awaits_device)
            exchange_fail(exchange, error);
    }
}

void connection_stop(struct connection *connection) {
    if (receive(connection)) {
        reader_advance(connection);
        writer_flush(connection);
    }
    close_now(connection);
}
