#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/epilogue/compiler.h"
#include "daemon/epilogue/toolkit.h"
#include "daemon/support/core_limit.h"

/* As nvJitLink.h declares them; 0 is success. */
enum { INPUT_LTO_IR = 3, INPUT_FATBIN = 4 };

static struct {
    int (*Version)(unsigned *major, unsigned *minor);
    int (*Create)(void **linker, uint32_t count, const char *const *options);
    int (*Destroy)(void **linker);
    int (*AddData)(void *linker, int type, const void *data, size_t bytes, const char *name);
    int (*Complete)(void *linker);
    int (*GetLinkedCubinSize)(void *linker, size_t *bytes);
    int (*GetLinkedCubin)(void *linker, void *cubin);
    int (*GetErrorLogSize)(void *linker, size_t *bytes);
    int (*GetErrorLog)(void *linker, char *log);
    int (*GetInfoLogSize)(void *linker, size_t *bytes);
    int (*GetInfoLog)(void *linker, char *log);
} jitlink;

static unsigned version[2];
static atomic_bool is_open;

#define BIND(name) (*(void **)&jitlink.name = dlsym(library, "nvJitLink" #name))

static bool bind_all(void *library) {
    return BIND(Version) && BIND(Create) && BIND(Destroy) && BIND(AddData) && BIND(Complete) &&
           BIND(GetLinkedCubinSize) && BIND(GetLinkedCubin) && BIND(GetErrorLogSize) && BIND(GetErrorLog) &&
           BIND(GetInfoLogSize) && BIND(GetInfoLog);
}

bool jitlink_open(const void **address, struct error *error) {
    if (!is_open) {
        void *library = NULL;
        if (!toolkit_open(TOOLKIT_NVJITLINK, NULL, &library, error))
            return false;
        if (!bind_all(library) || jitlink.Version(&version[0], &version[1]) != 0)
            return error_set(
                error, STATUS_BAD_REQUEST,
                "this nvJitLink is too old; set MATMULD_CUDA_HOME to the toolkit that matmuld was "
                "built with");
        is_open = true;
    }
    *address = (const void *)jitlink.Create;
    return true;
}

void jitlink_versions(struct epilogue_versions *versions) {
    if (is_open)
        (void)snprintf(versions->nvjitlink, sizeof versions->nvjitlink, "%u.%u", version[0], version[1]);
}

static void add_log(void *linker, int (*get_size)(void *, size_t *), int (*get)(void *, char *),
                    struct error *log) {
    size_t bytes = 0;
    char *lines = get_size(linker, &bytes) == 0 && bytes > 0 ? calloc(bytes + 1, 1) : NULL;
    if (lines && get(linker, lines) == 0)
        compiler_add_log(log, lines);
    free(lines);
}

/* Every result counts: after a failed add, completing may still succeed, with a cubin that has no kernels. */
static int run_linker(void *linker, struct span kernels, struct span epilogue, size_t *cubin_bytes) {
    int result = jitlink.AddData(linker, INPUT_FATBIN, kernels.start, kernels.bytes, "kernels");
    if (result == 0)
        result = jitlink.AddData(linker, INPUT_LTO_IR, epilogue.start, epilogue.bytes, "epilogue");
    if (result == 0)
        result = jitlink.Complete(linker);
    return result == 0 ? jitlink.GetLinkedCubinSize(linker, cubin_bytes) : result;
}

static bool take_cubin(void *linker, struct binary *cubin, struct error *error) {
    cubin->data = malloc(cubin->bytes + 1);
    if (cubin->data && jitlink.GetLinkedCubin(linker, cubin->data) == 0)
        return true;
    free(cubin->data);
    cubin->data = NULL;
    return epilogue_out_of_memory(error);
}

bool jitlink_link(struct span kernels, struct span epilogue, const char *target, struct binary *cubin,
                  struct error *log) {
    char architecture[48];
    (void)snprintf(architecture, sizeof architecture, "-arch=%s", target);
    /* The kernels compile side by side, on half of the cores: the daemon may be serving on the others.
     * The optimiser and the assembler each need telling. -split-compile-extended would cover both, but leaves
     * external calls in the kernels, which serialise wgmma. */
    unsigned threads = (core_limit_count() + 1) / 2;
    char optimiser[48];
    char assembler[48];
    (void)snprintf(optimiser, sizeof optimiser, "-split-compile=%u", threads);
    (void)snprintf(assembler, sizeof assembler, "-Xptxas=--split-compile=%u", threads);
    const char *options[] = {architecture, "-lto", optimiser, assembler, COMPILER_EXACT_OPTIONS};

    void *linker = NULL;
    int failure = jitlink.Create(&linker, COUNT_OF(options), options);
    if (failure == 0)
        failure = run_linker(linker, kernels, epilogue, &cubin->bytes);
    if (failure != 0)
        error_set(log, STATUS_BAD_REQUEST,
                  "nvJitLink %u.%u cannot link the epilogue for %s (error %d):", version[0], version[1],
                  target, failure);
    if (!linker)
        return false;
    add_log(linker, jitlink.GetErrorLogSize, jitlink.GetErrorLog, log);
    add_log(linker, jitlink.GetInfoLogSize, jitlink.GetInfoLog, log);
    bool linked = failure == 0 && take_cubin(linker, cubin, log);
    jitlink.Destroy(&linker);
    return linked;
}
