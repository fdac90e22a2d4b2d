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
    if (tiling->warp_rows != 0)
        return &kernels->table[tiling->warp_rows == 8 ? KERNEL_FEW_ROWS_8 : KERNEL_FEW_ROWS_16];
    if (tiling->stage_atoms == 4)
        return &kernels->table[KERNEL_WARPGROUP_4];
    return &kernels->table[tiling->stage_atoms == 2 ? KERNEL_WARPGROUP_2 : KERNEL_WARPGROUP_1];
}

/* Beyond the stages: room to align them, and for wgmma to read past a narrow tile. */
static uint32_t spare_bytes(const struct tiling *tiling) {
    bool reads_past = tiling->warp_rows == 0 && tiling->block_columns % 64 != 0;
    return 1024 + (reads_past ? 48 * ATOM_ROW_BYTES : 0);
}

static uint32_t stages_for(const struct kernel *kernel, const struct tiling *tiling, bool is_sharing) {
    uint32_t bytes = kernel->shared_bytes - spare_bytes(tiling);
    if (is_sharing && tiling->block_rows <= SHARING_ROWS && tiling->block_columns <= 64)
        bytes = MIN(bytes, SHARING_BYTES);
    return MIN(bytes / tiling->stage_bytes, STAGES_MAX);
}

size_t method_candidates(const struct gpu *gpu, const struct kernels *kernels, uint32_t rows,
                         uint32_t columns, struct method methods[METHODS_MAX]) {
    size_t count = 0;
    methods[count++] = (struct method){.layout.family = FAMILY_TILE};
    for (enum family family = FAMILY_WARPGROUP; family > FAMILY_TILE; family--) {
        struct block_layout layouts[TILING_LAYOUTS_MAX];
        size_t most = count > 1 ? 1 : TILING_LAYOUTS_MAX; /* few-rows rarely beats wgmma */
        size_t offered = tiling_layouts(family, rows, columns, sms_of(gpu), layouts);
        for (size_t i = 0; i < MIN(offered, most); i++) {
            struct tiling tiling = tiling_of(layouts[i], rows, columns, sms_of(gpu), kernels->is_linked);
            const struct kernel *kernel = kernel_for(kernels, &tiling);
            if (kernel->handle != NULL && stages_for(kernel, &tiling, false) >= STAGES_MIN)
                methods[count++] = (struct method){.layout = layouts[i]};
        }
    }
    return count;
}

static cudaError_t map_tensor(const struct gpu *gpu, struct tensor_map *map, uint64_t address, uint32_t rows,
                              uint32_t pitch, uint32_t box_rows, uint32_t box_atoms) {
    const cuuint64_t sizes[] = {ATOM_K, rows, pitch / ATOM_K};
    const cuuint64_t strides_bytes[] = {2ULL * pitch, ATOM_ROW_BYTES};
    const cuuint32_t box[] = {ATOM_K, box_rows, box_atoms};
    const cuuint32_t dense[] = {1, 1, 1};
    return (cudaError_t)gpu->driver.cuTensorMapEncodeTiled(
        (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, gpu_pointer(address), sizes, strides_bytes,
        box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static cudaError_t launch_fed(const struct gpu *gpu, struct block_layout layout,
                              const struct product *product, struct launch launch, cudaStream_t stream) {
    const struct finish_params *finish = &product->finish;
    struct tiling tiling =
        tiling_of(layout, finish->rows.count, finish->columns, sms_of(gpu), product->kernels->is_linked);
    const struct kernel *kernel = kernel_for(product->kernels, &tiling);
    struct fed_params params = {
        .readers = tiling.readers,
        .atoms = product->pitch / ATOM_K,
        .stages = stages_for(kernel, &tiling, finish->columns > sms_of(gpu) * tiling.block_columns),
        .stage_atoms = tiling.stage_atoms,
        .stage_bytes = tiling.stage_bytes,
        .block_rows = tiling.block_rows,
        .block_columns = tiling.block_columns,
        .columns = finish->columns,
        .column_step = tiling.column_blocks * tiling.block_columns,
        .finish = *finish};
    launch.blocks_x = tiling.row_blocks;
    launch.blocks_y = tiling.column_blocks;
    launch.threads = 32 * (tiling.readers + 1);
    launch.shared_bytes = params.stages * tiling.stage_bytes + spare_bytes(&tiling);

    cudaError_t result = map_tensor(gpu, &params.a, product->a, product->a_rows, product->pitch,
                                    tiling.block_rows, tiling.stage_atoms);
    if (result == cudaSuccess)
        result = map_tensor(gpu, &params.b, product->b, finish->columns, product->pitch, tiling.block_columns,
                            tiling.stage_atoms);
    return result != cudaSuccess ? result : kernel_launch(kernel, launch, &params, stream);
}

cudaError_t method_launch(const struct gpu *gpu, const struct method *method, const struct product *product,
                          cudaStream_t stream) {
    const struct finish_params *finish = &product->finish;
    if (method->cublas != NULL)
        return cublas_run(method->cublas, method->algorithm, product->a, product->b,
                          finish->rows.first.c + 2ULL * finish->first_column, product->workspace, stream);

    struct launch launch = {.early = product->follows_gather && gpu->properties.major >= 9};
    if (method->layout.family != FAMILY_TILE)
        return launch_fed(gpu, method->layout, product, launch, stream);
    struct tile_params params = {
        .finish = *finish, .a = product->a, .b = product->b, .pitch = product->pitch};
    launch.blocks_x = divide_up(finish->columns, TILE_SIDE);
    launch.blocks_y = divide_up(finish->rows.count, TILE_SIDE);
    launch.threads = TILE_THREADS;
    launch.shared_bytes = TILE_SHARED_BYTES;
    return kernel_launch(&product->kernels->table[KERNEL_TILE], launch, &params, stream);
}

const char *method_name(const struct method *method, char name[METHOD_NAME_BYTES]) {
    if (method->cublas != NULL)
        (void)snprintf(name, METHOD_NAME_BYTES, "cuBLASLt #%d for %u rows", method->algorithm,
                       method->cublas->shape.rows);
    else if (method->layout.family == FAMILY_TILE)
        (void)snprintf(name, METHOD_NAME_BYTES, "tile");
    else
        (void)snprintf(name, METHOD_NAME_BYTES, "%s on 1/%u of the rows and %u columns",
                       method->layout.family == FAMILY_FEW_ROWS ? "few_rows" : "warpgroup",
                       method->layout.row_blocks, method->layout.block_columns);
    return name;
}
