/* Slices run one at a time, in the order submitted. The engine thread leads the pool from inside `poll`. */
#include "daemon/backend/cpu/cpu.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "daemon/backend/cpu/pool.h"
#include "daemon/backend/cpu/tables.h"
#include "daemon/backend/cpu/work.h"
#include "daemon/backend/value_type.h"
#include "daemon/epilogue/epilogue.h"
#include "daemon/support/core_limit.h"
#include "proto/arithmetic.h"

/* Raise the revision with any change to the bits of a result. */
#define ARITHMETIC "cpu/fp32-fma-chain/2"

struct cpu_backend {
    struct backend backend;
    struct cpu_pool *pool;
    struct cpu_work *work;
    size_t work_bytes;
    _Atomic uint64_t matrix_bytes;

    struct cpu_tables tables;

    struct slice slices[BACKEND_IN_FLIGHT]; /* one without a matrix stands for a table's */
    uint32_t oldest, in_flight;
    enum cpu_stage next_stage; /* of the oldest slice */
};

static struct cpu_backend *cpu_of(const struct backend *backend) {
    return CONTAINER_OF(backend, struct cpu_backend, backend);
}

static void *map_zeroed(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory != MAP_FAILED ? memory : NULL;
}

static bool matrix_create(struct backend *backend, const struct backend_matrix_spec *spec,
                          struct backend_matrix **created, struct error *error) {
    if (spec->epilogue != NULL && !epilogue_runs_on_cpu(spec->epilogue))
        return error_set(error, STATUS_BAD_REQUEST,
                         "epilogue_ir runs only on a GPU; use an epilogue expression, or --backend cuda");
    size_t padded_n = round_up(spec->n, STRIP_COLUMNS);
    size_t strips_bytes = padded_n * spec->k * dtype_bytes(spec->dtype);
    size_t vectors_bytes = sizeof(float) * spec->n * spec->vector_count;
    size_t bytes = strips_bytes + vectors_bytes;
    struct backend_matrix *matrix = malloc(sizeof *matrix);
    void *memory = matrix != NULL ? map_zeroed(bytes) : NULL;
    if (memory == NULL) {
        free(matrix);
        return error_set(error, STATUS_OVERLOADED, "out of host memory: a %u x %u matrix needs %zu bytes",
                         spec->n, spec->k, bytes);
    }
    (void)madvise(memory, bytes, MADV_HUGEPAGE);
    *matrix = (struct backend_matrix){.spec = *spec, .strips = memory, .mapped_bytes = bytes};
    if (vectors_bytes > 0)
        matrix->spec.vectors = memcpy((char *)memory + strips_bytes, spec->vectors, vectors_bytes);
    cpu_of(backend)->matrix_bytes += bytes;
    *created = matrix;
    return true;
}

static bool matrix_upload(struct backend *backend, struct backend_matrix *matrix, uint32_t first_row,
                          uint32_t rows, const void *weights, struct error *error) {
    (void)backend, (void)error;
    accumulate_pack(matrix->strips, value_type_of(matrix->spec.dtype), matrix->spec.k, first_row, rows,
                    weights);
    return true;
}

/* There is one order of operations and one kernel, so nothing to choose. */
static bool matrix_plan(struct backend *backend, struct backend_matrix *matrix, struct error *error) {
    (void)backend, (void)matrix, (void)error;
    return true;
}

static void matrix_destroy(struct backend *backend, struct backend_matrix *matrix) {
    cpu_of(backend)->matrix_bytes -= matrix->mapped_bytes;
    munmap(matrix->strips, matrix->mapped_bytes);
    free(matrix);
}

static bool host_register(struct backend *backend, struct backend_buffer *buffer, struct error *error) {
    (void)backend, (void)error;
    buffer->address = (uintptr_t)buffer->host;
    return true;
}

static void forget_buffer(struct backend *backend, struct backend_buffer *buffer) {
    (void)backend;
    buffer->address = 0;
}

static bool device_alloc(struct backend *backend, size_t bytes, struct backend_buffer *buffer, int *fd,
                         struct error *error) {
    (void)backend, (void)bytes, (void)buffer;
    *fd = -1;
    return error_set(error, STATUS_BAD_REQUEST, "the CPU backend has no device memory; ask for host memory");
}

/* Slices run one at a time, so a short pass that is made early only loses the company of later rows. */
static uint32_t pass_rows(struct backend *backend, const struct backend_matrix *matrix,
                          uint64_t waiting_rows) {
    const struct cpu_backend *cpu = cpu_of(backend);
    uint32_t full_rows = cpu_work_pass_rows(matrix, UINT64_MAX);
    bool busy_with_it = cpu->in_flight > 0;
    for (uint32_t i = 0; i < cpu->in_flight; i++)
        busy_with_it &= cpu->slices[(cpu->oldest + i) % BACKEND_IN_FLIGHT].matrix == matrix;
    return busy_with_it && waiting_rows < full_rows ? 0 : cpu_work_pass_rows(matrix, waiting_rows);
}

static uint32_t slice_columns(struct backend *backend, const struct slice *slice) {
    return cpu_work_slice_columns(cpu_of(backend)->work, slice);
}

static void submit(struct backend *backend, const struct slice *slice) {
    struct cpu_backend *cpu = cpu_of(backend);
    cpu->slices[(cpu->oldest + cpu->in_flight++) % BACKEND_IN_FLIGHT] = *slice;
}

struct cpu_tables *cpu_tables_of(const struct backend *backend) {
    return &cpu_of(backend)->tables;
}

void cpu_queue_table_slice(struct backend *backend) {
    submit(backend, &(struct slice){0});
}

/* Starts the oldest slice's stages for as long as each is finished at once. True if all of them are. */
static bool advance(struct cpu_backend *cpu) {
    if (cpu->slices[cpu->oldest].matrix == NULL)
        return cpu_tables_advance(&cpu->tables, cpu->pool);
    while (cpu_pool_finished(cpu->pool)) {
        if (cpu->next_stage == CPU_STAGES)
            return true;
        if (cpu->next_stage == CPU_GATHER)
            cpu_work_begin(cpu->work, &cpu->slices[cpu->oldest]);
        struct cpu_job job = cpu_work_stage(cpu->work, cpu->next_stage++);
        if (job.items > 0)
            cpu_pool_start(cpu->pool, job.run, cpu->work, job.items);
    }
    return false;
}

static int poll_slices(struct backend *backend, uint64_t now_ns, struct error *error) {
    (void)now_ns, (void)error;
    struct cpu_backend *cpu = cpu_of(backend);
    if (cpu->in_flight == 0)
        return 0;
    if (!advance(cpu)) {
        cpu_pool_help(cpu->pool);
        if (!advance(cpu))
            return 0;
    }
    cpu->next_stage = CPU_GATHER;
    cpu->oldest = (cpu->oldest + 1) % BACKEND_IN_FLIGHT;
    cpu->in_flight--;
    return 1;
}

static void rest(struct backend *backend) {
    cpu_pool_rest(cpu_of(backend)->pool);
}

static uint64_t memory_bytes(const struct backend *backend) {
    return cpu_of(backend)->matrix_bytes + cpu_of(backend)->work_bytes + cpu_of(backend)->tables.bytes;
}

static void close_backend(struct backend *backend) {
    struct cpu_backend *cpu = cpu_of(backend);
    cpu_pool_destroy(cpu->pool);
    cpu_tables_close(&cpu->tables);
    if (cpu->work != NULL)
        munmap(cpu->work, cpu->work_bytes);
    free(cpu);
}

static const struct backend_ops ops = {
    .matrix_create = matrix_create,
    .matrix_upload = matrix_upload,
    .matrix_plan = matrix_plan,
    .matrix_destroy = matrix_destroy,
    .host_register = host_register,
    .host_unregister = forget_buffer,
    .device_alloc = device_alloc,
    .device_free = forget_buffer,
    .pass_rows = pass_rows,
    .slice_columns = slice_columns,
    .submit = submit,
    .poll = poll_slices,
    .rest = rest,
    .memory_bytes = memory_bytes,
    .close = close_backend,
};

static bool equip(struct cpu_backend *cpu, const struct backend_config *config, struct error *error) {
    const char *isa = config->cpu_isa != NULL ? config->cpu_isa : "auto";
    const struct accumulator *accumulator = accumulator_find(isa);
    if (accumulator == NULL)
        return error_set(error, STATUS_BAD_REQUEST,
                         "cpu.isa is \"%s\", which this processor cannot run; use \"%s\" or \"auto\"", isa,
                         accumulator_find("auto")->name);
    uint32_t threads = config->cpu_threads > 0 ? (uint32_t)config->cpu_threads : core_limit_count();
    cpu->work_bytes = sizeof *cpu->work + threads * sizeof(struct cpu_tile);
    cpu->work = map_zeroed(cpu->work_bytes);
    if (cpu->work == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for %zu bytes of scratch", cpu->work_bytes);
    cpu->work->accumulator = accumulator;
    cpu->work->threads = threads;
    (void)snprintf(cpu->backend.info.device, sizeof cpu->backend.info.device, "CPU (%s, %u thread%s)",
                   accumulator->name, threads, threads == 1 ? "" : "s");
    return cpu_tables_open(&cpu->tables, accumulator->name, threads, error) &&
           cpu_pool_create(threads, config->spin_us, &cpu->pool, error);
}

bool cpu_backend_open(const struct backend_config *config, struct backend **backend, struct error *error) {
    struct cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (cpu == NULL)
        return error_set(error, STATUS_OVERLOADED, "no memory for the CPU backend");
    cpu->backend = (struct backend){
        .ops = &ops, .tables = &cpu_table_ops, .info = {.name = "cpu", .arithmetic = ARITHMETIC}};
    if (!equip(cpu, config, error)) {
        close_backend(&cpu->backend);
        return false;
    }
    *backend = &cpu->backend;
    return true;
}
