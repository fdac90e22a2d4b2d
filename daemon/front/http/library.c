#include "daemon/front/http/library.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/front/http/detour.h"
#include "proto/arithmetic.h"

enum { SKIPPED_BODY_BYTES = 64 << 20 }; /* for a route that sets no limit of its own */

static struct library *library_of(const struct visit *visit) {
    return CONTAINER_OF(visit->carrier, struct library, carrier);
}

static void wake(struct library *library);

static void run(struct library *library) {
    (void)MHD_run(library->daemon);
    MHD_UNSIGNED_LONG_LONG wait_ms = 0;
    if (MHD_get_timeout(library->daemon, &wait_ms) == MHD_YES)
        wake(library);
    library->site->vacated(library->site);
    if (library->site->service->status == HEALTH_DRAINING)
        uv_stop(library->site->service->loop);
}

static void on_events(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    run(CONTAINER_OF(poll, struct library, poll));
}

static void on_again(uv_idle_t *idle) {
    uv_idle_stop(idle);
    run(CONTAINER_OF(idle, struct library, again));
}

static void wake(struct library *library) {
    uv_idle_start(&library->again, on_again);
}

static void on_pause_changed(struct visit *visit) {
    if (visit->turn.paused) {
        MHD_suspend_connection(visit->connection);
    } else {
        MHD_resume_connection(visit->connection);
        wake(library_of(visit));
    }
}

/* The library closes the connection when it next runs. */
static void hang_up(struct visit *visit) {
    (void)shutdown(visit->fd, SHUT_RDWR);
}

/* Its epoll is edge-triggered and it stops at a short read, so it misses an end of file that came with the
 * last bytes. A shutdown makes a new edge. */
static bool awaits_client(struct visit *visit) {
    struct pollfd peer = {.fd = visit->fd, .events = POLLRDHUP};
    if (poll(&peer, 1, 0) > 0)
        (void)shutdown(peer.fd, SHUT_RD);
    return true;
}

static ssize_t read_reply(void *context, uint64_t offset, char *block, size_t capacity) {
    struct visit *visit = context;
    size_t count = least(reply_body_bytes(&visit->turn.reply) - offset, capacity);
    reply_read(&visit->turn.reply, offset, block, count);
    visit_count_bytes(visit, count);
    return (ssize_t)count;
}

/* A short reply leaves with its headers in one write, so that a balancer sees all of it or none, and can
 * retry it if the daemon dies. The rest go block by block, which shows progress. */
static struct MHD_Response *create_response(struct visit *visit) {
    struct reply_body *body = &visit->turn.reply.body;
    size_t bytes = reply_body_bytes(&visit->turn.reply);
    if (body->text == NULL)
        return NULL;
    if (bytes > VISIT_PROGRESS_BYTES)
        return MHD_create_response_from_callback(bytes, visit_block_bytes(visit->site, bytes), read_reply,
                                                 visit, NULL);
    if (bytes > body->text_bytes) {
        char *whole = realloc(body->text, bytes);
        if (whole == NULL)
            return NULL;
        tensor_read(body->tensor, 0, whole + body->text_bytes, body->tensor->bytes);
        *body = (struct reply_body){.text = whole, .text_bytes = bytes};
    }
    return MHD_create_response_from_buffer(bytes, body->text, MHD_RESPMEM_PERSISTENT);
}

/* False, here and in the next two, closes the library's descriptor. */
static bool queue_reply(struct visit *visit) {
    const struct reply *reply = &visit->turn.reply;
    visit->turn.replying = true;
    visit_note_progress(visit);
    struct MHD_Response *response = create_response(visit);
    if (response == NULL)
        return false;
    bool whole = true;
    for (size_t i = 0; whole && i < reply->header_count; i++)
        whole = MHD_add_response_header(response, reply->headers[i].name, reply->headers[i].value) == MHD_YES;
    if (whole && (visit->turn.must_close || library_of(visit)->buffer_bytes < VISIT_BUFFER_BYTES))
        whole = MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close") == MHD_YES;
    bool queued = whole && MHD_queue_response(visit->connection, reply->code, response) == MHD_YES;
    MHD_destroy_response(response);
    return queued;
}

/* Replies now if the body is better left unsent. Most clients send all of it before they read, and would see
 * only a reset after an early reply. */
static bool begin_body(struct visit *visit) {
    if (visit->turn.reply.code == 0)
        return true;
    uint64_t declared_bytes = 0;
    bool too_long = visit_header_count(visit, MHD_HTTP_HEADER_CONTENT_LENGTH, &declared_bytes) &&
                    declared_bytes > visit->turn.body_limit_bytes;
    if (too_long || visit_header(visit, MHD_HTTP_HEADER_EXPECT) != NULL)
        return queue_reply(visit);
    return true;
}

/* After a piece of the body has been taken whole. If more is to come, the library has read nothing beyond. */
static bool take_detour(struct visit *visit) {
    const struct visit_turn *turn = &visit->turn;
    uint64_t body_bytes = turn->body_limit_bytes;
    bool exact = visit_header(visit, MHD_HTTP_HEADER_TRANSFER_ENCODING) == NULL &&
                 visit_header_count(visit, MHD_HTTP_HEADER_CONTENT_LENGTH, &body_bytes);
    /* A body in chunks can only be dropped there, and loses its connection, so it must prove to be long. */
    bool is_due = exact || (turn->overloaded && turn->received_bytes > DETOUR_LEAST_BYTES);
    if (!is_due || body_bytes <= turn->received_bytes + DETOUR_LEAST_BYTES)
        return false;
    if (visit->copy_fd < 0)
        visit->copy_fd = fcntl(visit->fd, F_DUPFD_CLOEXEC, 0);
    if (visit->copy_fd < 0 || !detour_begin(visit, visit->copy_fd, body_bytes - turn->received_bytes, exact))
        return false;
    visit->copy_fd = -1;
    return true;
}

/* A piece of the body, or with no bytes its end. */
static bool advance(struct visit *visit, const char *bytes, size_t *count) {
    struct visit_turn *turn = &visit->turn;
    if (*count > 0) {
        size_t taken = visit_offer(visit, bytes, *count);
        *count -= taken;
        visit_count_received(visit, taken);
        if (*count == 0 && turn->is_post && !turn->paused && !visit->closing && take_detour(visit))
            return false;
        return turn->paused || turn->received_bytes <= turn->body_limit_bytes;
    }
    if (turn->reply.code == 0)
        turn->reader->end(turn->reader);
    return turn->reply.code == 0 || turn->replying || queue_reply(visit);
}

static bool keeps_alive(const struct visit *visit, bool is_http_1_0) {
    const char *wish = visit_header(visit, MHD_HTTP_HEADER_CONNECTION);
    if (wish == NULL)
        return !is_http_1_0;
    return strcasestr(wish, "close") == NULL && (!is_http_1_0 || strcasestr(wish, "keep-alive") != NULL);
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *bytes, size_t *count,
                                  void **slot) {
    struct library *library = context;
    if (*slot != NULL)
        return advance(*slot, bytes, count) ? MHD_YES : MHD_NO;
    struct visit *visit =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (visit == NULL)
        return MHD_NO;
    *slot = visit;
    bool is_http_1_0 = strcmp(version, MHD_HTTP_VERSION_1_0) == 0;
    visit->turn = (struct visit_turn){
        .begun = true,
        .is_http_1_0 = is_http_1_0,
        .keep_alive = keeps_alive(visit, is_http_1_0),
        .is_post = strcmp(method, MHD_HTTP_METHOD_POST) == 0,
        .body_limit_bytes = SKIPPED_BODY_BYTES,
        .manner = discard_manner_of(visit->idle_since_ms, uv_now(visit->site->service->loop))};
    visit_note_progress(visit);
    library->dispatch(visit, method, path);
    return begin_body(visit) ? MHD_YES : MHD_NO;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **slot,
                         enum MHD_RequestTerminationCode why) {
    (void)connection, (void)why;
    struct library *library = context;
    struct visit *visit = *slot;
    if (visit != NULL && visit->carrier == &library->carrier)
        visit_finish(visit);
    *slot = NULL;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **slot,
                          enum MHD_ConnectionNotificationCode event) {
    struct library *library = context;
    struct visit *visit = *slot;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        int fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        *slot = visit = visit_create(library->site, &library->carrier, connection, fd);
        if (visit == NULL)
            return;
        visit->idle_since_ms = library->idle_since_ms;
        visit->copy_fd = library->copy_fd;
        library->copy_fd = -1;
    } else if (visit != NULL) {
        if (visit->carrier == &library->carrier)
            (void)shutdown(visit->fd, SHUT_WR); /* as the library would, but for MHD_USE_TURBO */
        if (visit->copy_fd >= 0)
            close(visit->copy_fd);
        visit->connection = NULL;
        visit_drop_holder(visit);
    }
}

bool library_open(struct library *library, unsigned connections_max, struct error *error) {
    uv_loop_t *loop = library->site->service->loop;
    library->carrier = (struct carrier){
        .pause_changed = on_pause_changed, .hang_up = hang_up, .awaits_client = awaits_client};
    /* Without MHD_USE_TURBO it shuts a socket down as it closes it, which would end a detour's copy too. */
    struct MHD_Daemon *daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_USE_TURBO | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL,
        on_request, library, MHD_OPTION_NOTIFY_CONNECTION, on_connection, library,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, library, MHD_OPTION_CONNECTION_LIMIT, connections_max,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, library->buffer_bytes, MHD_OPTION_END);
    if (daemon == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "libmicrohttpd %s did not start", MHD_get_version());
    int failure =
        uv_poll_init(loop, &library->poll, MHD_get_daemon_info(daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd);
    if (failure != 0) {
        MHD_stop_daemon(daemon);
        return error_set(error, STATUS_BAD_REQUEST, "cannot poll libmicrohttpd: %s", uv_strerror(failure));
    }
    uv_poll_start(&library->poll, UV_READABLE, on_events);
    uv_idle_init(loop, &library->again);
    library->daemon = daemon;
    library->has_handles = true;
    return true;
}

void library_add(struct library *library, int fd, int copy_fd, const struct sockaddr *peer,
                 socklen_t peer_bytes, uint64_t idle_since_ms) {
    library->copy_fd = copy_fd;
    library->idle_since_ms = idle_since_ms;
    (void)MHD_add_connection(library->daemon, fd, peer, peer_bytes); /* a failure closes the descriptor */
    run(library);
    if (library->copy_fd >= 0)
        close(library->copy_fd);
    library->copy_fd = -1;
}

static void on_closed(uv_handle_t *poll) {
    CONTAINER_OF(poll, struct library, poll)->has_handles = false;
}

void library_close(struct library *library) {
    if (!library->has_handles)
        return;
    uv_close((uv_handle_t *)&library->poll, on_closed);
    uv_close((uv_handle_t *)&library->again, NULL);
    MHD_stop_daemon(library->daemon);
}
