// What the kernels of latent attention (model/ops/latent.h) share: the cache's layout, and RoPE.
#pragma once

#include "cuda/attention/rope.cuh"
#include "cuda/quads.cuh"

extern "C" {
#include "model/ops/latent.h"
}

// Kernels are compiled for these sizes, and pad smaller ones with zeros.
constexpr int kLatentLimit = 512;
constexpr int kRopeLimit = 64;
constexpr int kPlainLimit = 256;
constexpr int kQueryRankLimit = 4096;
constexpr int kIndexSizeLimit = 128;
constexpr int kIndexHeadLimit = 64;
constexpr int kTopKLimit = 2048;

struct LatentArguments {
  const batch_token *tokens;
  const int32_t *pages;
  int pool;
  int rows;
  bf16 *cache;
  int entry_size;
  int latent_size;
  int rope_size;
  int rank;
  int ranks;
  int page_slots;
  int page_tokens;  // that this rank holds of each page
  const float *frequencies;
  float rope_scale;

  __device__ const int32_t *table_of(int row) const {
    return pages + tokens[row].table[pool];
  }

  __device__ bf16 *entry(int place) const {
    return cache + ptrdiff_t{place} * entry_size;
  }

  // A sequence's *keys* are those of its tokens that this rank holds, numbered in order.
  __host__ __device__ int keys_before(unsigned position) const {
    return position / PAGE_TOKENS * page_tokens +
           (position % PAGE_TOKENS + ranks - 1 - rank) / ranks;
  }

  __device__ int keys_of_row(int row) const {
    return keys_before(tokens[row].position + 1);
  }

  __device__ int position_of(unsigned key) const {
    return key / page_tokens * PAGE_TOKENS + key % page_tokens * ranks + rank;
  }

  __device__ int place_of(const int32_t *table, unsigned key) const {
    return __ldg(table + key / page_tokens) * page_slots + key % page_tokens;
  }
};

// Notes a failure if the kernels can't take the layer's sizes.
LatentArguments latent_arguments(Planner &planner, const latent_layer &layer);

// The floats from `column` on, or zeros if the row ends before it.
__device__ inline float4 quad_or_zeros(const float *row, int column, int size) {
  return column < size ? *reinterpret_cast<const float4 *>(row + column) : float4{};
}

// RoPE for four numbers of a query or key. Those past the rotated part stay as they are.
struct QuadTurn {
  int column;
  int partner;  // the column of the quad that they pair with
  bool interleaved;
  float4 cosines, sines;

  __device__ QuadTurn(const LatentArguments &in, bool interleaved, int position, int column)
      : column(column), partner(column), interleaved(interleaved) {
    float own[2][4] = {{1, 1, 1, 1}, {}};
    int pairs = in.rope_size / 2;
    if (column < in.rope_size) {
      if (!interleaved) partner += column < pairs ? pairs : -pairs;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int pair = interleaved ? (column + i) / 2 : min(column, partner) + i;
        bool is_first = interleaved ? i % 2 == 0 : column < pairs;
        float angle = within_half_turn(__fmul_rn(position, in.frequencies[pair]));
        own[0][i] = __cosf(angle) * in.rope_scale;
        own[1][i] = __sinf(angle) * (is_first ? -in.rope_scale : in.rope_scale);
      }
    }
    memcpy(&cosines, own[0], sizeof cosines);
    memcpy(&sines, own[1], sizeof sines);
  }

  // Zeros if the query or key has only `size` numbers, which end before the quad.
  __device__ float4 of(const float *numbers, int size) const {
    float4 own = quad_or_zeros(numbers, column, size),
           other = quad_or_zeros(numbers, partner, size);
    return own * cosines +
           (interleaved ? float4{other.y, other.x, other.w, other.z} : other) * sines;
  }
};

__device__ inline const float *row_of(column_range range, int row) {
  return range.first + ptrdiff_t{row} * range.stride;
}
