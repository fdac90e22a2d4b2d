#include "daemon/front/shm/shm_object.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/shm/memfd.h"

enum { DEVICE_PAGE_BYTES = 2 << 20 };

struct shm_object {
    enum shm_kind kind;
    struct service *service;
    struct session *session; /* NULL once it is unmapped here */
    struct user *user;
    uint64_t charged_bytes;
    struct list_node node;     /* in its session while in service; then, while it has a watch, in `ended` */
    struct exchange *exchange; /* that waits for it */
    size_t holds;              /* one until the engine has let go, and one for each request from the socket */
    int watch;                 /* -1 if nobody has its pages, or there is no telling */
    struct region region;      /* of a ring, only the buffer is set */
    struct ring_queue *queue;
    struct loader_job job;
    struct shm_recall recall;
};

/* One for the process. */
static struct {
    int fd;
    uv_poll_t poll;
    struct list ended;
} watcher;

static void charge(struct shm_object *object, int64_t sign) {
    admission_charge(&object->service->admission, object->user, sign * (int64_t)object->charged_bytes);
    quota_add(object->user, RESOURCE_REGION_BYTES, sign * (int64_t)object->charged_bytes);
    quota_add(object->user, RESOURCE_REGIONS, sign);
}

static void discharge_if_gone(struct shm_object *object) {
    if (object->session != NULL || object->watch >= 0)
        return;
    charge(object, -1);
    quota_release_user(object->user);
    free(object);
}

/* With a `watch` of -1, as after lost events, it gives up on them all. */
static void end_watch(int watch) {
    for (struct list_node *node = watcher.ended.first, *next; node != NULL; node = next) {
        struct shm_object *object = CONTAINER_OF(node, struct shm_object, node);
        next = node->next;
        if (watch >= 0 && object->watch != watch)
            continue;
        list_remove(&watcher.ended, node);
        object->watch = -1;
        discharge_if_gone(object);
        if (watch >= 0)
            return;
    }
}

static void read_watches(void) {
    struct inotify_event events[64]; /* those of a file have no name, and so are all of one size */
    for (ssize_t got; (got = read(watcher.fd, events, sizeof events)) > 0;) {
        for (size_t i = 0; i < (size_t)got / sizeof events[0]; i++) {
            if ((events[i].mask & (IN_IGNORED | IN_Q_OVERFLOW)) != 0)
                end_watch(events[i].wd);
        }
    }
}

static void on_watches_readable(uv_poll_t *poll, int status, int events) {
    (void)poll, (void)status, (void)events;
    read_watches();
}

void shm_open_watch(struct service *service) {
    watcher.fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (watcher.fd >= 0 && uv_poll_init(service->loop, &watcher.poll, watcher.fd) == 0)
        uv_poll_start(&watcher.poll, UV_READABLE, on_watches_readable);
}

void shm_close_watch(void) {
    end_watch(-1);
    if (uv_is_active((uv_handle_t *)&watcher.poll))
        uv_close((uv_handle_t *)&watcher.poll, NULL);
    close(watcher.fd);
}

/* Loader thread, as are the next three. */
static bool make_queue(struct shm_object *object, struct shm_call *call) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0)
        return error_set(&call->error, STATUS_OVERLOADED,
                         "cannot make a ring's sockets: %s; try again shortly", strerror(errno));
    object->queue = ring_queue_create(object->region.buffer.host, call->entries, ends[0], object->session);
    call->fds[call->fd_count++] = ends[1];
    if (object->queue == NULL)
        close(ends[0]);
    return object->queue != NULL || budget_host_exhausted(&call->error);
}

static bool make_on_host(struct shm_object *object, struct shm_call *call) {
    struct backend *backend = object->service->backend;
    struct backend_buffer *buffer = &object->region.buffer;
    bool is_ring = object->kind == SHM_RING;
    buffer->bytes = is_ring ? call->size : object->charged_bytes;
    if (!memfd_map_new(is_ring ? "matmuld-ring" : "matmuld-region", buffer->bytes, !is_ring, &buffer->host,
                       &call->fds[0], &call->error))
        return false;
    call->fd_count = 1;
    if (is_ring ? !make_queue(object, call) : !backend->ops->host_register(backend, buffer, &call->error)) {
        munmap(buffer->host, buffer->bytes);
        return false;
    }
    object->watch = memfd_watch(watcher.fd, call->fds[0]);
    return true;
}

static void make(struct loader_job *job) {
    struct shm_object *object = CONTAINER_OF(job, struct shm_object, job);
    struct backend *backend = object->service->backend;
    struct shm_call *call = object->exchange->task;
    if (object->kind != SHM_DEVICE_REGION) {
        object->holds = make_on_host(object, call);
    } else if (backend->ops->device_alloc(backend, call->size, &object->region.buffer, &call->fds[0],
                                          &call->error)) {
        call->size = object->region.buffer.bytes;
        object->holds = call->fd_count = 1;
    }
}

static void unmap(struct loader_job *job) {
    struct shm_object *object = CONTAINER_OF(job, struct shm_object, job);
    struct backend *backend = object->service->backend;
    struct backend_buffer mapping = object->region.buffer;
    if (object->kind == SHM_DEVICE_REGION) {
        backend->ops->device_free(backend, &object->region.buffer);
        return;
    }
    if (object->kind == SHM_HOST_REGION)
        backend->ops->host_unregister(backend, &object->region.buffer);
    else
        close(object->queue->wake_fd);
    free(object->queue);
    munmap(mapping.host, mapping.bytes);
}

static void count_in_session(struct shm_object *object, int change) {
    object->session->shm_count += (size_t)change;
    if (object->kind == SHM_RING) {
        object->session->ring_count += (size_t)change;
        quota_add(object->user, RESOURCE_DESCRIPTORS, change);
    }
}

static void complete(struct exchange *exchange) {
    const struct error *error = &((struct shm_call *)exchange->task)->error;
    exchange_complete(exchange, error->status != STATUS_OK ? error : NULL);
}

static void on_unmapped(struct loader_job *job) {
    struct shm_object *object = CONTAINER_OF(job, struct shm_object, job);
    struct session *session = object->session;
    struct exchange *exchange = object->exchange;
    count_in_session(object, -1);
    object->session = NULL;
    discharge_if_gone(object);
    read_watches();
    if (exchange != NULL)
        complete(exchange);
    session_release(session);
}

static void drop_hold(struct shm_object *object) {
    if (--object->holds > 0)
        return;
    if (object->watch >= 0)
        list_append(&watcher.ended, &object->node);
    object->job = (struct loader_job){.run = unmap, .done = on_unmapped, .bytes = object->charged_bytes};
    loader_submit(object->service->loader, &object->job);
}

static bool put_in_service(struct shm_object *object, struct shm_call *call) {
    struct rings *rings = object->service->rings;
    if (object->session->flow.cancelled)
        return error_set(&call->error, STATUS_UNAVAILABLE, "the connection has ended");
    if (object->kind == SHM_RING)
        return rings_add(rings, object->queue, &call->error);
    object->region.owner = object->session;
    object->region.size = call->size;
    region_table_add(&rings->regions, &object->region);
    call->region = object->region.id;
    return true;
}

static void on_made(struct loader_job *job) {
    struct shm_object *object = CONTAINER_OF(job, struct shm_object, job);
    struct exchange *exchange = object->exchange;
    struct shm_call *call = exchange->task;
    if (object->holds == 0) {
        if (call->error.status == STATUS_DEVICE_FAILED)
            engine_fail(object->service->engine, &call->error);
        on_unmapped(job);
    } else if (!put_in_service(object, call)) {
        drop_hold(object);
    } else {
        list_append(&object->session->shm_objects, &object->node);
        complete(exchange);
    }
}

/* A device hands out, and so is charged for, far bigger pages than the host. */
uint64_t shm_charged_bytes(const struct shm_call *call) {
    if (call->kind == SHM_RING)
        return call->size + ring_queue_bytes(call->entries);
    return round_up(call->size, call->kind == SHM_DEVICE_REGION ? DEVICE_PAGE_BYTES : (size_t)getpagesize());
}

bool shm_check_limits(const struct exchange *exchange, struct error *error) {
    const struct session *session = exchange->session;
    const struct shm_call *call = exchange->task;
    const struct option_limits *limits = &session->service->options->limits;
    const struct user *user = session->user;
    uint64_t bytes = shm_charged_bytes(call), most_bytes = quota_most(user->quota, RESOURCE_REGION_BYTES);
    read_watches();
    if (session->shm_count >= limits->regions)
        return error_set(error, STATUS_TOO_LARGE,
                         "this connection has %zu regions and rings, and limits.regions is %" PRIu64
                         "; free some, or raise the limit",
                         session->shm_count, limits->regions);
    if (call->kind == SHM_RING && session->ring_count >= SHM_RINGS_MAX)
        return error_set(error, STATUS_TOO_LARGE, "a connection may have %d rings; open another connection",
                         SHM_RINGS_MAX);
    if (bytes > most_bytes)
        return error_set(error, STATUS_TOO_LARGE,
                         "this needs %" PRIu64 " bytes, and one user may have %" PRIu64
                         " of limits.region_bytes (%" PRIu64 "); ask for less, or raise the limit",
                         bytes, most_bytes, limits->region_bytes);
    if (!quota_allows(user, RESOURCE_REGION_BYTES, bytes))
        return error_set(error, STATUS_OVERLOADED,
                         "this needs %" PRIu64 " bytes, and %" PRIu64 " of limits.region_bytes (%" PRIu64
                         ") are in use or still mapped; free and unmap some, or try again shortly",
                         bytes, user->quota->used[RESOURCE_REGION_BYTES], limits->region_bytes);
    if (!quota_allows(user, RESOURCE_REGIONS, 1) || !quota_allows(user, RESOURCE_DESCRIPTORS, 2))
        return error_set(error, STATUS_OVERLOADED,
                         "this user has all the regions, rings or descriptors that the daemon can spare; "
                         "free some, or try again shortly");
    return true;
}

bool shm_create(struct exchange *exchange, struct error *error) {
    struct session *session = exchange->session;
    const struct shm_call *call = exchange->task;
    if (!shm_check_limits(exchange, error))
        return false;
    struct shm_object *object = malloc(sizeof *object);
    if (object == NULL)
        return budget_host_exhausted(error);
    *object = (struct shm_object){.kind = call->kind,
                                  .service = session->service,
                                  .session = session,
                                  .user = session->user,
                                  .charged_bytes = shm_charged_bytes(call),
                                  .exchange = exchange,
                                  .watch = -1,
                                  .job = {.run = make, .done = on_made, .bytes = call->size}};
    session->references++;
    session->user->references++;
    count_in_session(object, 1);
    charge(object, 1);
    loader_submit(session->service->loader, &object->job);
    return true;
}

static void on_recalled(struct loop_task *returned) {
    drop_hold(CONTAINER_OF(returned, struct shm_object, recall.returned));
}

static void end_service(struct shm_object *object, struct exchange *exchange) {
    list_remove(&object->session->shm_objects, &object->node);
    object->exchange = exchange;
    object->recall = (struct shm_recall){.returned.run = on_recalled,
                                         .queue = object->queue,
                                         .region = object->kind != SHM_RING ? &object->region : NULL};
    rings_recall(object->service->rings, &object->recall);
}

static struct shm_object *object_of(struct region *region) {
    return CONTAINER_OF(region, struct shm_object, region);
}

bool shm_free_region(struct exchange *exchange, struct error *error) {
    const struct session *session = exchange->session;
    struct region *region =
        region_find(&session->service->rings->regions, session, "free", exchange->frame.region, error);
    if (region != NULL)
        end_service(object_of(region), exchange);
    return region != NULL;
}

void shm_end_all(struct session *session) {
    while (session->shm_objects.first != NULL)
        end_service(CONTAINER_OF(session->shm_objects.first, struct shm_object, node), NULL);
}

static struct region *hold(struct region *region) {
    if (region != NULL)
        object_of(region)->holds++;
    return region;
}

bool shm_hold_ranges(struct session *session, const struct frame_range *in, const struct frame_range *out,
                     struct request *request, struct region *held[2], struct error *error) {
    struct region *found[2];
    if (!region_place(&session->service->rings->regions, session, in, out, request, found, error))
        return false;
    held[0] = hold(found[0]);
    held[1] = hold(found[1]);
    return true;
}

struct region *shm_hold_host_range(struct session *session, const struct frame_range *in, uint64_t bytes,
                                   struct error *error) {
    struct region *region = region_locate(&session->service->rings->regions, session, "in", in, bytes, error);
    if (region == NULL || region->buffer.host != NULL)
        return hold(region);
    error_set(error, STATUS_BAD_REQUEST,
              "in: this must be in host memory, and region %" PRIu64 " is on the device", region->id);
    return NULL;
}

void shm_release_region(struct region *region) {
    if (region != NULL)
        drop_hold(object_of(region));
}
