/* The C interface of an exported model, around the artifact's own library. */
#include "support.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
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
static const bool parallel = $parallel;

struct MODEL {
    int descriptor;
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

static int check_cpu(void) {
    FILE *file = fopen("/proc/cpuinfo", "re");
    char line[16384], word[64];
    int status = 0;
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, "$features_key", strlen("$features_key"))) continue;
        char *end = line;
        for (char *c = line; *c; c++)
            if (*c != '_') *end++ = *c == '\n' ? ' ' : *c;
        *end = 0;
        for (const char *const *feature = features; *feature; feature++) {
            snprintf(word, sizeof word, " %s ", *feature);
            if (!strstr(line, word)) status = fail("This CPU lacks the feature %s", *feature);
        }
        break;
    }
    if (file) fclose(file);
    return status;
}

static int map_weights(MODEL *m, const char *path) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return fail("Cannot read %s: %s", path, strerror(errno));
    bool fits = !fstat(file, &status) && status.st_size == weights_bytes;
    void *pages = fits && weights_bytes ? mmap(0, weights_bytes, PROT_READ, MAP_SHARED, file, 0) : NULL;
    close(file);
    if (!fits) return fail("%s is cut short, or holds another model's weights", path);
    if (pages == MAP_FAILED) return fail("Cannot map %s: %s", path, strerror(errno));
    madvise(m->weights = pages, weights_bytes, MADV_HUGEPAGE);
    return 0;
}

static int load_code(MODEL *m, int threads) {
    char path[64];
    m->descriptor = memfd_create("onnxkiln", MFD_CLOEXEC);
    if (m->descriptor < 0 || write(m->descriptor, code, sizeof code) != sizeof code)
        return fail("Cannot load the code: %s", strerror(errno));
    snprintf(path, sizeof path, "/proc/self/fd/%d", m->descriptor);
    if (!(m->library = dlopen(path, RTLD_NOW))) return fail("Cannot load the code: %s", dlerror());
    m->context_open = dlsym(m->library, "onnxkiln_context_open");
    m->context_close = dlsym(m->library, "onnxkiln_context_close");
    m->pool_close = dlsym(m->library, "onnxkiln_pool_close");
    m->release = dlsym(m->library, "onnxkiln_release");
    m->entry = dlsym(m->library, "onnxkiln_entry");
    pool *(*pool_open)(int64_t, int64_t) = dlsym(m->library, "onnxkiln_pool_open");
    cpu_set_t cpus;
    if (threads <= 0) threads = sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);
    m->pool = pool_open(threads, SPIN_NS);
    m->branch_pool = parallel ? pool_open(threads, 0) : NULL;
    return 0;
}

MODEL *MODEL_open(const char *weights_path, int threads) {
    MODEL *m = calloc(1, sizeof *m);
    if (!m) return fail("Out of memory"), NULL;
    m->descriptor = -1;
    if (!check_cpu() && !map_weights(m, weights_path) && !load_code(m, threads)) return m;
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
    if (m->descriptor >= 0) close(m->descriptor);
    if (m->weights) munmap(m->weights, weights_bytes);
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
