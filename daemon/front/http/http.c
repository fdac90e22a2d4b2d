#include "daemon/front/http/http.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/front/http/acceptor.h"
#include "daemon/front/http/leftover.h"
#include "proto/arithmetic.h"

enum {
    SWEEP_MS = 500,
    HOLD_MS_MAX = 10,              /* health checks are newcomers too */
    SKIPPED_BODY_BYTES = 64 << 20, /* for a route that sets no limit of its own */
};

struct http {
    struct site site;
    dispatch_fn *dispatch;
    struct acceptor acceptor;
    struct MHD_Daemon *library; /* NULL once stopped */
    uv_poll_t poll;             /* the library's epoll descriptor */
    uv_idle_t again;            /* while it has work that no event will announce */
    uv_timer_t sweep;
    uint64_t newcomers_ns; /* when the first connection since the library's last run came, or 0 */
    bool closed;
};

static struct visit *visit_at(struct list_node *node) {
    return CONTAINER_OF(node, struct visit, in_site);
}

/* A run moves only 32 KiB of each body, but sees a newcomer's refusal through. So that a crowd of them cannot
 * starve the bodies under way, those then get as long as the newcomers took. */
static void share_time(struct http *http, bool is_busy) {
    uint64_t now_ns = uv_hrtime();
    if (!is_busy)
        http->acceptor.held_until_ns = 0;
    else if (http->newcomers_ns != 0)
        http->acceptor.held_until_ns = now_ns + least(now_ns - http->newcomers_ns, HOLD_MS_MAX * 1000000ULL);
    http->newcomers_ns = 0;
}

static void run_library(struct http *http) {
    (void)MHD_run(http->library);
    MHD_UNSIGNED_LONG_LONG wait_ms = 0;
    bool is_busy = MHD_get_timeout(http->library, &wait_ms) == MHD_YES;
    if (is_busy)
        http->site.wake(&http->site);
    share_time(http, is_busy);
    acceptor_restock(&http->acceptor);
    if (http->site.service->status == HEALTH_DRAINING)
        uv_stop(http->site.service->loop);
}

static void on_events(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    run_library(CONTAINER_OF(poll, struct http, poll));
}

static void on_again(uv_idle_t *idle) {
    uv_idle_stop(idle);
    run_library(CONTAINER_OF(idle, struct http, again));
}

static void wake(struct site *site) {
    struct http *http = CONTAINER_OF(site, struct http, site);
    uv_idle_start(&http->again, on_again);
}

static void on_sweep(uv_timer_t *timer) {
    struct http *http = CONTAINER_OF(timer, struct http, sweep);
    for (struct list_node *node = http->site.visits.first; node != NULL; node = node->next)
        visit_inspect(visit_at(node));
    leftovers_inspect(&http->site);
    if (http->site.connections == 0)
        uv_timer_stop(timer);
}

static void start_sweep(struct http *http) {
    uint64_t quarter_ms = http->site.service->options->limits.stall_ms / 4 + 1;
    uint64_t period_ms = least(quarter_ms, SWEEP_MS);
    if (!uv_is_active((uv_handle_t *)&http->sweep))
        uv_timer_start(&http->sweep, on_sweep, period_ms, period_ms);
}

/* Closes a connection that has had its refusal, or else the one that has been quiet for longest, short of
 * losing an accepted request. */
static void make_room(struct acceptor *acceptor) {
    struct http *http = CONTAINER_OF(acceptor, struct http, acceptor);
    if (leftovers_close_oldest(&http->site))
        return;
    for (struct list_node *node = http->site.visits.first; node != NULL; node = node->next) {
        struct visit *visit = visit_at(node);
        if (!visit->closing && !visit->turn.accepted && !visit->turn.paused) {
            log_line(LEVEL_WARNING, "closing the quietest of %zu HTTP connections to make room",
                     http->site.connections);
            visit_hang_up(visit);
            return;
        }
    }
}

static void on_accepted(struct acceptor *acceptor, int fd, const struct sockaddr *peer, socklen_t bytes) {
    struct http *http = CONTAINER_OF(acceptor, struct http, acceptor);
    if (http->site.connections >= HTTP_CONNECTIONS_MAX)
        make_room(acceptor);
    if (http->newcomers_ns == 0)
        http->newcomers_ns = uv_hrtime();
    (void)MHD_add_connection(http->library, fd, peer, bytes); /* a failure closes the descriptor */
    wake(&http->site);
    start_sweep(http);
}

static void adopt(struct site *site, int fd) {
    struct http *http = CONTAINER_OF(site, struct http, site);
    struct sockaddr_storage peer;
    socklen_t bytes = sizeof peer;
    if (getpeername(fd, (struct sockaddr *)&peer, &bytes) == 0)
        on_accepted(&http->acceptor, fd, (struct sockaddr *)&peer, bytes);
    else
        close(fd);
}

static void on_connection(void *context, struct MHD_Connection *connection, void **slot,
                          enum MHD_ConnectionNotificationCode event) {
    struct site *site = context;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        struct visit *visit = malloc(sizeof *visit);
        if (visit == NULL)
            return;
        *visit = (struct visit){.site = site, .connection = connection};
        list_append(&site->visits, &visit->in_site);
        site->connections++;
        *slot = visit;
    } else if (*slot != NULL) {
        struct visit *visit = *slot;
        if (!visit->taken_over)
            (void)shutdown(visit_descriptor(visit),
                           SHUT_WR); /* as the library would, but for MHD_USE_TURBO */
        visit_finish(visit);
        list_remove(&site->visits, &visit->in_site);
        site->connections--;
        free(visit);
    }
}

static bool keeps_alive(const struct visit *visit, const char *version) {
    const char *wish = visit_header(visit, MHD_HTTP_HEADER_CONNECTION);
    return strcmp(version, MHD_HTTP_VERSION_1_1) == 0 && (wish == NULL || strcasestr(wish, "close") == NULL);
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *bytes, size_t *count,
                                  void **slot) {
    (void)context;
    if (*slot != NULL)
        return visit_advance(*slot, bytes, count) ? MHD_YES : MHD_NO;
    struct visit *visit =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (visit == NULL)
        return MHD_NO;
    *slot = visit;
    visit->turn = (struct visit_turn){.begun = true,
                                      .keep_alive = keeps_alive(visit, version),
                                      .may_answer_early = strcmp(method, MHD_HTTP_METHOD_POST) == 0,
                                      .body_limit_bytes = SKIPPED_BODY_BYTES};
    visit_note_progress(visit);
    CONTAINER_OF(visit->site, struct http, site)->dispatch(visit, method, path);
    return visit_begin_body(visit) ? MHD_YES : MHD_NO;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **slot,
                         enum MHD_RequestTerminationCode why) {
    (void)context, (void)connection, (void)why;
    if (*slot != NULL)
        visit_finish(*slot);
    *slot = NULL;
}

static bool start_library(struct http *http, struct error *error) {
    uv_loop_t *loop = http->site.service->loop;
    /* Without MHD_USE_TURBO it shuts a socket down as it closes it, which would end a leftover's copy too. */
    http->library =
        MHD_start_daemon(MHD_USE_EPOLL | MHD_USE_TURBO | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME,
                         0, NULL, NULL, on_request, NULL, MHD_OPTION_NOTIFY_CONNECTION, on_connection,
                         &http->site, MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL,
                         MHD_OPTION_CONNECTION_LIMIT, 2U * HTTP_CONNECTIONS_MAX,
                         MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)VISIT_BUFFER_BYTES, MHD_OPTION_END);
    if (http->library == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "libmicrohttpd %s did not start", MHD_get_version());
    int fd = MHD_get_daemon_info(http->library, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int failure = uv_poll_init(loop, &http->poll, fd);
    if (failure != 0) {
        MHD_stop_daemon(http->library);
        return error_set(error, STATUS_BAD_REQUEST, "cannot poll libmicrohttpd: %s", uv_strerror(failure));
    }
    uv_poll_start(&http->poll, UV_READABLE, on_events);
    uv_idle_init(loop, &http->again);
    uv_timer_init(loop, &http->sweep);
    return true;
}

bool http_check(const struct options *options, struct error *error) {
    struct endpoint endpoint;
    return endpoint_configure(&endpoint, options, error);
}

bool http_start(struct service *service, dispatch_fn *dispatch, struct http **started, struct error *error) {
    struct http *http = calloc(1, sizeof *http);
    if (http == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the HTTP server");
    http->site = (struct site){.service = service, .wake = wake, .adopt = adopt};
    http->dispatch = dispatch;
    http->acceptor = (struct acceptor){.accepted = on_accepted, .starved = make_room, .fd = -1};
    if (!endpoint_configure(&http->site.endpoint, service->options, error) || !start_library(http, error)) {
        free(http);
        return false;
    }
    *started = http;
    return acceptor_open(&http->acceptor, service->loop, &http->site.endpoint, error) ||
           error_prefix(error, "cannot listen on %s: ", service->options->http.listen);
}

void http_fail(struct http *http, const struct error *error) {
    /* A reply moves its visit to the end of the list, where it is no longer paused. */
    for (struct list_node *node = http->site.visits.first, *next = NULL; node != NULL; node = next) {
        next = node->next;
        if (visit_at(node)->turn.paused)
            visit_reply_error(visit_at(node), 0, error);
    }
}

bool http_is_drained(const struct http *http) {
    return http->site.accepted == 0;
}

static void on_closed(uv_handle_t *handle) {
    CONTAINER_OF(handle, struct http, poll)->closed = true;
}

void http_stop(struct http *http) {
    struct error error;
    (void)error_set(&error, STATUS_UNAVAILABLE, "the daemon has stopped");
    http_fail(http, &error); /* the library must have no suspended connection */
    while (leftovers_close_oldest(&http->site)) {
    }
    if (http->acceptor.fd >= 0)
        acceptor_close(&http->acceptor);
    uv_close((uv_handle_t *)&http->poll, on_closed);
    uv_close((uv_handle_t *)&http->again, NULL);
    uv_close((uv_handle_t *)&http->sweep, NULL);
    MHD_stop_daemon(http->library);
    http->library = NULL;
}

bool http_is_idle(const struct http *http) {
    return http->closed && http->site.products == 0 && http->site.unfreed_leftovers == 0;
}

void http_free(struct http *http) {
    free(http);
}
