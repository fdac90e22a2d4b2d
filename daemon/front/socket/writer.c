#include "daemon/front/socket/writer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "daemon/front/socket/connection.h"
#include "proto/arithmetic.h"

enum {
    PIECES_MAX = 128,
    TURN_BYTES = 512 << 10, /* then other connections have their turn */
};

struct batch {
    struct iovec pieces[PIECES_MAX];
    size_t count, bytes;
};

static bool is_ready(const struct exchange *exchange) {
    return exchange != NULL && exchange->answered && exchange != exchange->connection->reader.current;
}

static size_t reply_bytes(const struct exchange *exchange) {
    return exchange->line.bytes + exchange->result_bytes;
}

static struct iovec piece_at(const void *source, size_t offset) {
    const struct exchange *exchange = source;
    if (offset < exchange->line.bytes)
        return (struct iovec){.iov_base = exchange->line.data + offset,
                              .iov_len = exchange->line.bytes - offset};
    offset -= exchange->line.bytes;
    if (offset < exchange->results[0].bytes)
        return tensor_span(&exchange->results[0], offset);
    return tensor_span(&exchange->results[1], offset - exchange->results[0].bytes);
}

/* False if the batch is full. */
static bool add_reply(struct batch *batch, const struct exchange *exchange) {
    for (size_t offset = exchange->sent_bytes; offset < reply_bytes(exchange);) {
        if (batch->count == PIECES_MAX || batch->bytes >= TURN_BYTES)
            return false;
        struct iovec piece = piece_at(exchange, offset);
        batch->pieces[batch->count++] = piece;
        batch->bytes += piece.iov_len;
        offset += piece.iov_len;
    }
    return true;
}

/* Descriptors travel with a call's first byte, so a reply that has some starts a batch. */
static void gather(struct batch *batch, const struct exchange *exchange) {
    batch->count = batch->bytes = 0;
    while (add_reply(batch, exchange)) {
        exchange = exchange->next;
        if (!is_ready(exchange) || exchange->fd_count > 0 || exchange->line.incomplete)
            break;
    }
}

static ssize_t send_batch(int fd, struct batch *batch, const struct exchange *first) {
    struct msghdr message = {.msg_iov = batch->pieces, .msg_iovlen = batch->count};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof first->fds)];
    } control = {.space = {0}};
    if (first->fd_count > 0) {
        size_t bytes = first->fd_count * sizeof first->fds[0];
        control.header =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.space + CMSG_LEN(0), first->fds, bytes);
        message.msg_control = control.space;
        message.msg_controllen = CMSG_SPACE(bytes);
    }
    return sendmsg(fd, &message, MSG_NOSIGNAL);
}

static void count_sent(struct connection *connection, size_t bytes) {
    stall_note_bytes(&connection->stall, bytes);
    exchange_close_fds(connection->queue.first);
    while (bytes > 0) {
        struct exchange *exchange = connection->queue.first;
        size_t left = reply_bytes(exchange) - exchange->sent_bytes;
        if (bytes < left) {
            exchange->sent_bytes += bytes;
            return;
        }
        bytes -= left;
        connection_note_frame(connection);
        connection->reader.short_of_memory = false;
        exchange_dequeue(exchange);
    }
}

static void refuse_descriptors(struct exchange *exchange) {
    struct error error;
    error_set(
        &error, STATUS_OVERLOADED,
        "the kernel passes no more descriptors until clients read those already sent; try again shortly");
    exchange_refuse(exchange, &error);
}

static void on_hauled(struct haul *haul) {
    struct exchange *exchange = haul->context;
    struct connection *connection = exchange->connection;
    connection->reply_hauling = false;
    connection->reads_slowly = haul->moved_bytes < HAUL_BRISK_BYTES;
    connection_regain_socket(connection);
    exchange_take_back(exchange);
    if (!connection->closed)
        count_sent(connection, haul->moved_bytes);
    connection_schedule(connection);
    connection_drop_holder(connection);
}

static bool start_hauling(struct connection *connection) {
    struct exchange *exchange = connection->queue.first;
    if (connection->reads_slowly)
        return false;
    struct haul *haul = haul_out(&connection->service->hauls, connection, piece_at, exchange,
                                 exchange->sent_bytes, reply_bytes(exchange) - exchange->sent_bytes);
    if (haul == NULL)
        return false;
    connection->reply_hauling = true;
    connection->holders++;
    exchange_leave(exchange);
    haul_start(haul, connection->fd, on_hauled, exchange);
    return true;
}

enum writer_outcome writer_flush(struct connection *connection) {
    for (size_t turn_bytes = 0; !connection->reply_hauling && is_ready(connection->queue.first);) {
        struct exchange *first = connection->queue.first;
        if (first->line.incomplete)
            return WRITER_BROKEN;
        if (turn_bytes >= TURN_BYTES)
            return WRITER_BLOCKED;
        if (start_hauling(connection))
            break;
        struct batch batch;
        gather(&batch, first);
        ssize_t sent = send_batch(connection->fd, &batch, first);
        connection->reads_slowly = sent < (ssize_t)least(batch.bytes, HAUL_BRISK_BYTES);
        if (sent < 0 && errno == ETOOMANYREFS) {
            refuse_descriptors(first);
            continue;
        }
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR ? WRITER_BLOCKED : WRITER_BROKEN;
        count_sent(connection, (size_t)sent);
        if ((size_t)sent < batch.bytes)
            return WRITER_BLOCKED;
        turn_bytes += (size_t)sent;
    }
    return WRITER_DONE;
}
