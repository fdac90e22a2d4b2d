#include "daemon/support/options.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/support/file.h"
#include "daemon/support/json_text.h"
#include "daemon/support/memory_limit.h"
#include "proto/message.h"

static bool holds_text(const struct option_row *row) {
    return row->type == OPTION_CHOICE || row->type == OPTION_TEXT || row->type == OPTION_PATH;
}

static size_t field_bytes(const struct option_row *row) {
    if (holds_text(row))
        return row->type == OPTION_PATH ? PATH_MAX : OPTION_TEXT_BYTES;
    return row->type == OPTION_BOOLEAN ? sizeof(bool) : sizeof(int64_t);
}

/* An option of an earlier release that nothing needs now. A config that sets it still opens. */
static bool is_removed(const char *key) {
    if (strcmp(key, "limits.skip_percent") != 0)
        return false;
    log_line(LEVEL_WARNING, "%s is ignored, as requests now wait for memory (limits.wait_ms); delete it",
             key);
    return true;
}

static const struct option_row *find_row(const char *key, struct error *error) {
    for (size_t i = 0; i < option_count; i++) {
        if (strcmp(key, option_table[i].key) == 0)
            return &option_table[i];
    }
    struct nearest nearest = {.word = key};
    nearest_offer(&nearest, "matrices");
    for (size_t i = 0; i < option_count; i++)
        nearest_offer(&nearest, option_table[i].key);
    error_set(error, STATUS_BAD_REQUEST,
              "unknown key \"%.100s\"; the nearest is \"%s\", and `matmuld --help` lists them all", key,
              nearest.name);
    return NULL;
}

static bool is_choice(const char *choices, const char *text) {
    for (const char *at = choices; *at; at += *at == '|') {
        size_t bytes = strcspn(at, "|");
        if (bytes == strlen(text) && memcmp(at, text, bytes) == 0)
            return true;
        at += bytes;
    }
    return false;
}

/* Only the binary units are taken: "64M" and "64MB" mean different sizes to different people. */
static bool apply_unit(const char *unit, int64_t *value) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    unit += *unit == ' ';
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        if (strcmp(unit, units[i]) == 0)
            return !__builtin_mul_overflow(*value, (int64_t)1 << (10 * i), value);
    }
    return false;
}

static bool parse_number(const struct option_row *row, const char *text, int64_t *value) {
    if (!isdigit((unsigned char)text[text[0] == '-']))
        return false;
    char *rest = NULL;
    errno = 0;
    *value = strtoll(text, &rest, row->type == OPTION_MODE ? 8 : 10);
    if (errno != 0 || (*rest && !(row->type == OPTION_SIZE && apply_unit(rest, value))))
        return false;
    return *value >= row->min && *value <= row->max;
}

static bool store(struct options *options, const struct option_row *row, const char *text) {
    char *field = (char *)options + row->offset;
    if (holds_text(row)) {
        if (strlen(text) >= field_bytes(row) || (row->choices && !is_choice(row->choices, text)))
            return false;
        memcpy(field, text, strlen(text) + 1);
        return true;
    }
    if (row->type == OPTION_BOOLEAN) {
        bool truth = strcmp(text, "true") == 0;
        memcpy(field, &truth, sizeof truth);
        return truth || strcmp(text, "false") == 0;
    }
    int64_t value = 0;
    if (!parse_number(row, text, &value))
        return false;
    memcpy(field, &value, sizeof value);
    return true;
}

static bool refuse(const struct option_row *row, const char *quote, const char *got, struct error *error) {
    char wanted[OPTION_TEXT_BYTES];
    option_describe_values(row, wanted);
    return error_set(error, STATUS_BAD_REQUEST, "%s must be %s, not %s%.100s%s", row->key, wanted, quote, got,
                     quote);
}

bool options_set_text(struct options *options, const char *key, const char *text, struct error *error) {
    if (is_removed(key))
        return true;
    const struct option_row *row = find_row(key, error);
    return row && (store(options, row, text) || refuse(row, "\"", text, error));
}

bool options_set_json(struct options *options, const char *key, const json_t *value, const char *folder,
                      struct error *error) {
    if (is_removed(key))
        return true;
    const struct option_row *row = find_row(key, error);
    if (!row)
        return false;
    if (json_is_null(value))
        return true;

    char text[PATH_MAX];
    if (json_is_string(value) && row->type == OPTION_PATH)
        return (file_resolve(folder, json_string_value(value), text, error) ||
                error_prefix(error, "%s: ", key)) &&
               options_set_text(options, key, text, error);
    if (json_is_string(value))
        return options_set_text(options, key, json_string_value(value), error);
    if (json_is_number(value) && row->type == OPTION_MODE)
        return error_set(error, STATUS_BAD_REQUEST,
                         "%s must be octal digits in quotes, such as \"0660\": JSON numbers are decimal",
                         key);
    if (json_is_number(value) && !holds_text(row)) {
        (void)snprintf(text, sizeof text, "%.17g", json_number_value(value));
        return store(options, row, text) || refuse(row, "", text, error);
    }
    const char *kind = json_text_kind(value);
    return (row->type == OPTION_BOOLEAN && store(options, row, kind)) || refuse(row, "", kind, error);
}

void options_init(struct options *options) {
    memset(options, 0, sizeof *options);
    for (size_t i = 0; i < option_count; i++) {
        if (option_table[i].initial)
            (void)store(options, &option_table[i], option_table[i].initial);
    }
}

/* systemd separates several folders with colons. The XDG specification says to ignore a relative path. */
static void default_state_dir(char path[PATH_MAX]) {
    static const char *const places[][2] = {
        {"STATE_DIRECTORY", ""}, {"XDG_STATE_HOME", "/matmuld"}, {"HOME", "/.local/state/matmuld"}};
    for (size_t i = 0; i < COUNT_OF(places) && path[0] == '\0'; i++) {
        const char *base = getenv(places[i][0]);
        if (base && base[0] == '/')
            (void)snprintf(path, PATH_MAX, "%.*s%s", (int)strcspn(base, i == 0 ? ":" : ""), base,
                           places[i][1]);
    }
}

bool options_finish(struct options *options, struct error *error) {
    default_state_dir(options->state_dir);
    struct option_limits *limits = &options->limits;
    if (limits->memory_bytes == 0)
        limits->memory_bytes = memory_limit_bytes() / 2;
    if (limits->region_bytes == 0)
        limits->region_bytes = limits->memory_bytes / 2;
    if (options->socket[0] != '\0')
        return true;
    if (geteuid() == 0)
        return options_set_text(options, "socket", "/run/matmuld/matmuld.sock", error);
    const char *folder = getenv("XDG_RUNTIME_DIR");
    if (folder && folder[0] != '\0')
        (void)snprintf(options->socket, sizeof options->socket, "%s/matmuld.sock", folder);
    return true;
}

bool options_differ(const struct options *a, const struct options *b, const struct option_row *row) {
    const char *in_a = (const char *)a + row->offset;
    const char *in_b = (const char *)b + row->offset;
    return holds_text(row) ? strcmp(in_a, in_b) != 0 : memcmp(in_a, in_b, field_bytes(row)) != 0;
}

enum log_level options_log_level(const struct options *options) {
    if (strcmp(options->log.level, "error") == 0)
        return LEVEL_ERROR;
    if (strcmp(options->log.level, "warning") == 0)
        return LEVEL_WARNING;
    return strcmp(options->log.level, "debug") == 0 ? LEVEL_DEBUG : LEVEL_INFO;
}
