/* Writes the JSON fields of a table operation from the caller's structs, and reads columns back. Any thread.
 */
#ifndef CLIENTS_C_TABLE_FIELDS_H
#define CLIENTS_C_TABLE_FIELDS_H

#include <stdio.h>

#include "clients/c/message.h"

/* A JSON object in the making. The first failure is kept, so callers check only fields_close. */
struct fields {
    FILE *out;
    char *text; /* the caller frees it after fields_close */
    size_t bytes;
    bool is_first; /* the next key opens its object */
    mmd_status status;
};

void fields_open(struct fields *fields);
MUST_CHECK mmd_status fields_close(struct fields *fields);

PRINTF_LIKE(2) void fields_print(struct fields *fields, const char *format, ...);
void fields_key(struct fields *fields, const char *key);
void fields_begin_object(struct fields *fields, const char *key);
void fields_end_object(struct fields *fields);

/* `name` and `row` are for messages. */
void fields_text(struct fields *fields, const char *text, const char *name, size_t row);
void fields_value(struct fields *fields, const mmd_column *column, size_t row);
void fields_list(struct fields *fields, const mmd_column *column, size_t count);

/* NULL for a number that is no mmd_type. */
const char *fields_type_name(uint32_t type);
/* Reads one value of a reply into a column's arrays. A string goes to `*texts`, which moves past it. */
void fields_read_value(struct scan json, const mmd_column *column, size_t row, char **texts);

#endif
