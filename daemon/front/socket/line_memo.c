#include "daemon/front/socket/line_memo.h"

#include <string.h>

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

static void note_blank(struct line_memo *memo, const char *parent, const char *key, const char *digits) {
    uint64_t count = 0;
    const char *end = read_count(digits, memo->text + memo->bytes, &count);
    for (size_t i = 0; end != NULL && i < COUNT_OF(variables); i++)
        if (is_key(parent, variables[i].parent) && is_key(key, variables[i].key))
            memo->blanks[memo->blank_count++] = (struct line_blank){
                (uint16_t)(digits - memo->text), (uint16_t)(end - memo->text), (uint16_t)variables[i].member};
}

/* The text is a valid request with no escapes. So quotes pair up, no key repeats, objects nest only one deep,
 * and the last string before a colon is its key. */
static void find_blanks(struct line_memo *memo) {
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

static bool recall(const struct line_memo *memo, const char *text, const char *end, struct frame *frame) {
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

void line_memo_parse(struct line_memo *memo, struct line *line, const char *text, size_t bytes,
                     struct budget *budget) {
    _Static_assert(COUNT_OF(variables) == COUNT_OF(memo->blanks), "each variable is given at most once");
    if (recall(memo, text, text + bytes, &line->frame)) {
        line->verdict = LINE_VALID;
        line->values = NULL;
        line->value_bytes = 0;
        return;
    }
    line_parse(line, text, bytes, budget);
    if (line->verdict != LINE_VALID || frame_has(&line->frame, FIELD_A) || bytes > sizeof memo->text)
        return;
    memcpy(memo->text, text, bytes);
    memo->bytes = bytes;
    memo->frame = line->frame;
    memo->blank_count = 0;
    if (memchr(text, '\\', bytes) == NULL)
        find_blanks(memo);
}
