#include "daemon/loader/progress.h"

#include "proto/clock.h"

bool progress_step(struct progress *progress, struct error *error) {
    pthread_mutex_lock(&progress->mutex);
    progress->shown.steps++;
    pthread_mutex_unlock(&progress->mutex);
    return !atomic_load(progress->cancelled) ||
           error_set(error, STATUS_UNAVAILABLE, "the daemon is stopping");
}

bool progress_pause(struct progress *progress, uint64_t pause_ns, struct error *error) {
    for (uint64_t end_ns = clock_now_ns() + pause_ns; clock_now_ns() < end_ns; uv_sleep(1)) {
        if (!progress_step(progress, error))
            return false;
    }
    return true;
}

void progress_set_matrix(struct progress *progress, const char *name, size_t index, size_t count) {
    pthread_mutex_lock(&progress->mutex);
    struct load_progress *shown = &progress->shown;
    *shown =
        (struct load_progress){.index = (uint32_t)index, .count = (uint32_t)count, .steps = shown->steps};
    (void)snprintf(shown->matrix, sizeof shown->matrix, "%s", name);
    pthread_mutex_unlock(&progress->mutex);
}

void progress_set_bytes(struct progress *progress, uint64_t done_bytes, uint64_t total_bytes) {
    pthread_mutex_lock(&progress->mutex);
    progress->shown.done_bytes = done_bytes;
    progress->shown.total_bytes = total_bytes;
    pthread_mutex_unlock(&progress->mutex);
}

struct load_progress progress_get(struct progress *progress) {
    pthread_mutex_lock(&progress->mutex);
    struct load_progress shown = progress->shown;
    pthread_mutex_unlock(&progress->mutex);
    return shown;
}
