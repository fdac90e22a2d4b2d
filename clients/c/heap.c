#include "clients/c/heap.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "clients/c/process.h"

enum {
    UNIT_BYTES = 256,
    DEVICE_CLASS = 160, /* past the class of HEAP_BUFFER_BYTES_MAX */
    SLAB_BYTES_MIN = 256 << 10,
    SLAB_BYTES_MAX = 32 << 20, /* unless one buffer is bigger */
    IDLE_BYTES_MAX = 256 << 20,
};

struct heap {
    _Atomic(mmd_buffer *) returned; /* pushed by any thread; `&closed` once the client is gone */
    atomic_uint references;         /* the client's, and one for each slab */
    struct channel *channel;
    struct slab **slabs; /* by address */
    size_t slab_count, bytes;
    uint64_t recycled; /* a clock for the slabs' `last_use` */
    bool allows_detach;
    mmd_buffer *free[DEVICE_CLASS + 1];
};

static mmd_buffer closed;

/* Sizes rise in four steps to a doubling, so at most a fifth of a big buffer is waste. */
static size_t last_unit(size_t bytes, unsigned *shift) {
    size_t last = bytes == 0 ? 0 : (bytes - 1) / UNIT_BYTES;
    *shift = last < 4 ? 0 : 61U - (unsigned)__builtin_clzll(last);
    return last >> *shift;
}

static size_t class_of(size_t bytes) {
    unsigned shift;
    size_t step = last_unit(bytes, &shift);
    return 4 * shift + step;
}

size_t heap_buffer_bytes(size_t bytes) {
    unsigned shift;
    size_t step = last_unit(bytes, &shift);
    return ((step + 1) << shift) * UNIT_BYTES;
}

static mmd_buffer **free_list_of(const struct slab *slab) {
    return &slab->heap->free[slab->memory != NULL ? class_of(slab->buffer_bytes) : DEVICE_CLASS];
}

struct heap *heap_create(struct channel *channel) {
    struct heap *heap = calloc(1, sizeof *heap);
    if (heap != NULL) {
        heap->channel = channel;
        heap->references = 1;
    }
    return heap;
}

static void release_heap(struct heap *heap) {
    if (atomic_fetch_sub(&heap->references, 1) == 1)
        free(heap);
}

/* A detached buffer has left a hole in the private view, where something else may be by now. */
static void unmap_private_view(const struct slab *slab) {
    size_t start = 0;
    for (size_t end = 0; end <= slab->bytes; end += slab->buffer_bytes) {
        if (end < slab->bytes && !slab->buffers[end / slab->buffer_bytes].detached)
            continue;
        if (end > start)
            munmap(slab->private_view + start, end - start);
        start = end + slab->buffer_bytes;
    }
}

static void release_slab(struct slab *slab) {
    if (atomic_fetch_sub(&slab->references, 1) != 1)
        return;
    if (slab->private_view != NULL)
        unmap_private_view(slab);
    if (slab->memory != NULL)
        munmap(slab->memory, slab->bytes);
    else
        close(slab->device_fd);
    release_heap(slab->heap);
    free(slab);
}

void heap_close(struct heap *heap) {
    for (mmd_buffer *buffer = atomic_exchange(&heap->returned, &closed); buffer; buffer = buffer->next)
        atomic_fetch_sub(&buffer->slab->references, 1);
    for (size_t i = 0; i < heap->slab_count; i++)
        release_slab(heap->slabs[i]);
    free(heap->slabs);
    release_heap(heap);
}

/* Without memory for the request, the region lasts until the connection ends. */
static void send_free(struct heap *heap, uint64_t region) {
    struct exchange *exchange = calloc(1, sizeof *exchange);
    if (exchange == NULL)
        return;
    exchange->detached = true;
    message_begin(&exchange->request, "free");
    message_add_count(&exchange->request, "region", region);
    message_end(&exchange->request);
    channel_send(heap->channel, exchange);
}

static void remove_slab(struct heap *heap, size_t index) {
    struct slab *slab = heap->slabs[index];
    memmove(heap->slabs + index, heap->slabs + index + 1, (--heap->slab_count - index) * sizeof(void *));
    for (mmd_buffer **link = free_list_of(slab); *link != NULL;) {
        if ((*link)->slab == slab)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
    heap->bytes -= slab->bytes;
    send_free(heap, slab->region);
    release_slab(slab);
}

static bool is_worth_keeping(const struct slab *slab, size_t keep_bytes) {
    return slab->memory != NULL && !slab->retired && slab->bytes <= keep_bytes;
}

/* The slab to free next: one not worth keeping, else the longest idle if the idle ones are too much. */
static size_t next_to_trim(const struct heap *heap, size_t keep_bytes) {
    size_t idle_bytes = 0, oldest = SIZE_MAX;
    for (size_t i = 0; i < heap->slab_count; i++) {
        const struct slab *slab = heap->slabs[i];
        if (slab->taken != 0)
            continue;
        if (!is_worth_keeping(slab, keep_bytes))
            return i;
        idle_bytes += slab->bytes;
        if (oldest == SIZE_MAX || slab->last_use < heap->slabs[oldest]->last_use)
            oldest = i;
    }
    return idle_bytes > keep_bytes ? oldest : SIZE_MAX;
}

void heap_trim(struct heap *heap, size_t keep_bytes) {
    for (size_t index; (index = next_to_trim(heap, keep_bytes)) != SIZE_MAX;)
        remove_slab(heap, index);
}

static void push_free(mmd_buffer *buffer) {
    mmd_buffer **list = free_list_of(buffer->slab);
    buffer->next = *list;
    *list = buffer;
}

/* A child may still be reading a buffer that the caller held at the fork, and device memory is promised
 * zeroed, so neither is used again. A staging buffer is kept whatever its size: the next request wants the
 * same. */
static void recycle(mmd_buffer *buffer) {
    struct slab *slab = buffer->slab;
    if (slab->memory == NULL || buffer->detached || (!buffer->staging && buffer->forks != process_forks()))
        slab->retired = true;
    else
        push_free(buffer);
    slab->last_use = ++slab->heap->recycled;
    if (--slab->taken == 0 && (slab->retired || !buffer->staging))
        heap_trim(slab->heap, IDLE_BYTES_MAX);
}

void heap_end_use(mmd_buffer *buffer) {
    unsigned uses = atomic_load_explicit(&buffer->uses, memory_order_relaxed) - 1;
    atomic_store_explicit(&buffer->uses, uses, memory_order_relaxed);
    if (uses == 0 && !buffer->with_caller)
        recycle(buffer);
}

size_t heap_bytes(const struct heap *heap) {
    return heap->bytes;
}

void heap_collect(struct heap *heap) {
    if (atomic_load_explicit(&heap->returned, memory_order_relaxed) == NULL)
        return;
    for (mmd_buffer *buffer = atomic_exchange(&heap->returned, NULL), *next; buffer; buffer = next) {
        next = buffer->next;
        buffer->with_caller = false;
        atomic_fetch_sub(&buffer->slab->references, 1);
        if (!mmd_buffer_busy(buffer))
            recycle(buffer);
    }
}

static mmd_buffer *pop_free(mmd_buffer **list) {
    mmd_buffer *buffer = *list;
    if (buffer != NULL) {
        *list = buffer->next;
        buffer->slab->taken++;
        buffer->staging = true;
    }
    return buffer;
}

mmd_buffer *heap_take(struct heap *heap, size_t bytes) {
    return pop_free(&heap->free[class_of(bytes)]);
}

mmd_buffer *heap_take_device(struct heap *heap, size_t bytes) {
    mmd_buffer **list = &heap->free[DEVICE_CLASS];
    return *list != NULL && (*list)->slab->bytes >= bytes ? pop_free(list) : NULL;
}

void heap_give_to_caller(mmd_buffer *buffer) {
    buffer->with_caller = true;
    buffer->staging = false;
    buffer->forks = process_forks();
    atomic_fetch_add(&buffer->slab->references, 1);
}

/* How many slabs start at or below `pointer`. */
static size_t slabs_up_to(const struct heap *heap, const void *pointer) {
    size_t low = 0, high = heap->slab_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)heap->slabs[middle]->memory <= (uintptr_t)pointer)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

mmd_buffer *heap_find(const struct heap *heap, const void *pointer) {
    size_t count = slabs_up_to(heap, pointer);
    if (count == 0)
        return NULL;
    struct slab *slab = heap->slabs[count - 1];
    size_t offset = (uintptr_t)pointer - (uintptr_t)slab->memory;
    if (slab->memory == NULL || offset >= slab->bytes)
        return NULL;
    mmd_buffer *buffer = &slab->buffers[offset / slab->buffer_bytes];
    return buffer->detached ? NULL : buffer;
}

void heap_allow_detach(struct heap *heap) {
    heap->allows_detach = true;
}

bool heap_detach(mmd_buffer *buffer) {
    const struct slab *slab = buffer->slab;
    if (buffer->detached)
        return true;
    errno = EINVAL;
    if (slab->private_view == NULL)
        return false;
    char *private_view = slab->private_view + buffer->offset;
    size_t bytes = slab->buffer_bytes;
    buffer->detached = mprotect(private_view, bytes, PROT_READ | PROT_WRITE) == 0 &&
                       mremap(private_view, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
                              mmd_buffer_data(buffer)) != MAP_FAILED;
    return buffer->detached;
}

/* Each slab doubles its class, so that few regions serve many buffers. */
size_t heap_slab_bytes(struct heap *heap, size_t bytes) {
    heap_trim(heap, IDLE_BYTES_MAX);
    size_t buffer_bytes = heap_buffer_bytes(bytes), wanted = 0;
    for (size_t i = 0; i < heap->slab_count; i++)
        wanted += heap->slabs[i]->buffer_bytes == buffer_bytes ? heap->slabs[i]->bytes : 0;
    wanted = wanted < SLAB_BYTES_MIN ? SLAB_BYTES_MIN : wanted;
    wanted = wanted > SLAB_BYTES_MAX ? SLAB_BYTES_MAX : wanted;
    return wanted < buffer_bytes ? buffer_bytes : wanted - wanted % buffer_bytes;
}

static struct slab *make_slab(const struct heap *heap, int fd, size_t bytes, size_t buffer_bytes) {
    bool device = buffer_bytes == 0;
    struct slab *slab = calloc(1, sizeof *slab + (device ? 1 : bytes / buffer_bytes) * sizeof(mmd_buffer));
    if (slab == NULL)
        return NULL;
    slab->references = 1;
    slab->device_fd = device ? fd : -1;
    slab->buffer_bytes = device ? bytes : buffer_bytes;
    slab->bytes = bytes;
    if (device)
        return slab;
    slab->memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (slab->memory == MAP_FAILED) {
        free(slab);
        return NULL;
    }
    if (heap->allows_detach && buffer_bytes % (size_t)getpagesize() == 0) {
        char *private_view = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
        slab->private_view = private_view != MAP_FAILED ? private_view : NULL;
    }
    close(fd);
    return slab;
}

mmd_status heap_add(struct heap *heap, uint64_t region, int fd, size_t bytes, size_t buffer_bytes) {
    struct slab **slabs = realloc(heap->slabs, (heap->slab_count + 1) * sizeof(void *));
    if (slabs != NULL)
        heap->slabs = slabs;
    struct slab *slab = slabs != NULL && fd >= 0 ? make_slab(heap, fd, bytes, buffer_bytes) : NULL;
    if (slab == NULL) {
        failure_describe("cannot map %zu bytes of shared memory: %s", bytes,
                         strerror(fd < 0 ? EMFILE : errno));
        if (fd >= 0)
            close(fd);
        send_free(heap, region);
        return MMD_NO_RESOURCES;
    }
    heap->bytes += bytes;
    slab->region = region;
    slab->last_use = heap->recycled;
    slab->heap = heap;
    atomic_fetch_add(&heap->references, 1);

    size_t index = slabs_up_to(heap, slab->memory);
    memmove(slabs + index + 1, slabs + index, (heap->slab_count++ - index) * sizeof(void *));
    slabs[index] = slab;
    for (size_t i = bytes / slab->buffer_bytes; i-- > 0;) {
        slab->buffers[i].slab = slab;
        slab->buffers[i].offset = i * slab->buffer_bytes;
        push_free(&slab->buffers[i]);
    }
    return MMD_OK;
}

void mmd_buffer_free(mmd_buffer *buffer) {
    if (buffer == NULL)
        return;
    struct heap *heap = buffer->slab->heap;
    mmd_buffer *first = atomic_load(&heap->returned);
    while (first != &closed) {
        buffer->next = first;
        if (atomic_compare_exchange_weak(&heap->returned, &first, buffer))
            return;
    }
    release_slab(buffer->slab);
}

void *mmd_buffer_data(const mmd_buffer *buffer) {
    return buffer->slab->memory != NULL ? buffer->slab->memory + buffer->offset : NULL;
}

size_t mmd_buffer_bytes(const mmd_buffer *buffer) {
    return buffer->slab->buffer_bytes;
}

int mmd_buffer_fd(const mmd_buffer *buffer) {
    return buffer->slab->device_fd;
}

int mmd_buffer_busy(const mmd_buffer *buffer) {
    return atomic_load_explicit(&buffer->uses, memory_order_relaxed) != 0;
}
