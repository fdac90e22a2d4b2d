/* Preloaded into the daemon. While the file $FAILING_ALLOCATIONS exists, one in so many of the loop thread's
 * mallocs and callocs fails, by a seeded sequence. realloc is spared, since libuv aborts when that fails. */
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

enum { MALLOCS_PER_FAILURE = 100, CALLOCS_PER_FAILURE = 6 };

/* glibc's own, under names that need no dlsym, which allocates. */
void *real_malloc(size_t bytes) __asm__("__libc_malloc");
void *real_calloc(size_t count, size_t bytes) __asm__("__libc_calloc");

static bool fails(uint64_t one_in) {
    static uint64_t state = 1;
    if (gettid() != getpid())
        return false;
    state = state * 6364136223846793005U + 1442695040888963407U;
    const char *path = getenv("FAILING_ALLOCATIONS");
    int before = errno;
    bool failing = (state >> 33) % one_in == 0 && path != NULL && access(path, F_OK) == 0;
    errno = failing ? ENOMEM : before;
    return failing;
}

__attribute__((visibility("default"))) void *malloc(size_t size) {
    return fails(MALLOCS_PER_FAILURE) ? NULL : real_malloc(size);
}

__attribute__((visibility("default"))) void *calloc(size_t nmemb, size_t size) {
    return fails(CALLOCS_PER_FAILURE) ? NULL : real_calloc(nmemb, size);
}
