/* The table operations other than search, which are jobs for the tables' own threads. */
#include "daemon/front/ops/table.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/table/tables.h"

static_assert(OP_COUNT - OP_CREATE_TABLE == TABLE_OPS, "the frame's table ops are the jobs', in order");

enum { JSON_VALUE_BYTES = 64, JSON_OBJECT_BYTES = 256 }; /* what jansson takes for one, about */

struct table_task {
    struct table_job job;
    struct exchange *exchange;
    json_t *arguments; /* a copy of the header */
    char *reply;       /* the job's, as text */
};

/* The parser has bounded the depth. */
static uint64_t memory_of(json_t *json) {
    uint64_t bytes = (json_is_object(json) ? JSON_OBJECT_BYTES : JSON_VALUE_BYTES) + json_string_length(json);
    const char *key;
    json_t *value;
    for (size_t i = 0; i < json_array_size(json); i++)
        bytes += memory_of(json_array_get(json, i));
    json_object_foreach(json, key, value) {
        bytes += JSON_VALUE_BYTES + strlen(key) + memory_of(value);
    }
    return bytes;
}

static bool decode(struct exchange *exchange, const json_t *header, struct error *error) {
    struct table_task *task = exchange->task;
    task->arguments = json_deep_copy(header);
    exchange->decoded_bytes = memory_of(task->arguments);
    return task->arguments != NULL || budget_host_exhausted(error);
}

static bool decode_http(struct exchange *exchange, const json_t *body, struct error *error) {
    static const char *const refused[] = {"table", "binary", "bytes", "rows", "payload_sizes"};
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        if (json_object_get(body, refused[i]) != NULL)
            return error_set(error, STATUS_BAD_REQUEST, "\"%s\" is for the socket, not for HTTP", refused[i]);
    }
    return decode(exchange, body, error);
}

static bool prepare(struct exchange *exchange, struct error *error) {
    uint64_t bytes = exchange->frame.bytes, most = exchange->session->service->options->limits.tensor_bytes;
    if (bytes > most)
        return error_set(error, STATUS_TOO_LARGE,
                         "the payload is over limits.tensor_bytes (%" PRIu64 "); send the rows as an import",
                         most);
    if (bytes > 0)
        tensor_describe(&exchange->memory.body, 1, bytes);
    return true;
}

static void on_finished(struct loop_task *posted) {
    struct exchange *exchange = CONTAINER_OF(posted, struct exchange, posted);
    struct table_task *task = exchange->task;
    (void)service_catalog(exchange->session->service); /* lets go of a dropped table */
    if (task->reply != NULL)
        exchange->reply_bytes = strlen(task->reply);
    exchange_complete(exchange, task->job.error.status != STATUS_OK ? &task->job.error : NULL);
}

/* The job's thread, so that the loop neither writes nor frees long JSON. */
static void post_finished(struct table_job *job) {
    struct table_task *task = CONTAINER_OF(job, struct table_task, job);
    if (job->error.status == STATUS_OK && (task->reply = json_dumps(job->reply, JSON_COMPACT)) == NULL)
        (void)budget_host_exhausted(&job->error);
    json_decref(job->reply);
    json_decref(task->arguments);
    job->reply = task->arguments = NULL;
    loop_queue_post(&task->exchange->session->service->loop_queue, &task->exchange->posted);
}

static bool run(struct exchange *exchange, struct error *error) {
    (void)error;
    struct table_task *task = exchange->task;
    const struct frame *frame = &exchange->frame;
    task->exchange = exchange;
    task->job.op = (enum table_op)(frame->op - OP_CREATE_TABLE);
    task->job.name = frame_has(frame, FIELD_TABLE) ? frame->matrix : NULL;
    task->job.request = (struct message_parts){
        task->arguments, frame->bytes > 0 ? tensor_span(&exchange->memory.body, 0).iov_base : NULL,
        frame->bytes};
    task->job.done = post_finished;
    exchange->posted.run = on_finished;
    tables_submit(exchange->session->service->tables, &task->job);
    return true;
}

static void write_reply(struct exchange *exchange) {
    struct table_task *task = exchange->task;
    struct table_job *job = &task->job;
    size_t inner_bytes = strlen(task->reply) - strlen("{}");
    text_add_bytes(&exchange->reply, ",", inner_bytes > 0);
    text_add_bytes(&exchange->reply, task->reply + 1, inner_bytes);
    if (job->result_bytes > 0) {
        text_count_field(&exchange->reply, "bytes", job->result_bytes);
        exchange->attachment = (struct iovec){job->result, job->result_bytes};
        job->result = NULL;
    }
    if (job->fd >= 0)
        exchange_attach_fd(exchange, job->fd);
    job->fd = -1;
}

static void write_body(struct exchange *exchange) {
    text_add(&exchange->reply, ((struct table_task *)exchange->task)->reply);
}

static void release(struct exchange *exchange) {
    struct table_task *task = exchange->task;
    if (task->exchange != NULL)
        table_job_clear(&task->job);
    json_decref(task->arguments);
    free(task->reply);
}

#define STEPS .task_bytes = sizeof(struct table_task), .prepare = prepare, .run = run, .release = release

const struct operation op_table_define = {STEPS, .decode = decode, .write = write_reply, .for_admins = true,
                                          .barrier = true};
const struct operation op_table_write = {STEPS, .decode = decode, .write = write_reply, .for_admins = true};
const struct operation op_table_read = {STEPS, .decode = decode, .write = write_reply, .barrier = true};
const struct operation http_table = {STEPS, .decode = decode_http, .write = write_body};
const struct operation http_table_list = {STEPS, .write = write_body};
