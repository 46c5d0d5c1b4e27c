/* The C interface of an exported model, around the artifact's own library. */
#include "support.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "MODEL.h"

enum { PORTS = MODEL_INPUTS + MODEL_OUTPUTS, KEPT_CONTEXTS = 64, SPIN_NS = 1000000 };

const MODEL_port MODEL_ports[] = {$ports};
static const char *const messages[] = {$messages};
static const char *const steps[] = {$steps};
static const char *const features[] = {$features}; /* As Linux names them, less underscores. */
static const char code[] = $code;
static const int64_t weights_bytes = $weights_bytes;
static const uint32_t weights_checksum = $weights_checksum;
static const bool parallel = $parallel;

int64_t usable_cpus(void);

struct MODEL {
    void *library, *weights;
    pool *pool, *branch_pool;
    _Atomic(context *) idle[KEPT_CONTEXTS];
    context *(*context_open)(void);
    void (*context_close)(context *), (*pool_close)(pool *), (*release)(void *);
    int32_t (*entry)(context *, int64_t *);
};

static _Thread_local char error[1024];

const char *MODEL_error(void) { return error; }

static int fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(error, sizeof error, format, values);
    va_end(values);
    return 1;
}

/* The features of this CPU, each between spaces. */
static bool list_features(char *line, int size) {
    FILE *file = fopen("/proc/cpuinfo", "re");
    bool found = false;
    while (file && !found && fgets(line, size - 1024, file))
        found = !strncmp(line, "$features_key", strlen("$features_key"));
    if (file) fclose(file);
    char *end = line;
    for (char *c = line; found && *c; c++)
        if (*c != '_') *end++ = *c == '\n' ? ' ' : *c;
    *end = 0;
#ifdef __aarch64__ /* An emulator may show its host's /proc/cpuinfo. */
    static const char *const hwcaps[] = {$hwcaps};
    for (int bit = 0; hwcaps[bit]; bit++)
        if (getauxval(AT_HWCAP) >> bit & 1) end += sprintf(end, " %s ", hwcaps[bit]);
    if (getauxval(AT_HWCAP2) >> 13 & 1) end += sprintf(end, " i8mm ");
#endif
    return *line;
}

static int check_cpu(void) {
    char line[16384], word[64];
    if (!list_features(line, sizeof line)) return 0;
    for (const char *const *feature = features; *feature; feature++) {
        snprintf(word, sizeof word, " %s ", *feature);
        if (!strstr(line, word)) return fail("This CPU lacks the feature %s", *feature);
    }
    return 0;
}

static uint32_t add_to_crc(uint32_t crc, const void *data, int64_t bytes) {
    crc = ~crc;
    for (int64_t i = 0; i < bytes; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
    return ~crc;
}

/* One block of the column checksum, which docs/artifact-format.md defines. */
enum { COLUMNS = $columns, ROW_BYTES = 8 * COLUMNS, BLOCK_BYTES = $rows * ROW_BYTES };
static uint32_t add_block(uint32_t crc, const char *block, int64_t bytes) {
    uint64_t sums[COLUMNS] = {0};
    for (; bytes >= ROW_BYTES; block += ROW_BYTES, bytes -= ROW_BYTES)
        for (int i = 0; i < COLUMNS; i++) sums[i] += ((const uint64_t *)block)[i];
    return add_to_crc(add_to_crc(crc, sums, sizeof sums), block, bytes);
}

/* Into private memory, so that nothing which later happens to the file can reach a run. */
static int read_weights(MODEL *m, const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) return fail("Cannot read %s: %s", path, strerror(errno));
    char *pages = mmap(0, weights_bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return fclose(file), fail("No memory for the weights in %s", path);
    madvise(m->weights = pages, weights_bytes, MADV_HUGEPAGE);
    int64_t done = 0;
    uint32_t checksum = 0;
    for (int64_t got; (got = fread(pages + done, 1, smaller(BLOCK_BYTES, weights_bytes + 1 - done), file));
         done += got)
        checksum = add_block(checksum, pages + done, got);
    fclose(file);
    if (done != weights_bytes) return fail("%s is cut short, or holds another model's weights", path);
    if (checksum != weights_checksum) return fail("%s is damaged, or holds another model's weights", path);
    return 0;
}

/* dlopen knows a loaded library by its path, and a descriptor's number soon serves again.
 * So the path also spells the inode's number, in "/" and "./". */
static void *open_library(int descriptor) {
    struct stat status;
    char path[192], *end = path + sprintf(path, "/proc/self/fd/");
    if (fstat(descriptor, &status)) return NULL;
    for (int bit = 63; bit >= 0; bit--) end += sprintf(end, status.st_ino >> bit & 1 ? "./" : "/");
    sprintf(end, "%d", descriptor);
    return dlopen(path, RTLD_NOW);
}

static int load_code(MODEL *m, int threads) {
    int descriptor = memfd_create("onnxkiln", MFD_CLOEXEC);
    bool written = descriptor >= 0 && write(descriptor, code, sizeof code) == sizeof code;
    if (written) m->library = open_library(descriptor);
    if (!m->library) fail("Cannot load the code: %s", written ? dlerror() : strerror(errno));
    if (descriptor >= 0) close(descriptor);
    if (!m->library) return 1;
    m->context_open = dlsym(m->library, "onnxkiln_context_open");
    m->context_close = dlsym(m->library, "onnxkiln_context_close");
    m->pool_close = dlsym(m->library, "onnxkiln_pool_close");
    m->release = dlsym(m->library, "onnxkiln_release");
    m->entry = dlsym(m->library, "onnxkiln_entry");
    pool *(*pool_open)(int64_t, int64_t) = dlsym(m->library, "onnxkiln_pool_open");
    if (threads <= 0) threads = usable_cpus();
    m->pool = pool_open(threads, SPIN_NS);
    m->branch_pool = parallel ? pool_open(threads, 0) : NULL;
    return 0;
}

MODEL *MODEL_open(const char *weights_path, int threads) {
    MODEL *m = calloc(1, sizeof *m);
    if (!m) return fail("Out of memory"), NULL;
    if (!check_cpu() && !read_weights(m, weights_path) && !load_code(m, threads)) return m;
    MODEL_close(m);
    return NULL;
}

void MODEL_close(MODEL *m) {
    if (!m) return;
    for (int i = 0; i < KEPT_CONTEXTS; i++)
        if (m->idle[i]) m->context_close(m->idle[i]);
    if (m->pool) m->pool_close(m->pool);
    if (m->branch_pool) m->pool_close(m->branch_pool);
    if (m->library) dlclose(m->library);
    if (m->weights) munmap(m->weights, weights_bytes + 1);
    free(m);
}

static context *take_context(MODEL *m) {
    context *c = NULL;
    for (int i = 0; i < KEPT_CONTEXTS && !c; i++) c = atomic_exchange(&m->idle[i], NULL);
    if (c || !(c = m->context_open())) return c;
    c->weights = m->weights;
    c->pool = m->pool;
    c->branch_pool = m->branch_pool;
    c->keep_memory = true;
    return c;
}

static void give_context(MODEL *m, context *c) {
    for (int i = 0; i < KEPT_CONTEXTS && c; i++) c = atomic_exchange(&m->idle[i], c);
    if (c) m->context_close(c);
}

static int explain(const context *c) {
    long long first = c->first_detail, second = c->second_detail;
    if (c->failure == FAILED_INDEX) return fail("%s: an index is out of range", steps[c->culprit]);
    if (c->failure == FAILED_DIVISION) return fail("Integer division by zero in %s", steps[c->culprit]);
    if (c->failure != FAILED_CHECK) return fail("Cannot allocate %lld bytes for a tensor", first);
    char *end = error;
    for (const char *text = messages[c->culprit]; *text && end < error + sizeof error - 24; text++) {
        bool detail = !strncmp(text, "{0}", 3) || !strncmp(text, "{1}", 3);
        end += detail ? sprintf(end, "%lld", text[1] == '0' ? first : second) : sprintf(end, "%c", *text);
        text += 2 * detail;
    }
    return 1;
}

int MODEL_run(MODEL *m, const MODEL_tensor *inputs, MODEL_tensor *outputs) {
    int64_t args[PORTS * (1 + MODEL_MAX_RANK)], *next = args;
    for (int i = 0; i < MODEL_INPUTS; i++) {
        const MODEL_port *port = &MODEL_ports[i];
        bool empty = false;
        *next++ = (int64_t)inputs[i].data;
        for (int axis = 0; axis < port->rank; axis++) {
            long long size = *next++ = inputs[i].shape[axis], fixed = port->shape[axis];
            if (size < 0 || (fixed >= 0 && size != fixed))
                return fail("Axis %d of input '%s' cannot have size %lld", axis, port->name, size);
            empty |= !size;
        }
        if (!empty && (!inputs[i].data || (uintptr_t)inputs[i].data % smaller(port->element_bytes, 8)))
            return fail("The data of input '%s' is NULL or misaligned", port->name);
    }
    context *c = take_context(m);
    if (!c) return fail("Out of memory");
    int failed = m->entry(c, args) ? explain(c) : 0;
    give_context(m, c);
    for (int i = 0; i < MODEL_OUTPUTS && !failed; i++) {
        outputs[i].data = (void *)*next++;
        for (int axis = 0; axis < MODEL_ports[MODEL_INPUTS + i].rank; axis++)
            outputs[i].shape[axis] = *next++;
    }
    return failed;
}

void MODEL_release(MODEL *m, MODEL_tensor *output) {
    if (output->data) m->release(output->data);
    output->data = NULL;
}
