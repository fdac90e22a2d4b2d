#include "daemon/support/config.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/support/file.h"
#include "daemon/support/json_text.h"
#include "proto/message.h"
#include "proto/npy.h"
#include "proto/safetensors.h"

static const char matrix_prefix[] = "matrices.";

struct matrix_entry *config_find_matrix(const struct config *config, const char *name) {
    for (size_t i = 0; i < config->matrix_count; i++) {
        if (strcmp(config->matrices[i].name, name) == 0)
            return &config->matrices[i];
    }
    return NULL;
}

struct matrix_entry *config_require_matrix(const struct config *config, const char *name,
                                           struct error *error) {
    struct matrix_entry *entry = config_find_matrix(config, name);
    if (entry)
        return entry;
    struct message_list names = {0};
    for (size_t i = 0; i < config->matrix_count; i++)
        message_list_add(&names, "%s", config->matrices[i].name);
    error_set(error, STATUS_BAD_REQUEST, "there is no matrix \"%.100s\"; the matrices are: %s", name,
              names.count ? message_list_text(&names) : "none");
    return NULL;
}

static bool check_matrix_count(size_t count, struct error *error) {
    return count <= CONFIG_MATRICES_MAX ||
           error_set(error, STATUS_BAD_REQUEST,
                     "%zu matrices are over the limit of %d; spread them over several daemons", count,
                     CONFIG_MATRICES_MAX);
}

static bool make_room(struct config *config, size_t more, struct error *error) {
    struct matrix_entry *grown =
        reallocarray(config->matrices, config->matrix_count + more + 1, sizeof *grown);
    if (!grown) {
        error_set(error, STATUS_OVERLOADED, "out of memory");
        return false;
    }
    config->matrices = grown;
    return true;
}

static bool read_matrices(json_t *matrices, const char *folder, struct config *config, struct error *error) {
    if (!json_is_object(matrices))
        return error_set(error, STATUS_BAD_REQUEST,
                         "matrices must be an object such as {\"NAME\": {\"file\": \"weights.npy\"}}, not %s",
                         json_text_kind(matrices));
    if (!check_matrix_count(json_object_size(matrices), error) ||
        !make_room(config, json_object_size(matrices), error))
        return false;
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(matrices, name, value) {
        if (!matrix_entry_from_json(name, value, folder, &config->matrices[config->matrix_count], error))
            return false;
        config->matrix_count++;
    }
    return true;
}

/* The first option in the section called `name`, or NULL if there is no such section. */
static const char *first_in_section(const char *name) {
    size_t bytes = strlen(name);
    for (size_t i = 0; i < option_count; i++) {
        if (strncmp(option_table[i].key, name, bytes) == 0 && option_table[i].key[bytes] == '.')
            return option_table[i].key;
    }
    return NULL;
}

static bool read_section(const json_t *root, const char *section, const char *folder, struct options *options,
                         struct error *error) {
    json_t *members = json_object_get(root, section);
    if (!json_is_object(members) && !json_is_null(members))
        return error_set(error, STATUS_BAD_REQUEST, "%s must be an object such as {\"%s\": ...}, not %s",
                         section, first_in_section(section) + strlen(section) + 1, json_text_kind(members));
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(members, name, value) {
        char key[OPTION_TEXT_BYTES];
        (void)snprintf(key, sizeof key, "%s.%s", section, name);
        if (json_object_get(root, key))
            return error_set(error, STATUS_BAD_REQUEST,
                             "%s is given both inside and outside \"%s\"; keep one", key, section);
        if (!options_set_json(options, key, value, folder, error))
            return false;
    }
    return true;
}

static bool read_root(json_t *root, const char *folder, struct config *config, struct error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(root, key, value) {
        bool ok = false;
        if (strcmp(key, "matrices") == 0)
            ok = read_matrices(value, folder, config, error);
        else if (first_in_section(key))
            ok = read_section(root, key, folder, &config->options, error);
        else
            ok = options_set_json(&config->options, key, value, folder, error);
        if (!ok)
            return false;
    }
    return true;
}

static void config_init(struct config *config) {
    options_init(&config->options);
    config->matrices = NULL;
    config->matrix_count = 0;
}

bool config_parse(const char *path, const void *bytes, size_t size, struct config *config,
                  struct error *error) {
    config_init(config);
    if (npy_has_magic(bytes, size) || safetensors_has_magic(bytes, size))
        return error_set(error, STATUS_BAD_REQUEST,
                         "%s: it holds weights, not a config; serve it with --matrix NAME=FILE", path);
    char folder[PATH_MAX];
    file_folder(path, folder);
    json_t *root = NULL;
    bool ok = json_text_parse(bytes, size, &root, error) && read_root(root, folder, config, error);
    json_decref(root);
    if (ok)
        return true;
    config_free(config);
    return error_prefix(error, "%s: ", path);
}

static bool read_file(const char *path, struct config *config, struct error *error) {
    int fd = -1;
    if (!file_open(path, &fd, error))
        return error_prefix(error, "%s: ", path);
    char *bytes = NULL;
    size_t size = 0;
    bool ok =
        (file_read_all(fd, CONFIG_BYTES_MAX, &bytes, &size, error) || error_prefix(error, "%s: ", path)) &&
        config_parse(path, bytes, size, config, error);
    free(bytes);
    (void)close(fd);
    return ok;
}

static bool apply_matrices(const struct flags *flags, struct config *config, struct error *error) {
    if (!check_matrix_count(flags->matrix_count, error) || !make_room(config, flags->matrix_count, error))
        return false;
    for (size_t i = 0; i < flags->matrix_count; i++) {
        struct matrix_entry entry;
        if (!matrix_entry_from_source(flags->matrices[i].key, flags->matrices[i].value, &entry, error))
            return false;
        struct matrix_entry *place = config_find_matrix(config, entry.name);
        if (place)
            matrix_entry_free(place);
        else
            place = &config->matrices[config->matrix_count++];
        *place = entry;
    }
    return check_matrix_count(config->matrix_count, error);
}

static bool apply_setting(const struct assignment *setting, struct config *config, struct error *error) {
    if (strncmp(setting->key, matrix_prefix, strlen(matrix_prefix)) != 0)
        return options_set_text(&config->options, setting->key, setting->value, error);
    char name[OPTION_TEXT_BYTES];
    (void)snprintf(name, sizeof name, "%s", setting->key + strlen(matrix_prefix));
    char *dot = strrchr(name, '.');
    if (!dot)
        return error_set(error, STATUS_BAD_REQUEST,
                         "--set takes matrices.NAME.KEY=VALUE; add a matrix with --matrix NAME=SOURCE");
    *dot = '\0';
    struct matrix_entry *entry = config_require_matrix(config, name, error);
    return entry && matrix_entry_set(entry, dot + 1, setting->value, error);
}

static bool apply_settings(const struct flags *flags, struct config *config, struct error *error) {
    const char *socket = getenv("MATMULD_SOCKET");
    if (socket && socket[0] != '\0' && !options_set_text(&config->options, "socket", socket, error))
        return error_prefix(error, "MATMULD_SOCKET: ");
    for (size_t i = 0; i < flags->setting_count; i++) {
        if (!apply_setting(&flags->settings[i], config, error))
            return false;
    }
    return true;
}

/* What can be judged only once the file and the flags have both had their say. */
static bool check_whole(const struct flags *flags, const struct config *config, struct error *error) {
    const char *fallback = config->options.default_matrix;
    if (fallback[0] != '\0' && !config_require_matrix(config, fallback, error))
        return error_prefix(error, "default_matrix: ");
    for (size_t i = 0; i < config->matrix_count; i++) {
        const struct matrix_entry *entry = &config->matrices[i];
        if (entry->vector_count > 0 && !entry->epilogue && !entry->epilogue_ir)
            return error_set(error, STATUS_BAD_REQUEST,
                             "matrix \"%s\": it has vectors but no epilogue to use them; add one, such as "
                             "\"x + %.100s\"",
                             entry->name, entry->vectors[0].name);
    }
    if (config->options.socket[0] == '\0' && flags->action == ACTION_SERVE && !getenv("LISTEN_FDS"))
        return error_set(
            error, STATUS_BAD_REQUEST,
            "XDG_RUNTIME_DIR is not set, so the socket has no default place; give --socket PATH");
    return true;
}

bool config_load(const struct flags *flags, struct config *config, struct error *error) {
    config_init(config);
    if ((!flags->config || read_file(flags->config, config, error)) && apply_matrices(flags, config, error) &&
        apply_settings(flags, config, error) && options_finish(&config->options, error) &&
        check_whole(flags, config, error))
        return true;
    config_free(config);
    return false;
}

void config_free(struct config *config) {
    for (size_t i = 0; i < config->matrix_count; i++)
        matrix_entry_free(&config->matrices[i]);
    free(config->matrices);
    config->matrices = NULL;
    config->matrix_count = 0;
}
