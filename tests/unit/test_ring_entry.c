/* A ring's entry that was sent after the engine's turn began. */
#include "daemon/front/shm/ring_queue.h"
#include "proto/clock.h"
#include "tests/unit/core_support.h"

static struct request accepted;

/* Stands in for the engine. */
void engine_accept(struct engine *engine, struct request *request) {
    (void)engine;
    accepted = *request;
    matrix_release(request->matrix);
}

static void it_gets_the_version_and_the_time_at_which_it_is_read(void **state) {
    (void)state;
    static const char owner;
    static struct region_table regions;
    static _Alignas(4096) char memory[4096];
    struct region region = {.owner = &owner, .size = 4096};
    region_table_add(&regions, &region);
    struct registry_view view = {.registry = registry_create()};
    struct ring_context context = {.scope = {&view, &regions, region.size}};
    struct ring_queue *queue = ring_queue_create(memory, 1, -1, &owner);
    queue->context = &context;

    struct matrix old = test_matrix("w", 1, 1, DTYPE_F16), new = test_matrix("w", 1, 1, DTYPE_F16);
    struct error error;
    assert_true(registry_publish(view.registry, (struct matrix *[]){&old}, 1, NULL, &error));
    assert_ptr_equal(registry_view_catalog(&view)->fallback, &old);
    assert_true(registry_publish(view.registry, (struct matrix *[]){&new}, 1, NULL, &error));

    struct ring_entry *entry = queue->view.entries;
    *entry = (struct ring_entry){.dtype = DTYPE_F16, .rows = 1, .columns = 1, .out_size = 2, .timeout_us = 1};
    entry->in_region = entry->out_region = region.id;
    entry->out_offset = REGION_ALIGNMENT;
    ring_publish(&entry->sequence, 1);
    uint64_t sent_ns = clock_now_ns();
    assert_int_equal(ring_queue_take(queue, sent_ns - 1), 1);
    assert_ptr_equal(accepted.matrix, &new);
    assert_true(accepted.accepted_ns >= sent_ns);
    free(queue);
    registry_view_close(&view);
    registry_destroy(view.registry);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_gets_the_version_and_the_time_at_which_it_is_read)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
