#include "daemon/store/state_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/support/file.h"

/* Leaves room in PATH_MAX for a subfolder and a file in it. */
enum { FOLDER_BYTES = PATH_MAX - 512, FORMAT_BYTES = 64 };

static const char FORMAT_PREFIX[] = "matmuld state ";

struct state_dir {
    char path[FOLDER_BYTES]; /* empty if there is no state_dir */
    bool read_only;
    pthread_mutex_t mutex; /* over the rest */
    int format_fd;         /* -1 until the folder exists */
    bool format_written;
};

static bool fail(struct error *error, const char *verb, const char *path) {
    return error_set(error, STATUS_STORAGE_FAILED, "cannot %s %s: %m", verb, path);
}

bool state_dir_sync(const char *folder, struct error *error) {
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = (fd >= 0 && fsync(fd) == 0) || fail(error, "sync", folder);
    if (fd >= 0)
        (void)close(fd);
    return ok;
}

/* As mkdir -p, syncing the parent of each folder that it makes. */
static bool make_folders(const char *path, struct error *error) {
    char part[PATH_MAX];
    char parent[PATH_MAX] = ".";
    for (const char *end = path; *end != '\0'; memcpy(parent, part, strlen(part) + 1)) {
        end = strchrnul(end, '/');
        end += *end == '/';
        (void)snprintf(part, sizeof part, "%.*s", (int)(end - path), path);
        if (access(part, F_OK) == 0)
            continue;
        if (mkdir(part, 0700) != 0 && errno != EEXIST)
            return error_set(error, STATUS_STORAGE_FAILED,
                             "cannot create %s: %m; set state_dir to a folder that the daemon may write",
                             part);
        if (!state_dir_sync(parent, error))
            return false;
    }
    return true;
}

/* An empty file is what a crash leaves between creating and writing it, before anything is stored. */
static bool check_format(struct state_dir *state, int fd, const char *path, struct error *error) {
    char text[FORMAT_BYTES] = "";
    ssize_t bytes = pread(fd, text, sizeof text - 1, 0);
    if (bytes < 0)
        return fail(error, "read", path);
    state->format_written = bytes > 0;
    if (bytes == 0)
        return true;
    if (strncmp(text, FORMAT_PREFIX, strlen(FORMAT_PREFIX)) != 0)
        return error_set(error, STATUS_STORAGE_FAILED,
                         "%s does not start with \"%s\"; restore the folder from a backup, or move it away",
                         path, FORMAT_PREFIX);
    long format = strtol(text + strlen(FORMAT_PREFIX), NULL, 10);
    return format == STATE_FORMAT ||
           error_set(error, STATUS_STORAGE_FAILED,
                     "%s has format %ld, and this release reads format %d; run the release that wrote it, or "
                     "set another state_dir",
                     state->path, format, STATE_FORMAT);
}

static bool take_lock(const struct state_dir *state, int fd, struct error *error) {
    if (state->read_only || flock(fd, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return fail(error, "lock", state->path);
    return error_set(error, STATUS_STORAGE_FAILED,
                     "another matmuld is using %s; stop it, or give this one another state_dir", state->path);
}

static bool open_format(struct state_dir *state, struct error *error) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/format", state->path);
    int fd = open(path, (state->read_only ? O_RDONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail(error, "open", path);
    if (!take_lock(state, fd, error) || !check_format(state, fd, path, error)) {
        (void)close(fd);
        return false;
    }
    state->format_fd = fd;
    return true;
}

static bool write_format(struct state_dir *state, struct error *error) {
    char text[FORMAT_BYTES];
    int bytes = snprintf(text, sizeof text, "%s%d\n", FORMAT_PREFIX, STATE_FORMAT);
    errno = ENOSPC; /* the reason for a short write */
    if (pwrite(state->format_fd, text, (size_t)bytes, 0) != bytes || fsync(state->format_fd) != 0)
        return fail(error, "write in", state->path);
    state->format_written = state_dir_sync(state->path, error);
    return state->format_written;
}

/* Every spelling of one socket's path gives the same name. */
static bool name_folder(const struct options *options, const char *socket, char path[FOLDER_BYTES],
                        struct error *error) {
    const char *root = options->state_dir;
    char folder[PATH_MAX];
    char real[PATH_MAX];
    file_folder(socket, folder);
    const char *name = socket + strlen(folder);
    const char *parent = realpath(folder[0] != '\0' ? folder : ".", real) != NULL ? real : folder;
    uint64_t hash = XXH3_64bits_withSeed(name, strlen(name), XXH3_64bits(parent, strlen(parent)));
    int bytes = options->state_name[0] != '\0'
                    ? snprintf(path, FOLDER_BYTES, "%s/%s", root, options->state_name)
                    : snprintf(path, FOLDER_BYTES, "%s/%s-%016" PRIx64, root, name, hash);
    return bytes < FOLDER_BYTES ||
           error_set(error, STATUS_STORAGE_FAILED, "state_dir is too long; use a path under 3,000 bytes");
}

/* A root that this user cannot reach, as in another user's home, holds nothing of its own. A root that it
 * can reach but not search may, so opening it must fail. */
static bool may_exist(const char *root, const char *path) {
    return access(root, F_OK) == 0 && (access(path, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR));
}

bool state_dir_open(const struct options *options, int listener_fd, bool read_only, struct state_dir **state,
                    struct error *error) {
    struct sockaddr_un address = {0};
    socklen_t address_bytes = sizeof address - 1;
    if (listener_fd >= 0)
        (void)getsockname(listener_fd, (struct sockaddr *)&address, &address_bytes);
    const char *socket = address.sun_path[0] != '\0' ? address.sun_path : options->socket;

    struct state_dir *made = malloc(sizeof *made);
    if (made == NULL)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    *made = (struct state_dir){.read_only = read_only, .mutex = PTHREAD_MUTEX_INITIALIZER, .format_fd = -1};
    if (options->state_dir[0] != '\0' &&
        (!name_folder(options, socket, made->path, error) ||
         (may_exist(options->state_dir, made->path) && !open_format(made, error)))) {
        free(made);
        return false;
    }
    if (made->format_fd >= 0)
        log_line(LEVEL_INFO, "the state folder is %s", made->path);
    *state = made;
    return true;
}

void state_dir_close(struct state_dir *state) {
    if (state != NULL && state->format_fd >= 0)
        (void)close(state->format_fd);
    free(state);
}

bool state_dir_is_read_only(const struct state_dir *state) {
    return state->read_only;
}

bool state_dir_find(struct state_dir *state, const char *name, char path[PATH_MAX]) {
    (void)pthread_mutex_lock(&state->mutex);
    bool is_open = state->format_fd >= 0;
    (void)pthread_mutex_unlock(&state->mutex);
    (void)snprintf(path, PATH_MAX, "%s/%s", state->path, name);
    return is_open && (access(path, F_OK) == 0 || errno != ENOENT);
}

static bool create(struct state_dir *state, struct error *error) {
    if (!make_folders(state->path, error) || !open_format(state, error))
        return false;
    log_line(LEVEL_INFO, "the state folder is %s", state->path);
    return true;
}

bool state_dir_make(struct state_dir *state, const char *name, char path[PATH_MAX], struct error *error) {
    if (state->path[0] == '\0')
        return error_set(error, STATUS_STORAGE_FAILED,
                         "there is no folder to store it in; set state_dir, and restart the daemon");
    (void)snprintf(path, PATH_MAX, "%s/%s", state->path, name);
    (void)pthread_mutex_lock(&state->mutex);
    bool ok = (state->format_fd >= 0 || create(state, error)) &&
              (state->format_written || write_format(state, error)) && make_folders(path, error);
    (void)pthread_mutex_unlock(&state->mutex);
    return ok;
}
