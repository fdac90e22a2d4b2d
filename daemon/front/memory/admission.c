#include "daemon/front/memory/admission.h"

#include <inttypes.h>
#include <malloc.h>

enum {
    SHORT_BYTES = 64 << 10,
    RETRY_MS = 10, /* how often deadlines are looked at */
};

void admission_open(struct admission *admission, uv_loop_t *loop, uint64_t limit_bytes) {
    *admission = (struct admission){.budget = {.limit_bytes = limit_bytes}};
    admission->quota.limit[RESOURCE_MEMORY] = limit_bytes - budget_margin_bytes(&admission->budget);
    uv_timer_init(loop, &admission->timer);
    /* Left to adapt, glibc keeps freed blocks of up to 32 MiB for each thread, which no count would show. */
    mallopt(M_MMAP_THRESHOLD, 96 << 10);
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
}

void admission_close(struct admission *admission) {
    uv_close((uv_handle_t *)&admission->timer, NULL);
}

/* The pool's partly used slabs need a second margin. */
uint64_t admission_most_bytes(const struct admission *admission) {
    return least(quota_most(&admission->quota, RESOURCE_MEMORY),
                 admission->quota.limit[RESOURCE_MEMORY] - budget_margin_bytes(&admission->budget));
}

bool admission_could_hold(const struct admission *admission, uint64_t bytes, struct error *error) {
    return bytes <= admission_most_bytes(admission) ||
           error_set(error, STATUS_TOO_LARGE,
                     "this needs %" PRIu64 " bytes of memory, and one request may have %" PRIu64
                     " of limits.memory_bytes (%" PRIu64 "); ask for less at a time, or raise the limit",
                     bytes, admission_most_bytes(admission), admission->budget.limit_bytes);
}

static void on_timer(uv_timer_t *timer);

static void serve_soon(struct admission *admission) {
    if (admission->waiting_count > 0)
        uv_timer_start(&admission->timer, on_timer, 0, RETRY_MS);
}

void admission_charge(struct admission *admission, struct user *user, int64_t bytes) {
    quota_add(user, RESOURCE_MEMORY, bytes);
    admission->budget.used_bytes += (uint64_t)bytes;
    if (bytes < 0)
        serve_soon(admission);
}

bool admission_has_room(const struct admission *admission, const struct user *user, uint64_t bytes) {
    return admission->waiting_count == 0 && quota_allows(user, RESOURCE_MEMORY, bytes) &&
           budget_has_room(&admission->budget, bytes);
}

static uint64_t tensor_bytes(const struct tensor *tensor, bool held_only) {
    return held_only && tensor->chunk_count == 0 ? 0 : round_up(tensor->bytes, POOL_PAGE_BYTES);
}

static uint64_t total_bytes(const struct reservation *reservation, uint64_t heap_bytes, bool held_only) {
    return heap_bytes + tensor_bytes(&reservation->body, held_only) +
           tensor_bytes(&reservation->results[0], held_only) +
           tensor_bytes(&reservation->results[1], held_only);
}

void reservation_settle(struct reservation *reservation, uint64_t heap_bytes) {
    uint64_t bytes = total_bytes(reservation, heap_bytes, true);
    quota_add(reservation->user, RESOURCE_MEMORY, (int64_t)(bytes - reservation->held_bytes));
    reservation->admission->budget.used_bytes += heap_bytes - reservation->heap_bytes;
    if (bytes < reservation->held_bytes)
        serve_soon(reservation->admission);
    reservation->held_bytes = bytes;
    reservation->heap_bytes = heap_bytes;
}

/* Takes all that is wanted. After a failure it keeps only a body that it had before. */
static enum grant take(struct reservation *reservation, struct error *error) {
    struct admission *admission = reservation->admission;
    uint64_t heap_bytes = reservation->wanted_heap_bytes;
    bool had_body = reservation->body.chunk_count > 0;
    enum grant grant = tensor_take(&reservation->body, admission->pool, error);
    for (size_t i = 0; i < COUNT_OF(reservation->results) && grant == GRANT_GIVEN; i++)
        grant = tensor_take(&reservation->results[i], admission->pool, error);
    if (grant == GRANT_GIVEN && heap_bytes > reservation->heap_bytes &&
        !pool_make_room(admission->pool, &admission->budget, heap_bytes - reservation->heap_bytes))
        grant = GRANT_LATER;
    if (grant != GRANT_GIVEN) {
        if (!had_body)
            tensor_release(&reservation->body);
        tensor_release(&reservation->results[0]);
        tensor_release(&reservation->results[1]);
    }
    reservation_settle(reservation, grant == GRANT_GIVEN ? heap_bytes : reservation->heap_bytes);
    return grant;
}

static enum grant refuse_for_now(const struct reservation *reservation, const char *cause,
                                 struct error *error) {
    error_set(error, STATUS_OVERLOADED,
              "this needs %" PRIu64 " bytes of memory, and limits.memory_bytes (%" PRIu64
              ") %s; try again shortly",
              total_bytes(reservation, reservation->wanted_heap_bytes, false),
              reservation->admission->budget.limit_bytes, cause);
    return GRANT_REFUSED;
}

/* Whether it would fit if nothing were left but the regions and, with `waiters`, what those hold who wait. */
static bool could_fit(const struct reservation *reservation, uint64_t bytes, bool waiters) {
    const uint64_t *held = reservation->user->held, *used = reservation->admission->quota.used;
    return quota_rule(bytes + held[RESOURCE_REGION_BYTES] + (waiters ? held[RESOURCE_WAITERS_BYTES] : 0),
                      bytes + used[RESOURCE_REGION_BYTES] + (waiters ? used[RESOURCE_WAITERS_BYTES] : 0),
                      reservation->admission->quota.limit[RESOURCE_MEMORY]);
}

/* Regions last for as long as their clients like, so nobody waits for them: that would hold up the rest. */
static enum grant take_if_fair(struct reservation *reservation, struct error *error) {
    uint64_t bytes = total_bytes(reservation, reservation->wanted_heap_bytes, false);
    if (quota_allows(reservation->user, RESOURCE_MEMORY, bytes - least(bytes, reservation->held_bytes)))
        return take(reservation, error);
    if (could_fit(reservation, bytes, false))
        return GRANT_LATER;
    return refuse_for_now(reservation, "has no such room beside the regions", error);
}

enum grant reservation_acquire(struct reservation *reservation, uint64_t heap_bytes, bool alone,
                               uint64_t wait_ms, struct error *error) {
    struct admission *admission = reservation->admission;
    uint64_t bytes = total_bytes(reservation, heap_bytes, false);
    reservation->wanted_heap_bytes = heap_bytes;
    if (bytes == 0 && reservation->held_bytes == 0)
        return GRANT_GIVEN;
    if (!admission_could_hold(admission, bytes, error))
        return GRANT_REFUSED;
    /* One that holds memory already goes ahead too, since those that wait may need it to finish. */
    bool under_way = reservation->held_bytes > 0;
    enum grant grant = GRANT_LATER;
    if (bytes <= reservation->held_bytes || (alone && bytes <= SHORT_BYTES))
        grant = take(reservation, error);
    else if (admission->waiting_count == 0 || under_way)
        grant = take_if_fair(reservation, error);
    if (grant != GRANT_LATER)
        return grant;
    /* The last of those to wait is served first, so they cannot deadlock if it needs none of their memory. */
    if (wait_ms == 0 || (under_way && !could_fit(reservation, bytes, true)))
        return refuse_for_now(reservation, "is taken by requests under way", error);
    reservation->deadline_ms = uv_now(admission->timer.loop) + wait_ms;
    (under_way ? list_prepend : list_append)(&reservation->user->waiting, &reservation->in_user);
    admission->waiting_count++;
    reservation->waiting_with_bytes = reservation->held_bytes;
    quota_add(reservation->user, RESOURCE_WAITERS_BYTES, (int64_t)reservation->waiting_with_bytes);
    serve_soon(admission);
    return GRANT_LATER;
}

void reservation_cancel(struct reservation *reservation) {
    list_remove(&reservation->user->waiting, &reservation->in_user);
    reservation->admission->waiting_count--;
    quota_add(reservation->user, RESOURCE_WAITERS_BYTES, -(int64_t)reservation->waiting_with_bytes);
}

static void decide(struct reservation *reservation, const struct error *error) {
    reservation_cancel(reservation);
    reservation->decided(reservation, error);
}

/* Of the users who wait and have not been passed over. */
static struct user *user_holding_least(const struct quota *quota) {
    struct user *best = NULL;
    for (struct list_node *node = quota->users.first; node != NULL; node = node->next) {
        struct user *user = CONTAINER_OF(node, struct user, in_quota);
        if (user->waiting.first != NULL && !user->passed_over &&
            (best == NULL || user->held[RESOURCE_MEMORY] < best->held[RESOURCE_MEMORY]))
            best = user;
    }
    return best;
}

/* Once the next in turn does not fit, no new request may start, or small ones would starve it. */
static void serve(struct admission *admission) {
    bool blocked = false;
    for (struct user *user; (user = user_holding_least(&admission->quota)) != NULL;) {
        struct reservation *next = CONTAINER_OF(user->waiting.first, struct reservation, in_user);
        struct error error;
        enum grant grant = !blocked || next->held_bytes > 0 ? take_if_fair(next, &error) : GRANT_LATER;
        if (grant == GRANT_LATER)
            blocked = user->passed_over = true;
        else
            decide(next, grant == GRANT_GIVEN ? NULL : &error);
    }
}

void admission_refuse_waiting(struct admission *admission, const struct error *error) {
    for (struct list_node *node = admission->quota.users.first; node != NULL; node = node->next) {
        struct user *user = CONTAINER_OF(node, struct user, in_quota);
        user->passed_over = false;
        for (struct list_node *each = user->waiting.first, *next; each != NULL; each = next) {
            struct reservation *reservation = CONTAINER_OF(each, struct reservation, in_user);
            struct error late;
            next = each->next;
            if (error != NULL) {
                decide(reservation, error);
            } else if (reservation->deadline_ms <= uv_now(admission->timer.loop)) {
                refuse_for_now(reservation, "stayed taken for as long as it could wait", &late);
                decide(reservation, &late);
            }
        }
    }
}

static void on_timer(uv_timer_t *timer) {
    struct admission *admission = CONTAINER_OF(timer, struct admission, timer);
    serve(admission);
    admission_refuse_waiting(admission, NULL);
    if (admission->waiting_count == 0)
        uv_timer_stop(timer);
}
