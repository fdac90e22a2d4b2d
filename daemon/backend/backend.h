/* The core's only view of a device. cpu/ and cuda/ implement it.
 *
 * A *pass* takes some rows of A over all of one matrix's columns: gather, accumulate, finish. It runs as one
 * or more *slices*, which share its segments and cover its columns in ascending order. Slices of different
 * passes may interleave. Each group of operations below names the thread that may call it. */
#ifndef DAEMON_BACKEND_BACKEND_H
#define DAEMON_BACKEND_BACKEND_H

#include "proto/product.h"
#include "proto/status.h"

enum {
    BACKEND_IN_FLIGHT = 3,          /* slices submitted and not yet complete */
    BACKEND_PASSES = 6,             /* passes begun and not yet complete */
    BACKEND_PASS_ROWS = 1024,       /* rows, and so segments, in one pass */
    BACKEND_PASS_RESULTS = 1 << 18, /* the sum of top_k over a pass's rows */
};

struct backend;
struct backend_matrix;
struct epilogue;
struct table_ops;

/* Memory that the device can read and write. */
struct backend_buffer {
    void *host; /* NULL for device memory */
    size_t bytes;
    uint64_t address; /* the backend's own, as is `handle` */
    uint64_t handle;
};

struct buffer_ref {
    const struct backend_buffer *buffer;
    size_t offset; /* in bytes, a multiple of the element size */
};

/* Consecutive rows of one request, packed without padding. */
struct segment {
    struct buffer_ref a;       /* rows × K of options.a_dtype */
    struct buffer_ref c;       /* rows × product_columns() of options.out_dtype, from column 0 */
    struct buffer_ref indices; /* rows × top_k of int32; unused without top_k */
    uint32_t rows;
    struct product_options options;
};

/* The caller keeps the segments in place until the pass's last slice completes; the slice itself is copied.
 */
struct slice {
    struct backend_matrix *matrix;
    struct segment *segments;
    uint32_t segment_count;
    uint32_t rows;       /* over all segments, at least 1 */
    uint32_t dense_rows; /* those with neither top_k nor reduce */
    uint32_t first_column, columns;
    uint32_t pass; /* below BACKEND_PASSES, and held by this pass alone until its last slice completes */
    bool probe;    /* the daemon's own check, which must not start or extend any spinning */
};

struct backend_matrix_spec {
    uint32_t n, k;
    enum dtype dtype;
    bool normalize; /* scale each row of A to length one before rounding, and clamp the sums; B arrives scaled
                     */
    uint32_t vector_count;
    const float *vectors;            /* n × vector_count, column by column; copied */
    const struct epilogue *epilogue; /* NULL for none; outlives the matrix */
    const void *linked_kernels;      /* where info.kernel_ir is set: that, linked with the epilogue; copied */
    size_t linked_kernels_bytes;
};

struct backend_info {
    const char *name;     /* "cuda" or "cpu" */
    char device[128];     /* for people: "NVIDIA H100 80GB HBM3" */
    char device_uuid[48]; /* "GPU-…", by which a client finds the device; empty on the CPU */
    char arithmetic[160]; /* equal strings promise equal bits */
    bool device_memory;   /* device_alloc works */
    /* The kernels that finish a batch, as an LTO-IR fatbin that calls matmuld_epilogue, and the target to
     * link it for ("sm_90a"). NULL where the backend evaluates epilogues itself. */
    const void *kernel_ir;
    size_t kernel_ir_bytes;
    char link_target[16];
};

struct backend_ops {
    /* The loader's threads. These may block, and run while the engine serves. Calls on matrices come one at a
     * time, and calls on buffers may run beside them. A failure is STATUS_OVERLOADED when memory ran out,
     * STATUS_DEVICE_FAILED when the device is lost, and STATUS_BAD_REQUEST otherwise. */
    bool (*matrix_create)(struct backend *, const struct backend_matrix_spec *, struct backend_matrix **,
                          struct error *);
    /* `weights` is `rows` × K of the matrix's dtype, packed, in any memory. */
    bool (*matrix_upload)(struct backend *, struct backend_matrix *, uint32_t first_row, uint32_t rows,
                          const void *weights, struct error *);
    /* Called once, after the last upload and before the first slice. */
    bool (*matrix_plan)(struct backend *, struct backend_matrix *, struct error *);
    void (*matrix_destroy)(struct backend *, struct backend_matrix *);
    /* Makes the caller's page-aligned mapping, given in `host` and `bytes`, usable in segments. */
    bool (*host_register)(struct backend *, struct backend_buffer *, struct error *);
    void (*host_unregister)(struct backend *, struct backend_buffer *);
    /* Zeroed device memory of at least `bytes`, and a descriptor, the caller's to close, that another process
     * imports with cuMemImportFromShareableHandle and maps at the size left in `buffer->bytes`. */
    bool (*device_alloc)(struct backend *, size_t bytes, struct backend_buffer *buffer, int *fd,
                         struct error *);
    void (*device_free)(struct backend *, struct backend_buffer *);

    /* Engine thread. None of these waits for the device, or allocates. */

    /* How many of the `waiting_rows` for this matrix the next pass should take, at most BACKEND_PASS_ROWS.
     * 0, only while slices are in flight, says that they are better left to gather company: submit nothing
     * else, and ask again after the next poll. */
    uint32_t (*pass_rows)(struct backend *, const struct backend_matrix *, uint64_t waiting_rows);
    /* The `columns` that keep this slice, otherwise filled in, within the time bound. */
    uint32_t (*slice_columns)(struct backend *, const struct slice *);
    /* A failure shows in a later poll. */
    void (*submit)(struct backend *, const struct slice *);
    /* How many more slices have completed, in the order submitted; or -1 with STATUS_DEVICE_FAILED, for good.
     * The engine calls it on every turn while awake. A backend may do a bounded share of the work here. */
    int (*poll)(struct backend *, uint64_t now_ns, struct error *);
    /* Nothing is in flight and the engine is about to sleep: stop all spinning. */
    void (*rest)(struct backend *);
    /* Nothing is in flight, and a request like the last is due: be ready for it, until `rest`. May be NULL.
     */
    void (*warm_up)(struct backend *);

    /* Any thread; never calls the driver. Bytes of device memory in matrices, scratch and regions. */
    uint64_t (*memory_bytes)(const struct backend *);
    /* Last of all, once every matrix and buffer is gone. */
    void (*close)(struct backend *);
};

struct backend {
    const struct backend_ops *ops;
    const struct table_ops *tables; /* see table.h */
    struct backend_info info;
};

struct backend_config {
    const char *name;               /* "cuda" or "cpu" */
    int device;                     /* cuda */
    int64_t spin_us;                /* 0 never, -1 always */
    bool resident;                  /* cuda: whether a kernel may stay on the device between requests */
    int cpu_threads;                /* 0 for one on each core */
    const char *cpu_isa;            /* "auto", "avx512", "avx2" or "portable" */
    void (*note)(const char *line); /* receives lines for the debug log; may be NULL */
};

/* Opens the named backend and checks that this build can run on its device. A failure is STATUS_UNAVAILABLE
 * with no driver or device, STATUS_DEVICE_FAILED for a broken one, and STATUS_BAD_REQUEST otherwise. */
MUST_CHECK bool backend_open(const struct backend_config *config, struct backend **backend,
                             struct error *error);

/* What each backend provides. The CUDA module, PREFIX/lib/matmuld/cuda.so, exports its own by this name. */
typedef bool backend_open_fn(const struct backend_config *, struct backend **, struct error *);
#define BACKEND_MODULE_SYMBOL "matmuld_backend_open"

#endif
