/* The loader's threads: all slow device work, and the way from a config entry or a put to a served matrix.
 * The functions here are for the loop thread, and callbacks come on it, never before their call returns. */
#ifndef DAEMON_LOADER_LOADER_H
#define DAEMON_LOADER_LOADER_H

#include <uv.h>

#include "daemon/core/engine.h"
#include "daemon/store/state_dir.h"
#include "daemon/support/config.h"
#include "proto/frame.h"

struct load;
struct loader;

/* All that this points to outlives the loader. */
struct loader_config {
    uv_loop_t *loop;
    struct backend *backend;
    struct registry *registry;
    struct engine *engine;
    struct state_dir *state_dir;
    const struct flags *flags;   /* a reload applies them over the file again */
    const struct config *config; /* as it was at start */
    /* A new catalog serves: refresh the loop thread's registry views. Comes before the load's own `done`. The
     * loader wakes the engine itself, and applies the options that reload. */
    void (*published)(void *context);
    /* A reload has ended, well or not, whoever asked for it. Comes before the load's own `done`. */
    void (*reloaded)(void *context, const struct load *);
    void *context;
};

MUST_CHECK bool loader_start(const struct loader_config *config, struct loader **loader, struct error *error);

/* Ends the load in progress at its next step, and every later one, with STATUS_UNAVAILABLE. Jobs still run.
 */
void loader_cancel(struct loader *loader);

/* A stop goes in this order: loader_cancel; run the loop until loader_is_idle; engine_stop; close every view;
 * registry_destroy; loader_stop; close the backend. It destroys the matrices that were released, joins the
 * threads and closes the loader's handle; the loop's next turn frees the loader. */
bool loader_is_idle(const struct loader *loader); /* no load or job awaits its `done` */
void loader_stop(struct loader *loader);

/* A short piece of blocking work, such as registering or freeing memory. Jobs run in order on a thread of
 * their own, so none waits for a load. Of the backend, they may use only the operations on buffers. The
 * caller owns the job. */
struct loader_job {
    void (*run)(struct loader_job *);  /* job thread */
    void (*done)(struct loader_job *); /* loop thread; may free the job */
    uint64_t bytes;                    /* of the memory that it works on */
    struct loader_job *next;           /* the loader's own */
};

void loader_submit(struct loader *loader, struct loader_job *job);

/* The loader's blocking calls to the driver, of which one of each kind may be under way. They are counted so
 * that a hung driver can be told from a slow disk. Any thread may read them. */
enum call_kind { CALL_ON_MATRIX, CALL_ON_BUFFER, CALL_KINDS };

struct driver_calls {
    _Atomic uint64_t count; /* grows at the start and at the end of each, so it is odd during one */
    _Atomic uint64_t bytes; /* the memory that the latest one works on, where that is known */
};

const struct driver_calls *loader_driver_calls(const struct loader *loader, enum call_kind kind);

/* What a put carries. Its rows stay in place, in host memory, until `done`. */
struct load_put {
    uint64_t n, k; /* the loader checks these and `dtype` */
    enum dtype dtype;
    bool has_layout, transposed, durable;
    struct frame_names vectors;
    /* The payload, which is the weights and then the vectors, cut into `n` equal parts. */
    struct row_store rows;
    uint64_t row_bytes;
};

enum load_kind { LOAD_INITIAL, LOAD_RELOAD, LOAD_PUT, LOAD_REVERT };

/* One change to what is served, made wholly or not at all, and logged by the loader (but for the failure of
 * the initial one). A load waits only for earlier ones that change the same matrix, and a reload for the last
 * reload. The caller owns the load and sets the first group. */
struct load {
    enum load_kind kind;
    char matrix[MATRIX_NAME_MAX + 1]; /* of a put or a revert */
    char label[MATRIX_LABEL_MAX + 1]; /* of a put, and after a revert; empty for none */
    struct load_put put;
    void (*done)(struct load *); /* may free the load */

    /* STATUS_OK, or why nothing changed. A reload fails with STATUS_RELOAD_FAILED, unless it was cancelled or
     * the device was lost. The first load fails with STATUS_TIMEOUT if a file is being written. */
    struct error error;
    uint64_t version;               /* of the matrix that was put or reverted */
    uint32_t loaded, kept, removed; /* matrices */
    char needs_restart[1024];       /* changed options that a reload cannot apply, as "a, b"; else empty */

    /* The loader's own. */
    struct loader *loader;
    struct loader_job job;
    struct list_node waiting;
    bool published;
};

/* Sets the first group of a load from the header of a reload, put or revert, but for `done` and `put.rows`.
 */
MUST_CHECK bool load_from_frame(const struct frame *frame, const struct catalog *catalog,
                                const struct options *options, struct load *load, struct error *error);

void loader_load(struct loader *loader, struct load *load);

/* Whether the last reload to finish failed, whoever asked for it. */
bool loader_last_reload_failed(const struct loader *loader);

struct load_progress {
    char matrix[MATRIX_NAME_MAX + 1];
    uint32_t index, count;            /* matrix `index`, from 1, of `count` */
    uint64_t done_bytes, total_bytes; /* of the present pass over this matrix */
    uint64_t steps;                   /* grows for as long as loading gets anywhere */
};

/* Of the largest load under way; false if there is none. Never waits for the disk or the device. */
bool loader_progress(struct loader *loader, struct load_progress *progress);

/* For `--emit`: prints what a matrix's epilogue compiles to. Needs no loader, no weights and no device. */
MUST_CHECK bool loader_emit(const struct config *config, const struct flags *flags, FILE *out,
                            struct error *error);

#endif
