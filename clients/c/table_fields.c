#include "clients/c/table_fields.h"

#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>

#include "proto/utf8.h"

static void run_out_of_memory(struct fields *fields) {
    if (fields->status == MMD_OK)
        fields->status = FAIL(MMD_NO_RESOURCES, "out of memory for a request");
}

/* The program's own locale may write a decimal comma. glibc and musl allocate nothing for this one. */
static locale_t plain_locale(void) {
    return newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

void fields_print(struct fields *fields, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (fields->out == NULL || vfprintf(fields->out, format, arguments) < 0)
        run_out_of_memory(fields);
    va_end(arguments);
}

void fields_open(struct fields *fields) {
    *fields = (struct fields){.is_first = true};
    fields->out = open_memstream(&fields->text, &fields->bytes);
    fields_print(fields, "{");
}

mmd_status fields_close(struct fields *fields) {
    fields_end_object(fields);
    if (fields->out != NULL && fclose(fields->out) != 0)
        run_out_of_memory(fields);
    return fields->status;
}

void fields_text(struct fields *fields, const char *text, const char *name, size_t row) {
    if (fields->status != MMD_OK)
        return;
    if (text == NULL || text[utf8_valid_bytes(text)] != '\0') {
        fields->status = FAIL(MMD_INVALID, "row %zu: %s must be a string of UTF-8", row, name);
        return;
    }
    fields_print(fields, "\"");
    for (const unsigned char *at = (const unsigned char *)text; *at != '\0'; at++) {
        if (*at < ' ' || *at == '"' || *at == '\\')
            fields_print(fields, "\\u%04x", *at);
        else if (putc(*at, fields->out) == EOF)
            run_out_of_memory(fields);
    }
    fields_print(fields, "\"");
}

void fields_key(struct fields *fields, const char *key) {
    fields_print(fields, "%s", fields->is_first ? "" : ",");
    fields_text(fields, key, "a name", 0);
    fields_print(fields, ":");
    fields->is_first = false;
}

void fields_begin_object(struct fields *fields, const char *key) {
    fields_key(fields, key);
    fields_print(fields, "{");
    fields->is_first = true;
}

void fields_end_object(struct fields *fields) {
    fields_print(fields, "}");
    fields->is_first = false;
}

static void add_float(struct fields *fields, double value, const char *name, size_t row) {
    if (isnan(value)) {
        fields->status = FAIL(MMD_INVALID, "row %zu: %s is NaN", row, name);
    } else if (isinf(value)) {
        fields_print(fields, "\"%sInfinity\"", value < 0 ? "-" : "");
    } else {
        locale_t plain = plain_locale(), before = uselocale(plain);
        fields_print(fields, "%.16e", value);
        uselocale(before);
        freelocale(plain);
    }
}

void fields_value(struct fields *fields, const mmd_column *column, size_t row) {
    if (fields->status != MMD_OK)
        return;
    if (column->values == NULL || fields_type_name(column->type) == NULL)
        fields->status = FAIL(MMD_INVALID, "%s needs an mmd_type and values", column->name);
    else if (column->present != NULL && !column->present[row])
        fields_print(fields, "null");
    else if (column->type == MMD_INT)
        fields_print(fields, "%" PRId64, ((const int64_t *)column->values)[row]);
    else if (column->type == MMD_FLOAT)
        add_float(fields, ((const double *)column->values)[row], column->name, row);
    else if (column->type == MMD_STR)
        fields_text(fields, ((const char *const *)column->values)[row], column->name, row);
    else
        fields_print(fields, "%s", ((const uint8_t *)column->values)[row] ? "true" : "false");
}

void fields_list(struct fields *fields, const mmd_column *column, size_t count) {
    fields_print(fields, "[");
    for (size_t row = 0; row < count && fields->status == MMD_OK; row++) {
        fields_print(fields, "%s", row > 0 ? "," : "");
        fields_value(fields, column, row);
    }
    fields_print(fields, "]");
}

const char *fields_type_name(uint32_t type) {
    static const char *const names[] = {
        [MMD_INT] = "int", [MMD_FLOAT] = "float", [MMD_STR] = "str", [MMD_BOOL] = "bool"};
    return type < COUNT_OF(names) ? names[type] : NULL;
}

void fields_read_value(struct scan json, const mmd_column *column, size_t row, char **texts) {
    void *values = (void *)column->values;
    bool present = scan_found(json) && !scan_is(json, "null");
    ((uint8_t *)column->present)[row] = present;
    if (column->type == MMD_INT) {
        ((int64_t *)values)[row] = present ? strtoll(json.at, NULL, 10) : 0;
    } else if (column->type == MMD_FLOAT) {
        locale_t plain = plain_locale();
        ((double *)values)[row] = present ? strtod_l(json.at + (*json.at == '"'), NULL, plain) : 0;
        freelocale(plain);
    } else if (column->type == MMD_STR) {
        ((const char **)values)[row] = present ? *texts : NULL;
        if (present) {
            scan_text(json, *texts, (size_t)(json.end - json.at));
            *texts += json.end - json.at;
        }
    } else {
        ((uint8_t *)values)[row] = scan_is(json, "true");
    }
}
