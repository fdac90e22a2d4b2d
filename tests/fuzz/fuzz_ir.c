/* The input is an `epilogue_ir` file, which the daemon checks and rewrites before libNVVM sees it. */
#include "daemon/epilogue/epilogue.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct epilogue_spec spec = {.ir = (const char *)data, .ir_bytes = size, .fastmath = size % 2 == 0};
    struct epilogue *epilogue = NULL;
    struct error error = {0};
    if (!epilogue_create(&spec, &epilogue, &error)) {
        fuzz_require_explained(&error);
        return 0;
    }
    char *ir = NULL;
    REQUIRE(epilogue_emit(epilogue, EPILOGUE_FORM_IR, NULL, &ir, &error));
    REQUIRE(strstr(ir, "matmuld_epilogue") != NULL);
    free(ir);
    epilogue_free(epilogue);
    return 0;
}
