/* Any bytes pass through the rewrites of a user's IR, or are refused with a message. */
#include <stdlib.h>

#include "daemon/epilogue/epilogue.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    struct epilogue_spec spec = {.ir = (const char *)data, .ir_bytes = bytes, .fastmath = bytes % 2};
    struct epilogue *epilogue = NULL;
    struct error error = {0};
    if (!epilogue_create(&spec, &epilogue, &error) && error.message[0] == '\0')
        abort();
    epilogue_free(epilogue);
    return 0;
}
