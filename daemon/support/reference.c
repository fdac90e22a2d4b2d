/* Prints the option table for people. */
#include <inttypes.h>
#include <string.h>

#include "daemon/support/matrix_entry.h"
#include "daemon/support/options.h"

enum { SIZE_TEXT_BYTES = 32 };

struct item {
    const char *key, *values, *initial, *help;
    bool reloads;
};

static const char *size_text(int64_t bytes, char text[SIZE_TEXT_BYTES]) {
    static const char *const units[] = {"", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; unit + 1 < COUNT_OF(units) && bytes != 0 && bytes % 1024 == 0; unit++)
        bytes /= 1024;
    (void)snprintf(text, SIZE_TEXT_BYTES, "%" PRId64 "%s", bytes, units[unit]);
    return text;
}

static void describe_choices(const char *choices, char text[OPTION_TEXT_BYTES]) {
    size_t used = 0;
    for (const char *at = choices; *at; at += *at == '|') {
        size_t bytes = strcspn(at, "|");
        const char *joint = at[bytes] ? ", " : " or ";
        used += (size_t)snprintf(text + used, OPTION_TEXT_BYTES - used, "%s%.*s", used ? joint : "",
                                 (int)bytes, at);
        at += bytes;
    }
}

void option_describe_values(const struct option_row *row, char text[OPTION_TEXT_BYTES]) {
    char min[SIZE_TEXT_BYTES];
    char max[SIZE_TEXT_BYTES];
    switch (row->type) {
    case OPTION_BOOLEAN: (void)snprintf(text, OPTION_TEXT_BYTES, "true or false"); break;
    case OPTION_INTEGER:
        (void)snprintf(text, OPTION_TEXT_BYTES, "an integer from %" PRId64 " to %" PRId64, row->min,
                       row->max);
        break;
    case OPTION_SIZE:
        (void)snprintf(text, OPTION_TEXT_BYTES, "a size from %s to %s", size_text(row->min, min),
                       size_text(row->max, max));
        break;
    case OPTION_MODE: (void)snprintf(text, OPTION_TEXT_BYTES, "octal, up to 0%" PRIo64, row->max); break;
    case OPTION_CHOICE: describe_choices(row->choices, text); break;
    case OPTION_TEXT:
        (void)snprintf(text, OPTION_TEXT_BYTES, "text, up to %d bytes", OPTION_TEXT_BYTES - 1);
        break;
    case OPTION_PATH: (void)snprintf(text, OPTION_TEXT_BYTES, "a path"); break;
    }
}

static void print_item(FILE *out, enum reference_style style, const struct item *item) {
    const char *initial = item->initial ? item->initial : "none";
    const char *reloads = item->reloads ? " A reload changes it." : "";
    if (style == REFERENCE_MARKDOWN)
        (void)fprintf(out, "| `%s` | %s | %s | %s%s |\n", item->key, item->values, initial, item->help,
                      reloads);
    else if (style == REFERENCE_MAN)
        (void)fprintf(out, ".TP\n.B %s\n%s%s\n.br\nTakes %s. Default: %s.\n", item->key, item->help, reloads,
                      item->values, initial);
    else
        (void)fprintf(out, "  %-25s %s (default: %s)\n      %s%s\n", item->key, item->values, initial,
                      item->help, reloads);
}

static void print_heading(FILE *out, enum reference_style style, const char *title) {
    if (style == REFERENCE_MARKDOWN)
        (void)fprintf(out, "\n### %s\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n", title);
    else if (style == REFERENCE_MAN)
        (void)fprintf(out, ".SS %s\n", title);
    else
        (void)fprintf(out, "\n%s:\n", title);
}

void options_print_reference(FILE *out, enum reference_style style) {
    print_heading(out, style, "Options");
    for (size_t i = 0; i < option_count; i++) {
        const struct option_row *row = &option_table[i];
        char values[OPTION_TEXT_BYTES];
        option_describe_values(row, values);
        print_item(out, style,
                   &(struct item){row->key, values, row->initial ? row->initial : row->computed, row->help,
                                  row->reloads});
    }
    print_heading(out, style, "Keys of a matrix");
    for (size_t i = 0; i < matrix_key_count; i++) {
        const struct matrix_key *row = &matrix_keys[i];
        print_item(out, style, &(struct item){row->key, row->values, row->initial, row->help, false});
    }
}
