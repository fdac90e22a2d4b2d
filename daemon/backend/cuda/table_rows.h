/* A table's rows in device memory, and the work of writing them. Threads are as in table.h. */
#ifndef DAEMON_BACKEND_CUDA_TABLE_ROWS_H
#define DAEMON_BACKEND_CUDA_TABLE_ROWS_H

#include <pthread.h>

#include "daemon/backend/cuda/table_kernels.h"
#include "daemon/backend/table_steps.h"

struct backend_table {
    /* Held by the engine while it submits a slice, so that `device.copy_pitch` can be cleared under it. */
    pthread_mutex_t lock;
    struct device_table device;
    struct write_progress progress; /* as far as slices have been submitted */
    _Atomic uint64_t bytes;
    uint32_t piece_count;
    struct table_piece pieces[TABLE_PIECES_MAX];
};

MUST_CHECK bool gpu_table_create(struct table_kernels *kernels, const struct backend_table_spec *spec,
                                 struct backend_table **table, struct error *error);
/* Gives up the table's int8 copy for good, if that is what makes room. */
MUST_CHECK bool gpu_table_grow(struct table_kernels *kernels, struct backend_table *table, uint32_t pieces,
                               struct error *error);
void gpu_table_destroy(struct gpu *gpu, struct backend_table *table);

/* The way by which a write's rows reach the device. */
struct write_staging {
    char *host; /* a part for each slice in flight */
    uint64_t device;
    uint32_t next;
};

/* `staging` starts zeroed. Close it even if this fails. */
MUST_CHECK bool write_staging_open(struct write_staging *staging, struct gpu *gpu, struct error *error);
void write_staging_close(struct write_staging *staging, struct gpu *gpu);

/* Launches the write's next slice. True if that was its last. */
bool gpu_table_write(struct table_kernels *kernels, struct write_staging *staging,
                     const struct table_write *write);

#endif
