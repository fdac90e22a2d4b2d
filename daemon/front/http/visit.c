#include "daemon/front/http/visit.h"

#include <stdlib.h>
#include <string.h>

#include "proto/arithmetic.h"

enum {
    BLOCK_BYTES = 256 << 10,
    BLOCKS_IN_BUDGET = 256,     /* under a small limit blocks are smaller, down to VISIT_PROGRESS_BYTES */
    UNCHARGED_BYTES = 16 << 10, /* so small a reply is bounded by the number of connections */
};

struct visit *visit_create(struct site *site, struct carrier *carrier, struct MHD_Connection *connection,
                           int fd) {
    struct visit *visit = malloc(sizeof *visit);
    if (visit == NULL)
        return NULL;
    *visit = (struct visit){
        .site = site, .carrier = carrier, .fd = fd, .copy_fd = -1, .connection = connection, .holders = 1};
    list_append(&site->visits, &visit->in_site);
    site->connections++;
    return visit;
}

void visit_drop_holder(struct visit *visit) {
    if (--visit->holders > 0)
        return;
    visit_finish(visit);
    list_remove(&visit->site->visits, &visit->in_site);
    visit->site->connections--;
    free(visit);
}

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

void visit_count_bytes(struct visit *visit, size_t bytes) {
    visit->turn.progress_bytes += bytes;
    if (visit->turn.progress_bytes >= VISIT_PROGRESS_BYTES)
        visit_note_progress(visit);
}

void visit_count_received(struct visit *visit, size_t bytes) {
    visit->turn.received_bytes += bytes;
    visit_count_bytes(visit, bytes);
}

void visit_excuse(struct visit *visit, uint64_t ms) {
    visit->turn.progress_ms = least(visit->turn.progress_ms + ms, uv_now(visit->site->service->loop));
}

void visit_pause(struct visit *visit) {
    if (visit->turn.paused)
        return;
    visit->turn.paused = true;
    visit->carrier->pause_changed(visit);
}

void visit_resume(struct visit *visit) {
    if (!visit->turn.paused)
        return;
    visit->turn.paused = false;
    visit_note_progress(visit);
    visit->carrier->pause_changed(visit);
}

void visit_accept(struct visit *visit) {
    visit->turn.accepted = true;
    visit->site->accepted++;
}

size_t visit_block_bytes(const struct site *site, uint64_t bytes) {
    uint64_t share_bytes = site->service->budget.memory_bytes / BLOCKS_IN_BUDGET;
    return least(bytes,
                 share_bytes < VISIT_PROGRESS_BYTES ? VISIT_PROGRESS_BYTES : least(share_bytes, BLOCK_BYTES));
}

void visit_add_header(struct visit *visit, const char *name, const char *value) {
    reply_add_header(&visit->turn.reply, name, value);
}

void visit_reply(struct visit *visit, unsigned code, const char *type, struct reply_body body) {
    if (visit->turn.reply.code != 0) {
        free(body.text);
        return;
    }
    visit->turn.reply = (struct reply){.code = code, .body = body};
    visit->turn.must_close = visit->site->service->status > HEALTH_READY;
    visit_add_header(visit, MHD_HTTP_HEADER_CONTENT_TYPE, type);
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
    if (bytes > UNCHARGED_BYTES && visit->turn.reply.code == 0 &&
        !charge(visit, BUDGET_BUFFERS, bytes, &error) && !charge(visit, BUDGET_RESERVE, bytes, &error)) {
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
    if (visit->turn.reply.code == 0)
        visit->turn.overloaded = error->status == STATUS_OVERLOADED && text != NULL;
    visit_reply(visit, code != 0 ? code : code_for(error->status), "application/json",
                (struct reply_body){.text = text, .text_bytes = text != NULL ? strlen(text) : 0});
}

size_t visit_offer(struct visit *visit, const char *bytes, size_t count) {
    struct visit_turn *turn = &visit->turn;
    return turn->reply.code == 0 ? turn->reader->take(turn->reader, bytes, count) : count;
}

void visit_dismiss_reader(struct visit *visit) {
    if (visit->turn.reader != NULL)
        visit->turn.reader->leave(visit->turn.reader);
    visit->turn.reader = NULL;
}

void visit_finish(struct visit *visit) {
    struct visit_turn *turn = &visit->turn;
    free(turn->reply.body.text);
    if (turn->charged_bytes > 0)
        budget_give(&visit->site->service->budget, turn->account, turn->charged_bytes);
    visit_dismiss_reader(visit);
    if (turn->accepted)
        visit->site->accepted--;
    *turn = (struct visit_turn){0};
    visit->idle_since_ms = uv_now(visit->site->service->loop);
}

void visit_hang_up(struct visit *visit) {
    visit->closing = true;
    visit->carrier->hang_up(visit);
}

void visit_inspect(struct visit *visit) {
    const struct visit_turn *turn = &visit->turn;
    const struct service *service = visit->site->service;
    if (turn->paused || !visit->carrier->awaits_client(visit))
        return;
    if (turn->begun && !visit->closing &&
        uv_now(service->loop) - turn->progress_ms >= service->options->limits.stall_ms) {
        log_line(LEVEL_WARNING, "closing an HTTP connection that stalled in mid-%s (limits.stall_ms)",
                 turn->replying ? "reply" : "request");
        visit_hang_up(visit);
    }
}
