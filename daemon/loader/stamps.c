#include "daemon/loader/stamps.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "daemon/support/file.h"
#include "proto/clock.h"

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

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool same_content(const struct stat *a, const struct stat *b) {
    return a->st_size == b->st_size && same_time(a->st_mtim, b->st_mtim);
}

/* A file that another was renamed over is still whole, although losing its name changed its ctime. */
static bool was_rewritten(const struct stamp *stamp) {
    struct stat held;
    struct stat named;
    if (fstat(stamp->fd, &held) != 0 || !same_content(&held, &stamp->status))
        return true;
    return !same_time(held.st_ctim, stamp->status.st_ctim) && stat(stamp->path, &named) == 0 &&
           same_file(&named, &held);
}

/* NFS and SMB refuse a lease whenever their server has granted none, which says nothing about writers. */
static bool is_on_a_server(int fd) {
    struct statfs system;
    if (fstatfs(fd, &system) != 0)
        return true;
    uint32_t type = (uint32_t)system.f_type;
    return type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC;
}

/* The kernel refuses a read lease on a file that is open for writing. It tells only the file's owner and
 * root. A writer that comes while the lease is held raises a signal, so that is made one which is ignored. */
static bool has_writer(int fd) {
    if (is_on_a_server(fd) || fcntl(fd, F_SETSIG, SIGURG) != 0)
        return false;
    if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
        return errno == EAGAIN;
    (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
}

static bool stays_still(struct worker *worker, const struct stamp *stamp, int64_t pause_ns,
                        struct error *error) {
    return worker_pause(worker, (uint64_t)pause_ns, error) &&
           (!was_rewritten(stamp) || error_set(error, STATUS_BAD_REQUEST, "it is being written"));
}

/* However long a writer has been still, it may only be between two writes. */
static bool wait_until_closed(struct worker *worker, const struct stamp *stamp, struct error *error) {
    for (uint64_t end_ns = clock_now_ns() + SECOND_NS; has_writer(stamp->fd);) {
        if (clock_now_ns() >= end_ns)
            return error_set(error, STATUS_BAD_REQUEST,
                             "it is open for writing in another process, so it may be half written; close it "
                             "there, or write new weights under another name and rename them into place");
        if (!stays_still(worker, stamp, TICK_NS, error))
            return false;
    }
    return true;
}

/* A write within the same tick as the last one leaves the times as they were, and some file systems count
 * whole seconds. */
static bool wait_until_settled(struct worker *worker, const struct stamp *stamp, struct error *error) {
    int64_t quiet_ns = stamp->status.st_ctim.tv_nsec == 0 ? SECOND_NS + TICK_NS : TICK_NS;
    struct timespec now;
    (void)clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ns = nanoseconds(now) - nanoseconds(stamp->status.st_ctim);
    for (int64_t left_ns = age_ns < 0 ? quiet_ns : quiet_ns - age_ns; left_ns > 0; left_ns -= TICK_NS) {
        if (!stays_still(worker, stamp, left_ns < TICK_NS ? left_ns : TICK_NS, error))
            return false;
    }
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

/* Takes over `fd` if it succeeds. */
static bool note(struct stamps *stamps, const char *path, int fd, struct error *error) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return error_set(error, STATUS_BAD_REQUEST, "cannot examine it: %m");
    if (!check_regular(&status, error))
        return false;
    struct stamp *grown = reallocarray(stamps->files, stamps->count + 1, sizeof *grown);
    if (grown)
        stamps->files = grown;
    char *copy = grown ? strdup(path) : NULL;
    if (!copy)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    grown[stamps->count++] = (struct stamp){copy, fd, status};
    return true;
}

static const struct stamp *find(const struct stamps *stamps, const char *path) {
    for (size_t i = 0; i < stamps->count; i++) {
        if (strcmp(stamps->files[i].path, path) == 0)
            return &stamps->files[i];
    }
    return NULL;
}

bool stamps_open(struct stamps *stamps, struct worker *worker, const char *path, int *fd,
                 uint64_t *file_bytes, struct error *error) {
    const struct stamp *stamp = find(stamps, path);
    if (!stamp) {
        int opened = -1;
        if (!file_open(path, &opened, error))
            return false;
        if (!note(stamps, path, opened, error)) {
            (void)close(opened);
            return false;
        }
        stamp = &stamps->files[stamps->count - 1];
        if (!wait_until_closed(worker, stamp, error) || !wait_until_settled(worker, stamp, error))
            return false;
    }
    *fd = stamp->fd;
    *file_bytes = (uint64_t)stamp->status.st_size;
    return true;
}

const char *stamps_close(struct stamps *stamps) {
    const char *rewritten = NULL;
    for (struct stamp *stamp = stamps->files; stamp && stamp < stamps->files + stamps->count; stamp++) {
        if (was_rewritten(stamp))
            rewritten = stamp->path;
        (void)close(stamp->fd);
        stamp->fd = -1;
    }
    return rewritten;
}

bool stamps_are_current(const struct stamps *stamps) {
    for (size_t i = 0; i < stamps->count; i++) {
        const struct stat *then = &stamps->files[i].status;
        struct stat now;
        if (stat(stamps->files[i].path, &now) != 0 || !same_file(&now, then) || !same_content(&now, then) ||
            !same_time(now.st_ctim, then->st_ctim))
            return false;
    }
    return true;
}

void stamps_free(struct stamps *stamps) {
    for (size_t i = 0; i < stamps->count; i++)
        free(stamps->files[i].path);
    free(stamps->files);
    *stamps = (struct stamps){0};
}
