/* Every option and every key of a matrix. The config file, --set, --help and the manual come from here. */
#include "daemon/support/matrix_entry.h"
#include "daemon/support/options.h"

#define OPTION(member, kind) .key = #member, .offset = offsetof(struct options, member), .type = OPTION_##kind
#define KIB(count) ((int64_t)(count) << 10)
#define GIB(count) ((int64_t)(count) << 30)

enum { MINUTE_US = 60000000, DAY_MS = 86400000 };

const struct option_row option_table[] = {
    {OPTION(socket, PATH),
     .computed = "/run/matmuld/matmuld.sock for root, else $XDG_RUNTIME_DIR/matmuld.sock",
     .help = "The Unix socket to listen on."},
    {OPTION(socket_mode, MODE), .initial = "0660", .max = 0777,
     .help = "The socket's permissions. Whoever may write to it may multiply."},
    {OPTION(socket_group, TEXT), .computed = "the daemon's own", .help = "The group that owns the socket."},
    {OPTION(admin_group, TEXT),
     .help = "A group whose members may reload and put, as root and the daemon's own user may."},
    {OPTION(backend, CHOICE), .initial = "cuda", .choices = "cuda|cpu",
     .help = "What multiplies. The daemon never falls back from one to the other."},
    {OPTION(device, INTEGER), .initial = "0", .max = 1023, .help = "The GPU, by its CUDA number."},
    {OPTION(default_matrix, TEXT), .computed = "the only matrix, if there is just one", .reloads = true,
     .help = "The matrix for requests that name none."},
    {OPTION(spin_us, INTEGER), .initial = "2000", .min = -1, .max = MINUTE_US,
     .help = "How long threads and the resident kernel stay awake after a request; 0 never, -1 always."},
    {OPTION(copy_threads, INTEGER), .initial = "4", .max = 4,
     .help = "Threads that copy long payloads and results while several are under way; 0 for none."},
    {OPTION(engine.cpu, INTEGER), .initial = "-1", .min = -1, .max = 1023,
     .help = "The core to pin the engine thread to; -1 for none."},
    {OPTION(engine.resident, BOOLEAN), .initial = "true",
     .help =
         "Keep a kernel on the GPU between few-row requests. Turn it off if other programs need that GPU."},
    {OPTION(cpu.threads, INTEGER), .initial = "0", .max = 1024,
     .help = "Threads of the CPU backend; 0 for one on each core."},
    {OPTION(cpu.isa, CHOICE), .initial = "auto", .choices = "auto|avx512|avx2|portable",
     .help = "The instructions of the CPU backend. All give the same bits."},
    {OPTION(batch.max_delay_us, INTEGER), .initial = "0", .max = MINUTE_US,
     .help = "How long a batch may wait for more rows."},
    {OPTION(batch.max_rows, INTEGER), .initial = "1024", .min = 1, .max = 1 << 20,
     .help = "A batch that reaches this many rows leaves at once."},
    {OPTION(limits.line_bytes, SIZE), .initial = "8MiB", .min = 256, .max = GIB(1),
     .help = "The longest JSON line of a request."},
    {OPTION(limits.tensor_bytes, SIZE), .initial = "2GiB", .min = 1, .max = GIB(1024),
     .help = "The largest input or result of one request."},
    {OPTION(limits.memory_bytes, SIZE), .computed = "half of what the machine or cgroup allows",
     .min = KIB(1024), .max = GIB(1 << 20), .help = "All request buffers, parsed JSON and regions together."},
    {OPTION(limits.region_bytes, SIZE), .computed = "half of limits.memory_bytes", .min = KIB(4),
     .max = GIB(1 << 20), .help = "All regions and rings together."},
    {OPTION(limits.regions, INTEGER), .initial = "1024", .min = 1, .max = 1 << 16,
     .help = "The regions and rings of one connection."},
    {OPTION(limits.pipeline_requests, INTEGER), .initial = "1024", .min = 1, .max = 1 << 20,
     .help = "The requests that a connection may send before it reads a reply."},
    {OPTION(limits.pipeline_bytes, SIZE), .initial = "64MiB", .min = 1, .max = GIB(1024),
     .help = "The bytes of those requests and their replies."},
    {OPTION(limits.connections, INTEGER), .initial = "4096", .min = 1, .max = 1 << 20,
     .help = "Connections to the socket. The next is refused as overloaded."},
    {OPTION(limits.stall_ms, INTEGER), .initial = "30000", .min = 1, .max = DAY_MS,
     .help = "How long a client may stop in the middle of a frame or a reply."},
    {OPTION(limits.skip_percent, INTEGER), .initial = "4", .min = 1, .max = 100,
     .help = "The share of the daemon's cores for skipping refused payloads, while it has accepted work."},
    {OPTION(limits.drain_ms, INTEGER), .initial = "10000", .max = DAY_MS,
     .help = "How long a stop waits for clients to read their replies."},
    {OPTION(http.listen, TEXT), .help = "HOST:PORT for health, metrics and KServe. HTTP is off without it."},
    {OPTION(http.infer, BOOLEAN), .initial = "false", .help = "Serve products over HTTP."},
    {OPTION(http.token_file, PATH),
     .help = "A file with the bearer token that HTTP products need on any address but loopback."},
    {OPTION(log.level, CHOICE), .initial = "info", .choices = "error|warning|info|debug", .reloads = true,
     .help = "The least urgent lines to log."},
    {OPTION(health.probe_ms, INTEGER), .initial = "2000", .min = 1, .max = DAY_MS,
     .help = "The time between the daemon's own checked products."},
    {OPTION(health.hang_ms, INTEGER), .initial = "10000", .min = 1, .max = DAY_MS,
     .help = "How long the device may hold work without finishing any before it counts as hung."},
};

const size_t option_count = COUNT_OF(option_table);

const struct matrix_key matrix_keys[] = {
    {"file", MATRIX_KEY_PATH, "a path", NULL,
     "A .npy or .safetensors file, or the .index.json of a sharded model."},
    {"tensor", MATRIX_KEY_TEXT, "text", "the only 2-D tensor", "The tensor to take from a safetensors file."},
    {"random", MATRIX_KEY_TEXT, "NxK or NxK:SEED", NULL,
     "In place of a file: roughly standard normal values, the same on every machine."},
    {"layout", MATRIX_KEY_TEXT, "nk or kn", "nk",
     "The order of the file's dimensions: nk as in nn.Linear, kn as in GPT-2's Conv1D."},
    {"dtype", MATRIX_KEY_TEXT, "f32, f16 or bf16", "the file's own; f32 for f64, and f16 for random",
     "What the device holds."},
    {"label", MATRIX_KEY_TEXT, "text", NULL,
     "Your own name for this content. Replies carry it, and requests can insist on it."},
    {"writable", MATRIX_KEY_BOOLEAN, "true or false", "false", "Whether put may replace the matrix."},
    {"vectors", MATRIX_KEY_OBJECT, "an object", NULL,
     "Vectors of length N for the epilogue, by name. Each gives a tensor, a file, or both."},
    {"epilogue", MATRIX_KEY_TEXT, "an expression", NULL,
     "Applied to each value of the result, in terms of x, n and the vectors."},
    {"epilogue_ir", MATRIX_KEY_PATH, "a path", NULL,
     "In place of an expression: a file of NVVM IR. Needs the cuda backend."},
    {"fastmath", MATRIX_KEY_BOOLEAN, "true or false", "false",
     "Let the GPU's epilogue flush denormals, contract to FMA, and relax division and square root."},
    {"normalize", MATRIX_KEY_BOOLEAN, "true or false", "false",
     "Scale the rows of B and of A to length one, so that products are cosines."},
};

const size_t matrix_key_count = COUNT_OF(matrix_keys);
