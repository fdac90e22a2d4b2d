#include "daemon/front/http/leftover.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/front/stall.h"

enum {
    REPLY_BYTES = 4096,
    WATCH_HANG_UP = UV_PRIORITIZED, /* asks for nothing, yet libuv still reports a reset */
};

struct leftover {
    struct site *site;
    struct list_node in_site;
    int fd;
    uv_poll_t poll;
    struct discard discard;
    struct stall stall;
    uint64_t left_bytes;
    bool keep_alive, ended;
};

static struct leftover *leftover_at(struct list_node *node) {
    return CONTAINER_OF(node, struct leftover, in_site);
}

static void on_closed(uv_handle_t *poll) {
    struct leftover *leftover = CONTAINER_OF(poll, struct leftover, poll);
    leftover->site->unfreed_leftovers--;
    free(leftover);
}

/* No worker has the socket. */
static void release(struct leftover *leftover) {
    uv_close((uv_handle_t *)&leftover->poll, on_closed);
    if (leftover->keep_alive)
        leftover->site->adopt(leftover->site, leftover->fd);
    else
        close(leftover->fd);
}

static void end(struct leftover *leftover, bool keep_alive) {
    leftover->ended = true;
    leftover->keep_alive = keep_alive;
    list_remove(&leftover->site->leftovers, &leftover->in_site);
    leftover->site->connections--;
    uv_poll_stop(&leftover->poll);
    discard_cancel(&leftover->discard);
    if (!leftover->discard.active)
        release(leftover);
}

static void on_ready(uv_poll_t *poll, int status, int events) {
    struct leftover *leftover = CONTAINER_OF(poll, struct leftover, poll);
    if (status < 0 || (events & WATCH_HANG_UP) != 0) {
        end(leftover, false);
        return;
    }
    uv_poll_start(poll, WATCH_HANG_UP, on_ready);
    discard_start(&leftover->discard, &leftover->site->service->discards, leftover->fd, leftover->left_bytes);
}

/* Returns for how long the client has been stalling. */
static uint64_t watch_clock(struct leftover *leftover) {
    return stall_update(&leftover->stall, true, uv_now(leftover->site->service->loop));
}

static void on_discarded(struct discard *discard) {
    struct leftover *leftover = CONTAINER_OF(discard, struct leftover, discard);
    leftover->left_bytes -= discard->dropped_bytes;
    if (leftover->ended) {
        release(leftover);
    } else if (discard->at_end || leftover->left_bytes == 0) {
        end(leftover, leftover->keep_alive && leftover->left_bytes == 0);
    } else {
        stall_excuse(&leftover->stall, discard->waited_ms, uv_now(leftover->site->service->loop));
        stall_note_bytes(&leftover->stall, discard->dropped_bytes);
        watch_clock(leftover);
        uv_poll_start(&leftover->poll, UV_READABLE, on_ready);
    }
}

static struct leftover *create(struct site *site, int library_fd) {
    struct leftover *leftover = calloc(1, sizeof *leftover);
    int fd = leftover != NULL ? fcntl(library_fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (fd < 0 || uv_poll_init(site->service->loop, &leftover->poll, fd) != 0) {
        if (fd >= 0)
            close(fd);
        free(leftover);
        return NULL;
    }
    leftover->site = site;
    leftover->fd = fd;
    leftover->discard.done = on_discarded;
    list_append(&site->leftovers, &leftover->in_site);
    site->connections++;
    site->unfreed_leftovers++;
    return leftover;
}

bool leftover_take_over(struct visit *visit, uint64_t left_bytes, bool exact) {
    const struct visit_turn *turn = &visit->turn;
    bool keep_alive = exact && turn->keep_alive;
    char reply[REPLY_BYTES];
    int bytes =
        snprintf(reply, sizeof reply,
                 "HTTP/1.1 %u %s\r\n%sContent-Type: application/json\r\nContent-Length: %zu\r\n\r\n%.*s",
                 turn->code, MHD_get_reason_phrase_for(turn->code), keep_alive ? "" : "Connection: close\r\n",
                 turn->body.text_bytes, (int)turn->body.text_bytes, turn->body.text);
    /* A socket that shows as writable has room for so little. An earlier reply may still fill it. */
    struct pollfd socket = {.fd = visit_descriptor(visit), .events = POLLOUT};
    if (bytes >= REPLY_BYTES || poll(&socket, 1, 0) <= 0)
        return false;
    struct leftover *leftover = create(visit->site, socket.fd);
    if (leftover == NULL)
        return false;
    leftover->left_bytes = left_bytes;
    leftover->keep_alive = keep_alive;
    if (send(leftover->fd, reply, (size_t)bytes, MSG_NOSIGNAL) != bytes) {
        end(leftover, false);
        return true;
    }
    if (!exact)
        (void)shutdown(leftover->fd, SHUT_WR); /* only the client knows where its body ends */
    watch_clock(leftover);
    uv_poll_start(&leftover->poll, UV_READABLE, on_ready);
    return true;
}

void leftovers_inspect(struct site *site) {
    for (struct list_node *node = site->leftovers.first, *next = NULL; node != NULL; node = next) {
        next = node->next;
        struct leftover *leftover = leftover_at(node);
        if (!leftover->discard.active && watch_clock(leftover) >= site->service->options->limits.stall_ms) {
            log_line(LEVEL_WARNING,
                     "closing an HTTP connection that stalled in mid-request (limits.stall_ms)");
            end(leftover, false);
        }
    }
}

bool leftovers_close_oldest(struct site *site) {
    if (site->leftovers.first == NULL)
        return false;
    end(leftover_at(site->leftovers.first), false);
    return true;
}
