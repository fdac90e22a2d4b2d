#include "daemon/support/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_READ_BYTES = 1 << 14 };

void file_folder(const char *path, char folder[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    (void)snprintf(folder, PATH_MAX, "%.*s", slash ? (int)(slash - path + 1) : 0, path);
}

bool file_resolve(const char *folder, const char *path, char resolved[PATH_MAX], struct error *error) {
    bool relative = folder && path[0] != '/' && path[0] != '\0';
    if (snprintf(resolved, PATH_MAX, "%s%s", relative ? folder : "", path) >= PATH_MAX)
        return error_set(error, STATUS_BAD_REQUEST, "the path is over the limit of %d bytes", PATH_MAX - 1);
    return true;
}

bool file_open(const char *path, int *fd, struct error *error) {
    *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (*fd >= 0) {
        (void)fcntl(*fd, F_SETFL, 0);
        return true;
    }
    if (errno == EACCES)
        return error_set(error, STATUS_BAD_REQUEST,
                         "cannot open it: %m; let the daemon's user (uid %u) read it and enter its folders",
                         (unsigned)geteuid());
    if (errno == ENOENT && strchr(path, '~'))
        return error_set(error, STATUS_BAD_REQUEST, "cannot open it: %m; write the path in full, without ~");
    return error_set(error, STATUS_BAD_REQUEST, "cannot open it: %m");
}

static bool read_growing(int fd, size_t limit_bytes, char **bytes, size_t *size, struct error *error) {
    size_t capacity = 0;
    for (;;) {
        if (*size == capacity) {
            capacity = capacity ? 2 * capacity : FIRST_READ_BYTES;
            char *grown = realloc(*bytes, capacity);
            if (!grown)
                return error_set(error, STATUS_OVERLOADED, "out of memory");
            *bytes = grown;
        }
        ssize_t got = read(fd, *bytes + *size, capacity - *size);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return error_set(error, STATUS_BAD_REQUEST, "cannot read it: %m");
        if (got == 0) {
            (*bytes)[*size] = '\0';
            return true;
        }
        *size += (size_t)got;
        if (*size > limit_bytes)
            return error_set(
                error, STATUS_BAD_REQUEST,
                "it is over the limit of %zu bytes for such a file; check that it is the right one",
                limit_bytes);
    }
}

bool file_read_all(int fd, size_t limit_bytes, char **bytes, size_t *size, struct error *error) {
    *bytes = NULL;
    *size = 0;
    if (read_growing(fd, limit_bytes, bytes, size, error))
        return true;
    free(*bytes);
    *bytes = NULL;
    return false;
}
