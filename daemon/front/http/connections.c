#include "daemon/front/http/connections.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "daemon/front/http/tcp_bytes.h"

enum { PROGRESS_BYTES = 64 << 10 };

struct http_connection {
    struct http_connections *all;
    struct list_node in_open;
    int fd;
    enum http_phase phase;
    bool ended, timed;
    enum status outcome;
    uint64_t progress_ms, progress_bytes; /* once `timed`: the stall clock's start, and the bytes by then */
    uint64_t answered_bytes;              /* that had been received when the last reply began */
    bool alternates;                      /* the client has sent more between the last two replies */
};

/* libmicrohttpd tells of a request only once its first line is whole. */
static void notice_request(struct http_connection *connection) {
    if (connection->phase <= HTTP_IDLE && tcp_bytes_of(connection->fd).received > connection->answered_bytes)
        connection->phase = HTTP_READING;
}

/* libmicrohttpd can reply only to a whole request, so one that is cut short is answered on its socket. No
 * reply of ours is queued before HTTP_SENDING, which an ended connection cannot enter. */
static void end(struct http_connection *connection, const struct error *error) {
    notice_request(connection);
    if (connection->phase == HTTP_READING || connection->phase == HTTP_SERVING) {
        struct text body;
        char head[192];
        text_init(&body);
        http_write_error(&body, error);
        int head_bytes = snprintf(
            head, sizeof head,
            "HTTP/1.1 %s\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: "
            "%zu\r\n\r\n",
            error->status == STATUS_TIMEOUT ? "408 Request Timeout" : "503 Service Unavailable", body.bytes);
        struct iovec pieces[] = {{head, (size_t)head_bytes}, {body.data, body.bytes}};
        sendmsg(connection->fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2},
                MSG_NOSIGNAL | MSG_DONTWAIT);
        text_free(&body);
        connection->outcome = error->status;
    }
    shutdown(connection->fd, SHUT_RDWR);
    connection->ended = true;
    connection->all->ended_count++;
    list_remove(&connection->all->open, &connection->in_open);
    connection->all->service->http_connections--;
}

void http_write_error(struct text *text, const struct error *error) {
    text_add(text, "{\"error\":");
    text_add_string(text, error->message);
    text_string_field(text, "code", status_name(error->status));
    text_add(text, status_worth_retry(error->status) ? ",\"retry\":true}" : ",\"retry\":false}");
}

/* One with no request under way if there is any, and never one that waits for the daemon. */
static void make_room(struct http_connections *all) {
    struct http_connection *chosen = NULL;
    for (struct list_node *node = all->open.first; node != NULL; node = node->next) {
        struct http_connection *each = CONTAINER_OF(node, struct http_connection, in_open);
        if (each->phase <= HTTP_IDLE || (chosen == NULL && each->phase != HTTP_SERVING))
            chosen = each;
        if (each->phase <= HTTP_IDLE)
            break;
    }
    if (chosen == NULL)
        return;
    struct error error;
    error_set(&error, STATUS_OVERLOADED, "closing the quietest of %zu HTTP connections to make room",
              all->most);
    log_line(LEVEL_WARNING, "%s", error.message);
    end(chosen, &error);
}

struct http_connection *http_connection_add(struct http_connections *all, int fd) {
    struct http_connection *connection = malloc(sizeof *connection);
    if (connection == NULL)
        return NULL;
    *connection = (struct http_connection){.all = all, .fd = fd};
    pthread_mutex_lock(&all->lock);
    bool is_full = all->service->http_connections >= all->most;
    if (is_full)
        make_room(all);
    list_append(&all->open, &connection->in_open);
    all->service->http_connections++;
    size_t pause_ms = is_full ? all->ended_count : 0;
    pthread_mutex_unlock(&all->lock);
    /* This is the thread that accepts. At its own limit libmicrohttpd would close newcomers, so it is held
     * back while the threads of ended connections finish. */
    if (pause_ms > 0)
        uv_sleep((unsigned)pause_ms);
    return connection;
}

void http_connection_remove(struct http_connection *connection) {
    struct http_connections *all = connection->all;
    pthread_mutex_lock(&all->lock);
    all->ended_count -= connection->ended;
    if (!connection->ended) {
        list_remove(&all->open, &connection->in_open);
        all->service->http_connections--;
    }
    pthread_mutex_unlock(&all->lock);
    free(connection);
}

bool http_connection_enter(struct http_connection *connection, enum http_phase phase) {
    uint64_t received_bytes = phase == HTTP_SENDING ? tcp_bytes_of(connection->fd).received : 0;
    pthread_mutex_lock(&connection->all->lock);
    bool open = !connection->ended;
    connection->phase = phase;
    connection->timed = false;
    if (phase == HTTP_SENDING) {
        connection->alternates =
            connection->answered_bytes > 0 && received_bytes > connection->answered_bytes;
        connection->answered_bytes = received_bytes;
    }
    if (open) {
        list_remove(&connection->all->open, &connection->in_open);
        list_append(&connection->all->open, &connection->in_open);
    }
    pthread_mutex_unlock(&connection->all->lock);
    return open;
}

/* After a first request the client may be waiting for the close, and a pipelined one has been read already.
 */
bool http_connection_expects_request(const struct http_connection *connection) {
    return connection->alternates &&
           poll(&(struct pollfd){.fd = connection->fd, .events = POLLIN}, 1, 0) == 0;
}

enum status http_connection_outcome(struct http_connection *connection) {
    pthread_mutex_lock(&connection->all->lock);
    enum status outcome = connection->outcome;
    pthread_mutex_unlock(&connection->all->lock);
    return outcome;
}

/* The kernel's counts show progress in headers and replies too, of which libmicrohttpd tells nothing. */
static bool has_stalled(struct http_connection *connection) {
    const struct service *service = connection->all->service;
    uint64_t now_ms = uv_now(service->loop);
    /* Idle connections may be many, so each is looked at only once in a stall's time. */
    if (connection->phase == HTTP_IDLE &&
        now_ms - connection->progress_ms >= service_sender_stall_ms(service)) {
        connection->progress_ms = now_ms;
        notice_request(connection);
    }
    if (connection->phase == HTTP_IDLE || connection->phase == HTTP_SERVING)
        return false;
    struct tcp_bytes moved = tcp_bytes_of(connection->fd);
    uint64_t bytes = moved.sent + moved.received;
    if (!connection->timed || bytes - connection->progress_bytes >= PROGRESS_BYTES) {
        connection->timed = true;
        connection->progress_ms = now_ms;
        connection->progress_bytes = bytes;
    }
    return now_ms - connection->progress_ms >= (connection->phase == HTTP_READING
                                                    ? service_sender_stall_ms(service)
                                                    : service->options->limits.stall_ms);
}

void http_connections_check(struct http_connections *all, bool stopping) {
    pthread_mutex_lock(&all->lock);
    for (struct list_node *node = all->open.first, *next; node != NULL; node = next) {
        struct http_connection *each = CONTAINER_OF(node, struct http_connection, in_open);
        next = node->next;
        if (!stopping && !has_stalled(each))
            continue;
        if (all->service->status <= HEALTH_READY && each->phase != HTTP_NEW)
            log_line(LEVEL_WARNING, "closing an HTTP connection that stalled in mid-%s (limits.stall_ms)",
                     each->phase == HTTP_SENDING ? "reply" : "request");
        struct error error;
        service_explain_stall(all->service, &error);
        end(each, &error);
    }
    pthread_mutex_unlock(&all->lock);
}
