// A head's results over parts of a context (latent_result_bytes), and how they merge. The parts are
// splits on one GPU, or ranks.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/latent/arguments.cuh"

__device__ inline float *logarithm_of(uint8_t *result, int latent_size) {
  return reinterpret_cast<float *>(result + latent_size * sizeof(bf16));
}

// Eight columns of the merged result.
struct MergedChunk {
  float highest = kNoScore;  // of the parts' log-sum-exps
  float weight = 0;
  float4 low = {}, high = {};

  __device__ float share_of(float logarithm) const {
    return power_of_two((logarithm - highest) * float{M_LOG2E});
  }

  __device__ void raise_to(float logarithm) {
    float before = highest;
    highest = fmaxf(highest, logarithm);
    float decay = share_of(before);
    weight *= decay, low = low * decay, high = high * decay;
  }

  // Adds `count` results, and loads kBatch at once.
  template <int kBatch>
  __device__ void add(const uint8_t *result, ptrdiff_t stride_bytes, int count, int latent_size,
                      int chunk) {
    for (; count > 0; count -= kBatch, result += kBatch * stride_bytes) {
      uint4 chunks[kBatch];
      float logarithms[kBatch], top = kNoScore;
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        auto *own = const_cast<uint8_t *>(result + i * stride_bytes);
        chunks[i] = i < count ? __ldcg(reinterpret_cast<uint4 *>(own) + chunk) : uint4{};
        logarithms[i] = i < count ? __ldcg(logarithm_of(own, latent_size)) : -INFINITY;
      }
#pragma unroll
      for (float logarithm : logarithms) top = fmaxf(top, logarithm);
      raise_to(top);
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        float share = share_of(logarithms[i]);
        weight += share;
        low = low + widen_quad({chunks[i].x, chunks[i].y}) * share;
        high = high + widen_quad({chunks[i].z, chunks[i].w}) * share;
      }
    }
  }

  // Merges with the lanes that differ in the bits from `low_bit` up.
  __device__ void add_lanes(int low_bit) {
    float top = highest;
    for (int bit = low_bit; bit < kWarp; bit *= 2)
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
    raise_to(top);
    for (int bit = low_bit; bit < kWarp; bit *= 2) {
      auto add = [bit](auto &...sums) { ((sums += __shfl_xor_sync(kAllLanes, sums, bit)), ...); };
      add(weight, low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w);
    }
  }

  __device__ uint4 mean() const {
    float factor = weight == 0 ? 0 : __fdividef(1, weight);
    uint2 first = pack_quad(low * factor), second = pack_quad(high * factor);
    return {first.x, first.y, second.x, second.y};
  }

  __device__ float logarithm() const {
    return highest + __logf(weight);
  }
};
