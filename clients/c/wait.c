/* Waiting for the daemon: spinning, then sleeping here or in the caller's poll loop. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>

#include "clients/c/client.h"
#include "proto/clock.h"

/* A ring cannot show that its daemon has died, so a long spin looks at the socket this often. */
enum { CHECK_PEER_NS = 2000000 };

static uint64_t add_saturating(uint64_t a, uint64_t b) {
    return b > UINT64_MAX - a ? UINT64_MAX : a + b;
}

uint64_t wait_deadline(int64_t wait_us) {
    if (wait_us < 0 || wait_us > INT64_MAX / 1000)
        return CLIENT_NO_DEADLINE;
    return wait_us == 0 ? 0 : clock_now_ns() + (uint64_t)wait_us * 1000;
}

static bool has_come(const mmd_client *client, const struct exchange *exchange) {
    if (exchange != NULL)
        return !exchange->open;
    return ring_client_has_completion(&client->ring) || client->channel.ended;
}

static void clear_wakeups(mmd_client *client) {
    if (!ring_client_is_open(&client->ring) || ring_clear_wakeups(client->ring.wake_fd))
        return;
    /* A ring ends only with its connection, whose last replies come first. */
    struct pollfd socket = {.fd = client->channel.fd, .events = POLLIN};
    while (!client->channel.ended && poll(&socket, 1, 0) > 0)
        channel_pump(&client->channel);
    channel_end(&client->channel, "the daemon closed the connection");
}

static void watch(const mmd_client *client, int fd, uint32_t *watched, uint32_t events) {
    if (*watched == events)
        return;
    int change = *watched == 0 ? EPOLL_CTL_ADD : (events == 0 ? EPOLL_CTL_DEL : EPOLL_CTL_MOD);
    if (epoll_ctl(client->poll_fd, change, fd, &(struct epoll_event){.events = events}) == 0)
        *watched = events;
}

void wait_settle(mmd_client *client) {
    if (client->poll_fd < 0)
        return;
    channel_pump(&client->channel);
    clear_wakeups(client);
    uint32_t input = client->channel.ended ? 0 : EPOLLIN;
    watch(client, client->channel.fd, &client->polled_socket,
          input | (channel_wants_to_write(&client->channel) ? EPOLLOUT : 0));
    if (ring_client_is_open(&client->ring))
        watch(client, client->ring.wake_fd, &client->polled_ring, input);
}

static mmd_status give_up(mmd_client *client, const struct exchange *exchange) {
    wait_settle(client);
    if (client->poll_fd >= 0 && exchange == NULL)
        ring_client_ask_wakeup(&client->ring);
    if (has_come(client, exchange))
        return MMD_OK;
    return failure_constant(MMD_PENDING, "the daemon has not answered in the time allowed");
}

/* False if a signal came. */
static bool sleep_once(mmd_client *client, const struct exchange *exchange, uint64_t wait_ns) {
    struct channel *channel = &client->channel;
    struct pollfd fds[2] = {
        {.fd = channel->fd, .events = POLLIN | (channel_wants_to_write(channel) ? POLLOUT : 0)},
        {.fd = exchange == NULL ? client->ring.wake_fd : -1, .events = POLLIN},
    };
    if (exchange == NULL && !ring_client_ask_wakeup(&client->ring))
        return true;
    struct timespec limit = {(time_t)(wait_ns / 1000000000), (long)(wait_ns % 1000000000)};
    if (ppoll(fds, COUNT_OF(fds), wait_ns < INT64_MAX ? &limit : NULL, NULL) < 0)
        return errno != EINTR;
    if (fds[0].revents & POLLNVAL)
        channel_end(channel, "this process closed the client's descriptor");
    if (fds[0].revents != 0)
        channel_pump(channel);
    if (fds[1].revents != 0)
        clear_wakeups(client);
    return true;
}

static bool must_pump(mmd_client *client, const struct exchange *exchange, uint64_t now_ns) {
    if (exchange != NULL || channel_wants_to_write(&client->channel))
        return true;
    bool due = client->check_peer_ns != 0 && now_ns >= client->check_peer_ns;
    if (due || client->check_peer_ns == 0)
        client->check_peer_ns = now_ns + CHECK_PEER_NS;
    return due;
}

mmd_status wait_for(mmd_client *client, const struct exchange *exchange, uint64_t spin_ns,
                    uint64_t deadline_ns) {
    uint64_t sleep_from_ns = 0;
    while (!has_come(client, exchange)) {
        uint64_t now_ns = clock_now_ns();
        if (sleep_from_ns == 0)
            sleep_from_ns = add_saturating(now_ns, spin_ns);

        if (now_ns >= sleep_from_ns && now_ns < deadline_ns) {
            if (!sleep_once(client, exchange, deadline_ns - now_ns) && client->interruptible)
                return failure_constant(MMD_INTERRUPTED, "a signal interrupted the wait");
            continue;
        }
        if (must_pump(client, exchange, now_ns))
            channel_pump(&client->channel);
        if (has_come(client, exchange))
            break;
        if (now_ns >= deadline_ns)
            return give_up(client, exchange);
        clock_spin_once();
    }
    return MMD_OK;
}

mmd_status mmd_poll_fd(mmd_client *client, int *fd) {
    mmd_status status = client_enter(client);
    if (status != MMD_OK)
        return status;
    if (fd == NULL)
        return FAIL(MMD_INVALID, "mmd_poll_fd needs a place for the descriptor, got NULL");
    if (client->poll_fd < 0)
        client->poll_fd = epoll_create1(EPOLL_CLOEXEC);
    *fd = client->poll_fd;
    return *fd >= 0 ? MMD_OK : FAIL(MMD_NO_RESOURCES, "cannot make a poll descriptor: %s", strerror(errno));
}
