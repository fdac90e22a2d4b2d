/* matmulctl's commands for tables, and what they share. One thread. */
#ifndef CLIENTS_CLI_TABLE_TABLE_H
#define CLIENTS_CLI_TABLE_TABLE_H

#include <limits.h>

#include "clients/c/table_call.h"
#include "clients/cli/args.h"
#include "clients/cli/array.h"
#include "proto/table.h"

bool command_tables(struct cli *cli);
bool command_create_table(struct cli *cli);
bool command_drop_table(struct cli *cli);
bool command_upsert(struct cli *cli);
bool command_delete(struct cli *cli);
bool command_get(struct cli *cli);
bool command_search(struct cli *cli);
bool command_import(struct cli *cli);
bool command_export(struct cli *cli);
bool command_backup(struct cli *cli);
bool command_restore(struct cli *cli);

/* Connects if need be, sends one operation and gives its reply; NULL on failure. Takes over `fields`. */
json_t *table_ask(struct cli *cli, struct table_request request, json_t *fields);

struct table_info {
    const char *name;
    uint32_t dim;
    bool is_cosine;
    uint64_t rows;
};

MUST_CHECK bool table_look_up(struct cli *cli, const char *name, struct table_info *info);

/* Checks that the array holds floats in rows of the table's dim, and counts those. */
MUST_CHECK bool table_check_array(struct cli *cli, const struct array *array, const struct table_info *info,
                                  uint64_t *rows);
MUST_CHECK bool table_read_vector(struct cli *cli, const struct array *array, const struct table_info *info,
                                  uint64_t row, float *to);

/* Where the ids of the vectors in X.npy go: X.ids.npy. Returns `ids_path`. */
const char *table_ids_path(const char *path, char ids_path[PATH_MAX]);

/* Rewrites one line on standard error, if that is a terminal. `total` is 0 if unknown. NULL clears the line.
 */
void table_show_progress(const char *doing, uint64_t rows, uint64_t total);

static inline bool table_no_memory(struct cli *cli) {
    cli_fail(cli, FAILURE_SYSTEM, "out of memory");
    return false;
}

/* The length of the byte order mark that `text` starts with, or 0. */
size_t table_mark_bytes(const char *text);

#endif
