#include "daemon/core/queue.h"

#include "proto/arithmetic.h"

enum { FEW_ROWS = 16 };

static struct request *subqueue_head(const struct list_node *in_queue) {
    return CONTAINER_OF(in_queue, struct request, subqueue.in_queue);
}

static struct list *list_for(struct model_queue *queue, uint64_t rows) {
    return rows <= FEW_ROWS ? &queue->small : &queue->large;
}

/* Makes the chain from `head` to `last` a subqueue, and the last of its list. */
static void open_subqueue(struct model_queue *queue, struct request *head, struct request *last,
                          uint64_t rows) {
    head->subqueue.last = last;
    head->subqueue.rows = rows;
    list_append(list_for(queue, rows), &head->subqueue.in_queue);
    list_append(&head->flow->subqueues, &head->subqueue.in_flow);
    queue->rows += rows;
}

static void close_subqueue(struct model_queue *queue, struct request *head) {
    list_remove(list_for(queue, head->subqueue.rows), &head->subqueue.in_queue);
    list_remove(&head->flow->subqueues, &head->subqueue.in_flow);
    queue->rows -= head->subqueue.rows;
}

static struct subqueue *find_subqueue(const struct request *request) {
    for (struct list_node *node = request->flow->subqueues.last; node != NULL; node = node->previous) {
        struct request *head = CONTAINER_OF(node, struct request, subqueue.in_flow);
        if (head->matrix == request->matrix)
            return &head->subqueue;
    }
    return NULL;
}

void queue_add(struct model_queue *queue, struct request *request) {
    request->next = NULL;
    struct subqueue *subqueue = find_subqueue(request);
    if (subqueue == NULL) {
        open_subqueue(queue, request, request, request->rows);
        return;
    }
    if (subqueue->rows <= FEW_ROWS && subqueue->rows + request->rows > FEW_ROWS) {
        list_remove(&queue->small, &subqueue->in_queue);
        list_append(&queue->large, &subqueue->in_queue);
    }
    subqueue->last->next = request;
    subqueue->last = request;
    subqueue->rows += request->rows;
    queue->rows += request->rows;
}

const struct request *queue_peek(const struct model_queue *queue) {
    if (queue->small.first == NULL || queue->large.first == NULL)
        return subqueue_head(queue->small.first != NULL ? queue->small.first : queue->large.first);
    /* A pass serves one version. Where the two kinds of subqueue want different ones, they alternate. */
    const struct request *small = subqueue_head(queue->small.first),
                         *large = subqueue_head(queue->large.first);
    return small->matrix != large->matrix && queue->favour_small ? large : small;
}

uint64_t queue_deadline_ns(const struct request *request) {
    uint64_t deadline_ns;
    if (request->timeout_us == 0 || request->taken_rows > 0 ||
        __builtin_mul_overflow(request->timeout_us, 1000, &deadline_ns) ||
        __builtin_add_overflow(deadline_ns, request->accepted_ns, &deadline_ns))
        return UINT64_MAX;
    return deadline_ns;
}

static bool is_cancelled(const struct request *request) {
    return atomic_load_explicit(&request->flow->cancelled, memory_order_relaxed);
}

static enum status reason_to_drop(const struct request *request, const struct pruning *pruning) {
    if (request->status != STATUS_OK)
        return request->status;
    if (pruning->failed)
        return STATUS_DEVICE_FAILED;
    if (is_cancelled(request))
        return STATUS_UNAVAILABLE;
    return pruning->now_ns >= queue_deadline_ns(request) ? STATUS_TIMEOUT : STATUS_OK;
}

/* Gives up a request's waiting rows if they need not run, and returns their number. Overwrites `next`. */
static uint64_t drop_if_obsolete(struct request *request, struct pruning *pruning) {
    request->status = reason_to_drop(request, pruning);
    if (request->status == STATUS_OK)
        return 0;
    uint64_t rows = request->rows - request->taken_rows;
    request->open_rows -= rows;
    if (request->open_rows == 0) {
        request->next = pruning->ended;
        pruning->ended = request;
    }
    return rows;
}

void queue_segment(const struct request *request, uint64_t rows, struct segment *segment) {
    uint64_t first = request->taken_rows;
    if (rows > request->rows - first)
        rows = request->rows - first;
    segment->a = row_store_at(&request->a, request->a_row_bytes, first, &rows);
    segment->c = row_store_at(&request->c, request->c_row_bytes, first, &rows);
    segment->indices = request->options.top_k != 0
                           ? row_store_at(&request->indices, request->indices_row_bytes, first, &rows)
                           : (struct buffer_ref){0};
    segment->rows = (uint32_t)rows;
    segment->options = request->options;
}

/* How many rows of this request the pass has room for. An empty pass has room for one of any. */
static uint32_t room_for(const struct pass *pass, const struct request *request, uint32_t limit_rows) {
    uint32_t rows = pass->slice.rows < limit_rows ? limit_rows - pass->slice.rows : 0;
    if (request->options.top_k == 0)
        return rows;
    const struct search_filter *filter = pass->matrix->table != NULL ? request->filter : NULL;
    if (filter != NULL && (pass->tests + filter->test_count > SEARCH_PASS_TESTS ||
                           pass->values + filter->value_count > SEARCH_PASS_VALUES))
        return 0;
    return (uint32_t)least(rows, (BACKEND_PASS_RESULTS - pass->results) / request->options.top_k);
}

static void add_search_segment(struct pass *pass, const struct request *request,
                               const struct segment *segment) {
    pass->first_rows[pass->search.segment_count] = request->taken_rows;
    pass->search_segments[pass->search.segment_count++] =
        (struct search_segment){.queries = segment->a,
                                .ids = segment->c,
                                .scores = segment->indices,
                                .rows = segment->rows,
                                .k = request->options.top_k,
                                .dtype = request->options.a_dtype,
                                .has_threshold = request->has_threshold,
                                .threshold = request->has_threshold ? request->threshold : 0,
                                .filter = request->filter};
    pass->search.rows += segment->rows;
    if (request->filter != NULL) {
        pass->tests += request->filter->test_count;
        pass->values += request->filter->value_count;
    }
}

static uint32_t add_segment(struct pass *pass, struct request *request, uint32_t limit_rows) {
    struct slice *slice = &pass->slice;
    struct segment *segment = &pass->segments[slice->segment_count];
    queue_segment(request, room_for(pass, request, limit_rows), segment);
    if (pass->matrix->table != NULL)
        add_search_segment(pass, request, segment);
    pass->owners[slice->segment_count++] = request;
    slice->rows += segment->rows;
    pass->results += segment->rows * request->options.top_k;
    if (product_is_dense(&request->options))
        slice->dense_rows += segment->rows;
    if (request->taken_rows == 0)
        request->started_ns = pass->started_ns;
    request->taken_rows += segment->rows;
    return segment->rows;
}

static void take_subqueue(struct model_queue *queue, struct request *request, struct pass *pass,
                          uint32_t limit_rows, struct pruning *pruning) {
    struct request *last = request->subqueue.last;
    uint64_t rows = request->subqueue.rows;
    close_subqueue(queue, request);
    while (request != NULL && room_for(pass, request, limit_rows) > 0) {
        struct request *next = request->next;
        uint64_t dropped_rows = drop_if_obsolete(request, pruning);
        rows -= dropped_rows > 0 ? dropped_rows : add_segment(pass, request, limit_rows);
        if (dropped_rows > 0 || request->taken_rows == request->rows)
            request = next;
    }
    if (request != NULL)
        open_subqueue(queue, request, last, rows);
}

/* A subqueue that the pass has no room for keeps its place, and so is first in a later one. */
static void take_subqueues(struct model_queue *queue, const struct list *subqueues, struct pass *pass,
                           uint32_t limit_rows, struct pruning *pruning) {
    for (struct list_node *node = subqueues->first, *next; node != NULL && pass->slice.rows < limit_rows;
         node = next) {
        next = node->next;
        if (subqueue_head(node)->matrix == pass->matrix &&
            room_for(pass, subqueue_head(node), limit_rows) > 0)
            take_subqueue(queue, subqueue_head(node), pass, limit_rows, pruning);
    }
}

void queue_take(struct model_queue *queue, struct pass *pass, uint32_t rows, struct pruning *pruning) {
    /* Each kind of subqueue is sure of half the pass, and they take turns at the odd row. */
    queue->favour_small = !queue->favour_small;
    uint32_t small_rows = queue->large.first != NULL ? (rows + queue->favour_small) / 2 : rows;
    /* They also take turns at a pass's room for results and filters. */
    if (!queue->favour_small && queue->large.first != NULL &&
        subqueue_head(queue->large.first)->options.top_k != 0)
        take_subqueues(queue, &queue->large, pass, rows - small_rows, pruning);
    take_subqueues(queue, &queue->small, pass, small_rows, pruning);
    take_subqueues(queue, &queue->large, pass, rows, pruning);
    take_subqueues(queue, &queue->small, pass, rows, pruning);
}

static void prune_subqueue(struct model_queue *queue, struct request *request, struct pruning *pruning) {
    struct request *head = NULL;
    struct request *last = NULL;
    uint64_t rows = request->subqueue.rows;
    close_subqueue(queue, request);
    for (struct request *next; request != NULL; request = next) {
        next = request->next;
        pruning->examined++;
        uint64_t dropped_rows = drop_if_obsolete(request, pruning);
        rows -= dropped_rows;
        if (dropped_rows > 0)
            continue;
        if (queue_deadline_ns(request) < pruning->next_deadline_ns)
            pruning->next_deadline_ns = queue_deadline_ns(request);
        request->next = NULL;
        *(last != NULL ? &last->next : &head) = request;
        last = request;
    }
    if (head != NULL)
        open_subqueue(queue, head, last, rows);
}

/* A pruned subqueue goes to the back, so a thorough walk leaves the order as it was. */
static void prune_subqueues(struct model_queue *queue, const struct list *subqueues, bool thorough,
                            struct pruning *pruning) {
    const struct list_node *last = subqueues->last;
    for (struct list_node *node = subqueues->first, *next; node != NULL; node = next) {
        next = node == last ? NULL : node->next;
        pruning->examined++;
        if (thorough || is_cancelled(subqueue_head(node)))
            prune_subqueue(queue, subqueue_head(node), pruning);
    }
}

void queue_prune(struct model_queue *queue, bool thorough, struct pruning *pruning) {
    prune_subqueues(queue, &queue->small, thorough, pruning);
    prune_subqueues(queue, &queue->large, thorough, pruning);
}
