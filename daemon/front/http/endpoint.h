/* Where HTTP listens, and who may use it. A plain value that owns nothing. Any thread. */
#ifndef DAEMON_FRONT_HTTP_ENDPOINT_H
#define DAEMON_FRONT_HTTP_ENDPOINT_H

#include <sys/socket.h>

#include "daemon/support/options.h"

enum { ENDPOINT_TOKEN_MAX = 1024 };

struct endpoint {
    struct sockaddr_storage address;
    socklen_t address_bytes;
    char host[OPTION_TEXT_BYTES]; /* as configured, without brackets */
    bool loopback;
    char token[ENDPOINT_TOKEN_MAX + 1]; /* empty for none */
};

/* Resolves http.listen and reads http.token_file. May block. */
MUST_CHECK bool endpoint_configure(struct endpoint *endpoint, const struct options *options,
                                   struct error *error);

/* Whether products are served at all. Fails with STATUS_FORBIDDEN. */
MUST_CHECK bool endpoint_check_products(const struct endpoint *endpoint, const struct options *options,
                                        struct error *error);

/* Each takes a request's headers, NULL where absent, and fails with STATUS_FORBIDDEN. */
MUST_CHECK bool endpoint_check_origin(const struct endpoint *endpoint, const char *host, const char *origin,
                                      struct error *error);
MUST_CHECK bool endpoint_check_token(const struct endpoint *endpoint, const char *authorization,
                                     struct error *error);

#endif
