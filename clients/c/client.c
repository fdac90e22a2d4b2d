/* Opening and closing a client. */
#include "clients/c/client.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "clients/c/process.h"

enum { DEFAULT_SPIN_US = 10000 }; /* outlasts a big product, to which a wakeup would add percents */

static const char system_socket[] = "/run/matmuld/matmuld.sock";

static mmd_status check_options(const mmd_options *options) {
    mmd_status status = failure_check_struct(options, sizeof *options, true, "mmd_options");
    if (status != MMD_OK)
        return status;
    if ((options->flags & ~(uint32_t)(MMD_INTERRUPTIBLE | MMD_EARLY_REFUSALS)) != 0)
        return FAIL(MMD_INVALID, "mmd_options has unknown flags %#x", options->flags);
    if (options->transport > MMD_TRANSPORT_RING)
        return FAIL(MMD_INVALID, "transport must be an mmd_transport, got %u", options->transport);
    if (options->depth > MMD_DEPTH_MAX)
        return FAIL(MMD_INVALID, "depth may be up to %d, got %u", MMD_DEPTH_MAX, options->depth);
    if (options->spin_us < MMD_SPIN_NEVER)
        return FAIL(MMD_INVALID, "spin_us must be microseconds, MMD_SPIN_ALWAYS or MMD_SPIN_NEVER, got %lld",
                    (long long)options->spin_us);
    return MMD_OK;
}

static uint64_t spin_ns_of(int64_t spin_us) {
    if (spin_us == MMD_SPIN_NEVER)
        return 0;
    if (spin_us == MMD_SPIN_ALWAYS || spin_us > INT64_MAX / 1000)
        return UINT64_MAX;
    return (uint64_t)(spin_us == 0 ? DEFAULT_SPIN_US : spin_us) * 1000;
}

/* Returns 0 or an errno. The socket stays blocking, so that connect waits out a full backlog. */
static int connect_to(mmd_client *client, int fd, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return ENAMETOOLONG;
    memcpy(address.sun_path, path, strlen(path));
    if (client->timeout_us > 0) {
        struct timeval limit = {client->timeout_us / 1000000, client->timeout_us % 1000000};
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    }
    while (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        if (errno != EINTR || client->interruptible)
            return errno;
    }
    memcpy(client->path, address.sun_path, sizeof client->path);
    return 0;
}

static const char *remedy_for(int problem) {
    if (problem == EACCES)
        return "join the group that owns the socket";
    if (problem == ENAMETOOLONG)
        return "a socket's path may have 107 bytes";
    if (problem == EAGAIN)
        return "the daemon is not accepting connections; try again shortly";
    return "start matmuld, or set MATMULD_SOCKET to its socket";
}

static mmd_status find_daemon(mmd_client *client, int fd, const char *path) {
    if (path == NULL || path[0] == '\0')
        path = secure_getenv("MATMULD_SOCKET");

    char tried[PATH_MAX + 128] = "";
    if (path == NULL || path[0] == '\0') {
        const char *folder = secure_getenv("XDG_RUNTIME_DIR");
        if (folder != NULL && folder[0] != '\0') {
            char own[PATH_MAX];
            (void)snprintf(own, sizeof own, "%s/matmuld.sock", folder);
            int problem = connect_to(client, fd, own);
            if (problem == 0)
                return MMD_OK;
            (void)snprintf(tried, sizeof tried, "%s (%s) or ", own, strerror(problem));
        }
        path = system_socket;
    }
    int problem = connect_to(client, fd, path);
    if (problem == 0)
        return MMD_OK;
    return FAIL(problem == EINTR ? MMD_INTERRUPTED : MMD_NO_DAEMON, "cannot connect to %s%s (%s); %s", tried,
                path, strerror(problem), remedy_for(problem));
}

static mmd_status set_up(mmd_client *client, const mmd_options *options, int fd) {
    process_watch_forks();
    client->generation = process_generation();
    client->pid = getpid();
    client->poll_fd = -1;
    client->transport = (mmd_transport)options->transport;
    client->interruptible = (options->flags & MMD_INTERRUPTIBLE) != 0;
    client->channel.early_refusals = (options->flags & MMD_EARLY_REFUSALS) != 0;
    client->spin_ns = spin_ns_of(options->spin_us);
    mmd_set_timeout(client, options->timeout_us);
    client->depth = options->depth != 0 ? options->depth : RING_ENTRIES_DEFAULT;
    for (client->slot_count = 1; client->slot_count < client->depth;)
        client->slot_count *= 2;

    mmd_status status = channel_open(&client->channel, fd);
    if (status != MMD_OK)
        return status;
    client->products = calloc(client->slot_count, sizeof *client->products);
    client->heap = heap_create(&client->channel);
    if (client->products == NULL || client->heap == NULL)
        return FAIL(MMD_NO_RESOURCES, "out of memory for a client");
    return find_daemon(client, fd, options->socket);
}

mmd_status mmd_connect(const mmd_options *options, mmd_client **client) {
    static const mmd_options defaults = {.size = sizeof defaults};
    if (client == NULL)
        return FAIL(MMD_INVALID, "mmd_connect needs a place for the client, got NULL");
    *client = NULL;
    options = options != NULL ? options : &defaults;
    mmd_status status = check_options(options);
    if (status != MMD_OK)
        return status;

    mmd_client *made = calloc(1, sizeof *made);
    int fd = made != NULL ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0) {
        failure_describe("cannot make a socket: %s", strerror(errno));
        free(made);
        return MMD_NO_RESOURCES;
    }
    status = set_up(made, options, fd);
    if (status == MMD_OK)
        *client = made;
    else
        mmd_close(made);
    return status;
}

void mmd_close(mmd_client *client) {
    if (client == NULL)
        return;
    /* A child's copy of the descriptor must neither keep the parent's connection open nor end it. */
    if (client->generation == process_generation() && client->pid == getpid())
        shutdown(client->channel.fd, SHUT_RDWR);
    channel_close(&client->channel);
    table_reply_clear(&client->control.table);
    ring_client_close(&client->ring);
    if (client->poll_fd >= 0)
        close(client->poll_fd);

    for (uint32_t i = 0; i < client->count; i++) {
        const struct product *product = &client->products[(client->first + i) & (client->slot_count - 1)];
        if (product->a_buffer != NULL) {
            atomic_store(&product->a_buffer->uses, 0);
            atomic_store(&product->c_buffer->uses, 0);
        }
    }
    if (client->heap != NULL)
        heap_close(client->heap);
    for (uint32_t i = 0; client->socket_products != NULL && i < client->slot_count; i++)
        free(client->socket_products[i].exchange.message);
    free(client->socket_products);
    free(client->products);
    free(client->control.exchange.message);
    free(client->control.reply);
    free(client);
}

void mmd_set_timeout(mmd_client *client, int64_t timeout_us) {
    if (client != NULL)
        client->timeout_us = timeout_us > 0 ? timeout_us : MMD_FOREVER;
}

const char *mmd_socket_path(const mmd_client *client) {
    return client->path;
}

mmd_status client_enter(mmd_client *client) {
    if (client == NULL)
        return FAIL(MMD_INVALID, "wanted a client, got NULL");
    if (client->generation != process_generation())
        return FAIL(MMD_FORKED, "this client belongs to the parent process; close it and connect again");
    heap_collect(client->heap);
    return MMD_OK;
}

mmd_status client_check_connection(const mmd_client *client) {
    return client->channel.ended ? FAIL(MMD_DISCONNECTED, "%s", client->channel.end_reason) : MMD_OK;
}
