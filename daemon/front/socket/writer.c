#include "daemon/front/socket/writer.h"

#include <errno.h>
#include <sys/socket.h>

enum {
    PIECES_MAX = 128,
    TURN_BYTES = 512 << 10, /* then other connections have their turn */
};

struct batch {
    struct iovec pieces[PIECES_MAX];
    size_t count, bytes;
};

static void write_reply(struct exchange *exchange) {
    const struct frame_id *id = &exchange->frame.id;
    struct text *text = &exchange->reply;
    text_add(text, id->kind == ID_NONE ? "{" : "{\"id\":");
    if (id->kind == ID_TEXT) {
        text_add_string(text, id->text);
    } else if (id->kind == ID_NUMBER) {
        text_add_bytes(text, "-", id->number < 0);
        text_add_count(text, id->number < 0 ? -(uint64_t)id->number : (uint64_t)id->number);
    }
    text_add_bytes(text, ",", id->kind != ID_NONE);
    if (exchange->error.status != STATUS_OK) {
        text_add(text, "\"ok\":false,\"error\":{\"code\":");
        text_add_string(text, status_name(exchange->error.status));
        text_string_field(text, "message", exchange->error.message);
        text_add(text, status_worth_retry(exchange->error.status) ? ",\"retry\":true}" : "}");
    } else {
        text_add(text, "\"ok\":true");
        if (exchange->operation->write != NULL)
            exchange->operation->write(exchange);
    }
    text_add(text, "}\n");
}

void writer_count_bytes(struct socket_exchange *each) {
    const struct exchange *exchange = &each->exchange;
    uint64_t bytes = each->request_bytes + exchange_reply_bytes(exchange) +
                     (exchange->state != EXCHANGE_ANSWERED ? exchange->reply_bytes : 0);
    connection_of(exchange)->pipeline_bytes += bytes - each->pipeline_bytes;
    each->pipeline_bytes = bytes;
}

/* A client that does not read its refusal would make each request that it has piled up wait in vain too. */
static void on_changed(struct exchange *exchange) {
    struct connection *connection = connection_of(exchange);
    writer_count_bytes(CONTAINER_OF(exchange, struct socket_exchange, exchange));
    connection->has_unsent_fds |= exchange->fd_count > 0;
    connection->wait_expired |= exchange->error.status == STATUS_OVERLOADED;
    connection_schedule(connection);
}

static void destroy(struct exchange *exchange) {
    struct session *session = exchange->session;
    admission_charge(&session->service->admission, session->user, -(int64_t)sizeof(struct socket_exchange));
    session->user->exchanges--;
    free(CONTAINER_OF(exchange, struct socket_exchange, exchange));
}

struct socket_exchange *writer_enqueue(struct connection *connection) {
    static const struct transport transport = {write_reply, on_changed, destroy};
    struct session *session = &connection->session;
    struct socket_exchange *made = malloc(sizeof *made);
    if (made == NULL)
        return NULL;
    admission_charge(&session->service->admission, session->user, sizeof *made);
    session->user->exchanges++;
    exchange_init(&made->exchange, session, &transport);
    made->exchange.alone = connection->first == NULL;
    made->exchange.must_not_wait = connection->wait_expired;
    made->next = NULL;
    made->request_bytes = made->pipeline_bytes = made->sent_bytes = 0;
    *(connection->first == NULL ? &connection->first : &connection->last->next) = made;
    connection->last = made;
    connection->pipeline_requests++;
    return made;
}

void writer_dequeue(struct connection *connection) {
    struct socket_exchange *first = connection->first;
    connection->first = first->next;
    connection->pipeline_requests--;
    connection->pipeline_bytes -= first->pipeline_bytes;
    connection->has_unsent_fds &= first->next != NULL;
    connection->wait_expired = false;
    exchange_release(&first->exchange);
}

static bool is_ready(const struct connection *connection, const struct socket_exchange *each) {
    return each != NULL && each->exchange.state == EXCHANGE_ANSWERED && each != connection->incoming;
}

/* False if the batch is full. */
static bool add_reply(struct batch *batch, const struct socket_exchange *each) {
    for (size_t offset = each->sent_bytes, end = exchange_reply_bytes(&each->exchange); offset < end;) {
        if (batch->count == PIECES_MAX || batch->bytes >= TURN_BYTES)
            return false;
        struct iovec piece = exchange_reply_span(&each->exchange, offset);
        batch->pieces[batch->count++] = piece;
        batch->bytes += piece.iov_len;
        offset += piece.iov_len;
    }
    return true;
}

/* Descriptors travel with a call's first byte, so a reply that has some starts a batch. */
static ssize_t send_batch(const struct connection *connection, struct batch *batch) {
    const struct exchange *first = &connection->first->exchange;
    batch->count = batch->bytes = 0;
    for (const struct socket_exchange *each = connection->first; add_reply(batch, each);) {
        each = each->next;
        if (!is_ready(connection, each) || each->exchange.fd_count > 0 || each->exchange.reply.incomplete)
            break;
    }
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
    return sendmsg(connection->session.peer_fd, &message, MSG_NOSIGNAL);
}

static void count_sent(struct connection *connection, size_t bytes) {
    connection->progress_bytes += bytes;
    exchange_close_fds(&connection->first->exchange);
    while (bytes > 0) {
        struct socket_exchange *first = connection->first;
        size_t left = exchange_reply_bytes(&first->exchange) - first->sent_bytes;
        if (bytes < left) {
            first->sent_bytes += bytes;
            return;
        }
        bytes -= left;
        connection->progress_bytes = PROGRESS_BYTES;
        writer_dequeue(connection);
    }
}

static void on_copied(struct exchange *exchange, size_t moved_bytes) {
    struct connection *connection = connection_of(exchange);
    connection->worker_writes = false;
    connection->reads_slowly = moved_bytes < COPY_FAST_BYTES;
    if (!exchange_unhold(exchange))
        return;
    count_sent(connection, moved_bytes);
    connection_schedule(connection);
}

bool writer_flush(struct connection *connection) {
    for (size_t turn_bytes = 0; !connection->worker_writes && is_ready(connection, connection->first);) {
        struct exchange *first = &connection->first->exchange;
        if (first->reply.incomplete)
            return false;
        connection->write_blocked = turn_bytes >= TURN_BYTES;
        if (connection->write_blocked)
            break;
        connection->worker_writes = !connection->reads_slowly && first->fd_count == 0 &&
                                    copy_start(&connection->table->copies, connection->session.peer_fd, first,
                                               true, connection->first->sent_bytes, on_copied);
        if (connection->worker_writes)
            break;
        struct batch batch;
        ssize_t sent = send_batch(connection, &batch);
        connection->reads_slowly = sent < (ssize_t)least(batch.bytes, COPY_FAST_BYTES);
        if (sent < 0 && errno == ETOOMANYREFS) {
            error_set(&first->error, STATUS_OVERLOADED,
                      "the kernel passes no more descriptors until clients read those already sent; try "
                      "again shortly");
            exchange_fail(first, &first->error);
            continue;
        }
        connection->write_blocked = sent < (ssize_t)batch.bytes;
        if (sent < 0)
            return errno == EAGAIN || errno == EINTR;
        count_sent(connection, (size_t)sent);
        if (connection->write_blocked)
            break;
        turn_bytes += (size_t)sent;
    }
    return true;
}
