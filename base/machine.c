#include "base/machine.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

// The rest of the first line that holds `key`, as a new string. Empty if there is none.
static char *read_after(const char *folder, const char *name, const char *key) {
  char *path = format_string("%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  free(path);
  char line[PATH_MAX];
  const char *found = NULL;
  while (file && !found && fgets(line, sizeof line, file)) found = strstr(line, key);
  if (file) fclose(file);
  const char *rest = found ? found + strlen(key) : "";
  return duplicate(rest, strcspn(rest, "\n"));
}

// The positive number after `key`, or else NaN, which `fmin` ignores. That covers each way in which
// a cgroup says "no limit": "max", -1, or a missing file.
static double read_number(const char *folder, const char *name, const char *key) {
  char *text = read_after(folder, name, key);
  double number = strtod(text, NULL);
  free(text);
  return number > 0 ? number : NAN;
}

// The smallest `limit` of the process's cgroup and its ancestors. `key` picks the hierarchy's line
// in /proc/self/cgroup.
static double tightest(const char *root, const char *key, double (*limit)(const char *folder)) {
  char *group = read_after("/proc/self", "cgroup", key);
  char *folder = format_string("%s%s/", root, group);
  double least = NAN;
  for (char *slash; (slash = strrchr(folder + strlen(root), '/'));) {
    *slash = '\0';
    least = fmin(least, limit(folder));
  }
  free(folder);
  free(group);
  return least;
}

static double cores_v1(const char *folder) {
  return read_number(folder, "cpu.cfs_quota_us", "") / read_number(folder, "cpu.cfs_period_us", "");
}

static double cores_v2(const char *folder) {
  return read_number(folder, "cpu.max", "") / read_number(folder, "cpu.max", " ");
}

// Shared memory can't be reclaimed as the page cache can.
static double bytes_v1(const char *folder) {
  return read_number(folder, "memory.limit_in_bytes", "") -
         read_number(folder, "memory.stat", "total_rss ") -
         fmax(read_number(folder, "memory.stat", "total_shmem "), 0);
}

static double bytes_v2(const char *folder) {
  return read_number(folder, "memory.max", "") - read_number(folder, "memory.stat", "anon ") -
         fmax(read_number(folder, "memory.stat", "shmem "), 0);
}

int machine_cores(void) {
  cpu_set_t allowed;
  double cores = sched_getaffinity(0, sizeof allowed, &allowed) ? NAN : CPU_COUNT(&allowed);
  cores = fmin(cores, tightest("/sys/fs/cgroup", "0::", cores_v2));
  cores = fmin(cores, tightest("/sys/fs/cgroup/cpu", ":cpu:", cores_v1));
  cores = fmin(cores, tightest("/sys/fs/cgroup/cpu", ":cpu,cpuacct:", cores_v1));
  return (int)fmax(cores, 1);
}

size_t machine_available_bytes(void) {
  double bytes = 1024 * read_number("/proc", "meminfo", "MemAvailable:");
  bytes = fmin(bytes, tightest("/sys/fs/cgroup", "0::", bytes_v2));
  bytes = fmin(bytes, tightest("/sys/fs/cgroup/memory", ":memory:", bytes_v1));
  return (size_t)fmax(bytes, 0);
}
