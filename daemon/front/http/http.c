#include "daemon/front/http/http.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/front/http/acceptor.h"
#include "daemon/front/http/detour.h"
#include "daemon/front/http/library.h"
#include "proto/arithmetic.h"

enum {
    SWEEP_MS = 500,
    /* Holds any head that a glance passes. Above 32 KiB libmicrohttpd maps a buffer for each connection, and
     * to unmap it interrupts every thread that is copying. */
    PORCH_BUFFER_BYTES = 16 << 10,
};

struct http {
    struct site site;
    struct acceptor acceptor;
    struct library library;
    struct library porch; /* for requests that will take a detour as soon as their head has been read */
    uv_timer_t sweep;
};

static struct visit *visit_at(struct list_node *node) {
    return CONTAINER_OF(node, struct visit, in_site);
}

static void on_vacated(struct site *site) {
    struct http *http = CONTAINER_OF(site, struct http, site);
    if (http->acceptor.fd >= 0)
        acceptor_restock(&http->acceptor);
}

static void on_sweep(uv_timer_t *timer) {
    struct http *http = CONTAINER_OF(timer, struct http, sweep);
    for (struct list_node *node = http->site.visits.first; node != NULL; node = node->next)
        visit_inspect(visit_at(node));
    if (http->site.connections == 0)
        uv_timer_stop(timer);
}

static void start_sweep(struct http *http) {
    uint64_t quarter_ms = http->site.service->options->limits.stall_ms / 4 + 1;
    uint64_t period_ms = least(quarter_ms, SWEEP_MS);
    if (!uv_is_active((uv_handle_t *)&http->sweep))
        uv_timer_start(&http->sweep, on_sweep, period_ms, period_ms);
}

/* Closes a connection whose refused body is being dropped, or else the one that has been quiet for longest,
 * short of losing an accepted request. */
static void make_room(struct acceptor *acceptor) {
    struct http *http = CONTAINER_OF(acceptor, struct http, acceptor);
    struct visit *quietest = NULL;
    for (struct list_node *node = http->site.visits.first; node != NULL; node = node->next) {
        struct visit *visit = visit_at(node);
        if (visit->closing || visit->turn.accepted || visit->turn.paused)
            continue;
        if (visit->turn.overloaded && visit->connection == NULL) {
            visit_hang_up(visit);
            return;
        }
        if (quietest == NULL)
            quietest = visit;
    }
    if (quietest == NULL)
        return;
    log_line(LEVEL_WARNING, "closing the quietest of %zu HTTP connections to make room",
             http->site.connections);
    visit_hang_up(quietest);
}

static void admit(struct http *http, int fd, const struct sockaddr *peer, socklen_t bytes,
                  uint64_t idle_since_ms, bool may_shed) {
    if (http->site.connections >= HTTP_CONNECTIONS_MAX)
        make_room(&http->acceptor);
    start_sweep(http);
    struct glance glance;
    bool is_long = glance_peek(&glance, fd) && glance.body_bytes > DETOUR_LEAST_BYTES + PORCH_BUFFER_BYTES;
    if (is_long && may_shed && shed_turn_away(&http->site, fd, &glance))
        return;
    int copy_fd = is_long ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
    library_add(copy_fd >= 0 ? &http->porch : &http->library, fd, copy_fd, peer, bytes, idle_since_ms);
}

static void on_accepted(struct acceptor *acceptor, int fd, const struct sockaddr *peer, socklen_t bytes) {
    struct http *http = CONTAINER_OF(acceptor, struct http, acceptor);
    bool in_storm = shed_count(&http->site.shed, uv_now(http->site.service->loop));
    acceptor_defer(acceptor, in_storm);
    admit(http, fd, peer, bytes, 0, in_storm);
}

static void adopt(struct site *site, int fd, uint64_t idle_since_ms) {
    struct sockaddr_storage peer;
    socklen_t bytes = sizeof peer;
    if (getpeername(fd, (struct sockaddr *)&peer, &bytes) == 0)
        admit(CONTAINER_OF(site, struct http, site), fd, (struct sockaddr *)&peer, bytes, idle_since_ms,
              false);
    else
        close(fd);
}

bool http_check(const struct options *options, struct error *error) {
    struct endpoint endpoint;
    return endpoint_configure(&endpoint, options, error);
}

bool http_start(struct service *service, dispatch_fn *dispatch, struct http **started, struct error *error) {
    struct http *http = calloc(1, sizeof *http);
    if (http == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the HTTP server");
    http->site = (struct site){.service = service, .adopt = adopt, .vacated = on_vacated};
    http->acceptor = (struct acceptor){.accepted = on_accepted, .starved = make_room, .fd = -1};
    http->porch = http->library =
        (struct library){.site = &http->site, .dispatch = dispatch, .buffer_bytes = VISIT_BUFFER_BYTES};
    http->porch.buffer_bytes = PORCH_BUFFER_BYTES;
    if (!endpoint_configure(&http->site.endpoint, service->options, error) ||
        !library_open(&http->library, 2 * HTTP_CONNECTIONS_MAX, error)) {
        free(http);
        return false;
    }
    uv_timer_init(service->loop, &http->sweep);
    *started = http;
    if (!library_open(&http->porch, 2 * HTTP_CONNECTIONS_MAX, error))
        return false;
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

void http_stop(struct http *http) {
    struct error error;
    (void)error_set(&error, STATUS_UNAVAILABLE, "the daemon has stopped");
    http_fail(http, &error); /* the library must have no suspended connection */
    if (http->acceptor.fd >= 0)
        acceptor_close(&http->acceptor);
    uv_close((uv_handle_t *)&http->sweep, NULL);
    library_close(&http->library);
    library_close(&http->porch);
    for (struct list_node *node = http->site.visits.first; node != NULL; node = node->next)
        visit_hang_up(visit_at(node));
}

bool http_is_idle(const struct http *http) {
    return !http->library.has_handles && !http->porch.has_handles && http->site.products == 0 &&
           http->site.connections == 0;
}

void http_free(struct http *http) {
    free(http);
}
