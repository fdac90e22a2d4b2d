#include "clients/python/native/native.h"

enum {
    ARGUMENT_A,
    ARGUMENT_C,
    ARGUMENT_M,
    ARGUMENT_K,
    ARGUMENT_DTYPE,
    ARGUMENT_OUT_DTYPE,
    ARGUMENT_OPTIONS,
    ARGUMENTS
};

static bool read_count(PyObject *number, uint64_t *count) {
    *count = PyLong_AsUnsignedLongLong(number);
    return *count != UINT64_MAX || !PyErr_Occurred();
}

static bool read_options(PyObject *options, mmd_request *product, const char **search) {
    PyObject *version = NULL;
    unsigned long long timeout_us = 0;
    if (!PyArg_ParseTuple(options, "zIIOzK|y", &product->matrix, &product->top_k, &product->reduce, &version,
                          &product->label, &timeout_us, search))
        return false;
    product->timeout_us = timeout_us;
    if (version == Py_None)
        return true;
    product->flags |= MMD_MATCH_VERSION;
    return read_count(version, &product->version);
}

static bool read_places(PyObject *a, PyObject *c, struct request *request) {
    mmd_request *product = &request->product;
    product->a_buffer = buffer_unwrap(a);
    product->c_buffer = buffer_unwrap(c);
    if ((!product->a_buffer && PyObject_GetBuffer(a, &request->a, PyBUF_SIMPLE) < 0) ||
        (!product->c_buffer && PyObject_GetBuffer(c, &request->c, PyBUF_WRITABLE) < 0))
        return false;
    product->a = request->a.buf;
    product->c = request->c.buf;
    product->c_bytes = product->c_buffer ? mmd_buffer_bytes(product->c_buffer) : (size_t)request->c.len;
    return true;
}

bool request_read(PyObject *const *arguments, Py_ssize_t count, struct request *request) {
    *request = (struct request){.product.size = sizeof request->product};
    if (count != ARGUMENTS) {
        PyErr_Format(PyExc_TypeError, "a product takes %d arguments, got %zd", ARGUMENTS, count);
        return false;
    }
    mmd_request *product = &request->product;
    uint64_t dtype = 0;
    uint64_t out_dtype = 0;
    bool read = read_count(arguments[ARGUMENT_M], &product->m) &&
                read_count(arguments[ARGUMENT_K], &product->k) &&
                read_count(arguments[ARGUMENT_DTYPE], &dtype) &&
                read_count(arguments[ARGUMENT_OUT_DTYPE], &out_dtype) &&
                read_options(arguments[ARGUMENT_OPTIONS], product, &request->search) &&
                read_places(arguments[ARGUMENT_A], arguments[ARGUMENT_C], request);
    product->dtype = (uint32_t)dtype;
    product->out_dtype = (uint32_t)out_dtype;
    if (!read)
        request_release(request);
    return read;
}

void request_release(struct request *request) {
    PyBuffer_Release(&request->a);
    PyBuffer_Release(&request->c);
}

PyObject *request_result(const mmd_result *result) {
    return Py_BuildValue("KKs", (unsigned long long)result->columns, (unsigned long long)result->version,
                         result->label);
}
