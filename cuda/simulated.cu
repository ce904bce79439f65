// A backend for a card that isn't there. It counts memory and makes plans, and computes nothing.
#include <stdio.h>

#include "cuda/gpu.cuh"

namespace {

struct Simulated : Gpu {
  size_t memory_bytes = 0;
  uintptr_t next_address = uintptr_t{1} << 40;
};

Simulated &simulated(backend *self) {
  return *static_cast<Simulated *>(self);
}

status allocate(backend *self, size_t size_bytes, void **out) {
  Simulated &gpu = simulated(self);
  size_t taken_bytes = allocation_bytes(size_bytes);
  *out = reinterpret_cast<void *>(gpu.next_address);
  gpu.next_address += taken_bytes;
  gpu.allocated_bytes += gpu.allocations[*out] = taken_bytes;
  return ok();
}

size_t free_bytes(backend *self) {
  const Simulated &gpu = simulated(self);
  return gpu.memory_bytes - MIN(gpu.memory_bytes, gpu.allocated_bytes + gpu.driver_bytes);
}

status allocate_host(backend *self, size_t size_bytes, void **out) {
  simulated(self).host_allocations.push_back(*out = calloc(size_bytes, 1));
  return ok();
}

void destroy(backend *self) {
  for (void *memory : simulated(self).host_allocations) free(memory);
  delete &simulated(self);
}

void plan_only(backend *self, const any_op *ops, int count) {
  simulated(self).plan({ops, size_t(count)});
}

}  // namespace

status cuda_simulated_backend_create(const cuda_card *card, size_t memory_bytes, backend **out) {
  Simulated *gpu = new Simulated{{gpu_table(), {*card}, -1}, memory_bytes};
  snprintf(gpu->name, sizeof gpu->name, "a simulated GPU");
  gpu->destroy = destroy;
  gpu->free_bytes = free_bytes;
  gpu->allocate = allocate;
  gpu->allocate_host = allocate_host;
  gpu->place = [](backend *self, matrix *const *matrices, int count) {
    return allocate_matrices(simulated(self), {matrices, size_t(count)});
  };
  gpu->finish_placing = [](backend *, matrix *const *, int, status (*meanwhile)(void *),
                           void *context) { return meanwhile ? meanwhile(context) : ok(); };
  gpu->place_offloaded = nullptr;
  gpu->reserve = [](backend *self, const any_op *ops, int count) {
    return reserve_buffers(simulated(self), {ops, size_t(count)});
  };
  gpu->load_kernels = plan_only;
  gpu->run = [](backend *self, const any_op *ops, int count, uint64_t) {
    plan_only(self, ops, count);
  };
  gpu->upload = gpu->download = [](backend *, void *, const void *, size_t) {};
  gpu->fill = [](backend *, void *, int, size_t) {};
  gpu->record_event = [](backend *, int) {};
  gpu->wait = [](backend *self, int) { return simulated(self).first_failure; };
  *out = gpu;
  return ok();
}
