#include "daemon/support/flags.h"

#include <stdlib.h>
#include <string.h>

#include "proto/message.h"

struct flag {
    const char *name;
    const char *takes; /* NULL for a flag with no value */
    bool (*apply)(const struct flag *, const char *value, struct flags *, struct error *);
    const char *help;
    const char *option; /* the option that it stands for */
    enum action action;
};

static bool assign(struct assignment *list, size_t *count, const char *key, size_t key_bytes,
                   const char *value, struct error *error) {
    char *copy = strndup(key, key_bytes);
    if (!copy)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    list[(*count)++] = (struct assignment){copy, value};
    return true;
}

static bool refuse(const struct flag *flag, const char *value, struct error *error) {
    return error_set(error, STATUS_BAD_REQUEST, "%s takes %s, not \"%.200s\"", flag->name, flag->takes,
                     value);
}

static bool apply_option(const struct flag *flag, const char *value, struct flags *flags,
                         struct error *error) {
    return assign(flags->settings, &flags->setting_count, flag->option, strlen(flag->option), value, error);
}

static bool apply_set(const struct flag *flag, const char *value, struct flags *flags, struct error *error) {
    const char *equals = strchr(value, '=');
    if (!equals)
        return refuse(flag, value, error);
    return assign(flags->settings, &flags->setting_count, value, (size_t)(equals - value), equals + 1, error);
}

static bool apply_matrix(const struct flag *flag, const char *value, struct flags *flags,
                         struct error *error) {
    const char *equals = strchr(value, '=');
    if (!equals || equals[1] == '\0')
        return refuse(flag, value, error);
    size_t name_bytes = (size_t)(equals - value);
    for (size_t i = 0; i < flags->matrix_count; i++) {
        const char *earlier = flags->matrices[i].key;
        if (strlen(earlier) == name_bytes && memcmp(earlier, value, name_bytes) == 0)
            return error_set(error, STATUS_BAD_REQUEST,
                             "--matrix names \"%.100s\" twice; give each matrix a name of its own", earlier);
    }
    return assign(flags->matrices, &flags->matrix_count, value, name_bytes, equals + 1, error);
}

static bool apply_config(const struct flag *flag, const char *value, struct flags *flags,
                         struct error *error) {
    if (flags->config)
        return error_set(error, STATUS_BAD_REQUEST, "%s is given twice; the daemon reads one file",
                         flag->name);
    flags->config = value;
    return true;
}

static bool apply_supports(const struct flag *flag, const char *value, struct flags *flags,
                           struct error *error) {
    (void)error;
    *(flag->action == ACTION_SUPPORTS ? &flags->supports : &flags->targets) = value;
    return true;
}

static bool apply_emit(const struct flag *flag, const char *value, struct flags *flags, struct error *error) {
    flags->emit_ptx = strcmp(value, "ptx") == 0;
    return flags->emit_ptx || strcmp(value, "ir") == 0 || refuse(flag, value, error);
}

static bool apply_reference(const struct flag *flag, const char *value, struct flags *flags,
                            struct error *error) {
    flags->reference = strcmp(value, "man") == 0 ? REFERENCE_MAN : REFERENCE_MARKDOWN;
    return flags->reference == REFERENCE_MAN || strcmp(value, "markdown") == 0 || refuse(flag, value, error);
}

static const struct flag flag_table[] = {
    {"--config", "FILE", apply_config,
     .help = "read options and matrices from a JSON file; flags win over it"},
    {"--socket", "PATH", apply_option, "listen here; wins over MATMULD_SOCKET", .option = "socket"},
    {"--http", "HOST:PORT", apply_option, "serve health and metrics here", .option = "http.listen"},
    {"--backend", "cuda|cpu", apply_option, "what multiplies", .option = "backend"},
    {"--device", "N", apply_option, "the GPU to use", .option = "device"},
    {"--matrix", "NAME=SOURCE", apply_matrix,
     .help = "serve FILE, FILE:TENSOR or random:NxK; may be repeated"},
    {"--set", "KEY=VALUE", apply_set, .help = "set an option, or matrices.NAME.KEY; may be repeated"},
    {"--check", .help = "do all that a start does, short of listening, and exit", .action = ACTION_CHECK},
    {"--emit", "ir|ptx NAME", apply_emit, "print what a matrix's epilogue compiles to",
     .action = ACTION_EMIT},
    {"--supports", "sm_NN", apply_supports, "exit 0 if this build runs on that GPU, 1 if not, 2 on an error",
     .action = ACTION_SUPPORTS},
    {"--targets", "LIST", apply_supports, .help = "with --supports: judge these targets, not the built ones"},
    {"--reference", "markdown|man", apply_reference, "print the options below for the manual",
     .action = ACTION_REFERENCE},
    {"--version", .help = "print the release", .action = ACTION_VERSION},
    {"--help", .help = "print this", .action = ACTION_HELP},
};

/* Matches whole names only: getopt_long would make every abbreviation a promise. */
static const struct flag *find_flag(const char *argument, struct error *error) {
    char name[64];
    (void)snprintf(name, sizeof name, "%.*s", (int)strcspn(argument, "="), argument);
    struct nearest nearest = {.word = name};
    for (size_t i = 0; i < COUNT_OF(flag_table); i++) {
        if (strcmp(name, flag_table[i].name) == 0)
            return &flag_table[i];
        nearest_offer(&nearest, flag_table[i].name);
    }
    if (argument[0] == '-')
        error_set(error, STATUS_BAD_REQUEST, "unknown flag %s; the nearest is %s, and --help lists them all",
                  name, nearest.name);
    else
        error_set(error, STATUS_BAD_REQUEST,
                  "unexpected argument \"%.200s\"; name a config with --config FILE, and weights with "
                  "--matrix NAME=FILE",
                  argument);
    return NULL;
}

static bool choose_action(const struct flag *flag, struct flags *flags, struct error *error) {
    if (flag->action == ACTION_SERVE || flags->action == ACTION_HELP)
        return true;
    if (flags->action != ACTION_SERVE && flags->action != flag->action && flag->action != ACTION_HELP)
        return error_set(
            error, STATUS_BAD_REQUEST,
            "%s cannot go with another of --check, --emit, --supports, --reference and --version",
            flag->name);
    flags->action = flag->action;
    return true;
}

/* Takes one flag and its values from `*rest`, which ends with NULL. */
static bool take_flag(char ***rest, struct flags *flags, struct error *error) {
    const char *argument = *(*rest)++;
    const struct flag *flag = find_flag(strcmp(argument, "-h") == 0 ? "--help" : argument, error);
    if (!flag || !choose_action(flag, flags, error))
        return false;
    const char *equals = strchr(argument, '=');
    if (!flag->takes)
        return !equals || error_set(error, STATUS_BAD_REQUEST, "%s takes no value", flag->name);

    const char *values[2] = {equals ? equals + 1 : NULL, NULL};
    for (int i = equals ? 1 : 0; i < (flag->action == ACTION_EMIT ? 2 : 1); i++) {
        if (!**rest || strncmp(**rest, "--", 2) == 0)
            return error_set(error, STATUS_BAD_REQUEST, "%s needs %s after it", flag->name, flag->takes);
        values[i] = *(*rest)++;
    }
    if (flag->action == ACTION_EMIT)
        flags->emit_matrix = values[1];
    return flag->apply(flag, values[0], flags, error);
}

static bool take_all(char **rest, struct flags *flags, struct error *error) {
    if (!flags->settings || !flags->matrices)
        return error_set(error, STATUS_OVERLOADED, "out of memory");
    while (*rest) {
        if (!take_flag(&rest, flags, error))
            return false;
    }
    if (flags->targets && !flags->supports)
        return error_set(error, STATUS_BAD_REQUEST, "--targets goes with --supports sm_NN");
    return true;
}

bool flags_parse(int argc, char **argv, struct flags *flags, struct error *error) {
    *flags = (struct flags){.settings = calloc((size_t)argc + 1, sizeof *flags->settings),
                            .matrices = calloc((size_t)argc + 1, sizeof *flags->matrices)};
    if (take_all(argc > 0 ? argv + 1 : argv, flags, error))
        return true;
    for (int i = 1; i < argc; i++) {
        if (strncmp(argv[i], "--supports", strlen("--supports")) == 0)
            flags->action = ACTION_SUPPORTS;
    }
    return false;
}

void flags_free(struct flags *flags) {
    for (size_t i = 0; i < flags->setting_count; i++)
        free(flags->settings[i].key);
    for (size_t i = 0; i < flags->matrix_count; i++)
        free(flags->matrices[i].key);
    free(flags->settings);
    free(flags->matrices);
    *flags = (struct flags){0};
}

void flags_print_help(FILE *out) {
    (void)fputs(
        "usage: matmuld [FLAG]...\n\n"
        "Keeps weight matrices on a GPU, and multiplies by them for every process on this machine.\n\n"
        "Flags:\n",
        out);
    for (size_t i = 0; i < COUNT_OF(flag_table); i++) {
        const struct flag *flag = &flag_table[i];
        (void)fprintf(out, "  %s %-*s %s\n", flag->name, 24 - (int)strlen(flag->name),
                      flag->takes ? flag->takes : "", flag->help);
    }
    options_print_reference(out, REFERENCE_TEXT);
}
