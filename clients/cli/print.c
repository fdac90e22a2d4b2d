#include "clients/cli/print.h"

#include <string.h>

void print_text(FILE *stream, const char *text, bool keep_lines) {
    for (const unsigned char *at = (const unsigned char *)text; *at != '\0'; at++) {
        bool two_byte_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        if (two_byte_control)
            at++;
        if (two_byte_control || *at == 0x7f || (*at < ' ' && !(keep_lines && *at == '\n')))
            (void)fprintf(stream, "\\x%02x", *at);
        else
            (void)fputc(*at, stream);
    }
}

json_t *print_json_string(const char *text) {
    json_t *string = json_string(text);
    if (string != NULL)
        return string;
    char plain[ERROR_MESSAGE_BYTES];
    (void)snprintf(plain, sizeof plain, "%s", text);
    for (char *at = plain; *at != '\0'; at++)
        if ((unsigned char)*at > 127)
            *at = '?';
    return json_string(plain);
}

/* Nine digits carry any f32. A failed write shows in the stream's error flag, which main checks. */
void print_json(const json_t *value) {
    json_dumpf(value, stdout, JSON_COMPACT | JSON_REAL_PRECISION(9));
    putchar('\n');
}

static void print_inline(const json_t *value) {
    if (json_is_string(value))
        print_text(stdout, json_string_value(value), false);
    else
        json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(6));
}

/* An object on one line: its name, if it has one, and then its other members. */
static void print_record(json_t *record) {
    const char *key = NULL;
    json_t *value = NULL;
    if (json_object_get(record, "name") != NULL)
        print_inline(json_object_get(record, "name"));
    json_object_foreach(record, key, value) {
        if (strcmp(key, "name") == 0 || json_is_null(value) ||
            (json_is_string(value) && !json_string_length(value)))
            continue;
        (void)fputs("  ", stdout);
        print_text(stdout, key, false);
        putchar('=');
        print_inline(value);
    }
}

static void print_list(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *item = json_array_get(list, i);
        if (json_is_object(item)) {
            (void)fputs("\n  ", stdout);
            print_record(item);
        } else {
            (void)fputs(i == 0 ? " " : ", ", stdout);
            print_inline(item);
        }
    }
}

static void print_members(json_t *object) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        (void)fputs("\n  ", stdout);
        print_text(stdout, key, false);
        (void)fputs(": ", stdout);
        print_inline(value);
    }
}

static void print_fields(json_t *reply) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(reply, key, value) {
        if (strcmp(key, "ok") == 0)
            continue;
        print_text(stdout, key, false);
        putchar(':');
        if (json_is_object(value)) {
            print_members(value);
        } else if (json_is_array(value)) {
            print_list(value);
        } else {
            putchar(' ');
            print_inline(value);
        }
        putchar('\n');
    }
}

bool print_reply(struct cli *cli, json_t *reply) {
    if (reply == NULL)
        return cli->failure.kind == FAILURE_NONE && cli_fail(cli, FAILURE_SYSTEM, "no memory for the reply");
    if (cli->json)
        print_json(reply);
    else
        print_fields(reply);
    cli->printed_json = cli->json;
    json_decref(reply);
    return true;
}
