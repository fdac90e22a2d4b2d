/* One HTTP request as an exchange. Its connection's thread moves the bytes and parses the JSON, and waits
 * while the loop thread takes each step of the exchange. So only one of them uses it at a time. */
#ifndef DAEMON_FRONT_HTTP_REQUEST_H
#define DAEMON_FRONT_HTTP_REQUEST_H

#include <microhttpd.h>
#include <semaphore.h>

#include "daemon/front/exchange.h"
#include "daemon/front/http/connections.h"
#include "daemon/front/http/endpoint.h"

#define HTTP_JSON_LENGTH "Inference-Header-Content-Length"

struct http_request;

/* Gives the exchange its operation, or its error. If the operation has a `decode`, the body is its header in
 * JSON, and then `frame.bytes` of binary data. Any other body is dropped. */
typedef void http_dispatch_fn(struct http_request *request, const char *method, const char *host,
                              const char *path);

/* What a server's requests share. */
struct http_shared {
    struct endpoint endpoint;
    struct http_connections connections;
    struct user *user;
    http_dispatch_fn *dispatch;
    atomic_size_t requests, bodies; /* not yet freed; and those of them that take a body */
    uint64_t spin_ns;               /* for which a connection's thread may wait without sleeping */
    atomic_bool spinning;           /* one of the connections' threads is */
};

struct http_request {
    struct exchange exchange;
    struct session session;
    struct http_shared *shared;
    struct MHD_Connection *mhd_connection;
    struct http_connection *connection;

    /* Of the reply, for a route or an operation to set. */
    unsigned code; /* 0 for the one that fits the outcome */
    const char *content_type;
    const char *header_name; /* one more header, or NULL */
    char header_value[24];

    struct loop_task task;
    void (*step)(struct exchange *); /* what the task does */
    sem_t step_done;
    bool thread_waits; /* loop thread only */

    bool takes_body, is_short, begun;
    uint64_t json_bytes; /* 0 if the whole body is JSON */
    uint64_t received_bytes, parsed_bytes;
    struct text text; /* the JSON, or all of a short body */
};

static inline struct http_request *http_request_of(struct exchange *exchange) {
    return CONTAINER_OF(exchange, struct http_request, exchange);
}

/* NULL if the request has none of that name. */
static inline const char *http_header(const struct http_request *request, const char *name) {
    return MHD_lookup_connection_value(request->mhd_connection, MHD_HEADER_KIND, name);
}

/* `name` is a constant, and `value` is not a client's text. */
static inline void http_set_header(struct http_request *request, const char *name, const char *value) {
    request->header_name = name;
    (void)snprintf(request->header_value, sizeof request->header_value, "%s", value);
}

/* libmicrohttpd's calls for one request. False closes the connection. */

/* NULL if memory ran out. */
struct http_request *http_request_create(struct http_shared *shared, struct MHD_Connection *mhd_connection,
                                         struct http_connection *connection);
MUST_CHECK bool http_request_take_headers(struct http_request *request, const char *method,
                                          const char *target);
MUST_CHECK bool http_request_take_body(struct http_request *request, const char *bytes, size_t count);
MUST_CHECK bool http_request_take_end(struct http_request *request);
/* Its reply has left, or never will. */
void http_request_finish(struct http_request *request);

/* response.c: queues the reply of an answered exchange. */
MUST_CHECK bool http_respond(struct http_request *request, bool then_close);

#endif
