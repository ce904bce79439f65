// What the card's reference measurements share. A failure ends the program.
#pragma once

#include <cuda_runtime.h>
#include <stdio.h>

#include <algorithm>
#include <vector>

inline void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "%s\n", cudaGetErrorString(error));
  exit(1);
}

// BF16 numbers of either sign, from 0.5 to 2. Zeros would draw less power, and so run faster.
static __global__ void fill_with_noise(uint4 *words, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    unsigned bits = (i ^ i >> 13) * 0x9e3779b1U;
    auto mixed = [&](unsigned factor) { return (bits * factor & 0x80ff80ffU) | 0x3f003f00U; };
    words[i] = {mixed(1), mixed(0x85ebca6bU), mixed(0xc2b2ae35U), mixed(0x27d4eb2fU)};
  }
}

inline uint4 *allocate_noise(size_t count, cudaStream_t stream) {
  uint4 *words;
  require(cudaMalloc(&words, count * sizeof *words));
  fill_with_noise<<<1024, 256, 0, stream>>>(words, count);
  return words;
}

// The median time of the work that `queue` puts on the stream.
template <class Queue>
double median_microseconds(cudaStream_t stream, Queue queue) {
  cudaEvent_t start, end;
  require(cudaEventCreate(&start));
  require(cudaEventCreate(&end));
  std::vector<float> times_ms(31);
  for (float &ms : times_ms) {
    require(cudaEventRecord(start, stream));
    queue();
    require(cudaEventRecord(end, stream));
    require(cudaEventSynchronize(end));
    require(cudaEventElapsedTime(&ms, start, end));
  }
  std::sort(times_ms.begin(), times_ms.end());
  return 1e3 * times_ms[times_ms.size() / 2];
}
