#include "daemon/front/socket/intake.h"

#include "proto/arithmetic.h"

enum {
    READS_LEAST = 2,    /* in a round, so that one sender refills its socket while another is read */
    SEATS_PER_READ = 8, /* one more for so many, as each that waits costs the loop an event */
    READS_MOST = 64,
    READS_PER_SEAT = 64, /* some 16 MiB, after which a payload goes to the back */
};

static size_t reads_per_round(const struct intake *intake) {
    return least(READS_LEAST + intake->count / SEATS_PER_READ, READS_MOST);
}

void intake_update(struct intake *intake, struct intake_seat *seat, bool seated) {
    if (seated == seat->seated)
        return;
    if (seated)
        list_append(&intake->seats, &seat->in_intake);
    else
        list_remove(&intake->seats, &seat->in_intake);
    intake->count = seated ? intake->count + 1 : intake->count - 1;
    seat->seated = seated;
    seat->waiting = false;
    seat->reads = 0;
}

/* One that is passed over stays readable, and so brings about the next round. */
static void on_round(struct letter *round) {
    struct intake *intake = CONTAINER_OF(round, struct intake, round);
    intake->round_posted = false;
    struct intake_seat *chosen[READS_MOST];
    size_t count = 0, most = reads_per_round(intake);
    for (struct list_node *node = intake->seats.first; node != NULL; node = node->next) {
        struct intake_seat *seat = CONTAINER_OF(node, struct intake_seat, in_intake);
        if (!seat->waiting)
            continue;
        if (count == most) {
            pool_note_backlog(intake->service->pool);
            break;
        }
        chosen[count++] = seat;
    }
    for (size_t i = 0; i < count; i++) {
        struct intake_seat *seat = chosen[i];
        seat->waiting = false;
        if (++seat->reads == READS_PER_SEAT) {
            intake_update(intake, seat, false);
            intake_update(intake, seat, true);
        }
        seat->read(seat, uv_now(intake->service->loop) - seat->waiting_since_ms);
    }
}

bool intake_defers(struct intake *intake, struct intake_seat *seat) {
    if (!seat->seated || (!seat->waiting && intake->count <= READS_LEAST))
        return false;
    if (!seat->waiting)
        seat->waiting_since_ms = uv_now(intake->service->loop);
    seat->waiting = true;
    if (!intake->round_posted) {
        intake->round_posted = true;
        intake->round.deliver = on_round;
        mailbox_post(intake->service->mailbox, &intake->round);
    }
    return true;
}
