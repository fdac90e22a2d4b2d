#include "clients/python/native/native.h"

#include <signal.h>
#include <structmember.h>

#include "clients/c/table_call.h"
#include "clients/python/native/gemm_call.h"
#include "proto/clock.h"

/* A signal that comes while the library spins, or to another thread, is noticed this much later at most. */
enum { WAIT_SLICE_US = 50000 };

struct connection {
    PyObject base;
    mmd_client *client; /* NULL once closed */
    unsigned long serial;
};

#define WITHOUT_GIL(status, call)                                                                            \
    do {                                                                                                     \
        PyThreadState *thread = PyEval_SaveThread();                                                         \
        (status) = (call);                                                                                   \
        PyEval_RestoreThread(thread);                                                                        \
    } while (0)

/* For calls that may be repeated: a signal whose handler raises nothing does not end them. The repeat hears
 * only the signals that ask a program to stop, or a timer could keep a long call from ever finishing. */
#define UNTIL_UNINTERRUPTED(status, call)                                                                    \
    do {                                                                                                     \
        WITHOUT_GIL(status, call);                                                                           \
        while ((status) == MMD_INTERRUPTED && PyErr_CheckSignals() == 0) {                                   \
            sigset_t before = hold_routine_signals();                                                        \
            WITHOUT_GIL(status, call);                                                                       \
            pthread_sigmask(SIG_SETMASK, &before, NULL);                                                     \
        }                                                                                                    \
    } while (0)

static sigset_t hold_routine_signals(void) {
    sigset_t held;
    sigset_t before;
    sigfillset(&held);
    sigdelset(&held, SIGINT);
    sigdelset(&held, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &held, &before);
    return before;
}

static PyObject *fail(mmd_status status) {
    return native_raise(status, mmd_last_error());
}

static PyObject *connection_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static atomic_ulong serial;
    (void)keywords;
    mmd_options options = {.size = sizeof options, .flags = MMD_INTERRUPTIBLE | MMD_EARLY_REFUSALS};
    long long spin_us = 0;
    long long timeout_us = 0;
    if (!PyArg_ParseTuple(arguments, "yILL", &options.socket, &options.transport, &spin_us, &timeout_us))
        return NULL;
    options.socket = *options.socket ? options.socket : NULL;
    options.spin_us = spin_us;
    options.timeout_us = timeout_us;

    mmd_client *client = NULL;
    mmd_status status = MMD_OK;
    UNTIL_UNINTERRUPTED(status, mmd_connect(&options, &client));
    if (status != MMD_OK)
        return fail(status);
    struct connection *self = (struct connection *)PyType_GenericAlloc(type, 0);
    if (!self) {
        mmd_close(client);
        return NULL;
    }
    self->client = client;
    self->serial = ++serial;
    heap_allow_detach(client->heap);
    return &self->base;
}

static PyObject *connection_close(struct connection *self, PyObject *unused) {
    (void)unused;
    mmd_close(self->client);
    self->client = NULL;
    Py_RETURN_NONE;
}

static PyObject *connection_set_timeout(struct connection *self, PyObject *microseconds) {
    long long timeout_us = PyLong_AsLongLong(microseconds);
    if (PyErr_Occurred())
        return NULL;
    mmd_set_timeout(self->client, timeout_us);
    Py_RETURN_NONE;
}

static void connection_dealloc(struct connection *self) {
    PyObject *type = (PyObject *)Py_TYPE(&self->base);
    mmd_close(self->client);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *run(struct gemm_call *call) {
    const uint64_t timeout_us = call->request->timeout_us;
    const uint64_t start_ns = timeout_us ? clock_now_ns() : 0;
    for (uint64_t waited_us = 0; !timeout_us || waited_us < timeout_us;) {
        bool last = timeout_us && timeout_us - waited_us < WAIT_SLICE_US;
        int64_t wait_us = last ? (int64_t)(timeout_us - waited_us) : WAIT_SLICE_US;
        mmd_status status = MMD_OK;
        WITHOUT_GIL(status, gemm_call_step(call, wait_us));
        if (status == MMD_OK)
            return request_result(&call->result);
        if (status != MMD_PENDING && status != MMD_INTERRUPTED)
            return fail(status);
        if (PyErr_CheckSignals() < 0)
            return NULL;
        waited_us = (clock_now_ns() - start_ns) / 1000;
    }
    return native_raise(MMD_TIMEOUT, "the daemon did not answer within the timeout");
}

static PyObject *connection_gemm(struct connection *self, PyObject *const *arguments, Py_ssize_t count) {
    struct request request;
    if (!request_read(arguments, count, &request))
        return NULL;
    struct gemm_call call;
    gemm_call_begin(&call, self->client, &request.product);
    call.search = request.search;
    PyObject *result = run(&call);
    gemm_call_end(&call);
    request_release(&request);
    return result;
}

static PyObject *connection_submit(struct connection *self, PyObject *const *arguments, Py_ssize_t count) {
    struct request request;
    mmd_status status = MMD_OK;
    if (!request_read(arguments, count, &request))
        return NULL;
    UNTIL_UNINTERRUPTED(status, gemm_submit(self->client, &request.product, request.search));
    PyObject *result = status == MMD_OK ? Py_NewRef(Py_None) : fail(status);
    request_release(&request);
    return result;
}

static PyObject *connection_collect(struct connection *self, PyObject *unused) {
    (void)unused;
    mmd_result result = {.size = sizeof result};
    mmd_status status = mmd_wait(self->client, &result, 0);
    if (status == MMD_PENDING || status == MMD_INTERRUPTED)
        Py_RETURN_NONE;
    return status == MMD_OK ? request_result(&result) : fail(status);
}

static PyObject *connection_poll_fd(struct connection *self, PyObject *unused) {
    (void)unused;
    int fd = -1;
    mmd_status status = mmd_poll_fd(self->client, &fd);
    return status == MMD_OK ? PyLong_FromLong(fd) : fail(status);
}

static mmd_status ask(mmd_client *client, const char *op, const char **json) {
    int ready = 0;
    if (strcmp(op, "info") == 0)
        return mmd_info(client, json);
    if (strcmp(op, "stats") == 0)
        return mmd_stats(client, json);
    return strcmp(op, "reload") == 0 ? mmd_reload(client, json) : mmd_health(client, &ready, json);
}

static PyObject *connection_ask(struct connection *self, PyObject *arguments) {
    const char *op = NULL;
    const char *json = NULL;
    mmd_status status = MMD_OK;
    if (!PyArg_ParseTuple(arguments, "s", &op))
        return NULL;
    UNTIL_UNINTERRUPTED(status, ask(self->client, op, &json));
    return status == MMD_OK ? PyBytes_FromString(json) : fail(status);
}

static PyObject *connection_describe(struct connection *self, PyObject *arguments) {
    const char *name = NULL;
    mmd_matrix matrix = {.size = sizeof matrix};
    mmd_status status = MMD_OK;
    if (!PyArg_ParseTuple(arguments, "z", &name))
        return NULL;
    UNTIL_UNINTERRUPTED(status, mmd_describe(self->client, name, &matrix));
    if (status != MMD_OK)
        return fail(status);
    return Py_BuildValue("sKKIKs", matrix.name, (unsigned long long)matrix.n, (unsigned long long)matrix.k,
                         matrix.dtype, (unsigned long long)matrix.version, matrix.label);
}

/* `pairs` is a tuple of (name, bytes of floats), which keeps the vectors' memory in place. */
static bool read_vectors(PyObject *pairs, mmd_vector vectors[MATRIX_VECTORS_MAX], size_t *count) {
    *count = (size_t)PyTuple_Size(pairs);
    for (size_t i = 0; i < *count && i < MATRIX_VECTORS_MAX; i++) { /* mmd_put refuses more */
        PyObject *values = NULL;
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, (Py_ssize_t)i), "sS", &vectors[i].name, &values))
            return false;
        vectors[i].values = (const void *)PyBytes_AsString(values);
    }
    return true;
}

static PyObject *connection_put(struct connection *self, PyObject *arguments) {
    mmd_vector vectors[MATRIX_VECTORS_MAX];
    mmd_weights weights = {.size = sizeof weights, .vectors = vectors};
    Py_buffer b;
    unsigned long long n = 0;
    unsigned long long k = 0;
    PyObject *pairs = NULL;
    int durable = 0;
    if (!PyArg_ParseTuple(arguments, "sy*KKIzIO!p", &weights.matrix, &b, &n, &k, &weights.dtype,
                          &weights.label, &weights.layout, &PyTuple_Type, &pairs, &durable))
        return NULL;
    weights.n = n;
    weights.k = k;
    weights.b = b.buf;
    weights.flags = durable ? 0 : MMD_NOT_DURABLE;
    uint64_t version = 0;
    mmd_status status = MMD_INVALID;
    if (read_vectors(pairs, vectors, &weights.vector_count))
        UNTIL_UNINTERRUPTED(status, mmd_put(self->client, &weights, &version));
    PyObject *result = status == MMD_OK ? PyLong_FromUnsignedLongLong(version) : fail(status);
    PyBuffer_Release(&b);
    return result;
}

static PyObject *connection_revert(struct connection *self, PyObject *arguments) {
    const char *name = NULL;
    uint64_t version = 0;
    mmd_status status = MMD_OK;
    if (!PyArg_ParseTuple(arguments, "s", &name))
        return NULL;
    UNTIL_UNINTERRUPTED(status, mmd_revert(self->client, name, &version));
    return status == MMD_OK ? PyLong_FromUnsignedLongLong(version) : fail(status);
}

static PyObject *connection_shared_bytes(struct connection *self, PyObject *Py_UNUSED(arguments)) {
    return PyLong_FromSize_t(self->client ? heap_bytes(self->client->heap) : 0);
}

static PyObject *connection_trim(struct connection *self, PyObject *size) {
    size_t keep_bytes = PyLong_AsSize_t(size);
    if (PyErr_Occurred())
        return NULL;
    if (client_enter(self->client) == MMD_OK)
        heap_trim(self->client->heap, keep_bytes);
    Py_RETURN_NONE;
}

/* A signal resumes the wait, since sending the request again could change its outcome. */
static mmd_status call_table(mmd_client *client, const struct table_request *request) {
    uint64_t deadline_ns = client ? wait_deadline(client->timeout_us) : 0;
    mmd_status status = MMD_OK;
    UNTIL_UNINTERRUPTED(status, table_call_send(client, request, deadline_ns));
    if (status != MMD_OK)
        return status;
    UNTIL_UNINTERRUPTED(status, table_call_wait(client, deadline_ns));
    return table_call_end(client, request, status);
}

static PyObject *connection_table_call(struct connection *self, PyObject *arguments) {
    struct table_request request = {0};
    PyObject *payload = NULL;
    Py_buffer view = {0};
    if (!PyArg_ParseTuple(arguments, "szyO", &request.op, &request.table, &request.fields, &payload) ||
        (payload != Py_None && PyObject_GetBuffer(payload, &view, PyBUF_SIMPLE) < 0))
        return NULL;
    request.payload = payload == Py_None ? NULL : view.len > 0 ? view.buf : "";
    request.payload_bytes = (size_t)view.len;
    mmd_status status = call_table(self->client, &request);
    PyBuffer_Release(&view);
    if (status != MMD_OK)
        return fail(status);
    const struct control *control = &self->client->control;
    return Py_BuildValue(
        "yN", control->reply,
        PyBytes_FromStringAndSize(control->table.payload, (Py_ssize_t)control->table.payload_bytes));
}

static PyObject *allocate(struct connection *self, PyObject *size,
                          mmd_status (*alloc)(mmd_client *, size_t, mmd_buffer **), bool is_result) {
    size_t bytes = PyLong_AsSize_t(size);
    mmd_buffer *buffer = NULL;
    mmd_status status = MMD_OK;
    if (PyErr_Occurred())
        return NULL;
    UNTIL_UNINTERRUPTED(status, alloc(self->client, bytes, &buffer));
    return status == MMD_OK ? buffer_wrap(buffer, self->serial, is_result) : fail(status);
}

static PyObject *connection_alloc(struct connection *self, PyObject *size) {
    return allocate(self, size, mmd_buffer_alloc, false);
}

static PyObject *connection_alloc_device(struct connection *self, PyObject *size) {
    return allocate(self, size, mmd_buffer_alloc_device, false);
}

static PyObject *connection_alloc_if_room(struct connection *self, PyObject *size) {
    if (buffer_has_room(PyLong_AsSize_t(size)))
        return allocate(self, size, mmd_buffer_alloc, true);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

#define METHOD(name, convention)                                                                             \
    { #name, (PyCFunction)(void (*)(void))connection_##name, (convention), NULL }

static PyMethodDef methods[] = {
    METHOD(gemm, METH_FASTCALL),
    METHOD(submit, METH_FASTCALL),
    METHOD(collect, METH_NOARGS),
    METHOD(poll_fd, METH_NOARGS),
    METHOD(ask, METH_VARARGS),
    METHOD(describe, METH_VARARGS),
    METHOD(put, METH_VARARGS),
    METHOD(revert, METH_VARARGS),
    METHOD(shared_bytes, METH_NOARGS),
    METHOD(trim, METH_O),
    METHOD(table_call, METH_VARARGS),
    METHOD(alloc, METH_O),
    METHOD(alloc_device, METH_O),
    METHOD(alloc_if_room, METH_O),
    METHOD(set_timeout, METH_O),
    METHOD(close, METH_NOARGS),
    {0},
};

static PyMemberDef members[] = {
    {"serial", T_ULONG, offsetof(struct connection, serial), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)connection_new},
    {Py_tp_dealloc, (void *)connection_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec connection_spec = {"matmuld._native.Connection", sizeof(struct connection), 0, Py_TPFLAGS_DEFAULT,
                               slots};
