#include "daemon/loader/stamps.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/support/file.h"
#include "daemon/support/log.h"

enum {
    SECOND_NS = 1000000000,
    TICK_NS = 12000000, /* file times advance with the kernel's tick, which is at most 10 ms */
};

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * SECOND_NS + time.tv_nsec;
}

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static bool has_changed(const struct stamp *stamp) {
    const struct stat *then = &stamp->status;
    struct stat now;
    return stat(stamp->path, &now) != 0 || now.st_dev != then->st_dev || now.st_ino != then->st_ino ||
           now.st_size != then->st_size || !same_time(now.st_mtim, then->st_mtim) ||
           !same_time(now.st_ctim, then->st_ctim);
}

/* The kernel refuses a read lease on a file that is open for writing. It tells only the file's owner and
 * root. A writer that comes while the lease is held raises a signal, so that is made one which is ignored. */
static bool has_writer(int fd) {
    if (fcntl(fd, F_SETSIG, SIGURG) != 0)
        return false;
    if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
        return errno == EAGAIN;
    (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
}

/* A write within the same tick as the last one leaves the times as they were, and some file systems count
 * whole seconds. A writer that keeps the file open may only be between two writes. */
static bool wait_until_settled(struct worker *worker, const struct stamp *stamp, int fd,
                               struct error *error) {
    bool written = has_writer(fd);
    int64_t quiet_ns = written || stamp->status.st_ctim.tv_nsec == 0 ? SECOND_NS + TICK_NS : TICK_NS;
    struct timespec now;
    (void)clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ns = nanoseconds(now) - nanoseconds(stamp->status.st_ctim);
    for (int64_t left_ns = age_ns < 0 ? quiet_ns : quiet_ns - age_ns; left_ns > 0; left_ns -= TICK_NS) {
        if (!worker_pause(worker, (uint64_t)(left_ns < TICK_NS ? left_ns : TICK_NS), error))
            return false;
        if (has_changed(stamp))
            return error_set(error, STATUS_BAD_REQUEST, "it is being written");
    }
    if (written && has_writer(fd))
        log_line(LEVEL_WARNING,
                 "%s is open for writing in another process, but has been still for a second; "
                 "loading it as it is",
                 stamp->path);
    return true;
}

static bool check_regular(const struct stat *status, struct error *error) {
    if (S_ISDIR(status->st_mode))
        return error_set(error, STATUS_BAD_REQUEST,
                         "it is a folder; name a file in it, such as model.safetensors or "
                         "model.safetensors.index.json");
    return S_ISREG(status->st_mode) ||
           error_set(error, STATUS_BAD_REQUEST, "it is a pipe, socket or device; save its content to a file");
}

static bool note(struct stamps *stamps, const char *path, const struct stat *status, struct error *error) {
    struct stamp *grown = reallocarray(stamps->files, stamps->count + 1, sizeof *grown);
    if (grown)
        stamps->files = grown;
    char *copy = grown ? strdup(path) : NULL;
    if (!copy)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    grown[stamps->count++] = (struct stamp){copy, *status};
    return true;
}

bool stamps_open(struct stamps *stamps, struct worker *worker, const char *path, int *fd,
                 uint64_t *file_bytes, struct error *error) {
    if (!file_open(path, fd, error))
        return false;
    struct stat status;
    if (fstat(*fd, &status) != 0) {
        error_set(error, STATUS_BAD_REQUEST, "cannot examine it: %m");
    } else if (check_regular(&status, error) && note(stamps, path, &status, error) &&
               wait_until_settled(worker, &stamps->files[stamps->count - 1], *fd, error)) {
        *file_bytes = (uint64_t)status.st_size;
        return true;
    }
    (void)close(*fd);
    *fd = -1;
    return false;
}

const char *stamps_find_changed(const struct stamps *stamps) {
    for (size_t i = 0; i < stamps->count; i++) {
        if (has_changed(&stamps->files[i]))
            return stamps->files[i].path;
    }
    return NULL;
}

void stamps_free(struct stamps *stamps) {
    for (size_t i = 0; i < stamps->count; i++)
        free(stamps->files[i].path);
    free(stamps->files);
    *stamps = (struct stamps){0};
}
