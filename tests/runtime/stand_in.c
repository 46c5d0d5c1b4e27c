/* Hand-written "generated code" that drives each service of the support code. */
#include <stdint.h>
#include <string.h>

void *kiln_alloc(void *, int64_t), kiln_free(void *, void *);
void *kiln_reserve(void *, void *, int64_t, int64_t), *kiln_output(void *, int64_t, int64_t);
int32_t kiln_launch(void *, int64_t, int64_t, int64_t *, int64_t, int64_t, int64_t);
int32_t kiln_fail(void *, int64_t, int64_t, int64_t), kiln_poll(void *);
int32_t kiln_callback(void *, int64_t, int64_t *), kiln_branches(void *, int64_t, int64_t, int64_t *);

enum { LAUNCH, ARENA, CHECK, ENDLESS, ALLOCATE, BRANCHES, HOST };

/* y[i] += x[i] + weight, by way of scratch. A task that runs twice, or never, shows in y. */
int32_t kiln_kernel(int64_t kernel, int64_t *args, int64_t begin, int64_t end, void *scratch) {
    const int64_t *x = (int64_t *)args[0], *weight = (int64_t *)args[2];
    int64_t *y = (int64_t *)args[1];
    volatile int64_t *staging = scratch;
    for (int64_t i = begin; i < end; i++) {
        if (x[i] < 0) return -x[i];
        *staging = x[i];
        y[i] += *staging + *weight;
    }
    return (int64_t)scratch % 64;
}

static int32_t launch(void *c, int64_t *x, int64_t *y, void *weights, int64_t n, int64_t cycles) {
    int64_t args[] = {2 * n, 16 * n, (int64_t)x, (int64_t)y, (int64_t)weights};
    return kiln_launch(c, 0, 0, args + 2, n, cycles, 8);
}

/* Each x[i] frees, makes or grows one of 16 blocks. y[i] counts the damage seen at that step. */
static int32_t churn(void *c, int64_t *x, int64_t *y, int64_t n) {
    unsigned char *blocks[16] = {0};
    int64_t sizes[16] = {0};
    for (int64_t i = 0; i < n; i++) {
        int64_t slot = x[i] % 16, size = x[i] / 32, kept = 0;
        for (int64_t j = 0; j < sizes[slot]; j++) y[i] += blocks[slot][j] != slot;
        if (x[i] & 16) {
            kept = sizes[slot] < size ? sizes[slot] : size;
            blocks[slot] = kiln_reserve(c, blocks[slot], kept, size);
        } else {
            kiln_free(c, blocks[slot]);
            blocks[slot] = kiln_alloc(c, size);
        }
        if (!blocks[slot]) return 1;
        y[i] += (int64_t)blocks[slot] % 64;
        memset(blocks[slot] + kept, slot, size - kept);
        sizes[slot] = size;
    }
    return 0;
}

static int32_t endless(void *c) {
    while (!kiln_poll(c)) continue;
    return 1;
}

/* The frame is x, y, weights, n and the number of branches, each of which takes a part. */
int32_t kiln_branch(void *c, int64_t branch, int64_t *f) {
    int64_t begin = f[3] * (branch - 10) / f[4], end = f[3] * (branch - 9) / f[4];
    if (!f[3]) return branch == 10 ? 0 : endless(c);
    return launch(c, (int64_t *)f[0] + begin, (int64_t *)f[1] + begin, (void *)f[2], end - begin, 1 << 20);
}

/* Inputs: x[n], and control[3], which holds a mode and two numbers. Output: y[n]. */
int32_t kiln_main(void *c, int64_t *args, void *weights) {
    int64_t *x = (int64_t *)args[0], n = args[1], *control = (int64_t *)args[2];
    int64_t a = control[1], b = control[2], *y = kiln_output(c, 0, 8 * n);
    if (!y) return 1;
    memset(y, 0, 8 * n);
    args[4] = (int64_t)y;
    args[5] = n;
    switch (control[0]) {
    case LAUNCH:
        for (int64_t i = 0; i < a; i++)
            if (launch(c, x, y, weights, n, b)) return 1;
        return 0;
    case ARENA: return churn(c, x, y, n);
    case CHECK: return kiln_fail(c, 0, a, b);
    case ENDLESS: return endless(c);
    case ALLOCATE: {
        void *block = kiln_alloc(c, a);
        if (block) memset(block, 1, b);
        return !block;
    }
    case BRANCHES: return kiln_branches(c, 10, a, (int64_t[]){(int64_t)x, (int64_t)y, (int64_t)weights, n, a});
    default: {
        int64_t host[] = {(int64_t)x, n, 0, 0};
        if (kiln_callback(c, 1, host)) return 1;
        memcpy(y, (void *)host[2], 8 * (host[3] < n ? host[3] : n));
        return 0;
    }
    }
}
