/* The table commands that send one operation: tables, create-table, drop-table, delete, get and search. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "clients/cli/print.h"
#include "clients/cli/table/table.h"

static bool ask_and_print(struct cli *cli, const char *op, const char *table, json_t *fields) {
    return print_reply(cli, table_ask(cli, (struct table_request){.op = op, .table = table}, fields));
}

bool command_tables(struct cli *cli) {
    return args_parse(cli, NULL, 0) && ask_and_print(cli, "tables", NULL, json_object());
}

/* From options of the form NAME=VALUE. With `as_json`, a VALUE that is JSON stands for what it says. */
static json_t *read_pairs(struct cli *cli, const char *option, const struct text_list *pairs, bool as_json) {
    json_t *object = json_object();
    for (size_t i = 0; i < pairs->count; i++) {
        const char *pair = pairs->values[i], *value = strchr(pair, '=');
        size_t name_bytes = strcspn(pair, "=");
        json_t *json = value != NULL && as_json ? json_loads(value + 1, JSON_DECODE_ANY, NULL) : NULL;
        if (value != NULL && json == NULL)
            json = json_string(value + 1);
        bool is_new = json_object_getn(object, pair, name_bytes) == NULL;
        if (json_object_setn_new(object, pair, name_bytes, json) != 0 || !is_new) {
            cli_fail(cli, FAILURE_USAGE, "%s takes NAME=%s in UTF-8, once for each name; got \"%s\"", option,
                     as_json ? "VALUE" : "TYPE", pair);
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

bool command_create_table(struct cli *cli) {
    int64_t dim = 0;
    const char *metric = "dot", *dtype = "f32";
    struct text_list pairs = {0};
    bool exist_ok = false;
    const struct arg args[] = {
        {"dim", "COUNT", "the values in a vector; required", .integer = &dim, .min = 1, .max = 1 << 30},
        {"metric", "dot|cosine|l2", "how rows are scored; by default dot", .text = &metric},
        {"dtype", "f32|f16|bf16", "how vectors are stored; by default f32", .text = &dtype},
        {"attribute", "NAME=TYPE", "an attribute of type int, float, str or bool; may be repeated",
         .texts = &pairs},
        {"exist-ok", NULL, "a table that exists with the same definition is no error", .on = &exist_ok},
    };
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    if (dim == 0)
        return cli_fail(cli, FAILURE_USAGE, "create-table needs --dim COUNT");
    json_t *attributes = read_pairs(cli, "--attribute", &pairs, false);
    return attributes != NULL &&
           ask_and_print(cli, "create_table", cli->argv[0],
                         json_pack("{sIsssssosb}", "dim", (json_int_t)dim, "metric", metric, "dtype", dtype,
                                   "attributes", attributes, "exist_ok", exist_ok));
}

bool command_drop_table(struct cli *cli) {
    return args_parse(cli, NULL, 0) && ask_and_print(cli, "drop_table", cli->argv[0], json_object());
}

/* Sets `fields[key]` to the ids in `text`, or for "-" on standard input, with commas or spaces between. */
static bool add_ids(struct cli *cli, json_t *fields, const char *key, const char *text) {
    static const char separators[] = ", \t\r\n";
    char *input = NULL;
    if (text == NULL)
        return true;
    if (strcmp(text, "-") == 0)
        text = getdelim(&input, &(size_t){0}, '\0', stdin) > 0 && input != NULL
                   ? input + table_mark_bytes(input)
                   : "";
    json_t *list = json_array();
    bool ok = json_object_set_new(fields, key, list) == 0 || table_no_memory(cli);
    if (input != NULL && ok && !feof(stdin))
        ok = cli_fail(cli, FAILURE_FILE, "standard input must be plain text, with no NUL");
    while (ok && *(text += strspn(text, separators)) != '\0') {
        char *end = NULL;
        size_t bytes = strcspn(text, separators);
        errno = 0;
        json_int_t id = strtoll(text, &end, 10);
        if (errno != 0 || end != text + bytes)
            ok = cli_fail(cli, FAILURE_USAGE, "an id is an integer from 0 to 2^63 - 1, got \"%.*s\"",
                          bytes < 100 ? (int)bytes : 100, text);
        ok = ok && (json_array_append_new(list, json_integer(id)) == 0 || table_no_memory(cli));
        text += bytes;
    }
    free(input);
    return ok;
}

static json_t *ask_with_ids(struct cli *cli, const char *op, json_t *fields) {
    return args_parse(cli, NULL, 0) && add_ids(cli, fields, "ids", cli->argv[1])
               ? table_ask(cli, (struct table_request){.op = op, .table = cli->argv[0]}, json_incref(fields))
               : NULL;
}

bool command_delete(struct cli *cli) {
    json_t *fields = json_object(), *reply = ask_with_ids(cli, "delete", fields);
    json_decref(fields);
    return reply != NULL && print_reply(cli, reply);
}

/* print_json keeps only the digits of an f32, and attributes are f64. */
static void print_exactly(const json_t *json) {
    (void)json_dumpf(json, stdout, JSON_COMPACT);
    putchar('\n');
}

/* As a line that import reads. */
static void print_row(json_t *reply, json_t *id, size_t row) {
    json_t *attributes = json_object(), *list;
    const char *name;
    json_object_foreach(json_object_get(reply, "attributes"), name, list) {
        json_object_set(attributes, name, json_array_get(list, row));
    }
    json_t *line = json_pack("{sOsOsosO}", "id", id, "vector",
                             json_array_get(json_object_get(reply, "vectors"), row), "attributes", attributes,
                             "payload", json_array_get(json_object_get(reply, "payloads"), row));
    print_exactly(line);
    json_decref(line);
}

bool command_get(struct cli *cli) {
    json_t *fields = json_object(), *reply = ask_with_ids(cli, "get", fields),
           *ids = json_object_get(fields, "ids");
    bool ok = reply != NULL;
    if (ok && cli->json)
        print_exactly(reply);
    for (size_t i = 0; reply != NULL && !cli->json && i < json_array_size(ids); i++) {
        if (json_is_true(json_array_get(json_object_get(reply, "found"), i)))
            print_row(reply, json_array_get(ids, i), i);
        else if (ok)
            ok = cli_fail(cli, FAILURE_SYSTEM, "the table has no row with id %lld",
                          json_integer_value(json_array_get(ids, i)));
    }
    json_decref(reply);
    json_decref(fields);
    return ok;
}

/* `source` is one vector in JSON, or an .npy file. Gives memory that the caller frees, even on failure. */
static bool read_queries(struct cli *cli, const char *source, bool is_bf16, const struct table_info *info,
                         float **queries, uint64_t *count) {
    struct array array = {0};
    *count = 1;
    bool ok = source[0] == '[' ||
              (array_open(cli, &array, source, is_bf16) && table_check_array(cli, &array, info, count));
    *queries = ok ? calloc(*count + 1, info->dim * sizeof **queries) : NULL;
    ok = ok && (*queries != NULL || table_no_memory(cli));
    if (ok && source[0] == '[') {
        json_error_t syntax;
        struct error error;
        json_t *list = json_loads(source, JSON_DECODE_INT_AS_REAL, &syntax);
        if (list == NULL || !table_vector_from_json(list, *queries, info->dim, info->is_cosine, &error))
            ok = cli_fail(cli, FAILURE_USAGE, "the query: %s", list == NULL ? syntax.text : error.message);
        json_decref(list);
    }
    for (uint64_t row = 0; ok && source[0] != '[' && row < *count; row++)
        ok = table_read_vector(cli, &array, info, row, *queries + row * info->dim);
    array_close(&array);
    return ok;
}

static void print_results(const struct cli *cli, const int64_t *ids, uint64_t count, size_t k) {
    const float *scores = (const float *)(ids + count * k);
    json_t *id_rows = json_array(), *score_rows = json_array();
    for (size_t row = 0; row < count; row++) {
        json_t *id_row = json_array(), *score_row = json_array();
        for (size_t i = row * k; i < (row + 1) * k; i++) {
            json_array_append_new(id_row, json_integer(ids[i]));
            json_array_append_new(score_row, table_float_to_json(scores[i]));
            if (!cli->json && ids[i] >= 0)
                printf("%s%" PRId64 ":%.9g", i > row * k ? " " : "", ids[i], scores[i]);
        }
        json_array_append_new(id_rows, id_row);
        json_array_append_new(score_rows, score_row);
        if (!cli->json)
            putchar('\n');
    }
    json_t *reply = json_pack("{sbsoso}", "ok", true, "ids", id_rows, "scores", score_rows);
    if (cli->json)
        print_json(reply);
    json_decref(reply);
}

static bool search(struct cli *cli, const json_t *filter, uint32_t k, bool is_bf16) {
    struct table_info info;
    float *queries = NULL;
    uint64_t count = 0;
    bool ok = table_look_up(cli, cli->argv[0], &info) &&
              read_queries(cli, cli->argv[1], is_bf16, &info, &queries, &count);
    size_t bytes = count * k * (sizeof(int64_t) + sizeof(float));
    int64_t *results = ok ? malloc(bytes + 1) : NULL;
    char *text = json_dumps(filter, JSON_COMPACT);
    if (ok && results != NULL && text != NULL) {
        mmd_request request = {.size = sizeof request,
                               .matrix = info.name,
                               .m = count,
                               .k = info.dim,
                               .dtype = MMD_F32,
                               .a = queries,
                               .c = results,
                               .c_bytes = bytes,
                               .top_k = k};
        if ((ok = cli_check(cli, gemm_run(cli->client, &request, text, NULL, cli_wait_us(cli)))))
            print_results(cli, results, count, k);
    } else if (ok) {
        ok = table_no_memory(cli);
    }
    free(text);
    free(results);
    free(queries);
    return ok;
}

bool command_search(struct cli *cli) {
    int64_t k = 10;
    const char *where = NULL, *only = NULL, *exclude = NULL;
    struct text_list pairs = {0};
    double threshold = NAN;
    bool is_bf16 = false;
    const struct arg args[] = {
        {"k", "COUNT", "the rows for each query; by default 10", 'k', .integer = &k, .min = 1, .max = 65536},
        {"where", "FILTER", "only rows that pass this expression", .text = &where},
        {"param", "NAME=VALUE", "the value of @NAME, as JSON or else as a string; may be repeated",
         .texts = &pairs},
        {"only", "ID,...", "only these rows", .text = &only},
        {"exclude", "ID,...", "not these rows", .text = &exclude},
        {"threshold", "SCORE", "drop what scores worse", .real = &threshold, .min = -INFINITY,
         .max = INFINITY},
        {"bf16", NULL, "the file's V2 or uint16 values are bfloat16", .on = &is_bf16},
    };
    json_t *params = args_parse(cli, args, COUNT_OF(args)) ? read_pairs(cli, "--param", &pairs, true) : NULL;
    if (params == NULL)
        return false;
    json_t *filter = json_pack("{ss*soso*}", "where", where, "params", params, "threshold",
                               isnan(threshold) ? NULL : table_float_to_json(threshold));
    bool ok = ((filter != NULL && (where == NULL || json_object_get(filter, "where") != NULL)) ||
               cli_fail(cli, FAILURE_USAGE, "--where must be UTF-8")) &&
              add_ids(cli, filter, "only", only) && add_ids(cli, filter, "exclude", exclude) &&
              search(cli, filter, (uint32_t)k, is_bf16);
    json_decref(filter);
    return ok;
}
