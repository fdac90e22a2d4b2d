#include "daemon/front/socket/roster.h"

#include <inttypes.h>
#include <limits.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/front/socket/connection.h"
#include "daemon/front/socket/peer.h"

enum { GUESTS_MAX = 16, SPARE_FDS = 128 };

static struct connection *connection_at(struct list_node *node) {
    return node == NULL ? NULL : CONTAINER_OF(node, struct connection, in_roster);
}

static int descriptor_limit(void) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur < INT_MAX ? (int)limit.rlim_cur : INT_MAX;
}

void roster_init(struct roster *roster, struct service *service, gid_t admin_group,
                 void (*emptied)(struct roster *)) {
    int descriptors = descriptor_limit();
    *roster = (struct roster){.service = service,

                              .admin_group = admin_group,
                              .fd_limit = descriptors,
                              .spare_fds = descriptors / 4 < SPARE_FDS ? descriptors / 4 : SPARE_FDS,
                              .emptied = emptied};
}

/* A new descriptor is the lowest one free, so a high number means that all below it are taken. */
static bool has_room(const struct roster *roster, int fd) {
    return roster->member_count < roster->service->options->limits.connections &&
           fd < roster->fd_limit - roster->spare_fds;
}

static bool explain_no_room(const struct roster *roster, struct error *error) {
    uint64_t limit = roster->service->options->limits.connections;
    if (roster->member_count >= limit)
        error_set(error, STATUS_OVERLOADED,
                  "all %" PRIu64 " of limits.connections are in use; try again shortly, or raise the limit",
                  limit);
    else
        error_set(error, STATUS_OVERLOADED,
                  "the daemon is short of descriptors with %zu connections; try again shortly, or raise its "
                  "RLIMIT_NOFILE",
                  roster->member_count);
    log_line(LEVEL_WARNING, "refused a connection: %s", error->message);
    return false;
}

static void enlist(struct connection *connection) {
    struct roster *roster = connection->roster;
    list_append(connection->guest ? &roster->guests : &roster->members, &connection->in_roster);
    ++*(connection->guest ? &roster->guest_count : &roster->member_count);
}

void roster_remove(struct connection *connection) {
    struct roster *roster = connection->roster;
    list_remove(connection->guest ? &roster->guests : &roster->members, &connection->in_roster);
    --*(connection->guest ? &roster->guest_count : &roster->member_count);
}

void roster_turn_away(struct roster *roster, int fd) {
    struct error error;
    struct text line;
    explain_no_room(roster, &error);
    request_count_refusal(NULL, service_catalog(roster->service), error.status);
    text_init(&line);
    text_add(&line, "{");
    text_add_failure(&line, &error);
    text_add(&line, "}\n");
    send(fd, line.data, line.bytes, MSG_NOSIGNAL);
    text_free(&line);
    close(fd);
}

/* The oldest guest that has had its answer; failing that, if `silent_too`, the oldest that has said nothing.
 */
static struct connection *find_guest_to_evict(const struct roster *roster, bool silent_too) {
    struct connection *silent = NULL;
    for (struct list_node *node = roster->guests.first; node != NULL; node = node->next) {
        struct connection *guest = connection_at(node);
        if (guest->reader.finished && guest->queue.count <= 1)
            return guest;
        if (silent_too && silent == NULL && guest->deadline == DEADLINE_GUEST)
            silent = guest;
    }
    return silent;
}

static void refuse_guest(struct connection *guest) {
    struct error error;
    explain_no_room(guest->roster, &error);
    reader_abort(guest, &error);
}

static bool make_room_for_guest(struct roster *roster, int fd, bool admin) {
    /* Guests leave half of the spare descriptors to the others that need them. */
    if (roster->guest_count < GUESTS_MAX && fd < roster->fd_limit - roster->spare_fds / 2)
        return true;
    struct connection *guest = find_guest_to_evict(roster, admin);
    if (guest == NULL)
        return false;
    if (!guest->reader.finished)
        refuse_guest(guest);
    connection_stop(guest);
    return true;
}

void roster_admit(struct roster *roster, int fd) {
    bool guest = !has_room(roster, fd);
    bool admin = guest && peer_is_admin(fd, roster->admin_group);
    struct connection *connection = NULL;
    if (!guest || make_room_for_guest(roster, fd, admin))
        connection = connection_open(roster, fd, guest);
    if (connection == NULL) {
        roster_turn_away(roster, fd);
        return;
    }
    roster->unfreed_count++;
    enlist(connection);
    if (guest && !admin)
        refuse_guest(connection);
}

bool roster_allows(struct connection *connection, enum frame_op op, struct error *error) {
    if (connection->guest && has_room(connection->roster, connection->fd)) {
        roster_remove(connection);
        connection->guest = false;
        enlist(connection);
    }
    return !connection->guest || op == OP_RELOAD || op == OP_PUT || op == OP_REVERT ||
           explain_no_room(connection->roster, error);
}

static struct connection *first_connection(const struct roster *roster) {
    return connection_at(roster->members.first != NULL ? roster->members.first : roster->guests.first);
}

static struct connection *next_connection(const struct connection *connection) {
    struct list_node *next = connection->in_roster.next;
    return connection_at(next != NULL || connection->guest ? next : connection->roster->guests.first);
}

void roster_count_debts(struct roster *roster) {
    for (struct connection *each = first_connection(roster); each != NULL; each = next_connection(each)) {
        for (struct exchange *exchange = each->queue.first; exchange != NULL; exchange = exchange->next) {
            roster->owed_count += exchange->accepted && !exchange->owed;
            exchange->owed = exchange->accepted;
        }
    }
}

void roster_settle_debt(struct roster *roster) {
    if (--roster->owed_count == 0)
        roster->emptied(roster);
}

void roster_note_freed(struct roster *roster) {
    if (--roster->unfreed_count == 0)
        roster->emptied(roster);
}

void roster_fail_all(struct roster *roster, const struct error *error) {
    for (struct connection *each = first_connection(roster); each != NULL; each = next_connection(each))
        connection_fail(each, error);
}

void roster_stop_all(struct roster *roster) {
    for (struct connection *each = first_connection(roster); each != NULL; each = first_connection(roster))
        connection_stop(each);
}
