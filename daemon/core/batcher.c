#include "daemon/core/batcher.h"

#include <stdlib.h>

#include "daemon/core/queue.h"
#include "proto/arithmetic.h"

enum {
    /* Passes with slices still to submit. The other slots stay free for passes of one slice. */
    OPEN_PASSES_MAX = BACKEND_PASSES - BACKEND_IN_FLIGHT,
    CANCEL_CHECK_NS = 10 * 1000 * 1000,
    /* The pause after pruning, for each request that it looked at, which keeps pruning to a small share. */
    PRUNE_PAUSE_NS = 400,
};

struct submitted_slice {
    struct pass *pass;
    bool last; /* of its pass */
};

struct batcher {
    struct backend *backend;
    uint64_t max_delay_ns;
    uint32_t max_rows;
    bool hurried, failed;

    struct list turns;        /* models with waiting rows or an open pass */
    struct model *served;     /* the one among them that had the last turn */
    struct model unpublished; /* stands for the model of a matrix that is still being checked */
    uint32_t open_passes;
    uint32_t held_passes, held_searches; /* a bit for each slot */
    struct submitted_slice submitted[BACKEND_IN_FLIGHT];
    uint32_t oldest, in_flight;

    uint64_t deadline_ns; /* no waiting request times out sooner */
    uint64_t cancel_check_ns, prune_pause_ends_ns;

    struct pass passes[BACKEND_PASSES];
};

struct batcher *batcher_create(struct backend *backend, uint64_t max_delay_us, uint32_t max_rows) {
    struct batcher *batcher = calloc(1, sizeof *batcher);
    if (batcher == NULL)
        return NULL;
    batcher->backend = backend;
    batcher->max_delay_ns = max_delay_us * 1000;
    batcher->max_rows = max_rows == 0 || max_rows > BACKEND_PASS_ROWS ? BACKEND_PASS_ROWS : max_rows;
    batcher->deadline_ns = UINT64_MAX;
    return batcher;
}

void batcher_destroy(struct batcher *batcher) {
    free(batcher);
}

/* After this the request may be gone, and with it its flow, its matrix and its model. */
static void answer(struct request *request, uint64_t now_ns) {
    if (!request->internal && request->status != STATUS_OK) {
        stats_record_error(request->matrix->model->stats, request->status);
    } else if (!request->internal) {
        /* Another thread may have accepted it after this turn read the clock. */
        uint64_t queue_ns = request->started_ns - least(request->accepted_ns, request->started_ns);
        stats_record_result(request->matrix->model->stats, request->rows, queue_ns,
                            now_ns - request->started_ns);
    }
    request->done(request);
}

static void answer_ended(const struct pruning *pruning) {
    for (struct request *request = pruning->ended, *next; request != NULL; request = next) {
        next = request->next;
        answer(request, pruning->now_ns);
    }
}

static struct model *model_at(const struct list_node *turn) {
    return CONTAINER_OF(turn, struct model, queue.turn);
}

static void send_to_back(struct batcher *batcher, struct model *model) {
    list_remove(&batcher->turns, &model->queue.turn);
    list_append(&batcher->turns, &model->queue.turn);
}

/* Whether a table has a write or a repeated pass waiting, which go before its waiting rows. */
static bool has_table_work(const struct model_queue *queue) {
    return queue->first_write != NULL || (queue->repeats.first != NULL && !queue->half_written);
}

/* Brings the gauge and the list of turns up to date with a queue that held `rows_before`. */
static void settle(struct batcher *batcher, struct model *model, uint64_t rows_before) {
    struct model_queue *queue = &model->queue;
    if (model->stats != NULL)
        stats_record_queued(model->stats, (int64_t)(queue->rows - rows_before));
    bool has_work = queue->rows > 0 || queue->open != NULL || has_table_work(queue);
    if (has_work == queue->listed)
        return;
    queue->listed = has_work;
    if (has_work) {
        list_append(&batcher->turns, &queue->turn);
        if (batcher->served != NULL)
            send_to_back(batcher, batcher->served);
        return;
    }
    list_remove(&batcher->turns, &queue->turn);
    if (batcher->served == model)
        batcher->served = NULL;
}

void batcher_add(struct batcher *batcher, struct request *request, uint64_t now_ns) {
    request->status = batcher->failed ? STATUS_DEVICE_FAILED : STATUS_OK;
    request->taken_rows = 0;
    request->open_rows = request->rows;
    request->started_ns = now_ns;
    if (request->rows == 0 || batcher->failed) {
        answer(request, now_ns);
        return;
    }
    if (batcher->turns.first == NULL) {
        batcher->deadline_ns = UINT64_MAX;
        batcher->cancel_check_ns = now_ns + CANCEL_CHECK_NS;
    }
    if (request->timeout_us != 0)
        batcher->deadline_ns = least(batcher->deadline_ns, queue_deadline_ns(request));

    struct model *model = request->matrix->model != NULL ? request->matrix->model : &batcher->unpublished;
    struct model_queue *queue = &model->queue;
    uint64_t rows_before = queue->rows;
    if (request->matrix->table != NULL && request->write != NULL) {
        request->next = NULL;
        *(queue->first_write != NULL ? &queue->last_write->next : &queue->first_write) = request;
        queue->last_write = request;
    } else {
        if (rows_before == 0)
            queue->due_ns = now_ns + batcher->max_delay_ns;
        queue_add(queue, request);
        if (request->internal || queue->rows >= batcher->max_rows)
            queue->due_ns = 0;
    }
    settle(batcher, model, rows_before);
}

static uint64_t due_ns(const struct batcher *batcher, const struct model_queue *queue) {
    if (queue->open != NULL || has_table_work(queue))
        return 0;
    if (queue->half_written)
        return UINT64_MAX;
    return batcher->hurried ? 0 : queue->due_ns;
}

static struct slice first_slice(const struct model *model, struct segment *segments, uint32_t slot) {
    const struct request *first = queue_peek(&model->queue);
    return (struct slice){
        .matrix = first->matrix->storage, .segments = segments, .pass = slot, .probe = first->internal};
}

/* Judged by the first waiting request, since a pass that has been made cannot be put back. */
static bool fits_one_slice(const struct batcher *batcher, const struct model *model, uint32_t rows,
                           uint32_t slot) {
    struct segment segment;
    queue_segment(queue_peek(&model->queue), rows, &segment);
    struct slice slice = first_slice(model, &segment, slot);
    slice.segment_count = 1;
    slice.rows = segment.rows = rows;
    slice.dense_rows = product_is_dense(&segment.options) ? rows : 0;
    return batcher->backend->ops->slice_columns(batcher->backend, &slice) >=
           queue_peek(&model->queue)->matrix->n;
}

static void set_open(struct batcher *batcher, struct pass *pass) {
    pass->model->queue.open = pass;
    batcher->open_passes++;
    batcher->held_passes |= 1U << pass->slice.pass;
}

/* Leaves the pass in `queue.open`, unless every waiting request turned out to be obsolete. */
static void open_pass(struct batcher *batcher, struct model *model, uint32_t rows, uint32_t slot,
                      struct pruning *pruning) {
    struct pass *pass = &batcher->passes[slot];
    pass->slice = first_slice(model, pass->segments, slot);
    pass->model = model;
    pass->matrix = queue_peek(&model->queue)->matrix;
    pass->started_ns = pruning->now_ns;
    pass->results = pass->tests = pass->values = 0;
    if (pass->matrix->table != NULL) {
        pass->write = NULL;
        pass->search = (struct search_pass){.table = pass->matrix->table,
                                            .segments = pass->search_segments,
                                            .slot = (uint32_t)__builtin_ctz(~batcher->held_searches)};
    }
    uint64_t rows_before = model->queue.rows;
    queue_take(&model->queue, pass, rows, pruning);
    if (pass->slice.rows > 0) {
        set_open(batcher, pass);
        if (pass->matrix->table != NULL)
            batcher->held_searches |= 1U << pass->search.slot;
    }
    settle(batcher, model, rows_before);
}

static void open_write(struct batcher *batcher, struct model *model, uint32_t slot) {
    struct request *request = model->queue.first_write;
    model->queue.first_write = request->next;
    model->queue.half_written = request->write_continues;
    struct pass *pass = &batcher->passes[slot];
    pass->slice = (struct slice){.segment_count = 1, .pass = slot, .probe = true};
    pass->model = model;
    pass->matrix = request->matrix;
    pass->write = request->write;
    pass->owners[0] = request;
    pass->segments[0].rows = 1;
    set_open(batcher, pass);
}

/* Opens a table's next pass, if the slots that it needs are free. */
static void open_table_pass(struct batcher *batcher, struct model *model, uint32_t slot,
                            struct pruning *pruning) {
    struct model_queue *queue = &model->queue;
    if (queue->repeats.first != NULL && !queue->half_written) {
        struct pass *pass = CONTAINER_OF(queue->repeats.first, struct pass, in_repeats);
        list_remove(&queue->repeats, &pass->in_repeats);
        set_open(batcher, pass);
    } else if (slot == BACKEND_PASSES || batcher->open_passes >= OPEN_PASSES_MAX) {
        return;
    } else if (queue->first_write != NULL) {
        open_write(batcher, model, slot);
    } else if (batcher->held_searches != (1U << SEARCH_PASSES) - 1) {
        uint32_t rows = batcher->backend->tables->search_rows(queue_peek(queue)->matrix->table);
        open_pass(batcher, model, (uint32_t)least(rows, batcher->max_rows), slot, pruning);
    }
}

/* Moves a pass on to its next slice. True if that is the last. */
static bool advance(struct backend *backend, struct pass *pass) {
    if (pass->matrix->table != NULL)
        return pass->write != NULL ? backend->tables->write_submit(backend, pass->write)
                                   : backend->tables->search_submit(backend, &pass->search);
    struct slice *slice = &pass->slice;
    slice->first_column += slice->columns;
    uint32_t left = pass->matrix->n - slice->first_column;
    slice->columns = (uint32_t)least(left, backend->ops->slice_columns(backend, slice));
    return slice->columns == left;
}

static const struct slice *next_slice(struct batcher *batcher, struct model *model) {
    struct pass *pass = model->queue.open;
    bool last = advance(batcher->backend, pass);
    batcher->submitted[(batcher->oldest + batcher->in_flight++) % BACKEND_IN_FLIGHT] =
        (struct submitted_slice){pass, last};
    send_to_back(batcher, model);
    batcher->served = model;
    if (last) {
        model->queue.open = NULL;
        batcher->open_passes--;
        settle(batcher, model, model->queue.rows);
    }
    return &pass->slice;
}

/* The first model in turn that has, or can be given, an open pass. */
static struct model *choose_model(struct batcher *batcher, struct pruning *pruning) {
    uint32_t slot = (uint32_t)__builtin_ctz(~batcher->held_passes);
    for (struct list_node *turn = batcher->turns.first, *next; turn != NULL; turn = next) {
        next = turn->next;
        struct model *model = model_at(turn);
        if (model->queue.open != NULL)
            return model;
        if (pruning->now_ns < due_ns(batcher, &model->queue))
            continue;
        if (has_table_work(&model->queue) || queue_peek(&model->queue)->matrix->table != NULL) {
            open_table_pass(batcher, model, slot, pruning);
            if (model->queue.open != NULL)
                return model;
            continue;
        }
        if (slot == BACKEND_PASSES)
            continue;
        const struct matrix *matrix = queue_peek(&model->queue)->matrix;
        uint32_t rows =
            batcher->backend->ops->pass_rows(batcher->backend, matrix->storage, model->queue.rows);
        rows = (uint32_t)least(least(rows, batcher->max_rows), model->queue.rows);
        if (rows == 0)
            return NULL;
        if (batcher->open_passes >= OPEN_PASSES_MAX && !fits_one_slice(batcher, model, rows, slot))
            continue;
        open_pass(batcher, model, rows, slot, pruning);
        if (model->queue.open != NULL)
            return model;
    }
    return NULL;
}

const struct slice *batcher_next(struct batcher *batcher, uint64_t now_ns) {
    if (batcher->turns.first == NULL || batcher->in_flight == BACKEND_IN_FLIGHT)
        return NULL;
    struct pruning pruning = {.now_ns = now_ns};
    struct model *model = choose_model(batcher, &pruning);
    const struct slice *slice = model != NULL ? next_slice(batcher, model) : NULL;
    answer_ended(&pruning);
    return slice;
}

static void end_pass(struct batcher *batcher, const struct pass *pass, uint64_t now_ns) {
    batcher->held_passes &= ~(1U << pass->slice.pass);
    for (uint32_t i = 0; i < pass->slice.segment_count; i++) {
        struct request *request = pass->owners[i];
        if (batcher->failed)
            request->status = STATUS_DEVICE_FAILED;
        request->open_rows -= pass->segments[i].rows;
        if (request->open_rows == 0)
            answer(request, now_ns);
    }
}

/* False if the pass must run again. */
static bool finish_search(struct batcher *batcher, struct pass *pass) {
    if (!batcher->backend->tables->search_finish(batcher->backend, &pass->search)) {
        list_append(&pass->model->queue.repeats, &pass->in_repeats);
        settle(batcher, pass->model, pass->model->queue.rows);
        return false;
    }
    batcher->held_searches &= ~(1U << pass->search.slot);
    for (uint32_t i = 0; i < pass->search.segment_count; i++) {
        struct request *request = pass->owners[i];
        if (pass->search_segments[i].bad_row >= 0 && request->status == STATUS_OK) {
            request->status = STATUS_BAD_REQUEST;
            request->bad_row = pass->first_rows[i] + (uint64_t)pass->search_segments[i].bad_row;
        }
    }
    return true;
}

bool batcher_complete(struct batcher *batcher, uint64_t now_ns) {
    struct submitted_slice oldest = batcher->submitted[batcher->oldest];
    batcher->oldest = (batcher->oldest + 1) % BACKEND_IN_FLIGHT;
    batcher->in_flight--;
    struct pass *pass = oldest.pass;
    if (oldest.last && (pass->matrix->table == NULL || pass->write != NULL || finish_search(batcher, pass))) {
        if (!pass->slice.probe)
            stats_record_batch(pass->model->stats, pass->slice.rows, now_ns - pass->started_ns);
        end_pass(batcher, pass, now_ns);
    }
    return !pass->slice.probe;
}

static void abandon_passes_and_writes(struct model_queue *queue, struct pruning *pruning) {
    queue->open = NULL;
    queue->repeats = (struct list){0};
    while (queue->first_write != NULL) {
        struct request *request = queue->first_write;
        queue->first_write = request->next;
        request->status = STATUS_DEVICE_FAILED;
        request->next = pruning->ended;
        pruning->ended = request;
    }
}

static void prune_queues(struct batcher *batcher, bool thorough, uint64_t now_ns) {
    struct pruning pruning = {.now_ns = now_ns, .failed = batcher->failed, .next_deadline_ns = UINT64_MAX};
    for (struct list_node *turn = batcher->turns.first, *next; turn != NULL; turn = next) {
        next = turn->next;
        struct model *model = model_at(turn);
        uint64_t rows_before = model->queue.rows;
        if (batcher->failed)
            abandon_passes_and_writes(&model->queue, &pruning);
        queue_prune(&model->queue, thorough, &pruning);
        settle(batcher, model, rows_before);
    }
    if (thorough)
        batcher->deadline_ns = pruning.next_deadline_ns;
    batcher->cancel_check_ns = now_ns + CANCEL_CHECK_NS;
    batcher->prune_pause_ends_ns = now_ns + pruning.examined * PRUNE_PAUSE_NS;
    answer_ended(&pruning);
}

static uint64_t prune_due_ns(const struct batcher *batcher) {
    uint64_t wanted_ns = least(batcher->deadline_ns, batcher->cancel_check_ns);
    return wanted_ns > batcher->prune_pause_ends_ns ? wanted_ns : batcher->prune_pause_ends_ns;
}

void batcher_prune(struct batcher *batcher, uint64_t now_ns) {
    if (batcher->turns.first != NULL && now_ns >= prune_due_ns(batcher))
        prune_queues(batcher, now_ns >= batcher->deadline_ns, now_ns);
}

void batcher_hurry(struct batcher *batcher) {
    batcher->hurried = true;
}

void batcher_fail(struct batcher *batcher, uint64_t now_ns) {
    batcher->failed = true;
    batcher->in_flight = batcher->open_passes = 0;
    prune_queues(batcher, true, now_ns);
    while (batcher->held_passes != 0)
        end_pass(batcher, &batcher->passes[__builtin_ctz(batcher->held_passes)], now_ns);
}

uint32_t batcher_in_flight(const struct batcher *batcher) {
    return batcher->in_flight;
}

uint64_t batcher_due_ns(const struct batcher *batcher) {
    if (batcher->turns.first == NULL)
        return UINT64_MAX;
    uint64_t soonest_ns = prune_due_ns(batcher);
    for (const struct list_node *turn = batcher->turns.first; turn != NULL; turn = turn->next)
        soonest_ns = least(soonest_ns, due_ns(batcher, &model_at(turn)->queue));
    return soonest_ns;
}
