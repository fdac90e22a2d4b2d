/* Accepts clients and hands them to the roster. The server owns it. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_LISTENER_H
#define DAEMON_FRONT_SOCKET_LISTENER_H

#include "daemon/front/socket/roster.h"
#include "daemon/front/socket/socket_file.h"

struct listener {
    struct roster *roster;
    int fd;
    bool inherited; /* from the service manager, which keeps it listening across restarts */
    struct socket_file file;
    int spare_fd; /* given up for a moment to refuse a client when there are no others */
    uv_poll_t poll;
    uv_timer_t pause;
    int open_handles;
    void (*closed)(struct listener *);
};

MUST_CHECK bool listener_open(struct listener *listener, struct roster *roster, int inherited_fd,
                              struct error *error);

/* For a drain. Clients of an inherited socket are left waiting in its queue for the next daemon. */
void listener_step_back(struct listener *listener);

/* Calls `closed` on a later turn of the loop. */
void listener_close(struct listener *listener, void (*closed)(struct listener *));

#endif
