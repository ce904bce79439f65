// The online softmax of one row of scores, which are scaled for exp2. As in an `mma` fragment, four
// neighbouring lanes share the row.
#pragma once

#include "cuda/attention/arguments.cuh"

// Finite, so that a row that has seen no key yet gives weights of 0, not NaN.
constexpr float kNoScore = -1e30F;

// `exp2f` spends two more instructions on results that are subnormal.
__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

struct Softmax {
  float highest = kNoScore;
  float weight = 0;  // this lane's part of the sum

  // A sink is a first key whose value is 0.
  __device__ void add_sink(const AttentionArguments &in, int head) {
    if (!in.sinks) return;
    highest = fmaxf(in.sinks[head] * float{M_LOG2E}, kNoScore);
    weight = threadIdx.x % 4 == 0;
  }

  // Turns a lane's kCount scores into weights. Returns the factor that rescales the earlier sums.
  template <int kCount, class Score>
  __device__ float weigh(Score score) {
    float tops[2] = {highest, highest};  // Two chains of dependent instructions, not one.
#pragma unroll
    for (int i = 0; i < kCount; i++) tops[i % 2] = fmaxf(tops[i % 2], score(i));
    float top = lane_max<1, 4>(fmaxf(tops[0], tops[1]));
    float decay = power_of_two(highest - top);
    float sums[2] = {weight * decay, 0};
#pragma unroll
    for (int i = 0; i < kCount; i++) sums[i % 2] += score(i) = power_of_two(score(i) - top);
    highest = top;
    weight = sums[0] + sums[1];
    return decay;
  }

  __device__ float total() const {
    return lane_sum<1, 4>(weight);
  }
};
