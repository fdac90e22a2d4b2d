/* The open connections, and who may have one. The server owns it. Loop thread only.
 *
 * A client that comes when limits.connections is reached, or descriptors are short, is a *guest*. It is told
 * `overloaded` and closed, unless it is an administrator and asks for `reload` or `put`. */
#ifndef DAEMON_FRONT_SOCKET_ROSTER_H
#define DAEMON_FRONT_SOCKET_ROSTER_H

#include <sys/types.h>

#include "daemon/front/service.h"
#include "proto/frame.h"

struct connection;

struct roster {
    struct service *service;
    gid_t admin_group;
    int fd_limit, spare_fds; /* the last few descriptors are left for guests, health and the loader */
    struct list members, guests;
    size_t member_count, guest_count;
    size_t unfreed_count;             /* connections, closed ones included */
    size_t owed_count;                /* replies that a drain is waiting for */
    void (*emptied)(struct roster *); /* one of the last two counts has reached zero */
};

void roster_init(struct roster *roster, struct service *service, gid_t admin_group,
                 void (*emptied)(struct roster *));

/* Takes over a newly accepted socket. The second answers `overloaded` and closes it at once. */
void roster_admit(struct roster *roster, int fd);
void roster_turn_away(struct roster *roster, int fd);

/* False, with STATUS_OVERLOADED, for a guest that may not stay for this op. */
MUST_CHECK bool roster_allows(struct connection *connection, enum frame_op op, struct error *error);

/* Every accepted request becomes a debt, which is settled when its reply has left or its connection closes.
 */
void roster_count_debts(struct roster *roster);
void roster_settle_debt(struct roster *roster);

void roster_fail_all(struct roster *roster, const struct error *error);
void roster_stop_all(struct roster *roster);

/* For a connection: it has closed, and later it has been freed. */
void roster_remove(struct connection *connection);
void roster_note_freed(struct roster *roster);

#endif
