#include "cpu/cpu.h"

#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/machine.h"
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

static void copy(backend *device, void *to, const void *from, size_t size_bytes) {
  (void)device;
  memcpy(to, from, size_bytes);
}

static void fill(backend *device, void *to, int byte, size_t size_bytes) {
  (void)device;
  memset(to, byte, size_bytes);
}

// There is no queue, so nothing to prepare, record or wait for.

static status reserve(backend *device, const backend_limits *limits) {
  (void)device, (void)limits;
  return ok();
}

static void replay(backend *device, int tokens, int variant, void (*record)(void *context),
                   void *context) {
  (void)device, (void)tokens, (void)variant;
  record(context);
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
      .destroy = destroy,
      .free_bytes = free_bytes,
      .used_bytes = used_bytes,
      .allocate = allocate_memory,
      .allocate_host = allocate_memory,
      .place = cpu_place,
      .reserve = reserve,
      .upload = copy,
      .download = copy,
      .fill = fill,
      .replay = replay,
      .record_event = record_event,
      .wait = wait_for_event,
      .embed = cpu_embed,
      .add_norm = cpu_add_norm,
      .route = cpu_route,
      .linear = cpu_linear,
      .attend = cpu_attend,
      .refine = cpu_refine,
      .sample = cpu_sample,
      .combine_experts = cpu_combine_experts,
      .sharded_sample = cpu_sharded_sample,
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
