#include "daemon/front/socket/reader.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/socket.h>

#include "daemon/front/json/document.h"
#include "daemon/front/socket/writer.h"

enum {
    DIRECT_BYTES = 16 << 10, /* less of a payload is read with what follows it, and copied: one call fewer */
    TURN_STEPS = 64,         /* lines and payloads, after which other connections have their turn */
    FREE_EXCHANGES = 1024,   /* that a user may always have, so that a long pipeline can be refused */
};

static const struct option_limits *limits_of(const struct connection *connection) {
    return &connection->session.service->options->limits;
}

static bool may_begin_frame(const struct connection *connection) {
    if (connection->first == NULL)
        return true;
    const struct exchange *last = &connection->last->exchange;
    const struct user *user = connection->session.user;
    return (!last->blocks || last->state == EXCHANGE_ANSWERED) && !connection->has_unsent_fds &&
           connection->pipeline_requests < limits_of(connection)->pipeline_requests &&
           connection->pipeline_bytes < limits_of(connection)->pipeline_bytes &&
           (user->exchanges < FREE_EXCHANGES ||
            quota_allows(user, RESOURCE_MEMORY, sizeof *connection->last));
}

/* While a request waits for memory nothing is read, so the kernel's socket buffer makes its sender wait. */
bool reader_may_advance(const struct connection *connection) {
    if (connection->finished || connection->worker_reads)
        return false;
    if (connection->incoming != NULL)
        return connection->incoming->exchange.state != EXCHANGE_WAITING;
    return connection->payload_left_bytes > 0 || may_begin_frame(connection);
}

void reader_abort(struct connection *connection, const struct error *error) {
    struct socket_exchange *incoming = connection->incoming;
    if (!reader_is_mid_frame(connection))
        incoming = writer_enqueue(connection);
    connection->incoming = NULL;
    connection->payload_left_bytes = 0;
    connection->finished = true;
    if (incoming != NULL)
        exchange_fail(&incoming->exchange, error);
    log_line(LEVEL_DEBUG, "closing a connection: %s", error->message);
}

bool reader_bring_within_limit(struct connection *connection, struct error *error) {
    const struct quota *quota = connection->session.user->quota;
    if (connection_user_has_room(connection->session.user)) {
        connection_count(connection, -1);
        connection->over_limit = false;
        connection_count(connection, 1);
        return true;
    }
    error_set(error, STATUS_OVERLOADED,
              "with %" PRIu64 " connections open, this user has all that limits.connections (%" PRIu64
              ") and the daemon's RLIMIT_NOFILE can spare; close some, or raise the limit",
              quota->used[RESOURCE_CONNECTIONS], quota->limit[RESOURCE_CONNECTIONS]);
    log_line(LEVEL_WARNING, "refused a connection: %s", error->message);
    return false;
}

/* ---- The payload ---- */

static bool is_payload_wanted(const struct connection *connection) {
    return connection->incoming != NULL && connection->incoming->exchange.state == EXCHANGE_BODY;
}

static size_t payload_offset(const struct connection *connection) {
    return connection->incoming->exchange.frame.bytes - connection->payload_left_bytes;
}

static void count_payload(struct connection *connection, size_t bytes) {
    connection->payload_left_bytes -= bytes;
    if (connection->payload_left_bytes > 0)
        return;
    struct socket_exchange *incoming = connection->incoming;
    connection->incoming = NULL;
    connection->progress_bytes = PROGRESS_BYTES;
    if (incoming != NULL && incoming->exchange.state == EXCHANGE_BODY) {
        writer_count_bytes(incoming);
        exchange_accept(&incoming->exchange);
    }
}

static bool take_payload(struct connection *connection) {
    struct read_buffer *buffer = &connection->buffer;
    size_t bytes = least(read_buffer_bytes(buffer), connection->payload_left_bytes);
    if (bytes == 0 && connection->payload_left_bytes > 0)
        return false;
    if (bytes > 0 && is_payload_wanted(connection))
        tensor_write(&connection->incoming->exchange.memory.body, payload_offset(connection),
                     read_buffer_front(buffer), bytes);
    read_buffer_consume(buffer, bytes);
    count_payload(connection, bytes);
    return true;
}

static bool start_copying(struct connection *connection);

static void on_copied(struct exchange *exchange, size_t moved_bytes) {
    struct connection *connection = connection_of(exchange);
    connection->worker_reads = false;
    connection->sends_fast = moved_bytes >= COPY_FAST_BYTES;
    if (!exchange_unhold(exchange) || connection->finished)
        return;
    connection->progress_bytes = PROGRESS_BYTES;
    count_payload(connection, moved_bytes);
    if (!start_copying(connection))
        connection_schedule(connection);
}

static bool start_copying(struct connection *connection) {
    connection->worker_reads =
        connection->sends_fast && is_payload_wanted(connection) &&
        read_buffer_bytes(&connection->buffer) == 0 &&
        copy_start(&connection->table->copies, connection->session.peer_fd, &connection->incoming->exchange,
                   false, payload_offset(connection), on_copied);
    return connection->worker_reads;
}

/* ---- The line ---- */

/* A payload that is too large is not even skipped. */
static bool check_frame(struct connection *connection, struct exchange *exchange) {
    uint64_t bytes = exchange->frame.bytes, most_bytes = limits_of(connection)->tensor_bytes;
    if (connection->over_limit && (exchange->operation == NULL || !exchange->operation->over_limit) &&
        !reader_bring_within_limit(connection, &exchange->error))
        return false;
    if (connection->line.lost)
        return false;
    if (bytes > most_bytes)
        return error_set(&exchange->error, STATUS_TOO_LARGE,
                         "the payload is %" PRIu64 " bytes, and limits.tensor_bytes is %" PRIu64
                         "; send fewer rows at a time, or raise the limit",
                         bytes, most_bytes);
    return admission_could_hold(&connection->session.service->admission, bytes, &exchange->error);
}

/* The line's last `bytes` and its newline are at the front of the buffer. */
static void end_line(struct connection *connection, size_t bytes) {
    struct exchange *exchange = &connection->incoming->exchange;
    read_buffer_consume(&connection->buffer, bytes + 1);
    connection->line.open = false;
    if (!check_frame(connection, exchange)) {
        reader_abort(connection, &exchange->error);
        return;
    }
    connection->incoming->request_bytes = bytes + exchange->frame.bytes;
    connection->payload_left_bytes = exchange->frame.bytes;
    exchange_begin(exchange);
}

static void parse_on_worker(struct work_item *work) {
    struct exchange *exchange = CONTAINER_OF(work, struct exchange, work);
    struct connection *connection = connection_of(exchange);
    connection->line.lost =
        !header_parse(exchange, read_buffer_front(&connection->buffer), connection->line.bytes, NULL);
}

static void on_parsed(struct work_item *work) {
    struct exchange *exchange = CONTAINER_OF(work, struct exchange, work);
    struct connection *connection = connection_of(exchange);
    connection->worker_reads = false;
    if (!exchange_unhold(exchange))
        return;
    end_line(connection, connection->line.bytes);
    connection_schedule(connection);
}

/* The line was refused its memory. Its outline still gives its id, and where the next frame starts. */
static bool skip_line(struct connection *connection, size_t bytes, bool whole) {
    struct line_state *line = &connection->line;
    struct exchange *exchange = &connection->incoming->exchange;
    if (line->outline == NULL && (line->outline = calloc(1, sizeof *line->outline)) == NULL) {
        reader_abort(connection, &exchange->error);
        return false;
    }
    frame_outline_feed(line->outline, read_buffer_front(&connection->buffer), bytes);
    if (!whole) {
        read_buffer_consume(&connection->buffer, bytes);
        return false;
    }
    line->lost =
        !header_parse_outline(&exchange->frame, line->outline) || exchange->error.status == STATUS_TOO_LARGE;
    free(line->outline);
    line->outline = NULL;
    end_line(connection, bytes);
    return true;
}

static bool take_long_line(struct connection *connection, size_t bytes, bool whole) {
    struct line_state *line = &connection->line;
    struct exchange *exchange = &connection->incoming->exchange;
    line->parsed_bytes +=
        document_bound(read_buffer_front(&connection->buffer) + line->bytes, bytes - line->bytes);
    line->bytes = bytes;
    if (!whole) {
        if (line->has_room || bytes < connection->buffer.capacity)
            return false;
        line->has_room = true;
        exchange_reserve_text(exchange);
    } else if (!line->has_parse_room) {
        line->has_parse_room = true;
        exchange_reserve_parse(exchange, bytes, line->parsed_bytes);
    } else {
        connection->worker_reads = true;
        exchange_hold(exchange);
        work_start(&exchange->work, &connection->session.service->json_work, parse_on_worker, on_parsed);
    }
    return true;
}

static bool check_line_size(struct connection *connection, size_t bytes) {
    uint64_t most_bytes = exchange_header_limit(connection->session.service);
    if (bytes > 0 && read_buffer_front(&connection->buffer)[bytes - 1] == '\r')
        bytes--;
    if (bytes + (connection->line.outline != NULL ? connection->line.outline->line_bytes : 0) <= most_bytes)
        return true;
    struct error error;
    error_set(&error, STATUS_TOO_LARGE,
              "the line is longer than the %" PRIu64 " bytes that limits.line_bytes and limits.memory_bytes "
              "allow; send the rows as a payload, or raise the limit",
              most_bytes);
    reader_abort(connection, &error);
    return false;
}

static bool take_line(struct connection *connection) {
    struct read_buffer *buffer = &connection->buffer;
    struct exchange *exchange = &connection->incoming->exchange;
    size_t bytes = 0;
    bool whole = read_buffer_bytes(buffer) > 0 && read_buffer_find_line(buffer, &bytes);
    if ((bytes == 0 && !whole) || !check_line_size(connection, bytes))
        return false;
    if (exchange->state == EXCHANGE_ANSWERED)
        return skip_line(connection, bytes, whole);
    if (bytes >= least(DOCUMENT_SHORT_BYTES, READ_FREE_BYTES))
        return take_long_line(connection, bytes, whole);
    if (whole) {
        connection->line.lost = !header_parse(exchange, read_buffer_front(buffer), bytes, &connection->memo);
        end_line(connection, bytes);
    }
    return whole;
}

static bool is_blank(char c) {
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

static bool begin_frame(struct connection *connection) {
    struct read_buffer *buffer = &connection->buffer;
    while (read_buffer_bytes(buffer) > 0 && is_blank(*read_buffer_front(buffer)))
        read_buffer_consume(buffer, 1);
    if (read_buffer_bytes(buffer) == 0)
        return false;
    connection->incoming = writer_enqueue(connection);
    connection->finished = connection->incoming == NULL;
    connection->line = (struct line_state){.open = true};
    return !connection->finished && take_line(connection);
}

/* ---- The stream ---- */

static bool step(struct connection *connection) {
    if (!reader_is_mid_frame(connection))
        return begin_frame(connection);
    return connection->line.open ? take_line(connection) : take_payload(connection);
}

static void reach_end(struct connection *connection) {
    struct error error;
    if (connection->line.open)
        error_set(&error, STATUS_BAD_FRAME, "the frame is cut short: its line must end with a newline");
    else
        error_set(&error, STATUS_BAD_FRAME,
                  "the frame is cut short: %" PRIu64 " bytes of its payload never came",
                  connection->payload_left_bytes);
    if (reader_is_mid_frame(connection))
        reader_abort(connection, &error);
    connection->finished = true;
}

void reader_advance(struct connection *connection) {
    struct read_buffer *buffer = &connection->buffer;
    int steps = 0;
    while (steps < TURN_STEPS && reader_may_advance(connection) && step(connection))
        steps++;
    if (connection->worker_reads)
        return;
    /* `overloaded` leaves at once, since its client could be trying elsewhere. It stays the only answer if
     * the frame then breaks off. Any other refusal would give way to that error. */
    if (connection->incoming != NULL && !connection->line.open &&
        connection->incoming->exchange.error.status == STATUS_OVERLOADED)
        connection->incoming = NULL;
    connection->yielded = steps == TURN_STEPS;
    if (connection->yielded)
        connection_schedule(connection);
    else if (connection->at_end && reader_may_advance(connection))
        reach_end(connection);

    size_t bytes = read_buffer_bytes(buffer);
    if (connection->finished || bytes == 0) {
        read_buffer_consume(buffer, bytes);
        if (buffer->capacity > 0)
            read_buffer_resize(buffer, 0);
    } else if (buffer->capacity > READ_FREE_BYTES && bytes < READ_FREE_BYTES) {
        read_buffer_resize(buffer, READ_FREE_BYTES);
    } else if (buffer->capacity > READ_USUAL_BYTES && bytes < READ_USUAL_BYTES) {
        read_buffer_resize(buffer, READ_USUAL_BYTES);
    }
}

/* A buffer that is full holds a line for which take_long_line has reserved memory. */
static bool make_room(struct read_buffer *buffer, struct iovec *room) {
    size_t capacity = buffer->capacity;
    if (capacity < READ_USUAL_BYTES && admission_has_room(buffer->admission, buffer->user, READ_USUAL_BYTES))
        capacity = READ_USUAL_BYTES;
    else if (read_buffer_bytes(buffer) == capacity)
        capacity = capacity == 0 ? READ_FREE_BYTES : 2 * capacity;
    if (!read_buffer_resize(buffer, capacity))
        return false;
    *room = (struct iovec){buffer->data + buffer->end, least(capacity - buffer->end, READ_USUAL_BYTES)};
    return true;
}

bool reader_receive(struct connection *connection) {
    static char dropped[256 << 10];
    struct read_buffer *buffer = &connection->buffer;
    if (start_copying(connection))
        return true;
    bool direct = connection->payload_left_bytes >= DIRECT_BYTES && read_buffer_bytes(buffer) == 0;
    struct iovec room = {dropped, least(sizeof dropped, connection->payload_left_bytes)};
    if (direct && is_payload_wanted(connection))
        room = tensor_span(&connection->incoming->exchange.memory.body, payload_offset(connection));
    if (!direct && !make_room(buffer, &room)) {
        if (connection->incoming == NULL || connection->incoming->exchange.state != EXCHANGE_HEADER)
            return false;
        budget_host_exhausted(&connection->incoming->exchange.error);
        exchange_fail(&connection->incoming->exchange, &connection->incoming->exchange.error);
        return true;
    }
    /* With no room for control messages, the kernel closes any descriptor that the client sent. */
    ssize_t got = recv(connection->session.peer_fd, room.iov_base, room.iov_len, 0);
    if (got < 0)
        return errno == EAGAIN || errno == EINTR;
    connection->at_end = got == 0;
    connection->sends_fast = direct && got >= COPY_FAST_BYTES;
    connection->progress_bytes += connection->finished ? 0 : (size_t)got;
    if (direct)
        count_payload(connection, (size_t)got);
    else
        buffer->end += (size_t)got;
    return true;
}

void reader_release(struct connection *connection) {
    read_buffer_consume(&connection->buffer, read_buffer_bytes(&connection->buffer));
    read_buffer_resize(&connection->buffer, 0);
    free(connection->line.outline);
}
