/* One HTTP connection and the request that is under way on it, as a route sees them. A route either replies
 * at once, and any body is skipped, or sets a reader, which replies later. The server owns the visit.
 * Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_VISIT_H
#define DAEMON_FRONT_HTTP_VISIT_H

#include <microhttpd.h>

#include "daemon/front/http/endpoint.h"
#include "daemon/front/memory/tensor.h"
#include "daemon/front/service.h"

enum { VISIT_BUFFER_BYTES = 64 << 10 }; /* libmicrohttpd's for a connection; bounds a request's headers */

/* What all of a server's visits share. */
struct site {
    struct service *service;
    struct endpoint endpoint;
    struct list visits;    /* the one that has been quiet for longest comes first */
    struct list leftovers; /* oldest first */
    size_t connections;    /* those in both lists */
    size_t unfreed_leftovers;
    size_t products; /* infer requests, which may outlive their visits */
    size_t accepted; /* visits whose product is accepted and not yet wholly answered */
    /* Has libmicrohttpd run soon. */
    void (*wake)(struct site *);
    /* Gives it a socket that is between two requests. */
    void (*adopt)(struct site *, int fd);
};

struct body_reader {
    /* Returns how many of the bytes it took: all, unless it has paused the visit. */
    size_t (*take)(struct body_reader *, const char *bytes, size_t count);
    /* The body is whole: reply or pause. It is called again after a resume. */
    void (*end)(struct body_reader *);
    /* The visit is over, answered or not, and must not be used again. */
    void (*leave)(struct body_reader *);
};

struct reply_body {
    char *text; /* from malloc */
    size_t text_bytes;
    const struct tensor *tensor; /* follows the text, and lasts until the reader leaves; may be NULL */
};

struct visit {
    struct site *site;
    struct MHD_Connection *connection;
    struct list_node in_site;
    bool closing;
    bool taken_over; /* its socket lives on in a leftover */

    struct visit_turn {
        bool begun, paused, accepted, queued;
        bool keep_alive;       /* the client expects to use the connection again */
        bool may_answer_early; /* it is a POST, so its reply has a body */
        bool overloaded;       /* that is its reply, which need not wait for the rest of the body */
        struct body_reader *reader;
        uint64_t body_limit_bytes; /* a longer body is not even skipped */
        uint64_t received_bytes;
        unsigned code; /* 0 until there is a reply */
        struct MHD_Response *response;
        struct reply_body body;
        enum budget_account account;
        size_t charged_bytes;
        uint64_t progress_ms, progress_bytes; /* the stall clock */
    } turn;
};

/* Replies, or sets the visit's reader. `model` is the name in the path, or NULL where it has none. */
typedef void route_fn(struct visit *visit, const char *model);
/* Does the same for any request, by finding its route. */
typedef void dispatch_fn(struct visit *visit, const char *method, const char *path);

/* NULL if the request has none of that name. */
const char *visit_header(const struct visit *visit, const char *name);
/* False unless the header is a count. */
bool visit_header_count(const struct visit *visit, const char *name, uint64_t *count);

/* A paused visit is not read, and neither stalls nor is closed to make room. */
void visit_pause(struct visit *visit);
void visit_resume(struct visit *visit);
/* From now on a drain waits for this visit. */
void visit_accept(struct visit *visit);

/* Each takes over its text or its JSON, where NULL means that memory ran out, and resumes the visit. Only
 * the first reply counts. visit_reply leaves the budget to the caller; the others see to it. */
void visit_reply(struct visit *visit, unsigned code, const char *type, struct reply_body body);
void visit_reply_text(struct visit *visit, unsigned code, const char *type, char *text);
void visit_reply_json(struct visit *visit, unsigned code, json_t *json);
/* With `code` 0, it is the one that fits the error. */
void visit_reply_error(struct visit *visit, unsigned code, const struct error *error);
/* The most that visit_reply allocates to send a body of `bytes`. */
size_t visit_block_bytes(const struct site *site, uint64_t bytes);
/* After the reply. */
void visit_add_header(struct visit *visit, const char *name, const char *value);

/* For the server. */

/* libmicrohttpd's later calls for a request: a piece of the body, or with no bytes its end. False closes. */
bool visit_advance(struct visit *visit, const char *bytes, size_t *count);
/* Once the route has seen the headers. Replies now if the body is better left unsent. False closes. */
bool visit_begin_body(struct visit *visit);
int visit_descriptor(const struct visit *visit);
void visit_note_progress(struct visit *visit);
/* Ends the request, and leaves the visit ready for the next. */
void visit_finish(struct visit *visit);
/* libmicrohttpd closes the connection when it next runs. */
void visit_hang_up(struct visit *visit);
/* Every so often: has the connection closed if its client has stalled or left. */
void visit_inspect(struct visit *visit);

#endif
