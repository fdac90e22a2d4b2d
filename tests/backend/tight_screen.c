/* The CPU's screen with one term of its bound made too small, to show that search_check would notice.
 * TIGHTEN names the term. Linked before the daemon's library, this takes the place of the real one. */
#include <stdlib.h>
#include <string.h>

#include "kernels/screen.h"

static struct screen_query tightened(struct screen_query query) {
    const char *term = getenv("TIGHTEN");
    if (term == NULL)
        return query;
    if (strcmp(term, "row") == 0)
        query.per_error *= 0.9F;
    if (strcmp(term, "query") == 0)
        query.per_length *= 0.9F;
    if (strcmp(term, "rounding") == 0)
        query.per_along = query.constant = 0;
    if (strcmp(term, "all") == 0)
        query.per_error = query.per_length = query.per_along = query.constant = 0;
    return query;
}

#define screen_query_of(...) tightened(screen_query_of(__VA_ARGS__))
#include "kernels/cpu/screen.c" // NOLINT(bugprone-suspicious-include)
