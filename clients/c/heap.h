/* A client's buffers. Each slab is one of the daemon's regions, cut into buffers of one size class.
 * The client's thread only, except for the public mmd_buffer functions. The heap and its slabs are counted,
 * and outlive the client for as long as the caller holds a buffer. */
#ifndef CLIENTS_C_HEAP_H
#define CLIENTS_C_HEAP_H

#include <stdatomic.h>

#include "clients/c/channel.h"

#define HEAP_BUFFER_BYTES_MAX TENSOR_BYTES_MAX

struct heap;

struct mmd_buffer {
    struct slab *slab;
    size_t offset;           /* in the slab */
    struct mmd_buffer *next; /* among the free, or the returned */
    atomic_uint uses;        /* requests not yet collected; only the client's thread writes it */
    unsigned forks;          /* process_forks() when the caller got it */
    bool with_caller;        /* the caller holds it, or has freed it and the heap has yet to hear */
    atomic_bool detached;    /* by heap_detach */
    bool staging;            /* the library's own, for one request */
};

struct slab {
    uint64_t region;
    char *memory;       /* NULL for device memory */
    char *private_view; /* the same memory mapped privately, and out of reach until heap_detach; or NULL */
    size_t bytes, buffer_bytes;
    int device_fd;
    struct heap *heap;

    atomic_uint references; /* the heap's, and one for each buffer with the caller */
    size_t taken;           /* buffers with the caller or in use */
    uint64_t last_use;      /* greater for a slab that had a buffer back more recently */
    bool retired;           /* a buffer of it is never to be reused, so it goes once all are back */
    struct mmd_buffer buffers[];
};

/* It sends `free` on the channel. NULL if memory ran out. */
struct heap *heap_create(struct channel *channel);
/* Sends nothing. */
void heap_close(struct heap *heap);

/* A free buffer of host memory, or NULL if the heap must grow. Then either give it to the caller or use it.
 */
mmd_buffer *heap_take(struct heap *heap, size_t bytes);
void heap_give_to_caller(mmd_buffer *buffer);

/* A request begins or ends on the buffer. */
static inline void heap_use(mmd_buffer *buffer) {
    atomic_store_explicit(&buffer->uses, atomic_load_explicit(&buffer->uses, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}
void heap_end_use(mmd_buffer *buffer);

/* Lets heap_detach work on the buffers of whole pages in slabs added from now on. */
void heap_allow_detach(struct heap *heap);
/* Makes a caller's buffer ordinary memory with the same address and content, copying nothing: what this
 * process or a child writes to it from now on is its own. From any thread, one at a time. False with errno
 * set. */
bool heap_detach(mmd_buffer *buffer);

/* The host buffer that `pointer` lies in; NULL for none, or a detached one. */
mmd_buffer *heap_find(const struct heap *heap, const void *pointer);

/* Of all slabs, in use or not. */
size_t heap_bytes(const struct heap *heap);

/* Takes back what mmd_buffer_free has returned. */
void heap_collect(struct heap *heap);
/* Frees wholly unused slabs, the longest unused first, down to `keep_bytes` of them. */
void heap_trim(struct heap *heap, size_t keep_bytes);

/* The size of the buffer that serves `bytes`, and of the next slab for such buffers. */
size_t heap_buffer_bytes(size_t bytes);
size_t heap_slab_bytes(struct heap *heap, size_t bytes);

/* Adds a region, whose descriptor it takes over. With a `buffer_bytes` of 0 it is device memory, which is one
 * buffer, found by heap_take_device. On failure the region is freed. */
MUST_CHECK mmd_status heap_add(struct heap *heap, uint64_t region, int fd, size_t bytes, size_t buffer_bytes);
mmd_buffer *heap_take_device(struct heap *heap, size_t bytes);

#endif
