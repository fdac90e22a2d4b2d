/* The socket to the daemon: a queue of frames to send, and their replies, which come in the same order.
 * Nothing here blocks, so a caller that pumps it can never deadlock against the daemon's pipeline limits.
 * It belongs to one client, and so to one thread at a time. */
#ifndef CLIENTS_C_CHANNEL_H
#define CLIENTS_C_CHANNEL_H

#include "clients/c/message.h"

enum { CHANNEL_FDS_MAX = 8 };

/* One request and its reply. Its sender sets the first group, and keeps it in place while it is `open`. */
struct exchange {
    const void *payload;
    size_t payload_bytes;
    void *reply_payload; /* for the reply's payload; one that does not fit is dropped */
    size_t reply_capacity;
    /* Called for a reply that is no error; `reply` lasts for the call. A failure leaves its message in
     * mmd_last_error. May be NULL. */
    mmd_status (*on_reply)(struct exchange *, struct scan reply);
    bool detached; /* it came from malloc, and nobody waits for it: the channel frees it */

    bool open;
    mmd_status status; /* once it is not open */
    char *message;     /* of a failure; NULL if memory ran out */

    bool answered;
    size_t sent_bytes;
    void *payload_copy;
    struct exchange *next;
    struct message request; /* set by the sender too; last, as most of it stays untouched */
};

struct channel {
    int fd;
    bool early_refusals; /* as MMD_EARLY_REFUSALS */
    bool ended, unwritable;
    char end_reason[ERROR_MESSAGE_BYTES];

    struct exchange *first, *last; /* the open ones */
    struct exchange *sending;      /* the first of them that is not wholly sent */
    size_t filler_bytes;           /* goes before it, to complete the frame of a request that has ended */

    char *input;
    size_t input_capacity, input_start, input_end;
    uint64_t payload_left; /* of the reply being read */
    size_t payload_offset;
    int fds[CHANNEL_FDS_MAX]; /* received, and not yet taken */
    size_t fd_count;
};

/* Takes over a connected socket. */
MUST_CHECK mmd_status channel_open(struct channel *channel, int fd);
/* Closes only this process's descriptors. */
void channel_close(struct channel *channel);

/* Queues an exchange, and sends what the socket takes. */
void channel_send(struct channel *channel, struct exchange *exchange);
/* Sends and receives what it can. */
void channel_pump(struct channel *channel);
/* Ends the connection, and each unanswered exchange with MMD_DISCONNECTED. */
void channel_end(struct channel *channel, const char *reason);

static inline bool channel_wants_to_write(const struct channel *channel) {
    return (channel->sending != NULL || channel->filler_bytes != 0) && !channel->unwritable;
}

static inline bool exchange_is_half_sent(const struct exchange *exchange) {
    return exchange->open && exchange->sent_bytes < exchange->request.bytes + exchange->payload_bytes;
}

/* The oldest descriptor received, now the caller's; -1 if there is none. */
int channel_take_fd(struct channel *channel);

/* Stops using an open exchange's two payloads, by copying what is still to be sent. */
void channel_abandon(struct channel *channel, struct exchange *exchange);

/* A finished exchange's status, with its message moved to mmd_last_error. */
mmd_status exchange_outcome(struct exchange *exchange);

#endif
