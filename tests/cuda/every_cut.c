/* Runs the fed kernels with every height and width of block that they have, not only those that a plan would
 * pick, and compares each result with the reference order's. Prints a line for each cut: "same" or "unlike".
 */
#include <stdio.h>

#include "daemon/backend/cuda/trial.h"

/* K ends in the middle of a stage and goes round the longest ring; N ends in the middle of most tiles. */
enum { PITCH = 37 * ATOM_K, COLUMNS = 19 * COLUMN_ALIGNMENT, ROWS_MAX = 16 * WARPGROUP_1_ROWS_MAX };

static bool try_cut(struct trial *trial, struct cut cut, uint32_t rows, struct error *error) {
    struct method method = {.cut = cut};
    char name[METHOD_NAME_BYTES];
    bool same = false;
    if (!trial_check(trial, &method, rows, &same, error))
        return false;
    printf("%s: %s, %u rows, %s\n", same ? "same" : "unlike", dtype_name(trial->panel.dtype), rows,
           method_name(&method, name));
    return true;
}

/* With 16 blocks of rows, too few SMs are left for the columns, so that blocks walk. */
static bool try_family(struct trial *trial, enum family family, struct error *error) {
    bool is_few = family == FAMILY_FEW_ROWS;
    if (trial->kernels->table[is_few ? KERNEL_FEW_ROWS_8 : KERNEL_WARPGROUP_1].handle == NULL)
        return true;
    for (uint32_t columns = 16; columns <= (is_few ? 64 : 128); columns += 16)
        for (uint32_t rows = 8; rows <= (is_few ? 64 : WARPGROUP_1_ROWS_MAX); rows += 8)
            if (!try_cut(trial, (struct cut){family, 1, columns}, rows, error) ||
                !try_cut(trial, (struct cut){family, 16, columns}, 16 * rows - 3, error))
                return false;
    return true;
}

int main(void) {
    static struct gpu gpu;
    static struct kernels kernels;
    struct backend_info info = {0};
    struct error error;
    bool fine = gpu_open(&gpu, &(struct backend_config){0}, &info, &error) &&
                kernels_load(&kernels, &gpu, &info, &error);
    for (int i = 0; i < 2 && fine; i++) {
        struct trial trial;
        struct panel panel = {.columns = COLUMNS, .pitch = PITCH, .dtype = i == 0 ? DTYPE_F16 : DTYPE_BF16};
        fine = trial_open(&trial, &gpu, &kernels, panel, ROWS_MAX, &error) &&
               try_family(&trial, FAMILY_FEW_ROWS, &error) && try_family(&trial, FAMILY_WARPGROUP, &error);
        trial_close(&trial);
    }
    if (!fine)
        (void)fprintf(stderr, "%s\n", error.message);
    return fine ? 0 : 1;
}
