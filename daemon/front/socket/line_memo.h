/* A connection's last header. Most clients send the same one again and again, but for its id and where its
 * tensors lie, and parsing it is the largest part of a small request's cost outside the kernel. The
 * connection owns the memo, which starts zeroed. Any one thread. */
#ifndef DAEMON_FRONT_SOCKET_LINE_MEMO_H
#define DAEMON_FRONT_SOCKET_LINE_MEMO_H

#include "daemon/front/socket/line.h"

/* Digits of the remembered text that the next line may replace with any other count. */
struct line_blank {
    uint16_t start, end;
    uint16_t member; /* the offset in `struct frame` of the 64-bit number that they give */
};

struct line_memo {
    char text[384];
    size_t bytes;
    struct line_blank blanks[5];
    size_t blank_count;
    struct frame frame;
};

/* Gives exactly what line_parse does. */
void line_memo_parse(struct line_memo *memo, struct line *line, const char *text, size_t bytes,
                     struct budget *budget);

#endif
