/* A connection's last header. Most clients send the same one again and again, with no id or a new number at
 * its start, and parsing it is the largest part of a small request's cost outside the kernel. The connection
 * owns the memo, which starts zeroed. Any one thread. */
#ifndef DAEMON_FRONT_SOCKET_LINE_MEMO_H
#define DAEMON_FRONT_SOCKET_LINE_MEMO_H

#include "daemon/front/socket/line.h"

struct line_memo {
    char text[384]; /* what followed the id */
    size_t bytes;
    bool numbered; /* it began with an id */
    struct frame frame;
};

/* Gives exactly what line_parse does. */
void line_memo_parse(struct line_memo *memo, struct line *line, const char *text, size_t bytes,
                     struct budget *budget);

#endif
