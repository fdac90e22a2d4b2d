/* The CUDA backend's tables: table.h's operations, and what all tables share. That is set up with the first
 * table, so that a daemon without any spends no device memory on them. */
#ifndef DAEMON_BACKEND_CUDA_TABLES_H
#define DAEMON_BACKEND_CUDA_TABLES_H

#include "daemon/backend/cuda/pipeline.h"
#include "daemon/backend/cuda/search.h"

struct gpu_tables {
    struct table_ops ops; /* which `backend->tables` points to */
    struct pipeline *pipeline;
    struct table_scratch *scratch;
};

void gpu_tables_open(struct gpu_tables *tables, struct backend *backend, struct pipeline *pipeline);
void gpu_tables_close(struct gpu_tables *tables);

#endif
