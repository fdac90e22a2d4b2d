/* The loader over a CPU backend that can be made to misbehave. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "daemon/loader/loader.h"

static struct rig {
    uv_loop_t loop;
    struct flags flags;
    struct config config;
    struct backend *backend;
    const struct backend_ops *real;
    struct backend_ops ops;
    struct registry *registry;
    struct engine *engine;
    struct state_dir *state;
    struct loader *loader;

    bool shifts_rows, is_full, waits;
    uv_sem_t uploading, may_go_on;
    atomic_int alive;
    int uploads, uploads_at_job, published;
} rig;

static bool create(struct backend *backend, const struct backend_matrix_spec *spec,
                   struct backend_matrix **matrix, struct error *error) {
    if (rig.is_full)
        return error_set(error, STATUS_OVERLOADED, "the device is full");
    rig.alive++;
    return rig.real->matrix_create(backend, spec, matrix, error);
}

static bool upload(struct backend *backend, struct backend_matrix *matrix, uint32_t first_row, uint32_t rows,
                   const void *weights, struct error *error) {
    if (rig.waits && ++rig.uploads == 2) {
        uv_sem_post(&rig.uploading);
        uv_sem_wait(&rig.may_go_on);
    }
    return rig.real->matrix_upload(backend, matrix, first_row, rows, weights, error) &&
           (!rig.shifts_rows ||
            rig.real->matrix_upload(backend, matrix, first_row + 1, rows - 1, weights, error));
}

static void destroy(struct backend *backend, struct backend_matrix *matrix) {
    rig.alive--;
    rig.real->matrix_destroy(backend, matrix);
}

static void count_published(void *context) {
    (void)context;
    rig.published++;
}

static void ignore_load(struct load *load) {
    (void)load;
}

static void ignore_job(struct loader_job *job) {
    (void)job;
}

/* `flag` is one more for the daemon's command line. */
static void start(char *matrix, char *flag) {
    memset(&rig, 0, sizeof rig);
    struct error error;
    char *arguments[] = {"matmuld", "--check", "--matrix", matrix, flag, NULL};
    assert_true(flags_parse(flag ? 5 : 4, arguments, &rig.flags, &error));
    assert_true(config_load(&rig.flags, &rig.config, &error));
    struct backend_config cpu = {.name = "cpu", .cpu_threads = 1, .cpu_isa = "auto"};
    assert_true(backend_open(&cpu, &rig.backend, &error));
    rig.real = rig.backend->ops;
    rig.ops = *rig.real;
    rig.ops.matrix_create = create;
    rig.ops.matrix_upload = upload;
    rig.ops.matrix_destroy = destroy;
    rig.backend->ops = &rig.ops;

    rig.registry = registry_create();
    struct engine_config engine = {
        .backend = rig.backend, .registry = rig.registry, .max_rows = 64, .cpu = -1};
    assert_true(engine_start(&engine, &rig.engine, &error));
    assert_int_equal(uv_loop_init(&rig.loop), 0);
    assert_int_equal(uv_sem_init(&rig.uploading, 0) | uv_sem_init(&rig.may_go_on, 0), 0);
    static const struct options no_folder;
    assert_true(state_dir_open(&no_folder, -1, true, &rig.state, &error));
    struct loader_config loader = {.state_dir = rig.state,
                                   .loop = &rig.loop,
                                   .backend = rig.backend,
                                   .registry = rig.registry,
                                   .engine = rig.engine,
                                   .flags = &rig.flags,
                                   .config = &rig.config,
                                   .published = count_published};
    assert_true(loader_start(&loader, &rig.loader, &error));
}

static void run_until_idle(void) {
    while (!loader_is_idle(rig.loader))
        (void)uv_run(&rig.loop, UV_RUN_ONCE);
}

static void stop(void) {
    engine_stop(rig.engine);
    registry_destroy(rig.registry);
    loader_stop(rig.loader);
    state_dir_close(rig.state);
    assert_int_equal(rig.alive, 0);
    assert_int_equal(uv_run(&rig.loop, UV_RUN_DEFAULT), 0);
    assert_int_equal(uv_loop_close(&rig.loop), 0);
    rig.backend->ops->close(rig.backend);
    uv_sem_destroy(&rig.uploading);
    uv_sem_destroy(&rig.may_go_on);
    config_free(&rig.config);
    flags_free(&rig.flags);
}

static struct error load(enum load_kind kind) {
    struct load change = {.kind = kind, .done = ignore_load};
    loader_load(rig.loader, &change);
    run_until_idle();
    return change.error;
}

static void a_wrong_product_never_serves(void **state) {
    (void)state;
    char *treatments[] = {NULL, "--set=matrices.w.normalize=true", "--set=matrices.w.epilogue=gelu(x) + n"};
    for (size_t i = 0; i < COUNT_OF(treatments); i++) {
        start("w=random:20x4097", treatments[i]);
        rig.shifts_rows = true;
        struct error error = load(LOAD_INITIAL);
        assert_int_equal(error.status, STATUS_DEVICE_FAILED);
        assert_non_null(strstr(error.message, "checked product is wrong"));
        assert_int_equal(load(LOAD_RELOAD).status, STATUS_RELOAD_FAILED);
        assert_true(loader_last_reload_failed(rig.loader));
        assert_int_equal(rig.published, 0);

        rig.shifts_rows = false;
        assert_int_equal(load(LOAD_RELOAD).status, STATUS_OK);
        assert_false(loader_last_reload_failed(rig.loader));
        assert_int_equal(rig.published, 1);
        stop();
    }
}

static void a_full_device_fails_one_reload(void **state) {
    (void)state;
    start("w=random:4x4", NULL);
    rig.is_full = true;
    struct error error = load(LOAD_RELOAD);
    assert_int_equal(error.status, STATUS_RELOAD_FAILED);
    assert_string_equal(error.message, "matrix \"w\": the device is full");
    rig.is_full = false;
    assert_int_equal(load(LOAD_RELOAD).status, STATUS_OK);
    stop();
}

static void note_uploads(struct loader_job *job) {
    (void)job;
    rig.uploads_at_job = rig.uploads;
}

static void a_load_shows_progress_lets_jobs_pass_and_can_be_cancelled(void **state) {
    (void)state;
    start("w=random:1024x1024", NULL);
    struct load_progress progress;
    assert_false(loader_progress(rig.loader, &progress));
    rig.waits = true;
    struct load change = {.kind = LOAD_INITIAL, .done = ignore_load};
    loader_load(rig.loader, &change);
    uv_sem_wait(&rig.uploading);

    assert_true(loader_progress(rig.loader, &progress));
    assert_string_equal(progress.matrix, "w");
    assert_int_equal(progress.total_bytes, 2 << 20);
    assert_in_range(progress.done_bytes, 1, progress.total_bytes / 2);
    struct loader_job job = {.run = note_uploads, .done = ignore_job};
    loader_submit(rig.loader, &job);
    (void)uv_run(&rig.loop, UV_RUN_ONCE); /* the job ends while the load is stuck in the device */
    assert_int_equal(rig.uploads_at_job, 2);
    loader_cancel(rig.loader);
    uv_sem_post(&rig.may_go_on);
    run_until_idle();

    assert_int_equal(rig.uploads, 2);
    assert_int_equal(change.error.status, STATUS_UNAVAILABLE);
    assert_false(loader_progress(rig.loader, &progress));
    stop();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_product_never_serves),
        cmocka_unit_test(a_full_device_fails_one_reload),
        cmocka_unit_test(a_load_shows_progress_lets_jobs_pass_and_can_be_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
