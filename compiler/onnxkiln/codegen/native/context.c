/* One run: the entry point, and the services that generated code calls. */
#include "support.h"

#include <pthread.h>
#include <unistd.h>

enum { CYCLES_PER_THREAD = 6000, CYCLES_PER_PIECE = 10000, PIECES_PER_THREAD = 64 };
enum { POLLS_PER_CLOCK_READ = 8, SIGNAL_CHECK_NS = 100000000 };

/* The first failure of a run is the one reported. */
static int32_t fail(context *c, int64_t failure, int64_t culprit, int64_t first, int64_t second) {
    int64_t none = 0;
    if (atomic_compare_exchange_strong(&c->failure, &none, failure)) {
        c->culprit = culprit;
        c->first_detail = first;
        c->second_detail = second;
    }
    return failure;
}

static void *fail_to_allocate(context *c, int64_t bytes) {
    fail(c, FAILED_MEMORY, -1, bytes, 0);
    return NULL;
}

/* Only parallel branches share a context between threads. */
static void lock(context *c) {
    while (c->branching && atomic_flag_test_and_set_explicit(&c->lock, memory_order_acquire)) relax();
}

static void unlock(context *c) {
    if (c->branching) atomic_flag_clear_explicit(&c->lock, memory_order_release);
}

static void record(context *c, int64_t step, int64_t start, int64_t flops, int64_t bytes) {
    event finished = {step, start, nanoseconds(), flops, bytes, (int64_t)pthread_self()};
    lock(c);
    if (make_room(&c->events, &c->event_capacity, c->event_count, sizeof finished))
        c->events[c->event_count++] = finished;
    unlock(c);
}

static int32_t check_cancelled(context *c) {
    if (c->cancel && *c->cancel) return fail(c, FAILED_CANCELLED, -1, 0, 0);
    return atomic_load_explicit(&c->failure, memory_order_relaxed);
}

int32_t kiln_fail(context *c, int64_t message, int64_t a, int64_t b) {
    return fail(c, FAILED_CHECK, message, a, b);
}

int32_t kiln_poll(context *c) {
    if (c->interrupted && (!c->branching || c->caller == (uintptr_t)pthread_self()) &&
        ++c->polls % POLLS_PER_CLOCK_READ == 0) {
        int64_t now = nanoseconds(), due = c->next_signal_check;
        if (now > due) c->next_signal_check = now + SIGNAL_CHECK_NS;
        if (due && now > due && !c->failure && c->interrupted(c))
            fail(c, FAILED_INTERRUPTED, -1, 0, 0);
    }
    return check_cancelled(c);
}

void *kiln_alloc(context *c, int64_t bytes) {
    lock(c);
    void *block = arena_take(&c->arena, bytes);
    unlock(c);
    return block ? block : fail_to_allocate(c, bytes);
}

void kiln_free(context *c, void *block) {
    if (!block) return;
    lock(c);
    arena_give(&c->arena, block);
    unlock(c);
}

void *kiln_reserve(context *c, void *block, int64_t used, int64_t needed) {
    if (!block || needed < 0) return kiln_alloc(c, needed);
    if (needed <= arena_capacity(block)) return block;
    void *grown = kiln_alloc(c, larger(needed, 2 * arena_capacity(block)));
    if (!grown) return NULL;
    memcpy(grown, block, used);
    kiln_free(c, block);
    return grown;
}

void *kiln_output(context *c, int64_t index, int64_t bytes) {
    const int64_t *offer = c->offers ? c->offers + 2 * index : NULL;
    if (offer && offer[0] && bytes >= 0 && bytes <= offer[1]) return (void *)offer[0];
    void *output = NULL;
    lock(c);
    if (make_room(&c->outputs, &c->output_capacity, c->output_count, sizeof output))
        output = output_take(index, bytes, c->keep_memory);
    if (output) c->outputs[c->output_count++] = output;
    unlock(c);
    return output ? output : fail_to_allocate(c, bytes);
}

int64_t kiln_threads(context *c) { return c->pool ? c->pool->threads : 1; }

static int64_t process_id(context *c) {
    if (!c->process) c->process = getpid();
    return c->process;
}

static int32_t run_tasks(context *c, job j, int64_t cycles, void *scratch) {
    int64_t threads = smaller(smaller(kiln_threads(c), j.tasks), cycles / CYCLES_PER_THREAD);
    if (threads < 2) return j.run(j.kernel, j.args, 0, j.tasks, scratch);
    int64_t pieces = smaller(cycles / CYCLES_PER_PIECE, threads * PIECES_PER_THREAD);
    int64_t grain = larger(1, j.tasks / larger(pieces, threads));
    return c->pool->run(c->pool, &(launch){j, threads, grain, process_id(c), scratch, NULL});
}

int32_t kiln_launch(context *c, int64_t step, int64_t kernel, int64_t *args, int64_t tasks,
                    int64_t cycles, int64_t scratch_bytes) {
    int32_t status = check_cancelled(c);
    if (status || tasks <= 0) return status;
    int64_t start = c->profile ? nanoseconds() : 0;
    job j = {kiln_kernel, kernel, args, tasks, scratch_bytes};
    if (c->branching) {
        void *scratch = kiln_alloc(c, scratch_bytes);
        if (!scratch) return FAILED_MEMORY;
        status = run_tasks(c, j, cycles, scratch);
        kiln_free(c, scratch);
    } else {
        if (!scratch_fit(&c->scratch, scratch_bytes))
            return fail(c, FAILED_MEMORY, -1, scratch_bytes, 0);
        status = run_tasks(c, j, cycles, c->scratch.data);
    }
    if (c->profile) record(c, step, start, args[-2], args[-1]);
    /* TVM's functions return only 0 or -1, so a kernel leaves its reason before its arguments. */
    return status ? fail(c, status < 0 ? args[-3] : status, step, 0, 0) : 0;
}

int32_t kiln_callback(context *c, int64_t step, int64_t *args) {
    int32_t status = check_cancelled(c);
    if (status) return status;
    int64_t start = c->profile ? nanoseconds() : 0;
    if (!c->callback || c->callback(c, step, args)) return fail(c, FAILED_CALLBACK, step, 0, 0);
    if (c->profile) record(c, step, start, 0, 0);
    return 0;
}

/* A branch job's "kernel" is the context, and its arguments are the first branch and the frame. */
static int32_t run_branches(int64_t c, int64_t *args, int64_t begin, int64_t end, void *scratch) {
    (void)scratch;
    for (int64_t branch = begin; branch < end; branch++)
        if (kiln_branch((context *)c, args[0] + branch, (int64_t *)args[1])) return 1;
    return 0;
}

static void poll_while_waiting(int64_t c) { kiln_poll((context *)c); }

int32_t kiln_branches(context *c, int64_t first, int64_t count, int64_t *frame) {
    int64_t args[] = {first, (int64_t)frame};
    if (!c->branch_pool || c->branching || count < 2)
        return run_branches((int64_t)c, args, 0, count, NULL);
    launch branches = {
        .job = {run_branches, (int64_t)c, args, count, 0},
        .threads = smaller(count, c->branch_pool->threads),
        .grain = 1,
        .process = process_id(c),
        .while_waiting = poll_while_waiting,
    };
    c->caller = (uintptr_t)pthread_self();
    c->branching = true;
    int32_t status = c->branch_pool->run(c->branch_pool, &branches);
    c->branching = false;
    return status;
}

int32_t onnxkiln_entry(context *c, int64_t *args) {
    atomic_store_explicit(&c->failure, 0, memory_order_relaxed);
    c->event_count = c->output_count = c->process = c->next_signal_check = 0;
    if (!check_cancelled(c)) kiln_main(c, args, c->weights);
    int32_t failure = atomic_load_explicit(&c->failure, memory_order_relaxed);
    while (failure && c->output_count) onnxkiln_release(c->outputs[--c->output_count]);
    arena_reset(&c->arena, c->keep_memory);
    if (!c->keep_memory) scratch_free(&c->scratch);
    return failure;
}

void *onnxkiln_alloc(context *c, int64_t bytes) { return kiln_alloc(c, bytes); }

context *onnxkiln_context_open(void) { return calloc(1, sizeof(context)); }

void onnxkiln_context_close(context *c) {
    arena_reset(&c->arena, false);
    scratch_free(&c->scratch);
    free(c->arena.chunks.items);
    free(c->arena.gaps.items);
    free(c->events);
    free(c->outputs);
    free(c);
}
