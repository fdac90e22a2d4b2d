#include "daemon/loader/input_files.h"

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
static bool was_rewritten(const struct input_file *file) {
    struct stat held;
    struct stat named;
    if (fstat(file->fd, &held) != 0 || !same_content(&held, &file->status))
        return true;
    return !same_time(held.st_ctim, file->status.st_ctim) && stat(file->path, &named) == 0 &&
           same_file(&named, &held);
}

static uint32_t file_system_type(int fd) {
    struct statfs system;
    return fstatfs(fd, &system) == 0 ? (uint32_t)system.f_type : 0;
}

/* NFS and SMB refuse a lease whenever their server has granted none, which says nothing about writers. */
static bool is_on_a_server(int fd) {
    uint32_t type = file_system_type(fd);
    return type == NFS_SUPER_MAGIC || type == CIFS_SUPER_MAGIC || type == SMB2_SUPER_MAGIC;
}

enum writer { WRITER_NONE, WRITER_PRESENT, WRITER_UNKNOWN };

/* The kernel refuses a read lease on a file that is open for writing. It tells only the file's owner and
 * root. A writer that comes while the lease is held raises a signal, so that is made one which is ignored. */
static enum writer find_writer(int fd) {
    if (is_on_a_server(fd) || fcntl(fd, F_SETSIG, SIGURG) != 0)
        return WRITER_UNKNOWN;
    if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0)
        return errno == EAGAIN ? WRITER_PRESENT : WRITER_UNKNOWN;
    (void)fcntl(fd, F_SETLEASE, F_UNLCK);
    return WRITER_NONE;
}

/* A write through a mapping changes a file's times only when it makes a clean page dirty. A file in memory
 * has no clean pages, and another may have a writer whose pages are dirty until they are flushed. */
static bool make_writes_show(int fd) {
    uint32_t type = file_system_type(fd);
    if (type == TMPFS_MAGIC || type == RAMFS_MAGIC || type == HUGETLBFS_MAGIC)
        return false;
    return find_writer(fd) == WRITER_NONE || fdatasync(fd) == 0 || errno == EROFS || errno == EINVAL;
}

static bool stays_still(struct progress *progress, const struct input_file *file, int64_t pause_ns,
                        struct error *error) {
    return progress_pause(progress, (uint64_t)pause_ns, error) &&
           (!was_rewritten(file) || error_set(error, STATUS_TIMEOUT, "it is being written"));
}

/* However long a writer has been still, it may only be between two writes. */
static bool wait_until_closed(struct progress *progress, const struct input_file *file, struct error *error) {
    for (uint64_t end_ns = clock_now_ns() + SECOND_NS; find_writer(file->fd) == WRITER_PRESENT;) {
        if (clock_now_ns() >= end_ns)
            return error_set(error, STATUS_TIMEOUT,
                             "it is open for writing in another process, so it may be half written; close it "
                             "there, or write new weights under another name and rename them into place");
        if (!stays_still(progress, file, TICK_NS, error))
            return false;
    }
    return true;
}

/* A write within the same tick as the last one leaves the times as they were, and some file systems count
 * whole seconds. */
static bool wait_until_settled(struct progress *progress, const struct input_file *file,
                               struct error *error) {
    int64_t quiet_ns = file->status.st_ctim.tv_nsec == 0 ? SECOND_NS + TICK_NS : TICK_NS;
    struct timespec now;
    (void)clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ns = nanoseconds(now) - nanoseconds(file->status.st_ctim);
    for (int64_t left_ns = age_ns < 0 ? quiet_ns : quiet_ns - age_ns; left_ns > 0; left_ns -= TICK_NS) {
        if (!stays_still(progress, file, left_ns < TICK_NS ? left_ns : TICK_NS, error))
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
static bool note(struct input_files *files, const char *path, int fd, struct error *error) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return error_set(error, STATUS_BAD_REQUEST, "cannot examine it: %m");
    if (!check_regular(&status, error))
        return false;
    struct input_file *grown = reallocarray(files->list, files->count + 1, sizeof *grown);
    if (grown)
        files->list = grown;
    char *copy = grown ? strdup(path) : NULL;
    if (!copy)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    grown[files->count++] = (struct input_file){copy, fd, status, false};
    return true;
}

static struct input_file *find(const struct input_files *files, const char *path) {
    for (size_t i = 0; i < files->count; i++) {
        if (strcmp(files->list[i].path, path) == 0)
            return &files->list[i];
    }
    return NULL;
}

bool input_files_open(struct input_files *files, struct progress *progress, const char *path, int *fd,
                      uint64_t *file_bytes, struct error *error) {
    struct input_file *file = find(files, path);
    if (!file) {
        int opened = -1;
        if (!file_open(path, &opened, error))
            return false;
        if (!note(files, path, opened, error)) {
            (void)close(opened);
            return false;
        }
        file = &files->list[files->count - 1];
        if (!wait_until_closed(progress, file, error) || !wait_until_settled(progress, file, error))
            return false;
        file->times_show_writes = make_writes_show(file->fd);
    }
    *fd = file->fd;
    *file_bytes = (uint64_t)file->status.st_size;
    return true;
}

const char *input_files_close(struct input_files *files) {
    const char *rewritten = NULL;
    for (struct input_file *file = files->list; file && file < files->list + files->count; file++) {
        if (was_rewritten(file))
            rewritten = file->path;
        (void)close(file->fd);
        file->fd = -1;
    }
    return rewritten;
}

/* Opening the file makes NFS ask its server, where stat could answer from a cache. */
static bool is_unchanged(const struct input_file *file) {
    int fd = -1;
    struct error ignored;
    if (!file->times_show_writes || !file_open(file->path, &fd, &ignored))
        return false;
    struct stat now;
    bool same = fstat(fd, &now) == 0 && same_file(&now, &file->status) && same_content(&now, &file->status) &&
                same_time(now.st_ctim, file->status.st_ctim);
    (void)close(fd);
    return same;
}

bool input_files_are_unchanged(const struct input_files *files) {
    for (size_t i = 0; i < files->count; i++) {
        if (!is_unchanged(&files->list[i]))
            return false;
    }
    return true;
}

void input_files_free(struct input_files *files) {
    for (size_t i = 0; i < files->count; i++)
        free(files->list[i].path);
    free(files->list);
    *files = (struct input_files){0};
}
