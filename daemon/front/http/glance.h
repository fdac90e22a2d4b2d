/* A look at the next request on a connection, which takes nothing from it. It only picks the way that the
 * request goes, and is never trusted with where a body ends. A plain value. Any thread. */
#ifndef DAEMON_FRONT_HTTP_GLANCE_H
#define DAEMON_FRONT_HTTP_GLANCE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GLANCE_BYTES = 2048,
    GLANCE_ITEMS_MAX =
        64, /* headers, cookies and query arguments, each of which costs libmicrohttpd memory */
};

struct glance {
    char text[GLANCE_BYTES];
    size_t head_bytes;
    uint64_t body_bytes;
};

/* Each is true for a POST with a Content-Length, whose head is within those limits and has come whole. The
 * first looks at `bytes` of `text`, and the second fills that from a socket that does not block. */
bool glance_read(struct glance *glance, size_t bytes);
bool glance_peek(struct glance *glance, int fd);

/* After a success. */
bool glance_starts_with(const struct glance *glance, const char *start);

#endif
