/* One client's socket: when it is read, written, timed and closed. It frees itself once it is closed and its
 * last holder has let go. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_CONNECTION_H
#define DAEMON_FRONT_SOCKET_CONNECTION_H

#include "daemon/front/service.h"
#include "daemon/front/socket/exchange.h"
#include "daemon/front/socket/reader.h"
#include "daemon/front/socket/roster.h"
#include "daemon/front/stall.h"

/* The requests whose replies have not wholly left, oldest first. */
struct exchange_queue {
    struct exchange *first, *last;
    uint64_t count, bytes;
    size_t fd_count;
};

/* What the connection's timer is counting down to. */
enum deadline { DEADLINE_NONE, DEADLINE_STALL, DEADLINE_GUEST, DEADLINE_LINGER };

struct connection {
    struct service *service;
    struct roster *roster;
    struct list_node in_roster;
    bool guest; /* over the limit, and let in only in case it brings an administrator's request */

    int fd;
    uv_poll_t poll;
    int events; /* that `poll` watches */
    uv_timer_t timer;
    enum deadline deadline;
    struct stall stall;
    uint64_t last_frame_ms; /* when one ended, in either direction; 0 before the first */

    struct reader reader;
    struct exchange_queue queue;
    bool write_blocked;
    bool reply_hauling; /* a worker is writing the socket */
    bool reads_slowly;  /* the client took little of the last write */

    struct flow flow;
    struct tenant *tenant; /* NULL until the first op on shared memory */

    struct letter turn;
    bool scheduled, closed;
    size_t holders; /* handles, exchanges, the tenant, a worker, a scheduled turn */
};

/* Takes over `fd`. NULL, with `fd` still the caller's, if there is no memory. */
struct connection *connection_open(struct roster *roster, int fd, bool guest);

/* Has it send what is ready and read on, before the loop next waits. */
void connection_schedule(struct connection *connection);

/* Answers every request that waits for the device with `error`. */
void connection_fail(struct connection *connection, const struct error *error);

/* Answers what it can without waiting, and closes. Work not yet begun is cancelled. */
void connection_stop(struct connection *connection);

/* For a worker's return: closes the socket if the connection has closed and no other worker has it. */
void connection_regain_socket(struct connection *connection);

void connection_drop_holder(struct connection *connection);

/* A frame has been read or sent to its end. */
void connection_note_frame(struct connection *connection);

#endif
