#include "bench/search_driver.h"

#include <err.h>
#include <sys/mman.h>

#include "proto/arithmetic.h"
#include "proto/clock.h"

enum { PATIENCE_S = 30 };

struct backend *driver_backend;
uint32_t driver_repeats;

static struct error error;

static void check(bool succeeded) {
    if (!succeeded)
        errx(1, "%s", error.message);
}

void driver_open(const char *name, const char *isa, int threads) {
    struct backend_config config = {.name = name, .spin_us = 1000, .cpu_threads = threads, .cpu_isa = isa};
    check(backend_open(&config, &driver_backend, &error));
}

void driver_close(void) {
    driver_backend->ops->close(driver_backend);
}

struct backend_buffer driver_buffer(size_t bytes) {
    struct backend_buffer buffer = {.bytes = round_up(bytes, 4096)};
    buffer.host = mmap(NULL, buffer.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer.host == MAP_FAILED)
        err(1, "mapping %zu bytes", bytes);
    check(driver_backend->ops->host_register(driver_backend, &buffer, &error));
    return buffer;
}

void driver_free(struct backend_buffer *buffer) {
    driver_backend->ops->host_unregister(driver_backend, buffer);
    munmap(buffer->host, buffer->bytes);
}

struct backend_table *driver_create(struct backend_table_spec spec, uint32_t slots) {
    struct backend_table *table = NULL;
    check(driver_backend->tables->create(driver_backend, &spec, &table, &error) &&
          driver_backend->tables->reserve(driver_backend, table, slots, &error));
    return table;
}

static uint32_t await_slices(void) {
    for (uint64_t start_ns = clock_now_ns(), now_ns = start_ns;; now_ns = clock_now_ns()) {
        int completed = driver_backend->ops->poll(driver_backend, now_ns, &error);
        check(completed >= 0);
        if (completed > 0)
            return (uint32_t)completed;
        if (now_ns - start_ns > PATIENCE_S * 1000000000ULL)
            errx(1, "a slice has not completed after %d s", PATIENCE_S);
    }
}

void driver_write(const struct table_write *write) {
    uint32_t in_flight = 0;
    for (bool submitted = false; !submitted || in_flight > 0; in_flight -= await_slices())
        for (; !submitted && in_flight < BACKEND_IN_FLIGHT; in_flight++)
            submitted = driver_backend->tables->write_submit(driver_backend, write);
}

struct run {
    struct search_pass pass; /* free while it has no rows */
    bool submitted;
    struct search_segment segments[SEARCH_PASS_QUERIES];
    struct search_segment *wholes[SEARCH_PASS_QUERIES]; /* of which the segments are parts */
    uint32_t first_rows[SEARCH_PASS_QUERIES];
};

struct backlog {
    struct backend_table *table;
    struct search_segment *next, *end;
    uint32_t row; /* in `next` */
};

static void fill_pass(struct run *run, uint32_t slot, struct backlog *backlog, uint32_t dim) {
    struct search_pass *pass = &run->pass;
    *pass = (struct search_pass){.table = backlog->table, .segments = run->segments, .slot = slot};
    run->submitted = false;
    uint32_t most = driver_backend->tables->search_rows(backlog->table), results = SEARCH_PASS_RESULTS;
    while (backlog->next < backlog->end && pass->rows < most && backlog->next->k <= results) {
        struct search_segment part = *backlog->next;
        part.rows = (uint32_t)least(least(part.rows - backlog->row, most - pass->rows), results / part.k);
        part.queries.offset += (size_t)backlog->row * dim * dtype_bytes(part.dtype);
        part.scores.offset += (size_t)backlog->row * part.k * sizeof(float);
        part.ids.offset += (size_t)backlog->row * part.k * sizeof(int64_t);
        run->wholes[pass->segment_count] = backlog->next;
        run->first_rows[pass->segment_count] = backlog->row;
        run->segments[pass->segment_count++] = part;
        pass->rows += part.rows;
        results -= part.rows * part.k;
        backlog->row = (backlog->row + part.rows) % backlog->next->rows;
        backlog->next += backlog->row == 0;
    }
}

static uint64_t finish_pass(struct run *run) {
    run->submitted = false;
    if (!driver_backend->tables->search_finish(driver_backend, &run->pass)) {
        driver_repeats++;
        return 0;
    }
    for (uint32_t i = 0; i < run->pass.segment_count; i++)
        if (run->segments[i].bad_row >= 0 && run->wholes[i]->bad_row < 0)
            run->wholes[i]->bad_row = (int32_t)run->first_rows[i] + run->segments[i].bad_row;
    run->pass.rows = 0;
    return run->pass.scored;
}

/* The passes take turns, so their slices interleave. */
uint64_t driver_search(struct backend_table *table, uint32_t dim, struct search_segment *segments,
                       uint32_t count) {
    static struct run runs[SEARCH_PASSES];
    struct run *ending[BACKEND_IN_FLIGHT]; /* for each slice in flight, the pass that it ends */
    struct backlog backlog = {table, segments, segments + count, 0};
    uint64_t scored = 0;
    for (uint32_t i = 0; i < count; i++)
        segments[i].bad_row = -1;
    for (uint32_t submitted = 0, completed = 0, turn = 0;;) {
        for (uint32_t idle = 0; idle < SEARCH_PASSES && submitted - completed < BACKEND_IN_FLIGHT; turn++) {
            struct run *run = &runs[turn % SEARCH_PASSES];
            if (run->pass.rows == 0)
                fill_pass(run, turn % SEARCH_PASSES, &backlog, dim);
            idle = run->pass.rows == 0 || run->submitted ? idle + 1 : 0;
            if (idle > 0)
                continue;
            run->submitted = driver_backend->tables->search_submit(driver_backend, &run->pass);
            ending[submitted++ % BACKEND_IN_FLIGHT] = run->submitted ? run : NULL;
        }
        if (submitted == completed)
            return scored;
        for (uint32_t left = await_slices(); left > 0; left--, completed++)
            if (ending[completed % BACKEND_IN_FLIGHT] != NULL)
                scored += finish_pass(ending[completed % BACKEND_IN_FLIGHT]);
    }
}
