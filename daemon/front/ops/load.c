/* reload, put and revert, which the loader carries out. */
#include "daemon/front/ops/ops.h"
#include "daemon/front/shm/shm_object.h"

struct load_task {
    struct load load;
    struct exchange *exchange;
    struct region *region; /* held, if a put's rows lie there */
};

static bool prepare(struct exchange *exchange, struct error *error) {
    struct load *load = &((struct load_task *)exchange->task)->load;
    struct service *service = exchange->session->service;
    if (!load_from_frame(&exchange->frame, exchange_catalog(exchange), service->options, load, error))
        return false;
    if (exchange->frame.bytes > 0)
        tensor_describe(&exchange->memory.body, load->put.n, load->put.row_bytes);
    return true;
}

static void on_loaded(struct load *load) {
    exchange_complete(CONTAINER_OF(load, struct load_task, load)->exchange,
                      load->error.status != STATUS_OK ? &load->error : NULL);
}

static bool run(struct exchange *exchange, struct error *error) {
    struct load_task *task = exchange->task;
    const struct frame *frame = &exchange->frame;
    struct row_store *rows = &task->load.put.rows;
    *rows = tensor_row_store(&exchange->memory.body);
    if (frame_has(frame, FIELD_IN)) {
        task->region = shm_hold_host_range(exchange->session, &frame->in, frame_tensor_bytes(frame), error);
        if (task->region == NULL)
            return false;
        rows->start = (struct buffer_ref){.buffer = &task->region->buffer, .offset = frame->in.offset};
    }
    task->exchange = exchange;
    task->load.done = on_loaded;
    loader_load(exchange->session->service->loader, &task->load);
    return true;
}

static void write_reply(struct exchange *exchange) {
    const struct load *load = &((struct load_task *)exchange->task)->load;
    struct text *text = &exchange->reply;
    if (load->kind != LOAD_RELOAD) {
        text_version_field(text, load->version);
        if (load->label[0] != '\0')
            text_string_field(text, "label", load->label);
        return;
    }
    text_count_field(text, "loaded", load->loaded);
    text_count_field(text, "kept", load->kept);
    text_count_field(text, "removed", load->removed);
    if (load->needs_restart[0] != '\0')
        text_string_field(text, "needs_restart", load->needs_restart);
}

static void release(struct exchange *exchange) {
    shm_release_region(((struct load_task *)exchange->task)->region);
}

const struct operation op_load = {.task_bytes = sizeof(struct load_task),
                                  .prepare = prepare,
                                  .run = run,
                                  .write = write_reply,
                                  .release = release,
                                  .for_admins = true,
                                  .over_limit = true,
                                  .barrier = true};
