/* Sends rows to a table in parts, as one import. One thread. */
#ifndef CLIENTS_CLI_TABLE_IMPORTER_H
#define CLIENTS_CLI_TABLE_IMPORTER_H

#include "clients/cli/table/table.h"

struct importer {
    struct cli *cli;
    struct table_info table;
    const char *source; /* for messages */
    uint64_t total;     /* rows expected; 0 if unknown */
    uint64_t number, sent;

    /* Room for the caller to read one vector into. */
    double *wide_row;
    float *row;

    /* The part being filled. */
    size_t rows, capacity, text_bytes;
    bool has_vectors;
    int64_t *ids; /* with room for the vectors after them */
    float *vectors;
    json_t *attributes, *payloads;
};

/* Needs importer_end even if it fails. */
MUST_CHECK bool importer_begin(struct importer *importer, struct cli *cli, const struct table_info *table,
                               const char *source, uint64_t total);

/* Adds a row. What is NULL, and any attribute that is not in the object, stays as it is in the table. */
MUST_CHECK bool importer_add(struct importer *importer, int64_t id, const float *vector, json_t *attributes,
                             json_t *payload);

/* If `ok`, commits and prints the count. Otherwise nothing is imported. */
MUST_CHECK bool importer_end(struct importer *importer, bool ok, bool replace);

#endif
