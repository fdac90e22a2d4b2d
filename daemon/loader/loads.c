#include "daemon/loader/loads.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/support/log.h"
#include "proto/message.h"

/* The catalog being put together. It holds a reference to each of its matrices. */
struct draft {
    struct matrix **matrices;
    size_t count;
};

static bool draft_open(struct draft *draft, size_t count, struct error *error) {
    *draft = (struct draft){calloc(count + 1, sizeof(struct matrix *)), count};
    return draft->matrices || error_set(error, STATUS_OVERLOADED, "out of memory");
}

static void draft_keep(struct draft *draft, size_t index, struct matrix *matrix) {
    matrix_retain(matrix);
    draft->matrices[index] = matrix;
}

static void draft_close(struct draft *draft) {
    for (size_t i = 0; i < draft->count; i++) {
        if (draft->matrices[i])
            matrix_release(draft->matrices[i]);
    }
    free((void *)draft->matrices);
}

static bool publish(struct loader *loader, const struct draft *draft, const char *default_matrix,
                    struct error *error) {
    if (!registry_publish(loader->config.registry, draft->matrices, draft->count,
                          default_matrix[0] ? default_matrix : NULL, error))
        return false;
    memmove(loader->default_matrix, default_matrix, strlen(default_matrix) + 1);
    engine_wake(loader->config.engine);
    return true;
}

static bool preview_missing(struct loader *loader, const struct config *config, const struct draft *draft,
                            struct load *load) {
    for (size_t i = 0; i < draft->count && draft->count - load->kept > 1; i++) {
        if (!draft->matrices[i] && !loaded_preview(&loader->workshop, &config->matrices[i], &load->error))
            return error_prefix(&load->error, "matrix \"%s\": ", config->matrices[i].name);
    }
    return true;
}

/* Fills the places of the draft that are still empty. */
static bool load_missing(struct loader *loader, const struct config *config, struct draft *draft,
                         struct load *load) {
    for (size_t i = 0; i < draft->count; i++) {
        if (draft->matrices[i])
            continue;
        const struct matrix_entry *entry = &config->matrices[i];
        worker_show_matrix(&loader->workshop.worker, entry->name, load->loaded + 1,
                           draft->count - load->kept);
        struct matrix *matrix = NULL;
        if (!loaded_from_entry(&loader->workshop, entry, &matrix, &load->error))
            return error_prefix(&load->error, "matrix \"%s\": ", entry->name);
        draft->matrices[i] = matrix;
        load->loaded++;
    }
    return true;
}

static void log_departures(const struct catalog *old, const struct config *config, const struct draft *draft,
                           struct load *load) {
    for (size_t i = 0; i < old->count; i++) {
        struct matrix *matrix = old->matrices[i];
        const struct matrix_entry *entry = config_find_matrix(config, matrix->name);
        if (!entry) {
            log_line(LEVEL_INFO, "matrix \"%s\": removed", matrix->name);
            load->removed++;
        } else if (loaded_of(matrix)->from_put && draft->matrices[entry - config->matrices] != matrix) {
            log_line(LEVEL_WARNING, "matrix \"%s\": its files or its entry changed, which ends the last put",
                     matrix->name);
        }
    }
}

static bool serve_config(struct loader *loader, const struct config *config, const struct catalog *old,
                         struct load *load) {
    struct draft draft;
    if (!draft_open(&draft, config->matrix_count, &load->error))
        return false;
    for (size_t i = 0; i < draft.count; i++) {
        struct matrix *serving = catalog_find(old, config->matrices[i].name);
        if (serving && loaded_is_current(loaded_of(serving), &config->matrices[i])) {
            draft_keep(&draft, i, serving);
            load->kept++;
        }
    }
    bool ok = preview_missing(loader, config, &draft, load) && load_missing(loader, config, &draft, load) &&
              publish(loader, &draft, config->options.default_matrix, &load->error);
    if (ok)
        log_departures(old, config, &draft, load);
    draft_close(&draft);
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

static bool reload(struct loader *loader, const struct catalog *old, struct load *load) {
    struct config config;
    if (!config_load(loader->config.flags, &config, &load->error))
        return false;
    bool ok = serve_config(loader, &config, old, load);
    if (ok) {
        apply_options(&loader->config.config->options, &config.options, load);
        log_line(LEVEL_INFO, "reloaded: %u loaded, %u unchanged, %u removed", load->loaded, load->kept,
                 load->removed);
    }
    config_free(&config);
    return ok;
}

static struct matrix *find_writable(const struct catalog *catalog, const char *name, struct error *error) {
    struct matrix *matrix = name[0] ? catalog_find(catalog, name) : catalog->fallback;
    if (matrix && matrix->writable)
        return matrix;
    if (matrix) {
        error_set(error, STATUS_FORBIDDEN,
                  "matrix \"%s\" is not writable; set \"writable\": true in its config entry and reload",
                  matrix->name);
        return NULL;
    }
    struct message_list names = {0};
    for (size_t i = 0; i < catalog->count; i++)
        message_list_add(&names, "%s", catalog->matrices[i]->name);
    error_set(error, STATUS_UNKNOWN_MATRIX, "there is no matrix \"%s\" to replace; the matrices are: %s",
              name, message_list_text(&names));
    return NULL;
}

static bool put(struct loader *loader, const struct catalog *old, struct load *load) {
    struct matrix *replaced = find_writable(old, load->matrix, &load->error);
    if (!replaced)
        return false;
    worker_show_matrix(&loader->workshop.worker, replaced->name, 1, 1);
    struct matrix *matrix = NULL;
    if (!loaded_from_put(loaded_of(replaced), &load->put, load->label, &matrix, &load->error))
        return error_prefix(&load->error, "matrix \"%s\": ", replaced->name);
    load->version = matrix->version;
    load->loaded = 1;

    struct draft draft;
    bool ok = draft_open(&draft, old->count, &load->error);
    if (ok) {
        for (size_t i = 0; i < old->count; i++)
            draft_keep(&draft, i, old->matrices[i] == replaced ? matrix : old->matrices[i]);
        ok = publish(loader, &draft, loader->default_matrix, &load->error);
        draft_close(&draft);
    }
    matrix_release(matrix);
    return ok;
}

static bool change(struct loader *loader, const struct catalog *old, struct load *load) {
    if (!worker_step(&loader->workshop.worker, &load->error))
        return false;
    if (load->kind == LOAD_INITIAL)
        return serve_config(loader, loader->config.config, old, load);
    if (load->kind == LOAD_REVERT ||
        (load->kind == LOAD_PUT && (load->put.transposed || load->put.vectors.count)))
        return error_set(&load->error, STATUS_BAD_REQUEST,
                         "revert, \"vectors\" and \"layout\" are not supported yet");
    return load->kind == LOAD_RELOAD ? reload(loader, old, load) : put(loader, old, load);
}

static void report_failure(struct load *load) {
    enum status *status = &load->error.status;
    load->loaded = load->kept = 0;
    if (load->kind == LOAD_INITIAL) {
        /* At start a wrong product is the device's failure; later, the probe is the judge of that. */
        if (*status == STATUS_RELOAD_FAILED)
            *status = STATUS_DEVICE_FAILED;
    } else if (load->kind == LOAD_PUT) {
        log_line(LEVEL_WARNING, "put refused: %s", load->error.message);
    } else {
        if (*status != STATUS_UNAVAILABLE && *status != STATUS_DEVICE_FAILED)
            *status = STATUS_RELOAD_FAILED;
        log_line(LEVEL_ERROR, "reload failed, and changed nothing: %s", load->error.message);
    }
}

void loads_run(struct loader *loader, struct load *load) {
    load->loaded = load->kept = load->removed = 0;
    load->needs_restart[0] = '\0';
    struct registry_view view = {.registry = loader->config.registry};
    if (change(loader, registry_view_catalog(&view), load)) {
        load->error.status = STATUS_OK;
        load->error.message[0] = '\0';
    } else {
        report_failure(load);
    }
    registry_view_close(&view);
    worker_show_matrix(&loader->workshop.worker, "", 0, 0);
}
