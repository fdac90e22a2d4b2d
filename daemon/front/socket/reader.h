/* Turns a connection's incoming bytes into exchanges. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_READER_H
#define DAEMON_FRONT_SOCKET_READER_H

#include "daemon/front/socket/connection.h"

/* Makes one read. False if the connection is broken. */
MUST_CHECK bool reader_receive(struct connection *connection);
/* Takes frames from the buffer, for one turn and as far as the limits allow. */
void reader_advance(struct connection *connection);

/* Whether frames could be taken now, if the bytes were there. */
bool reader_may_advance(const struct connection *connection);

static inline bool reader_is_mid_frame(const struct connection *connection) {
    return connection->incoming != NULL || connection->payload_left_bytes > 0;
}

/* Brings a connection within the limits if there is room by now. Else fails with STATUS_OVERLOADED. */
MUST_CHECK bool reader_bring_within_limit(struct connection *connection, struct error *error);
/* Answers the frame being read, or else no frame, with `error`, after which the connection will close. A
 * frame that was refused early gets no second answer, which its client would take for the next request's. */
void reader_abort(struct connection *connection, const struct error *error);
void reader_release(struct connection *connection);

#endif
