/* One request and its reply, from the header to the release of its memory, whatever carried it:
 *
 *   header -> admitted -> body -> accepted -> computed -> written -> released
 *
 * This is the one place that admits a request, fixes its matrix's version, counts its outcome and frees its
 * memory. A *transport* moves its bytes, and an *operation* does its work. Loop thread, unless stated. */
#ifndef DAEMON_FRONT_EXCHANGE_H
#define DAEMON_FRONT_EXCHANGE_H

#include "daemon/front/json/text.h"
#include "daemon/front/service.h"

struct exchange;

/* What the requests of one client share. Its transport embeds it. */
struct session {
    struct service *service;
    struct user *user;
    struct flow flow;
    int peer_fd;             /* a Unix socket, whose credentials may make an administrator; else -1 */
    struct list shm_objects; /* its regions and rings that are in service */
    size_t shm_count, ring_count;
    size_t references;
    void (*destroy)(struct session *); /* with the last reference */
};

static inline void session_release(struct session *session) {
    if (--session->references == 0)
        session->destroy(session);
}

/* The steps come in this order, and any may be NULL. One that returns false ends the request with its error.
 */
struct operation {
    size_t task_bytes; /* of its own state, which starts zeroed as `exchange->task` */
    /* Any thread. Copies what `exchange->frame` does not hold out of the header, which is gone afterwards,
     * and sets `decoded_bytes` to the memory that this takes. */
    bool (*decode)(struct exchange *, const json_t *header, struct error *);
    /* Checks the request, describes the tensors in `exchange->memory`, and sets the sizes below it. It holds
     * nothing, and is called again if the catalog changes before the request is accepted. */
    bool (*prepare)(struct exchange *, struct error *);
    /* The request is accepted. After a true, exchange_complete must follow; until then the operation leaves
     * the exchange's `error` and `reply` alone. */
    bool (*run)(struct exchange *, struct error *);
    /* Adds to `exchange->reply`; on the socket, fields such as `,"size":1`. On a worker if `reply_bytes` is
     * more than a page. */
    void (*write)(struct exchange *);
    /* Lets go of whatever the task holds, however far the request came. */
    void (*release)(struct exchange *);

    bool for_admins;
    bool any_status; /* served while the daemon starts, drains or has failed */
    bool over_limit; /* served on a connection beyond limits.connections */
    bool barrier;    /* takes effect before its connection's next request is read */
    bool on_device;  /* the device uses its tensors, and its errors count under its matrix */
};

struct transport {
    /* Writes the whole of `exchange->reply`: the error, or else what the operation's `write` adds. On the
     * same thread as that. */
    void (*write_reply)(struct exchange *);
    /* It has its answer, or a wait of its has ended. */
    void (*changed)(struct exchange *);
    /* Frees it. Its session is still there. */
    void (*destroy)(struct exchange *);
};

enum exchange_state {
    EXCHANGE_HEADER,   /* the transport reads and parses the header */
    EXCHANGE_WAITING,  /* for memory; the transport reads nothing */
    EXCHANGE_BODY,     /* admitted: the transport puts `frame.bytes` into `memory.body` */
    EXCHANGE_RUNNING,  /* accepted */
    EXCHANGE_WRITING,  /* computed, and a worker writes a long reply */
    EXCHANGE_ANSWERED, /* the transport drops what is left of the request, and sends the reply */
};

struct exchange {
    struct session *session;
    const struct transport *transport;
    const struct operation *operation;
    void *task;
    enum exchange_state state;
    bool alone;         /* set by the transport: its connection has no other request */
    bool must_not_wait; /* set by the transport: refuse it rather than let it wait */
    bool blocks;  /* until it is answered or this is cleared, its connection's next request is not read */
    bool counted; /* its outcome is in the stats already, or will be put there by the engine */

    /* Set by the operation. */
    struct reservation memory;
    uint64_t decoded_bytes;
    uint64_t work_bytes;     /* that `run` allocates */
    uint64_t reply_bytes;    /* the most that `write` adds; 0 for a few KiB */
    bool sends_results;      /* the bytes of `memory.results` follow the reply */
    struct iovec attachment; /* follows those; from malloc, and set by `write` */
    int fds[2];              /* see exchange_attach_fd */
    size_t fd_count;
    struct work_item work; /* free for the operation's use while it runs, as is the next */
    struct loop_task posted;

    enum exchange_state after_wait;
    uint64_t generation; /* of the catalog that it was prepared on */
    struct list_node in_running;
    unsigned holds;
    bool released, delays_drain;

    /* These are large, and so not cleared. */
    struct text reply;
    struct frame frame; /* the header */
    struct error error; /* STATUS_OK, or what the answer is or will be */
};

/* For a transport, in this order. It may skip to exchange_fail or exchange_release at any point. */

/* Any thread, as are the next two. The transport then sets `frame`. */
void exchange_init(struct exchange *exchange, struct session *session, const struct transport *transport);
/* The longest header that can be taken. */
uint64_t exchange_header_limit(const struct service *service);
/* Makes the task and, unless `header` is NULL, decodes that. A failure sets `exchange->error`. */
bool exchange_decode(struct exchange *exchange, const struct operation *operation, const json_t *header);
/* A long header needs memory twice: for its text, whose length may be unknown, and then to be parsed. Each of
 * these may leave the exchange waiting. */
void exchange_reserve_text(struct exchange *exchange);
void exchange_reserve_parse(struct exchange *exchange, uint64_t text_bytes, uint64_t parsed_bytes);
/* The header is decoded, or `exchange->error` is set. Leaves it waiting, admitted or answered. */
void exchange_begin(struct exchange *exchange);
/* The body is whole. */
void exchange_accept(struct exchange *exchange);
/* Answers with `error`, in place of any reply that has not begun to leave. Not while it is being written. */
void exchange_fail(struct exchange *exchange, const struct error *error);
/* Once it is answered: the reply's length, and its bytes that lie together from `offset` on. Any thread. */
size_t exchange_reply_bytes(const struct exchange *exchange);
struct iovec exchange_reply_span(const struct exchange *exchange, size_t offset);
void exchange_close_fds(struct exchange *exchange);
/* The reply has left, or never will. */
void exchange_release(struct exchange *exchange);

/* Keep its memory in place while another thread uses it. The second is false if the exchange was released
 * meanwhile, and is then gone. */
void exchange_hold(struct exchange *exchange);
MUST_CHECK bool exchange_unhold(struct exchange *exchange);

/* For an operation. */

/* In `prepare`, and in a `write` that follows it at once: the one catalog that it is prepared on. */
static inline const struct catalog *exchange_catalog(const struct exchange *exchange) {
    return exchange->session->service->view.catalog;
}

/* Ends `run`'s work, with NULL for a success. The exchange may be gone afterwards. */
void exchange_complete(struct exchange *exchange, const struct error *error);
/* From `write` on the loop: takes over a descriptor, to be sent with the reply's first byte. */
void exchange_attach_fd(struct exchange *exchange, int fd);

/* Answers all that wait for memory with `error` and, if `running_too`, all that were accepted. */
void exchange_fail_all(struct service *service, const struct error *error, bool running_too);

#endif
