/* The rows that wait for one model, and whose turn it is among them. Engine thread only, for the batcher.
 *
 * Each flow's requests for one version form a subqueue. Subqueues with few rows go first, so that one row
 * joins the very next pass however many streams are running; the others take what is left, a pass each in
 * turn. */
#ifndef DAEMON_CORE_QUEUE_H
#define DAEMON_CORE_QUEUE_H

#include "daemon/core/request.h"

/* Some rows on their way over all of one matrix's columns, or over a table; or one write to a table. */
struct pass {
    struct slice slice; /* the latest one */
    struct model *model;
    struct matrix *matrix; /* the version that all of its requests are for */
    uint64_t started_ns;
    struct segment segments[BACKEND_PASS_ROWS];
    struct request *owners[BACKEND_PASS_ROWS]; /* of each segment */

    /* Of a table. */
    const struct table_write *write; /* NULL for a search */
    struct search_pass search;
    uint32_t results, tests, values; /* what it has used of the backend's limits */
    struct list_node in_repeats;
    struct search_segment search_segments[BACKEND_PASS_ROWS];
    uint64_t first_rows[BACKEND_PASS_ROWS]; /* of each segment, within its request */
};

/* What a walk over a queue needs in order to drop requests, and what it found. */
struct pruning {
    uint64_t now_ns;
    bool failed;               /* drop everything */
    struct request *ended;     /* dropped with no rows running, linked by `next`: the caller answers them */
    uint64_t next_deadline_ns; /* lowered by queue_prune to the earliest among the requests that it keeps */
    uint64_t examined;         /* requests that queue_prune looked at */
};

/* When a request times out unless it has begun; UINT64_MAX for never. */
uint64_t queue_deadline_ns(const struct request *request);

void queue_add(struct model_queue *queue, struct request *request);

/* The request that queue_take would start with. The queue must hold one. */
const struct request *queue_peek(const struct model_queue *queue);

/* Describes up to `rows` of a request's rows that no pass has taken yet. */
void queue_segment(const struct request *request, uint64_t rows, struct segment *segment);

/* Moves the rows that wait for `pass->matrix` into `pass`, until it has `rows` of them or none is left. */
void queue_take(struct model_queue *queue, struct pass *pass, uint32_t rows, struct pruning *pruning);

/* Drops the requests of cancelled flows and, if `thorough`, all others that need not run. */
void queue_prune(struct model_queue *queue, bool thorough, struct pruning *pruning);

#endif
