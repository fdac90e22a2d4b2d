#include "daemon/loader/loads.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/loader/versions.h"
#include "daemon/support/log.h"
#include "proto/message.h"

/* Gives the serving version with a reference, or NULL. Holding a whole catalog through a long load would keep
 * the versions that puts replace meanwhile on the device. */
static struct loaded *find_serving(struct loader *loader, const char *name) {
    struct registry_view view = {.registry = loader->config.registry};
    struct matrix *matrix = catalog_find(registry_view_catalog(&view), name);
    if (matrix)
        matrix_retain(matrix);
    registry_view_close(&view);
    return matrix ? loaded_of(matrix) : NULL;
}

static void release_serving(struct loaded *serving) {
    if (serving)
        matrix_release(&serving->matrix);
}

/* What a load does to one matrix. */
struct change {
    bool is_due;            /* a reload must look at it again */
    struct loaded *serving; /* what `next` was made to follow, with a reference; or NULL */
    struct next_version next;
};

static void clear_change(struct change *change) {
    release_serving(change->serving);
    if (change->next.matrix)
        matrix_release(change->next.matrix);
    *change = (struct change){.is_due = change->is_due};
}

/* Serves the config's matrices, each in its version from `changes` or else in its present one. With no
 * config, the matrices stay as they are, but for the one change. */
static bool publish(struct load *load, const struct config *config, const struct change *changes,
                    struct error *error) {
    struct loader *loader = load->loader;
    struct registry_view view = {.registry = loader->config.registry};
    pthread_mutex_lock(&loader->publish_mutex);
    const struct catalog *old = registry_view_catalog(&view);
    size_t count = config ? config->matrix_count : old->count;
    struct matrix **matrices = (struct matrix **)calloc(count + 1, sizeof(struct matrix *));
    for (size_t i = 0; matrices && i < count; i++) {
        if (config)
            matrices[i] =
                changes[i].is_due ? changes[i].next.matrix : catalog_find(old, config->matrices[i].name);
        else
            matrices[i] =
                strcmp(old->matrices[i]->name, load->matrix) == 0 ? changes->next.matrix : old->matrices[i];
    }
    const char *fallback = config ? config->options.default_matrix : loader->default_matrix;
    load->published =
        matrices ? registry_publish(view.registry, matrices, count, fallback[0] ? fallback : NULL, error)
                 : error_set(error, STATUS_OVERLOADED, "out of memory");
    if (load->published)
        memmove(loader->default_matrix, fallback, strlen(fallback) + 1);
    pthread_mutex_unlock(&loader->publish_mutex);
    registry_view_close(&view);
    free((void *)matrices);
    engine_wake(loader->config.engine);
    return load->published;
}

/* The first load, or a reload. */
struct config_load {
    struct load *load;
    const struct config *config;
    struct load_context context;
    struct change *changes; /* one for each of the config's matrices */
    size_t due_count;
    struct message_list removed;
};

static bool lock_matrix(struct load *load, const char *name) {
    return load_queue_lock_matrix(&load->loader->loads, name, &load->error);
}

static bool find_due(struct config_load *work) {
    for (size_t i = 0; i < work->config->matrix_count; i++) {
        const struct matrix_entry *entry = &work->config->matrices[i];
        struct loaded *serving = find_serving(work->load->loader, entry->name);
        work->changes[i].is_due = !serving || !version_is_current(serving, entry);
        work->due_count += work->changes[i].is_due;
        release_serving(serving);
        if (work->load->kind == LOAD_INITIAL)
            saved_put_remove_partial(work->context.state, entry->name);
    }
    for (size_t i = 0; i < work->config->matrix_count && work->due_count > 1; i++) {
        const struct matrix_entry *entry = &work->config->matrices[i];
        if (work->changes[i].is_due &&
            !version_check_header(entry, work->context.progress, &work->load->error))
            return error_prefix(&work->load->error, "matrix \"%s\": ", entry->name);
    }
    return true;
}

static bool prepare(struct config_load *work, const struct matrix_entry *entry, struct change *change) {
    clear_change(change);
    change->serving = find_serving(work->load->loader, entry->name);
    return version_from_entry(&work->context, entry, change->serving, &change->next, &work->load->error) ||
           error_prefix(&work->load->error, "matrix \"%s\": ", entry->name);
}

/* Locks the matrix, and prepares it again if a put or a revert has overtaken the reload. */
static bool confirm(struct config_load *work, const struct matrix_entry *entry, struct change *change) {
    if (!lock_matrix(work->load, entry->name))
        return false;
    struct loaded *serving = find_serving(work->load->loader, entry->name);
    bool is_overtaken = serving != change->serving;
    release_serving(serving);
    return is_overtaken ? prepare(work, entry, change) : change->next.matrix != NULL;
}

/* Matrices are locked only once all are prepared, so that puts need not wait for the slow part. */
static bool prepare_due(struct config_load *work) {
    const struct matrix_entry *entries = work->config->matrices;
    for (size_t i = 0, index = 0; i < work->config->matrix_count; i++) {
        if (!work->changes[i].is_due)
            continue;
        progress_set_matrix(work->context.progress, entries[i].name, ++index, work->due_count);
        if (!prepare(work, &entries[i], &work->changes[i]) && !confirm(work, &entries[i], &work->changes[i]))
            return false;
    }
    for (size_t i = 0; i < work->config->matrix_count; i++) {
        if (work->changes[i].is_due && !confirm(work, &entries[i], &work->changes[i]))
            return false;
    }
    return true;
}

static bool lock_removed(struct config_load *work) {
    struct registry_view view = {.registry = work->load->loader->config.registry};
    const struct catalog *old = registry_view_catalog(&view);
    bool ok = true;
    for (size_t i = 0; ok && i < old->count; i++) {
        const char *name = old->matrices[i]->name;
        if (config_find_matrix(work->config, name))
            continue;
        message_list_add(&work->removed, "\"%s\"", name);
        work->load->removed++;
        ok = lock_matrix(work->load, name);
    }
    registry_view_close(&view);
    return ok;
}

/* After the publication. A matrix counts as kept if clients can see no change in it. */
static void conclude(struct config_load *work, const struct change *change) {
    const struct matrix *next = change->next.matrix;
    const struct loaded *old = change->serving;
    bool same_weights = old && old->matrix.storage == next->storage;
    work->load->loaded += !same_weights || strcmp(old->matrix.label, next->label) != 0;
    if (old && !same_weights && old->info.origin == ORIGIN_UNSAVED_PUT)
        log_line(LEVEL_WARNING, "matrix \"%s\": its entry or its weights changed, which ends its unsaved put",
                 next->name);
    if (!change->next.ends_saved_put)
        return;
    struct error error;
    log_line(LEVEL_WARNING, "matrix \"%s\": its configured weights changed, which ends its put", next->name);
    if (!saved_put_remove(work->context.state, next->name, &error))
        log_line(LEVEL_ERROR, "matrix \"%s\": %s", next->name, error.message);
}

static bool serve_config(struct load *load, const struct config *config, const struct load_context *context) {
    size_t count = config->matrix_count;
    struct config_load work = {.load = load,
                               .config = config,
                               .context = *context,
                               .changes = calloc(count + 1, sizeof *work.changes)};
    if (!work.changes)
        return error_set(&load->error, STATUS_OVERLOADED, "out of memory");
    bool ok = find_due(&work) && prepare_due(&work) && lock_removed(&work) &&
              publish(load, config, work.changes, &load->error);
    if (ok && load->removed > 0)
        log_line(LEVEL_INFO, "removed %s", message_list_text(&work.removed));
    for (size_t i = 0; i < count; i++) {
        if (ok && work.changes[i].is_due)
            conclude(&work, &work.changes[i]);
        clear_change(&work.changes[i]);
    }
    load->kept = (uint32_t)count - load->loaded;
    free(work.changes);
    return ok;
}

static void apply_options(const struct options *running, const struct options *wanted, struct load *load) {
    log_set_level(options_log_level(wanted));
    struct message_list keys = {0};
    for (size_t i = 0; i < option_count; i++) {
        if (!option_table[i].reloads && options_differ(running, wanted, &option_table[i]))
            message_list_add(&keys, "%s", option_table[i].key);
    }
    (void)snprintf(load->needs_restart, sizeof load->needs_restart, "%.*s",
                   (int)sizeof load->needs_restart - 1, message_list_text(&keys));
    if (keys.count > 0)
        log_line(LEVEL_WARNING, "these options changed, and need a restart to take effect: %s",
                 load->needs_restart);
}

static bool reload(struct load *load, const struct load_context *context) {
    const struct loader_config *running = &load->loader->config;
    struct config config;
    if (!config_load(running->flags, &config, &load->error))
        return false;
    bool ok = serve_config(load, &config, context);
    if (ok) {
        apply_options(&running->config->options, &config.options, load);
        log_line(LEVEL_INFO, "reloaded: %u loaded, %u unchanged, %u removed", load->loaded, load->kept,
                 load->removed);
    }
    config_free(&config);
    return ok;
}

static bool refuse_unknown(struct load *load) {
    struct registry_view view = {.registry = load->loader->config.registry};
    const struct catalog *catalog = registry_view_catalog(&view);
    struct message_list names = {0};
    for (size_t i = 0; i < catalog->count; i++)
        message_list_add(&names, "%s", catalog->matrices[i]->name);
    registry_view_close(&view);
    return error_set(&load->error, STATUS_UNKNOWN_MATRIX,
                     "there is no matrix \"%s\" to replace; the matrices are: %s", load->matrix,
                     message_list_text(&names));
}

static bool put_or_revert(struct load *load, const struct load_context *context) {
    struct loaded *serving = find_serving(load->loader, load->matrix);
    if (!serving)
        return refuse_unknown(load);
    progress_set_matrix(context->progress, load->matrix, 1, 1);
    struct next_version next = {0};
    bool ok = false;
    if (load->kind == LOAD_REVERT)
        ok = version_from_revert(context, serving, &next.matrix, &load->error);
    else if (serving->matrix.writable)
        ok = version_from_put(context, serving, load, &next.matrix, &load->error);
    else
        error_set(&load->error, STATUS_FORBIDDEN,
                  "it is not writable; set \"writable\": true in its config entry and reload");
    release_serving(serving);
    if (next.matrix) {
        load->version = next.matrix->version;
        memcpy(load->label, next.matrix->label, sizeof load->label);
        load->loaded = 1;
        ok &= publish(load, NULL, &(struct change){.next = next}, &load->error);
        matrix_release(next.matrix);
    }
    return ok || error_prefix(&load->error, "matrix \"%s\": ", load->matrix);
}

static bool carry_out(struct load *load, struct progress *progress) {
    struct loader *loader = load->loader;
    struct load_context context = {&loader->device, loader->config.state_dir, progress};
    if (!progress_step(progress, &load->error))
        return false;
    if (load->kind == LOAD_INITIAL)
        return serve_config(load, loader->config.config, &context);
    return load->kind == LOAD_RELOAD ? reload(load, &context) : put_or_revert(load, &context);
}

static void report_failure(struct load *load) {
    enum status *status = &load->error.status;
    load->loaded = load->kept = load->removed = 0;
    if (load->kind == LOAD_INITIAL) {
        /* At start a wrong product is the device's failure; later, the probe decides that. */
        if (*status == STATUS_RELOAD_FAILED)
            *status = STATUS_DEVICE_FAILED;
        return;
    }
    if (load->kind != LOAD_PUT && *status != STATUS_UNAVAILABLE && *status != STATUS_DEVICE_FAILED &&
        (load->kind == LOAD_RELOAD || *status == STATUS_BAD_REQUEST || *status == STATUS_TIMEOUT))
        *status = STATUS_RELOAD_FAILED;
    if (load->kind == LOAD_RELOAD)
        log_line(LEVEL_ERROR, "reload failed, and changed nothing: %s", load->error.message);
    else
        log_line(LEVEL_WARNING, "%s failed: %s", load->kind == LOAD_PUT ? "put" : "revert",
                 load->error.message);
}

void loads_run(struct load *load, struct progress *progress) {
    load->loaded = load->kept = load->removed = 0;
    load->needs_restart[0] = '\0';
    load->published = false;
    if (carry_out(load, progress)) {
        load->error.status = STATUS_OK;
        load->error.message[0] = '\0';
    } else {
        report_failure(load);
    }
}
