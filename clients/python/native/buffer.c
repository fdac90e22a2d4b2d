/* Shared memory that arrays are laid over. It is freed with the last of them, and may outlive its connection.
 */
#include "clients/python/native/native.h"

#include <errno.h>
#include <pthread.h>
#include <structmember.h>
#include <sys/mman.h>
#include <sys/queue.h>

#include "clients/c/heap.h"

/* A program that keeps its results must not use up the daemon's pinned memory. */
enum { ROOM_BUFFERS = 64, ROOM_BYTES = 512 << 20 };
/* The library would not keep a larger one for the next call, and pinning it anew costs more than a copy. */
enum { RESULT_BYTES_MAX = 192 << 20 };

struct buffer {
    PyObject base;
    mmd_buffer *memory;
    Py_ssize_t bytes;
    unsigned long owner;
    int fd;
    bool is_result;
    void *childs_copy; /* during a fork; else NULL */
    bool is_inherited;
    LIST_ENTRY(buffer) link;
};

/* For free-threaded Python. No holder runs Python code, and so none is stopped for a fork. */
static pthread_mutex_t live_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, buffer) live;
static atomic_size_t live_buffers, live_bytes;

static PyObject *for_each_shared(bool (*step)(struct buffer *)) {
    int problem = 0;
    pthread_mutex_lock(&live_lock);
    for (struct buffer *self = LIST_FIRST(&live); self; self = LIST_NEXT(self, link)) {
        if (self->fd < 0 && !self->is_inherited && !step(self))
            problem = errno;
    }
    pthread_mutex_unlock(&live_lock);
    errno = problem;
    return problem ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

/* A result is done with the daemon, and becomes ordinary memory at no cost. The program's own array stays
 * shared with the daemon, so the child needs a copy, made before the parent can write again. */
static bool prepare_for_fork(struct buffer *self) {
    if (self->is_result)
        return heap_detach(self->memory);
    if (self->childs_copy)
        return true;
    void *copy = mmap(NULL, (size_t)self->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy != MAP_FAILED)
        self->childs_copy = memcpy(copy, mmd_buffer_data(self->memory), (size_t)self->bytes);
    return copy != MAP_FAILED;
}

static bool drop_childs_copy(struct buffer *self) {
    if (self->childs_copy)
        munmap(self->childs_copy, (size_t)self->bytes);
    self->childs_copy = NULL;
    return true;
}

/* Another thread may have made this buffer, or ended its own fork, since this fork was prepared. */
static bool adopt_childs_copy(struct buffer *self) {
    size_t bytes = (size_t)self->bytes;
    if (!prepare_for_fork(self) ||
        (self->childs_copy && mremap(self->childs_copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
                                     mmd_buffer_data(self->memory)) == MAP_FAILED))
        return false;
    self->childs_copy = NULL;
    self->is_inherited = true;
    return true;
}

PyObject *buffer_before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return for_each_shared(prepare_for_fork);
}

PyObject *buffer_after_fork_in_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return for_each_shared(drop_childs_copy);
}

PyObject *buffer_after_fork_in_child(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return for_each_shared(adopt_childs_copy);
}

bool buffer_has_room(size_t bytes) {
    return live_buffers < ROOM_BUFFERS && bytes <= RESULT_BYTES_MAX && live_bytes <= ROOM_BYTES - bytes;
}

static void count(const struct buffer *self, int change) {
    if (self->fd < 0) {
        live_buffers += (size_t)change;
        live_bytes += (size_t)(change * self->bytes);
    }
}

PyObject *buffer_wrap(mmd_buffer *buffer, unsigned long owner, bool is_result) {
    struct buffer *self = (struct buffer *)PyType_GenericAlloc(buffer_type, 0);
    if (!self) {
        mmd_buffer_free(buffer);
        return NULL;
    }
    self->memory = buffer;
    self->bytes = (Py_ssize_t)mmd_buffer_bytes(buffer);
    self->owner = owner;
    self->is_result = is_result;
    self->fd = mmd_buffer_fd(buffer);
    count(self, 1);
    pthread_mutex_lock(&live_lock);
    LIST_INSERT_HEAD(&live, self, link);
    pthread_mutex_unlock(&live_lock);
    return &self->base;
}

mmd_buffer *buffer_unwrap(PyObject *object) {
    return Py_TYPE(object) == buffer_type ? ((struct buffer *)object)->memory : NULL;
}

static void buffer_dealloc(struct buffer *self) {
    count(self, -1);
    pthread_mutex_lock(&live_lock);
    LIST_REMOVE(self, link);
    pthread_mutex_unlock(&live_lock);
    drop_childs_copy(self);
    mmd_buffer_free(self->memory);
    PyObject_Free(self);
    Py_DECREF((PyObject *)buffer_type);
}

static int buffer_export(struct buffer *self, Py_buffer *view, int flags) {
    if (self->fd >= 0) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "this buffer is on the GPU");
        return -1;
    }
    return PyBuffer_FillInfo(view, &self->base, mmd_buffer_data(self->memory), self->bytes, 0, flags);
}

static PyMemberDef members[] = {
    {"nbytes", T_PYSSIZET, offsetof(struct buffer, bytes), READONLY, NULL},
    {"owner", T_ULONG, offsetof(struct buffer, owner), READONLY, NULL},
    {"fd", T_INT, offsetof(struct buffer, fd), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)buffer_dealloc},
    {Py_bf_getbuffer, (void *)buffer_export},
    {Py_tp_members, members},
    {0},
};

PyType_Spec buffer_spec = {"matmuld._native.Buffer", sizeof(struct buffer), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
