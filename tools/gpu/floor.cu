// The floor under a decode step: the time to read its bytes in dependent stages, and do no more.
//
// Usage: floor [LAYERS HEAD_MB STAGE_MB...]
//
// Each stage is a kernel in a graph with dependent launch. It starts its loads before its input is
// ready, unless its size is negative: then it stands for experts, whose address the input decides.
// The default is Gemma 4 26B-A4B NVFP4 with its BF16 head, at 1,024 tokens of context. It prints
// one JSON object, which also holds the card's bandwidth on one read of 4 GB.
#include <cuda_runtime.h>
#include <stdio.h>

#include <algorithm>
#include <vector>

namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 8;
constexpr int kRepeats = 31;
constexpr double kLargeReadMb = 4000;

void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "floor: %s\n", cudaGetErrorString(error));
  exit(1);
}

__global__ void fill_with_noise(uint4 *words, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    unsigned bits = (i ^ i >> 13) * 0x9e3779b1U;
    words[i] = {bits, bits * 0x85ebca6bU, bits * 0xc2b2ae35U, bits * 0x27d4eb2fU};
  }
}

__device__ void await_previous_stage() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__global__ __launch_bounds__(kThreads, 2) void read_stage(const uint4 *words, size_t count,
                                                          bool routed, unsigned *mailbox) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  size_t stride = gridDim.x * kThreads;
  size_t first = blockIdx.x * kThreads + threadIdx.x;
  unsigned digest = 0;
  if (routed) {
    await_previous_stage();
    words += __ldcg(mailbox) == 1;
  }
  for (size_t at = first; at == first || at < count; at += kLoadsInFlight * stride) {
    uint4 loaded[kLoadsInFlight] = {};
    for (int i = 0; i < kLoadsInFlight; i++) {
      if (at + i * stride < count) loaded[i] = __ldcs(words + at + i * stride);
    }
    if (!routed && at == first) {
      await_previous_stage();
      digest = __ldcg(mailbox);
    }
    for (uint4 word : loaded) digest += word.x ^ word.y ^ word.z ^ word.w;
  }
  digest = __reduce_add_sync(~0U, digest);
  if (threadIdx.x % 32 == 0) mailbox[first / 32] = digest * 2;
}

// The median time of the stages, in microseconds.
double time_stages(const std::vector<double> &stages_mb, const cudaDeviceProp &card) {
  auto words_in = [](double mb) { return size_t(std::abs(mb) * 1e6 / 128) * 8; };
  size_t total = 1;
  for (double mb : stages_mb) total += words_in(mb);
  uint4 *words;
  unsigned *mailbox;
  cudaStream_t stream;
  require(cudaMalloc(&words, total * sizeof *words));
  require(cudaMalloc(&mailbox, card.multiProcessorCount * kThreads * sizeof *mailbox));
  require(cudaStreamCreate(&stream));
  fill_with_noise<<<1024, 256, 0, stream>>>(words, total);

  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(card.multiProcessorCount), dim3(kThreads), 0, stream, &early,
                               card.major >= 9 ? 1U : 0U};
  require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  const uint4 *next = words;
  for (double mb : stages_mb) {
    require(cudaLaunchKernelEx(&config, read_stage, next, words_in(mb), mb < 0, mailbox));
    next += words_in(mb);
  }
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaEvent_t start, end;
  require(cudaStreamEndCapture(stream, &graph));
  require(cudaGraphInstantiate(&executable, graph));
  require(cudaEventCreate(&start));
  require(cudaEventCreate(&end));
  std::vector<float> times_ms(kRepeats);
  for (float &ms : times_ms) {
    require(cudaEventRecord(start, stream));
    require(cudaGraphLaunch(executable, stream));
    require(cudaEventRecord(end, stream));
    require(cudaEventSynchronize(end));
    require(cudaEventElapsedTime(&ms, start, end));
  }
  require(cudaFree(words));
  std::sort(times_ms.begin(), times_ms.end());
  return 1e3 * times_ms[kRepeats / 2];
}

}  // namespace

int main(int argc, char **argv) {
  // Layers, the head, then QKV, KV pages, the output projection, the dense gate and up with the
  // router, the experts' gate and up with the dense down, and the experts' down.
  std::vector<double> numbers = {30, 1476, 47.1, 7.7, 26.9, 24.5, -29.7, 8.9};
  if (argc > 2) {
    numbers.clear();
    for (int i = 1; i < argc; i++) numbers.push_back(atof(argv[i]));
  }
  std::vector<double> stages_mb;
  for (int layer = 0; layer < numbers[0]; layer++) {
    stages_mb.insert(stages_mb.end(), numbers.begin() + 2, numbers.end());
  }
  stages_mb.push_back(numbers[1]);

  cudaDeviceProp card;
  require(cudaGetDeviceProperties(&card, 0));
  double step_us = time_stages(stages_mb, card);
  printf("{\"step_us\": %.0f, \"tokens_per_second\": %.1f, \"read_gb_per_second\": %.0f}\n",
         step_us, 1e6 / step_us, 1e3 * kLargeReadMb / time_stages({kLargeReadMb}, card));
  return 0;
}
