#include "daemon/front/http/visit.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/http/leftover.h"
#include "proto/arithmetic.h"

enum {
    PROGRESS_BYTES = 64 << 10,
    BLOCK_BYTES = 256 << 10,
    BLOCKS_IN_BUDGET = 256,     /* under a small limit blocks are smaller, down to PROGRESS_BYTES */
    UNCHARGED_BYTES = 16 << 10, /* so small a reply is bounded by the number of connections */
};

const char *visit_header(const struct visit *visit, const char *name) {
    return MHD_lookup_connection_value(visit->connection, MHD_HEADER_KIND, name);
}

bool visit_header_count(const struct visit *visit, const char *name, uint64_t *count) {
    const char *text = visit_header(visit, name);
    if (text == NULL || text[0] < '0' || text[0] > '9')
        return false;
    char *end = NULL;
    *count = strtoull(text, &end, 10);
    return end[strspn(end, " \t")] == '\0';
}

void visit_note_progress(struct visit *visit) {
    visit->turn.progress_ms = uv_now(visit->site->service->loop);
    visit->turn.progress_bytes = 0;
    list_remove(&visit->site->visits, &visit->in_site);
    list_append(&visit->site->visits, &visit->in_site);
}

static void count_bytes(struct visit *visit, size_t bytes) {
    visit->turn.progress_bytes += bytes;
    if (visit->turn.progress_bytes >= PROGRESS_BYTES)
        visit_note_progress(visit);
}

void visit_pause(struct visit *visit) {
    if (!visit->turn.paused)
        MHD_suspend_connection(visit->connection);
    visit->turn.paused = true;
}

void visit_resume(struct visit *visit) {
    if (!visit->turn.paused)
        return;
    visit->turn.paused = false;
    visit_note_progress(visit);
    MHD_resume_connection(visit->connection);
    visit->site->wake(visit->site);
}

void visit_accept(struct visit *visit) {
    visit->turn.accepted = true;
    visit->site->accepted++;
}

static size_t body_bytes(const struct reply_body *body) {
    return body->text_bytes + (body->tensor != NULL ? body->tensor->bytes : 0);
}

static ssize_t read_reply(void *context, uint64_t offset, char *block, size_t capacity) {
    struct visit *visit = context;
    const struct reply_body *body = &visit->turn.body;
    size_t count = body_bytes(body) - offset < capacity ? body_bytes(body) - offset : capacity;
    size_t of_text = 0;
    if (offset < body->text_bytes) {
        of_text = body->text_bytes - offset < count ? body->text_bytes - offset : count;
        memcpy(block, body->text + offset, of_text);
    }
    if (of_text < count)
        tensor_read(body->tensor, offset + of_text - body->text_bytes, block + of_text, count - of_text);
    count_bytes(visit, count);
    return (ssize_t)count;
}

size_t visit_block_bytes(const struct site *site, uint64_t bytes) {
    uint64_t share_bytes = site->service->budget.memory_bytes / BLOCKS_IN_BUDGET;
    return least(bytes, share_bytes < PROGRESS_BYTES ? PROGRESS_BYTES : least(share_bytes, BLOCK_BYTES));
}

/* A short reply leaves with its headers in one write, so that a balancer sees all of it or none, and can
 * retry it if the daemon dies. The rest go block by block, which shows progress. */
static struct MHD_Response *create_response(struct visit *visit) {
    struct reply_body *body = &visit->turn.body;
    size_t bytes = body_bytes(body);
    if (bytes > PROGRESS_BYTES)
        return MHD_create_response_from_callback(bytes, visit_block_bytes(visit->site, bytes), read_reply,
                                                 visit, NULL);
    if (bytes > body->text_bytes) {
        char *whole = realloc(body->text, bytes);
        if (whole == NULL)
            return NULL;
        tensor_read(body->tensor, 0, whole + body->text_bytes, body->tensor->bytes);
        *body = (struct reply_body){.text = whole, .text_bytes = bytes};
    }
    return MHD_create_response_from_buffer(bytes, body->text, MHD_RESPMEM_PERSISTENT);
}

void visit_add_header(struct visit *visit, const char *name, const char *value) {
    if (visit->turn.response != NULL)
        (void)MHD_add_response_header(visit->turn.response, name, value);
}

void visit_reply(struct visit *visit, unsigned code, const char *type, struct reply_body body) {
    if (visit->turn.code != 0) {
        free(body.text);
        return;
    }
    visit->turn.code = code;
    visit->turn.body = body;
    if (body.text != NULL)
        visit->turn.response = create_response(visit);
    visit_add_header(visit, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (visit->site->service->status > HEALTH_READY)
        visit_add_header(visit, MHD_HTTP_HEADER_CONNECTION, "close");
    visit_resume(visit);
}

static bool charge(struct visit *visit, enum budget_account account, size_t bytes, struct error *error) {
    if (!budget_take(&visit->site->service->budget, account, bytes, error))
        return false;
    visit->turn.account = account;
    visit->turn.charged_bytes = bytes;
    return true;
}

void visit_reply_text(struct visit *visit, unsigned code, const char *type, char *text) {
    size_t bytes = text != NULL ? strlen(text) : 0;
    struct error error;
    if (bytes > UNCHARGED_BYTES && visit->turn.code == 0 && !charge(visit, BUDGET_BUFFERS, bytes, &error) &&
        !charge(visit, BUDGET_RESERVE, bytes, &error)) {
        free(text);
        visit_reply_error(visit, MHD_HTTP_SERVICE_UNAVAILABLE, &error);
        return;
    }
    visit_reply(visit, code, type, (struct reply_body){.text = text, .text_bytes = bytes});
}

static char *dump(json_t *json) {
    char *text = json_dumps(json, JSON_COMPACT | JSON_REAL_PRECISION(6));
    json_decref(json);
    return text;
}

void visit_reply_json(struct visit *visit, unsigned code, json_t *json) {
    visit_reply_text(visit, code, "application/json", dump(json));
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

void visit_reply_error(struct visit *visit, unsigned code, const struct error *error) {
    char message[ERROR_MESSAGE_BYTES];
    (void)log_escape(error->message, message, sizeof message);
    char *text = dump(json_pack("{s:s, s:s, s:b}", "error", message, "code", status_name(error->status),
                                "retry", status_worth_retry(error->status)));
    if (visit->turn.code == 0)
        visit->turn.overloaded = error->status == STATUS_OVERLOADED && text != NULL;
    visit_reply(visit, code != 0 ? code : code_for(error->status), "application/json",
                (struct reply_body){.text = text, .text_bytes = text != NULL ? strlen(text) : 0});
}

static bool queue_reply(struct visit *visit) {
    struct visit_turn *turn = &visit->turn;
    turn->queued = true;
    visit_note_progress(visit);
    return turn->response != NULL &&
           MHD_queue_response(visit->connection, turn->code, turn->response) == MHD_YES;
}

/* Most clients send the whole body before they read, and would see only a reset after an early reply. */
bool visit_begin_body(struct visit *visit) {
    if (visit->turn.code == 0)
        return true;
    uint64_t declared_bytes = 0;
    bool too_long = visit_header_count(visit, MHD_HTTP_HEADER_CONTENT_LENGTH, &declared_bytes) &&
                    declared_bytes > visit->turn.body_limit_bytes;
    if (too_long || visit_header(visit, MHD_HTTP_HEADER_EXPECT) != NULL)
        return queue_reply(visit);
    return true;
}

/* After a piece of the body. If more is to come, the library has read nothing beyond that piece. */
static bool answer_early(struct visit *visit) {
    const struct visit_turn *turn = &visit->turn;
    uint64_t body_bytes = turn->body_limit_bytes;
    bool exact = visit_header(visit, MHD_HTTP_HEADER_TRANSFER_ENCODING) == NULL &&
                 visit_header_count(visit, MHD_HTTP_HEADER_CONTENT_LENGTH, &body_bytes);
    /* A body in chunks loses its connection this way, so it must first prove to be long. */
    if (body_bytes <= turn->received_bytes + DISCARD_LEAST_BYTES ||
        (!exact && turn->received_bytes <= DISCARD_LEAST_BYTES))
        return false;
    visit->taken_over = leftover_take_over(visit, body_bytes - turn->received_bytes, exact);
    visit->closing |= visit->taken_over;
    return visit->taken_over;
}

bool visit_advance(struct visit *visit, const char *bytes, size_t *count) {
    struct visit_turn *turn = &visit->turn;
    if (*count > 0) {
        size_t taken = turn->code == 0 ? turn->reader->take(turn->reader, bytes, *count) : *count;
        *count -= taken;
        turn->received_bytes += taken;
        count_bytes(visit, taken);
        if (turn->overloaded && turn->may_answer_early && *count == 0 && answer_early(visit))
            return false;
        return turn->paused || turn->received_bytes <= turn->body_limit_bytes;
    }
    if (turn->code == 0)
        turn->reader->end(turn->reader);
    return turn->code == 0 || turn->queued || queue_reply(visit);
}

void visit_finish(struct visit *visit) {
    struct visit_turn *turn = &visit->turn;
    if (turn->response != NULL)
        MHD_destroy_response(turn->response);
    free(turn->body.text);
    if (turn->charged_bytes > 0)
        budget_give(&visit->site->service->budget, turn->account, turn->charged_bytes);
    if (turn->reader != NULL)
        turn->reader->leave(turn->reader);
    if (turn->accepted)
        visit->site->accepted--;
    *turn = (struct visit_turn){0};
}

int visit_descriptor(const struct visit *visit) {
    return MHD_get_connection_info(visit->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

void visit_hang_up(struct visit *visit) {
    visit->closing = true;
    (void)shutdown(visit_descriptor(visit), SHUT_RDWR);
}

void visit_inspect(struct visit *visit) {
    const struct visit_turn *turn = &visit->turn;
    const struct service *service = visit->site->service;
    if (turn->paused || visit->taken_over)
        return;
    /* libmicrohttpd's epoll is edge-triggered and it stops at a short read, so it misses an end of file that
     * came with the last bytes. A shutdown makes a new edge. */
    struct pollfd peer = {.fd = visit_descriptor(visit), .events = POLLRDHUP};
    if (poll(&peer, 1, 0) > 0)
        (void)shutdown(peer.fd, SHUT_RD);
    if (turn->begun && !visit->closing &&
        uv_now(service->loop) - turn->progress_ms >= service->options->limits.stall_ms) {
        log_line(LEVEL_WARNING, "closing an HTTP connection that stalled in mid-%s (limits.stall_ms)",
                 turn->queued ? "reply" : "request");
        visit_hang_up(visit);
    }
}
