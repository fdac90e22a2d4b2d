#include "daemon/front/routes.h"

#include <string.h>

#include "daemon/front/http/monitor.h"
#include "daemon/front/kserve/models.h"
#include "daemon/front/ops/table.h"

#define MODELS_FOLDER "/v2/models/"
#define TABLES_FOLDER "/v2/tables/"
#define VERSIONS "/versions/"

/* The first is for probes and scrapers, which have no token and send any Host. */
enum access { OPEN, GUARDED, PRODUCTS, TABLE_WRITES };

struct route {
    const char *path;
    const char *method;
    const struct operation *operation;
    enum access access;
    enum frame_op op;
};

static const struct route server_routes[] = {
    {"/health", "GET", &monitor_health, OPEN, OP_NONE},
    {"/metrics", "GET", &monitor_metrics, OPEN, OP_NONE},
    {"/v2/health/live", "GET", &monitor_live, OPEN, OP_NONE},
    {"/v2/health/ready", "GET", &monitor_ready, OPEN, OP_NONE},
    {"/v2", "GET", &models_server, GUARDED, OP_NONE},
    {"/v2/models/stats", "GET", &models_all_statistics, GUARDED, OP_NONE},
    {"/v2/repository/index", "POST", &models_index, GUARDED, OP_NONE},
    {"/v2/tables", "GET", &http_table_list, GUARDED, OP_TABLES},
    {0},
};

/* Under /v2/models/NAME, and under /v2/models/NAME/versions/1. */
static const struct route model_routes[] = {
    {"/infer", "POST", &kserve_infer, PRODUCTS, OP_NONE},
    {"", "GET", &models_metadata, GUARDED, OP_NONE},
    {"/ready", "GET", &models_ready, OPEN, OP_NONE},
    {"/config", "GET", &models_config, GUARDED, OP_NONE},
    {"/stats", "GET", &models_statistics, GUARDED, OP_NONE},
    {0},
};

/* Under /v2/tables/NAME. */
static const struct route table_routes[] = {
    {"", "GET", &http_table_list, GUARDED, OP_TABLES},
    {"/search", "POST", &http_search, PRODUCTS, OP_SEARCH},
    {"/get", "POST", &http_table, PRODUCTS, OP_GET},
    {"/ids", "POST", &http_table, PRODUCTS, OP_IDS},
    {"/create", "POST", &http_table, TABLE_WRITES, OP_CREATE_TABLE},
    {"/drop", "POST", &http_table, TABLE_WRITES, OP_DROP_TABLE},
    {"/upsert", "POST", &http_table, TABLE_WRITES, OP_UPSERT},
    {"/delete", "POST", &http_table, TABLE_WRITES, OP_DELETE},
    {"/import", "POST", &http_table, TABLE_WRITES, OP_IMPORT},
    {0},
};

static const struct route *find_route(const struct route *route, const char *path) {
    while (route->path != NULL && strcmp(route->path, path) != 0)
        route++;
    return route->path != NULL ? route : NULL;
}

/* Gives the rest of a path after `folder` and a name, or NULL. A name that is too long is cut to a length
 * that still names nothing. */
static const char *take_name(const char *path, const char *folder, enum frame_field field,
                             struct frame *frame) {
    if (strncmp(path, folder, strlen(folder)) != 0)
        return NULL;
    const char *name = path + strlen(folder);
    const char *rest = name + strcspn(name, "/");
    (void)snprintf(frame->matrix, MATRIX_NAME_MAX + 2, "%.*s", (int)(rest - name), name);
    frame->given |= 1U << field;
    return rest != name ? rest : NULL;
}

static const struct route *find_named_route(const char *path, struct frame *frame) {
    const char *rest = take_name(path, TABLES_FOLDER, FIELD_TABLE, frame);
    if (rest != NULL)
        return find_route(table_routes, rest);
    if ((rest = take_name(path, MODELS_FOLDER, FIELD_MATRIX, frame)) == NULL)
        return NULL;
    if (strncmp(rest, VERSIONS MODEL_VERSION, strlen(VERSIONS MODEL_VERSION)) == 0)
        rest += strlen(VERSIONS MODEL_VERSION);
    return find_route(model_routes, rest);
}

/* The token that table writes need is checked with the caller. */
static bool check_access(struct http_request *request, enum access access, struct error *error) {
    const struct options *options = request->session.service->options;
    if (access == PRODUCTS)
        return endpoint_check_products(&request->shared->endpoint, options, error);
    return options->http.table_writes ||
           error_set(error, STATUS_FORBIDDEN,
                     "tables cannot be changed over HTTP; set the option http.table_writes");
}

static bool check_caller(struct http_request *request, const char *host, struct error *error) {
    const struct endpoint *endpoint = &request->shared->endpoint;
    if (endpoint_check_origin(endpoint, host, http_header(request, MHD_HTTP_HEADER_ORIGIN), error)) {
        if (endpoint_check_token(endpoint, http_header(request, MHD_HTTP_HEADER_AUTHORIZATION), error))
            return true;
        request->code = MHD_HTTP_UNAUTHORIZED;
        http_set_header(request, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    }
    log_line(LEVEL_WARNING, "refused an HTTP request: %s", error->message);
    return false;
}

void routes_dispatch(struct http_request *request, const char *method, const char *host, const char *path) {
    struct exchange *exchange = &request->exchange;
    struct error *error = &exchange->error;
    const struct route *named_route = find_named_route(path, &exchange->frame);
    const struct route *route = find_route(server_routes, path);
    route = route != NULL ? route : named_route;
    exchange->frame.op = route != NULL ? route->op : OP_NONE;
    exchange->counted = true; /* a probe's or a browser's mistake is no error of the service's */
    if (route == NULL) {
        request->code = MHD_HTTP_NOT_FOUND;
        error_set(error, STATUS_BAD_REQUEST,
                  "there is nothing at %.200s; there are /health, /metrics, /v2, /v2/health/{live,ready}, "
                  "/v2/repository/index, /v2/models/NAME[/versions/1][/{ready,config,stats,infer}] and "
                  "/v2/tables[/NAME[/{search,get,ids,create,drop,upsert,delete,import}]]",
                  path);
    } else if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) != 0) {
        request->code = MHD_HTTP_METHOD_NOT_ALLOWED;
        http_set_header(request, MHD_HTTP_HEADER_ALLOW, route->method);
        error_set(error, STATUS_BAD_REQUEST, "%.200s takes %s, got %.20s", path, route->method, method);
    } else if (route->access != OPEN && !check_caller(request, host, error)) {
        exchange->counted = false;
    } else if (exchange_decode(exchange, route->operation, NULL) && route->access >= PRODUCTS) {
        exchange->counted = false;
        (void)check_access(request, route->access, error);
    }
}
