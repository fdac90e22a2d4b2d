#include <stdlib.h>
#include <string.h>

#include "daemon/front/http/request.h"

enum { ONE_WRITE_BYTES = 64 << 10 };

static unsigned code_for(enum status status) {
    switch (status) {
    case STATUS_OK: return MHD_HTTP_OK;
    case STATUS_TOO_LARGE: return 413;
    case STATUS_UNKNOWN_MATRIX: return MHD_HTTP_NOT_FOUND;
    case STATUS_VERSION_MISMATCH: return MHD_HTTP_CONFLICT;
    case STATUS_FORBIDDEN: return MHD_HTTP_FORBIDDEN;
    case STATUS_TIMEOUT: return MHD_HTTP_GATEWAY_TIMEOUT;
    case STATUS_STORAGE_FAILED: return MHD_HTTP_INTERNAL_SERVER_ERROR;
    default: return status_worth_retry(status) ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_BAD_REQUEST;
    }
}

/* libmicrohttpd sends one buffer with the headers in one write, so that a balancer sees all of a short reply
 * or none, and can retry it if the daemon dies. */
static struct MHD_Response *create_short(const struct exchange *exchange, size_t bytes) {
    char *whole = malloc(bytes + 1);
    for (size_t offset = 0; whole != NULL && offset < bytes;) {
        struct iovec span = exchange_reply_span(exchange, offset);
        memcpy(whole + offset, span.iov_base, span.iov_len);
        offset += span.iov_len;
    }
    struct MHD_Response *response =
        whole != NULL ? MHD_create_response_from_buffer(bytes, whole, MHD_RESPMEM_MUST_FREE) : NULL;
    if (response == NULL)
        free(whole);
    return response;
}

/* It is sent from where it lies. */
static struct MHD_Response *create_long(const struct exchange *exchange, size_t bytes) {
    const struct tensor *results = exchange->memory.results;
    struct MHD_IoVec *pieces = calloc(results[0].chunk_count + results[1].chunk_count + 2, sizeof *pieces);
    unsigned count = 0;
    for (size_t offset = 0; pieces != NULL && offset < bytes; offset += pieces[count++].iov_len) {
        struct iovec span = exchange_reply_span(exchange, offset);
        pieces[count] = (struct MHD_IoVec){span.iov_base, span.iov_len};
    }
    struct MHD_Response *response =
        pieces != NULL ? MHD_create_response_from_iovec(pieces, count, NULL, NULL) : NULL;
    free(pieces);
    return response;
}

static bool add_header(struct MHD_Response *response, const char *name, const char *value) {
    return name == NULL || MHD_add_response_header(response, name, value) == MHD_YES;
}

bool http_respond(struct http_request *request, bool then_close) {
    const struct exchange *exchange = &request->exchange;
    if (exchange->reply.incomplete || !http_connection_enter(request->connection, HTTP_SENDING))
        return false;
    size_t bytes = exchange_reply_bytes(exchange);
    struct MHD_Response *response =
        bytes <= ONE_WRITE_BYTES ? create_short(exchange, bytes) : create_long(exchange, bytes);
    if (response == NULL)
        return false;
    then_close |= request->session.service->status > HEALTH_READY;
    bool queued = add_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, request->content_type) &&
                  add_header(response, request->header_name, request->header_value) &&
                  add_header(response, then_close ? MHD_HTTP_HEADER_CONNECTION : NULL, "close") &&
                  MHD_queue_response(request->mhd_connection,
                                     request->code != 0 ? request->code : code_for(exchange->error.status),
                                     response) == MHD_YES;
    MHD_destroy_response(response);
    return queued;
}
