#include "daemon/backend/backend.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/backend/cpu/cpu.h"
#include "daemon/backend/targets.h"

/* The module lies at a fixed place relative to the program, in a build tree, a bundle and any prefix alike.
 */
static bool find_module(char *path, size_t path_bytes, struct error *error) {
    char program[PATH_MAX] = "";
    char *slash = readlink("/proc/self/exe", program, sizeof program - 1) > 0 ? strrchr(program, '/') : NULL;
    if (slash == NULL)
        return error_set(error, STATUS_BAD_REQUEST, "cannot find the CUDA module: /proc is not mounted");
    *slash = '\0';
    (void)snprintf(path, path_bytes, "%s/../lib/matmuld/cuda.so", program);
    if (access(path, F_OK) == 0)
        return true;
    if (targets_built()[0] != '\0')
        return error_set(error, STATUS_BAD_REQUEST,
                         "the CUDA module %s is missing; install it, or pass --backend cpu", path);
    return error_set(error, STATUS_BAD_REQUEST,
                     "this build has no CUDA module; install the CUDA 13 toolkit and build again, "
                     "or pass --backend cpu");
}

static bool open_cuda(const struct backend_config *config, struct backend **backend, struct error *error) {
    char path[PATH_MAX + 32];
    if (!find_module(path, sizeof path, error))
        return false;
    /* The module is never closed: the CUDA runtime's threads and exit handlers outlive the backend. */
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    backend_open_fn *open_module = NULL;
    if (module != NULL)
        *(void **)&open_module = dlsym(module, BACKEND_MODULE_SYMBOL);
    if (open_module != NULL)
        return open_module(config, backend, error);

    error_set(error, STATUS_BAD_REQUEST,
              "cannot load the CUDA module: %s; install CUDA 13's cuBLAS, or pass --backend cpu", dlerror());
    if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) == NULL)
        error_set(error, STATUS_UNAVAILABLE,
                  "no NVIDIA driver is installed; install one, or pass --backend cpu");
    return false;
}

bool backend_open(const struct backend_config *config, struct backend **backend, struct error *error) {
    if (strcmp(config->name, "cpu") == 0)
        return cpu_backend_open(config, backend, error);
    return open_cuda(config, backend, error);
}
