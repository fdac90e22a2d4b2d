#include "clients/cli/args.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

const char *const TRANSPORT_CHOICES[] = {"auto", "payload", "regions", "ring", NULL};
const char *const DTYPE_CHOICES[] = {"default", "f16", "bf16", "f32", NULL};
const char *const REDUCE_CHOICES[] = {"none", "sum", "min", "max", "nanmin", "nanmax", "logsumexp", NULL};

enum { ARGS_MAX = 32, FIRST_CODE = 256, HELP_COLUMN = 28, CHOICES_BYTES = 96 };

struct table {
    size_t count;
    struct arg args[ARGS_MAX];
    bool help;
};

static void table_add(struct table *table, const struct arg *args, size_t count) {
    for (size_t i = 0; i < count && table->count < ARGS_MAX; i++)
        table->args[table->count++] = args[i];
}

static void table_add_common(struct table *table, struct cli *cli) {
    const struct arg common[] = {
        {"socket", "PATH", "the daemon's socket; else $MATMULD_SOCKET, else the usual places",
         .text = &cli->socket},
        {"timeout", "SECONDS", "the longest wait for an answer; 0 is no limit", .real = &cli->timeout_s,
         .max = 1e9},
        {"json", NULL, "print one JSON object, for an error too", .on = &cli->json},
        {"help", NULL, "print this help", 'h', .on = &table->help},
    };
    table_add(table, common, COUNT_OF(common));
}

static const char *choices_text(const struct arg *arg, char text[CHOICES_BYTES]) {
    int length = 0;
    for (size_t i = 0; arg->choices[i] != NULL && length < CHOICES_BYTES; i++)
        length +=
            snprintf(text + length, (size_t)(CHOICES_BYTES - length), "%s%s", i ? "|" : "", arg->choices[i]);
    return text;
}

static void print_options(const struct table *table) {
    for (const struct arg *arg = table->args; arg < table->args + table->count; arg++) {
        char choices[CHOICES_BYTES];
        const char *value = arg->choice != NULL ? choices_text(arg, choices) : arg->value_name;
        int width = arg->letter != '\0' ? printf("  -%c, ", arg->letter) : printf("      ");
        width += printf("--%s %s", arg->name, value != NULL ? value : "");
        if (width >= HELP_COLUMN) {
            putchar('\n');
            width = 0;
        }
        printf("%*s%s\n", HELP_COLUMN - width, "", arg->help);
    }
}

void args_print_common_help(struct cli *cli) {
    struct table table = {0};
    table_add_common(&table, cli);
    print_options(&table);
}

/* Reads an integer in range from the start of `*text`, and moves past it. */
static bool take_integer(const struct arg *arg, const char **text, int64_t *value) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(*text, &end, 10);
    bool found = end != *text && errno == 0;
    *text = end;
    return found && (double)*value >= arg->min && (double)*value <= arg->max;
}

static bool set_numbers(struct cli *cli, const struct arg *arg, const char *value) {
    const char *rest = value;
    struct number_list *list = arg->numbers;
    for (list->count = 0;
         list->count < ARG_LIST_MAX && take_integer(arg, &rest, &list->values[list->count++]);) {
        if (*rest == '\0')
            return true;
        if (*rest++ != ',')
            break;
    }
    return cli_fail(cli, FAILURE_USAGE,
                    "--%s takes up to %d whole numbers from %.0f to %.0f with commas between, got \"%s\"",
                    arg->name, ARG_LIST_MAX, arg->min, arg->max, value);
}

static bool set_integer(struct cli *cli, const struct arg *arg, const char *value) {
    const char *rest = value;
    if (take_integer(arg, &rest, arg->integer) && *rest == '\0')
        return true;
    return cli_fail(cli, FAILURE_USAGE, "--%s takes a whole number from %.0f to %.0f, got \"%s\"", arg->name,
                    arg->min, arg->max, value);
}

static bool set_real(struct cli *cli, const struct arg *arg, const char *value) {
    char *end = NULL;
    *arg->real = strtod(value, &end);
    if (end != value && *end == '\0' && *arg->real >= arg->min && *arg->real <= arg->max)
        return true;
    return cli_fail(cli, FAILURE_USAGE, "--%s takes a number from %g to %g, got \"%s\"", arg->name, arg->min,
                    arg->max, value);
}

static bool set_choice(struct cli *cli, const struct arg *arg, const char *value) {
    for (*arg->choice = 0; arg->choices[*arg->choice] != NULL; ++*arg->choice)
        if (strcmp(arg->choices[*arg->choice], value) == 0)
            return true;
    char choices[CHOICES_BYTES];
    return cli_fail(cli, FAILURE_USAGE, "--%s takes %s, got \"%s\"", arg->name, choices_text(arg, choices),
                    value);
}

static bool set_value(struct cli *cli, const struct arg *arg, const char *value) {
    if (arg->numbers != NULL)
        return set_numbers(cli, arg, value);
    if (arg->integer != NULL)
        return set_integer(cli, arg, value);
    if (arg->real != NULL)
        return set_real(cli, arg, value);
    if (arg->choice != NULL)
        return set_choice(cli, arg, value);
    if (arg->on != NULL)
        *arg->on = true;
    else if (arg->text != NULL)
        *arg->text = value;
    else if (arg->texts->count < ARG_LIST_MAX)
        arg->texts->values[arg->texts->count++] = value;
    else
        return cli_fail(cli, FAILURE_USAGE, "--%s may be given at most %d times", arg->name, ARG_LIST_MAX);
    return true;
}

static const struct arg *find_arg(const struct table *table, int code) {
    for (size_t i = 0; i < table->count; i++)
        if (code == FIRST_CODE + (int)i || code == table->args[i].letter)
            return &table->args[i];
    return NULL;
}

static bool refuse_option(struct cli *cli, int code) {
    if (code == ':')
        return cli_fail(cli, FAILURE_USAGE, "%s needs a value", cli->argv[optind - 1]);
    if (optopt > 0 && optopt < FIRST_CODE)
        return cli_fail(cli, FAILURE_USAGE, "there is no option -%c here; --help lists them", optopt);
    return cli_fail(cli, FAILURE_USAGE, "there is no option %s here; --help lists them",
                    cli->argv[optind - 1]);
}

/* `mode` is the start of getopt's option string. */
static bool parse_table(struct cli *cli, const struct table *table, const char *mode) {
    struct option options[ARGS_MAX + 1] = {0};
    char letters[2 * ARGS_MAX + 3] = {0};
    char *letter = stpcpy(letters, mode);
    for (size_t i = 0; i < table->count; i++) {
        const struct arg *arg = &table->args[i];
        options[i] =
            (struct option){arg->name, arg->on ? no_argument : required_argument, NULL, FIRST_CODE + (int)i};
        if (arg->letter != '\0')
            *letter++ = arg->letter;
        if (arg->letter != '\0' && arg->on == NULL)
            *letter++ = ':';
    }
    optind = 0;
    bool ok = true;
    for (int code = 0; (code = getopt_long(cli->argc, cli->argv, letters, options, NULL)) != -1;) {
        const struct arg *arg = find_arg(table, code);
        if (ok)
            ok = arg != NULL ? set_value(cli, arg, optarg) : refuse_option(cli, code);
        else if (arg != NULL &&
                 arg->on != NULL) /* a later --json still decides how the mistake is reported */
            *arg->on = true;
    }
    cli->argc -= optind;
    cli->argv += optind;
    return ok;
}

bool args_parse_leading(struct cli *cli, bool *asks_for_help) {
    struct table table = {0};
    table_add_common(&table, cli);
    if (!parse_table(cli, &table, "+:"))
        return false;
    *asks_for_help = table.help;
    return true;
}

bool args_parse(struct cli *cli, const struct arg *args, size_t count) {
    const struct command *command = cli->command;
    struct table table = {0};
    table_add(&table, args, count);
    table_add_common(&table, cli);
    if (!parse_table(cli, &table, ":"))
        return false;
    if (table.help) {
        printf("usage: matmulctl %s [OPTION]...%s\n%s.\n\n", command->name, command->operands,
               command->summary);
        print_options(&table);
        return false;
    }
    if (cli->argc != command->operand_count)
        return cli_fail(cli, FAILURE_USAGE, "wanted \"matmulctl %s [OPTION]...%s\", got %d operand%s",
                        command->name, command->operands, cli->argc, cli->argc == 1 ? "" : "s");
    return true;
}
