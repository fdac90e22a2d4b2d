#include "daemon/front/shm/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/support/log.h"

static void *seal_and_map(int fd, size_t bytes, bool populate) {
    /* Shrinking would give us SIGBUS, and a further seal could forbid our writes. */
    if (ftruncate(fd, (off_t)bytes) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return MAP_FAILED;
    /* Unlike a page fault, fallocate can say that memory ran out. A signal only leaves the rest to mmap. */
    if (populate && fallocate(fd, 0, 0, (off_t)bytes) != 0 && errno != EINTR && errno != EOPNOTSUPP)
        return MAP_FAILED;
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (populate ? MAP_POPULATE : 0), fd, 0);
}

bool memfd_map_new(const char *name, size_t bytes, bool populate, void **memory, int *fd,
                   struct error *error) {
    int made = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *mapped = made < 0 ? MAP_FAILED : seal_and_map(made, bytes, populate);
    if (mapped == MAP_FAILED) {
        error_set(error, STATUS_OVERLOADED, "cannot make %zu bytes of shared memory: %s; try again shortly",
                  bytes, strerror(errno));
        if (made >= 0)
            close(made);
        return false;
    }
    *memory = mapped;
    *fd = made;
    return true;
}

int memfd_watch(int inotify_fd, int fd) {
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int watch = inotify_add_watch(inotify_fd, path, IN_DELETE_SELF);
    if (watch < 0)
        log_line(
            LEVEL_WARNING,
            "cannot watch shared memory (%s), so it stops counting when freed; raise fs.inotify's limits",
            strerror(errno));
    return watch;
}
