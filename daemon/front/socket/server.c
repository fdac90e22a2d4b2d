#include "daemon/front/socket/server.h"

#include <stdlib.h>

#include "daemon/front/shm/rings.h"
#include "daemon/front/socket/listener.h"
#include "daemon/front/socket/peer.h"

struct callback {
    server_done_fn *call;
    void *context;
};

struct server {
    struct roster roster;
    struct listener listener;
    struct letter review; /* looks, on a turn of its own, whether a drain or a stop is complete */
    bool review_posted, failed, rings_draining, listener_closed;
    struct callback drained, stopped;
};

static void on_review(struct letter *review) {
    struct server *server = CONTAINER_OF(review, struct server, review);
    struct callback due = {0};
    server->review_posted = false;
    if (server->listener_closed && server->roster.unfreed_count == 0 && !server->rings_draining) {
        due = server->stopped;
        free(server);
    } else if (server->roster.owed_count == 0 && (!server->rings_draining || server->failed)) {
        due = server->drained;
        server->drained = (struct callback){0};
    }
    if (due.call != NULL)
        due.call(due.context);
}

static void review_soon(struct server *server) {
    if (server->review_posted || (server->drained.call == NULL && !server->listener_closed))
        return;
    server->review_posted = true;
    mailbox_post(server->roster.service->mailbox, &server->review);
}

static void on_roster_emptied(struct roster *roster) {
    review_soon(CONTAINER_OF(roster, struct server, roster));
}

static void on_rings_drained(void *context) {
    struct server *server = context;
    server->rings_draining = false;
    review_soon(server);
}

static void on_listener_closed(struct listener *listener) {
    struct server *server = CONTAINER_OF(listener, struct server, listener);
    server->listener_closed = true;
    review_soon(server);
}

bool server_check(const struct options *options, struct error *error) {
    gid_t admin_group = PEER_NO_GROUP;
    return peer_find_group("admin_group", options->admin_group, &admin_group, error) &&
           socket_file_check(options, error);
}

bool server_start(struct service *service, int inherited_fd, struct server **server, struct error *error) {
    gid_t admin_group = PEER_NO_GROUP;
    if (!peer_find_group("admin_group", service->options->admin_group, &admin_group, error))
        return false;
    struct server *made = calloc(1, sizeof *made);
    if (made == NULL)
        return budget_host_exhausted(error);
    made->review.deliver = on_review;
    roster_init(&made->roster, service, admin_group, on_roster_emptied);
    if (!listener_open(&made->listener, &made->roster, inherited_fd, error)) {
        free(made);
        return false;
    }
    *server = made;
    return true;
}

void server_fail(struct server *server, const struct error *error) {
    server->failed = true;
    if (server->roster.service->rings != NULL)
        rings_fail(server->roster.service->rings);
    roster_fail_all(&server->roster, error);
    review_soon(server);
}

void server_drain(struct server *server, server_done_fn *drained, void *context) {
    const struct service *service = server->roster.service;
    bool first = server->drained.call == NULL && !server->failed;
    server->drained = (struct callback){drained, context};
    listener_step_back(&server->listener);
    roster_count_debts(&server->roster);
    if (first && service->rings != NULL && service->engine != NULL) {
        server->rings_draining = true;
        rings_drain(service->rings, on_rings_drained, server);
    }
    review_soon(server);
}

void server_stop(struct server *server, server_done_fn *stopped, void *context) {
    server->drained = (struct callback){0};
    server->stopped = (struct callback){stopped, context};
    listener_close(&server->listener, on_listener_closed);
    roster_stop_all(&server->roster);
}

size_t server_connections(const struct server *server) {
    return server->roster.member_count;
}
