#include "proto/frame_outline.h"

/* Follows the nesting, and says whether `c` belongs to the top level. */
static bool step(struct frame_outline *outline, char c) {
    if (outline->in_string) {
        outline->in_string = outline->escaped || c != '"';
        outline->escaped = !outline->escaped && c == '\\';
    } else if (c == '"') {
        outline->in_string = true;
    } else if (c == '[' || c == '{') {
        return outline->depth++ <= 1;
    } else if ((c == ']' || c == '}') && outline->depth > 0) {
        outline->depth--;
    } else if (c == ' ' && outline->bytes > 0 && outline->text[outline->bytes - 1] == ' ') {
        return false;
    }
    return outline->depth <= 1;
}

void frame_outline_feed(struct frame_outline *outline, const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        if (step(outline, text[i]) && outline->bytes < sizeof outline->text)
            outline->text[outline->bytes++] = text[i];
    }
    outline->line_bytes += bytes;
}
