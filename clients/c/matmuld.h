/* libmatmuld: the client library of matmuld, which computes C[M,N] = A[M,K] · B[N,K]ᵀ for resident B.
 *
 * Errors.  Whatever can fail returns an mmd_status, and leaves its message in mmd_last_error().
 * Structs. Set `size` to the struct's sizeof and zero what you do not use: zero is always the default.
 * Threads. One thread at a time uses a client. mmd_buffer_free and the buffer accessors work from any.
 * Fork.    In a child, an inherited client answers MMD_FORKED. mmd_close and mmd_buffer_free are safe there,
 *          and leave the parent's connection alone.
 * Waits.   A `wait_us` is MMD_FOREVER, 0 to look without waiting, or microseconds. */
#ifndef MATMULD_H
#define MATMULD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MMD_API __attribute__((visibility("default")))
#define MMD_CHECK __attribute__((warn_unused_result))

typedef struct mmd_client mmd_client;
typedef struct mmd_buffer mmd_buffer;

typedef enum mmd_status {
    MMD_OK = 0,

    /* The daemon's error codes. */
    MMD_BAD_FRAME = 1,
    MMD_TOO_LARGE = 2,
    MMD_BAD_REQUEST = 3,
    MMD_SHAPE_MISMATCH = 4,
    MMD_DTYPE_MISMATCH = 5,
    MMD_UNKNOWN_MATRIX = 6,
    MMD_VERSION_MISMATCH = 7,
    MMD_FORBIDDEN = 8,
    MMD_RELOAD_FAILED = 9,
    MMD_TIMEOUT = 10, /* the daemon began no work within the request's timeout_us */
    MMD_OVERLOADED = 11,
    MMD_UNAVAILABLE = 12,
    MMD_DEVICE_FAILED = 13,
    MMD_STORAGE_FAILED = 14, /* the state folder could not be read or written; a full disk, for one */
    MMD_OTHER = 62,          /* a code newer than this library */
    MMD_OTHER_RETRY = 63,    /* the same, and worth a retry */

    /* The library's own. */
    MMD_INVALID = 64,      /* an argument is wrong; nothing was sent */
    MMD_NO_RESOURCES = 65, /* this process is out of memory or descriptors */
    MMD_NO_DAEMON = 66,    /* no daemon could be reached */
    MMD_DISCONNECTED = 67, /* the connection ended: close the client and connect again */
    MMD_PENDING = 68,      /* the wait ran out before the answer came */
    MMD_INTERRUPTED = 69,  /* a signal ended the wait; only with MMD_INTERRUPTIBLE */
    MMD_BUSY = 70,         /* collect earlier requests first; nothing was sent */
    MMD_IDLE = 71,         /* mmd_wait has nothing to wait for */
    MMD_FORKED = 72,       /* the client belongs to the parent process */
    MMD_PROTOCOL = 73      /* the peer is no matmuld that this library understands */
} mmd_status;

typedef enum mmd_dtype { MMD_DTYPE_DEFAULT = 0, MMD_F16 = 1, MMD_BF16 = 2, MMD_F32 = 3 } mmd_dtype;

typedef enum mmd_reduce {
    MMD_REDUCE_NONE = 0,
    MMD_REDUCE_SUM = 1,
    MMD_REDUCE_MIN = 2,
    MMD_REDUCE_MAX = 3,
    MMD_REDUCE_NANMIN = 4,
    MMD_REDUCE_NANMAX = 5,
    MMD_REDUCE_LOGSUMEXP = 6
} mmd_reduce;

/* On the two shared-memory transports, a tensor that lies in an mmd_buffer at a multiple of 16 bytes is used
 * in place. Any other is copied through a buffer of the library's. */
typedef enum mmd_transport {
    MMD_TRANSPORT_AUTO = 0,    /* the ring, or else whichever the daemon's limits leave room for */
    MMD_TRANSPORT_PAYLOAD = 1, /* tensors through the socket */
    MMD_TRANSPORT_REGIONS = 2, /* tensors in shared memory, JSON headers through the socket */
    MMD_TRANSPORT_RING = 3     /* everything in shared memory */
} mmd_transport;

enum {
    MMD_FOREVER = -1,

    MMD_SPIN_ALWAYS = -1,
    MMD_SPIN_NEVER = -2,

    MMD_INTERRUPTIBLE = 1, /* mmd_options.flags: a signal handler that runs while a call sleeps ends it */
    /* mmd_options.flags: a payload that is refused as MMD_OVERLOADED ends then, not when all of it is sent.
     * Later calls send filler for the rest; with none for limits.stall_ms, the daemon ends the connection. */
    MMD_EARLY_REFUSALS = 2,
    MMD_MATCH_VERSION = 1, /* mmd_request.flags: refuse unless the matrix has `version` */

    MMD_DEPTH_MAX = 4096,
    MMD_NAME_BYTES = 64,  /* with the NUL */
    MMD_LABEL_BYTES = 128 /* with the NUL */
};

/* The library's release, such as "0.1.0". */
MMD_API const char *mmd_release(void);
/* The protocol's name for a status, such as "shape_mismatch". */
MMD_API const char *mmd_status_name(mmd_status status);
/* Nonzero if the same request may succeed later, on a new connection if this one has ended. */
MMD_API int mmd_status_retry(mmd_status status);
/* The message of this thread's latest failure; valid until its next call into the library. */
MMD_API const char *mmd_last_error(void);

/* Connections */

typedef struct mmd_options {
    uint32_t size;
    uint32_t flags;
    /* By default $MATMULD_SOCKET, else $XDG_RUNTIME_DIR/matmuld.sock and then /run/matmuld/matmuld.sock. */
    const char *socket;
    uint32_t transport; /* an mmd_transport */
    uint32_t depth;     /* requests that may be outstanding, up to MMD_DEPTH_MAX; by default 256 */
    int64_t spin_us;    /* how long a wait for a product spins before it sleeps, or MMD_SPIN_*; 0 is 10 ms */
    int64_t timeout_us; /* bounds each call that has no `wait_us`, with MMD_PENDING; 0 is no bound */
} mmd_options;

/* `options` may be NULL. */
MMD_API MMD_CHECK mmd_status mmd_connect(const mmd_options *options, mmd_client **client);
/* Drops outstanding requests. Buffers stay readable until each is freed. NULL is ignored. */
MMD_API void mmd_close(mmd_client *client);
/* Changes mmd_options.timeout_us for the calls that follow. */
MMD_API void mmd_set_timeout(mmd_client *client, int64_t timeout_us);
/* The path that the client connected to. */
MMD_API const char *mmd_socket_path(const mmd_client *client);

/* Questions and administration. These may be called while products are outstanding.
 * `*json` is the daemon's reply, valid until the next call on this client; `json` may be NULL. */

MMD_API MMD_CHECK mmd_status mmd_info(mmd_client *client, const char **json);
MMD_API MMD_CHECK mmd_status mmd_stats(mmd_client *client, const char **json);
/* MMD_OK whenever the daemon answers; `*ready` says whether its status is "ready". */
MMD_API MMD_CHECK mmd_status mmd_health(mmd_client *client, int *ready, const char **json);
MMD_API MMD_CHECK mmd_status mmd_reload(mmd_client *client, const char **json);

typedef struct mmd_matrix {
    uint32_t size;
    uint32_t dtype; /* an mmd_dtype */
    uint64_t n, k;
    uint64_t version;
    char name[MMD_NAME_BYTES];
    char label[MMD_LABEL_BYTES]; /* empty for none */
} mmd_matrix;

/* Describes the matrix `name`, or for NULL the one that serves requests that name none. */
MMD_API MMD_CHECK mmd_status mmd_describe(mmd_client *client, const char *name, mmd_matrix *matrix);

typedef enum mmd_layout {
    MMD_LAYOUT_DEFAULT = 0, /* n × k; refused for a matrix whose config entry has "layout": "kn" */
    MMD_LAYOUT_NK = 1,
    MMD_LAYOUT_KN = 2
} mmd_layout;

enum { MMD_NOT_DURABLE = 1 }; /* mmd_weights.flags: do not save the put on disk */

typedef struct mmd_vector {
    const char *name;
    const float *values; /* n of them */
} mmd_vector;

typedef struct mmd_weights {
    uint32_t size;
    uint32_t dtype; /* an mmd_dtype */
    const char *matrix;
    const char *label; /* may be NULL */
    uint64_t n, k;
    const void *b;   /* n × k, or k × n with MMD_LAYOUT_KN; row-major, in any memory */
    uint32_t layout; /* an mmd_layout */
    uint32_t flags;
    const mmd_vector *vectors; /* every vector that the matrix has, in any order */
    size_t vector_count;
} mmd_weights;

/* Replaces a writable matrix in one step, and returns once it is on disk. `version` may be NULL.
 * After MMD_PENDING, MMD_INTERRUPTED or MMD_DISCONNECTED the outcome is unknown: mmd_describe tells it. */
MMD_API MMD_CHECK mmd_status mmd_put(mmd_client *client, const mmd_weights *weights, uint64_t *version);
/* Discards a matrix's put, and serves its configured weights again. `version` may be NULL. */
MMD_API MMD_CHECK mmd_status mmd_revert(mmd_client *client, const char *matrix, uint64_t *version);

/* Buffers: memory that the daemon and its GPU read and write in place. */

/* Host memory, aligned to 256 bytes. It may hold this client's earlier data. */
MMD_API MMD_CHECK mmd_status mmd_buffer_alloc(mmd_client *client, size_t bytes, mmd_buffer **buffer);
/* Zeroed memory on the daemon's GPU; info's `device_uuid` says which that is. Import mmd_buffer_fd() with
 * cuMemImportFromShareableHandle, and map mmd_buffer_bytes() of it. */
MMD_API MMD_CHECK mmd_status mmd_buffer_alloc_device(mmd_client *client, size_t bytes, mmd_buffer **buffer);
/* Before or after mmd_close. A busy buffer is not reused until its requests end. NULL is ignored. */
MMD_API void mmd_buffer_free(mmd_buffer *buffer);
/* NULL for device memory. */
MMD_API void *mmd_buffer_data(const mmd_buffer *buffer);
/* At least what was asked for. */
MMD_API size_t mmd_buffer_bytes(const mmd_buffer *buffer);
/* The descriptor of device memory, which the buffer owns; -1 for host memory. */
MMD_API int mmd_buffer_fd(const mmd_buffer *buffer);
/* Nonzero while a request that uses the buffer in place has not been collected, an abandoned one included. */
MMD_API int mmd_buffer_busy(const mmd_buffer *buffer);

/* Products */

typedef struct mmd_request {
    uint32_t size;
    uint32_t flags;
    const char *matrix; /* NULL for the daemon's default */
    uint64_t m, k;
    uint32_t dtype;     /* of A, an mmd_dtype: the matrix's, MMD_F32, or any for an f32 matrix */
    uint32_t out_dtype; /* one that A could have; MMD_DTYPE_DEFAULT for the one that it has */

    const void *a;  /* m × k, row-major */
    void *c;        /* m × N; with `reduce`, m f32; with `top_k`, m × top_k f32 and then as many int32 */
    size_t c_bytes; /* the room at `c`; a result that needs more is refused with MMD_BAD_REQUEST */

    /* Instead of `a` or `c`, a place in a buffer. Device memory can be named only this way. */
    const mmd_buffer *a_buffer, *c_buffer;
    size_t a_offset, c_offset;

    uint32_t top_k;      /* 0 for none */
    uint32_t reduce;     /* an mmd_reduce */
    uint64_t version;    /* with MMD_MATCH_VERSION */
    const char *label;   /* if not NULL, refuse unless the matrix has this one */
    uint64_t timeout_us; /* the daemon answers MMD_TIMEOUT if it has begun no work by then; 0 is never */
    uint64_t tag;        /* the caller's own, returned in the result */
} mmd_request;

typedef struct mmd_result {
    uint32_t size;
    uint32_t dtype; /* an mmd_dtype */
    uint64_t tag;   /* set for a failed request too */
    uint64_t m, columns;
    uint64_t bytes; /* written at `c` */
    uint64_t version;
    char label[MMD_LABEL_BYTES]; /* empty for none */
} mmd_result;

/* One product, start to finish; MMD_BUSY if submitted requests are outstanding. `result` may be NULL.
 * MMD_PENDING and MMD_INTERRUPTED abandon the request, and the next mmd_gemm first waits for its end. */
MMD_API MMD_CHECK mmd_status mmd_gemm(mmd_client *client, const mmd_request *request, mmd_result *result,
                                      int64_t wait_us);

/* Starts a product, or returns MMD_BUSY if `depth` are outstanding. It waits for the daemon only to set up
 * shared memory. The struct and its strings are copied; leave A and C alone until it is collected. */
MMD_API MMD_CHECK mmd_status mmd_submit(mmd_client *client, const mmd_request *request);

/* Collects the oldest outstanding request and returns its status. `result` may be NULL.
 * MMD_PENDING, MMD_INTERRUPTED, MMD_IDLE, MMD_INVALID and MMD_FORKED collect nothing. When the connection
 * ends, each unanswered request is collected with MMD_DISCONNECTED. */
MMD_API MMD_CHECK mmd_status mmd_wait(mmd_client *client, mmd_result *result, int64_t wait_us);

/* Requests submitted and neither collected nor abandoned. */
MMD_API size_t mmd_outstanding(const mmd_client *client);

/* Gives up on all outstanding requests. Ordinary memory is the caller's again at once. Buffers stay busy
 * until a later mmd_wait or mmd_gemm sees those requests end; mmd_wait returns MMD_IDLE only after that. */
MMD_API void mmd_abandon(mmd_client *client);

/* A descriptor for the caller's poll loop, owned by the client. After mmd_wait with a `wait_us` of 0 has
 * returned MMD_PENDING, it becomes readable when that call is worth repeating. */
MMD_API MMD_CHECK mmd_status mmd_poll_fd(mmd_client *client, int *fd);

/* Tables: rows with ids that change while they are searched. A write is whole or not at all, is on disk when
 * its call returns, and is seen by every later search. After MMD_PENDING, MMD_INTERRUPTED or MMD_DISCONNECTED
 * its outcome is unknown, and the connection may have ended. What these calls return by pointer is valid
 * until the next call on this client. */

typedef enum mmd_metric { MMD_DOT = 0, MMD_COSINE = 1, MMD_L2 = 2 } mmd_metric;

/* Their values are int64_t, double, const char * (UTF-8) and uint8_t. */
typedef enum mmd_type { MMD_INT = 0, MMD_FLOAT = 1, MMD_STR = 2, MMD_BOOL = 3 } mmd_type;

/* An attribute, and in mmd_rows its values. */
typedef struct mmd_column {
    const char *name;
    uint32_t type;          /* an mmd_type */
    const void *values;     /* one for each row */
    const uint8_t *present; /* 0 for each row whose value is NULL; may itself be NULL */
} mmd_column;

enum { MMD_EXIST_OK = 1 }; /* mmd_table.flags: a table that exists with the same definition is no error */

typedef struct mmd_table {
    uint32_t size;
    uint32_t flags;
    const char *name;
    uint32_t dim;
    uint32_t metric; /* an mmd_metric */
    uint32_t dtype;  /* an mmd_dtype; by default MMD_F32 */
    const mmd_column *attributes;
    size_t attribute_count;
    uint64_t rows; /* set by mmd_table_describe */
} mmd_table;

MMD_API MMD_CHECK mmd_status mmd_table_create(mmd_client *client, const mmd_table *table);
MMD_API MMD_CHECK mmd_status mmd_table_drop(mmd_client *client, const char *table);
MMD_API MMD_CHECK mmd_status mmd_table_describe(mmd_client *client, const char *name, mmd_table *table);
/* The daemon's reply that lists every table. */
MMD_API MMD_CHECK mmd_status mmd_tables(mmd_client *client, const char **json);

typedef struct mmd_payload {
    const void *data; /* NULL for none */
    size_t bytes;
} mmd_payload;

/* In an upsert, what is NULL or not listed stays as it is. */
typedef struct mmd_rows {
    uint32_t size;
    uint32_t dtype; /* of `vectors`, an mmd_dtype */
    uint32_t dim;
    size_t count;
    const int64_t *ids;
    const void *vectors; /* count × dim */
    const mmd_column *attributes;
    size_t attribute_count;
    const mmd_payload *payloads;
    const uint8_t *found; /* set by mmd_table_get */
    uint64_t import_id;   /* if not 0, the upsert only adds the rows to that import */
} mmd_rows;

MMD_API MMD_CHECK mmd_status mmd_table_upsert(mmd_client *client, const char *table, const mmd_rows *rows);
/* `removed` may be NULL. */
MMD_API MMD_CHECK mmd_status mmd_table_delete(mmd_client *client, const char *table, const int64_t *ids,
                                              size_t count, uint64_t *removed);
/* MMD_TOO_LARGE if the rows take over 48 MiB. */
MMD_API MMD_CHECK mmd_status mmd_table_get(mmd_client *client, const char *table, const int64_t *ids,
                                           size_t count, mmd_rows *rows);
/* The lowest ids that are at least `from`, ascending. A `*count` below `room` says that there are no more. */
MMD_API MMD_CHECK mmd_status mmd_table_ids(mmd_client *client, const char *table, int64_t from, int64_t *ids,
                                           size_t room, size_t *count);

/* An import makes one write of many upserts. One that fails ends it. MMD_IMPORT_REPLACE commits it and
 * removes every other row. */
typedef enum mmd_import_end {
    MMD_IMPORT_ABORT = 0,
    MMD_IMPORT_COMMIT = 1,
    MMD_IMPORT_REPLACE = 2
} mmd_import_end;

MMD_API MMD_CHECK mmd_status mmd_table_import_begin(mmd_client *client, const char *table,
                                                    uint64_t *import_id);
MMD_API MMD_CHECK mmd_status mmd_table_import_end(mmd_client *client, const char *table, uint64_t import_id,
                                                  mmd_import_end how);

/* A snapshot of the table as an SQLite file with no name, for the caller to read and close. */
MMD_API MMD_CHECK mmd_status mmd_table_backup(mmd_client *client, const char *table, int *fd);

/* The value of an @name in `where`. */
typedef struct mmd_param {
    const char *name;
    uint32_t type;    /* an mmd_type */
    uint32_t is_list; /* for `in`: there are `count` values, not one */
    const void *values;
    size_t count;
} mmd_param;

enum { MMD_ONLY = 1, MMD_THRESHOLD = 2 }; /* mmd_search_request.flags: that field applies */

typedef struct mmd_search_request {
    uint32_t size;
    uint32_t flags;
    const char *table;
    uint64_t m;
    uint32_t dim;
    uint32_t dtype; /* of the queries, an mmd_dtype; it must be given */
    uint32_t k;
    const void *queries; /* m × dim */
    void *results;       /* m × k int64 ids, best first and padded with -1, and then as many f32 scores */

    const char *where; /* NULL for every row */
    const mmd_param *params;
    size_t param_count;
    const int64_t *only, *exclude;
    size_t only_count, exclude_count;
    double threshold;

    uint64_t timeout_us, tag; /* as in mmd_request */
} mmd_search_request;

/* As mmd_gemm and mmd_submit. mmd_wait collects searches and products in the order submitted. */
MMD_API MMD_CHECK mmd_status mmd_search(mmd_client *client, const mmd_search_request *search,
                                        int64_t wait_us);
MMD_API MMD_CHECK mmd_status mmd_search_submit(mmd_client *client, const mmd_search_request *search);

#ifdef __cplusplus
}
#endif

#endif
