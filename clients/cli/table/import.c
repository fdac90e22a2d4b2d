/* matmulctl import, from JSON lines, .npy or safetensors; and upsert, which takes one such line. */
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clients/cli/table/importer.h"
#include "proto/npy.h"
#include "proto/safetensors.h"

enum { LINE_BYTES_MAX = 64 << 20 };

struct settings {
    const char *ids_path, *tensor;
    int64_t first_id; /* -1 if not given */
    bool is_bf16, replace;
};

static bool holds_nul(const json_t *json) {
    return json_is_string(json) && strlen(json_string_value(json)) < json_string_length(json);
}

static bool check_attributes(json_t *attributes, struct error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(attributes, name, value) {
        if (holds_nul(value))
            return error_set(error, STATUS_BAD_REQUEST, "%s holds a NUL, which only a payload may", name);
    }
    return attributes == NULL || json_is_object(attributes) || json_is_null(attributes) ||
           error_set(error, STATUS_BAD_REQUEST, "\"attributes\" must be an object");
}

static char *skip_spaces(char *at) {
    while (*at == ' ')
        at++;
    return at;
}

/* strtod takes more than JSON does, such as hexadecimal, or the "000" of "1,000". */
static bool starts_json_number(const char *at) {
    at += *at == '-';
    size_t digits = strspn(at, "0123456789");
    return (digits == 1 || (digits > 1 && *at != '0')) && tolower((unsigned char)at[digits]) != 'x' &&
           (at[digits] != '.' || isdigit((unsigned char)at[digits + 1]));
}

/* Reads a list of `dim` finite numbers under the key "vector", and cuts them out of the text, since jansson
 * would take several times as long over them. Anything unusual is left for jansson, with its messages. */
static bool cut_vector(char *text, size_t *bytes, double *values, size_t dim) {
    static const char key[] = "\"vector\":";
    char *at = strstr(text, key);
    if (at == NULL || *(at = skip_spaces(at + strlen(key))) != '[')
        return false;
    char *first = at + 1;
    for (size_t i = 0; i < dim; i++) {
        char *number = skip_spaces(at + 1);
        values[i] = strtod(number, &at);
        if (!starts_json_number(number) || !isfinite(values[i]) || *at != (i + 1 < dim ? ',' : ']'))
            return false;
    }
    *bytes -= (size_t)(at - first);
    memmove(first, at, *bytes - (size_t)(first - text));
    return true;
}

static bool add_line(struct importer *importer, char *text, size_t bytes, uint64_t number) {
    const struct table_info *table = &importer->table;
    json_error_t syntax;
    struct error error = {0};
    double *wide = importer->wide_row;
    float *vector = importer->row;
    bool is_cut = cut_vector(text, &bytes, wide, table->dim);
    json_t *line = json_loadb(text, bytes, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &syntax);
    json_t *list = NULL, *attributes = NULL, *payload = NULL;
    json_int_t id = 0;
    bool ok = line != NULL || error_set(&error, STATUS_BAD_REQUEST, "%s", syntax.text);
    if (ok && json_unpack_ex(line, &syntax, JSON_STRICT, "{sI s?o s?o s?o}", "id", &id, "vector", &list,
                             "attributes", &attributes, "payload", &payload) != 0)
        ok = error_set(&error, STATUS_BAD_REQUEST,
                       "a row is {\"id\":INTEGER,\"vector\":[...],\"attributes\":{...},\"payload\":TEXT}: %s",
                       syntax.text);
    if (json_is_null(list)) /* as a data frame writes what a row lacks */
        list = NULL;
    ok = ok && check_attributes(attributes, &error) &&
         (list == NULL ||
          (is_cut ? table_narrow_vector(wide, vector, table->dim, table->is_cosine, &error)
                  : table_vector_from_json(list, vector, table->dim, table->is_cosine, &error)));
    if (ok && holds_nul(payload)) {
        payload = table_payload_to_json(json_string_value(payload), json_string_length(payload));
        ok = json_object_set_new(line, "payload", payload) == 0 ||
             error_set(&error, STATUS_OVERLOADED, "out of memory");
    }
    if (ok)
        ok = importer_add(importer, id, list != NULL ? vector : NULL, attributes, payload);
    else
        cli_fail(importer->cli, FAILURE_FILE, "%s: line %" PRIu64 ": %s; nothing was imported",
                 importer->source, number, error.message);
    json_decref(line);
    return ok;
}

/* The length of the next line with its ending, of which `line` keeps LINE_BYTES_MAX bytes; 0 at the end. */
static size_t read_line(FILE *file, char *line) {
    size_t bytes = 0;
    for (int byte = 0; byte != '\n' && bytes <= LINE_BYTES_MAX && (byte = getc_unlocked(file)) != EOF;)
        line[bytes++] = (char)byte;
    line[bytes] = '\0';
    return bytes;
}

static bool add_lines(struct importer *importer, FILE *file) {
    struct cli *cli = importer->cli;
    char *line = malloc(LINE_BYTES_MAX + 2);
    bool ok = line != NULL || table_no_memory(cli);
    size_t bytes;
    for (uint64_t number = 1; ok && (bytes = read_line(file, line)) > 0; number++) {
        size_t start = table_mark_bytes(line);
        start += strspn(line + start, " \t\r\n");
        if (number == 1 && start < bytes && (line[start] != '{' || line[start + 1] == '\0'))
            ok = cli_fail(cli, FAILURE_FILE,
                          "%s is neither JSON lines in UTF-8, with an object on each, nor an ordinary file "
                          "of .npy or safetensors",
                          importer->source);
        else if (bytes > LINE_BYTES_MAX)
            ok = cli_fail(cli, FAILURE_FILE, "%s: line %" PRIu64 " is over %d MiB", importer->source, number,
                          LINE_BYTES_MAX >> 20);
        else if (start < bytes)
            ok = add_line(importer, line + start, bytes - start, number);
    }
    if (ok && ferror(file))
        ok = cli_fail(cli, FAILURE_FILE, "cannot read %s: %s", importer->source, strerror(errno));
    free(line);
    return ok;
}

static bool end_import(struct importer *importer, bool ok, bool replace) {
    if (ok && replace && importer->sent + importer->rows == 0) /* as when the file's writer has failed */
        ok = cli_fail(importer->cli, FAILURE_FILE, "%s has no rows, so --replace would empty the table",
                      importer->source);
    return importer_end(importer, ok, replace);
}

static bool import_lines(struct cli *cli, const struct table_info *table, FILE *file, const char *source,
                         bool replace) {
    struct importer importer;
    bool ok = importer_begin(&importer, cli, table, source, 0) && add_lines(&importer, file);
    return end_import(&importer, ok, replace);
}

bool command_upsert(struct cli *cli) {
    struct table_info table;
    if (!args_parse(cli, NULL, 0) || !table_look_up(cli, cli->argv[0], &table))
        return false;
    struct importer importer;
    bool ok = importer_begin(&importer, cli, &table, "the row", 0) &&
              add_line(&importer, cli->argv[1], strlen(cli->argv[1]), 1);
    return importer_end(&importer, ok, false);
}

/* ELEMENT_COUNT if safetensors' `type` is no integer. */
static enum element find_integer(const char *type) {
    static const char *const types[] = {"I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"};
    enum element element = ELEMENT_I8;
    while (element < ELEMENT_COUNT && strcmp(type, types[element - ELEMENT_I8]) != 0)
        element++;
    return element;
}

/* Numbering the rows from 0 would be wrong if the file has their ids under another name. */
static bool check_no_other_ids(struct cli *cli, const struct safetensors *file, const struct array *array) {
    const char *name;
    json_t *entry;
    json_object_foreach(file->tensors, name, entry) {
        const char *type = "";
        json_int_t count = 0;
        if (json_unpack(entry, "{ss s[I!]}", "dtype", &type, "shape", &count) == 0 &&
            find_integer(type) != ELEMENT_COUNT && (uint64_t)count == array->tensor.shape[0])
            return cli_fail(
                cli, FAILURE_FILE,
                "%s: the tensor \"%s\" may hold ids; name it \"ids\", or give --ids FILE or --first-id ID",
                array->path, name);
    }
    return true;
}

/* The tensor "ids" that export writes. Leaves `ids` alone if there is none. */
static bool find_ids_tensor(struct cli *cli, const struct safetensors *file, const struct array *array,
                            struct array *ids) {
    json_t *entry = json_object_get(file->tensors, "ids");
    const char *type = "";
    json_int_t count = 0, start = 0, end = 0;
    if (entry == NULL)
        return check_no_other_ids(cli, file, array);
    if (json_unpack(entry, "{ss s[I!] s[II!]}", "dtype", &type, "shape", &count, "data_offsets", &start,
                    &end) != 0 ||
        find_integer(type) == ELEMENT_COUNT || start < 0 || end < start || (uint64_t)end > file->data_bytes ||
        (end - start) / (json_int_t)element_bytes(find_integer(type)) != count)
        return cli_fail(cli, FAILURE_FILE, "%s: the tensor \"ids\" must be a list of integers", array->path);
    *ids = (struct array){.path = array->path, .file = array->file};
    ids->tensor = (struct stored_tensor){.element = find_integer(type),
                                         .rank = 1,
                                         .shape = {(uint64_t)count},
                                         .data_offset = file->data_offset + (uint64_t)start};
    return true;
}

static bool describe_safetensors(struct cli *cli, struct array *array, const struct settings *settings,
                                 struct array *ids) {
    struct safetensors file;
    struct error error;
    if (!safetensors_parse(array->file, array->file_bytes, array->file_bytes, &file, &error))
        return cli_fail(cli, FAILURE_FILE, "%s: %s", array->path, error.message);
    bool ok =
        (safetensors_find(&file, settings->tensor, 2, &array->tensor, &error) ||
         cli_fail(cli, FAILURE_FILE, "%s: %s (import takes a tensor's name as --tensor NAME)", array->path,
                  error.message)) &&
        (settings->ids_path != NULL || settings->first_id >= 0 || find_ids_tensor(cli, &file, array, ids));
    safetensors_free(&file);
    return ok;
}

static bool open_ids(struct cli *cli, struct array *ids, const char *path) {
    return array_map(cli, ids, path) &&
           (array_describe(cli, ids, false, &ids->tensor) ||
            cli_fail(cli, FAILURE_FILE, "%s is not a whole .npy file of integer ids", ids->path));
}

static bool check_ids(struct cli *cli, const struct array *ids, uint64_t rows) {
    char shape[TENSOR_SHAPE_TEXT_BYTES];
    if (ids->tensor.element >= ELEMENT_I8 && ids->tensor.rank == 1 && ids->tensor.shape[0] == rows)
        return true;
    return cli_fail(cli, FAILURE_FILE, "%s: wanted %" PRIu64 " integer ids, got %s of shape %s", ids->path,
                    rows, element_name(ids->tensor.element), stored_tensor_shape_text(&ids->tensor, shape));
}

/* One that is too large comes out negative, which the daemon refuses. */
static int64_t read_id(const struct array *ids, uint64_t row) {
    size_t bytes = element_bytes(ids->tensor.element);
    const char *at = ids->file + ids->tensor.data_offset + row * bytes;
    uint64_t id = 0;
    if (bytes < sizeof id)
        return (int64_t)stored_tensor_value(&ids->tensor, at);
    memcpy(&id, at, sizeof id);
    return (int64_t)(ids->tensor.big_endian ? __builtin_bswap64(id) : id);
}

static bool import_rows(struct cli *cli, const struct table_info *table, const struct array *array,
                        const struct array *ids, const struct settings *settings) {
    uint64_t rows = 0, first_id = settings->first_id >= 0 ? (uint64_t)settings->first_id : 0;
    if (!table_check_array(cli, array, table, &rows) || (ids->file != NULL && !check_ids(cli, ids, rows)))
        return false;
    if (ids->file == NULL && settings->first_id < 0 && table->rows > 0 && !settings->replace)
        return cli_fail(cli, FAILURE_USAGE,
                        "the table has rows, and %s has no ids; give --ids FILE, --first-id ID or --replace",
                        array->path);
    struct importer importer;
    bool ok = importer_begin(&importer, cli, table, array->path, rows);
    for (uint64_t row = 0; ok && row < rows; row++)
        ok = table_read_vector(cli, array, table, row, importer.row) &&
             importer_add(&importer, ids->file != NULL ? read_id(ids, row) : (int64_t)(first_id + row),
                          importer.row, NULL, NULL);
    return end_import(&importer, ok, settings->replace);
}

static bool import_array(struct cli *cli, const struct table_info *table, const char *path,
                         struct settings settings) {
    struct array array = {0}, ids = {0}, own_ids = {0};
    char beside[PATH_MAX];
    bool ok = array_map(cli, &array, path);
    if (ok && npy_has_magic(array.file, array.file_bytes)) {
        ok = array_describe(cli, &array, settings.is_bf16, &array.tensor);
        if (settings.ids_path == NULL && settings.first_id < 0 &&
            access(table_ids_path(path, beside), F_OK) == 0)
            settings.ids_path = beside;
    } else if (ok) {
        ok = describe_safetensors(cli, &array, &settings, &own_ids);
    }
    ok = ok && (settings.ids_path == NULL || open_ids(cli, &ids, settings.ids_path)) &&
         import_rows(cli, table, &array, settings.ids_path != NULL ? &ids : &own_ids, &settings);
    array_close(&ids);
    array_close(&array);
    return ok;
}

/* A pipe cannot be looked at without reading it, and is taken for JSON lines. */
static bool holds_array(FILE *file) {
    char start[16];
    ssize_t bytes = pread(fileno(file), start, sizeof start, 0);
    return bytes == sizeof start &&
           (npy_has_magic(start, sizeof start) ||
            (start[7] == '\0' && start[6] == '\0' && safetensors_has_magic(start, sizeof start)));
}

bool command_import(struct cli *cli) {
    struct settings settings = {.first_id = -1};
    const struct arg args[] = {
        {"ids", "FILE", "an .npy file with an id for each vector", .text = &settings.ids_path},
        {"first-id", "ID", "number the vectors from here", .integer = &settings.first_id, .max = 0x1p63},
        {"tensor", "NAME", "the vectors in a safetensors file; by default its only 2-D tensor",
         .text = &settings.tensor},
        {"bf16", NULL, "the file's V2 or uint16 values are bfloat16", .on = &settings.is_bf16},
        {"replace", NULL, "remove every other row, in the same write", .on = &settings.replace},
    };
    struct table_info table;
    if (!args_parse(cli, args, COUNT_OF(args)))
        return false;
    if (settings.ids_path != NULL && settings.first_id >= 0)
        return cli_fail(cli, FAILURE_USAGE, "give --ids or --first-id, not both");
    const char *path = cli->argv[1];
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (file == NULL)
        return cli_fail(cli, FAILURE_FILE, "cannot open %s: %s", path, strerror(errno));
    bool ok = table_look_up(cli, cli->argv[0], &table);
    if (ok && holds_array(file))
        ok = import_array(cli, &table, path, settings);
    else if (ok && (settings.ids_path != NULL || settings.first_id >= 0 || settings.tensor != NULL))
        ok = cli_fail(cli, FAILURE_USAGE,
                      "--ids, --first-id and --tensor are for .npy and safetensors files, and %s is neither",
                      path);
    else if (ok)
        ok = import_lines(cli, &table, file, file == stdin ? "standard input" : path, settings.replace);
    (void)fclose(file);
    return ok;
}
