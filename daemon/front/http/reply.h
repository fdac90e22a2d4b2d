/* An HTTP reply, as a run of bytes that either libmicrohttpd or a detour sends. Its visit owns it. Any one
 * thread may read it. */
#ifndef DAEMON_FRONT_HTTP_REPLY_H
#define DAEMON_FRONT_HTTP_REPLY_H

#include "daemon/front/memory/tensor.h"

enum { REPLY_HEADERS_MAX = 3, REPLY_VALUE_BYTES = 64, REPLY_HEAD_BYTES = 512 };

struct reply_body {
    char *text; /* from malloc; NULL if memory ran out, and then the connection is closed */
    size_t text_bytes;
    const struct tensor *tensor; /* follows the text, and lasts until the reader leaves; may be NULL */
};

struct reply {
    unsigned code; /* 0 until there is one */
    struct reply_header {
        const char *name;
        char value[REPLY_VALUE_BYTES];
    } headers[REPLY_HEADERS_MAX];
    size_t header_count;
    struct reply_body body;
};

/* `name` is a constant, and neither it nor `value` is a client's text. */
void reply_add_header(struct reply *reply, const char *name, const char *value);
/* The status line and the headers, with `connection` unless that is NULL. Returns their length. */
size_t reply_write_head(const struct reply *reply, const char *connection, char head[REPLY_HEAD_BYTES]);

size_t reply_body_bytes(const struct reply *reply);
/* The bytes of the body that lie together from `offset` on. */
struct iovec reply_piece(const struct reply *reply, size_t offset);
void reply_read(const struct reply *reply, size_t offset, char *into, size_t bytes);

#endif
