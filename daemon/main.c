/* Starts and stops the daemon, in order. The only place that exits. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sysexits.h>
#include <unistd.h>

#include "daemon/backend/targets.h"
#include "daemon/front/http/server.h"
#include "daemon/front/peer.h"
#include "daemon/front/routes.h"
#include "daemon/front/shm/shm_object.h"
#include "daemon/front/socket/server.h"
#include "daemon/front/supervision/opener.h"
#include "daemon/front/supervision/reloader.h"
#include "daemon/front/supervision/supervisor.h"
#include "daemon/store/state_dir.h"
#include "daemon/support/systemd.h"
#include "daemon/table/tables.h"
#include "proto/clock.h"

enum {
    FAILED_EXIT_MS = 1000, /* between losing the device and exiting, for clients and probes to be told */
    RELEASE_S = 20,        /* for handing everything back to the driver */
    DESCRIPTORS_MAX = 1 << 20,
    DESCRIPTORS_LEAST = 256,
    OWN_DESCRIPTORS = 128, /* for the driver, files, and connections that are beyond the limits */
    JSON_WORKERS = 4,
    STOP_CHECK_MS = 2,
};

struct daemon {
    const struct flags *flags;
    const struct config *config;
    uv_loop_t loop;
    struct service service;
    struct rings rings;
    struct server server;
    struct http_server http;
    size_t http_descriptors;
    struct opener opener;
    struct supervisor supervisor;
    struct reloader reloader;
    struct load first_load;
    struct table_job table_load;
    struct loop_task table_load_ended;
    uv_signal_t signals[3];
    uv_timer_t stop_check; /* ends the loop's turns during a stop, so that its conditions are looked at */
    uint64_t deadline_ms;
    bool listening, opening, loading_tables, loaded, stop_asked, deadline_passed;
};

/* Callbacks only set flags and end the loop's turn, so that the order of things can be read in one place. */
static void set_flag(struct daemon *daemon, bool *flag) {
    *flag = true;
    uv_stop(&daemon->loop);
}

static void on_tables_loaded(struct loop_task *task) {
    struct daemon *daemon = CONTAINER_OF(task, struct daemon, table_load_ended);
    table_job_clear(&daemon->table_load);
    daemon->loading_tables = false;
    uv_stop(&daemon->loop);
}

static void post_tables_loaded(struct table_job *job) {
    struct daemon *daemon = CONTAINER_OF(job, struct daemon, table_load);
    loop_queue_post(&daemon->service.loop_queue, &daemon->table_load_ended);
}

static void on_loaded(struct load *load) {
    struct daemon *daemon = CONTAINER_OF(load, struct daemon, first_load);
    set_flag(daemon, &daemon->loaded);
}

static void on_stop_check(uv_timer_t *timer) {
    struct daemon *daemon = CONTAINER_OF(timer, struct daemon, stop_check);
    if (uv_now(timer->loop) >= daemon->deadline_ms)
        set_flag(daemon, &daemon->deadline_passed);
}

static void on_published(void *service) {
    (void)service_catalog(service);
}

static void on_reloaded(void *service, const struct load *load) {
    service_note_reload(service, load);
}

static void on_signal(uv_signal_t *handle, int number) {
    struct daemon *daemon = handle->data;
    if (number == SIGHUP)
        reloader_ask(&daemon->reloader);
    else if (!daemon->stop_asked)
        set_flag(daemon, &daemon->stop_asked);
    else if (number == SIGINT && daemon->service.status == HEALTH_DRAINING)
        set_flag(daemon, &daemon->deadline_passed);
}

static void lose_device(struct daemon *daemon, const struct error *error) {
    if (daemon->service.status == HEALTH_FAILED)
        return;
    service_set_status(&daemon->service, HEALTH_FAILED, "%s", error->message);
    log_last(error->message);
    uv_stop(&daemon->loop);
}

static void on_device_failed(struct opener *opener, const struct error *error) {
    lose_device(CONTAINER_OF(opener, struct daemon, opener), error);
}

static void on_device_hung(struct supervisor *supervisor, const struct error *error) {
    lose_device(CONTAINER_OF(supervisor, struct daemon, supervisor), error);
}

static void set_deadline(struct daemon *daemon, uint64_t after_ms) {
    daemon->deadline_passed = false;
    daemon->deadline_ms = uv_now(&daemon->loop) + after_ms;
    uv_timer_start(&daemon->stop_check, on_stop_check, 0, STOP_CHECK_MS);
}

/* Whoever has no answer yet gets the reason why the daemon admits no more. */
static void stop_listening(struct daemon *daemon) {
    struct error error;
    if (!daemon->listening || service_check_ready(&daemon->service, &error))
        return;
    daemon->listening = false;
    /* HTTP's go first, or a thread that had begun to send this same error would be cut off. */
    http_server_stop(&daemon->http);
    exchange_fail_all(&daemon->service, &error, true);
    server_stop(&daemon->server, &error);
}

/* Any other thread may be stuck in the driver, so none is joined and no exit handler runs. */
static _Noreturn void exit_without_device(struct daemon *daemon) {
    struct service *service = &daemon->service;
    struct error error;
    if (daemon->listening && !service_check_ready(service, &error)) {
        if (service->engine != NULL)
            engine_fail(service->engine, &error);
        rings_refuse(&daemon->rings, STATUS_DEVICE_FAILED);
        exchange_fail_all(service, &error, true);
        set_deadline(daemon, daemon->loaded ? FAILED_EXIT_MS : 0);
        while (!daemon->deadline_passed)
            uv_run(&daemon->loop, UV_RUN_ONCE);
        stop_listening(daemon);
    }
    _exit(EX_SOFTWARE);
}

static void take_turn(struct daemon *daemon) {
    uv_run(&daemon->loop, UV_RUN_ONCE);
    if (daemon->service.status == HEALTH_FAILED)
        exit_without_device(daemon);
}

/* Divides the limits that depend on descriptors between HTTP and the socket. */
static bool set_quota(struct daemon *daemon, struct error *error) {
    const struct options *options = daemon->service.options;
    struct rlimit limit = {0};
    (void)getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_cur < DESCRIPTORS_LEAST)
        return error_set(error, STATUS_BAD_REQUEST,
                         "the daemon needs %d file descriptors, and may open %" PRIu64
                         "; raise `ulimit -n`, or LimitNOFILE in its unit",
                         DESCRIPTORS_LEAST, (uint64_t)limit.rlim_cur);
    uint64_t descriptors = limit.rlim_cur - OWN_DESCRIPTORS;
    daemon->http_descriptors =
        options->http.listen[0] != '\0' ? least(descriptors / 3, HTTP_DESCRIPTORS_MAX) : 0;
    uint64_t *limits = daemon->service.admission.quota.limit;
    limits[RESOURCE_DESCRIPTORS] = descriptors - daemon->http_descriptors;
    limits[RESOURCE_CONNECTIONS] = options->limits.connections;
    limits[RESOURCE_REGION_BYTES] = options->limits.region_bytes;
    limits[RESOURCE_REGIONS] = REGION_COUNT_MAX;
    return true;
}

static bool start_loop(struct daemon *daemon, struct error *error) {
    int failure = uv_loop_init(&daemon->loop);
    if (failure != 0)
        return error_set(error, STATUS_BAD_REQUEST, "cannot make an event loop: %s", uv_strerror(failure));
    struct service *service = &daemon->service;
    const struct options *options = &daemon->config->options;
    *service = (struct service){.loop = &daemon->loop,
                                .options = options,
                                .registry = registry_create(),
                                .rings = &daemon->rings,
                                .json_work = {.loop = &daemon->loop, .running_max = JSON_WORKERS},
                                .started_ns = clock_now_ns(),
                                .started_at = time(NULL)};
    if (service->registry == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the registry");
    service->view.registry = service->registry;
    admission_open(&service->admission, service->loop, options->limits.memory_bytes);
    loop_queue_open(&service->loop_queue, service->loop, options->spin_us);
    service_set_status(service, HEALTH_STARTING, "opening the %s backend", options->backend);

    static const int numbers[COUNT_OF(daemon->signals)] = {SIGTERM, SIGINT, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        uv_signal_init(&daemon->loop, &daemon->signals[i]);
        daemon->signals[i].data = daemon;
        uv_signal_start(&daemon->signals[i], on_signal, numbers[i]);
    }
    uv_timer_init(&daemon->loop, &daemon->stop_check);
    daemon->reloader.service = service;
    daemon->opener = (struct opener){.service = service, .failed = on_device_failed};
    daemon->supervisor = (struct supervisor){.service = service, .hung = on_device_hung};
    supervisor_start(&daemon->supervisor);
    shm_open_watch(service);
    return set_quota(daemon, error) && rings_open(&daemon->rings, service, error);
}

static bool start_listening(struct daemon *daemon, struct error *error) {
    struct service *service = &daemon->service;
    const struct options *options = service->options;
    bool with_http = options->http.listen[0] != '\0';
    if (!peer_find_group("admin_group", options->admin_group, &service->admin_group, error))
        return false;
    if (daemon->flags->action == ACTION_CHECK)
        return socket_file_check(options, error) &&
               (!with_http || endpoint_configure(&daemon->http.shared.endpoint, options, error)) &&
               state_dir_open(options, -1, true, &service->state_dir, error);
    int inherited_fd = -1;
    daemon->listening = systemd_take_listener(&inherited_fd, error) &&
                        server_start(&daemon->server, service, inherited_fd, error);
    return daemon->listening &&
           (!with_http ||
            http_server_start(&daemon->http, service, daemon->http_descriptors, routes_dispatch, error)) &&
           state_dir_open(options, inherited_fd, false, &service->state_dir, error);
}

/* This and the next fail with STATUS_OK if a stop is asked for first. */
static bool start_device(struct daemon *daemon, struct error *error) {
    struct service *service = &daemon->service;
    daemon->opening = true;
    opener_start(&daemon->opener);
    while (!daemon->opener.finished && !daemon->stop_asked)
        take_turn(daemon);
    if (service->engine == NULL) {
        *error = daemon->opener.finished ? daemon->opener.error : (struct error){0};
        return false;
    }
    struct loader_config config = {.loop = service->loop,
                                   .backend = service->backend,
                                   .registry = service->registry,
                                   .engine = service->engine,
                                   .state_dir = service->state_dir,
                                   .flags = daemon->flags,
                                   .config = daemon->config,
                                   .published = on_published,
                                   .reloaded = on_reloaded,
                                   .context = service};
    return loader_start(&config, &service->loader, error) &&
           pool_open(service->loop, service->backend, service->loader, &service->admission.budget,
                     &service->admission.pool, error);
}

static bool load_tables(struct daemon *daemon, struct error *error) {
    struct service *service = &daemon->service;
    struct tables_config config = {.backend = service->backend,
                                   .registry = service->registry,
                                   .engine = service->engine,
                                   .state_dir = service->state_dir,
                                   .probe_ms = (uint64_t)service->options->health.probe_ms};
    if (!tables_open(&config, &service->tables, error))
        return false;
    service_set_status(service, HEALTH_STARTING, "loading the tables");
    daemon->loading_tables = true;
    daemon->table_load.done = post_tables_loaded;
    daemon->table_load_ended.run = on_tables_loaded;
    tables_load(service->tables, &daemon->table_load);
    while (daemon->loading_tables && !daemon->stop_asked)
        take_turn(daemon);
    *error = daemon->loading_tables ? (struct error){0} : daemon->table_load.error;
    return !daemon->loading_tables && error->status == STATUS_OK;
}

static bool load_matrices(struct daemon *daemon, struct error *error) {
    service_set_status(&daemon->service, HEALTH_STARTING, "loading the matrices");
    daemon->first_load = (struct load){.kind = LOAD_INITIAL, .done = on_loaded};
    loader_load(daemon->service.loader, &daemon->first_load);
    while (!daemon->loaded && !daemon->stop_asked)
        take_turn(daemon);
    *error = daemon->loaded ? daemon->first_load.error : (struct error){0};
    return daemon->loaded && error->status == STATUS_OK;
}

static void announce(struct daemon *daemon, const char *verdict) {
    struct service *service = &daemon->service;
    size_t count = service_catalog(service)->count, table_count = service_catalog(service)->table_count;
    char tables[48] = "";
    if (table_count > 0)
        (void)snprintf(tables, sizeof tables, " and %zu table%s", table_count, table_count == 1 ? "" : "s");
    log_line(LEVEL_INFO, "%s after %.2f s: %zu %s%s on %s (%s backend)", verdict,
             (double)(clock_now_ns() - service->started_ns) / 1e9, count, count == 1 ? "matrix" : "matrices",
             tables, service->backend->info.device, service->backend->info.name);
}

static void serve(struct daemon *daemon) {
    announce(daemon, "ready");
    service_set_status(&daemon->service, HEALTH_READY, "%s", "");
    reloader_catch_up(&daemon->reloader);
    while (!daemon->stop_asked)
        take_turn(daemon);
}

static bool is_drained(const struct daemon *daemon) {
    return (!daemon->opening || daemon->opener.finished) && daemon->service.unanswered == 0 &&
           (daemon->service.engine == NULL || daemon->rings.drained);
}

static void drain(struct daemon *daemon) {
    struct service *service = &daemon->service;
    if (service->loader != NULL)
        loader_cancel(service->loader);
    if (service->engine != NULL)
        engine_hurry(service->engine);
    if (daemon->listening)
        server_drain(&daemon->server);
    rings_refuse(&daemon->rings, STATUS_UNAVAILABLE);
    struct error error;
    if (!service_check_ready(service, &error))
        exchange_fail_all(service, &error, false);
    set_deadline(daemon, service->options->limits.drain_ms);
    while (!is_drained(daemon) && !daemon->deadline_passed)
        take_turn(daemon);
    if (!is_drained(daemon))
        log_line(LEVEL_WARNING,
                 "stopping before the drain has finished (limits.drain_ms, or a second SIGINT)");
    stop_listening(daemon);
}

static void on_alarm(int number) {
    (void)number;
    static const char line[] = "matmuld: error: the device or a weights file hung while the daemon stopped\n";
    ssize_t written = write(STDERR_FILENO, line, sizeof line - 1);
    (void)written;
    _exit(EX_SOFTWARE);
}

static bool is_idle(const struct daemon *daemon) {
    const struct service *service = &daemon->service;
    return daemon->server.table.unfreed_count == 0 && http_server_is_idle(&daemon->http) &&
           !daemon->loading_tables && (service->loader == NULL || loader_is_idle(service->loader));
}

static void release_device(struct daemon *daemon) {
    struct service *service = &daemon->service;
    tables_cancel(service->tables);
    while (!is_idle(daemon))
        take_turn(daemon);
    if (service->admission.pool != NULL)
        pool_close(service->admission.pool);
    while (!is_idle(daemon))
        take_turn(daemon);
    supervisor_stop(&daemon->supervisor);
    tables_stop(service->tables);
    if (service->engine != NULL)
        engine_stop(service->engine);
    service->engine = NULL;
    rings_close(service->rings);
    shm_close_watch();
    http_server_release(&daemon->http);
    registry_view_close(&service->view);
    registry_destroy(service->registry);
    tables_close(service->tables);
    if (service->loader != NULL)
        loader_stop(service->loader);
    if (service->backend != NULL)
        service->backend->ops->close(service->backend);
    state_dir_close(service->state_dir);
}

static void close_loop(struct daemon *daemon) {
    for (size_t i = 0; i < COUNT_OF(daemon->signals); i++) {
        int number = daemon->signals[i].signum;
        uv_close((uv_handle_t *)&daemon->signals[i], NULL);
        (void)signal(number, SIG_IGN); /* closing restored the default, which would spoil the exit status */
    }
    uv_close((uv_handle_t *)&daemon->stop_check, NULL);
    admission_close(&daemon->service.admission);
    loop_queue_close(&daemon->service.loop_queue);
    while (uv_run(&daemon->loop, UV_RUN_DEFAULT) != 0) {
    }
    if (uv_loop_close(&daemon->loop) != 0)
        log_line(LEVEL_ERROR, "the event loop did not close");
}

/* Tells the log and systemd, and returns the exit status that the error calls for. */
static int report(const struct error *error) {
    log_last(error->message);
    systemd_report(SYSTEMD_FAILED, error->message);
    if (error->status == STATUS_UNAVAILABLE)
        return EX_UNAVAILABLE;
    if (error->status == STATUS_TIMEOUT)
        return EX_TEMPFAIL;
    return error->status == STATUS_DEVICE_FAILED ? EX_SOFTWARE : EX_CONFIG;
}

static int run_daemon(const struct flags *flags, const struct config *config) {
    static struct daemon daemon;
    daemon.flags = flags;
    daemon.config = config;
    struct error error = {0};
    if (!start_loop(&daemon, &error))
        _exit(report(&error));

    int status = EXIT_SUCCESS;
    if (start_listening(&daemon, &error) && start_device(&daemon, &error) && load_tables(&daemon, &error) &&
        load_matrices(&daemon, &error)) {
        if (flags->action == ACTION_CHECK)
            announce(&daemon, "the check passed");
        else
            serve(&daemon);
    } else if (error.status == STATUS_DEVICE_FAILED) {
        lose_device(&daemon, &error);
        exit_without_device(&daemon);
    } else if (error.status != STATUS_OK) {
        status = report(&error);
    } else if (flags->action == ACTION_CHECK) {
        (void)error_set(&error, STATUS_UNAVAILABLE, "the check was interrupted");
        status = report(&error);
    }

    if (daemon.stop_asked)
        log_line(LEVEL_INFO, "draining");
    service_set_status(&daemon.service, HEALTH_DRAINING, "%s",
                       status == EXIT_SUCCESS ? "it was asked to stop" : error.message);
    drain(&daemon);
    if (daemon.opening && !daemon.opener.finished)
        _exit(status);
    (void)signal(SIGALRM, on_alarm);
    alarm(RELEASE_S);
    release_device(&daemon);
    close_loop(&daemon);
    alarm(0);
    if (daemon.stop_asked)
        log_line(LEVEL_INFO, "stopped");
    return daemon.service.status == HEALTH_FAILED ? EX_SOFTWARE : status;
}

static void prepare_process(void) {
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN); /* so that a write past `ulimit -f` only fails */
    /* Six for copying, four for long JSON and one to spare, so that none waits for a thread. */
    (void)setenv("UV_THREADPOOL_SIZE", "11", 0);
    /* With standard error closed, the log would go to whichever client got its number. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            (void)open("/dev/null", O_RDWR);
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < DESCRIPTORS_MAX) {
        limit.rlim_cur = limit.rlim_max < DESCRIPTORS_MAX ? limit.rlim_max : DESCRIPTORS_MAX;
        (void)setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static int run_configured(const struct flags *flags) {
    static struct config config;
    struct error error;
    if (!config_load(flags, &config, &error))
        return report(&error);
    log_set_level(options_log_level(&config.options));
    int status = EXIT_SUCCESS;
    if (flags->action != ACTION_EMIT)
        status = run_daemon(flags, &config);
    else if (!loader_emit(&config, flags, stdout, &error))
        status = report(&error);
    config_free(&config);
    return status;
}

static int judge_support(const struct flags *flags) {
    struct error why;
    enum targets_verdict verdict =
        targets_judge(flags->supports, flags->targets != NULL ? flags->targets : targets_built(), &why);
    if (verdict == TARGETS_ERROR)
        log_last(why.message);
    else
        (void)puts(why.message);
    return (int)verdict;
}

static int act(const struct flags *flags) {
    switch (flags->action) {
    case ACTION_HELP: flags_print_help(stdout); return EXIT_SUCCESS;
    case ACTION_REFERENCE: options_print_reference(stdout, flags->reference); return EXIT_SUCCESS;
    case ACTION_VERSION:
        (void)printf("matmuld " MATMULD_RELEASE "\nCUDA targets: %s\n",
                     targets_built()[0] != '\0' ? targets_built() : "none");
        return EXIT_SUCCESS;
    case ACTION_SUPPORTS: return judge_support(flags);
    default: return run_configured(flags);
    }
}

int main(int argc, char **argv) {
    prepare_process();
    struct flags flags;
    struct error error;
    int status = EXIT_SUCCESS;
    if (flags_parse(argc, argv, &flags, &error)) {
        status = act(&flags);
    } else {
        log_last(error.message);
        status = flags.action == ACTION_SUPPORTS ? TARGETS_ERROR : EX_CONFIG;
    }
    flags_free(&flags);
    if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
        log_last("cannot write to standard output");
        status = EX_IOERR;
    }
    return status;
}
