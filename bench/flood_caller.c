#include "bench/flood_caller.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "proto/arithmetic.h"

enum { HEAD_BYTES = 2048, PIECE_BYTES = 256 << 10 };

/* The start of a reply: its head, and whatever of its body came in the same read. */
struct reply {
    char text[HEAD_BYTES + 1];
    const char *body;
    size_t buffered_bytes, body_bytes;
    bool ok;
};

void flood_fail(const char *what) {
    (void)fprintf(stderr, "flood: %s (errno: %s)\n", what, strerror(errno));
    _exit(1);
}

static bool is_http(const struct flood_target *target) {
    return target->address[0] != '/';
}

void flood_open(struct flood_caller *caller, const struct flood_target *target) {
    int fd = socket(is_http(target) ? AF_INET : AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), failed = 0;
    if (is_http(target)) {
        struct sockaddr_in address = {.sin_family = AF_INET,
                                      .sin_port = htons((uint16_t)strtoul(target->address, NULL, 10)),
                                      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        failed = connect(fd, (struct sockaddr *)&address, sizeof address);
    } else {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", target->address);
        failed = connect(fd, (struct sockaddr *)&address, sizeof address);
    }
    if (failed)
        flood_fail("cannot connect");
    *caller = (struct flood_caller){.target = target, .fd = fd};
}

static void send_request(const struct flood_caller *caller) {
    const struct flood_target *target = caller->target;
    for (size_t offset = 0; offset < target->request_bytes;) {
        ssize_t sent =
            send(caller->fd, target->request + offset, target->request_bytes - offset, MSG_NOSIGNAL);
        if (sent < 0)
            flood_fail("cannot send");
        offset += (size_t)sent;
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
    flood_open(&caller, target);
    send_request(&caller);
    read_head(&caller, &reply);
    target->result_bytes = reply.body_bytes;
    target->result = reply.ok && reply.body_bytes > 0 ? malloc(reply.body_bytes) : NULL;
    if (target->result == NULL)
        flood_fail(reply.text);
    memcpy(target->result, reply.body, reply.buffered_bytes);
    receive_all(&caller, target->result + reply.buffered_bytes, reply.body_bytes - reply.buffered_bytes);
    close(caller.fd);
}

bool flood_call(struct flood_caller *caller) {
    struct reply reply;
    send_request(caller);
    read_head(caller, &reply);
    if (reply.ok)
        check_result(caller, &reply);
    else
        check_refusal(caller, &reply);
    return reply.ok;
}
