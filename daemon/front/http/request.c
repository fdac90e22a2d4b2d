#include "daemon/front/http/request.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/front/json/document.h"
#include "proto/clock.h"

enum {
    SHORT_BYTES = 64 << 10, /* such a body is read whole, so that the loop is asked only once */
    DROPPED_BYTES =
        64 << 20, /* how far past the limits a body is still read, for its client to see the error */
};

/* ---- Loop thread ---- */

static void write_reply(struct exchange *exchange) {
    struct http_request *request = http_request_of(exchange);
    if (exchange->error.status == STATUS_OK) {
        exchange->operation->write(exchange);
        return;
    }
    if (request->begun) { /* the operation's reply may have been dropped */
        request->code = 0;
        request->header_name = NULL;
    }
    request->content_type = "application/json";
    http_write_error(&exchange->reply, &exchange->error);
}

/* Wakes the request's thread, if there is something for it to do. */
static void on_changed(struct exchange *exchange) {
    struct http_request *request = http_request_of(exchange);
    if (!request->thread_waits)
        return;
    if (exchange->state == EXCHANGE_BODY && request->is_short) {
        tensor_write(&exchange->memory.body, 0, request->text.data + request->json_bytes,
                     exchange->frame.bytes);
        exchange_accept(exchange);
    } else if (exchange->state == EXCHANGE_HEADER || exchange->state == EXCHANGE_BODY ||
               exchange->state == EXCHANGE_ANSWERED) {
        request->thread_waits = false;
        sem_post(&request->step_done);
    }
}

static void take_step(struct loop_task *task) {
    struct http_request *request = CONTAINER_OF(task, struct http_request, task);
    request->thread_waits = true;
    request->step(&request->exchange);
    on_changed(&request->exchange);
}

static void reserve_parse(struct exchange *exchange) {
    exchange_reserve_parse(exchange, http_request_of(exchange)->json_bytes,
                           http_request_of(exchange)->parsed_bytes);
}

static void fail(struct exchange *exchange) {
    exchange_fail(exchange, &exchange->error);
}

static void release(struct loop_task *task) {
    struct http_request *request = CONTAINER_OF(task, struct http_request, task);
    if (request->exchange.error.status != STATUS_OK && request->exchange.state != EXCHANGE_ANSWERED)
        fail(&request->exchange);
    exchange_release(&request->exchange);
}

static void destroy(struct session *session) {
    struct http_request *request = CONTAINER_OF(session, struct http_request, session);
    request->shared->bodies -= request->takes_body;
    request->shared->requests--;
    text_free(&request->text);
    sem_destroy(&request->step_done);
    free(request);
}

/* It goes with its session. */
static void keep_exchange(struct exchange *exchange) {
    (void)exchange;
}

/* ---- The connection's thread ---- */

/* Spares a short request the time that it takes to wake this thread. Only one spins at a time, so that the
 * connections never take more than a core for it. */
static void spin_while(struct http_shared *shared, bool (*waits)(void *), void *context) {
    if (shared->spin_ns == 0 || atomic_exchange(&shared->spinning, true))
        return;
    for (uint64_t end_ns = clock_now_ns() + shared->spin_ns; waits(context) && clock_now_ns() < end_ns;)
        clock_spin_once();
    shared->spinning = false;
}

static bool awaits_step(void *step_done) {
    int count = 0;
    return sem_getvalue(step_done, &count) == 0 && count == 0;
}

static bool awaits_request(void *connection) {
    return http_connection_expects_request(connection);
}

/* False once the exchange has its answer. */
static bool on_loop(struct http_request *request, void (*step)(struct exchange *)) {
    request->step = step;
    http_connection_enter(request->connection, HTTP_SERVING);
    loop_queue_post(&request->session.service->loop_queue, &request->task);
    spin_while(request->shared, awaits_step, &request->step_done);
    while (sem_wait(&request->step_done) != 0)
        continue;
    http_connection_enter(request->connection, HTTP_READING);
    if (request->exchange.state != EXCHANGE_ANSWERED)
        return true;
    text_free(&request->text);
    return false;
}

#define REFUSE(request, ...) (error_set(&(request)->exchange.error, __VA_ARGS__), on_loop(request, fail))

struct http_request *http_request_create(struct http_shared *shared, struct MHD_Connection *mhd_connection,
                                         struct http_connection *connection) {
    static const struct transport transport = {write_reply, on_changed, keep_exchange};
    struct http_request *request = calloc(1, sizeof *request);
    if (request == NULL)
        return NULL;
    request->session = (struct session){
        .service = shared->connections.service, .user = shared->user, .peer_fd = -1, .destroy = destroy};
    exchange_init(&request->exchange, &request->session, &transport);
    request->exchange.alone = true;
    request->shared = shared;
    request->mhd_connection = mhd_connection;
    request->connection = connection;
    request->content_type = "application/json";
    request->task.run = take_step;
    sem_init(&request->step_done, 0, 0);
    text_init(&request->text);
    shared->requests++;
    return request;
}

static bool read_count(const char *text, uint64_t *count) {
    char *end = NULL;
    if (text == NULL || text[0] < '0' || text[0] > '9')
        return false;
    *count = strtoull(text, &end, 10);
    return end[strspn(end, " \t")] == '\0';
}

struct framing {
    const char *length;
    size_t encodings;
    bool ambiguous;
};

static enum MHD_Result note_framing(void *context, enum MHD_ValueKind kind, const char *name,
                                    const char *value) {
    (void)kind;
    struct framing *framing = context;
    framing->encodings += strcasecmp(name, MHD_HTTP_HEADER_TRANSFER_ENCODING) == 0;
    if (strcasecmp(name, MHD_HTTP_HEADER_CONTENT_LENGTH) == 0) {
        framing->ambiguous |= framing->length != NULL && strcmp(framing->length, value) != 0;
        framing->length = value;
    }
    framing->ambiguous |= framing->encodings + (framing->length != NULL) > 1;
    return MHD_YES;
}

/* A target may be a whole URL, whose host then stands for the header. */
static void dispatch(struct http_request *request, const char *method, const char *target) {
    const char *host = http_header(request, MHD_HTTP_HEADER_HOST);
    char authority[OPTION_TEXT_BYTES];
    if (strncasecmp(target, "http://", strlen("http://")) == 0) {
        const char *start = target + strlen("http://");
        target = start + strcspn(start, "/");
        (void)snprintf(authority, sizeof authority, "%.*s", (int)(target - start), start);
        host = authority;
    }
    request->shared->dispatch(request, method, host, target);
}

static bool refuse_long_json(struct http_request *request) {
    return REFUSE(request, STATUS_TOO_LARGE,
                  "the body's JSON is over the %" PRIu64
                  " bytes that limits.line_bytes and limits.memory_bytes "
                  "allow; send A as binary data",
                  exchange_header_limit(request->session.service));
}

/* `body_bytes` is 0 for a body in chunks. */
static bool expect_body(struct http_request *request, uint64_t body_bytes) {
    const struct service *service = request->session.service;
    size_t most = request->shared->connections.most - request->shared->connections.most / 16;
    const char *encoding = http_header(request, MHD_HTTP_HEADER_CONTENT_ENCODING);
    const char *length = http_header(request, HTTP_JSON_LENGTH);
    request->takes_body = ++request->shared->bodies <= most; /* the other connections are left for health */
    if (!request->takes_body) {
        request->shared->bodies--;
        return REFUSE(request, STATUS_OVERLOADED,
                      "%zu HTTP requests are under way, which is the most there can be; try again shortly",
                      most);
    }
    if (encoding != NULL && strcmp(encoding, "identity") != 0)
        return REFUSE(request, STATUS_BAD_REQUEST,
                      "the body must not be compressed, got Content-Encoding: %.40s", encoding);
    if (length != NULL && (!read_count(length, &request->json_bytes) || request->json_bytes == 0))
        return REFUSE(request, STATUS_BAD_REQUEST, HTTP_JSON_LENGTH " must be a count above 0, got \"%.40s\"",
                      length);
    if ((length != NULL ? request->json_bytes : body_bytes) > exchange_header_limit(service))
        return refuse_long_json(request);
    if (length != NULL && body_bytes > request->json_bytes + service->options->limits.tensor_bytes)
        return REFUSE(request, STATUS_TOO_LARGE,
                      "a body of %" PRIu64 " bytes is over limits.tensor_bytes (%" PRIu64
                      "); send fewer rows",
                      body_bytes, service->options->limits.tensor_bytes);
    request->is_short = length == NULL || (body_bytes > 0 && body_bytes <= SHORT_BYTES);
    return true;
}

static uint64_t most_body_bytes(const struct http_request *request) {
    const struct option_limits *limits = &request->session.service->options->limits;
    bool is_product = request->exchange.operation != NULL && request->exchange.operation->decode != NULL;
    return DROPPED_BYTES + (is_product ? limits->line_bytes + limits->tensor_bytes : 0);
}

bool http_request_take_headers(struct http_request *request, const char *method, const char *target) {
    struct exchange *exchange = &request->exchange;
    struct framing framing = {0};
    MHD_get_connection_values(request->mhd_connection, MHD_HEADER_KIND, note_framing, &framing);
    if (framing.ambiguous)
        return !REFUSE(request, STATUS_BAD_REQUEST,
                       "the headers give the body's length in ways that differ; send one Content-Length, or "
                       "Transfer-Encoding alone") &&
               http_respond(request, true);
    uint64_t body_bytes = 0;
    read_count(framing.length, &body_bytes);
    dispatch(request, method, target);
    if (exchange->error.status != STATUS_OK)
        on_loop(request, fail);
    else if (exchange->operation->decode != NULL)
        expect_body(request, body_bytes);
    else
        request->is_short = true;
    /* Most clients send all of a body before they read, and would see only a reset after an early reply. */
    bool replies_early =
        body_bytes > most_body_bytes(request) || http_header(request, MHD_HTTP_HEADER_EXPECT) != NULL;
    return exchange->state != EXCHANGE_ANSWERED || !replies_early || http_respond(request, true);
}

static bool refuse_length(struct http_request *request) {
    return REFUSE(request, STATUS_BAD_REQUEST,
                  "binary_data_size is %" PRIu64 ", but %s%" PRIu64
                  " bytes follow the JSON, whose length " HTTP_JSON_LENGTH " must give",
                  request->exchange.frame.bytes,
                  request->received_bytes - request->json_bytes > request->exchange.frame.bytes ? "at least "
                                                                                                : "",
                  request->received_bytes - request->json_bytes);
}

/* The JSON is whole. False once the exchange has its answer. */
static bool begin(struct http_request *request) {
    struct exchange *exchange = &request->exchange;
    size_t bytes = request->json_bytes;
    if (request->takes_body) {
        request->parsed_bytes = bytes > DOCUMENT_SHORT_BYTES ? document_bound(request->text.data, bytes) : 0;
        if (request->parsed_bytes > 0 && !on_loop(request, reserve_parse))
            return false;
        struct document document;
        if (document_parse(&document, bytes > 0 ? request->text.data : "{}", bytes > 0 ? bytes : 2, true,
                           &exchange->error)) {
            exchange_decode(exchange, exchange->operation, document.root);
        } else if (exchange->error.status == STATUS_BAD_FRAME) {
            exchange->error.status = STATUS_BAD_REQUEST;
            error_prefix(&exchange->error, "the body must be JSON%s: ",
                         exchange->frame.op == OP_NONE ? ", up to any " HTTP_JSON_LENGTH : "");
        }
        document_release(&document);
        if (request->text.bytes == bytes)
            text_free(&request->text);
        if (exchange->error.status == STATUS_OK && request->is_short &&
            request->received_bytes - bytes != exchange->frame.bytes)
            return refuse_length(request);
    }
    request->begun = true;
    return on_loop(request, exchange_begin);
}

static bool add_text(struct http_request *request, const char *bytes, size_t count) {
    uint64_t total = request->text.bytes + count;
    if (request->json_bytes == 0 && total > exchange_header_limit(request->session.service))
        return refuse_long_json(request);
    if (total > SHORT_BYTES && request->text.bytes <= SHORT_BYTES && !on_loop(request, exchange_reserve_text))
        return false;
    text_add_bytes(&request->text, bytes, count);
    return !request->text.incomplete ||
           REFUSE(request, STATUS_OVERLOADED, "the host has no memory for the body; try again shortly");
}

bool http_request_take_body(struct http_request *request, const char *bytes, size_t count) {
    struct exchange *exchange = &request->exchange;
    uint64_t offset = request->received_bytes;
    request->received_bytes += count;
    if (!request->takes_body || exchange->state == EXCHANGE_ANSWERED)
        return request->received_bytes <= most_body_bytes(request);
    if (!request->begun) {
        size_t of_text = request->is_short ? count : least(count, request->json_bytes - offset);
        if (!add_text(request, bytes, of_text) || request->is_short ||
            offset + of_text < request->json_bytes || !begin(request))
            return true;
        bytes += of_text, count -= of_text, offset += of_text;
    }
    if (request->received_bytes - request->json_bytes > exchange->frame.bytes)
        refuse_length(request);
    else
        tensor_write(&exchange->memory.body, offset - request->json_bytes, bytes, count);
    return true;
}

static bool end_body(struct http_request *request) {
    if (request->received_bytes < request->json_bytes)
        return REFUSE(request, STATUS_BAD_REQUEST,
                      HTTP_JSON_LENGTH " is %" PRIu64 ", but the body has %" PRIu64 " bytes",
                      request->json_bytes, request->received_bytes);
    if (request->json_bytes == 0)
        request->json_bytes = request->text.bytes;
    if (!request->begun)
        return begin(request);
    if (request->received_bytes - request->json_bytes != request->exchange.frame.bytes)
        return refuse_length(request);
    return on_loop(request, exchange_accept);
}

bool http_request_take_end(struct http_request *request) {
    return (request->exchange.state == EXCHANGE_ANSWERED || !end_body(request)) &&
           http_respond(request, false);
}

void http_request_finish(struct http_request *request) {
    struct http_shared *shared = request->shared;
    struct http_connection *connection = request->connection;
    enum status outcome = http_connection_outcome(connection);
    if (outcome != STATUS_OK && request->exchange.state != EXCHANGE_ANSWERED)
        error_set(&request->exchange.error, outcome, "%s", "the connection was ended");
    http_connection_enter(connection, HTTP_IDLE);
    request->task.run = release;
    loop_queue_post(&request->session.service->loop_queue, &request->task);
    spin_while(shared, awaits_request, connection);
}
