#include "daemon/front/shm/ring_queue.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/table/search.h"
#include "proto/clock.h"
#include "proto/utf8.h"

enum {
    SHARE = 32, /* entries from one ring before the next has its turn */
    REFUSAL_COST =
        8, /* formatting a message, or reading a filter, takes as long as accepting several entries */
    PREFETCH_ENTRIES = 8,
};

size_t ring_queue_bytes(uint32_t entries) {
    return sizeof(struct ring_queue) + entries * sizeof(struct ring_slot);
}

struct ring_queue *ring_queue_create(void *memory, uint32_t entries, int wake_fd, const void *owner) {
    struct ring_queue *queue = calloc(1, ring_queue_bytes(entries));
    if (queue == NULL)
        return NULL;
    queue->view = ring_view_of(memory, entries);
    queue->wake_fd = wake_fd;
    queue->owner = owner;

    struct ring_header *header = queue->view.header;
    header->magic = RING_MAGIC;
    header->layout = RING_LAYOUT;
    header->entries = entries;
    atomic_store(&header->daemon_asleep, 1);
    return queue;
}

static void write_text(struct ring_queue *queue, uint32_t index, const char *text) {
    size_t length = strlen(text);
    if (length >= RING_TEXT_BYTES) {
        length = RING_TEXT_BYTES - 1;
        while (length > 0 && utf8_is_continuation(text[length]))
            length--;
    }
    memcpy(queue->view.texts[index], text, length);
    queue->view.texts[index][length] = '\0';
}

static void explain_failure(struct ring_queue *queue, uint32_t index) {
    struct error error;
    request_explain(&queue->slots[index].request, &error);
    write_text(queue, index, error.message);
}

static void publish(struct ring_queue *queue, uint32_t number) {
    uint32_t index = (number - 1) & queue->view.mask;
    const struct ring_slot *slot = &queue->slots[index];
    const struct request *request = &slot->request;
    uint8_t flags = 0, dtype = 0;
    uint32_t columns = 0;
    uint64_t version = 0;

    if (request->status == STATUS_OK) {
        const struct matrix *matrix = request->matrix;
        dtype = (uint8_t)request->options.out_dtype;
        columns = product_columns(&request->options, matrix->n);
        version = matrix->version;
        if (strcmp(matrix->label, queue->label) != 0) {
            memcpy(queue->label, matrix->label, sizeof queue->label);
            write_text(queue, index, matrix->label);
            flags = RING_NEW_LABEL;
        }
    } else {
        if (slot->accepted)
            explain_failure(queue, index);
        flags = status_worth_retry(request->status) ? RING_RETRY : 0;
    }

    /* All at once: between two of these stores, a spinning client could take the cache line back. */
    struct ring_completion *completion = &queue->view.completions[index];
    completion->status = (uint8_t)request->status;
    completion->flags = flags;
    completion->dtype = dtype;
    completion->columns = columns;
    completion->version = version;
    ring_publish(&completion->sequence, number);
}

static void release(struct ring_slot *slot, struct loop_queue *loop_queue) {
    search_free_filter(&slot->request);
    matrix_release(slot->request.matrix);
    for (size_t i = 0; i < COUNT_OF(slot->regions); i++) {
        struct region *region = slot->regions[i];
        if (--region->ring_holds == 0 && region->on_last_hold != NULL)
            loop_queue_post(loop_queue, region->on_last_hold);
    }
}

/* Two passes, because dropping a matrix reference is a locked instruction, which waits for earlier stores:
 * this way the completions' cache misses overlap. */
static void answer_finished(struct ring_queue *queue) {
    uint32_t mask = queue->view.mask, last = queue->answered;
    while (last != queue->taken && queue->slots[last & mask].finished)
        publish(queue, ++last);

    queue->context->unanswered -= last - queue->answered;
    for (; queue->answered != last; queue->answered++) {
        struct ring_slot *slot = &queue->slots[queue->answered & mask];
        if (slot->accepted)
            release(slot, queue->context->loop_queue);
    }
}

static void finish(struct request *request) {
    struct ring_slot *slot = CONTAINER_OF(request, struct ring_slot, request);
    struct ring_queue *queue = slot->queue;
    slot->finished = true;
    if (!queue->answering) {
        queue->answering = true;
        queue->next_answering = queue->context->answering;
        queue->context->answering = queue;
    }
    /* A lone request's client is waiting for just this, so it does not wait for the end of the turn too. */
    if (queue->taken - queue->answered == 1)
        answer_finished(queue);
}

void ring_queue_answer_all(struct ring_context *context) {
    struct ring_queue *first = context->answering;
    if (first == NULL)
        return;
    context->answering = NULL;
    for (struct ring_queue *queue = first; queue != NULL; queue = queue->next_answering)
        answer_finished(queue);

    ring_fence(); /* the completions, before each client's flag */
    for (struct ring_queue *queue = first, *next; queue != NULL; queue = next) {
        next = queue->next_answering;
        queue->answering = false;
        ring_wake(&queue->view.header->client_asleep, queue->wake_fd);
        if (queue->on_last_answer != NULL && queue->answered == queue->taken)
            loop_queue_post(context->loop_queue, queue->on_last_answer);
    }
}

static bool check_ready(const struct ring_context *context, struct error *error) {
    if (context->refusal == STATUS_OK)
        return true;
    request_count_refusal(NULL, registry_view_catalog(context->scope.view), context->refusal);
    return error_set(error, context->refusal, "%s; try again once the daemon has restarted",
                     context->refusal == STATUS_DEVICE_FAILED ? "the device has failed"
                                                              : "the daemon is draining");
}

/* False if the entry was refused. */
static bool take_entry(struct ring_queue *queue, uint64_t now_ns) {
    struct ring_context *context = queue->context;
    uint32_t index = queue->taken++ & queue->view.mask;
    context->unanswered++;

    struct ring_entry entry = queue->view.entries[index];
    /* Keeps the compiler from reading the shared bytes again in place of the copy. */
    atomic_signal_fence(memory_order_seq_cst);
    if (entry.flags & RING_NEW_TARGET) {
        queue->target = queue->view.targets[index];
        atomic_signal_fence(memory_order_seq_cst);
    }

    struct ring_slot *slot = &queue->slots[index];
    struct request *request = &slot->request;
    struct error error;
    slot->queue = queue;
    slot->finished = false;
    slot->accepted = check_ready(context, &error) &&
                     ring_decode(&entry, &queue->target, queue->view.texts[index], &context->scope,
                                 queue->owner, request, slot->regions, &error);
    if (!slot->accepted) {
        request->status = error.status;
        write_text(queue, index, error.message);
        finish(request);
        return false;
    }
    slot->regions[0]->ring_holds++;
    slot->regions[1]->ring_holds++;
    request->flow = &queue->flow;
    /* The turn may have begun long before the entry was sent, which only a timeout would show. */
    request->accepted_ns = entry.timeout_us != 0 ? clock_now_ns() : now_ns;
    request->done = finish;
    engine_accept(context->engine, request);
    return true;
}

static void prefetch_entry(const struct ring_queue *queue, uint32_t ahead) {
    __builtin_prefetch(&queue->view.entries[(queue->taken + ahead) & queue->view.mask]);
}

unsigned ring_queue_take(struct ring_queue *queue, uint64_t now_ns) {
    queue->taken_ns = now_ns;
    for (uint32_t ahead = 1; ahead < PREFETCH_ENTRIES; ahead++)
        prefetch_entry(queue, ahead);
    unsigned work = 0;
    while (work < SHARE && ring_queue_has_entry(queue)) {
        prefetch_entry(queue, PREFETCH_ENTRIES);
        bool has_filter = queue->view.entries[queue->taken & queue->view.mask].flags & RING_FILTER;
        work += take_entry(queue, now_ns) && !has_filter ? 1 : REFUSAL_COST;
    }
    return work;
}
