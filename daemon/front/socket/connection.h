/* One client's socket. reader.c turns its bytes into exchanges, writer.c sends their replies in order, and
 * connection.c says when each runs, and when the client has stalled. It is freed with the last reference to
 * its session. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_CONNECTION_H
#define DAEMON_FRONT_SOCKET_CONNECTION_H

#include "daemon/front/socket/copy.h"
#include "daemon/front/socket/header.h"
#include "daemon/front/socket/read_buffer.h"

enum { PROGRESS_BYTES = 64 << 10 }; /* these, or the end of a frame, restart the stall clock */

/* What a server's connections share. */
struct connection_table {
    struct service *service;
    struct copy_queue copies;
    /* The second are beyond the limits, and are kept briefly in case they ask for health or a reload. */
    struct list within_limit, over_limit;
    size_t over_limit_count;
    size_t unfreed_count;
};

struct socket_exchange {
    struct exchange exchange;
    struct socket_exchange *next;
    uint64_t request_bytes, pipeline_bytes; /* the second is its part of the connection's */
    size_t sent_bytes;
};

struct connection {
    struct session session;
    struct connection_table *table;
    struct list_node in_table;
    bool over_limit;

    uv_poll_t poll;
    int events; /* that `poll` watches */
    uv_timer_t timer;
    uint64_t progress_ms, progress_bytes; /* the stall clock: when it last restarted, and the bytes since */
    struct loop_task turn;
    bool scheduled, lingering, closed;

    /* The requests whose replies have not wholly left, oldest first. */
    struct socket_exchange *first, *last;
    uint64_t pipeline_requests, pipeline_bytes;
    bool has_unsent_fds; /* in the last of them, after which no more are read */
    bool wait_expired;   /* a request waited in vain, and its refusal has not left */

    struct read_buffer buffer;
    struct header_memo memo;
    struct socket_exchange *incoming; /* its frame is not wholly read, so its reply cannot leave yet */
    struct line_state {
        bool open;                     /* the incoming frame's line is not yet parsed */
        bool has_room, has_parse_room; /* memory has been asked for */
        bool lost;                     /* it gives no way to find the next frame */
        size_t bytes;                  /* that have been measured, or skipped */
        uint64_t parsed_bytes;         /* what those will take once parsed */
        struct frame_outline *outline; /* of a line that was refused its memory */
    } line;
    uint64_t payload_left_bytes;      /* with no `incoming`, of a request that was answered early */
    bool worker_reads, worker_writes; /* a worker has the line or the socket */
    bool sends_fast, reads_slowly;
    bool yielded;  /* its turn ended, perhaps with whole frames still in the buffer */
    bool at_end;   /* the client will send no more */
    bool finished; /* no further frame will be read; whatever comes is dropped */
    bool write_blocked;
};

static inline struct connection *connection_of(const struct exchange *exchange) {
    return CONTAINER_OF(exchange->session, struct connection, session);
}

/* Has it send what is ready and read on, before the loop next waits. */
static inline void connection_schedule(struct connection *connection) {
    if (connection->scheduled || connection->closed)
        return;
    connection->scheduled = true;
    connection->session.references++;
    loop_queue_post(&connection->session.service->loop_queue, &connection->turn);
}

static inline bool connection_user_has_room(const struct user *user) {
    return quota_allows(user, RESOURCE_CONNECTIONS, 1) && quota_allows(user, RESOURCE_DESCRIPTORS, 1);
}

/* Adds it to its table, or with a `change` of -1 removes it. */
static inline void connection_count(struct connection *connection, int change) {
    struct connection_table *table = connection->table;
    (change > 0 ? list_append : list_remove)(
        connection->over_limit ? &table->over_limit : &table->within_limit, &connection->in_table);
    if (connection->over_limit) {
        table->over_limit_count += (size_t)change;
    } else {
        quota_add(connection->session.user, RESOURCE_CONNECTIONS, change);
        quota_add(connection->session.user, RESOURCE_DESCRIPTORS, change);
    }
}

/* Takes over `fd` and the reference to `user`, unless memory ran out. */
MUST_CHECK bool connection_open(struct connection_table *table, int fd, struct user *user);
/* Answers what it can without waiting, a half-sent request with `error`, and closes. */
void connection_stop(struct connection *connection, const struct error *error);

#endif
