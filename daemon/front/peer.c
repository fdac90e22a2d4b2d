#include "daemon/front/peer.h"

#include <errno.h>
#include <grp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

bool peer_find_group(const char *option, const char *name, gid_t *group, struct error *error) {
    *group = PEER_NO_GROUP;
    if (name[0] == '\0')
        return true;
    const struct group *entry = getgrnam(name);
    unsigned long long number = strtoull(name, NULL, 10);
    if (entry != NULL)
        *group = entry->gr_gid;
    else if (name[strspn(name, "0123456789")] == '\0' && number < PEER_NO_GROUP)
        *group = (gid_t)number;
    else
        return error_set(error, STATUS_BAD_REQUEST,
                         "%s: there is no group \"%s\"; create it, or give its number", option, name);
    return true;
}

static bool has_supplementary_group(int fd, gid_t group) {
    socklen_t bytes = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &bytes) == 0 || errno != ERANGE)
        return false;
    gid_t *groups = malloc(bytes);
    bool found = false;
    if (groups != NULL && getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &bytes) == 0) {
        for (size_t i = 0; i < bytes / sizeof *groups; i++)
            found |= groups[i] == group;
    }
    free(groups);
    return found;
}

bool peer_is_admin(int fd, gid_t admin_group) {
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0)
        return false;
    if (peer.uid == 0 || peer.uid == geteuid())
        return true;
    return admin_group != PEER_NO_GROUP &&
           (peer.gid == admin_group || has_supplementary_group(fd, admin_group));
}
