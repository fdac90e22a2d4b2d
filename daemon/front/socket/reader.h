/* Turns a connection's incoming bytes into exchanges, and hands each to its op. Loop thread only. */
#ifndef DAEMON_FRONT_SOCKET_READER_H
#define DAEMON_FRONT_SOCKET_READER_H

#include "daemon/front/socket/line_memo.h"
#include "daemon/front/socket/read_buffer.h"
#include "daemon/front/transfer/discard.h"

struct connection;

struct reader {
    struct read_buffer buffer;
    struct line_memo memo;
    struct exchange *current;    /* its frame is not wholly read, so its reply cannot leave yet */
    uint64_t payload_left_bytes; /* of that frame, or with no `current` of one that was answered early */
    struct exchange *blocker;    /* the next frame waits until this is answered */
    struct long_line *parsing;   /* a worker is reading the buffer */
    struct lost_line *skipping;  /* the line that is coming found no memory */
    enum discard_manner manner;  /* of this frame */
    struct discard discard;      /* while active it has the socket, which so cannot be closed yet */
    bool hauling;                /* a worker is reading the payload */
    bool brisk;                  /* the last read of it found the socket well filled */
    bool header_first;    /* the next payload may well be refused, so little of it is read with its line */
    bool short_of_memory; /* the next frame waits until a reply has left */
    bool yielded;         /* its turn ended, perhaps with whole frames still in the buffer */
    bool at_end;          /* the client will send no more */
    bool finished;        /* no further frame will be read; whatever comes is dropped */
};

/* Whether the socket is another thread's to read, now or when its turn comes. */
static inline bool reader_is_away(const struct reader *reader) {
    return reader->discard.active || reader->hauling;
}

/* Makes one read. False if the connection is broken. */
MUST_CHECK bool reader_receive(struct connection *connection);

/* Takes frames from the buffer, for one turn and as far as the limits allow. */
void reader_advance(struct connection *connection);

/* Whether frames could be taken now, if the bytes were there. */
bool reader_may_advance(const struct connection *connection);
bool reader_is_mid_frame(const struct reader *reader);

/* Answers the frame being read, or else no frame, with `error`, after which the connection will close. */
void reader_abort(struct connection *connection, const struct error *error);

/* When the connection closes; and then once no worker is reading its buffer. */
void reader_close(struct connection *connection);
void reader_release(struct reader *reader);

#endif
