/* The daemon's options, and the one table that names, bounds and explains them.
 * `struct options` is a plain value that owns nothing. Any thread. */
#ifndef DAEMON_SUPPORT_OPTIONS_H
#define DAEMON_SUPPORT_OPTIONS_H

#include <jansson.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>

#include "daemon/support/log.h"
#include "proto/product.h"
#include "proto/status.h"

enum { OPTION_TEXT_BYTES = 256 };

/* Text that was not given is empty. Once config_load has filled it, `socket`, `state_dir` and the memory
 * limits hold their computed defaults. */
struct options {
    char socket[PATH_MAX];
    int64_t socket_mode;
    char socket_group[OPTION_TEXT_BYTES];
    char admin_group[OPTION_TEXT_BYTES];
    char state_dir[PATH_MAX];
    char state_name[OPTION_TEXT_BYTES];
    char backend[OPTION_TEXT_BYTES];
    int64_t device;
    char default_matrix[OPTION_TEXT_BYTES];
    int64_t spin_us;
    uint64_t copy_threads;
    struct {
        int64_t cpu;
        bool resident;
    } engine;
    struct {
        int64_t threads;
        char isa[OPTION_TEXT_BYTES];
    } cpu;
    struct {
        int64_t max_delay_us, max_rows;
    } batch;
    struct option_limits {
        uint64_t line_bytes, tensor_bytes, memory_bytes, region_bytes, regions;
        uint64_t pipeline_requests, pipeline_bytes, connections, stall_ms, wait_ms, drain_ms;
    } limits;
    struct {
        char listen[OPTION_TEXT_BYTES]; /* HOST:PORT, as given */
        bool infer, open_to_local_users, table_writes;
        char token_file[PATH_MAX];
    } http;
    struct {
        char level[OPTION_TEXT_BYTES];
    } log;
    struct {
        int64_t probe_ms, hang_ms;
    } health;
};

enum option_type {
    OPTION_BOOLEAN,
    OPTION_INTEGER,
    OPTION_SIZE,   /* an integer, which may be written "64MiB" */
    OPTION_MODE,   /* an integer, written in octal */
    OPTION_CHOICE, /* text from `choices` */
    OPTION_TEXT,
    OPTION_PATH, /* text, relative to the config file if it comes from there */
};

struct option_row {
    const char *key;
    size_t offset;       /* in struct options */
    const char *initial; /* the default, as `--set` would give it; NULL where it is empty or computed */
    const char *help;
    int64_t min, max;
    const char *choices;  /* separated by '|' */
    const char *computed; /* describes a computed default */
    enum option_type type;
    bool reloads; /* a reload changes it */
};

extern const struct option_row option_table[];
extern const size_t option_count;

void options_init(struct options *options);

/* Sets one option from the text of `--set`, or from a config file's value. `folder` is that file's. */
MUST_CHECK bool options_set_text(struct options *options, const char *key, const char *text,
                                 struct error *error);
MUST_CHECK bool options_set_json(struct options *options, const char *key, const json_t *value,
                                 const char *folder, struct error *error);

/* Computes the defaults that depend on the machine or on other options. */
MUST_CHECK bool options_finish(struct options *options, struct error *error);

bool options_differ(const struct options *a, const struct options *b, const struct option_row *row);
enum log_level options_log_level(const struct options *options);

/* What a value of this option may be: "a whole number from 1 to 1024". */
void option_describe_values(const struct option_row *row, char text[OPTION_TEXT_BYTES]);

/* The reference to every option, as `--help` and `--reference markdown|man` print it. */
enum reference_style { REFERENCE_TEXT, REFERENCE_MARKDOWN, REFERENCE_MAN };
void options_print_reference(FILE *out, enum reference_style style);

#endif
