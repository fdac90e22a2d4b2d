/* The folder where one daemon keeps what must outlive it: STATE_DIR/SOCKET_NAME-HASH, where the hash is of
 * the socket's whole path, or STATE_DIR/STATE_NAME. It holds the file "format", which is also the lock, and a
 * subfolder for each kind of content. Nothing is created until something is stored, so a daemon that stores
 * nothing needs no disk. main.c owns it. Any thread that may wait for the disk. Failures are
 * STATUS_STORAGE_FAILED. */
#ifndef DAEMON_STORE_STATE_DIR_H
#define DAEMON_STORE_STATE_DIR_H

#include "daemon/support/options.h"

/* Covers the layout of the folder and of every file in it. */
enum { STATE_FORMAT = 1 };

struct state_dir;

/* Locks the folder and checks its format, if it exists. `listener_fd` is a socket from the service manager,
 * whose path then counts in place of the option's, or -1. `read_only` is for --check, which runs beside a
 * daemon: it takes no lock, and its users must change nothing. */
MUST_CHECK bool state_dir_open(const struct options *options, int listener_fd, bool read_only,
                               struct state_dir **state, struct error *error);
void state_dir_close(struct state_dir *state); /* NULL is ignored */

bool state_dir_is_read_only(const struct state_dir *state);

/* For reading: gives the path of the subfolder `name`. False if nothing was ever stored there. */
bool state_dir_find(struct state_dir *state, const char *name, char path[PATH_MAX]);

/* For writing: gives the same path, once the subfolder is on disk and the lock is held. */
MUST_CHECK bool state_dir_make(struct state_dir *state, const char *name, char path[PATH_MAX],
                               struct error *error);

/* Makes the creation, renaming and removal of a folder's files survive a power cut. */
MUST_CHECK bool state_dir_sync(const char *folder, struct error *error);

#endif
