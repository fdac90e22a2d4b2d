#include "daemon/front/http/exchange.h"

#include <stdlib.h>
#include <string.h>

enum {
    PROGRESS_BYTES = 64 << 10,
    BLOCK_BYTES = 256 << 10,
    UNCHARGED_BYTES = 16 << 10, /* so small a reply is bounded by the number of connections */
};

const char *exchange_header(const struct exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

bool exchange_header_count(const struct exchange *exchange, const char *name, uint64_t *count) {
    const char *text = exchange_header(exchange, name);
    if (text == NULL || text[0] < '0' || text[0] > '9')
        return false;
    char *end = NULL;
    *count = strtoull(text, &end, 10);
    return end[strspn(end, " \t")] == '\0';
}

void exchange_note_progress(struct exchange *exchange) {
    exchange->turn.progress_ms = uv_now(exchange->site->service->loop);
    exchange->turn.progress_bytes = 0;
    list_remove(&exchange->site->exchanges, &exchange->in_site);
    list_append(&exchange->site->exchanges, &exchange->in_site);
}

static void count_bytes(struct exchange *exchange, size_t bytes) {
    exchange->turn.progress_bytes += bytes;
    if (exchange->turn.progress_bytes >= PROGRESS_BYTES)
        exchange_note_progress(exchange);
}

void exchange_pause(struct exchange *exchange) {
    if (!exchange->turn.paused)
        MHD_suspend_connection(exchange->connection);
    exchange->turn.paused = true;
}

void exchange_resume(struct exchange *exchange) {
    if (!exchange->turn.paused)
        return;
    exchange->turn.paused = false;
    exchange_note_progress(exchange);
    MHD_resume_connection(exchange->connection);
    exchange->site->wake(exchange->site);
}

void exchange_accept(struct exchange *exchange) {
    exchange->turn.accepted = true;
    exchange->site->accepted++;
}

static size_t body_bytes(const struct reply_body *body) {
    return body->text_bytes + (body->tensor != NULL ? body->tensor->bytes : 0);
}

static ssize_t read_reply(void *context, uint64_t offset, char *block, size_t capacity) {
    struct exchange *exchange = context;
    const struct reply_body *body = &exchange->turn.body;
    size_t count = body_bytes(body) - offset < capacity ? body_bytes(body) - offset : capacity;
    size_t of_text = 0;
    if (offset < body->text_bytes) {
        of_text = body->text_bytes - offset < count ? body->text_bytes - offset : count;
        memcpy(block, body->text + offset, of_text);
    }
    if (of_text < count)
        tensor_read(body->tensor, offset + of_text - body->text_bytes, block + of_text, count - of_text);
    count_bytes(exchange, count);
    return (ssize_t)count;
}

/* A short reply leaves with its headers in one write, so that a balancer sees all of it or none, and can
 * retry it if the daemon dies. The rest go block by block, which shows progress. */
static struct MHD_Response *create_response(struct exchange *exchange) {
    struct reply_body *body = &exchange->turn.body;
    size_t bytes = body_bytes(body);
    if (bytes > PROGRESS_BYTES)
        return MHD_create_response_from_callback(bytes, bytes < BLOCK_BYTES ? bytes : BLOCK_BYTES, read_reply,
                                                 exchange, NULL);
    if (bytes > body->text_bytes) {
        char *whole = realloc(body->text, bytes);
        if (whole == NULL)
            return NULL;
        tensor_read(body->tensor, 0, whole + body->text_bytes, body->tensor->bytes);
        *body = (struct reply_body){.text = whole, .text_bytes = bytes};
    }
    return MHD_create_response_from_buffer(bytes, body->text, MHD_RESPMEM_PERSISTENT);
}

void exchange_add_header(struct exchange *exchange, const char *name, const char *value) {
    if (exchange->turn.response != NULL)
        (void)MHD_add_response_header(exchange->turn.response, name, value);
}

void exchange_reply(struct exchange *exchange, unsigned code, const char *type, struct reply_body body) {
    if (exchange->turn.code != 0) {
        free(body.text);
        return;
    }
    exchange->turn.code = code;
    exchange->turn.body = body;
    if (body.text != NULL)
        exchange->turn.response = create_response(exchange);
    exchange_add_header(exchange, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (exchange->site->service->status > HEALTH_READY)
        exchange_add_header(exchange, MHD_HTTP_HEADER_CONNECTION, "close");
    exchange_resume(exchange);
}

static bool charge(struct exchange *exchange, enum budget_account account, size_t bytes,
                   struct error *error) {
    if (!budget_take(&exchange->site->service->budget, account, bytes, error))
        return false;
    exchange->turn.account = account;
    exchange->turn.charged_bytes = bytes;
    return true;
}

void exchange_reply_text(struct exchange *exchange, unsigned code, const char *type, char *text) {
    size_t bytes = text != NULL ? strlen(text) : 0;
    struct error error;
    if (bytes > UNCHARGED_BYTES && exchange->turn.code == 0 &&
        !charge(exchange, BUDGET_BUFFERS, bytes, &error) &&
        !charge(exchange, BUDGET_RESERVE, bytes, &error)) {
        free(text);
        exchange_reply_error(exchange, MHD_HTTP_SERVICE_UNAVAILABLE, &error);
        return;
    }
    exchange_reply(exchange, code, type, (struct reply_body){.text = text, .text_bytes = bytes});
}

static char *dump(json_t *json) {
    char *text = json_dumps(json, JSON_COMPACT | JSON_REAL_PRECISION(6));
    json_decref(json);
    return text;
}

void exchange_reply_json(struct exchange *exchange, unsigned code, json_t *json) {
    exchange_reply_text(exchange, code, "application/json", dump(json));
}

static unsigned code_for(enum status status) {
    switch (status) {
    case STATUS_TOO_LARGE: return 413;
    case STATUS_UNKNOWN_MATRIX: return MHD_HTTP_NOT_FOUND;
    case STATUS_VERSION_MISMATCH: return MHD_HTTP_CONFLICT;
    case STATUS_FORBIDDEN: return MHD_HTTP_FORBIDDEN;
    case STATUS_TIMEOUT: return MHD_HTTP_GATEWAY_TIMEOUT;
    default: return status_worth_retry(status) ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_BAD_REQUEST;
    }
}

void exchange_reply_error(struct exchange *exchange, unsigned code, const struct error *error) {
    char message[ERROR_MESSAGE_BYTES];
    (void)log_escape(error->message, message, sizeof message);
    char *text = dump(json_pack("{s:s, s:s, s:b}", "error", message, "code", status_name(error->status),
                                "retry", status_worth_retry(error->status)));
    exchange_reply(exchange, code != 0 ? code : code_for(error->status), "application/json",
                   (struct reply_body){.text = text, .text_bytes = text != NULL ? strlen(text) : 0});
}

static bool queue_reply(struct exchange *exchange) {
    struct exchange_turn *turn = &exchange->turn;
    turn->queued = true;
    exchange_note_progress(exchange);
    return turn->response != NULL &&
           MHD_queue_response(exchange->connection, turn->code, turn->response) == MHD_YES;
}

/* Most clients send the whole body before they read, and would see only a reset after an early reply. */
bool exchange_begin_body(struct exchange *exchange) {
    if (exchange->turn.code == 0)
        return true;
    uint64_t declared_bytes = 0;
    bool too_long = exchange_header_count(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH, &declared_bytes) &&
                    declared_bytes > exchange->turn.body_limit_bytes;
    if (too_long || exchange_header(exchange, MHD_HTTP_HEADER_EXPECT) != NULL)
        return queue_reply(exchange);
    return true;
}

bool exchange_advance(struct exchange *exchange, const char *bytes, size_t *count) {
    struct exchange_turn *turn = &exchange->turn;
    if (*count > 0) {
        size_t taken = turn->code == 0 ? turn->reader->take(turn->reader, bytes, *count) : *count;
        *count -= taken;
        turn->received_bytes += taken;
        count_bytes(exchange, taken);
        return turn->paused || turn->received_bytes <= turn->body_limit_bytes;
    }
    if (turn->code == 0)
        turn->reader->end(turn->reader);
    return turn->code == 0 || turn->queued || queue_reply(exchange);
}

void exchange_finish(struct exchange *exchange) {
    struct exchange_turn *turn = &exchange->turn;
    if (turn->response != NULL)
        MHD_destroy_response(turn->response);
    free(turn->body.text);
    if (turn->charged_bytes > 0)
        budget_give(&exchange->site->service->budget, turn->account, turn->charged_bytes);
    if (turn->reader != NULL)
        turn->reader->leave(turn->reader);
    if (turn->accepted)
        exchange->site->accepted--;
    *turn = (struct exchange_turn){0};
}

void exchange_hang_up(struct exchange *exchange) {
    const union MHD_ConnectionInfo *info =
        MHD_get_connection_info(exchange->connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    exchange->closing = true;
    (void)shutdown(info->connect_fd, SHUT_RDWR);
}
