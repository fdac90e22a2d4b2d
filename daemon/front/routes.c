#include "daemon/front/routes.h"

#include <string.h>

#include "daemon/front/http/monitor.h"
#include "daemon/front/kserve/infer.h"
#include "daemon/front/kserve/models.h"

#define VERSIONS "/versions/"

struct route {
    const char *path;
    const char *method;
    route_fn *serve;
    bool open; /* to everyone, since probes and scrapers have no token and send any Host */
};

static const struct route server_routes[] = {
    {"/health", "GET", monitor_health, true},
    {"/metrics", "GET", monitor_metrics, true},
    {"/v2/health/live", "GET", monitor_live, true},
    {"/v2/health/ready", "GET", monitor_ready, true},
    {"/v2", "GET", models_server, false},
    {"/v2/models/stats", "GET", models_statistics, false},
    {"/v2/repository/index", "POST", models_index, false},
    {0},
};

/* Under /v2/models/NAME, and under /v2/models/NAME/versions/1. */
static const struct route model_routes[] = {
    {"/infer", "POST", infer_begin, false},      {"", "GET", models_metadata, false},
    {"/ready", "GET", models_ready, true},       {"/config", "GET", models_config, false},
    {"/stats", "GET", models_statistics, false}, {0},
};

static const struct route *find_route(const struct route *route, const char *path) {
    while (route->path != NULL && strcmp(route->path, path) != 0)
        route++;
    return route->path != NULL ? route : NULL;
}

/* A name that is too long is cut to one byte over the limit, so that it names no matrix. */
static const struct route *find_model_route(const char *path, char model[MATRIX_NAME_MAX + 2]) {
    if (strncmp(path, MODELS_FOLDER, strlen(MODELS_FOLDER)) != 0)
        return NULL;
    const char *name = path + strlen(MODELS_FOLDER);
    const char *rest = name + strcspn(name, "/");
    (void)snprintf(model, MATRIX_NAME_MAX + 2, "%.*s", (int)(rest - name), name);
    if (strncmp(rest, VERSIONS MODEL_VERSION, strlen(VERSIONS MODEL_VERSION)) == 0)
        rest += strlen(VERSIONS MODEL_VERSION);
    return model[0] != '\0' ? find_route(model_routes, rest) : NULL;
}

static void refuse(struct visit *visit, unsigned code, const struct error *error) {
    request_count_refusal(NULL, service_catalog(visit->site->service), error->status);
    visit_reply_error(visit, code, error);
}

static bool admit(struct visit *visit) {
    const struct endpoint *endpoint = &visit->site->endpoint;
    struct error error;
    if (!endpoint_check_origin(endpoint, visit_header(visit, MHD_HTTP_HEADER_HOST),
                               visit_header(visit, MHD_HTTP_HEADER_ORIGIN), &error)) {
        refuse(visit, MHD_HTTP_FORBIDDEN, &error);
    } else if (!endpoint_check_token(endpoint, visit_header(visit, MHD_HTTP_HEADER_AUTHORIZATION), &error)) {
        refuse(visit, MHD_HTTP_UNAUTHORIZED, &error);
        visit_add_header(visit, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    } else {
        return true;
    }
    log_line(LEVEL_WARNING, "refused an HTTP request: %s", error.message);
    return false;
}

void routes_dispatch(struct visit *visit, const char *method, const char *path) {
    char model[MATRIX_NAME_MAX + 2] = "";
    const struct route *route = find_route(server_routes, path);
    if (route == NULL)
        route = find_model_route(path, model);
    struct error error;
    if (route == NULL) {
        (void)error_set(
            &error, STATUS_BAD_REQUEST,
            "there is nothing at %.200s; there are /health, /metrics, /v2, /v2/health/{live,ready}, "
            "/v2/repository/index and /v2/models/NAME[/versions/1][/{ready,config,stats,infer}]",
            path);
        visit_reply_error(visit, MHD_HTTP_NOT_FOUND, &error);
    } else if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) != 0) {
        (void)error_set(&error, STATUS_BAD_REQUEST, "%.200s takes %s, got %.20s", path, route->method,
                        method);
        visit_reply_error(visit, MHD_HTTP_METHOD_NOT_ALLOWED, &error);
        visit_add_header(visit, MHD_HTTP_HEADER_ALLOW, route->method);
    } else if (route->open || admit(visit)) {
        route->serve(visit, model[0] != '\0' ? model : NULL);
    }
}
