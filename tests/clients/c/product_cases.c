#include <stdlib.h>

#include "proto/dtype.h"
#include "tests/clients/c/cases.h"

/* Small integers, whose products every dtype holds exactly. */
static uint64_t put_table(mmd_client *client, uint64_t n, const char *label) {
    float values[] = {1, 0, 0, 1, 1, 1, 2, -1};
    uint16_t b[COUNT_OF(values)];
    dtype_narrow(DTYPE_F16, values, b, COUNT_OF(values));
    mmd_weights weights = {
        .size = sizeof weights, .dtype = MMD_F16, .matrix = "table", .label = label, .n = n, .k = 2, .b = b};
    uint64_t version;
    assert_ok(mmd_put(client, &weights, &version));
    return version;
}

static void every_option_reaches_the_daemon(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    const char *label = "a \"b\" \\ \xc3\xa9\xf0\x9f\x99\x82";
    uint64_t version = put_table(client, 4, label);
    float a[] = {3, 5}, c[4];
    mmd_request request = {.size = sizeof request,
                           .flags = MMD_MATCH_VERSION,
                           .matrix = "table",
                           .m = 1,
                           .k = 2,
                           .dtype = MMD_F32,
                           .out_dtype = MMD_F32,
                           .a = a,
                           .c = c,
                           .c_bytes = sizeof c,
                           .version = version,
                           .label = label,
                           .timeout_us = UINT64_MAX,
                           .tag = 77};
    mmd_result result = {.size = sizeof result};
    assert_ok(mmd_gemm(client, &request, &result, PATIENCE_US));
    assert_memory_equal(c, ((float[]){3, 5, 8, 1}), sizeof c);
    assert_true(result.tag == 77 && result.m == 1 && result.columns == 4 && result.bytes == sizeof c);
    assert_true(result.dtype == MMD_F32 && result.version == version);
    assert_string_equal(result.label, label);

    request.top_k = 2;
    assert_ok(mmd_gemm(client, &request, &result, PATIENCE_US));
    assert_true(c[0] == 8 && c[1] == 5 && result.columns == 2 && result.bytes == 16);
    assert_memory_equal(c + 2, ((int32_t[]){2, 1}), 8);

    request.top_k = 0;
    request.reduce = MMD_REDUCE_SUM;
    assert_ok(mmd_gemm(client, &request, &result, PATIENCE_US));
    assert_true(c[0] == 17 && result.columns == 1);
    assert_string_equal(result.label, label);

    request.version++;
    assert_status(mmd_gemm(client, &request, &result, PATIENCE_US), MMD_VERSION_MISMATCH);
    request.version--;
    request.label = "other";
    assert_status(mmd_gemm(client, &request, &result, PATIENCE_US), MMD_VERSION_MISMATCH);

    mmd_request empty = request_for(NULL, NULL, 0);
    assert_ok(mmd_gemm(client, &empty, &result, PATIENCE_US));
    assert_true(result.m == 0 && result.columns == W_N && result.bytes == 0);
    assert_string_equal(result.label, "one");
    mmd_close(client);
}

static void a_grown_matrix_does_not_overrun_c(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    mmd_buffer *buffer = new_buffer(client, 64);
    float a[] = {3, 5}, *c = mmd_buffer_data(buffer);
    mmd_request request = {.size = sizeof request, .matrix = "table", .m = 1, .k = 2, .a = a, .c = c};
    request.dtype = request.out_dtype = MMD_F32;
    request.c_bytes = 3 * sizeof(float);
    c[3] = -7;
    put_table(client, 3, NULL);
    assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
    put_table(client, 4, NULL);
    assert_status(mmd_gemm(client, &request, NULL, PATIENCE_US), MMD_BAD_REQUEST);
    assert_non_null(strstr(mmd_last_error(), "takes 16 bytes, and was given room for 12"));
    assert_true(c[3] == -7);
    assert_ok(mmd_stats(client, NULL));
    mmd_buffer_free(buffer);
    mmd_close(client);
}

/* Aligned or not, in a buffer or not, and never at the same address or with the same values. */
static void bits_do_not_depend_on_placement(void **state) {
    (void)state;
    enum { HALF = 1 << 15 };
    static char plain[2 * HALF];
    mmd_client *client = connect_default();
    mmd_buffer *buffer = new_buffer(client, sizeof plain);
    char *homes[] = {mmd_buffer_data(buffer), plain};
    for (unsigned i = 0; i < 120; i++) {
        uint64_t m = 1 + i * i % 67;
        char *a = homes[i % 3 == 1] + 16 * i + (i % 5 == 2 ? 2 : 0);
        char *c = homes[i % 4 == 1] + HALF + 48 * i + (i % 7 == 3 ? 6 : 0);
        fill_rows(a, m * W_K, i);
        mmd_request request = request_for(a, c, m);
        memset(c, 0xff, request.c_bytes + 1);
        assert_ok(mmd_gemm(client, &request, NULL, PATIENCE_US));
        assert_same_as_payload(&request);
        assert_int_equal((unsigned char)c[request.c_bytes], 0xff);
    }
    mmd_buffer_free(buffer);
    mmd_close(client);
}

/* The daemon's pipeline limits are far below this, and so are the socket's buffers. */
static void a_deep_pipeline_keeps_its_order(void **state) {
    (void)state;
    enum { DEPTH = 100, M = 16 };
    static uint16_t a[DEPTH][M * BIG_K], c[DEPTH][M * BIG_N];
    mmd_client *client = connect_with((mmd_options){.depth = DEPTH});
    mmd_request requests[DEPTH];
    for (unsigned i = 0; i < DEPTH; i++) {
        fill_rows(a[i], COUNT_OF(a[i]), i);
        requests[i] = request_for(a[i], c[i], M);
        requests[i].matrix = i % 10 == 3 ? "missing" : "big";
        requests[i].k = BIG_K;
        requests[i].c_bytes = sizeof c[i];
        requests[i].tag = i;
        assert_ok(mmd_submit(client, &requests[i]));
    }
    assert_status(mmd_submit(client, &requests[0]), MMD_BUSY);
    assert_status(mmd_gemm(client, &requests[0], NULL, 0), MMD_BUSY);
    assert_ok(mmd_info(client, NULL));
    for (unsigned i = 0; i < DEPTH; i++) {
        mmd_result result = {.size = sizeof result};
        assert_int_equal(mmd_outstanding(client), DEPTH - i);
        assert_status(mmd_wait(client, &result, PATIENCE_US), i % 10 == 3 ? MMD_UNKNOWN_MATRIX : MMD_OK);
        assert_int_equal(result.tag, i);
        if (i % 10 == 3)
            assert_non_null(strstr(mmd_last_error(), "\"missing\"; the daemon serves big, table, w"));
        else
            assert_same_as_payload(&requests[i]);
    }
    assert_status(mmd_wait(client, NULL, PATIENCE_US), MMD_IDLE);
    mmd_close(client);
}

static void assert_refused(mmd_client *client, const void *request, mmd_status status, const char *text) {
    assert_status(mmd_gemm(client, request, NULL, PATIENCE_US), status);
    if (strstr(mmd_last_error(), text) == NULL)
        fail_msg("wanted \"%s\" in \"%s\"", text, mmd_last_error());
}

#define assert_refuses(change, status, text)                                                                 \
    do {                                                                                                     \
        mmd_request bad = good;                                                                              \
        (change);                                                                                            \
        assert_refused(client, &bad, status, text);                                                          \
    } while (0)

static void mistakes_are_named_and_the_client_goes_on(void **state) {
    (void)state;
    mmd_client *client = connect_default(), *other = connect_default();
    mmd_buffer *small = new_buffer(client, 256), *foreign = new_buffer(other, 256);
    float a[W_K] = {0};
    uint16_t c[W_N];
    char long_name[MMD_NAME_BYTES + 1] = "";
    memset(long_name, 'x', MMD_NAME_BYTES);
    const mmd_request good = request_for(a + 2, c, 1);

    assert_refuses(bad.size = 8, MMD_INVALID, "mmd_request.size");
    assert_refuses(bad.flags = 2, MMD_INVALID, "unknown flags");
    assert_refuses(bad.version = 2, MMD_INVALID, "MMD_MATCH_VERSION");
    assert_refuses(bad.dtype = 0, MMD_INVALID, "dtype must be");
    assert_refuses(bad.reduce = 7, MMD_INVALID, "reduce must be");
    assert_refuses(bad.matrix = long_name, MMD_INVALID, "may have 63 bytes");
    assert_refuses(bad.matrix = "\xff", MMD_INVALID, "UTF-8");
    assert_refuses(bad.a = NULL, MMD_INVALID, "got NULL");
    assert_refuses(bad.c = a, MMD_INVALID, "overlap");
    assert_refuses(bad.a_buffer = small, MMD_INVALID, "not both");
    assert_refuses((bad.a = NULL, bad.a_buffer = foreign), MMD_INVALID, "another client");
    assert_refuses(bad.a = (char *)mmd_buffer_data(small) + 240, MMD_INVALID, "its buffer has 256");
    assert_refuses(bad.m = UINT64_MAX / 2, MMD_TOO_LARGE, "fewer rows");
    assert_refuses(bad.k = W_K - 1, MMD_SHAPE_MISMATCH, "K=24");
    assert_refuses(bad.dtype = MMD_BF16, MMD_DTYPE_MISMATCH, "bf16");
    assert_refuses(bad.top_k = W_N + 1, MMD_BAD_REQUEST, "top_k");
    assert_refuses((bad.a = a, bad.dtype = MMD_F32), MMD_BAD_REQUEST, "takes 160 bytes"); /* C is f32 too */

    struct {
        mmd_request known;
        uint64_t newer;
    } future = {good, 1};
    future.known.size = sizeof future;
    assert_refused(client, &future, MMD_INVALID, "update the library");
    future.newer = 0;
    assert_ok(mmd_gemm(client, &future.known, NULL, PATIENCE_US));

    void *freed = mmd_buffer_data(small);
    mmd_buffer_free(small);
    assert_refuses(bad.a = freed, MMD_INVALID, "has been freed");
    mmd_buffer_free(foreign);
    mmd_close(other);
    mmd_close(client);
}

static void questions_are_answered(void **state) {
    (void)state;
    mmd_client *client = connect_default();
    assert_string_equal(mmd_socket_path(client), getenv("MATMULD_SOCKET"));
    const char *json;
    int ready = 0;
    assert_ok(mmd_health(client, &ready, &json));
    assert_true(ready && strstr(json, "\"ready\"") != NULL);
    assert_ok(mmd_stats(client, &json));
    assert_non_null(strstr(json, "\"queued_rows\""));
    assert_ok(mmd_reload(client, NULL));

    mmd_matrix matrix = {.size = sizeof matrix};
    assert_ok(mmd_describe(client, NULL, &matrix));
    assert_true(matrix.n == W_N && matrix.k == W_K && matrix.dtype == MMD_F16);
    assert_string_equal(matrix.name, "w");
    assert_string_equal(matrix.label, "one");
    uint64_t version = put_table(client, 2, NULL);
    assert_ok(mmd_describe(client, "table", &matrix));
    assert_true(matrix.version == version && matrix.label[0] == '\0');
    assert_status(mmd_describe(client, "missing", &matrix), MMD_UNKNOWN_MATRIX);
    assert_non_null(strstr(mmd_last_error(), "big, table, w"));
    mmd_close(client);
}

/* For a daemon whose limits leave no room for a ring, or for this request's tensors. */
static void only_the_automatic_transport_falls_back(void **state) {
    (void)state;
    enum { M = 8192 };
    static uint16_t a[M * W_K], c[M * W_N];
    fill_rows(a, COUNT_OF(a), 1);
    mmd_client *client = connect_default();
    for (uint64_t m = 1; m <= M; m *= M) {
        mmd_request request = request_for(a, c, m);
        bool works = transport <= MMD_TRANSPORT_PAYLOAD || (transport == MMD_TRANSPORT_REGIONS && m == 1);
        mmd_status status = mmd_gemm(client, &request, NULL, PATIENCE_US);
        assert_status(status, works ? MMD_OK : MMD_TOO_LARGE);
        if (works)
            assert_same_as_payload(&request);
    }
    mmd_close(client);
}

/* One short request between large ones: a second would be refused whenever the first was still under way. */
static void submit_one_short_among_refused(mmd_client *client) {
    enum { M = 60000, REQUESTS = 5, SHORT = 2 };
    static uint16_t unused[M * W_N];
    uint16_t a[W_K], c[W_N] = {0};
    fill_rows(a, W_K, 1);
    mmd_request requests[REQUESTS];
    void *large[REQUESTS];
    for (unsigned i = 0; i < REQUESTS; i++) {
        large[i] = i != SHORT ? calloc(M, sizeof a) : NULL;
        requests[i] = i != SHORT ? request_for(large[i], unused, M) : request_for(a, c, 1);
        assert_ok(mmd_submit(client, &requests[i]));
    }
    for (unsigned i = 0; i < REQUESTS; i++) {
        assert_status(mmd_wait(client, NULL, PATIENCE_US), i != SHORT ? MMD_OVERLOADED : MMD_OK);
        free(large[i]); /* an early refusal gives the rows back too */
    }
    assert_same_as_payload(&requests[SHORT]);
}

/* The daemon has room only for a short request that is alone on its connection. */
static void a_refused_payload_leaves_the_pipeline_in_step(void **state) {
    (void)state;
    for (uint32_t flags = 0; flags <= MMD_EARLY_REFUSALS; flags += MMD_EARLY_REFUSALS) {
        mmd_client *client = connect_with((mmd_options){.flags = flags});
        submit_one_short_among_refused(client);
        submit_one_short_among_refused(client);
        mmd_close(client);
    }
}

const struct CMUnitTest product_cases[] = {
    cmocka_unit_test(every_option_reaches_the_daemon),
    cmocka_unit_test(a_grown_matrix_does_not_overrun_c),
    cmocka_unit_test(bits_do_not_depend_on_placement),
    cmocka_unit_test(a_deep_pipeline_keeps_its_order),
    cmocka_unit_test(mistakes_are_named_and_the_client_goes_on),
    cmocka_unit_test(questions_are_answered),
    cmocka_unit_test(only_the_automatic_transport_falls_back),
    cmocka_unit_test(a_refused_payload_leaves_the_pipeline_in_step),
    {0},
};
