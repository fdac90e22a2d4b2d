#include "daemon/epilogue/toolkit.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/epilogue/builder.h"

/* The toolkit that built the kernels. nvJitLink reads LTO-IR of its own major release only. */
#ifndef MATMULD_CUDA_ROOT
#define MATMULD_CUDA_ROOT ""
#endif
#ifndef MATMULD_CUDA_MAJOR
#define MATMULD_CUDA_MAJOR "13"
#endif

#define PIP_FOLDERS                                                                                          \
    "lib{,64}/python3*/{site,dist}-packages/nvidia/{cu" MATMULD_CUDA_MAJOR ",cuda_nvcc,nvjitlink}"

/* Below a root: NVIDIA's installer, conda, Debian and pip. */
#define ANY_LAYOUT "{.," PIP_FOLDERS "}/"
#define LIBRARY_FOLDERS ANY_LAYOUT "{nvvm/lib64,lib64,lib,targets/*/lib,lib/*-linux-gnu,.}"
#define LIBDEVICE_FOLDERS ANY_LAYOUT "{nvvm/libdevice,lib/nvidia-cuda-toolkit/libdevice,libdevice,.}"

struct search {
    const char *title, *file, *folders, *package;
    bool is_library;
    bool (*take)(struct search *, const char *path);
    void *found;
    size_t found_bytes;
    char searched[768];
    char refusal[512]; /* why a file that is there was of no use */
};

static bool take_library(struct search *search, const char *path) {
    search->found = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!search->found && strchr(path, '/'))
        (void)snprintf(search->refusal, sizeof search->refusal, " (%s)", dlerror());
    return search->found != NULL;
}

static bool take_contents(struct search *search, const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) {
        (void)snprintf(search->refusal, sizeof search->refusal, " (%.400s: %m)", path);
        return false;
    }
    struct builder contents = {0};
    char piece[1 << 14];
    for (size_t bytes = 0; (bytes = fread(piece, 1, sizeof piece, file)) > 0;)
        builder_append(&contents, (struct span){piece, bytes});
    bool whole = !ferror(file) && !contents.failed && contents.bytes > 0;
    (void)fclose(file);
    if (!whole) {
        free(contents.string);
        return false;
    }
    search->found = contents.string;
    search->found_bytes = contents.bytes;
    return true;
}

static void note_place(struct search *search, const char *place) {
    size_t used = strlen(search->searched);
    (void)snprintf(search->searched + used, sizeof search->searched - used, "%s%s", used ? ", " : "", place);
}

/* `root` is taken literally; `below` is a pattern. */
static bool search_below(struct search *search, const char *root, const char *below) {
    struct builder pattern = {0};
    for (const char *at = root; *at; at++)
        builder_print(&pattern, "%s%c", strchr("\\*?[]{},", *at) ? "\\" : "", *at);
    builder_print(&pattern, "%s/%s/%s", below, search->folders, search->file);

    glob_t matches = {0};
    bool found = false;
    if (!pattern.failed && glob(pattern.string, GLOB_BRACE, NULL, &matches) == 0) {
        for (size_t i = 0; i < matches.gl_pathc && !found; i++)
            found = search->take(search, matches.gl_pathv[i]);
    }
    globfree(&matches);
    free(pattern.string);
    return found;
}

static bool search_root(struct search *search, const char *root, const char *below) {
    if (!root || !*root)
        return false;
    note_place(search, root);
    return search_below(search, root, below);
}

static bool search_near(struct search *search, const void *neighbour) {
    Dl_info library;
    char folder[PATH_MAX];
    if (!neighbour || !dladdr(neighbour, &library) || !realpath(library.dli_fname, folder))
        return false;
    *strrchr(folder, '/') = '\0';
    return search_below(search, folder, "/{.,..,../..,../../..,../../cuda_nvcc}");
}

static bool search_loader_path(struct search *search) {
    if (!search->is_library)
        return false;
    note_place(search, "the loader's path");
    return search->take(search, search->file);
}

static bool search_everywhere(struct search *search, const void *neighbour) {
    const char *only = getenv("MATMULD_CUDA_HOME");
    if (only && *only)
        return search_root(search, only, "");
    return search_near(search, neighbour) || search_loader_path(search) ||
           search_root(search, getenv("CUDA_HOME"), "") || search_root(search, getenv("CUDA_PATH"), "") ||
           search_root(search, MATMULD_CUDA_ROOT, "") ||
           search_root(search, "/usr/local/cuda", "{,-" MATMULD_CUDA_MAJOR "*}") ||
           search_root(search, getenv("CONDA_PREFIX"), "") ||
           search_root(search, getenv("VIRTUAL_ENV"), "") || search_root(search, getenv("HOME"), "/.local") ||
           search_root(search, "/opt", "/{cuda,conda}") || search_root(search, "/usr", "{/local,}");
}

static bool find(struct search *search, const void *neighbour, struct error *error) {
    if (search_everywhere(search, neighbour))
        return true;
    return error_set(error, STATUS_BAD_REQUEST,
                     "an epilogue on the GPU needs %s, and there is no usable %s in %s%s; install the CUDA "
                     "toolkit or pip's %s, and set MATMULD_CUDA_HOME to its folder",
                     search->title, search->file, search->searched, search->refusal, search->package);
}

bool toolkit_open(enum toolkit_library library, const void *neighbour, void **handle, struct error *error) {
    struct search search = {"libNVVM",     "libnvvm.so.4", LIBRARY_FOLDERS,
                            "nvidia-nvvm", true,           .take = take_library};
    if (library == TOOLKIT_NVJITLINK) {
        search.title = "nvJitLink";
        search.file = "libnvJitLink.so." MATMULD_CUDA_MAJOR;
        search.package = "nvidia-nvjitlink";
    }
    bool found = find(&search, neighbour, error);
    *handle = search.found;
    return found;
}

bool toolkit_read_libdevice(const void *neighbour, char **bitcode, size_t *bytes, struct error *error) {
    struct search search = {"libdevice", "libdevice.10.bc",    LIBDEVICE_FOLDERS, "nvidia-nvvm",
                            false,       .take = take_contents};
    bool found = find(&search, neighbour, error);
    *bitcode = search.found;
    *bytes = search.found_bytes;
    return found;
}
