// CUPTI gives each kernel's start and end. Kernels of one stream start in order, so counting the
// graph's kernels while it is captured tells which belong to which stage.
#include <cupti_activity.h>

#include <algorithm>

#include "cuda/gpu.cuh"

extern "C" {
#include "tools/gpu/stage_times.h"
}

namespace {

constexpr int kRuns = 4;  // The first only warms up.

std::vector<std::pair<uint64_t, uint64_t>> kernel_spans;

void CUPTIAPI give_buffer(uint8_t **buffer, size_t *size_bytes, size_t *record_limit) {
  *buffer = static_cast<uint8_t *>(aligned_alloc(8, *size_bytes = 8 << 20));
  *record_limit = 0;
}

void CUPTIAPI take_buffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t used_bytes) {
  CUpti_Activity *record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
    auto kernel = reinterpret_cast<const CUpti_ActivityKernel11 *>(record);
    kernel_spans.emplace_back(kernel->start, kernel->end);
  }
  free(buffer);
}

int captured_kernels(Gpu &gpu) {
  cudaStreamCaptureStatus state;
  cudaGraph_t graph;
  size_t count = 0;
  gpu.check(cudaStreamGetCaptureInfo(gpu.stream, &state, nullptr, &graph), "finding the graph");
  cudaGraphGetNodes(graph, nullptr, &count);
  std::vector<cudaGraphNode_t> nodes(count);
  cudaGraphGetNodes(graph, nodes.data(), &count);
  return std::ranges::count_if(nodes, [](cudaGraphNode_t node) {
    cudaGraphNodeType type;
    return cudaGraphNodeGetType(node, &type) == cudaSuccess && type == cudaGraphNodeTypeKernel;
  });
}

}  // namespace

int time_stages(backend *device, const any_op *ops, int count, stage_time *times) {
  Gpu &gpu = *static_cast<Gpu *>(device);
  int stages = 0, kernels = 0;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  gpu.check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeRelaxed), "starting a graph");
  Plan plan = gpu.plan({ops, size_t(count)});
  for (const Launch &launch : plan.launches) {
    if (!stages || times[stages - 1].op != launch.op) {
      const any_op **other = (times[stages++] = {launch.op}).others;
      for (auto [own, leader] : plan.fused) {
        if (leader == launch.op) *other++ = own;
      }
    }
    gpu.queue_launch(launch);
    int before = std::exchange(kernels, launch.kernel ? kernels + 1 : captured_kernels(gpu));
    times[stages - 1].kernels += kernels - before;
  }
  gpu.check(cudaStreamEndCapture(gpu.stream, &graph), "ending a graph");

  cudaStreamSynchronize(gpu.stream);
  cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  gpu.check(cudaGraphInstantiate(&executable, graph), "preparing a graph");
  kernel_spans.clear();
  for (int run = 0; run < kRuns; run++) cudaGraphLaunch(executable, gpu.stream);
  gpu.check(cudaStreamSynchronize(gpu.stream), "running a traced step");
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  if (kernel_spans.size() != size_t(kRuns * kernels)) return 0;

  std::ranges::sort(kernel_spans);
  for (auto span = kernel_spans.begin() + kernels; span != kernel_spans.end();) {
    uint64_t reached = span->first;
    for (stage_time &stage : std::span(times, stages)) {
      uint64_t before = reached;
      for (int i = 0; i < stage.kernels; i++) reached = std::max(reached, span++->second);
      stage.seconds += 1e-9 * (reached - before) / (kRuns - 1);
    }
  }
  return stages;
}
