/* Keeps a connection's exchanges in the order of their requests, and sends their replies, many to a system
 * call. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_WRITER_H
#define DAEMON_FRONT_SOCKET_WRITER_H

#include "daemon/front/socket/connection.h"

/* A new exchange at the end of the queue. NULL if memory ran out. */
struct socket_exchange *writer_enqueue(struct connection *connection);
/* Releases the first, sent or not. */
void writer_dequeue(struct connection *connection);
/* Counts its request, and its reply as expected or written, against limits.pipeline_bytes. */
void writer_count_bytes(struct socket_exchange *each);

/* Sends what is ready, and sets `write_blocked`. False if the connection is broken. */
bool writer_flush(struct connection *connection);

#endif
