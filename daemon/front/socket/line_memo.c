#include "daemon/front/socket/line_memo.h"

#include <string.h>

enum { ID_DIGITS_MAX = 15 }; /* few enough to be exact however the line's numbers were parsed */

/* The length of a leading `{"id":123,`, or 0. */
static size_t read_leading_id(const char *text, size_t bytes, int64_t *id) {
    static const char key[] = "{\"id\":";
    size_t first = sizeof key - 1;
    if (bytes <= first || memcmp(text, key, first) != 0)
        return 0;
    first += text[first] == ' ';
    size_t end = first;
    for (; end < bytes && end - first < ID_DIGITS_MAX && text[end] >= '0' && text[end] <= '9'; end++)
        *id = *id * 10 + (text[end] - '0');
    bool is_number = end == first + 1 || (end > first && text[first] != '0');
    return is_number && end < bytes && text[end] == ',' ? end + 1 : 0;
}

void line_memo_parse(struct line_memo *memo, struct line *line, const char *text, size_t bytes,
                     struct budget *budget) {
    int64_t id = 0;
    size_t id_bytes = read_leading_id(text, bytes, &id), rest_bytes = bytes - id_bytes;
    bool numbered = id_bytes > 0;
    if (rest_bytes > 0 && rest_bytes == memo->bytes && numbered == memo->numbered &&
        memcmp(text + id_bytes, memo->text, rest_bytes) == 0) {
        line->verdict = LINE_VALID;
        line->frame = memo->frame;
        line->values = NULL;
        line->value_bytes = 0;
        if (numbered)
            line->frame.id.number = id;
        return;
    }
    line_parse(line, text, bytes, budget);
    if (line->verdict != LINE_VALID || frame_has(&line->frame, FIELD_A) || rest_bytes > sizeof memo->text)
        return;
    memcpy(memo->text, text + id_bytes, rest_bytes);
    memo->bytes = rest_bytes;
    memo->numbered = numbered;
    memo->frame = line->frame;
}
