#include "clients/cli/array.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/npy.h"
#include "proto/wide_row.h"

static const size_t PIPE_BYTES_MAX = (size_t)8 << 30;

static bool fail_errno(struct cli *cli, const char *verb, const char *path) {
    return cli_fail(cli, FAILURE_FILE, "cannot %s %s: %s", verb, path, strerror(errno));
}

static bool write_all(int fd, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, (const char *)bytes + done, size - done);
        if (count < 0)
            return false;
        done += (size_t)count;
    }
    return true;
}

static bool map_file(struct cli *cli, struct array *array, int fd, size_t size) {
    if (size == 0)
        return true;
    void *mapping = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (mapping == MAP_FAILED)
        return fail_errno(cli, "map", array->path);
    array->file = mapping;
    array->file_bytes = size;
    return true;
}

static bool copy_stream(struct cli *cli, struct array *array, int from, int to) {
    char chunk[1 << 16];
    size_t size = 0;
    for (ssize_t count = 0; (count = read(from, chunk, sizeof chunk)) != 0;) {
        if (count < 0 || !write_all(to, chunk, (size_t)count))
            return fail_errno(cli, "read", array->path);
        bool hopeless = size == 0 && (size_t)count == sizeof chunk && !npy_has_magic(chunk, sizeof chunk);
        size += (size_t)count;
        if (hopeless)
            break;
        if (size > PIPE_BYTES_MAX)
            return cli_fail(cli, FAILURE_FILE,
                            "%s: a pipe may bring %zu GiB at most; save the array to a file", array->path,
                            PIPE_BYTES_MAX >> 30);
    }
    return map_file(cli, array, to, size);
}

static bool load_descriptor(struct cli *cli, struct array *array, int fd) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return fail_errno(cli, "read", array->path);
    if (S_ISDIR(status.st_mode))
        return cli_fail(cli, FAILURE_FILE, "%s is a folder; name a file in it", array->path);
    if (S_ISREG(status.st_mode))
        return map_file(cli, array, fd, (size_t)status.st_size);
    int copy = memfd_create("npy", MFD_CLOEXEC);
    if (copy < 0)
        return fail_errno(cli, "buffer", array->path);
    bool ok = copy_stream(cli, array, fd, copy);
    close(copy);
    return ok;
}

bool array_map(struct cli *cli, struct array *array, const char *path) {
    bool is_stdin = strcmp(path, "-") == 0;
    array->path = is_stdin ? "standard input" : path;
    if (is_stdin)
        return load_descriptor(cli, array, STDIN_FILENO);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_errno(cli, "open", path);
    bool ok = load_descriptor(cli, array, fd);
    close(fd);
    return ok;
}

bool array_describe(struct cli *cli, const struct array *array, bool is_bf16, struct stored_tensor *tensor) {
    struct error error;
    if (!npy_parse(array->file ? array->file : "", array->file_bytes, array->file_bytes, tensor, &error))
        return cli_fail(cli, FAILURE_FILE, "%s: %s", array->path, error.message);
    if (is_bf16 && tensor->element != ELEMENT_VOID16 && tensor->element != ELEMENT_U16)
        return cli_fail(cli, FAILURE_FILE, "%s holds %s; --bf16 is for files of type V2 or uint16",
                        array->path, element_name(tensor->element));
    if (!is_bf16 && tensor->element == ELEMENT_VOID16)
        return cli_fail(cli, FAILURE_FILE,
                        "%s holds two-byte values of no named type, which is how NumPy saves bfloat16; "
                        "if that is what they are, pass --bf16",
                        array->path);
    if (is_bf16)
        tensor->element = ELEMENT_BF16;
    return true;
}

bool array_open(struct cli *cli, struct array *array, const char *path, bool is_bf16) {
    return array_map(cli, array, path) && array_describe(cli, array, is_bf16, &array->tensor);
}

void array_close(struct array *array) {
    if (array->file != NULL)
        munmap((void *)array->file, array->file_bytes);
    free(array->converted);
    free(array->exponents);
}

void array_transpose(struct array *array) {
    struct stored_tensor *tensor = &array->tensor;
    uint64_t rows = tensor->shape[0];
    tensor->shape[0] = tensor->shape[1];
    tensor->shape[1] = rows;
    tensor->fortran_order = !tensor->fortran_order;
}

/* Where in the file the value stands that is `index`th in C order. */
static uint64_t stored_index(const struct stored_tensor *tensor, uint64_t index) {
    if (!tensor->fortran_order)
        return index;
    uint64_t stored = 0;
    for (uint32_t axis = tensor->rank; axis-- > 0; index /= tensor->shape[axis])
        stored = stored * tensor->shape[axis] + index % tensor->shape[axis];
    return stored;
}

/* Refuses a row that plain rounding has ruined. */
static bool check_row(struct cli *cli, const struct array *array, size_t row, const double *wide, size_t k) {
    const float *narrow = array->converted + row * k;
    const char *remedy =
        array->scaling == SCALING_IMPOSSIBLE
            ? "a scale cannot be undone after an epilogue or logsumexp, so bring the row into range"
            : "scale the values";
    for (size_t i = 0; i < k; i++) {
        if (isinf(narrow[i]) && !isinf(wide[i]))
            return cli_fail(cli, FAILURE_FILE, "%s: %g at row %zu, column %zu is too large for f32; %s",
                            array->path, wide[i], row, i, remedy);
    }
    struct rounding_loss loss;
    if (stored_tensor_row_is_ruined(&(struct stored_tensor){.element = ELEMENT_F64}, wide, DTYPE_F32, narrow,
                                    k, &loss))
        return cli_fail(cli, FAILURE_FILE, "%s: row %zu has values up to %.3g, too small for f32; %s",
                        array->path, row, loss.largest, remedy);
    return true;
}

static bool convert_row(struct cli *cli, struct array *array, size_t row, double *wide, size_t k) {
    const struct stored_tensor *tensor = &array->tensor;
    size_t step = element_bytes(tensor->element);
    float *narrow = array->converted + row * k;
    for (size_t i = 0; i < k; i++) {
        wide[i] = stored_tensor_value(tensor, array->file + tensor->data_offset +
                                                  stored_index(tensor, row * k + i) * step);
        narrow[i] = (float)wide[i];
    }
    if (tensor->element != ELEMENT_F64)
        return true;
    if (array->scaling != SCALING_UNDONE && array->scaling != SCALING_HARMLESS)
        return check_row(cli, array, row, wide, k);
    int exponent = wide_row_scale(wide, narrow, k);
    array->exponents[row] = array->scaling == SCALING_UNDONE ? exponent : 0;
    return true;
}

static bool convert(struct cli *cli, struct array *array) {
    const struct stored_tensor *tensor = &array->tensor;
    size_t count = tensor->data_bytes / element_bytes(tensor->element);
    size_t k = count != 0 ? tensor->shape[tensor->rank - 1] : 1;
    double *wide = calloc(k, sizeof *wide);
    array->converted = calloc(count + 1, sizeof *array->converted);
    array->exponents = calloc(count / k + 1, sizeof *array->exponents);
    bool ok = wide != NULL && array->converted != NULL && array->exponents != NULL;
    if (!ok)
        fail_errno(cli, "convert", array->path);
    for (size_t row = 0; ok && row < count / k; row++)
        ok = convert_row(cli, array, row, wide, k);
    free(wide);
    return ok;
}

bool array_values(struct cli *cli, struct array *array, enum dtype matrix_dtype, const void **values,
                  enum dtype *dtype) {
    const struct stored_tensor *tensor = &array->tensor;
    *dtype = element_dtype(tensor->element);
    *values = array->file + tensor->data_offset;
    if (dtype_goes_with(*dtype, matrix_dtype) && !tensor->big_endian && !tensor->fortran_order)
        return true;
    if (!convert(cli, array))
        return false;
    *dtype = DTYPE_F32;
    *values = array->converted;
    return true;
}

static bool write_npy(const char *path, int flags, const struct stored_tensor *tensor, const void *values) {
    char header[NPY_WRITTEN_HEADER_BYTES];
    int fd = open(path, O_WRONLY | O_CLOEXEC | flags, 0666);
    if (fd < 0)
        return false;
    bool ok =
        write_all(fd, header, npy_format_header(tensor, header)) && write_all(fd, values, tensor->data_bytes);
    return close(fd) == 0 && ok;
}

bool array_save(struct cli *cli, const char *path, struct stored_tensor tensor, const void *values) {
    if (!stored_tensor_measure(&tensor))
        return cli_fail(cli, FAILURE_FILE, "the result is too large for %s", path);
    struct stat status;
    bool exists = lstat(path, &status) == 0;
    if (exists && !S_ISREG(status.st_mode)) /* a link, a pipe or a device must stay what it is */
        return write_npy(path, O_CREAT | O_TRUNC, &tensor, values) || fail_errno(cli, "write", path);

    char partial[PATH_MAX + 32];
    (void)snprintf(partial, sizeof partial, "%s.%d.partial", path, (int)getpid());
    if (write_npy(partial, O_CREAT | O_EXCL, &tensor, values) &&
        (!exists || chmod(partial, status.st_mode & 0777) == 0) && rename(partial, path) == 0)
        return true;
    fail_errno(cli, "write", path);
    unlink(partial);
    return false;
}
