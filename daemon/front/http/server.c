#include "daemon/front/http/server.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

#include "daemon/support/core_limit.h"

enum {
    CHECK_MS = 250,
    BUFFER_BYTES = 128 << 10, /* libmicrohttpd's for each connection, of which it reads into half */
    STACK_BYTES = 512 << 10,  /* jansson recurses 2,048 deep */
    SPIN_MAX_US = 200,        /* beside a longer wait, waking a thread costs little */
    CORES_TO_SPIN = 8,        /* with fewer, it would take its core from the loop, the engine or the client */
};

static struct http_connection *connection_of(struct MHD_Connection *mhd_connection) {
    return MHD_get_connection_info(mhd_connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static void on_connection(void *server, struct MHD_Connection *mhd_connection, void **slot,
                          enum MHD_ConnectionNotificationCode event) {
    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        *slot = http_connection_add(
            &((struct http_server *)server)->shared.connections,
            MHD_get_connection_info(mhd_connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
    else if (*slot != NULL)
        http_connection_remove(*slot);
}

static void *on_request_line(void *server, const char *target, struct MHD_Connection *mhd_connection) {
    (void)server, (void)target;
    if (connection_of(mhd_connection) != NULL)
        http_connection_enter(connection_of(mhd_connection), HTTP_READING);
    return NULL;
}

/* libmicrohttpd calls this with the headers, with each piece of the body, and at the body's end. */
static enum MHD_Result on_request(void *server, struct MHD_Connection *mhd_connection, const char *target,
                                  const char *method, const char *version, const char *bytes, size_t *count,
                                  void **slot) {
    (void)version;
    bool goes_on = false;
    if (*slot != NULL) {
        goes_on = *count > 0 ? http_request_take_body(*slot, bytes, *count) : http_request_take_end(*slot);
        *count = 0;
    } else if (connection_of(mhd_connection) != NULL) {
        *slot = http_request_create(&((struct http_server *)server)->shared, mhd_connection,
                                    connection_of(mhd_connection));
        goes_on = *slot != NULL && http_request_take_headers(*slot, method, target);
    }
    return goes_on ? MHD_YES : MHD_NO;
}

static void on_completed(void *server, struct MHD_Connection *mhd_connection, void **slot,
                         enum MHD_RequestTerminationCode why) {
    (void)server, (void)mhd_connection, (void)why;
    if (*slot != NULL)
        http_request_finish(*slot);
    *slot = NULL;
}

static void on_check(uv_timer_t *timer) {
    http_connections_check(&CONTAINER_OF(timer, struct http_server, check)->shared.connections, false);
}

static void log_address(int fd) {
    struct sockaddr_storage address = {0};
    socklen_t bytes = sizeof address;
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
    if (getsockname(fd, (struct sockaddr *)&address, &bytes) != 0 ||
        getnameinfo((struct sockaddr *)&address, bytes, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return;
    bool v6 = address.ss_family == AF_INET6;
    log_line(LEVEL_INFO, "listening on http://%s%s%s:%s", v6 ? "[" : "", host, v6 ? "]" : "", port);
}

/* -1 after a failure. */
static int listen_on(const struct endpoint *endpoint, const char *address, struct error *error) {
    int fd = socket(endpoint->address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(fd, (const struct sockaddr *)&endpoint->address, endpoint->address_bytes) == 0 &&
        listen(fd, SOMAXCONN) == 0)
        return fd;
    error_set(error, STATUS_BAD_REQUEST,
              "cannot listen on %s: %s; choose another address with --http or http.listen", address,
              strerror(errno));
    if (fd >= 0)
        close(fd);
    return -1;
}

bool http_server_start(struct http_server *server, struct service *service, size_t descriptors,
                       http_dispatch_fn *dispatch, struct error *error) {
    struct http_shared *shared = &server->shared;
    shared->connections = (struct http_connections){
        .service = service, .most = descriptors * 4 / 5, .lock = PTHREAD_MUTEX_INITIALIZER};
    shared->dispatch = dispatch;
    if (core_limit_count() >= CORES_TO_SPIN)
        shared->spin_ns = least((uint64_t)service->options->spin_us, SPIN_MAX_US) * 1000;
    shared->user = quota_user(&service->admission.quota, QUOTA_HTTP_USER);
    if (shared->user == NULL)
        return budget_host_exhausted(error);
    int fd = endpoint_configure(&shared->endpoint, service->options, error)
                 ? listen_on(&shared->endpoint, service->options->http.listen, error)
                 : -1;
    if (fd < 0)
        return false;
    server->mhd = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, NULL, NULL, on_request,
        server, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_URI_LOG_CALLBACK, on_request_line, server, MHD_OPTION_NOTIFY_COMPLETED, on_completed,
        server, MHD_OPTION_CONNECTION_LIMIT, (unsigned)descriptors, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)BUFFER_BYTES, MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES, MHD_OPTION_END);
    if (server->mhd == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "libmicrohttpd %s did not start", MHD_get_version());
    log_address(fd);
    uint64_t check_ms = least(service->options->limits.stall_ms / 8 + 1, CHECK_MS);
    uv_timer_init(service->loop, &server->check);
    uv_timer_start(&server->check, on_check, check_ms, check_ms);
    return true;
}

/* On a worker, since it joins threads that may still need the loop. */
static void stop_mhd(uv_work_t *stop) {
    MHD_stop_daemon(CONTAINER_OF(stop, struct http_server, stop)->mhd);
}

static void on_stopped(uv_work_t *stop, int status) {
    (void)status;
    CONTAINER_OF(stop, struct http_server, stop)->mhd = NULL;
}

void http_server_stop(struct http_server *server) {
    if (server->mhd == NULL)
        return;
    http_connections_check(&server->shared.connections, true);
    uv_close((uv_handle_t *)&server->check, NULL);
    uv_queue_work(server->check.loop, &server->stop, stop_mhd, on_stopped);
}

bool http_server_is_idle(const struct http_server *server) {
    return server->mhd == NULL && server->shared.requests == 0;
}

void http_server_release(struct http_server *server) {
    if (server->shared.user != NULL)
        quota_release_user(server->shared.user);
}
