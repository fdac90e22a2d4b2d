/* The command line. The flags point into argv, and never change once parsed, so any thread may read them. */
#ifndef DAEMON_SUPPORT_FLAGS_H
#define DAEMON_SUPPORT_FLAGS_H

#include "daemon/support/options.h"

enum action {
    ACTION_SERVE,
    ACTION_CHECK,
    ACTION_HELP, /* flags_print_help */
    ACTION_VERSION,
    ACTION_REFERENCE, /* options_print_reference with `reference` */
    ACTION_SUPPORTS,  /* targets_judge with `supports` and `targets` */
    ACTION_EMIT,      /* loader_emit */
};

/* An option or a matrix given on the command line. */
struct assignment {
    char *key;
    const char *value;
};

struct flags {
    enum action action;
    const char *config; /* NULL for none */
    struct assignment *settings, *matrices;
    size_t setting_count, matrix_count;
    enum reference_style reference;
    const char *supports;
    const char *targets; /* NULL for the built ones */
    bool emit_ptx;       /* else IR */
    const char *emit_matrix;
};

/* Call flags_free whether or not this succeeds. After a failure `action` is ACTION_SUPPORTS if that flag was
 * given, because its errors have an exit status of their own. */
MUST_CHECK bool flags_parse(int argc, char **argv, struct flags *flags, struct error *error);
void flags_free(struct flags *flags);

void flags_print_help(FILE *out);

#endif
