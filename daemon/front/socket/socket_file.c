#include "daemon/front/socket/socket_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/front/peer.h"

enum { LOCK_TRIES = 100, LOCK_PAUSE_US = 10000 };

static bool resolve(const struct options *options, struct sockaddr_un *address, gid_t *group,
                    struct error *error) {
    size_t bytes = strlen(options->socket);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (!peer_find_group("socket_group", options->socket_group, group, error))
        return false;
    if (bytes >= sizeof address->sun_path)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "a socket's path may have %zu bytes, and %s has %zu; give a shorter one with --socket",
            sizeof address->sun_path - 1, options->socket, bytes);
    memcpy(address->sun_path, options->socket, bytes);
    return true;
}

bool socket_file_check(const struct options *options, struct error *error) {
    struct sockaddr_un address;
    gid_t group = PEER_NO_GROUP;
    return resolve(options, &address, &group, error);
}

static bool fail(struct error *error, const char *action, const char *path) {
    return error_set(error, STATUS_BAD_REQUEST,
                     "cannot %s the socket %s: %s; fix that, or give another with --socket", action, path,
                     strerror(errno));
}

/* Makes the folder if it alone is missing, and locks it so that two daemons starting at once cannot take each
 * other's socket for a stale one. Anyone may hold such a lock, so the wait is short. Gives -1 without one. */
static int lock_folder(struct sockaddr_un address) {
    const char *folder = dirname(address.sun_path);
    mkdir(folder, 0755);
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int i = 0; fd >= 0 && i < LOCK_TRIES && flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
         i++)
        usleep(LOCK_PAUSE_US);
    return fd;
}

/* 0, or the errno of an attempt to connect. */
static int try_connect(const struct sockaddr_un *address) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    int result = connect(fd, (const struct sockaddr *)address, sizeof *address) == 0 ? 0 : errno;
    close(fd);
    return result;
}

static bool clear_path(const struct sockaddr_un *address, struct error *error) {
    const char *path = address->sun_path;
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    if (!S_ISSOCK(status.st_mode))
        return error_set(error, STATUS_BAD_REQUEST,
                         "%s exists and is not a socket; move it away, or give another path with --socket",
                         path);
    errno = try_connect(address);
    if (errno == 0 || errno == EAGAIN || errno == EPROTOTYPE)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "the socket %s is in use by a running process; stop that, or give another path with --socket",
            path);
    if (errno != ECONNREFUSED)
        return fail(error, "check", path);
    log_line(LEVEL_INFO, "replacing the stale socket %s", path);
    return unlink(path) == 0 || fail(error, "remove", path);
}

static bool set_access(const struct socket_file *file, gid_t group, mode_t mode, struct error *error) {
    const char *path = file->address.sun_path;
    if (group != PEER_NO_GROUP && lchown(path, (uid_t)-1, group) != 0)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "cannot give the socket %s to socket_group: %s; the daemon's user must be a member of it", path,
            strerror(errno));
    return chmod(path, mode) == 0 || fail(error, "set the mode of", path);
}

static bool create(struct socket_file *file, int listener, gid_t group, mode_t mode, struct error *error) {
    const char *path = file->address.sun_path;
    if (!clear_path(&file->address, error))
        return false;
    if (bind(listener, (const struct sockaddr *)&file->address, sizeof file->address) != 0)
        return fail(error, "create", path);
    file->fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (file->fd < 0)
        return fail(error, "open", path);
    /* Until it listens, nobody can connect, whatever mode the umask gave it. */
    if (set_access(file, group, mode, error) &&
        (listen(listener, SOMAXCONN) == 0 || fail(error, "listen on", path)))
        return true;
    socket_file_remove(file);
    return false;
}

bool socket_file_listen(const struct options *options, struct socket_file *file, int *listener,
                        struct error *error) {
    gid_t group = PEER_NO_GROUP;
    if (!resolve(options, &file->address, &group, error))
        return false;
    *listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*listener < 0)
        return fail(error, "create", options->socket);
    int lock = lock_folder(file->address);
    bool created = create(file, *listener, group, (mode_t)options->socket_mode, error);
    if (lock >= 0)
        close(lock);
    if (!created)
        close(*listener);
    return created;
}

void socket_file_remove(struct socket_file *file) {
    struct stat ours, present;
    if (fstat(file->fd, &ours) == 0 && lstat(file->address.sun_path, &present) == 0 &&
        ours.st_dev == present.st_dev && ours.st_ino == present.st_ino)
        unlink(file->address.sun_path);
    close(file->fd);
}
