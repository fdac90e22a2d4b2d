/* Prints replies for people and for programs. Text from the daemon or a file name never reaches a terminal
 * as control characters. */
#ifndef CLIENTS_CLI_PRINT_H
#define CLIENTS_CLI_PRINT_H

#include "clients/cli/cli.h"

/* Control characters become \xNN; with `keep_lines`, newlines stay. */
void print_text(FILE *stream, const char *text, bool keep_lines);

/* A new JSON string; if `text` is not UTF-8, its bytes above 127 become '?'. */
json_t *print_json_string(const char *text);

/* One line on standard output. */
void print_json(const json_t *value);

/* Prints `reply` as JSON or as an indented list, as the options ask, and releases it. False if it is NULL. */
MUST_CHECK bool print_reply(struct cli *cli, json_t *reply);

#endif
