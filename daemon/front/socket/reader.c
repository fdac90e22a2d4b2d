#include "daemon/front/socket/reader.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/json/document.h"
#include "daemon/front/socket/connection.h"
#include "daemon/front/socket/ops.h"
#include "proto/arithmetic.h"
#include "proto/frame_outline.h"

enum {
    DIRECT_BYTES = 16 << 10, /* less of a payload is read with what follows it, and copied: one call fewer */
    HEADER_BYTES = 1024,     /* read with `header_first` */
    TURN_STEPS = 64,         /* lines and payloads, after which other connections have their turn */
    UNSENT_FDS_MAX = 32,     /* descriptors that one client can keep open here by not reading */
};

struct long_line {
    struct errand errand;
    struct connection *connection;
    const char *text;
    size_t bytes;
    struct line line;
};

struct lost_line {
    struct frame_outline outline;
    struct line line;
};

static const struct option_limits *limits_of(const struct connection *connection) {
    return &connection->service->options->limits;
}

static bool is_in_payload(const struct reader *reader) {
    return reader->current != NULL || reader->payload_left_bytes > 0;
}

static bool is_payload_wanted(const struct reader *reader) {
    return reader->current != NULL && !reader->current->answered;
}

bool reader_may_advance(const struct connection *connection) {
    const struct reader *reader = &connection->reader;
    const struct exchange_queue *queue = &connection->queue;
    if (reader->finished || reader->parsing != NULL || reader->blocker != NULL)
        return false;
    return is_in_payload(reader) ||
           (!reader->short_of_memory && queue->count < limits_of(connection)->pipeline_requests &&
            queue->bytes < limits_of(connection)->pipeline_bytes && queue->fd_count < UNSENT_FDS_MAX);
}

bool reader_is_mid_frame(const struct reader *reader) {
    return is_in_payload(reader) || reader->skipping != NULL || read_buffer_bytes(&reader->buffer) > 0;
}

void reader_abort(struct connection *connection, const struct error *error) {
    struct reader *reader = &connection->reader;
    struct exchange *exchange = reader->current != NULL ? reader->current : exchange_create(connection);
    reader->current = NULL;
    reader->payload_left_bytes = 0;
    reader->finished = true;
    if (exchange != NULL)
        exchange_refuse(exchange, error);
    log_line(LEVEL_DEBUG, "closing a connection: %s", error->message);
}

static void finish_frame(struct connection *connection) {
    struct exchange *exchange = connection->reader.current;
    connection->reader.current = NULL;
    connection_note_frame(connection);
    if (exchange != NULL && !exchange->answered)
        exchange->accept(exchange);
}

static void count_payload(struct connection *connection, size_t bytes) {
    connection->reader.payload_left_bytes -= bytes;
    if (connection->reader.payload_left_bytes == 0)
        finish_frame(connection);
}

static bool check_payload_size(const struct connection *connection, uint64_t bytes, struct error *error) {
    if (bytes > limits_of(connection)->tensor_bytes)
        return error_set(error, STATUS_TOO_LARGE,
                         "the payload is %" PRIu64 " bytes, and limits.tensor_bytes is %" PRIu64
                         "; send fewer rows at a time, or raise the limit",
                         bytes, limits_of(connection)->tensor_bytes);
    return budget_could_hold(&connection->service->budget, bytes, error);
}

static void begin_frame(struct connection *connection, struct line *line, size_t line_bytes) {
    struct exchange *exchange = connection->reader.current;
    exchange_set_id(exchange, &line->frame.id);
    if (!roster_allows(connection, line->frame.op, &line->error) || line->verdict == LINE_FATAL ||
        !check_payload_size(connection, line->frame.bytes, &line->error)) {
        reader_abort(connection, &line->error);
        return;
    }
    exchange->request_bytes = line_bytes + line->frame.bytes;
    connection->reader.payload_left_bytes = line->frame.bytes;
    connection->reader.manner =
        discard_manner_of(connection->last_frame_ms, uv_now(connection->service->loop));
    if (line->verdict == LINE_VALID)
        ops_dispatch(exchange, line);
    else
        exchange_refuse(exchange, &line->error);
    count_payload(connection, 0);
}

/* Where the payload's next `bytes` go; false if they are to be dropped. */
static bool reserve_payload(struct reader *reader, size_t bytes, size_t *offset) {
    struct exchange *exchange = reader->current;
    if (!is_payload_wanted(reader))
        return false;
    struct error error;
    *offset = exchange->payload.bytes - reader->payload_left_bytes;
    if (tensor_reserve(&exchange->payload, *offset + bytes, &error))
        return true;
    exchange_refuse(exchange, &error);
    return false;
}

static bool take_payload(struct connection *connection) {
    struct reader *reader = &connection->reader;
    size_t bytes = read_buffer_bytes(&reader->buffer), offset = 0;
    if (bytes == 0)
        return false;
    if (bytes > reader->payload_left_bytes)
        bytes = reader->payload_left_bytes;
    if (reserve_payload(reader, bytes, &offset))
        tensor_write(&reader->current->payload, offset, read_buffer_front(&reader->buffer), bytes);
    read_buffer_consume(&reader->buffer, bytes);
    count_payload(connection, bytes);
    return true;
}

static void parse_on_worker(struct errand *errand) {
    struct long_line *job = CONTAINER_OF(errand, struct long_line, errand);
    line_parse(&job->line, job->text, job->bytes, &job->connection->service->budget);
}

static void on_parsed(struct errand *errand) {
    struct long_line *job = CONTAINER_OF(errand, struct long_line, errand);
    struct connection *connection = job->connection;
    connection->reader.parsing = NULL;
    read_buffer_consume(&connection->reader.buffer, job->bytes + 1);
    read_buffer_settle(&connection->reader.buffer);
    if (!connection->reader.finished)
        begin_frame(connection, &job->line, job->bytes);
    line_release(&job->line, &connection->service->budget);
    free(job);
    connection_schedule(connection);
    connection_drop_holder(connection);
}

static void parse_line(struct connection *connection, size_t bytes) {
    struct read_buffer *buffer = &connection->reader.buffer;
    struct long_line *job = bytes > DOCUMENT_LOOP_BYTES ? malloc(sizeof *job) : NULL;
    if (job != NULL) {
        *job =
            (struct long_line){.connection = connection, .text = read_buffer_front(buffer), .bytes = bytes};
        pool_make_way(connection->service->pool, (uint64_t)bytes * DOCUMENT_GROWTH);
        connection->reader.parsing = job;
        connection->holders++;
        errand_start(&job->errand, &connection->service->errands, parse_on_worker, on_parsed);
        return;
    }
    struct line line;
    line_memo_parse(&connection->reader.memo, &line, read_buffer_front(buffer), bytes, buffer->budget);
    read_buffer_consume(buffer, bytes + 1);
    begin_frame(connection, &line, bytes);
    line_release(&line, buffer->budget);
}

static void skip_line_bytes(struct reader *reader, size_t bytes) {
    frame_outline_feed(&reader->skipping->outline, read_buffer_front(&reader->buffer), bytes);
    read_buffer_consume(&reader->buffer, bytes);
}

static void refuse_lost_line(struct connection *connection, size_t last_bytes) {
    struct reader *reader = &connection->reader;
    struct lost_line *lost = reader->skipping;
    skip_line_bytes(reader, last_bytes + 1);
    reader->skipping = NULL;
    line_refuse(&lost->line, &lost->outline, reader->buffer.budget);
    begin_frame(connection, &lost->line, 0);
    free(lost);
}

static bool is_blank(const char *text, size_t bytes) {
    while (bytes > 0 && (*text == ' ' || *text == '\t' || *text == '\r'))
        text++, bytes--;
    return bytes == 0;
}

/* `bytes` are at the front of the buffer. */
static bool check_line_size(struct connection *connection, size_t bytes) {
    const struct reader *reader = &connection->reader;
    if (bytes > 0 && read_buffer_front(&reader->buffer)[bytes - 1] == '\r')
        bytes--;
    if (reader->skipping != NULL)
        bytes += reader->skipping->outline.line_bytes;
    if (bytes <= limits_of(connection)->line_bytes)
        return true;
    struct error error;
    error_set(&error, STATUS_TOO_LARGE,
              "the line is longer than limits.line_bytes, %" PRIu64
              "; send the rows as a payload, or raise the limit",
              limits_of(connection)->line_bytes);
    reader_abort(connection, &error);
    return false;
}

static bool take_line(struct connection *connection) {
    struct reader *reader = &connection->reader;
    size_t bytes = 0;
    bool whole = read_buffer_find_line(&reader->buffer, &bytes);
    if (!check_line_size(connection, bytes))
        return false;
    if (!whole) {
        if (reader->skipping != NULL && bytes > 0)
            skip_line_bytes(reader, bytes);
        return false;
    }
    if (reader->skipping == NULL && is_blank(read_buffer_front(&reader->buffer), bytes)) {
        read_buffer_consume(&reader->buffer, bytes + 1);
        return true;
    }
    reader->current = exchange_create(connection);
    if (reader->current == NULL) {
        reader->short_of_memory = true;
        reader->finished = connection->queue.count == 0; /* no reply is going to free any */
    } else if (reader->skipping != NULL) {
        refuse_lost_line(connection, bytes);
    } else {
        parse_line(connection, bytes);
    }
    return true;
}

static void reach_end(struct connection *connection) {
    struct reader *reader = &connection->reader;
    size_t bytes = read_buffer_bytes(&reader->buffer);
    struct error error;
    if (is_in_payload(reader)) {
        error_set(&error, STATUS_BAD_FRAME,
                  "the frame is cut short: %" PRIu64 " bytes of its payload never came",
                  reader->payload_left_bytes);
        reader_abort(connection, &error);
    } else if (reader->skipping != NULL ||
               (bytes > 0 && !is_blank(read_buffer_front(&reader->buffer), bytes))) {
        error_set(&error, STATUS_BAD_FRAME, "the frame is cut short: its line must end with a newline");
        reader_abort(connection, &error);
    }
    reader->finished = true;
}

/* `overloaded` leaves at once, since its client could be trying elsewhere. If the frame then breaks off, that
 * is an error of the connection's, with no id. Any other refusal waits, and would give way to that error. */
static void answer_early(struct reader *reader) {
    if (reader->current != NULL && reader->current->overloaded)
        reader->current = NULL;
}

void reader_advance(struct connection *connection) {
    struct reader *reader = &connection->reader;
    int steps = 0;
    while (steps < TURN_STEPS && reader_may_advance(connection) &&
           (is_in_payload(reader) ? take_payload(connection) : take_line(connection)))
        steps++;
    answer_early(reader);
    reader->yielded = steps == TURN_STEPS;
    if (reader->yielded)
        connection_schedule(connection);
    else if (reader->at_end && reader_may_advance(connection))
        reach_end(connection);
    if (reader->parsing != NULL)
        return;
    if (reader->finished)
        read_buffer_consume(&reader->buffer, read_buffer_bytes(&reader->buffer));
    read_buffer_settle(&reader->buffer);
}

/* The buffer is full of a line and cannot grow, so from here on only the line's outline is kept. */
static bool start_skipping(struct reader *reader, const struct error *cause) {
    if (reader->skipping != NULL || read_buffer_bytes(&reader->buffer) == 0)
        return false;
    reader->skipping = calloc(1, sizeof *reader->skipping);
    if (reader->skipping == NULL)
        return false;
    reader->skipping->line.error = *cause;
    return true;
}

static bool find_direct_room(struct reader *reader, struct iovec *room) {
    size_t offset = 0;
    if (reader->current == NULL || reader->payload_left_bytes < DIRECT_BYTES ||
        read_buffer_bytes(&reader->buffer) > 0 || !reserve_payload(reader, 1, &offset))
        return false;
    *room = tensor_span(&reader->current->payload, offset);
    return true;
}

static void on_discarded(struct discard *discard) {
    struct connection *connection = CONTAINER_OF(discard, struct connection, reader.discard);
    connection->reader.at_end = discard->at_end;
    connection_regain_socket(connection);
    if (!connection->reader.finished) {
        stall_excuse(&connection->stall, discard->waited_ms, uv_now(connection->service->loop));
        stall_note_bytes(&connection->stall, discard->dropped_bytes);
        count_payload(connection, discard->dropped_bytes);
    }
    connection_schedule(connection);
    connection_drop_holder(connection);
}

static bool start_discarding(struct connection *connection) {
    struct reader *reader = &connection->reader;
    if (is_payload_wanted(reader) || reader->payload_left_bytes <= DISCARD_LEAST_BYTES ||
        read_buffer_bytes(&reader->buffer) > 0)
        return false;
    reader->discard.done = on_discarded;
    discard_start(&reader->discard, &connection->service->discards, connection->fd,
                  reader->payload_left_bytes, reader->manner);
    connection->holders++;
    reader->header_first = true;
    return true;
}

static bool start_hauling(struct connection *connection);

static void on_hauled(struct haul *haul) {
    struct exchange *exchange = haul->context;
    struct connection *connection = exchange->connection;
    connection->reader.hauling = false;
    connection->reader.brisk = haul->moved_bytes >= HAUL_BRISK_BYTES;
    connection_regain_socket(connection);
    if (exchange_return(exchange)) {
        stall_excuse(&connection->stall, haul->waited_ms, uv_now(connection->service->loop));
        stall_note_bytes(&connection->stall, haul->moved_bytes);
        count_payload(connection, haul->moved_bytes);
        if (is_payload_wanted(&connection->reader))
            tensor_trim(&exchange->payload, exchange->payload.bytes - connection->reader.payload_left_bytes);
    }
    if (!start_hauling(connection))
        connection_schedule(connection);
    connection_drop_holder(connection);
}

static bool start_hauling(struct connection *connection) {
    struct reader *reader = &connection->reader;
    if (!reader->brisk || !is_payload_wanted(reader) || read_buffer_bytes(&reader->buffer) > 0)
        return false;
    struct tensor *payload = &reader->current->payload;
    struct haul *haul = haul_in(&connection->service->hauls, connection, payload,
                                payload->bytes - reader->payload_left_bytes, reader->payload_left_bytes);
    if (haul == NULL)
        return false;
    reader->hauling = true;
    connection->holders++;
    exchange_leave(reader->current);
    haul_start(haul, connection->fd, on_hauled, reader->current);
    return true;
}

bool reader_receive(struct connection *connection) {
    struct reader *reader = &connection->reader;
    if (start_discarding(connection) || start_hauling(connection))
        return true;
    struct iovec room;
    struct error error;
    bool direct = find_direct_room(reader, &room);
    if (read_buffer_bytes(&reader->buffer) > 0)
        pool_make_way(connection->service->pool, reader->buffer.capacity);
    if (!direct && !read_buffer_room(&reader->buffer, &room, &error))
        return start_skipping(reader, &error);
    if (!direct && reader->header_first && !is_in_payload(reader)) {
        room.iov_len = least(room.iov_len, HEADER_BYTES);
        reader->header_first = false;
    }

    /* With no room for control messages, the kernel closes any descriptor that the client sent. */
    ssize_t got = recv(connection->fd, room.iov_base, room.iov_len, 0);
    if (got < 0)
        return errno == EAGAIN || errno == EINTR;
    reader->at_end = got == 0;
    reader->brisk = direct && got >= HAUL_BRISK_BYTES;
    if (!reader->finished)
        stall_note_bytes(&connection->stall, (size_t)got);
    if (direct)
        count_payload(connection, (size_t)got);
    else
        reader->buffer.end += (size_t)got;
    return true;
}

void reader_close(struct connection *connection) {
    struct reader *reader = &connection->reader;
    reader->finished = true;
    reader->current = reader->blocker = NULL;
    bool was_discarding = reader->discard.active;
    discard_cancel(&reader->discard);
    if (was_discarding && !reader->discard.active)
        connection_drop_holder(connection); /* never the last: its handles are still open */
}

void reader_release(struct reader *reader) {
    read_buffer_consume(&reader->buffer, read_buffer_bytes(&reader->buffer));
    read_buffer_settle(&reader->buffer);
    free(reader->skipping);
}
