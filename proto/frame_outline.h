/* The top level of a frame's line, with every list and object inside it emptied. A line that there is no
 * memory to hold or parse still gives up its `id` and `bytes` this way, so that it can be refused and the
 * next frame found. The caller owns the outline, which starts zeroed. Any thread. */
#ifndef PROTO_FRAME_OUTLINE_H
#define PROTO_FRAME_OUTLINE_H

#include <stdbool.h>
#include <stddef.h>

struct frame_outline {
    char text[2048]; /* cut short, and so no JSON, if the top level alone is longer */
    size_t bytes;
    size_t line_bytes; /* fed so far */
    size_t depth;
    bool in_string, escaped;
};

/* Takes the line's next bytes, in pieces of any size. */
void frame_outline_feed(struct frame_outline *outline, const char *text, size_t bytes);

#endif
