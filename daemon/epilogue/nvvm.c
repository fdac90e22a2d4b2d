#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/epilogue/compiler.h"
#include "daemon/epilogue/ir_write.h"
#include "daemon/epilogue/toolkit.h"

/* As nvvm.h declares them; 0 is success. */
enum { NVVM_ERROR_INVALID_OPTION = 7 };

static struct {
    const char *(*GetErrorString)(int result);
    int (*Version)(int *major, int *minor);
    int (*IRVersion)(int *major, int *minor, int *debug_major, int *debug_minor);
    int (*CreateProgram)(void **program);
    int (*DestroyProgram)(void **program);
    int (*AddModuleToProgram)(void *program, const char *module, size_t bytes, const char *name);
    int (*LazyAddModuleToProgram)(void *program, const char *module, size_t bytes, const char *name);
    int (*VerifyProgram)(void *program, int count, const char **options);
    int (*CompileProgram)(void *program, int count, const char **options);
    int (*GetCompiledResultSize)(void *program, size_t *bytes);
    int (*GetCompiledResult)(void *program, char *result);
    int (*GetProgramLogSize)(void *program, size_t *bytes);
    int (*GetProgramLog)(void *program, char *log);
} nvvm;

static struct binary libdevice;
static int version[2], ir_version[2];
static atomic_bool is_open;

#define BIND(name) (*(void **)&nvvm.name = dlsym(library, "nvvm" #name))

static bool bind_all(void *library) {
    return BIND(GetErrorString) && BIND(Version) && BIND(IRVersion) && BIND(CreateProgram) &&
           BIND(DestroyProgram) && BIND(AddModuleToProgram) && BIND(LazyAddModuleToProgram) &&
           BIND(VerifyProgram) && BIND(CompileProgram) && BIND(GetCompiledResultSize) &&
           BIND(GetCompiledResult) && BIND(GetProgramLogSize) && BIND(GetProgramLog);
}

bool nvvm_open(const void *neighbour, struct error *error) {
    void *library = NULL;
    int debug_version[2];
    if (is_open)
        return true;
    if (!toolkit_open(TOOLKIT_NVVM, neighbour, &library, error))
        return false;
    if (!bind_all(library))
        return error_set(error, STATUS_BAD_REQUEST, "libNVVM is unusable (%s); reinstall it", dlerror());
    if (nvvm.Version(&version[0], &version[1]) != 0 ||
        nvvm.IRVersion(&ir_version[0], &ir_version[1], &debug_version[0], &debug_version[1]) != 0 ||
        ir_version[0] != IR_VERSION_MAJOR)
        return error_set(error, STATUS_BAD_REQUEST,
                         "epilogues are NVVM IR %d, but this libNVVM reads version %d.%d; set "
                         "MATMULD_CUDA_HOME to the toolkit that matmuld was built with",
                         IR_VERSION_MAJOR, ir_version[0], ir_version[1]);
    if (!toolkit_read_libdevice(dlsym(library, "nvvmVersion"), &libdevice.data, &libdevice.bytes, error))
        return false;
    is_open = true;
    return true;
}

void nvvm_versions(struct epilogue_versions *versions) {
    if (!is_open)
        return;
    (void)snprintf(versions->nvvm, sizeof versions->nvvm, "%d.%d", version[0], version[1]);
    (void)snprintf(versions->nvvm_ir, sizeof versions->nvvm_ir, "%d.%d", ir_version[0], ir_version[1]);
}

void compiler_add_log(struct error *log, const char *lines) {
    size_t bytes = strlen(lines);
    while (bytes > 0 && strchr(" \t\r\n", lines[bytes - 1]))
        bytes--;
    size_t used = strlen(log->message);
    if (bytes > 0)
        (void)snprintf(log->message + used, sizeof log->message - used, "%s%.*s", used ? "\n" : "",
                       (int)bytes, lines);
}

static void add_program_log(void *program, struct error *log) {
    size_t bytes = 0;
    char *lines = nvvm.GetProgramLogSize(program, &bytes) == 0 ? calloc(bytes + 1, 1) : NULL;
    if (lines && nvvm.GetProgramLog(program, lines) == 0)
        compiler_add_log(log, lines);
    free(lines);
}

static int verify_and_compile(void *program, const char *ir, const char *target, enum nvvm_output output) {
    char architecture[48];
    (void)snprintf(architecture, sizeof architecture, "-arch=compute_%s", target + strlen("sm_"));
    const char *options[] = {architecture, COMPILER_EXACT_OPTIONS, "-gen-lto"};
    int count = (int)COUNT_OF(options) - (output != NVVM_LTO_IR);

    int result = nvvm.AddModuleToProgram(program, ir, strlen(ir), "epilogue");
    if (result == 0)
        result = nvvm.VerifyProgram(program, 1, options);
    if (result == 0)
        result = nvvm.LazyAddModuleToProgram(program, libdevice.data, libdevice.bytes, "libdevice");
    return result == 0 ? nvvm.CompileProgram(program, count, options) : result;
}

static bool take_result(void *program, struct binary *result, struct error *error) {
    if (nvvm.GetCompiledResultSize(program, &result->bytes) != 0)
        return error_set(error, STATUS_BAD_REQUEST, "libNVVM compiled the epilogue but gave no result");
    result->data = calloc(result->bytes + 1, 1);
    if (result->data && nvvm.GetCompiledResult(program, result->data) == 0)
        return true;
    free(result->data);
    result->data = NULL;
    return epilogue_out_of_memory(error);
}

bool nvvm_compile(const char *ir, const char *target, enum nvvm_output output, struct binary *result,
                  struct error *log) {
    void *program = NULL;
    if (!span_begins(span_of(target), "sm_"))
        return error_set(log, STATUS_BAD_REQUEST, "expected a target such as sm_90a, got \"%s\"", target);
    if (nvvm.CreateProgram(&program) != 0)
        return epilogue_out_of_memory(log);

    int failure = verify_and_compile(program, ir, target, output);
    if (failure == NVVM_ERROR_INVALID_OPTION)
        error_set(
            log, STATUS_BAD_REQUEST,
            "this libNVVM cannot compile for %s; set MATMULD_CUDA_HOME to a toolkit that knows the device",
            target);
    else if (failure != 0)
        error_set(log, STATUS_BAD_REQUEST,
                  "libNVVM refused the epilogue (%s):", nvvm.GetErrorString(failure));
    add_program_log(program, log);
    bool compiled = failure == 0 && take_result(program, result, log);
    nvvm.DestroyProgram(&program);
    return compiled;
}
