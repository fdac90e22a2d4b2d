/* One frame's line, parsed: its header, and its JSON rows as f32. The caller owns it. Any one thread at a
 * time; needs no socket. */
#ifndef DAEMON_FRONT_SOCKET_LINE_H
#define DAEMON_FRONT_SOCKET_LINE_H

#include "daemon/front/memory/budget.h"
#include "proto/frame.h"

enum line_verdict {
    LINE_VALID,
    LINE_REFUSED, /* answer with `error` and skip `frame.bytes` */
    LINE_FATAL,   /* answer with `error` and close, because the next frame cannot be found */
};

struct line {
    enum line_verdict verdict;
    struct frame frame; /* with `a`, its shape is that of the rows; [0,0] for none, unless one was given */
    float *values;      /* the rows of `a`, charged to the budget */
    size_t value_bytes;
    struct error error;
};

/* Release the line whatever the verdict. */
void line_parse(struct line *line, const char *text, size_t bytes, struct budget *budget);
void line_release(struct line *line, struct budget *budget);

struct frame_outline;

/* For a line that found no memory, as `line->error` already says: learns from its outline how to go on. */
void line_refuse(struct line *line, const struct frame_outline *outline, struct budget *budget);

#endif
