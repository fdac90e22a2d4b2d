/* Who is at the other end of a socket, as the kernel recorded it at connect. Any thread. */
#ifndef DAEMON_FRONT_PEER_H
#define DAEMON_FRONT_PEER_H

#include <sys/types.h>

#include "proto/status.h"

#define PEER_NO_GROUP ((gid_t)-1)

/* Resolves the group that `option` gives by name or number; empty is PEER_NO_GROUP. May block: for the start.
 */
MUST_CHECK bool peer_find_group(const char *option, const char *name, gid_t *group, struct error *error);

/* Root, the daemon's own user, or a member of `admin_group`. */
bool peer_is_admin(int fd, gid_t admin_group);

#endif
