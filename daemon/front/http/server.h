/* The HTTP server: libmicrohttpd, with a thread for each connection. main.c owns it. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_SERVER_H
#define DAEMON_FRONT_HTTP_SERVER_H

#include "daemon/front/http/request.h"

/* For 1,024 connections, and those that have been ended but are not yet closed. */
enum { HTTP_DESCRIPTORS_MAX = 1280 };

struct http_server {
    struct http_shared shared;
    struct MHD_Daemon *mhd; /* NULL unless it runs */
    uv_timer_t check;
    uv_work_t stop;
};

/* `server` starts zeroed. Its connections take up to `descriptors`. */
MUST_CHECK bool http_server_start(struct http_server *server, struct service *service, size_t descriptors,
                                  http_dispatch_fn *dispatch, struct error *error);
/* Stops listening and ends every connection, if it runs, answering each request that has no reply yet. The
 * caller must then fail the exchanges that wait or run, which frees their threads. */
void http_server_stop(struct http_server *server);
/* True once it has stopped, and the engine has handed back all of its requests. */
bool http_server_is_idle(const struct http_server *server);
/* Once it is idle. */
void http_server_release(struct http_server *server);

#endif
