// The backend's table: the device, its memory, its queue and its graphs.
#include <cudaTypedefs.h>
#include <stdio.h>

#include <algorithm>

#include "cuda/gpu.cuh"
#include "cuda/linear/blas.cuh"

namespace {

// Left free for what the driver allocates later: kernels as they load, and graphs.
constexpr size_t kDriverBytes = size_t{3} << 29;

// Larger steps take so long that launching their kernels one by one hides behind them.
constexpr int kGraphTokenLimit = 32;

// For a block on Ada. Hopper keeps to it while it tests the other cards' kernels.
constexpr int kLeastSharedBytes = 99 << 10;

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
  for (cudaEvent_t event : gpu.events) {
    if (event) cudaEventDestroy(event);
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
  for (auto part : {reserve_add_norm, reserve_route, reserve_linear, reserve_attend, reserve_refine,
                    reserve_sample}) {
    TRY(part(enter(self), *limits));
  }
  return ok();
}

void copy(backend *self, void *to, const void *from, size_t size_bytes) {
  Gpu &gpu = enter(self);
  gpu.check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, gpu.stream), "copying");
}

struct ReportArguments {
  uint8_t *to_host;
  const uint8_t *from;
  size_t size_bytes;
};

__global__ void report_kernel(const ReportArguments in) {
  await_inputs();
  for (size_t i = threadIdx.x; i < in.size_bytes; i += blockDim.x) in.to_host[i] = in.from[i];
}

// A kernel writes a decode step's few results itself. Handing the queue to the DMA engine and back
// would put 15 microseconds between steps.
void download(backend *self, void *to_host, const void *from, size_t size_bytes) {
  constexpr size_t kFewBytes = 4096;
  Gpu &gpu = enter(self);
  if (size_bytes > kFewBytes || !std::ranges::count(gpu.host_allocations, to_host)) {
    return copy(self, to_host, from, size_bytes);
  }
  gpu.launch(report_kernel, {dim3(1), 256},
             {static_cast<uint8_t *>(to_host), static_cast<const uint8_t *>(from), size_bytes});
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

void record_event(backend *self, int index) {
  Gpu &gpu = enter(self);
  gpu.check(cudaEventRecord(gpu.events[index], gpu.stream), "marking the queue");
}

status wait(backend *self, int index) {
  Gpu &gpu = enter(self);
  gpu.check(cudaEventSynchronize(gpu.events[index]), "running a step");
  return with_context(gpu.first_failure, "%s", gpu.name);
}

template <auto kRun, class... Ops>
auto operation(backend *self, const Ops *...ops) {
  return kRun(enter(self), *ops...);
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
  gpu.shared_bytes = card.sharedMemPerBlockOptin;
  TRY(cuda_status(cudaSetDevice(gpu.ordinal), "starting it"));
  gpu.blas = std::make_shared<Blas>(gpu.ordinal);

  cudaFuncAttributes probe;
  TRY(cuda_status(cudaFuncGetAttributes(&probe, probe_kernel), "loading kernels"));
  gpu.hopper = probe.ptxVersion >= 90;
  if (card.major == 9 && !gpu.hopper) gpu.shared_bytes = kLeastSharedBytes;
  TRY(cuda_status(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking),
                  "making a stream"));
  gpu.queue = gpu.stream;
  for (cudaEvent_t &event : gpu.events) {
    TRY(cuda_status(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event"));
  }
  return ok();
}

}  // namespace

void Gpu::launch_untyped(const void *kernel, LaunchShape shape, void *arguments) {
  if (prepared_kernels.insert(kernel).second) {
    // Kernels share a multiprocessor only if they split its L1 alike.
    int carveout = shape.decodes ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault;
    cudaFuncAttributes own = {};
    check(cudaFuncGetAttributes(&own, kernel), "loading a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout),
          "preparing a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes - own.sharedSizeBytes),
          "preparing a kernel");
  }
  spare_bytes = 0;
  cudaLaunchAttribute ways[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                {cudaLaunchAttributeClusterDimension}};
  ways[0].val.programmaticStreamSerializationAllowed = 1;
  ways[1].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  cudaLaunchConfig_t config = {shape.grid,
                               dim3(shape.threads),
                               size_t(shape.shared_bytes),
                               stream,
                               ways,
                               hopper ? 1U + (shape.cluster > 1) : 0U};
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
}

CUtensorMap Gpu::describe(const void *numbers, const TensorShape &shape) {
  static auto encode = [&] {
    void *function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map = {};
  if (!encode ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void *>(numbers), shape.sizes,
             shape.stride_bytes, shape.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             shape.swizzled ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    check(cudaErrorInvalidValue, "describing a tensor to TMA");
  }
  return map;
}

int cuda_device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

status cuda_backend_create(int device, backend **out) {
  Gpu *gpu = new Gpu{{
      .operand_bytes = CUDA_OPERAND_BYTES,
      .queue_depth = CUDA_QUEUE_DEPTH,
      .step_tokens = CUDA_STEP_TOKENS,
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
      .download = download,
      .fill = fill,
      .replay = replay,
      .record_event = record_event,
      .wait = wait,
      .embed = operation<run_embed>,
      .add_norm = operation<run_add_norm>,
      .route = operation<run_route>,
      .linear = operation<run_linear>,
      .attend = operation<run_attend>,
      .refine = operation<run_refine>,
      .sample = operation<run_sample>,
      .add_norm_route = operation<run_add_norm_route>,
      .combine_experts = operation<run_combine_experts>,
      .sharded_sample = operation<run_sharded_sample>,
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
