/* Pieces of error messages: bounded lists, and the valid name nearest to a misspelt one. Any thread. */
#ifndef PROTO_MESSAGE_H
#define PROTO_MESSAGE_H

#include <stddef.h>

#include "proto/attributes.h"

/* Starts zeroed. Items that no longer fit are only counted. */
struct message_list {
    char text[1024];
    size_t used, count, left_out;
};

PRINTF_LIKE(2) void message_list_add(struct message_list *list, const char *format, ...);
/* "a, b, c", or "a, b and 7 more". */
const char *message_list_text(struct message_list *list);

/* Starts as `{.word = word}`. The names offered must outlive it. */
struct nearest {
    const char *word;
    const char *name; /* the best so far */
    size_t distance;
};

void nearest_offer(struct nearest *nearest, const char *name);

#endif
