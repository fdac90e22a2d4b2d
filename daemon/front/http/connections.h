/* The open HTTP connections, each served by a thread of libmicrohttpd's. That times only silence, in
 * whole seconds, so this ends those that stall or must make room, by shutting their sockets. Any thread. */
#ifndef DAEMON_FRONT_HTTP_CONNECTIONS_H
#define DAEMON_FRONT_HTTP_CONNECTIONS_H

#include <pthread.h>

#include "daemon/front/json/text.h"
#include "daemon/front/service.h"

enum http_phase {
    HTTP_NEW,     /* no request line has come yet */
    HTTP_IDLE,    /* between requests, for as long as the client likes */
    HTTP_READING, /* the daemon waits for more of a request */
    HTTP_SERVING, /* the client waits for the daemon */
    HTTP_SENDING, /* the daemon waits for the client to take a reply */
};

struct http_connections {
    struct service *service;
    size_t most; /* past this, the one that has been quiet for longest is ended */
    pthread_mutex_t lock;
    size_t ended_count; /* and not yet removed */
    struct list open;   /* that one first */
};

struct http_connection;

/* NULL if memory ran out. `fd` stays open until the removal. */
struct http_connection *http_connection_add(struct http_connections *all, int fd);
void http_connection_remove(struct http_connection *connection);

/* False if it has been ended, and must be sent nothing more. */
bool http_connection_enter(struct http_connection *connection, enum http_phase phase);
/* Its own thread, after a reply. True while another request is likely and has not come. */
bool http_connection_expects_request(const struct http_connection *connection);
/* The error with which its request was ended, or STATUS_OK. */
enum status http_connection_outcome(struct http_connection *connection);

/* Loop thread. Ends those that have stalled or, with `stopping`, all. */
void http_connections_check(struct http_connections *all, bool stopping);

/* The body of every HTTP error. */
void http_write_error(struct text *text, const struct error *error);

#endif
