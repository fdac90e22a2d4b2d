/* Reads and drops refused payloads on libuv's workers, for the socket and for HTTP. In an overload most bytes
 * that arrive are of this kind. So while accepted work is under way, dropping them gets only
 * limits.skip_percent of the cores, which also holds back senders that try again at once. Payloads take
 * turns, in lines that keep other clients from waiting behind those. Called, and calls back, on the loop
 * thread. */
#ifndef DAEMON_FRONT_TRANSFER_DISCARD_H
#define DAEMON_FRONT_TRANSFER_DISCARD_H

#include <uv.h>

#include "daemon/core/list.h"
#include "daemon/front/transfer/allowance.h"

enum { DISCARD_LEAST_BYTES = 128 << 10 }; /* fewer cost the loop less to drop than to hand over */

struct service;

/* How a request came: at once after its connection's last, after a pause, or on a new connection. */
enum discard_manner { DISCARD_HASTY, DISCARD_PATIENT, DISCARD_NEW, DISCARD_MANNERS };

/* The service owns it. */
struct discard_queue {
    struct service *service;
    struct list tails; /* the ends of payloads, which the kernel may hold whole, in front of a next request */
    struct list lines[DISCARD_MANNERS]; /* served in rotation; after its first few turns a payload is hasty */
    enum discard_manner last_served;
    size_t running;
    uint64_t cores;
    struct allowance allowance;
    uv_timer_t pause;
};

/* One turn at one socket. Its holder owns it, keeps it for the payload's later turns, and leaves it in place
 * while it is `active`. */
struct discard {
    /* Set by the holder. */
    void (*done)(struct discard *);
    int buffer_bytes; /* unless 0, the socket's SO_RCVBUF from the first turn on */

    bool active;

    /* For `done`. */
    uint64_t dropped_bytes; /* may be fewer than asked for: a slow client holds a worker only briefly */
    uint64_t waited_ms;     /* for its turn, which is no fault of the client's */
    bool at_end;

    struct discard_queue *queue;
    struct list *line;
    struct list_node in_line;
    uv_work_t work;
    int fd;
    bool running, charged;
    uint64_t turns, wanted_bytes, queued_ms, spent_ns;
};

void discard_queue_open(struct discard_queue *queue, struct service *service);
/* Once no discard is active. */
void discard_queue_close(struct discard_queue *queue);

/* `idle_since_ms` is when the connection's last request ended, or 0. */
enum discard_manner discard_manner_of(uint64_t idle_since_ms, uint64_t now_ms);

/* `bytes` are left of the payload. Until `done`, nobody else may read or close `fd`, which does not block. */
void discard_start(struct discard *job, struct discard_queue *queue, int fd, uint64_t bytes,
                   enum discard_manner manner);
/* Withdraws it if it still waits. If it stays `active`, `done` follows within a turn. */
void discard_cancel(struct discard *job);

#endif
