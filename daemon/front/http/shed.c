#include "daemon/front/http/shed.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/front/http/detour.h"
#include "proto/arithmetic.h"

enum {
    CALM_PER_MS = 2,       /* so many new connections make no storm, however long they keep coming */
    STORM_NEWCOMERS = 256, /* beyond those */
    LESSON_MS = 1000,
    LENGTH_DIGITS_MAX = 12,
    PEEK_BYTES = 2048,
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
    (void)snprintf(lesson->start, sizeof lesson->start, "POST %s%s/", folder, matrix);
    (void)snprintf(lesson->matrix, sizeof lesson->matrix, "%s", matrix);
    lesson->growth = growth;
    shed->until_ms = lesson->until_ms = now_ms + LESSON_MS;
}

bool shed_count(struct shed *shed, uint64_t now_ms) {
    shed->newcomers -= least((now_ms - shed->counted_ms) * CALM_PER_MS, shed->newcomers);
    shed->newcomers = least(shed->newcomers + 1, 2 * (uint64_t)STORM_NEWCOMERS);
    shed->counted_ms = now_ms;
    return shed->newcomers > STORM_NEWCOMERS && now_ms < shed->until_ms;
}

/* `end` is where the empty line's CRLF starts. 0 if there is none. */
static uint64_t find_length(const char *text, const char *end) {
    static const char field[] = "Content-Length:";
    for (const char *line = text; line < end;
         line = (const char *)memchr(line, '\n', (size_t)(end - line)) + 1) {
        if (strncasecmp(line, field, least(strlen(field), (size_t)(end - line))) != 0)
            continue;
        const char *digit = line + strlen(field);
        uint64_t length = 0;
        while (*digit == ' ')
            digit++;
        for (int count = 0; count < LENGTH_DIGITS_MAX && *digit >= '0' && *digit <= '9'; count++)
            length = 10 * length + (uint64_t)(*digit++ - '0');
        return *digit == '\r' ? length : 0;
    }
    return 0;
}

bool shed_glance(const struct shed *shed, const char *text, size_t bytes, uint64_t now_ms,
                 struct shed_guess *guess) {
    const char *end = memmem(text, bytes, "\r\n\r\n", 4);
    uint64_t body_bytes = end != NULL ? find_length(text, end + 2) : 0;
    if (body_bytes <= DISCARD_LEAST_BYTES)
        return false;
    for (const struct shed_lesson *lesson = shed->lessons; lesson < shed->lessons + SHED_LESSONS; lesson++) {
        size_t start_bytes = strlen(lesson->start);
        if (now_ms < lesson->until_ms && start_bytes <= bytes &&
            memcmp(text, lesson->start, start_bytes) == 0) {
            *guess = (struct shed_guess){.matrix = lesson->matrix,
                                         .request_bytes = (uint64_t)(end + 4 - text) + body_bytes,
                                         .memory_bytes = (uint64_t)(lesson->growth * (double)body_bytes)};
            return true;
        }
    }
    return false;
}

/* A request that could never fit is left to be told so. */
static bool is_to_be_shed(struct site *site, int fd, struct shed_guess *guess) {
    struct service *service = site->service;
    char text[PEEK_BYTES];
    ssize_t got = recv(fd, text, sizeof text, MSG_PEEK);
    struct error ignored;
    return service->status == HEALTH_READY && got > 0 &&
           shed_glance(&site->shed, text, (size_t)got, uv_now(service->loop), guess) &&
           budget_could_hold(&service->budget, guess->memory_bytes, &ignored) &&
           !pool_admits(service->pool, guess->memory_bytes);
}

bool shed_turn_away(struct site *site, int fd) {
    struct shed_guess guess;
    struct visit *visit = is_to_be_shed(site, fd, &guess) ? visit_create(site, NULL, NULL, fd) : NULL;
    if (visit == NULL)
        return false;
    static const char text[] =
        "{\"error\":\"limits.memory_bytes is taken by requests under way, and new connections are coming "
        "fast; wait before trying again\",\"code\":\"overloaded\",\"retry\":true}";
    visit->turn =
        (struct visit_turn){.begun = true, .overloaded = true, .idle_ms = uv_now(site->service->loop)};
    visit_reply(visit, MHD_HTTP_SERVICE_UNAVAILABLE, "application/json",
                (struct reply_body){.text = strdup(text), .text_bytes = strlen(text)});
    bool taken = detour_begin(visit, fd, guess.request_bytes, false);
    if (taken)
        request_count_refusal(&(struct gemm_call){.matrix = guess.matrix}, service_catalog(site->service),
                              STATUS_OVERLOADED);
    visit_drop_holder(visit);
    return taken;
}
