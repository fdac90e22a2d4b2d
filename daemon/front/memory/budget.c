#include "daemon/front/memory/budget.h"

#include <inttypes.h>
#include <malloc.h>

#include "proto/arithmetic.h"

enum { RESERVE_BYTES = 64 << 20, REFUSALS_BYTES = 8 << 20, MARGIN_BYTES = 64 << 20 };

static uint64_t margin_bytes(const struct budget *budget) {
    return least(budget->memory_bytes / 8, MARGIN_BYTES);
}

void budget_init(struct budget *budget, uint64_t memory_bytes, uint64_t region_bytes) {
    *budget = (struct budget){.memory_bytes = memory_bytes, .region_bytes = region_bytes};
    /* Left to adapt, glibc keeps freed blocks of up to 32 MiB for each thread, which no count here would
     * show. */
    mallopt(M_MMAP_THRESHOLD, 96 << 10);
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
}

static bool check_fits(uint64_t bytes, uint64_t limit, const char *name, struct error *error) {
    return bytes <= limit || error_set(error, STATUS_TOO_LARGE,
                                       "this needs %" PRIu64 " bytes of memory, and %s is %" PRIu64
                                       "; ask for less at a time, or raise the limit",
                                       bytes, name, limit);
}

static bool take(_Atomic uint64_t *used, uint64_t bytes, uint64_t limit, uint64_t spare_bytes,
                 const char *name, struct error *error) {
    if (!check_fits(bytes, limit, name, error))
        return false;
    uint64_t before = atomic_load(used);
    do {
        if (before + spare_bytes > limit - bytes)
            return error_set(error, STATUS_OVERLOADED,
                             "this needs %" PRIu64 " more bytes of memory, and %" PRIu64 " of %s (%" PRIu64
                             ") are in use; try again shortly",
                             bytes, before, name, limit);
    } while (!atomic_compare_exchange_weak(used, &before, before + bytes));
    return true;
}

uint64_t budget_room_bytes(const struct budget *budget) {
    uint64_t most_bytes = budget->memory_bytes - margin_bytes(budget),
             used_bytes = atomic_load(&budget->used_bytes);
    return most_bytes - least(used_bytes, most_bytes);
}

bool budget_could_hold(const struct budget *budget, uint64_t bytes, struct error *error) {
    uint64_t most_bytes = budget->memory_bytes - 2 * margin_bytes(budget);
    return bytes <= most_bytes ||
           error_set(error, STATUS_TOO_LARGE,
                     "this needs %" PRIu64 " bytes of memory, and one request may have %" PRIu64
                     " of limits.memory_bytes (%" PRIu64 "); ask for less at a time, or raise the limit",
                     bytes, most_bytes, budget->memory_bytes);
}

bool budget_take(struct budget *budget, enum budget_account account, uint64_t bytes, struct error *error) {
    if (account == BUDGET_RESERVE)
        return take(&budget->reserve_used_bytes, bytes, RESERVE_BYTES, 0, "the administrators' reserve",
                    error);
    if (account == BUDGET_REFUSALS)
        return take(&budget->refusals_used_bytes, bytes, REFUSALS_BYTES, 0, "the allowance for refusals",
                    error);
    if (account == BUDGET_REGIONS &&
        !take(&budget->region_used_bytes, bytes, budget->region_bytes, 0, "limits.region_bytes", error))
        return false;
    uint64_t spare_bytes = account == BUDGET_BUFFERS ? margin_bytes(budget) : 0;
    if (take(&budget->used_bytes, bytes, budget->memory_bytes, spare_bytes, "limits.memory_bytes", error))
        return true;
    if (account == BUDGET_REGIONS)
        atomic_fetch_sub(&budget->region_used_bytes, bytes);
    return false;
}

static _Atomic uint64_t *total_of(struct budget *budget, enum budget_account account) {
    if (account == BUDGET_RESERVE)
        return &budget->reserve_used_bytes;
    return account == BUDGET_REFUSALS ? &budget->refusals_used_bytes : &budget->used_bytes;
}

void budget_overdraw(struct budget *budget, enum budget_account account, uint64_t bytes) {
    atomic_fetch_add(total_of(budget, account), bytes);
    if (account == BUDGET_REGIONS)
        atomic_fetch_add(&budget->region_used_bytes, bytes);
}

void budget_give(struct budget *budget, enum budget_account account, uint64_t bytes) {
    atomic_fetch_sub(total_of(budget, account), bytes);
    if (account == BUDGET_REGIONS)
        atomic_fetch_sub(&budget->region_used_bytes, bytes);
}

bool budget_host_exhausted(struct error *error) {
    return error_set(error, STATUS_OVERLOADED, "the host is out of memory; try again shortly");
}
