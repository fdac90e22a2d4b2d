#include "daemon/loader/load_queue.h"

#include <string.h>

/* What a load needs to itself. No matrix has the empty name, so that serves for the config. */
static const char *key_of(const struct load *load) {
    return load->kind == LOAD_PUT || load->kind == LOAD_REVERT ? load->matrix : "";
}

static bool is_running(const struct load_queue *queue, const char *key) {
    for (size_t i = 0; i < queue->thread_count; i++) {
        if (queue->threads[i].load && strcmp(key_of(queue->threads[i].load), key) == 0)
            return true;
    }
    return false;
}

static struct load *take_next(struct load_queue *queue) {
    for (struct list_node *node = queue->waiting.first; node; node = node->next) {
        struct load *load = CONTAINER_OF(node, struct load, waiting);
        if (!is_running(queue, key_of(load)) && !json_object_get(queue->locked, key_of(load))) {
            list_remove(&queue->waiting, node);
            return load;
        }
    }
    return NULL;
}

static void run_loads(void *context) {
    struct load_thread *thread = context;
    struct load_queue *queue = thread->queue;
    (void)pthread_setname_np(pthread_self(), "loader");
    pthread_mutex_lock(&queue->mutex);
    while (!queue->stopping || queue->unfinished > 0) {
        struct load *load = thread->load = take_next(queue);
        if (!load) {
            pthread_cond_wait(&queue->changed, &queue->mutex);
            continue;
        }
        pthread_mutex_unlock(&queue->mutex);
        queue->run(load, &thread->progress);
        progress_set_matrix(&thread->progress, "", 0, 0);

        pthread_mutex_lock(&queue->mutex);
        if (key_of(load)[0] == '\0')
            (void)json_object_clear(queue->locked);
        thread->load = NULL;
        queue->unfinished--;
        pthread_cond_broadcast(&queue->changed);
        finished_jobs_add(queue->finished, &load->job);
    }
    pthread_mutex_unlock(&queue->mutex);
}

/* Holding the mutex. */
static bool add_thread(struct load_queue *queue) {
    struct load_thread *thread = &queue->threads[queue->thread_count];
    *thread = (struct load_thread){
        .queue = queue, .progress = {.cancelled = &queue->cancelled, .mutex = PTHREAD_MUTEX_INITIALIZER}};
    bool started = uv_thread_create(&thread->thread, run_loads, thread) == 0;
    queue->thread_count += started;
    return started;
}

bool load_queue_start(struct load_queue *queue, struct error *error) {
    pthread_mutex_init(&queue->mutex, NULL);
    pthread_cond_init(&queue->changed, NULL);
    queue->locked = json_object();
    pthread_mutex_lock(&queue->mutex);
    bool ok = queue->locked && add_thread(queue);
    pthread_mutex_unlock(&queue->mutex);
    if (!ok)
        json_decref(queue->locked);
    return ok || error_set(error, STATUS_OVERLOADED, "cannot start the loader's thread");
}

void load_queue_stop(struct load_queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    queue->stopping = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
    for (size_t i = 0; i < queue->thread_count; i++)
        (void)uv_thread_join(&queue->threads[i].thread);
    json_decref(queue->locked);
}

void load_queue_add(struct load_queue *queue, struct load *load) {
    queue->finished->awaited++;
    pthread_mutex_lock(&queue->mutex);
    list_append(&queue->waiting, &load->waiting);
    /* Without another thread, the load waits for one that there is. */
    if (++queue->unfinished > queue->thread_count && queue->thread_count < LOAD_THREADS_MAX)
        (void)add_thread(queue);
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
}

/* Only the loop thread changes `thread_count`. */
bool load_queue_progress(struct load_queue *queue, struct load_progress *progress) {
    uint64_t steps = 0;
    *progress = (struct load_progress){0};
    for (size_t i = 0; i < queue->thread_count; i++) {
        struct load_progress shown = progress_get(&queue->threads[i].progress);
        steps += shown.steps;
        if (shown.count > 0 && shown.total_bytes >= progress->total_bytes)
            *progress = shown;
    }
    progress->steps = steps;
    return progress->count > 0;
}

bool load_queue_lock_matrix(struct load_queue *queue, const char *name, struct error *error) {
    pthread_mutex_lock(&queue->mutex);
    bool ok = json_object_set_new(queue->locked, name, json_true()) == 0;
    while (ok && is_running(queue, name))
        pthread_cond_wait(&queue->changed, &queue->mutex);
    pthread_mutex_unlock(&queue->mutex);
    return ok || error_set(error, STATUS_OVERLOADED, "out of memory");
}
