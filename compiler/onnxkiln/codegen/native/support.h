/* What the files of this folder share. They are linked into every artifact.
 * `onnxkiln_*` functions are the library's exports, which docs/artifact-format.md describes;
 * `kiln_*` functions are the contract with generated code. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { LINE = 64, HUGE_PAGE = 2 << 20 };

enum failure {
    FAILED_INDEX = 1,
    FAILED_DIVISION,
    FAILED_CHECK,
    FAILED_MEMORY,
    FAILED_CANCELLED,
    FAILED_CALLBACK,
    FAILED_INTERRUPTED,
};

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

/* No address space is this large, and sums of sizes below it cannot overflow. */
static inline bool is_possible_size(int64_t bytes) { return bytes >= 0 && bytes < 1LL << 47; }

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

/* memory.c */

typedef struct { uint64_t begin, end; } span;
typedef struct { span *items; int64_t count, capacity; } spans;
typedef struct { spans chunks, gaps; int64_t usual_chunk; } arena;
typedef struct { void *data; int64_t bytes; } scratch;

bool make_room(void *items, int64_t *capacity, int64_t count, int64_t item_bytes);
void *arena_take(arena *, int64_t bytes);
void arena_give(arena *, void *block);
int64_t arena_capacity(void *block);
void arena_reset(arena *, bool keep_memory);
bool scratch_fit(scratch *, int64_t bytes);
void scratch_free(scratch *);
void *output_take(int64_t index, int64_t bytes, bool recycle);
void onnxkiln_release(void *output);

/* pool.c */

typedef struct {
    int32_t (*run)(int64_t kernel, int64_t *args, int64_t begin, int64_t end, void *scratch);
    int64_t kernel;
    int64_t *args;
    int64_t tasks, scratch_bytes;
} job;

typedef struct {
    job job;
    int64_t threads, grain, process;
    void *scratch;
    void (*while_waiting)(int64_t kernel);
} launch;

/* A pool made by one library serves others, so they reach it through these two members alone. */
typedef struct pool {
    int32_t (*run)(struct pool *, const launch *);
    int64_t threads;
} pool;

/* context.c */

typedef struct { int64_t step, start, end, flops, bytes, thread; } event;

typedef struct context {
    /* Set by the caller. */
    void *weights;
    pool *pool, *branch_pool;
    int32_t (*callback)(struct context *, int64_t step, int64_t *args);
    const volatile int32_t *cancel;
    const int64_t *offers; /* For each output, the address and size of the caller's buffer. */
    int64_t keep_memory, profile;
    /* Read by the caller. */
    _Atomic int64_t failure;
    int64_t culprit, first_detail, second_detail;
    event *events;
    int64_t event_count;
    /* Private. */
    int64_t event_capacity;
    arena arena;
    scratch scratch;
    void **outputs;
    int64_t output_count, output_capacity;
    int64_t process;
    bool branching;
    atomic_flag lock;
    bool (*interrupted)(struct context *);
    void *binding;
    uintptr_t caller;
    int64_t polls, next_signal_check;
} context;

int32_t onnxkiln_entry(context *, int64_t *args);

/* Generated code. */

int32_t kiln_main(context *, int64_t *args, void *weights);
int32_t kiln_kernel(int64_t kernel, int64_t *args, int64_t begin, int64_t end, void *scratch);
int32_t kiln_branch(context *, int64_t branch, int64_t *frame);
