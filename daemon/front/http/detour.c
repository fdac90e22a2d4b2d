#include "daemon/front/http/detour.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/arithmetic.h"

enum {
    READ_BYTES = 64 << 10,  /* of what does not go straight to the pool */
    SEND_BYTES = 512 << 10, /* then other connections have their turn */
    SEND_PIECES = 8,
    KERNEL_BUFFER_BYTES = 1 << 20,
    WATCH_HANG_UP = UV_PRIORITIZED, /* asks for nothing, yet libuv still reports a reset */
};

struct detour {
    struct carrier carrier;
    struct visit *visit;
    uv_poll_t poll;
    int events;
    bool hauling, brisk;
    bool returning; /* to the library, once it is closed */
    bool broken;

    bool exact;
    uint64_t left_bytes;
    struct discard discard;

    char head[REPLY_HEAD_BYTES];
    size_t head_bytes, sent_bytes; /* the second counts the head too */
};

static void advance(struct detour *detour, int events);

static struct detour *detour_of(const struct visit *visit) {
    return CONTAINER_OF(visit->carrier, struct detour, carrier);
}

static bool is_away(const struct detour *detour) {
    return detour->hauling || detour->discard.active;
}

/* To close with bytes unread, such as a pipelined request, would reset the connection, and drop whatever the
 * kernel still has to send of the reply. */
static void drop_unread(int fd) {
    char unread[READ_BYTES];
    (void)recv(fd, unread, sizeof unread, MSG_TRUNC);
}

static void on_closed(uv_handle_t *poll) {
    struct detour *detour = CONTAINER_OF(poll, struct detour, poll);
    struct site *site = detour->visit->site;
    int fd = detour->visit->fd;
    uint64_t idle_since_ms = detour->visit->idle_since_ms;
    visit_drop_holder(detour->visit);
    if (detour->returning) {
        site->adopt(site, fd, idle_since_ms);
    } else {
        if (!detour->broken)
            drop_unread(fd);
        close(fd);
        site->vacated(site);
    }
    free(detour);
}

/* It is called again when a worker that has the socket lets go, which is soon. A shutdown would be no help:
 * the worker would empty the socket with its window shut, and a blocked sender would never get a reset. */
static void end(struct detour *detour) {
    detour->visit->closing = true;
    discard_cancel(&detour->discard);
    if (is_away(detour))
        uv_poll_stop(&detour->poll);
    else if (!uv_is_closing((uv_handle_t *)&detour->poll))
        uv_close((uv_handle_t *)&detour->poll, on_closed);
}

static bool may_try_again(ssize_t moved) {
    return moved < 0 && (errno == EAGAIN || errno == EINTR);
}

static void count_received(struct detour *detour, size_t bytes) {
    detour->left_bytes -= bytes;
    visit_count_received(detour->visit, bytes);
}

static void on_discarded(struct discard *discard) {
    struct detour *detour = CONTAINER_OF(discard, struct detour, discard);
    visit_excuse(detour->visit, discard->waited_ms);
    count_received(detour, discard->dropped_bytes);
    if (discard->at_end)
        end(detour);
    else
        advance(detour, 0);
}

static void note_hauled(struct detour *detour, const struct haul *haul) {
    detour->hauling = false;
    detour->brisk = haul->moved_bytes >= HAUL_BRISK_BYTES;
    visit_excuse(detour->visit, haul->waited_ms);
}

static void on_hauled_in(struct haul *haul) {
    struct detour *detour = haul->context;
    struct body_reader *reader = detour->visit->turn.reader;
    note_hauled(detour, haul);
    reader->filled(reader, haul->moved_bytes);
    count_received(detour, haul->moved_bytes);
    advance(detour, detour->brisk ? UV_READABLE : 0);
}

static bool receive_rows(struct detour *detour, struct body_room room) {
    struct visit *visit = detour->visit;
    uint64_t bytes = least(detour->left_bytes, room.tensor->bytes - room.offset);
    struct haul *haul =
        detour->brisk ? haul_in(&visit->site->service->hauls, visit, room.tensor, room.offset, bytes) : NULL;
    if (haul != NULL) {
        detour->hauling = true;
        haul_start(haul, visit->fd, on_hauled_in, detour);
        return true;
    }
    struct iovec span = tensor_span(room.tensor, room.offset);
    ssize_t got = recv(visit->fd, span.iov_base, least(span.iov_len, bytes), 0);
    size_t count = got > 0 ? (size_t)got : 0;
    detour->brisk = count >= HAUL_BRISK_BYTES;
    visit->turn.reader->filled(visit->turn.reader, count);
    count_received(detour, count);
    return got > 0 || may_try_again(got);
}

/* A reader that pauses takes only some of the bytes, so they stay in the socket until it has seen them. */
static bool receive_copy(struct detour *detour) {
    char bytes[READ_BYTES];
    ssize_t got = recv(detour->visit->fd, bytes, least(sizeof bytes, detour->left_bytes), MSG_PEEK);
    if (got <= 0)
        return may_try_again(got);
    size_t taken = visit_offer(detour->visit, bytes, (size_t)got);
    count_received(detour, taken);
    return taken == 0 || recv(detour->visit->fd, bytes, taken, MSG_TRUNC) == (ssize_t)taken;
}

/* False, here and in send_reply, if the connection has broken. */
static bool receive_body(struct detour *detour) {
    struct visit *visit = detour->visit;
    struct body_room room;
    if (visit->turn.reply.code == 0 && visit->turn.reader->find_room(visit->turn.reader, &room))
        return receive_rows(detour, room);
    if (visit->turn.reply.code == 0 || detour->left_bytes <= DISCARD_LEAST_BYTES)
        return receive_copy(detour);
    discard_start(&detour->discard, &visit->site->service->discards, visit->fd, detour->left_bytes,
                  visit->turn.manner);
    return true;
}

static size_t unsent_bytes(const struct detour *detour) {
    return detour->head_bytes + reply_body_bytes(&detour->visit->turn.reply) - detour->sent_bytes;
}

static struct iovec piece_at(const void *source, size_t offset) {
    const struct detour *detour = source;
    if (offset < detour->head_bytes)
        return (struct iovec){(char *)detour->head + offset, detour->head_bytes - offset};
    return reply_piece(&detour->visit->turn.reply, offset - detour->head_bytes);
}

static void count_sent(struct detour *detour, size_t bytes) {
    detour->sent_bytes += bytes;
    visit_count_bytes(detour->visit, bytes);
    if (!detour->exact && unsent_bytes(detour) == 0)
        (void)shutdown(detour->visit->fd, SHUT_WR); /* only the client knows where its body ends */
}

static void on_hauled_out(struct haul *haul) {
    struct detour *detour = haul->context;
    note_hauled(detour, haul);
    count_sent(detour, haul->moved_bytes);
    advance(detour, detour->brisk ? UV_WRITABLE : 0);
}

static void begin_reply(struct detour *detour) {
    struct visit_turn *turn = &detour->visit->turn;
    turn->keep_alive &= detour->exact && !turn->must_close;
    const char *connection = !turn->keep_alive ? "close" : turn->is_http_1_0 ? "Keep-Alive" : NULL;
    detour->head_bytes = reply_write_head(&turn->reply, connection, detour->head);
    detour->brisk = true;
    turn->replying = detour->left_bytes == 0;
    visit_note_progress(detour->visit);
}

static bool send_reply(struct detour *detour) {
    struct visit *visit = detour->visit;
    if (visit->turn.reply.body.text == NULL)
        return false;
    if (detour->head_bytes == 0)
        begin_reply(detour);
    struct haul *haul = detour->brisk ? haul_out(&visit->site->service->hauls, visit, piece_at, detour,
                                                 detour->sent_bytes, unsent_bytes(detour))
                                      : NULL;
    if (haul != NULL) {
        detour->hauling = true;
        haul_start(haul, visit->fd, on_hauled_out, detour);
        return true;
    }
    struct iovec pieces[SEND_PIECES];
    size_t count = haul_list_pieces(pieces, SEND_PIECES, piece_at, detour, detour->sent_bytes,
                                    least(unsent_bytes(detour), SEND_BYTES));
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    int more = detour->exact ? 0 : MSG_MORE; /* to leave in one packet with the shutdown */
    ssize_t sent = sendmsg(visit->fd, &message, MSG_NOSIGNAL | more);
    detour->brisk = sent >= HAUL_BRISK_BYTES;
    if (sent > 0)
        count_sent(detour, (size_t)sent);
    return sent > 0 || may_try_again(sent);
}

static bool is_sent(const struct detour *detour) {
    return detour->head_bytes > 0 && unsent_bytes(detour) == 0;
}

static bool wants_input(const struct detour *detour) {
    const struct visit_turn *turn = &detour->visit->turn;
    return !turn->begun || (detour->left_bytes > 0 && !turn->paused && !is_away(detour));
}

/* The reader's last call is made with the reply, which it mostly leads to. */
static bool wants_output(const struct detour *detour) {
    const struct visit_turn *turn = &detour->visit->turn;
    return turn->begun && !turn->paused && !detour->hauling &&
           (detour->left_bytes == 0 || turn->overloaded) && !is_sent(detour);
}

static void on_ready(uv_poll_t *poll, int status, int events) {
    struct detour *detour = CONTAINER_OF(poll, struct detour, poll);
    detour->broken = status < 0 || (events & WATCH_HANG_UP) != 0;
    detour->returning = !detour->broken && !detour->visit->turn.begun;
    if (detour->broken || detour->returning)
        end(detour);
    else
        advance(detour, events);
}

/* A paused visit is not watched, so an accepted request runs even if its client leaves. */
static void watch(struct detour *detour) {
    int events = (wants_input(detour) ? UV_READABLE : 0) | (wants_output(detour) ? UV_WRITABLE : 0);
    if (events == 0 && !detour->visit->turn.paused)
        events = WATCH_HANG_UP;
    if (events != detour->events)
        uv_poll_start(&detour->poll, events, on_ready);
    detour->events = events;
}

/* False if the connection is to end. */
static bool step(struct detour *detour, int events) {
    struct visit_turn *turn = &detour->visit->turn;
    if ((events & UV_READABLE) != 0 && wants_input(detour) && !receive_body(detour))
        return false;
    if (turn->reply.code != 0 && detour->left_bytes > 0)
        visit_dismiss_reader(detour->visit); /* the request is over, however long its body takes to drop */
    if (wants_output(detour) && turn->reply.code == 0)
        turn->reader->end(turn->reader);
    bool may_send = (events & UV_WRITABLE) != 0 || detour->head_bytes == 0;
    if (may_send && wants_output(detour) && !send_reply(detour))
        return false;
    if (detour->left_bytes > 0 || is_away(detour) || !is_sent(detour))
        return true;
    bool keep_alive = turn->keep_alive;
    visit_finish(detour->visit);
    return keep_alive;
}

static void advance(struct detour *detour, int events) {
    if (detour->visit->closing || !step(detour, events))
        end(detour);
    else
        watch(detour);
}

static void on_pause_changed(struct visit *visit) {
    if (!visit->closing)
        watch(detour_of(visit));
}

static void hang_up(struct visit *visit) {
    detour_of(visit)->returning = false;
    end(detour_of(visit));
}

static bool awaits_client(struct visit *visit) {
    return !is_away(detour_of(visit));
}

/* Left to itself the kernel grows the buffer until it holds whole refused bodies, outside every limit of
 * ours. Only a distant client needs that much. Setting it opens the window, and this thread would then carry
 * megabytes from a refused client that is about to hang up, so for such a one it is left to the worker. */
static void bound_kernel_buffer(struct detour *detour) {
    const struct visit *visit = detour->visit;
    if (!visit->site->endpoint.loopback)
        return;
    if (visit->turn.reply.code != 0)
        detour->discard.buffer_bytes = KERNEL_BUFFER_BYTES;
    else
        (void)setsockopt(visit->fd, SOL_SOCKET, SO_RCVBUF, &(int){KERNEL_BUFFER_BYTES}, sizeof(int));
}

bool detour_begin(struct visit *visit, int fd, uint64_t left_bytes, bool exact) {
    struct detour *detour = calloc(1, sizeof *detour);
    if (detour == NULL || uv_poll_init(visit->site->service->loop, &detour->poll, fd) != 0) {
        free(detour);
        return false;
    }
    detour->carrier = (struct carrier){
        .pause_changed = on_pause_changed, .hang_up = hang_up, .awaits_client = awaits_client};
    detour->visit = visit;
    detour->exact = exact;
    detour->left_bytes = left_bytes;
    detour->discard.done = on_discarded;
    visit->carrier = &detour->carrier;
    visit->fd = fd;
    visit->holders++;
    bound_kernel_buffer(detour);
    advance(detour, UV_READABLE);
    return true;
}
