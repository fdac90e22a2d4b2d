/* One request on a connection, from its line to the last byte of its reply. It is freed once it has left the
 * connection's queue and is not away with another thread, whichever comes later. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_EXCHANGE_H
#define DAEMON_FRONT_SOCKET_EXCHANGE_H

#include "daemon/front/memory/tensor.h"
#include "daemon/front/socket/text.h"
#include "proto/frame.h"

struct connection;

struct exchange {
    struct connection *connection;
    struct exchange *next; /* in the connection's queue */

    /* Set by the op when it has seen the header. */
    void *task;                         /* its own state; freed with the exchange */
    void (*release)(struct exchange *); /* lets go of what the task holds; may be NULL */
    void (*accept)(struct exchange *); /* called when the frame is wholly read, unless it has been answered */
    struct tensor payload;             /* where the frame's bytes go */

    /* The reply: a line, then `result_bytes` from the results in order. */
    struct text line;
    size_t id_bytes; /* the start of the line, which echoes the id */
    struct tensor results[2];
    size_t result_bytes;
    int fds[2];
    size_t fd_count;
    size_t sent_bytes;

    uint64_t request_bytes, weight_bytes; /* the second counts against limits.pipeline_bytes */
    uint64_t charged_bytes;
    enum budget_account account;

    bool queued, answered;
    bool overloaded;    /* that is its answer, which need not wait for the rest of its frame */
    bool away;          /* another thread, or the pool, will call back */
    bool awaits_device; /* a lost device fails it at once, though it is away */
    bool accepted;      /* a drain waits for its reply */
    bool owed;          /* and is doing so now */
};

/* Joins the end of the connection's queue. NULL if there is no memory; the connection's first never lacks
 * budget. */
struct exchange *exchange_create(struct connection *connection);
/* Takes the first off its connection's queue, sent or not. */
void exchange_dequeue(struct exchange *exchange);

void exchange_set_id(struct exchange *exchange, const struct frame_id *id);

/* `bytes` of memory, not cleared, as `task`. NULL if the exchange has failed for want of them. */
void *exchange_make_task(struct exchange *exchange, size_t bytes);

/* Makes the line able to take `bytes` more, under the budget. */
MUST_CHECK bool exchange_reserve_line(struct exchange *exchange, uint64_t bytes, struct error *error);
/* Counts the request, the line and the results as they now are against limits.pipeline_bytes. */
void exchange_weigh(struct exchange *exchange);

/* Around a wait for another thread. If exchange_return is false, nobody wants the outcome: the exchange has
 * been answered meanwhile or its connection has closed, and it may be gone. */
void exchange_leave(struct exchange *exchange);
MUST_CHECK bool exchange_return(struct exchange *exchange);
/* The same for one that was answered before it left. It is gone if its connection has closed. */
void exchange_take_back(struct exchange *exchange);

/* Accepts an op that must take effect before the connection's next frame is read, and leaves. */
void exchange_leave_blocking(struct exchange *exchange);

/* Starts the line of a success, for the op to add fields to before exchange_answer. */
struct text *exchange_succeed(struct exchange *exchange);
void exchange_answer(struct exchange *exchange);

/* Answers with `error`, in place of any reply not yet begun. The second also counts it in the stats, for an
 * error that neither concerns a matrix nor came from the engine. */
void exchange_fail(struct exchange *exchange, const struct error *error);
void exchange_refuse(struct exchange *exchange, const struct error *error);

/* Descriptors for the reply's first byte, which the exchange closes. */
void exchange_attach_fds(struct exchange *exchange, const int *fds, size_t count);
void exchange_close_fds(struct exchange *exchange);

#endif
