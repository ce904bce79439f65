// The backend's table: the device, its memory, its queue and its graphs.
#include <stdio.h>

#include "cuda/gpu.cuh"
#include "cuda/linear/blas.cuh"

namespace {

// Left free for what the driver allocates later: kernels as they load, and graphs.
constexpr size_t kDriverBytes = size_t{3} << 29;

// Larger steps take so long that launching their kernels one by one hides behind them.
constexpr int kGraphTokenLimit = 32;

// Kernels share a multiprocessor only if they split its L1 alike, so those of a decode step ask for
// the same part of it as shared memory. The rest holds loads in flight.
constexpr int kSharedPercent = 44;

// The current device belongs to a thread, and a backend may pass from one thread to another.
Gpu &enter(backend *self) {
  Gpu &gpu = *static_cast<Gpu *>(self);
  gpu.check(cudaSetDevice(gpu.ordinal), "selecting the device");
  return gpu;
}

void destroy(backend *self) {
  Gpu &gpu = enter(self);
  cudaDeviceSynchronize();
  for (auto [key, graph] : gpu.graphs) cudaGraphExecDestroy(graph);
  for (void *memory : gpu.allocations) cudaFree(memory);
  for (void *memory : gpu.host_allocations) cudaFreeHost(memory);
  for (cudaEvent_t mark : gpu.marks) {
    if (mark) cudaEventDestroy(mark);
  }
  if (gpu.stream) cudaStreamDestroy(gpu.stream);
  delete &gpu;
}

size_t free_bytes(backend *self) {
  size_t free = 0;
  size_t total = 0;
  Gpu &gpu = enter(self);
  gpu.check(cudaMemGetInfo(&free, &total), "asking for free memory");
  return free - MIN(free, kDriverBytes);
}

size_t used_bytes(backend *self) {
  return enter(self).allocated_bytes;
}

status allocate(backend *self, size_t size_bytes, void **out) {
  Gpu &gpu = enter(self);
  TRY(with_context(cuda_status(cudaMalloc(out, MAX(size_bytes, 1)), gpu.name),
                   "taking %.3g GB beyond the %.3g GB held", 1e-9 * size_bytes,
                   1e-9 * gpu.allocated_bytes));
  gpu.allocations.push_back(*out);
  gpu.allocated_bytes += size_bytes;
  return ok();
}

status allocate_host(backend *self, size_t size_bytes, void **out) {
  Gpu &gpu = enter(self);
  TRY(cuda_status(cudaMallocHost(out, size_bytes), "pinning host memory"));
  gpu.host_allocations.push_back(*out);
  return ok();
}

status place(backend *self, matrix *const *matrices, int count) {
  return place_matrices(enter(self), matrices, count);
}

status place_offloaded(backend *self, const model_description *model, size_t size_bytes) {
  return place_and_offload(enter(self), *model, size_bytes);
}

status reserve(backend *self, const backend_limits *limits) {
  for (auto part : {reserve_join, reserve_route, reserve_linear, reserve_attend, reserve_refine,
                    reserve_sample}) {
    TRY(part(enter(self), *limits));
  }
  return ok();
}

void copy(backend *self, void *to, const void *from, size_t size_bytes) {
  Gpu &gpu = enter(self);
  gpu.check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, gpu.stream), "copying");
}

void fill(backend *self, void *to, int byte, size_t size_bytes) {
  Gpu &gpu = enter(self);
  gpu.check(cudaMemsetAsync(to, byte, size_bytes, gpu.stream), "filling memory");
}

cudaGraphExec_t capture(Gpu &gpu, void (*record)(void *), void *context) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  gpu.check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeRelaxed), "starting a graph");
  record(context);
  gpu.check(cudaStreamEndCapture(gpu.stream, &graph), "ending a graph");
  gpu.check(cudaGraphInstantiate(&executable, graph), "preparing a graph");
  cudaGraphDestroy(graph);
  return executable;
}

void replay(backend *self, int tokens, int variant, void (*record)(void *), void *context) {
  if (tokens > kGraphTokenLimit) return record(context);
  Gpu &gpu = enter(self);
  auto [entry, is_new] = gpu.graphs.try_emplace(variant * kGraphTokenLimit + tokens);
  if (is_new) entry->second = capture(gpu, record, context);
  gpu.check(cudaGraphLaunch(entry->second, gpu.stream), "launching a graph");
}

void mark(backend *self, int index) {
  Gpu &gpu = enter(self);
  gpu.check(cudaEventRecord(gpu.marks[index], gpu.stream), "marking the queue");
}

status wait(backend *self, int index) {
  Gpu &gpu = enter(self);
  gpu.check(cudaEventSynchronize(gpu.marks[index]), "running a step");
  return with_context(gpu.first_failure, "%s", gpu.name);
}

template <auto kRun, class Op>
void operation(backend *self, const Op *op) {
  kRun(enter(self), *op);
}

// Never launched: its attributes tell which of the compiled architectures the driver chose.
__global__ void probe_kernel() {}

status start(Gpu &gpu) {
  cudaDeviceProp card;
  TRY(cuda_status(cudaGetDeviceProperties(&card, gpu.ordinal), "finding it"));
  if (card.major < 8) {
    return failure(STATUS_FAILED_PRECONDITION,
                   "the %s has compute capability %d.%d, and Sheaf needs 8.0 (Ampere) or later",
                   card.name, card.major, card.minor);
  }
  snprintf(gpu.name, sizeof gpu.name, "GPU %d (%.64s)", gpu.ordinal, card.name);
  gpu.multiprocessors = card.multiProcessorCount;
  TRY(cuda_status(cudaSetDevice(gpu.ordinal), "starting it"));
  gpu.blas = std::make_shared<Blas>(gpu.ordinal);

  cudaFuncAttributes probe;
  TRY(cuda_status(cudaFuncGetAttributes(&probe, probe_kernel), "loading kernels"));
  gpu.dependent_launch = probe.ptxVersion >= 90;
  TRY(cuda_status(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking),
                  "making a stream"));
  gpu.queue = gpu.stream;
  for (cudaEvent_t &event : gpu.marks) {
    TRY(cuda_status(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event"));
  }
  return ok();
}

}  // namespace

void Gpu::launch_untyped(const void *kernel, LaunchShape shape, void *arguments) {
  if (prepared_kernels.insert(kernel).second) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               shape.decodes ? kSharedPercent : cudaSharedmemCarveoutDefault),
          "preparing a kernel");
    // A kernel that takes more than the default limit always takes the same.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               MAX(shape.shared_bytes, 48 << 10)),
          "preparing a kernel");
  }
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {
      shape.grid, dim3(shape.threads),       size_t(shape.shared_bytes), stream,
      &early,     dependent_launch ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
}

int cuda_device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

status cuda_backend_create(int device, backend **out) {
  Gpu *gpu = new Gpu{{
      .operand_bytes = sizeof(bf16),
      .queue_depth = 2,
      .step_tokens = 4096,
      .scans_faster = true,
      .destroy = destroy,
      .free_bytes = free_bytes,
      .used_bytes = used_bytes,
      .allocate = allocate,
      .allocate_host = allocate_host,
      .place = place,
      .place_offloaded = place_offloaded,
      .reserve = reserve,
      .upload = copy,
      .download = copy,
      .fill = fill,
      .replay = replay,
      .mark = mark,
      .wait = wait,
      .embed = operation<run_embed>,
      .join = operation<run_join>,
      .route = operation<run_route>,
      .linear = operation<run_linear>,
      .attend = operation<run_attend>,
      .refine = operation<run_refine>,
      .sample = operation<run_sample>,
      .blend = operation<run_blend>,
      .vote = operation<run_vote>,
  }};
  gpu->ordinal = device;
  status result = with_context(start(*gpu), "GPU %d", device);
  if (result.code != STATUS_OK) {
    destroy(gpu);
    gpu = nullptr;
  }
  *out = gpu;
  return result;
}
