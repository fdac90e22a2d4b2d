/* The public calls that question or administer the daemon. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "clients/c/client.h"

static mmd_status keep_reply(struct exchange *exchange, struct scan reply) {
    struct control *control = &control_client(exchange)->control;
    free(control->reply);
    control->reply = strndup(reply.at, (size_t)(reply.end - reply.at));
    return control->reply != NULL ? MMD_OK : FAIL(MMD_NO_RESOURCES, "out of memory for a reply");
}

/* The daemon carries out a change whether or not its caller still waits. */
static mmd_status call_for_change(mmd_client *client, const char *op, uint64_t deadline_ns) {
    mmd_status status = control_call(client, keep_reply, deadline_ns);
    if (status != MMD_PENDING && status != MMD_INTERRUPTED && status != MMD_DISCONNECTED)
        return status;
    if (strcmp(op, "reload") != 0) /* a late one still loads the newest config */
        control_withdraw(client, strcmp(op, "put") == 0);
    char cause[ERROR_MESSAGE_BYTES / 2];
    (void)snprintf(cause, sizeof cause, "%s", mmd_last_error());
    return FAIL(status,
                "%s; the outcome of the %s is unknown, as it may still take effect: look at the matrix's "
                "version and label in info, or do it again",
                cause, op);
}

static mmd_status ask(mmd_client *client, const char *op, const char **json) {
    mmd_status status = client_enter(client);
    if (status != MMD_OK)
        return status;
    uint64_t deadline_ns = wait_deadline(client->timeout_us);
    status = control_await_turn(client, deadline_ns);
    if (status == MMD_OK) {
        control_begin(client, op);
        status = strcmp(op, "reload") == 0 ? call_for_change(client, op, deadline_ns)
                                           : control_call(client, keep_reply, deadline_ns);
    }
    if (json != NULL)
        *json = status == MMD_OK ? client->control.reply : NULL;
    return status;
}

mmd_status mmd_info(mmd_client *client, const char **json) {
    return ask(client, "info", json);
}

mmd_status mmd_stats(mmd_client *client, const char **json) {
    return ask(client, "stats", json);
}

mmd_status mmd_reload(mmd_client *client, const char **json) {
    return ask(client, "reload", json);
}

mmd_status mmd_health(mmd_client *client, int *ready, const char **json) {
    mmd_status status = ask(client, "health", json);
    if (ready != NULL)
        *ready = status == MMD_OK && scan_is(control_reply_member(client, "status"), "\"ready\"");
    return status;
}

static mmd_status read_matrix(struct scan entry, mmd_matrix *matrix) {
    scan_text(scan_member(entry, "label"), matrix->label, sizeof matrix->label);
    if (message_shape(scan_member(entry, "shape"), &matrix->n, &matrix->k) &&
        message_dtype(scan_member(entry, "dtype"), &matrix->dtype) &&
        message_version(scan_member(entry, "version"), &matrix->version))
        return MMD_OK;
    return FAIL(MMD_PROTOCOL, "cannot read the daemon's description of matrix \"%s\"", matrix->name);
}

mmd_status mmd_describe(mmd_client *client, const char *name, mmd_matrix *matrix) {
    mmd_status status = failure_check_struct(matrix, sizeof *matrix, false, "mmd_matrix");
    if (status != MMD_OK || (status = ask(client, "info", NULL)) != MMD_OK)
        return status;
    char wanted[ERROR_MESSAGE_BYTES / 4], names[ERROR_MESSAGE_BYTES / 2] = "";
    if (name != NULL)
        (void)snprintf(wanted, sizeof wanted, "%s", name);
    else
        scan_text(control_reply_member(client, "default_matrix"), wanted, sizeof wanted);

    struct scan list = control_reply_member(client, "matrices");
    for (struct scan entry = scan_next(&list); scan_found(entry); entry = scan_next(&list)) {
        scan_text(scan_member(entry, "name"), matrix->name, sizeof matrix->name);
        if (strcmp(matrix->name, wanted) == 0)
            return read_matrix(entry, matrix);
        size_t used = strlen(names);
        (void)snprintf(names + used, sizeof names - used, "%s%s", used != 0 ? ", " : "", matrix->name);
    }
    if (name == NULL && names[0] != '\0')
        return FAIL(MMD_UNKNOWN_MATRIX, "the daemon has no default matrix; name one of %s", names);
    return FAIL(MMD_UNKNOWN_MATRIX, "there is no matrix \"%s\"; the daemon serves %s", wanted,
                names[0] != '\0' ? names : "none");
}

/* The names of a put's vectors, as a JSON list. */
enum { VECTOR_NAMES_BYTES = 496, VECTOR_LIST_BYTES = VECTOR_NAMES_BYTES + 3 * MATRIX_VECTORS_MAX + 3 };

static mmd_status list_vectors(const mmd_weights *weights, char list[VECTOR_LIST_BYTES]) {
    if (weights->vector_count > MATRIX_VECTORS_MAX || (weights->vector_count > 0 && weights->vectors == NULL))
        return FAIL(MMD_INVALID, "wanted up to %d vectors, got %zu at %p", MATRIX_VECTORS_MAX,
                    weights->vector_count, (const void *)weights->vectors);
    char *end = stpcpy(list, "[");
    for (size_t i = 0, name_bytes = 0; i < weights->vector_count; i++) {
        const char *name = weights->vectors[i].name;
        if (name == NULL || weights->vectors[i].values == NULL)
            return FAIL(MMD_INVALID, "vector %zu needs a name and values, got NULL", i);
        if (name[strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_")] != '\0')
            return FAIL(MMD_INVALID, "the name of vector %zu may hold only letters, digits and _", i);
        if ((name_bytes += strlen(name)) > VECTOR_NAMES_BYTES)
            return FAIL(MMD_INVALID, "the vectors' names may have %d bytes in all", VECTOR_NAMES_BYTES);
        end += sprintf(end, "%s\"%s\"", i > 0 ? "," : "", name);
    }
    memcpy(end, "]", sizeof "]");
    return MMD_OK;
}

/* The struct may be of a release that had fewer fields. */
static mmd_status check_weights(const mmd_weights *given, mmd_weights *weights, size_t *bytes) {
    bool is_short = given != NULL && given->size == offsetof(mmd_weights, layout);
    size_t known_bytes = is_short ? given->size : sizeof *given;
    mmd_status status = failure_check_struct(given, known_bytes, true, "mmd_weights");
    if (status != MMD_OK)
        return status;
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): the check has refused NULL
    memcpy(weights, given, known_bytes);
    if (weights->layout > MMD_LAYOUT_KN || (weights->flags & ~(uint32_t)MMD_NOT_DURABLE) != 0)
        return FAIL(MMD_INVALID, "mmd_weights has an unknown layout or flag");
    status = message_check_text(weights->matrix, MMD_NAME_BYTES, "matrix");
    if (status == MMD_OK)
        status = message_check_text(weights->label, MMD_LABEL_BYTES, "label");
    if (status == MMD_OK)
        status = message_check_tensor(weights->n, weights->k, weights->dtype, bytes);
    if (status == MMD_OK && weights->b == NULL && *bytes != 0)
        return FAIL(MMD_INVALID, "wanted the weights at b, got NULL");
    return status;
}

/* The weights and then the vectors, in memory that the caller frees; NULL if there is none. */
static char *join_payload(const mmd_weights *weights, size_t *bytes) {
    size_t vector_bytes = weights->n * sizeof(float);
    char *joined = weights->n <= MATRIX_N_MAX ? malloc(*bytes + weights->vector_count * vector_bytes) : NULL;
    if (joined == NULL)
        return NULL;
    memcpy(joined, weights->b, *bytes);
    for (size_t i = 0; i < weights->vector_count; i++, *bytes += vector_bytes)
        memcpy(joined + *bytes, weights->vectors[i].values, vector_bytes);
    return joined;
}

static mmd_status call_for_version(mmd_client *client, const char *op, uint64_t deadline_ns,
                                   uint64_t *version) {
    mmd_status status = call_for_change(client, op, deadline_ns);
    if (status == MMD_OK && version != NULL &&
        !message_version(control_reply_member(client, "version"), version))
        return FAIL(MMD_PROTOCOL, "the reply to %s lacks its version", op);
    return status;
}

mmd_status mmd_put(mmd_client *client, const mmd_weights *weights, uint64_t *version) {
    mmd_weights put = {0};
    size_t bytes = 0;
    char vectors[VECTOR_LIST_BYTES];
    mmd_status status = client_enter(client);
    if (status != MMD_OK || (status = check_weights(weights, &put, &bytes)) != MMD_OK ||
        (status = list_vectors(&put, vectors)) != MMD_OK)
        return status;
    uint64_t deadline_ns = wait_deadline(client->timeout_us);
    status = control_await_turn(client, deadline_ns);
    if (status != MMD_OK)
        return status;
    char *joined = NULL;
    if (put.vector_count > 0 && bytes > 0 && (joined = join_payload(&put, &bytes)) == NULL)
        return FAIL(MMD_NO_RESOURCES, "out of memory for the weights and their vectors");

    bool transposed = put.layout == MMD_LAYOUT_KN;
    struct message *request = control_begin(client, "put");
    message_add_text(request, "matrix", put.matrix);
    message_add_text(request, "label", put.label);
    message_add_shape(request, transposed ? put.k : put.n, transposed ? put.n : put.k);
    message_add_text(request, "dtype", dtype_name((enum dtype)put.dtype));
    if (put.layout != MMD_LAYOUT_DEFAULT)
        message_add_text(request, "layout", transposed ? "kn" : "nk");
    if (joined != NULL)
        message_add_json(request, "vectors", vectors);
    if ((put.flags & MMD_NOT_DURABLE) != 0)
        message_add_json(request, "durable", "false");
    message_add_count(request, "bytes", bytes);
    client->control.exchange.payload = joined != NULL ? joined : put.b;
    client->control.exchange.payload_bytes = bytes;
    status = call_for_version(client, "put", deadline_ns, version);
    free(joined);
    return status;
}

mmd_status mmd_revert(mmd_client *client, const char *matrix, uint64_t *version) {
    mmd_status status = client_enter(client);
    if (status != MMD_OK || (status = message_check_text(matrix, MMD_NAME_BYTES, "matrix")) != MMD_OK)
        return status;
    uint64_t deadline_ns = wait_deadline(client->timeout_us);
    status = control_await_turn(client, deadline_ns);
    if (status != MMD_OK)
        return status;
    message_add_text(control_begin(client, "revert"), "matrix", matrix);
    return call_for_version(client, "revert", deadline_ns, version);
}
