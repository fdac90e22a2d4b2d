/* Carries finished work from other threads to the loop thread, and keeps that thread spinning for spin_us
 * after a request. While it spins, posting makes no system call. Loop thread, except mailbox_post. */
#ifndef DAEMON_FRONT_MAILBOX_H
#define DAEMON_FRONT_MAILBOX_H

#include <stdint.h>
#include <uv.h>

#include "proto/status.h"

struct mailbox;

/* Embedded in whatever is posted. */
struct letter {
    void (*deliver)(struct letter *); /* loop thread; may free the letter */
    struct letter *next;              /* the mailbox's own */
};

MUST_CHECK bool mailbox_open(uv_loop_t *loop, int64_t spin_us, struct mailbox **mailbox, struct error *error);
/* Delivers what is left. Every thread that posts must have been joined. The loop's next turn frees it. */
void mailbox_close(struct mailbox *mailbox);

/* Any thread; lock-free. One thread's letters are delivered in the order posted. */
void mailbox_post(struct mailbox *mailbox, struct letter *letter);

/* A request has come or been answered: spin for spin_us from now. */
void mailbox_stay_awake(struct mailbox *mailbox, uint64_t now_ns);

#endif
