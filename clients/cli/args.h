/* Reads a command's options from a table, which also gives its --help. One thread. */
#ifndef CLIENTS_CLI_ARGS_H
#define CLIENTS_CLI_ARGS_H

#include "clients/cli/cli.h"

enum { ARG_LIST_MAX = 256 };

struct number_list {
    size_t count;
    int64_t values[ARG_LIST_MAX];
};

struct text_list {
    size_t count;
    const char *values[ARG_LIST_MAX];
};

/* One option. Exactly one of the pointers is set; what it points at beforehand is the default. */
struct arg {
    const char *name;
    const char *value_name; /* NULL for a switch or a choice */
    const char *help;
    char letter;
    bool *on;
    const char **text;
    struct text_list *texts;     /* the option may be repeated */
    int64_t *integer;            /* from `min` to `max` */
    struct number_list *numbers; /* such integers, with commas between */
    double *real;                /* from `min` to `max` */
    uint32_t *choice;            /* an index into `choices` */
    double min, max;
    const char *const *choices; /* ends with NULL */
};

/* Choices in the order of the library's numbers. */
extern const char *const TRANSPORT_CHOICES[], *const DTYPE_CHOICES[], *const REDUCE_CHOICES[];

/* Takes the common options that stand before the command's name, and leaves `cli->argv` at that name. */
MUST_CHECK bool args_parse_leading(struct cli *cli, bool *asks_for_help);

/* Takes the command's options and the common ones, and leaves the operands in `cli->argv`.
 * After printing --help it returns false with no failure. */
MUST_CHECK bool args_parse(struct cli *cli, const struct arg *args, size_t count);

void args_print_common_help(struct cli *cli);

#endif
