#include "daemon/front/http/shed.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/front/http/detour.h"
#include "proto/arithmetic.h"

enum {
    CALM_PER_MS = 2,       /* so many new connections make no storm, however long they keep coming */
    STORM_NEWCOMERS = 256, /* beyond those */
    LESSON_MS = 1000,
};

void shed_learn(struct shed *shed, const char *folder, const char *matrix, double growth, uint64_t now_ms) {
    struct shed_lesson *lesson = shed->lessons;
    for (struct shed_lesson *each = lesson; each < shed->lessons + SHED_LESSONS; each++) {
        if (strcmp(each->matrix, matrix) == 0) {
            lesson = each;
            break;
        }
        if (each->until_ms < lesson->until_ms)
            lesson = each;
    }
    if (now_ms >= lesson->until_ms || strcmp(lesson->matrix, matrix) != 0 || growth < lesson->growth)
        lesson->growth = growth;
    (void)snprintf(lesson->start, sizeof lesson->start, "POST %s%s/", folder, matrix);
    (void)snprintf(lesson->matrix, sizeof lesson->matrix, "%s", matrix);
    shed->until_ms = lesson->until_ms = now_ms + LESSON_MS;
}

bool shed_count(struct shed *shed, uint64_t now_ms) {
    shed->newcomers -= least((now_ms - shed->counted_ms) * CALM_PER_MS, shed->newcomers);
    shed->newcomers = least(shed->newcomers + 1, 2 * (uint64_t)STORM_NEWCOMERS);
    shed->counted_ms = now_ms;
    return shed->newcomers > STORM_NEWCOMERS && now_ms < shed->until_ms;
}

const struct shed_lesson *shed_recall(const struct shed *shed, const struct glance *glance, uint64_t now_ms) {
    for (const struct shed_lesson *lesson = shed->lessons; lesson < shed->lessons + SHED_LESSONS; lesson++)
        if (now_ms < lesson->until_ms && glance_starts_with(glance, lesson->start))
            return lesson;
    return NULL;
}

/* A request that could never fit is left to be told so. */
static bool must_wait(struct service *service, uint64_t memory_bytes) {
    struct error ignored;
    return service->status == HEALTH_READY && budget_could_hold(&service->budget, memory_bytes, &ignored) &&
           !pool_admits(service->pool, memory_bytes);
}

bool shed_turn_away(struct site *site, int fd, const struct glance *glance) {
    const struct shed_lesson *lesson = shed_recall(&site->shed, glance, uv_now(site->service->loop));
    if (lesson == NULL || !must_wait(site->service, (uint64_t)(lesson->growth * (double)glance->body_bytes)))
        return false;
    struct visit *visit = visit_create(site, NULL, NULL, fd);
    if (visit == NULL)
        return false;
    /* What visit_reply_error would write, which takes a noticeable part of such a refusal's time. */
    static const char text[] =
        "{\"error\":\"limits.memory_bytes is taken by requests under way, and new connections are coming "
        "fast; wait before trying again\",\"code\":\"overloaded\",\"retry\":true}";
    visit->turn = (struct visit_turn){.begun = true, .overloaded = true, .manner = DISCARD_NEW};
    visit_reply(visit, MHD_HTTP_SERVICE_UNAVAILABLE, "application/json",
                (struct reply_body){.text = strdup(text), .text_bytes = strlen(text)});
    bool taken = detour_begin(visit, fd, glance->head_bytes + glance->body_bytes, false);
    if (taken)
        request_count_refusal(&(struct gemm_call){.matrix = lesson->matrix}, service_catalog(site->service),
                              STATUS_OVERLOADED);
    visit_drop_holder(visit);
    return taken;
}
