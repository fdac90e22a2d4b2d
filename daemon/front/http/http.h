/* The HTTP server: health, metrics and KServe, run by libmicrohttpd on the loop. main.c owns it.
 * Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_HTTP_H
#define DAEMON_FRONT_HTTP_HTTP_H

#include "daemon/front/http/visit.h"

enum {
    HTTP_CONNECTIONS_MAX = 1024, /* past this, the one that has been quiet for longest is closed */
    HTTP_PRODUCTS_MAX = 960,     /* infer requests at once, which leaves connections for health */
};

struct http;

/* Checks the address and the token as http_start does, without listening. */
MUST_CHECK bool http_check(const struct options *options, struct error *error);
/* If it sets `*http`, that must be stopped, even after a failure. */
MUST_CHECK bool http_start(struct service *service, dispatch_fn *dispatch, struct http **http,
                           struct error *error);

/* Answers every waiting request with `error` now, whether or not the engine ever completes it. */
void http_fail(struct http *http, const struct error *error);

/* True once every accepted request has been answered. While the service drains, the server ends the loop's
 * turn whenever this or http_is_idle may have changed. */
bool http_is_drained(const struct http *http);

/* Stops listening and closes every connection. It may be freed once it is idle, which is when the engine has
 * handed back all that it had. */
void http_stop(struct http *http);
bool http_is_idle(const struct http *http);
void http_free(struct http *http);

#endif
