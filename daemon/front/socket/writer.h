/* Sends a connection's replies, in the order of its requests and many to a system call. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_WRITER_H
#define DAEMON_FRONT_SOCKET_WRITER_H

struct connection;

enum writer_outcome {
    WRITER_DONE, /* nothing more is ready to go, or a worker is sending it and will schedule the connection */
    WRITER_BLOCKED, /* call again when the socket is writable */
    WRITER_BROKEN,
};

enum writer_outcome writer_flush(struct connection *connection);

#endif
