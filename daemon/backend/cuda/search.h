/* One pass of a search on the GPU: its scratch, and the rounds that it is cut into. Opened with the first
 * table; otherwise for the engine thread. */
#ifndef DAEMON_BACKEND_CUDA_SEARCH_H
#define DAEMON_BACKEND_CUDA_SEARCH_H

#include "daemon/backend/cuda/table_rows.h"

struct gpu_search {
    uint64_t memory;
    struct search_notes *notes;

    enum { SEARCH_NEW, SEARCH_BEGUN, SEARCH_TO_REPEAT } phase;
    struct search_params params; /* of the last round */
    uint32_t k_max;
    uint32_t first_tiles, tiles_max; /* in a round */
    double growth;                   /* the most by which a round multiplies the tiles seen */
    struct query_source {
        uint32_t segment, row;
    } sources[SEARCH_PASS_QUERIES];
};

/* `search` starts zeroed. Close it even if this fails. */
MUST_CHECK bool gpu_search_open(struct gpu_search *search, struct gpu *gpu, struct error *error);
void gpu_search_close(struct gpu_search *search, struct gpu *gpu);

/* As table.h's `search_rows`, `search_submit` and `search_finish`. */
uint32_t gpu_search_rows(const struct backend_table *table);
bool gpu_search_submit(struct gpu_search *search, struct table_kernels *kernels, struct search_pass *pass);
bool gpu_search_finish(struct gpu_search *search, struct search_pass *pass);

#endif
