/* Links epilogues into a fatbin as the loader does, but with no GPU. Each EPILOGUE is an expression of the
 * vectors `bias` and `scale`, or @FILE for IR; the cubins go to FATBIN.0, FATBIN.1 and so on. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/epilogue/epilogue.h"

enum { FILE_BYTES_MAX = 16 << 20 };

static size_t read_file(const char *path, char *bytes) {
    FILE *file = fopen(path, "rbe");
    size_t count = file ? fread(bytes, 1, FILE_BYTES_MAX, file) : 0;
    if (file)
        fclose(file);
    return count;
}

static bool write_cubin(const char *stem, int number, const void *cubin, size_t bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%d", stem, number);
    FILE *file = fopen(path, "wbe");
    if (!file)
        return false;
    bool written = fwrite(cubin, 1, bytes, file) == bytes;
    return fclose(file) == 0 && written;
}

int main(int argc, char **argv) {
    static const char *const names[] = {"bias", "scale"};
    static char kernels[FILE_BYTES_MAX];
    static char ir[FILE_BYTES_MAX];
    if (argc < 4) {
        fputs("usage: epilogue_link FATBIN TARGET EPILOGUE...\n", stderr);
        return 2;
    }
    size_t kernel_bytes = read_file(argv[1], kernels);
    bool ok = true;
    for (int i = 3; ok && i < argc; i++) {
        struct epilogue_spec spec = {.vector_names = names, .vector_count = COUNT_OF(names)};
        if (argv[i][0] == '@') {
            spec.ir = ir;
            spec.ir_bytes = read_file(argv[i] + 1, ir);
        } else {
            spec.expression = argv[i];
        }
        struct epilogue *epilogue = NULL;
        struct error log;
        void *cubin = NULL;
        size_t cubin_bytes = 0;
        ok = epilogue_create(&spec, &epilogue, &log) &&
             epilogue_link(epilogue, kernels, kernel_bytes, argv[2], &cubin, &cubin_bytes, &log) &&
             write_cubin(argv[1], i - 3, cubin, cubin_bytes);
        fputs(log.message, stderr);
        free(cubin);
        epilogue_free(epilogue);
    }
    struct epilogue_versions versions;
    epilogue_versions(&versions);
    printf("%s %s %s\n", versions.nvvm, versions.nvvm_ir, versions.nvjitlink);
    return !ok;
}
