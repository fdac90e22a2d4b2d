#include "daemon/backend/cuda/resident.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/backend/cuda/buffers.h"
#include "daemon/backend/cuda/pass.h"

enum {
    COPY_BYTES = sizeof(struct resident_mailbox),
    RELAYED_BYTES = 2 * RELAYED_HALF_BYTES,
    WATCHED_BYTES = RELAYED_BYTES + RESIDENT_RESULTS_BYTES + RESIDENT_RANKS_BYTES,
    MEMORY_BYTES = COPY_BYTES + WATCHED_BYTES,

    PATIENCE_MS = 200,
    KEEPALIVE_MS = 50,
    STAY_MS = 250,

    /* It starts with the first slice that it can take. Each time it is sent away before it has served a few,
     * it waits for twice as long a streak of such slices, so alternating traffic soon stops paying for it. */
    STREAK_MIN = 1,
    STREAK_MAX = 256,
    WORTHWHILE_SERVED = 4,
};
_Static_assert(POST_WORDS * sizeof(uint64_t) == 128, "a post is one read across the link");

static cudaError_t clear_watched(const struct resident *resident) {
    return cudaMemsetAsync(gpu_pointer(resident->memory + COPY_BYTES), 0xff, WATCHED_BYTES, resident->stream);
}

bool resident_open(struct resident *resident, struct gpu *gpu, const struct kernel *kernel,
                   struct error *error) {
    const char *doing = "preparing the resident kernel";
    *resident = (struct resident){
        .gpu = gpu, .streak_needed = STREAK_MIN, .last_matrix_lock = PTHREAD_MUTEX_INITIALIZER};
    /* Without MPS, other processes get the whole device in turns. With it they get the SMs that are free. */
    uint32_t sms = (uint32_t)gpu->properties.multiProcessorCount / (gpu->properties.mpsEnabled ? 2 : 1);
    if (kernel != NULL && gpu->properties.cooperativeLaunch)
        resident->grid = resident_grid_for(sms, kernel->shared_bytes);
    int has_watchdog = 0;
    if (!gpu_check(cudaDeviceGetAttribute(&has_watchdog, cudaDevAttrKernelExecTimeout, gpu->ordinal), doing,
                   error))
        return false;
    resident->stays_briefly = has_watchdog || gpu->properties.mpsEnabled;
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
        (void)cudaStreamSynchronize(resident->stream);
        (void)cudaStreamDestroy(resident->stream);
    }
    if (resident->mailbox != NULL)
        (void)cudaFreeHost(resident->mailbox);
    gpu_free(resident->gpu, resident->memory, MEMORY_BYTES);
}

static cudaKernel_t kernel_of(const struct backend_matrix *matrix) {
    return matrix->kernels.table[KERNEL_RESIDENT].handle;
}

/* All of a request but where its rows are. False if the kernel cannot take that many. */
static bool describe(struct resident *resident, const struct backend_matrix *matrix, uint64_t rows,
                     struct resident_request *request) {
    *request = (struct resident_request){.b = matrix->b,
                                         .vectors = matrix->vectors,
                                         .n = matrix->n,
                                         .k = matrix->k,
                                         .rows = (uint16_t)MIN(rows, UINT16_MAX),
                                         .type = value_type_of(matrix->shape.dtype),
                                         .normalize = matrix->normalize,
                                         .vector_count = (uint8_t)matrix->vector_count};
    const struct resident_request *last = &resident->arranged;
    if (last->n != request->n || last->k != request->k || last->type != request->type ||
        last->rows != request->rows) {
        if (!resident_arrange(resident->grid, request))
            return false;
        resident->arranged = *request;
    }
    request->column_warps = last->column_warps;
    request->row_warps = last->row_warps;
    return resident->grid.blocks != 0;
}

uint32_t resident_pass_rows(struct resident *resident, const struct backend_matrix *matrix,
                            uint64_t waiting_rows) {
    struct resident_request request;
    uint32_t streak = resident->streak_kernel == kernel_of(matrix) ? resident->streak : 0;
    bool is_due = resident->running == kernel_of(matrix) || streak + 1 >= resident->streak_needed;
    resident->has_backlog = !describe(resident, matrix, waiting_rows, &request);
    return is_due && !resident->has_backlog ? request.rows : 0;
}

/* Rows at odd addresses would cross the link a value at a time. A client with rows in device memory needs the
 * GPU for its own kernels, and without MPS must not find it spinning. */
static bool takes_segment(const struct resident *resident, const struct segment *segment, uint32_t k) {
    const struct product_options *options = &segment->options;
    bool is_aligned = buffer_address(segment->a) % 16 == 0 &&
                      (segment->rows == 1 || k * dtype_bytes(options->a_dtype) % 16 == 0);
    bool is_on_host = segment->a.buffer->host != NULL && segment->c.buffer->host != NULL;
    return options->reduce == REDUCE_NONE && options->top_k <= RESIDENT_TOP_K_MAX && is_aligned &&
           (is_on_host || resident->gpu->properties.mpsEnabled);
}

static bool takes_slice(struct resident *resident, const struct slice *slice,
                        struct resident_request *request) {
    if (resident->has_backlog || slice->columns != slice->matrix->n)
        return false;
    for (uint32_t i = 0; i < slice->segment_count; i++)
        if (!takes_segment(resident, &slice->segments[i], slice->matrix->k))
            return false;
    return describe(resident, slice->matrix, slice->rows, request);
}

/* The release orders the table, and the client's rows before it, ahead of the word that completes the post.
 */
static void post(struct resident *resident, uint16_t rows) {
    if (++resident->sequence == 0) { /* the numbers come round to those of old answers */
        memset(resident->mailbox->done, 0, sizeof resident->mailbox->done);
        resident->sequence = 1;
    }
    resident->request.rows = rows;
    resident->request.generation = resident->generation;
    uint32_t words[POST_WORDS];
    memcpy(words, &resident->request, sizeof words);
    for (size_t i = 0; i < POST_WORDS; i++)
        __atomic_store_n(&resident->mailbox->post[i], (uint64_t)resident->sequence << 32 | words[i],
                         __ATOMIC_RELEASE);
    resident->awaited = rows == 0 ? 0 : answering_pairs(&resident->request, resident->grid.link_pairs);
    resident->posted_ns = 0;
}

static void post_slice(struct resident *resident, const struct slice *slice,
                       struct resident_request request) {
    struct row_entry first = segment_rows(slice->segments, slice->matrix).first;
    request.a = first.a;
    request.c = first.c;
    request.indices = first.indices;
    request.top_k = (uint8_t)first.top_k;
    request.output = (uint8_t)first.output;
    request.a_type = (uint8_t)first.a_type;
    bool converts = slice_converts(slice);
    request.has_shifts = converts && !request.normalize && request.type != VALUES_F32;
    request.only_copies = !converts && !request.normalize && request.k * value_bytes(request.type) % 16 == 0;
    request.uses_table = slice->segment_count > 1;
    if (request.uses_table)
        slice_list_rows(slice, resident->mailbox->table);
    request.half = resident->served % 2;
    request.stale_stages = resident->relayed_stages;
    resident->request = request;
    post(resident, request.rows);
    resident->relayed_stages = (uint16_t)(request.rows * stages_of(request.k, request.type));
    resident->served++;
}

static void leave(struct resident *resident) {
    resident->must_leave = resident->awaited != 0;
    if (resident->running == NULL || resident->must_leave)
        return;
    resident->generation++;
    resident->running = NULL;
    post(resident, 0);
    /* It leaves rows behind, and results if it gave up halfway, which the next would take for its own. */
    if (clear_watched(resident) != cudaSuccess)
        resident->grid.blocks = 0;
    gpu_note(resident->gpu, "the resident kernel leaves after %" PRIu64 " slices", resident->served);
}

static bool start(struct resident *resident, const struct backend_matrix *matrix) {
    if (atomic_load(&resident->gpu->loader_busy) != 0)
        return false;
    struct resident_grid grid = resident->grid;
    uint64_t watched = resident->memory + COPY_BYTES;
    struct resident_params params = {.mailbox = (uintptr_t)resident->mailbox,
                                     .copy = resident->memory,
                                     .relayed = watched,
                                     .results = watched + RELAYED_BYTES,
                                     .ranks = watched + RELAYED_BYTES + RESIDENT_RESULTS_BYTES,
                                     .patience_ns = PATIENCE_MS * 1000000U,
                                     .generation = resident->generation,
                                     .sequence = resident->sequence,
                                     .a_slots = grid.a_slots,
                                     .b_slots = grid.b_slots,
                                     .link_pairs = grid.link_pairs};
    struct launch launch = {.blocks_x = grid.blocks,
                            .threads = RESIDENT_THREADS,
                            .shared_bytes = resident_shared_bytes(grid),
                            .all_at_once = true};
    cudaError_t result =
        kernel_launch(&matrix->kernels.table[KERNEL_RESIDENT], launch, &params, resident->stream);
    if (result != cudaSuccess) {
        /* Under MPS, say, fewer SMs are ours than the device has. A lost device fails the next launch too. */
        (void)cudaGetLastError();
        gpu_note(resident->gpu, "the resident kernel did not start: %s", cudaGetErrorString(result));
        resident->streak = 0;
        resident->streak_needed = STREAK_MAX;
        return false;
    }
    resident->running = kernel_of(matrix);
    resident->started_ns = 0;
    resident->served = 0;
    resident->relayed_stages = 0;
    return true;
}

static void interrupt(struct resident *resident) {
    if (resident->running != NULL && !resident->must_leave)
        resident->streak_needed =
            resident->served >= WORTHWHILE_SERVED ? STREAK_MIN : MIN(2 * resident->streak_needed, STREAK_MAX);
    leave(resident);
}

void resident_make_way(struct resident *resident) {
    if (resident->served == 0) /* it was warmed up for a caller that wanted a table */
        atomic_store_explicit(&resident->last_matrix, NULL, memory_order_relaxed);
    interrupt(resident);
    resident->streak = 0;
}

bool resident_offer(struct resident *resident, const struct slice *slice, bool alone) {
    cudaKernel_t kernel = kernel_of(slice->matrix);
    struct resident_request request;
    bool suits = takes_slice(resident, slice, &request);
    bool takes = suits && alone && resident->running == kernel;
    if (slice->probe) { /* it checks the kernel while that serves, and never starts it */
        if (takes)
            post_slice(resident, slice, request);
        else
            leave(resident);
        return takes;
    }
    if (!takes) {
        interrupt(resident);
        resident->streak = suits ? 1 + (resident->streak_kernel == kernel ? resident->streak : 0) : 0;
        resident->streak_kernel = kernel;
        takes = alone && resident->streak >= resident->streak_needed && start(resident, slice->matrix);
    }
    if (takes)
        post_slice(resident, slice, request);
    resident->last_rows = slice->rows;
    atomic_store_explicit(&resident->last_matrix, takes ? slice->matrix : NULL, memory_order_relaxed);
    return takes;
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

cudaError_t resident_check(struct resident *resident) {
    cudaError_t result = cudaStreamQuery(resident->stream);
    if (result != cudaSuccess)
        return result;
    gpu_note(resident->gpu, "the resident kernel ran out of patience");
    resident->awaited = 0;
    resident->streak = 0;
    leave(resident);
    return cudaSuccess;
}

void resident_tend(struct resident *resident, uint64_t now_ns) {
    if (resident->running == NULL)
        return;
    if (resident->started_ns == 0)
        resident->started_ns = now_ns;
    if (atomic_load_explicit(&resident->gpu->loader_busy, memory_order_relaxed)) {
        leave(resident);
    } else if (resident->stays_briefly && now_ns - resident->started_ns > STAY_MS * 1000000ULL) {
        leave(resident);
        resident_warm_up(resident);
    } else if (resident->posted_ns == 0) {
        resident->posted_ns = now_ns;
    } else if (resident->awaited == 0 && now_ns - resident->posted_ns > KEEPALIVE_MS * 1000000ULL) {
        post(resident, 0);
    }
}

void resident_rest(struct resident *resident) {
    leave(resident);
    resident->streak = 0;
    resident->streak_needed = STREAK_MIN;
}

void resident_warm_up(struct resident *resident) {
    if (resident->running != NULL || pthread_mutex_trylock(&resident->last_matrix_lock) != 0)
        return;
    const struct backend_matrix *matrix = atomic_load(&resident->last_matrix);
    if (matrix != NULL && describe(resident, matrix, resident->last_rows, &resident->request) &&
        start(resident, matrix))
        post(resident, 0);
    pthread_mutex_unlock(&resident->last_matrix_lock);
}

void resident_forget(struct resident *resident, const struct backend_matrix *matrix) {
    pthread_mutex_lock(&resident->last_matrix_lock);
    atomic_compare_exchange_strong(&resident->last_matrix, &matrix, NULL);
    pthread_mutex_unlock(&resident->last_matrix_lock);
    (void)cudaStreamSynchronize(resident->stream);
}
