#include "cpu/cpu.h"

#include <stdio.h>
#include <string.h>

#include "base/machine.h"
#include "base/numbers.h"
#include "cpu/operations.h"

enum { ALIGNMENT = 64, STEP_TOKENS = 256 };

static void destroy(backend *device) {
  cpu_backend *self = cpu_of(device);
  team_destroy(self->team);
  for (size_t i = 0; i < self->allocations.count; i++) free(self->allocations.items[i]);
  free(self->allocations.items);
  free(self);
}

// Other programs share this memory, so half is left to them.
static size_t free_bytes(backend *device) {
  (void)device;
  return machine_available_bytes() / 2;
}

static size_t used_bytes(backend *device) {
  return cpu_of(device)->used_bytes;
}

// The system commits a large allocation page by page, as it is first written.
static status allocate_memory(backend *device, size_t size_bytes, void **out) {
  cpu_backend *self = cpu_of(device);
  if (posix_memalign(out, ALIGNMENT, size_bytes)) {
    return failure(STATUS_RESOURCE_EXHAUSTED, "no room for %.3g GB in memory", 1e-9 * size_bytes);
  }
  ARRAY_PUSH(&self->allocations, *out);
  self->used_bytes += size_bytes;
  return ok();
}

// Host memory does not count as used, just as on a GPU.
static status allocate_host(backend *device, size_t size_bytes, void **out) {
  TRY(allocate_memory(device, size_bytes, out));
  cpu_of(device)->used_bytes -= size_bytes;
  return ok();
}

static void copy(backend *device, void *to, const void *from, size_t size_bytes) {
  (void)device;
  memcpy(to, from, size_bytes);
}

static void fill(backend *device, void *to, int byte, size_t size_bytes) {
  (void)device;
  memset(to, byte, size_bytes);
}

// There is no queue, so nothing to prepare, record or wait for.

// `cpu_place` has read the weights already.
static status finish_placing(backend *device, matrix *const *matrices, int count,
                             status (*meanwhile)(void *context), void *context) {
  (void)device, (void)matrices, (void)count;
  return meanwhile ? meanwhile(context) : ok();
}

static status reserve(backend *device, const any_op *ops, int count) {
  (void)device, (void)ops, (void)count;
  return ok();
}

static size_t reserve_bytes(backend *device, const any_op *ops, int count) {
  (void)device, (void)ops, (void)count;
  return 0;
}

static void load_kernels(backend *device, const any_op *ops, int count) {
  (void)device, (void)ops, (void)count;
}

static void run(backend *device, const any_op *ops, int count, uint64_t graph_key) {
  (void)graph_key;
#define RUN(KIND, name)            \
  case OP_##KIND:                  \
    cpu_##name(device, &op->name); \
    break;
  for (const any_op *op = ops; op < ops + count; op++) {
    switch (op->kind) { FOR_EACH_OP(RUN) }
  }
}

static status copy_aside(backend *device, copy_direction direction, const copy_op *copies,
                         int count) {
  (void)direction;
  for (int i = 0; i < count; i++) cpu_copy(device, &copies[i]);
  return ok();
}

static void record_event(backend *device, int event) {
  (void)device, (void)event;
}

static status wait_for_event(backend *device, int event) {
  (void)device, (void)event;
  return ok();
}

cpu_level cpu_best_level(void) {
  if (!__builtin_cpu_supports("x86-64-v3")) return CPU_BASELINE;  // AVX2, FMA and F16C
  bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? CPU_AVX512 : CPU_AVX2;
}

backend *cpu_backend_create_with(cpu_level level, int threads) {
  static const kernels *const LEVELS[] = {&kernels_baseline, &kernels_avx2, &kernels_avx512};
  cpu_backend *self = NEW(cpu_backend);
  self->kernels = LEVELS[level];
  self->team = team_create(threads);
  self->interface = (backend){
      .operand_bytes = sizeof(float),
      .queue_depth = 1,
      .step_tokens = STEP_TOKENS,
      .balanced_rows = 16,
      .destroy = destroy,
      .free_bytes = free_bytes,
      .used_bytes = used_bytes,
      .allocate = allocate_memory,
      .allocate_host = allocate_host,
      .place = cpu_place,
      .finish_placing = finish_placing,
      .reserve = reserve,
      .reserve_bytes = reserve_bytes,
      .load_kernels = load_kernels,
      .run = run,
      .upload = copy,
      .download = copy,
      .fill = fill,
      .copy_aside = copy_aside,
      .record_event = record_event,
      .wait = wait_for_event,
  };
  snprintf(self->interface.name, sizeof self->interface.name, "the CPU (%d thread%s, %s)", threads,
           threads == 1 ? "" : "s", self->kernels->name);
  return &self->interface;
}

backend *cpu_backend_create_among(int sharers) {
  return cpu_backend_create_with(cpu_best_level(), MAX(machine_cores() / sharers, 1));
}

backend *cpu_backend_create(void) {
  return cpu_backend_create_among(1);
}
