#include "daemon/table/search.h"

#include <float.h>
#include <stdlib.h>

#include "daemon/table/table.h"
#include "daemon/table/where.h"

/* -1 is passed over like any absent id, so that one search's ids can be given to the next. */
static bool add_ids(struct filter *filter, const json_t *arguments, const char *name, bool negated,
                    struct error *error) {
    const json_t *list = json_object_get(arguments, name);
    if (list == NULL)
        return true;
    if (!json_is_array(list))
        return arguments_refuse(name, "a list of ids", list, error);
    filter_join(filter, 0, true);
    uint32_t first_value = filter->program.value_count;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        if (!json_is_integer(id) || json_integer_value(id) < -1) {
            arguments_refuse("an id", "an integer of 0 or more", id, error);
            return error_prefix(error, "%s[%zu]: ", name, i);
        }
        if (!filter_add_value(filter, json_integer_value(id), error))
            return false;
    }
    return filter_add_set(filter, FILTER_ID, first_value, negated, error);
}

/* Rounds to nearest, so that a score which was printed and read back still passes. */
static bool set_threshold(struct request *request, const json_t *json, struct error *error) {
    double threshold = 0;
    if (json != NULL && !table_float_from_json(json, &threshold))
        return arguments_refuse("threshold", "a number", json, error);
    request->has_threshold = json != NULL;
    request->threshold =
        fabs(threshold) <= FLT_MAX ? (float)threshold : copysignf(INFINITY, threshold > 0 ? 1 : -1);
    return true;
}

bool search_set_filter(struct request *request, const json_t *arguments, struct error *error) {
    struct device_copy *copy = &table_of(request->matrix)->copy;
    const json_t *params = json_object_get(arguments, "params");
    const char *where = NULL;
    request->filter = NULL;
    struct filter filter = {.dictionary = &copy->dictionary};
    bool ok = set_threshold(request, json_object_get(arguments, "threshold"), error) &&
              arguments_text(arguments, "where", &where, error) &&
              (params == NULL || json_is_object(params) ||
               arguments_refuse("params", "an object", params, error)) &&
              (where == NULL || where_parse(where, params, &copy->definition, &filter, error)) &&
              add_ids(&filter, arguments, "only", false, error) &&
              add_ids(&filter, arguments, "exclude", true, error);
    struct filter *kept = ok && filter.program.test_count > 0 ? malloc(sizeof *kept) : NULL;
    if (kept == NULL) {
        filter_free(&filter);
        return ok && (filter.program.test_count == 0 || table_out_of_memory(error));
    }
    *kept = filter;
    request->filter = &kept->program;
    return true;
}

size_t search_filter_bytes(const struct request *request) {
    if (request->filter == NULL)
        return 0;
    const struct filter *filter = CONTAINER_OF(request->filter, struct filter, program);
    return filter->test_capacity * sizeof *filter->tests +
           ((size_t)filter->value_capacity + filter->string_capacity) * sizeof(int64_t) +
           filter->string_bytes;
}

void search_free_filter(struct request *request) {
    if (request->matrix == NULL || request->matrix->table == NULL || request->filter == NULL)
        return;
    struct filter *filter = CONTAINER_OF(request->filter, struct filter, program);
    filter_free(filter);
    free(filter);
    request->filter = NULL;
}
