#include "daemon/loader/loader.h"

#include <stdlib.h>

#include "daemon/loader/loads.h"

bool loader_start(const struct loader_config *config, struct loader **loader, struct error *error) {
    struct loader *made = calloc(1, sizeof *made);
    if (!made)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    made->config = *config;
    made->workshop.backend = config->backend;
    made->workshop.engine = config->engine;
    if (!worker_start(&made->workshop.worker, config->loop, error)) {
        free(made);
        return false;
    }
    *loader = made;
    return true;
}

void loader_cancel(struct loader *loader) {
    atomic_store(&loader->workshop.worker.cancelled, true);
}

bool loader_is_idle(const struct loader *loader) {
    return loader->workshop.worker.unfinished == 0;
}

static void free_loader(uv_handle_t *handle) {
    free(CONTAINER_OF(handle, struct loader, workshop.worker.finished_signal));
}

void loader_stop(struct loader *loader) {
    loader_cancel(loader);
    worker_stop(&loader->workshop.worker, free_loader);
}

void loader_submit(struct loader *loader, struct loader_job *job) {
    worker_add_job(&loader->workshop.worker, job);
}

static void run_load(struct loader_job *job) {
    struct load *load = CONTAINER_OF(job, struct load, job);
    loads_run(load->loader, load);
}

static void finish_load(struct loader_job *job) {
    struct load *load = CONTAINER_OF(job, struct load, job);
    const struct loader_config *config = &load->loader->config;
    if (load->kind == LOAD_RELOAD)
        load->loader->last_reload_failed = load->error.status != STATUS_OK;
    if (load->error.status == STATUS_OK && config->published)
        config->published(config->context);
    if (load->kind == LOAD_RELOAD && config->reloaded)
        config->reloaded(config->context, load);
    load->done(load);
}

void loader_load(struct loader *loader, struct load *load) {
    load->loader = loader;
    load->job = (struct loader_job){.run = run_load, .done = finish_load};
    worker_add_load(&loader->workshop.worker, &load->job);
}

bool loader_last_reload_failed(const struct loader *loader) {
    return loader->last_reload_failed;
}

bool loader_progress(struct loader *loader, struct load_progress *progress) {
    struct worker *worker = &loader->workshop.worker;
    uv_mutex_lock(&worker->progress_lock);
    *progress = worker->progress;
    uv_mutex_unlock(&worker->progress_lock);
    return progress->count > 0;
}
