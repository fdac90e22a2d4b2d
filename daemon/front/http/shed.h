/* Refuses requests from a glance at their headers, in a storm of new connections. Clients that hang up on
 * each refusal and come back at once cannot be paced, and to read their requests properly would take the
 * whole loop. Such a refusal ends its connection. The site owns it;
 * it starts zeroed. Loop thread only. */
#ifndef DAEMON_FRONT_HTTP_SHED_H
#define DAEMON_FRONT_HTTP_SHED_H

#include "daemon/front/http/glance.h"
#include "daemon/front/service.h"

enum { SHED_LESSONS = 8 };

struct site;

struct shed {
    uint64_t newcomers, counted_ms; /* a count that leaks away */
    uint64_t until_ms;              /* the latest of the lessons' */
    struct shed_lesson {
        char start[MATRIX_NAME_MAX + 32]; /* of the request line */
        char matrix[MATRIX_NAME_MAX + 1];
        double growth; /* from a body's length to its request's memory: the least that was seen */
        uint64_t until_ms;
    } lessons[SHED_LESSONS];
};

/* A valid request for `matrix`, whose path began with `folder` and that name, has found no room. */
void shed_learn(struct shed *shed, const char *folder, const char *matrix, double growth, uint64_t now_ms);

/* Counts a new connection. True in a storm, if there is a lesson to go by. */
bool shed_count(struct shed *shed, uint64_t now_ms);

/* The lesson that is about this request, or NULL. */
const struct shed_lesson *shed_recall(const struct shed *shed, const struct glance *glance, uint64_t now_ms);

/* For a new connection's long request, in a storm. True if it has been refused, and `fd` taken over; else
 * nothing was read. */
MUST_CHECK bool shed_turn_away(struct site *site, int fd, const struct glance *glance);

#endif
