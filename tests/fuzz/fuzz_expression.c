/* Any text is refused with a message, or gives an epilogue whose bits do not depend on the range asked for.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/epilogue/epilogue.h"

enum { COLUMNS = 19 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

static void check_ranges(const struct epilogue *epilogue) {
    static const float vectors[2 * COLUMNS] = {1, -2, 0.5F, INFINITY};
    float row[COLUMNS] = {3, -1e30F, NAN};
    float alone = row[1];
    epilogue_evaluate(epilogue, vectors, 0, COLUMNS, row);
    epilogue_evaluate(epilogue, vectors, 1, 1, &alone);
    if (alone != row[1] && !(isnan(alone) && isnan(row[1])))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static const char *const names[] = {"bias", "scale"};
    char *expression = strndup((const char *)data, bytes);
    struct epilogue_spec spec = {expression, .vector_names = names, .vector_count = 2, .fastmath = bytes % 2};
    struct epilogue *epilogue = NULL;
    struct error error = {0};
    if (epilogue_create(&spec, &epilogue, &error))
        check_ranges(epilogue);
    else if (error.message[0] == '\0')
        abort();
    epilogue_free(epilogue);
    free(expression);
    return 0;
}
