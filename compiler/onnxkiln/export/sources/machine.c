/* What this process may use of the machine, by the rules of onnxkiln_runtime.cpu. */
#include "support.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>

/* How many of a file's first two words are numbers. */
static int read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%lld %lld", first, second);
    fclose(file);
    return count;
}

static int64_t cores_allowed_by(const char *group) {
    long long quota, period, unused;
    bool found = read_numbers(group, "cpu.max", &quota, &period) == 2 ||
                 (read_numbers(group, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                  read_numbers(group, "cpu.cfs_period_us", &period, &unused) == 1);
    return found && quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

/* The least of the quotas of the cgroups that `groups` lists, and of their ancestors. */
int64_t cpu_quota(const char *groups, const char *root) {
    FILE *file = fopen(groups, "re");
    char line[PATH_MAX], folder[PATH_MAX + 256];
    int64_t cores = INT_MAX;
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        while (path) {
            snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, path);
            cores = smaller(cores, cores_allowed_by(folder));
            char *slash = strrchr(path, '/');
            if (!slash) break;
            *slash = 0;
        }
    }
    if (file) fclose(file);
    return cores;
}

int64_t usable_cpus(void) {
    cpu_set_t cpus;
    int64_t count = sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);
    return smaller(count, cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
}
