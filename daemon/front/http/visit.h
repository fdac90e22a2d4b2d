/* One HTTP connection and the request that is under way on it, as a route sees them. A route either replies
 * at once, and any body is skipped, or sets a reader, which replies later. Its carriers own the visit.
 * Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_VISIT_H
#define DAEMON_FRONT_HTTP_VISIT_H

#include <microhttpd.h>

#include "daemon/front/http/endpoint.h"
#include "daemon/front/http/reply.h"
#include "daemon/front/http/shed.h"

enum {
    VISIT_BUFFER_BYTES = 64 << 10,   /* libmicrohttpd's for a connection; bounds a request's headers */
    VISIT_PROGRESS_BYTES = 64 << 10, /* reset the stall clock */
};

/* What all of a server's visits share. */
struct site {
    struct service *service;
    struct endpoint endpoint;
    struct shed shed;
    struct list visits; /* the one that has been quiet for longest comes first */
    size_t connections; /* in that list */
    size_t products;    /* infer requests, which may outlive their visits */
    size_t accepted;    /* visits whose product is accepted and not yet wholly answered */
    /* Takes over a socket that is between two requests. */
    void (*adopt)(struct site *, int fd, uint64_t idle_since_ms);
    /* A carrier may have closed a descriptor. */
    void (*vacated)(struct site *);
};

struct body_room {
    struct tensor *tensor;
    size_t offset; /* the byte there is reserved */
};

struct body_reader {
    /* Returns how many of the bytes it took: all, unless it has paused the visit. */
    size_t (*take)(struct body_reader *, const char *bytes, size_t count);
    /* True if the next bytes may go straight into a tensor instead. `filled` must follow, and says how many
     * did. */
    bool (*find_room)(struct body_reader *, struct body_room *);
    void (*filled)(struct body_reader *, size_t count);
    /* The body is whole: reply or pause. It is called again after a resume. */
    void (*end)(struct body_reader *);
    /* The visit is over, answered or not, and must not be used again. */
    void (*leave)(struct body_reader *);
};

struct visit;

/* What moves a visit's bytes: libmicrohttpd, and then perhaps a detour. None of these ends the visit at once.
 */
struct carrier {
    void (*pause_changed)(struct visit *);
    void (*hang_up)(struct visit *);
    /* Every so often. False while it is the daemon that keeps the client waiting. */
    bool (*awaits_client)(struct visit *);
};

struct visit {
    struct site *site;
    struct carrier *carrier;
    int fd;                            /* the carrier's */
    struct MHD_Connection *connection; /* NULL once the library has let go */
    int copy_fd;                       /* the library's, in hand for a detour, or -1 */
    unsigned holders;                  /* carriers, past and present */
    struct list_node in_site;
    uint64_t idle_since_ms; /* the end of its last request; 0 before the first */
    bool closing;

    struct visit_turn {
        bool begun, paused, accepted, replying;
        bool is_post, is_http_1_0;
        bool keep_alive; /* the client expects to use the connection again */
        bool must_close; /* the daemon is stopping */
        bool overloaded; /* that is its reply, which need not wait for the rest of the body */
        struct body_reader *reader;
        uint64_t body_limit_bytes; /* a longer body is not even skipped */
        uint64_t received_bytes;
        enum discard_manner manner;
        struct reply reply;
        enum budget_account account;
        size_t charged_bytes;
        uint64_t progress_ms, progress_bytes; /* the stall clock */
    } turn;
};

/* Replies, or sets the visit's reader. `model` is the name in the path, or NULL where it has none. */
typedef void route_fn(struct visit *visit, const char *model);
/* Does the same for any request, by finding its route. */
typedef void dispatch_fn(struct visit *visit, const char *method, const char *path);

/* NULL if the request has none of that name. A reader can no longer ask. */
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

/* For the server and the carriers. */

/* With one holder. NULL if memory ran out. */
struct visit *visit_create(struct site *site, struct carrier *carrier, struct MHD_Connection *connection,
                           int fd);
/* The last one finishes and frees it. */
void visit_drop_holder(struct visit *visit);

/* Gives a piece of the body to the reader, or drops it if there is a reply. Returns how much was taken. */
size_t visit_offer(struct visit *visit, const char *bytes, size_t count);
/* Once the reply needs nothing of the reader's, and not from within a call to it. */
void visit_dismiss_reader(struct visit *visit);
/* Ends the request, and leaves the visit ready for the next. */
void visit_finish(struct visit *visit);
void visit_hang_up(struct visit *visit);

/* The stall clock. The second also adds to `received_bytes`. */
void visit_count_bytes(struct visit *visit, size_t bytes);
void visit_count_received(struct visit *visit, size_t bytes);
void visit_note_progress(struct visit *visit);
/* For the last `ms` or so, it was the daemon that kept the client waiting. */
void visit_excuse(struct visit *visit, uint64_t ms);
/* Every so often: has the connection closed if its client has stalled or left. */
void visit_inspect(struct visit *visit);

#endif
