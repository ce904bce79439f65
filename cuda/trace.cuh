#pragma once
// TUNE: temporary
#include <cuda_runtime.h>
#include <vector>
struct TraceEntry {
  unsigned long long before, after;
  unsigned x, y, z, threads;
};
struct TraceLog {
  unsigned count;
  unsigned pad;
  TraceEntry entries[1 << 16];
};
static __constant__ TraceLog *trace_log;
inline std::vector<void (*)(TraceLog *)> &trace_setters() {
  static std::vector<void (*)(TraceLog *)> all;
  return all;
}
static int trace_registered = (trace_setters().push_back([](TraceLog *log) {
  cudaMemcpyToSymbol(trace_log, &log, sizeof log);
}),
                               0);
__device__ inline unsigned long long trace_now() {
  unsigned long long t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}
#define TRACE_BEFORE unsigned long long before_ = trace_now();
#define TRACE_AFTER                                                                                \
  if (trace_log && (blockIdx.x | blockIdx.y | blockIdx.z) == 0 && threadIdx.x == blockDim.x - 1) { \
    unsigned long long after_ = trace_now();                                                       \
    trace_log->entries[atomicAdd(&trace_log->count, 1) & 0xffff] = {                               \
        before_, after_, gridDim.x, gridDim.y, gridDim.z, blockDim.x};                             \
  }
