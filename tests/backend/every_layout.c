/* Runs the warpgroup kernels with every height and width of block that they have, not only those that a plan
 * would pick, built in and with a linked epilogue. Prints a line for each try, which begins "same" or
 * "unlike".
 *
 * Dense results are compared with the reference order's. Then, on a ragged N, everything that a batch of
 * mixed outputs or of top-k alone leaves in memory is compared with what the tile kernel leaves. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/backend/cuda/tuner.h"
#include "daemon/epilogue/epilogue.h"

/* K ends in the middle of a stage and goes round the longest ring; N ends in the middle of most tiles. */
enum { ROW_BYTES = 37 * ATOM_ROW_BYTES, COLUMNS = 19 * COLUMN_ALIGNMENT, RAGGED_COLUMNS = COLUMNS - 21 };

/* With 16 blocks of rows, too few SMs are left for the columns, so that blocks walk. The last is short. */
enum { WALKING_BLOCKS = 16, ROWS_MAX = WALKING_BLOCKS * WARPGROUP_1_ROWS_MAX };

/* A batch's dense results or scores, then its summaries. */
enum { VALUE_BYTES = ROWS_MAX * COLUMNS * 4, OUTPUT_BYTES = VALUE_BYTES + VALUE_BYTES / 8 };

/* The key of 175, which about one band in four reaches: sums have a deviation of 49. */
static const uint32_t threshold_key = 0x80000000 | 0x432f0000;

enum batch { BATCH_MIXED, BATCH_TOP_K, BATCHES };

static struct gpu gpu;
static struct tuner tuner;
static struct error error;
static uint64_t outputs[2], table, thresholds, unlike;

static bool upload(uint64_t to, const void *from, size_t bytes) {
    return gpu_check(cudaMemcpyAsync(gpu_pointer(to), from, bytes, cudaMemcpyDefault, gpu.loader_stream),
                     "uploading", &error) &&
           gpu_check(cudaStreamSynchronize(gpu.loader_stream), "uploading", &error);
}

/* Each of `outputs` has a table. Dense rows start at every even address in turn. */
static bool prepare(void) {
    static const uint16_t kinds[] = {OUTPUT_F16, OUTPUT_TOP_K, OUTPUT_F32, OUTPUT_LOGSUMEXP, OUTPUT_MIN};
    static struct row_entry entries[2][ROWS_MAX];
    static uint32_t keys[ROWS_MAX];
    if (!gpu_allocate(&gpu, OUTPUT_BYTES, 0, &outputs[0], &error) ||
        !gpu_allocate(&gpu, OUTPUT_BYTES, 0, &outputs[1], &error) ||
        !gpu_allocate(&gpu, sizeof entries, 0, &table, &error) ||
        !gpu_allocate(&gpu, sizeof keys, 0, &thresholds, &error) ||
        !gpu_allocate(&gpu, sizeof(uint32_t), 0, &unlike, &error))
        return false;
    for (uint64_t row = 0; row < ROWS_MAX; row++) {
        uint16_t output = kinds[row % COUNT_OF(kinds)];
        uint64_t offset = row * COLUMNS * 4 + row % 8 * (output == OUTPUT_F32 ? 4 : 2);
        for (int i = 0; i < 2; i++)
            entries[i][row] = (struct row_entry){.c = outputs[i] + offset, .output = output};
        keys[row] = threshold_key;
    }
    return upload(table, entries, sizeof entries) && upload(thresholds, keys, sizeof keys);
}

static cudaError_t run_batch(const struct method *method, uint32_t rows, enum batch batch, size_t output) {
    struct product product = tuner_product(&tuner, rows);
    product.finish.columns = RAGGED_COLUMNS;
    product.finish.has_dense_rows = batch == BATCH_MIXED;
    product.finish.rows = (struct row_map){.first.output = OUTPUT_TOP_K, .count = rows};
    if (batch == BATCH_MIXED)
        product.finish.rows.table = table + output * ROWS_MAX * sizeof(struct row_entry);
    product.finish.selection = (struct selection){.scores = outputs[output],
                                                  .summaries = outputs[output] + VALUE_BYTES,
                                                  .thresholds = thresholds,
                                                  .pitch = COLUMNS};
    cudaError_t result = cudaMemsetAsync(gpu_pointer(outputs[output]), 0, OUTPUT_BYTES, gpu.loader_stream);
    return result != cudaSuccess ? result : method_launch(&gpu, method, &product, gpu.loader_stream);
}

static bool matches_tile_kernel(const struct method *method, uint32_t rows, enum batch batch, bool *same) {
    cudaStream_t stream = gpu.loader_stream;
    struct compare_params params = {.candidate = outputs[0],
                                    .reference = outputs[1],
                                    .count = OUTPUT_BYTES / 4,
                                    .unlike = unlike,
                                    .is_f32 = true};
    struct launch launch = {.blocks_x = 1024, .threads = 256};
    uint32_t count = 1;
    const char *doing = "comparing with the tile kernel";
    bool ran =
        gpu_check(run_batch(method, rows, batch, 0), doing, &error) &&
        gpu_check(run_batch(&(struct method){0}, rows, batch, 1), doing, &error) &&
        gpu_check(cudaMemsetAsync(gpu_pointer(unlike), 0, sizeof count, stream), doing, &error) &&
        gpu_check(kernel_launch(&tuner.kernels->table[KERNEL_COMPARE], launch, &params, stream), doing,
                  &error) &&
        gpu_check(cudaMemcpyAsync(&count, gpu_pointer(unlike), sizeof count, cudaMemcpyDefault, stream),
                  doing, &error) &&
        gpu_check(cudaStreamSynchronize(stream), doing, &error);
    *same = count == 0;
    return ran;
}

static void report(bool same, const char *batch, const struct method *method, uint32_t rows) {
    char name[METHOD_NAME_BYTES];
    printf("%s: %s %s, %u rows, %s%s\n", same ? "same" : "unlike", batch, dtype_name(tuner.shape.dtype), rows,
           tuner.kernels->is_linked ? "linked " : "", method_name(method, name));
}

static bool try_layout(struct block_layout layout, uint32_t rows) {
    struct method method = {.layout = layout};
    bool same = false;
    if (!tuner.kernels->is_linked) {
        if (!tuner_check(&tuner, &method, rows, &same, &error))
            return false;
        report(same, "dense", &method, rows);
    }
    for (enum batch batch = 0; batch < BATCHES; batch++) {
        if (!matches_tile_kernel(&method, rows, batch, &same))
            return false;
        report(same, batch == BATCH_MIXED ? "mixed" : "top-k", &method, rows);
    }
    return true;
}

static bool try_layouts(void) {
    for (uint32_t columns = 16; columns <= 128; columns += 16)
        for (uint32_t rows = 8; rows <= WARPGROUP_1_ROWS_MAX; rows += 8)
            if (!try_layout((struct block_layout){1, columns}, rows) ||
                !try_layout((struct block_layout){WALKING_BLOCKS, columns}, WALKING_BLOCKS * rows - 43))
                return false;
    return true;
}

static bool try_kernels(const struct kernels *kernels, enum dtype dtype) {
    struct padded_shape shape = {.columns = COLUMNS, .row_bytes = ROW_BYTES, .dtype = dtype};
    bool ran = tuner_open(&tuner, &gpu, kernels, shape, ROWS_MAX, &error) && try_layouts();
    tuner_close(&tuner);
    return ran;
}

static bool link_kernels(struct kernels *linked, const struct kernels *built_in,
                         const struct backend_info *info) {
    struct epilogue *epilogue = NULL;
    void *cubin = NULL; /* the kernels keep it */
    size_t cubin_bytes = 0;
    bool made = epilogue_create(&(struct epilogue_spec){.expression = "x + n / 1024"}, &epilogue, &error) &&
                epilogue_link(epilogue, info->kernel_ir, info->kernel_ir_bytes, info->link_target, &cubin,
                              &cubin_bytes, &error);
    epilogue_free(epilogue);
    return made && kernels_load_linked(linked, built_in, &gpu, cubin, &error);
}

int main(void) {
    static struct kernels built_in;
    static struct kernels linked;
    struct backend_info info = {0};
    bool ran = gpu_open(&gpu, &(struct backend_config){0}, &info, &error) &&
               kernels_load(&built_in, &gpu, &info, &error);
    if (ran && built_in.table[KERNEL_WARPGROUP_1].handle == NULL)
        return puts("no warpgroup kernels") < 0;
    ran = ran && link_kernels(&linked, &built_in, &info) && prepare() && try_kernels(&built_in, DTYPE_F16) &&
          try_kernels(&built_in, DTYPE_BF16) && try_kernels(&linked, DTYPE_F16) &&
          try_kernels(&linked, DTYPE_BF16);
    if (!ran)
        (void)fprintf(stderr, "%s\n", error.message);
    return ran ? 0 : 1;
}
