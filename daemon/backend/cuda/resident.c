#include "daemon/backend/cuda/resident.h"

#include <sys/param.h>

#include "daemon/backend/cuda/buffers.h"

enum {
    BOARD_BYTES = 16 << 10,
    A_BYTES = 2 << 20,
    RESULTS_BYTES = 2 << 20,
    WATCHED_BYTES = RESULTS_BYTES + 2 * 2 * RESIDENT_K_MAX, /* the results, then the lone rows */
    MEMORY_BYTES = BOARD_BYTES + A_BYTES + WATCHED_BYTES,

    PATIENCE_MS = 200,
    KEEPALIVE_MS = 50,

    /* It starts on the second of a run of slices. Each time it is sent away before it has served a few, the
     * run must be twice as long, so traffic that alternates soon stops paying for it. */
    STREAK_MIN = 2,
    STREAK_MAX = 256,
    WORTHWHILE_SERVED = 8,
};
_Static_assert(sizeof(struct resident_board) <= BOARD_BYTES, "the board fits its place");

static uint64_t results_address(const struct resident *resident) {
    return resident->memory + BOARD_BYTES + A_BYTES;
}

static cudaError_t clear_watched(const struct resident *resident) {
    return cudaMemsetAsync(gpu_pointer(results_address(resident)), 0xff, WATCHED_BYTES, resident->stream);
}

bool resident_open(struct resident *resident, struct gpu *gpu, bool allowed, struct error *error) {
    const char *doing = "preparing the resident kernel";

    *resident = (struct resident){.gpu = gpu, .streak_needed = STREAK_MIN};
    resident->allowed =
        allowed && gpu->properties.cooperativeLaunch &&
        (uint32_t)gpu->properties.multiProcessorCount >= RESIDENT_RELAYS + RESIDENT_COLLECTORS;
    return gpu_check(
               cudaStreamCreateWithPriority(&resident->stream, cudaStreamNonBlocking, gpu->top_priority),
               doing, error) &&
           gpu_allocate_host(sizeof *resident->mailbox, (void **)&resident->mailbox, error) &&
           gpu_allocate(gpu, MEMORY_BYTES, 0, &resident->memory, error) &&
           gpu_check(clear_watched(resident), doing, error);
}

void resident_close(struct resident *resident) {
    resident_rest(resident);
    if (resident->stream != NULL) {
        resident_await_exit(resident);
        (void)cudaStreamDestroy(resident->stream);
    }
    if (resident->mailbox != NULL)
        (void)cudaFreeHost(resident->mailbox);
    gpu_free(resident->gpu, resident->memory, MEMORY_BYTES);
}

static uint32_t block_columns(const struct resident *resident, const struct backend_matrix *matrix) {
    return round_up(divide_up(matrix->n, (uint32_t)resident->gpu->properties.multiProcessorCount), 16);
}

static uint64_t shared_bytes(const struct resident *resident, const struct backend_matrix *matrix) {
    return 1024 + RESIDENT_SLOTS * RESIDENT_SLOT_BYTES +
           block_columns(resident, matrix) *
               (2ULL * round_up(matrix->k, STAGE_K) + sizeof(float) * matrix->vector_count);
}

/* 0 if the matrix does not fit on the chip. */
static uint32_t rows_max(const struct resident *resident, const struct backend_matrix *matrix) {
    if (!resident->allowed || matrix->kernels.table[KERNEL_RESIDENT].handle == NULL || matrix->normalize ||
        matrix->k % 8 != 0 || matrix->k > RESIDENT_K_MAX ||
        shared_bytes(resident, matrix) > matrix->kernels.table[KERNEL_RESIDENT].shared_bytes)
        return 0;
    uint32_t rows =
        MIN(A_BYTES / (2 * round_up(matrix->k, STAGE_K)), RESULTS_BYTES / (4 * round_up(matrix->n, 16)));
    return MIN(rows - rows % 8, RESIDENT_ROWS_MAX); /* relayed rows lie in whole groups */
}

uint32_t resident_expect(struct resident *resident, const struct backend_matrix *matrix,
                         uint64_t waiting_rows) {
    uint32_t most = rows_max(resident, matrix);
    bool is_due = resident->streak_id == matrix->id && resident->streak + 1 >= resident->streak_needed;
    resident->has_backlog = waiting_rows > most;
    return resident->has_backlog || !(is_due || resident->matrix_id == matrix->id) ? 0
                                                                                   : (uint32_t)waiting_rows;
}

/* A client with rows in device memory needs the GPU for its own kernels, and must not find it spinning. */
static bool takes_segment(const struct segment *segment) {
    uint64_t a = buffer_address(segment->a);
    uint64_t c = buffer_address(segment->c);
    return product_is_dense(&segment->options) && segment->options.a_dtype != DTYPE_F32 && a % 16 == 0 &&
           (a | c) >> POST_TAG_SHIFT == 0 && segment->a.buffer->host != NULL &&
           segment->c.buffer->host != NULL;
}

static bool takes_slice(const struct resident *resident, const struct slice *slice) {
    if (resident->has_backlog || slice->columns != slice->matrix->n ||
        slice->rows > rows_max(resident, slice->matrix))
        return false;
    for (uint32_t i = 0; i < slice->segment_count; i++)
        if (!takes_segment(&slice->segments[i]))
            return false;
    return true;
}

/* The release orders the table, and the client's rows before it, ahead of the word that completes the post.
 */
static void post(struct resident *resident, struct resident_row first, uint32_t rows_and_flags) {
    uint64_t tag = ++resident->sequence << POST_TAG_SHIFT;
    uint64_t words[POST_WORDS] = {[POST_A] = first.a,
                                  [POST_C] = first.c,
                                  [POST_CONTROL] = rows_and_flags | (uint64_t)resident->generation << 32,
                                  [POST_SEQUENCE] = resident->sequence};
    for (int i = 0; i < POST_WORDS; i++)
        __atomic_store_n(&resident->mailbox->post[i], words[i] | tag, __ATOMIC_RELEASE);
    resident->posted_ns = 0;
}

static void leave(struct resident *resident) {
    resident->must_leave = resident->awaited != 0;
    if (resident->matrix_id == 0 || resident->must_leave)
        return;
    gpu_note(resident->gpu, "the resident kernel leaves after %u slices", resident->served);
    resident->generation = (resident->generation + 1) & 0xffff;
    resident->matrix_id = 0;
    post(resident, (struct resident_row){0}, 0);
}

static struct resident_row first_row_of(const struct segment *segment) {
    return (struct resident_row){.a = buffer_address(segment->a),
                                 .c = buffer_address(segment->c) | (segment->options.out_dtype == DTYPE_F32)};
}

static void post_slice(struct resident *resident, const struct slice *slice) {
    const struct backend_matrix *matrix = slice->matrix;
    struct resident_row *next = resident->mailbox->table;
    for (uint32_t i = 0; slice->segment_count > 1 && i < slice->segment_count; i++) {
        const struct segment *segment = &slice->segments[i];
        struct resident_row row = first_row_of(segment);
        for (uint32_t j = 0; j < segment->rows; j++) {
            *next++ = row;
            row.a += 2ULL * matrix->k;
            row.c += dtype_bytes(segment->options.out_dtype) * matrix->n;
        }
    }
    post(resident, first_row_of(slice->segments),
         slice->rows | resident->lone_half | (slice->segment_count > 1 ? POST_USES_TABLE : 0));
    if (slice->rows == 1)
        resident->lone_half ^= POST_LONE_HALF;
    uint32_t runs = slice->rows * divide_up(matrix->n, RESIDENT_COLLECT_COLUMNS);
    resident->awaited = MIN(divide_up(runs, RESIDENT_LINK_WARPS), RESIDENT_COLLECTORS);
    resident->served++;
}

static bool start(struct resident *resident, const struct backend_matrix *matrix) {
    struct resident_params params = {.finish = weights_finish(matrix, 0, matrix->n),
                                     .mailbox = (uintptr_t)resident->mailbox,
                                     .board = resident->memory,
                                     .a = resident->memory + BOARD_BYTES,
                                     .results = results_address(resident),
                                     .lone = results_address(resident) + RESULTS_BYTES,
                                     .b = matrix->b,
                                     .first_sequence = resident->sequence + 1,
                                     .patience_ns = PATIENCE_MS * 1000000ULL,
                                     .generation = resident->generation,
                                     .k = matrix->k,
                                     .pitch = matrix->shape.pitch,
                                     .k_stages = divide_up(matrix->k, STAGE_K),
                                     .columns = round_up(matrix->n, 16),
                                     .block_columns = block_columns(resident, matrix)};
    struct launch launch = {.blocks_x = MAX(divide_up(params.columns, params.block_columns),
                                            RESIDENT_RELAYS + RESIDENT_COLLECTORS),
                            .threads = RESIDENT_THREADS,
                            .shared_bytes = (uint32_t)shared_bytes(resident, matrix),
                            .all_at_once = true};
    cudaError_t result =
        kernel_launch(&matrix->kernels.table[KERNEL_RESIDENT], launch, &params, resident->stream);
    if (result != cudaSuccess) {
        /* Under MPS, say, fewer SMs are ours than the device has. A lost device fails the next launch too. */
        (void)cudaGetLastError();
        gpu_note(resident->gpu, "the resident kernel cannot run here: %s", cudaGetErrorString(result));
        resident->allowed = false;
        return false;
    }
    resident->matrix_id = matrix->id;
    resident->served = 0;
    return true;
}

bool resident_offer(struct resident *resident, const struct slice *slice, bool alone) {
    if (slice->probe) {
        leave(resident);
        return false;
    }
    uint64_t id = slice->matrix->id;
    bool suits = takes_slice(resident, slice);
    if (suits && alone && resident->matrix_id == id) {
        post_slice(resident, slice);
        return true;
    }

    if (resident->matrix_id != 0 && !resident->must_leave)
        resident->streak_needed =
            resident->served >= WORTHWHILE_SERVED ? STREAK_MIN : MIN(2 * resident->streak_needed, STREAK_MAX);
    leave(resident);
    resident->streak = suits ? 1 + (resident->streak_id == id ? resident->streak : 0) : 0;
    resident->streak_id = id;
    if (!alone || resident->streak < resident->streak_needed || atomic_load(&resident->gpu->loader_busy) ||
        !start(resident, slice->matrix))
        return false;
    post_slice(resident, slice);
    return true;
}

bool resident_answered(struct resident *resident) {
    for (; resident->awaited > 0; resident->awaited--)
        if (__atomic_load_n(&resident->mailbox->done[resident->awaited - 1], __ATOMIC_ACQUIRE) !=
            resident->sequence)
            return false;
    if (resident->must_leave)
        leave(resident);
    return true;
}

/* A kernel that gave up halfway may have left results behind, which the next would take for its own. */
cudaError_t resident_check(struct resident *resident) {
    cudaError_t result = cudaStreamQuery(resident->stream);
    if (result != cudaSuccess)
        return result;
    gpu_note(resident->gpu, "the resident kernel ran out of patience");
    resident->awaited = 0;
    resident->streak = 0;
    leave(resident);
    return clear_watched(resident);
}

void resident_tend(struct resident *resident, uint64_t now_ns) {
    if (resident->matrix_id == 0)
        return;
    if (atomic_load_explicit(&resident->gpu->loader_busy, memory_order_relaxed))
        leave(resident);
    else if (resident->posted_ns == 0)
        resident->posted_ns = now_ns;
    else if (resident->awaited == 0 && now_ns - resident->posted_ns > KEEPALIVE_MS * 1000000ULL)
        post(resident, (struct resident_row){0}, 0);
}

void resident_rest(struct resident *resident) {
    leave(resident);
    resident->streak = 0;
    resident->streak_needed = STREAK_MIN;
}

void resident_await_exit(const struct resident *resident) {
    (void)cudaStreamSynchronize(resident->stream);
}
