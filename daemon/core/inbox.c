/* No wakeup is lost because both sides use sequentially consistent operations in opposite order: a sender
 * stores its request or flag and then reads `asleep`; the engine stores `asleep` and then looks for those. */
#include "daemon/core/inbox.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

bool inbox_open(struct inbox *inbox, struct error *error) {
    *inbox = (struct inbox){.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return inbox->fd >= 0 ||
           error_set(error, STATUS_OVERLOADED, "cannot make the engine's eventfd: %s", strerror(errno));
}

void inbox_close(struct inbox *inbox) {
    if (inbox->fd >= 0)
        close(inbox->fd);
}

static void end_sleep(struct inbox *inbox) {
    if (atomic_load(&inbox->asleep) && atomic_exchange(&inbox->asleep, false))
        (void)eventfd_write(inbox->fd, 1);
}

void inbox_post(struct inbox *inbox, struct request *request) {
    struct request *newest = NULL;
    do
        request->next = newest;
    while (!atomic_compare_exchange_weak(&inbox->newest, &newest, request));
    end_sleep(inbox);
}

void inbox_signal(struct inbox *inbox) {
    atomic_store(&inbox->signalled, true);
    end_sleep(inbox);
}

struct request *inbox_take(struct inbox *inbox) {
    if (atomic_load_explicit(&inbox->newest, memory_order_relaxed) == NULL)
        return NULL;
    struct request *oldest = NULL;
    for (struct request *request = atomic_exchange(&inbox->newest, NULL), *older; request; request = older) {
        older = request->next;
        request->next = oldest;
        oldest = request;
    }
    return oldest;
}

bool inbox_was_signalled(struct inbox *inbox) {
    return atomic_load_explicit(&inbox->signalled, memory_order_relaxed) &&
           atomic_exchange(&inbox->signalled, false);
}

void inbox_wait(struct inbox *inbox, int other_fd, uint64_t timeout_ns) {
    struct pollfd fds[] = {{.fd = inbox->fd, .events = POLLIN}, {.fd = other_fd, .events = POLLIN}};
    struct timespec timeout = {(time_t)(timeout_ns / 1000000000), (long)(timeout_ns % 1000000000)};
    atomic_store(&inbox->asleep, true);
    if (atomic_load(&inbox->newest) == NULL && !atomic_load(&inbox->signalled))
        (void)ppoll(fds, COUNT_OF(fds), &timeout, NULL);
    atomic_store(&inbox->asleep, false);
    eventfd_t count;
    if (fds[0].revents != 0)
        (void)eventfd_read(inbox->fd, &count);
}
