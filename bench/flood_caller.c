#include "bench/flood_caller.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "proto/arithmetic.h"
#include "proto/clock.h"

enum { HEAD_BYTES = 2048, PIECE_BYTES = 256 << 10 };

/* The start of a reply: its head, and whatever of its body came in the same read. */
struct reply {
    char text[HEAD_BYTES + 1];
    const char *body;
    size_t buffered_bytes, body_bytes;
    bool ok, closes;
};

void flood_fail(const char *what) {
    (void)fprintf(stderr, "flood: %s (errno: %s)\n", what, strerror(errno));
    _exit(1);
}

static bool is_http(const struct flood_target *target) {
    return target->address[0] != '/';
}

void flood_open(struct flood_caller *caller, const struct flood_target *target, enum flood_manner manner) {
    int fd = socket(is_http(target) ? AF_INET : AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), failed = 0;
    if (is_http(target)) {
        struct sockaddr_in address = {.sin_family = AF_INET,
                                      .sin_port = htons((uint16_t)strtoul(target->address, NULL, 10)),
                                      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        /* After a plain close, the kernel would go on to deliver what it has buffered. */
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
        failed = connect(fd, (struct sockaddr *)&address, sizeof address);
    } else {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", target->address);
        failed = connect(fd, (struct sockaddr *)&address, sizeof address);
    }
    if (failed)
        flood_fail("cannot connect");
    *caller = (struct flood_caller){.target = target, .manner = manner, .fd = fd};
}

static size_t send_some(const struct flood_caller *caller, size_t offset, size_t most_bytes, int flags) {
    const struct flood_target *target = caller->target;
    ssize_t sent = send(caller->fd, target->request + offset,
                        least(target->request_bytes - offset, most_bytes), flags | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN)
        flood_fail("cannot send");
    return sent < 0 ? 0 : (size_t)sent;
}

static void send_rest(const struct flood_caller *caller, size_t offset) {
    while (offset < caller->target->request_bytes)
        offset += send_some(caller, offset, SIZE_MAX, 0);
}

/* Returns how much it had sent. */
static size_t send_until_reply(const struct flood_caller *caller) {
    for (size_t offset = 0;;) {
        offset += send_some(caller, offset, PIECE_BYTES, MSG_DONTWAIT);
        struct pollfd socket = {.fd = caller->fd,
                                .events = offset < caller->target->request_bytes ? POLLIN | POLLOUT : POLLIN};
        if (poll(&socket, 1, -1) > 0 && (socket.revents & ~POLLOUT) != 0)
            return offset;
    }
}

static size_t receive(const struct flood_caller *caller, char *into, size_t bytes) {
    ssize_t got = recv(caller->fd, into, bytes, 0);
    if (got <= 0)
        flood_fail("a reply is cut short");
    return (size_t)got;
}

static void receive_all(const struct flood_caller *caller, char *into, size_t bytes) {
    for (size_t done = 0; done < bytes;)
        done += receive(caller, into + done, bytes - done);
}

static void read_head(const struct flood_caller *caller, struct reply *reply) {
    bool http = is_http(caller->target);
    const char *ending = http ? "\r\n\r\n" : "\n", *field = http ? "\nContent-Length:" : "\"bytes\":";
    const char *end = NULL;
    size_t bytes = 0;
    while (end == NULL) {
        bytes += receive(caller, reply->text + bytes, HEAD_BYTES - bytes);
        reply->text[bytes] = '\0';
        end = strstr(reply->text, ending);
    }
    reply->body = end + strlen(ending);
    reply->buffered_bytes = (size_t)(reply->text + bytes - reply->body);
    const char *length = strstr(reply->text, field), *good = http ? "HTTP/1.1 200" : "{\"ok\":true";
    reply->body_bytes = length != NULL && length < end ? strtoull(length + strlen(field), NULL, 10) : 0;
    const char *closing = strstr(reply->text, "\nConnection: close");
    reply->closes = closing != NULL && closing < end;
    reply->ok = strncmp(reply->text, good, strlen(good)) == 0;
    if (reply->buffered_bytes > reply->body_bytes)
        flood_fail("more came than one reply");
}

static void check_refusal(const struct flood_caller *caller, struct reply *reply) {
    size_t head_bytes = (size_t)(reply->body - reply->text);
    if (head_bytes + reply->body_bytes > HEAD_BYTES)
        flood_fail(reply->text);
    receive_all(caller, reply->text + head_bytes + reply->buffered_bytes,
                reply->body_bytes - reply->buffered_bytes);
    reply->text[head_bytes + reply->body_bytes] = '\0';
    if (strstr(reply->text, "\"code\":\"overloaded\"") == NULL)
        flood_fail(reply->text);
}

static void check_result(const struct flood_caller *caller, const struct reply *reply) {
    const struct flood_target *target = caller->target;
    bool same = reply->body_bytes == target->result_bytes &&
                memcmp(reply->body, target->result, reply->buffered_bytes) == 0;
    char piece[PIECE_BYTES];
    for (size_t done = reply->buffered_bytes; same && done < target->result_bytes;) {
        size_t got = receive(caller, piece, least(sizeof piece, target->result_bytes - done));
        same = memcmp(piece, target->result + done, got) == 0;
        done += got;
    }
    if (!same)
        flood_fail("a result changed under load");
}

void flood_learn_result(struct flood_target *target) {
    struct flood_caller caller;
    struct reply reply;
    flood_open(&caller, target, FLOOD_WRITES_FIRST);
    send_rest(&caller, 0);
    read_head(&caller, &reply);
    target->result_bytes = reply.body_bytes;
    target->result = reply.ok && reply.body_bytes > 0 ? malloc(reply.body_bytes) : NULL;
    if (target->result == NULL)
        flood_fail(reply.text);
    memcpy(target->result, reply.body, reply.buffered_bytes);
    receive_all(&caller, target->result + reply.buffered_bytes, reply.body_bytes - reply.buffered_bytes);
    close(caller.fd);
}

struct flood_call flood_call(struct flood_caller *caller) {
    struct flood_call call = {.began_ns = clock_now_ns()};
    size_t sent_bytes = 0;
    if (caller->manner != FLOOD_WRITES_FIRST) {
        sent_bytes = send_until_reply(caller);
        call.noticed_ns = clock_now_ns();
    }
    bool hangs_up = caller->manner == FLOOD_HANGS_UP && sent_bytes < caller->target->request_bytes;
    if (!hangs_up)
        send_rest(caller, sent_bytes);
    struct reply reply;
    read_head(caller, &reply);
    call.refused = !reply.ok;
    if (reply.ok)
        check_result(caller, &reply);
    else
        check_refusal(caller, &reply);
    call.ended_ns = clock_now_ns();
    if (hangs_up || reply.closes) {
        close(caller->fd);
        flood_open(caller, caller->target, caller->manner);
    }
    return call;
}
