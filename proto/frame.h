/* The header of a request frame, decoded from its JSON. This checks what the header alone can show: which
 * fields its op takes, and their types. Any thread; does no I/O. */
#ifndef PROTO_FRAME_H
#define PROTO_FRAME_H

#include <jansson.h>

#include "proto/product.h"
#include "proto/status.h"

enum {
    FRAME_TEXT_MAX = 256,   /* bytes in an id; longer names and labels are cut here, and so match nothing */
    FRAME_NAMES_BYTES = 512 /* of a put's vector names together, with a NUL after each */
};

enum frame_op {
    OP_NONE,
    OP_INFO,
    OP_HEALTH,
    OP_STATS,
    OP_GEMM,
    OP_ALLOC,
    OP_FREE,
    OP_RING,
    OP_RELOAD,
    OP_PUT,
    OP_REVERT,
    OP_SEARCH,
    OP_CREATE_TABLE,
    OP_DROP_TABLE,
    OP_TABLES,
    OP_UPSERT,
    OP_DELETE,
    OP_GET,
    OP_IDS,
    OP_IMPORT,
    OP_BACKUP,
    OP_COUNT
};

enum frame_field {
    FIELD_OP,
    FIELD_ID,
    FIELD_BYTES,
    FIELD_MATRIX,
    FIELD_SHAPE,
    FIELD_DTYPE,
    FIELD_A,
    FIELD_IN,
    FIELD_OUT,
    FIELD_OUT_DTYPE,
    FIELD_TIMEOUT_US,
    FIELD_VERSION,
    FIELD_LABEL,
    FIELD_TOP_K,
    FIELD_REDUCE,
    FIELD_SIZE,
    FIELD_MEMORY,
    FIELD_REGION,
    FIELD_ENTRIES,
    FIELD_LAYOUT,
    FIELD_VECTORS,
    FIELD_DURABLE,
    FIELD_TABLE, /* goes to `matrix` */
    FIELD_COUNT
};

struct frame_id {
    enum { ID_NONE, ID_NUMBER, ID_TEXT } kind;
    int64_t number;
    char text[FRAME_TEXT_MAX + 1];
};

struct frame_range {
    uint64_t region, offset;
    uint64_t size; /* UINT64_MAX if not given */
};

struct frame_names {
    uint32_t count;
    char text[FRAME_NAMES_BYTES];
};

/* A field that was not given is zero. */
struct frame {
    uint32_t given; /* a bit for each frame_field */
    enum frame_op op;
    struct frame_id id;
    uint64_t bytes;

    char matrix[FRAME_TEXT_MAX + 1], version[FRAME_TEXT_MAX + 1], label[FRAME_TEXT_MAX + 1];
    uint64_t shape[2];
    enum dtype dtype, out_dtype;
    struct frame_range in, out;
    uint64_t timeout_us, top_k;
    enum reduce reduce;

    uint64_t size, region, entries;
    bool device_memory;

    bool transposed; /* layout kn */
    bool durable;
    struct frame_names vectors;
};

static inline bool frame_has(const struct frame *frame, enum frame_field field) {
    return (frame->given >> field & 1) != 0;
}

/* `integers_are_reals` says that `header` was parsed with JSON_DECODE_INT_AS_REAL. The rows of `a` are left
 * to the caller. STATUS_BAD_FRAME means that the payload's length is unknown; after STATUS_BAD_REQUEST
 * `bytes` is set. Either way `id` is set if it was valid. */
MUST_CHECK bool frame_decode(const json_t *header, bool integers_are_reals, struct frame *frame,
                             struct error *error);

/* Checks that a gemm or put names one source for its tensor, with a shape and dtype that agree with `bytes`.
 */
MUST_CHECK bool frame_check_source(const struct frame *frame, struct error *error);

/* Shape × dtype, and after it a put's vectors, each of N f32; UINT64_MAX if that overflows. */
uint64_t frame_tensor_bytes(const struct frame *frame);

/* The kind of a value, for messages: "a string", "a list". */
const char *frame_describe(const json_t *value);

#endif
