#include "clients/cli/bench/slots.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/arithmetic.h"
#include "proto/clock.h"

enum { ALIGNMENT = 4096, SPARE_SLOT_ROWS_MAX = 128 };

struct extent {
    size_t bytes, rows;
};

static uint64_t random_below(struct slots *slots, uint64_t bound) {
    slots->random = slots->random * 6364136223846793005U + 1442695040888963407U;
    return (slots->random >> 32) * bound >> 32;
}

/* Whole cycles. Short requests get a spare slot, so that their addresses change even at a depth of one. */
static size_t slot_count(const struct settings *settings, size_t run) {
    size_t spare = settings_height(settings, run, 0) <= SPARE_SLOT_ROWS_MAX ? 1 : 0;
    return round_up((size_t)settings->depth + spare, settings_cycle_length(settings));
}

static struct extent run_extent(const struct slots *slots, size_t run) {
    struct extent extent = {0};
    for (size_t i = 0; i < slot_count(slots->settings, run); i++) {
        const struct oracle *oracle = &slots->oracles[settings_matrix(slots->settings, i)];
        size_t m = settings_height(slots->settings, run, i);
        size_t bytes =
            round_up(m * oracle->row_bytes, ALIGNMENT) + round_up(m * oracle->result_bytes, ALIGNMENT);
        if (__builtin_add_overflow(extent.bytes, bytes, &extent.bytes))
            extent.bytes = SIZE_MAX;
        extent.rows += m;
    }
    return extent;
}

bool slots_open(struct cli *cli, struct slots *slots, const struct settings *settings,
                struct oracle *oracles) {
    *slots = (struct slots){.settings = settings, .oracles = oracles, .random = clock_now_ns()};
    struct extent most = {ALIGNMENT, 1};
    for (size_t run = 0; run < settings_run_count(settings); run++) {
        struct extent extent = run_extent(slots, run);
        most.bytes = extent.bytes > most.bytes ? extent.bytes : most.bytes;
        most.rows = extent.rows > most.rows ? extent.rows : most.rows;
    }
    if (settings->transport == MMD_TRANSPORT_PAYLOAD)
        slots->memory = aligned_alloc(ALIGNMENT, most.bytes);
    else if (cli_check(cli, mmd_buffer_alloc(cli->client, most.bytes, &slots->buffer)))
        slots->memory = mmd_buffer_data(slots->buffer);
    else
        return false;
    slots->slot = calloc((size_t)settings->depth + settings_cycle_length(settings), sizeof *slots->slot);
    slots->sample = malloc(most.rows);
    if (slots->memory == NULL || slots->slot == NULL || slots->sample == NULL)
        return cli_fail(cli, FAILURE_SYSTEM,
                        "no memory for %zu MiB of rows and results; lower --heights or --depth",
                        most.bytes >> 20);
    return true;
}

void slots_close(struct slots *slots) {
    if (slots->buffer == NULL)
        free(slots->memory);
    mmd_buffer_free(slots->buffer);
    free(slots->slot);
    free(slots->sample);
}

static void place_row(struct slot *slot, uint64_t row, uint64_t sample) {
    size_t bytes = slot->oracle->row_bytes;
    slot->sample[row] = (uint8_t)sample;
    memcpy(slot->a + row * bytes, slot->oracle->rows + sample * bytes, bytes);
}

void slots_prepare(struct slots *slots, size_t run) {
    char *memory = slots->memory;
    uint8_t *sample = slots->sample;
    slots->count = slot_count(slots->settings, run);
    for (size_t i = 0; i < slots->count; i++) {
        struct oracle *oracle = &slots->oracles[settings_matrix(slots->settings, i)];
        uint64_t m = settings_height(slots->settings, run, i);
        struct slot *slot = &slots->slot[i];
        *slot = (struct slot){.request = oracle->request, .oracle = oracle, .a = memory, .sample = sample};
        memory += round_up(m * oracle->row_bytes, ALIGNMENT);
        slot->request.m = m;
        slot->request.a = slot->a;
        slot->request.c = memory;
        slot->request.c_bytes = m * oracle->result_bytes;
        memset(memory, 0xff, slot->request.c_bytes);
        memory += round_up(slot->request.c_bytes, ALIGNMENT);
        sample += m;
        for (uint64_t row = 0; row < m; row++)
            place_row(slot, row, random_below(slots, ORACLE_ROWS));
    }
}

static bool check_row(struct cli *cli, struct slots *slots, const struct slot *slot, const mmd_result *result,
                      uint64_t row) {
    slots->checked_rows++;
    if (oracle_agrees(slot->oracle, result, slot->request.c, row, slot->sample[row]))
        return true;
    return cli_fail(cli, FAILURE_WRONG,
                    "WRONG RESULT: row %" PRIu64 " of %" PRIu64
                    " differs from what the same row got before from "
                    "version %016" PRIx64 " of matrix \"%s\"",
                    row, result->m, result->version, slot->oracle->matrix.name);
}

static bool check_result(struct cli *cli, struct slots *slots, struct slot *slot, const mmd_result *result) {
    uint64_t m = slot->request.m;
    if (result->m != m || result->bytes != slot->request.c_bytes)
        return cli_fail(cli, FAILURE_WRONG,
                        "WRONG RESULT: wanted %" PRIu64 " rows in %zu bytes, got %" PRIu64 " in %" PRIu64
                        "; did matrix \"%s\" change its shape?",
                        m, slot->request.c_bytes, result->m, result->bytes, slot->oracle->matrix.name);
    bool whole = !slot->checked_whole || m <= SLOT_CHANGED_ROWS;
    slot->checked_whole = true;
    for (uint64_t i = 0; i < (whole ? m : SLOT_CHANGED_ROWS); i++)
        if (!check_row(cli, slots, slot, result, whole ? i : slot->changed[i]))
            return false;
    return whole || check_row(cli, slots, slot, result, random_below(slots, m));
}

/* One row in each quarter of the request gets a different row of the sample rows, so a stale result cannot
 * pass. */
static void change_rows(struct slots *slots, struct slot *slot) {
    uint64_t m = slot->request.m;
    uint64_t parts = m < SLOT_CHANGED_ROWS ? m : SLOT_CHANGED_ROWS;
    for (uint64_t i = 0; i < parts; i++) {
        uint64_t first = i * m / parts;
        uint64_t row = first + random_below(slots, (i + 1) * m / parts - first);
        slot->changed[i] = row;
        place_row(slot, row, (slot->sample[row] + 1 + random_below(slots, ORACLE_ROWS - 1)) % ORACLE_ROWS);
    }
}

bool slots_check_and_change(struct cli *cli, struct slots *slots, struct slot *slot,
                            const mmd_result *result) {
    if (!check_result(cli, slots, slot, result))
        return false;
    change_rows(slots, slot);
    return true;
}
