#include "daemon/core/queue.h"

#include "proto/arithmetic.h"

enum { LIGHT_ROWS = 16 };

static struct request *lane_head(const struct list_node *in_queue) {
    return CONTAINER_OF(in_queue, struct request, lane.in_queue);
}

static struct list *list_for(struct model_queue *queue, uint64_t rows) {
    return rows <= LIGHT_ROWS ? &queue->light : &queue->heavy;
}

/* Makes the chain from `head` to `last` a lane, and the last of its list. */
static void open_lane(struct model_queue *queue, struct request *head, struct request *last, uint64_t rows) {
    head->lane.last = last;
    head->lane.rows = rows;
    list_append(list_for(queue, rows), &head->lane.in_queue);
    list_append(&head->flow->lanes, &head->lane.in_flow);
    queue->rows += rows;
}

static void close_lane(struct model_queue *queue, struct request *head) {
    list_remove(list_for(queue, head->lane.rows), &head->lane.in_queue);
    list_remove(&head->flow->lanes, &head->lane.in_flow);
    queue->rows -= head->lane.rows;
}

static struct lane *find_lane(const struct request *request) {
    for (struct list_node *node = request->flow->lanes.last; node != NULL; node = node->previous) {
        struct request *head = CONTAINER_OF(node, struct request, lane.in_flow);
        if (head->matrix == request->matrix)
            return &head->lane;
    }
    return NULL;
}

void queue_add(struct model_queue *queue, struct request *request) {
    request->next = NULL;
    struct lane *lane = find_lane(request);
    if (lane == NULL) {
        open_lane(queue, request, request, request->rows);
        return;
    }
    if (lane->rows <= LIGHT_ROWS && lane->rows + request->rows > LIGHT_ROWS) {
        list_remove(&queue->light, &lane->in_queue);
        list_append(&queue->heavy, &lane->in_queue);
    }
    lane->last->next = request;
    lane->last = request;
    lane->rows += request->rows;
    queue->rows += request->rows;
}

const struct request *queue_peek(const struct model_queue *queue) {
    if (queue->light.first == NULL || queue->heavy.first == NULL)
        return lane_head(queue->light.first != NULL ? queue->light.first : queue->heavy.first);
    /* A pass serves one version. Where the two kinds of lane want different ones, they alternate. */
    const struct request *light = lane_head(queue->light.first), *heavy = lane_head(queue->heavy.first);
    return light->matrix != heavy->matrix && queue->favour_light ? heavy : light;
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

static enum status reason_to_drop(const struct request *request, const struct culling *culling) {
    if (request->status != STATUS_OK)
        return request->status;
    if (culling->failed)
        return STATUS_DEVICE_FAILED;
    if (is_cancelled(request))
        return STATUS_UNAVAILABLE;
    return culling->now_ns >= queue_deadline_ns(request) ? STATUS_TIMEOUT : STATUS_OK;
}

/* Gives up a request's waiting rows if they need not run, and returns their number. Overwrites `next`. */
static uint64_t drop_if_obsolete(struct request *request, struct culling *culling) {
    request->status = reason_to_drop(request, culling);
    if (request->status == STATUS_OK)
        return 0;
    uint64_t rows = request->rows - request->taken_rows;
    request->open_rows -= rows;
    if (request->open_rows == 0) {
        request->next = culling->ended;
        culling->ended = request;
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

static void take_lane(struct model_queue *queue, struct request *request, struct pass *pass,
                      uint32_t limit_rows, struct culling *culling) {
    struct request *last = request->lane.last;
    uint64_t rows = request->lane.rows;
    close_lane(queue, request);
    while (request != NULL && room_for(pass, request, limit_rows) > 0) {
        struct request *next = request->next;
        uint64_t dropped_rows = drop_if_obsolete(request, culling);
        rows -= dropped_rows > 0 ? dropped_rows : add_segment(pass, request, limit_rows);
        if (dropped_rows > 0 || request->taken_rows == request->rows)
            request = next;
    }
    if (request != NULL)
        open_lane(queue, request, last, rows);
}

/* A lane that the pass has no room for keeps its place, and so is first in a later one. */
static void take_lanes(struct model_queue *queue, const struct list *lanes, struct pass *pass,
                       uint32_t limit_rows, struct culling *culling) {
    for (struct list_node *node = lanes->first, *next; node != NULL && pass->slice.rows < limit_rows;
         node = next) {
        next = node->next;
        if (lane_head(node)->matrix == pass->matrix && room_for(pass, lane_head(node), limit_rows) > 0)
            take_lane(queue, lane_head(node), pass, limit_rows, culling);
    }
}

void queue_take(struct model_queue *queue, struct pass *pass, uint32_t rows, struct culling *culling) {
    /* Each kind of lane is sure of half the pass, and they take turns at the odd row. */
    queue->favour_light = !queue->favour_light;
    uint32_t light_rows = queue->heavy.first != NULL ? (rows + queue->favour_light) / 2 : rows;
    /* They also take turns at a pass's room for results and filters. */
    if (!queue->favour_light && queue->heavy.first != NULL &&
        lane_head(queue->heavy.first)->options.top_k != 0)
        take_lanes(queue, &queue->heavy, pass, rows - light_rows, culling);
    take_lanes(queue, &queue->light, pass, light_rows, culling);
    take_lanes(queue, &queue->heavy, pass, rows, culling);
    take_lanes(queue, &queue->light, pass, rows, culling);
}

static void cull_lane(struct model_queue *queue, struct request *request, struct culling *culling) {
    struct request *head = NULL;
    struct request *last = NULL;
    uint64_t rows = request->lane.rows;
    close_lane(queue, request);
    for (struct request *next; request != NULL; request = next) {
        next = request->next;
        culling->visited++;
        uint64_t dropped_rows = drop_if_obsolete(request, culling);
        rows -= dropped_rows;
        if (dropped_rows > 0)
            continue;
        if (queue_deadline_ns(request) < culling->next_deadline_ns)
            culling->next_deadline_ns = queue_deadline_ns(request);
        request->next = NULL;
        *(last != NULL ? &last->next : &head) = request;
        last = request;
    }
    if (head != NULL)
        open_lane(queue, head, last, rows);
}

/* A culled lane goes to the back, so a thorough walk leaves the order as it was. */
static void cull_lanes(struct model_queue *queue, const struct list *lanes, bool thorough,
                       struct culling *culling) {
    const struct list_node *last = lanes->last;
    for (struct list_node *node = lanes->first, *next; node != NULL; node = next) {
        next = node == last ? NULL : node->next;
        culling->visited++;
        if (thorough || is_cancelled(lane_head(node)))
            cull_lane(queue, lane_head(node), culling);
    }
}

void queue_cull(struct model_queue *queue, bool thorough, struct culling *culling) {
    cull_lanes(queue, &queue->light, thorough, culling);
    cull_lanes(queue, &queue->heavy, thorough, culling);
}
