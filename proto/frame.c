#include "proto/frame.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "proto/arithmetic.h"

#define BIT(field) (UINT32_C(1) << (field))

enum {
    ANY_OP_FIELDS = BIT(FIELD_OP) | BIT(FIELD_ID) | BIT(FIELD_BYTES),
    TENSOR_FIELDS =
        BIT(FIELD_MATRIX) | BIT(FIELD_LABEL) | BIT(FIELD_SHAPE) | BIT(FIELD_DTYPE) | BIT(FIELD_IN),
    GEMM_FIELDS = TENSOR_FIELDS | BIT(FIELD_A) | BIT(FIELD_OUT) | BIT(FIELD_OUT_DTYPE) |
                  BIT(FIELD_TIMEOUT_US) | BIT(FIELD_VERSION) | BIT(FIELD_TOP_K) | BIT(FIELD_REDUCE),
    PUT_FIELDS = TENSOR_FIELDS | BIT(FIELD_LAYOUT) | BIT(FIELD_VECTORS) | BIT(FIELD_DURABLE),
    TABLE = BIT(FIELD_TABLE),
    SEARCH_FIELDS = TABLE | BIT(FIELD_SHAPE) | BIT(FIELD_DTYPE) | BIT(FIELD_IN) | BIT(FIELD_OUT),
};

static const struct op_row {
    const char *name;
    uint32_t takes, needs;
    bool payload;
    bool has_more; /* fields, which its operation reads and checks */
} ops[OP_COUNT] = {
    [OP_INFO] = {"info", 0, 0, false, false},
    [OP_HEALTH] = {"health", 0, 0, false, false},
    [OP_STATS] = {"stats", 0, 0, false, false},
    [OP_GEMM] = {"gemm", GEMM_FIELDS, 0, true, false},
    [OP_ALLOC] = {"alloc", BIT(FIELD_SIZE) | BIT(FIELD_MEMORY), BIT(FIELD_SIZE), false, false},
    [OP_FREE] = {"free", BIT(FIELD_REGION), BIT(FIELD_REGION), false, false},
    [OP_RING] = {"ring", BIT(FIELD_ENTRIES), 0, false, false},
    [OP_RELOAD] = {"reload", 0, 0, false, false},
    [OP_PUT] = {"put", PUT_FIELDS, BIT(FIELD_SHAPE) | BIT(FIELD_DTYPE), true, false},
    [OP_REVERT] = {"revert", BIT(FIELD_MATRIX), 0, false, false},
    [OP_SEARCH] = {"search", SEARCH_FIELDS, TABLE, true, true},
    [OP_CREATE_TABLE] = {"create_table", TABLE, TABLE, false, true},
    [OP_DROP_TABLE] = {"drop_table", TABLE, TABLE, false, true},
    [OP_TABLES] = {"tables", TABLE, 0, false, true},
    [OP_UPSERT] = {"upsert", TABLE, TABLE, true, true},
    [OP_DELETE] = {"delete", TABLE, TABLE, true, true},
    [OP_GET] = {"get", TABLE, TABLE, true, true},
    [OP_IDS] = {"ids", TABLE, TABLE, false, true},
    [OP_IMPORT] = {"import", TABLE, TABLE, false, true},
    [OP_BACKUP] = {"backup", TABLE, TABLE, false, true},
};

struct value {
    const json_t *json;
    bool integers_are_reals;
};

static struct value part_of(struct value whole, const json_t *json) {
    return (struct value){json, whole.integers_are_reals};
}

static bool read_integer(struct value value, int64_t *integer) {
    double real = json_real_value(value.json);
    if (json_is_integer(value.json))
        *integer = json_integer_value(value.json);
    else if (value.integers_are_reals && json_is_real(value.json) && fabs(real) < 0x1p53 &&
             real == floor(real))
        *integer = (int64_t)real;
    else
        return false;
    return true;
}

static bool read_count(struct value value, void *to) {
    int64_t integer = 0;
    if (!read_integer(value, &integer) || integer < 0)
        return false;
    *(uint64_t *)to = (uint64_t)integer;
    return true;
}

static bool read_positive(struct value value, void *to) {
    return read_count(value, to) && *(uint64_t *)to > 0;
}

static bool read_text(struct value value, void *to) {
    if (!json_is_string(value.json))
        return false;
    size_t bytes = strnlen(json_string_value(value.json), FRAME_TEXT_MAX);
    *(char *)mempcpy(to, json_string_value(value.json), bytes) = '\0';
    return true;
}

static bool read_id(struct value value, void *to) {
    struct frame_id *id = to;
    if (read_integer(value, &id->number))
        id->kind = ID_NUMBER;
    else if (json_string_length(value.json) <= FRAME_TEXT_MAX && read_text(value, id->text))
        id->kind = ID_TEXT;
    return id->kind != ID_NONE;
}

static bool is_word(struct value value, const char *word) {
    return json_is_string(value.json) && strcmp(json_string_value(value.json), word) == 0;
}

static bool read_op(struct value value, void *to) {
    for (enum frame_op op = OP_NONE + 1; op < OP_COUNT; op++) {
        if (is_word(value, ops[op].name)) {
            *(enum frame_op *)to = op;
            return true;
        }
    }
    return false;
}

static bool read_shape(struct value value, void *to) {
    uint64_t *shape = to;
    return json_array_size(value.json) == 2 &&
           read_count(part_of(value, json_array_get(value.json, 0)), &shape[0]) &&
           read_count(part_of(value, json_array_get(value.json, 1)), &shape[1]);
}

static bool read_dtype(struct value value, void *to) {
    return json_is_string(value.json) && dtype_parse(json_string_value(value.json), to);
}

static bool read_reduce(struct value value, void *to) {
    return json_is_string(value.json) && reduce_parse(json_string_value(value.json), to);
}

static bool read_memory(struct value value, void *to) {
    *(bool *)to = is_word(value, "device");
    return *(bool *)to || is_word(value, "host");
}

static bool read_layout(struct value value, void *to) {
    *(bool *)to = is_word(value, "kn");
    return *(bool *)to || is_word(value, "nk");
}

static bool read_boolean(struct value value, void *to) {
    *(bool *)to = json_is_true(value.json);
    return json_is_boolean(value.json);
}

static bool read_names(struct value value, void *to) {
    struct frame_names *names = to;
    char *end = names->text;
    for (; names->count < json_array_size(value.json); names->count++) {
        const char *name = json_string_value(json_array_get(value.json, names->count));
        if (name == NULL || strlen(name) >= sizeof names->text - (size_t)(end - names->text))
            return false;
        end = mempcpy(end, name, strlen(name) + 1);
    }
    return json_is_array(value.json) && names->count <= MATRIX_VECTORS_MAX;
}

static bool read_rows(struct value value, void *to) {
    (void)to;
    return json_is_array(value.json);
}

static bool read_range(struct value value, void *to) {
    struct frame_range *range = to;
    const json_t *offset = json_object_get(value.json, "offset");
    const json_t *size = json_object_get(value.json, "size");
    range->size = UINT64_MAX;
    return json_object_size(value.json) == 1U + (offset != NULL) + (size != NULL) &&
           read_count(part_of(value, json_object_get(value.json, "region")), &range->region) &&
           (offset == NULL || read_count(part_of(value, offset), &range->offset)) &&
           (size == NULL || read_count(part_of(value, size), &range->size));
}

#define AT(member) offsetof(struct frame, member)
#define COUNT "a whole number, 0 or more"
#define DTYPES "\"f16\", \"bf16\" or \"f32\""
#define RANGE "{\"region\":R,\"offset\":O} with whole numbers, and optionally \"size\""

static const struct field_row {
    const char *name;
    bool (*read)(struct value, void *to);
    size_t offset;
    const char *wanted;
} fields[FIELD_COUNT] = {
    [FIELD_OP] =
        {"op", read_op, AT(op),
         "one of info, health, stats, gemm, alloc, free, ring, reload, put, revert, search, create_table, "
         "drop_table, tables, upsert, delete, get, ids, import and backup"},
    [FIELD_ID] = {"id", read_id, AT(id), "an int64 or a string of up to 256 bytes"},
    [FIELD_BYTES] = {"bytes", read_count, AT(bytes), COUNT},
    [FIELD_MATRIX] = {"matrix", read_text, AT(matrix), "a string"},
    [FIELD_SHAPE] = {"shape", read_shape, AT(shape), "[rows,columns], two whole numbers of 0 or more"},
    [FIELD_DTYPE] = {"dtype", read_dtype, AT(dtype), DTYPES},
    [FIELD_A] = {"a", read_rows, 0, "a list of rows, each a list of numbers"},
    [FIELD_IN] = {"in", read_range, AT(in), RANGE},
    [FIELD_OUT] = {"out", read_range, AT(out), RANGE},
    [FIELD_OUT_DTYPE] = {"out_dtype", read_dtype, AT(out_dtype), DTYPES},
    [FIELD_TIMEOUT_US] = {"timeout_us", read_count, AT(timeout_us), COUNT},
    [FIELD_VERSION] = {"version", read_text, AT(version), "a string"},
    [FIELD_LABEL] = {"label", read_text, AT(label), "a string"},
    [FIELD_TOP_K] = {"top_k", read_positive, AT(top_k), "a whole number from 1 to min(N, 1024)"},
    [FIELD_REDUCE] = {"reduce", read_reduce, AT(reduce),
                      "one of sum, min, max, nanmin, nanmax and logsumexp"},
    [FIELD_SIZE] = {"size", read_count, AT(size), "a whole number of bytes"},
    [FIELD_MEMORY] = {"memory", read_memory, AT(device_memory), "\"host\" or \"device\""},
    [FIELD_REGION] = {"region", read_count, AT(region), "the number that alloc gave"},
    [FIELD_ENTRIES] = {"entries", read_count, AT(entries), COUNT},
    [FIELD_LAYOUT] = {"layout", read_layout, AT(transposed), "\"nk\" or \"kn\""},
    [FIELD_VECTORS] = {"vectors", read_names, AT(vectors), "a list of up to 16 names, of 496 bytes in all"},
    [FIELD_DURABLE] = {"durable", read_boolean, AT(durable), "true or false"},
    [FIELD_TABLE] = {"table", read_text, AT(matrix), "a string"},
};

const char *frame_describe(const json_t *value) {
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list",  [JSON_STRING] = "a string",
        [JSON_INTEGER] = "a number", [JSON_REAL] = "a number", [JSON_TRUE] = "true",
        [JSON_FALSE] = "false",      [JSON_NULL] = "null"};
    return kinds[json_typeof(value)];
}

struct excerpt {
    char text[100];
    size_t bytes;
};

static int extend_excerpt(const char *text, size_t bytes, void *context) {
    struct excerpt *excerpt = context;
    size_t room = sizeof excerpt->text - 1 - excerpt->bytes;
    memcpy(excerpt->text + excerpt->bytes, text, least(bytes, room));
    excerpt->bytes += least(bytes, room);
    return bytes <= room ? 0 : -1;
}

static bool read_field(enum frame_field field, struct value value, struct frame *frame, struct error *error) {
    const struct field_row *row = &fields[field];
    if (row->read(value, (char *)frame + row->offset)) {
        frame->given |= BIT(field);
        return true;
    }
    struct excerpt came = {0};
    bool whole = json_dump_callback(value.json, extend_excerpt, &came, JSON_COMPACT | JSON_ENCODE_ANY) == 0;
    return error_set(error, field == FIELD_BYTES ? STATUS_BAD_FRAME : STATUS_BAD_REQUEST,
                     "\"%s\" must be %s; got %s%s", row->name, row->wanted, came.text, whole ? "" : "...");
}

static bool refuse_field(const struct op_row *op, const char *name, struct error *error) {
    char known[256] = "id";
    size_t used = strlen(known);
    for (enum frame_field field = 0; field < FIELD_COUNT; field++) {
        if ((op->takes & BIT(field)) != 0 || (field == FIELD_BYTES && op->payload))
            used += (size_t)snprintf(known + used, sizeof known - used, ", %s", fields[field].name);
    }
    return error_set(error, STATUS_BAD_REQUEST, "%s has no field \"%.100s\"; it takes %s", op->name, name,
                     known);
}

static bool read_op_fields(struct value header, struct frame *frame, struct error *error) {
    const struct op_row *op = &ops[frame->op];
    json_t *object = (json_t *)header.json; /* jansson's iterators are not const, but change nothing */
    for (void *entry = json_object_iter(object); entry != NULL;
         entry = json_object_iter_next(object, entry)) {
        const char *name = json_object_iter_key(entry);
        enum frame_field field = 0;
        while (field < FIELD_COUNT &&
               (name[0] != fields[field].name[0] || strcmp(name, fields[field].name) != 0))
            field++;
        bool is_known = ((op->takes | ANY_OP_FIELDS) & BIT(field)) != 0;
        if (!is_known && !op->has_more)
            return refuse_field(op, name, error);
        if (is_known && !frame_has(frame, field) &&
            !read_field(field, part_of(header, json_object_iter_value(entry)), frame, error))
            return false;
    }
    if (op->has_more && header.integers_are_reals)
        return error_set(error, STATUS_BAD_REQUEST, "an integer in the request does not fit 64 bits");
    uint32_t missing = op->needs & ~frame->given;
    if (missing != 0) {
        const struct field_row *row = &fields[__builtin_ctz(missing)];
        return error_set(error, STATUS_BAD_REQUEST, "%s needs \"%s\": %s", op->name, row->name, row->wanted);
    }
    if (frame->bytes != 0 && !op->payload)
        return error_set(error, STATUS_BAD_REQUEST, "%s takes no payload, but \"bytes\" is %" PRIu64,
                         op->name, frame->bytes);
    return true;
}

static bool read_if_given(enum frame_field field, struct value header, struct frame *frame,
                          struct error *error) {
    const json_t *json = json_object_get(header.json, fields[field].name);
    return json == NULL || read_field(field, part_of(header, json), frame, error);
}

bool frame_decode(const json_t *header, bool integers_are_reals, struct frame *frame, struct error *error) {
    struct value whole = {header, integers_are_reals};
    *frame = (struct frame){0};
    bool id_is_valid = read_if_given(FIELD_ID, whole, frame, error);
    if (!read_if_given(FIELD_BYTES, whole, frame, error) || !id_is_valid ||
        !read_if_given(FIELD_OP, whole, frame, error))
        return false;
    if (frame->op == OP_NONE)
        return error_set(error, STATUS_BAD_REQUEST, "a request needs \"op\": %s", fields[FIELD_OP].wanted);
    return read_op_fields(whole, frame, error);
}

uint64_t frame_tensor_bytes(const struct frame *frame) {
    uint64_t bytes = 0;
    bool overflows =
        __builtin_mul_overflow(frame->shape[!frame->transposed], dtype_bytes(frame->dtype), &bytes) ||
        __builtin_add_overflow(bytes, frame->vectors.count * sizeof(float), &bytes) ||
        __builtin_mul_overflow(bytes, frame->shape[frame->transposed], &bytes);
    if (frame->shape[frame->transposed] == 0)
        return 0;
    return overflows ? UINT64_MAX : bytes;
}

bool frame_check_source(const struct frame *frame, struct error *error) {
    const char *op = ops[frame->op].name;
    if ((frame->bytes != 0) + frame_has(frame, FIELD_A) + frame_has(frame, FIELD_IN) > 1)
        return error_set(error, STATUS_BAD_REQUEST, "%s takes only one of \"bytes\", \"a\" and \"in\"", op);
    if (frame_has(frame, FIELD_A))
        return true;
    if (!frame_has(frame, FIELD_SHAPE) || !frame_has(frame, FIELD_DTYPE))
        return error_set(
            error, STATUS_BAD_REQUEST,
            "%s needs \"shape\" and \"dtype\" with \"bytes\" or \"in\", or else JSON rows in \"a\"", op);
    if (frame_has(frame, FIELD_IN) || frame->bytes == frame_tensor_bytes(frame))
        return true;
    return error_set(error, STATUS_BAD_REQUEST,
                     "shape [%" PRIu64 ",%" PRIu64 "] of %s%s takes %.0f bytes, but \"bytes\" is %" PRIu64,
                     frame->shape[0], frame->shape[1], dtype_name(frame->dtype),
                     frame->vectors.count > 0 ? ", with its vectors in f32," : "",
                     (double)frame->shape[0] * (double)frame->shape[1] * (double)dtype_bytes(frame->dtype) +
                         (double)frame->shape[frame->transposed] * frame->vectors.count * sizeof(float),
                     frame->bytes);
}
