/* The input is a ring entry and then its target. An accepted entry touches only its own client's regions,
 * within their bounds, and a refused one holds nothing. */
#include "daemon/front/shm/ring_decode.h"
#include "tests/fuzz/fuzz.h"

enum { TENSOR_BYTES = 1 << 16 };

static const char OWNER;
static const char STRANGER;
static struct region regions[] = {
    {.owner = &OWNER, .size = 4096}, {.owner = &OWNER, .size = 1 << 20}, {.owner = &STRANGER, .size = 4096}};
static struct matrix small = {.name = "w", .label = "one", .version = 7, .n = 3, .k = 4, .dtype = DTYPE_F16};
static struct matrix wide = {.name = "wide", .n = 2000, .k = 1, .dtype = DTYPE_BF16};

static struct ring_scope open_scope(void) {
    static struct region_table table;
    static struct registry_view view;
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        region_table_add(&table, &regions[i]);
    struct error error;
    view.registry = registry_create();
    REQUIRE(view.registry != NULL);
    REQUIRE(registry_publish(view.registry, (struct matrix *[]){&small, &wide}, 2, "w", &error));
    return (struct ring_scope){&view, &table, TENSOR_BYTES};
}

/* Returns where the tensor ends. */
static uint64_t require_inside(const struct region *region, const struct row_store *store, uint64_t bytes) {
    REQUIRE(region->owner == &OWNER && store->start.buffer == &region->buffer && bytes <= TENSOR_BYTES);
    REQUIRE(store->start.offset <= region->size && bytes <= region->size - store->start.offset);
    return store->start.offset + bytes;
}

static void require_placed(const struct request *request, struct region *used[2]) {
    uint64_t a_end = require_inside(used[0], &request->a, request->rows * request->a_row_bytes);
    uint64_t c_end = require_inside(used[1], &request->c, request->rows * request->c_row_bytes);
    if (request->options.top_k != 0)
        c_end = require_inside(used[1], &request->indices, request->rows * request->indices_row_bytes);
    REQUIRE(used[0] != used[1] || a_end <= request->c.start.offset || c_end <= request->a.start.offset);
    REQUIRE(request->a.start.offset % REGION_ALIGNMENT == 0 &&
            request->c.start.offset % REGION_ALIGNMENT == 0);
    REQUIRE(request->options.top_k <= request->matrix->n && request->options.top_k <= TOP_K_MAX);
    REQUIRE(request->a_row_bytes == request->matrix->k * dtype_bytes(request->options.a_dtype));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct ring_scope scope;
    if (scope.view == NULL)
        scope = open_scope();
    struct {
        struct ring_entry entry;
        struct ring_target target;
    } slot = {0};
    memcpy(&slot, data, size < sizeof slot ? size : sizeof slot);

    unsigned references = small.references + wide.references;
    struct request request = {0};
    struct region *used[2] = {0};
    struct error error = {0};
    if (ring_decode(&slot.entry, &slot.target, (char[RING_TEXT_BYTES]){0}, &scope, &OWNER, &request, used,
                    &error)) {
        require_placed(&request, used);
        matrix_release(request.matrix);
    } else {
        fuzz_require_explained(&error);
    }
    REQUIRE(small.references + wide.references == references);
    return 0;
}
