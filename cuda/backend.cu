// The backend's table: the device, its memory and its queues.
#include <stdio.h>

#include <algorithm>

#include "cuda/gpu.cuh"
#include "cuda/linear/blas.cuh"

namespace {

// On an H200 with driver 580, a process's context takes about 520 MB. Kernels as they load,
// cuBLASLt, graphs and the weights on their way in take up to 384 MB more, which is left free.
constexpr size_t kLaterDriverBytes = size_t{384} << 20;
constexpr size_t kDriverBytes = (size_t{512} << 20) + kLaterDriverBytes;

// The most shared memory for a block on Ada. A Hopper card is held to it when it runs the other
// cards' kernels, in tests.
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
  drop_graphs(gpu);
  for (auto [memory, size_bytes] : gpu.allocations) cudaFree(memory);
  for (void *memory : gpu.host_allocations) cudaFreeHost(memory);
  for (cudaEvent_t event : gpu.events) {
    if (event) cudaEventDestroy(event);
  }
  for (cudaEvent_t event : gpu.copy_events) {
    if (event) cudaEventDestroy(event);
  }
  for (cudaStream_t stream : {gpu.stream, gpu.copy_streams[TO_HOST], gpu.copy_streams[TO_DEVICE]}) {
    if (stream) cudaStreamDestroy(stream);
  }
  delete &gpu;
}

size_t free_bytes(backend *self) {
  size_t free = 0;
  size_t total = 0;
  Gpu &gpu = enter(self);
  gpu.check(cudaMemGetInfo(&free, &total), "asking for free memory");
  return free - MIN(free, kLaterDriverBytes);
}

size_t used_bytes(backend *self) {
  return static_cast<Gpu *>(self)->allocated_bytes;
}

status allocate(backend *self, size_t size_bytes, void **out) {
  Gpu &gpu = enter(self);
  TRY(with_context(cuda_status(cudaMalloc(out, MAX(size_bytes, 1)), gpu.name),
                   "taking %.3g GB beyond the %.3g GB held", 1e-9 * size_bytes,
                   1e-9 * gpu.allocated_bytes));
  gpu.allocated_bytes += gpu.allocations[*out] = allocation_bytes(size_bytes);
  return ok();
}

status allocate_host(backend *self, size_t size_bytes, void **out) {
  Gpu &gpu = enter(self);
  TRY(cuda_status(cudaMallocHost(out, size_bytes), "pinning host memory"));
  gpu.host_allocations.push_back(*out);
  return ok();
}

status place(backend *self, matrix *const *matrices, int count) {
  return allocate_matrices(enter(self), {matrices, size_t(count)});
}

status finish_placing(backend *self, matrix *const *matrices, int count,
                      status (*meanwhile)(void *context), void *context) {
  return read_matrices(enter(self), {matrices, size_t(count)},
                       [&] { return meanwhile ? meanwhile(context) : ok(); });
}

status place_offloaded(backend *self, const expert_banks *layers, int count, size_t size_bytes) {
  return place_and_offload(enter(self), {layers, size_t(count)}, size_bytes);
}

status reserve(backend *self, const any_op *ops, int count) {
  return reserve_buffers(enter(self), {ops, size_t(count)});
}

size_t reserve_bytes(backend *self, const any_op *ops, int count) {
  size_t total = 0;
  for (size_t size_bytes :
       plan_ops(static_cast<Gpu *>(self)->card, {}, {ops, size_t(count)}).buffer_bytes) {
    total += size_bytes;
  }
  return total;
}

void load_kernels(backend *self, const any_op *ops, int count) {
  load_kernels_of(enter(self), {ops, size_t(count)});
}

void run(backend *self, const any_op *ops, int count, uint64_t graph_key) {
  run_ops(enter(self), {ops, size_t(count)}, graph_key);
}

void copy(backend *self, void *to, const void *from, size_t size_bytes) {
  Gpu &gpu = enter(self);
  gpu.check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, gpu.stream), "copying");
}

__global__ void fetch_kernel(uint32_t *to, const uint32_t *from, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    to[i] = from[i];
  }
}

// A kernel fetches a step's arrays from pinned memory itself. The DMA engine takes copies in turn,
// and may be busy with the host tier's, which cost running streams 3% on an H200.
void upload(backend *self, void *to, const void *from_host, size_t size_bytes) {
  constexpr int kThreads = 256, kMostBlocks = 64;
  Gpu &gpu = enter(self);
  size_t words = size_bytes / sizeof(uint32_t);
  if (!words || size_bytes % sizeof(uint32_t) ||
      !std::ranges::count(gpu.host_allocations, from_host)) {
    return copy(self, to, from_host, size_bytes);
  }
  fetch_kernel<<<MIN(DIVIDE_UP(words, kThreads), kMostBlocks), kThreads, 0, gpu.stream>>>(
      static_cast<uint32_t *>(to), static_cast<const uint32_t *>(from_host), words);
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
// would put 15 microseconds between steps on an H100.
void download(backend *self, void *to_host, const void *from, size_t size_bytes) {
  constexpr size_t kFewBytes = 4096;
  Gpu &gpu = enter(self);
  if (size_bytes > kFewBytes || !std::ranges::count(gpu.host_allocations, to_host)) {
    return copy(self, to_host, from, size_bytes);
  }
  Planner planner = {gpu.card, {}, gpu.resources};
  gpu.queue_launch(planner.launch(
      report_kernel, {dim3(1), 256},
      {static_cast<uint8_t *>(to_host), static_cast<const uint8_t *>(from), size_bytes}));
}

void fill(backend *self, void *to, int byte, size_t size_bytes) {
  Gpu &gpu = enter(self);
  gpu.check(cudaMemsetAsync(to, byte, size_bytes, gpu.stream), "filling memory");
}

// `copy_aside`, `pin` and `unpin` run on other threads, so they leave `first_failure` alone.

// The driver serves no other thread while it queues a call's copies, so each call has few.
status copy_aside(backend *self, copy_direction direction, const copy_op *copies, int count) {
  // With 4,096, restoring a long session takes 10 ms longer on an H200.
  constexpr int kCopiesInCall = 64;
  const Gpu &gpu = *static_cast<Gpu *>(self);
  TRY(cuda_status(cudaSetDevice(gpu.ordinal), "selecting the device"));
  std::vector<void *> to;
  std::vector<const void *> from;
  std::vector<size_t> sizes;
  for (const copy_op &own : std::span(copies, count)) {
    to.push_back(own.to), from.push_back(own.from), sizes.push_back(own.size_bytes);
  }
  // The flag keeps them on the DMA engines, off the multiprocessors.
  cudaMemcpyAttributes how = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                              .flags = cudaMemcpyFlagPreferOverlapWithCompute};
  cudaStream_t stream = gpu.copy_streams[direction];
  for (int at = 0; at < count; at += kCopiesInCall) {
    size_t first = 0;
    TRY(cuda_status(cudaMemcpyBatchAsync(&to[at], &from[at], &sizes[at],
                                         MIN(count - at, kCopiesInCall), &how, &first, 1, stream),
                    "copying pages"));
  }
  TRY(cuda_status(cudaEventRecord(gpu.copy_events[direction], stream), "marking a queue"));
  return cuda_status(cudaEventSynchronize(gpu.copy_events[direction]), "copying pages");
}

status pin(backend *self, void *memory, size_t size_bytes) {
  TRY(cuda_status(cudaSetDevice(static_cast<Gpu *>(self)->ordinal), "selecting the device"));
  return cuda_status(cudaHostRegister(memory, size_bytes, cudaHostRegisterDefault),
                     "pinning host memory");
}

void unpin(backend *self, void *memory) {
  cudaSetDevice(static_cast<Gpu *>(self)->ordinal);
  cudaHostUnregister(memory);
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

// Never launched: its attributes tell which of the compiled architectures the driver chose.
__global__ void probe_kernel() {}

status start(Gpu &gpu) {
  TRY(cuda_select_device(gpu.ordinal));
  cudaDeviceProp card;
  TRY(cuda_status(cudaGetDeviceProperties(&card, gpu.ordinal), "finding it"));
  snprintf(gpu.name, sizeof gpu.name, "GPU %d (%.64s)", gpu.ordinal, card.name);
  gpu.card.multiprocessors = card.multiProcessorCount;
  gpu.card.shared_bytes = card.sharedMemPerBlockOptin;
  gpu.blas = std::make_shared<Blas>(gpu.ordinal);
  gpu.resources = {.blas = gpu.blas.get(), .encode_map = encode_tensor_map};

  cudaFuncAttributes probe;
  TRY(cuda_status(cudaFuncGetAttributes(&probe, probe_kernel), "loading kernels"));
  gpu.card.hopper = probe.ptxVersion >= 90;
  if (card.major == 9 && !gpu.card.hopper) gpu.card.shared_bytes = kLeastSharedBytes;
  for (cudaStream_t *stream :
       {&gpu.stream, &gpu.copy_streams[TO_HOST], &gpu.copy_streams[TO_DEVICE]}) {
    TRY(cuda_status(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking), "making a stream"));
  }
  // Threads sleep on these events, and leave the cores to others.
  for (cudaEvent_t &event : gpu.copy_events) {
    TRY(cuda_status(
        cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
        "making an event"));
  }
  gpu.queue = gpu.stream;
  for (cudaEvent_t &event : gpu.events) {
    TRY(cuda_status(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event"));
  }
  return ok();
}

}  // namespace

void Gpu::release(void *memory) {
  if (ordinal >= 0) cudaFree(memory);
  allocated_bytes -= allocations.extract(memory).mapped();
}

backend gpu_table() {
  return {
      .operand_bytes = CUDA_OPERAND_BYTES,
      .driver_bytes = kDriverBytes,
      .queue_depth = CUDA_QUEUE_DEPTH,
      .step_tokens = CUDA_STEP_TOKENS,
      .balanced_rows = 1024,
      .scans_faster = true,
      .destroy = destroy,
      .free_bytes = free_bytes,
      .used_bytes = used_bytes,
      .allocate = allocate,
      .allocate_host = allocate_host,
      .place = place,
      .finish_placing = finish_placing,
      .place_offloaded = place_offloaded,
      .reserve = reserve,
      .reserve_bytes = reserve_bytes,
      .load_kernels = load_kernels,
      .run = run,
      .upload = upload,
      .download = download,
      .fill = fill,
      .copy_aside = copy_aside,
      .pin = pin,
      .unpin = unpin,
      .record_event = record_event,
      .wait = wait,
  };
}

status cuda_backend_create(int device, backend **out) {
  Gpu *gpu = new Gpu{gpu_table()};
  gpu->ordinal = device;
  status result = with_context(start(*gpu), "GPU %d", device);
  if (result.code != STATUS_OK) {
    destroy(gpu);
    gpu = nullptr;
  }
  *out = gpu;
  return result;
}
