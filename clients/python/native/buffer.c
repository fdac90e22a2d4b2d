/* Shared memory that arrays are laid over. It is freed with the last of them, and may outlive its connection.
 */
#include "clients/python/native/native.h"

#include <structmember.h>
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
    LIST_ENTRY(buffer) link;
};

static LIST_HEAD(, buffer) live;
static size_t live_buffers, live_bytes;

PyObject *buffer_detach_results(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    for (struct buffer *self = LIST_FIRST(&live); self; self = LIST_NEXT(self, link)) {
        if (self->is_result && !heap_detach(self->memory))
            return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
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
    LIST_INSERT_HEAD(&live, self, link);
    return &self->base;
}

mmd_buffer *buffer_unwrap(PyObject *object) {
    return Py_TYPE(object) == buffer_type ? ((struct buffer *)object)->memory : NULL;
}

static void buffer_dealloc(struct buffer *self) {
    count(self, -1);
    LIST_REMOVE(self, link);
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
