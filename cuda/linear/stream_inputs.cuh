// The stream kernel's inputs, whole, in shared memory.
//
// An input is a run of stages, padded with zeros. A stage is 256 numbers and, for weights of
// integers, room for the total of each subgroup. 16 bytes of zeros end the input, which also puts
// eight inputs' same chunk in unlike banks.
#pragma once

#include "cuda/linear/product.cuh"

constexpr int kStreamInputs = 8;

__host__ __device__ constexpr int input_stage_bytes(bool integers) {
  return kStageInputBytes + integers * kStageColumns / kStepColumns * sizeof(float);
}

inline uint32_t stream_input_bytes(const Packed &weights) {
  return weights.stages() * input_stage_bytes(weights.scheme.code == NUMBER_UNSIGNED) + 16;
}

template <class Codec>
struct StreamInputs {
  static constexpr int kStageBytes = input_stage_bytes(Codec::kIntegers);
  const ProductArguments &in;
  uint8_t *shared;
  int warp = warp_index();
  int count = 0;

  // Input `i`, clamped to the last.
  __device__ uint8_t *operator[](int i) const {
    return shared + min(i, count - 1) * in.input_bytes;
  }

  __device__ uint8_t *zeros() const {
    return shared + in.input_bytes - 16;
  }

  // A warp takes a stage at a time. `output_row` is that of input lane % 8.
  __device__ void fetch(int output_row) const {
    for_each_stage([&](int i) { return input_of(in, __shfl_sync(kAllLanes, output_row, i)); },
                   [&](uint8_t *to, const bf16 *from, int column) {
                     copy_async(to + 16 * lane_index(), from + column, column < in.weights.columns);
                   });
    close_copy_group();
    if (threadIdx.x == 0) *reinterpret_cast<uint4 *>(zeros()) = {};
  }

  __device__ void await(bool lifts) const {
    await_copy_groups<0>();
    if constexpr (!kIsDense<Codec>) {
      if (lifts)
        for_each_stage([](int) { return 0; },
                       [](uint8_t *stage, int, int) { Codec::lift_input(stage); });
    }
    __syncthreads();
  }

  // Calls visit(stage, source(input), the lane's first column) for this warp's stages.
  template <class Source, class Visit>
  __device__ void for_each_stage(Source source, Visit visit) const {
    int stage = warp;
#pragma unroll 1
    for (int i = 0; i < count; i++, stage -= in.weights.stages()) {
      auto from = source(i);
#pragma unroll 1
      for (; stage < in.weights.stages(); stage += in.warps) {
        visit(shared + i * in.input_bytes + stage * kStageBytes, from,
              stage * kStageColumns + 8 * lane_index());
      }
    }
  }
};
