// The floor under a decode step: the time to read its bytes in dependent stages, and do no more.
//
// Usage: floor LAYERS HEAD_MB STAGE_MB...
//
// Each stage is a kernel in a CUDA graph, with programmatic dependent launch. It starts its loads
// before the previous stage ends. A negative size marks a stage that must wait first, as experts
// do, whose addresses depend on the router.
// tools/measure/references.py works out a model's stages. It prints one JSON object, which also
// holds the card's bandwidth on one read of 4 GB.
#include "tools/gpu/timing.cuh"

namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 8;
constexpr double kLargeReadMb = 4000;

__device__ void await_previous_stage() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__global__ __launch_bounds__(kThreads, 2) void read_stage(const uint4 *words, size_t count,
                                                          bool routed, unsigned *handoff) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  size_t stride = gridDim.x * kThreads;
  size_t first = blockIdx.x * kThreads + threadIdx.x;
  unsigned digest = 0;
  if (routed) {
    await_previous_stage();
    words += __ldcg(handoff) == 1;
  }
  for (size_t at = first; at == first || at < count; at += kLoadsInFlight * stride) {
    uint4 loaded[kLoadsInFlight] = {};
    for (int i = 0; i < kLoadsInFlight; i++) {
      if (at + i * stride < count) loaded[i] = __ldcs(words + at + i * stride);
    }
    if (!routed && at == first) {
      await_previous_stage();
      digest = __ldcg(handoff);
    }
    for (uint4 word : loaded) digest += word.x ^ word.y ^ word.z ^ word.w;
  }
  digest = __reduce_add_sync(~0U, digest);
  if (threadIdx.x % 32 == 0) handoff[first / 32] = digest * 2;
}

// The median time of the stages, in microseconds.
double time_stages(const std::vector<double> &stages_mb, const cudaDeviceProp &card) {
  auto words_in = [](double mb) { return size_t(std::abs(mb) * 1e6 / 128) * 8; };
  size_t total = 1;
  for (double mb : stages_mb) total += words_in(mb);
  unsigned *handoff;
  cudaStream_t stream;
  require(cudaMalloc(&handoff, card.multiProcessorCount * kThreads * sizeof *handoff));
  require(cudaStreamCreate(&stream));
  uint4 *words = allocate_noise(total, stream);

  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(card.multiProcessorCount), dim3(kThreads), 0, stream, &early,
                               card.major >= 9 ? 1U : 0U};
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  const uint4 *next = words;
  for (double mb : stages_mb) {
    require(cudaLaunchKernelEx(&config, read_stage, next, words_in(mb), mb < 0, handoff));
    next += words_in(mb);
  }
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  require(cudaStreamEndCapture(stream, &graph));
  require(cudaGraphInstantiate(&executable, graph));
  double us = median_microseconds(stream, [&] { require(cudaGraphLaunch(executable, stream)); });
  require(cudaFree(words));
  return us;
}

}  // namespace

int main(int argc, char **argv) {
  if (argc < 3) {
    fputs("Usage: floor LAYERS HEAD_MB STAGE_MB...\n", stderr);
    return 2;
  }
  std::vector<double> stages_mb;
  for (int layer = 0; layer < atoi(argv[1]); layer++) {
    for (int i = 3; i < argc; i++) stages_mb.push_back(atof(argv[i]));
  }
  stages_mb.push_back(atof(argv[2]));

  cudaDeviceProp card;
  require(cudaGetDeviceProperties(&card, 0));
  double step_us = time_stages(stages_mb, card);
  printf("{\"step_us\": %.0f, \"tokens_per_second\": %.1f, \"read_gb_per_second\": %.0f}\n",
         step_us, 1e6 / step_us, 1e3 * kLargeReadMb / time_stages({kLargeReadMb}, card));
  return 0;
}
