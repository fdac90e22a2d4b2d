#include "daemon/table/self_check.h"

#include <inttypes.h>
#include <sys/mman.h>

/* Enough rows for the screen to rule some out. */
enum { ROWS = 192, DIM = 40, K = 4, BUFFER_BYTES = 64 << 10 };

struct exchange {
    _Alignas(256) float query[DIM];
    _Alignas(256) int64_t ids[K];
    _Alignas(256) float scores[K];
};

/* Integers from -8 to 7. Row ROWS is the query. */
static void fill(uint32_t round, uint32_t row, float vector[DIM]) {
    uint64_t state = (uint64_t)round * (ROWS + 1) + row;
    for (uint32_t i = 0; i < DIM; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        vector[i] = (float)(state >> 60) - 8;
    }
}

static int64_t attribute_of(uint32_t round, uint32_t row) {
    return (round + row) % 3;
}

static bool set_up(struct self_check *check, struct table_device *device, struct error *error) {
    static const struct definition definition = {DIM, METRIC_DOT, DTYPE_F32, 1, {{"a", ATTRIBUTE_INT}}};
    if (!device_copy_open(&check->copy, device, "", &definition, error) ||
        !device_copy_reserve(&check->copy, ROWS, error))
        return false;
    void *memory = mmap(NULL, BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return table_out_of_memory(error);
    check->buffer = (struct backend_buffer){.host = memory, .bytes = BUFFER_BYTES};
    if (device->backend->ops->host_register(device->backend, &check->buffer, error))
        return sem_init(&check->done, 0, 0) == 0;
    munmap(memory, BUFFER_BYTES);
    check->buffer.host = NULL;
    return false;
}

void self_check_close(struct self_check *check) {
    void *memory = check->buffer.host;
    if (memory != NULL) {
        struct backend *backend = check->copy.device->backend;
        backend->ops->host_unregister(backend, &check->buffer);
        munmap(memory, BUFFER_BYTES);
        sem_destroy(&check->done);
    }
    device_copy_close(&check->copy);
    *check = (struct self_check){0};
}

static bool write_rows(struct self_check *check, struct error *error) {
    float vector[DIM];
    struct stored_row row = {.vector = vector};
    for (uint32_t i = 0; i < ROWS; i++) {
        fill(check->round, i, vector);
        row.id = i;
        row.values[0].integer = attribute_of(check->round, i);
        if (!device_copy_set(&check->copy, &row, ROWS - i, error))
            return false;
    }
    device_copy_publish(&check->copy);
    return true;
}

static void on_done(struct request *request) {
    sem_post(&CONTAINER_OF(request, struct self_check, request)->done);
}

static bool search(struct self_check *check, struct error *error) {
    static const struct filter_test nonzero = {
        .if_inside = FILTER_FAIL, .if_outside = FILTER_PASS, .if_null = FILTER_FAIL};
    static const struct search_filter filter = {.tests = &nonzero, .test_count = 1};
    struct exchange *exchange = check->buffer.host;
    memset(exchange, 0xff, sizeof *exchange);
    fill(check->round, ROWS, exchange->query);
    check->request = (struct request){.matrix = &check->copy.matrix,
                                      .options = {.a_dtype = DTYPE_F32, .out_dtype = DTYPE_F32, .top_k = K},
                                      .rows = 1,
                                      .filter = &filter,
                                      .a.start = {&check->buffer, offsetof(struct exchange, query)},
                                      .c.start = {&check->buffer, offsetof(struct exchange, ids)},
                                      .indices.start = {&check->buffer, offsetof(struct exchange, scores)},
                                      .flow = &check->flow,
                                      .done = on_done};
    engine_submit_internal(check->copy.device->engine, &check->request);
    while (sem_wait(&check->done) != 0)
        continue;
    return check->request.status == STATUS_OK ||
           error_set(error, STATUS_DEVICE_FAILED, "the checked search ended with %s",
                     status_name(check->request.status));
}

static bool verify(const struct self_check *check, struct error *error) {
    const struct exchange *exchange = check->buffer.host;
    float query[DIM], vector[DIM], scores[ROWS];
    fill(check->round, ROWS, query);
    for (uint32_t row = 0; row < ROWS; row++) {
        fill(check->round, row, vector);
        scores[row] = attribute_of(check->round, row) != 0 ? 0 : -INFINITY;
        for (uint32_t i = 0; i < DIM; i++)
            scores[row] += query[i] * vector[i];
    }
    for (uint32_t place = 0; place < K; place++) {
        uint32_t best = 0;
        for (uint32_t row = 1; row < ROWS; row++)
            best = scores[row] > scores[best] ? row : best;
        if (exchange->ids[place] != best || exchange->scores[place] != scores[best])
            return error_set(error, STATUS_DEVICE_FAILED,
                             "the checked search is wrong: place %u must be id %u with %g, got id %" PRId64
                             " with %g",
                             place, best, scores[best], exchange->ids[place], exchange->scores[place]);
        scores[best] = -INFINITY;
    }
    return true;
}

bool self_check_run(struct self_check *check, struct table_device *device, struct error *error) {
    if (check->buffer.host == NULL && !set_up(check, device, error)) {
        self_check_close(check);
        return false;
    }
    check->round++;
    return write_rows(check, error) && search(check, error) && verify(check, error);
}
