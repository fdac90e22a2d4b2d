/* The Unix-socket server: its listener and its connections. main.c owns it. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_SERVER_H
#define DAEMON_FRONT_SOCKET_SERVER_H

#include "daemon/front/socket/connection.h"
#include "daemon/front/socket/socket_file.h"

struct server {
    struct connection_table table;
    int fd;
    bool inherited; /* from the service manager, which keeps it listening across restarts */
    struct socket_file file;
    uv_poll_t poll;
    uv_timer_t pause;
};

/* Listens on `inherited_fd`, or with -1 on the configured path. */
MUST_CHECK bool server_start(struct server *server, struct service *service, int inherited_fd,
                             struct error *error);
/* For a drain. Clients of an inherited socket are left waiting in its queue for the next daemon. */
void server_drain(struct server *server);
/* Closes the listener, removes the socket file if it is still ours, and stops every connection with `error`.
 * They are freed once the engine and the loader have handed back all that is theirs. */
void server_stop(struct server *server, const struct error *error);

#endif
