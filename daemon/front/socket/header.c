#include "daemon/front/socket/header.h"

#include <string.h>

#include "daemon/front/json/document.h"
#include "daemon/front/ops/ops.h"

enum { DIGITS_MAX = 15 }; /* few enough to be exact however the line's numbers were parsed */

/* The numbers that are valid whatever their value, until the request is checked against its regions. */
static const struct {
    const char *parent, *key;
    size_t member;
} variables[] = {
    {"", "\"id\"", offsetof(struct frame, id.number)},
    {"\"in\"", "\"region\"", offsetof(struct frame, in.region)},
    {"\"in\"", "\"offset\"", offsetof(struct frame, in.offset)},
    {"\"out\"", "\"region\"", offsetof(struct frame, out.region)},
    {"\"out\"", "\"offset\"", offsetof(struct frame, out.offset)},
};

/* The end of the digits at `text` if they are a count as JSON writes one, else NULL. */
static const char *read_count(const char *text, const char *end, uint64_t *count) {
    const char *at = text;
    for (*count = 0; at < end && at - text < DIGITS_MAX && *at >= '0' && *at <= '9'; at++)
        *count = *count * 10 + (uint64_t)(*at - '0');
    bool is_count = at == text + 1 || (at > text && *text != '0');
    return is_count && at < end && (*at == ',' || *at == '}') ? at : NULL;
}

static bool is_key(const char *key, const char *name) {
    return *name == '\0' ? *key == '\0' : strncmp(key, name, strlen(name)) == 0;
}

static void note_blank(struct header_memo *memo, const char *parent, const char *key, const char *digits) {
    uint64_t count = 0;
    const char *end = read_count(digits, memo->text + memo->bytes, &count);
    for (size_t i = 0; end != NULL && i < COUNT_OF(variables); i++)
        if (is_key(parent, variables[i].parent) && is_key(key, variables[i].key))
            memo->blanks[memo->blank_count++] = (struct header_blank){
                (uint16_t)(digits - memo->text), (uint16_t)(end - memo->text), (uint16_t)variables[i].member};
}

/* The text is a valid request with no escapes. So quotes pair up, no key repeats, objects nest only one deep,
 * and the last string before a colon is its key. */
static void find_blanks(struct header_memo *memo) {
    const char *end = memo->text + memo->bytes;
    const char *parent = "", *key = "";
    for (const char *at = memo->text; at < end; at++) {
        if (*at == '"') {
            key = at;
            at = memchr(at + 1, '"', (size_t)(end - at - 1));
        } else if (*at == '{') {
            parent = key;
        } else if (*at == '}') {
            parent = "";
        } else if (*at == ':') {
            note_blank(memo, parent, key, at + 1 + (at[1] == ' '));
        }
    }
}

static bool match_memo(const struct header_memo *memo, const char *text, const char *end,
                       struct frame *frame) {
    uint64_t counts[COUNT_OF(memo->blanks)];
    size_t from = 0;
    for (size_t i = 0; i < memo->blank_count; from = memo->blanks[i++].end) {
        size_t fixed = memo->blanks[i].start - from;
        if ((size_t)(end - text) < fixed || memcmp(text, memo->text + from, fixed) != 0)
            return false;
        text = read_count(text + fixed, end, &counts[i]);
        if (text == NULL)
            return false;
    }
    if (memo->bytes == 0 || (size_t)(end - text) != memo->bytes - from ||
        memcmp(text, memo->text + from, memo->bytes - from) != 0)
        return false;
    *frame = memo->frame;
    for (size_t i = 0; i < memo->blank_count; i++)
        memcpy((char *)frame + memo->blanks[i].member, &counts[i], sizeof counts[i]);
    return true;
}

static void remember(struct header_memo *memo, const char *text, size_t bytes, const struct frame *frame) {
    _Static_assert(COUNT_OF(variables) == COUNT_OF(memo->blanks), "each variable is given at most once");
    memcpy(memo->text, text, bytes);
    memo->bytes = bytes;
    memo->frame = *frame;
    memo->blank_count = 0;
    if (memchr(text, '\\', bytes) == NULL)
        find_blanks(memo);
}

bool header_parse_outline(struct frame *frame, const struct frame_outline *outline) {
    struct document document;
    struct error other; /* the line is refused already, whatever else is wrong with it */
    bool found = document_parse(&document, outline->text, outline->bytes, false, &other) &&
                 (frame_decode(document.root, document.integers_are_reals, frame, &other) ||
                  other.status != STATUS_BAD_FRAME);
    document_release(&document);
    return found;
}

bool header_parse(struct exchange *exchange, const char *text, size_t bytes, struct header_memo *memo) {
    struct frame *frame = &exchange->frame;
    if (memo != NULL && match_memo(memo, text, text + bytes, frame)) {
        exchange_decode(exchange, ops_find(frame->op), NULL);
        return true;
    }
    struct document document;
    bool parsed = document_parse(&document, text, bytes, false, &exchange->error);
    bool valid = parsed &&
                 frame_decode(document.root, document.integers_are_reals, frame, &exchange->error) &&
                 exchange_decode(exchange, ops_find(frame->op), document.root);
    document_release(&document);
    /* Only where the frame holds all that the line says. */
    if (valid && memo != NULL && bytes <= sizeof memo->text && !frame_has(frame, FIELD_A) &&
        (frame->op == OP_GEMM || exchange->operation->decode == NULL))
        remember(memo, text, bytes, frame);
    if (parsed || exchange->error.status == STATUS_BAD_FRAME)
        return exchange->error.status != STATUS_BAD_FRAME;
    struct frame_outline outline = {0};
    frame_outline_feed(&outline, text, bytes);
    return header_parse_outline(frame, &outline);
}
