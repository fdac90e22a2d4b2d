#include "proto/file_kind.h"

#include <ctype.h>
#include <string.h>

#include "proto/attributes.h"

#define MAGIC(literal) (literal), sizeof(literal) - 1
#define UNPACK "; unpack it first"
#define SAVE "save the matrix with numpy.save or safetensors' save_file"

enum { SAMPLE_BYTES = 512, ZIP_NAME_OFFSET = 30, ZIP_NAME_BYTES = 256 };

static const struct {
    size_t offset;
    const char *magic;
    size_t magic_bytes;
    const char *kind;
} signatures[] = {
    {0, MAGIC("version https://git-lfs"),
     "a Git LFS pointer, not the data it stands for; run `git lfs pull`, or download the file itself"},
    {0, MAGIC("/annex/objects/"), "a git-annex pointer, not the data it stands for; run `git annex get`"},
    {0, MAGIC("\x1f\x8b"), "a gzip archive" UNPACK},
    {0, MAGIC("BZh"), "a bzip2 archive" UNPACK},
    {0, MAGIC("\xfd\x37zXZ"), "an xz archive" UNPACK},
    {0, MAGIC("\x28\xb5\x2f\xfd"), "a zstd archive" UNPACK},
    {0, MAGIC("7z\xbc\xaf"), "a 7-Zip archive" UNPACK},
    {0, MAGIC("Rar!"), "a RAR archive" UNPACK},
    {257, MAGIC("ustar"), "a tar archive" UNPACK},
    {0, MAGIC("GGUF"), "a GGUF model, whose weights are usually quantised; use the model's safetensors"},
    {0, MAGIC("\x89HDF"), "an HDF5 file; read it with h5py and " SAVE},
    {0, MAGIC("MATLAB"), "a MATLAB file; read it with scipy.io.loadmat and " SAVE},
    {0, MAGIC("PAR1"), "a Parquet table; read it with pyarrow and " SAVE},
};

static bool is_text(const unsigned char *bytes, size_t size) {
    for (size_t i = 0; i < size && i < SAMPLE_BYTES; i++) {
        if (bytes[i] < ' ' && !isspace(bytes[i]))
            return false;
    }
    return true;
}

static bool is_zeros(const unsigned char *bytes, size_t size) {
    for (size_t i = 0; i < size && i < SAMPLE_BYTES; i++) {
        if (bytes[i] != 0)
            return false;
    }
    return true;
}

/* The first character that is neither a space, a byte order mark nor the zero half of a UTF-16 unit. */
static int first_mark(const unsigned char *bytes, size_t size) {
    for (size_t i = 0; i < size && i < SAMPLE_BYTES; i++) {
        if (bytes[i] != 0 && !isspace(bytes[i]) && !strchr("\xef\xbb\xbf\xfe\xff", bytes[i]))
            return bytes[i];
    }
    return 0;
}

bool file_kind_is_json(const void *bytes, size_t size) {
    return first_mark(bytes, size) == '{';
}

/* The name of its first member tells what wrote it. */
static const char *explain_zip(const unsigned char *bytes, size_t size) {
    size_t searched = size < ZIP_NAME_OFFSET + ZIP_NAME_BYTES ? size : ZIP_NAME_OFFSET + ZIP_NAME_BYTES;
    if (memmem(bytes, searched, MAGIC(".pkl")))
        return "a PyTorch checkpoint, a zip of pickles, which can run code and is never loaded; "
               "read it with torch.load and " SAVE;
    if (memmem(bytes, searched, MAGIC(".npy")))
        return "a zip archive of arrays (.npz); unzip it and name one of its .npy files";
    return "a zip archive" UNPACK;
}

const char *file_kind_explain(const void *bytes, size_t size) {
    const unsigned char *start = bytes;
    if (size == 0)
        return "empty; the download or copy that made it may have failed";
    for (size_t i = 0; i < COUNT_OF(signatures); i++) {
        if (size >= signatures[i].offset + signatures[i].magic_bytes &&
            memcmp(start + signatures[i].offset, signatures[i].magic, signatures[i].magic_bytes) == 0)
            return signatures[i].kind;
    }
    if (size >= 4 && memcmp(start, MAGIC("PK\x03\x04")) == 0)
        return explain_zip(start, size);
    if (size >= 2 && start[0] == 0x80 && start[1] >= 2 && start[1] <= 5)
        return "a Python pickle, which can run code and is never loaded; read it in Python and " SAVE;
    if (is_zeros(start, size))
        return "zeros at its start, as an unfinished download or copy is; fetch it again";
    if (!is_text(start, size))
        return "binary data of an unknown format; " SAVE;
    if (first_mark(start, size) == '<')
        return "an HTML or XML page, as a failed download leaves; download the file itself, not its web page";
    if (first_mark(start, size) == '{')
        return "JSON text, such as a model's config or a server's error; name the file that holds the values";
    return "text, such as CSV or a server's error; read numbers with numpy.loadtxt and " SAVE;
}
