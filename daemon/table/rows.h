/* The rows of an upsert, and the ids of other operations, decoded from a request and checked. Any thread. */
#ifndef DAEMON_TABLE_ROWS_H
#define DAEMON_TABLE_ROWS_H

#include "daemon/table/definition.h"

/* A request's JSON object and its payload. */
struct message_parts {
    const json_t *arguments;
    const char *body;
    size_t body_bytes;
};

/* Starts zeroed. The owner frees `ids`. */
struct id_list {
    int64_t *ids;
    size_t count, capacity;
};

MUST_CHECK bool id_list_append(struct id_list *list, const int64_t *ids, size_t count, struct error *error);
/* Sorts the list and leaves each id in it once. Returns one that was there twice, or -1. */
int64_t id_list_sort(struct id_list *list);
/* Appends "ids", or else the payload's. `lowest` is 0, or -1 to let a search's padding through. */
MUST_CHECK bool id_list_decode(struct message_parts parts, int64_t lowest, struct id_list *list,
                               struct error *error);

struct row_payload {
    const char *start; /* NULL for none */
    size_t bytes;
    bool is_kept; /* the row's payload stays as it is */
};

/* In a list of attributes or payloads, {} keeps what the row has. */
static inline bool rows_value_is_kept(const json_t *value) {
    return value == NULL || (json_is_object(value) && json_object_size(value) == 0);
}

/* It points into its request, which must outlive it. */
struct rows {
    struct id_list ids;
    uint64_t first_row;                          /* the number of its first row in messages */
    const char *vectors;                         /* of the table's dtype, not aligned; NULL to keep them */
    const json_t *columns[TABLE_ATTRIBUTES_MAX]; /* a list for each attribute, or NULL to keep it */
    struct row_payload *payloads;                /* NULL to keep them */
    char *own_vectors, *own_payloads;
};

/* Needs rows_free even if it fails. */
MUST_CHECK bool rows_decode(struct message_parts parts, const struct definition *definition,
                            uint64_t first_row, struct rows *rows, struct error *error);
void rows_free(struct rows *rows);

/* Puts a row's number and id before the error's message, and returns false. */
bool rows_blame(const struct rows *rows, size_t row, struct error *error);

#endif
