/* Parses a frame's line into its exchange. Any one thread at a time; needs no socket. */
#ifndef DAEMON_FRONT_SOCKET_HEADER_H
#define DAEMON_FRONT_SOCKET_HEADER_H

#include "daemon/front/exchange.h"
#include "proto/frame_outline.h"

/* Digits of the remembered text that the next line may replace with any other count. */
struct header_blank {
    uint16_t start, end;
    uint16_t member; /* the offset in `struct frame` of the 64-bit number that they give */
};

/* A connection's last header. Most clients send the same one again and again, but for its id and where its
 * tensors lie, and parsing it is the largest part of a small request's cost outside the kernel. It starts
 * zeroed. */
struct header_memo {
    char text[384];
    size_t bytes;
    struct header_blank blanks[5];
    size_t blank_count;
    struct frame frame;
};

/* Sets the exchange's frame and operation, or its error. False if the line does not even say where the next
 * frame starts. The outcome is the same with any `memo`, or with NULL. */
MUST_CHECK bool header_parse(struct exchange *exchange, const char *text, size_t bytes,
                             struct header_memo *memo);

/* For a line that could not be held or parsed: sets only the frame's `id` and `bytes`. False as above. */
MUST_CHECK bool header_parse_outline(struct frame *frame, const struct frame_outline *outline);

#endif
