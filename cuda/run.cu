// Carries plans out: launch by launch, or as CUDA graphs.
#include <cudaTypedefs.h>

#include <algorithm>

#include "cuda/attention/split_kv_merge.cuh"
#include "cuda/gpu.cuh"
#include "cuda/linear/blas.cuh"

namespace {

// A step's graph takes about a megabyte of the card and three of the host.
constexpr size_t kGraphLimit = 64;

// A step must recur this often before its graph evicts another. For Qwen3.6 on an H200's host,
// making a graph takes 4.3 ms, and launching its kernels one by one 1.7.
constexpr int kMissesToEvict = 4;

void load_kernel(Gpu &gpu, const Launch &launch) {
  if (!gpu.loaded_kernels.insert(launch.kernel).second) return;
  // Kernels share a multiprocessor only if they split it alike between L1 and shared memory.
  int carveout =
      launch.shape.decodes ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault;
  cudaFuncAttributes own = {};
  gpu.check(cudaFuncGetAttributes(&own, launch.kernel), "loading a kernel");
  gpu.check(
      cudaFuncSetAttribute(launch.kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout),
      "preparing a kernel");
  gpu.check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 gpu.card.shared_bytes - own.sharedSizeBytes),
            "preparing a kernel");
}

void queue_all(Gpu &gpu, const Plan &plan) {
  if (plan.result.code != STATUS_OK) return;
  for (const Launch &launch : plan.launches) gpu.queue_launch(launch);
}

template <class Queue>
cudaGraph_t capture(Gpu &gpu, Queue queue) {
  cudaGraph_t graph = nullptr;
  gpu.check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeRelaxed), "starting a graph");
  queue();
  gpu.check(cudaStreamEndCapture(gpu.stream, &graph), "ending a graph");
  return graph;
}

// Whether there is room for this key's graph, perhaps after evicting the least recently used.
bool makes_room(Gpu &gpu, uint64_t graph_key) {
  if (gpu.graphs.size() < kGraphLimit) return true;
  if (++gpu.misses[graph_key] < kMissesToEvict) return false;
  auto oldest =
      std::ranges::min_element(gpu.graphs, {}, [](auto &each) { return each.second.last_launch; });
  cudaGraphExecDestroy(oldest->second.executable);  // A launch under way still ends.
  gpu.graphs.erase(oldest);
  gpu.misses.clear();
  return true;
}

}  // namespace

Plan Gpu::plan(std::span<const any_op> ops) {
  Plan made = plan_ops(card, resources, ops);
  for (size_t i = 0; i < buffer_bytes.size() && made.result.code == STATUS_OK; i++) {
    if (made.buffer_bytes[i] <= buffer_bytes[i]) continue;
    made.result = failure(STATUS_INTERNAL, "a step needs %zu bytes of buffer %zu, which has %zu",
                          made.buffer_bytes[i], i, buffer_bytes[i]);
  }
  note(made.result);
  return made;
}

void Gpu::queue_launch(const Launch &launch) {
  if (launch.call) return note(launch.call(stream));
  load_kernel(*this, launch);
  const LaunchShape &shape = launch.shape;
  cudaLaunchAttribute ways[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                {cudaLaunchAttributeClusterDimension}};
  ways[0].val.programmaticStreamSerializationAllowed = !launch.overlap.fenced;
  ways[1].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  cudaLaunchConfig_t config = {shape.grid,
                               dim3(shape.threads),
                               size_t(shape.shared_bytes),
                               stream,
                               ways,
                               card.hopper ? 1U + (shape.cluster > 1) : 0U};
  void *arguments = const_cast<uint8_t *>(launch.arguments.data());
  check(cudaLaunchKernelExC(&config, launch.kernel, &arguments), "launching a kernel");
}

void drop_graphs(Gpu &gpu) {
  for (auto [key, graph] : gpu.graphs) cudaGraphExecDestroy(graph.executable);
  gpu.graphs.clear();
}

void run_ops(Gpu &gpu, std::span<const any_op> ops, uint64_t graph_key) {
  auto queue = [&] { queue_all(gpu, gpu.plan(ops)); };
  if (!gpu.graphs.contains(graph_key)) {
    if (graph_key == NO_GRAPH || !makes_room(gpu, graph_key)) return queue();
    cudaGraph_t captured = capture(gpu, queue);
    gpu.check(cudaGraphInstantiate(&gpu.graphs[graph_key].executable, captured),
              "preparing a graph");
    cudaGraphDestroy(captured);
  }
  Graph &graph = gpu.graphs[graph_key];
  graph.last_launch = ++gpu.graph_launches;
  gpu.check(cudaGraphLaunch(graph.executable, gpu.stream), "launching a graph");
}

// cuBLASLt loads a kernel as it first launches it, so its calls go into a graph that never runs.
void load_kernels_of(Gpu &gpu, std::span<const any_op> ops) {
  Plan plan = gpu.plan(ops);
  cudaGraphDestroy(capture(gpu, [&] {
    for (const Launch &launch : plan.launches) {
      if (launch.kernel) load_kernel(gpu, launch);
      if (launch.call && launch.is_product) gpu.queue_launch(launch);
    }
    gpu.note(gpu.blas->load_kernels(gpu.stream));
  }));
}

status reserve_buffers(Gpu &gpu, std::span<const any_op> ops) {
  Plan plan = plan_ops(gpu.card, {}, ops);
  TRY(plan.result);
  for (size_t i = 0; i < gpu.buffer_bytes.size(); i++) {
    if (plan.buffer_bytes[i] <= gpu.buffer_bytes[i]) continue;
    void *&memory = gpu.resources.buffers[i];
    if (memory) drop_graphs(gpu), gpu.release(memory);
    memory = nullptr, gpu.buffer_bytes[i] = 0;
    TRY(gpu.allocate(&gpu, plan.buffer_bytes[i], &memory));
    gpu.buffer_bytes[i] = plan.buffer_bytes[i];
    if (Buffer(i) == Buffer::kPartials) gpu.fill(&gpu, memory, kEmptyByte, plan.buffer_bytes[i]);
  }
  return ok();
}

status encode_tensor_map(const void *numbers, const TensorShape &shape, CUtensorMap *out) {
  static auto encode = [] {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint32_t steps[] = {1, 1, 1};
  if (encode &&
      !encode(out, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void *>(numbers), shape.sizes,
              shape.stride_bytes, shape.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              shape.swizzled ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    return ok();
  }
  return cuda_status(cudaErrorInvalidValue, "describing a tensor to TMA");
}
