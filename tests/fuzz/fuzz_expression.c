/* The input is an epilogue's expression. A column must get the same bits alone as among others. */
#include <math.h>

#include "daemon/epilogue/epilogue.h"
#include "tests/fuzz/fuzz.h"

enum { COLUMNS = 5, VECTORS = 2 };

static void require_same_alone(const struct epilogue *epilogue) {
    static const float vectors[COLUMNS * VECTORS] = {1, -2, 0, 0.5F, 3e38F, -0.0F, 7, 1e-40F, -1, 2};
    static const float x[COLUMNS] = {0.25F, -3, INFINITY, NAN, 0};
    float together[COLUMNS];
    memcpy(together, x, sizeof x);
    epilogue_evaluate(epilogue, vectors, 0, COLUMNS, together);
    for (uint32_t column = 0; column < COLUMNS; column++) {
        float alone = x[column];
        epilogue_evaluate(epilogue, vectors, column, 1, &alone);
        REQUIRE(isnan(alone) ? isnan(together[column])
                             : alone == together[column] && !signbit(alone) == !signbit(together[column]));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[VECTORS] = {"bias", "scale"};
    char *expression = fuzz_text(data, size);
    struct epilogue_spec spec = {
        .expression = expression, .vector_names = names, .vector_count = VECTORS, .fastmath = size % 2 == 0};
    struct epilogue *epilogue = NULL;
    struct error error = {0};
    if (epilogue_create(&spec, &epilogue, &error)) {
        require_same_alone(epilogue);
        char *ir = NULL;
        REQUIRE(epilogue_emit(epilogue, EPILOGUE_FORM_IR, NULL, &ir, &error));
        free(ir);
        epilogue_free(epilogue);
    } else {
        fuzz_require_explained(&error);
    }
    free(expression);
    return 0;
}
