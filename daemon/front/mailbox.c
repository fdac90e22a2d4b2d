#include "daemon/front/mailbox.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "proto/clock.h"

/* Letters that a delivery posts, such as "now flush this connection", go out in the same turn. */
enum { ROUNDS_PER_TURN = 2 };

struct mailbox {
    _Atomic(struct letter *) newest;
    /* A poster pushes and then reads this; the loop clears it and then looks for letters. Both are
     * sequentially consistent, so at least one of them sees the other and no letter is left waiting. */
    atomic_bool spinning;
    uv_async_t wakeup;
    uv_idle_t spin; /* while it is active, libuv polls without sleeping */
    int open_handles;
    int64_t spin_us;
    uint64_t awake_until_ns;
};

static bool deliver_round(struct mailbox *mailbox) {
    if (atomic_load(&mailbox->newest) == NULL)
        return false;
    struct letter *oldest = NULL;
    for (struct letter *letter = atomic_exchange(&mailbox->newest, NULL), *next; letter != NULL;
         letter = next) {
        next = letter->next;
        letter->next = oldest;
        oldest = letter;
    }
    for (struct letter *next; oldest != NULL; oldest = next) {
        next = oldest->next;
        oldest->deliver(oldest);
    }
    return true;
}

static bool deliver(struct mailbox *mailbox) {
    int rounds = 0;
    while (rounds < ROUNDS_PER_TURN && deliver_round(mailbox))
        rounds++;
    return rounds > 0;
}

static void on_wakeup(uv_async_t *wakeup) {
    deliver(wakeup->data);
}

static void on_spin(uv_idle_t *spin) {
    struct mailbox *mailbox = spin->data;
    if (deliver(mailbox))
        return;
    if (clock_now_ns() < mailbox->awake_until_ns) {
        clock_spin_once();
        return;
    }
    uv_idle_stop(spin);
    atomic_store(&mailbox->spinning, false);
    if (atomic_load(&mailbox->newest) != NULL)
        uv_async_send(&mailbox->wakeup);
}

bool mailbox_open(uv_loop_t *loop, int64_t spin_us, struct mailbox **mailbox, struct error *error) {
    struct mailbox *made = calloc(1, sizeof *made);
    int failure = made == NULL ? UV_ENOMEM : uv_async_init(loop, &made->wakeup, on_wakeup);
    if (failure != 0) {
        free(made);
        return error_set(error, STATUS_OVERLOADED, "cannot make the loop's mailbox: %s",
                         uv_strerror(failure));
    }
    uv_idle_init(loop, &made->spin);
    made->wakeup.data = made->spin.data = made;
    made->open_handles = 2;
    made->spin_us = spin_us;
    *mailbox = made;
    return true;
}

static void on_closed(uv_handle_t *handle) {
    struct mailbox *mailbox = handle->data;
    if (--mailbox->open_handles == 0)
        free(mailbox);
}

void mailbox_close(struct mailbox *mailbox) {
    while (deliver_round(mailbox))
        continue;
    uv_close((uv_handle_t *)&mailbox->wakeup, on_closed);
    uv_close((uv_handle_t *)&mailbox->spin, on_closed);
}

void mailbox_post(struct mailbox *mailbox, struct letter *letter) {
    struct letter *newest = atomic_load_explicit(&mailbox->newest, memory_order_relaxed);
    do
        letter->next = newest;
    while (!atomic_compare_exchange_weak(&mailbox->newest, &newest, letter));
    if (!atomic_load(&mailbox->spinning))
        uv_async_send(&mailbox->wakeup);
}

void mailbox_stay_awake(struct mailbox *mailbox, uint64_t now_ns) {
    if (mailbox->spin_us == 0)
        return;
    mailbox->awake_until_ns = mailbox->spin_us < 0 ? UINT64_MAX : now_ns + (uint64_t)mailbox->spin_us * 1000;
    if (!uv_is_active((uv_handle_t *)&mailbox->spin)) {
        atomic_store(&mailbox->spinning, true);
        uv_idle_start(&mailbox->spin, on_spin);
    }
}
