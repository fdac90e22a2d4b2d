#include "daemon/loader/loader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/loader/loads.h"

static bool start_threads(struct loader *loader, struct error *error) {
    if (!job_thread_start(&loader->jobs, error))
        return false;
    if (job_thread_start(&loader->device.cleanup, error)) {
        if (load_queue_start(&loader->loads, error))
            return true;
        job_thread_stop(&loader->device.cleanup);
    }
    job_thread_stop(&loader->jobs);
    return false;
}

bool loader_start(const struct loader_config *config, struct loader **loader, struct error *error) {
    struct loader *made = malloc(sizeof *made);
    if (!made)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    *made = (struct loader){.config = *config,
                            .device = {.backend = config->backend,
                                       .engine = config->engine,
                                       .mutex = PTHREAD_MUTEX_INITIALIZER,
                                       .cleanup.name = "cleanup"},
                            .loads = {.run = loads_run, .finished = &made->finished},
                            .jobs = {.name = "buffers", .finished = &made->finished},
                            .publish_mutex = PTHREAD_MUTEX_INITIALIZER};
    if (!start_threads(made, error)) {
        free(made);
        return false;
    }
    finished_jobs_open(&made->finished, config->loop);
    *loader = made;
    return true;
}

void loader_cancel(struct loader *loader) {
    atomic_store(&loader->loads.cancelled, true);
}

bool loader_is_idle(const struct loader *loader) {
    return loader->finished.awaited == 0;
}

static void free_loader(uv_handle_t *handle) {
    free(CONTAINER_OF(handle, struct loader, finished.signal));
}

void loader_stop(struct loader *loader) {
    loader_cancel(loader);
    load_queue_stop(&loader->loads);
    job_thread_stop(&loader->jobs);
    job_thread_stop(&loader->device.cleanup);
    finished_jobs_close(&loader->finished, free_loader);
}

void loader_submit(struct loader *loader, struct loader_job *job) {
    job_thread_add(&loader->jobs, job);
}

const struct driver_calls *loader_driver_calls(const struct loader *loader, enum call_kind kind) {
    return kind == CALL_ON_MATRIX ? &loader->device.calls : &loader->jobs.calls;
}

static void finish_load(struct loader_job *job) {
    struct load *load = CONTAINER_OF(job, struct load, job);
    const struct loader_config *config = &load->loader->config;
    if (load->kind == LOAD_RELOAD)
        load->loader->last_reload_failed = load->error.status != STATUS_OK;
    if (load->published && config->published)
        config->published(config->context);
    if (load->kind == LOAD_RELOAD && config->reloaded)
        config->reloaded(config->context, load);
    load->done(load);
}

static bool copy_name(char *to, size_t max_bytes, const char *field, const char *from, struct error *error) {
    size_t bytes = strlen(from);
    if (bytes > max_bytes)
        return error_set(error, STATUS_BAD_REQUEST, "\"%s\" may have %zu bytes; shorten \"%s\"", field,
                         max_bytes, from);
    memcpy(to, from, bytes + 1);
    return true;
}

static bool describe_put(const struct frame *frame, uint64_t limit_bytes, struct load_put *put,
                         struct error *error) {
    if (!frame_check_source(frame, error))
        return false;
    uint64_t bytes = frame_tensor_bytes(frame);
    if (bytes > limit_bytes)
        return error_set(error, STATUS_TOO_LARGE,
                         "B is larger than limits.tensor_bytes, %" PRIu64
                         "; load it from a file, or raise the limit",
                         limit_bytes);
    *put = (struct load_put){.n = frame->shape[frame->transposed],
                             .k = frame->shape[!frame->transposed],
                             .dtype = frame->dtype,
                             .has_layout = frame_has(frame, FIELD_LAYOUT),
                             .transposed = frame->transposed,
                             .durable = frame->durable || !frame_has(frame, FIELD_DURABLE),
                             .vectors = frame->vectors};
    put->row_bytes = put->n > 0 ? bytes / put->n : 0;
    return true;
}

bool load_from_frame(const struct frame *frame, const struct catalog *catalog, const struct options *options,
                     struct load *load, struct error *error) {
    if (frame->op == OP_RELOAD) {
        load->kind = LOAD_RELOAD;
        return true;
    }
    load->kind = frame->op == OP_PUT ? LOAD_PUT : LOAD_REVERT;
    if (load->kind == LOAD_PUT && !describe_put(frame, options->limits.tensor_bytes, &load->put, error))
        return false;
    bool is_named = frame_has(frame, FIELD_MATRIX) && frame->matrix[0] != '\0';
    if (!is_named && catalog->fallback == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "%s needs \"matrix\", as there is no default",
                         load->kind == LOAD_PUT ? "put" : "revert");
    const char *name = is_named ? frame->matrix : catalog->fallback->name;
    return copy_name(load->matrix, MATRIX_NAME_MAX, "matrix", name, error) &&
           copy_name(load->label, MATRIX_LABEL_MAX, "label", frame->label, error);
}

void loader_load(struct loader *loader, struct load *load) {
    load->loader = loader;
    load->job = (struct loader_job){.done = finish_load};
    load_queue_add(&loader->loads, load);
}

bool loader_last_reload_failed(const struct loader *loader) {
    return loader->last_reload_failed;
}

bool loader_progress(struct loader *loader, struct load_progress *progress) {
    return load_queue_progress(&loader->loads, progress);
}
