/* The Unix-socket server: its listener and its connections. main.c owns it. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_SERVER_H
#define DAEMON_FRONT_SOCKET_SERVER_H

#include <stddef.h>

#include "proto/status.h"

struct options;
struct server;
struct service;

typedef void server_done_fn(void *context);

/* What can be checked of the socket's options without listening: its path and the groups. */
MUST_CHECK bool server_check(const struct options *options, struct error *error);

/* Listens on `inherited_fd`, or with -1 on the configured path. Until the service is ready it answers
 * `health` and `stats`, and needs only the service's loop, options, budget and mailbox. */
MUST_CHECK bool server_start(struct service *service, int inherited_fd, struct server **server,
                             struct error *error);

/* Answers every waiting request with `error` now, whether or not the engine ever completes it. */
void server_fail(struct server *server, const struct error *error);

/* Once the service is draining or has failed: calls `drained`, on a later turn of the loop, when every
 * accepted request has been answered. The caller times limits.drain_ms, and may stop without waiting. */
void server_drain(struct server *server, server_done_fn *drained, void *context);

/* Closes the listener, removes the socket file if it is still ours, and closes every connection, all at once.
 * Calls `stopped` on a later turn, with the server freed, when the engine and the loader have handed back
 * everything of its own. With a stuck engine that is never. */
void server_stop(struct server *server, server_done_fn *stopped, void *context);

size_t server_connections(const struct server *server);

#endif
