/* The order in which the batcher gives a table's writes and searches to a device that computes nothing. */
#include "daemon/core/batcher.h"
#include "tests/unit/core_support.h"

static struct rig {
    struct backend backend;
    struct batcher *batcher;
    struct model model;
    struct matrix table;
    struct flow flow;
    struct request requests[8];
    size_t request_count, answered, slice_count;
    char slices[32]; /* 'w' or 's' for each */
} rig;

/* Each write and each pass takes two slices. */
static bool note_slice(char kind) {
    rig.slices[rig.slice_count++] = kind;
    return rig.slice_count % 2 == 0;
}

static bool write_submit(struct backend *backend, const struct table_write *write) {
    (void)backend, (void)write;
    return note_slice('w');
}

static bool search_submit(struct backend *backend, struct search_pass *pass) {
    (void)backend, (void)pass;
    return note_slice('s');
}

static uint32_t search_rows(const struct backend_table *table) {
    (void)table;
    return SEARCH_PASS_QUERIES;
}

static bool search_finish(struct backend *backend, struct search_pass *pass) {
    (void)backend;
    for (uint32_t i = 0; i < pass->segment_count; i++)
        pass->segments[i].bad_row = -1;
    return true;
}

static int set_up(void **state) {
    (void)state;
    static const struct table_ops ops = {.write_submit = write_submit,
                                         .search_rows = search_rows,
                                         .search_submit = search_submit,
                                         .search_finish = search_finish};
    rig = (struct rig){.backend.tables = &ops, .table = {.table = (void *)&rig, .model = &rig.model}};
    rig.batcher = batcher_create(&rig.backend, 0, 0);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    batcher_destroy(rig.batcher);
    assert_int_equal(rig.answered, rig.request_count);
    return 0;
}

static void on_done(struct request *request) {
    (void)request;
    rig.answered++;
}

enum kind { SEARCH, WRITE, WRITE_THAT_CONTINUES };

static void add(enum kind kind) {
    static const struct table_write write;
    struct request *request = &rig.requests[rig.request_count++];
    *request = (struct request){.matrix = &rig.table,
                                .options.top_k = 1,
                                .rows = 1,
                                .write = kind != SEARCH ? &write : NULL,
                                .write_continues = kind == WRITE_THAT_CONTINUES,
                                .flow = &rig.flow,
                                .done = on_done,
                                .internal = true};
    batcher_add(rig.batcher, request, 1);
}

static void run_all(void) {
    while (batcher_next(rig.batcher, 1) != NULL || batcher_in_flight(rig.batcher) > 0)
        (void)batcher_complete(rig.batcher, 1);
}

static void a_write_waits_for_the_open_pass_and_goes_before_the_next(void **state) {
    (void)state;
    add(SEARCH);
    assert_non_null(batcher_next(rig.batcher, 1));
    add(SEARCH);
    add(WRITE);
    add(SEARCH);
    run_all();
    assert_string_equal(rig.slices, "sswwss");
}

static void no_search_runs_between_the_parts_of_a_write(void **state) {
    (void)state;
    add(WRITE_THAT_CONTINUES);
    run_all();
    add(SEARCH);
    batcher_hurry(rig.batcher);
    run_all();
    assert_string_equal(rig.slices, "ww");
    assert_true(batcher_due_ns(rig.batcher) > 1);
    add(WRITE);
    run_all();
    assert_string_equal(rig.slices, "wwwwss");
}

static void a_failure_answers_every_write_and_search(void **state) {
    (void)state;
    add(WRITE_THAT_CONTINUES);
    assert_non_null(batcher_next(rig.batcher, 1));
    add(SEARCH);
    add(WRITE);
    batcher_fail(rig.batcher, 1);
    for (size_t i = 0; i < rig.request_count; i++)
        assert_int_equal(rig.requests[i].status, STATUS_DEVICE_FAILED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_write_waits_for_the_open_pass_and_goes_before_the_next, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(no_search_runs_between_the_parts_of_a_write, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_failure_answers_every_write_and_search, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
