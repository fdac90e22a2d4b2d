#include "daemon/front/socket/intake.h"

#include <inttypes.h>

enum { CROWDED_MS = 1000 };

void intake_note_drop(struct intake *intake, const struct service *service) {
    intake->crowded_until_ms = uv_now(service->loop) + CROWDED_MS;
}

bool intake_admits(const struct intake *intake, const struct service *service, uint64_t bytes,
                   struct error *error) {
    if (intake->awaited_bytes == 0 || uv_now(service->loop) >= intake->crowded_until_ms)
        return true;
    /* Sizes that were merely declared never keep others from more than half. */
    uint64_t limit = service->budget.memory_bytes;
    uint64_t awaited_bytes = intake->awaited_bytes < limit / 2 ? intake->awaited_bytes : limit / 2;
    uint64_t used_bytes = atomic_load(&service->budget.used_bytes) - pool_free_bytes(service->pool);
    return used_bytes + awaited_bytes + bytes <= limit ||
           error_set(error, STATUS_OVERLOADED,
                     "this needs %" PRIu64 " bytes of memory, and limits.memory_bytes (%" PRIu64
                     ") is taken by requests under way; try again shortly",
                     bytes, limit);
}
