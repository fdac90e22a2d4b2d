/* The socket's entry in the file system: made with its mode and group before anyone can connect, put in place
 * of a stale one and of nothing else, and removed only while it is still ours. The caller owns it. One
 * thread. */
#ifndef DAEMON_FRONT_SOCKET_SOCKET_FILE_H
#define DAEMON_FRONT_SOCKET_SOCKET_FILE_H

#include <sys/un.h>

#include "daemon/support/options.h"

struct socket_file {
    struct sockaddr_un address;
    int fd; /* O_PATH: keeps the inode's number from being given to another file */
};

/* Whether the path fits a socket address and the group exists. */
MUST_CHECK bool socket_file_check(const struct options *options, struct error *error);

/* Gives a listening, non-blocking socket, which the caller closes after socket_file_remove. */
MUST_CHECK bool socket_file_listen(const struct options *options, struct socket_file *file, int *listener,
                                   struct error *error);
void socket_file_remove(struct socket_file *file);

#endif
