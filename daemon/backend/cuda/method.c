#include "daemon/backend/cuda/method.h"

#include <stdio.h>
#include <sys/param.h>

_Static_assert(sizeof(struct tensor_map) == sizeof(CUtensorMap), "kernels take the driver's tensor maps");

/* Up to this many rows, one warpgroup that walks a tall matrix leaves registers for the previous slice's
 * `select_rows` to run beside it, so it leaves shared memory too. */
enum { SHARING_ROWS = 64, SHARING_BYTES = 168 << 10 };
enum { STAGES_MIN = 3 };

static uint32_t sms_of(const struct gpu *gpu) {
    return (uint32_t)gpu->properties.multiProcessorCount;
}

static const struct kernel *kernel_for(const struct kernels *kernels, const struct tiling *tiling) {
    if (tiling->stage_atoms == 4)
        return &kernels->table[KERNEL_WARPGROUP_4];
    return &kernels->table[tiling->stage_atoms == 2 ? KERNEL_WARPGROUP_2 : KERNEL_WARPGROUP_1];
}

/* Beyond the stages: room to align them, and for wgmma to read past a narrow tile. */
static uint32_t spare_bytes(const struct tiling *tiling) {
    return 1024 + (tiling->block_columns % 64 != 0 ? 48 * ATOM_ROW_BYTES : 0);
}

static uint32_t stages_for(const struct kernel *kernel, const struct tiling *tiling, bool is_sharing) {
    uint32_t bytes = kernel->shared_bytes - spare_bytes(tiling);
    if (is_sharing && tiling->block_rows <= SHARING_ROWS && tiling->block_columns <= 64)
        bytes = MIN(bytes, SHARING_BYTES);
    return MIN(bytes / tiling->stage_bytes, WARPGROUP_STAGES_MAX);
}

size_t method_candidates(const struct gpu *gpu, const struct kernels *kernels, uint32_t rows,
                         uint32_t columns, struct method methods[METHODS_MAX]) {
    size_t count = 0;
    methods[count++] = (struct method){0};
    struct block_layout layouts[TILING_LAYOUTS_MAX];
    size_t offered = tiling_layouts(rows, columns, sms_of(gpu), layouts);
    for (size_t i = 0; i < offered; i++) {
        struct tiling tiling = tiling_of(layouts[i], rows, columns, sms_of(gpu), kernels->is_linked);
        const struct kernel *kernel = kernel_for(kernels, &tiling);
        if (kernel->handle != NULL && stages_for(kernel, &tiling, false) >= STAGES_MIN)
            methods[count++] = (struct method){.layout = layouts[i]};
    }
    return count;
}

static cudaError_t map_tensor(const struct gpu *gpu, struct tensor_map *map, uint64_t address, uint32_t rows,
                              uint32_t row_bytes, uint32_t box_rows, uint32_t box_atoms) {
    enum { ATOM_K = ATOM_ROW_BYTES / sizeof(uint16_t) };
    const cuuint64_t sizes[] = {ATOM_K, rows, row_bytes / ATOM_ROW_BYTES};
    const cuuint64_t strides_bytes[] = {row_bytes, ATOM_ROW_BYTES};
    const cuuint32_t box[] = {ATOM_K, box_rows, box_atoms};
    const cuuint32_t dense[] = {1, 1, 1};
    return (cudaError_t)gpu->driver.cuTensorMapEncodeTiled(
        (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, gpu_pointer(address), sizes, strides_bytes,
        box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static cudaError_t launch_warpgroup(const struct gpu *gpu, struct block_layout layout,
                                    const struct product *product, cudaStream_t stream) {
    const struct finish_params *finish = &product->finish;
    struct tiling tiling =
        tiling_of(layout, finish->rows.count, finish->columns, sms_of(gpu), product->kernels->is_linked);
    const struct kernel *kernel = kernel_for(product->kernels, &tiling);
    struct warpgroup_params params = {
        .readers = tiling.readers,
        .atoms = product->row_bytes / ATOM_ROW_BYTES,
        .stages = stages_for(kernel, &tiling, finish->columns > sms_of(gpu) * tiling.block_columns),
        .stage_atoms = tiling.stage_atoms,
        .stage_bytes = tiling.stage_bytes,
        .block_rows = tiling.block_rows,
        .block_columns = tiling.block_columns,
        .columns = finish->columns,
        .column_step = tiling.column_blocks * tiling.block_columns,
        .finish = *finish};
    struct launch launch = {.blocks_x = tiling.row_blocks,
                            .blocks_y = tiling.column_blocks,
                            .threads = 32 * (tiling.readers + 1),
                            .shared_bytes = params.stages * tiling.stage_bytes + spare_bytes(&tiling),
                            .early = product->follows_gather};

    cudaError_t result = map_tensor(gpu, &params.a, product->a, product->a_rows, product->row_bytes,
                                    tiling.block_rows, tiling.stage_atoms);
    if (result == cudaSuccess)
        result = map_tensor(gpu, &params.b, product->b, finish->columns, product->row_bytes,
                            tiling.block_columns, tiling.stage_atoms);
    return result != cudaSuccess ? result : kernel_launch(kernel, launch, &params, stream);
}

/* Tall blocks read less, but are worth it only when the slices in flight have enough of them for every SM. */
static cudaError_t launch_tile(const struct gpu *gpu, const struct product *product, cudaStream_t stream) {
    struct tile_params params = {
        .finish = product->finish, .a = product->a, .b = product->b, .row_bytes = product->row_bytes};
    uint32_t rows = params.finish.rows.count;
    uint32_t column_blocks = divide_up(params.finish.columns, TILE_COLUMNS);
    bool is_tall = rows > TILE_ROWS_MANY / 2 &&
                   BACKEND_IN_FLIGHT * divide_up(rows, TILE_ROWS_MANY) * column_blocks >= sms_of(gpu);
    struct launch launch = {.blocks_x = divide_up(rows, is_tall ? TILE_ROWS_MANY : TILE_ROWS_FEW),
                            .blocks_y = column_blocks,
                            .threads = TILE_THREADS,
                            .shared_bytes = TILE_STAGES_BYTES + 1024};
    return kernel_launch(&product->kernels->table[is_tall ? KERNEL_TILE_MANY : KERNEL_TILE_FEW], launch,
                         &params, stream);
}

cudaError_t method_launch(const struct gpu *gpu, const struct method *method, const struct product *product,
                          cudaStream_t stream) {
    const struct finish_params *finish = &product->finish;
    if (method->cublas != NULL)
        return cublas_run(method->cublas, method->algorithm, product->a, product->b,
                          finish->rows.first.c + 2ULL * finish->first_column, product->workspace, stream);
    if (method->layout.block_columns != 0)
        return launch_warpgroup(gpu, method->layout, product, stream);
    return launch_tile(gpu, product, stream);
}

const char *method_name(const struct method *method, char name[METHOD_NAME_BYTES]) {
    if (method->cublas != NULL)
        (void)snprintf(name, METHOD_NAME_BYTES, "cuBLASLt #%d for %u rows", method->algorithm,
                       method->cublas->shape.rows);
    else if (method->layout.block_columns == 0)
        (void)snprintf(name, METHOD_NAME_BYTES, "tile");
    else
        (void)snprintf(name, METHOD_NAME_BYTES, "warpgroup on 1/%u of the rows and %u columns",
                       method->layout.row_blocks, method->layout.block_columns);
    return name;
}
