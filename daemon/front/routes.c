#include "daemon/front/routes.h"

#include <string.h>

#include "daemon/front/http/monitor.h"
#include "daemon/front/kserve/models.h"

#define MODELS_FOLDER "/v2/models/"
#define VERSIONS "/versions/"

/* The first is for probes and scrapers, which have no token and send any Host. */
enum access { OPEN, GUARDED, PRODUCTS };

struct route {
    const char *path;
    const char *method;
    const struct operation *operation;
    enum access access;
};

static const struct route server_routes[] = {
    {"/health", "GET", &monitor_health, OPEN},
    {"/metrics", "GET", &monitor_metrics, OPEN},
    {"/v2/health/live", "GET", &monitor_live, OPEN},
    {"/v2/health/ready", "GET", &monitor_ready, OPEN},
    {"/v2", "GET", &models_server, GUARDED},
    {"/v2/models/stats", "GET", &models_all_statistics, GUARDED},
    {"/v2/repository/index", "POST", &models_index, GUARDED},
    {0},
};

/* Under /v2/models/NAME, and under /v2/models/NAME/versions/1. */
static const struct route model_routes[] = {
    {"/infer", "POST", &kserve_infer, PRODUCTS},    {"", "GET", &models_metadata, GUARDED},
    {"/ready", "GET", &models_ready, OPEN},         {"/config", "GET", &models_config, GUARDED},
    {"/stats", "GET", &models_statistics, GUARDED}, {0},
};

static const struct route *find_route(const struct route *route, const char *path) {
    while (route->path != NULL && strcmp(route->path, path) != 0)
        route++;
    return route->path != NULL ? route : NULL;
}

/* A name that is too long is cut to a length that still names no matrix. */
static const struct route *find_model_route(const char *path, struct frame *frame) {
    if (strncmp(path, MODELS_FOLDER, strlen(MODELS_FOLDER)) != 0)
        return NULL;
    const char *name = path + strlen(MODELS_FOLDER);
    const char *rest = name + strcspn(name, "/");
    (void)snprintf(frame->matrix, MATRIX_NAME_MAX + 2, "%.*s", (int)(rest - name), name);
    frame->given |= 1U << FIELD_MATRIX;
    if (strncmp(rest, VERSIONS MODEL_VERSION, strlen(VERSIONS MODEL_VERSION)) == 0)
        rest += strlen(VERSIONS MODEL_VERSION);
    return frame->matrix[0] != '\0' ? find_route(model_routes, rest) : NULL;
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
    const struct route *model_route = find_model_route(path, &exchange->frame);
    const struct route *route = find_route(server_routes, path);
    route = route != NULL ? route : model_route;
    exchange->counted = true; /* a probe's or a browser's mistake is no error of the service's */
    if (route == NULL) {
        request->code = MHD_HTTP_NOT_FOUND;
        error_set(error, STATUS_BAD_REQUEST,
                  "there is nothing at %.200s; there are /health, /metrics, /v2, /v2/health/{live,ready}, "
                  "/v2/repository/index and /v2/models/NAME[/versions/1][/{ready,config,stats,infer}]",
                  path);
    } else if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) != 0) {
        request->code = MHD_HTTP_METHOD_NOT_ALLOWED;
        http_set_header(request, MHD_HTTP_HEADER_ALLOW, route->method);
        error_set(error, STATUS_BAD_REQUEST, "%.200s takes %s, got %.20s", path, route->method, method);
    } else if (route->access != OPEN && !check_caller(request, host, error)) {
        exchange->counted = false;
    } else if (exchange_decode(exchange, route->operation, NULL) && route->access == PRODUCTS) {
        exchange->counted = false;
        (void)!endpoint_check_products(&request->shared->endpoint, request->session.service->options, error);
    }
}
