#include "clients/c/channel.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/arithmetic.h"

enum { INPUT_BYTES = 32 << 10, LINE_BYTES_MAX = 64 << 20, FILLER_BYTES = 256 << 10 };

mmd_status channel_open(struct channel *channel, int fd) {
    channel->fd = fd;
    channel->input_capacity = INPUT_BYTES;
    channel->input = malloc(INPUT_BYTES);
    return channel->input != NULL ? MMD_OK : FAIL(MMD_NO_RESOURCES, "out of memory for a connection");
}

static void finish_first(struct channel *channel) {
    struct exchange *exchange = channel->first;
    channel->first = exchange->next;
    exchange->open = false;
    free(exchange->payload_copy);
    free(exchange->request.long_text);
    if (exchange->detached) {
        free(exchange->message);
        free(exchange);
    }
}

static void set_failure(struct exchange *exchange, mmd_status status, const char *message) {
    free(exchange->message);
    exchange->status = status;
    exchange->message = strdup(message);
}

static void fail_unanswered(struct channel *channel) {
    channel->sending = NULL;
    channel->filler_bytes = 0;
    while (channel->first != NULL) {
        if (!channel->first->answered)
            set_failure(channel->first, MMD_DISCONNECTED, channel->end_reason);
        finish_first(channel);
    }
}

void channel_end(struct channel *channel, const char *reason) {
    if (channel->ended)
        return;
    channel->ended = true;
    /* The daemon says why before it closes, so its last refusal may be the cause. */
    char refusal[ERROR_MESSAGE_BYTES / 2];
    (void)snprintf(refusal, sizeof refusal, "%.*s", (int)sizeof refusal - 1, channel->end_reason);
    (void)snprintf(channel->end_reason, sizeof channel->end_reason, "%s; connect again%s%s", reason,
                   refusal[0] != '\0' ? ". Its last answer was: " : "", refusal);
    shutdown(channel->fd, SHUT_RDWR);
    fail_unanswered(channel);
}

void channel_close(struct channel *channel) {
    fail_unanswered(channel);
    while (channel->fd_count > 0)
        close(channel_take_fd(channel));
    close(channel->fd);
    free(channel->input);
}

/* The daemon may refuse a request before it has all of it; the rest, or as many bytes, must still be sent. */
static void finish_if_whole(struct channel *channel) {
    struct exchange *first = channel->first;
    if (first == NULL || !first->answered)
        return;
    if (first == channel->sending) {
        if (!channel->early_refusals || first->status != MMD_OVERLOADED ||
            first->sent_bytes < first->request.bytes)
            return;
        channel->filler_bytes = first->request.bytes + first->payload_bytes - first->sent_bytes;
        channel->sending = first->next;
    }
    finish_first(channel);
}

/* Returns how many bytes the socket took. */
static size_t transmit(struct channel *channel, struct iovec *parts, size_t count) {
    ssize_t sent = sendmsg(channel->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count},
                           MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0)
        return (size_t)sent;
    if (errno == EPIPE || errno == ECONNRESET)
        channel->unwritable = true; /* replies may still wait to be read */
    else if (errno != EAGAIN && errno != EINTR)
        channel_end(channel, strerror(errno));
    return 0;
}

/* This and the next are false once the socket takes no more. */
static bool send_filler(struct channel *channel) {
    static char zeros[FILLER_BYTES]; /* never written; as a constant it would take room in the file */
    struct iovec part = {zeros, least(sizeof zeros, channel->filler_bytes)};
    size_t sent = transmit(channel, &part, 1);
    channel->filler_bytes -= sent;
    return sent == part.iov_len;
}

static bool send_some(struct channel *channel) {
    struct exchange *exchange = channel->sending;
    size_t line_bytes = exchange->request.bytes, sent_bytes = exchange->sent_bytes;
    size_t line_sent = least(sent_bytes, line_bytes), payload_sent = sent_bytes - line_sent;
    char *line = exchange->request.long_text != NULL ? exchange->request.long_text : exchange->request.text;
    struct iovec parts[2] = {{line + line_sent, line_bytes - line_sent}};
    if (exchange->payload_bytes != 0)
        parts[1] =
            (struct iovec){(char *)exchange->payload + payload_sent, exchange->payload_bytes - payload_sent};

    size_t sent = transmit(channel, parts, COUNT_OF(parts));
    if (sent == 0)
        return false;
    exchange->sent_bytes += sent;
    if (exchange->sent_bytes < line_bytes + exchange->payload_bytes)
        return false;
    channel->sending = exchange->next;
    finish_if_whole(channel);
    return true;
}

static void send_all(struct channel *channel) {
    while (channel_wants_to_write(channel) &&
           (channel->filler_bytes != 0 ? send_filler(channel) : send_some(channel))) {
    }
}

void channel_send(struct channel *channel, struct exchange *exchange) {
    free(exchange->message);
    exchange->message = NULL;
    exchange->open = true;
    exchange->answered = false;
    exchange->sent_bytes = 0;
    exchange->payload_copy = NULL;
    exchange->next = NULL;
    *(channel->first != NULL ? &channel->last->next : &channel->first) = exchange;
    channel->last = exchange;
    if (channel->sending == NULL)
        channel->sending = exchange;
    if (channel->ended)
        fail_unanswered(channel);
    send_all(channel);
}

void channel_abandon(struct channel *channel, struct exchange *exchange) {
    exchange->reply_payload = NULL;
    size_t line_bytes = exchange->request.bytes;
    size_t payload_sent = exchange->sent_bytes > line_bytes ? exchange->sent_bytes - line_bytes : 0;
    if (!exchange->open || exchange->payload_copy != NULL || payload_sent == exchange->payload_bytes)
        return;
    exchange->payload_bytes -= payload_sent;
    exchange->sent_bytes -= payload_sent;
    exchange->payload_copy = malloc(exchange->payload_bytes);
    if (exchange->payload_copy == NULL) {
        channel_end(channel, "out of memory for the rest of an abandoned request");
        return;
    }
    memcpy(exchange->payload_copy, (const char *)exchange->payload + payload_sent, exchange->payload_bytes);
    exchange->payload = exchange->payload_copy;
}

mmd_status exchange_outcome(struct exchange *exchange) {
    if (exchange->status == MMD_OK)
        return MMD_OK;
    failure_describe("%s", exchange->message != NULL ? exchange->message : mmd_status_name(exchange->status));
    free(exchange->message);
    exchange->message = NULL;
    return exchange->status;
}

int channel_take_fd(struct channel *channel) {
    if (channel->fd_count == 0)
        return -1;
    int fd = channel->fds[0];
    memmove(channel->fds, channel->fds + 1, --channel->fd_count * sizeof fd);
    return fd;
}

static void keep_fds(struct channel *channel, struct msghdr *header) {
    for (struct cmsghdr *part = CMSG_FIRSTHDR(header); part != NULL; part = CMSG_NXTHDR(header, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
            if (channel->fd_count < CHANNEL_FDS_MAX)
                channel->fds[channel->fd_count++] = fd;
            else
                close(fd);
        }
    }
}

static size_t receive(struct channel *channel, void *into, size_t bytes) {
    union {
        struct cmsghdr alignment;
        char bytes[CMSG_SPACE(CHANNEL_FDS_MAX * sizeof(int))];
    } control;
    struct iovec part = {into, bytes};
    struct msghdr header = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t got = recvmsg(channel->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got > 0) {
        keep_fds(channel, &header);
        return (size_t)got;
    }
    if (got == 0 || errno == ECONNRESET)
        channel_end(channel, "the daemon closed the connection");
    else if (errno != EAGAIN && errno != EINTR)
        channel_end(channel, strerror(errno));
    return 0;
}

static void advance_payload(struct channel *channel, size_t bytes) {
    channel->payload_offset += bytes;
    channel->payload_left -= bytes;
    if (channel->payload_left == 0) {
        channel->first->answered = true;
        finish_if_whole(channel);
    }
}

static void read_line(struct channel *channel, struct scan reply) {
    struct exchange *exchange = channel->first;
    mmd_status status = message_status(reply);
    struct scan bytes = scan_member(reply, "bytes");
    channel->payload_offset = 0;
    channel->end_reason[0] = '\0';
    if (status == MMD_PROTOCOL || (scan_found(bytes) && !scan_count(bytes, &channel->payload_left))) {
        if (exchange != NULL) {
            set_failure(exchange, MMD_PROTOCOL, "the reply is not matmuld's; is this the right socket?");
            exchange->answered = true;
        }
        channel_end(channel, "the peer does not speak matmuld's protocol");
        return;
    }
    if (status != MMD_OK)
        scan_text(scan_member(scan_member(reply, "error"), "message"), channel->end_reason,
                  sizeof channel->end_reason);
    if (exchange == NULL || exchange->answered || channel->filler_bytes != 0) {
        channel_end(channel, "the daemon ended the connection");
        return;
    }

    exchange->status = status;
    if (status != MMD_OK)
        set_failure(exchange, status, channel->end_reason);
    else if (exchange->on_reply != NULL && (status = exchange->on_reply(exchange, reply)) != MMD_OK)
        set_failure(exchange, status, mmd_last_error());
    if (channel->ended)
        return;
    if (channel->payload_left > exchange->reply_capacity)
        exchange->reply_payload = NULL;
    advance_payload(channel, 0);
}

static void read_buffered(struct channel *channel) {
    while (!channel->ended && channel->input_start != channel->input_end) {
        const char *at = channel->input + channel->input_start;
        size_t bytes = channel->input_end - channel->input_start;
        if (channel->payload_left != 0) {
            bytes = least(bytes, channel->payload_left);
            if (channel->first->reply_payload != NULL)
                memcpy((char *)channel->first->reply_payload + channel->payload_offset, at, bytes);
            channel->input_start += bytes;
            advance_payload(channel, bytes);
            continue;
        }
        const char *newline = memchr(at, '\n', bytes);
        if (newline == NULL)
            return;
        channel->input_start += (size_t)(newline - at) + 1;
        if (newline - at > 1)
            read_line(channel, (struct scan){at, newline});
    }
}

static bool make_room(struct channel *channel) {
    channel->input_end -= channel->input_start;
    memmove(channel->input, channel->input + channel->input_start, channel->input_end);
    channel->input_start = 0;
    if (channel->input_end < channel->input_capacity)
        return true;
    size_t capacity = 2 * channel->input_end;
    char *grown = capacity != 0 && capacity <= LINE_BYTES_MAX ? realloc(channel->input, capacity) : NULL;
    if (grown == NULL) {
        channel_end(channel, "a reply's line is too long to hold");
        return false;
    }
    channel->input = grown;
    channel->input_capacity = capacity;
    return true;
}

void channel_pump(struct channel *channel) {
    send_all(channel);
    if (channel->ended)
        return;
    if (channel->payload_left != 0 && channel->first->reply_payload != NULL) {
        char *into = (char *)channel->first->reply_payload + channel->payload_offset;
        size_t got = receive(channel, into, channel->payload_left);
        if (got != 0)
            advance_payload(channel, got);
    } else if (make_room(channel)) {
        channel->input_end += receive(channel, channel->input + channel->input_end,
                                      channel->input_capacity - channel->input_end);
        read_buffered(channel);
    }
}
