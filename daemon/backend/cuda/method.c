#include "daemon/backend/cuda/method.h"

#include <stdio.h>
#include <sys/param.h>

_Static_assert(sizeof(struct tensor_map) == sizeof(CUtensorMap), "kernels take the driver's tensor maps");

/* Up to this many rows a block that walks a tall matrix leaves registers for the previous slice's
 * `select_rows` to run beside it, so it leaves shared memory too. */
enum { SHARING_ROWS = 64, SHARING_BYTES = 168 << 10 };

static const struct method shapes[] = {
    {.kernel = KERNEL_FEW_ROWS_8, .block_rows = 8, .block_columns = 16},
    {.kernel = KERNEL_FEW_ROWS_8, .block_rows = 16, .block_columns = 16},
    {.kernel = KERNEL_FEW_ROWS_8, .block_rows = 24, .block_columns = 16},
    {.kernel = KERNEL_FEW_ROWS_8, .block_rows = 32, .block_columns = 16},
    {.kernel = KERNEL_FEW_ROWS_8, .block_rows = 8, .block_columns = 32},
    {.kernel = KERNEL_FEW_ROWS_16, .block_rows = 48, .block_columns = 16},
    {.kernel = KERNEL_FEW_ROWS_16, .block_rows = 16, .block_columns = 32},
    {.kernel = KERNEL_FEW_ROWS_16, .block_rows = 32, .block_columns = 32},
    {.kernel = KERNEL_FEW_ROWS_16, .block_rows = 16, .block_columns = 64},
    {.kernel = KERNEL_WARPGROUP_16_4, .block_rows = 16, .block_columns = 64},
    {.kernel = KERNEL_WARPGROUP_32_4, .block_rows = 32, .block_columns = 32},
    {.kernel = KERNEL_WARPGROUP_32_4, .block_rows = 32, .block_columns = 64},
    {.kernel = KERNEL_WARPGROUP_48_4, .block_rows = 48, .block_columns = 16},
    {.kernel = KERNEL_WARPGROUP_48_4, .block_rows = 48, .block_columns = 32},
    {.kernel = KERNEL_WARPGROUP_64_4, .block_rows = 64, .block_columns = 32},
    {.kernel = KERNEL_WARPGROUP_64_2, .block_rows = 64, .block_columns = 64},
    {.kernel = KERNEL_WARPGROUP_64_2, .block_rows = 64, .block_columns = 128},
    {.kernel = KERNEL_WARPGROUP_128_2, .block_rows = 128, .block_columns = 64},
    {.kernel = KERNEL_WARPGROUP_128_2, .block_rows = 128, .block_columns = 128},
    {.kernel = KERNEL_WARPGROUP_256_1, .block_rows = 256, .block_columns = 128},
};
_Static_assert(COUNT_OF(shapes) < METHODS_MAX, "every shape may be a candidate, and the tile kernel");

/* The rows that one warp of a few-rows kernel takes; 0 for any other kernel. */
static uint32_t warp_rows(const struct method *method) {
    if (method->kernel == KERNEL_FEW_ROWS_8)
        return 8;
    return method->kernel == KERNEL_FEW_ROWS_16 ? 16 : 0;
}

/* Beyond the stages: room to align them, and for wgmma to read past a narrow tile. */
static uint32_t spare_bytes(const struct method *method) {
    return 1024 + (method->block_columns < 64 ? 64 * ATOM_ROW_BYTES : 0);
}

static uint32_t stage_atoms(enum kernel_id kernel) {
    if (kernel == KERNEL_WARPGROUP_256_1)
        return 1;
    return kernel == KERNEL_WARPGROUP_64_2 || kernel == KERNEL_WARPGROUP_128_2 ? 2 : STAGE_ATOMS;
}

struct ring_shape {
    uint32_t stage_atoms, stage_bytes, stages;
};

static struct ring_shape ring_shape_of(const struct method *method, const struct kernels *kernels,
                                       bool is_sharing) {
    uint32_t bytes = kernels->table[method->kernel].shared_bytes - spare_bytes(method);
    if (is_sharing && method->block_rows <= SHARING_ROWS)
        bytes = MIN(bytes, SHARING_BYTES);
    uint32_t atoms = stage_atoms(method->kernel);
    uint32_t stage_bytes = atoms * (method->block_rows + method->block_columns) * ATOM_ROW_BYTES;
    return (struct ring_shape){atoms, stage_bytes, MIN(bytes / stage_bytes, STAGES_MAX)};
}

static bool is_promising(const struct gpu *gpu, const struct method *shape, uint32_t rows, uint32_t columns) {
    uint32_t sms = (uint32_t)gpu->properties.multiProcessorCount;
    uint32_t row_blocks = divide_up(rows, shape->block_rows);
    uint32_t blocks = row_blocks * divide_up(columns, shape->block_columns);
    if (shape->block_rows >= MAX(2 * rows, 17))
        return false;
    if (warp_rows(shape) != 0 || shape->block_columns < 64)
        return blocks <= sms;
    return blocks <= sms || row_blocks <= 2 || shape->block_rows >= 128;
}

size_t method_candidates(const struct gpu *gpu, const struct kernels *kernels, uint32_t rows,
                         uint32_t columns, struct method methods[METHODS_MAX]) {
    size_t count = 0;
    methods[count++] = (struct method){.kernel = KERNEL_TILE};
    for (const struct method *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++)
        if (kernels->table[shape->kernel].handle != NULL &&
            ring_shape_of(shape, kernels, false).stages >= 3 && is_promising(gpu, shape, rows, columns))
            methods[count++] = *shape;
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

static cudaError_t launch_fed(const struct gpu *gpu, const struct method *method,
                              const struct product *product, struct launch launch, cudaStream_t stream) {
    const struct finish_params *finish = &product->finish;
    uint32_t tiles = divide_up(finish->columns, method->block_columns);
    struct ring_shape ring =
        ring_shape_of(method, product->kernels, tiles > (uint32_t)gpu->properties.multiProcessorCount);
    struct fed_params params = {.finish = *finish,
                                .atoms = product->pitch / ATOM_K,
                                .stages = ring.stages,
                                .stage_atoms = ring.stage_atoms,
                                .block_rows = method->block_rows,
                                .block_columns = method->block_columns};
    launch.blocks_x = tiles;
    launch.blocks_y = divide_up(finish->rows.count, method->block_rows);
    launch.shared_bytes = params.stages * ring.stage_bytes + spare_bytes(method);
    if (warp_rows(method) != 0) {
        launch.threads = 32 + 32 * (method->block_rows / warp_rows(method)) * (method->block_columns / 16);
    } else {
        launch.threads = 32 + 128 * divide_up(method->block_columns, 64);
        launch.blocks_x =
            MIN(launch.blocks_x, MAX(1, (uint32_t)gpu->properties.multiProcessorCount / launch.blocks_y));
    }

    uint32_t atoms = ring.stage_atoms;
    cudaError_t result =
        map_tensor(gpu, &params.a, product->a, product->a_rows, product->pitch, method->block_rows, atoms);
    if (result == cudaSuccess)
        result = map_tensor(gpu, &params.b, product->b, finish->columns, product->pitch,
                            method->block_columns, atoms);
    return result != cudaSuccess
               ? result
               : kernel_launch(&product->kernels->table[method->kernel], launch, &params, stream);
}

cudaError_t method_launch(const struct gpu *gpu, const struct method *method, const struct product *product,
                          cudaStream_t stream) {
    const struct finish_params *finish = &product->finish;
    if (method->library != NULL)
        return library_run(method->library, method->algorithm, product->a, product->b,
                           finish->rows.first.c + 2ULL * finish->first_column, product->workspace, stream);

    struct launch launch = {.early = product->follows_gather && gpu->properties.major >= 9};
    if (method->kernel != KERNEL_TILE)
        return launch_fed(gpu, method, product, launch, stream);
    struct tile_params params = {
        .finish = *finish, .a = product->a, .b = product->b, .pitch = product->pitch};
    launch.blocks_x = divide_up(finish->columns, TILE_SIDE);
    launch.blocks_y = divide_up(finish->rows.count, TILE_SIDE);
    launch.threads = TILE_THREADS;
    launch.shared_bytes = TILE_SHARED_BYTES;
    return kernel_launch(&product->kernels->table[KERNEL_TILE], launch, &params, stream);
}

const char *method_name(const struct method *method, char name[METHOD_NAME_BYTES]) {
    if (method->library != NULL)
        (void)snprintf(name, METHOD_NAME_BYTES, "cuBLASLt #%d for %u rows", method->algorithm,
                       method->library->shape.rows);
    else if (method->kernel == KERNEL_TILE)
        (void)snprintf(name, METHOD_NAME_BYTES, "tile");
    else if (warp_rows(method) != 0)
        (void)snprintf(name, METHOD_NAME_BYTES, "few_rows_%u %ux%u", warp_rows(method), method->block_rows,
                       method->block_columns);
    else
        (void)snprintf(name, METHOD_NAME_BYTES, "warpgroup %ux%u", method->block_rows, method->block_columns);
    return name;
}
